"""PEFT's LoRA modules inside the stock model: adding them, switching them off, and their parameters' names.

An activated adapter gets plain LoRA modules. The tokens before its marker run as chunks of their own, with those off.
"""

import contextlib
import copy
import math
import re
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor, nn

from finetune.models.adapter import ALL_LINEAR, PEFT_NAME, WEIGHTS, Adapter, text_model_name
from finetune.support.errors import UserError, first_line, nearest

_LATENT = "kv_b_proj"  # its input has no axis on which PEFT could find an activated adapter's marker


def lora_modules(module: nn.Module) -> dict[str, Any]:
    return {name: child for name, child in module.named_modules() if Adapter.wraps(child)}


def is_router(name: str) -> bool:
    return bool(re.search(r"\.(gate|router|shared_expert_gate)(\.|$)", name))


def update_of(module: Any, a: Tensor, b: Tensor) -> Tensor:
    """What a LoRA adds to its weight. For fused experts, PEFT stacks all of their factors in these two matrices."""
    b = b * module.scaling[PEFT_NAME]
    if not hasattr(module, "parameter_name"):
        return (b @ a).T if module.fan_in_fan_out else b @ a
    count, own = module.num_experts, getattr(module.get_base_layer(), "own", slice(None))  # this rank's experts
    update = b.unflatten(1, (-1, count)).permute(2, 0, 1)[own] @ a.unflatten(0, (count, -1))[own]
    return update if getattr(module, "_did_swap_in_out_features", False) else update.mT


def adapted_experts(experts: Any) -> Any:
    """A twin of fused experts whose weights have their LoRA added. PEFT's own forward needs them to be parameters."""
    sums = {}
    while hasattr(experts, "parameter_name"):
        if not experts.disable_adapters:
            factors = experts.lora_A[PEFT_NAME].weight, experts.lora_B[PEFT_NAME].weight
            weight = experts.get_param()
            sums[experts.parameter_name] = weight + update_of(experts, *factors).to(weight.dtype)
        experts = experts.base_layer
    if sums:
        vars(experts := copy.copy(experts)).update(sums)
    return experts


def _through_experts(wrapper: Any, *arguments: Any, **named: Any) -> Any:
    return adapted_experts(wrapper)(*arguments, **named)


def all_linear(layers: nn.ModuleList) -> list[str]:
    """The short names of the layers' linear maps. Where there are experts, only those outside the MLP."""
    has_experts = any(".experts" in name for name, _ in layers.named_modules())
    names = [name for name, module in layers.named_modules() if type(module).__name__ in ("Linear", "Conv1D")]
    names = [name for name in names if not re.search(r"\.(lora_|base_layer)", name) and not is_router(name)]
    return sorted({name.rpartition(".")[2] for name in names if not (has_experts and re.search("mlp|moe", name))})


def target_modules(adapter: Adapter, layers: nn.ModuleList) -> list[str]:
    given = adapter.resolved.get("target_modules", [ALL_LINEAR])
    every = set(all_linear(layers)) - ({_LATENT} if adapter.marker else set())
    return sorted({*given, *every} - {ALL_LINEAR}) if ALL_LINEAR in given else list(given)


def _check_names(model: Any, key: str, wanted: Any) -> None:
    """PEFT passes over a name that matches nothing, as long as another matches."""
    names = [name for name, _ in model.named_modules()]
    for name in wanted if isinstance(wanted, list) else ():
        if not any(f".{known}".endswith(f".{name}") for known in names):
            hint = nearest(name, {known.rpartition(".")[2] for known in names})
            raise UserError(
                f"The adapter's {key} has '{name}', and the text model has no such module.{hint} Correct it."
            )


def add_adapter(model: Any, layers: nn.ModuleList, adapter: Adapter) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    settings = {key: value for key, value in adapter.resolved.items() if key != "alora_invocation_tokens"}
    settings["target_modules"] = target_modules(adapter, layers)
    for key in ("target_modules", "modules_to_save"):
        _check_names(model, key, settings.get(key))
    fused = [f".{name}" for name, parameter in layers.named_parameters(prefix="model.layers") if parameter.ndim == 3]
    for name in settings.get("target_parameters", ()):
        if not any(".experts." in known and known.endswith(f".{name}") for known in fused):
            raise UserError(
                f"The adapter's target_parameters has '{name}', and the model has no fused experts of that name. "
                "They are usually experts.gate_up_proj and experts.down_proj, under transformers 5."
            )
    if adapter.marker and settings.get("modules_to_save"):
        raise UserError(
            "An activated adapter cannot have modules_to_save: they would change the tokens before its marker, which "
            "must stay the base model's. Remove lora_modules_to_save."
        )
    unserved = [*settings.get("target_parameters", ()), *(x for x in settings["target_modules"] if _LATENT in x)]
    if adapter.marker and unserved:
        raise UserError(f"PEFT cannot serve an activated adapter on {unserved[0]}. Leave that out of its targets.")
    config = LoraConfig(**settings)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # on tied weights and transposed layers, which it handles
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


@contextlib.contextmanager
def adapters_off(module: nn.Module) -> Iterator[None]:
    # PEFT's public switch also rewrites `requires_grad`, which FSDP and the user own.
    modules = lora_modules(module).values()
    for each in modules:
        each._disable_adapters = True
    try:
        yield
    finally:
        for each in modules:
            each._disable_adapters = False


def new_weight(name: str, shape: torch.Size, seed: int) -> Tensor:
    """As PEFT starts them: B at zero, and A uniform. It is drawn whole, from its name, to be the same on any layout."""
    if Adapter.starts_at_zero(name):
        return torch.zeros(shape)
    random, bound = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode(), seed)), 1 / math.sqrt(shape[1])
    return torch.empty(shape).uniform_(-bound, bound, generator=random)


class AdapterFile:
    """The tensors in a PEFT folder, by the names of the parameters that they fill."""

    def __init__(self, folder: Path, model: Any) -> None:
        self.path = folder / WEIGHTS
        with safe_open(self.path, "pt") as file:
            stored = file.keys()
            # Where the vocabulary has grown, PEFT stores the tables again under the names of its own wrappers.
            self.keys = {text_model_name(key): key for key in stored if not Adapter.is_of_whole_module(key)}
            found = {name: file.get_slice(key).get_shape() for name, key in self.keys.items()}
        wanted = {Adapter.stored_name(name): list(p.shape) for name, p in model.named_parameters() if p.requires_grad}
        for name in wanted | found:
            if wanted.get(name) != found.get(name):
                is_table = re.search("embed|lm_head", name) and name in found
                fix = "Give the model that it was trained on" + (", with the same added tokens" if is_table else "")
                raise UserError(
                    f"The adapter in {folder} does not fit the model: for {name} it has {found.get(name, 'nothing')}, "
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
