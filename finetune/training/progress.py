"""What the user sees: the start-up summary, then a progress bar or plain lines."""

import sys
import time
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback

from finetune.console import duration, log, size, table
from finetune.model.memory import MemoryPlan
from finetune.training.estimate import estimate_work
from finetune.training.job import Job


def describe_sharing(job: Job, saving: float) -> str:
    if job.layout.ring > 1:
        return "not shared under a ring: each document computes its own"
    if not job.recipe.share_prefixes:
        return "not shared (share_prefixes is false)"
    grouped = sum(int(dataset.index.shared.sum()) for dataset in job.train)
    could_gain = grouped > sum(int(dataset.index.length.sum()) for dataset in job.train) / 2
    hint = "; prefix_group_size above 1 would save more" if could_gain and job.recipe.prefix_group_size == 1 else ""
    return f"about {saving:.2f}x fewer tokens computed{hint}"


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
            ("Data", f"{sum(job.order.counts):,} rows per epoch; longest document {job.longest_document:,} tokens"),
            ("Targets", f"{targets / tokens:.2%} of tokens"),
            ("Batch", f"{layout.batch} rows per step{groups}"),
            (
                "Steps",
                f"{schedule.steps:,} ({schedule.steps / job.order.steps_per_epoch:.3g} epochs), "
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
            self.bar = tqdm(total=state.max_steps, initial=state.global_step, unit="step", dynamic_ncols=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.bar is not None:
            self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        head = f"step {state.global_step}/{state.max_steps}"
        if "eval_loss" in logs:
            log.info("  ".join([head, *(f"{key} {value:.4f}" for key, value in logs.items() if key.endswith("loss"))]))
        elif "loss" in logs:
            since, first = self.started
            left = (time.time() - since) / max(1, state.global_step - first) * (state.max_steps - state.global_step)
            speed = f"{logs['tokens_per_second']:,.0f} tokens/s" + (f"  mfu {logs['mfu']:.0%}" if "mfu" in logs else "")
            text = (
                f"loss {logs['loss']:.4f}  grad_norm {logs['grad_norm']:.3g}  lr {logs['learning_rate']:.3g}  {speed}"
            )
            if self.bar is not None:
                self.bar.set_postfix_str(text)
            (log.info if self.plain else log.debug)(f"{head}  {text}  ETA {duration(left)}")

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.bar is not None:
            self.bar.close()
