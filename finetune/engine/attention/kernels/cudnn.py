"""This kernel runs cuDNN's attention for large blocks, and FlashAttention-2 for the rest.

cuDNN is the faster of the two on Hopper and Blackwell, but it builds two plans for each new shape and never frees them.
So it gets only large blocks, and those in few shapes:

- Queries are padded to one of a few lengths. The results of the added queries are dropped.
- The keys of a causal block are padded alike, since no real query sees the added ones.
- The keys of an unmasked block cannot be padded, because every query would see them. They are divided into spans
  whose lengths are powers of two. FlashAttention-2 takes the short rest, and the results merge by log-sum-exp.

    91,000 keys  =  65,536 + 16,384 + 8,192   on cuDNN   +   888   on FlashAttention-2

All lengths that cuDNN gets are multiples of 128. That also keeps clear of a NaN in Hopper's backward pass before cuDNN
9.26, which comes when the keys number 64 mod 128.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from finetune.engine.attention.blocks import Blocks
from finetune.engine.attention.kernels.base import (
    HOPPER,
    WINDOWS,
    Grads,
    Kernel,
    KernelNeed,
    join,
    join_gradients,
    join_outputs,
    merge,
)
from finetune.engine.attention.kernels.flash import INDEX_LIMIT, Flash2, has_gpu_build
from finetune.support.errors import first_line

# A block is large if its query-key pairs x heads x head size reach this. A causal block of 4,096 tokens with 32 heads
# of 128 just does. By estimate, such a block saves 20 ms over the layers of an 8B model, so its two plans are repaid
# once the shape has come 4 to 40 times.
LARGE_BLOCK = 2**35
_ALIGNMENT = 128  # Every length that cuDNN gets is a multiple of this many tokens.
_FEWEST_KEYS = 1024  # For a shorter span, merging its result would cost more than cuDNN saves.
_OLDEST_VERSION = 91501  # torch itself avoids 9.15.0 and earlier.
_WIDEST_HEAD = 128  # Only on Hopper does cuDNN take wider heads.


def _power_of_two_within(length: int) -> int:
    return 1 << (length.bit_length() - 1)


def padded_length(length: int, causal: bool = True) -> int:
    """Return the number of queries that cuDNN gets for a block that has `length` of them.

    A causal block pays for its padding twice, in queries and in keys, so it has 16 to 64 lengths in each doubling. An
    unmasked block has 8, because each of them comes with several lengths of keys.
    """
    power = _power_of_two_within(length)
    if causal:
        step = min(power // 16, 1024)
        step = max(step, power // 64)
    else:
        step = power // 8
    step = max(step, _ALIGNMENT)
    padding = -length % step
    return length + padding


def cudnn_key_spans(queries: int, keys: int, causal: bool, width: int, large: int = LARGE_BLOCK) -> list[int]:
    """Return the lengths of the spans of a block's keys that cuDNN takes, from the first key on.

    The block has no window, and `width` is its heads times their size. A causal block is one span, or has none.
    """
    if padded_length(queries, causal) * width >= INDEX_LIMIT:
        return []
    if causal:
        pairs = queries * keys // 2
        is_large = queries >= _ALIGNMENT // 2 and pairs * width >= large
        return [keys] if is_large else []
    fewest_keys = _FEWEST_KEYS if large else _ALIGNMENT
    most_keys = _power_of_two_within((INDEX_LIMIT - 1) // width)
    spans = []
    while keys >= fewest_keys:
        span = min(_power_of_two_within(keys), most_keys)
        if queries * span * width < large:
            break
        spans.append(span)
        keys -= span
    return spans


def _dense(tensor: Tensor, length: int) -> Tensor:
    """Pad (tokens, heads, dim) to (1, heads, length, dim), with one order of strides, as cuDNN's backward needs."""
    if length > len(tensor):
        tensor = torch.cat([tensor, tensor.new_zeros(length - len(tensor), *tensor.shape[1:])])
    return tensor.contiguous()[None].transpose(1, 2)


class _OneDenseBlock(Kernel):
    """This kernel calls cuDNN's two operators on a single block whose keys already have a length that suits them."""

    def __init__(self, operators: Any) -> None:
        self.operators = operators
        self.lse_tail: tuple[int, ...] = ()  # Some versions of torch give the log-sum-exp a last axis of one.

    @staticmethod
    def _lengths(q: Tensor, k: Tensor, causal: bool) -> tuple[int, int]:
        """Return the numbers of queries and of keys that cuDNN gets, with their padding."""
        query_length = padded_length(len(q), causal)
        key_length = query_length if causal else len(k)
        return query_length, key_length

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        query_length, key_length = self._lengths(q, k, blocks.causal)
        tensors = _dense(q, query_length), _dense(k, key_length), _dense(v, key_length)
        out, lse, *_ = self.operators._scaled_dot_product_cudnn_attention(
            *tensors,
            None,  # There is no bias.
            True,  # Return the log-sum-exp.
            0.0,  # There is no dropout.
            blocks.causal,
            False,  # Return no mask for debugging.
            scale=scale,
        )
        self.lse_tail = tuple(lse.shape[3:])
        out = out[0].transpose(0, 1)[: len(q)]
        lse = lse.reshape(q.shape[1], -1)[:, : len(q)]
        return out, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, blocks: Blocks, scale: float
    ) -> Grads:
        query_length, key_length = self._lengths(q, k, blocks.causal)
        # The added queries have a gradient of zero, so they add nothing, whatever their log-sum-exp.
        heads = len(lse)
        lse = torch.cat([lse, lse.new_zeros(heads, query_length - len(q))], 1)
        dropout_state = torch.zeros((), dtype=torch.int64, device=q.device)  # The operator never reads it.
        grads = self.operators._scaled_dot_product_cudnn_attention_backward(
            _dense(grad, query_length), _dense(q, query_length), _dense(k, key_length), _dense(v, key_length),
            _dense(out, query_length), lse.view(1, heads, query_length, *self.lse_tail), dropout_state, dropout_state,
            None, None, None,  # There is no bias, and there are no offsets of queries or keys.
            query_length, key_length, 0.0, blocks.causal, scale=scale,
        )  # fmt: skip
        dq, dk, dv = (each[0].transpose(0, 1) for each in grads)
        return dq[: len(q)], dk[: len(k)], dv[: len(k)]


# A call has a kernel, a span of the keys, and blocks.
_Call = tuple[Kernel, slice, Blocks]


class Cudnn(Kernel):
    """This kernel divides each pass between cuDNN and FlashAttention-2. `large` replaces `LARGE_BLOCK` in checks."""

    name = "cudnn"
    title = "cuDNN attention for large blocks and FlashAttention-2 for the rest"
    generations = range(8, 13)
    dtypes = (torch.bfloat16,)
    head_dims = range(8, 257, 8)
    features = frozenset({WINDOWS})  # Windowed blocks go to FlashAttention-2.

    def __init__(self, operators: Any = torch.ops.aten, large: int = LARGE_BLOCK) -> None:
        self.large = large
        self.dense = _OneDenseBlock(operators)
        self.flash = Flash2(operators)

    @classmethod
    def missing(cls) -> str | None:
        if not has_gpu_build():
            return None
        try:
            version = (torch.version.cuda and torch.backends.cudnn.version()) or 0
        except RuntimeError as error:  # The library path may have an older cuDNN than torch was built with.
            return f"torch cannot load cuDNN ({first_line(error)})"
        if version < _OLDEST_VERSION:
            return "it needs a torch with cuDNN 9.15.1 or later"
        return Flash2.missing()

    @classmethod
    def objection(cls, need: KernelNeed) -> str | None:
        objection = super().objection(need)
        if objection:
            return objection
        if need.head_dim > _WIDEST_HEAD and need.generation != HOPPER:
            return f"it takes heads beyond {_WIDEST_HEAD} only on Hopper"
        return None

    @classmethod
    def for_self_check(cls) -> Kernel:
        return cls(large=0)

    def _key_spans(self, blocks: Blocks, width: int) -> dict[int, list[int]]:
        """Return the lengths of the spans of keys that cuDNN takes, by the number of their block."""
        if blocks.window or blocks.queries.longest * blocks.keys.longest * width < self.large:
            return {}
        spans_by_block = {}
        for number, (queries, keys) in enumerate(blocks):
            query_count = queries.stop - queries.start
            key_count = keys.stop - keys.start
            spans = cudnn_key_spans(query_count, key_count, blocks.causal, width, self.large)
            if spans:
                spans_by_block[number] = spans
        return spans_by_block

    def _groups(self, blocks: Blocks, q: Tensor) -> Iterator[tuple[slice, list[_Call]]]:
        """Yield the queries and the calls of each group: a large block, or all small blocks between two large ones."""
        spans_by_block = self._key_spans(blocks, width=q.shape[1] * q.shape[2])
        group_starts = [start for number in spans_by_block for start in (number, number + 1)]
        first_block = 0
        for queries, keys, part in blocks.split(group_starts):
            spans = spans_by_block.get(first_block, ())
            bounds = list(itertools.accumulate(spans, initial=keys.start))
            calls: list[_Call] = [(self.dense, slice(start, stop), part) for start, stop in itertools.pairwise(bounds)]
            rest_start = bounds[-1]
            if rest_start < keys.stop:
                rest = part.with_keys(keys.stop - rest_start) if calls else part
                calls.append((self.flash, slice(rest_start, keys.stop), rest))
            yield queries, calls
            first_block += len(part)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        parts = []
        for queries, calls in self._groups(blocks, q):
            # A generator makes each call only when the result before it has been merged.
            results = (kernel.forward(q[queries], k[keys], v[keys], part, scale) for kernel, keys, part in calls)
            out, lse = next(results)
            for more in results:
                out, lse = merge(out, lse, *more)
            parts.append((out.to(q.dtype), lse))
        return join_outputs(parts)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, blocks: Blocks, scale: float
    ) -> Grads:
        parts = []
        for queries, calls in self._groups(blocks, q):
            results = (
                kernel.backward(grad[queries], q[queries], k[keys], v[keys], out[queries], lse[:, queries], part, scale)
                for kernel, keys, part in calls
            )
            # The calls share their queries, so dq is a sum. Each call has other keys, so dk and dv are joined.
            dq, dk, dv = next(results)
            key_grads = [dk]
            value_grads = [dv]
            for more_dq, dk, dv in results:
                dq = dq.float().add_(more_dq)
                key_grads.append(dk)
                value_grads.append(dv)
            parts.append((dq.to(q.dtype), join(key_grads), join(value_grads)))
        return join_gradients(parts)
