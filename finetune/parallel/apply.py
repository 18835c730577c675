"""Parallelism applied to a plain model, in order: attention, exchange, recomputation, sharding."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from finetune.layout import Layout, local_heads
from finetune.model import stream
from finetune.model.attention import BlockAttention, Exchange, NoExchange
from finetune.model.kernels import choose_kernel
from finetune.model.memory import MemoryPlan
from finetune.model.selfcheck import check_kernel
from finetune.model.spec import Shape
from finetune.parallel import fsdp, ring
from finetune.parallel.ulysses import Heads, Ulysses
from finetune.parallel.world import World
from finetune.recipe import Recipe


def _checked_attention(world: World, layout: Layout, shape: Shape, dtype: torch.dtype) -> tuple[Any, str]:
    case = world.device, dtype, *local_heads(shape.heads, shape.kv_heads, layout.ulysses), shape.head_dim
    if layout.ring > 1:
        grid = np.arange(layout.ranks).reshape(layout.data, layout.ring, layout.ulysses)
        group = world.split(grid.transpose(0, 2, 1).reshape(-1, layout.ring).tolist(), "ring")
        name, error = ring.NAME, max(world.each(lambda: ring.check_ring(group, *case)))
        attention: Any = partial(ring.RingAttention, group, world.device)
    else:
        kernel = choose_kernel(world.device, dtype, shape.head_dim)
        name, error = kernel.name, max(world.each(lambda: check_kernel(kernel, *case)))
        attention = partial(BlockAttention, kernel, world.device)
    return attention, f"{name} in {str(dtype).removeprefix('torch.')}; self-check passed (error {error:.0e})"


def _exchange(world: World, layout: Layout, shape: Shape) -> Callable[[Sequence[int], int], Exchange]:
    if layout.ulysses == 1:
        return lambda query_counts, key_count: NoExchange()
    group = world.split(np.arange(layout.ranks).reshape(-1, layout.ulysses).tolist(), "ulysses")
    return partial(Ulysses, Heads(group, shape.heads, shape.kv_heads, world.device))


def parallelize(model: Any, shape: Shape, recipe: Recipe, world: World, layout: Layout, memory: MemoryPlan) -> str:
    """Returns a description of the attention kernel, which has passed its self-check."""
    dtype = torch.bfloat16 if recipe.bf16 else torch.float32
    attention, description = _checked_attention(world, layout, shape, dtype)
    stream.attach(model, stream.Runtime(world.device, memory, attention, _exchange(world, layout, shape)))
    fsdp.shard(model, recipe, world, layout, dtype)
    return description
