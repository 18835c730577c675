"""The training loop: one attempt at a run, from its newest checkpoint to its end or to a stop.

    train
      start          find the checkpoint to resume from, and write the snapshot
      load           the weights, the optimizer and the rest of the state
      for each step
        take_step    forward, backward, clip and update
        after_step   log, validate and save, as the callbacks wish
      finish         save, export the model, and mark the run finished; or, after a signal, save and stop

The loop computes only through the Learner's public methods, and gets its steps from a `StepSource`. It calls the
Trainer's public methods wherever the stock Trainer would, so that a subclass's overrides take effect.
"""

import contextlib
import copy
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from transformers.trainer_callback import ExportableState, TrainerState

from finetune.batching.step import Step
from finetune.config.layout import batch_flags
from finetune.engine.flops import forward_flops, needed_flops
from finetune.learner.learner import Learner
from finetune.learner.optimizer import allocate_adamw_state
from finetune.learner.random_state import restore_random
from finetune.models.checkpoint.format import Checkpoint, checkpoint_path, named_checkpoint
from finetune.models.checkpoint.writer import PendingCheckpoint
from finetune.run.checkpoints import StoredWork, advice_after_divergence, find_whole_checkpoint, prune, resume_origin
from finetune.run.concerns import concerns
from finetune.run.diagnosis import ATTEMPT_MARK
from finetune.run.folder import STEP_METRICS, RunFolder
from finetune.run.identity import Identity, refuse_changes
from finetune.run.progress import summarise
from finetune.run.records import begin_attempt, finish_run, provenance_of
from finetune.run.run import Run
from finetune.run.script import describe_groups, frozen_names, refuse_other_groups
from finetune.run.second_model import starting_model
from finetune.run.steps import StepSource
from finetune.run.stock import advance_scheduler
from finetune.run.stopping import OUT_OF_TIME, REASONS, Stopped, Stopper
from finetune.run.tracking import Tracker
from finetune.run.validation import Best, check_metric
from finetune.run.watchdog import watched
from finetune.support.console import log
from finetune.support.devices import device_name
from finetune.support.errors import NotFinite, OutsideFailure, RunError, UserError
from finetune.support.files import digest, read_json, write_text
from finetune.support.gpus import recognise
from finetune.support.measure import Better, Measure

if TYPE_CHECKING:
    from finetune.run.trainer import Trainer


def mean_loss(history: list[dict[str, Any]]) -> float:
    losses = [line["loss"] for line in history if line.get("target_tokens")]
    return sum(losses) / len(losses) if losses else math.nan


class Loop:
    def __init__(
        self,
        trainer: "Trainer",
        run: Run,
        identity: Identity,
        learner: Learner,
        folder: RunFolder,
        source: StepSource,
        stopper: Stopper,
    ) -> None:
        self.trainer = trainer
        self.run = run
        self.identity = identity
        self.learner = learner
        self.folder = folder
        self.source = source
        self.stopper = stopper
        self.recipe = run.recipe
        self.world = learner.world
        self.state = trainer.state
        self.exported_step: int | None = None  # Set if the weights at the end are those of an earlier, better step.

        better: Better = "higher" if trainer.args.greater_is_better else "lower"
        measure = Measure(self.recipe.best_metric, better) if self.recipe.best_metric else None
        self._best = Best(measure, folder.path, digest(run.validation_fingerprint))
        gpu = recognise(device_name(self.world.device)) if self.recipe.bf16 else None
        self._peak_flops = gpu.flops * self.world.size if gpu else None
        self._tracker: Tracker | None = None
        self._has_loaded = False
        self._optimizer_groups: list[dict[str, Any]] = []
        self._seconds = 0.0  # The time of all of the run's steps.
        self._skipped = 0  # The steps of data that `should_epoch_stop` has passed over.
        self._passes: int | None = None  # The passes so far in this step. It is None outside `training_step`.
        self._saved_step = 0
        self._saved_at = time.time()
        self._pending: PendingCheckpoint | None = None  # A save that is not committed yet.
        self._pending_best: int | None = None  # The best step at the time of that save.
        self._unannounced: TrainerState | None = None  # The state at a save whose `on_save` is still to come.

    @property
    def position(self) -> int:
        """The place of the next step in the order of the data."""
        return int(self.state.global_step + self._skipped)

    def train(self) -> None:
        resumed = self._start()
        first_step = self.state.global_step
        with watched(self.world, self.folder), self._in_training():
            self._introduce()
            try:
                self.source.prepare()
                self.run.objective.begin()
                # Workers fork before the state is loaded, or they would keep a copy of all that is on the host.
                with self.source.opened(self.position):
                    self._load(resumed)
                    self._restore(resumed)
                    self._take_all_steps()
            except Stopped as stop:
                self._preempt(str(stop), progressed=self.state.global_step > first_step or self.source.has_progressed)
            except OutsideFailure:
                self._save(wait=True)
                raise
            else:
                self._finish()

    # Starting.

    def _start(self) -> Checkpoint | None:
        """Return the checkpoint to go on from. A branch that has none yet takes its parent's, as a run of its own."""
        resumed = find_whole_checkpoint(self.recipe, self.folder.path, self.world)
        parent = self.run.start.parent
        if resumed:
            refuse_changes(resumed.path, StoredWork.of(resumed).identity, self.identity)
        elif parent and self.run.start.kind == "branch":
            self.world.each(lambda: parent.verify(self.world.rank, self.world.size))
            no_best = dict.fromkeys(("best_metric", "best_step", "best_elsewhere"))
            fresh = parent.manifest["trainer"] | no_best | {"callbacks": {}, "seconds": 0.0}
            resumed = replace(parent, manifest=parent.manifest | {"wandb_id": None, "trainer": fresh})
        self.state.global_step = resumed.step if resumed else 0
        self._saved_step = self.state.global_step
        self._skipped = resumed.manifest["trainer"]["skipped_steps"] if resumed else 0
        begin_attempt(self.run, self.identity, self.learner, self.folder, resumed)
        return resumed

    @contextlib.contextmanager
    def _in_training(self) -> Iterator[None]:
        if "wandb" in self.recipe.report_to and self.world.rank == 0:
            self._tracker = Tracker(self.recipe, self.folder)
        self.trainer.is_in_train = True
        self.learner.before_pass = self._before_pass
        failed = True
        try:
            yield
            failed = False
        except NotFinite as error:
            self._commit_save()  # All ranks are healthy and here, so a save in flight is not lost.
            raise RunError(f"{error}\n{advice_after_divergence(self.folder.path, self.recipe)}") from None
        finally:
            if self._tracker:
                self._tracker.close(failed)
            self.trainer.is_in_train = False
            self.learner.before_pass = lambda: None

    def _introduce(self) -> None:
        log.debug(ATTEMPT_MARK)
        if self.world.rank == 0:
            log.info(summarise(self.run, self.learner))
        for concern in concerns(self.run, self.world.device.type == "cpu"):
            log.warning(concern)

    def _load(self, resumed: Checkpoint | None) -> None:
        """Load the weights, and then make the optimizer and the scheduler. An optimizer may copy the weights."""
        trainer = self.trainer
        learner = self.learner
        start = self.run.start
        learner.load_weights(self.run.model.at(resumed) if resumed else starting_model(self.run, "to start again"))
        learner.step = self.state.global_step
        learner.saver.read_assets()  # A parent checkpoint that holds some of them may be deleted before the first save.
        if resumed:
            log.info(f"Resuming from {resumed.path}")
        elif start.parent:
            self._announce_stage(start.parent)

        handler = trainer.callback_handler
        if handler.optimizer is trainer.optimizer:  # It is left from an earlier `train`, and is not the user's own.
            trainer.optimizer = None
            trainer.lr_scheduler = None
        trainer.create_optimizer_and_scheduler(num_training_steps=self.run.schedule.steps)
        learner.use_optimizer(trainer.optimizer)
        self._optimizer_groups = describe_groups(trainer.optimizer, learner.trained_parameters)
        if resumed and StoredWork.of(resumed).identity.is_same_run(self.identity):  # It is not a branch's parent.
            stored_groups = resumed.manifest["trainer"].get("groups", self._optimizer_groups)
            refuse_other_groups(resumed.path, stored_groups, self._optimizer_groups)
        advance_scheduler(trainer.lr_scheduler, self.state.global_step)
        if with_state := resumed or (start.parent if self.recipe.init_optimizer_state else None):
            learner.load_optimizer_state(with_state)
        allocate_adamw_state(trainer.optimizer)
        handler.optimizer = trainer.optimizer
        handler.lr_scheduler = trainer.lr_scheduler
        self._has_loaded = True

    def _announce_stage(self, parent: Checkpoint) -> None:
        log.info(
            f"Starting a new stage from {parent.path}. The steps and the data start again from their beginning; "
            "branch_from_checkpoint would go on from its place."
        )
        if changes := parent.model.changes_to(self.identity.model):
            log.info(f"This stage changes the config:\n{changes.rstrip()}")

    def _restore(self, resumed: Checkpoint | None) -> None:
        """Bring the rest of the state to the first step."""
        state = self.state
        stored = resumed.manifest["trainer"] if resumed else {}
        state.log_history = self.world.first(lambda: self.folder.rewind_metrics(state.global_step))
        state.epoch = self.position / self.source.steps_per_epoch
        state.max_steps = self.run.schedule.steps
        state.num_train_epochs = math.ceil(state.max_steps / self.source.steps_per_epoch)
        state.train_batch_size = self.run.layout.batch
        state.compute_steps(self.trainer.args, state.max_steps)
        self._seconds = stored.get("seconds", sum(line.get("step_seconds", 0.0) for line in state.log_history))
        self._saved_at = time.time()
        self.run.objective.settled = stored.get("settled", {}) if resumed else None
        if resumed:
            state.num_input_tokens_seen = stored["tokens"]
            self._best.restore(resumed, state.log_history)
            self._show_best()
        if resumed and self.trainer.args.restore_callback_states_from_checkpoint:
            for callback in self._stateful_callbacks():
                vars(callback).update(stored["callbacks"].get(type(callback).__name__, {}))
        self.trainer.model.train()
        self._fire("on_train_begin")
        if resumed:
            name = f"random-{self.world.rank % resumed.manifest['ranks']:05}.json"
            restore_random(read_json(resumed.path / name), self.world.device)
        if "frozen" in stored:  # A callback may have frozen or unfrozen weights in the steps before.
            for name, parameter in self.learner.trained_parameters.items():
                parameter.requires_grad_(name not in stored["frozen"])

    # The steps.

    def _take_all_steps(self) -> None:
        state = self.state
        args = self.trainer.args
        per_epoch = self.source.steps_per_epoch
        first = state.global_step
        # A stop may have come between a step and its validation.
        is_owed = first and first % state.eval_steps == 0 and first >= args.eval_delay
        if is_owed or (args.eval_on_start and not first):
            self._validate()
        for epoch in range(self.position // per_epoch, state.num_train_epochs):
            if state.global_step >= state.max_steps or self.trainer.control.should_training_stop:
                break
            self._fire("on_epoch_begin")
            while self.position < (epoch + 1) * per_epoch and state.global_step < state.max_steps:
                started = time.perf_counter()
                line, flops = self._take_step(self.source.step_at(self.position))
                self._after_step(line, flops, started)
                if self.trainer.control.should_training_stop or self.trainer.control.should_epoch_stop:
                    break
            self._fire("on_epoch_end")
            self._act_on_wishes()
        self._validate()

    def _take_step(self, step: Step) -> tuple[dict[str, Any], float]:
        """Take one optimizer step. Returns its line of metrics, and its FLOPs."""
        trainer = self.trainer
        learner = self.learner
        self._fire("on_step_begin")
        objective = self.run.objective
        if objective.settled is None:
            objective.settled = objective.settle(step, learner)
        prepared = objective.prepare(step, learner)
        self._passes = 0
        loss = learner.total(trainer.training_step(trainer.model, prepared.step))
        self._passes = None
        norm = learner.gradient_norm()
        if not math.isfinite(loss + norm):
            raise NotFinite(
                f"Step {self.state.global_step + 1} is not finite: loss {loss}, gradient norm {norm}. "
                f"It was not applied. {self.source.how_to_inspect(self.position)}"
            )
        metrics = self.source.metrics | prepared.metrics | learner.metrics
        if taken := metrics.keys() & STEP_METRICS:
            raise UserError(f"The objective has a metric named '{min(taken)}', as one of the run's own is. Rename it.")

        trained = prepared.step.work
        rate = float(trainer.optimizer.param_groups[0]["lr"])
        if trained.targets:
            learner.clip_gradient(norm)
            self._fire("on_pre_optimizer_step")
        learner.apply_gradient()
        if trained.targets:
            self._fire("on_optimizer_step")
        learner.clear_gradient()
        trainer.lr_scheduler.step()

        flops = needed_flops(self.run.shape, trained) + forward_flops(self.run.shape, prepared.scored)
        self.state.global_step += 1
        self.state.epoch = self.position / self.source.steps_per_epoch
        self.state.num_input_tokens_seen += step.work.tokens
        self.state.total_flos += flops
        self._fire("on_step_end")
        counts = {
            "target_tokens": step.work.targets or trained.targets,
            "tokens": step.work.tokens,
            "computed_tokens": max(trained.computed_tokens, prepared.scored.computed_tokens),
        }
        return {"loss": loss, "grad_norm": norm, "learning_rate": rate, **counts, **metrics}, flops

    def _before_pass(self) -> None:
        """Tell the callbacks, commit a save that every rank has written, and stop if any rank has a reason."""
        if self._passes:
            self._fire("on_substep_end")
        if self._passes is not None:
            self._passes += 1
        is_writing = bool(self._pending and not self._pending.is_written)
        reason, any_is_writing = self.world.all_max([self.stopper.look(), is_writing])
        if not any_is_writing:
            self._commit_save()
        if reason:
            raise Stopped(REASONS[int(reason)])

    def _after_step(self, line: dict[str, Any], flops: float, started: float) -> None:
        """Log, validate and save, in that order, so that a checkpoint's metrics are on disk before it is."""
        control = self.trainer.control
        peak, logs = self.world.all_max([self.learner.end_step(), control.should_log or control.should_training_stop])
        seconds = time.perf_counter() - started
        self._seconds += seconds
        if logs:
            mfu = flops / seconds / self._peak_flops if self._peak_flops else None
            speed = {"step_seconds": seconds, "tokens_per_second": line["tokens"] / seconds, "mfu": mfu}
            self.trainer.log(line | speed | {"peak_memory_bytes": int(peak)})
        self._act_on_wishes()

    def _act_on_wishes(self) -> None:
        """Validate, stop and save as the callbacks wish. A callback that speaks on a single rank is heard on all."""
        self._announce_save()
        if self.world.all_max([self.trainer.control.should_evaluate])[0]:
            self._validate()
        control = self.trainer.control
        minutes = self.recipe.save_minutes
        is_save_due = bool(minutes and time.time() - self._saved_at >= 60 * minutes)
        wishes = [control.should_save or is_save_due, control.should_training_stop, control.should_epoch_stop]
        saves, stops, ends_epoch = map(bool, self.world.all_max(wishes))
        control.should_training_stop = stops
        control.should_epoch_stop = ends_epoch
        if ends_epoch:
            self._skipped += -self.position % self.source.steps_per_epoch
        if saves:
            self._save(wait=not self.recipe.async_save)

    def _validate(self) -> None:
        """Evaluate, unless this step has been evaluated, and ask for a save if the result is the best so far."""
        step = self.state.global_step
        self.trainer.control.should_evaluate = False
        if not self.run.validation:
            return
        done = [line for line in self.state.log_history if line["step"] == step and "eval_loss" in line]
        metrics = done[-1] if done else self.trainer.evaluate()
        if self.recipe.load_best_model_at_end:
            check_metric(self.recipe.best_metric, metrics)
        if self._best.consider(step, metrics):
            self._show_best()
            self.trainer.control.should_save |= bool(self.recipe.save_steps and step)

    def _show_best(self) -> None:
        best = self._best
        self.state.best_metric = best.value
        self.state.best_global_step = best.step
        self.state.best_model_checkpoint = str(best.path) if best.step and self.recipe.save_steps else None

    # Saving.

    def _save(self, wait: bool) -> None:
        step = self.state.global_step
        self.trainer.control.should_save = False
        self._commit_save()
        self._announce_save()
        if step == self._saved_step:
            return
        of_loop = self._best.to_manifest() | {
            "skipped_steps": self._skipped,
            "settled": self.run.objective.settled,
            "seconds": self._seconds,
            "tokens": self.state.num_input_tokens_seen,
            "frozen": frozen_names(self.learner.trained_parameters),
            "groups": self._optimizer_groups,
            "callbacks": {type(each).__name__: each.state()["attributes"] for each in self._stateful_callbacks()},
        }
        details = {
            "identity": self.identity.to_stored(),
            "batch_flags": batch_flags(self.recipe),
            "origin": resume_origin(self.recipe),
            "wandb_id": (self.folder.metadata().get("wandb") or {}).get("id") if self.world.rank == 0 else None,
            "trainer": of_loop,
        }
        path = checkpoint_path(self.folder.path, step)
        self._pending = self.learner.saver.start_checkpoint(
            path, self.learner.optimizer, provenance_of(self.run, step), details, in_background=not wait
        )
        self._pending_best = self._best.step
        self._saved_step = step
        self._saved_at = time.time()
        self._unannounced = self.state if wait else copy.copy(self.state)
        if wait:
            self._commit_save()
            self._announce_save()

    def _commit_save(self) -> None:
        """Wait for the save in flight, if there is one, and then delete the checkpoints beyond the limit."""
        pending = self._pending
        if not pending:
            return
        self._pending = None
        pending.commit()
        if limit := self.recipe.save_total_limit:
            self.world.first(lambda: prune(self.folder.path, self.identity, limit, self._pending_best))
        self.stopper.save_seconds = pending.seconds or self.stopper.save_seconds
        self._saved_at = time.time()
        log.info(f"Saved {pending.folder}")

    def _announce_save(self) -> None:
        """Fire `on_save` once its checkpoint exists, with the state of its step, even if training has moved on."""
        state = self._unannounced
        if state and not self._pending:
            self._unannounced = None
            wanted = self.trainer.control.should_save  # This is a later step's wish, which the stock handler clears.
            self._fire("on_save", state=state)
            self.trainer.control.should_save = wanted

    def _stateful_callbacks(self) -> list[ExportableState]:
        return [each for each in self.trainer.callback_handler.callbacks if isinstance(each, ExportableState)]

    # Ending.

    def _finish(self) -> None:
        step = self.state.global_step
        if self.recipe.save_steps:
            self._save(wait=True)
        self._commit_save()
        self._announce_save()
        if self.recipe.load_best_model_at_end and self._best.step not in (None, step):
            self.exported_step = self._load_best()
        totals = {"train_runtime": self._seconds, "train_loss": mean_loss(self.state.log_history)}
        self._fire("on_log", totals | {"epoch": self.state.epoch})
        self._fire("on_train_end")
        finish_run(
            self.run, self.learner, self.folder, step, step if self.exported_step is None else self.exported_step
        )

    def _load_best(self) -> int:
        """Load the best weights that are still whole, and return their step."""
        best = self._best
        last = int(self.state.global_step)
        for step, value, path in best.in_order(self.state.log_history):
            try:
                if not step:  # With eval_on_start, training may never have beaten its starting weights.
                    self.learner.load_weights(starting_model(self.run, "as its best ones"))
                elif step != last:
                    self.learner.load_weights(self.run.model.at(named_checkpoint(path)))
            except UserError as error:
                if step == best.step or path.exists():
                    log.warning(f"Step {step} had a better {self.recipe.best_metric}, but cannot be exported. {error}")
                continue
            log.info(f"The best {self.recipe.best_metric} was {value:.4f}, at step {step}.")
            best.value = value
            best.step = step
            self._show_best()
            return step
        return last

    def _preempt(self, reason: str, progressed: bool) -> None:
        step = self.state.global_step
        self._passes = None
        if self._has_loaded:
            self.learner.clear_gradient()
            self._save(wait=True)
            self._fire("on_train_end")

        def record() -> None:
            self.folder.update(state="preempted", step=step, stop_reason=reason)
            # With no progress, another attempt of the same length would make none either.
            if reason in OUT_OF_TIME and progressed and self.folder.in_job:
                write_text(self.folder.requeue_file, reason)

        self.world.first(record)
        log.warning(
            f"Stopped by {reason} after step {step} of {self.run.schedule.steps}. The same command resumes the run."
        )

    # Telling others.

    def record(self, line: dict[str, Any]) -> None:
        """Write a line of metrics into the run's folder, and send it to wandb."""
        if self.world.rank == 0:
            self.folder.add_metrics(line)
        if self._tracker:
            self._tracker.log(line)

    def _fire(self, event: str, *more: Any, state: TrainerState | None = None) -> None:
        fire(self.trainer, self.learner, event, *more, state=state)


def fire(trainer: "Trainer", learner: Learner, event: str, *more: Any, state: TrainerState | None = None) -> None:
    """Tell the callbacks of an event."""
    handler = getattr(trainer.callback_handler, event)
    trainer.control = handler(trainer.args, state or trainer.state, trainer.control, *more)
    learner.drop_gathered_weights()  # A callback may have run the model.
