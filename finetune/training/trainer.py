"""The Trainer. It keeps the stock one's callbacks, state, control flow and integrations, and runs its own short loop.

The stock loop is private, was rewritten between transformers 4 and 5, and wraps, moves, clips and saves a model in ways
that fail on ours. Overriding the public `train` depends on none of that.
"""

import contextlib
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from transformers import PrinterCallback, TrainerCallback, TrainerControl
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import TrainOutput

from finetune.batching.step import Step
from finetune.console import log, set_console
from finetune.errors import RunError, UserError
from finetune.launch import detect_launch
from finetune.model.flops import needed_flops
from finetune.parallel.world import join
from finetune.recipe import Recipe
from finetune.storage import write_text
from finetune.training import compat
from finetune.training.attempt import Attempt
from finetune.training.engine import Engine
from finetune.training.loader import Steps, make_loader, planning
from finetune.training.profiling import Profiler
from finetune.training.progress import Progress, summarise
from finetune.training.saving import Saver
from finetune.training.state import make_optimizer, named_state
from finetune.training.stopping import OUT_OF_TIME, REASONS, Stopped, Stopper
from finetune.training.tracking import Tracker
from finetune.training.validation import validate


class Trainer(compat.StockTrainer):
    """`Trainer(load_recipe("bookclaim.yaml"), callbacks=[...]).train()`, in one process or on every rank of a launcher.

    The constructor checks the settings, model and data. Weights load in `train` or `evaluate`.
    """

    control: TrainerControl

    def __init__(self, recipe: Recipe, callbacks: Iterable[TrainerCallback] = ()) -> None:
        started, launch = time.time(), detect_launch()
        set_console("info" if recipe.log_level == "passive" else recipe.log_level, launch.rank)
        compat.check_reporters(recipe.report_to)
        self.recipe, self._attempt = recipe, Attempt(recipe, launch)
        self._job, self._folder = self._attempt.job, self._attempt.folder
        self._world = join(launch, recipe.ddp_timeout, recipe.save_timeout, recipe.trainer_args.get("use_cpu", False))
        self._engine = Engine(self._job, self._world)
        stop_file = self._folder.stop_file if self._folder.in_job else None
        self._stopper = Stopper(recipe.max_runtime, stop_file, self._job.checkpoint_bytes(), started)
        self._saver: Saver | None = None
        self._tracker: Tracker | None = None

        own = [Progress(recipe.disable_tqdm)]
        if recipe.profile_steps:
            own.append(Profiler(recipe.profile_steps, self._folder.path / "profile" / f"rank-{launch.rank}.json.gz"))
        with compat.quiet_transformers():
            super().__init__(
                model=self._engine.model,
                args=compat.training_arguments(self._job, self._engine.on_cpu),
                eval_dataset=self._job.validation or None,
                processing_class=self._attempt.tokenizer,
                callbacks=[*own, *callbacks],
            )
        self.remove_callback(PrinterCallback)
        self._world.share_cores()

    def train(self, resume_from_checkpoint: bool | None = None) -> TrainOutput:
        """Resume or start the run, and return when it is finished or has been preempted and saved."""
        if resume_from_checkpoint not in (None, True):
            raise UserError("A run always resumes. To name a checkpoint, set resume_from_checkpoint in the recipe.")
        attempt, world = self._attempt, self._world
        with self._stopper.listening(world.launch.launcher == "torchrun"), attempt.claimed(world) as finished:
            if finished:
                log.info(f"The run in {self._folder.path} is already finished. Nothing was changed.")
                self.state.global_step, self.state.log_history = self._folder.metadata()["step"], self._folder.metrics()
            else:
                engine = self._engine
                with attempt.running(engine), self._tracked():
                    if world.rank == 0:
                        log.info(
                            summarise(self._job, engine.device_name, engine.kernel, engine.memory, engine.expected_peak)
                        )
                    for concern in self._job.concerns():
                        log.warning(concern)
                    self._run()
        losses = [line["loss"] for line in self.state.log_history if line.get("target_tokens")]
        mean = sum(losses) / len(losses) if losses else math.nan
        return TrainOutput(self.state.global_step, mean, {"train_loss": mean, "state": self._folder.state()})

    @contextlib.contextmanager
    def _tracked(self) -> Iterator[None]:
        if "wandb" in self.recipe.report_to and self._world.rank == 0:
            self._tracker = Tracker(self.recipe, self._folder, self._attempt.wandb_id)
            self._attempt.wandb_id = self._tracker.id
            self._folder.update(wandb={"id": self._tracker.id})
        failed = True
        try:
            yield
            failed = False
        finally:
            if self._tracker:
                self._tracker.close(failed)
            self._tracker = self._saver = None
            self.is_in_train = False

    def _load(self) -> None:
        self._engine.allocate()
        self.optimizer = make_optimizer(self._engine.parameters, self.recipe)
        self._attempt.load(self._engine, self.optimizer)
        start, schedule = self._attempt.start, self._job.schedule
        for group in self.optimizer.param_groups:
            group["initial_lr"] = self.recipe.learning_rate
        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda s: schedule.factor(s), start - 1)
        self.callback_handler.optimizer, self.callback_handler.lr_scheduler = self.optimizer, self.lr_scheduler

    def _restore(self) -> None:
        attempt, state, order = self._attempt, self.state, self._job.order
        self._load()
        self._saver = Saver(self._world, self.recipe, self._folder.path, attempt.assets, attempt.start)
        state.log_history = self._world.first(lambda: self._folder.rewind_metrics(attempt.start))
        state.global_step, state.epoch = attempt.start, attempt.start / order.steps_per_epoch
        state.max_steps, state.train_batch_size = self._job.schedule.steps, order.batch
        state.num_train_epochs = math.ceil(state.max_steps / order.steps_per_epoch)
        state.compute_steps(self.args, state.max_steps)
        if attempt.resumed:
            stored = attempt.resumed.manifest["trainer"]
            state.best_metric, state.num_input_tokens_seen = stored["best_metric"], stored["tokens"]
            for callback in self._stateful() if self.args.restore_callback_states_from_checkpoint else ():
                vars(callback).update(stored["callbacks"].get(type(callback).__name__, {}))
        self.is_in_train = True
        self.model.train()

    def _stateful(self) -> list[Any]:
        return [callback for callback in self.callback_handler.callbacks if isinstance(callback, ExportableState)]

    def _event(self, name: str, *arguments: Any) -> None:
        self.control = getattr(self.callback_handler, name)(self.args, self.state, self.control, *arguments)

    def _run(self) -> None:
        try:
            # Workers fork before the state is loaded. Afterwards, they would keep a copy of all that is on the host.
            with planning(self.get_train_dataloader()) as steps:
                self._restore()
                self._event("on_train_begin")
                self._attempt.restore_random(self._world)
                self._loop(steps)
        except Stopped as stop:
            self._preempt(str(stop))
            return
        if self.recipe.save_steps:
            self._checkpoint(wait=True)
        assert self._saver
        self._saver.finish()
        self._event("on_train_end")
        self._attempt.export(self._engine, self._attempt.manifest(self.state.global_step, self.optimizer))

    def _loop(self, steps: Iterator[Step]) -> None:
        state, per_epoch = self.state, self._job.order.steps_per_epoch
        first = state.global_step
        # A stop may have come between a step and its validation.
        owed = first and self._job.validation and first % state.eval_steps == 0 and first >= self.args.eval_delay
        if owed or (self.args.eval_on_start and not first):
            self._validate_once()
        while state.global_step < state.max_steps and not self.control.should_training_stop:
            if state.global_step % per_epoch == 0 or state.global_step == first:
                self._event("on_epoch_begin")
            started = time.perf_counter()
            line = self._take_step(next(steps))
            if state.global_step % per_epoch == 0 or self.control.should_training_stop:
                self._event("on_epoch_end")
            self._after_step(line, started)
        self._validate_once()

    def get_train_dataloader(self) -> Any:
        """One batch is one optimizer step, already cut for this rank, so accelerate must not shard it again."""
        job, recipe = self._job, self.recipe
        steps = Steps(job.train, job.order.rows, job.planner, recipe.token_scaled_loss, self._world.rank)
        loader = make_loader(steps, range(self._attempt.start, job.schedule.steps), recipe.dataloader_num_workers)
        self.callback_handler.train_dataloader = loader
        return loader

    def training_step(self, model: Any, inputs: Step, num_items_in_batch: Any = None) -> torch.Tensor:
        """Forward and backward through all of a step's micro-batches. Returns this rank's share of the loss."""
        return self._engine.run(inputs, self._agree)

    def _take_step(self, step: Step) -> dict[str, Any]:
        state, work = self.state, step.work
        self._event("on_step_begin")
        loss, norm = self._engine.totals(self.training_step(self.model, step))
        if not math.isfinite(loss + norm):
            self._fail_together(self._not_finite(loss, norm))
        rate = self.optimizer.param_groups[0]["lr"]
        if work.targets:
            self._engine.clip(norm)
            self._event("on_pre_optimizer_step")
        self.optimizer.step()  # with no target there are no gradients, and AdamW changes nothing
        if work.targets:
            self._event("on_optimizer_step")
        self.optimizer.zero_grad()
        self.lr_scheduler.step()
        state.global_step += 1
        state.epoch = state.global_step / self._job.order.steps_per_epoch
        state.num_input_tokens_seen += work.tokens
        self._event("on_step_end")
        return {"loss": loss, "grad_norm": norm, "learning_rate": rate, "work": work}

    def _fail_together(self, message: str) -> NoReturn:
        """All ranks are healthy and here, so a save in flight can still be committed."""
        if self._saver:
            self._saver.finish()
        raise RunError(message)

    def _not_finite(self, loss: float, norm: float) -> str:
        found = [(self._job.train[d].shards, row) for d, row in self._job.order.rows(self.state.global_step)]
        rows = [f"finetune inspect {shards.location} --row {row}  # {shards.where(row)}" for shards, row in found]
        return (
            f"Step {self.state.global_step + 1} is not finite: loss {loss}, gradient norm {norm}. It was not applied. "
            "Lower learning_rate, or check its rows:\n  " + "\n  ".join(rows)
        )

    def _after_step(self, line: dict[str, Any], started: float) -> None:
        """Log, validate and save, in that order, so that a checkpoint's metrics are on disk before it is."""
        assert self._saver
        control, work = self.control, line.pop("work")
        wishes = control.should_log, control.should_evaluate, control.should_save or self._saver.due
        own_peak = self._engine.end_step()
        # A callback may have spoken on one rank only.
        peak, logs, validates, saves, stops = self._world.most([own_peak, *wishes, control.should_training_stop])
        seconds, flops = time.perf_counter() - started, self._engine.peak_flops
        if logs or stops:
            self.log(
                line
                | {
                    "target_tokens": work.targets,
                    "tokens": work.tokens,
                    "computed_tokens": work.computed_tokens,
                    "step_seconds": seconds,
                    "tokens_per_second": work.tokens / seconds,
                    "mfu": needed_flops(self._job.shape, work) / seconds / flops if flops else None,
                    "peak_memory_bytes": int(peak),
                }
            )
        if validates:
            self._validate_once()
        self.control.should_training_stop = any(self._world.most([stops, self.control.should_training_stop]))
        if saves:
            self._checkpoint(wait=not self.recipe.async_save)

    def _agree(self) -> None:
        """Before each micro-batch: commit a save that every rank has written, and stop if any rank has a reason."""
        if not self._saver:
            return
        self._stopper.save_seconds = self._saver.seconds or self._stopper.save_seconds
        reason, writing = self._world.most([self._stopper.look(), self._saver.writing])
        if not writing:
            self._saver.finish()
        if reason:
            raise Stopped(REASONS[int(reason)])

    def _checkpoint(self, wait: bool) -> None:
        assert self._saver
        state, fresh = self.state, self._saver.step != self.state.global_step
        callbacks = {type(callback).__name__: callback.state()["attributes"] for callback in self._stateful()}
        own = {"best_metric": state.best_metric, "tokens": state.num_input_tokens_seen, "callbacks": callbacks}
        manifest = {**self._attempt.manifest(state.global_step, self.optimizer), "trainer": own}
        self._saver.save(named_state(self._engine.parameters, self.optimizer), manifest, wait)
        if fresh:
            self._event("on_save")

    def _preempt(self, reason: str) -> None:
        step = self.state.global_step
        self.optimizer.zero_grad()
        self._checkpoint(wait=True)
        self._event("on_train_end")

        def record() -> None:
            self._folder.update(state="preempted", step=step, stop_reason=reason)
            # With no progress, another attempt of the same length would make none either.
            if reason in OUT_OF_TIME and step > self._attempt.start and self._folder.in_job:
                write_text(self._folder.requeue_file, reason)

        self._world.first(record)
        log.warning(
            f"Stopped by {reason} after step {step} of {self.state.max_steps}. The same command resumes the run."
        )

    def _validate_once(self) -> None:
        step = self.state.global_step
        if self._job.validation and not any(x["step"] == step and "eval_loss" in x for x in self.state.log_history):
            self.evaluate()

    def evaluate(self) -> dict[str, float]:
        """The validation loss; before `train`, that of the starting weights. All ranks call it together."""
        if not self._job.validation:
            raise UserError("There is nothing to evaluate on. Set tokenized_mds_validation.")
        if not self._engine.parameters:
            self._load()
        metrics = validate(self._engine, self._agree)
        if not math.isfinite(metrics["eval_loss"]):
            self._fail_together(
                f"The validation loss at step {self.state.global_step} is not finite. Lower learning_rate."
            )
        self.log(dict(metrics))
        self._event("on_evaluate", metrics)
        if name := self.args.metric_for_best_model:
            values = [
                x for x in (self.state.best_metric, metrics.get(f"eval_{name.removeprefix('eval_')}")) if x is not None
            ]
            self.state.best_metric = (max if self.args.greater_is_better else min)(values, default=None)
        return metrics

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        line = {"step": self.state.global_step, "epoch": self.state.epoch, **logs}
        if self.is_in_train and self._world.rank == 0:
            self._folder.add_metrics(line)
        if self._tracker:
            self._tracker.log(line)
        self.state.log_history.append(line)
        # Integrations take numbers only.
        self._event("on_log", {key: value for key, value in line.items() if value is not None and key != "step"})

    def save_model(self, output_dir: str | None = None, **_: Any) -> None:
        raise UserError("The final model is written to output_dir. For one from a checkpoint, run `finetune export`.")
