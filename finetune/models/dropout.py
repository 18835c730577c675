"""A LoRA's dropout that is the same on every layout, and for every document that shares a prefix.

Each token has a *key*, which is a hash of its document up to and including it. The key, the seed, the step and the
module's name give an offset into one fixed table of random booleans. The token's mask is the stretch at that offset. So
a mask needs no saved state, and work that runs again gets the same one.
"""

import functools

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from finetune.support.devices import to_device

_OFFSET_BITS = 20
_MULTIPLIER = 0x2545F4914F6CDD1D  # This odd number carries every bit of a key into the highest bits of the product.


@functools.cache
def _table(share: float, width: int, device: torch.device) -> Tensor:
    """Return every stretch of `width` booleans, as a (offsets, width) view. False drops a value."""
    is_kept = np.random.RandomState(0).random_sample(2**_OFFSET_BITS + width) >= share
    return to_device(is_kept, device).unfold(0, width, 1)


class KeyedDropout(nn.Module):
    """Drops a `share` of the `width` inputs of the LoRA called `name`. Until it has `keys`, it changes nothing."""

    def __init__(self, name: str, share: float, width: int) -> None:
        super().__init__()
        self.name = name
        self.share = share
        self.width = width
        self.keys: Tensor | None = None  # These are the keys [tokens] of the tokens that the layer is working on.
        self.draw = ""  # This names the seed and the step.
        self.part = 0  # A tensor-parallel rank that has only some of the inputs has this part of them.

    def forward(self, x: Tensor) -> Tensor:
        """Tokens are the last axis but one of `x`."""
        if self.keys is None or not len(self.keys):
            return x
        salt = xxhash.xxh3_64_intdigest(f"{self.draw} {self.name}".encode()) >> 1
        offsets = ((self.keys ^ salt) * _MULTIPLIER >> (64 - _OFFSET_BITS)) & (2**_OFFSET_BITS - 1)
        columns = x.shape[-1]
        first = self.part * columns if columns < self.width else 0
        is_kept = _table(self.share, self.width, x.device)[:, first : first + columns].index_select(0, offsets)
        return (x * is_kept.view(torch.uint8)).mul_(1 / (1 - self.share))
