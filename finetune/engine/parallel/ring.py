"""Ring attention across nodes, by ring-flash-attn's zigzag variable-length kernels."""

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
from finetune.engine.attention.kernels.flash import INDEX_LIMIT, safe_cuts
from finetune.engine.attention.selfcheck import TOLERANCE, dense_attention, relative_error, visible
from finetune.support.devices import to_device
from finetune.support.errors import RunError, UserError, first_line

TITLE = "zigzag ring attention"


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
    """The rank holds two chunks of each document. `passes` describes the whole stream, which has no shared prefix."""

    def __init__(
        self, group: Any, device: torch.device, passes: Sequence[AttentionPass], index_limit: int = INDEX_LIMIT
    ) -> None:
        (documents,) = passes
        bounds = [offset // group.size() for offset in documents.queries.offsets]
        self.group, self.library, self.index_limit = group, load_library(), index_limit
        self.blocks = Blocks(bounds, bounds, True, device)
        self._layouts: dict[Blocks, tuple[Any, ...]] = {}

    def _layout(self, blocks: Blocks) -> tuple[Any, ...]:
        """The library's arguments: offsets, the longest document, and the tokens of the early and the late chunks."""
        if blocks not in self._layouts:
            bounds = np.array(blocks.queries.bounds)
            middles = (bounds[:-1] + bounds[1:]) // 2
            halves = (
                to_device(spread(*half), blocks.device) for half in ((bounds[:-1], middles), (middles, bounds[1:]))
            )
            self._layouts[blocks] = blocks.queries.offsets, blocks.queries.longest, *halves
        return self._layouts[blocks]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        arguments = self.group, *(x.contiguous() for x in (q, k, v)), *self._layout(self.blocks), scale
        out, lse = self.library.zigzag_ring_flash_attn_varlen_forward(*arguments)
        return out, lse.contiguous()

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float) -> Grads:
        parts, exact = [], torch.are_deterministic_algorithms_enabled()
        for tokens, _, part in self.blocks.split(safe_cuts(self.blocks, q.shape[1], q.shape[2], self.index_limit)):
            tensors = [x[tokens].contiguous() for x in (grad, q, k, v, out)] + [lse[:, tokens].contiguous()]
            arguments = self.group, *tensors, *self._layout(part), scale
            parts.append(self.library.zigzag_ring_flash_attn_varlen_backward(*arguments, deterministic=exact))
        return join_gradients(parts)


def check_ring(group: Any, need: KernelNeed, index_limit: int = INDEX_LIMIT) -> float:
    """Compare the real ring with dense attention. Returns the relative error, or stops the run."""
    device, dtype, heads, kv_heads, dim = need.device, need.dtype, need.heads, need.kv_heads, need.head_dim
    nodes = lay_out([2 * group.size() * chunk for chunk in (9, 1, 4)], [0, 0, 0])
    mask, mine = visible(nodes), zigzag(nodes, group.size(), group.rank())
    random = torch.Generator().manual_seed(0)
    q, k, v, grad = (
        torch.randn(len(mask), n, dim, generator=random).to(dtype) for n in (heads, kv_heads, kv_heads, heads)
    )
    wanted = [x[mine] for x in dense_attention(q, k, v, grad, mask)]
    q, k, v, grad = (x[mine].to(device) for x in (q, k, v, grad))
    attention = RingAttention(group, device, attention_passes(nodes)[1], index_limit)
    try:
        out, lse = attention.forward(q, k, v, dim**-0.5)
    except RuntimeError as error:
        raise UserError(
            f"Ring attention cannot run in {dtype} on {device}: {first_line(error)}\n"
            "flash-attn needs CUDA and bf16. Set bf16 on a CUDA machine, or set ring_size 1."
        ) from error
    difference = relative_error([out, *attention.backward(grad, q, k, v, out, lse, dim**-0.5)], wanted)
    if not difference <= TOLERANCE[dtype]:
        raise RunError(
            f"The attention self-check failed: {TITLE} differs from dense attention by {difference:.1e}, and "
            f"{TOLERANCE[dtype]:.0e} is allowed. Try another build of flash-attn, or set ring_size 1."
        )
    return difference
