"""Rounding weights to 16 bits without losing small updates.

At a learning rate of 1e-6, most weights move by far less than the gap between two bf16 values, and the nearest value is
the one where they began. Rounding up or down at random, with odds that make the expected value exact, keeps the update
on average. The noise depends only on the seed, the tensor's name and the element's index, so the same weights give the
same bytes however they are divided among ranks.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from torch import Tensor

from finetune.models.shards import Shard

_PIECE = 2**20  # elements rounded at once
_PER_COUNTER = 8  # Philox gives this many 32-bit draws for each value of its counter


@dataclass(frozen=True)
class Rounding:
    dtype: torch.dtype
    stochastic: bool
    seed: int
    in_float32: frozenset[str] = frozenset()  # the parameters that stay so, since the source model keeps them so

    def dtype_of(self, name: str) -> torch.dtype:
        return torch.float32 if name in self.in_float32 else self.dtype

    def _uniform(self, name: str, first: int, count: int) -> Tensor:
        """One draw from [0, 1) for each of a tensor's elements from `first` on."""
        counter, skipped = divmod(first, _PER_COUNTER)
        generator = np.random.Philox(key=xxhash.xxh3_128_intdigest(name.encode(), self.seed), counter=counter)
        draws = generator.random_raw(math.ceil((skipped + count) / 2)).astype("<u8", copy=False).view("<u4")
        return torch.from_numpy((draws[skipped : skipped + count] >> 8).astype(np.float32)) / 2**24

    def apply(self, name: str, values: Tensor, shard: Shard | None = None) -> Tensor:
        """Round an fp32 tensor, or a shard of one. The result is on the host."""
        if not self.stochastic or self.dtype_of(name) == torch.float32:
            return values.to("cpu", self.dtype_of(name))
        if not shard or shard.has_whole_rows:
            return self._rounded(name, values, shard.first if shard else 0)
        rows = torch.zeros(len(values), *shard.shape[1:])
        shard.crop(rows).copy_(values)
        return shard.crop(self._rounded(name, rows, shard.first)).contiguous()

    def _rounded(self, name: str, values: Tensor, first: int) -> Tensor:
        flat = values.reshape(-1)
        result = torch.empty(flat.shape, dtype=self.dtype)
        for at in range(0, len(flat), _PIECE):
            exact = flat[at : at + _PIECE].cpu()
            near = exact.to(self.dtype)
            miss = exact - near.float()
            far = torch.nextafter(near, torch.full_like(near, math.inf).copysign(miss).to(self.dtype))
            odds = miss / (far.float() - near.float())  # 0 for a value that 16 bits hold exactly
            result[at : at + _PIECE] = torch.where(self._uniform(name, first + at, len(exact)) < odds, far, near)
        return result.view(values.shape)


def for_computing(name: str, values: Tensor, dtype: torch.dtype, shard: Shard | None = None) -> Tensor:
    """Exported values in the type that validation or `eval` computes in, without losing their update a second time."""
    if dtype in (values.dtype, torch.float32) or ".lora_" in name:  # an adapter's matrices are all update
        return values
    return Rounding(dtype, True, 0).apply(name, values.float(), shard)
