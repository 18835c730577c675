"""Qwen3.5's linear-attention layer, written out over its own sub-modules, since it has no interface to cut at."""

from typing import Any

import torch
from torch import Tensor

from finetune.attention.recurrence import Recurrence
from finetune.model.layers.pointwise import feed_forward
from finetune.model.layers.wrapping import with_a_token
from finetune.model.recompute import last_linear


class DeltaSplit:
    def __init__(self, module: Any, sizes: Recurrence) -> None:
        self.module, self.mixes = module, sizes

    def _by_head(self, x: Tensor) -> Tensor:
        """(n, all queries then all keys then all values) -> (n, heads, one head's channels)"""
        heads = self.mixes.heads
        parts = x.split([heads * width for width in self.mixes.channels], dim=1)
        return torch.cat([part.unflatten(1, (heads, -1)) for part in parts], dim=2)

    def project(
        self, values_needed: bool, hidden: Tensor, *constants: Tensor, names: str = "qkv"
    ) -> tuple[Tensor, ...]:
        own, normed = self.module.linear_attn, self.module.input_layernorm(hidden)
        decay = -own.A_log.float().exp() * torch.nn.functional.softplus(own.in_proj_a(normed).float() + own.dt_bias)
        gates = [x.unflatten(1, (self.mixes.heads, -1)) for x in (decay, own.in_proj_b(normed).sigmoid().float())]
        return self._by_head(last_linear(own.in_proj_qkv, normed, values_needed)), torch.cat(gates, dim=2)

    def mixer_weights(self) -> tuple[Tensor, ...]:
        return (self._by_head(self.module.linear_attn.conv1d.weight[:, 0].T),)

    def finish(self, values_needed: bool, hidden: Tensor, mixed: Tensor, *constants: Tensor) -> tuple[Tensor]:
        layer, own, count, width = self.module, self.module.linear_attn, len(hidden), self.mixes.value_dim
        hidden, gate = with_a_token(hidden), own.in_proj_z(layer.input_layernorm(with_a_token(hidden)))
        gated = own.norm(with_a_token(mixed).reshape(-1, width), gate.reshape(-1, width))
        hidden = hidden + own.out_proj(gated.view(len(hidden), -1))
        fed = feed_forward(layer.mlp, layer.post_attention_layernorm(hidden), values_needed)
        return (hidden[:count] + fed[:count],)
