"""FSDP2 for every layout. Replicas are shard groups of one, so precision and reduction have a single code path."""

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
    # FSDP wraps only what it finds on the module, so the method is put there for a moment.
    module.borrowed = module.showing_parts(runner.forward) if isinstance(module, SplitWeights) else runner.forward
    register_fsdp_forward_method(module, "borrowed")
    vars(runner)["forward"] = vars(module).pop("borrowed")


def _units(layer: Layer) -> list[Any]:
    """FSDP's units within a layer: the layer itself, and its weights that are split among ranks."""
    module = layer.split.module
    return [module, *(child for child in module.children() if isinstance(child, SplitWeights))]


def _shard_layer(layer: Layer, mesh: Mesh, **options: Any) -> None:
    module, *parts = _units(layer)
    for part in parts:  # FSDP finds a unit's weights among its children, so it has them for a moment
        part.owners = torch.nn.ModuleList({owner: None for owner, _ in part.places})
        fully_shard(part, mesh=part.sharded_over, ignored_params={*part.parameters()} - part.weights, **options)
        del part.owners
        _gather_around(layer, part)
        _gather_around(module, part)
    fully_shard(module, mesh=mesh.weights, ignored_params={x for part in parts for x in part.weights}, **options)
    _gather_around(layer, module)


def _reshards(layer: Layer, decoder: Decoder, keep: bool) -> bool:
    """Backward starts at the last layer, so that one need not be gathered again."""
    return not keep and layer is not decoder.layers[-1]


def keep_gathered(decoder: Decoder, keep: bool) -> None:
    """Set whether the layers' weights stay gathered after a forward, until `reshard`."""
    for layer in decoder.layers:
        for unit in _units(layer):
            unit.set_reshard_after_forward(_reshards(layer, decoder, keep), recurse=False)


def _retype(model: torch.nn.Module, old: torch.dtype, new: torch.dtype) -> None:
    """Change the type of some frozen parameters. They are on the meta device, and so have no values yet."""
    for owner in model.modules():
        for name, parameter in list(owner.named_parameters(recurse=False)):
            if parameter.dtype == old:
                setattr(owner, name, torch.nn.Parameter(parameter.to(new), requires_grad=False))


def shard(decoder: Decoder, mesh: Mesh, dtype: torch.dtype, offload: bool, keep: bool) -> None:
    """Shard each layer as a unit. The embedding, last norm and head are one more, so a tied pair stays one."""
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

    in_turn = [[decoder.model], *map(_units, decoder.layers)]
    for unit in itertools.chain.from_iterable(in_turn):
        # Each target's weight already holds the divisor, so gradients are summed over ranks, not averaged.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    for units, following in itertools.pairwise(in_turn):
        units[0].set_modules_to_forward_prefetch(following)
        if len(units) > 1:  # by itself, FSDP looks only one unit ahead
            following[-1].set_modules_to_backward_prefetch(units)


def _records(decoder: Decoder) -> Iterator[Any]:
    """Yield FSDP's own record of each parameter."""
    for unit in (decoder.model, *itertools.chain.from_iterable(map(_units, decoder.layers))):
        if group := unit._get_fsdp_state()._fsdp_param_group:
            yield from group.fsdp_params


class _NeverCast(FSDPParam):
    """A quantized weight's bytes. torch 2.11 would cast them to the compute type, as it does any other parameter."""

    def init_dtype_attrs(self, *args: Any, **kwargs: Any) -> None:
        super().init_dtype_attrs(*args, **kwargs)
        self.param_dtype = None


def settle_types(decoder: Decoder, parameters: list[torch.nn.Parameter]) -> None:
    """Let FSDP set itself up while all of these train.

    It fixes each group's gradient type once, from the weights that train then, and could not unfreeze any other.
    """
    for record in _records(decoder):
        if not record.sharded_param.is_floating_point():
            record.__class__ = _NeverCast
    frozen = [parameter.requires_grad_(True) for parameter in parameters if not parameter.requires_grad]
    decoder.model._get_fsdp_state()._lazy_init()
    for parameter in frozen:
        parameter.requires_grad_(False)


class _ChangedOnUpload(FSDPParam):
    """An offloaded parameter whose copy on the device is changed before it is cast and gathered.

    FSDP's public hook for this needs each weight to be a subclass of Tensor, which every optimizer would then meet.
    """

    change: Callable[[torch.Tensor], None]

    @property
    def all_gather_inputs(self) -> list[torch.Tensor]:
        uploaded = self._sharded_param_data.to(self.device, non_blocking=True, copy=True)  # Flat, with its padding.
        self.change(uploaded[: self.sharded_size.numel()].view(self.sharded_size))
        return [uploaded.to(self.param_dtype or uploaded.dtype)]


@contextlib.contextmanager
def changing_uploads(decoder: Decoder, changes: Mapping[Any, Callable[[torch.Tensor], None]]) -> Iterator[None]:
    """Within the block, each of these offloaded parameters has its function applied in place to each uploaded shard."""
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
    """Drop the gathered weights that a forward with no backward leaves. After an update they would be stale."""
    decoder.model.reshard()
    for layer in decoder.layers:
        layer.packed.empty()
        for unit in _units(layer):
            unit.reshard()
            if isinstance(unit, SplitWeights):
                unit.hide_parts()
