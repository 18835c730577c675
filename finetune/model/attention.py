"""Attention over a stream of prefix trees: run each pass through a kernel, and merge by log-sum-exp."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from finetune.batching.blocks import Pass
from finetune.model.kernels import Blocks, Grads, Kernel


class Attention(Protocol):
    """Over the whole stream, for this rank's heads. Shapes are the kernels'."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Grads: ...


class Exchange(Protocol):
    """Trades a slice of the tokens with all heads for all tokens with a slice of the heads, and back."""

    def to_heads(self, like_queries: Sequence[Tensor], like_keys: Sequence[Tensor]) -> list[Tensor]: ...

    def to_tokens(self, like_queries: Sequence[Tensor], like_keys: Sequence[Tensor]) -> list[Tensor]: ...


class NoExchange:
    """For a rank that holds the whole stream."""

    def to_heads(self, like_queries: Sequence[Tensor], like_keys: Sequence[Tensor]) -> list[Tensor]:
        return [*like_queries, *like_keys]

    to_tokens = to_heads


class BlockAttention:
    def __init__(self, kernel: Kernel, device: torch.device, passes: Sequence[Pass]) -> None:
        self.kernel, self.passes = kernel, [Blocks(plan, device) for plan in passes]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        first, *others = self.passes
        out, lse = self.kernel.forward(q, k[first.keys.take], v[first.keys.take], first, scale)
        if others:
            out = out.float()
        for blocks in others:
            rows, keys = blocks.queries.take, blocks.keys.take
            part, part_lse = self.kernel.forward(q[rows], k[keys], v[keys], blocks, scale)
            share = torch.sigmoid(part_lse - lse[:, rows]).T[:, :, None]  # of the softmax, that these keys take
            out[rows] = torch.lerp(out[rows], part.float(), share)
            lse[:, rows] = torch.logaddexp(lse[:, rows], part_lse)
        return out.to(q.dtype), lse

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float) -> Grads:
        totals: list[Tensor] = []
        for blocks in self.passes:
            rows, keys = blocks.queries.take, blocks.keys.take
            # Given the merged output and log-sum-exp, a kernel returns exactly its own keys' share of the gradient.
            parts = self.kernel.backward(grad[rows], q[rows], k[keys], v[keys], out[rows], lse[:, rows], blocks, scale)
            if not totals and parts[1].shape == k.shape:
                totals = [part.float() if len(self.passes) > 1 else part for part in parts]
                continue
            totals = totals or [torch.zeros(x.shape, device=x.device) for x in (q, k, v)]
            for total, take, part in zip(totals, (rows, keys, keys), parts, strict=True):
                if isinstance(take, slice):
                    total[take].add_(part)
                else:
                    total.index_add_(0, take, part.float())
        return totals[0].to(q.dtype), totals[1].to(q.dtype), totals[2].to(q.dtype)
