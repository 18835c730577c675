"""A Shape holds a model's sizes, as far as they decide its memory and its arithmetic.

The sizes are read off the model on the meta device, so that no weights are needed and no family needs a formula.
"""

import copy
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

from finetune.engine.attention.mixer import Softmax
from finetune.engine.attention.recurrence import Recurrence
from finetune.engine.layers.intercept import read_mixes
from finetune.models.adapter import Adapter
from finetune.models.build import layers_of, outline_of
from finetune.models.config import ModelSpec
from finetune.models.dropout import KeyedDropout
from finetune.models.families import Family, family_of
from finetune.models.lora import is_router
from finetune.models.quantized.packed import likely_formats


@dataclass(frozen=True)
class LayerShape:
    """One layer's sizes. Parameters are counted in values, not in tensors."""

    mixes: Softmax | Recurrence
    parameters: int
    trained: int  # How many of the parameters train.
    packed: int  # How many of the parameters are quantized.
    packed_bytes: int
    in_matrices: int  # How many of the parameters are in plain linear maps.
    in_experts: int
    fused_experts: int  # How many experts there are, if each kind of weight is one tensor for all of them. Otherwise 0.
    adapted_experts: int  # How many values are in fused experts that have a LoRA.
    products: int  # How many values of matrices one token meets. Of the experts, only those chosen count.
    projections: int  # How many of the products give the mixer's inputs.
    mlp: int  # The MLP's width for one token.
    experts: int  # How many experts are chosen for each token.
    sparsity: int  # How many experts there are for each one that is chosen, or 1.
    norms: int  # How many norms act on the hidden state.
    head_norms: bool  # True if there are norms over each head.
    dropped: int  # How many of a token's values go through a LoRA's dropout.

    @property
    def window(self) -> int | None:
        return self.mixes.window if isinstance(self.mixes, Softmax) else None

    @property
    def recurrence(self) -> Recurrence | None:
        return None if isinstance(self.mixes, Softmax) else self.mixes

    def __hash__(self) -> int:
        return self.parameters  # Planning hashes layers by the million, so this must be cheap.

    def stored_bytes(self, width: int) -> int:
        """Return the size of the weights, if each value that is not quantized takes `width` bytes."""
        return width * (self.parameters - self.packed) + self.packed_bytes


@dataclass(frozen=True)
class Shape:
    """A whole model's sizes."""

    layers: tuple[LayerShape, ...]
    hidden: int
    heads: int
    layer_inputs: int  # The width of what all layers together are given beside the hidden state.
    vocabulary: int
    tied: bool
    family: Family
    trained_sizes: tuple[int, ...]  # The number of values in each tensor that trains.
    frozen_sizes: tuple[int, ...]  # The number of values in each frozen tensor that is not quantized.
    head_trains: bool
    forward_only: int  # So many layers, from the first, lie below all that trains, and have no backward.
    outer_parameters: int  # How many parameters lie outside the layers.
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
def _default_config(config_class: Any) -> Any:
    return config_class()


def own_setting(config: Any, key: str) -> Any:
    """Return a setting of the config, or None if the model's family has no such setting and so ignores a stray one."""
    family_has_it = hasattr(_default_config(config.__class__), key)
    return getattr(config, key, None) if family_has_it else None


def _size(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _projections(matrices: dict[str, int], mixes: Softmax | Recurrence, hidden: int) -> int:
    """Count the values in the matrices that give the mixer's inputs. `matrices` has each matrix's size by name."""
    if isinstance(mixes, Recurrence):
        return hidden * mixes.heads * sum(mixes.channels)
    by_name = sum(size for name, size in matrices.items() if "self_attn." in name and "o_proj" not in name)
    return by_name or hidden * (mixes.heads + 2 * mixes.kv_heads) * mixes.dim


def _expert_counts(config: Any, has_experts: bool) -> tuple[int, int]:
    """Return how many experts are chosen for each token, and how many there are to choose from."""
    chosen = 0
    if has_experts:
        chosen = getattr(config, "num_experts_per_tok", 0) or getattr(config, "top_k_experts", 1)
    offered = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None) or chosen or 1
    return chosen, offered


def _layer_shape(layer: Any, config: Any, mixes: Softmax | Recurrence, packed: dict[nn.Parameter, int]) -> LayerShape:
    """Measure one layer. `packed` has the bytes of each parameter that is quantized."""
    hidden = config.hidden_size
    named = dict(layer.named_parameters())
    base = {f".{Adapter.base_name(name)}": p for name, p in named.items() if not Adapter.is_matrix(name)}
    matrices = {name: p.numel() for name, p in base.items() if p.ndim == 2 and ".experts." not in name}
    norms = [name for name in base if "norm" in name and name.endswith("weight")]

    expert_weights = [p for name, p in base.items() if ".experts." in name]
    in_experts = _size(expert_weights)
    is_fused = any(p.ndim == 3 for p in expert_weights)
    chosen, offered = _expert_counts(config, has_experts=bool(in_experts))

    # PEFT adapts fused experts through wrappers that name the parameter.
    expert_wrappers = [module for module in layer.modules() if hasattr(module, "parameter_name")]
    in_wrappers = {p for wrapper in expert_wrappers for p in wrapper.parameters()}
    in_adapters = _size(p for name, p in named.items() if Adapter.is_matrix(name) and p not in in_wrappers)

    routed = in_experts * chosen // offered
    unrouted = sum(size for name, size in matrices.items() if ".mlp." in name and "_proj" in name)
    gated_width = (routed + unrouted) // (3 * hidden)  # A gated MLP has three matrices.
    return LayerShape(
        mixes=mixes,
        parameters=_size(named.values()),
        trained=_size(p for p in named.values() if p.requires_grad),
        packed=_size(p for p in named.values() if p in packed),
        packed_bytes=sum(packed.get(p, 0) for p in named.values()),
        in_matrices=sum(size for name, size in matrices.items() if not is_router(name)),
        in_experts=in_experts,
        fused_experts=offered if is_fused else 0,
        adapted_experts=_size(wrapper.get_param() for wrapper in expert_wrappers),
        products=sum(matrices.values()) + in_adapters + routed,
        projections=_projections(matrices, mixes, hidden),
        mlp=gated_width or getattr(config, "intermediate_size", None) or 4 * hidden,
        experts=chosen,
        sparsity=offered // chosen if chosen else 1,
        norms=len([name for name in norms if "attn." not in name]),
        head_norms=any("attn." in name for name in norms),
        dropped=sum(module.width for module in layer.modules() if isinstance(module, KeyedDropout)),
    )


@functools.cache
def _measured(spec: ModelSpec) -> Shape:
    model = outline_of(spec)
    config = model.config
    named = dict(model.named_parameters())
    layers = layers_of(model)
    packed = {named[name]: form.size(named[name].numel()) for name, form in likely_formats(model, spec).items()}
    shapes = [
        _layer_shape(layer, config, mixes, packed) for layer, mixes in zip(layers, read_mixes(model), strict=True)
    ]
    trained_sizes = tuple(p.numel() for p in named.values() if p.requires_grad)
    embedding_trains = any(p.requires_grad for name, p in named.items() if "embed" in name)
    lowest_trained = next((number for number, each in enumerate(shapes) if each.trained), 0)
    return Shape(
        forward_only=0 if embedding_trains else lowest_trained,
        layers=tuple(shapes[shapes.index(each)] for each in shapes),  # Equal layers share one object, to compare fast.
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        layer_inputs=len(layers) * (own_setting(config, "hidden_size_per_layer_input") or 0),
        vocabulary=config.vocab_size,
        tied=bool(config.tie_word_embeddings),
        family=family_of(config.model_type),
        trained_sizes=trained_sizes,
        frozen_sizes=tuple(p.numel() for p in named.values() if not p.requires_grad and p not in packed),
        outer_parameters=_size(named.values()) - sum(each.parameters for each in shapes),
        outer_trained=sum(trained_sizes) - sum(each.trained for each in shapes),
        head_trains=model.get_output_embeddings().weight.requires_grad,
    )


def shape_of(spec: ModelSpec) -> Shape:
    """Return a model's shape. Shapes are cached, because the points of a sweep mostly have the same model."""
    return _measured(copy.deepcopy(spec))
