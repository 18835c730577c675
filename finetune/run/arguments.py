"""`trainer.args`: the recipe, as the stock Trainer's callbacks and integrations expect to read it."""

import math
from typing import Any

import transformers

from finetune.run.run import Job
from finetune.support.errors import UserError, first_line

# They decide the steps, which follow the recipe, so changing them on `trainer.args` would do nothing.
FIXED = (
    "learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm", "lr_scheduler_type",
    "max_steps", "num_train_epochs", "warmup_steps", "seed", "per_device_train_batch_size",
    "gradient_accumulation_steps", "output_dir", "bf16", "load_best_model_at_end",
)  # fmt: skip
_COPIED = (
    "output_dir", "run_name", "seed", "learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon",
    "max_grad_norm", "lr_scheduler_type", "logging_steps", "save_total_limit", "dataloader_num_workers",
    "do_train", "resume_from_checkpoint",
)  # fmt: skip


def training_arguments(job: Job, on_cpu: bool) -> Any:
    """The arguments that the stock constructor may see. `complete_arguments` adds those that it would act on."""
    recipe = job.recipe
    periodic = recipe.eval_steps if recipe.do_eval is not False else None
    best = {"metric_for_best_model": "loss"} if recipe.load_best_model_at_end else {}
    try:
        return transformers.TrainingArguments(
            **{key: getattr(recipe, key) for key in _COPIED},
            **{**best, **recipe.trainer_args, "use_cpu": on_cpu},
            max_steps=job.schedule.steps,
            num_train_epochs=job.schedule.steps / job.order.steps_per_epoch,
            warmup_steps=job.schedule.warmup,
            save_strategy="steps" if recipe.save_steps else "no",
            save_steps=recipe.save_steps,
            eval_strategy="steps" if job.validation else "no",
            eval_steps=periodic or job.schedule.steps,
            optim="adamw_torch_fused",
            report_to=[],
            disable_tqdm=True,
            log_on_each_node=False,
        )
    except ValueError as error:
        raise UserError(f"The Trainer refuses these settings: {first_line(error)}") from error


def complete_arguments(args: Any, job: Job, recomputes: bool) -> None:
    """Set what is true of the run, but would have made accelerate wrap the model, or the stock Trainer refuse it."""
    recipe, per_device = job.recipe, job.recipe.per_device_train_batch_size or 1
    values = {
        "bf16": recipe.bf16,
        "fsdp": recipe.fsdp.split(),
        "torch_compile": recipe.torch_compile,
        "gradient_checkpointing": recomputes,
        "activation_checkpointing": recomputes,  # its name in newer versions
        "per_device_train_batch_size": per_device,
        "per_device_eval_batch_size": per_device,
        "gradient_accumulation_steps": math.ceil(job.layout.batch / job.layout.data / per_device),
        "lr_scheduler_kwargs": {"min_lr_rate": recipe.min_lr_ratio},
        "warmup_ratio": recipe.warmup_ratio,
        "load_best_model_at_end": recipe.load_best_model_at_end,
        "report_to": list(recipe.report_to),
        "disable_tqdm": recipe.disable_tqdm,
        "log_level": recipe.log_level,
        "ddp_timeout": int(recipe.ddp_timeout),
    }
    vars(args).update({key: value for key, value in values.items() if key in args.__dataclass_fields__})


def reporter_callbacks(names: list[str]) -> list[Any]:
    """The stock integrations' callback classes. wandb is left out, since `callbacks/tracking.py` serves it."""
    from transformers.integrations import get_reporting_integration_callbacks

    return list(get_reporting_integration_callbacks([name for name in names if name != "wandb"]))


def check_reporters(names: list[str]) -> None:
    """Refuse an integration that is unknown or not installed."""
    for name in names:
        try:
            if name == "all":
                raise ValueError("name each integration")
            for callback in reporter_callbacks([name]):
                callback()
        except (ValueError, RuntimeError, ImportError) as error:
            raise UserError(f"report_to cannot use '{name}': {first_line(error)}") from error
