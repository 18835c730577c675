"""This module applies parallelism to a plain model from outside, in a fixed order.

1. `checked_backend` chooses the kernels and checks them on every rank.
2. `parallelize` sets up recomputation, splits the weights by tensor and expert parallelism, and shards them with FSDP.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from finetune.config.layout import Layout, local_heads
from finetune.config.recipe import Recipe
from finetune.engine.attention.choice import DELTA_KERNELS, KERNELS, Choice, choose_kernel, kernel_need, likely_kernel
from finetune.engine.attention.isolated_check import Verdict
from finetune.engine.attention.kernels.base import DETERMINISTIC, WINDOWS, DeclaredKernel, KernelNeed
from finetune.engine.attention.mixer import Softmax
from finetune.engine.decoder import Decoder
from finetune.engine.parallel import fsdp, ring
from finetune.engine.parallel.backend import Backend, LayerKernel
from finetune.engine.parallel.experts import spread_experts
from finetune.engine.parallel.mesh import Mesh
from finetune.engine.parallel.split_weights import SplitWeights
from finetune.engine.parallel.splitting import part_of_heads, shape_on_one_rank, split_sizes
from finetune.engine.parallel.tensor import split_layer
from finetune.engine.parallel.ulysses import Heads
from finetune.engine.recompute import MemoryPlan
from finetune.engine.shape import Shape
from finetune.models.quantized.formats import Format


def compute_dtype(recipe: Recipe) -> torch.dtype:
    return torch.bfloat16 if recipe.bf16 else torch.float32


@dataclass(frozen=True)
class KernelRequest:
    """A request says what one kind of layer asks of a kernel, and which kernels that layer may have."""

    need: KernelNeed
    name: str  # This is a key of `among`, or "auto".
    among: Mapping[str, type[DeclaredKernel]]
    heads: tuple[int, int]  # Ulysses deals out this many query heads and key heads.

    def choose(self, gather: Callable[[Verdict], list[Verdict]]) -> Choice:
        return choose_kernel(self.name, self.need, gather, self.among)

    @property
    def likely_kernel(self) -> str:
        return likely_kernel(self.name, self.need, self.among)


def requests(device: torch.device, shape: Shape, recipe: Recipe, layout: Layout) -> dict[Hashable, KernelRequest]:
    """Return the request of each kind of layer. The kinds of attention come before a recurrence."""
    dtype = compute_dtype(recipe)
    common_features = [DETERMINISTIC] if recipe.deterministic else []
    by_kind: dict[Hashable, KernelRequest] = {}

    layers = shape_on_one_rank(shape, layout).layers
    attentions = [layer.mixes for layer in layers if isinstance(layer.mixes, Softmax)]
    for kind in dict.fromkeys(attention.kind for attention in attentions):
        heads, kv_heads, dim = kind
        has_window = any(attention.window for attention in attentions if attention.kind == kind)
        features = [*common_features, WINDOWS] if has_window else common_features
        rank_heads, rank_kv_heads = local_heads(heads, kv_heads, layout.ulysses)
        need = kernel_need(device, dtype, rank_heads, rank_kv_heads, dim, *features)
        by_kind[kind] = KernelRequest(need, recipe.attention_kernel, KERNELS, (heads, kv_heads))

    recurrence = shape.recurrence
    if recurrence:
        value_heads = recurrence.heads * recurrence.group
        need = kernel_need(device, dtype, value_heads, recurrence.heads, recurrence.key_dim, *common_features)
        by_kind[recurrence.kind] = KernelRequest(need, "auto", DELTA_KERNELS, (recurrence.heads, recurrence.heads))
    return by_kind


def planned_requests(shape: Shape, recipe: Recipe, layout: Layout, generation: int) -> dict[Hashable, KernelRequest]:
    """Return the `requests` that a GPU of this generation would make. The GPU need not be at hand."""
    planned = {}
    for kind, request in requests(torch.device("cpu"), shape, recipe, layout).items():
        need_on_gpu = replace(request.need, device=torch.device("cuda"), generation=generation)
        planned[kind] = replace(request, need=need_on_gpu)
    return planned


def likely_kernels(shape: Shape, recipe: Recipe, layout: Layout, generation: int) -> tuple[str, ...]:
    """Return the names of the kernels that a GPU of this generation would run."""
    return tuple(request.likely_kernel for request in planned_requests(shape, recipe, layout, generation).values())


def checked_backend(mesh: Mesh, shape: Shape, recipe: Recipe) -> Backend:
    """Choose and check a kernel for each kind of layer, and set up the exchange between ranks.

    All ranks call this function together. It comes first, since the memory plan depends on which kernels pass.
    """
    world = mesh.world
    layout = mesh.layout
    device = world.device
    ring_group = mesh.ring if layout.ring > 1 else None
    kernels = {}
    titles = []
    worst_error = 0.0
    for kind, request in requests(device, shape, recipe, layout).items():
        if ring_group:
            errors = world.each(partial(ring.check_ring, ring_group, request.need))
            choice = Choice(None, max(errors))
        else:
            choice = request.choose(world.gather)
        titles.append(f"{choice.kernel.name}: {choice.kernel.title}" if choice.kernel else ring.TITLE)
        heads = Heads(mesh.ulysses, *request.heads, device) if layout.ulysses > 1 else None
        kernels[kind] = LayerKernel(choice.kernel, heads)
        worst_error = max(worst_error, choice.error)

    title = ", with ".join(dict.fromkeys(titles))
    dtype_name = str(compute_dtype(recipe)).removeprefix("torch.")
    description = f"{title} in {dtype_name}; self-check passed (error {worst_error:.0e})"
    return Backend(device, kernels, ring_group, description)


def _split_weights(decoder: Decoder, mesh: Mesh, tensor_ranks: int, expert_ranks: int) -> None:
    """Apply tensor and expert parallelism to every layer. A size of 1 leaves those weights whole."""
    # Even a model that stays whole shares its experts' work among a tensor group, whose ranks hold the same tokens.
    has_tensor_group = mesh.layout.tensor > 1
    for layer in decoder.layers:
        module = layer.split.module
        if tensor_ranks > 1:
            plan = decoder.model.config.base_model_tp_plan
            by_tensor = SplitWeights(mesh.tensor)
            split_layer(module, plan, by_tensor)
            module.split_by_tensor = by_tensor
            layer.split.mixes = part_of_heads(layer.split.mixes, tensor_ranks)
        by_expert = SplitWeights(mesh.experts) if expert_ranks > 1 else None
        if by_expert or has_tensor_group:
            tensor_group = mesh.tensor.get_group("tensor") if has_tensor_group else None
            spread_experts(module, layer.packed, by_expert, tensor_group)
        if by_expert and by_expert.places:
            module.split_by_expert = by_expert


def parallelize(
    model: Any, shape: Shape, recipe: Recipe, mesh: Mesh, memory: MemoryPlan, formats: dict[str, Format]
) -> Decoder:
    """Split and shard a transformers model in place, and return the `Decoder` that runs it.

    `formats` names the weights that are held quantized.
    """
    decoder = Decoder(model, memory, recipe.torch_compile, formats)
    tensor_ranks, expert_ranks = split_sizes(shape, mesh.layout)
    _split_weights(decoder, mesh, tensor_ranks, expert_ranks)
    fsdp.shard(decoder, mesh, compute_dtype(recipe), recipe.offloads, keep="shard_grad_op" in recipe.fsdp)
    return decoder
