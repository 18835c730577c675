"""Parallelism applied to a plain model from outside, in order: kernels, exchange, recomputation, sharding."""

from dataclasses import replace
from typing import Any

import torch

from finetune.attention.choice import DELTA_KERNELS, choose_kernel, likely_kernel
from finetune.attention.kernels.base import DETERMINISTIC, WINDOWS, Need
from finetune.config.layout import local_heads
from finetune.config.recipe import Recipe
from finetune.model.decoder import Decoder
from finetune.model.recompute import MemoryPlan
from finetune.model.shape import Shape
from finetune.parallel import fsdp, ring
from finetune.parallel.backend import Backend
from finetune.parallel.mesh import Mesh
from finetune.parallel.ulysses import Heads


def compute_dtype(recipe: Recipe) -> torch.dtype:
    return torch.bfloat16 if recipe.bf16 else torch.float32


def kernel_need(device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int, *features: str) -> Need:
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    return Need(device, dtype, heads, kv_heads, dim, frozenset(features), generation)


def model_needs(device: torch.device, shape: Shape, recipe: Recipe, ulysses: int) -> tuple[Need, Need | None]:
    """What a model asks of its attention kernel, and of that of its recurrent layers if it has any."""
    dtype, exact, sizes = compute_dtype(recipe), [DETERMINISTIC] if recipe.deterministic else [], shape.recurrence
    local = local_heads(shape.heads, shape.kv_heads, ulysses)
    need = kernel_need(device, dtype, *local, shape.head_dim, *exact, *([WINDOWS] if shape.window else []))
    return need, kernel_need(
        device, dtype, sizes.heads * sizes.group, sizes.heads, sizes.key_dim, *exact
    ) if sizes else None


def likely_kernels(shape: Shape, recipe: Recipe, ulysses: int, generation: int) -> tuple[str, ...]:
    """The names of the kernels that a GPU of this generation would run."""
    needs = model_needs(torch.device("cpu"), shape, recipe, ulysses)
    need, *others = (replace(x, device=torch.device("cuda"), generation=generation) for x in needs if x)
    return likely_kernel(recipe.attention_kernel, need), *(likely_kernel("auto", x, DELTA_KERNELS) for x in others)


def checked_backend(mesh: Mesh, shape: Shape, recipe: Recipe) -> Backend:
    """The kernels and the exchange. They come first, since the memory plan depends on which kernels pass."""
    world, layout, dtype, device = mesh.world, mesh.layout, compute_dtype(recipe), mesh.world.device
    need, delta_need = model_needs(device, shape, recipe, layout.ulysses)
    group = mesh.ring if layout.ring > 1 else None
    if group:
        kernel, title, error = None, ring.TITLE, max(world.each(lambda: ring.check_ring(group, need)))
    else:
        choice = choose_kernel(recipe.attention_kernel, need, world.gather)
        kernel, title, error = choice.kernel, f"{choice.kernel.name}: {choice.kernel.title}", choice.error
    heads = Heads(mesh.ulysses, shape.heads, shape.kv_heads, device) if layout.ulysses > 1 else None
    delta_kernel = delta_heads = None
    if delta_need:
        choice = choose_kernel("auto", delta_need, world.gather, DELTA_KERNELS)
        delta_kernel, title, error = choice.kernel, f"{title}, with {choice.kernel.title},", max(error, choice.error)
        delta_heads = Heads(mesh.ulysses, delta_need.kv_heads, delta_need.kv_heads, device) if heads else None
    description = f"{title} in {str(dtype).removeprefix('torch.')}; self-check passed (error {error:.0e})"
    return Backend(device, kernel, delta_kernel, heads, delta_heads, group, description)


def parallelize(model: Any, recipe: Recipe, mesh: Mesh, memory: MemoryPlan) -> Decoder:
    decoder = Decoder(model, memory, recipe.torch_compile)
    fsdp.shard(decoder, mesh, compute_dtype(recipe), recipe.offloads, keep_gathered="shard_grad_op" in recipe.fsdp)
    return decoder
