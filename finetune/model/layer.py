"""A Hugging Face decoder layer, driven through its own sub-modules as three steps: project, attend, finish.

The first and last are token-wise, so they can be tiled, recomputed, or run on a few rows. Attention is the costly step
and its output is small, so every memory level keeps that output and no level runs the kernel twice:

    none     keeps everything
    light    keeps the layer's input, queries, keys, values and attention output; repeats no communication
    lean     keeps the input and attention output; projects and exchanges queries, keys and values again
    sparse   as lean, but every second layer forgets its input, and rebuilds it from what the layer before has kept
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from finetune.model.attention import Attention, Exchange
from finetune.model.recompute import Linear, Stage, evaluate


class Context:
    """What a layer needs to know of its micro-batch. `queries` and `kept` are set for the last layer only."""

    def __init__(
        self,
        attention: Attention,
        exchange: Exchange,
        rotation: tuple[Tensor, Tensor],
        tile: int,
        queries: Tensor | None = None,
        kept: Tensor | None = None,
    ) -> None:
        self.attention, self.exchange, self.rotation, self.tile = attention, exchange, rotation, tile
        self.queries, self.kept = queries, kept
        self.rebuild: Callable[[], Tensor] | None = None  # the input of the next layer, left by a sparse one


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x is (tokens, heads, dim). cos and sin are (tokens, 1, dim / 2) in fp32, so the rotation is in fp32."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1).to(x.dtype)


def _project(
    layer: Any, names: str, last_linear: Linear, hidden: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, ...]:
    attention, normed = layer.self_attn, layer.input_layernorm(hidden)
    outputs = []
    for name in names:
        projection, norm = getattr(attention, f"{name}_proj"), getattr(attention, f"{name}_norm", None)
        x = (evaluate if norm else last_linear)(projection, normed)
        x = x.view(len(x), projection.out_features // attention.head_dim, attention.head_dim)
        x = norm(x) if norm else x
        outputs.append(x if name == "v" else _rotate(x, cos, sin))
    return tuple(outputs)


def _projection(layer: Any, names: str, rotation: tuple[Tensor, ...], tile: int) -> Stage:
    modules = [module for name, module in layer.self_attn.named_children() if name[0] in names and name[1] == "_"]
    return Stage(partial(_project, layer, names), [layer.input_layernorm, *modules], tile, rotation)


def _finish(layer: Any, last_linear: Linear, hidden: Tensor, attended: Tensor) -> tuple[Tensor]:
    hidden = hidden + layer.self_attn.o_proj(attended.flatten(1))
    mlp, normed = layer.mlp, layer.post_attention_layernorm(hidden)
    return (hidden + last_linear(mlp.down_proj, mlp.act_fn(mlp.gate_proj(normed)) * mlp.up_proj(normed)),)


@dataclass(frozen=True)
class _Attender:
    attention: Attention
    exchange: Exchange
    scale: float

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The output for this rank's tokens, and (q, k, v, out, lse) for this rank's heads."""
        q, k, v = self.exchange.to_heads([q], [k, v])
        out, lse = self.attention.forward(q, k, v, self.scale)
        return self.exchange.to_tokens([out], [])[0], [q, k, v, out, lse]

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
        """From tensors for this rank's heads to gradients for this rank's tokens."""
        dq, dk, dv = self.attention.backward(grad, q, k, v, out, lse, self.scale)
        return self.exchange.to_tokens([dq], [dk, dv])


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attender: _Attender, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        attended, saved = attender.forward(q, k, v)
        ctx.attender = attender
        ctx.save_for_backward(*saved)
        return attended

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = ctx.attender.exchange.to_heads([grad], [])
        return None, *ctx.attender.backward(grad, *ctx.saved_tensors)


class _ProjectAndAttend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attender: _Attender, projection: Stage, hidden: Tensor, *_parameters: Tensor) -> Tensor:
        attended, (*_, lse) = attender.forward(*projection.tiled(hidden))
        ctx.attender, ctx.projection = attender, projection
        ctx.save_for_backward(hidden, attended, lse)  # `finish` saves the same two tensors
        return attended

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, out, lse = ctx.saved_tensors
        q, k, v = ctx.projection.tiled(hidden)
        grad, q, out, k, v = ctx.attender.exchange.to_heads([grad, q, out], [k, v])
        grads = ctx.attender.backward(grad, q, k, v, out, lse)
        del grad, q, k, v, out
        return None, None, *ctx.projection.gradients([hidden], grads)


def _rebuild(layer: Any, finish: Stage, hidden: Tensor, attended: Tensor) -> Tensor:
    layer.unshard()  # FSDP has already begun to gather these weights, since their own backward comes next
    with torch.no_grad():
        return finish.tiled(hidden, attended)[0]


def _forgetting(identity: int, rebuild: Callable[[], Tensor]) -> torch.autograd.graph.saved_tensors_hooks:
    once = cache(rebuild)
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: None if id(tensor) == identity else tensor.detach(),
        lambda kept: once() if kept is None else kept,
    )


def _run(layer: Any, hidden: Tensor, context: Context, level: str) -> tuple[Tensor, Callable[[], Tensor]]:
    """The layer's output, and a way to get it again during backward."""
    run = Stage.whole if level == "none" and torch.is_grad_enabled() else Stage.recomputed
    attender = _Attender(context.attention, context.exchange, layer.self_attn.scaling)
    rotation, tile = context.rotation, context.tile
    if context.queries is not None and context.kept is not None:
        # Every row gives keys and values. They are small, so even `lean` keeps them.
        k, v = run(_projection(layer, "kv", rotation, tile), hidden)
        hidden, cos, sin = (x.index_select(0, context.queries) for x in (hidden, *rotation))
        (q,) = run(_projection(layer, "q", (cos, sin), tile), hidden)
        hidden, attended = (x.index_select(0, context.kept) for x in (hidden, _Attend.apply(attender, q, k, v)))
    elif level in ("none", "light"):
        attended = _Attend.apply(attender, *run(_projection(layer, "qkv", rotation, tile), hidden))
    else:
        projection = _projection(layer, "qkv", rotation, tile)
        attended = _ProjectAndAttend.apply(attender, projection, hidden, *projection.parameters())
    finish = Stage(partial(_finish, layer), [layer.self_attn.o_proj, layer.post_attention_layernorm, layer.mlp], tile)
    return run(finish, hidden, attended)[0], partial(_rebuild, layer, finish, hidden.detach(), attended.detach())


def run_layer(layer: Any, hidden: Tensor, context: Context, level: str) -> Tensor:
    """(tokens, hidden) -> the same, or (kept rows, hidden) for the last layer."""
    rebuild = context.rebuild if level == "sparse" else None
    with _forgetting(id(hidden), rebuild) if rebuild else contextlib.nullcontext():
        output, again = _run(layer, hidden, context, level)
    context.rebuild = again if level == "sparse" and not rebuild else None
    return output
