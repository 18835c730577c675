"""A model's sizes, as far as they decide its memory and its arithmetic. They are read off the empty model."""

import functools
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

from finetune.attention.recurrence import Recurrence
from finetune.basics.errors import UserError
from finetune.model.adapters import Adapter
from finetune.model.build import empty_model, layers_of
from finetune.model.config import ModelSpec
from finetune.model.families import Family, family_of


@dataclass(frozen=True)
class LayerShape:
    window: int | None
    recurrence: Recurrence | None
    parameters: int
    trained: int  # how many of them train
    # Values in the matrices that one token meets. Of experts, only those chosen count.
    products: int
    projections: int  # of the products, those that give the mixer's inputs
    mlp: int  # the MLP's width for one token
    experts: int  # chosen for each token
    sparsity: int  # how many experts there are for each one chosen, or 1
    norms: int  # over the hidden state
    head_norms: bool


@dataclass(frozen=True)
class Shape:
    layers: tuple[LayerShape, ...]
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    tied: bool
    family: Family
    trained_sizes: tuple[int, ...]  # the values in each tensor that trains
    frozen_sizes: tuple[int, ...]
    head_trains: bool

    @property
    def kv_parameters(self) -> int:
        return 2 * self.hidden * self.kv_heads * self.head_dim

    @cached_property
    def trained_parameters(self) -> int:
        return sum(self.trained_sizes)

    @cached_property
    def parameters(self) -> int:
        return self.trained_parameters + sum(self.frozen_sizes)

    @cached_property
    def outer_parameters(self) -> int:
        return self.parameters - sum(layer.parameters for layer in self.layers)

    @cached_property
    def outer_trained(self) -> int:
        return self.trained_parameters - sum(layer.trained for layer in self.layers)

    @property
    def window(self) -> int | None:
        return next((layer.window for layer in self.layers if layer.window), None)

    @property
    def recurrence(self) -> Recurrence | None:
        return next((layer.recurrence for layer in self.layers if layer.recurrence), None)


@functools.cache
def _defaults(kind: Any) -> Any:
    return kind()


def own_setting(config: Any, key: str) -> Any:
    """A family that has no such setting ignores a stray one, and so do we."""
    return getattr(config, key, None) if hasattr(_defaults(config.__class__), key) else None


def head_dim_of(model: Any) -> int:
    stated: Any = (module.head_dim for module in layers_of(model).modules() if hasattr(module, "head_dim"))
    return int(next(stated, model.config.hidden_size // model.config.num_attention_heads))


def layer_windows(config: Any) -> list[int | None]:
    window = own_setting(config, "sliding_window")
    kinds = own_setting(config, "layer_types") or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


def recurrence_of(layer: Any, config: Any) -> Recurrence | None:
    if not hasattr(layer, "linear_attn"):
        return None
    if not hasattr(layer.linear_attn, "in_proj_qkv") or config.hidden_act != "silu":
        raise UserError("The model is refused: its linear attention is not that of Qwen3.5. Choose another model.")
    heads, dims = config.linear_num_key_heads, (config.linear_key_head_dim, config.linear_value_head_dim)
    return Recurrence(heads, config.linear_num_value_heads // heads, *dims, config.linear_conv_kernel_dim)


def _layer_shape(layer: nn.Module, config: Any, window: int | None, attention_inputs: int) -> LayerShape:
    named, hidden, recurrence = dict(layer.named_parameters()), config.hidden_size, recurrence_of(layer, config)
    in_experts = sum(p.numel() for name, p in named.items() if ".experts." in name)
    chosen = getattr(config, "num_experts_per_tok", 1) if in_experts else 0
    offered = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None) or chosen or 1
    dense = sum(p.numel() for name, p in named.items() if p.ndim == 2 and ".experts." not in name)
    norms = [name for name, p in named.items() if "norm" in name and name.endswith("weight") and "original" not in name]
    dense_width = getattr(config, "intermediate_size", None) or 4 * hidden
    return LayerShape(
        window=window,
        recurrence=recurrence,
        parameters=sum(p.numel() for p in named.values()),
        trained=sum(p.numel() for p in named.values() if p.requires_grad),
        products=dense + in_experts * chosen // offered,
        projections=hidden * (recurrence.heads * sum(recurrence.channels) if recurrence else attention_inputs),
        mlp=in_experts * chosen // offered // (3 * hidden) or dense_width,
        experts=chosen,
        sparsity=offered // chosen if chosen else 1,
        norms=sum("attn." not in name for name in norms),
        head_norms=any("attn." in name for name in norms),
    )


@functools.cache
def _measured(described: str) -> Shape:
    values, adapter = json.loads(described)
    model = empty_model(ModelSpec(values, "", adapter and Adapter(**adapter)))
    config, heads = model.config, model.config.num_attention_heads
    kv_heads, head_dim = own_setting(config, "num_key_value_heads") or heads, head_dim_of(model)
    layers = zip(layers_of(model), layer_windows(config), strict=False)
    return Shape(
        layers=tuple(
            _layer_shape(layer, config, window, (heads + 2 * kv_heads) * head_dim) for layer, window in layers
        ),
        hidden=config.hidden_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocabulary=config.vocab_size,
        tied=bool(config.tie_word_embeddings),
        family=family_of(config.model_type),
        trained_sizes=tuple(p.numel() for p in model.parameters() if p.requires_grad),
        frozen_sizes=tuple(p.numel() for p in model.parameters() if not p.requires_grad),
        head_trains=model.get_output_embeddings().weight.requires_grad,
    )


def shape_of(spec: ModelSpec) -> Shape:
    """The points of a sweep mostly have one model, so it is built once."""
    return _measured(json.dumps([spec.values, spec.adapter and vars(spec.adapter)], sort_keys=True))
