"""These are the token-wise parts of a written-out layer: its norms, its rotation, and its MLP or experts.

Each gives what the stock module gives, in fewer passes over memory. `TokenWise` explains `values_needed`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from finetune.engine.layers.experts import needs_padding, through_experts
from finetune.engine.layers.wrapping import idle_gradients, with_a_token
from finetune.engine.recompute import has_hooks, last_linear, no_values
from finetune.models.lora import adapted_experts


def rms_norm(module: Any, x: Tensor) -> Tensor:
    """Apply Llama's norm, which torch runs as one kernel on a GPU. The stock module takes eight."""
    is_plain_norm = type(module).__name__.endswith("RMSNorm")  # The module may instead be PEFT's wrapper around one.
    if has_hooks(module) or not is_plain_norm:
        return module(x)
    return functional.rms_norm(x, x.shape[-1:], module.weight, module.variance_epsilon)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate `x`. Rolling exchanges the halves of each head, and `sin` already has the signs that the halves need."""
    return (x * cos).addcmul_(x.roll(x.shape[-1] // 2, -1), sin).to(x.dtype)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, values_needed: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin) if values_needed else no_values(x, *x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotated(grad, cos, -sin), None, None, None  # The gradient turns by the same angle, the other way.


def rotate(x: Tensor, cos: Tensor, sin: Tensor, values_needed: bool) -> Tensor:
    """Apply the rotary embedding to (tokens, heads, dim). `cos` and `sin` come from `rotation`, so it works in fp32."""
    return _Rotate.apply(x, cos, sin, values_needed)


def rotation(rotary: Any, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines of the rotary phases, each (tokens, 1, dim) in fp32.

    The sines of the first half are negated.
    """
    # The module's forward is not called, because transformers 4 uses a matrix product there, which TF32 would round.
    phases = positions.float()[:, None, None] * rotary.inv_freq
    cos = phases.cos() * rotary.attention_scaling
    sin = phases.sin() * rotary.attention_scaling
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def feed_forward(mlp: Any, x: Tensor, values_needed: bool) -> Tensor:
    """Take (tokens, hidden size) through a gated MLP or a block of experts."""
    if not hasattr(mlp, "experts"):
        return last_linear(mlp.down_proj, mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x), values_needed)
    # The compiler takes neither grouped products in fp32, nor the host's wait for the counts of a padded layout.
    compiler_refuses = torch.compiler.is_compiling() and (x.dtype != torch.bfloat16 or needs_padding(x))
    if isinstance(mlp.experts, torch.nn.ModuleList) or hasattr(mlp.experts, "is_spread") or compiler_refuses:
        return _through_stock_block(mlp, x)
    tokens = with_a_token(x)
    _, weights, chosen = mlp.gate(tokens)
    routed = through_experts(adapted_experts(mlp.experts), tokens, chosen, weights, values_needed)[: len(x)]
    if not hasattr(mlp, "shared_expert"):
        return routed
    return routed + mlp.shared_expert_gate(x).sigmoid() * feed_forward(mlp.shared_expert, x, True)


def _through_stock_block(mlp: Any, x: Tensor) -> Tensor:
    """Call the forward of a block of experts, which takes a batch axis and may also return the router's scores."""
    result = mlp(with_a_token(x)[None])
    output = result[0] if isinstance(result, tuple) else result
    return idle_gradients(mlp, output[0, : len(x)])
