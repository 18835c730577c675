"""The Trainer. It keeps the stock one's callbacks, state, control flow and integrations, and runs its own short loop.

The stock loop is private, was rewritten between transformers 4 and 5, and wraps, moves, clips and saves a model in ways
that fail on ours. Overriding the public `train` depends on none of that. Its other methods are in `methods.py`.
"""

import contextlib
import copy
import dataclasses
import math
import os
import time
from collections.abc import Iterator
from typing import Any

from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import TrainOutput

from finetune.batching.step import Step
from finetune.checkpoint import resume
from finetune.checkpoint.format import Checkpoint, list_checkpoints, named_checkpoint
from finetune.checkpoint.save import Saver
from finetune.checkpoint.state import TrainState, restore_random
from finetune.console import command, log
from finetune.errors import UserError
from finetune.planning.concerns import concerns
from finetune.planning.flops import forward_flops, needed_flops
from finetune.runs.diagnosis import ATTEMPT_MARK
from finetune.runs.watchdog import watched
from finetune.storage import read_json, write_text
from finetune.training import endpoints, script, stock
from finetune.training.callbacks.progress import summarise
from finetune.training.callbacks.tracking import Tracker
from finetune.training.loader import planning
from finetune.training.methods import TrainerMethods
from finetune.training.optimizer import advance_scheduler, allocate_adamw_state, check_optimizer
from finetune.training.preflight import check_run, check_start
from finetune.training.records import begin_attempt, describe_weights
from finetune.training.scoring import Scorer
from finetune.training.stopping import OUT_OF_TIME, Stopped


class Trainer(TrainerMethods):
    """`Trainer(load_recipe("bookclaim.yaml"), callbacks=[...]).train()`, in one process or on every rank of a launcher.

    The constructor checks the settings, model and data. Weights load in `train`, `evaluate` or `save_model`.
    """

    def train(
        self,
        resume_from_checkpoint: bool | str | os.PathLike[str] | None = None,
        trial: Any = None,
        ignore_keys_for_eval: Any = None,
    ) -> TrainOutput:
        """Resume or start the run, and return when it is finished or has been preempted and saved."""
        self._check_call(resume_from_checkpoint, {"trial": trial, "ignore_keys_for_eval": ignore_keys_for_eval})
        world, folder = self._world, self._folder
        with self._stopper.listening(world.launch.launcher == "torchrun"):
            try:
                world.first(folder.claim)
                stored = world.first(folder.metadata)
                chosen = self._record_script()
                if resume_from_checkpoint is False:
                    world.first(self._refuse_to_start_again)
                if stored.get("state") == "finished":
                    self._adopt_finished(stored)
                else:
                    self._attempt()
                self._frozen = chosen, script.frozen_names(self._engine.own_parameters)
            finally:
                folder.release()
        return TrainOutput(
            self.state.global_step, self._mean_loss(), {"train_loss": self._mean_loss(), "state": folder.state()}
        )

    # Starting and ending an attempt.

    def _check_call(self, checkpoint: Any, unused: dict[str, Any]) -> None:
        stock.refuse_overrides(self)
        for name, value in unused.items():
            if value is not None:
                raise UserError(f"train's {name} does not apply in long-finetune. Run a grid with `finetune sweep`.")
        for name, value in self._fixed_arguments.items():
            if getattr(self.args, name) != value:
                raise UserError(
                    f"trainer.args.{name} was changed, but the steps follow the recipe. Set it in load_recipe."
                )
        if checkpoint and checkpoint is not True:
            recipe = self.recipe.model_copy(update={"resume_from_checkpoint": os.fspath(checkpoint)})
            launch = self._world.launch
            checked = check_run(recipe, launch.ranks, launch.local_ranks)
            self._use(dataclasses.replace(self._run, job=checked.job, start=check_start(checked)))

    def _record_script(self) -> list[str]:
        """Add the script's choices to the run's identity. Returns the weights that it has frozen."""
        run, frozen = self._run, script.frozen_names(self._engine.own_parameters)
        if self._frozen and self._frozen[1] == frozen:  # any change since the last `train` was a callback's
            frozen = self._frozen[0]
        self._guard.check(dict(self.model.named_parameters()), self._engine.own_parameters)
        if not run.start.origin.first_identity:
            identity = {key: x for key, x in run.start.identity.items() if not key.startswith(resume.SCRIPT)}
            identity |= self._script | script.describe_choices(self, frozen)
            if record := self._world.first(lambda: resume.earlier(self.recipe, self._folder)):
                resume.refuse_another_script(record["path"], record["identity"], identity)
            elif run.start.origin.parent and self.recipe.branch_from_checkpoint:
                parent = run.start.origin.parent
                resume.refuse_another_script(parent.path, parent.manifest["identity"], identity, is_branch=True)
            self._use(dataclasses.replace(run, start=dataclasses.replace(run.start, identity=identity)))
        return frozen

    def _refuse_to_start_again(self) -> None:
        if (
            self.recipe.resume_from_checkpoint
            or list_checkpoints(self._folder.path)
            or self._folder.state() == "finished"
        ):
            raise UserError(
                f"train(False) starts from step 0, but {self._folder.path} has work to resume, and a run is never "
                "overwritten. Call train() to carry on, or choose a new output_dir."
            )

    def _adopt_finished(self, stored: dict[str, Any]) -> None:
        resume.refuse_changes(self._folder.path, stored["identity"], self._run.start.identity)
        mended = self._world.first(lambda: endpoints.mend_export(self._run))
        log.info(f"The run in {self._folder.path} is already finished." + ("" if mended else " Nothing was changed."))
        self.state.global_step, self.state.log_history = stored["step"], self._folder.metrics()
        self.state.epoch, self._finished = stored["step"] / self._job.order.steps_per_epoch, True
        if self._engine.parameters:  # an earlier `evaluate` loaded the starting weights
            self._weights_step, self._at_start = endpoints.load_newest(self._run), False

    def _attempt(self) -> None:
        run, world = self._run, self._world
        resumed = endpoints.resumed_checkpoint(run)
        first_step = self.state.global_step = resumed.step if resumed else 0
        self._skipped = resumed.manifest["trainer"]["skipped_steps"] if resumed else 0
        self._weights_step, self._at_start = None, False
        begin_attempt(run, resumed)
        with watched(world, self._folder), self._tracked():
            log.debug(ATTEMPT_MARK)
            if world.rank == 0:
                log.info(summarise(run))
            for concern in concerns(self._job, world.device.type == "cpu"):
                log.warning(concern)
            try:
                self.objective.begin()
                # Workers fork before the state is loaded, or they would keep a copy of all that is on the host.
                self.callback_handler.train_dataloader = loader = self.get_train_dataloader()
                with planning(loader) as steps:
                    self._restore(resumed)
                    self._event("on_train_begin")
                    if resumed:
                        name = f"random-{world.rank % resumed.manifest['ranks']:05}.json"
                        restore_random(read_json(resumed.path / name), world.device)
                        self._freeze(resumed.manifest["trainer"].get("frozen"))
                    self._loop(steps)
            except Stopped as stop:
                self._preempt(
                    str(stop), self.state.global_step > first_step or bool(self._teacher and self._teacher.written)
                )
            else:
                self._finish()

    def _freeze(self, names: list[str] | None) -> None:
        """As at the checkpoint, since a callback may have frozen or unfrozen weights in the steps before it."""
        if names is not None:
            for name, parameter in self._engine.own_parameters.items():
                parameter.requires_grad_(name not in names)

    @contextlib.contextmanager
    def _tracked(self) -> Iterator[None]:
        if "wandb" in self.recipe.report_to and self._world.rank == 0:
            self._tracker = Tracker(self.recipe, self._folder)
        failed = self.is_in_train = True
        try:
            yield
            failed = False
        finally:
            if self._tracker:
                self._tracker.close(failed)
            self._tracker = self._saver = None
            self.is_in_train = False

    def _restore(self, resumed: Checkpoint | None) -> None:
        """Load the weights, build the optimizer and scheduler, and bring all state to the first step."""
        run, state, order, first_step = self._run, self.state, self._job.order, self.state.global_step
        self._load(resumed)
        self._saver = Saver(self._world, self.recipe, self._folder.path, run.assets, first_step)
        state.log_history = self._world.first(lambda: self._folder.rewind_metrics(first_step))
        state.epoch, state.max_steps = self._position / order.steps_per_epoch, self._job.schedule.steps
        state.train_batch_size, state.num_train_epochs = order.batch, math.ceil(state.max_steps / order.steps_per_epoch)
        state.compute_steps(self.args, state.max_steps)
        self._seconds = sum(line.get("step_seconds", 0.0) for line in state.log_history)
        if resumed:
            stored = resumed.manifest["trainer"]
            state.num_input_tokens_seen = stored["tokens"]
            self._seconds = stored.get("seconds", self._seconds)
            self._best.restore(resumed, state.log_history)
            self._show_best()
            for callback in self._stateful() if self.args.restore_callback_states_from_checkpoint else ():
                vars(callback).update(stored["callbacks"].get(type(callback).__name__, {}))
        self.model.train()

    def _load(self, resumed: Checkpoint | None) -> None:
        self._engine.allocate(self.recipe.offloads)
        if self.callback_handler.optimizer is self.optimizer:  # from an earlier `train`, and not the user's own
            self.optimizer = self.lr_scheduler = None
        if not resumed and not self.recipe.init_optimizer_state:  # first, since an optimizer may copy the weights
            endpoints.load_start(self._run)
        self.create_optimizer_and_scheduler(num_training_steps=self._job.schedule.steps)
        check_optimizer(self.optimizer, self._engine.own_parameters)
        self._groups = script.describe_groups(self.optimizer, self._engine.own_parameters)
        if resumed and resumed.manifest["identity"] == self._run.start.identity:  # not a branch's parent
            script.refuse_other_groups(
                resumed.path, resumed.manifest["trainer"].get("groups", self._groups), self._groups
            )
        advance_scheduler(self.lr_scheduler, self.state.global_step)
        if resumed:
            endpoints.load_checkpoint(self._run, resumed, self.optimizer)
            log.info(f"Resuming from {resumed.path}")
        elif self.recipe.init_optimizer_state:
            endpoints.load_start(self._run, self.optimizer)
        allocate_adamw_state(self.optimizer)
        self.callback_handler.optimizer, self.callback_handler.lr_scheduler = self.optimizer, self.lr_scheduler

    def _finish(self) -> None:
        step = exported_step = self.state.global_step
        if self.recipe.save_steps:
            self._checkpoint(wait=True)
        self._announce_save(wait=True)
        if self.recipe.load_best_model_at_end and self._best.step is not None and self._best.step != step:
            exported_step = self._weights_step = self._load_best()
        runtime = {"train_runtime": self._seconds, "train_loss": self._mean_loss(), "epoch": self.state.epoch}
        self._event("on_log", runtime)
        self._event("on_train_end")
        endpoints.finish_run(self._run, step, exported_step)

    def _load_best(self) -> int:
        """Load the best weights that are still whole, and return their step."""
        run, best, last = self._run, self._best, self.state.global_step
        for step, value, path in best.in_order(self.state.log_history):
            try:
                if not step:  # with eval_on_start, training may never have beaten its starting weights
                    endpoints.load_start(run)
                elif step != last:
                    endpoints.load_checkpoint(run, endpoints.verified(run, named_checkpoint(path)))
            except UserError as error:
                if step == best.step or path.exists():
                    log.warning(f"Step {step} had a better {best.metric}, but cannot be exported. {error}")
                continue
            log.info(f"The best {best.metric} was {value:.4f}, at step {step}.")
            best.value, best.step = value, step
            self._show_best()
            return step
        return last

    def _preempt(self, reason: str, progressed: bool) -> None:
        step = self.state.global_step
        if self._saver:  # otherwise training had not begun
            self.model.zero_grad()
            self._checkpoint(wait=True)
            self._event("on_train_end")

        def record() -> None:
            self._folder.update(state="preempted", step=step, stop_reason=reason)
            # With no progress, another attempt of the same length would make none either.
            if reason in OUT_OF_TIME and progressed and self._folder.in_job:
                write_text(self._folder.requeue_file, reason)

        self._world.first(record)
        log.warning(
            f"Stopped by {reason} after step {step} of {self._job.schedule.steps}. The same command resumes the run."
        )

    # The loop.

    def _loop(self, steps: Iterator[Step]) -> None:
        state, per_epoch = self.state, self._job.order.steps_per_epoch
        first, planned = state.global_step, self._position
        # A stop may have come between a step and its validation.
        owed = first and self._job.validation and first % state.eval_steps == 0 and first >= self.args.eval_delay
        if owed or (self.args.eval_on_start and not first):
            self._validate()
        for epoch in range(self._position // per_epoch, state.num_train_epochs):
            if state.global_step >= state.max_steps or self.control.should_training_stop:
                break
            self._event("on_epoch_begin")
            while self._position < (epoch + 1) * per_epoch and state.global_step < state.max_steps:
                started = time.perf_counter()
                for _ in range(self._position - planned):  # the rest of an epoch that a callback ended
                    next(steps)
                planned = self._position + 1
                self._after_step(self._take_step(next(steps)), started)
                if self.control.should_training_stop or self.control.should_epoch_stop:
                    break
            self._event("on_epoch_end")
            self._act_on_wishes()
        self._validate()

    def _take_step(self, step: Step) -> dict[str, Any]:
        """Take one optimizer step, and return its line of metrics."""
        state, work, engine = self.state, step.work, self._engine
        self._event("on_step_begin")
        prepared = self.objective.prepare(step, Scorer(engine, self._job.planner, self._poll))
        loss, norm = engine.totals(self.training_step(self.model, prepared.step))
        if not math.isfinite(loss + norm):
            self._fail_together(self._not_finite(loss, norm))
        rate = float(self.optimizer.param_groups[0]["lr"])
        if prepared.step.work.targets:
            engine.clip(norm, self.recipe.max_grad_norm)
            self._event("on_pre_optimizer_step")
        self.optimizer.step()  # with no target there are no gradients, and it changes nothing
        if prepared.step.work.targets:
            self._event("on_optimizer_step")
        self.model.zero_grad()
        self.lr_scheduler.step()
        state.global_step += 1
        state.epoch = self._position / self._job.order.steps_per_epoch
        state.num_input_tokens_seen += work.tokens
        flops = needed_flops(self._job.shape, prepared.step.work) + forward_flops(self._job.shape, prepared.scored)
        state.total_flos += flops
        self._event("on_step_end")
        counts = {
            "target_tokens": work.targets or prepared.step.work.targets,
            "tokens": work.tokens,
            "computed_tokens": work.computed_tokens,
        }
        return {"loss": loss, "grad_norm": norm, "learning_rate": rate, **counts, **prepared.metrics, "flops": flops}

    def _not_finite(self, loss: float, norm: float) -> str:
        found = [(self._job.train[d].shards, row) for d, row in self._job.order.rows(self._position)]
        rows = [f"{command('inspect', s.location, '--row', row)}  # {s.where(row)}" for s, row in found]
        return (
            f"Step {self.state.global_step + 1} is not finite: loss {loss}, gradient norm {norm}. It was not applied. "
            "Check its rows:\n  " + "\n  ".join(rows)
        )

    def _after_step(self, line: dict[str, Any], started: float) -> None:
        """Log, validate and save, in that order, so that a checkpoint's metrics are on disk before it is."""
        control, flops = self.control, line.pop("flops")
        own_peak = self._engine.end_step(self.recipe.cuda_empty_cache)
        peak, logs = self._world.all_max([own_peak, control.should_log or control.should_training_stop])
        seconds = time.perf_counter() - started
        self._seconds += seconds
        if logs:
            mfu = flops / seconds / self._peak_flops if self._peak_flops else None
            speed = {"step_seconds": seconds, "tokens_per_second": line["tokens"] / seconds, "mfu": mfu}
            self.log(line | speed | {"peak_memory_bytes": int(peak)})
        self._act_on_wishes()

    def _act_on_wishes(self) -> None:
        """Validate, stop and save as the callbacks wish. One that speaks on a single rank is heard on all."""
        assert self._saver
        self._announce_save(wait=False)
        if self._world.all_max([self.control.should_evaluate])[0]:
            self._validate()
        control = self.control
        wishes = control.should_save or self._saver.due, control.should_training_stop, control.should_epoch_stop
        saves, control.should_training_stop, control.should_epoch_stop = map(bool, self._world.all_max(wishes))
        if control.should_epoch_stop:
            self._skipped += -self._position % self._job.order.steps_per_epoch
        if saves:
            self._checkpoint(wait=not self.recipe.async_save)

    def _mean_loss(self) -> float:
        losses = [line["loss"] for line in self.state.log_history if line.get("target_tokens")]
        return sum(losses) / len(losses) if losses else math.nan

    # Validation and checkpoints.

    def _validate(self) -> None:
        """Evaluate, unless this step has been, and save if the result is the best so far."""
        step, self.control.should_evaluate = self.state.global_step, False
        if not self._job.validation:
            return
        done = [line for line in self.state.log_history if line["step"] == step and "eval_loss" in line]
        if self._best.consider(step, done[-1] if done else self.evaluate()):
            self._show_best()
            self.control.should_save = self.control.should_save or bool(self.recipe.save_steps and step)

    def _show_best(self) -> None:
        state, best = self.state, self._best
        state.best_metric, state.best_global_step = best.value, best.step
        state.best_model_checkpoint = str(best.path) if best.step and self.recipe.save_steps else None

    def _stateful(self) -> list[Any]:
        return [callback for callback in self.callback_handler.callbacks if isinstance(callback, ExportableState)]

    def _checkpoint(self, wait: bool) -> None:
        assert self._saver
        state, self.control.should_save = self.state, False
        self._announce_save(wait=True)
        if self._saver.step == state.global_step:
            return
        endpoints.check_finite(self._run, state.global_step)
        own = {
            **self._best.describe(),
            "tokens": state.num_input_tokens_seen,
            "skipped_steps": self._skipped,
            "seconds": self._seconds,
            "frozen": script.frozen_names(self._engine.own_parameters),
            "groups": self._groups,
            "callbacks": {type(callback).__name__: callback.state()["attributes"] for callback in self._stateful()},
        }
        trained = TrainState(self._engine.own_parameters, self.optimizer)
        wandb_id = (self._folder.metadata().get("wandb") or {}).get("id") if self._world.rank == 0 else None
        manifest = describe_weights(self._run, state.global_step) | trained.describe()
        self._saver.save(trained.tensors(), manifest | {"trainer": own, "wandb_id": wandb_id}, wait)
        self._unannounced = state if wait else copy.copy(state)
        self._announce_save(wait=False)

    def _announce_save(self, wait: bool) -> None:
        """Fire `on_save` once the checkpoint exists, with the state of its step even if training has moved on."""
        assert self._saver
        if wait:
            self._saver.finish()
        if self._unannounced and not self._saver.pending:
            state, self._unannounced, wanted = self._unannounced, None, self.control.should_save
            self._event("on_save", state=state)
            self.control.should_save = wanted  # a later step's, which the stock handler would clear
