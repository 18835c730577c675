"""The self-check runs a kernel on the real device with a tiny input, and compares it with its definition in fp32."""

import itertools

import numpy as np
import torch

from finetune.batching.blocks import attention_passes
from finetune.batching.trees import Node, lay_out
from finetune.batching.windows import window_passes
from finetune.engine.attention.blocks import Bounds
from finetune.engine.attention.kernels.base import WINDOWS, Kernel, KernelNeed
from finetune.engine.attention.kernels.delta import NORM_EPSILON, DeltaKernel
from finetune.engine.attention.softmax import BlockAttention

# The forest has nested prefixes, a branch of one token, and a lone document of one token.
_NODES = lay_out([150, 161, 131, 77, 1, 33], [0, 140, 130, 70, 0, 0])
# Each case lists the tokens that attend. None means every token. The other cases have scattered runs, as the last layer
# does, and passes whose longest block has one query.
_WANTED = (None, np.array([60, 65, 145, 146, 171, 200]), np.array([69, 171, 179, 200]), np.array([171]))
_WINDOW = 40
_DELTA_BOUNDS = (0, 70, 71, 90)  # The recurrence gets three segments, of 70 tokens, 1 token and 19 tokens.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}  # A kernel may have this relative error.


def visible(nodes: list[Node], window: int | None = None) -> torch.Tensor:
    """Return the dense (query, key) mask of a forest, which is True where the query may see the key."""
    tokens = nodes[-1].last
    mask = torch.zeros(tokens, tokens, dtype=torch.bool)
    for node in nodes:
        mask[node.start : node.last, node.start : node.end] = True
    positions = torch.cat([torch.arange(node.end - node.start) + node.position for node in nodes])
    causal = mask.tril()
    if not window:
        return causal
    distances = positions[:, None] - positions
    return causal & (distances < window)


def relative_error(found: list[torch.Tensor], wanted: list[torch.Tensor]) -> float:
    """Return the largest relative error of any tensor. `wanted` is on the CPU, and a NaN counts as infinite."""
    errors = [
        (actual.float().cpu() - expected).norm() / expected.norm()
        for actual, expected in zip(found, wanted, strict=True)
    ]
    return float(torch.stack(errors).max().nan_to_num(torch.inf))


def dense_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, grad: torch.Tensor, mask: torch.Tensor
) -> list[torch.Tensor]:
    """Return the output of attention by its definition, and then the gradients of q, k and v, all in fp32.

    `mask` is (queries, keys), and the other tensors are (tokens, heads, dim).
    """
    heads = q.shape[1]
    scale = q.shape[-1] ** -0.5
    leaves = [x.float().detach().requires_grad_() for x in (q, k, v)]
    with torch.enable_grad():
        q, k, v = (x.repeat_interleave(heads // x.shape[1], 1).transpose(0, 1) for x in leaves)
        weights = (q @ k.mT * scale).masked_fill(~mask, -torch.inf).softmax(-1)
        out = (weights @ v).transpose(0, 1)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad.float())]


def kernel_error(kernel: Kernel, need: KernelNeed) -> float:
    """Return the largest relative error of an attention kernel's output and gradients."""
    random = torch.Generator().manual_seed(0)
    windows = (None, _WINDOW) if WINDOWS in need.features else (None,)
    scale = need.head_dim**-0.5
    worst = 0.0
    for wanted, window in itertools.product(_WANTED, windows):
        queries, passes = attention_passes(_NODES, wanted)
        mask = visible(_NODES, window)
        if window:
            passes = window_passes(_NODES, queries, window, _NODES[-1].last)

        query_shape = (len(queries), need.heads, need.head_dim)
        key_shape = (len(mask), need.kv_heads, need.head_dim)
        shapes = [query_shape, key_shape, key_shape, query_shape]
        inputs = [torch.randn(*shape, generator=random).to(need.dtype) for shape in shapes]

        q, k, v, grad = (x.to(need.device) for x in inputs)
        attention = BlockAttention(kernel, need.device, passes)
        out, lse = attention.forward(q, k, v, scale)
        actual = [out, *attention.backward(grad, q, k, v, out, lse, scale)]

        q, k, v, grad = inputs  # The definition runs on the CPU.
        error = relative_error(actual, dense_attention(q, k, v, grad, mask[queries]))
        worst = max(worst, error)
    return worst


def delta_by_token(
    inputs: list[torch.Tensor], states: torch.Tensor, bounds: Bounds
) -> tuple[torch.Tensor, torch.Tensor]:
    """Run the gated delta rule by its definition, one token at a time. The arguments are as in `DeltaKernel.run`."""
    q, k, v, decay, beta = (x.float() for x in inputs)
    q, k = (x * (x.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
    scale = q.shape[-1] ** -0.5
    outputs = []
    final_states = []
    for state, (start, end) in zip(states, itertools.pairwise(bounds.bounds), strict=True):
        for token in range(start, end):
            state = state * decay[token, :, None, None].exp()
            surprise = beta[token, :, None] * (v[token] - torch.einsum("hk,hkv->hv", k[token], state))
            state = state + k[token, :, :, None] * surprise[:, None]
            outputs.append(torch.einsum("hk,hkv->hv", q[token], state) * scale)
        final_states.append(state)
    return torch.stack(outputs), torch.stack(final_states)


def delta_error(kernel: DeltaKernel, need: KernelNeed) -> float:
    """Return the largest relative error of a delta kernel's output, final states and gradients."""
    bounds = list(_DELTA_BOUNDS)
    tokens = bounds[-1]
    segments = len(bounds) - 1
    key_heads = min(need.kv_heads, 2)
    heads = key_heads * need.heads // need.kv_heads
    dim = need.head_dim

    random = torch.Generator().manual_seed(0)
    q, k = torch.randn(2, tokens, key_heads, dim, generator=random).to(need.dtype)
    v, grad = torch.randn(2, tokens, heads, dim, generator=random).to(need.dtype)
    decay, beta = torch.rand(2, tokens, heads, generator=random)
    states, states_grad = torch.randn(2, segments, heads, dim, dim, generator=random)

    results = []
    for run, device in ((kernel.run, need.device), (delta_by_token, torch.device("cpu"))):
        leaves = [x.to(device).requires_grad_() for x in (q, k, v, -decay / 10, beta.to(need.dtype), states)]
        with torch.enable_grad():
            out, final_states = run(leaves[:-1], leaves[-1], Bounds(bounds, device))
        grads = torch.autograd.grad([out, final_states], leaves, [grad.to(out), states_grad.to(device)])
        results.append([x.detach().float() for x in (out, final_states, *grads)])
    actual, expected = results
    return relative_error(actual, expected)
