"""This table says what each key of another trainer means here. Keys that are treated alike are separated by spaces."""

from typing import Any


def by_key(groups: dict[str, Any]) -> dict[str, Any]:
    """Turn {"a b": value} into {"a": value, "b": value}."""
    return {key: value for keys, value in groups.items() for key in keys.split()}


AXOLOTL = "axolotl"
LLAMAFACTORY = "LlamaFactory"
TRL = "TRL"
# Any of these keys shows whose config a file is. The first trainer that has one is taken.
SIGNS = {
    AXOLOTL: ("base_model", "micro_batch_size", "sequence_len"),
    LLAMAFACTORY: ("stage", "finetuning_type", "cutoff_len", "lora_rank"),
    TRL: ("dataset_name", "datasets", "use_peft"),
}

# These keys have our name and our meaning.
_SAME_NAME = """
    model_name_or_path model_revision output_dir learning_rate num_train_epochs max_steps warmup_ratio weight_decay
    adam_beta1 adam_beta2 adam_epsilon max_grad_norm seed per_device_train_batch_size gradient_accumulation_steps
    save_total_limit load_best_model_at_end resume_from_checkpoint run_name wandb_project wandb_entity report_to
    disable_tqdm lora_r lora_alpha lora_target_parameters use_rslora load_in_4bit beta loss_type loss_weights
    label_smoothing tensor_parallel_size lora_dropout
"""
RENAMED: dict[str, str] = {key: key for key in _SAME_NAME.split()} | by_key({
    "base_model": "model_name_or_path",
    "base_model_config": "config_name",
    "tokenizer_config": "tokenizer_name",
    "revision_of_model": "model_revision",
    "overrides_of_model_config": "config_overrides",
    "num_epochs": "num_train_epochs",
    "micro_batch_size": "per_device_train_batch_size",
    "cosine_min_lr_ratio": "min_lr_ratio",
    "wandb_name": "run_name",
    "lora_rank": "lora_r",
    "lora_target lora_target_modules": "lora_target_modules",
    "additional_target lora_modules_to_save": "lora_modules_to_save",
    "peft_use_rslora": "use_rslora",
    "peft_layers_to_transform": "layers_to_transform",
    "lora_model_dir adapter_name_or_path": "init_from_adapter",
    "rl_beta dpo_beta pref_beta": "beta",
    "dpo_label_smoothing": "label_smoothing",
    "ref_model": "reference_name_or_path",
    "context_parallel_size sequence_parallel_degree": "seq_parallel_size",
    "dataset_name": "data",
    "dataset_train_split": "split",
    "dataset_text_field": "text_field",
    "mask_history": "last_turn_only",
    "chat_template_kwargs": "chat_template_kwargs",
})  # fmt: skip

# A key that matches one of these patterns changes only speed, memory or bookkeeping.
NOT_NEEDED: dict[str, str] = by_key({
    r"deepspeed fsdp\w* ddp\w* use_ray ray_\w+ resources_per_worker dp_\w+ local_rank":
        "The run chooses its own layout",
    r"gradient_checkpointing\w* disable_gradient_checkpointing activation_\w+ tiled_mlp\w* use_unsloth\w* "
    r"unsloth_\w+ \w*liger\w* \w*cross_entropy lora_\w+_kernel use_kernels experimental_\w+ torch_compile\w* tf32 "
    r"attn_implementation flash_att\w+ \w+_attention low_cpu_mem_usage gpu_memory_limit lora_on_cpu gc_steps":
        "The run chooses its own kernels and recomputation",
    r"eval_(sample_)?packing pad_to_\w+ padding_free remove_unused_columns (per_device_)?eval_batch_size":
        "Nothing is padded",
    r"dataset_prepared_path dataset_(num_proc|processes) preprocessing_\w+ dataloader_\w+ overwrite_cache "
    r"tokenized_path": "The run packs its data once, on all cores",
    r"model_type tokenizer_type tokenizer_use_fast use_fast_tokenizer lora_task_type eot_tokens strict do_train "
    r"do_eval": "It follows from the model and the data",
    r"wandb_(watch|log_model|mode|run_id) trackio_\w+ \w*otel_\w+ plot_loss logging_(dir|strategy|first_step) "
    r"log_level eval_(table_size|max_new_tokens) save_(safetensors|only_model) debug":
        "The run keeps its own logs and checkpoints",
})  # fmt: skip

# A key that matches one of these patterns has no counterpart. If it is on, the run differs in this way.
DIFFERS: dict[str, str] = by_key({
    r"neftune_noise_alpha": "No noise is added to the embeddings",
    "fp16 float16": "The run computes in bf16 on a GPU",
    "load_in_8bit": "The base stays in 16 bits. For less memory, set load_in_4bit",
    r"bnb_\w+ use_bnb_nested_quant double_quantization quantization_(type|method)": "4 bits are NF4, in blocks of 64",
    r"model_quantization_config\w*": "The model's weights are read as they are stored",
    r"(sample_|neat_)?packing\w* curriculum_sampling group_by_length":
        "A batch counts examples, in random order, and not packed rows. An epoch may have more and smaller steps",
    r"max_samples min_sample_len dataset_exact_deduplication": "Every record is trained on",
    r"(chat_)?template chat_template_(jinja|path) default_system\w*":
        "The model's own chat template is used. For another, set chat_template to a Jinja file",
    r"tokens add_(special_)?tokens resize_vocab eos_token": "No token is added. Set tokenizer_name to one that has it",
    "unfrozen_parameters": "All weights train. To train fewer, set lora_r",
    r"loss_watchdog_\w+": "The run stops by itself only at a loss that is not finite",
    r"early_stopping_\w+": "The run takes all its steps. load_best_model_at_end exports the best",
    r"evals_per_epoch eval(uation)?_strategy": "The run validates at its start and after each quarter. Set eval_steps",
    r"saves_per_epoch save_(strategy|first_step)": "The run saves every save_steps, and at its end",
    r"test_datasets eval_dataset dataset_test_split": "Pack that data, and set tokenized_mds_validation",
    r"dataset_config": "Name the files of that subset in data",
    "overwrite_output_dir": "A run is never overwritten, and the same command resumes it",
    r"push_to_hub hub_\w+ hf_\w+": "Nothing is uploaded. `finetune export` writes a folder to upload",
    "trust_remote_code": "Code that comes with a model is never run",
    "model_config": "To change the model's config, set config_overrides. Experts train with no balancing loss",
})  # fmt: skip

# A key that matches one of these patterns, and is on, asks for a method that there is not.
OTHER_METHODS: dict[str, str] = by_key({
    r"(process_)?reward_model": "a reward model",
    r"(kto_)?(un)?desirable_weight": "KTO",
    r"num_generations reward_funcs trl": "online reinforcement learning",
    r"(image|video|audio)_\w+ processor_type freeze_(vision_tower|multi_modal_projector)": "images, video or audio",
    r"diffusion\w*": "diffusion",
    r"(peft_)?use_dora": "DoRA",
    r"relora\w* lisa_\w+ use_(galore|badam|apollo|llama_pro) pissa_init peft_init_lora_weights":
        "another way to train few weights",
    "qat": "quantization-aware training",
    r"kd_\w+": "distillation from stored scores",
})  # fmt: skip

_OF_TRANSFORMERS = {
    "learning_rate": 5e-5,
    "num_train_epochs": 3,
    "lr_scheduler_type": "linear",
    "per_device_train_batch_size": 8,
    "warmup_ratio": 0,
    "validation_fraction": 0,
}
# Where a config is silent, its trainer would have taken these values, and our rules would choose others.
DEFAULTS: dict[str, dict[str, Any]] = {
    AXOLOTL: {"validation_fraction": 0},
    LLAMAFACTORY: _OF_TRANSFORMERS,
    TRL: _OF_TRANSFORMERS | {"learning_rate": 2e-5},
}
TRL_DPO_RATE = 1e-6
LORA_DEFAULTS: dict[str, dict[str, Any]] = {
    AXOLOTL: {"lora_r": 8},
    LLAMAFACTORY: {"lora_r": 8},
    TRL: {"lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "lora_target_modules": ["q_proj", "v_proj"]},
}


def trainer_of(source: dict[str, Any]) -> str | None:
    """Return the name of the trainer that a config is for, if one of its keys shows that."""
    return next((trainer for trainer, keys in SIGNS.items() if set(keys) & set(source)), None)
