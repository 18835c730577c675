"""This module shards the model with FSDP2, on every layout.

Plain replicas are shard groups of one rank, so precision and reduction have a single code path. FSDP gathers weights
one unit at a time. Each layer is a unit, and so is each `SplitWeights` within a layer. The embedding, the last norm and
the head are together one more unit, so that a tied pair stays one weight.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from finetune.engine.decoder import Decoder
from finetune.engine.layers.driver import Layer
from finetune.engine.parallel.mesh import Mesh
from finetune.engine.parallel.split_weights import SplitWeights


def _gather_around(runner: Any, module: Any) -> None:
    """Make FSDP treat `runner.forward` as a forward of `module`: gather its weights first, reduce after backward."""
    forward = module.showing_parts(runner.forward) if isinstance(module, SplitWeights) else runner.forward
    # FSDP wraps only what it finds on the module, so the method is put there for a moment.
    module.borrowed = forward
    register_fsdp_forward_method(module, "borrowed")
    vars(runner)["forward"] = vars(module).pop("borrowed")


def _units(layer: Layer) -> list[Any]:
    """Return FSDP's units within a layer: the layer itself, and its weights that are split among ranks."""
    module = layer.split.module
    return [module, *(child for child in module.children() if isinstance(child, SplitWeights))]


def _all_units(decoder: Decoder) -> list[Any]:
    return [decoder.model, *(unit for layer in decoder.layers for unit in _units(layer))]


def _shard_layer(layer: Layer, mesh: Mesh, **options: Any) -> None:
    """Shard a layer's split weights over the ranks that hold the same part, and then its other weights."""
    module, *split_units = _units(layer)
    for unit in split_units:
        # FSDP finds a unit's weights among its children, so the weights' modules are its children for a moment.
        owners = dict.fromkeys(owner for owner, _ in unit.places)
        unit.owners = torch.nn.ModuleList(owners)
        not_split = set(unit.parameters()) - unit.weights
        fully_shard(unit, mesh=unit.sharded_over, ignored_params=not_split, **options)
        del unit.owners
        _gather_around(layer, unit)
        _gather_around(module, unit)
    split_weights = {weight for unit in split_units for weight in unit.weights}
    fully_shard(module, mesh=mesh.weights, ignored_params=split_weights, **options)
    _gather_around(layer, module)


def _reshards(layer: Layer, decoder: Decoder, keep: bool) -> bool:
    """Return whether a layer drops its gathered weights after its forward."""
    # Backward starts at the last layer, so that one keeps its weights and need not be gathered again.
    return not keep and layer is not decoder.layers[-1]


def keep_gathered(decoder: Decoder, keep: bool) -> None:
    """Set whether the layers' weights stay gathered after a forward, until `reshard`."""
    for layer in decoder.layers:
        for unit in _units(layer):
            unit.set_reshard_after_forward(_reshards(layer, decoder, keep), recurse=False)


def gather_all(decoder: Decoder) -> None:
    """Gather every unit's weights now. Under `keep_gathered`, no forward then needs another rank's shards."""
    for unit in _all_units(decoder):
        unit.unshard()


def _retype(model: torch.nn.Module, old: torch.dtype, new: torch.dtype) -> None:
    """Give the type `new` to all parameters of type `old`. Those are frozen, and on the meta device with no values."""
    for owner in model.modules():
        for name, parameter in list(owner.named_parameters(recurse=False)):
            if parameter.dtype == old:
                setattr(owner, name, torch.nn.Parameter(parameter.to(new), requires_grad=False))


def shard(decoder: Decoder, mesh: Mesh, dtype: torch.dtype, offload: bool, keep: bool) -> None:
    """Shard the model in place.

    Args:
        dtype: The type in which weights are gathered and used. Gradients are always reduced in fp32.
        offload: Whether the shards live in host memory.
        keep: Whether the layers' weights stay gathered from forward until backward.
    """
    pin = mesh.world.device.type != "cpu"
    options: dict[str, Any] = {
        "mp_policy": MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(pin_memory=pin) if offload else OffloadPolicy(),
    }
    # torch 2.11 cannot wrap an integer parameter. A quantized weight is bytes again before it gets any memory.
    _retype(decoder.model, torch.uint8, torch.float8_e5m2)
    for layer in decoder.layers:
        _shard_layer(layer, mesh, reshard_after_forward=_reshards(layer, decoder, keep), **options)
    _retype(decoder.model, torch.float8_e5m2, torch.uint8)
    fully_shard(decoder.model, mesh=mesh.weights, reshard_after_forward=False, **options)
    _gather_around(decoder, decoder.model)

    for unit in _all_units(decoder):
        # Each target's weight already holds the divisor, so gradients are summed over ranks, not averaged.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)

    units_in_order = [[decoder.model], *map(_units, decoder.layers)]
    for units, following in itertools.pairwise(units_in_order):
        units[0].set_modules_to_forward_prefetch(following)
        if len(units) > 1:  # By itself, FSDP's backward looks only one unit ahead.
            following[-1].set_modules_to_backward_prefetch(units)


def _records(decoder: Decoder) -> Iterator[Any]:
    """Yield FSDP's own record of each parameter."""
    for unit in _all_units(decoder):
        group = unit._get_fsdp_state()._fsdp_param_group
        if group:
            yield from group.fsdp_params


class _NeverCast(FSDPParam):
    """This record keeps a quantized weight's bytes. torch 2.11 would cast them, as it does any other parameter."""

    def init_dtype_attrs(self, *args: Any, **kwargs: Any) -> None:
        super().init_dtype_attrs(*args, **kwargs)
        self.param_dtype = None


def fix_gradient_types(decoder: Decoder, parameters: list[torch.nn.Parameter]) -> None:
    """Let FSDP set itself up while all of `parameters` train, even those that are frozen for now.

    FSDP fixes each group's gradient type once, from the weights that train at that moment. No other weight could be
    unfrozen later.
    """
    for record in _records(decoder):
        if not record.sharded_param.is_floating_point():
            record.__class__ = _NeverCast
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    decoder.model._get_fsdp_state()._lazy_init()
    for parameter in frozen:
        parameter.requires_grad_(False)


class _ChangedOnUpload(FSDPParam):
    """This is the record of an offloaded parameter whose copy on the device is changed before it is cast and gathered.

    FSDP's public hook for this needs each weight to be a subclass of Tensor, which every optimizer would then meet.
    """

    change: Callable[[torch.Tensor], None]

    @property
    def all_gather_inputs(self) -> list[torch.Tensor]:
        # The shard is stored flat, with padding at its end.
        uploaded = self._sharded_param_data.to(self.device, non_blocking=True, copy=True)
        without_padding = uploaded[: self.sharded_size.numel()].view(self.sharded_size)
        self.change(without_padding)
        return [uploaded.to(self.param_dtype or uploaded.dtype)]


@contextlib.contextmanager
def changing_uploads(decoder: Decoder, changes: Mapping[Any, Callable[[torch.Tensor], None]]) -> Iterator[None]:
    """Within the `with` block, change each uploaded shard of some offloaded parameters.

    `changes` maps a parameter to the function that changes its shard in place.
    """
    records = [record for record in _records(decoder) if record.sharded_param in changes]
    for record in records:
        record.change = changes[record.sharded_param]
        record.__class__ = _ChangedOnUpload
    try:
        yield
    finally:
        for record in records:
            record.__class__ = FSDPParam


def reshard(decoder: Decoder) -> None:
    """Drop the gathered weights that a forward with no backward leaves. An update would make them stale."""
    decoder.model.reshard()
    for layer in decoder.layers:
        layer.packed.empty()
        for unit in _units(layer):
            unit.reshard()
            if isinstance(unit, SplitWeights):
                unit.hide_parts()
