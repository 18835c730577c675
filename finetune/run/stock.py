"""This module holds all that depends on the stock Trainer of transformers.

Tables say which of the stock methods and arguments work here, and what to use in place of the others. The rest of the
module builds `trainer.args` as callbacks expect it.
"""

import contextlib
import io
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import transformers

from finetune.engine.recompute import MemoryPlan
from finetune.run.run import Run
from finetune.support.errors import UserError, first_line

# With WANDB_MODE=offline, every rank would announce that mode on this import.
with contextlib.redirect_stdout(io.StringIO()):
    from transformers import Trainer


def _table(advice: dict[str, str]) -> dict[str, str]:
    """Return the advice for each single name. A key of `advice` is one or more names, with spaces between them."""
    return {name: text for names, text in advice.items() for name in names.split()}


_OBJECTIVE = "For a loss of your own, subclass finetune.Objective and pass it as objective="
_METRICS = "Validation gives the loss. For more, use a callback's on_evaluate, or run `finetune eval`"
_PRECISION = "Set bf16 in the recipe"
_BATCH = "The recipe's global_batch_size and seq_parallel_size decide this; trainer.state holds the resulting counts"

# These can be called, and an override is used wherever the stock Trainer would use it.
WORKING = frozenset(
    """
    train evaluate log training_step get_train_dataloader save_model save_state end
    create_optimizer create_scheduler create_optimizer_and_scheduler get_decay_parameter_names
    get_optimizer_cls_and_kwargs get_learning_rates get_optimizer_group get_num_trainable_parameters
    add_callback pop_callback remove_callback is_local_process_zero is_world_process_zero
    log_metrics metrics_format save_metrics create_accelerator_and_postprocess tokenizer
    """.split()  # noqa: SIM905 (easier to read)
)
# These can be called, but our loop does not use them, so an override is refused.
INFORMING = _table(
    {
        "get_cp_size get_sp_size get_tp_size get_total_train_batch_size": _BATCH,
        "store_flos": "The metrics give each step's mfu",
    }
)
# These are refused, both when called and when overridden.
REFUSED = _table(
    {
        "compute_loss compute_loss_context_manager loss_is_scaled_for_ga": _OBJECTIVE,
        "predict prediction_step prediction_loop evaluation_loop": _METRICS,
        "get_eval_dataloader get_test_dataloader": "Set tokenized_mds_validation, or pass shards to evaluate()",
        "autocast_smart_context_manager ipex_optimize_model torch_jit_model_eval": _PRECISION,
        "get_batch_samples set_initial_training_values num_examples num_tokens": _BATCH,
        "get_resumed_dataloader": "A resumed run finds its place in the data by itself",
        "floating_point_ops": "`finetune plan` counts FLOPs, and the metrics give each step's mfu",
        "hyperparameter_search call_model_init": "Run a grid with `finetune sweep`",
        "push_to_hub init_hf_repo": "Write the model with save_model, and upload it with `hf upload`",
        "create_model_card": "The export writes a model card",
        "compare_trainer_and_checkpoint_args": "A resume with other settings is refused by itself",
        "propagate_args_to_deepspeed": "The words of fsdp choose sharding and offload",
    }
)
WORKING_ARGUMENTS = frozenset({"callbacks", "optimizer_cls_and_kwargs"})
REFUSED_ARGUMENTS = _table(
    {
        "model model_init": "Set model_name_or_path in the recipe; trainer.model is then the sharded model",
        "args": "Give a recipe: Trainer(load_recipe(learning_rate=...)), or use finetune.SFTTrainer",
        "train_dataset data_collator": "Set data or tokenized_mds_train in the recipe, or use finetune.SFTTrainer",
        "peft_config": "Set lora_r in the recipe, or use finetune.SFTTrainer",
        "eval_dataset": "Set tokenized_mds_validation",
        "processing_class tokenizer": "Set tokenizer_name",
        "compute_loss_func": _OBJECTIVE,
        "compute_metrics preprocess_logits_for_metrics": _METRICS,
        "optimizers": "The model does not exist yet. Override create_optimizer, or pass optimizer_cls_and_kwargs",
    }
)
_IGNORED_ATTRIBUTES = (
    "compute_loss_func",
    "compute_metrics",
    "preprocess_logits_for_metrics",
    "model_init",
    "train_dataset",
)


class StockTrainer(Trainer):
    """The stock Trainer, in which each method in `REFUSED` raises an error with advice."""

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """FSDP places the weights, and with offload they stay on the host. This is our one private override."""


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*_arguments: Any, **_options: Any) -> NoReturn:
        raise UserError(f"Trainer.{name} does not apply in long-finetune. {REFUSED[name]}.")

    return refuse


for _name in REFUSED:
    if callable(getattr(Trainer, _name, None)):
        setattr(StockTrainer, _name, _refusal(_name))


def refuse_arguments(given: dict[str, Any]) -> None:
    """Refuse the stock constructor's arguments that do not apply here, unless they have their default values."""
    for name, value in given.items():
        if name not in REFUSED_ARGUMENTS:
            raise UserError(f"Trainer takes no argument '{name}'. Settings go in the recipe: load_recipe({name}=...).")
        if value is not None and value != (None, None):  # These two are the stock defaults.
            raise UserError(f"Trainer's argument '{name}' does not apply in long-finetune. {REFUSED_ARGUMENTS[name]}.")


def refuse_overrides(trainer: Any) -> None:
    """Refuse whatever a subclass or an assignment has replaced, and our loop would never use."""
    subclasses = [kind for kind in type(trainer).__mro__ if kind not in StockTrainer.__mro__]
    namespaces = [vars(kind) for kind in subclasses if not kind.__module__.startswith("finetune.")]
    methods = {name for name in dir(Trainer) if not name.startswith("__") and callable(getattr(Trainer, name))}
    for name in sorted({*methods, *REFUSED} - WORKING):
        is_overridden = any(name in namespace for namespace in namespaces)
        is_assigned = name in methods and name in vars(trainer)
        if is_overridden or is_assigned:
            advice = (REFUSED | INFORMING).get(name, "Override one of the methods that docs/python.md lists")
            raise UserError(f"{type(trainer).__name__} overrides {name}, which long-finetune never calls. {advice}.")
    refuse_arguments({name: vars(trainer).get(name) for name in _IGNORED_ATTRIBUTES})
    refuse_arguments(
        {name: namespace[name] for namespace in namespaces for name in _IGNORED_ATTRIBUTES if name in namespace}
    )


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence transformers, which takes a process group of one for a launch gone wrong."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "OMP_NUM_THREADS")  # The number of threads is set afterwards.
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


# These decide the steps, which follow the recipe, so changing them on `trainer.args` would do nothing.
FIXED = (
    "learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm", "lr_scheduler_type",
    "max_steps", "num_train_epochs", "warmup_steps", "seed", "per_device_train_batch_size",
    "gradient_accumulation_steps", "output_dir", "bf16", "load_best_model_at_end",
)  # fmt: skip


# These go from the recipe to the stock arguments as they are.
_COPIED = (
    "output_dir", "run_name", "seed", "learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon",
    "max_grad_norm", "lr_scheduler_type", "logging_steps", "save_total_limit", "dataloader_num_workers",
    "do_train", "resume_from_checkpoint",
)  # fmt: skip


def _of_schedule(run: Run) -> dict[str, float]:
    """Return the stock arguments that follow from the run's schedule."""
    periodic = run.recipe.eval_steps if run.recipe.do_eval is not False else None
    return {
        "max_steps": run.schedule.steps,
        "num_train_epochs": run.schedule.steps / run.order.steps_per_epoch,
        "warmup_steps": run.schedule.warmup,
        "eval_steps": periodic or run.schedule.steps,
    }


def training_arguments(run: Run, on_cpu: bool) -> Any:
    """Return the arguments that the stock constructor may see. `complete_arguments` adds those it would act on."""
    recipe = run.recipe
    best = {"metric_for_best_model": "loss"} if recipe.load_best_model_at_end else {}
    try:
        return transformers.TrainingArguments(
            **{key: getattr(recipe, key) for key in _COPIED},
            **{**best, **recipe.trainer_args, "use_cpu": on_cpu},
            **_of_schedule(run),
            save_strategy="steps" if recipe.save_steps else "no",
            save_steps=recipe.save_steps,
            eval_strategy="steps" if run.validation else "no",
            optim="adamw_torch_fused",
            report_to=[],
            disable_tqdm=True,
            log_on_each_node=False,
        )
    except ValueError as error:
        raise UserError(f"The Trainer refuses these settings: {first_line(error)}") from error


def complete_arguments(args: Any, run: Run, memory: MemoryPlan) -> dict[str, Any]:
    """Set what is true of the run, but would have made accelerate wrap the model, or the stock Trainer refuse it.

    Returns the arguments that must not be changed afterwards, with their values.
    """
    recipe = run.recipe
    per_device = recipe.per_device_train_batch_size or 1
    recomputes = set(memory.levels) != {"none"}
    values = {
        **_of_schedule(run),
        "resume_from_checkpoint": recipe.resume_from_checkpoint,
        "bf16": recipe.bf16,
        "fsdp": recipe.fsdp.split(),
        "torch_compile": recipe.torch_compile,
        "gradient_checkpointing": recomputes,
        "activation_checkpointing": recomputes,  # Newer versions of transformers use this name.
        "per_device_train_batch_size": per_device,
        "per_device_eval_batch_size": per_device,
        "gradient_accumulation_steps": math.ceil(run.layout.batch / run.layout.data / per_device),
        "lr_scheduler_kwargs": {"min_lr_rate": recipe.min_lr_ratio},
        "warmup_ratio": recipe.warmup_ratio,
        "load_best_model_at_end": recipe.load_best_model_at_end,
        "report_to": list(recipe.report_to),
        "disable_tqdm": recipe.disable_tqdm,
        "log_level": recipe.log_level,
        "ddp_timeout": int(recipe.ddp_timeout),
    }
    vars(args).update({key: value for key, value in values.items() if key in args.__dataclass_fields__})
    return {name: getattr(args, name) for name in FIXED}


def reporter_callbacks(names: list[str]) -> list[Any]:
    """Return the stock integrations' callback classes. wandb is left out, since `tracking.py` serves it."""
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


def advance_scheduler(scheduler: Any, steps: int) -> None:
    """Bring a new scheduler to a resumed step. Replaying it restores any scheduler, with no state to store."""
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau) or not hasattr(scheduler, "step"):
        raise UserError(
            f"create_scheduler gave {type(scheduler).__name__}, and it must set self.lr_scheduler to a scheduler that "
            "depends on the step alone. To react to the validation loss, use a callback's on_evaluate."
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*lr_scheduler\.step\(\)")  # that the optimizer has not stepped yet
        for _ in range(steps):
            scheduler.step()
