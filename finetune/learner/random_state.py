"""Reads and restores the state of a rank's random generators, in the form that a checkpoint stores."""

import random
from typing import Any

import numpy as np
import torch


def random_state(device: torch.device) -> dict[str, Any]:
    """Return the generators' state as JSON. Training draws nothing from these generators, but a callback may."""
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
    """Set the generators to a state that `random_state` returned. The state of another kind of device is ignored."""
    version, keys, gauss = state["python"]
    random.setstate((version, tuple(keys), gauss))
    np.random.set_state(tuple(state["numpy"]))
    for kind in {"cpu", device.type} & set(state["torch"]):
        owner = torch if kind == "cpu" else torch.get_device_module(device)
        state_bytes = bytes.fromhex(state["torch"][kind])
        owner.set_rng_state(torch.tensor(list(state_bytes), dtype=torch.uint8))
