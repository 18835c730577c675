"""A model's config after overrides, checked against everything that would break the promise."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.config.recipe import Recipe
from finetune.errors import UserError, first_line, nearest
from finetune.hub import fetch
from finetune.storage import read_json

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# Rope type -> (required keys, optional keys)
_ROPE: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"), ()),
    "yarn": (
        ("factor",),
        ("original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim",
         "truncate"),
    ),
}  # fmt: skip
_REFUSED = {
    "dropout": "dropout, which no two layouts would draw alike",
    "pdrop": "dropout, which no two layouts would draw alike",
    "softcap": "softcapping, which the attention and loss kernels do not apply",
    "sink": "attention sinks, which the attention kernels do not apply",
    "expert": "expert routing, which depends on how tokens are batched",
    "quantization_config": "quantized weights, which cannot be trained",
}
_NOT_THE_MODEL = ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "auto_map", "use_cache")


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    tied: bool
    head_norms: bool = False

    @property
    def kv_parameters(self) -> int:
        return 2 * self.hidden * self.kv_heads * self.head_dim

    @property
    def layer_parameters(self) -> int:
        """Of one layer's matrices. Norms and biases are too small to count."""
        return self.kv_parameters + 2 * self.hidden * self.heads * self.head_dim + 3 * self.hidden * self.mlp

    @property
    def tensor_sizes(self) -> list[int]:
        """The number of values in each of the model's matrices."""
        queries = self.hidden * self.heads * self.head_dim
        layer = [queries] * 2 + [self.kv_parameters // 2] * 2 + [self.hidden * self.mlp] * 3
        return layer * self.layers + [self.vocabulary * self.hidden] * (1 if self.tied else 2)

    @property
    def outer_parameters(self) -> int:
        return self.vocabulary * self.hidden * (1 if self.tied else 2)

    @property
    def parameters(self) -> int:
        return self.layers * self.layer_parameters + self.outer_parameters


@dataclass(frozen=True)
class ModelSpec:
    """`values` spells rope as `rope_theta` and `rope_scaling`, the one form that transformers 4 and 5 both read."""

    values: dict[str, Any]
    dtype: str  # of the source's weights

    def config(self) -> Any:
        from transformers import AutoConfig

        try:
            return AutoConfig.for_model(**copy.deepcopy(self.values))
        except Exception as error:  # transformers 5 validates with error classes of its own
            detail = " ".join(str(error).split())[:400] or first_line(error)
            raise UserError(f"The model's config is not valid: {detail}. Check config_overrides.") from error

    def shape(self) -> Shape:
        c = self.config()
        head_dim = getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads
        return Shape(
            c.num_hidden_layers, c.hidden_size, c.intermediate_size, c.num_attention_heads, c.num_key_value_heads,
            head_dim, c.vocab_size, c.tie_word_embeddings, c.model_type == "qwen3",
        )  # fmt: skip

    def check_window(self, longest: int) -> None:
        config = self.config()
        window = getattr(config, "sliding_window", None)
        if config.model_type == "mistral":
            fix = "sliding_window=null"
        elif config.model_type != "llama" and "sliding_attention" in config.layer_types:
            fix = "use_sliding_window=false"
        else:
            return
        if window and window < longest:
            raise UserError(
                f"The model has a sliding window of {window} tokens, and the longest document has {longest}. "
                f"Sliding windows are not supported. Pack shorter documents, or train with full attention: "
                f"--config_overrides {fix}"
            )


def _plain_rope(values: dict[str, Any]) -> dict[str, Any]:
    values = dict(values)
    for key in ("rope_scaling", "rope_parameters"):
        if isinstance(rope := values.get(key), dict):
            rope = {"rope_type" if name == "type" else name: value for name, value in rope.items()}
            del values[key]
            if "rope_theta" in rope:
                values["rope_theta"] = rope.pop("rope_theta")
            if rope:
                values["rope_scaling"] = None if rope == {"rope_type": "default"} else rope
    values.pop("rope_parameters", None)
    return values


def _check_rope(values: dict[str, Any], overridden: bool) -> None:
    theta, rope = values.get("rope_theta", 1.0), values.get("rope_scaling")
    if isinstance(theta, bool) or not isinstance(theta, int | float) or theta <= 0:
        raise UserError(f"rope_theta must be a positive number, not {theta!r}.")
    if rope is None:
        return
    kind = rope.get("rope_type") if isinstance(rope, dict) else None
    if kind in ("dynamic", "longrope"):
        raise UserError(
            f"'{kind}' rope scaling is refused: it makes a token's position depend on the length of its neighbours. "
            "Set rope_scaling to yarn or llama3, or to null, in config_overrides."
        )
    if kind not in _ROPE:
        raise UserError(f"rope_scaling needs a rope_type out of {', '.join(_ROPE)}, but is {rope!r}.")
    required, optional = _ROPE[kind]
    if missing := [key for key in required if key not in rope]:
        raise UserError(f"rope_scaling of type {kind} also needs {', '.join(missing)}.")
    if overridden and (idle := sorted(set(rope) - {"rope_type", *required, *optional})):
        raise UserError(f"'{idle[0]}' does nothing in {kind} rope scaling.{nearest(idle[0], required + optional)}")


def _refuse(values: dict[str, Any]) -> None:
    if values.get("model_type") == "gpt_oss":
        raise UserError(f"gpt_oss models are refused: they use {_REFUSED['sink']}, and {_REFUSED['expert']}.")
    for key, value in values.items():
        for word, reason in _REFUSED.items():
            if word in key and value:
                fix = f"Add --config_overrides {key}=0" if "drop" in word else "Choose another model"
                raise UserError(f"The model is refused: {key} = {value} means {reason}. {fix}.")
    if values.get("partial_rotary_factor") not in (None, 1):
        raise UserError("The model is refused: partial_rotary_factor is not supported. Choose another model.")
    if values.get("model_type") not in ARCHITECTURES:
        raise UserError(f"The model type is '{values.get('model_type')}'. Use one of: {', '.join(ARCHITECTURES)}.")


def read_spec(folder: Path, *overrides: dict[str, Any], training: bool = True) -> ModelSpec:
    """Read and check a folder's config. Dropout is refused only for `training`, since nothing else applies it."""
    if not (folder / "config.json").exists():
        raise UserError(f"{folder} has no config.json. Give the folder of a Hugging Face model, or set config_name.")
    source = read_json(folder / "config.json")
    changes = {key: value for layer in overrides for key, value in _plain_rope(layer).items()}
    values = {**_plain_rope(source), **changes}
    if {"use_sliding_window", "max_window_layers", "num_hidden_layers"} & set(changes) and "layer_types" not in changes:
        values.pop("layer_types", None)  # derived from those, and so now stale
    _refuse(values if training else {key: value for key, value in values.items() if "drop" not in key})
    _check_rope(values, "rope_scaling" in changes)
    known = {*ModelSpec({"model_type": values["model_type"]}, "").config().to_dict(), *source}
    for key in set(changes) - known - {"rope_theta", "rope_scaling"}:
        hint = nearest(key, [*known, "rope_theta", "rope_scaling"])
        raise UserError(f"config_overrides has '{key}', which a {values['model_type']} config does not.{hint}")
    dtype = values.get("dtype") or values.get("torch_dtype") or "float32"
    values = {key: value for key, value in values.items() if key not in _NOT_THE_MODEL}
    return ModelSpec({**values, "architectures": [ARCHITECTURES[values["model_type"]]]}, dtype)


def source_folder(recipe: Recipe, name: str | None = None, weights: bool = False) -> Path:
    """The model's folder, or that of a config or tokenizer named apart from it."""
    if name and name != recipe.model_name_or_path:
        return fetch(name)
    if not recipe.model_name_or_path:
        raise UserError("No model is set. Give --model_name_or_path, or a --recipe that has it.")
    return fetch(recipe.model_name_or_path, recipe.model_revision, weights)


def load_spec(recipe: Recipe) -> ModelSpec:
    spec = read_spec(source_folder(recipe, recipe.config_name), recipe.config_overrides, recipe.config_overrides_json)
    if recipe.model_family not in (None, family := spec.values["model_type"]):
        raise UserError(f"model_family is {recipe.model_family}, but the model is a {family}. Correct or remove it.")
    return spec
