"""What training changes: this rank's share of the weights and of AdamW's state, and the random generators."""

import random
from typing import Any

import numpy as np
import torch

from finetune.model.weights import local
from finetune.recipe import Recipe

MOMENTS = ("exp_avg", "exp_avg_sq")


def make_optimizer(parameters: dict[str, torch.nn.Parameter], recipe: Recipe) -> torch.optim.AdamW:
    groups = [
        {"params": [p for p in parameters.values() if p.ndim > 1], "weight_decay": recipe.weight_decay},
        {"params": [p for p in parameters.values() if p.ndim == 1], "weight_decay": 0.0},  # norm weights and biases
    ]
    betas = recipe.adam_beta1, recipe.adam_beta2
    optimizer = torch.optim.AdamW(groups, recipe.learning_rate, betas, recipe.adam_epsilon, fused=True)
    # Made now rather than in the first update, so that there is something to load into or to save before it.
    for parameter in parameters.values():
        optimizer.state[parameter] = {moment: torch.zeros_like(parameter) for moment in MOMENTS}
        optimizer.state[parameter]["step"] = torch.zeros((), device=local(parameter).device)
    return optimizer


def named_state(parameters: dict[str, torch.nn.Parameter], optimizer: Any = None) -> dict[str, torch.Tensor]:
    state = {f"weight/{name}": parameter.detach() for name, parameter in parameters.items()}
    for moment in MOMENTS if optimizer else ():
        state |= {f"{moment}/{name}": optimizer.state[parameter][moment] for name, parameter in parameters.items()}
    return state


def count_updates(optimizer: Any) -> int:
    """Fewer than the steps, if any had no target."""
    return int(next(iter(optimizer.state.values()))["step"])


def set_updates(optimizer: Any, count: int) -> None:
    for state in optimizer.state.values():
        state["step"].fill_(count)


def random_state(device: torch.device) -> dict[str, Any]:
    """As JSON. Training draws nothing from these generators, but a callback may."""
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
