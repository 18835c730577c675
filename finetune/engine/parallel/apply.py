"""Parallelism applied to a plain model from outside, in order: kernels, recomputation, splitting, sharding."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from finetune.config.layout import Layout, local_heads
from finetune.config.recipe import Recipe
from finetune.engine.attention.choice import DELTA_KERNELS, KERNELS, Choice, choose_kernel, kernel_need, likely_kernel
from finetune.engine.attention.kernels.base import DETERMINISTIC, WINDOWS, Declared, KernelNeed
from finetune.engine.attention.mixer import Softmax
from finetune.engine.decoder import Decoder
from finetune.engine.parallel import fsdp, ring
from finetune.engine.parallel.backend import Backend, LayerKernel
from finetune.engine.parallel.experts import spread_experts
from finetune.engine.parallel.mesh import Mesh
from finetune.engine.parallel.split_weights import SplitWeights
from finetune.engine.parallel.splitting import gathered_shape, part_of_heads, split_sizes
from finetune.engine.parallel.tensor import split_layer
from finetune.engine.parallel.ulysses import Heads
from finetune.engine.recompute import MemoryPlan
from finetune.engine.shape import Shape
from finetune.models.quantized.formats import Format


def compute_dtype(recipe: Recipe) -> torch.dtype:
    return torch.bfloat16 if recipe.bf16 else torch.float32


@dataclass(frozen=True)
class KernelRequest:
    """What one kind of layer asks of a kernel, and which it may have."""

    need: KernelNeed
    name: str
    among: Mapping[str, type[Declared]]
    heads: tuple[int, int]  # that Ulysses deals out: of queries, and of keys

    def choose(self, gather: Callable[[Any], list[Any]]) -> Choice:
        return choose_kernel(self.name, self.need, gather, self.among)

    @property
    def likely_kernel(self) -> str:
        return likely_kernel(self.name, self.need, self.among)


def requests(device: torch.device, shape: Shape, recipe: Recipe, layout: Layout) -> dict[Hashable, KernelRequest]:
    """By the kind of layer, with attention first."""
    dtype, exact = compute_dtype(recipe), [DETERMINISTIC] if recipe.deterministic else []
    found: dict[Hashable, KernelRequest] = {}
    attending = [layer.mixes for layer in gathered_shape(shape, layout).layers if isinstance(layer.mixes, Softmax)]
    for heads, kv_heads, dim in dict.fromkeys(how.kind for how in attending):
        windows = {WINDOWS for how in attending if how.window and how.kind == (heads, kv_heads, dim)}
        need = kernel_need(device, dtype, *local_heads(heads, kv_heads, layout.ulysses), dim, *exact, *windows)
        found[heads, kv_heads, dim] = KernelRequest(need, recipe.attention_kernel, KERNELS, (heads, kv_heads))
    if sizes := shape.recurrence:
        need = kernel_need(device, dtype, sizes.heads * sizes.group, sizes.heads, sizes.key_dim, *exact)
        found[sizes.kind] = KernelRequest(need, "auto", DELTA_KERNELS, (sizes.heads, sizes.heads))
    return found


def planned_requests(shape: Shape, recipe: Recipe, layout: Layout, generation: int) -> dict[Hashable, KernelRequest]:
    """Return the `requests` that a GPU of this generation would make. The GPU need not be at hand."""
    return {
        kind: replace(request, need=replace(request.need, device=torch.device("cuda"), generation=generation))
        for kind, request in requests(torch.device("cpu"), shape, recipe, layout).items()
    }


def likely_kernels(shape: Shape, recipe: Recipe, layout: Layout, generation: int) -> tuple[str, ...]:
    """Return the names of the kernels that a GPU of this generation would run."""
    return tuple(request.likely_kernel for request in planned_requests(shape, recipe, layout, generation).values())


def checked_backend(mesh: Mesh, shape: Shape, recipe: Recipe) -> Backend:
    """The kernels and the exchange. They come first, since the memory plan depends on which kernels pass."""
    world, layout, device = mesh.world, mesh.layout, mesh.world.device
    group, tools, titles, error = mesh.ring if layout.ring > 1 else None, {}, [], 0.0
    for kind, request in requests(device, shape, recipe, layout).items():
        if group:
            choice = Choice(None, max(world.each(partial(ring.check_ring, group, request.need))))
        else:
            choice = request.choose(world.gather)
        titles.append(f"{choice.kernel.name}: {choice.kernel.title}" if choice.kernel else ring.TITLE)
        heads = Heads(mesh.ulysses, *request.heads, device) if layout.ulysses > 1 else None
        tools[kind], error = LayerKernel(choice.kernel, heads), max(error, choice.error)
    title, dtype = ", with ".join(dict.fromkeys(titles)), str(compute_dtype(recipe)).removeprefix("torch.")
    return Backend(device, tools, group, f"{title} in {dtype}; self-check passed (error {error:.0e})")


def _split(decoder: Decoder, mesh: Mesh, tensor: int, experts: int) -> None:
    for layer in decoder.layers:
        module = layer.split.module
        if tensor > 1:
            split_layer(module, decoder.model.config.base_model_tp_plan, by_tensor := SplitWeights(mesh.tensor))
            module.split_by_tensor, layer.split.mixes = by_tensor, part_of_heads(layer.split.mixes, tensor)
        by_expert = SplitWeights(mesh.experts) if experts > 1 else None
        if by_expert or mesh.layout.tensor > 1:
            tensor_group = mesh.tensor.get_group("tensor") if mesh.layout.tensor > 1 else None
            spread_experts(module, layer.packed, by_expert, tensor_group)
        if by_expert and by_expert.places:
            module.split_by_expert = by_expert


def parallelize(
    model: Any, shape: Shape, recipe: Recipe, mesh: Mesh, memory: MemoryPlan, formats: dict[str, Format]
) -> Decoder:
    """`formats` names the weights that are held quantized."""
    decoder = Decoder(model, memory, recipe.torch_compile, formats)
    _split(decoder, mesh, *split_sizes(shape, mesh.layout))
    fsdp.shard(decoder, mesh, compute_dtype(recipe), recipe.offloads, keep="shard_grad_op" in recipe.fsdp)
    return decoder
