"""The layer of Llama, Mistral, Qwen2 and Qwen3, written out over its own sub-modules."""

from typing import Any

import torch
from torch import Tensor, nn

from finetune.model.recompute import last_linear


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x is (tokens, heads, dim). cos and sin are (tokens, 1, dim / 2) in fp32, so the rotation is in fp32."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1).to(x.dtype)


class LlamaSplit:
    def __init__(self, module: Any) -> None:
        self.module, self.scale = module, float(module.self_attn.scaling)

    def project(
        self, values_needed: bool, hidden: Tensor, cos: Tensor, sin: Tensor, names: str = "qkv"
    ) -> tuple[Tensor, ...]:
        attention, normed = self.module.self_attn, self.module.input_layernorm(hidden)
        outputs = []
        for name in names:
            projection, norm = getattr(attention, f"{name}_proj"), getattr(attention, f"{name}_norm", None)
            x = last_linear(projection, normed, values_needed or norm is not None).unflatten(
                1, (-1, attention.head_dim)
            )
            x = x if norm is None else norm(x)
            outputs.append(x if name == "v" else _rotate(x, cos, sin))
        return tuple(outputs)

    def finish(self, values_needed: bool, hidden: Tensor, mixed: Tensor) -> tuple[Tensor]:
        hidden = hidden + self.module.self_attn.o_proj(mixed.flatten(1))
        mlp, normed = self.module.mlp, self.module.post_attention_layernorm(hidden)
        gated = mlp.act_fn(mlp.gate_proj(normed)) * mlp.up_proj(normed)
        return (hidden + last_linear(mlp.down_proj, gated, values_needed),)

    def project_modules(self, names: str) -> list[nn.Module]:
        wanted = [f"{name}_{part}" for name in names for part in ("proj", "norm")]
        attention = [module for name, module in self.module.self_attn.named_children() if name in wanted]
        return [self.module.input_layernorm, *attention]

    def finish_modules(self) -> list[nn.Module]:
        return [self.module.self_attn.o_proj, self.module.post_attention_layernorm, self.module.mlp]
