"""TRL's prefix-tree packer as a peer: its `TreeRow` and its `tree_attention`, around the stock model.

TRL offers them only inside its asynchronous GRPO trainer, over FlashAttention-3. So the loop here is a plain one with
that trainer's habits: every layer is recomputed, and only the targets get logits. Its one kernel call goes to the
kernel that our own trainer has on this device.
"""

import types
from typing import Any

import numpy as np
import torch
from common import ON_GPU, Document
from trl.trainer import async_grpo_trainer as trl_tree

from finetune.batching.blocks import AttentionPass, Ranges
from finetune.engine.attention.blocks import Blocks
from finetune.engine.attention.kernels.cpu import CpuFlash
from finetune.engine.attention.kernels.flash import Flash2
from finetune.engine.attention.softmax import BlockAttention


def _segment(queries: int, keys: int, device: torch.device) -> BlockAttention:
    """The CPU's kernel cannot align its mask bottom right, so a segment's ancestors are a block of their own."""
    every = Ranges(slice(0, queries), (0, queries))
    passes = [AttentionPass(every, Ranges(slice(keys - queries, keys), (0, queries)), True)]
    if keys > queries:
        passes.append(AttentionPass(every, Ranges(slice(0, keys - queries), (0, keys - queries)), False))
    return BlockAttention(CpuFlash(), device, passes)


class _Varlen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, blocks: Blocks, scale: float) -> Any:
        if ON_GPU:
            out, lse = Flash2().forward(q, k, v, blocks, scale)
        else:
            parts = [_segment(len(q[a]), len(k[b]), q.device).forward(q[a], k[b], v[b], scale) for a, b in blocks]
            out, lse = torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts], 1)
        ctx.blocks, ctx.scale = blocks, scale
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        q, k, v, out, lse = ctx.saved_tensors
        if ON_GPU:
            return *Flash2().backward(grad, q, k, v, out, lse, ctx.blocks, ctx.scale), None, None
        parts = [
            _segment(len(q[a]), len(k[b]), q.device).backward(grad[a], q[a], k[b], v[b], out[a], lse[:, a], ctx.scale)
            for a, b in ctx.blocks
        ]
        return *(torch.cat(side) for side in zip(*parts, strict=True)), None, None


def _flash_attn_varlen_func(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **given: Any) -> torch.Tensor:
    blocks = Blocks(given["cu_seqlens_q"].tolist(), given["cu_seqlens_k"].tolist(), True, q.device)
    return _Varlen.apply(*(x.bfloat16() if ON_GPU else x for x in (q, k, v)), blocks, given["softmax_scale"])


def _pack(documents: list[Document]) -> dict[str, torch.Tensor]:
    row = trl_tree.TreeRow()
    for ids, mask in documents:
        zeros, none = np.zeros(len(ids), np.int64), np.zeros((len(ids), 0))
        sampler = {"sampler_ids": none, "sampler_log_probs": none, "sampling_mask": zeros[:0], "old_log_probs": zeros}
        row.add(
            {"input_ids": ids, "completion_mask": mask, "group_id": 0, "advantage": 1, "sampling_mask_counts": zeros}
            | sampler
        )
    return dict(row.pack())


def train_on_tree(model: Any, documents: list[Document], steps: int, callback: Any) -> None:
    trl_tree._flash_attn = lambda: types.SimpleNamespace(flash_attn_varlen_func=_flash_attn_varlen_func)
    trl_tree.register_tree_attention()
    device = "cuda" if ON_GPU else "cpu"
    model.to(device).train().set_attn_implementation(trl_tree.TREE_ATTENTION)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0, fused=True)
    callback.on_train_begin()
    for _ in range(steps):
        row = {key: value.to(device) for key, value in _pack(documents).items()}
        places, uses = row["token_index"].unique(return_counts=True)
        tree = trl_tree.unpad_tree({key: value[None] for key, value in row.items()})
        with torch.autocast(device, torch.bfloat16, enabled=ON_GPU):
            tokens = {key: row[key][None] for key in ("input_ids", "position_ids")}
            logits = model(**tokens, **tree, logits_to_keep=places, use_cache=False).logits[0]
        losses = torch.nn.functional.cross_entropy(logits.float(), row["shift_labels"][places], reduction="none")
        (loss := (losses * uses).sum() / uses.sum()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        callback.on_step_end()
        callback.on_log(logs={"loss": loss.item()})
