"""This module reads TRL's config, or plain `TrainingArguments`, as the settings of a recipe."""

import dataclasses
import enum
import math
from typing import Any

from finetune.config.foreign import table
from finetune.config.foreign.rules import EXACT_ADAMW, looked_up

# These arguments have our name and our meaning.
_SAME = """
    output_dir learning_rate num_train_epochs max_steps weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm
    seed per_device_train_batch_size gradient_accumulation_steps bf16 save_total_limit load_best_model_at_end report_to
    disable_tqdm resume_from_checkpoint
"""
_OF_DPO = ("beta", "loss_type", "loss_weights", "label_smoothing")
_FOR_THE_TRAINER = ("use_cpu", "eval_on_start", "logging_first_step", "metric_for_best_model", "full_determinism")
# This module or the trainers read these in a way of their own.
_READ = """
    warmup_steps warmup_ratio lr_scheduler_type lr_scheduler_kwargs optim logging_steps logging_strategy save_steps
    save_strategy eval_steps eval_strategy run_name greater_is_better max_length packing dataset_text_field
    completion_only_loss assistant_only_loss model_init_kwargs eos_token
"""
# These change only how TRL or the stock Trainer do their work, beside those that the table has.
_HARMLESS = """
    pad_token shuffle_dataset truncation_mode packing_strategy precompute_ref_log_probs precompute_ref_batch_size
    use_cache overwrite_output_dir trust_remote_code data_seed
"""
_SCHEDULES = ("cosine", "linear", "constant", "constant_with_warmup", "cosine_with_min_lr")
_PLAIN_LOSSES = ("nll", "chunked_nll")
_TRL_MAX_LENGTH = 1024


class Arguments:
    """A script's `args`. `problems` gathers a sentence for everything that cannot work."""

    def __init__(self, args: Any, is_dpo: bool) -> None:
        self.args = args
        self.is_dpo = is_dpo
        self.problems: list[str] = []
        self._check_others()

    def get(self, name: str, default: Any = None) -> Any:
        value = getattr(self.args, name, default)
        return value.value if isinstance(value, enum.Enum) else value

    def _check_others(self) -> None:
        """Refuse each argument that the script has changed, and that would not have its effect here."""
        args = self.args
        usual = type(args)(output_dir=args.output_dir, use_cpu=args.use_cpu, bf16=args.bf16, report_to=args.report_to)
        known = {*_SAME.split(), *_READ.split(), *_HARMLESS.split(), *_FOR_THE_TRAINER, *_OF_DPO}
        for field in dataclasses.fields(args):
            name = field.name
            is_changed = field.init and getattr(args, name) != getattr(usual, name)
            if is_changed and name not in known and not looked_up(table.NOT_NEEDED, name):
                difference = looked_up(table.DIFFERS, name) or "It has no counterpart here"
                self.problems.append(f"args.{name} is set. {difference}. Remove it.")
        if self.get("optim") not in EXACT_ADAMW:
            self.problems.append(f"args.optim is {self.get('optim')}, and the optimizer here is AdamW. Remove it.")
        if not self.is_dpo and self.get("loss_type") not in (None, *_PLAIN_LOSSES):
            self.problems.append(f"args.loss_type is {self.get('loss_type')}. Remove it, for the cross-entropy.")
        if self.get("lr_scheduler_type") not in _SCHEDULES:
            self.problems.append(f"args.lr_scheduler_type must be one of {', '.join(_SCHEDULES)}.")
        if set(self.get("lr_scheduler_kwargs") or ()) - {"min_lr", "min_lr_rate"}:
            self.problems.append("args.lr_scheduler_kwargs may have only min_lr or min_lr_rate.")
        if set(self.get("model_init_kwargs") or ()) - {"dtype", "torch_dtype", "revision", "attn_implementation"}:
            self.problems.append("args.model_init_kwargs may have only dtype, revision and attn_implementation.")

    @property
    def max_length(self) -> int | None:
        length: int | None = self.get("max_length", _TRL_MAX_LENGTH)
        return length

    def _schedule(self) -> dict[str, Any]:
        kind = self.get("lr_scheduler_type")
        if kind == "constant":  # The stock schedule of this name has no warm-up.
            return {"lr_scheduler_type": kind}
        warmup = self.get("warmup_steps") or self.get("warmup_ratio") or 0
        floor = self.get("lr_scheduler_kwargs") or {}
        return {
            "lr_scheduler_type": kind.removesuffix("_with_min_lr"),
            "warmup_ratio" if warmup < 1 else "warmup_steps": warmup,
            "min_lr_ratio": floor.get("min_lr_rate") or floor.get("min_lr", 0) / (self.get("learning_rate") or 1),
        }

    def _every(self, what: str, steps_per_epoch: int) -> int:
        """Return the steps between two logs, saves or validations, or 0 for never. `what` begins their arguments."""
        strategy = self.get(f"{what}_strategy")
        if strategy != "steps":
            return 0 if strategy == "no" else steps_per_epoch
        interval = self.get(f"{what}_steps")
        max_steps = self.get("max_steps")
        steps = max_steps if max_steps > 0 else math.ceil(self.get("num_train_epochs") * steps_per_epoch)
        return math.ceil(interval * steps if interval < 1 else interval)

    def settings(self, rows: int, ranks: int, validates: bool) -> dict[str, Any]:
        """Return the settings of a recipe, for training data of so many rows."""
        settings = {name: self.get(name) for name in _SAME.split()} | self._schedule()
        batch = settings["per_device_train_batch_size"] * settings["gradient_accumulation_steps"] * ranks
        steps_per_epoch = math.ceil(rows / batch)
        settings["logging_steps"] = self._every("logging", steps_per_epoch) or steps_per_epoch
        settings["save_steps"] = self._every("save", steps_per_epoch)
        settings["eval_steps"] = self._every("eval", steps_per_epoch) or None if validates else None
        settings["run_name"] = self.get("run_name")
        settings["trainer_args"] = {name: self.get(name) for name in _FOR_THE_TRAINER if self.get(name)}
        if self.get("metric_for_best_model"):
            settings["trainer_args"]["greater_is_better"] = bool(self.get("greater_is_better"))
        if self.is_dpo:
            settings |= {name: self.get(name) for name in _OF_DPO if self.get(name)} | {"objective": "dpo"}
        return settings
