"""torch's memory-efficient attention on NVIDIA GPUs, for what no flash kernel takes: fp32, and heads over 256."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.attention.blocks import Blocks
from finetune.attention.kernels.base import DETERMINISTIC, Grads, Kernel, join_gradients, join_outputs
from finetune.batching.blocks import spread
from finetune.system.devices import to_device

_ALIGNED = 32  # the kernel gives each block's log-sum-exp as much room as the longest needs, in multiples of this
_MOST_PADDING = 4  # times a call's queries


def _calls(blocks: Blocks) -> Iterator[tuple[slice, slice, Blocks]]:
    """Start another call where that room would be mostly padding."""
    cuts, first, longest, bounds = [], 0, 0, blocks.queries.bounds
    for number, size in enumerate(np.diff(bounds).tolist()):
        longest = max(longest, size)
        if (number + 1 - first) * longest > _MOST_PADDING * (bounds[number + 1] - bounds[first]):
            first, longest = number, size
            cuts.append(number)
    return blocks.split(cuts)


def _room(blocks: Blocks) -> tuple[int, Tensor]:
    """The room of each block, and where the queries lie in that of all."""
    room = -(-blocks.queries.longest // _ALIGNED) * _ALIGNED
    starts = room * np.arange(len(blocks))
    return room, to_device(spread(starts, starts + np.diff(blocks.queries.bounds)), blocks.device)


def _laid_out(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """The kernel shares no key heads."""
    return [q.contiguous()[None], *(x.repeat_interleave(q.shape[1] // x.shape[1], 1)[None] for x in (k, v))]


def _sizes(blocks: Blocks) -> tuple[Any, ...]:
    return blocks.queries.offsets, blocks.keys.offsets, blocks.queries.longest, blocks.keys.longest


class Efficient(Kernel):
    name, title, devices, generations = "efficient", "memory-efficient attention", ("cuda",), range(8, 13)
    head_dims, features = range(8, 1025, 8), frozenset({DETERMINISTIC})

    def __init__(self, operators: Any = torch.ops.aten) -> None:
        self.operators = operators

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        parts = []
        for queries, keys, part in _calls(blocks):
            out, lse, *_ = self.operators._efficient_attention_forward(
                *_laid_out(q[queries], k[keys], v[keys]), None, *_sizes(part), 0.0, int(part.causal), True, scale=scale
            )
            parts.append((out[0], lse.transpose(0, 1).flatten(1)[:, _room(part)[1]]))  # from (blocks, heads, room)
        return join_outputs(parts)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, blocks: Blocks, scale: float
    ) -> Grads:
        parts, unused = [], torch.empty((), dtype=torch.int64)  # dropout's seed and offset
        for queries, keys, part in _calls(blocks):
            room, places = _room(part)
            padded = lse.new_full((len(lse), len(part) * room), torch.inf)  # as forward pads it
            padded[:, places] = lse[:, queries]
            dq, dk, dv, _ = self.operators._efficient_attention_backward(
                grad[queries].contiguous()[None], *_laid_out(q[queries], k[keys], v[keys]), None,
                out[queries].contiguous()[None], *_sizes(part),
                padded.unflatten(1, (-1, room)).transpose(0, 1).contiguous(),
                0.0, unused, unused, int(part.causal), False, scale=scale,
            )  # fmt: skip
            parts.append([dq[0], *(x[0].unflatten(1, (k.shape[1], -1)).sum(2) for x in (dk, dv))])
        return join_gradients(parts)
