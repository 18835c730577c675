"""This kernel computes attention in plain torch, for any device that has nothing faster."""

from collections.abc import Iterator

import torch
from torch import Tensor

from finetune.engine.attention.blocks import Blocks
from finetune.engine.attention.kernels.base import Grads, Kernel, grouped, ungrouped


class Portable(Kernel):
    """This kernel computes in fp32, a strip of queries at a time, so that memory is linear in length.

    `strip_scores` is about the most scores that a strip holds, over all heads.
    """

    name = "portable"
    title = "portable attention (slow)"

    def __init__(self, strip_scores: int = 2**26) -> None:
        self.strip_scores = strip_scores

    @classmethod
    def for_self_check(cls) -> Kernel:
        return cls(strip_scores=4000)

    def _strips(self, q: Tensor, k: Tensor, blocks: Blocks, scale: float) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yield each strip's queries, keys and masked scores. `q` and `k` are laid out as `grouped` returns them."""
        heads = q.shape[0] * q.shape[1]
        width = min(blocks.keys.longest, 2 * blocks.window) if blocks.window else blocks.keys.longest
        queries_that_fit = self.strip_scores // (heads * width)
        height = max(1, min(queries_that_fit, width))
        for queries, keys in blocks.strips(height):
            scores = q[:, :, queries] @ k[:, :, keys].mT * scale
            if blocks.causal:
                scores.masked_fill_(blocks.hidden(*scores.shape[-2:]), -torch.inf)
            yield queries, keys, scores

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        dtype = q.dtype
        q, k, v = grouped(k.shape[1], q.shape[1], q.float(), k.float(), v.float())
        out = torch.empty_like(q)
        lse = q.new_empty(q.shape[:3])
        for queries, keys, scores in self._strips(q, k, blocks, scale):
            lse[:, :, queries] = scores.logsumexp(-1)
            out[:, :, queries] = scores.softmax(-1) @ v[:, :, keys]
        return ungrouped(out).to(dtype), lse.flatten(0, 1)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, blocks: Blocks, scale: float
    ) -> Grads:
        dtype = q.dtype
        kv_heads = k.shape[1]
        dk = torch.zeros(k.shape, device=k.device)
        dv = torch.zeros(k.shape, device=k.device)
        grad, q, k, v, out = grouped(kv_heads, q.shape[1], *(x.float() for x in (grad, q, k, v, out)))
        dq = torch.empty_like(q)
        lse = lse.unflatten(0, (kv_heads, -1))
        # A softmax's backward subtracts the weighted mean of its weights' gradients. That mean equals grad . out.
        mean = (grad * out).sum(-1, keepdim=True)
        for queries, keys, scores in self._strips(q, k, blocks, scale):
            weights = (scores - lse[:, :, queries, None]).exp()
            scores_grad = weights * (grad[:, :, queries] @ v[:, :, keys].mT - mean[:, :, queries]) * scale
            dq[:, :, queries] = scores_grad @ k[:, :, keys]
            dk[keys] += (scores_grad.mT @ q[:, :, queries]).sum(1).transpose(0, 1)
            dv[keys] += (weights.mT @ grad[:, :, queries]).sum(1).transpose(0, 1)
        return ungrouped(dq).to(dtype), dk.to(dtype), dv.to(dtype)
