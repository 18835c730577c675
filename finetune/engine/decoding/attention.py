"""Attention for the stock model with a cache: memory linear in length, and no set-up for each new length.

Left to itself, torch takes cuDNN on Hopper, which builds a plan for every decoded token. And in fp32 with grouped heads
it takes the kernel that builds the whole matrix of scores.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from finetune.engine.attention.sinks import with_sinks
from finetune.engine.decoding.batch import Batch, Keys

_NAME = "long_finetune_decoding"
_beside: ContextVar[Batch | dict[Any, Keys]] = ContextVar(_NAME)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Any:
    """Outside a batch, tensors are (1, heads, tokens, dim). With no mask, there is one query, or as many as keys."""
    if isinstance(beside := _beside.get(), Batch):
        return beside.attend(module, query, key, value, **options), None
    window = options.get("sliding_window")
    beside[module] = Keys(key, value, window)
    if mask is not None and window:  # all earlier keys are masked
        seen = slice(-(query.shape[2] + window - 1), None)
        key, value, mask = key[:, :, seen], value[:, :, seen], mask[..., seen]
    return with_sinks(_without_sinks, module, query, key, value, mask, **options)


def _without_sinks(_: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Any:
    heads, tokens, groups, width = query.shape[1], query.shape[2], key.shape[1], value.shape[3]
    if width < key.shape[3]:  # flash attention takes one size
        value = torch.nn.functional.pad(value, (0, key.shape[3] - width))
    if tokens == 1:  # a group's heads become its queries, so that the cache is not copied
        query = query.reshape(1, groups, heads // groups, -1)
    else:
        key, value = (x.repeat_interleave(heads // groups, dim=1) for x in (key, value))
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        out = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None and tokens > 1, scale=options.get("scaling")
        )
    return out.reshape(1, heads, tokens, -1)[..., :width].transpose(1, 2).contiguous(), None


@contextlib.contextmanager
def decoding_attention(model: Any, beside: Batch | dict[Any, Keys]) -> Iterator[None]:
    """The tokens are a batch's next ones. Or they are one row, and each module's keys are left in `beside`."""
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    before, token = model.config._attn_implementation, _beside.set(beside)
    model.config._attn_implementation = _NAME
    try:
        yield
    finally:
        model.config._attn_implementation = before
        _beside.reset(token)
