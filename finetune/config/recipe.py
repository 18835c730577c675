"""The one schema for recipes and flags. `--help` and the settings page are generated from it."""

import re
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from finetune.limits import ADAPTER_RANK, RANKS, ROWS_PER_EPOCH, STEPS, parse_json

FSDP_WORDS = ("auto_wrap", "full_shard", "shard_grad_op", "hybrid_shard", "no_shard", "offload")
_LORA_KEYS = (
    "lora_r",
    "lora_alpha",
    "lora_target_modules",
    "lora_modules_to_save",
    "use_rslora",
    "alora_invocation_string",
)
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
# Options of the stock Trainer that cannot change a step, and that our loop honours.
TRAINER_ARGS = {
    "eval_delay": int,
    "eval_on_start": bool,
    "full_determinism": bool,
    "greater_is_better": bool,
    "logging_first_step": bool,
    "metric_for_best_model": str,
    "restore_callback_states_from_checkpoint": bool,
    "use_cpu": bool,
}


def parse_seconds(value: Any) -> Any:
    """Read 90, 90s, 45m, 12h, 2d, HH:MM:SS or D-HH:MM:SS."""
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", value.lower()):
        return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", value):
        return sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
    raise ValueError("write a time as 90s, 45m, 12h, 2d or HH:MM:SS")


def _as_list(value: Any) -> Any:
    if value in (None, ""):
        return []
    return [value] if isinstance(value, str) else value


def as_mapping(value: Any) -> Any:
    """Read a mapping, JSON text, or `key=value,key=value`."""
    if value is None or not isinstance(value, str):
        return value or {}
    if value.lstrip().startswith("{"):
        return parse_json(value)
    mapping = {}
    for pair in filter(None, value.split(",")):
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals:
            raise ValueError("write key=value,key=value or a JSON object")
        try:
            mapping[key] = parse_json(text.lower() if text in ("True", "False") else text)
        except ValueError:
            mapping[key] = text
    return mapping


Names = Annotated[list[str], BeforeValidator(_as_list)]
Words = Annotated[Names, AfterValidator(lambda names: [w for name in names for w in re.findall(r"[^\s,]+", name)])]
Mapping = Annotated[dict[str, Any], BeforeValidator(as_mapping)]
Seconds = Annotated[float, BeforeValidator(parse_seconds)]


def choices_of(annotation: Any) -> list[str]:
    """The words that a setting may be. Empty if it is not one of a few words."""
    kinds = (annotation, *get_args(annotation))
    return [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]


def _key(section: str, default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, json_schema_extra={"section": section}, **limits)


MODEL, ADAPTER, DATA, BATCH, OPTIMIZER = "Model", "Adapter", "Data", "Batch", "Optimizer and schedule"
SELECTION = "Selective learning"
LAYOUT, SAVING, LOGGING, IDLE = "Layout and memory", "Checkpoints", "Validation and logging", "Accepted, with no effect"


class Recipe(BaseModel):
    """Every setting of a run. Build one with `load_recipe`, which reports mistakes as `UserError`."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )

    model_name_or_path: str = _key(MODEL, "", "A Hub name, or a folder with safetensors weights. Required.")
    model_revision: str | None = _key(MODEL, None, "The Hub branch, tag or commit of the model.")
    model_family: str | None = _key(MODEL, None, "Stop unless the model has this `model_type`, such as `llama`.")
    allow_untested_model: bool = _key(
        MODEL, False, "Take any other decoder, if a shrunken copy of it gets the stock model's gradient at start."
    )
    config_name: str | None = _key(MODEL, None, "Where to find the config, if not with the model.")
    tokenizer_name: str | None = _key(MODEL, None, "Where to find the tokenizer, if not with the model.")
    chat_template: str | None = _key(
        MODEL, None, "The template to export: a Jinja file, or the dataset that it packed. Unset: that of the data."
    )
    config_overrides: Mapping = _key(MODEL, {}, "Changes to the model's config: a mapping, or `rope_theta=8e6,...`.")
    config_overrides_json: Mapping = _key(MODEL, {}, "The same as JSON text, applied after `config_overrides`.")
    bf16: bool = _key(MODEL, False, "Compute in bfloat16. Weights, optimizer state and reductions stay fp32.")

    lora_r: int | None = _key(
        ADAPTER, None, "Train a LoRA adapter of this rank. Unset: train all weights.", ge=1, le=ADAPTER_RANK
    )
    lora_alpha: float | None = _key(
        ADAPTER, None, "The adapter is scaled by this over its rank. Unset: twice the rank.", gt=0
    )
    lora_target_modules: Words = _key(
        ADAPTER, [], "Such as `q_proj`. Unset: all of the layers' linear maps, but for experts."
    )
    lora_modules_to_save: Words = _key(ADAPTER, [], "Modules that train whole beside the adapter, such as `lm_head`.")
    use_rslora: bool = _key(ADAPTER, False, "Divide `lora_alpha` by the square root of the rank.")
    alora_invocation_string: str | None = _key(
        ADAPTER,
        None,
        "The adapter acts only from this marker's last occurrence on. What comes before needs no backward.",
        min_length=1,
    )
    init_from_adapter: str | None = _key(ADAPTER, None, "Go on from this PEFT adapter, with its settings.")

    tokenized_mds_train: Names = _key(
        DATA, [], "Folders or URLs of MDS shards. `PATH#2` repeats one; `PATH@0.7` gives it a share. Required."
    )
    mixture_unit: Literal["rows", "tokens", "targets"] = _key(
        DATA, "rows", "What the shares of `PATH@p` are of. With `targets`, of each step's loss."
    )
    apply_instruct_masks: bool | None = _key(
        DATA, None, "Train only on tokens that `mask` marks. Unset, it is on for each dataset that has a mask."
    )
    token_scaled_loss: bool = _key(
        DATA, True, "Divide by the step's number of targets. False averages within each row, then over rows."
    )
    seed: int = _key(DATA, 42, "Seeds the order of rows.", ge=0, lt=2**32)
    cache_dir: str | None = _key(
        DATA, None, "Holds row indexes, unpacked shards and downloaded shards. Unset: `$HF_HOME/long-finetune`."
    )
    dataloader_num_workers: int = _key(DATA, 1, "Processes per rank that plan steps ahead of the model.", ge=0, le=64)

    teacher_name_or_path: str | None = _key(
        SELECTION, None, "Train only where the loss most exceeds this model's. It needs the same tokenizer."
    )
    selection_scheme: Literal["token", "batch"] = _key(
        SELECTION, "token", "Keep the step's targets of highest excess loss, or its documents of highest mean."
    )
    selection_ratio: float = _key(SELECTION, 0.6, "The share that is kept, rounded up.", gt=0, le=1)

    global_batch_size: int | None = _key(
        BATCH,
        None,
        "Rows per step. Unset: the next two multiplied, times ranks / `seq_parallel_size`.",
        ge=1,
        le=ROWS_PER_EPOCH,
    )
    per_device_train_batch_size: int | None = _key(
        BATCH, None, "A factor of the batch; 1 if unset.", ge=1, le=ROWS_PER_EPOCH
    )
    gradient_accumulation_steps: int | None = _key(
        BATCH, None, "A factor of the batch; 1 if unset.", ge=1, le=ROWS_PER_EPOCH
    )
    prefix_group_size: int = _key(
        BATCH,
        1,
        "Deal rows that share a long prefix into one step, this many at a time. Above 1, it also keeps each "
        "conversation whole. Changes which rows meet.",
        ge=1,
    )
    num_train_epochs: float = _key(BATCH, 1.0, "Passes over the data.", gt=0, le=STEPS)
    max_steps: int = _key(BATCH, -1, "If positive, the number of steps, in place of `num_train_epochs`.", le=STEPS)

    learning_rate: float = _key(OPTIMIZER, 5e-5, "The peak learning rate.", ge=0)
    lr_scheduler_type: Literal["cosine", "linear", "constant", "constant_with_warmup", "warmup_stable_decay"] = _key(
        OPTIMIZER, "cosine", "The shape after warm-up. The two constant names mean the same, and both warm up."
    )
    warmup_ratio: float = _key(OPTIMIZER, 0.0, "The share of steps that warm up, rounded up.", ge=0, le=1)
    warmup_steps: int = _key(
        OPTIMIZER, 0, "If positive, the warm-up steps, in place of `warmup_ratio`.", ge=0, le=STEPS
    )
    decay_ratio: float = _key(
        OPTIMIZER, 0.1, "With `warmup_stable_decay`, the last share of the steps, which falls as a cosine.", ge=0, le=1
    )
    decay_steps: int = _key(OPTIMIZER, 0, "If positive, those steps, in place of `decay_ratio`.", ge=0)
    min_lr_ratio: float = _key(OPTIMIZER, 0.0, "The floor of the decay, as a share of the peak.", ge=0, le=1)
    optim: Literal["adamw_torch", "adamw_torch_fused"] = _key(OPTIMIZER, "adamw_torch", "Both run fused AdamW.")
    adam_beta1: float = _key(OPTIMIZER, 0.9, "AdamW's first beta.", ge=0, lt=1)
    adam_beta2: float = _key(OPTIMIZER, 0.999, "AdamW's second beta.", ge=0, lt=1)
    adam_epsilon: float = _key(OPTIMIZER, 1e-8, "AdamW's epsilon.", gt=0)
    weight_decay: float = _key(OPTIMIZER, 0.0, "Not applied to norm weights or biases.", ge=0)
    max_grad_norm: float = _key(OPTIMIZER, 1.0, "Clip the gradient to this norm; 0 turns clipping off.", ge=0)

    seq_parallel_size: int = _key(LAYOUT, 1, "Ranks that share each row.", ge=1, le=RANKS)
    ring_size: int = _key(LAYOUT, 1, "Split `seq_parallel_size` into Ulysses times a ring of this size.", ge=1)
    fsdp: str = _key(
        LAYOUT,
        "",
        "`auto_wrap` or `full_shard` shards over all ranks; `hybrid_shard`, within each node; `shard_grad_op` also "
        "keeps gathered weights until backward. Add `offload` to keep state on the host. "
        "Empty or `no_shard`: replicas.",
    )
    per_device_max_tokens: int | None = _key(
        LAYOUT,
        None,
        "Computed tokens per micro-batch, over its sequence group. Unset: room for a row or a trace.",
        ge=1,
    )
    share_prefixes: bool = _key(LAYOUT, True, "Compute a prefix that a step's documents share only once.")
    gradient_checkpointing: bool = _key(LAYOUT, True, "Allow recomputation. False means `memory_level: none`.")
    memory_level: Literal["auto", "none", "light", "lean", "sparse", "offload"] = _key(
        LAYOUT, "auto", "How much to recompute, from fastest to smallest. `auto` takes the fastest mix that fits."
    )
    attention_kernel: Literal["auto", "flash3", "cudnn", "flash2", "cpu", "portable"] = _key(
        LAYOUT, "auto", "`auto` takes the first of these that suits the device and passes its self-check."
    )
    torch_compile: bool = _key(LAYOUT, False, "Compile each layer's token-wise work. It costs a minute or so at start.")
    cuda_empty_cache: bool = _key(LAYOUT, False, "Release the GPU's cached memory after each step.")
    ddp_timeout: Seconds = _key(LAYOUT, 1800.0, "How long ranks wait for each other, at start and in a step.", gt=0)
    trainer_args: Mapping = _key(LAYOUT, {}, f"Options for the stock Trainer. Allowed: {', '.join(TRAINER_ARGS)}.")

    output_dir: str = _key(SAVING, "", "The run folder. Required.")
    save_steps: int = _key(SAVING, 500, "Save every so many steps, and at the end. 0 turns both off.", ge=0)
    save_minutes: float | None = _key(SAVING, None, "Also save when this long has passed since the last save.", gt=0)
    save_total_limit: int | None = _key(SAVING, None, "Keep only this many checkpoints.", ge=1)
    async_save: bool = _key(SAVING, False, "Write checkpoints while training goes on, from a copy in host memory.")
    save_timeout: Seconds = _key(SAVING, 7200.0, "How long ranks wait for a save, a load or the export.", gt=0)
    resume_from_checkpoint: str | None = _key(
        SAVING, None, "Resume from this checkpoint. Unset or `true`: the newest whole one in `output_dir`, if any."
    )
    init_from_checkpoint: str | None = _key(
        SAVING, None, "Start a new stage from this checkpoint's weights, at step 0 and at the start of the data."
    )
    branch_from_checkpoint: str | None = _key(
        SAVING, None, "Go on from this checkpoint's state, step and place in the data, under another rate or length."
    )
    init_optimizer_state: bool = _key(SAVING, False, "With `init_from_checkpoint`, take its optimizer state too.")
    max_runtime: Seconds | None = _key(SAVING, None, "Save and stop before this much time has passed, as `12h`.", gt=0)
    export_dtype: Literal["bfloat16", "float16", "float32"] | None = _key(
        SAVING, None, "The type of the final model. Unset: the source model's."
    )
    export_rounding: Literal["stochastic", "nearest"] = _key(
        SAVING, "stochastic", "How weights are rounded to 16 bits. `nearest` throws small updates away."
    )
    load_best_model_at_end: bool = _key(
        SAVING, False, "Save whenever the validation loss is the lowest so far, keep that checkpoint, and export it."
    )

    tokenized_mds_validation: Names = _key(LOGGING, [], "Folders or URLs of MDS shards for `eval_loss`.")
    do_eval: bool | None = _key(LOGGING, None, "True insists on validation data. False evaluates only at the end.")
    eval_steps: int | None = _key(LOGGING, None, "Evaluate every so many steps, as well as at the end.", ge=1)
    max_eval_rows: int | None = _key(LOGGING, None, "Evaluate on this many evenly spaced rows of each dataset.", ge=1)
    do_train: bool = _key(LOGGING, True, "False only prints the model's loss on the validation data.")
    logging_steps: int = _key(LOGGING, 1, "Log every so many steps, and the last. A line describes its own step.", ge=1)
    log_level: Literal["debug", "info", "warning", "error", "critical", "passive"] = _key(
        LOGGING, "info", "How much to print; `passive` means `info`. The files in `logs/` get everything."
    )
    disable_tqdm: bool = _key(LOGGING, False, "Print plain lines in place of a progress bar.")
    profile_steps: int = _key(LOGGING, 0, "Trace this many steps, after the first, into `profile/`.", ge=0)
    report_to: Names = _key(LOGGING, [], "`wandb`, `none`, or another Trainer integration such as `tensorboard`.")
    run_name: str | None = _key(LOGGING, None, "The run's name in wandb. Unset: the name of `output_dir`.")
    wandb_project: str | None = _key(LOGGING, None, "Unset: the project of your wandb settings, or `long-finetune`.")
    wandb_entity: str | None = _key(LOGGING, None, "The wandb team or user.")
    wandb_group: str | None = _key(LOGGING, None, "The wandb group. A sweep sets it.")

    use_fast_tokenizer: bool = _key(IDLE, True, "Training reads token ids, and tokenizes nothing.")
    remove_unused_columns: bool = _key(IDLE, False, "Other columns are never decoded.")
    ddp_find_unused_parameters: bool = _key(IDLE, False, "Every parameter gets a gradient on every rank.")
    per_device_eval_batch_size: int | None = _key(IDLE, None, "`per_device_max_tokens` sizes validation too.", ge=1)

    @field_validator("*", mode="before")
    @classmethod
    def _no_bool_as_number(cls, value: Any, info: Any) -> Any:
        kind = str(cls.model_fields[info.field_name].annotation)
        if isinstance(value, bool) and ("int" in kind or "float" in kind):
            raise ValueError("it needs a number")
        return value

    @field_validator("*", mode="before")
    @classmethod
    def _choice_in_any_case(cls, value: Any, info: Any) -> Any:
        word = str(value).strip().lower()
        is_choice = isinstance(value, str) and word in choices_of(cls.model_fields[info.field_name].annotation)
        return word if is_choice else value

    @field_validator("fsdp", mode="before")
    @classmethod
    def _fsdp_words(cls, value: Any) -> str:
        text = (" ".join(map(str, value)) if isinstance(value, list) else str(value or "")).lower()
        words = {"true": "full_shard", "false": ""}.get(text, text).split()
        if unknown := [word for word in words if word not in FSDP_WORDS]:
            raise ValueError(f"'{unknown[0]}' is not one of {', '.join(FSDP_WORDS)}")
        if "no_shard" in words and {"full_shard", "shard_grad_op", "hybrid_shard"} & set(words):
            raise ValueError("no_shard contradicts the other words")
        return " ".join(words)

    @field_validator("resume_from_checkpoint", mode="before")
    @classmethod
    def _resume_is_automatic(cls, value: Any) -> Any:
        if str(value).lower() == "false":
            raise ValueError("a run always resumes; to start afresh, choose a new output_dir")
        return None if str(value).lower() in ("true", "") else value

    @field_validator("export_dtype", mode="before")
    @classmethod
    def _short_dtype(cls, value: Any) -> Any:
        return DTYPES.get(str(value).lower(), value)

    @field_validator("report_to")
    @classmethod
    def _reporters(cls, names: list[str]) -> list[str]:
        return [name for name in map(str.lower, names) if name != "none"]

    @field_validator("trainer_args")
    @classmethod
    def _harmless_trainer_args(cls, options: dict[str, Any]) -> dict[str, Any]:
        for name, value in options.items():
            if name in cls.model_fields:
                raise ValueError(f"'{name}' is a setting of its own: move it out of trainer_args")
            if name not in TRAINER_ARGS:
                raise ValueError(f"'{name}' would change the steps or do nothing. Allowed: {', '.join(TRAINER_ARGS)}")
            if not isinstance(value, TRAINER_ARGS[name]):
                raise ValueError(f"'{name}' needs a value of type {TRAINER_ARGS[name].__name__}")
        return options

    @model_validator(mode="after")
    def _consistent(self) -> "Recipe":
        if self.seq_parallel_size % self.ring_size:
            raise ValueError(f"ring_size {self.ring_size} must divide seq_parallel_size {self.seq_parallel_size}")
        if not self.gradient_checkpointing and self.memory_level not in ("auto", "none"):
            raise ValueError(f"memory_level {self.memory_level} recomputes, so it needs gradient_checkpointing true")
        if (self.do_eval or self.eval_steps or not self.do_train) and not self.tokenized_mds_validation:
            raise ValueError("do_eval, eval_steps and do_train false need data: set tokenized_mds_validation")
        if self.init_optimizer_state and not self.init_from_checkpoint:
            raise ValueError("init_optimizer_state needs init_from_checkpoint")
        if self.load_best_model_at_end and not (self.tokenized_mds_validation and self.save_steps):
            raise ValueError("load_best_model_at_end needs tokenized_mds_validation, and save_steps above 0")
        for key in (key for key in _LORA_KEYS if getattr(self, key)):
            if self.init_from_adapter:
                raise ValueError(f"init_from_adapter brings its own settings, so remove {key}")
            if not self.lora_r:
                raise ValueError(f"{key} does nothing without lora_r")
        for needs, keys, met in (
            ("teacher_name_or_path", ("selection_scheme", "selection_ratio"), self.teacher_name_or_path),
            ("warmup_stable_decay", ("decay_ratio", "decay_steps"), self.lr_scheduler_type == "warmup_stable_decay"),
            ("shares, as in PATH@0.7", ("mixture_unit",), "@" in "".join(self.tokenized_mds_train)),
        ):
            for key in keys:
                if not met and getattr(self, key) != Recipe.model_fields[key].default:
                    raise ValueError(f"{key} does nothing without {needs}")
        if self.teacher_name_or_path and not self.token_scaled_loss:
            raise ValueError("with a teacher the loss is the mean over the kept targets, so set token_scaled_loss true")
        if self.init_from_checkpoint and self.branch_from_checkpoint:
            raise ValueError("init_from_checkpoint and branch_from_checkpoint are two starts, so remove one")
        if self.ring_size > 1 and self.attention_kernel != "auto":
            raise ValueError("a ring always runs flash-attn's kernel, so leave attention_kernel at auto")
        return self

    @property
    def parent_checkpoint(self) -> str | None:
        return self.init_from_checkpoint or self.branch_from_checkpoint

    @property
    def deterministic(self) -> bool:
        return bool(self.trainer_args.get("full_determinism"))

    @property
    def best_metric(self) -> str | None:
        """The validation metric whose best checkpoint is kept, if any is."""
        name = self.trainer_args.get("metric_for_best_model") or ("loss" if self.load_best_model_at_end else None)
        return name and f"eval_{name.removeprefix('eval_')}"

    @property
    def offloads(self) -> bool:
        return "offload" in self.fsdp
