"""The token-wise pieces of a written-out layer: its norms, its rotation, and its MLP or experts.

Each gives what the stock module gives, in fewer passes over memory. `values_needed` is that of a `Stage`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from finetune.model.layers.wrapping import idle_gradients, with_a_token
from finetune.model.lora import adapted_experts
from finetune.model.recompute import has_hooks, last_linear, no_values


def rms_norm(module: Any, x: Tensor) -> Tensor:
    """Llama's norm, which torch runs as one kernel on a GPU. The stock module takes eight."""
    if has_hooks(module) or not type(module).__name__.endswith("RMSNorm"):  # or it is PEFT's wrapper around one
        return module(x)
    return functional.rms_norm(x, x.shape[-1:], module.weight, module.variance_epsilon)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return (x * cos).addcmul_(x.roll(x.shape[-1] // 2, -1), sin).to(x.dtype)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, values_needed: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin) if values_needed else no_values(x, *x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotated(grad, cos, -sin), None, None, None  # the same angle, the other way


def rotate(x: Tensor, cos: Tensor, sin: Tensor, values_needed: bool) -> Tensor:
    """x is (tokens, heads, dim). cos and sin are those of `rotation`, so the arithmetic is in fp32."""
    return _Rotate.apply(x, cos, sin, values_needed)


def rotation(rotary: Any, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines and sines of the rotary phases, each (tokens, 1, dim) in fp32. The first half's sines are negated."""
    # Not the module's own forward: transformers 4 uses a matrix product there, which TF32 would round.
    phases = positions.float()[:, None, None] * rotary.inv_freq
    cos, sin = phases.cos() * rotary.attention_scaling, phases.sin() * rotary.attention_scaling
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def _summed(copies: Tensor, places: Tensor) -> Tensor:
    """Each token's copies added up. `places` is (tokens, chosen), and says where they lie."""
    return copies.index_select(0, places.flatten()).unflatten(0, places.shape).sum(1)


class _ToExperts(torch.autograd.Function):
    """A copy of each token for each of its experts. Backward gathers, where torch's own would add atomically."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, owners: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x.index_select(0, owners)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _summed(grad, *ctx.saved_tensors), None, None


class _FromExperts(torch.autograd.Function):
    """The experts' last matrices, and the sum over each token's copies. Both are linear, so both can be skipped."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, ends: Tensor, owners: Tensor, places: Tensor, values_needed: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight, ends, owners)
        if not values_needed:
            return no_values(x, len(places), weight.shape[1])
        return _summed(functional.grouped_mm(x, weight.mT, offs=ends), places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, ends, owners = ctx.saved_tensors
        grad = grad.index_select(0, owners)
        weight_grad = functional.grouped_mm(grad.T, x, offs=ends) if ctx.needs_input_grad[1] else None
        return functional.grouped_mm(grad, weight, offs=ends), weight_grad, None, None, None, None


def _fused_experts(block: Any, x: Tensor, values_needed: bool) -> Tensor:
    """The router's weights scale what goes into the last matrices, so that backward needs nothing from after them."""
    experts, (_, weights, chosen) = adapted_experts(block.experts), block.gate(x)  # both (tokens, chosen)
    in_turn, order = chosen.flatten().sort(stable=True)  # the copies, expert by expert
    ends = torch.searchsorted(in_turn, torch.arange(len(experts.down_proj), device=x.device), right=True).int()
    owners, places = order // chosen.shape[1], order.argsort().view(chosen.shape)
    copies = _ToExperts.apply(x, owners, places)
    gate, up = functional.grouped_mm(copies, experts.gate_up_proj.mT, offs=ends).chunk(2, -1)
    gated = experts.act_fn(gate) * up * weights.flatten().to(x.dtype).index_select(0, order)[:, None]
    return _FromExperts.apply(gated, experts.down_proj, ends, owners, places, values_needed)


def feed_forward(mlp: Any, x: Tensor, values_needed: bool) -> Tensor:
    """(tokens, hidden) -> the same, through a gated MLP or a block of experts."""
    if not hasattr(mlp, "experts"):
        return last_linear(mlp.down_proj, mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x), values_needed)
    compiler_refuses = torch.compiler.is_compiling() and x.dtype != torch.bfloat16  # grouped products in fp32
    if not (isinstance(mlp.experts, torch.nn.ModuleList) or hasattr(mlp.experts, "is_spread") or compiler_refuses):
        routed = _fused_experts(mlp, with_a_token(x), values_needed)[: len(x)]
        if not hasattr(mlp, "shared_expert"):
            return routed
        return routed + mlp.shared_expert_gate(x).sigmoid() * feed_forward(mlp.shared_expert, x, True)
    output = mlp(with_a_token(x)[None])
    return idle_gradients(mlp, (output[0] if isinstance(output, tuple) else output)[0, : len(x)])
