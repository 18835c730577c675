"""A model's sizes, as far as they decide its memory and its arithmetic. They are read off the empty model."""

import functools
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from finetune.engine.attention.mixer import Softmax
from finetune.engine.attention.recurrence import Recurrence
from finetune.engine.layers.intercept import read_mixes
from finetune.models.adapter import Adapter
from finetune.models.build import empty_model, layers_of
from finetune.models.config import ModelSpec
from finetune.models.families import Family, family_of
from finetune.models.lora import is_router
from finetune.models.quantized.packed import likely_formats


@dataclass(frozen=True)
class LayerShape:
    mixes: Softmax | Recurrence
    parameters: int
    trained: int  # how many of them train
    packed: int  # and how many are quantized
    packed_bytes: int
    in_matrices: int  # of them, those in plain linear maps
    in_experts: int
    fused_experts: int  # how many experts there are, if each of their weights is one tensor for all
    adapted_experts: int  # the values in fused experts that have a LoRA
    # Values in the matrices that one token meets. Of experts, only those chosen count.
    products: int
    projections: int  # of the products, those that give the mixer's inputs
    mlp: int  # the MLP's width for one token
    experts: int  # chosen for each token
    sparsity: int  # how many experts there are for each one chosen, or 1
    norms: int  # over the hidden state
    head_norms: bool

    @property
    def window(self) -> int | None:
        return self.mixes.window if isinstance(self.mixes, Softmax) else None

    @property
    def recurrence(self) -> Recurrence | None:
        return None if isinstance(self.mixes, Softmax) else self.mixes

    def __hash__(self) -> int:
        return self.parameters  # planning hashes layers by the million

    def stored_bytes(self, width: int) -> int:
        return width * (self.parameters - self.packed) + self.packed_bytes


@dataclass(frozen=True)
class Shape:
    layers: tuple[LayerShape, ...]
    hidden: int
    heads: int
    layer_inputs: int  # the width of what the layers together are given beside the hidden state
    vocabulary: int
    tied: bool
    family: Family
    trained_sizes: tuple[int, ...]  # the values in each tensor that trains
    frozen_sizes: tuple[int, ...]  # but for the quantized ones
    head_trains: bool
    outer_parameters: int  # outside the layers
    outer_trained: int

    @cached_property
    def trained_parameters(self) -> int:
        return sum(self.trained_sizes)

    @cached_property
    def parameters(self) -> int:
        return self.trained_parameters + sum(self.frozen_sizes) + sum(layer.packed for layer in self.layers)

    def stored_bytes(self, width: int) -> int:
        return width * self.outer_parameters + sum(layer.stored_bytes(width) for layer in self.layers)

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


def _projections(matrices: dict[str, int], how: Softmax | Recurrence, hidden: int) -> int:
    if isinstance(how, Recurrence):
        return hidden * how.heads * sum(how.channels)
    own = sum(size for name, size in matrices.items() if "self_attn." in name and "o_proj" not in name)
    return own or hidden * (how.heads + 2 * how.kv_heads) * how.dim


def _layer_shape(layer: Any, config: Any, how: Softmax | Recurrence, packed: dict[Any, int]) -> LayerShape:
    """`packed` has the bytes of each parameter that is quantized."""
    named, hidden = dict(layer.named_parameters()), config.hidden_size
    own = {f".{Adapter.base_name(name)}": p for name, p in named.items() if not Adapter.is_matrix(name)}
    in_experts = sum(p.numel() for name, p in own.items() if ".experts." in name)
    chosen = (getattr(config, "num_experts_per_tok", 0) or getattr(config, "top_k_experts", 1)) if in_experts else 0
    offered = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None) or chosen or 1
    matrices = {name: p.numel() for name, p in own.items() if p.ndim == 2 and ".experts." not in name}
    on_experts = {p for module in layer.modules() if hasattr(module, "parameter_name") for p in module.parameters()}
    adapters = sum(p.numel() for name, p in named.items() if Adapter.is_matrix(name) and p not in on_experts)
    routed = in_experts * chosen // offered
    unrouted = sum(size for name, size in matrices.items() if ".mlp." in name and "_proj" in name)
    norms = [name for name in own if "norm" in name and name.endswith("weight")]
    return LayerShape(
        mixes=how,
        parameters=sum(p.numel() for p in named.values()),
        trained=sum(p.numel() for p in named.values() if p.requires_grad),
        packed=sum(p.numel() for p in named.values() if p in packed),
        packed_bytes=sum(packed.get(p, 0) for p in named.values()),
        in_matrices=sum(size for name, size in matrices.items() if not is_router(name)),
        in_experts=in_experts,
        fused_experts=offered * any(p.ndim == 3 and ".experts." in name for name, p in own.items()),
        adapted_experts=sum(x.get_param().numel() for x in layer.modules() if hasattr(x, "parameter_name")),
        products=sum(matrices.values()) + adapters + routed,
        projections=_projections(matrices, how, hidden),
        mlp=(routed + unrouted) // (3 * hidden) or getattr(config, "intermediate_size", None) or 4 * hidden,
        experts=chosen,
        sparsity=offered // chosen if chosen else 1,
        norms=sum("attn." not in name for name in norms),
        head_norms=any("attn." in name for name in norms),
    )


@functools.cache
def _measured(described: str) -> Shape:
    values, adapter, quantization = json.loads(described)
    model = empty_model(spec := ModelSpec(values, "", adapter and Adapter(**adapter), quantization))
    config, named, layers = model.config, dict(model.named_parameters()), layers_of(model)
    packed = {named[name]: form.size(named[name].numel()) for name, form in likely_formats(model, spec).items()}
    shapes = [_layer_shape(layer, config, how, packed) for layer, how in zip(layers, read_mixes(model), strict=True)]
    return Shape(
        layers=tuple(shapes[shapes.index(each)] for each in shapes),  # equal ones are one object, and quick to compare
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        layer_inputs=len(layers) * (own_setting(config, "hidden_size_per_layer_input") or 0),
        vocabulary=config.vocab_size,
        tied=bool(config.tie_word_embeddings),
        family=family_of(config.model_type),
        trained_sizes=tuple(p.numel() for p in named.values() if p.requires_grad),
        frozen_sizes=tuple(p.numel() for p in named.values() if not p.requires_grad and p not in packed),
        outer_parameters=sum(p.numel() for p in named.values()) - sum(each.parameters for each in shapes),
        outer_trained=sum(p.numel() for p in named.values() if p.requires_grad) - sum(each.trained for each in shapes),
        head_trains=model.get_output_embeddings().weight.requires_grad,
    )


def shape_of(spec: ModelSpec) -> Shape:
    """The points of a sweep mostly have one model, so it is built once."""
    return _measured(json.dumps([spec.values, spec.adapter and vars(spec.adapter), spec.quantization], sort_keys=True))
