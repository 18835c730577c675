"""This kernel runs torch's flash attention for CPUs, through private operators that return the log-sum-exp."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from finetune.engine.attention.blocks import Blocks
from finetune.engine.attention.kernels.base import Grads, Kernel, grouped, join_outputs, ungrouped

# One call takes this many queries of a windowed block. Each query pays for the window and for this many keys more.
_STRIP = 192


def _calls(blocks: Blocks, dtype: torch.dtype) -> Iterator[tuple[slice, slice, dict[str, Any]]]:
    """Yield the queries and keys of each call, and the operator's keyword arguments that give its mask."""
    if not blocks.window:
        for queries, keys in blocks:
            yield queries, keys, {"is_causal": blocks.causal}
        return
    # The operator knows no window, so it gets a strip of queries at a time, with a band as its mask.
    hidden = blocks.hidden(_STRIP, min(blocks.keys.longest, _STRIP + blocks.window))
    band = torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf)
    for queries, keys in blocks.strips(_STRIP):
        height = queries.stop - queries.start
        width = keys.stop - keys.start
        yield queries, keys, {"attn_mask": band[-height:, -width:]}


def _unmasked(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp of one block that has no mask.

    With no mask, the heads that share keys are just more queries, and the operator is faster on many queries.
    """
    tokens = len(q)
    kv_heads = k.shape[1]
    stacked = q.unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2)  # (kv heads, tokens x group, dim)
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        stacked[None], k.transpose(0, 1)[None], v.transpose(0, 1)[None], scale=scale
    )
    out = out[0].unflatten(1, (tokens, -1))  # (kv heads, tokens, group, dim)
    lse = lse[0].unflatten(1, (tokens, -1))  # (kv heads, tokens, group)
    return out.transpose(0, 1).flatten(1, 2), lse.mT.flatten(0, 1)


class CpuFlash(Kernel):
    """The operator takes no offsets, so this kernel runs block by block.

    Key heads are broadcast to their query heads, which lets backward use every core.
    """

    name = "cpu"
    title = "CPU flash attention"
    devices = ("cpu",)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        if not blocks.causal:
            return join_outputs([_unmasked(q[queries], k[keys], v[keys], scale) for queries, keys in blocks])
        q, k, v = grouped(k.shape[1], q.shape[1], q, k, v)
        parts = []
        for queries, keys, mask in _calls(blocks, q.dtype):
            out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                q[:, :, queries], k[:, :, keys], v[:, :, keys], scale=scale, **mask
            )
            parts.append((ungrouped(out), lse.flatten(0, 1)))
        return join_outputs(parts)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, blocks: Blocks, scale: float
    ) -> Grads:
        kv_heads = k.shape[1]
        dq = q.new_empty(q.shape)
        # Several strips may see the same key, so these two are summed in fp32.
        dk = torch.zeros(k.shape)
        dv = torch.zeros(v.shape)
        grad, q, k, v, out = grouped(kv_heads, q.shape[1], grad, q, k, v, out)
        lse = lse.unflatten(0, (kv_heads, -1))
        dropout = 0.0
        for queries, keys, mask in _calls(blocks, q.dtype):
            options = {"is_causal": False} | mask
            call_dq, call_dk, call_dv = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                grad[:, :, queries], q[:, :, queries], k[:, :, keys], v[:, :, keys], out[:, :, queries],
                lse[:, :, queries], dropout, **options, scale=scale,
            )  # fmt: skip
            dq[queries] = ungrouped(call_dq)
            dk[keys] += call_dk.sum(1).transpose(0, 1)
            dv[keys] += call_dv.sum(1).transpose(0, 1)
        return dq, dk.to(q.dtype), dv.to(q.dtype)
