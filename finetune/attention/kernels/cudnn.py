"""cuDNN's attention for large dense blocks, with FlashAttention-2 for the rest.

cuDNN is the faster on Hopper, but it builds a plan for each new shape. That pays only for a large block, such as a
book, whose plan every layer then uses again.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from finetune.attention.blocks import Blocks
from finetune.attention.kernels.base import WINDOWS, Grads, Kernel, join_gradients, join_outputs
from finetune.attention.kernels.flash import INDEX_LIMIT, Flash2

# Query-key pairs x heads x head size: a causal block of 16,384 tokens with 32 heads of 128. By estimate, such a block
# saves about 10 ms a layer, which over a model's layers repays a plan.
LARGE_BLOCK = 2**39


def _dense(*tensors: Tensor) -> list[Tensor]:
    """(tokens, heads, dim) -> (1, heads, tokens, dim). All get one order of strides, which cuDNN's backward needs."""
    return [x.contiguous()[None].transpose(1, 2) for x in tensors]


class Cudnn(Kernel):
    name, title = "cudnn", "cuDNN attention for large blocks and FlashAttention-2 for the rest"
    devices, generations = ("cuda",), range(8, 13)
    dtypes, head_dims, features = (torch.bfloat16,), range(8, 129, 8), frozenset({WINDOWS})  # through FlashAttention-2

    def __init__(self, operators: Any = torch.ops.aten, large: int = LARGE_BLOCK) -> None:
        self.operators, self.large, self.flash = operators, large, Flash2(operators)
        self.lse_tail: tuple[int, ...] = ()  # some torch versions give the log-sum-exp a last axis of one

    @classmethod
    def missing(cls) -> str | None:
        usable = torch.version.cuda and (torch.backends.cudnn.version() or 0) >= 90000
        return Flash2.missing() if usable else "it needs a torch that was built with cuDNN 9"

    @classmethod
    def for_self_check(cls) -> Kernel:
        return cls(large=0)

    def _is_large(self, queries: slice, keys: slice, causal: bool, width: int) -> bool:
        sizes = queries.stop - queries.start, keys.stop - keys.start
        work = sizes[0] * sizes[1] * width // (2 if causal else 1)
        return work >= self.large and min(sizes) >= 64 and max(sizes) * width < INDEX_LIMIT

    def _calls(self, blocks: Blocks, q: Tensor) -> Iterator[tuple[slice, slice, Blocks, bool]]:
        """Each large block alone, and the small ones between them together."""
        width = q.shape[1] * q.shape[2]
        possible = not blocks.window and blocks.queries.longest * blocks.keys.longest * width >= self.large
        large = [
            n for n, block in enumerate(blocks if possible else ()) if self._is_large(*block, blocks.causal, width)
        ]
        for queries, keys, part in blocks.split([cut for number in large for cut in (number, number + 1)]):
            yield (
                queries,
                keys,
                part,
                possible and len(part) == 1 and self._is_large(queries, keys, blocks.causal, width),
            )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        parts = []
        for queries, keys, part, is_large in self._calls(blocks, q):
            run = self._forward_large if is_large else self.flash.forward
            parts.append(run(q[queries], k[keys], v[keys], part, scale))
        return join_outputs(parts)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, blocks: Blocks, scale: float
    ) -> Grads:
        parts = []
        for queries, keys, part, is_large in self._calls(blocks, q):
            run = self._backward_large if is_large else self.flash.backward
            parts.append(run(grad[queries], q[queries], k[keys], v[keys], out[queries], lse[:, queries], part, scale))
        return join_gradients(parts)

    def _forward_large(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        bias, with_lse, dropout = None, True, 0.0
        out, lse, *_ = self.operators._scaled_dot_product_cudnn_attention(
            *_dense(q, k, v), bias, with_lse, dropout, blocks.causal, False, scale=scale
        )
        self.lse_tail = tuple(lse.shape[3:])
        return out[0].transpose(0, 1), lse.reshape(q.shape[1], len(q))

    def _backward_large(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, blocks: Blocks, scale: float
    ) -> Grads:
        # A copy, since a slice of it may not be aligned as cuDNN needs.
        lse = lse.clone(memory_format=torch.contiguous_format).view(1, *lse.shape, *self.lse_tail)
        seed = offset = torch.zeros((), dtype=torch.int64, device=q.device)  # dropout's, never read
        bias = query_offsets = key_offsets = None
        grads = self.operators._scaled_dot_product_cudnn_attention_backward(
            *_dense(grad, q, k, v, out), lse, seed, offset, bias, query_offsets, key_offsets, len(q), len(k),
            0.0, blocks.causal, scale=scale,
        )  # fmt: skip
        dq, dk, dv = (x[0].transpose(0, 1) for x in grads)
        return dq, dk, dv
