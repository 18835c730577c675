"""torch's flash attention for CPUs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from finetune.engine.attention.blocks import Blocks
from finetune.engine.attention.kernels.base import Grads, Kernel, grouped, join_outputs, ungrouped

_STRIP = 192  # queries of a windowed block in one call. Each pays for the window and this many keys more


def _calls(blocks: Blocks, dtype: torch.dtype) -> Iterator[tuple[slice, slice, dict[str, Any]]]:
    """The queries, keys and mask of each call. The kernel knows no window, so it gets a band, a strip at a time."""
    if not blocks.window:
        yield from ((queries, keys, {"is_causal": blocks.causal}) for queries, keys in blocks)
        return
    hidden = blocks.hidden(_STRIP, min(blocks.keys.longest, _STRIP + blocks.window))
    band = torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf)
    for queries, keys in blocks.strips(_STRIP):
        yield queries, keys, {"attn_mask": band[queries.start - queries.stop :, keys.start - keys.stop :]}


def _unmasked(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """With no mask, the heads that share keys are just more queries, and the kernel is faster on many."""
    tokens, groups = len(q), k.shape[1]
    stacked = q.unflatten(1, (groups, -1)).transpose(0, 1).flatten(1, 2)  # (kv heads, tokens x group, dim)
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        stacked[None], k.transpose(0, 1)[None], v.transpose(0, 1)[None], scale=scale
    )
    out, lse = out[0].unflatten(1, (tokens, -1)), lse[0].unflatten(1, (tokens, -1))
    return out.transpose(0, 1).flatten(1, 2), lse.mT.flatten(0, 1)


class CpuFlash(Kernel):
    """Takes no offsets, so it runs block by block. Key heads are broadcast, which lets backward use every core."""

    name, title, devices = "cpu", "CPU flash attention", ("cpu",)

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
        groups, dq, dk, dv = k.shape[1], q.new_empty(q.shape), torch.zeros(k.shape), torch.zeros(v.shape)
        grad, q, k, v, out = grouped(groups, q.shape[1], grad, q, k, v, out)
        lse = lse.unflatten(0, (groups, -1))
        for queries, keys, mask in _calls(blocks, q.dtype):
            found = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                grad[:, :, queries], q[:, :, queries], k[:, :, keys], v[:, :, keys], out[:, :, queries],
                lse[:, :, queries], 0.0, **{"is_causal": False} | mask, scale=scale,
            )  # fmt: skip
            dq[queries] = ungrouped(found[0])
            dk[keys] += found[1].sum(1).transpose(0, 1)
            dv[keys] += found[2].sum(1).transpose(0, 1)
        return dq, dk.to(q.dtype), dv.to(q.dtype)
