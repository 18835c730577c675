"""One grid of ranks, viewed along the axes that each kind of parallelism needs. Neighbours differ on the last axis.

    tokens      data     x ring  x ulysses x tensor
    weights     replica  x shard
    split ones  replica  x shard x tensor            or  replica x shard x expert

All ranks must ask for the views in the same order.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch.distributed.device_mesh import DeviceMesh

from finetune.config.layout import Layout
from finetune.support.world import World


@dataclass(frozen=True)
class Mesh:
    world: World
    layout: Layout

    def _view(self, **sizes: int) -> DeviceMesh:
        grid = np.arange(self.layout.ranks).reshape(*sizes.values())
        groups = [
            self.world.split(np.moveaxis(grid, axis, -1).reshape(-1, size).tolist(), name)
            for axis, (name, size) in enumerate(sizes.items())
        ]
        return DeviceMesh.from_group(groups, self.world.device.type, grid.tolist(), mesh_dim_names=tuple(sizes))

    @cached_property
    def _tokens(self) -> DeviceMesh:
        layout = self.layout
        return self._view(data=layout.data, ring=layout.ring, ulysses=layout.ulysses, tensor=layout.tensor)

    @property
    def ring(self) -> Any:
        return self._tokens.get_group("ring")

    @property
    def ulysses(self) -> Any:
        return self._tokens.get_group("ulysses")

    def _for_weights(self, **split: int) -> DeviceMesh:
        """With one replica, there is no such axis."""
        parts = int(np.prod([*split.values()]))
        shards = self.layout.shards_beside(parts)
        replicas = self.layout.ranks // (shards * parts)
        return self._view(**({"replica": replicas} if replicas > 1 else {}), shard=shards, **split)

    @cached_property
    def weights(self) -> DeviceMesh:
        return self._for_weights()

    @cached_property
    def tensor(self) -> DeviceMesh:
        return self._for_weights(tensor=self.layout.tensor)

    @cached_property
    def experts(self) -> DeviceMesh:
        return self._for_weights(expert=self.layout.experts)
