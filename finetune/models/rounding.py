"""The one way in which fp32 weights reach 16 bits: stochastic rounding, with noise that never changes.

At a learning rate of 1e-6, most weights move by far less than the gap between two bf16 values. The nearest bf16 value
is then the one where the weight began, so a plain cast throws the training away. Rounding up or down at random, with
odds that make the expected value exact, keeps the update on average. A value that 16 bits hold exactly stays as it is.

The noise depends only on a tensor's name and an element's place in that tensor. So the model that computes a training
step, the exported model, a reference and the model under evaluation all have the same bits, on any layout.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from torch import Tensor

from finetune.models.adapter import Adapter
from finetune.models.checkpoint.format import FORM, Checkpoint, read_form
from finetune.models.shards import Shard, shard_of

_PERIOD = 1_048_573  # A prime, so that no two rows of a matrix get the same noise.
_HALF_A_STEP = 2**15  # Half of the gap between two bf16 values, counted in the last bits of an fp32 value.
_VALUES_AT_ONCE = 2**20


@functools.cache
def _noise(device: torch.device) -> Tensor:
    """Return the noise twice over, so that a whole period can be sliced from any start."""
    once = np.random.RandomState(0).randint(1 - _HALF_A_STEP, _HALF_A_STEP, _PERIOD, np.int32)
    return torch.from_numpy(np.tile(once, 2)).to(device)


def _tiles(name: str, shard: Shard, values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield views of a shard's values, each with its noise."""
    noise = _noise(values.device)
    start = (xxhash.xxh32_intdigest(name.encode()) + shard.first) % _PERIOD
    periods = 1 if values.is_cpu else 16  # A CPU is fastest on small tiles, and a GPU on few large ones.
    if shard.has_whole_rows:
        flat = values.view(-1)
        in_whole_periods = len(flat) - len(flat) % _PERIOD
        for tile in (*flat[:in_whole_periods].view(-1, _PERIOD).split(periods), flat[in_whole_periods:]):
            if tile.numel():
                yield tile, noise[start : start + tile.shape[-1]]
        return
    row_numbers = torch.arange(len(values), device=values.device)
    row_starts = (start + shard.offsets[1] + shard.shape[1] * row_numbers) % _PERIOD
    stretches = noise.unfold(0, values.shape[1], 1)  # stretches[n] is the noise of a row that starts at n.
    rows = max(1, periods * _PERIOD // values.shape[1])
    for tile, starts in zip(values.split(rows), row_starts.split(rows), strict=True):
        yield tile, stretches[starts]


def add_noise(name: str, shard: Shard, values: Tensor, sign: int = 1) -> None:
    """Change fp32 values in place, so that a plain cast to bf16 rounds them stochastically.

    The noise is added to the values' bits, as integers. So a `sign` of -1 takes it off again exactly.
    """
    for tile, noise in _tiles(Adapter.base_name(name), shard, values):
        bits = tile.view(torch.int32)
        if tile.is_cpu and tile.count_nonzero() == tile.numel():
            bits.add_(noise, alpha=sign)
        else:  # A zero gets no noise, because the bits just below its own spell NaN.
            bits.addcmul_(noise, tile != 0, value=sign)


def _move_to_float16_values(name: str, shard: Shard, values: Tensor) -> None:
    """Move each fp32 value, in place, to one of its two fp16 neighbours."""
    # An fp16 model may be rounded again to bf16. With the same noise both times, an update would be exaggerated.
    for tile, noise in _tiles(f"{Adapter.base_name(name)} as float16", shard, values):
        near = tile.half()
        miss = tile - near
        far = torch.nextafter(near, torch.full_like(miss, math.inf).copysign(miss).half())
        odds = miss / (far.float() - near.float())
        draws = (noise + _HALF_A_STEP) / (2 * _HALF_A_STEP)
        tile.copy_(torch.where(draws < odds, far, near))


def rounded(name: str, values: Tensor, dtype: torch.dtype, shard: Shard | None = None) -> Tensor:
    """Return a parameter's values in another type, on the host. With `shard`, they are that part of the parameter."""
    # An adapter's matrices are all update, so the nearest value loses none of the training.
    if dtype in (values.dtype, torch.float32) or Adapter.is_matrix(name):
        return values.to("cpu", dtype)
    shard = shard or shard_of(values)
    prepare = add_noise if dtype == torch.bfloat16 else _move_to_float16_values
    result = torch.empty(values.shape, dtype=dtype)
    count = max(1, _VALUES_AT_ONCE // max(1, values.shape[1:].numel()))
    for first in range(0, len(values), count):
        rows = values[first : first + count].to("cpu", torch.float32, copy=True).contiguous()
        prepare(name, shard.some_rows(first, count), rows)
        result[first : first + count] = rows
    return result


def precision_name(dtype: torch.dtype) -> str:
    """Name a compute type in the key of a cache, so that results from weights that were rounded otherwise go unused."""
    return str(dtype) if dtype == torch.float32 else f"{dtype}, rounded by the one noise"


@dataclass(frozen=True)
class Rounding:
    """How an export stores its weights."""

    dtype: torch.dtype
    stochastic: bool = True
    in_float32: frozenset[str] = frozenset()  # The parameters that stay in fp32, because the source keeps them so.

    def dtype_of(self, name: str) -> torch.dtype:
        return torch.float32 if name in self.in_float32 else self.dtype

    def apply(self, name: str, values: Tensor, shard: Shard | None = None) -> Tensor:
        """Return a parameter's values, or those of one shard, as the export stores them. They are on the host."""
        if self.stochastic:
            return rounded(name, values, self.dtype_of(name), shard)
        return values.to("cpu", self.dtype_of(name))

    def changes_the_model(self, compute_dtype: torch.dtype) -> bool:
        """Whether the exported model computes something else than the fp32 weights do, in that compute type."""
        return self.dtype != torch.float32 and not (self.stochastic and self.dtype == compute_dtype)


def export_rounding_of(checkpoint: Checkpoint, dtype: str | None = None, method: str | None = None) -> Rounding:
    """Return the rounding that a checkpoint's manifest asks for, unless `dtype` or `method` says otherwise."""
    form = checkpoint.assets / FORM
    in_float32 = read_form({FORM: form.read_bytes()} if form.exists() else {})["float32"]
    is_stochastic = (method or checkpoint.manifest["export_rounding"]) == "stochastic"
    return Rounding(getattr(torch, dtype or checkpoint.manifest["export_dtype"]), is_stochastic, frozenset(in_float32))
