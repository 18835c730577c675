"""This module words a bad key or value as a sentence with a way forward, in place of the validator's own text."""

from collections.abc import Iterable

from pydantic import ValidationError

from finetune.config.foreign.table import by_key
from finetune.config.values import TRAINER_ARGS
from finetune.support.errors import nearest

# For each type of pydantic's errors, this says what the setting needs. The braces are filled from the error.
_NEEDS = {
    "int_parsing int_from_float int_type": "it needs a whole number",
    "float_parsing float_type finite_number": "it needs a number",
    "bool_parsing bool_type": "it needs true or false",
    "string_type": "it needs one word or text",
    "string_too_short": "it may not be empty",
    "list_type": "it needs a list",
    "dict_type": "it needs key=value pairs",
    "literal_error": "it needs {expected}",
    "greater_than_equal": "it must be at least {ge}",
    "greater_than": "it must be greater than {gt}",
    "less_than_equal": "it must be at most {le}",
    "less_than": "it must be less than {lt}",
}
_NEEDS_BY_TYPE = by_key(_NEEDS)
# Other trainers take more kinds of value for these keys.
_WAYS_FORWARD = {
    "optim": "Remove it, since the optimizer is AdamW unless a script gives the Trainer its own",
    "bf16": "With `data`, leaving it unset means bf16 where the GPU has it",
    "warmup_steps": "For a share of the steps, set warmup_ratio",
    "lr_scheduler_type": "For a floor, set min_lr_ratio",
}
# These keys belong to ProLong, the stock Trainer, TRL, axolotl and sweep files. Our nearest key would be bad advice for
# them. Keys that get the same advice are separated by spaces.
_ADVICE = {
    "single_seq subsplit_length": "Documents are always those that the shards' `indices` give.",
    "tokenized_mds_test do_predict": "Evaluate a model with `finetune eval`, or set tokenized_mds_validation.",
    "evaluation_strategy eval_strategy": "Set tokenized_mds_validation, and eval_steps for how often.",
    "save_strategy": "Set save_steps or save_minutes.",
    "overwrite_output_dir": "A run is never overwritten. To start afresh, choose a new output_dir.",
    "fp16": "Set bf16.",
    "model_name base_model": "Set model_name_or_path.",
    "use_peft adapter": "Set lora_r for a LoRA, and load_in_4bit as well for QLoRA.",
    "lora_target_linear lora_task_type": "Remove it. By default a LoRA is on all linear maps of a causal model.",
    "use_dora peft_use_dora": "DoRA is not supported. Remove it, for a plain LoRA.",
    "peft_use_rslora": "Set use_rslora.",
    "lora_model_dir": "Set init_from_adapter.",
    "load_in_8bit bnb_4bit_quant_type bnb_4bit_compute_dtype bnb_4bit_use_double_quant use_bnb_nested_quant "
    "bnb_4bit_quant_storage": "There is one way to quantize: load_in_4bit, which is NF4 in blocks of 64.",
    "dataset_name datasets dataset_text_field": "Set data, or make shards with `finetune pack`.",
    "max_seq_length sequence_len": "Nothing is truncated, unless max_length and too_long ask for that.",
    "packing sample_packing padding_free pad_to_sequence_len": "Remove it. Rows are packed, and never padded.",
    "assistant_only_loss completion_only_loss train_on_inputs": "`finetune pack` marks the answers as targets. To "
    "train on every token, set apply_instruct_masks false.",
    "val_set_size": "Set validation_fraction.",
    "attn_implementation flash_attention sdp_attention xformers_attention": "Remove it, or set attention_kernel.",
    "use_liger_kernel cut_cross_entropy chunked_cross_entropy": "Remove it. The loss is always taken in chunks.",
    "gradient_checkpointing_kwargs activation_offloading": "Remove it, or set memory_level.",
    "context_parallel_size sequence_parallel_degree": "Set seq_parallel_size.",
    "micro_batch_size": "Set global_batch_size for the step, and per_device_max_tokens for memory.",
    "num_epochs": "Set num_train_epochs.",
    "lr_scheduler": "Set lr_scheduler_type.",
    "optimizer": "Remove it. The optimizer is fused AdamW, unless a script gives the Trainer its own.",
    "dtype torch_dtype": "Set bf16 for the type to compute in, and export_dtype for that of the result.",
    "trust_remote_code": "Remove it. Code that comes with a model is never run.",
    "neftune_noise_alpha": "Remove it. Noise differs for each copy of a token, so no prefix could be shared.",
    "rl": "Set objective.",
    "max_completion_length": "Set max_new_tokens.",
    "reward_funcs": "Set scorer.",
    "use_vllm vllm_server_base_url": "Set server.",
    "config": "Give a recipe file as --recipe.",
    "peft_config": "Set lora_r, and any of the other keys that begin with lora_.",
    "push_to_hub hub_model_id": "Remove it. `finetune export` writes a folder to upload.",
    "tf32": "Remove it, and set bf16.",
    "evals_per_epoch": "Set eval_steps.",
    "saves_per_epoch": "Set save_steps or save_minutes.",
    "deepspeed fsdp_config": "The words of fsdp choose sharding and offload.",
    "use_auth_token token": "Run `hf auth login`, or export HF_TOKEN.",
    "grid overrides recipe": "It belongs in a sweep file, which `finetune sweep` runs.",
    " ".join(TRAINER_ARGS): "Put it in trainer_args.",
}
_FOREIGN = by_key(_ADVICE)


def no_such_setting(key: str, known: Iterable[str]) -> str:
    name = key.replace("-", "_")
    advice = f" {_FOREIGN[name]}" if name in _FOREIGN else nearest(name, known)
    return f"There is no setting '{key}'.{advice}"


def describe_problems(error: ValidationError) -> list[str]:
    """Return a sentence for each setting that has a bad value, or for each conflict between settings."""
    sentences: dict[str, str] = {}
    for item in error.errors():
        needs = _NEEDS_BY_TYPE.get(item["type"])
        problem = needs.format(**item.get("ctx", {})) if needs else item["msg"].removeprefix("Value error, ")
        key = str(item["loc"][0]) if item["loc"] else ""  # A conflict has no location.
        if key:
            problem = f"{key}: {problem}"
            if not isinstance(item["input"], dict):
                problem += f" (got {item['input']!r:.80})"
        if key in _WAYS_FORWARD:
            problem += f". {_WAYS_FORWARD[key]}"
        sentences.setdefault(key, f"Bad setting: {problem}.")
    return list(sentences.values())
