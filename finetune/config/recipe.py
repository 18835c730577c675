"""`Recipe` is the one schema for recipe files and flags. `--help` and the settings page are generated from it."""

from typing import Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    PrivateAttr,
    field_validator,
    model_validator,
)

from finetune.config.data_flags import read_data_options
from finetune.config.mistakes import no_such_setting
from finetune.config.values import (
    SERVER_ADDRESS,
    TRAINER_ARGS,
    Layers,
    Mapping,
    Names,
    Numbers,
    Seconds,
    Words,
    as_list,
    choices_of,
    is_path,
    setting,
)
from finetune.support.limits import (
    ADAPTER_RANK,
    RANKS,
    REPLIES_PER_PROMPT,
    REPLY_TOKENS,
    ROWS_PER_EPOCH,
    STEPS,
    TURNS,
    USUAL_TURNS,
)
from finetune.support.secrets import HIDDEN, redact, remember_secrets_in

FSDP_WORDS = ("auto_wrap", "full_shard", "shard_grad_op", "hybrid_shard", "no_shard", "offload")
LORA_KEYS = (
    "lora_r",
    "lora_alpha",
    "lora_target_modules",
    "lora_target_parameters",
    "lora_modules_to_save",
    "use_rslora",
    "lora_dropout",
    "layers_to_transform",
    "alora_invocation_string",
)
# These keys decide the replies of an online run, and so belong to its identity.
SAMPLING_KEYS = ("scorer", "num_generations", "max_new_tokens", "tools", "max_turns")
_OF_STORED_ROLLOUTS = ("reward_field", "advantage_field", "min_reward", "make_pairs", "keep", "documents_for")
ALLOWANCES = ("off_policy", "long_documents", "untrained_turn_tokens")
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}

# These are the sections of `--help` and of the settings page.
MODEL = "Model"
ADAPTER = "Adapter"
DATA = "Data"
OBJECTIVE = "Objective"
ONLINE = "Online training (GRPO)"
BATCH = "Batch"
OPTIMIZER = "Optimizer and schedule"
LAYOUT = "Layout and memory"
SAVING = "Checkpoints"
LOGGING = "Validation and logging"


class Recipe(BaseModel):
    """Every setting of a run. A recipe is checked when it is built, and cannot be changed afterwards.

    Build one with `load_recipe`, which also reads files, accepts other spellings of keys, and reports mistakes as
    `UserError`. Calling the class itself reports them as pydantic's `ValidationError`.

    Args:
        **settings: Any of the fields, each of which has a default. `finetune train --help_all` describes them.

    Example:
        >>> recipe = load_recipe(model_name_or_path="Qwen/Qwen3-8B", lora_r=16, max_runtime="2h")
        >>> recipe.lora_r, recipe.max_runtime
        (16, 7200.0)
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )

    _reasons: dict[str, str] = PrivateAttr({})  # For each setting that a rule has chosen, this says why.

    model_name_or_path: str = setting(
        MODEL, "", "A Hub name, a folder with safetensors weights, an adapter or a run. Required.", path=True
    )
    model_revision: str | None = setting(MODEL, None, "The Hub branch, tag or commit of the model.")
    model_family: str | None = setting(MODEL, None, "Stop unless the model has this `model_type`, such as `llama`.")
    allow_untested_model: bool = setting(
        MODEL, False, "Take any other decoder, if a shrunken copy of it gets the stock model's gradient at start."
    )
    allow: Words = setting(
        MODEL,
        [],
        "What is refused unless it is meant: `off_policy` rollouts, `long_documents` past the model's positions, or "
        "`untrained_turn_tokens` under an adapter that cannot train them.",
    )
    config_name: str | None = setting(MODEL, None, "Where to find the config, if not with the model.", path=True)
    tokenizer_name: str | None = setting(MODEL, None, "Where to find the tokenizer, if not with the model.", path=True)
    chat_template: str | None = setting(
        MODEL,
        None,
        "The template to export: a Jinja file, or the dataset that it packed. Unset: that of the data.",
        path=True,
    )
    config_overrides: Mapping = setting(MODEL, {}, "Changes to the model's config: a mapping, or `rope_theta=8e6,...`.")
    bf16: bool = setting(MODEL, False, "Compute in bfloat16. Weights, optimizer state and reductions stay fp32.")

    lora_r: int | None = setting(
        ADAPTER, None, "Train a LoRA adapter of this rank. Unset: train all weights.", ge=1, le=ADAPTER_RANK
    )
    lora_alpha: float | None = setting(
        ADAPTER, None, "The adapter is scaled by this over its rank. Unset: twice the rank.", gt=0
    )
    lora_target_modules: Words = setting(
        ADAPTER, [], "Such as `q_proj`. Unset: all of the layers' linear maps, but for experts and shared keys."
    )
    lora_target_parameters: Words = setting(
        ADAPTER, [], "Fused experts to adapt as well: `experts.gate_up_proj experts.down_proj`."
    )
    lora_modules_to_save: Words = setting(
        ADAPTER, [], "Modules that train whole beside the adapter, such as `lm_head`."
    )
    use_rslora: bool = setting(ADAPTER, False, "Divide `lora_alpha` by the square root of the rank.")
    lora_dropout: float = setting(
        ADAPTER, 0.0, "The share of the adapter's inputs to drop. Every layout draws the same masks.", ge=0, lt=1
    )
    layers_to_transform: Layers = setting(
        ADAPTER, [], "Adapt only these layers, from 0, as `24-31`. No backward runs below the lowest. Unset: all."
    )
    alora_invocation_string: str | None = setting(
        ADAPTER,
        None,
        "The adapter acts only from this marker's last occurrence on. What comes before needs no backward.",
        min_length=1,
    )
    init_from_adapter: str | None = setting(
        ADAPTER, None, "Go on from this PEFT adapter, with its settings.", path=True
    )
    load_in_4bit: bool = setting(ADAPTER, False, "Hold the adapter's frozen base in NF4, as QLoRA does.")

    data: Names = setting(
        DATA,
        [],
        "Your own files, in any form that `finetune pack` reads. A batch then counts examples, and rules choose what "
        "you leave unset.",
        path=True,
    )
    data_options: Mapping = setting(DATA, {}, "Options of `finetune pack` for `data`. Each is also a key by itself.")
    tokenized_mds_train: Names = setting(
        DATA,
        [],
        "In place of `data`, folders or URLs of MDS shards. `PATH#2` repeats one; `PATH@0.7` gives it a share.",
        path=True,
    )
    mixture_unit: Literal["rows", "tokens", "targets"] = setting(
        DATA, "rows", "What the shares of `PATH@p` are of. With `targets`, of each step's loss."
    )
    apply_instruct_masks: bool | None = setting(
        DATA, None, "Train only on tokens that `mask` marks. Unset, it is on for each dataset that has a mask."
    )
    token_scaled_loss: bool = setting(
        DATA, True, "Divide by the step's number of targets. False averages within each row, then over rows."
    )
    seed: int = setting(DATA, 42, "Seeds the order of rows.", ge=0, lt=2**32)
    cache_dir: str | None = setting(
        DATA,
        None,
        "Holds packed `data`, row indexes, unpacked shards and downloaded shards. Unset: `$HF_HOME/long-finetune`.",
        path=True,
    )
    dataloader_num_workers: int = setting(
        DATA, 1, "Processes per rank that plan steps ahead of the model.", ge=0, le=64
    )

    objective: str = setting(
        OBJECTIVE,
        "sft",
        "What a step minimises: sft, selective, dpo, policy_gradient, distill, or your own as `module:name`.",
    )
    objective_args: Mapping = setting(OBJECTIVE, {}, "The arguments of an objective of your own.")
    teacher_name_or_path: str | None = setting(
        OBJECTIVE,
        None,
        "The teacher, with the same tokenizer. It implies `selective`. Unset in `distill`: the starting model.",
        path=True,
    )
    selection_scheme: Literal["token", "batch"] = setting(
        OBJECTIVE, "token", "Keep the step's targets of highest excess loss, or its documents of highest mean."
    )
    selection_ratio: float = setting(OBJECTIVE, 0.6, "The share that is kept, rounded up.", gt=0, le=1)
    reference_name_or_path: str | None = setting(
        OBJECTIVE, None, "DPO's reference. Unset: the starting model.", path=True
    )
    beta: float | None = setting(
        OBJECTIVE,
        None,
        "DPO's scale, 0.1 if unset. In `distill`, 0 is the forward KL, and 1 or unset the reverse.",
        ge=0,
    )
    loss_type: Words = setting(
        OBJECTIVE,
        [],
        "In `dpo`: sigmoid, sigmoid_norm, ipo, hinge, apo_zero, robust, sft. "
        "In `policy_gradient`: dapo, cispo, importance_sampling. Unset: the first.",
    )
    loss_weights: Numbers = setting(OBJECTIVE, [], "One for each of DPO's `loss_type`. Unset: all 1.")
    label_smoothing: float = setting(OBJECTIVE, 0.0, "The share of wrong pairs that `robust` assumes.", ge=0, lt=0.5)
    epsilon: float = setting(OBJECTIVE, 0.2, "`dapo` clips the ratio to the sampler at 1 minus this.", ge=0)
    epsilon_high: float | None = setting(
        OBJECTIVE,
        None,
        "`dapo` clips it at 1 plus this, and `cispo` at this itself. Unset: `epsilon`, or 5 for `cispo`.",
        gt=0,
    )
    temperature: float = setting(
        OBJECTIVE,
        1.0,
        "Divides the logits: both models' in `distill`, and in `policy_gradient` those of the sampler and the model.",
        gt=0,
    )

    scorer: str | None = setting(
        ONLINE,
        None,
        "`module:name` of a function(record, reply) that gives a reward. With it, `data` holds prompts, and each step "
        "samples its own replies. It implies `policy_gradient`.",
    )
    num_generations: int = setting(ONLINE, 8, "Replies to each prompt.", ge=2, le=REPLIES_PER_PROMPT)
    max_new_tokens: int = setting(ONLINE, 256, "The longest reply, or turn of an episode.", ge=1, le=REPLY_TOKENS)
    kl_coefficient: float = setting(ONLINE, 0.0, "The weight of the KL divergence from the starting model.", ge=0)
    tools: Words = setting(ONLINE, [], "`module:name` of each function that the model may call, or of a list of them.")
    max_turns: int = setting(ONLINE, USUAL_TURNS, "With `tools`, the most replies in an episode.", ge=1, le=TURNS)
    server: str | None = setting(
        ONLINE, None, "The address of a vLLM or SGLang server that samples from the adapter, in place of the ranks."
    )

    global_batch_size: int | None = setting(
        BATCH,
        None,
        "Rows per step, or examples with `data`. "
        "Unset on shards: `per_device_train_batch_size` times ranks / `seq_parallel_size`.",
        ge=1,
        le=ROWS_PER_EPOCH,
    )
    per_device_train_batch_size: int | None = setting(
        BATCH, None, "A factor of the batch; 1 if unset.", ge=1, le=ROWS_PER_EPOCH
    )
    prefix_group_size: int = setting(
        BATCH,
        1,
        "Deal rows that share a long prefix into one step, this many at a time. Above 1, it also keeps each "
        "conversation whole. Changes which rows meet.",
        ge=1,
    )
    num_train_epochs: float = setting(BATCH, 1.0, "Passes over the data.", gt=0, le=STEPS)
    max_steps: int = setting(BATCH, -1, "If positive, the number of steps, in place of `num_train_epochs`.", le=STEPS)

    learning_rate: float = setting(OPTIMIZER, 5e-5, "The peak learning rate.", ge=0)
    lr_scheduler_type: Literal["cosine", "linear", "constant", "constant_with_warmup", "warmup_stable_decay"] = setting(
        OPTIMIZER, "cosine", "The shape after warm-up. The two constant names mean the same, and both warm up."
    )
    warmup_ratio: float = setting(OPTIMIZER, 0.0, "The share of steps that warm up, rounded up.", ge=0, le=1)
    warmup_steps: int = setting(
        OPTIMIZER, 0, "If positive, the warm-up steps, in place of `warmup_ratio`.", ge=0, le=STEPS
    )
    decay_ratio: float = setting(
        OPTIMIZER, 0.1, "With `warmup_stable_decay`, the last share of the steps, which falls as a cosine.", ge=0, le=1
    )
    decay_steps: int = setting(OPTIMIZER, 0, "If positive, those steps, in place of `decay_ratio`.", ge=0)
    min_lr_ratio: float = setting(OPTIMIZER, 0.0, "The floor of the decay, as a share of the peak.", ge=0, le=1)
    adam_beta1: float = setting(OPTIMIZER, 0.9, "AdamW's first beta.", ge=0, lt=1)
    adam_beta2: float = setting(OPTIMIZER, 0.999, "AdamW's second beta.", ge=0, lt=1)
    adam_epsilon: float = setting(OPTIMIZER, 1e-8, "AdamW's epsilon.", gt=0)
    weight_decay: float = setting(OPTIMIZER, 0.0, "Not applied to norm weights or biases.", ge=0)
    max_grad_norm: float = setting(OPTIMIZER, 1.0, "Clip the gradient to this norm; 0 turns clipping off.", ge=0)

    seq_parallel_size: int = setting(LAYOUT, 1, "Ranks that share each row.", ge=1, le=RANKS)
    ring_size: int = setting(LAYOUT, 1, "Split `seq_parallel_size` into Ulysses times a ring of this size.", ge=1)
    fsdp: str = setting(
        LAYOUT,
        "",
        "`auto_wrap` or `full_shard` shards over all ranks; `hybrid_shard`, within each node; `shard_grad_op` also "
        "keeps gathered weights until backward. Add `offload` to keep state on the host. "
        "Empty or `no_shard`: replicas.",
    )
    tensor_parallel_size: int = setting(
        LAYOUT,
        1,
        "Ranks of one node that split attention and the MLP. With data and sequence, it gives all ranks.",
        ge=1,
        le=RANKS,
    )
    expert_parallel_size: int = setting(
        LAYOUT, 1, "Spread the experts over this many of the job's ranks, and send tokens to them.", ge=1, le=RANKS
    )
    per_device_max_tokens: int | None = setting(
        LAYOUT,
        None,
        "Computed tokens per micro-batch, over its sequence group. Unset: room for a row or a trace.",
        ge=1,
    )
    chunk_tokens: int | None = setting(
        LAYOUT,
        None,
        "The most tokens in flight on a sequence group; more run in chunks. Unset: a row only if it would not fit.",
        ge=1,
    )
    share_prefixes: bool = setting(LAYOUT, True, "Compute a prefix that a step's documents share only once.")
    memory_level: Literal["auto", "none", "light", "lean", "sparse", "offload"] = setting(
        LAYOUT, "auto", "How much to recompute, from fastest to smallest. `auto` takes the fastest mix that fits."
    )
    attention_kernel: Literal["auto", "flash3", "flash4", "cudnn", "flash2", "efficient", "cpu", "portable"] = setting(
        LAYOUT, "auto", "`auto` takes the first of these that suits the device and passes its self-check."
    )
    torch_compile: bool = setting(
        LAYOUT, False, "Compile each layer's token-wise work. It costs a minute or so at start."
    )
    cuda_empty_cache: bool = setting(LAYOUT, False, "Release the GPU's cached memory after each step.")
    ddp_timeout: Seconds = setting(LAYOUT, 1800.0, "How long ranks wait for each other, at start and in a step.", gt=0)
    trainer_args: Mapping = setting(LAYOUT, {}, f"Options for the stock Trainer. Allowed: {', '.join(TRAINER_ARGS)}.")

    output_dir: str = setting(SAVING, "", "The run folder. Required.", path=True)
    save_steps: int = setting(SAVING, 500, "Save every so many steps, and at the end. 0 turns both off.", ge=0)
    save_minutes: float | None = setting(SAVING, None, "Also save when this long has passed since the last save.", gt=0)
    save_total_limit: int | None = setting(SAVING, None, "Keep only this many checkpoints.", ge=1)
    async_save: bool = setting(SAVING, False, "Write checkpoints while training goes on, from a copy in host memory.")
    save_timeout: Seconds = setting(SAVING, 7200.0, "How long ranks wait for a save, a load or the export.", gt=0)
    resume_from_checkpoint: str | None = setting(
        SAVING,
        None,
        "Resume from this checkpoint. Unset or `true`: the newest whole one in `output_dir`, if any.",
        path=True,
    )
    init_from_checkpoint: str | None = setting(
        SAVING,
        None,
        "Start a new stage from this checkpoint's weights, at step 0 and at the start of the data.",
        path=True,
    )
    branch_from_checkpoint: str | None = setting(
        SAVING,
        None,
        "Go on from this checkpoint's state, step and place in the data, under another rate or length.",
        path=True,
    )
    init_optimizer_state: bool = setting(SAVING, False, "With `init_from_checkpoint`, take its optimizer state too.")
    max_runtime: Seconds | None = setting(
        SAVING, None, "Save and stop before this much time has passed, as `12h`.", gt=0
    )
    export_dtype: Literal["bfloat16", "float16", "float32"] | None = setting(
        SAVING, None, "The type of the final model. Unset: the source model's."
    )
    export_rounding: Literal["stochastic", "nearest"] = setting(
        SAVING, "stochastic", "How weights are rounded to 16 bits. `nearest` throws small updates away."
    )
    load_best_model_at_end: bool = setting(
        SAVING, False, "Save whenever the validation loss is the lowest so far, keep that checkpoint, and export it."
    )

    tokenized_mds_validation: Names = setting(LOGGING, [], "Folders or URLs of MDS shards for `eval_loss`.", path=True)
    do_eval: bool | None = setting(LOGGING, None, "True insists on validation data. False evaluates only at the end.")
    eval_steps: int | None = setting(LOGGING, None, "Evaluate every so many steps, as well as at the end.", ge=1)
    max_eval_rows: int | None = setting(
        LOGGING, None, "Evaluate on this many evenly spaced rows of each dataset.", ge=1
    )
    sample_prompts: Names = setting(
        LOGGING, [], "Questions, or files of records, to answer at each validation, into `samples.jsonl`.", path=True
    )
    sample_max_new_tokens: int = setting(LOGGING, 128, "The longest of those replies.", ge=1)
    do_train: bool = setting(LOGGING, True, "False only prints the model's loss on the validation data.")
    logging_steps: int = setting(
        LOGGING, 1, "Log every so many steps, and the last. A line describes its own step.", ge=1
    )
    log_level: Literal["debug", "info", "warning", "error", "critical", "passive"] = setting(
        LOGGING, "info", "How much to print; `passive` means `info`. The files in `logs/` get everything."
    )
    disable_tqdm: bool = setting(LOGGING, False, "Print plain lines in place of a progress bar.")
    profile_steps: int = setting(LOGGING, 0, "Trace this many steps, after the first, into `profile/`.", ge=0)
    report_to: Names = setting(LOGGING, [], "`wandb`, `none`, or another Trainer integration such as `tensorboard`.")
    run_name: str | None = setting(LOGGING, None, "The run's name in wandb. Unset: the name of `output_dir`.")
    wandb_project: str | None = setting(LOGGING, None, "Unset: the project of your wandb settings, or `long-finetune`.")
    wandb_entity: str | None = setting(LOGGING, None, "The wandb team or user.")
    wandb_group: str | None = setting(LOGGING, None, "The wandb group. A sweep sets it.")

    @model_validator(mode="before")
    @classmethod
    def _only_own_keys(cls, values: Any) -> Any:
        keys = values if isinstance(values, dict) else ()
        problems = [no_such_setting(key, cls.model_fields) for key in keys if key not in cls.model_fields]
        if problems:
            raise ValueError(" ".join([*problems, "load_recipe also takes other spellings, and the keys of `pack`."]))
        return values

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
        text = " ".join(map(str, value)) if isinstance(value, list) else str(value or "")
        text = text.lower()
        words = {"true": "full_shard", "false": ""}.get(text, text).split()
        unknown = [word for word in words if word not in FSDP_WORDS]
        if unknown:
            raise ValueError(f"'{unknown[0]}' is not one of {', '.join(FSDP_WORDS)}")
        if "no_shard" in words and {"full_shard", "shard_grad_op", "hybrid_shard"} & set(words):
            raise ValueError("no_shard contradicts the other words, which ask for sharding, so remove it or them")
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

    @field_validator("objective")
    @classmethod
    def _objective_in_one_spelling(cls, name: str) -> str:
        if ":" in name:  # In `module:name`, the case matters.
            return name.strip()
        return name.strip().lower().replace("-", "_")

    @field_validator("server")
    @classmethod
    def _an_address(cls, address: str | None) -> str | None:
        if address and not SERVER_ADDRESS.fullmatch(address):
            raise ValueError("it needs an address such as http://127.0.0.1:8000")
        return address

    @field_validator("loss_type")
    @classmethod
    def _lower_case(cls, names: list[str]) -> list[str]:
        return [name.lower() for name in names]

    @field_validator("allow")
    @classmethod
    def _known_exceptions(cls, names: list[str]) -> list[str]:
        names = [name.lower().replace("-", "_") for name in names]
        if unknown := set(names) - set(ALLOWANCES):
            raise ValueError(f"'{min(unknown)}' is not one of {', '.join(ALLOWANCES)}")
        return names

    @field_validator("objective_args")
    @classmethod
    def _with_secrets_remembered(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        if HIDDEN in repr(arguments):
            raise ValueError(f"a secret was stored as {HIDDEN}, so give --objective_args again with its real value")
        remember_secrets_in(arguments)
        return arguments

    @field_validator("data_options")
    @classmethod
    def _options_of_pack(cls, options: dict[str, Any]) -> dict[str, Any]:
        read_data_options(options)
        return options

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
        """Refuse settings that conflict, or that would silently do nothing."""
        if self.seq_parallel_size % self.ring_size:
            raise ValueError(f"ring_size {self.ring_size} must divide seq_parallel_size {self.seq_parallel_size}")
        if self.data and self.tokenized_mds_train:
            raise ValueError("data and tokenized_mds_train are two ways to give the training data, so remove one")
        if self.data_options and not self.data:
            raise ValueError(
                f"{next(iter(self.data_options))} is for reading `data`. With shards, it belongs to `finetune pack`"
            )
        self._check_validation_data()
        if self.init_optimizer_state and not self.init_from_checkpoint:
            raise ValueError("init_optimizer_state needs init_from_checkpoint")
        if self.load_best_model_at_end and not ((self.data or self.tokenized_mds_validation) and self.save_steps):
            raise ValueError("load_best_model_at_end needs tokenized_mds_validation, and save_steps above 0")
        if self.torch_compile and max(self.tensor_parallel_size, self.expert_parallel_size) > 1:
            raise ValueError("torch_compile cannot trace the exchanges of tensor or expert parallelism, so remove it")
        self._check_adapter()
        self._check_online()
        if self.lr_scheduler_type != "warmup_stable_decay":
            self._refuse_unused(("decay_ratio", "decay_steps"), needs="warmup_stable_decay")
        if not any("@" in dataset for dataset in self.tokenized_mds_train):
            self._refuse_unused(("mixture_unit",), needs="shares, as in PATH@0.7")
        if self.init_from_checkpoint and self.branch_from_checkpoint:
            raise ValueError("init_from_checkpoint and branch_from_checkpoint are two starts, so remove one")
        if self.ring_size > 1 and self.attention_kernel != "auto":
            raise ValueError("a ring always runs flash-attn's kernel, so leave attention_kernel at auto")
        return self

    def _check_validation_data(self) -> None:
        if self.data or self.tokenized_mds_validation:  # With `data`, resolving the run finds out.
            return
        asks_for_validation = {
            "do_eval is true": self.do_eval,
            "eval_steps is set": self.eval_steps,
            "do_train is false": not self.do_train,
        }
        for reason, applies in asks_for_validation.items():
            if applies:
                raise ValueError(
                    f"{reason}, but there is no validation data. Set tokenized_mds_validation, or remove that setting"
                )

    def _check_online(self) -> None:
        if not self.scorer:
            self._refuse_unused((*SAMPLING_KEYS, "kl_coefficient", "server"), needs="a scorer")
            return
        if self.objective_name != "policy_gradient":
            raise ValueError(f"a scorer trains by policy_gradient, and the objective is {self.objective_name}")
        if self.tokenized_mds_train or self.tokenized_mds_validation:
            raise ValueError("a scorer needs the records themselves, so give the prompts as data, and not as shards")
        for key in _OF_STORED_ROLLOUTS:
            if self.data_options.get(key) not in (None, False, []):
                raise ValueError(f"{key} does nothing with a scorer, which rates fresh replies, so remove it")
        if not self.tools:
            self._refuse_unused(("max_turns",), needs="tools")

    def _check_adapter(self) -> None:
        if self.load_in_4bit and not (self.lora_r or self.init_from_adapter):
            raise ValueError("weights in 4 bits cannot train, so load_in_4bit needs an adapter: set lora_r")
        for key in LORA_KEYS:
            if not getattr(self, key):
                continue
            if self.init_from_adapter and not self.lora_r:  # With the rank, opening the adapter compares them all.
                raise ValueError(f"init_from_adapter brings its own settings, so remove {key}")
            if not self.lora_r:
                raise ValueError(f"{key} does nothing without lora_r")

    def _refuse_unused(self, keys: tuple[str, ...], needs: str) -> None:
        """Refuse any of `keys` that is not at its default. `needs` names what these keys lack to have an effect."""
        for key in keys:
            if getattr(self, key) != Recipe.model_fields[key].default:
                raise ValueError(f"{key} does nothing without {needs}")

    def paths(self) -> list[str]:
        """List every value that may name a local file or folder.

        Returns:
            The values as they were given, in the order of the fields. Some of them may be Hub names, or text.

        Example:
            >>> load_recipe(model_name_or_path="Qwen/Qwen3-8B", output_dir="runs/mine").paths()
            ['Qwen/Qwen3-8B', 'runs/mine']
        """
        values = [getattr(self, key) for key, declared in Recipe.model_fields.items() if is_path(declared)]
        values.append(self.data_options.get("documents"))
        return [each for value in values for each in as_list(value)]

    def without_secrets(self) -> dict[str, Any]:
        """Give the settings as they may be shown and stored.

        Returns:
            Every setting by its key, with secrets such as the password in a URL hidden.

        Example:
            >>> load_recipe(lora_r=16).without_secrets()["lora_r"]
            16
        """
        return {key: redact(value, is_path(Recipe.model_fields[key])) for key, value in self.model_dump().items()}

    @property
    def objective_name(self) -> str:
        """The objective that the run uses. It is `objective`, unless that is `sft` and a teacher or a scorer is set.

        Example:
            >>> load_recipe(teacher_name_or_path="Qwen/Qwen3-32B").objective_name
            'selective'
        """
        if self.objective != "sft":
            return self.objective
        if self.teacher_name_or_path:
            return "selective"
        return "policy_gradient" if self.scorer else "sft"

    @property
    def other_models(self) -> dict[str, str]:
        """The keys that name a model for the objective, with their values. Keys that are unset are left out.

        Example:
            >>> load_recipe(objective="dpo", reference_name_or_path="models/sft").other_models
            {'reference_name_or_path': 'models/sft'}
        """
        names = {key: getattr(self, key) for key in ("teacher_name_or_path", "reference_name_or_path")}
        return {key: name for key, name in names.items() if name}

    @property
    def parent_checkpoint(self) -> str | None:
        """The checkpoint that this run starts from as a new stage or a branch, or None if it is neither.

        Example:
            >>> load_recipe(init_from_checkpoint="runs/first/checkpoint-500").parent_checkpoint
            'runs/first/checkpoint-500'
        """
        return self.init_from_checkpoint or self.branch_from_checkpoint

    @property
    def deterministic(self) -> bool:
        """Whether `trainer_args` asks for deterministic algorithms.

        Example:
            >>> load_recipe(trainer_args={"full_determinism": True}).deterministic
            True
        """
        return bool(self.trainer_args.get("full_determinism"))

    @property
    def best_metric(self) -> str | None:
        """The validation metric whose best checkpoint is kept, with the prefix `eval_`, or None if there is none.

        Example:
            >>> load_recipe(tokenized_mds_validation="data/validation", load_best_model_at_end=True).best_metric
            'eval_loss'
        """
        name = self.trainer_args.get("metric_for_best_model")
        if name:
            return f"eval_{name.removeprefix('eval_')}"
        return "eval_loss" if self.load_best_model_at_end else None

    @property
    def offloads(self) -> bool:
        """Whether weights, gradients and optimizer state are kept in host memory.

        Example:
            >>> load_recipe(fsdp="full_shard offload").offloads
            True
        """
        return "offload" in self.fsdp


def with_choice(recipe: Recipe, key: str, value: Any, reason: str) -> Recipe:
    """Return the recipe with a value that a rule has chosen, and with the reason for that value."""
    chosen = recipe.model_copy(update={key: value})
    chosen._reasons = recipe._reasons | {key: reason}
    return chosen


def describe_choices(recipe: Recipe) -> list[str]:
    return [f"{key} {str(getattr(recipe, key)).lower()}: {reason}" for key, reason in recipe._reasons.items()]
