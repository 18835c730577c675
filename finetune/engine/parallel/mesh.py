"""The ranks form one grid, which is viewed along the axes that each kind of parallelism needs.

    tokens           data    x ring  x ulysses x tensor
    weights          replica x shard
    split weights    replica x shard x tensor      or      replica x shard x expert

Neighbouring ranks differ on the last axis. A view makes its process groups when it is first used, so all ranks must ask
for the views in the same order.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from finetune.config.layout import Layout
from finetune.support.world import World


@dataclass(frozen=True)
class Mesh:
    """A mesh gives the process groups and the device meshes of a layout."""

    world: World
    layout: Layout

    def _view(self, **sizes: int) -> DeviceMesh:
        """Return all ranks as a grid whose axes have these names and sizes."""
        grid = np.arange(self.layout.ranks).reshape(*sizes.values())
        groups = []
        for axis, (name, size) in enumerate(sizes.items()):
            ranks_of_each_group = np.moveaxis(grid, axis, -1).reshape(-1, size).tolist()
            groups.append(self.world.split(ranks_of_each_group, name))
        return DeviceMesh.from_group(groups, self.world.device.type, grid.tolist(), mesh_dim_names=tuple(sizes))

    @cached_property
    def _tokens(self) -> DeviceMesh:
        layout = self.layout
        return self._view(data=layout.data, ring=layout.ring, ulysses=layout.ulysses, tensor=layout.tensor)

    @property
    def ring(self) -> ProcessGroup:
        return self._tokens.get_group("ring")

    @property
    def ulysses(self) -> ProcessGroup:
        return self._tokens.get_group("ulysses")

    def _for_weights(self, **split: int) -> DeviceMesh:
        """Return the view replica x shard, followed by any axis along which weights are `split`."""
        parts = int(np.prod(list(split.values())))
        shards = self.layout.shards_beside(parts)
        replicas = self.layout.ranks // (shards * parts)
        if replicas > 1:
            return self._view(replica=replicas, shard=shards, **split)
        return self._view(shard=shards, **split)

    @cached_property
    def weights(self) -> DeviceMesh:
        return self._for_weights()

    @cached_property
    def tensor(self) -> DeviceMesh:
        return self._for_weights(tensor=self.layout.tensor)

    @cached_property
    def experts(self) -> DeviceMesh:
        return self._for_weights(expert=self.layout.experts)
