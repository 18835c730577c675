"""What the user sees: the start-up summary, then a progress bar or plain lines."""

import shutil
import sys
import time
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback

from finetune.data.steps import estimate_work, token_saving
from finetune.engine.fitting import describe_chunks
from finetune.run.assembly import Run
from finetune.run.folder import STEP_METRICS
from finetune.run.run import Job
from finetune.support.console import counted, describe_mixture, duration, log, size, table
from finetune.support.devices import device_name
from finetune.support.secrets import redact

_BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
_BAR_COLUMNS = 52  # left for the bar, the counts and the times
_FIGURES = {
    "loss": "loss {:.4f}",
    "grad_norm": "grad_norm {:.3g}",
    "learning_rate": "lr {:.3g}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "mfu": "mfu {:.0%}",
}


def describe_sharing(job: Job, saving: float) -> str:
    if job.layout.ring > 1:
        return "not shared under a ring: each document computes its own"
    if not job.recipe.share_prefixes:
        return "not shared (share_prefixes is false)"
    grouped = sum(int(dataset.index.shared.sum()) for dataset in job.train)
    could_gain = grouped > sum(int(dataset.index.length.sum()) for dataset in job.train) / 2
    could_gain = could_gain and job.recipe.prefix_group_size == 1 and job.layout.batch < sum(job.order.counts)
    now = f"about {saving:.2f}x fewer tokens computed" if saving >= 1.005 else "next to none shared within a step"
    return f"{now}; prefix_group_size above 1 would save more" if could_gain else now


def _describe_adapter(job: Job) -> str:
    kind = "an activated LoRA" if job.spec.marker else "a LoRA"
    return f", of which {kind} trains {job.shape.trained_parameters / 1e6:,.3g}M" if job.spec.adapter else ""


def summarise(run: Run) -> str:
    """The banner that opens a run's log."""
    job, recipe, layout, schedule = run.job, run.job.recipe, run.job.layout, run.job.schedule
    work = estimate_work(job.train, job.order, job.planner, schedule.steps)
    targets, tokens = (job.per_epoch(unit).sum() for unit in ("targets", "tokens"))
    placed = f"{layout}, offloaded" if recipe.offloads else str(layout)
    placed += f"; on {device_name(run.world.device)}"
    if layout.sequence < recipe.seq_parallel_size:
        placed += f" (seq_parallel_size {recipe.seq_parallel_size} needs more ranks)"
    epochs, peak = schedule.steps / job.order.steps_per_epoch, size(run.learner.expected_peak)
    lines = {
        "Model": f"{recipe.model_name_or_path}, {job.shape.parameters / 1e6:,.4g}M parameters{_describe_adapter(job)}",
        "Data": f"{counted(sum(job.order.counts), 'row')} per epoch; longest document {job.longest_document:,} tokens",
        "Targets": f"{targets / tokens:.2%} of tokens",
        "Batch": f"{job.step_holds} per step",
        "Steps": f"{schedule.steps:,} ({counted(epochs, 'epoch')}), {schedule.warmup:,} of warm-up",
        "Layout": placed,
        "Kernel": run.engine.backend.description,
        "Memory": f"level {run.engine.decoder.memory}; up to {job.planner.max_tokens:,} tokens per micro-batch; "
        f"about {peak} per rank",
        "Chunks": describe_chunks(job.shape, run.engine.decoder.memory, work),
        "Prefixes": describe_sharing(job, token_saving(work)),
        "Output": recipe.output_dir,
    }
    if recipe.objective_name != "sft":
        settings = (f"{key} {value}" for key, value in redact(recipe.objective_settings).items())
        lines["Objective"] = ", ".join([recipe.objective_name, *settings])
    rows = [(name, text) for name, text in lines.items() if text]
    return table([*rows[:2], *describe_mixture(job.mixture), *rows[2:]])


class Progress(TrainerCallback):
    def __init__(self, plain: bool) -> None:
        self.plain = plain or not sys.stderr.isatty()
        self.bar: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.started = time.time(), state.global_step
        if state.is_world_process_zero and not self.plain:
            self.bar = tqdm(total=state.max_steps, initial=state.global_step, bar_format=_BAR, dynamic_ncols=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.bar is not None:
            self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        head = f"step {state.global_step}/{state.max_steps}" if state.max_steps else f"step {state.global_step}"
        if any(key.endswith("_target_tokens") for key in logs):  # a validation, under any prefix
            shown = [key for key, x in logs.items() if isinstance(x, float) and key != "epoch"]
            log.info("  ".join([head, *(f"{key} {logs[key]:.4f}" for key in shown)]))
        elif "loss" in logs:
            since, first = self.started
            left = (time.time() - since) / max(1, state.global_step - first) * (state.max_steps - state.global_step)
            figures = [form.format(logs[key]) for key, form in _FIGURES.items() if key in logs]
            figures[1:1] = [
                f"{key} {x:.3g}" for key, x in logs.items() if key not in STEP_METRICS and isinstance(x, float)
            ]
            text = "  ".join(figures)
            if self.bar is not None:
                room = max(13, shutil.get_terminal_size().columns - _BAR_COLUMNS)
                self.bar.set_postfix_str(f"{text}  "[: room + 2].rpartition("  ")[0])  # the figures that fit whole
            (log.info if self.plain else log.debug)(f"{head}  {text}  ETA {duration(left)}")

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.bar is not None:
            self.bar.close()
