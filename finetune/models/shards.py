"""Which part of a tensor a rank holds."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@dataclass(frozen=True)
class Shard:
    shape: tuple[int, ...]  # of the whole
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    replicas: int = 1  # how many ranks hold this same part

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
        """Where its first row begins among all the values."""
        return self.offsets[0] * math.prod(self.shape[1:])

    def crop(self, rows: Tensor) -> Tensor:
        """Its part of some whole rows."""
        return rows[(slice(None), *self.spans[1:])]

    def some_rows(self, start: int, count: int) -> "Shard":
        """Counted from its own first."""
        offset, size = self.offsets[0] + start, min(count, self.sizes[0] - start)
        return replace(self, offsets=(offset, *self.offsets[1:]), sizes=(size, *self.sizes[1:]))


def shard_of(tensor: Tensor) -> Shard:
    """A tensor is split along the innermost axis of its mesh first, each time as `torch.chunk` would."""
    offsets, sizes, replicas = [0] * tensor.ndim, list(tensor.shape), 1
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        for axis, placement in reversed(list(enumerate(tensor.placements))):
            if (dim := getattr(placement, "dim", None)) is None:
                replicas *= mesh.size(axis)
                continue
            each = -(-sizes[dim] // mesh.size(axis))
            start = min(sizes[dim], each * mesh.get_local_rank(axis))
            offsets[dim], sizes[dim] = offsets[dim] + start, min(each, sizes[dim] - start)
    return Shard(tuple(tensor.shape), tuple(offsets), tuple(sizes), replicas)


def gather_weights(layer: torch.nn.Module) -> None:
    """Have FSDP gather a layer's weights now. Those that are split among ranks are groups of their own within it."""
    for group in (layer, *layer.children()):
        if unshard := getattr(group, "unshard", None):
            unshard()
