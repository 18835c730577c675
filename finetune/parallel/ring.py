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

from finetune.batching.blocks import Pass, attention_passes, spread
from finetune.batching.microbatch import zigzag
from finetune.batching.trees import lay_out
from finetune.errors import UserError, first_line
from finetune.model.kernels import Grads
from finetune.model.selfcheck import dense_attention, judge, relative_error, visible
from finetune.model.transfer import to_device

NAME = "zigzag ring attention"


@functools.cache
def load_library() -> Any:
    """The library's `__init__` imports an adapter that fails on transformers 5, so its module is loaded without it."""
    advice = "Install flash-attn on a CUDA machine and run `pip install '.[ring]'` in the checkout, or set ring_size 1."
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


class RingAttention:
    """The rank holds two chunks of each document. `passes` describes the whole stream, which has no shared prefix."""

    def __init__(self, group: Any, device: torch.device, passes: Sequence[Pass]) -> None:
        (documents,) = passes
        offsets = np.array(documents.queries.offsets) // group.size()
        middles = (offsets[:-1] + offsets[1:]) // 2
        halves = (to_device(spread(*half), device) for half in ((offsets[:-1], middles), (middles, offsets[1:])))
        self.group, self.library = group, load_library()
        self.layout = to_device(offsets, device, torch.int32), documents.queries.longest // group.size(), *halves

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        tensors = (x.contiguous() for x in (q, k, v))
        out, lse = self.library.zigzag_ring_flash_attn_varlen_forward(self.group, *tensors, *self.layout, scale)
        return out, lse.contiguous()

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float) -> Grads:
        tensors = (x.contiguous() for x in (grad, q, k, v, out, lse))
        dq, dk, dv = self.library.zigzag_ring_flash_attn_varlen_backward(self.group, *tensors, *self.layout, scale)
        return dq, dk, dv


def check_ring(group: Any, device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int) -> float:
    """The kernel self-check, around the real ring."""
    nodes = lay_out([2 * group.size() * chunk for chunk in (9, 1, 4)], [0, 0, 0])
    mask, mine = visible(nodes), zigzag(nodes, group.size(), group.rank())
    random = torch.Generator().manual_seed(0)
    q, k, v, grad = (
        torch.randn(len(mask), n, dim, generator=random).to(dtype) for n in (heads, kv_heads, kv_heads, heads)
    )
    wanted = [x[mine] for x in dense_attention(q, k, v, grad, mask)]
    q, k, v, grad = (x[mine].to(device) for x in (q, k, v, grad))
    attention = RingAttention(group, device, attention_passes(nodes)[1])
    try:
        out, lse = attention.forward(q, k, v, dim**-0.5)
    except RuntimeError as error:
        raise UserError(
            f"Ring attention cannot run in {dtype} on {device}: {first_line(error)}\n"
            "flash-attn needs CUDA and bf16. Set bf16 on a CUDA machine, or set ring_size 1."
        ) from error
    difference = relative_error([out, *attention.backward(grad, q, k, v, out, lse, dim**-0.5)], wanted)
    judge(NAME, device, dtype, difference)
    return difference
