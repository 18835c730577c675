"""The model families that the tests cover, and what is refused in any family because it cannot be exact."""

from dataclasses import dataclass
from typing import Any

from packaging.version import Version

from finetune.support.errors import UserError


@dataclass(frozen=True)
class Family:
    """What the engine may assume about the models of one `model_type`."""

    # True if `engine/layers/llama.py` serves the family, which is a little faster than driving the stock layer.
    written_out: bool = False
    # True if attention ends in `o_proj` alone, with no gate that needs the projections again.
    plain_output: bool = True
    # True if tensor parallelism by the family's plan in transformers is exact.
    splits: bool = False
    # How many tensors as wide as the MLP backward needs. The usual four are gate, its activation, up, and the product.
    mlp_tensors: int = 4
    # The first version of transformers under which the family counts as tested.
    since: str = "4.57"


# The keys are values of `model_type`. A multimodal checkpoint goes by the type of its text tower.
FAMILIES = {
    **dict.fromkeys(
        ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral"), Family(written_out=True, splits=True)
    ),
    **dict.fromkeys(("gemma3_text", "smollm3", "granite"), Family(splits=True)),
    **dict.fromkeys(("olmo2", "olmo3", "phi3"), Family()),
    **dict.fromkeys(("ministral", "qwen3_vl_text"), Family(written_out=True, splits=True, since="5.0")),
    "gpt_oss": Family(mlp_tensors=7, since="5.0"),  # Its MLP clamps gate and up, and spells out its activation.
    "deepseek_v3": Family(since="5.0"),
    "ministral3": Family(splits=True, since="5.5"),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), Family(plain_output=False, since="5.17")),
    "qwen3_next": Family(plain_output=False, since="5.0"),
    "gemma4_text": Family(since="5.17"),
}
LAYER_TYPES = ("full_attention", "sliding_attention", "linear_attention")

_RANDOM = "which no two layouts would draw alike"
# A config is refused for training if it has a true value under a key that contains one of these words. Each word comes
# with what the value means, and with the value that turns the feature off.
_ONLY_IN_TRAINING = {
    "dropout": (f"dropout, {_RANDOM}", "0"),
    "pdrop": (f"dropout, {_RANDOM}", "0"),
    "jitter": (f"noise in the router, {_RANDOM}", "0"),
    "output_router_logits": ("a router's balancing loss, which depends on how tokens are batched", "false"),
}
# These words are refused in the same way, but for any use of the model.
_ALWAYS = {
    "attn_logit_softcapping": "softcapping of the attention scores, which the attention kernels do not apply",
    "bidirectional": "attention to later tokens, so that no prefix could be shared",
    "index_topk": "a sparse indexer, which chooses other keys for each query than the attention kernels take",
    **dict.fromkeys(("mamba_d_", "mamba_n", "state_size"), "Mamba layers, for which there is no mixer"),
    "is_encoder_decoder": "an encoder and a decoder, and only decoders can be trained",
}


def family_of(model_type: str) -> Family:
    """Return what is known about a family. Nothing is assumed about a family with no tests."""
    return FAMILIES.get(model_type, Family(plain_output=False))


def is_tested(model_type: str) -> bool:
    """Whether the tests cover this family under the installed transformers."""
    import transformers

    if model_type not in FAMILIES:
        return False
    return Version(transformers.__version__).release >= Version(FAMILIES[model_type].since).release


def _refuse_setting(key: str, value: Any, training: bool) -> None:
    for word, reason in _ALWAYS.items():
        if word in key and value != "vision":  # Gemma 4 looks ahead only within a picture.
            raise UserError(f"The model is refused: {key} = {value} means {reason}. Choose another model.")
    # Keys with these prefixes set up heads that a decoder lacks.
    affects_training = training and not key.startswith(("classifier_", "summary_"))
    for word, (reason, off) in _ONLY_IN_TRAINING.items():
        if word in key and affects_training:
            raise UserError(f"The model is refused: {key} = {value} means {reason}. Add --config_overrides {key}={off}")


def refuse_inexact(values: dict[str, Any], training: bool) -> None:
    """Refuse a config under which our results would differ from those of the stock model."""
    kind = values.get("model_type", "")
    for key, value in values.items():
        if value:
            _refuse_setting(key, value, training)
    if family_of(kind).written_out and values.get("partial_rotary_factor") not in (None, 1):
        raise UserError(f"The model is refused: a {kind} model has no partial_rotary_factor. Choose another model.")
    unknown = set(values.get("layer_types") or ()) - set(LAYER_TYPES)
    if unknown:
        raise UserError(f"The model is refused: it has layers of the type '{min(unknown)}'. Choose another model.")


def refuse_unknown(values: dict[str, Any], text_type: str, untested_allowed: bool) -> None:
    """Refuse a model that the installed transformers lacks, or that is not tested unless the user allows it."""
    import transformers

    kind = values.get("model_type")
    installed = transformers.__version__
    if not isinstance(kind, str):
        raise UserError("The model's config.json has no model_type. Give the folder of a Hugging Face model.")
    if kind not in transformers.CONFIG_MAPPING:
        since = FAMILIES[text_type].since if text_type in FAMILIES else values.get("transformers_version")
        fix = f"Run: pip install 'transformers>={since}'" if since else "Upgrade it"
        if "auto_map" in values and text_type not in FAMILIES:
            fix = "The model brings code of its own, which is never run here. Choose another"
        raise UserError(f"transformers {installed} has no model of the type '{kind}'. {fix}")
    if text_type in FAMILIES and not is_tested(text_type) and not untested_allowed:
        since = FAMILIES[text_type].since
        raise UserError(f"A {kind} model needs a newer transformers. Run: pip install 'transformers>={since}'")
    if text_type not in FAMILIES and not untested_allowed:
        raise UserError(
            f"The model type is '{kind}', and the tested ones are {', '.join(FAMILIES)}. To have it compared with the "
            "stock model at start, and trained if the two agree, add --allow_untested_model true"
        )
