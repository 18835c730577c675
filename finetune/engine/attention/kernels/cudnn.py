"""cuDNN's attention for large blocks, with FlashAttention-2 for the rest.

cuDNN is the faster of the two on Hopper and Blackwell, but it builds two plans for each new shape and never frees them.
So it gets only large blocks, and those in few shapes:

- Queries are padded to one of a few lengths. The results of the added queries are dropped.
- The keys of a causal block are padded alike, since no real query sees the added ones.
- The keys of an unmasked block cannot be padded, because every query would see them. They are cut into pieces whose
  lengths are powers of two. FlashAttention-2 takes the short rest, and the results merge by log-sum-exp.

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

# Query-key pairs x heads x head size: a causal block of 4,096 tokens with 32 heads of 128. By estimate, such a block
# saves 20 ms over the layers of an 8B model, so its two plans are repaid once the shape has come 4 to 40 times.
LARGE_BLOCK = 2**35
_ALIGNMENT = 128  # tokens
_FEWEST_KEYS = 1024  # For a shorter piece, merging its result would cost more than cuDNN saves.
_OLDEST_VERSION = 91501  # torch itself avoids 9.15.0 and earlier.


def _power_of_two_within(length: int) -> int:
    return 1 << (length.bit_length() - 1)


def padded_length(length: int, causal: bool = True) -> int:
    """Return the number of queries that cuDNN gets for a block that has `length` of them.

    A causal block pays for its padding twice, in queries and in keys, so it has 16 to 64 lengths in each doubling. An
    unmasked block has 8, because each of them comes with several lengths of keys.
    """
    power = _power_of_two_within(length)
    step = max(min(power // 16, 1024), power // 64) if causal else power // 8
    return length + -length % max(step, _ALIGNMENT)


def key_pieces(queries: int, keys: int, causal: bool, width: int, large: int = LARGE_BLOCK) -> list[int]:
    """Return the lengths of the pieces of a block's keys that cuDNN takes, from the first key on.

    The block has no window, and `width` is its heads times their size. A causal block is one piece, or has none.
    """
    if padded_length(queries, causal) * width >= INDEX_LIMIT:
        return []
    if causal:
        is_large = queries >= _ALIGNMENT // 2 and queries * keys // 2 * width >= large
        return [keys] if is_large else []
    fewest_keys = _FEWEST_KEYS if large else _ALIGNMENT
    most_keys = _power_of_two_within((INDEX_LIMIT - 1) // width)
    pieces = []
    while keys >= fewest_keys:
        piece = min(_power_of_two_within(keys), most_keys)
        if queries * piece * width < large:
            break
        pieces.append(piece)
        keys -= piece
    return pieces


def _dense(tensor: Tensor, length: int) -> Tensor:
    """(tokens, heads, dim) -> (1, heads, length, dim), with one order of strides, as cuDNN's backward needs."""
    if length > len(tensor):
        tensor = torch.cat([tensor, tensor.new_zeros(length - len(tensor), *tensor.shape[1:])])
    return tensor.contiguous()[None].transpose(1, 2)


class _OneDenseBlock(Kernel):
    """cuDNN's two operators, on a single block whose keys already have a length that suits them."""

    def __init__(self, operators: Any) -> None:
        self.operators = operators
        self.lse_tail: tuple[int, ...] = ()  # Some versions of torch give the log-sum-exp a last axis of one.

    @staticmethod
    def _lengths(q: Tensor, k: Tensor, causal: bool) -> tuple[int, int]:
        query_length = padded_length(len(q), causal)
        return query_length, query_length if causal else len(k)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        query_length, key_length = self._lengths(q, k, blocks.causal)
        tensors = _dense(q, query_length), _dense(k, key_length), _dense(v, key_length)
        out, lse, *_ = self.operators._scaled_dot_product_cudnn_attention(
            *tensors, None, True, 0.0, blocks.causal, False, scale=scale
        )  # No bias; with the log-sum-exp; no dropout; no mask for debugging.
        self.lse_tail = tuple(lse.shape[3:])
        return out[0].transpose(0, 1)[: len(q)], lse.reshape(q.shape[1], -1)[:, : len(q)]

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
            None, None, None,  # No bias, and no offsets of queries or keys.
            query_length, key_length, 0.0, blocks.causal, scale=scale,
        )  # fmt: skip
        dq, dk, dv = (each[0].transpose(0, 1) for each in grads)
        return dq[: len(q)], dk[: len(k)], dv[: len(k)]


# A call's kernel, its stretch of the keys, and its blocks.
_Call = tuple[Kernel, slice, Blocks]


class Cudnn(Kernel):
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
        return Flash2.missing() if version >= _OLDEST_VERSION else "it needs a torch with cuDNN 9.15.1 or later"

    @classmethod
    def objection(cls, need: KernelNeed) -> str | None:
        too_wide = need.head_dim > 128 and need.generation != 9
        return super().objection(need) or ("it takes heads beyond 128 only on Hopper" if too_wide else None)

    @classmethod
    def for_self_check(cls) -> Kernel:
        return cls(large=0)

    def _pieces(self, blocks: Blocks, width: int) -> dict[int, list[int]]:
        """Return the pieces of keys that cuDNN takes, by the number of their block."""
        if blocks.window or blocks.queries.longest * blocks.keys.longest * width < self.large:
            return {}
        found = {}
        for number, (queries, keys) in enumerate(blocks):
            sizes = queries.stop - queries.start, keys.stop - keys.start
            if pieces := key_pieces(*sizes, blocks.causal, width, self.large):
                found[number] = pieces
        return found

    def _groups(self, blocks: Blocks, q: Tensor) -> Iterator[tuple[slice, list[_Call]]]:
        """Yield each large block alone, and the small ones between them together: their queries, and their calls."""
        pieces = self._pieces(blocks, q.shape[1] * q.shape[2])
        cuts = [cut for number in pieces for cut in (number, number + 1)]
        first_block = 0
        for queries, keys, part in blocks.split(cuts):
            bounds = list(itertools.accumulate(pieces.get(first_block, ()), initial=keys.start))
            calls: list[_Call] = [(self.dense, slice(*piece), part) for piece in itertools.pairwise(bounds)]
            if bounds[-1] < keys.stop:
                rest = part.with_keys(keys.stop - bounds[-1]) if calls else part
                calls.append((self.flash, slice(bounds[-1], keys.stop), rest))
            yield queries, calls
            first_block += len(part)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        parts = []
        for queries, calls in self._groups(blocks, q):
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
            dq, dk, dv = next(results)
            key_grads = [dk]
            value_grads = [dv]
            for more_dq, dk, dv in results:
                dq = dq.float().add_(more_dq)
                key_grads.append(dk)
                value_grads.append(dv)
            parts.append((dq.to(q.dtype), join(key_grads), join(value_grads)))
        return join_gradients(parts)
