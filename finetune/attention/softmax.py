"""Attention over a stream of prefix trees: run each pass through a kernel, and merge by log-sum-exp."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from finetune.attention.blocks import DevicePass
from finetune.attention.kernels.base import Grads, Kernel, join_outputs
from finetune.batching.blocks import Pass


class Attention(Protocol):
    """Over the whole stream, for this rank's heads. Shapes are the kernels'."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Grads: ...


def _add(total: Tensor, take: slice | Tensor, part: Tensor) -> None:
    if isinstance(take, slice):
        total[take].add_(part)
    else:
        total.index_add_(0, take, part.float())


class BlockAttention:
    """The causal passes take each query once, in order. The others add more keys to some of them.

    With `graded`, backward gives the gradients of the keys and values at those places only.
    """

    def __init__(
        self, kernel: Kernel, device: torch.device, passes: Sequence[Pass], graded: np.ndarray | None = None
    ) -> None:
        self.kernel, self.graded = kernel, graded
        self.passes = [DevicePass(plan, device, graded) for plan in passes]

    def _run(self, each: DevicePass, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        return self.kernel.forward(q[each.queries], k[each.keys], v[each.keys], each.blocks, scale)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        out, lse = join_outputs([self._run(each, q, k, v, scale) for each in self.passes if each.blocks.causal])
        for other in (each for each in self.passes if not each.blocks.causal):
            out, queries, (part, part_lse) = out.float(), other.queries, self._run(other, q, k, v, scale)
            share = torch.sigmoid(part_lse - lse[:, queries]).T[:, :, None]  # of the softmax, that these keys take
            out[queries] = torch.lerp(out[queries], part.float(), share)
            lse[:, queries] = torch.logaddexp(lse[:, queries], part_lse)
        return out.to(q.dtype), lse

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float) -> Grads:
        totals: list[Tensor] = []
        key_count = len(k) if self.graded is None else len(self.graded)
        for each in self.passes:
            queries, keys, blocks = each.queries, each.keys, each.blocks
            # Given the merged output and log-sum-exp, a kernel returns exactly its own keys' share of the gradient.
            dq, dk, dv = self.kernel.backward(
                grad[queries], q[queries], k[keys], v[keys], out[queries], lse[:, queries], blocks, scale
            )
            if not totals and isinstance(each.slots, slice) and (len(dq), len(dk)) == (len(q), len(k)):
                totals = [part.float() if len(self.passes) > 1 else part for part in (dq, dk, dv)]
                continue
            shapes = q.shape, *[(key_count, *k.shape[1:])] * 2
            totals = totals or [torch.zeros(shape, device=q.device) for shape in shapes]
            _add(totals[0], queries, dq)
            _add(totals[1], each.slots, dk[each.sources])
            _add(totals[2], each.slots, dv[each.sources])
        return totals[0].to(q.dtype), totals[1].to(q.dtype), totals[2].to(q.dtype)
