"""Attention over a stream of prefix trees: run each pass through a kernel, and merge by log-sum-exp."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from finetune.batching.blocks import AttentionPass
from finetune.engine.attention.blocks import DevicePass
from finetune.engine.attention.kernels.base import Grads, Kernel, join_outputs, merge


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
    """The causal passes take each query once, in order. The others add more keys to some of them."""

    def __init__(self, kernel: Kernel, device: torch.device, passes: Sequence[AttentionPass]) -> None:
        self.kernel, self.passes = kernel, [DevicePass(plan, device) for plan in passes]

    def _run(self, each: DevicePass, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        return self.kernel.forward(q[each.queries], k[each.keys], v[each.keys], each.blocks, scale)

    def merge(
        self, each: DevicePass, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Tensor:
        """Let some queries see more keys. Returns the output in fp32, and changes the log-sum-exp in place."""
        out = out.float()
        queries = each.queries
        out[queries], lse[:, queries] = merge(out[queries], lse[:, queries], *self._run(each, q, k, v, scale))
        return out

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        out, lse = join_outputs([self._run(each, q, k, v, scale) for each in self.passes if each.blocks.causal])
        for other in (each for each in self.passes if not each.blocks.causal):
            out = self.merge(other, q, k, v, out, lse, scale)
        return out.to(q.dtype), lse

    def _gradients(self, each: DevicePass, tensors: Sequence[Tensor], scale: float) -> Grads:
        """Given the merged output and log-sum-exp, a kernel returns exactly its own keys' share of the gradient."""
        (grad, q, k, v, out, lse), queries, keys = tensors, each.queries, each.keys
        return self.kernel.backward(
            grad[queries], q[queries], k[keys], v[keys], out[queries], lse[:, queries], each.blocks, scale
        )

    def add_gradients(self, each: DevicePass, totals: list[Tensor], tensors: Sequence[Tensor], scale: float) -> None:
        """`totals` are those of q, k and v in fp32, or of q alone. `tensors` are the arguments of `backward`."""
        parts = self._gradients(each, tensors, scale)
        for total, take, part in zip(totals, (each.queries, each.keys, each.keys), parts, strict=False):
            _add(total, take, part)

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float) -> Grads:
        (first, *others), tensors = self.passes, (grad, q, k, v, out, lse)
        sizes = first.blocks.queries.bounds[-1], first.blocks.keys.bounds[-1]
        if isinstance(first.keys, slice) and sizes == (len(q), len(k)):
            totals = [part.float() if others else part for part in self._gradients(first, tensors, scale)]
        else:
            totals, others = [torch.zeros(x.shape, device=q.device) for x in (q, k, v)], self.passes
        for each in others:
            self.add_gradients(each, totals, tensors, scale)
        return totals[0].to(q.dtype), totals[1].to(q.dtype), totals[2].to(q.dtype)
