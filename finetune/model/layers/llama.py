"""The layer of Llama, Mistral, Qwen2 and Qwen3, written out over its own sub-modules."""

from typing import Any

import torch
from torch import Tensor

from finetune.attention.mixer import Softmax
from finetune.model.layers.split import Constants
from finetune.model.recompute import last_linear
from finetune.model.shape import layer_windows


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x is (tokens, heads, dim). cos and sin are (tokens, 1, dim / 2) in fp32, so the rotation is in fp32."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1).to(x.dtype)


class LlamaSplit:
    def __init__(self, module: Any, window: int | None) -> None:
        self.module, self.mixes = module, Softmax(float(module.self_attn.scaling), window)

    def project(
        self, values_needed: bool, hidden: Tensor, *constants: Tensor, names: str = "qkv"
    ) -> tuple[Tensor, ...]:
        attention, normed = self.module.self_attn, self.module.input_layernorm(hidden)
        outputs = []
        for name in names:
            projection, norm = getattr(attention, f"{name}_proj"), getattr(attention, f"{name}_norm", None)
            x = last_linear(projection, normed, values_needed or norm is not None)
            x = x.unflatten(1, (-1, attention.head_dim))
            x = x if norm is None else norm(x)
            outputs.append(x if name == "v" else _rotate(x, *constants))
        return tuple(outputs)

    def finish(self, values_needed: bool, hidden: Tensor, mixed: Tensor, *constants: Tensor) -> tuple[Tensor]:
        hidden = hidden + self.module.self_attn.o_proj(mixed.flatten(1))
        mlp, normed = self.module.mlp, self.module.post_attention_layernorm(hidden)
        gated = mlp.act_fn(mlp.gate_proj(normed)) * mlp.up_proj(normed)
        return (hidden + last_linear(mlp.down_proj, gated, values_needed),)

    def mixer_weights(self) -> tuple[Tensor, ...]:
        return ()


def rotation(rotary: Any, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines and sines of the rotary phases, each (tokens, 1, dim / 2) in fp32."""
    # Not the module's own forward: transformers 4 uses a matrix product there, which TF32 would round.
    phases = positions.float()[:, None, None] * rotary.inv_freq
    return phases.cos() * rotary.attention_scaling, phases.sin() * rotary.attention_scaling


class LlamaStack:
    def __init__(self, model: Any) -> None:
        self.body = model.model
        self.splits = list(map(LlamaSplit, self.body.layers, layer_windows(model.config)))

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, list[Constants]]:
        return self.body.embed_tokens(ids), [rotation(self.body.rotary_emb, positions)] * len(self.splits)
