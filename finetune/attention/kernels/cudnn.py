"""cuDNN's attention for large causal blocks, with FlashAttention-2 for the rest.

cuDNN is the faster on Hopper, but it builds two plans for each new length and never frees them. So it gets only large
blocks, such as a book, padded to one of a few lengths. Those are multiples of 128, which also keeps clear of a NaN in
Hopper's backward pass before cuDNN 9.26, when the keys number 64 mod 128. Only a causal block can be padded: there, no
real query sees the added keys.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from finetune.attention.blocks import Blocks
from finetune.attention.kernels.base import WINDOWS, Grads, Kernel, Need, join_gradients, join_outputs
from finetune.attention.kernels.flash import INDEX_LIMIT, Flash2
from finetune.basics.errors import first_line

# Query-key pairs x heads x head size: a causal block of 16,384 tokens with 32 heads of 128. By estimate, such a block
# saves about 10 ms a layer, which over a model's layers repays a plan.
LARGE_BLOCK = 2**39


_OLDEST = 91501  # torch itself avoids 9.15.0 and earlier


def padded_length(length: int) -> int:
    """A multiple of 1,024, and one of 64 for each doubling beyond 65,536. The self-check's blocks get one of 128."""
    step = 128 if length < 1024 else max(1024, 1 << (length.bit_length() - 7))
    return length + -length % step


def _dense(*tensors: Tensor) -> list[Tensor]:
    """(tokens, heads, dim) -> (1, heads, padded tokens, dim), with one order of strides, as cuDNN's backward needs."""
    extra = padded_length(len(tensors[0])) - len(tensors[0])
    padded = (torch.cat([x, x.new_zeros(extra, *x.shape[1:])]) if extra else x for x in tensors)
    return [x.contiguous()[None].transpose(1, 2) for x in padded]


class Cudnn(Kernel):
    name, title = "cudnn", "cuDNN attention for large blocks and FlashAttention-2 for the rest"
    devices, generations = ("cuda",), range(8, 13)
    dtypes, head_dims, features = (torch.bfloat16,), range(8, 257, 8), frozenset({WINDOWS})  # through FlashAttention-2

    def __init__(self, operators: Any = torch.ops.aten, large: int = LARGE_BLOCK) -> None:
        self.operators, self.large, self.flash = operators, large, Flash2(operators)
        self.lse_tail: tuple[int, ...] = ()  # some torch versions give the log-sum-exp a last axis of one

    @classmethod
    def missing(cls) -> str | None:
        try:
            version = (torch.version.cuda and torch.backends.cudnn.version()) or 0
        except RuntimeError as error:  # as when the library path has an older one than torch was built with
            return f"torch cannot load cuDNN ({first_line(error)})"
        return Flash2.missing() if version >= _OLDEST else "it needs a torch with cuDNN 9.15.1 or later"

    @classmethod
    def objection(cls, need: Need) -> str | None:
        too_wide = need.head_dim > 128 and need.generation != 9
        return super().objection(need) or ("it takes heads beyond 128 only on Hopper" if too_wide else None)

    @classmethod
    def for_self_check(cls) -> Kernel:
        return cls(large=0)

    def _is_large(self, tokens: slice, width: int) -> bool:
        length = tokens.stop - tokens.start
        return length >= 64 and length**2 * width // 2 >= self.large and padded_length(length) * width < INDEX_LIMIT

    def _calls(self, blocks: Blocks, q: Tensor) -> Iterator[tuple[slice, slice, Blocks, bool]]:
        """Each large block alone, and the small ones between them together."""
        width, large = q.shape[1] * q.shape[2], {}
        if blocks.causal and not blocks.window and blocks.queries.longest**2 * width >= self.large:
            large = {tokens.start: n for n, (tokens, _) in enumerate(blocks) if self._is_large(tokens, width)}
        for queries, keys, part in blocks.split([cut for number in large.values() for cut in (number, number + 1)]):
            yield queries, keys, part, queries.start in large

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
        return out[0].transpose(0, 1)[: len(q)], lse.reshape(q.shape[1], -1)[:, : len(q)]

    def _backward_large(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, blocks: Blocks, scale: float
    ) -> Grads:
        # The added queries have a gradient of zero, so they add nothing, whatever their log-sum-exp.
        heads, length = len(lse), padded_length(len(q))
        lse = torch.cat([lse, lse.new_zeros(heads, length - len(q))], 1).view(1, heads, length, *self.lse_tail)
        seed = offset = torch.zeros((), dtype=torch.int64, device=q.device)  # dropout's, never read
        bias = query_offsets = key_offsets = None
        grads = self.operators._scaled_dot_product_cudnn_attention_backward(
            *_dense(grad, q, k, v, out), lse, seed, offset, bias, query_offsets, key_offsets, length, length,
            0.0, blocks.causal, scale=scale,
        )  # fmt: skip
        dq, dk, dv = (x[0].transpose(0, 1)[: len(q)] for x in grads)
        return dq, dk, dv
