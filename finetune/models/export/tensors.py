"""The final model, from a checkpoint or from the ranks' memory. Both ways give the same bytes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from finetune.engine.parallel.mesh import Mesh
from finetune.models.checkpoint.format import ASSETS, Checkpoint
from finetune.models.checkpoint.storage import read_weight
from finetune.models.export.assets import read_form
from finetune.models.export.files import FILE_BYTES, Shapes, Tensors, plan_files
from finetune.models.rounding import Rounding
from finetune.models.shards import Shard, local, shard_of
from finetune.support.errors import UserError
from finetune.support.world import World

_MEASURED_AT_ONCE = 2**20  # values


def rounding_of(
    about: dict[str, Any], assets: dict[str, bytes], dtype: str | None = None, method: str | None = None
) -> Rounding:
    """The rounding that a checkpoint's manifest asks for, unless `dtype` or `method` says otherwise."""
    stochastic, kept = (method or about["export_rounding"]) == "stochastic", frozenset(read_form(assets)["float32"])
    return Rounding(getattr(torch, dtype or about["export_dtype"]), stochastic, kept)


def assets_of(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Also checks that the checkpoint is whole."""
    if problem := checkpoint.damage():
        raise UserError(f"{checkpoint.path} is damaged: {problem}. Use another checkpoint.")
    names = [name for name in checkpoint.manifest["files"] if name.startswith(f"{ASSETS}/")]
    return {name.removeprefix(f"{ASSETS}/"): (checkpoint.path / name).read_bytes() for name in names}


class StoredWeights:
    """Parameters as the files hold them. `whole` gives one, already rounded, and is asked once for each in turn."""

    def __init__(
        self, shapes: Shapes, assets: dict[str, bytes], rounding: Rounding, whole: Callable[[str], torch.Tensor]
    ) -> None:
        form = read_form(assets)
        self.assets, self.rounding, self._whole = assets, rounding, functools.lru_cache(1)(whole)
        self.shapes: Shapes = {}
        self._places: dict[str, tuple[str, int]] = {}  # a stored tensor's parameter, and its first value there
        for name, shape in shapes.items():
            start = 0
            for key, piece in form["pieces"].get(name, [(name, shape)]):
                self.shapes[key], self._places[key] = piece, (name, start)
                start += math.prod(piece)

    def parameter_of(self, key: str) -> torch.Tensor:
        return self._whole(self._places[key][0])

    def tensor(self, key: str) -> torch.Tensor:
        (_, start), shape = self._places[key], self.shapes[key]
        return self.parameter_of(key).flatten()[start : start + math.prod(shape)].view(shape)

    def tensors(self, limit: int = FILE_BYTES) -> Tensors:
        dtype = self.rounding.dtype
        files = plan_files(self.shapes, dtype, self.assets, limit)
        return Tensors(files, self.tensor, dtype, lambda key: self.rounding.dtype_of(self._places[key][0]))


def stored_checkpoint(checkpoint: Checkpoint, dtype: str | None = None, method: str | None = None) -> StoredWeights:
    """For an export on one CPU process."""
    assets = assets_of(checkpoint)
    rounding = rounding_of(checkpoint.manifest, assets, dtype, method)
    return StoredWeights(
        checkpoint.weight_shapes, assets, rounding, lambda name: rounding.apply(name, read_weight(checkpoint, name))
    )


def export_live(
    parameters: dict[str, torch.nn.Parameter],
    mesh: Mesh,
    assets: dict[str, bytes],
    rounding: Rounding,
    write: Callable[[StoredWeights], None],
) -> None:
    """Export on all ranks. Those that hold the first copy of the weights send each tensor to rank 0 as it asks."""
    rank, holders, group = mesh.world.rank, mesh.layout.holders, mesh.holders_on_host
    shards = mesh.world.gather({name: shard_of(parameter) for name, parameter in parameters.items()})[:holders]

    def gather(name: str) -> torch.Tensor:
        places = [each[name] for each in shards]
        mine = rounding.apply(name, local(parameters[name]), places[rank]).flatten()
        piece = torch.nn.functional.pad(mine, (0, max(math.prod(place.sizes) for place in places) - len(mine)))
        pieces = [torch.empty_like(piece) for _ in places] if rank == 0 else None
        dist.gather(piece, pieces, dst=0, group=group)
        whole = mine.new_empty(places[0].shape if pieces else 0)
        for place, part in zip(places, pieces or (), strict=False):
            whole[place.spans] = part[: math.prod(place.sizes)].view(place.sizes)
        return whole

    stored = StoredWeights({name: list(p.shape) for name, p in parameters.items()}, assets, rounding, gather)
    if rank == 0:
        write(stored)
    elif rank < holders:
        for key in (key for held in stored.tensors().files.values() for key in held):
            stored.parameter_of(key)
    mesh.world.gather(None)


def surviving_update(
    parameters: dict[str, torch.nn.Parameter],
    starting_value: Callable[[str, torch.Tensor, Shard], torch.Tensor],
    rounding: Rounding,
    world: World,
) -> dict[str, float]:
    """Measure how much of the training is left after rounding.

    `changed` is the share of trained weights that still differ from the source's. `along` is the length of the exported
    update along the true one, and `error` its distance from the true one, both as shares of the true one's length.
    """
    sums = torch.zeros(5, dtype=torch.float64)
    for name, parameter in parameters.items():
        shard, rows = shard_of(parameter), max(1, _MEASURED_AT_ONCE // parameter.shape[1:].numel())
        for first in range(0, shard.sizes[0], rows):
            trained, part = local(parameter)[first : first + rows].cpu(), shard.some_rows(first, rows)
            start = starting_value(name, parameter, part).float()
            true, left = ((x - start).flatten() for x in (trained, rounding.apply(name, trained, part).float()))
            parts = true.count_nonzero(), left.count_nonzero(), true.dot(true), left.dot(true), left.dist(true) ** 2
            sums += torch.tensor([float(x) for x in parts], dtype=torch.float64) / shard.replicas
    moved, changed, length, along, error = map(sum, zip(*world.gather(sums.tolist()), strict=True))
    return {"changed": changed / moved, "along": along / length, "error": math.sqrt(error / length)} if length else {}
