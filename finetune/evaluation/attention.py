"""Attention for the stock model with a cache: memory linear in length, and no set-up for each new length.

Left to itself, torch takes cuDNN on Hopper, which builds a plan for every decoded token. And in fp32 with grouped heads
it takes the kernel that builds the whole matrix of scores.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

_NAME = "long_finetune_decoding"


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Tensors are (1, heads, tokens, dim). With no mask, there is one query, or as many as keys."""
    heads, tokens, groups = query.shape[1], query.shape[2], key.shape[1]
    if mask is not None and (window := options.get("sliding_window")):  # all earlier keys are masked
        seen = slice(-(tokens + window - 1), None)
        key, value, mask = key[:, :, seen], value[:, :, seen], mask[..., seen]
    if tokens == 1:  # a group's heads become its queries, so that the cache is not copied
        query = query.reshape(1, groups, heads // groups, -1)
    else:
        key, value = (x.repeat_interleave(heads // groups, dim=1) for x in (key, value))
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        out = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None and tokens > 1, scale=scaling
        )
    return out.reshape(1, heads, tokens, -1).transpose(1, 2).contiguous(), None


def use_decoding_attention(model: Any) -> None:
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    model.config._attn_implementation = _NAME
