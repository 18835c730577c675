"""Builds the default optimizer, checks a user's optimizer, and carries the state of either through a checkpoint."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from finetune.models.checkpoint.format import Checkpoint
from finetune.models.checkpoint.storage import load_tensors
from finetune.models.shards import local
from finetune.support.errors import UserError, first_line

Parameters = dict[str, nn.Parameter]


class AdamSettings(Protocol):
    """The settings of AdamW. A recipe has them, and so do the stock Trainer's arguments."""

    learning_rate: float
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float


def default_optimizer(settings: AdamSettings) -> tuple[type[torch.optim.AdamW], dict[str, Any]]:
    """Return the optimizer's class and its arguments."""
    betas = settings.adam_beta1, settings.adam_beta2
    return torch.optim.AdamW, {
        "lr": settings.learning_rate,
        "betas": betas,
        "eps": settings.adam_epsilon,
        "fused": True,
    }


def decayed_names(model: nn.Module) -> list[str]:
    """Return the names of the matrices. Norm weights and biases get no weight decay."""
    return [name for name, parameter in model.named_parameters() if parameter.ndim > 1]


def parameter_groups(parameters: Parameters, decayed: Iterable[str], weight_decay: float) -> list[dict[str, Any]]:
    """Return one group with weight decay and one without.

    Frozen parameters are included, and get no state, so that they can be unfrozen later.
    """
    decayed = set(decayed)
    return [
        {"params": [each for name, each in parameters.items() if name in decayed], "weight_decay": weight_decay},
        {"params": [each for name, each in parameters.items() if name not in decayed], "weight_decay": 0.0},
    ]


def _is_fused_adamw(optimizer: torch.optim.Optimizer) -> bool:
    groups = optimizer.param_groups
    return type(optimizer) is torch.optim.AdamW and all(group["fused"] and not group["amsgrad"] for group in groups)


def allocate_adamw_state(optimizer: torch.optim.Optimizer) -> None:
    """Make fused AdamW's state now. If it does not fit, step 1 then fails, and not step 2."""
    if not _is_fused_adamw(optimizer):
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            may_step = parameter.requires_grad or parameter.grad is not None
            if may_step and not optimizer.state.get(parameter):
                moments = {moment: torch.zeros_like(parameter) for moment in ("exp_avg", "exp_avg_sq")}
                optimizer.state[parameter] = moments | {"step": torch.zeros((), device=local(parameter).device)}


def take_step(optimizer: torch.optim.Optimizer) -> None:
    """Step an optimizer. Fused AdamW treats each value by itself, so it steps on this rank's plain tensors.

    That changes no bit. On sharded tensors, torch's first call takes a time that grows with the square of their number.
    """
    groups = optimizer.param_groups
    stepping = [[parameter for parameter in group["params"] if parameter.grad is not None] for group in groups]
    if not _is_fused_adamw(optimizer) or not any(stepping):
        optimizer.step()
        return
    allocate_adamw_state(optimizer)
    state = optimizer.state
    plain_state: dict[Tensor, Any] = {}

    def as_plain(parameter: Any) -> Tensor:
        plain = local(parameter)
        plain.grad = local(parameter.grad)
        plain_state[plain] = {key: local(value) for key, value in state[parameter].items()}
        return plain

    optimizer.param_groups = [
        group | {"params": list(map(as_plain, parameters))} for group, parameters in zip(groups, stepping, strict=True)
    ]
    optimizer.state = defaultdict(dict, plain_state)
    try:
        optimizer.step()
    finally:
        optimizer.param_groups = groups
        optimizer.state = state


# A user's own optimizer.


def check_optimizer(optimizer: object, parameters: Parameters) -> None:
    """Refuse an optimizer that would train something else than a checkpoint holds."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError("create_optimizer must set self.optimizer to a torch optimizer, or return one.")
    given = [parameter for group in optimizer.param_groups for parameter in group["params"] if parameter.requires_grad]
    if not set(given) <= set(parameters.values()):
        raise UserError(
            f"{type(optimizer).__name__} holds parameters that a checkpoint would not. "
            "Build it in create_optimizer, from self.model."
        )
    if not given:
        raise UserError("Every parameter is frozen, so there is nothing to train. Set requires_grad on some.")


def take_first_step(optimizer: torch.optim.Optimizer) -> None:
    """Step an optimizer, and refuse one that cannot step on shards or whose state a checkpoint cannot hold."""
    name = type(optimizer).__name__
    try:
        take_step(optimizer)
    except Exception as error:  # An optimizer may raise anything.
        if type(optimizer) is torch.optim.AdamW or isinstance(error, MemoryError | torch.OutOfMemoryError):
            raise
        raise UserError(
            f"{name} cannot step on sharded parameters: {first_line(error)}. Use another optimizer."
        ) from error
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if not (_is_scalar(value) or _is_like(value, parameter)) or key == "weight" or "/" in key:
                raise UserError(
                    f"{name} keeps '{key}', which a checkpoint cannot hold, so the run could not resume. Use an "
                    "optimizer whose state is numbers, and fp32 tensors of their parameter's shape."
                )


def _is_like(value: object, parameter: Any) -> bool:
    """Return whether a value is an fp32 tensor with the parameter's shape and sharding."""
    is_sharded_alike = isinstance(value, DTensor) and value.placements == parameter.placements
    return (
        is_sharded_alike
        and isinstance(value, Tensor)
        and (value.shape, value.dtype) == (parameter.shape, torch.float32)
    )


# The state in a checkpoint.


def _is_scalar(value: object) -> bool:
    """Return whether an entry of an optimizer's state is stored in the manifest, and not as a sharded tensor."""
    return isinstance(value, int | float | None) or (type(value) is Tensor and value.ndim == 0)


def _class_name(optimizer: torch.optim.Optimizer) -> str:
    return f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"


def _entries(parameters: Parameters, optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, str, Any]]:
    """Yield a parameter's name, a key of its state, and the value."""
    for name, parameter in parameters.items():
        for key, value in optimizer.state.get(parameter, {}).items():
            yield name, key, value


def _optimizer_tensors(parameters: Parameters, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    return {f"{key}/{name}": value for name, key, value in _entries(parameters, optimizer) if not _is_scalar(value)}


def state_tensors(parameters: Parameters, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Return the weights and the optimizer's tensors, under their names in a checkpoint."""
    weights = {f"weight/{name}": parameter.detach() for name, parameter in parameters.items()}
    return weights | _optimizer_tensors(parameters, optimizer)


def describe_optimizer(parameters: Parameters, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return the optimizer's class and scalars, for the manifest.

    Each parameter has a separate step count, since some parameters may be frozen.
    """
    scalars: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, key, value in _entries(parameters, optimizer):
        if _is_scalar(value):
            is_tensor = isinstance(value, Tensor)
            scalars[name][key] = {"value": value.item() if is_tensor else value, "tensor": is_tensor}
    return {"class": _class_name(optimizer), "scalars": scalars}


def check_optimizer_class(checkpoint: Checkpoint, optimizer: torch.optim.Optimizer) -> None:
    stored = checkpoint.manifest["optimizer"]["class"]
    if stored != _class_name(optimizer):
        raise UserError(
            f"{checkpoint.path} holds the state of {stored}, and this run uses {_class_name(optimizer)}. "
            "Use the same optimizer, or start a new stage from its weights alone with init_from_checkpoint."
        )


def load_optimizer(checkpoint: Checkpoint, parameters: Parameters, optimizer: torch.optim.Optimizer) -> None:
    """Give the optimizer the state that the checkpoint has, in place of its own."""
    check_optimizer_class(checkpoint, optimizer)
    tensor_keys: dict[str, list[str]] = defaultdict(list)
    for entry in checkpoint.manifest["tensors"]:
        key, _, name = entry.partition("/")
        if key != "weight":
            tensor_keys[name].append(key)
    groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    for name, parameter in parameters.items():
        if parameter not in groups:
            if tensor_keys[name] and parameter.requires_grad:
                raise UserError(f"{checkpoint.path} has optimizer state for {name}. Give it to the optimizer.")
            continue
        optimizer.state.pop(parameter, None)
        state: dict[str, Any] = {key: torch.zeros_like(parameter) for key in tensor_keys[name]}
        is_on_device = groups[parameter].get("fused") or groups[parameter].get("capturable")
        device = local(parameter).device if is_on_device else "cpu"
        for key, scalar in checkpoint.manifest["optimizer"]["scalars"].get(name, {}).items():
            value = scalar["value"]
            state[key] = torch.tensor(value, dtype=torch.float32, device=device) if scalar["tensor"] else value
        if state:
            optimizer.state[parameter] = state
    load_tensors(checkpoint, _optimizer_tensors(parameters, optimizer))
