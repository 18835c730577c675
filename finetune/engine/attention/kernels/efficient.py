"""This kernel runs torch's memory-efficient attention on NVIDIA GPUs, for fp32 and for heads over 256.

No flash kernel takes those. The operator gives every block of a call as much room as the longest one needs, both for
its log-sum-exp and for the work space of its backward pass. It also divides the GPU equally among the blocks. So a long
block gets a call to itself, and short ones share a call only while that wastes little room.
"""

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.batching.blocks import spread
from finetune.engine.attention.blocks import Blocks
from finetune.engine.attention.kernels.base import (
    DETERMINISTIC,
    Grads,
    Kernel,
    for_each_head,
    join,
    join_gradients,
    join_outputs,
)
from finetune.engine.attention.kernels.flash import INDEX_LIMIT
from finetune.support.devices import to_device
from finetune.support.errors import UserError

_ALIGNMENT = 32  # A block's room is a multiple of this many queries.
_LONG_BLOCK = 4096  # A block is long if it has this many queries or keys.
_MOST_ROOM = 2**15  # Several blocks together take room for at most this many queries.
_MOST_PADDING = 4  # Several blocks together take room for at most this many times their queries.


def efficient_call_starts(blocks: Blocks) -> list[int]:
    """Return the numbers of the blocks that start a new call."""
    bounds = blocks.queries.bounds
    sizes = np.diff(bounds).tolist()
    is_long = (np.maximum(sizes, np.diff(blocks.keys.bounds)) >= _LONG_BLOCK).tolist()
    call_starts = []
    first = 0  # The current call starts at this block.
    longest = 0
    for number, size in enumerate(sizes):
        longest = max(longest, size)
        room = (number + 1 - first) * longest
        queries = bounds[number + 1] - bounds[first]
        is_wasteful = room > min(_MOST_ROOM, _MOST_PADDING * queries)
        if number > 0 and (is_wasteful or is_long[number] or is_long[number - 1]):
            call_starts.append(number)
            first = number
            longest = size
    return call_starts


def _sizes(blocks: Blocks) -> tuple[Tensor, Tensor, int, int]:
    """Return the arguments that describe the blocks to both operators."""
    return blocks.queries.offsets, blocks.keys.offsets, blocks.queries.longest, blocks.keys.longest


def _room(blocks: Blocks) -> int:
    """Return for how many queries each block of a call gets room."""
    padding = -blocks.queries.longest % _ALIGNMENT
    return blocks.queries.longest + padding


class Efficient(Kernel):
    """This kernel divides a pass into calls by blocks, and by heads where a 32-bit offset would overflow."""

    name = "efficient"
    title = "memory-efficient attention"
    generations = range(8, 13)
    head_dims = range(8, 1025, 8)
    features = frozenset({DETERMINISTIC})

    def __init__(self, operators: Any = torch.ops.aten, index_limit: int = INDEX_LIMIT) -> None:
        self.operators = operators
        self.index_limit = index_limit
        self._places = weakref.WeakKeyDictionary[Blocks, Tensor]()

    def _places_in_room(self, blocks: Blocks) -> Tensor:
        """Return where the queries lie in the room of all blocks. Every layer asks for the same places."""
        if blocks not in self._places:
            starts = _room(blocks) * np.arange(len(blocks))
            ends = starts + np.diff(blocks.queries.bounds)
            self._places[blocks] = to_device(spread(starts, ends), blocks.device)
        return self._places[blocks]

    def _head_groups(self, q: Tensor, k: Tensor) -> Iterator[tuple[slice, slice]]:
        """Yield the query heads and the key heads of each call.

        The kernel multiplies a token's place by its stride in 32 bits. Where that would overflow, each head runs alone.
        """
        heads = q.shape[1]
        tokens = max(len(q), len(k))
        values_in_a_head = tokens * q.shape[2]
        if values_in_a_head >= self.index_limit:
            raise UserError(f"The attention kernel cannot take {tokens:,} tokens at once. Set chunk_tokens.")
        if heads * values_in_a_head < self.index_limit:
            yield slice(None), slice(None)
            return
        for head in range(heads):
            key_head = head * k.shape[1] // heads
            yield slice(head, head + 1), slice(key_head, key_head + 1)

    @staticmethod
    def _laid_out(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        """Return q, k and v as (1, tokens, heads, dim). The operator takes a batch of one, and shares no key heads."""
        return [for_each_head(x, q.shape[1]).contiguous()[None] for x in (q, k, v)]

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        outs = []
        lses = []
        for heads, key_heads in self._head_groups(q, k):
            tensors = self._laid_out(q[:, heads], k[:, key_heads], v[:, key_heads])
            out, lse, *_ = self.operators._efficient_attention_forward(
                *tensors,
                None,  # There is no bias.
                *_sizes(blocks),
                0.0,  # There is no dropout.
                int(blocks.causal),
                True,  # Return the log-sum-exp.
                scale=scale,
            )
            outs.append(out[0])
            lses.append(lse.transpose(0, 1).flatten(1))  # (blocks, heads, room) -> (heads, blocks x room)
        return join(outs, 1), join(lses)[:, self._places_in_room(blocks)]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        calls = blocks.split(efficient_call_starts(blocks))
        return join_outputs([self._forward(q[queries], k[keys], v[keys], part, scale) for queries, keys, part in calls])

    def _backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, blocks: Blocks, scale: float
    ) -> Grads:
        padded = lse.new_full((len(lse), len(blocks) * _room(blocks)), torch.inf)  # Forward pads it in this way.
        padded[:, self._places_in_room(blocks)] = lse
        by_block = padded.unflatten(1, (len(blocks), -1)).transpose(0, 1)  # (blocks, heads, room)
        dropout_state = torch.empty((), dtype=torch.int64)  # The operator never reads it.
        parts = []
        for heads, key_heads in self._head_groups(q, k):
            grads = self.operators._efficient_attention_backward(
                grad[:, heads].contiguous()[None],
                *self._laid_out(q[:, heads], k[:, key_heads], v[:, key_heads]),
                None,  # There is no bias.
                out[:, heads].contiguous()[None],
                *_sizes(blocks),
                by_block[:, heads].contiguous(),
                0.0,  # There is no dropout.
                dropout_state,
                dropout_state,
                int(blocks.causal),
                False,  # No bias needs a gradient.
                scale=scale,
            )
            parts.append([each[0] for each in grads[:3]])
        dq, dk, dv = (join(each, 1) for each in zip(*parts, strict=True))
        # Each key head was repeated for its query heads, so its gradient is the sum over those.
        dk, dv = (each.unflatten(1, (k.shape[1], -1)).sum(2) for each in (dk, dv))
        return dq, dk, dv

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, blocks: Blocks, scale: float
    ) -> Grads:
        parts = [
            self._backward(grad[queries], q[queries], k[keys], v[keys], out[queries], lse[:, queries], part, scale)
            for queries, keys, part in blocks.split(efficient_call_starts(blocks))
        ]
        return join_gradients(parts)
