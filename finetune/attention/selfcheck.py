"""A kernel on the real device, compared with dense fp32 attention on a tiny forest."""

import numpy as np
import torch

from finetune.attention.kernels.base import Kernel, Need
from finetune.attention.softmax import BlockAttention
from finetune.batching.blocks import attention_passes
from finetune.batching.trees import Node, lay_out

# Nested prefixes, a branch of one token, and a lone document of one token.
_NODES = lay_out([150, 161, 131, 77, 1, 33], [0, 140, 130, 70, 0, 0])
# Every token; scattered runs, as in the last layer; and passes whose longest block has one query.
_WANTED = (None, np.array([60, 65, 145, 146, 171, 200]), np.array([69, 171, 179, 200]), np.array([171]))
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}


def visible(nodes: list[Node]) -> torch.Tensor:
    """The dense (query, key) mask of a forest."""
    mask = torch.zeros(nodes[-1].last, nodes[-1].last, dtype=torch.bool)
    for node in nodes:
        mask[node.start : node.last, node.start : node.end] = True
    return mask.tril()


def relative_error(found: list[torch.Tensor], wanted: list[torch.Tensor]) -> float:
    errors = [(a.float().cpu() - b).norm() / b.norm() for a, b in zip(found, wanted, strict=True)]
    return float(torch.stack(errors).max().nan_to_num(torch.inf))


def dense_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, grad: torch.Tensor, mask: torch.Tensor
) -> list[torch.Tensor]:
    """The output, and the gradients of queries, keys and values, in fp32."""
    leaves = [x.float().detach().requires_grad_() for x in (q, k, v)]
    with torch.enable_grad():
        q, k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in leaves)
        out = ((q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~mask, -torch.inf).softmax(-1) @ v).transpose(0, 1)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad.float())]


def kernel_error(kernel: Kernel, need: Need) -> float:
    """The largest relative error of the kernel's output and gradients."""
    random, mask, worst = torch.Generator().manual_seed(0), visible(_NODES), 0.0
    for wanted in _WANTED:
        queries, passes = attention_passes(_NODES, wanted)
        like_queries, like_keys = (len(queries), need.heads), (len(mask), need.kv_heads)
        shapes = [like_queries, like_keys, like_keys, like_queries]
        inputs = [torch.randn(*shape, need.head_dim, generator=random).to(need.dtype) for shape in shapes]
        q, k, v, grad = (x.to(need.device) for x in inputs)
        attention, scale = BlockAttention(kernel, need.device, passes), need.head_dim**-0.5
        out, lse = attention.forward(q, k, v, scale)
        found = [out, *attention.backward(grad, q, k, v, out, lse, scale)]
        q, k, v, grad = inputs
        worst = max(worst, relative_error(found, dense_attention(q, k, v, grad, mask[queries])))
    return worst
