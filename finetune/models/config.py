"""A model's config after overrides, checked against everything that would break the promise."""

import copy
import math
from collections.abc import Iterable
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

_NOT_THE_MODEL = ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "auto_map", "use_cache")
_PER_LAYER = "hidden_size_per_layer_input"
QUANTIZATION = "quantization_config"


@dataclass(frozen=True)
class ModelSpec:
    values: dict[str, Any]  # of config.json
    dtype: str  # of the source's weights
    adapter: Adapter | None = None
    quantization: dict[str, Any] | None = None  # of the source's files. It is no part of the model that they hold

    @property
    def is_multimodal(self) -> bool:
        return "text_config" in self.values

    @property
    def is_tested(self) -> bool:
        """If not, a shrunken copy is compared with the stock model before any use."""
        return is_tested(self.text["model_type"])

    @property
    def marker(self) -> tuple[int, ...]:
        """That of an activated adapter."""
        return self.adapter.marker if self.adapter else ()

    @property
    def text(self) -> dict[str, Any]:
        """The values of the part that trains."""
        return dict(self.values.get("text_config", self.values))

    @property
    def positions(self) -> float:
        return getattr(self.config(), "max_position_embeddings", math.inf)

    def tied(self, is_tied: bool) -> dict[str, Any]:
        """The values, saying outright whether the head is the embedding, since the default differs between versions."""
        own = {"tie_word_embeddings": is_tied}
        return self.values | own | ({"text_config": self.text | own} if self.is_multimodal else {})

    def with_vocabulary(self, size: int) -> "ModelSpec":
        own = {"vocab_size": size}
        if size > getattr(self.config(), "vocab_size_per_layer_input", size) and self.text.get(_PER_LAYER, True):
            raise UserError("This model has an embedding in every layer, and cannot grow. Use its unused tokens.")
        return replace(self, values=self.values | ({"text_config": self.text | own} if self.is_multimodal else own))

    def with_adapter(self, adapter: Adapter | None) -> "ModelSpec":
        """One that holds a larger embedding was trained with added tokens."""
        grows = adapter and adapter.vocabulary > self.config().vocab_size
        return replace(self.with_vocabulary(adapter.vocabulary) if adapter and grows else self, adapter=adapter)

    def config(self) -> Any:
        from transformers import AutoConfig

        values = copy.deepcopy(self.text)
        if self.is_multimodal and isinstance(is_tied := self.values.get("tie_word_embeddings"), bool):
            values.setdefault("tie_word_embeddings", is_tied)
        if self.values["model_type"] == "gemma3":  # its own class ignores it
            values["final_logit_softcapping"] = None
        if values["model_type"] == "mistral" and "layer_types" in values:  # as transformers reads such a file
            values["model_type"] = "ministral"
        try:
            config = AutoConfig.for_model(**values)
            return _as_qwen3(config) if config.model_type == "qwen3_vl_text" else config
        except Exception as error:  # transformers 5 validates with error classes of its own
            detail = " ".join(str(error).split())[:400] or first_line(error)
            raise UserError(f"The model's config is not valid: {detail}. Check config_overrides.") from error


def _as_qwen3(config: Any) -> Any:
    """Qwen3-VL has no class for text alone. On text, its three axes of position are equal, which leaves Qwen3."""
    from transformers import AutoConfig

    values = plain_rope(config.to_dict())
    rope = {key: x for key, x in (values.pop("rope_scaling", None) or {}).items() if not key.startswith("mrope")}
    scaling = None if rope.get("rope_type", "default") == "default" else rope
    return AutoConfig.for_model(**values | {"model_type": "qwen3", "rope_scaling": scaling})


def _architectures(values: dict[str, Any], text_type: str) -> list[str]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

    text_type = "qwen3" if text_type == "qwen3_vl_text" else text_type
    if text_type not in CLASSES:
        lacks = "has no class for its text alone" if "text_config" in values else "does not generate text"
        raise UserError(f"A model of the type '{text_type}' {lacks}. Choose a causal language model.")
    own = values.get("architectures") if "text_config" in values else None
    return list(own or [CLASSES.get(values["model_type"], CLASSES[text_type])])


def read_config(config: Path) -> dict[str, Any]:
    """A config file, or a folder's."""
    path = config if config.is_file() else config / "config.json"
    if not path.exists():
        raise UserError(f"{config} has no config.json. Give the folder of a Hugging Face model, or set config_name.")
    return read_json(path)


def quantization_in(config: dict[str, Any]) -> dict[str, Any] | None:
    own = config.get(QUANTIZATION) or (config.get("text_config") or {}).get(QUANTIZATION)
    if own:
        published_format(own)
    return own or None


def read_spec(config: Path, *overrides: dict[str, Any], training: bool = True, untested: bool = False) -> ModelSpec:
    return make_spec(read_config(config), overrides, training, untested)


def make_spec(source: dict[str, Any], overrides: Iterable[dict[str, Any]], training: bool, untested: bool) -> ModelSpec:
    """Check a config. Overrides apply to the text tower of a multimodal model."""
    is_multimodal, quantization = isinstance(source.get("text_config"), dict), quantization_in(source)
    source = {key: value for key, value in source.items() if key != QUANTIZATION}
    own = {"model_type": f"{source.get('model_type')}_text", **source["text_config"]} if is_multimodal else source
    own.pop(QUANTIZATION, None)
    changes = {key: value for layer in overrides for key, value in plain_rope(layer).items()}
    if changes.get("rope_scaling"):
        refuse_unknown(source, own.get("model_type", ""), untested or not training)
        defaults = ModelSpec({"model_type": own["model_type"]}, "").config()
        positions = own.get("max_position_embeddings") or getattr(defaults, "max_position_embeddings", 0)
        changes = with_lengths(plain_rope(own), changes, positions)
    refuse_inexact(source | own | changes, training)  # before the rope, which such a model may spell in its own way
    text = with_overrides(plain_rope(own), changes)
    derived_from = {"use_sliding_window", "max_window_layers", "num_hidden_layers"}
    if derived_from & set(changes) and "layer_types" not in changes:
        text.pop("layer_types", None)  # now stale
    values = source | {"text_config": text} if is_multimodal else text
    refuse_unknown(values, text.get("model_type", ""), untested or not training)
    defaults = ModelSpec({"model_type": text["model_type"]}, "").config()
    known = {*defaults.to_dict(), *defaults.attribute_map, *own, "rope_theta", "rope_scaling"}
    for key in set(changes) - known:
        hint = nearest(key, known)
        raise UserError(f"config_overrides has '{key}', which a {text['model_type']} config does not.{hint}")
    dtype = dtype_in(values)
    if is_multimodal:
        values["text_config"] = {key: value for key, value in text.items() if key not in _NOT_THE_MODEL}
    values = {key: value for key, value in values.items() if key not in _NOT_THE_MODEL}
    spec = ModelSpec({**values, "architectures": _architectures(values, text["model_type"])}, dtype, None, quantization)
    refuse_inexact(spec.config().to_dict(), training)  # now with the family's defaults
    return spec


def export_dtype(recipe: Recipe, spec: ModelSpec) -> str:
    return recipe.export_dtype or ("float32" if spec.adapter else spec.dtype)


def dtype_in(config: dict[str, Any]) -> str:
    """Return the type that a config gives for the model's stored weights."""
    parts = (config, config.get("text_config") or {})
    return next((part[key] for part in parts for key in ("dtype", "torch_dtype") if part.get(key)), "float32")


GENERATION = "generation_config.json"


def generation_of(folder: Path) -> dict[str, Any]:
    return read_json(folder / GENERATION) if (folder / GENERATION).exists() else {}
