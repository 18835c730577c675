"""This module writes out the layer of Llama, Mistral, Qwen2 and Qwen3, and of their kin with experts.

The code calls the stock layer's sub-modules directly, and so can skip the products whose values backward does not need.
"""

from typing import Any

from torch import Tensor

from finetune.engine.layers.intercept import read_mixes
from finetune.engine.layers.pointwise import feed_forward, rms_norm, rotate, rotation
from finetune.engine.layers.split import Constants
from finetune.engine.recompute import last_linear


class LlamaSplit:
    """The `LayerSplit` of a Llama-like layer. Its constants are the cosines and sines of `rotation`."""

    def __init__(self, module: Any, mixes: Any) -> None:
        self.module = module
        self.mixes = mixes

    def project(
        self, values_needed: bool, hidden: Tensor, *constants: Tensor, names: str = "qkv"
    ) -> tuple[Tensor, ...]:
        attention = self.module.self_attn
        normed = rms_norm(self.module.input_layernorm, hidden)
        outputs = []
        for name in names:
            projection = getattr(attention, f"{name}_proj")
            norm = getattr(attention, f"{name}_norm", None)
            x = last_linear(projection, normed, values_needed or norm is not None)  # A norm's backward needs values.
            x = x.unflatten(1, (-1, attention.head_dim))  # (tokens, heads, dim)
            if norm is not None:
                x = rms_norm(norm, x)
            outputs.append(x if name == "v" else rotate(x, constants[0], constants[1], values_needed))
        return tuple(outputs)

    def finish(self, values_needed: bool, hidden: Tensor, mixed: Tensor, *constants: Tensor) -> tuple[Tensor]:
        hidden = hidden + self.module.self_attn.o_proj(mixed.flatten(1))
        # Under transformers 4, Mixtral has another name for its MLP.
        mlp = getattr(self.module, "mlp", None) or self.module.block_sparse_moe
        return (hidden + feed_forward(mlp, rms_norm(self.module.post_attention_layernorm, hidden), values_needed),)

    def mixer_weights(self) -> tuple[Tensor, ...]:
        return ()


class LlamaStack:
    """The `Stack` of a Llama-like model. All of its layers share one rotation."""

    def __init__(self, model: Any) -> None:
        self.body = model.model
        self.splits = list(map(LlamaSplit, self.body.layers, read_mixes(model)))

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, list[Constants]]:
        hidden = self.body.embed_tokens(ids)
        cos_and_sin = rotation(self.body.rotary_emb, positions)
        return hidden, [cos_and_sin] * len(self.splits)
