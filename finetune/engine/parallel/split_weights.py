"""This module keeps those weights of a layer that tensor or expert parallelism splits among the ranks of a group.

Each such weight is a DTensor of its whole shape, so checkpoints and callbacks see the model that they expect. While the
layer runs, the weight's module finds this rank's part under the weight's name, and so needs to know nothing of the
split. That works because an entry in a module's `__dict__` hides a parameter of the same name.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard


class SplitWeights(nn.Module):
    """This module records a layer's split weights. It becomes a child of the layer, and FSDP's unit for those weights.

    The weights are split along the last axis of `mesh`. FSDP shards each part along the other axes, over the ranks that
    hold the same part.
    """

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        *shard_axes, split_axis = mesh.mesh_dim_names or ()
        self.sharded_over = mesh[tuple(shard_axes)]
        self.split_over = mesh[split_axis]
        self.group = mesh.get_group(split_axis)
        # Each entry of these two lists is a module and the name of a parameter in it.
        self.places: list[tuple[nn.Module, str]] = []
        self._divided: list[tuple[nn.Module, str]] = []

    def split(self, owner: nn.Module, name: str, axis: int) -> None:
        """Replace the parameter `name` of `owner` by one that is split along `axis`."""
        whole = owner.get_parameter(name)
        # The weight has no values yet, so the first part serves every rank.
        part = whole.detach().chunk(self.group.size(), axis)[0].contiguous()
        spread = DTensor.from_local(part, self.split_over, [Shard(axis)], shape=whole.shape, stride=whole.stride())
        setattr(owner, name, nn.Parameter(spread, whole.requires_grad))
        self.places.append((owner, name))

    def divide(self, owner: nn.Module, name: str) -> None:
        """Show a bias divided by the number of ranks, because every rank adds it before their outputs are summed."""
        self._divided.append((owner, name))

    @property
    def weights(self) -> set[Any]:
        """Return the split parameters themselves, even while their parts are shown."""
        return {owner._parameters[name] for owner, name in self.places}

    def showing_parts(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that shows each module this rank's parts, and then calls `forward`.

        The parts stay in place for backward, until `hide_parts` is called.
        """

        def run(*arguments: Any, **named: Any) -> Any:
            for owner, name in self.places:
                attributes = vars(owner)
                attributes[name] = attributes["_parameters"][name].to_local()
            for owner, name in self._divided:
                attributes = vars(owner)
                attributes[name] = attributes["_parameters"][name] / self.group.size()
            return forward(*arguments, **named)

        return run

    def hide_parts(self) -> None:
        """Let each name lead to its whole parameter again."""
        for owner, name in (*self.places, *self._divided):
            vars(owner).pop(name, None)
