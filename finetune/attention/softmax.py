"""Attention over a stream of prefix trees: run each pass through a kernel, and merge by log-sum-exp."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from finetune.attention.blocks import DevicePass
from finetune.attention.kernels.base import Grads, Kernel
from finetune.batching.blocks import Pass


class Attention(Protocol):
    """Over the whole stream, for this rank's heads. Shapes are the kernels'."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Grads: ...


class BlockAttention:
    def __init__(self, kernel: Kernel, device: torch.device, passes: Sequence[Pass]) -> None:
        self.kernel, self.passes = kernel, [DevicePass(plan, device) for plan in passes]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        first, *others = self.passes
        out, lse = self.kernel.forward(q, k[first.keys], v[first.keys], first.blocks, scale)
        if others:
            out = out.float()
        for other in others:
            queries, keys, blocks = other.queries, other.keys, other.blocks
            part, part_lse = self.kernel.forward(q[queries], k[keys], v[keys], blocks, scale)
            share = torch.sigmoid(part_lse - lse[:, queries]).T[:, :, None]  # of the softmax, that these keys take
            out[queries] = torch.lerp(out[queries], part.float(), share)
            lse[:, queries] = torch.logaddexp(lse[:, queries], part_lse)
        return out.to(q.dtype), lse

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float) -> Grads:
        totals: list[Tensor] = []
        for each in self.passes:
            queries, keys, blocks = each.queries, each.keys, each.blocks
            # Given the merged output and log-sum-exp, a kernel returns exactly its own keys' share of the gradient.
            parts = self.kernel.backward(
                grad[queries], q[queries], k[keys], v[keys], out[queries], lse[:, queries], blocks, scale
            )
            if not totals and parts[1].shape == k.shape:
                totals = [part.float() if len(self.passes) > 1 else part for part in parts]
                continue
            totals = totals or [torch.zeros(x.shape, device=x.device) for x in (q, k, v)]
            for total, take, part in zip(totals, (queries, keys, keys), parts, strict=True):
                if isinstance(take, slice):
                    total[take].add_(part)
                else:
                    total.index_add_(0, take, part.float())
        return totals[0].to(q.dtype), totals[1].to(q.dtype), totals[2].to(q.dtype)
