"""A layer's weights that are split among the ranks of a group, by tensor or expert parallelism.

Each is a DTensor of its whole shape, so checkpoints and callbacks see the model that they expect. While the layer runs,
its module finds this rank's part under the weight's name, and so needs to know nothing.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard


class SplitWeights(nn.Module):
    """It becomes a child of its layer, and FSDP's unit for these weights, over the ranks that hold the same part."""

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        *outer, inner = mesh.mesh_dim_names or ()
        self.sharded_over, self.split_over, self.group = mesh[tuple(outer)], mesh[inner], mesh.get_group(inner)
        self.places: list[tuple[nn.Module, str]] = []
        self._divided: list[tuple[nn.Module, str]] = []

    def split(self, owner: nn.Module, name: str, axis: int) -> None:
        whole = owner.get_parameter(name)
        part = whole.detach().chunk(self.group.size(), axis)[0].contiguous()
        spread = DTensor.from_local(part, self.split_over, [Shard(axis)], shape=whole.shape, stride=whole.stride())
        setattr(owner, name, nn.Parameter(spread, whole.requires_grad))
        self.places.append((owner, name))

    def divide(self, owner: nn.Module, name: str) -> None:
        """For a bias that every rank adds before their sum."""
        self._divided.append((owner, name))

    @property
    def weights(self) -> set[Any]:
        return {owner._parameters[name] for owner, name in self.places}

    def showing_parts(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """The parts stay in place for backward, until `hide_parts`."""

        def run(*arguments: Any, **named: Any) -> Any:
            for owner, name in self.places:
                vars(owner)[name] = vars(owner)["_parameters"][name].to_local()
            for owner, name in self._divided:
                vars(owner)[name] = vars(owner)["_parameters"][name] / self.group.size()
            return forward(*arguments, **named)

        return run

    def hide_parts(self) -> None:
        for owner, name in (*self.places, *self._divided):
            vars(owner).pop(name, None)
