"""torch's flash attention for CPUs."""

import torch
from torch import Tensor

from finetune.attention.blocks import Blocks
from finetune.attention.kernels.base import Grads, Kernel, grouped, join_gradients, join_outputs, ungrouped


class CpuFlash(Kernel):
    """Takes no offsets, so it runs block by block. Key heads are broadcast, which lets backward use every core."""

    name, title, devices = "cpu", "CPU flash attention", ("cpu",)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        q, k, v = grouped(k.shape[1], q.shape[1], q, k, v)
        parts = []
        for queries, keys in blocks:
            out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                q[:, :, queries], k[:, :, keys], v[:, :, keys], 0.0, blocks.causal, scale=scale
            )
            parts.append((ungrouped(out), lse.flatten(0, 1)))
        return join_outputs(parts)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, blocks: Blocks, scale: float
    ) -> Grads:
        groups = k.shape[1]
        grad, q, k, v, out = grouped(groups, q.shape[1], grad, q, k, v, out)
        lse = lse.unflatten(0, (groups, -1))
        parts = []
        for queries, keys in blocks:
            dq, dk, dv = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                grad[:, :, queries], q[:, :, queries], k[:, :, keys], v[:, :, keys], out[:, :, queries],
                lse[:, :, queries], 0.0, blocks.causal, scale=scale,
            )  # fmt: skip
            parts.append((ungrouped(dq), dk.sum(1).transpose(0, 1), dv.sum(1).transpose(0, 1)))
        return join_gradients(parts)
