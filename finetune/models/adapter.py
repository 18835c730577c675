"""An adapter's settings, from a recipe or from a PEFT folder. Only LoRA and activated LoRA are accepted.

This module reads and compares settings. `models/lora.py` puts the adapter's modules into a model.
"""

import importlib.util
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from finetune.config.recipe import Recipe
from finetune.data.tokenizer import load_tokenizer
from finetune.support.errors import UserError
from finetune.support.files import read_json

PEFT_NAME = "default"  # This is PEFT's name for a model's only adapter.
CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
# This file has the base model's config with the run's overrides. Named config.json, it would hide the adapter.
BASE_CONFIG = "base_config.json"
# Beside an adapter of ours, this file says which weights the adapter needs, and how they were quantized.
BASE = "base_model.json"
SUBFOLDER = "adapter"  # An export keeps an adapter here if the adapter is wrong under its base model's config.
ALL_LINEAR = "all-linear"
PATTERNS = ("rank_pattern", "alpha_pattern")
# The settings that decide what an adapter computes. They are part of a run's identity.
_DECISIVE = (
    "r", "lora_alpha", "use_rslora", "target_modules", "exclude_modules", "modules_to_save", "layers_to_transform",
    "layers_pattern", "rank_pattern", "alpha_pattern", "alora_invocation_tokens", "fan_in_fan_out",
    "target_parameters",
)  # fmt: skip
# These settings never change what an adapter computes.
_BOOKKEEPING = (
    "peft_type", "task_type", "peft_version", "base_model_name_or_path", "revision", "inference_mode", "auto_mapping",
    "megatron_core", "qalora_group_size",
)  # fmt: skip
# These settings change nothing as long as they have one of these values.
_HARMLESS: dict[str, tuple[Any, ...]] = {"bias": ("none",), "init_lora_weights": (True, False, "gaussian")}


@dataclass(frozen=True)
class Adapter:
    """A LoRA's settings. Its static methods say what a parameter's name means in a model that PEFT has adapted.

    The linear map `q_proj` becomes `q_proj.base_layer` and two matrices, `q_proj.lora_A.default` and
    `q_proj.lora_B.default`. A module that trains whole, such as `lm_head`, becomes a frozen `lm_head.original_module`
    and a copy that trains, `lm_head.modules_to_save.default`.
    """

    settings: dict[str, Any]  # The arguments of PEFT's LoraConfig.
    folder: str | None = None  # Where the adapter's weights are. None for a new adapter.
    modules: list[str] | None = None  # The modules that the folder adapts, by their names in the text model.
    vocabulary: int = 0  # The number of tokens in the embedding, if the folder holds an embedding.
    in_4bit: bool = False  # True if the base model is quantized as it loads.

    @property
    def resolved(self) -> dict[str, Any]:
        """The settings, with the folder's modules in place of patterns that may have been for a multimodal model."""
        if self.modules is None:
            return dict(self.settings)
        kept = {key: value for key, value in self.settings.items() if not re.search("exclude|layers_", key)}
        return kept | {"target_modules": self.modules}

    @property
    def marker(self) -> tuple[int, ...]:
        """The invocation tokens of an activated adapter. A plain LoRA has none."""
        return tuple(self.settings.get("alora_invocation_tokens") or ())

    @staticmethod
    def is_matrix(name: str) -> bool:
        """Whether a parameter is one of a LoRA's two matrices."""
        return ".lora_" in name

    @staticmethod
    def starts_at_zero(name: str) -> bool:
        return ".lora_B." in name

    @staticmethod
    def owns(name: str) -> bool:
        """Whether a parameter is one of the adapter's: a matrix, or the copy of a module that trains whole."""
        return f".{PEFT_NAME}." in name

    @staticmethod
    def is_of_whole_module(name: str) -> bool:
        """Whether a parameter belongs to a module that trains whole, as its original or as its copy."""
        return ".original_module." in name or ".modules_to_save." in name

    @staticmethod
    def matrix_names(module: str) -> tuple[str, str]:
        """Return the names of an adapted module's matrices A and B."""
        return f"{module}.lora_A.{PEFT_NAME}.weight", f"{module}.lora_B.{PEFT_NAME}.weight"

    @staticmethod
    def base_name(name: str) -> str:
        """Return the name that a parameter has in the model without an adapter."""
        return re.sub(rf"\.(base_layer|original_module|modules_to_save\.{PEFT_NAME})(?=\.)", "", name)

    @staticmethod
    def stored_name(name: str) -> str:
        """Return the name under which PEFT stores one of the adapter's parameters, without PEFT's prefix."""
        if not Adapter.is_matrix(name):
            name = Adapter.base_name(name)
        return name.replace(f".{PEFT_NAME}.", ".")

    @staticmethod
    def wraps(module: Any) -> bool:
        """Whether PEFT has put a LoRA on this module."""
        return "lora_A" in module._modules


def adapter_folder(folder: Path) -> Path | None:
    """Return where a folder's adapter lies, which may be in a subfolder, or None if there is no adapter."""
    return next((place for place in (folder, folder / SUBFOLDER) if (place / CONFIG).is_file()), None)


def _need_peft() -> None:
    if not importlib.util.find_spec("peft"):
        raise UserError("Adapters need the `lora` extra. Run: pip install peft")


def text_model_name(stored: str) -> str:
    """Return the name that a tensor of PEFT's has in the text model, even if it was saved from a multimodal model."""
    name = stored.removeprefix("base_model.model.")
    name = re.sub(r"^(model\.language_model|language_model\.model)\.", "model.", name)
    return name.removeprefix("language_model.")


def read_settings(folder: Path, training: bool) -> dict[str, Any]:
    """Return the decisive settings in a folder's config. Refuse any other setting that would change the result."""
    _need_peft()
    stored = read_json(folder / CONFIG)
    if stored.get("peft_type") != "LORA" or stored.get("task_type") not in (None, "CAUSAL_LM"):
        kind = f"{stored.get('peft_type')} for {stored.get('task_type')}"
        raise UserError(f"The adapter in {folder} is {kind}. Only LORA for CAUSAL_LM is supported.")
    for key, value in stored.items():
        is_known = key in (*_DECISIVE, *_BOOKKEEPING, "lora_dropout")
        if value and not is_known and value not in _HARMLESS.get(key, ()):
            raise UserError(f"The adapter in {folder} has {key} = {value}, which is not supported. Use a plain LoRA.")
    keys = (*_DECISIVE, "lora_dropout") if training else _DECISIVE
    return {key: stored[key] for key in keys if stored.get(key) not in (None, False, [], {})}


def _by_text_names(pattern: dict[str, Any], modules: list[str]) -> dict[str, Any]:
    """Rewrite a rank or alpha pattern so that its keys are the names of `modules` in the text model.

    PEFT matches a pattern's keys with the names that modules have in the whole model, vision tower and all.
    """
    from peft.utils.other import get_pattern_key

    keys = {text_model_name(name): get_pattern_key(list(pattern), name) for name in modules}
    return {name: pattern[key] for name, key in keys.items() if key in pattern}


def adapter_of(settings: dict[str, Any], folder: str | None, tensors: Iterable[str]) -> Adapter:
    """Describe a stored adapter, given the names of the `tensors` in which PEFT stores its weights."""
    stored = []
    for name in tensors:
        module, separator, _ = name.removeprefix("base_model.model.").partition(".lora_A.")
        is_fused_experts = re.search(r"\.experts(\.base_layer)*$", module)
        if separator and not is_fused_experts:
            stored.append(module)
    stored.sort()
    modules = sorted(map(text_model_name, stored))
    if modules != stored:  # The adapter was saved from a multimodal model.
        patterns = {key: _by_text_names(value, stored) for key, value in settings.items() if key in PATTERNS}
        settings = settings | patterns
    return Adapter(settings, folder, modules)


def was_in_4bit(folder: Path) -> bool:
    """Whether the adapter in a folder was trained here with `load_in_4bit`."""
    return (folder / BASE).exists() and "quantization" in read_json(folder / BASE)


def read_adapter(folder: Path, training: bool = True) -> Adapter:
    folder = needed_adapter_folder(folder)
    settings = read_settings(folder, training)
    try:
        with safe_open(folder / WEIGHTS, "pt") as file:
            names = list(file.keys())
            embeddings = [name for name in names if name.endswith("embed_tokens.weight")]
            vocabulary = max((file.get_slice(name).get_shape()[0] for name in embeddings), default=0)
            adapter = adapter_of(settings, str(folder), names)
            return replace(adapter, vocabulary=vocabulary, in_4bit=was_in_4bit(folder))
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"Cannot read {folder / WEIGHTS}: {error}. Download it again. If there is only a .bin file, which is a "
            "pickle and can run code, convert it to safetensors first."
        ) from error


def needed_adapter_folder(folder: Path) -> Path:
    """Return where a folder's adapter lies, and refuse a folder that has none."""
    place = adapter_folder(folder)
    if not place:
        raise UserError(
            f"{folder} has no {CONFIG}. Give the folder of a PEFT adapter, or a checkpoint as init_from_checkpoint."
        )
    return place


def new_adapter(recipe: Recipe, tokenizer: Path | None) -> Adapter:
    """Return the adapter that a recipe's `lora_r` and its other settings describe."""
    _need_peft()
    assert recipe.lora_r
    targets = recipe.lora_target_modules
    marker = None
    if recipe.alora_invocation_string:
        if not tokenizer:
            raise UserError("alora_invocation_string needs a tokenizer, and the model has none. Set tokenizer_name.")
        marker = load_tokenizer(tokenizer).encode(recipe.alora_invocation_string, add_special_tokens=False)
    settings = {
        "r": recipe.lora_r,
        "lora_alpha": recipe.lora_alpha or 2 * recipe.lora_r,
        "use_rslora": recipe.use_rslora,
        "lora_dropout": recipe.lora_dropout,
        "layers_to_transform": recipe.layers_to_transform,
        "target_modules": [] if set(targets) == {ALL_LINEAR} else sorted(targets),
        "target_parameters": sorted(recipe.lora_target_parameters),
        "modules_to_save": sorted(recipe.lora_modules_to_save),
        "alora_invocation_tokens": marker,
    }
    return Adapter({key: value for key, value in settings.items() if value}, in_4bit=recipe.load_in_4bit)


def shared_keys(text_config: dict[str, Any]) -> tuple[str, ...]:
    """Name each `k_proj` that also makes its layer's values, as in the larger Gemma 4 models.

    vLLM copies that weight for the values, and would add an adapter's update to the keys alone.
    """
    if not text_config.get("attention_k_eq_v"):
        return ()
    layers = [number for number, kind in enumerate(text_config["layer_types"]) if kind != "sliding_attention"]
    return tuple(f"layers.{number}.self_attn.k_proj" for number in layers)


def without_shared_keys(adapter: Adapter, text_config: dict[str, Any]) -> Adapter:
    excluded = list(shared_keys(text_config))
    return replace(adapter, settings=adapter.settings | {"exclude_modules": excluded}) if excluded else adapter


def refuse_other_settings(recipe: Recipe, stored: Adapter, tokenizer: Path | None) -> None:
    """Refuse a recipe whose LoRA settings differ from those of a stored adapter.

    A stored adapter goes on with its settings. A recipe may repeat those, as the recipe of its first run does.
    """
    given = new_adapter(recipe, tokenizer).settings
    if not recipe.lora_alpha:
        del given["lora_alpha"]
    if given.pop("use_rslora", False) and "lora_alpha" in given and not stored.settings.get("use_rslora"):
        given["lora_alpha"] *= math.sqrt(given["r"])  # An export folds rsLoRA into alpha.
    stored_targets = stored.settings.get("target_modules")
    is_respelt = isinstance(stored_targets, str) or "language_model" in str(stored_targets)
    if ALL_LINEAR in given.get("target_modules", ()) or is_respelt:
        given.pop("target_modules", None)  # An export spells those out, and gives whole names beside a vision tower.
    for key, value in given.items():
        stored_value = stored.settings.get(key)
        comparable = stored_value
        if isinstance(stored_value, list) and key != "alora_invocation_tokens":  # Only a marker's order matters.
            comparable = sorted(stored_value)
        if value != comparable:
            raise UserError(
                f"The model is an adapter with {key} {stored_value}, and the settings give {value}. "
                "It goes on with its own, so remove the lora settings. "
                "To train a new adapter on top of it, run `finetune export --merge` first."
            )
