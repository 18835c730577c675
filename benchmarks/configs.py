"""The settings of published models that decide whether we accept them, spelt as their config.json has them."""

_QWEN_3_5 = {
    "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    "max_position_embeddings": 262144, "router_aux_loss_coef": 0.001, "full_attention_interval": 4,
}  # fmt: skip
QWEN_35B = {
    "model_type": "qwen3_5_moe", "tie_word_embeddings": False,
    "text_config": _QWEN_3_5 | {
        "model_type": "qwen3_5_moe_text", "vocab_size": 248320, "num_experts": 256, "num_experts_per_tok": 8,
        "attn_output_gate": True, "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1, "dtype": "bfloat16",
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 10,
        "rope_parameters": {
            "mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default", "rope_theta": 10000000,
            "partial_rotary_factor": 0.25,
        },
    },
}  # fmt: skip
_GEMMA_4 = {
    "model_type": "gemma4_text", "head_dim": 256, "global_head_dim": 512, "final_logit_softcapping": 30.0,
    "vocab_size": 262144, "tie_word_embeddings": True,
    "rope_parameters": {
        "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
        "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"},
    },
}  # fmt: skip
_FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
DEEPSEEK = {
    "model_type": "deepseek_v3", "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    "num_nextn_predict_layers": 1, "quantization_config": _FP8, "scoring_func": "sigmoid", "topk_method": "noaux_tc",
    "rope_theta": 10000, "max_position_embeddings": 163840,
    "rope_scaling": {
        "beta_fast": 32, "beta_slow": 1, "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 4096, "type": "yarn",
    },
}  # fmt: skip

# Each with its parameters in billions, without any other tower, and the kinds of its attention layers.
ACCEPTED = {
    "Qwen3.5-35B-A3B": (QWEN_35B, 34.7, {(16, 2, 256)}),
    "Qwen3-Next-80B-A3B": (
        _QWEN_3_5 | {
            "model_type": "qwen3_next", "num_hidden_layers": 48, "num_experts": 512, "num_experts_per_tok": 10,
            "partial_rotary_factor": 0.25, "rope_scaling": None, "rope_theta": 10000000, "vocab_size": 151936,
        },
        79.7, {(16, 2, 256)},
    ),
    "gpt-oss-20b": (
        {
            "model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32, "experts_per_token": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 12, "rope_theta": 150000, "swiglu_limit": 7.0,
            "quantization_config": {"modules_to_not_convert": ["model.layers.*.self_attn"], "quant_method": "mxfp4"},
            "rope_scaling": {
                "beta_fast": 32.0, "beta_slow": 1.0, "factor": 32.0, "original_max_position_embeddings": 4096,
                "rope_type": "yarn", "truncate": False,
            },
        },
        20.9, {(64, 8, 64)},
    ),
    "Gemma-4-E2B": (
        {
            "model_type": "gemma4",
            "text_config": _GEMMA_4 | {
                "hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35, "num_attention_heads": 8,
                "num_key_value_heads": 1, "num_global_key_value_heads": None, "num_kv_shared_layers": 20,
                "use_double_wide_mlp": True, "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
            },
        },
        4.6, {(8, 1, 256), (8, 1, 512)},
    ),
    "Gemma-4-26B-A4B": (
        {
            "model_type": "gemma4",
            "text_config": _GEMMA_4 | {
                "hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16, "num_key_value_heads": 8,
                "num_global_key_value_heads": 2, "attention_k_eq_v": True, "enable_moe_block": True,
                "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704, "sliding_window": 1024,
                "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision",
            },
        },
        25.2, {(16, 8, 256), (16, 2, 512)},
    ),
    "DeepSeek-V3": (DEEPSEEK, 671.0, {(128, 128, 192)}),
    "Devstral-Small-2-24B": (
        {
            "model_type": "mistral3", "tie_word_embeddings": False,
            "quantization_config": {"activation_scheme": "static", "quant_method": "fp8", "weight_block_size": None},
            "text_config": {
                "model_type": "ministral3", "hidden_size": 5120, "intermediate_size": 32768, "num_hidden_layers": 40,
                "rope_parameters": {
                    "type": "yarn", "rope_type": "yarn", "rope_theta": 1e8, "factor": 48.0, "mscale": 1.0,
                    "original_max_position_embeddings": 8192, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
                },
            },
        },
        23.6, {(32, 8, 128)},
    ),
    "Qwen3-VL-4B": (
        {
            "model_type": "qwen3_vl", "tie_word_embeddings": True,
            "text_config": {
                "model_type": "qwen3_vl_text", "hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36,
                "num_key_value_heads": 8, "rope_theta": 5000000,
                "rope_scaling": {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"},
            },
        },
        4.0, {(32, 8, 128)},
    ),
}  # fmt: skip
REFUSED = {
    "a sparse indexer": DEEPSEEK | {"model_type": "deepseek_v32", "index_topk": 2048},
    "Mamba layers": {"model_type": "nemotron_h", "mamba_num_heads": 128, "ssm_state_size": 128},
    "softcapping of the attention scores": {"model_type": "gemma2"},
    "no class for its text alone": {"model_type": "qwen3_vl_moe", "text_config": {"model_type": "qwen3_vl_moe_text"}},
}
