"""Building the stock transformers model with no weights yet, and finding its body, its layers and its final norm."""

import copy
import functools
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from finetune.models.config import ModelSpec
from finetune.models.lora import add_adapter
from finetune.support.errors import UserError, first_line

_LARGE_TENSOR = 2**24  # A tensor with at least this many values is never allocated while a model is built.
_FINAL_NORMS = ("norm", "final_layernorm", "final_layer_norm", "ln_f", "embedding_norm")


class _WithoutValues(TorchFunctionMode):
    """Under this mode, large tensors are made on the meta device from the start, and meta tensors skip `normal_`.

    accelerate moves a parameter there only once it has been allocated, and fused experts take 30 GB.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.init.normal_ and kwargs["tensor"].is_meta:  # torch would trace the draw, which is slow.
            return kwargs["tensor"]
        if function in (torch.empty, torch.zeros):
            on_meta = function(*args, **(kwargs or {}) | {"device": "meta"})
            if on_meta.numel() >= _LARGE_TENSOR:
                return on_meta
        return function(*args, **(kwargs or {}))


def empty_model(spec: ModelSpec, frozen_dtype: torch.dtype = torch.float32) -> Any:
    """Build the model, with its adapter if it has one.

    The parameters are on the meta device. They are in fp32, or in `frozen_dtype` if an adapter freezes them. Buffers,
    such as rope's, have real values.
    """
    config = spec.config()
    try:
        with init_empty_weights(include_buffers=False), _WithoutValues():
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    except Exception as error:  # A family may raise anything over sizes that do not suit it.
        raise UserError(f"The model cannot be built: {first_line(error)}. Check config_overrides.") from error
    model.tie_weights()  # The move to the meta device has untied the weights.
    if spec.adapter:
        add_adapter(model, layers_of(model), spec.adapter)
        for parameter in model.parameters():
            if not parameter.requires_grad:
                parameter.data = parameter.data.to(frozen_dtype)
    return model


def outline_of(spec: ModelSpec) -> Any:
    """Return an empty model to read names and shapes from. Its callers share it, so none may change it.

    A run would otherwise build the model several times.
    """
    return _outline(copy.deepcopy(spec))  # The cache's key must not change if the caller's config does.


@functools.lru_cache(4)
def _outline(spec: ModelSpec) -> Any:
    return empty_model(spec)


def allocate(model: Any, storage: torch.device, compute: torch.device) -> None:
    """Give the parameters memory on `storage`, which holds garbage until they are loaded.

    Tied parameters stay tied. Buffers keep their values, and go to `compute`.
    """
    buffers = dict(model.named_buffers(remove_duplicate=False))
    name_of = {parameter: name for name, parameter in model.named_parameters()}
    first_names = {name: name_of[parameter] for name, parameter in model.named_parameters(remove_duplicate=False)}
    model.to_empty(device=storage)  # This unties the parameters, and loses the values of the buffers.
    restored = {name: buffer.to(compute) for name, buffer in buffers.items()}
    restored |= {name: model.get_parameter(first) for name, first in first_names.items() if name != first}
    for name, tensor in restored.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, tensor)


def stored_buffers(model: Any) -> dict[str, torch.Tensor]:
    """Return the buffers that a model's files hold, such as a router's bias. They never train."""
    stored = model.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


def body_of(model: Any) -> Any:
    """Return the model without its head. A few families name the wrong attribute as their `base_model`."""
    return getattr(model, "model", model.base_model)


def layers_of(model: Any) -> nn.ModuleList:
    lists = [child for child in body_of(model).children() if isinstance(child, nn.ModuleList)]
    if len(lists) != 1:
        raise UserError(f"The model is refused: {type(model).__name__} is not one stack of layers. Choose another.")
    return lists[0]


def final_norm(model: Any) -> nn.Module:
    """Return the norm between the last layer and the head, or an identity if the model has none."""
    for name, module in body_of(model).named_children():
        if name in _FINAL_NORMS:
            return module
    return nn.Identity()
