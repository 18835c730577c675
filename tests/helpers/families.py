"""A tiny random model for each row of the table in docs/models.md, with everything switched on that sets it apart."""

import re
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import pytest
import transformers
from packaging.version import Version
from safetensors.torch import load_file, save_file
from tiny import TEXT, make_model, save_random
from transformers import AutoConfig, AutoModelForImageTextToText


@dataclass(frozen=True)
class Row:
    has: str
    ring: str
    since: str


_PAGE = (Path(__file__).parents[2] / "docs/models.md").read_text()
TABLE = {
    kind: Row(*map(str.strip, cells))
    for kind, *cells in re.findall(r"^\|[^|]+\| `(\w+)` \|([^|]*)\|([^|]+)\| ([\d.]+) \|$", _PAGE, re.MULTILINE)
}
INSTALLED = [kind for kind, row in TABLE.items() if Version(transformers.__version__) >= Version(row.since)]

# Where a test is long, those that are built as another one is wait for SLOW=1.
_DISTINCT = ("llama", "gemma3", "olmo3", "qwen3_moe", "qwen3_5", "gpt_oss", "gemma4", "deepseek_v3", "mistral3")
DISTINCT = [kind for kind in INSTALLED if kind in _DISTINCT]
ALIKE = [kind for kind in INSTALLED if kind not in _DISTINCT]


WINDOW, _MIXED = 37, ["sliding_attention", "full_attention", "sliding_attention"]
_GEMMA = {
    "sliding_window": WINDOW, "layer_types": _MIXED, "query_pre_attn_scalar": 11, "final_logit_softcapping": 3.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 100.0, "tie_word_embeddings": True,
}  # fmt: skip
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"], "linear_num_key_heads": 3,
    "linear_num_value_heads": 6, "linear_key_head_dim": 8, "linear_value_head_dim": 6, "head_dim": 16,
}  # fmt: skip
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_HYBRID_EXPERTS = _HYBRID | _ROUTED | {"num_experts": 5, "shared_expert_intermediate_size": 24}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
_MINISTRAL_3 = {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}, "pad_token_id": 1}
LATENT = _ROUTED | {
    "num_key_value_heads": 4, "q_lora_rank": 12, "kv_lora_rank": 10, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8,
    "v_head_dim": 6, "n_routed_experts": 6, "n_group": 3, "topk_group": 2, "first_k_dense_replace": 1,
}  # fmt: skip
# The last two of its five layers use the keys of earlier ones. With narrower inputs for each layer, the norm after them
# magnifies rounding until the plain loop is itself 2e-5 off its result in fp64.
_GEMMA_4 = {
    "num_hidden_layers": 5, "layer_types": [*_MIXED, *_MIXED[:2]], "sliding_window": WINDOW, "global_head_dim": 16,
    "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 20, "vocab_size_per_layer_input": TEXT["vocab_size"],
    "final_logit_softcapping": 3.0, "tie_word_embeddings": True, "use_double_wide_mlp": True,
}  # fmt: skip
_GEMMA_4_EXPERTS = {
    "layer_types": [*_MIXED[::2], "full_attention"], "sliding_window": WINDOW, "global_head_dim": 16,
    "hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1,
    "enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 16,
    "use_bidirectional_attention": "vision",
}  # fmt: skip
_OWN = {
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "gemma3_text": _GEMMA,
    "olmo3": {"sliding_window": WINDOW, "layer_types": _MIXED[::-1][1:] + _MIXED[1:2]},
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": 1, "tie_word_embeddings": True},
    "phi3": {"sliding_window": WINDOW, "pad_token_id": 1, "partial_rotary_factor": 0.5},
    "granite": {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "attention_multiplier": 0.2,
        "logits_scaling": 2.0,
    },
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_only_layers": [1]},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID_EXPERTS,
    "qwen3_next": _HYBRID_EXPERTS,
    "gpt_oss": {"sliding_window": WINDOW, "num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 32},
    "gemma4_text": _GEMMA_4_EXPERTS,
    "deepseek_v3": LATENT | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "ministral": {"sliding_window": WINDOW, "layer_types": _MIXED},
    "ministral3": _MINISTRAL_3,
}
_SEEING = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
_QWEN_SEEING = _SEEING | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
_TOWER = {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
_MULTIMODAL = {
    "gemma3": {
        "text_config": TEXT | _GEMMA,
        "vision_config": _SEEING | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8},
        "mm_tokens_per_image": 4,
    },
    "qwen3_5": {
        "text_config": TEXT | _HYBRID | {"layer_types": ["linear_attention"] * 2 + ["full_attention"]},
        "vision_config": _QWEN_SEEING,
    },
    "qwen3_5_moe": {"text_config": TEXT | _HYBRID_EXPERTS, "vision_config": _QWEN_SEEING},
    "qwen3_vl": {
        "text_config": TEXT | {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
        "vision_config": _QWEN_SEEING | {"deepstack_visual_indexes": [0]},
    },
    "gemma4": {"text_config": TEXT | _GEMMA_4, "vision_config": _SEEING | _TOWER | {"num_key_value_heads": 2}},
    "mistral3": {
        "text_config": TEXT | _MINISTRAL_3 | {"model_type": "ministral3"},
        "vision_config": _SEEING | _TOWER | {"image_size": 8},
        "tie_word_embeddings": False,
    },
}


def make_family(folder, kind, **changes):
    if kind in TABLE and kind not in INSTALLED:
        pytest.skip(f"needs transformers {TABLE[kind].since}")
    if kind not in _MULTIMODAL:
        return make_model(folder, kind, **_OWN.get(kind, {}) | changes)
    folder = save_random(folder, AutoModelForImageTextToText, AutoConfig.for_model(kind, **deepcopy(_MULTIMODAL[kind])))
    (folder / "preprocessor_config.json").write_text("{}")
    if kind == "qwen3_5":  # the published ones have a head for speculative decoding, which no class loads
        weights = load_file(folder / "model.safetensors")
        weights["mtp.fc.weight"] = weights["lm_head.weight"][:5].clone()
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


SIX = {"num_experts": 6}


EVEN_EXPERTS = {
    "qwen3_moe": SIX, "mixtral": {"num_local_experts": 6}, "qwen3_5_moe_text": SIX, "qwen3_next": SIX,
    "gpt_oss": {"num_local_experts": 6}, "gemma4_text": SIX, "deepseek_v3": {},
}  # fmt: skip


LLAMA_8B = {
    "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336,
    "vocab_size": 128256, "max_position_embeddings": 131072,
    "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": False, "torch_dtype": "bfloat16",
}  # fmt: skip
