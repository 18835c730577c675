"""Checks on an optimizer and a scheduler, ours or the user's, so that what cannot resume is refused before step 1."""

import collections
import copy
import warnings
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from finetune.learner.state import is_scalar
from finetune.models.shards import local
from finetune.support.errors import UserError, first_line


def _stand_in(parameter: Any) -> nn.Parameter:
    """A tiny parameter with a gradient, sharded as `parameter` is."""
    piece = torch.ones([2] * parameter.ndim, device=local(parameter).device)
    mesh = parameter.device_mesh
    tiny = nn.Parameter(DTensor.from_local(piece.to(mesh.device_type), mesh, parameter.placements))
    tiny.grad = torch.ones_like(tiny)
    return tiny


def _trial_state(optimizer: Any) -> dict[Any, dict[str, Any]]:
    """The state that a twin of the optimizer has after one step on tiny parameters."""
    twin = copy.copy(optimizer)
    vars(twin).update({key: value for key, value in vars(optimizer).items() if key != "step"})  # a scheduler's wrapper
    twin.state, twin.param_groups = collections.defaultdict(dict), []
    twin._optimizer_step_pre_hooks, twin._optimizer_step_post_hooks = {}, {}
    for group in optimizer.param_groups:
        samples = {parameter.ndim: parameter for parameter in group["params"] if parameter.requires_grad}
        twin.param_groups.append(group | {"params": [_stand_in(sample) for sample in samples.values()]})
        for sample, tiny in zip(samples.values(), twin.param_groups[-1]["params"], strict=True):
            for key, value in optimizer.state.get(sample, {}).items():  # some make their state when they are built
                like_parameter = isinstance(value, DTensor) and value.shape == sample.shape
                twin.state[tiny][key] = torch.ones_like(tiny) if like_parameter else torch.as_tensor(value).clone()
    twin.step()
    return dict(twin.state)


def check_optimizer(optimizer: Any, parameters: dict[str, nn.Parameter]) -> None:
    """Refuse an optimizer that cannot step on shards, or whose state a checkpoint cannot hold."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError("create_optimizer must set self.optimizer to a torch optimizer, or return one.")
    name, ours = type(optimizer).__name__, set(parameters.values())
    given = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if not all(parameter in ours for parameter in given if parameter.requires_grad):
        raise UserError(
            f"{name} holds parameters that a checkpoint would not. Build it in create_optimizer, from self.model."
        )
    if not any(parameter.requires_grad for parameter in given):
        raise UserError("Every parameter is frozen, so there is nothing to train. Set requires_grad on some.")
    if type(optimizer) is torch.optim.AdamW:
        return
    try:
        states = _trial_state(optimizer)
    except Exception as error:  # an optimizer may raise anything
        raise UserError(
            f"{name} cannot step on sharded parameters: {first_line(error)}. Use another optimizer."
        ) from error
    for parameter, state in states.items():
        for key, value in state.items():
            sharded_alike = isinstance(value, DTensor) and value.placements == parameter.placements
            storable = sharded_alike and (value.shape, value.dtype) == (parameter.shape, torch.float32)
            if not (storable or is_scalar(value)) or key == "weight" or "/" in key:
                raise UserError(
                    f"{name} keeps '{key}', which a checkpoint cannot hold, so the run could not resume. Use an "
                    "optimizer whose state is numbers, and fp32 tensors of their parameter's shape."
                )


def allocate_adamw_state(optimizer: Any) -> None:
    """Make fused AdamW's state now. If it does not fit, step 1 then fails, and not step 2."""
    if type(optimizer) is not torch.optim.AdamW:
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if group["fused"] and not group["amsgrad"] and parameter.requires_grad and parameter not in optimizer.state:
                moments = {moment: torch.zeros_like(parameter) for moment in ("exp_avg", "exp_avg_sq")}
                optimizer.state[parameter] = moments | {"step": torch.zeros((), device=local(parameter).device)}


def advance_scheduler(scheduler: Any, steps: int) -> None:
    """Bring a new scheduler to a resumed step. Replaying it restores any scheduler, with no state to store."""
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau) or not hasattr(scheduler, "step"):
        raise UserError(
            f"create_scheduler gave {type(scheduler).__name__}, and it must set self.lr_scheduler to a scheduler that "
            "depends on the step alone. To react to the validation loss, use a callback's on_evaluate."
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*lr_scheduler\.step\(\)")  # that the optimizer has not stepped yet
        for _ in range(steps):
            scheduler.step()
