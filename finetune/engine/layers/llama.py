"""The layer of Llama, Mistral, Qwen2 and Qwen3, and of their kin with experts, written out over its own sub-modules."""

from typing import Any

from torch import Tensor

from finetune.engine.layers.intercept import read_mixes
from finetune.engine.layers.pointwise import feed_forward, rms_norm, rotate, rotation
from finetune.engine.layers.split import Constants
from finetune.engine.recompute import last_linear


class LlamaSplit:
    def __init__(self, module: Any, mixes: Any) -> None:
        self.module, self.mixes = module, mixes

    def project(
        self, values_needed: bool, hidden: Tensor, *constants: Tensor, names: str = "qkv"
    ) -> tuple[Tensor, ...]:
        attention, normed = self.module.self_attn, rms_norm(self.module.input_layernorm, hidden)
        outputs = []
        for name in names:
            projection, norm = getattr(attention, f"{name}_proj"), getattr(attention, f"{name}_norm", None)
            x = last_linear(projection, normed, values_needed or norm is not None)
            x = x.unflatten(1, (-1, attention.head_dim))
            x = x if norm is None else rms_norm(norm, x)
            outputs.append(x if name == "v" else rotate(x, constants[0], constants[1], values_needed))
        return tuple(outputs)

    def finish(self, values_needed: bool, hidden: Tensor, mixed: Tensor, *constants: Tensor) -> tuple[Tensor]:
        hidden = hidden + self.module.self_attn.o_proj(mixed.flatten(1))
        mlp = getattr(self.module, "mlp", None) or self.module.block_sparse_moe  # Mixtral's, under transformers 4
        return (hidden + feed_forward(mlp, rms_norm(self.module.post_attention_layernorm, hidden), values_needed),)

    def mixer_weights(self) -> tuple[Tensor, ...]:
        return ()


class LlamaStack:
    def __init__(self, model: Any) -> None:
        self.body = model.model
        self.splits = list(map(LlamaSplit, self.body.layers, read_mixes(model)))

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, list[Constants]]:
        return self.body.embed_tokens(ids), [rotation(self.body.rotary_emb, positions)] * len(self.splits)
