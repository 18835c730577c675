"""What the user sees: the start-up summary, then a progress bar or plain lines."""

import shutil
import sys
import time
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback

from finetune.console import counted, duration, log, size, table
from finetune.model.memory import MemoryPlan
from finetune.training.estimate import estimate_work
from finetune.training.job import Job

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
    return now + "; prefix_group_size above 1 would save more" * could_gain


def summarise(job: Job, device: str, kernel: str, memory: MemoryPlan, peak: int) -> str:
    recipe, layout, schedule = job.recipe, job.layout, job.schedule
    work = estimate_work(job.train, job.order, job.planner, schedule.steps)
    fewer = f" (seq_parallel_size {recipe.seq_parallel_size} needs more ranks)" * (
        layout.sequence < recipe.seq_parallel_size
    )
    groups = f", in prefix groups of {job.order.group_size}" * (job.order.group_size > 1)
    targets, tokens = (
        sum(int(values.sum()) for values in each)
        for each in ([d.targets for d in job.train], [d.index.length for d in job.train])
    )
    return table(
        [
            ("Model", f"{recipe.model_name_or_path}, {job.shape.parameters / 1e6:,.4g}M parameters"),
            (
                "Data",
                f"{counted(sum(job.order.counts), 'row')} per epoch; longest document {job.longest_document:,} tokens",
            ),
            ("Targets", f"{targets / tokens:.2%} of tokens"),
            ("Batch", f"{counted(layout.batch, 'row')} per step{groups}"),
            (
                "Steps",
                f"{schedule.steps:,} ({counted(schedule.steps / job.order.steps_per_epoch, 'epoch')}), "
                f"{schedule.warmup:,} of warm-up",
            ),
            ("Layout", f"{layout}{', offloaded' * recipe.offloads}; on {device}{fewer}"),
            ("Kernel", kernel),
            (
                "Memory",
                f"level {memory}; up to {job.planner.max_tokens:,} tokens per micro-batch; about {size(peak)} per rank",
            ),
            ("Prefixes", describe_sharing(job, work.tokens / max(1, work.computed_tokens))),
            ("Output", recipe.output_dir),
        ]
    )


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
        head = f"step {state.global_step}" + f"/{state.max_steps}" * bool(state.max_steps)
        if "eval_loss" in logs:
            log.info("  ".join([head, *(f"{key} {value:.4f}" for key, value in logs.items() if key.endswith("loss"))]))
        elif "loss" in logs:
            since, first = self.started
            left = (time.time() - since) / max(1, state.global_step - first) * (state.max_steps - state.global_step)
            text = "  ".join(form.format(logs[key]) for key, form in _FIGURES.items() if key in logs)
            if self.bar is not None:
                room = max(13, shutil.get_terminal_size().columns - _BAR_COLUMNS)
                self.bar.set_postfix_str(f"{text}  "[: room + 2].rpartition("  ")[0])  # the figures that fit whole
            (log.info if self.plain else log.debug)(f"{head}  {text}  ETA {duration(left)}")

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.bar is not None:
            self.bar.close()
