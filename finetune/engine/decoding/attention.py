"""This attention serves the stock model with a cache. Its memory is linear in length, and a new length needs no set-up.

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

# This is what attention works with beside its arguments: a batch of replies, or a place to leave each module's keys.
_beside: ContextVar[Batch | dict[Any, Keys]] = ContextVar(_NAME)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Any:
    """Attend for one module of the stock model.

    Outside a batch, the tensors are (1, heads, tokens, dim). With no mask, there is one query, or as many as keys.
    """
    beside = _beside.get()
    if isinstance(beside, Batch):
        return beside.attend(module, query, key, value, **options), None
    window = options.get("sliding_window")
    beside[module] = Keys(key, value, window)
    if mask is not None and window:  # The keys before the first query's window are masked for all queries.
        seen = slice(-(query.shape[2] + window - 1), None)
        key = key[:, :, seen]
        value = value[:, :, seen]
        mask = mask[..., seen]
    return with_sinks(_without_sinks, module, query, key, value, mask, **options)


def _without_sinks(_: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Any:
    _, heads, tokens, _ = query.shape
    key_heads = key.shape[1]
    group = heads // key_heads
    value_dim = value.shape[3]
    if value_dim < key.shape[3]:  # Flash attention takes one size for keys and values.
        value = torch.nn.functional.pad(value, (0, key.shape[3] - value_dim))
    if tokens == 1:  # A group's heads become its queries, so that the cache is not copied.
        query = query.reshape(1, key_heads, group, -1)
    else:
        key = key.repeat_interleave(group, dim=1)
        value = value.repeat_interleave(group, dim=1)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        out = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None and tokens > 1, scale=options.get("scaling")
        )
    return out.reshape(1, heads, tokens, -1)[..., :value_dim].transpose(1, 2).contiguous(), None


@contextlib.contextmanager
def decoding_attention(model: Any, beside: Batch | dict[Any, Keys]) -> Iterator[None]:
    """Make the model use this module's attention within the block.

    If `beside` is a Batch, the model's input is the next token of each of its sequences. Otherwise the input is one
    sequence, and each attention module's keys are left in `beside`.
    """
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    before = model.config._attn_implementation
    token = _beside.set(beside)
    model.config._attn_implementation = _NAME
    try:
        yield
    finally:
        model.config._attn_implementation = before
        _beside.reset(token)
