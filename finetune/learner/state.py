"""What training changes: this rank's share of the weights and of the optimizer's state, and the random generators."""

import collections
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from finetune.models.checkpoint.format import Checkpoint
from finetune.models.checkpoint.storage import load_tensors
from finetune.models.shards import local
from finetune.support.errors import UserError


def is_scalar(value: Any) -> bool:
    """Whether an entry of an optimizer's state is stored in the manifest, and not as a sharded tensor."""
    return isinstance(value, int | float | None) or (type(value) is Tensor and value.ndim == 0)


def _class_name(optimizer: Any) -> str:
    return f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"


@dataclass(frozen=True)
class TrainState:
    """The parameters that a checkpoint holds and their optimizer state, by name."""

    parameters: dict[str, nn.Parameter]
    optimizer: Any = None

    def _entries(self) -> list[tuple[str, str, Any]]:
        states = self.optimizer.state if self.optimizer else {}
        return [(name, key, x) for name, p in self.parameters.items() for key, x in states.get(p, {}).items()]

    def tensors(self) -> dict[str, Tensor]:
        weights = {f"weight/{name}": parameter.detach() for name, parameter in self.parameters.items()}
        return weights | {f"{key}/{name}": value for name, key, value in self._entries() if not is_scalar(value)}

    def describe(self) -> dict[str, Any]:
        """The rest of the state, for the manifest. Each parameter has its own step, since some may have been frozen."""
        scalars: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        for name, key, value in self._entries():
            if is_scalar(value):
                is_tensor = isinstance(value, Tensor)
                scalars[name][key] = {"value": value.item() if is_tensor else value, "tensor": is_tensor}
        return {"optimizer": {"class": _class_name(self.optimizer), "scalars": scalars}}

    def load(self, checkpoint: Checkpoint) -> None:
        """Fill the weights, and the optimizer's state if there is an optimizer."""
        if self.optimizer:
            self._make_room(checkpoint)
        load_tensors(checkpoint, self.tensors())

    def _make_room(self, checkpoint: Checkpoint) -> None:
        """Give the optimizer the entries that the checkpoint has: its scalars, and tensors still to be filled."""
        stored, optimizer = checkpoint.manifest["optimizer"], self.optimizer
        if stored["class"] != _class_name(optimizer):
            raise UserError(
                f"{checkpoint.path} holds the state of {stored['class']}, and this run uses {_class_name(optimizer)}. "
                "Use the same optimizer, or start a new stage from its weights alone with init_from_checkpoint."
            )
        keys: dict[str, list[str]] = collections.defaultdict(list)
        for key, _, name in (entry.partition("/") for entry in checkpoint.manifest["tensors"]):
            keys[name] += [] if key == "weight" else [key]
        groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
        for name, parameter in self.parameters.items():
            if parameter not in groups:
                if keys[name] and parameter.requires_grad:
                    raise UserError(f"{checkpoint.path} has optimizer state for {name}. Give it to the optimizer.")
                continue
            optimizer.state.pop(parameter, None)
            state: dict[str, Any] = {key: torch.zeros_like(parameter) for key in keys[name]}
            on_device = groups[parameter].get("fused") or groups[parameter].get("capturable")
            device = local(parameter).device if on_device else "cpu"
            for key, scalar in stored["scalars"].get(name, {}).items():
                value = scalar["value"]
                state[key] = torch.tensor(value, dtype=torch.float32, device=device) if scalar["tensor"] else value
            if state:
                optimizer.state[parameter] = state


def random_state(device: torch.device) -> dict[str, Any]:
    """The generators' state as JSON. Training draws nothing from these generators, but a callback may."""
    name, keys, *rest = np.random.get_state()
    generators = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        generators[device.type] = torch.get_device_module(device).get_rng_state()
    return {
        "python": random.getstate(),
        "numpy": [name, np.asarray(keys).tolist(), *rest],
        "torch": {kind: state.numpy().tobytes().hex() for kind, state in generators.items()},
    }


def restore_random(state: dict[str, Any], device: torch.device) -> None:
    version, keys, gauss = state["python"]
    random.setstate((version, tuple(keys), gauss))
    np.random.set_state(tuple(state["numpy"]))
    for kind in {"cpu", device.type} & set(state["torch"]):
        owner = torch if kind == "cpu" else torch.get_device_module(device)
        owner.set_rng_state(torch.tensor(list(bytes.fromhex(state["torch"][kind])), dtype=torch.uint8))
