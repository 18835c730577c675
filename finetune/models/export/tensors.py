"""The tensors of an export, from a checkpoint or from the ranks' memory. Both ways give the same bytes."""

import functools
import math
from collections.abc import Callable

import torch
import torch.distributed as dist

from finetune.models.checkpoint.format import Checkpoint, read_form
from finetune.models.checkpoint.storage import read_weight
from finetune.models.export.files import FILE_BYTES, Shapes, Tensors, plan_files
from finetune.models.rounding import Rounding, export_rounding_of
from finetune.models.shards import Shard, local, shard_of
from finetune.support.world import World

_MEASURED_AT_ONCE = 2**20  # `surviving_update` holds about this many values of a parameter at a time.


class ExportedWeights:
    """A model's parameters in the form that its files have, with the small files that go beside them.

    Args:
        shapes: The shape of each parameter.
        assets: The small files, by name.
        whole: Returns one whole parameter, already rounded. It is asked once for each parameter in turn.
    """

    def __init__(
        self, shapes: Shapes, assets: dict[str, bytes], rounding: Rounding, whole: Callable[[str], torch.Tensor]
    ) -> None:
        self.assets = assets
        self.rounding = rounding
        self.shapes: Shapes = {}  # The shapes of the stored tensors. One parameter may be stored as several.
        self._whole = functools.lru_cache(1)(whole)
        self._places: dict[str, tuple[str, int]] = {}  # A stored tensor's parameter, and its first value there.
        stored_as = read_form(assets)["pieces"]
        for name, shape in shapes.items():
            start = 0
            for key, stored_shape in stored_as.get(name, [(name, shape)]):
                self.shapes[key] = stored_shape
                self._places[key] = name, start
                start += math.prod(stored_shape)

    def _tensor(self, key: str) -> torch.Tensor:
        name, start = self._places[key]
        shape = self.shapes[key]
        return self._whole(name).flatten()[start : start + math.prod(shape)].view(shape)

    def tensors(self, limit: int = FILE_BYTES) -> Tensors:
        dtype = self.rounding.dtype
        files = plan_files(self.shapes, dtype, self.assets, limit)
        return Tensors(files, self._tensor, dtype, lambda key: self.rounding.dtype_of(self._places[key][0]))


def exported_from(checkpoint: Checkpoint, dtype: str | None = None, method: str | None = None) -> ExportedWeights:
    """Read a checkpoint for an export on one CPU process."""
    checkpoint.verify()
    rounding = export_rounding_of(checkpoint, dtype, method)

    def whole(name: str) -> torch.Tensor:
        return rounding.apply(name, read_weight(checkpoint, name))

    return ExportedWeights(checkpoint.weight_shapes, checkpoint.read_assets(), rounding, whole)


def export_from_ranks(
    parameters: dict[str, torch.nn.Parameter],
    world: World,
    holders: int,
    assets: dict[str, bytes],
    rounding: Rounding,
    write: Callable[[ExportedWeights], None],
) -> None:
    """Call `write` on rank 0. The first `holders` ranks have one copy of the weights, and send what it asks for."""
    group = world.on_host(world.save_timeout, "export", holders)
    shards = world.gather({name: shard_of(parameter) for name, parameter in parameters.items()})[:holders]

    def announce(name: str | None) -> str | None:
        """Rank 0 says which parameter it wants next, or that it wants no more."""
        message = [name]
        dist.broadcast_object_list(message, src=0, group=group)
        return message[0]

    def gather(name: str) -> torch.Tensor:
        """Return a whole rounded parameter on rank 0, and an empty tensor on the other holders."""
        places = [shards_of_rank[name] for shards_of_rank in shards]
        mine = rounding.apply(name, local(parameters[name]), places[world.rank]).flatten()
        largest = max(math.prod(place.sizes) for place in places)
        padded = torch.nn.functional.pad(mine, (0, largest - len(mine)))  # `gather` needs equal sizes.
        received = [torch.empty_like(padded) for _ in places] if world.rank == 0 else None
        dist.gather(padded, received, dst=0, group=group)
        if not received:
            return mine.new_empty(0)
        whole = mine.new_empty(places[0].shape)
        for place, values in zip(places, received, strict=True):
            whole[place.spans] = values[: math.prod(place.sizes)].view(place.sizes)
        return whole

    def ask_for(name: str) -> torch.Tensor:
        announce(name)
        return gather(name)

    def take_part() -> None:
        if world.rank == 0:
            shapes = {name: list(parameter.shape) for name, parameter in parameters.items()}
            try:
                write(ExportedWeights(shapes, assets, rounding, ask_for))
            finally:
                announce(None)
        elif world.rank < holders:
            while name := announce(None):
                gather(name)

    world.each(take_part)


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
        shard = shard_of(parameter)
        rows = max(1, _MEASURED_AT_ONCE // parameter.shape[1:].numel())
        for first in range(0, shard.sizes[0], rows):
            part = shard.some_rows(first, rows)
            trained = local(parameter)[first : first + rows].cpu()
            start = starting_value(name, parameter, part).float()
            true = (trained - start).flatten()
            exported = (rounding.apply(name, trained, part).float() - start).flatten()
            terms = (
                true.count_nonzero(),
                exported.count_nonzero(),
                true.dot(true),
                exported.dot(true),
                exported.dist(true) ** 2,
            )
            sums += torch.tensor([float(term) for term in terms], dtype=torch.float64) / shard.replicas
    sums_by_rank = world.gather(sums.tolist())
    moved, changed, squared_length, along, squared_error = map(sum, zip(*sums_by_rank, strict=True))
    if not squared_length:
        return {}
    return {
        "changed": changed / moved,
        "along": along / squared_length,
        "error": math.sqrt(squared_error / squared_length),
    }
