"""Which part of a tensor a rank holds. A `Shard` describes that part as a box within the whole tensor."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a tensor, detached. The two share their memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@dataclass(frozen=True)
class Shard:
    """A box within a tensor. Its rows are weight rows: the entries of the tensor's first axis."""

    shape: tuple[int, ...]  # The shape of the whole tensor.
    offsets: tuple[int, ...]  # Where the box begins on each axis.
    sizes: tuple[int, ...]
    replicas: int = 1  # How many ranks hold this same part.

    @property
    def spans(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.sizes, strict=True))

    @property
    def rows(self) -> slice:
        return self.spans[0]

    @property
    def has_whole_rows(self) -> bool:
        return self.sizes[1:] == self.shape[1:]

    @property
    def first(self) -> int:
        """The index at which the shard's first row begins in the flattened whole tensor."""
        return self.offsets[0] * math.prod(self.shape[1:])

    def crop(self, rows: Tensor) -> Tensor:
        """Return a view of the shard's columns in some whole rows of the tensor."""
        return rows[(slice(None), *self.spans[1:])]

    def some_rows(self, start: int, count: int) -> "Shard":
        """Return the shard of at most `count` rows that begins `start` rows into this shard."""
        offset = self.offsets[0] + start
        size = min(count, self.sizes[0] - start)
        return replace(self, offsets=(offset, *self.offsets[1:]), sizes=(size, *self.sizes[1:]))


def shard_of(tensor: Tensor) -> Shard:
    """Return the part of a tensor that this rank holds. Of a plain tensor, that is all.

    A DTensor is split along the innermost axis of its mesh first, each time as `torch.chunk` would.
    """
    offsets = [0] * tensor.ndim
    sizes = list(tensor.shape)
    replicas = 1
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        for axis, placement in reversed(list(enumerate(tensor.placements))):
            dim = getattr(placement, "dim", None)
            if dim is None:
                replicas *= mesh.size(axis)
                continue
            per_rank = -(-sizes[dim] // mesh.size(axis))
            start = min(sizes[dim], per_rank * mesh.get_local_rank(axis))
            offsets[dim] += start
            sizes[dim] = min(per_rank, sizes[dim] - start)
    return Shard(tuple(tensor.shape), tuple(offsets), tuple(sizes), replicas)


def gather_weights(layer: torch.nn.Module) -> None:
    """Have FSDP gather a layer's weights now. A child that is split among ranks is a separate FSDP group."""
    for group in (layer, *layer.children()):
        if unshard := getattr(group, "unshard", None):
            unshard()
