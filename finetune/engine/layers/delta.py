"""The linear-attention layer of Qwen3.5 and Qwen3-Next, written out, since it has no interface to cut at."""

from typing import Any

import torch
from torch import Tensor

from finetune.engine.attention.recurrence import Recurrence
from finetune.engine.layers.pointwise import feed_forward
from finetune.engine.layers.wrapping import with_a_token
from finetune.engine.recompute import last_linear
from finetune.support.errors import UserError


def recurrence_of(layer: Any, config: Any) -> Recurrence | None:
    if not hasattr(layer, "linear_attn"):
        return None
    if not {"in_proj_qkv", "in_proj_qkvz"} & layer.linear_attn._modules.keys() or config.hidden_act != "silu":
        raise UserError("The model is refused: its linear attention is not that of Qwen3.5. Choose another model.")
    heads, dims = config.linear_num_key_heads, (config.linear_key_head_dim, config.linear_value_head_dim)
    return Recurrence(heads, config.linear_num_value_heads // heads, *dims, config.linear_conv_kernel_dim)


class DeltaSplit:
    def __init__(self, module: Any, sizes: Recurrence) -> None:
        self.module, self.mixes = module, sizes
        self._is_fused = hasattr(module.linear_attn, "in_proj_qkvz")  # Qwen3-Next's maps, whose rows go head by head

    def _fused(self, normed: Tensor, values_needed: bool) -> list[Tensor]:
        """The mixer's channels, and the output's gate."""
        both = last_linear(self.module.linear_attn.in_proj_qkvz, normed, values_needed)
        return both.unflatten(1, (self.mixes.heads, -1)).split([sum(self.mixes.channels), self.mixes.channels[2]], 2)

    def _by_head(self, x: Tensor) -> Tensor:
        """(n, all queries then all keys then all values) -> (n, heads, one head's channels)"""
        heads = self.mixes.heads
        parts = x.split([heads * width for width in self.mixes.channels], dim=1)
        return torch.cat([part.unflatten(1, (heads, -1)) for part in parts], dim=2)

    def project(
        self, values_needed: bool, hidden: Tensor, *constants: Tensor, names: str = "qkv"
    ) -> tuple[Tensor, ...]:
        own, normed = self.module.linear_attn, self.module.input_layernorm(hidden)
        if self._is_fused:
            x = self._fused(normed, values_needed)[0]
            b, a = (y.flatten(1) for y in own.in_proj_ba(normed).unflatten(1, (self.mixes.heads, -1)).chunk(2, 2))
        else:
            x = self._by_head(last_linear(own.in_proj_qkv, normed, values_needed))
            b, a = own.in_proj_b(normed), own.in_proj_a(normed)
        decay = -own.A_log.float().exp() * torch.nn.functional.softplus(a.float() + own.dt_bias)
        return x, torch.cat([y.unflatten(1, (self.mixes.heads, -1)) for y in (decay, b.sigmoid().float())], dim=2)

    def mixer_weights(self) -> tuple[Tensor, ...]:
        return (self._by_head(self.module.linear_attn.conv1d.weight[:, 0].T),)

    def finish(self, values_needed: bool, hidden: Tensor, mixed: Tensor, *constants: Tensor) -> tuple[Tensor]:
        layer, own, count, width = self.module, self.module.linear_attn, len(hidden), self.mixes.value_dim
        normed = layer.input_layernorm(hidden := with_a_token(hidden))
        gate = self._fused(normed, True)[1] if self._is_fused else own.in_proj_z(normed)
        gated = own.norm(with_a_token(mixed).reshape(-1, width), gate.reshape(-1, width))
        hidden = hidden + own.out_proj(gated.view(len(hidden), -1))
        fed = feed_forward(layer.mlp, layer.post_attention_layernorm(hidden), values_needed)
        return (hidden[:count] + fed[:count],)
