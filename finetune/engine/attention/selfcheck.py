"""A kernel on the real device, compared on a tiny input with its definition in fp32."""

import itertools

import numpy as np
import torch

from finetune.batching.blocks import attention_passes
from finetune.batching.trees import Node, lay_out
from finetune.batching.windows import window_passes
from finetune.engine.attention.blocks import Bounds
from finetune.engine.attention.kernels.base import WINDOWS, Kernel, KernelNeed
from finetune.engine.attention.kernels.delta import DeltaKernel
from finetune.engine.attention.softmax import BlockAttention

# Nested prefixes, a branch of one token, and a lone document of one token.
_NODES = lay_out([150, 161, 131, 77, 1, 33], [0, 140, 130, 70, 0, 0])
# Every token; scattered runs, as in the last layer; and passes whose longest block has one query.
_WANTED = (None, np.array([60, 65, 145, 146, 171, 200]), np.array([69, 171, 179, 200]), np.array([171]))
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}


def visible(nodes: list[Node], window: int | None = None) -> torch.Tensor:
    """The dense (query, key) mask of a forest."""
    mask = torch.zeros(nodes[-1].last, nodes[-1].last, dtype=torch.bool)
    for node in nodes:
        mask[node.start : node.last, node.start : node.end] = True
    positions = torch.cat([torch.arange(node.end - node.start) + node.position for node in nodes])
    return mask.tril() & (positions[:, None] - positions < window) if window else mask.tril()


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


def kernel_error(kernel: Kernel, need: KernelNeed) -> float:
    """The largest relative error of the kernel's output and gradients."""
    random, worst = torch.Generator().manual_seed(0), 0.0
    for wanted, window in itertools.product(_WANTED, (None, 40) if WINDOWS in need.features else (None,)):
        (queries, passes), mask = attention_passes(_NODES, wanted), visible(_NODES, window)
        passes = window_passes(_NODES, queries, window, _NODES[-1].last) if window else passes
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


def delta_by_token(
    inputs: list[torch.Tensor], states: torch.Tensor, bounds: Bounds
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gated delta rule, one token at a time."""
    q, k, v, decay, beta = (x.float() for x in inputs)
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
    outputs, finals = [], []
    for state, span in zip(states, itertools.pairwise(bounds.bounds), strict=True):
        for t in range(*span):
            state = state * decay[t, :, None, None].exp()
            surprise = beta[t, :, None] * (v[t] - torch.einsum("hk,hkv->hv", k[t], state))
            state = state + k[t, :, :, None] * surprise[:, None]
            outputs.append(torch.einsum("hk,hkv->hv", q[t], state) * q.shape[-1] ** -0.5)
        finals.append(state)
    return torch.stack(outputs), torch.stack(finals)


def delta_error(kernel: DeltaKernel, need: KernelNeed) -> float:
    """The largest relative error of the output, the final states and every gradient."""
    random, cuts, shared, dim = torch.Generator().manual_seed(0), [0, 70, 71, 90], min(need.kv_heads, 2), need.head_dim
    heads = shared * need.heads // need.kv_heads
    q, k = torch.randn(2, cuts[-1], shared, dim, generator=random).to(need.dtype)
    v, grad = torch.randn(2, cuts[-1], heads, dim, generator=random).to(need.dtype)
    decay, beta = torch.rand(2, cuts[-1], heads, generator=random)
    states, states_grad = torch.randn(2, len(cuts) - 1, heads, dim, dim, generator=random)
    results = []
    for run, device in ((kernel.run, need.device), (delta_by_token, torch.device("cpu"))):
        leaves = [x.to(device).requires_grad_() for x in (q, k, v, -decay / 10, beta.to(need.dtype), states)]
        with torch.enable_grad():
            out, finals = run(leaves[:-1], leaves[-1], Bounds(cuts, device))
        grads = torch.autograd.grad([out, finals], leaves, [grad.to(out), states_grad.to(device)])
        results.append([x.detach().float() for x in (out, finals, *grads)])
    return relative_error(*results)
