"""Reading a model's config, applying overrides to it, and refusing any config that cannot be computed exactly.

The result is a `ModelSpec`, from which `models/build.py` builds the model. A multimodal config keeps all of its parts,
but only its text tower is built and trained.
"""

import copy
import json
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from finetune.config.recipe import Recipe
from finetune.models.adapter import Adapter
from finetune.models.families import is_tested, refuse_inexact, refuse_unknown
from finetune.models.quantized.formats import published_format
from finetune.models.rope import plain_rope, with_lengths, with_overrides
from finetune.support.errors import UserError, first_line, nearest
from finetune.support.files import read_json

QUANTIZATION = "quantization_config"
GENERATION = "generation_config.json"
# These keys of a config do not change what the model computes.
_NOT_THE_MODEL = ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "auto_map", "use_cache")
_PER_LAYER = "hidden_size_per_layer_input"
_DECIDE_LAYER_TYPES = {"use_sliding_window", "max_window_layers", "num_hidden_layers"}
_QUOTED_CHARACTERS = 400  # How much of an error from transformers is shown.


@dataclass(frozen=True)
class ModelSpec:
    """All that is needed to build a model with no weights."""

    values: dict[str, Any]  # The content of config.json, after overrides.
    dtype: str  # The type of the source's weights.
    adapter: Adapter | None = None
    # How the source's files are quantized. That is no part of the model which they hold.
    quantization: dict[str, Any] | None = None

    def __hash__(self) -> int:
        """Equal specs have equal hashes, so that what follows from a spec can be cached."""
        return hash(json.dumps(self.values, sort_keys=True))

    @property
    def is_multimodal(self) -> bool:
        return "text_config" in self.values

    @property
    def is_tested(self) -> bool:
        """Whether the tests cover the family. If not, a shrunken copy is compared with the stock model before use."""
        return is_tested(self.text["model_type"])

    @property
    def marker(self) -> tuple[int, ...]:
        """The invocation tokens of an activated adapter. Any other model has none."""
        return self.adapter.marker if self.adapter else ()

    @property
    def text(self) -> dict[str, Any]:
        """A copy of the config of the text model, which is the part that trains."""
        return dict(self.values.get("text_config", self.values))

    @property
    def positions(self) -> float:
        """The longest context that the config allows."""
        return getattr(self.config(), "max_position_embeddings", math.inf)

    def tied(self, is_tied: bool) -> dict[str, Any]:
        """Return the config with `tie_word_embeddings` set outright, since its default differs between versions."""
        setting = {"tie_word_embeddings": is_tied}
        values = self.values | setting
        if self.is_multimodal:
            values["text_config"] = self.text | setting
        return values

    def with_vocabulary(self, size: int) -> "ModelSpec":
        per_layer_size = getattr(self.config(), "vocab_size_per_layer_input", size)
        if size > per_layer_size and self.text.get(_PER_LAYER, True):
            raise UserError("This model has an embedding in every layer, and cannot grow. Use its unused tokens.")
        setting = {"vocab_size": size}
        if self.is_multimodal:
            return replace(self, values=self.values | {"text_config": self.text | setting})
        return replace(self, values=self.values | setting)

    def with_adapter(self, adapter: Adapter | None) -> "ModelSpec":
        """Return the spec with an adapter. One that was trained with added tokens also enlarges the vocabulary."""
        if adapter and adapter.vocabulary > self.config().vocab_size:
            return replace(self.with_vocabulary(adapter.vocabulary), adapter=adapter)
        return replace(self, adapter=adapter)

    def config(self) -> Any:
        """Build transformers' config object for the text model."""
        from transformers import AutoConfig

        values = copy.deepcopy(self.text)
        is_tied = self.values.get("tie_word_embeddings")
        if self.is_multimodal and isinstance(is_tied, bool):
            values.setdefault("tie_word_embeddings", is_tied)
        if self.values["model_type"] == "gemma3":  # The multimodal class of Gemma 3 ignores this setting.
            values["final_logit_softcapping"] = None
        if values["model_type"] == "mistral" and "layer_types" in values:  # transformers does the same.
            values["model_type"] = "ministral"
        try:
            config = AutoConfig.for_model(**values)
            return _as_qwen3(config) if config.model_type == "qwen3_vl_text" else config
        except Exception as error:  # transformers 5 validates with error classes of its own.
            detail = " ".join(str(error).split())[:_QUOTED_CHARACTERS] or first_line(error)
            raise UserError(f"The model's config is not valid: {detail}. Check config_overrides.") from error


def _as_qwen3(config: Any) -> Any:
    """Turn the text config of Qwen3-VL, which has no class for text alone, into a config of Qwen3.

    On text, the three axes of position of Qwen3-VL are equal, so the two models compute the same.
    """
    from transformers import AutoConfig

    values = plain_rope(config.to_dict())
    with_axes = values.pop("rope_scaling", None) or {}
    rope = {key: value for key, value in with_axes.items() if not key.startswith("mrope")}
    values["model_type"] = "qwen3"
    values["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope
    return AutoConfig.for_model(**values)


def _architectures(values: dict[str, Any], text_type: str) -> list[str]:
    """Return the class names for a config's `architectures`. A multimodal model keeps those that it has."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

    text_type = "qwen3" if text_type == "qwen3_vl_text" else text_type
    if text_type not in CLASSES:
        lacks = "has no class for its text alone" if "text_config" in values else "does not generate text"
        raise UserError(f"A model of the type '{text_type}' {lacks}. Choose a causal language model.")
    if "text_config" in values and values.get("architectures"):
        return list(values["architectures"])
    return [CLASSES.get(values["model_type"], CLASSES[text_type])]


def read_config(config: Path) -> dict[str, Any]:
    """Read a config file, or the config.json in a folder."""
    path = config if config.is_file() else config / "config.json"
    if not path.exists():
        raise UserError(f"{config} has no config.json. Give the folder of a Hugging Face model, or set config_name.")
    values = read_json(path)
    return {key: value for key, value in values.items() if key != "text_config" or value is not None}


def quantization_in(config: dict[str, Any]) -> dict[str, Any] | None:
    """Return a config's quantization settings, if it has any."""
    settings = config.get(QUANTIZATION) or (config.get("text_config") or {}).get(QUANTIZATION)
    if not settings:
        return None
    published_format(settings)  # This refuses a method that cannot be read.
    return settings


def read_spec(config: Path, *overrides: dict[str, Any], training: bool = True, untested: bool = False) -> ModelSpec:
    return make_spec(read_config(config), overrides, training, untested)


def make_spec(source: dict[str, Any], overrides: Iterable[dict[str, Any]], training: bool, untested: bool) -> ModelSpec:
    """Apply overrides to a config, and check the result.

    Args:
        source: The content of a config.json.
        overrides: Changes, of which later ones win. They apply to the text tower of a multimodal model.
        training: If True, also refuse what is inexact only in training, such as dropout.
        untested: If True, a family with no tests may train.
    """
    is_multimodal = isinstance(source.get("text_config"), dict)
    quantization = quantization_in(source)
    untested_allowed = untested or not training
    source = _without(source, [QUANTIZATION])
    source_text = source
    if is_multimodal:
        source_text = {"model_type": f"{source.get('model_type')}_text", **source["text_config"]}
        source_text.pop(QUANTIZATION, None)

    changes: dict[str, Any] = {}
    for override in overrides:
        changes |= plain_rope(override)
    if changes.get("rope_scaling"):
        refuse_unknown(source, source_text.get("model_type", ""), untested_allowed)
        defaults = _default_config(source_text["model_type"])
        positions = source_text.get("max_position_embeddings") or getattr(defaults, "max_position_embeddings", 0)
        changes = with_lengths(plain_rope(source_text), changes, positions)
    # This comes before the checks of the rope, which a refused model may spell in a way of its own.
    refuse_inexact(source | source_text | changes, training)
    text = with_overrides(plain_rope(source_text), changes)
    if _DECIDE_LAYER_TYPES & set(changes) and "layer_types" not in changes:
        text.pop("layer_types", None)  # The list is stale, and transformers derives it again.

    values = source | {"text_config": text} if is_multimodal else text
    refuse_unknown(values, text.get("model_type", ""), untested_allowed)
    _refuse_unknown_keys(changes, source_text, text["model_type"])
    dtype = dtype_in(values)
    if is_multimodal:
        values["text_config"] = _without(text, _NOT_THE_MODEL)
    values = _without(values, _NOT_THE_MODEL)
    values["architectures"] = _architectures(values, text["model_type"])
    spec = ModelSpec(values, dtype, None, quantization)
    refuse_inexact(spec.config().to_dict(), training)  # This time the family's defaults are included.
    return spec


def _without(values: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _default_config(model_type: str) -> Any:
    return ModelSpec({"model_type": model_type}, "").config()


def _refuse_unknown_keys(changes: dict[str, Any], source_text: dict[str, Any], model_type: str) -> None:
    """Refuse an override of a key that neither the family nor the source's config has."""
    defaults = _default_config(model_type)
    known = {*defaults.to_dict(), *defaults.attribute_map, *source_text, "rope_theta", "rope_scaling"}
    for key in set(changes) - known:
        hint = nearest(key, known)
        raise UserError(f"config_overrides has '{key}', which a {model_type} config does not.{hint}")


def export_dtype(recipe: Recipe, spec: ModelSpec) -> str:
    """Return the type of the exported weights. By default that is the source's type, or fp32 for an adapter."""
    return recipe.export_dtype or ("float32" if spec.adapter else spec.dtype)


def dtype_in(config: dict[str, Any]) -> str:
    """Return the type that a config gives for the model's stored weights."""
    for part in (config, config.get("text_config") or {}):
        for key in ("dtype", "torch_dtype"):
            if part.get(key):
                return part[key]
    return "float32"


def generation_of(folder: Path) -> dict[str, Any]:
    """Return a folder's generation settings, which are empty if the file is missing."""
    return read_json(folder / GENERATION) if (folder / GENERATION).exists() else {}
