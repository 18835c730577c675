"""Every difference between transformers 4.57 and 5 that is left, and our one override of a private Trainer method."""

import contextlib
import inspect
import io
import warnings
from collections.abc import Iterator
from typing import Any

import transformers

from finetune.errors import UserError, first_line
from finetune.training.job import Job

with contextlib.redirect_stdout(io.StringIO()):  # with WANDB_MODE=offline, every rank would announce that on import
    from transformers import Trainer


class StockTrainer(Trainer):
    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """FSDP places the weights, and with offload they stay on the host."""


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """It takes a process group of one for a launch gone wrong, and says so."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "OMP_NUM_THREADS")  # we set the threads ourselves, afterwards
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def training_arguments(job: Job, on_cpu: bool) -> Any:
    """What callbacks and integrations read. The steps themselves follow the recipe."""
    recipe = job.recipe
    shared = (
        "output_dir", "run_name", "seed", "learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon",
        "max_grad_norm", "lr_scheduler_type", "logging_steps", "save_total_limit", "dataloader_num_workers",
    )  # fmt: skip
    periodic = recipe.eval_steps if recipe.do_eval is not False else None
    try:
        return transformers.TrainingArguments(
            **{key: getattr(recipe, key) for key in shared},
            **{**recipe.trainer_args, "use_cpu": on_cpu},
            per_device_train_batch_size=1,
            max_steps=job.schedule.steps,
            warmup_steps=job.schedule.warmup,
            save_strategy="steps" if recipe.save_steps else "no",
            save_steps=recipe.save_steps,
            eval_strategy="steps" if job.validation else "no",
            eval_steps=periodic or job.schedule.steps,
            report_to=[name for name in recipe.report_to if name != "wandb"],
            disable_tqdm=True,
            log_on_each_node=False,
        )
    except ValueError as error:
        raise UserError(f"The Trainer refuses these settings: {first_line(error)}") from error


def check_reporters(names: list[str]) -> None:
    """An unknown or missing integration fails here, rather than inside the Trainer."""
    from transformers.integrations import get_reporting_integration_callbacks

    for name in names:
        try:
            if name == "all":
                raise ValueError("name each integration")
            for callback in get_reporting_integration_callbacks([name] * (name != "wandb")):
                callback()
        except (ValueError, RuntimeError, ImportError) as error:
            raise UserError(f"report_to cannot use '{name}': {first_line(error)}") from error


def cache_argument(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"
