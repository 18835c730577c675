"""Every grid of ranks that a layout needs, as process groups. All ranks must ask for them in the same order."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch.distributed.device_mesh import DeviceMesh

from finetune.config.layout import Layout
from finetune.parallel.world import World


@dataclass(frozen=True)
class Mesh:
    world: World
    layout: Layout

    def _along(self, grid: np.ndarray, axis: int, purpose: str) -> Any:
        """This rank's group among the ranks that differ only along one axis of a grid."""
        return self.world.split(np.moveaxis(grid, axis, -1).reshape(-1, grid.shape[axis]).tolist(), purpose)

    @property
    def _token_grid(self) -> np.ndarray:
        return np.arange(self.layout.ranks).reshape(self.layout.data, self.layout.ring, self.layout.ulysses)

    @cached_property
    def ring(self) -> Any:
        return self._along(self._token_grid, 1, "ring")

    @cached_property
    def ulysses(self) -> Any:
        return self._along(self._token_grid, 2, "ulysses")

    @cached_property
    def weights(self) -> DeviceMesh:
        """FSDP's mesh: (replicas, shards), or just the shards where there is one replica."""
        grid, kind = np.arange(self.layout.ranks).reshape(-1, self.layout.shards), self.world.device.type
        shards = self._along(grid, 1, "shard")
        if len(grid) == 1:
            return DeviceMesh.from_group(shards, kind, mesh_dim_names=("shard",))
        groups = [self._along(grid, 0, "replicate"), shards]
        return DeviceMesh.from_group(groups, kind, grid.tolist(), mesh_dim_names=("replicate", "shard"))

    @cached_property
    def shards_on_host(self) -> Any:
        """The ranks that hold one copy of the weights between them, for tensors in host memory."""
        return self.world.on_host(self.world.save_timeout, "export", self.layout.shards)
