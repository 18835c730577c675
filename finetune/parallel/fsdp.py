"""FSDP2 for every layout. Replicas are shard groups of one, so precision and reduction have a single code path."""

import itertools
from typing import Any

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)

from finetune.layout import Layout
from finetune.model.stream import METHOD
from finetune.parallel.world import World
from finetune.recipe import Recipe


def _mesh(world: World, layout: Layout) -> DeviceMesh:
    grid = np.arange(layout.ranks).reshape(-1, layout.shards)  # (replicas, shards)
    shards = world.split(grid.tolist(), "shard")
    if len(grid) == 1:
        return DeviceMesh.from_group(shards, world.device.type, mesh_dim_names=("shard",))
    groups = [world.split(grid.T.tolist(), "replicate"), shards]
    return DeviceMesh.from_group(groups, world.device.type, grid.tolist(), mesh_dim_names=("replicate", "shard"))


def shard(model: Any, recipe: Recipe, world: World, layout: Layout, dtype: torch.dtype) -> None:
    """Each layer is a group. The embedding, last norm and head are one more, so a tied pair stays one parameter."""
    options: dict[str, Any] = {
        "mesh": _mesh(world, layout),
        "mp_policy": MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(pin_memory=world.device.type != "cpu")
        if recipe.offloads
        else OffloadPolicy(),
    }
    layers = list(model.model.layers)
    for layer in layers:
        # Backward starts at the last layer, so that one need not be gathered again.
        reshard = "shard_grad_op" not in recipe.fsdp and layer is not layers[-1]
        fully_shard(layer, reshard_after_forward=reshard, **options)
    fully_shard(model, reshard_after_forward=False, **options)
    for module in (model, *layers):
        register_fsdp_forward_method(module, METHOD)
        # Each target's weight already holds the divisor, so gradients are summed over ranks, not averaged.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
    for module, following in itertools.pairwise((model, *layers)):
        module.set_modules_to_forward_prefetch([following])


def reshard(model: Any) -> None:
    """A forward with no backward leaves some weights gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
