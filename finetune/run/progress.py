"""Shows a run to the user: first a summary, and then a progress bar or plain lines."""

import shutil
import sys
import time
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback

from finetune.config.recipe import describe_choices
from finetune.data.steps import estimate_work, token_saving
from finetune.engine.fitting import describe_chunks
from finetune.learner.learner import Learner
from finetune.learner.objectives.choice import BUILT_IN, objective_settings
from finetune.run.folder import STEP_METRICS
from finetune.run.run import Run
from finetune.support.console import counted, describe_mixture, duration, log, size, table
from finetune.support.devices import device_name
from finetune.support.secrets import redact

_BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
_BAR_COLUMNS = 52  # These columns are left for the bar, the counts and the times.
_LEAST_FIGURE_COLUMNS = 13  # Even a narrow terminal shows the loss.
_NOTABLE_SAVING = 1.005  # A smaller saving would be printed as 1.00x.
_FIGURES = {
    "loss": "loss {:.4f}",
    "grad_norm": "grad_norm {:.3g}",
    "learning_rate": "lr {:.3g}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "mfu": "mfu {:.0%}",
}


def _describe_sharing(run: Run, saving: float) -> str:
    if run.layout.ring > 1:
        return "not shared under a ring: each document computes its own"
    if not run.recipe.share_prefixes:
        return "not shared (share_prefixes is false)"
    shared = sum(int(dataset.index.shared.sum()) for dataset in run.train)
    tokens = sum(int(dataset.index.length.sum()) for dataset in run.train)
    is_ungrouped = run.recipe.prefix_group_size == 1 and run.layout.batch < sum(run.order.counts)
    if saving >= _NOTABLE_SAVING:
        text = f"about {saving:.2f}x fewer tokens computed"
    else:
        text = "next to none shared within a step"
    if is_ungrouped and shared > tokens / 2:
        text += "; prefix_group_size above 1 would save more"
    return text


def _describe_model(run: Run) -> str:
    whole = f"{run.recipe.model_name_or_path}, {run.shape.parameters / 1e6:,.4g}M parameters"
    if not run.spec.adapter:
        return whole
    kind = "an activated LoRA" if run.spec.marker else "a LoRA"
    return f"{whole}, of which {kind} trains {run.shape.trained_parameters / 1e6:,.3g}M"


def _describe_layout(run: Run, learner: Learner) -> str:
    text = f"{run.layout}, offloaded" if run.recipe.offloads else str(run.layout)
    text += f"; on {device_name(learner.world.device)}"
    if run.layout.sequence < run.recipe.seq_parallel_size:
        text += f" (seq_parallel_size {run.recipe.seq_parallel_size} needs more ranks)"
    return text


def _describe_held_out(run: Run) -> str:
    if not run.packed:
        return ""
    held_out = run.packed.manifest["validation"]
    if held_out:
        return f"{counted(held_out['rows'], run.row_noun)}, by whole documents"
    if run.packed.manifest["settings"]["validation_fraction"] is None:
        return "nothing, since the data has too few examples or documents to spare any"
    return "nothing"


def _describe_objective(run: Run) -> str:
    """Name the objective and its settings. A default shows with its real value, and a zero is left out."""
    settings = redact(objective_settings(run.recipe))
    for key in ("beta", "loss_type"):
        if run.recipe.objective_name in BUILT_IN and getattr(run.objective, key, None):
            settings[key] = getattr(run.objective, key)
    if not settings.get("label_smoothing"):
        settings.pop("label_smoothing", None)
    if run.recipe.scorer:  # Fresh replies are never clipped.
        del settings["epsilon"], settings["loss_type"]
        settings["scorer"] = run.recipe.scorer
    texts = {
        key: " ".join(map(str, each)) if isinstance(each, list | tuple) else each for key, each in settings.items()
    }
    return ", ".join([run.recipe.objective_name, *(f"{key} {text}" for key, text in texts.items())])


def summarise(run: Run, learner: Learner) -> str:
    """Return the banner that opens a run's log."""
    recipe = run.recipe
    schedule = run.schedule
    work = estimate_work(run.train, run.order, learner.planner, schedule.steps)
    target_share = run.per_epoch("targets").sum() / run.per_epoch("tokens").sum()
    epochs = schedule.steps / run.order.steps_per_epoch
    lines = {
        "Model": _describe_model(run),
        "Data": f"{counted(sum(run.order.counts), run.row_noun)} per epoch; "
        f"longest document {run.longest_document:,} tokens",
        "Held out": _describe_held_out(run),
        "Targets": f"{target_share:.2%} of tokens",
        "Batch": f"{run.step_holds} per step",
        "Steps": f"{schedule.steps:,} ({counted(epochs, 'epoch')}), {schedule.warmup:,} of warm-up",
        "Layout": _describe_layout(run, learner),
        "Kernel": learner.kernel_description,
        "Memory": f"level {learner.memory}; up to {run.planner.max_tokens:,} tokens per micro-batch; "
        f"about {size(learner.expected_peak)} per rank",
        "Chunks": describe_chunks(run.shape, learner.memory, work),
        "Prefixes": _describe_sharing(run, token_saving(work)),
        "Output": recipe.output_dir,
    }
    if recipe.objective_name != "sft":
        lines["Objective"] = _describe_objective(run)
    rows = [(name, text) for name, text in lines.items() if text]
    chosen = [("Chosen", text) for text in describe_choices(recipe)]
    return table([*rows[:2], *describe_mixture(run.mixture), *rows[2:], *chosen])


def _describe_step(logs: dict[str, Any]) -> str:
    """Return a step's figures, two spaces apart. The objective's metrics come directly after the loss."""
    loss, *others = [form.format(logs[key]) for key, form in _FIGURES.items() if key in logs]
    of_objective = [
        f"{key} {value:.3g}" for key, value in logs.items() if key not in STEP_METRICS and isinstance(value, float)
    ]
    return "  ".join([loss, *of_objective, *others])


def _fit_beside_bar(figures: str) -> str:
    """Return as many whole figures as the terminal has room for."""
    room = max(_LEAST_FIGURE_COLUMNS, shutil.get_terminal_size().columns - _BAR_COLUMNS)
    visible = f"{figures}  "[: room + 2]
    return visible.rpartition("  ")[0]


class Progress(TrainerCallback):
    """Shows a progress bar on a terminal. Elsewhere, or if `plain` is set, each logged step gets a line."""

    def __init__(self, plain: bool) -> None:
        self.plain = plain or not sys.stderr.isatty()
        self.bar: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._start_time = time.time()
        self._start_step = state.global_step
        if state.is_world_process_zero and not self.plain:
            self.bar = tqdm(total=state.max_steps, initial=state.global_step, bar_format=_BAR, dynamic_ncols=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.bar is not None:
            self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        head = f"step {state.global_step}/{state.max_steps}" if state.max_steps else f"step {state.global_step}"
        is_validation = any(key.endswith("_target_tokens") for key in logs)  # Its keys may have any prefix.
        if is_validation:
            shown = [key for key, value in logs.items() if isinstance(value, float) and key != "epoch"]
            log.info("  ".join([head, *(f"{key} {logs[key]:.4f}" for key in shown)]))
        elif "loss" in logs:
            seconds_per_step = (time.time() - self._start_time) / max(1, state.global_step - self._start_step)
            seconds_left = seconds_per_step * (state.max_steps - state.global_step)
            figures = _describe_step(logs)
            if self.bar is not None:
                self.bar.set_postfix_str(_fit_beside_bar(figures))
            write = log.info if self.plain else log.debug
            write(f"{head}  {figures}  ETA {duration(seconds_left)}")

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.bar is not None:
            self.bar.close()
