"""A KeyLayer holds one attention layer's keys and values in the stock model's cache, and can be rewound."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer


class KeyLayer(DynamicLayer):
    """Keys and values, each (sequences, key heads, tokens, dim), of which a layer with a window forgets the oldest.

    In memory the tokens come before the heads, so that an attention kernel can read a book's keys without a copy.
    transformers' own layer for windows holds no more than the window, and so could never be rewound to a book's end.
    """

    keys: Tensor
    values: Tensor

    def __init__(self, window: int | None) -> None:
        super().__init__()
        self.window = window
        self.is_sliding = window is not None  # transformers sizes each kind of mask by the first layer of that kind.
        self.forgotten = 0  # How many tokens come before the first one that is held.

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        def extended(held: Tensor, new: Tensor) -> Tensor:
            parts = [held, new] if self.is_initialized else [new]
            return torch.cat([part.transpose(1, 2) for part in parts], 1).contiguous().transpose(1, 2)

        self.keys = extended(self.keys, key_states)
        self.values = extended(self.values, value_states)
        self.is_initialized = True
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.forgotten + self.keys.shape[2] if self.is_initialized else 0

    def get_mask_sizes(self, *arguments: Any) -> tuple[int, int]:
        """Return how many keys the next `update` will give, and the position of the first."""
        length, _ = super().get_mask_sizes(*arguments)
        return length - self.forgotten, self.forgotten

    def _keep(self, first: int, stop: int) -> None:
        """Hold only the tokens from position `first` up to `stop`. The next `update` frees the others' memory."""
        if self.is_initialized:  # A layer that borrows another layer's keys is never initialized.
            kept = slice(first - self.forgotten, stop - self.forgotten)
            self.keys = self.keys[:, :, kept]
            self.values = self.values[:, :, kept]
            self.forgotten = first

    def _first_seen_by(self, position: int) -> int:
        return max(0, position - self.window + 1) if self.window else 0

    def forget_before(self, position: int) -> None:
        """Forget the keys that no token from `position` on can see."""
        self._keep(max(self.forgotten, self._first_seen_by(position)), self.get_seq_length())

    def can_rewind_to(self, length: int) -> bool:
        """Return whether the layer still holds every key that a token at position `length` can see."""
        return self.forgotten <= self._first_seen_by(length)

    def rewind_to(self, length: int) -> None:
        self._keep(self.forgotten, length)
