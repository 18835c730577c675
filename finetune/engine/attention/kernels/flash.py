"""FlashAttention 2, 3 and 4 on NVIDIA GPUs. Each takes a whole pass in one variable-length call."""

import importlib
import importlib.metadata
import importlib.util
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from finetune.engine.attention.blocks import Blocks
from finetune.engine.attention.kernels.base import Grads, Kernel, KernelNeed, for_each_head, join_gradients

INDEX_LIMIT = 2**31
_BLOCK_PADDING = 128  # tokens that the backward pass adds to each block in its work space


def safe_cuts(blocks: Blocks, heads: int, head_dim: int, limit: int = INDEX_LIMIT) -> list[int]:
    """The blocks that must start a new call, so that no block's start overflows the backward pass's 32-bit offsets.

    Offsets within a block are 64-bit, so one block may be of any length.
    """
    per_token = heads * -(-head_dim // 64) * 64  # the kernel rounds the head size up, to a multiple of 64 at most
    starts, cuts, first = blocks.queries.bounds, [], 0
    if (starts[-2] + _BLOCK_PADDING * len(blocks)) * per_token < limit:
        return []
    for number in range(1, len(blocks)):
        if (starts[number] - starts[first] + _BLOCK_PADDING * (number - first)) * per_token >= limit:
            cuts.append(first := number)
    return cuts


def has_gpu_build() -> bool:
    """A torch for CPUs asks about a GPU's kernels only to plan, and then assumes those that torch builds in."""
    return bool(torch.version.cuda or torch.version.hip)


def _sides(blocks: Blocks) -> tuple[int, int]:
    """How many keys a query sees before its own and after it, where -1 means no limit."""
    return (blocks.window - 1, 0) if blocks.window else (-1, -1)


def _window(blocks: Blocks) -> dict[str, int]:
    return dict(zip(("window_size_left", "window_size_right"), _sides(blocks), strict=True)) if blocks.window else {}


class Flash2(Kernel):
    """The build inside torch, through its private operators, since they return the log-sum-exp."""

    name = "flash2"
    title = "FlashAttention-2"
    generations: ClassVar[Sequence[int]] = range(8, 13)
    dtypes = (torch.bfloat16,)
    head_dims = range(8, 257, 8)

    def __init__(self, operators: Any = torch.ops.aten, index_limit: int = INDEX_LIMIT) -> None:
        self.operators, self.index_limit = operators, index_limit

    @classmethod
    def missing(cls) -> str | None:
        is_left_out = has_gpu_build() and not torch.backends.cuda.is_flash_attention_available()
        return "this torch was built without it" if is_left_out else None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        return self._forward(q.contiguous(), k.contiguous(), v.contiguous(), blocks, scale)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, blocks: Blocks, scale: float
    ) -> Grads:
        parts = []
        for queries, keys, part in blocks.split(safe_cuts(blocks, q.shape[1], q.shape[2], self.index_limit)):
            tensors = grad[queries], q[queries], k[keys], v[keys], out[queries], lse[:, queries]
            parts.append(self._backward([x.contiguous() for x in tensors], part, scale))
        return join_gradients(parts)

    @staticmethod
    def _settings(blocks: Blocks) -> tuple[Any, ...]:
        queries, keys, dropout = blocks.queries, blocks.keys, 0.0
        return queries.offsets, keys.offsets, queries.longest, keys.longest, dropout, blocks.causal

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        if blocks.queries.longest == 1:
            # With grouped heads the kernel would take its decoding path, which splits only long keys, and so lays out
            # its results in a way that no small self-check can vouch for.
            k, v = (for_each_head(x, q.shape[1]) for x in (k, v))
        settings = self._settings(blocks)
        out, lse, *_ = self.operators._flash_attention_forward(
            q, k, v, *settings, False, scale=scale, **_window(blocks)
        )
        return out, lse

    def _backward(self, tensors: list[Tensor], blocks: Blocks, scale: float) -> Grads:
        # Dropout's random state. The kernel checks these two but, with no dropout, never reads them.
        random_state, unused = (torch.empty(size, dtype=torch.uint64, device=tensors[0].device) for size in ((2,), ()))
        dq, dk, dv = self.operators._flash_attention_backward(
            *tensors, *self._settings(blocks), random_state, unused, scale=scale, **_window(blocks)
        )
        return dq, dk, dv


class Flash3(Flash2):
    """The separate package, through its own operators. torch's switch for it would change every other caller too."""

    name, title, generations = "flash3", "FlashAttention-3", range(9, 10)
    _MODULE = "flash_attn_interface"

    def __init__(self, operators: Any = None, index_limit: int = INDEX_LIMIT) -> None:
        if operators is None:
            importlib.import_module(self._MODULE)  # registers the operators
        super().__init__(operators or torch.ops.flash_attn_3, index_limit)

    @classmethod
    def missing(cls) -> str | None:
        found = importlib.util.find_spec(cls._MODULE)
        return None if found else "it is not installed; build the `hopper` folder of Dao-AILab/flash-attention"

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        queries, keys = blocks.queries, blocks.keys
        out, lse, *_ = self.operators.fwd(
            q, k, v,
            *[None] * 4,  # new keys, new values, a second query, an output buffer
            queries.offsets, keys.offsets,
            *[None] * 3,  # offsets of new keys, used lengths
            queries.longest, keys.longest,
            *[None] * 9,  # paging, rotary tables and fp8 scales
            scale, blocks.causal, *_sides(blocks),
            0, 0.0, True, None,  # no chunking or softcap; rotary layout; no precomputed schedule
            1, None, 0,  # keys in one split, as for training; heads packed as it likes; no multiprocessors set aside
        )  # fmt: skip
        return out, lse.contiguous()

    def _backward(self, tensors: list[Tensor], blocks: Blocks, scale: float) -> Grads:
        queries, keys = blocks.queries, blocks.keys
        dq, dk, dv = (torch.empty_like(x) for x in tensors[1:4])
        self.operators.bwd(
            *tensors, dq, dk, dv,
            queries.offsets, keys.offsets, None, None, queries.longest, keys.longest,
            scale, blocks.causal, *_sides(blocks),
            0.0, torch.are_deterministic_algorithms_enabled(), 0,  # no softcap; no multiprocessors set aside
        )  # fmt: skip
        return dq, dk, dv


class Flash4(Flash2):
    """The package flash-attn-4, through the two functions that torch's own wrapper calls. It compiles on first use."""

    name = "flash4"
    title = "FlashAttention-4"
    generations = (9, 10)
    _BLACKWELL_HEAD_DIMS = (*range(8, 129, 8), 256)

    def __init__(self, interface: Any = None, index_limit: int = INDEX_LIMIT) -> None:
        super().__init__(interface or importlib.import_module("flash_attn.cute.interface"), index_limit)

    @classmethod
    def missing(cls) -> str | None:
        # Its modules lie within `flash_attn`, which is also the name of FlashAttention-2's package.
        is_installed = any(importlib.metadata.distributions(name="flash-attn-4"))
        return None if is_installed else "it is not installed; the `flash4` extra has it"

    @classmethod
    def objection(cls, need: KernelNeed) -> str | None:
        if need.generation == 10 and need.head_dim not in cls._BLACKWELL_HEAD_DIMS:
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
            **_window(blocks),
        }

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = self.operators._flash_attn_fwd(q, k, v, return_lse=True, **self._options(blocks, scale))
        return out, lse

    def _backward(self, tensors: list[Tensor], blocks: Blocks, scale: float) -> Grads:
        grad, q, k, v, out, lse = tensors
        options = self._options(blocks, scale) | {"deterministic": torch.are_deterministic_algorithms_enabled()}
        dq, dk, dv = self.operators._flash_attn_bwd(q, k, v, out, grad, lse, **options)
        return dq, dk, dv
