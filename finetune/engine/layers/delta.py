"""This module writes out the linear-attention layer of Qwen3.5 and Qwen3-Next, which has no call to intercept."""

from typing import Any

import torch
from torch import Tensor

from finetune.engine.attention.recurrence import Recurrence
from finetune.engine.layers.pointwise import feed_forward
from finetune.engine.layers.wrapping import with_a_token
from finetune.engine.recompute import last_linear
from finetune.support.errors import UserError


def recurrence_of(layer: Any, config: Any) -> Recurrence | None:
    """Return the sizes of a layer's linear attention, or None if the layer has none."""
    if not hasattr(layer, "linear_attn"):
        return None
    children = layer.linear_attn._modules
    has_known_projections = "in_proj_qkv" in children or "in_proj_qkvz" in children
    if not has_known_projections or config.hidden_act != "silu":
        raise UserError("The model is refused: its linear attention is not that of Qwen3.5. Choose another model.")
    heads = config.linear_num_key_heads
    group = config.linear_num_value_heads // heads
    return Recurrence(
        heads, group, config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim
    )


class DeltaSplit:
    """The `LayerSplit` of a layer that mixes tokens by the gated delta rule."""

    def __init__(self, module: Any, sizes: Recurrence) -> None:
        self.module = module
        self.mixes = sizes
        # Qwen3-Next fuses its projections, and orders their weight rows head by head.
        self._is_fused = hasattr(module.linear_attn, "in_proj_qkvz")

    def _fused(self, normed: Tensor, values_needed: bool) -> list[Tensor]:
        """Return the mixer's channels and the output's gate, each as (tokens, heads, width)."""
        both = last_linear(self.module.linear_attn.in_proj_qkvz, normed, values_needed)
        _, _, value_channels = self.mixes.channels
        return self._split_heads(both).split([sum(self.mixes.channels), value_channels], 2)

    def _split_heads(self, x: Tensor) -> Tensor:
        """Turn (n, heads x width) into (n, heads, width)."""
        return x.unflatten(1, (self.mixes.heads, -1))

    def _by_head(self, x: Tensor) -> Tensor:
        """Turn (n, all queries then all keys then all values) into (n, heads, one head's channels)."""
        parts = x.split([self.mixes.heads * width for width in self.mixes.channels], dim=1)
        return torch.cat([self._split_heads(part) for part in parts], dim=2)

    def project(
        self, values_needed: bool, hidden: Tensor, *constants: Tensor, names: str = "qkv"
    ) -> tuple[Tensor, ...]:
        """Return each head's queries, keys and values as one tensor, and its decays and write strengths as another."""
        attention = self.module.linear_attn
        normed = self.module.input_layernorm(hidden)
        # As in the stock module, `a` gives the state's decay, and `b` the strength with which a token writes to it.
        if self._is_fused:
            channels = self._fused(normed, values_needed)[0]
            b, a = (half.flatten(1) for half in self._split_heads(attention.in_proj_ba(normed)).chunk(2, 2))
        else:
            channels = self._by_head(last_linear(attention.in_proj_qkv, normed, values_needed))
            b = attention.in_proj_b(normed)
            a = attention.in_proj_a(normed)
        decay = -attention.A_log.float().exp() * torch.nn.functional.softplus(a.float() + attention.dt_bias)
        strength = b.sigmoid().float()
        return channels, torch.cat([self._split_heads(decay), self._split_heads(strength)], dim=2)

    def mixer_weights(self) -> tuple[Tensor, ...]:
        return (self._by_head(self.module.linear_attn.conv1d.weight[:, 0].T),)

    def finish(self, values_needed: bool, hidden: Tensor, mixed: Tensor, *constants: Tensor) -> tuple[Tensor]:
        layer = self.module
        attention = layer.linear_attn
        tokens = len(hidden)
        width = self.mixes.value_dim
        hidden = with_a_token(hidden)
        normed = layer.input_layernorm(hidden)
        gate = self._fused(normed, True)[1] if self._is_fused else attention.in_proj_z(normed)
        gated = attention.norm(with_a_token(mixed).reshape(-1, width), gate.reshape(-1, width))
        hidden = hidden + attention.out_proj(gated.view(len(hidden), -1))
        mlp_output = feed_forward(layer.mlp, layer.post_attention_layernorm(hidden), values_needed)
        return (hidden[:tokens] + mlp_output[:tokens],)
