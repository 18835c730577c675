"""This module runs ring attention across nodes, with ring-flash-attn's zigzag variable-length kernels.

Each document is divided into twice as many segments as the ring has ranks. A rank holds one early segment and one late
one, so that all ranks have equal work under a causal mask. With 3 ranks:

    segment   0 1 2 3 4 5
    rank      0 1 2 2 1 0

The queries stay on their rank, while the keys and values travel round the ring.
"""

import functools
import importlib
import importlib.util
import sys
import types
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.batching.blocks import AttentionPass, attention_passes, spread
from finetune.batching.microbatch import zigzag
from finetune.batching.trees import lay_out
from finetune.engine.attention.blocks import Blocks
from finetune.engine.attention.kernels.base import Grads, KernelNeed, join_gradients
from finetune.engine.attention.kernels.flash import INDEX_LIMIT, flash_call_starts
from finetune.engine.attention.selfcheck import TOLERANCE, dense_attention, relative_error, visible
from finetune.support.devices import to_device
from finetune.support.errors import RunError, UserError, first_line

TITLE = "zigzag ring attention"
_CHECKED_SEGMENTS = (9, 1, 4)  # The self-check has three documents, whose segments have these lengths.


@functools.cache
def load_library() -> Any:
    """Import the library's zigzag module without its `__init__`, whose adapter fails on transformers 5."""
    advice = (
        "flash-attn must be built from source, with the CUDA toolkit: `pip install flash-attn --no-build-isolation`. "
        "Then run `pip install '.[ring]'` in the checkout. Or set ring_size 1."
    )
    spec = importlib.util.find_spec("ring_flash_attn")
    if spec is None:
        raise UserError(f"ring_size above 1 needs ring-flash-attn, flash-attn and CUDA. {advice}")
    package = sys.modules["_finetune_ring"] = types.ModuleType("_finetune_ring")
    package.__path__ = list(spec.submodule_search_locations or [])
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*torch.jit.script.*")
            return importlib.import_module("_finetune_ring.zigzag_ring_flash_attn_varlen")
    except ImportError as error:
        raise UserError(f"ring_size above 1 needs flash-attn and CUDA ({first_line(error)}). {advice}") from None
    except AttributeError as error:
        raise UserError(
            f"ring-flash-attn does not load on torch {torch.__version__} ({first_line(error)}). "
            "Install torch<2.15, or set ring_size 1."
        ) from None


class RingAttention:
    """This is the `Attention` of a rank that holds two segments of each document.

    `passes` describes the whole stream. That stream has no shared prefix, so it has one pass, with a block a document.
    """

    def __init__(
        self, group: Any, device: torch.device, passes: Sequence[AttentionPass], index_limit: int = INDEX_LIMIT
    ) -> None:
        (documents,) = passes
        local_bounds = [offset // group.size() for offset in documents.queries.offsets]
        self.group = group
        self.library = load_library()
        self.index_limit = index_limit
        self.blocks = Blocks(local_bounds, local_bounds, causal=True, device=device)
        self._layouts: dict[Blocks, tuple[Tensor, int, Tensor, Tensor]] = {}

    def _layout(self, blocks: Blocks) -> tuple[Tensor, int, Tensor, Tensor]:
        """Return the library's arguments: offsets, the longest document, and the tokens of early and late segments."""
        if blocks not in self._layouts:
            bounds = np.array(blocks.queries.bounds)
            starts = bounds[:-1]
            ends = bounds[1:]
            middles = (starts + ends) // 2
            early_tokens = to_device(spread(starts, middles), blocks.device)
            late_tokens = to_device(spread(middles, ends), blocks.device)
            self._layouts[blocks] = (blocks.queries.offsets, blocks.queries.longest, early_tokens, late_tokens)
        return self._layouts[blocks]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        tensors = [x.contiguous() for x in (q, k, v)]
        layout = self._layout(self.blocks)
        out, lse = self.library.zigzag_ring_flash_attn_varlen_forward(self.group, *tensors, *layout, scale)
        return out, lse.contiguous()

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float) -> Grads:
        deterministic = torch.are_deterministic_algorithms_enabled()
        call_starts = flash_call_starts(self.blocks, q.shape[1], q.shape[2], self.index_limit)
        parts = []
        for tokens, _, part in self.blocks.split(call_starts):
            tensors = [x[tokens].contiguous() for x in (grad, q, k, v, out)]
            tensors.append(lse[:, tokens].contiguous())
            grads = self.library.zigzag_ring_flash_attn_varlen_backward(
                self.group, *tensors, *self._layout(part), scale, deterministic=deterministic
            )
            parts.append(grads)
        return join_gradients(parts)


def check_ring(group: Any, need: KernelNeed, index_limit: int = INDEX_LIMIT) -> float:
    """Compare the real ring with dense attention, and return the relative error. Stop the run if that is too large."""
    device = need.device
    dtype = need.dtype
    scale = need.head_dim**-0.5
    lengths = [2 * group.size() * segment for segment in _CHECKED_SEGMENTS]
    nodes = lay_out(lengths, shared=[0] * len(lengths))
    mask = visible(nodes)
    local_tokens = zigzag(nodes, group.size(), group.rank())

    # Every rank draws the same whole input, and then keeps its tokens.
    random = torch.Generator().manual_seed(0)
    head_counts = (need.heads, need.kv_heads, need.kv_heads, need.heads)
    q, k, v, grad = (torch.randn(len(mask), heads, need.head_dim, generator=random).to(dtype) for heads in head_counts)
    expected = [x[local_tokens] for x in dense_attention(q, k, v, grad, mask)]
    q, k, v, grad = (x[local_tokens].to(device) for x in (q, k, v, grad))

    _, passes = attention_passes(nodes)
    attention = RingAttention(group, device, passes, index_limit)
    try:
        out, lse = attention.forward(q, k, v, scale)
    except RuntimeError as error:
        raise UserError(
            f"Ring attention cannot run in {dtype} on {device}: {first_line(error)}\n"
            "flash-attn needs CUDA and bf16. Set bf16 on a CUDA machine, or set ring_size 1."
        ) from error
    grads = attention.backward(grad, q, k, v, out, lse, scale)
    difference = relative_error([out, *grads], expected)
    if not difference <= TOLERANCE[dtype]:
        raise RunError(
            f"The attention self-check failed: {TITLE} differs from dense attention by {difference:.1e}, and "
            f"{TOLERANCE[dtype]:.0e} is allowed. Try another build of flash-attn, or set ring_size 1."
        )
    return difference
