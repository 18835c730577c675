"""PEFT's LoRA modules inside the stock model: adding them, switching them off, and giving them their first weights.

An activated adapter gets plain LoRA modules. The tokens before its marker run as separate chunks, with the modules off.
"""

import contextlib
import copy
import math
import re
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor, nn

from finetune.models.adapter import ALL_LINEAR, PEFT_NAME, WEIGHTS, Adapter, text_model_name
from finetune.models.dropout import KeyedDropout
from finetune.support.errors import UserError, first_line, nearest

# The input of this projection has no axis on which PEFT could find an activated adapter's marker.
_LATENT = "kv_b_proj"


def lora_modules(module: nn.Module) -> dict[str, Any]:
    return {name: child for name, child in module.named_modules() if Adapter.wraps(child)}


def is_router(name: str) -> bool:
    return bool(re.search(r"\.(gate|router|shared_expert_gate)(\.|$)", name))


def update_of(module: Any, a: Tensor, b: Tensor) -> Tensor:
    """Return what a LoRA with the matrices `a` and `b` adds to the weight of `module`, in that weight's shape.

    For fused experts, PEFT stacks the factors of all experts in these two matrices.
    """
    b = b * module.scaling[PEFT_NAME]
    if not hasattr(module, "parameter_name"):
        return (b @ a).T if module.fan_in_fan_out else b @ a
    count = module.num_experts
    local_experts = getattr(module.get_base_layer(), "own", slice(None))  # These are the experts on this rank.
    b_by_expert = b.unflatten(1, (-1, count)).permute(2, 0, 1)[local_experts]  # (experts, rows of b, LoRA rank)
    a_by_expert = a.unflatten(0, (count, -1))[local_experts]  # (experts, LoRA rank, columns of a)
    update = b_by_expert @ a_by_expert
    return update if getattr(module, "_did_swap_in_out_features", False) else update.mT


def adapted_experts(experts: Any) -> Any:
    """Return a shallow copy of fused experts whose weights have their LoRA added, or the experts if no LoRA is on.

    This stands in for PEFT's forward, which needs the weights to be parameters.
    """
    adapted_weights = {}
    while hasattr(experts, "parameter_name"):  # PEFT puts one wrapper around the experts for each adapted weight.
        if not experts.disable_adapters:
            a = experts.lora_A[PEFT_NAME].weight
            b = experts.lora_B[PEFT_NAME].weight
            weight = experts.get_param()
            adapted_weights[experts.parameter_name] = weight + update_of(experts, a, b).to(weight.dtype)
        experts = experts.base_layer
    if adapted_weights:
        experts = copy.copy(experts)
        vars(experts).update(adapted_weights)
    return experts


def _through_experts(wrapper: Any, *arguments: Any, **named: Any) -> Any:
    return adapted_experts(wrapper)(*arguments, **named)


def all_linear(layers: nn.ModuleList) -> list[str]:
    """Return the short names of the layers' linear maps, without routers. A model with experts also omits its MLPs."""
    has_experts = any(".experts" in name for name, _ in layers.named_modules())
    short_names = set()
    for name, module in layers.named_modules():
        is_linear = type(module).__name__ in ("Linear", "Conv1D")
        if not is_linear or re.search(r"\.(lora_|base_layer)", name) or is_router(name):
            continue
        if not (has_experts and re.search("mlp|moe", name)):
            short_names.add(name.rpartition(".")[2])
    return sorted(short_names)


def target_modules(adapter: Adapter, layers: nn.ModuleList) -> list[str]:
    """Return the names of the modules that get a LoRA, with `all-linear` spelt out."""
    given = adapter.resolved.get("target_modules", [ALL_LINEAR])
    if ALL_LINEAR not in given:
        return list(given)
    linear = set(all_linear(layers))
    if adapter.marker:
        linear.discard(_LATENT)
    return sorted({*given, *linear} - {ALL_LINEAR})


def _check_names(model: Any, key: str, wanted: Any) -> None:
    """Refuse a name that matches no module. PEFT passes over such a name, as long as another name matches."""
    if not isinstance(wanted, list):
        return
    names = [name for name, _ in model.named_modules()]
    for name in wanted:
        if not any(f".{known}".endswith(f".{name}") for known in names):
            hint = nearest(name, {known.rpartition(".")[2] for known in names})
            raise UserError(
                f"The adapter's {key} has '{name}', and the text model has no such module.{hint} Correct it."
            )


def _check_target_parameters(layers: nn.ModuleList, wanted: Iterable[str]) -> None:
    fused = [f".{name}" for name, parameter in layers.named_parameters(prefix="model.layers") if parameter.ndim == 3]
    for name in wanted:
        if not any(".experts." in known and known.endswith(f".{name}") for known in fused):
            raise UserError(
                f"The adapter's target_parameters has '{name}', and the model has no fused experts of that name. "
                "They are usually experts.gate_up_proj and experts.down_proj, under transformers 5."
            )


def _check_layers(wanted: int | list[int] | None, count: int) -> None:
    highest = max(wanted) if isinstance(wanted, list) else wanted or 0
    if highest >= count:
        raise UserError(f"layers_to_transform has {highest}, and the model has only {count} layers, counted from 0.")


def _check_activated(settings: dict[str, Any]) -> None:
    """Refuse the settings that an activated adapter cannot have."""
    if settings.get("modules_to_save"):
        raise UserError(
            "An activated adapter cannot have modules_to_save: they would change the tokens before its marker, which "
            "must stay the base model's. Remove lora_modules_to_save."
        )
    latent = [name for name in settings["target_modules"] if _LATENT in name]
    unserved = [*settings.get("target_parameters", ()), *latent]
    if unserved:
        raise UserError(f"PEFT cannot serve an activated adapter on {unserved[0]}. Leave that out of its targets.")


def add_adapter(model: Any, layers: nn.ModuleList, adapter: Adapter) -> None:
    """Check an adapter's settings against the model, and have PEFT add the adapter's modules in place."""
    from peft import LoraConfig, inject_adapter_in_model

    settings = {key: value for key, value in adapter.resolved.items() if key != "alora_invocation_tokens"}
    settings["target_modules"] = target_modules(adapter, layers)
    for key in ("target_modules", "modules_to_save"):
        _check_names(model, key, settings.get(key))
    _check_target_parameters(layers, settings.get("target_parameters", ()))
    if adapter.marker:
        _check_activated(settings)
    _check_layers(settings.get("layers_to_transform"), len(layers))
    config = LoraConfig(**settings)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PEFT warns of tied weights and transposed layers, which it handles.
            inject_adapter_in_model(config, model, PEFT_NAME)
    except (ValueError, TypeError) as error:
        raise UserError(f"PEFT cannot add this adapter: {first_line(error)} Check lora_target_modules.") from error
    inside = set(lora_modules(layers).values())
    for name, module in lora_modules(model).items():
        if hasattr(module, "parameter_name") and module.get_param().ndim == 3:
            module.forward = partial(_through_experts, module)
        elif module not in inside or type(module).__name__ != "Linear":
            raise UserError(
                f"LoRA on {name} is not supported, only on the linear maps inside the layers. Leave it out of "
                "lora_target_modules. lora_modules_to_save can train the embedding and the head whole."
            )
        if config.lora_dropout:
            if ".experts" in name:  # An expert sees only some of the tokens, and not their keys.
                raise UserError(f"lora_dropout cannot act on {name}. Remove it, or leave the experts out.")
            module.lora_dropout[PEFT_NAME] = KeyedDropout(name, config.lora_dropout, module.in_features)


@contextlib.contextmanager
def adapters_off(module: nn.Module) -> Iterator[None]:
    """Switch off every LoRA within `module` during the block."""
    # PEFT's public switch also rewrites `requires_grad`, which belongs to FSDP and the user.
    adapted = lora_modules(module).values()
    for lora in adapted:
        lora._disable_adapters = True
    try:
        yield
    finally:
        for lora in adapted:
            lora._disable_adapters = False


def new_weight(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Return a LoRA matrix as PEFT starts it: B is zero, and A is uniform.

    The matrix is drawn whole, from its name and the seed, so that it is the same on any layout.
    """
    if Adapter.starts_at_zero(name):
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode(), seed))
    bound = 1 / math.sqrt(shape[1])
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


class AdapterFile:
    """The tensors in a PEFT folder, by the names of the parameters that they fill."""

    def __init__(self, folder: Path, model: Any) -> None:
        self.path = folder / WEIGHTS
        with safe_open(self.path, "pt") as file:
            stored = file.keys()
            # Where the vocabulary has grown, PEFT stores the tables again under the names of its own wrappers.
            self.keys = {text_model_name(key): key for key in stored if not Adapter.is_of_whole_module(key)}
            shapes = {name: file.get_slice(key).get_shape() for name, key in self.keys.items()}
        wanted = {
            Adapter.stored_name(name): list(parameter.shape)
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }
        for name in wanted | shapes:
            if wanted.get(name) != shapes.get(name):
                fix = "Give the model that it was trained on"
                if re.search("embed|lm_head", name) and name in shapes:
                    fix += ", with the same added tokens"
                raise UserError(
                    f"The adapter in {folder} does not fit the model: for {name} it has {shapes.get(name, 'nothing')}, "
                    f"and the model has room for {wanted.get(name, 'nothing')}. {fix}."
                )

    def read(self, name: str) -> Tensor:
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(self.keys[Adapter.stored_name(name)]).float()

    def fingerprint(self) -> str:
        hasher = xxhash.xxh3_64()
        for name in sorted(self.keys):
            hasher.update(self.read(name).numpy().tobytes())
        return hasher.hexdigest()
