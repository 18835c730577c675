"""FSDP2 for every layout. Replicas are shard groups of one, so precision and reduction have a single code path."""

import itertools
from typing import Any

import torch
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)

from finetune.model.decoder import Decoder
from finetune.model.layers.driver import Layer
from finetune.parallel.mesh import Mesh


def _gather_around(runner: Decoder | Layer, module: Any) -> None:
    """Make FSDP treat `runner.forward` as a forward of `module`: gather its weights first, reduce after backward."""
    # FSDP wraps only what it finds on the module, so the method is put there for a moment.
    module.borrowed = runner.forward
    register_fsdp_forward_method(module, "borrowed")
    vars(runner)["forward"] = vars(module).pop("borrowed")


def shard(decoder: Decoder, mesh: Mesh, dtype: torch.dtype, offload: bool, keep_gathered: bool) -> None:
    """Shard each layer as a group. The embedding, last norm and head are one more, so a tied pair stays one."""
    pin = mesh.world.device.type != "cpu"
    options: dict[str, Any] = {
        "mesh": mesh.weights,
        "mp_policy": MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(pin_memory=pin) if offload else OffloadPolicy(),
    }
    for layer in decoder.layers:
        # Backward starts at the last layer, so that one need not be gathered again.
        reshard = not keep_gathered and layer is not decoder.layers[-1]
        fully_shard(layer.split.module, reshard_after_forward=reshard, **options)
        _gather_around(layer, layer.split.module)
    fully_shard(decoder.model, reshard_after_forward=False, **options)
    _gather_around(decoder, decoder.model)

    modules = [decoder.model, *(layer.split.module for layer in decoder.layers)]
    for module in modules:
        # Each target's weight already holds the divisor, so gradients are summed over ranks, not averaged.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
    for module, following in itertools.pairwise(modules):
        module.set_modules_to_forward_prefetch([following])


def settle_types(decoder: Decoder, parameters: list[torch.nn.Parameter]) -> None:
    """Let FSDP set itself up while all of these train.

    It fixes each group's gradient type once, from the weights that train then, and could not unfreeze any other.
    """
    frozen = [parameter.requires_grad_(True) for parameter in parameters if not parameter.requires_grad]
    decoder.model._get_fsdp_state()._lazy_init()
    for parameter in frozen:
        parameter.requires_grad_(False)


def reshard(decoder: Decoder) -> None:
    """Drop the gathered weights that a forward with no backward leaves. After an update they would be stale."""
    for module in (decoder.model, *(layer.split.module for layer in decoder.layers)):
        assert isinstance(module, FSDPModule)
        module.reshard()
    for layer in decoder.layers:
        layer.packed.empty()
