"""One attempt at a run: from its newest checkpoint, through the loop, to its end or to a stop.

It drives the Trainer through public names alone, so that it calls whatever a subclass has overridden.
"""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from finetune.batching.step import Step
from finetune.engine.flops import forward_flops, needed_flops
from finetune.learner.optimizer import advance_scheduler, allocate_adamw_state, check_optimizer
from finetune.learner.state import restore_random
from finetune.models.checkpoint.format import Checkpoint, named_checkpoint
from finetune.models.checkpoint.writer import verified
from finetune.run.assembly import Run
from finetune.run.best import Best, check_metric
from finetune.run.concerns import concerns
from finetune.run.diagnosis import ATTEMPT_MARK
from finetune.run.events import fire
from finetune.run.finishing import finish_run
from finetune.run.folder import STEP_METRICS
from finetune.run.progress import summarise
from finetune.run.records import begin_attempt
from finetune.run.resuming import advice_after_divergence
from finetune.run.saving import Saving
from finetune.run.second_model import Scores
from finetune.run.steps import planning
from finetune.run.stopping import OUT_OF_TIME, REASONS, Stopped, Stopper
from finetune.run.tracking import Tracker
from finetune.run.validation import rows_to_score
from finetune.run.watchdog import watched
from finetune.run.weights import Weights, resumed_checkpoint
from finetune.support.console import command, log
from finetune.support.devices import device_name
from finetune.support.errors import RunError, UserError
from finetune.support.files import digest, read_json, write_text
from finetune.support.gpus import recognise


def mean_loss(state: Any) -> float:
    losses = [line["loss"] for line in state.log_history if line.get("target_tokens")]
    return sum(losses) / len(losses) if losses else math.nan


def fail_together(run: Run, attempt: "Attempt | None", message: str) -> NoReturn:
    """Stop on every rank. All are healthy and here, so a save in flight can still be committed."""
    if attempt and attempt.saving:
        attempt.saving.saver.finish()
    raise RunError(f"{message}\n{advice_after_divergence(run.folder.path, run.job.recipe)}")


class Attempt:
    def __init__(self, trainer: Any, run: Run, weights: Weights, scores: Scores | None, stopper: Stopper) -> None:
        self.trainer, self.run, self.weights, self.scores, self.stopper = trainer, run, weights, scores, stopper
        self.job, self.recipe, self.world, self.state = run.job, run.job.recipe, run.world, trainer.state
        validation = digest(run.job.validation_fingerprint)
        self.best = Best(self.recipe.best_metric, bool(trainer.args.greater_is_better), run.folder.path, validation)
        self.saving: Saving | None = None  # until the weights have loaded
        self.tracker: Tracker | None = None
        gpu = recognise(device_name(run.world.device)) if self.recipe.bf16 else None
        self.peak_flops = gpu.flops * run.world.size if gpu else None
        self.seconds = 0.0  # of all the run's steps
        self.skipped = 0  # steps of data that `should_epoch_stop` has passed over
        self.micro_batches: int | None = None  # so far in this step, while `training_step` runs

    @property
    def position(self) -> int:
        """The number of the next step's rows in the order of the data."""
        return int(self.state.global_step + self.skipped)

    def record(self, line: dict[str, Any]) -> None:
        if self.world.rank == 0:
            self.run.folder.add_metrics(line)
        if self.tracker:
            self.tracker.log(line)

    def _fire(self, event: str, *more: Any) -> None:
        fire(self.trainer, self.run, event, *more)

    # Starting and ending.

    def make(self) -> None:
        run, trainer, resumed = self.run, self.trainer, resumed_checkpoint(self.run)
        first_step = self.state.global_step = resumed.step if resumed else 0
        self.skipped = resumed.manifest["trainer"]["skipped_steps"] if resumed else 0
        self.weights.step, self.weights.are_behind = None, False
        begin_attempt(run, resumed)
        with watched(self.world, run.folder), self._in_training():
            log.debug(ATTEMPT_MARK)
            if self.world.rank == 0:
                log.info(summarise(run))
            for concern in concerns(self.job, self.world.device.type == "cpu"):
                log.warning(concern)
            try:
                if self.scores:
                    self.scores.prepare(self.scores.of_training() + rows_to_score(run, self.job.validation))
                self.job.objective.begin()
                # Workers fork before the state is loaded, or they would keep a copy of all that is on the host.
                trainer.callback_handler.train_dataloader = loader = trainer.get_train_dataloader()
                with planning(loader) as steps:
                    self._load(resumed)
                    self._restore(resumed)
                    self._loop(steps)
            except Stopped as stop:
                self._preempt(
                    str(stop), self.state.global_step > first_step or bool(self.scores and self.scores.written)
                )
            else:
                self._finish()

    @contextlib.contextmanager
    def _in_training(self) -> Iterator[None]:
        if "wandb" in self.recipe.report_to and self.world.rank == 0:
            self.tracker = Tracker(self.recipe, self.run.folder)
        failed, self.trainer.is_in_train, self.run.learner.between = True, True, self._between_micro_batches
        try:
            yield
            failed = False
        finally:
            if self.tracker:
                self.tracker.close(failed)
            self.trainer.is_in_train, self.run.learner.between = False, lambda: None

    def _load(self, resumed: Checkpoint | None) -> None:
        """The weights, the optimizer and the scheduler."""
        trainer, engine, handler = self.trainer, self.run.engine, self.trainer.callback_handler
        engine.allocate(self.recipe.offloads)
        if handler.optimizer is trainer.optimizer:  # from an earlier `train`, and not the user's own
            trainer.optimizer = trainer.lr_scheduler = None
        if not resumed and not self.recipe.init_optimizer_state:  # first, since an optimizer may copy the weights
            self.weights.load_start()
        trainer.create_optimizer_and_scheduler(num_training_steps=self.job.schedule.steps)
        check_optimizer(trainer.optimizer, engine.own_parameters)
        self.saving = Saving(trainer, self.run, resumed)
        advance_scheduler(trainer.lr_scheduler, self.state.global_step)
        if resumed:
            self.weights.load_checkpoint(resumed, trainer.optimizer)
            log.info(f"Resuming from {resumed.path}")
        elif self.recipe.init_optimizer_state:
            self.weights.load_start(trainer.optimizer)
        allocate_adamw_state(trainer.optimizer)
        handler.optimizer, handler.lr_scheduler = trainer.optimizer, trainer.lr_scheduler

    def _restore(self, resumed: Checkpoint | None) -> None:
        """Bring the rest of the state to the first step."""
        state, order, stored = self.state, self.job.order, resumed.manifest["trainer"] if resumed else {}
        state.log_history = self.world.first(lambda: self.run.folder.rewind_metrics(state.global_step))
        state.epoch, state.max_steps = self.position / order.steps_per_epoch, self.job.schedule.steps
        state.train_batch_size, state.num_train_epochs = order.batch, math.ceil(state.max_steps / order.steps_per_epoch)
        state.compute_steps(self.trainer.args, state.max_steps)
        self.seconds = stored.get("seconds", sum(line.get("step_seconds", 0.0) for line in state.log_history))
        if resumed and self.saving:
            state.num_input_tokens_seen = stored["tokens"]
            self.best.restore(resumed, state.log_history)
            self._show_best()
            self.saving.restore_callbacks(resumed)
        self.trainer.model.train()
        self._fire("on_train_begin")
        if resumed:
            name = f"random-{self.world.rank % resumed.manifest['ranks']:05}.json"
            restore_random(read_json(resumed.path / name), self.world.device)
        if "frozen" in stored:  # a callback may have frozen or unfrozen weights in the steps before
            for name, parameter in self.run.engine.own_parameters.items():
                parameter.requires_grad_(name not in stored["frozen"])

    def _finish(self) -> None:
        assert self.saving
        step = exported_step = self.state.global_step
        if self.recipe.save_steps:
            self._checkpoint(wait=True)
        self.saving.announce(wait=True)
        if self.recipe.load_best_model_at_end and self.best.step is not None and self.best.step != step:
            exported_step = self.weights.step = self._load_best()
        self._fire(
            "on_log", {"train_runtime": self.seconds, "train_loss": mean_loss(self.state), "epoch": self.state.epoch}
        )
        self._fire("on_train_end")
        finish_run(self.run, step, exported_step)

    def _load_best(self) -> int:
        """Load the best weights that are still whole, and return their step."""
        best, last = self.best, self.state.global_step
        for step, value, path in best.in_order(self.state.log_history):
            try:
                if not step:  # with eval_on_start, training may never have beaten its starting weights
                    self.weights.load_start()
                elif step != last:
                    self.weights.load_checkpoint(verified(named_checkpoint(path), self.world))
            except UserError as error:
                if step == best.step or path.exists():
                    log.warning(f"Step {step} had a better {best.metric}, but cannot be exported. {error}")
                continue
            log.info(f"The best {best.metric} was {value:.4f}, at step {step}.")
            best.value, best.step = value, step
            self._show_best()
            return step
        return int(last)

    def _preempt(self, reason: str, progressed: bool) -> None:
        step, folder, self.micro_batches = self.state.global_step, self.run.folder, None
        if self.saving:  # otherwise training had not begun
            self.trainer.model.zero_grad()
            self._checkpoint(wait=True)
            self._fire("on_train_end")

        def record() -> None:
            folder.update(state="preempted", step=step, stop_reason=reason)
            # With no progress, another attempt of the same length would make none either.
            if reason in OUT_OF_TIME and progressed and folder.in_job:
                write_text(folder.requeue_file, reason)

        self.world.first(record)
        log.warning(
            f"Stopped by {reason} after step {step} of {self.job.schedule.steps}. The same command resumes the run."
        )

    # The loop.

    def _loop(self, steps: Iterator[Step]) -> None:
        trainer, state, per_epoch = self.trainer, self.state, self.job.order.steps_per_epoch
        first, planned = state.global_step, self.position
        # A stop may have come between a step and its validation.
        owed = first and self.job.validation and first % state.eval_steps == 0 and first >= trainer.args.eval_delay
        if owed or (trainer.args.eval_on_start and not first):
            self._validate()
        for epoch in range(self.position // per_epoch, state.num_train_epochs):
            if state.global_step >= state.max_steps or trainer.control.should_training_stop:
                break
            self._fire("on_epoch_begin")
            while self.position < (epoch + 1) * per_epoch and state.global_step < state.max_steps:
                started = time.perf_counter()
                for _ in range(self.position - planned):  # the rest of an epoch that a callback ended
                    next(steps)
                planned = self.position + 1
                self._after_step(*self._take_step(next(steps)), started)
                if trainer.control.should_training_stop or trainer.control.should_epoch_stop:
                    break
            self._fire("on_epoch_end")
            self._act_on_wishes()
        self._validate()

    def _between_micro_batches(self) -> None:
        """Tell the callbacks, commit a save that every rank has written, and stop if any rank has a reason."""
        if self.micro_batches:
            self._fire("on_substep_end")
        if self.micro_batches is not None:
            self.micro_batches += 1
        saver = self.saving and self.saving.saver
        self.stopper.save_seconds = (saver and saver.seconds) or self.stopper.save_seconds
        reason, writing = self.world.all_max([self.stopper.look(), bool(saver and saver.writing)])
        if saver and not writing:
            saver.finish()
        if reason:
            raise Stopped(REASONS[int(reason)])

    def _take_step(self, step: Step) -> tuple[dict[str, Any], float]:
        """Take one optimizer step. Returns its line of metrics, and its FLOPs."""
        trainer, state, engine, learner = self.trainer, self.state, self.run.engine, self.run.learner
        self._fire("on_step_begin")
        if self.scores:
            self.scores.attach(step, self.job.train)
        prepared, self.micro_batches = self.job.objective.prepare(step, learner), 0
        loss, norm = engine.totals(trainer.training_step(trainer.model, prepared.step))
        work, trained, self.micro_batches = step.work, prepared.step.work, None
        if not math.isfinite(loss + norm):
            fail_together(self.run, self, self._not_finite(loss, norm))
        if taken := (metrics := prepared.metrics | learner.metrics).keys() & STEP_METRICS:
            raise UserError(f"The objective has a metric named '{min(taken)}', as one of the run's own is. Rename it.")
        rate = float(trainer.optimizer.param_groups[0]["lr"])
        if trained.targets:
            engine.clip(norm, self.recipe.max_grad_norm)
            self._fire("on_pre_optimizer_step")
        trainer.optimizer.step()  # with no target there are no gradients, and it changes nothing
        if trained.targets:
            self._fire("on_optimizer_step")
        trainer.model.zero_grad()
        trainer.lr_scheduler.step()
        state.global_step += 1
        state.epoch = self.position / self.job.order.steps_per_epoch
        state.num_input_tokens_seen += work.tokens
        flops = needed_flops(self.job.shape, trained) + forward_flops(self.job.shape, prepared.scored)
        state.total_flos += flops
        self._fire("on_step_end")
        counts = {
            "target_tokens": work.targets or trained.targets,
            "tokens": work.tokens,
            "computed_tokens": max(trained.computed_tokens, prepared.scored.computed_tokens),
        }
        return {"loss": loss, "grad_norm": norm, "learning_rate": rate, **counts, **metrics}, flops

    def _not_finite(self, loss: float, norm: float) -> str:
        found = [(self.job.train[d].shards, row) for d, row in self.job.order.rows(self.position)]
        rows = [f"{command('inspect', s.location, '--row', row)}  # {s.where(row)}" for s, row in found]
        return (
            f"Step {self.state.global_step + 1} is not finite: loss {loss}, gradient norm {norm}. It was not applied. "
            "Check its rows:\n  " + "\n  ".join(rows)
        )

    def _after_step(self, line: dict[str, Any], flops: float, started: float) -> None:
        """Log, validate and save, in that order, so that a checkpoint's metrics are on disk before it is."""
        control, own_peak = self.trainer.control, self.run.engine.end_step(self.recipe.cuda_empty_cache)
        peak, logs = self.world.all_max([own_peak, control.should_log or control.should_training_stop])
        seconds = time.perf_counter() - started
        self.seconds += seconds
        if logs:
            mfu = flops / seconds / self.peak_flops if self.peak_flops else None
            speed = {"step_seconds": seconds, "tokens_per_second": line["tokens"] / seconds, "mfu": mfu}
            self.trainer.log(line | speed | {"peak_memory_bytes": int(peak)})
        self._act_on_wishes()

    def _act_on_wishes(self) -> None:
        """Validate, stop and save as the callbacks wish. One that speaks on a single rank is heard on all."""
        assert self.saving
        self.saving.announce(wait=False)
        if self.world.all_max([self.trainer.control.should_evaluate])[0]:
            self._validate()
        control = self.trainer.control
        wishes = control.should_save or self.saving.saver.due, control.should_training_stop, control.should_epoch_stop
        saves, control.should_training_stop, control.should_epoch_stop = map(bool, self.world.all_max(wishes))
        if control.should_epoch_stop:
            self.skipped += -self.position % self.job.order.steps_per_epoch
        if saves:
            self._checkpoint(wait=not self.recipe.async_save)

    def _validate(self) -> None:
        """Evaluate, unless this step has been, and save if the result is the best so far."""
        step, self.trainer.control.should_evaluate = self.state.global_step, False
        if not self.job.validation:
            return
        done = [line for line in self.state.log_history if line["step"] == step and "eval_loss" in line]
        metrics = done[-1] if done else self.trainer.evaluate()
        if self.recipe.load_best_model_at_end:
            check_metric(self.best.metric, metrics)
        if self.best.consider(step, metrics):
            self._show_best()
            self.trainer.control.should_save |= bool(self.recipe.save_steps and step)

    def _show_best(self) -> None:
        state, best = self.state, self.best
        state.best_metric, state.best_global_step = best.value, best.step
        state.best_model_checkpoint = str(best.path) if best.step and self.recipe.save_steps else None

    def _checkpoint(self, wait: bool) -> None:
        assert self.saving
        self.saving.save(self.best.describe() | {"skipped_steps": self.skipped, "seconds": self.seconds}, wait)
