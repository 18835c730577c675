"""These kernels run FlashAttention 2, 3 and 4 on NVIDIA GPUs. Each takes a whole pass in one variable-length call."""

import importlib
import importlib.metadata
import importlib.util
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from finetune.engine.attention.blocks import Blocks
from finetune.engine.attention.kernels.base import (
    BLACKWELL,
    HOPPER,
    Grads,
    Kernel,
    KernelNeed,
    for_each_head,
    join_gradients,
)

INDEX_LIMIT = 2**31  # An offset of this size overflows a signed 32-bit integer.
_BLOCK_PADDING = 128  # The backward pass adds this many tokens to each block in its work space.
_HEAD_ROUNDING = 64  # The kernel rounds the head size up, at most to a multiple of this.


def flash_call_starts(blocks: Blocks, heads: int, head_dim: int, limit: int = INDEX_LIMIT) -> list[int]:
    """Return the blocks that must start a new call, so that no block's start overflows backward's 32-bit offsets.

    Offsets within a block are 64-bit, so one block may be of any length.
    """
    rounded_dim = head_dim + -head_dim % _HEAD_ROUNDING
    values_per_token = heads * rounded_dim
    starts = blocks.queries.bounds
    last_start = starts[-2] + _BLOCK_PADDING * len(blocks)
    if last_start * values_per_token < limit:
        return []
    call_starts = []
    first = 0  # The current call starts at this block.
    for number in range(1, len(blocks)):
        start_in_call = starts[number] - starts[first] + _BLOCK_PADDING * (number - first)
        if start_in_call * values_per_token >= limit:
            call_starts.append(number)
            first = number
    return call_starts


def has_gpu_build() -> bool:
    """Return whether this torch was built for GPUs.

    A torch for CPUs asks about a GPU's kernels only to plan, and then assumes those that torch builds in.
    """
    return bool(torch.version.cuda or torch.version.hip)


def _window_sides(blocks: Blocks) -> tuple[int, int]:
    """Return how many keys a query sees before its token and after it, where -1 means no limit."""
    return (blocks.window - 1, 0) if blocks.window else (-1, -1)


def _window_options(blocks: Blocks) -> dict[str, int]:
    if not blocks.window:
        return {}
    left, right = _window_sides(blocks)
    return {"window_size_left": left, "window_size_right": right}


class Flash2(Kernel):
    """This kernel calls the build inside torch, through its private operators, since those return the log-sum-exp.

    The later versions are subclasses that replace `_forward` and `_backward`. Tests pass stand-ins as `operators`.
    """

    name = "flash2"
    title = "FlashAttention-2"
    generations: ClassVar[Sequence[int]] = range(8, 13)
    dtypes = (torch.bfloat16,)
    head_dims = range(8, 257, 8)

    def __init__(self, operators: Any = torch.ops.aten, index_limit: int = INDEX_LIMIT) -> None:
        self.operators = operators
        self.index_limit = index_limit

    @classmethod
    def missing(cls) -> str | None:
        is_left_out = has_gpu_build() and not torch.backends.cuda.is_flash_attention_available()
        return "this torch was built without it" if is_left_out else None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        return self._forward(q.contiguous(), k.contiguous(), v.contiguous(), blocks, scale)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, blocks: Blocks, scale: float
    ) -> Grads:
        call_starts = flash_call_starts(blocks, q.shape[1], q.shape[2], self.index_limit)
        parts = []
        for queries, keys, part in blocks.split(call_starts):
            tensors = grad[queries], q[queries], k[keys], v[keys], out[queries], lse[:, queries]
            parts.append(self._backward([x.contiguous() for x in tensors], part, scale))
        return join_gradients(parts)

    @staticmethod
    def _settings(blocks: Blocks) -> tuple[Any, ...]:
        """Return the positional arguments that follow the tensors in both of torch's operators."""
        queries = blocks.queries
        keys = blocks.keys
        dropout = 0.0
        return queries.offsets, keys.offsets, queries.longest, keys.longest, dropout, blocks.causal

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        if blocks.queries.longest == 1:
            # With grouped heads the kernel would take its decoding path, which splits only long keys, and so lays out
            # its results in a way that no small self-check can vouch for.
            k, v = (for_each_head(x, q.shape[1]) for x in (k, v))
        settings = self._settings(blocks)
        return_debug_mask = False
        out, lse, *_ = self.operators._flash_attention_forward(
            q, k, v, *settings, return_debug_mask, scale=scale, **_window_options(blocks)
        )
        return out, lse

    def _backward(self, tensors: list[Tensor], blocks: Blocks, scale: float) -> Grads:
        """Make one backward call. `tensors` are grad, q, k, v, out and lse, all contiguous."""
        # These two hold dropout's random state. The kernel checks them but, with no dropout, never reads them.
        device = tensors[0].device
        random_state = torch.empty((2,), dtype=torch.uint64, device=device)
        unused = torch.empty((), dtype=torch.uint64, device=device)
        dq, dk, dv = self.operators._flash_attention_backward(
            *tensors, *self._settings(blocks), random_state, unused, scale=scale, **_window_options(blocks)
        )
        return dq, dk, dv


class Flash3(Flash2):
    """This kernel calls the operators of the separate package. torch's switch for it would change every caller."""

    name = "flash3"
    title = "FlashAttention-3"
    generations = (HOPPER,)
    _MODULE = "flash_attn_interface"

    def __init__(self, operators: Any = None, index_limit: int = INDEX_LIMIT) -> None:
        if operators is None:
            importlib.import_module(self._MODULE)  # The import registers the operators.
        super().__init__(operators or torch.ops.flash_attn_3, index_limit)

    @classmethod
    def missing(cls) -> str | None:
        if importlib.util.find_spec(cls._MODULE):
            return None
        return "it is not installed; build the `hopper` folder of Dao-AILab/flash-attention"

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        queries = blocks.queries
        keys = blocks.keys
        out, lse, *_ = self.operators.fwd(
            q, k, v,
            *[None] * 4,  # There are no new keys, new values, second query or output buffer.
            queries.offsets, keys.offsets,
            *[None] * 3,  # There are no offsets of new keys, and no used lengths.
            queries.longest, keys.longest,
            *[None] * 9,  # There is no paging, and there are no rotary tables or fp8 scales.
            scale, blocks.causal, *_window_sides(blocks),
            0, 0.0,  # There is no chunking, and no softcap.
            True,  # This is the layout of the rotary tables.
            None,  # There is no precomputed schedule.
            1,  # The keys stay in one split, as for training.
            None,  # The kernel packs the heads as it likes.
            0,  # No multiprocessors are set aside.
        )  # fmt: skip
        return out, lse.contiguous()

    def _backward(self, tensors: list[Tensor], blocks: Blocks, scale: float) -> Grads:
        queries = blocks.queries
        keys = blocks.keys
        _, q, k, v, _, _ = tensors
        dq, dk, dv = (torch.empty_like(x) for x in (q, k, v))
        self.operators.bwd(
            *tensors, dq, dk, dv,
            queries.offsets, keys.offsets,
            None, None,  # There are no used lengths.
            queries.longest, keys.longest,
            scale, blocks.causal, *_window_sides(blocks),
            0.0,  # There is no softcap.
            torch.are_deterministic_algorithms_enabled(),
            0,  # No multiprocessors are set aside.
        )  # fmt: skip
        return dq, dk, dv


class Flash4(Flash2):
    """This kernel calls the two functions of flash-attn-4 that torch's wrapper calls. They compile on first use."""

    name = "flash4"
    title = "FlashAttention-4"
    generations = (HOPPER, BLACKWELL)
    _BLACKWELL_HEAD_DIMS = (*range(8, 129, 8), 256)

    def __init__(self, interface: Any = None, index_limit: int = INDEX_LIMIT) -> None:
        super().__init__(interface or importlib.import_module("flash_attn.cute.interface"), index_limit)

    @classmethod
    def missing(cls) -> str | None:
        # An import would prove nothing: the modules lie within `flash_attn`, which is also FlashAttention-2's package.
        is_installed = any(importlib.metadata.distributions(name="flash-attn-4"))
        return None if is_installed else "it is not installed; the `flash4` extra has it"

    @classmethod
    def objection(cls, need: KernelNeed) -> str | None:
        if need.generation == BLACKWELL and need.head_dim not in cls._BLACKWELL_HEAD_DIMS:
            return f"on Blackwell it takes head sizes that are multiples of 8 up to 128, or 256, not {need.head_dim}"
        return super().objection(need)

    @staticmethod
    def _options(blocks: Blocks, scale: float) -> dict[str, Any]:
        return {
            "cu_seqlens_q": blocks.queries.offsets,
            "cu_seqlens_k": blocks.keys.offsets,
            "max_seqlen_q": blocks.queries.longest,
            "max_seqlen_k": blocks.keys.longest,
            "softmax_scale": scale,
            "causal": blocks.causal,
            **_window_options(blocks),
        }

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = self.operators._flash_attn_fwd(q, k, v, return_lse=True, **self._options(blocks, scale))
        return out, lse

    def _backward(self, tensors: list[Tensor], blocks: Blocks, scale: float) -> Grads:
        grad, q, k, v, out, lse = tensors
        options = self._options(blocks, scale) | {"deterministic": torch.are_deterministic_algorithms_enabled()}
        dq, dk, dv = self.operators._flash_attn_bwd(q, k, v, out, grad, lse, **options)
        return dq, dk, dv
