"""The Trainer: the stock one's constructor and methods, as far as they apply. `attempt.py` has its loop.

The stock loop is private, was rewritten between transformers 4 and 5, and wraps, moves, clips and saves a model in ways
that fail on ours. Overriding the public `train` depends on none of that.
"""

import dataclasses
import math
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, TrainerCallback, TrainerControl
from transformers.trainer_utils import TrainOutput

from finetune.batching.step import Step
from finetune.config.recipe import Recipe
from finetune.learner.objectives.base import Objective
from finetune.learner.saving import refuse_foreign_folder
from finetune.models.checkpoint.format import list_checkpoints
from finetune.run import arguments, finishing, identity, validation
from finetune.run import stock as surface
from finetune.run.assembly import assemble_run
from finetune.run.best import check_metric
from finetune.run.events import fire
from finetune.run.loop import Attempt, fail_together, mean_loss
from finetune.run.profiling import Profiler
from finetune.run.progress import Progress
from finetune.run.records import describe_weights
from finetune.run.resolve import check_run, check_start
from finetune.run.run import open_validation
from finetune.run.samples import Samples
from finetune.run.script import Script
from finetune.run.second_model import Scores
from finetune.run.steps import Steps, make_loader
from finetune.run.stopping import Stopper
from finetune.run.weights import Weights
from finetune.support.console import log
from finetune.support.errors import UserError


class Trainer(surface.StockTrainer):
    """`Trainer(load_recipe("bookclaim.yaml"), callbacks=[...]).train()`, in one process or on every rank of a launcher.

    The constructor checks the settings, model and data. Weights load in `train`, `evaluate` or `save_model`.
    """

    control: TrainerControl
    optimizer: Any
    lr_scheduler: Any

    def __init__(
        self,
        recipe: Recipe | None = None,
        callbacks: Iterable[TrainerCallback] | None = (),
        *,
        objective: Objective | None = None,
        optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None = None,
        **stock_arguments: Any,
    ) -> None:
        started = time.time()
        surface.refuse_arguments(stock_arguments)
        surface.refuse_overrides(self)
        if not isinstance(recipe, Recipe):
            raise UserError('Trainer takes a recipe first: Trainer(load_recipe("bookclaim.yaml", learning_rate=...)).')
        if objective and recipe.objective_name != "sft":
            raise UserError(f"The recipe has the objective {recipe.objective_name}. Remove that, or the argument.")
        self._run = run = assemble_run(recipe, objective)
        self.recipe, self.objective = recipe, run.job.objective
        self._script, self._weights = Script(run, objective), Weights(run)
        self._scores = Scores(self._weights, run.start.second) if run.start.second else None
        self._samples = Samples(run.learner, run.folder.path / "samples.jsonl")
        stop_file = run.folder.stop_file if run.folder.in_job else None
        self._stopper = Stopper(recipe.max_runtime, stop_file, run.job.checkpoint_bytes(), started)
        self._attempt: Attempt | None = None  # while `train` runs
        self._found_finished = False  # by `train`, so that the weights to evaluate are the final ones
        if recipe.load_best_model_at_end and not self.objective.for_validation().has_step_loss:
            check_metric(recipe.best_metric, validation.metric_names(run.job.validation))

        with surface.quiet_transformers():
            super().__init__(
                model=run.engine.model,
                args=arguments.training_arguments(run.job, run.world.device.type == "cpu"),
                eval_dataset=run.job.validation or None,
                processing_class=run.learner.tokenizer,
                optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            )
        arguments.complete_arguments(self.args, run.job, recomputes=set(run.engine.decoder.memory.levels) != {"none"})
        self._fixed_arguments = {name: getattr(self.args, name) for name in arguments.FIXED}
        run.world.share_cores()

        self.remove_callback(PrinterCallback)
        own = [*arguments.reporter_callbacks(recipe.report_to), Progress(recipe.disable_tqdm)]
        if recipe.profile_steps:
            own.append(Profiler(recipe.profile_steps, run.folder.path / "profile" / f"rank-{run.world.rank}.json.gz"))
        for callback in (*own, *(callbacks or ())):
            self.add_callback(callback)
        fire(self, run, "on_init_end")

    def train(
        self,
        resume_from_checkpoint: bool | str | os.PathLike[str] | None = None,
        trial: Any = None,
        ignore_keys_for_eval: Any = None,
    ) -> TrainOutput:
        """Resume or start the run, and return when it is finished or has been preempted and saved."""
        self._check_call(resume_from_checkpoint, {"trial": trial, "ignore_keys_for_eval": ignore_keys_for_eval})
        run, world, folder = self._run, self._run.world, self._run.folder
        with self._stopper.listening(world.launch.launcher == "torchrun"):
            try:
                world.first(folder.claim)
                stored = world.first(folder.metadata)
                self._script.record(self)
                if resume_from_checkpoint is False:
                    world.first(self._refuse_to_start_again)
                if stored.get("state") == "finished":
                    self._adopt_finished(stored)
                else:
                    self._attempt = Attempt(self, run, self._weights, self._scores, self._stopper)
                    self._attempt.make()
                self._script.note_end()
            finally:
                self._attempt = None
                folder.release()
        loss = mean_loss(self.state)
        return TrainOutput(self.state.global_step, loss, {"train_loss": loss, "state": folder.state()})

    def _check_call(self, checkpoint: Any, unused: dict[str, Any]) -> None:
        surface.refuse_overrides(self)
        for name, value in unused.items():
            if value is not None:
                raise UserError(f"train's {name} does not apply in long-finetune. Run a grid with `finetune sweep`.")
        for name, value in self._fixed_arguments.items():
            if getattr(self.args, name) != value:
                raise UserError(
                    f"trainer.args.{name} was changed, but the steps follow the recipe. Set it in load_recipe."
                )
        if self.objective is not self._run.job.objective:
            raise UserError("trainer.objective was replaced, and the run has checked another. Pass it as objective=.")
        if checkpoint and checkpoint is not True:
            recipe, launch = (
                self.recipe.model_copy(update={"resume_from_checkpoint": os.fspath(checkpoint)}),
                self._run.world.launch,
            )
            checked = check_run(recipe, launch.ranks, launch.local_ranks, self.objective)
            self.recipe, self._run.job, self._run.start = recipe, checked.job, check_start(checked)
            self._scores = Scores(self._weights, self._run.start.second) if self._run.start.second else None

    def _refuse_to_start_again(self) -> None:
        folder = self._run.folder
        if self.recipe.resume_from_checkpoint or list_checkpoints(folder.path) or folder.state() == "finished":
            raise UserError(
                f"train(False) starts from step 0, but {folder.path} has work to resume, and a run is never "
                "overwritten. Call train() to carry on, or choose a new output_dir."
            )

    def _adopt_finished(self, stored: dict[str, Any]) -> None:
        run, folder = self._run, self._run.folder
        identity.refuse_changes(folder.path, stored["identity"], run.start.identity)
        mended = run.world.first(lambda: finishing.mend_export(run))
        log.info(f"The run in {folder.path} is already finished." + ("" if mended else " Nothing was changed."))
        self.state.global_step, self.state.log_history = stored["step"], folder.metrics()
        self.state.epoch, self._found_finished = stored["step"] / run.job.order.steps_per_epoch, True
        if run.engine.parameters:  # an earlier `evaluate` loaded the starting weights
            self._weights.load_newest()

    def _ensure_weights(self, newest: bool) -> None:
        self._weights.ensure(newest)
        self.state.global_step = self.state.global_step or self._weights.step or 0

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """The loss on the validation data, or on the shards at `eval_dataset`. All ranks call it together.

        It is that of the weights as they would be exported. Before `train`, those are the starting weights, unless
        the recipe names a checkpoint to resume from, or has do_train false.
        """
        run, recipe = self._run, self.recipe
        if ignore_keys:
            raise UserError("evaluate's ignore_keys does not apply: validation gathers only the loss.")
        if eval_dataset is None or eval_dataset is self.eval_dataset:
            datasets = run.job.validation
        elif self.is_in_train and metric_key_prefix == "eval":
            raise UserError("In a run, eval_loss is that of its own validation data. Give another metric_key_prefix.")
        else:
            datasets = open_validation(run.job, eval_dataset)
        if not datasets:
            raise UserError("There is nothing to evaluate on. Set tokenized_mds_validation.")
        if self._scores and not (self._attempt and datasets is run.job.validation):
            self._scores.prepare(validation.rows_to_score(run, datasets))
        self._ensure_weights(newest=self._found_finished or bool(recipe.resume_from_checkpoint) or not recipe.do_train)
        self._script.guard.check({}, {})
        with run.learner.exporter.in_place():
            sums = [
                validation.validate(run, dataset, self._scores, lambda: fire(self, run, "on_prediction_step"))
                for dataset in datasets
            ]
            if datasets is run.job.validation:
                self._samples.log(self.state.global_step, write=bool(self._attempt))
        metrics = validation.validation_metrics(datasets, sums, metric_key_prefix)
        if not math.isfinite(metrics[f"{metric_key_prefix}_loss"]):
            fail_together(run, self._attempt, f"The validation loss at step {self.state.global_step} is not finite.")
        self.log(dict(metrics))
        due = self.control.should_evaluate  # a callback's call must not cancel the run's own validation
        fire(self, run, "on_evaluate", metrics)
        self.control.should_evaluate = due
        return metrics

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        line = {"step": self.state.global_step, "epoch": self.state.epoch, **logs}
        if self._attempt:
            self._attempt.record(line)
        self.state.log_history.append(line)
        # Integrations take numbers only.
        fire(self, self._run, "on_log", {key: x for key, x in line.items() if x is not None and key != "step"})

    def save_model(self, output_dir: str | os.PathLike[str] | None = None, **_: Any) -> None:
        """Write the present weights as a Hugging Face model, by default into the run. All ranks call it together."""
        run, adapter, second = self._run, self._run.job.spec.adapter, self._run.start.second
        folder = Path(output_dir).expanduser() if output_dir else run.folder.path
        if folder.resolve() != run.folder.path.resolve():
            inputs = [
                run.learner.exporter.base,
                adapter and adapter.folder,
                second and second.saved and second.saved.files,
            ]
            run.world.first(lambda: refuse_foreign_folder(folder, inputs, describe_weights(run, 0)["run"]))
        elif not self.is_in_train:
            if run.world.first(run.folder.state) == "finished":
                run.world.first(lambda: finishing.mend_export(run))
                return
            if not run.world.first(run.folder.metadata):
                raise UserError(f"{folder} is for the run, which has not begun. Give save_model another folder.")
        self._ensure_weights(newest=True)
        finishing.export_model(
            run, folder, self.state.global_step if self._weights.step is None else self._weights.step
        )

    # The loop calls these, and a subclass may override them.

    def training_step(self, model: Any, inputs: Step, num_items_in_batch: Any = None) -> torch.Tensor:
        """Forward and backward through all of a step's micro-batches. Returns this rank's share of the loss."""
        self._script.guard.check(self._run.engine.parameters, self._run.engine.own_parameters)
        return self._run.learner.run(inputs, self.objective)

    def get_train_dataloader(self) -> Any:
        """One batch is one optimizer step, already cut for this rank, so accelerate must not shard it again."""
        job, per_epoch = self._run.job, self._run.job.order.steps_per_epoch
        steps = Steps(
            job.train,
            job.order.rows,
            job.planner,
            self.recipe.token_scaled_loss,
            self._run.world.rank,
            job.order.shares,
        )
        first = self._attempt.position if self._attempt else self.state.global_step
        to_the_epoch_s_end = range(first, math.ceil(job.schedule.steps / per_epoch) * per_epoch)
        return make_loader(steps, to_the_epoch_s_end, self.recipe.dataloader_num_workers)

    def get_decay_parameter_names(self, model: Any) -> list[str]:
        """The matrices. Norm weights and biases get no weight decay."""
        return [name for name, parameter in model.named_parameters() if parameter.ndim > 1]

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> tuple[Any, dict[str, Any]]:
        betas = args.adam_beta1, args.adam_beta2
        return torch.optim.AdamW, {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon, "fused": True}

    def create_optimizer(self, model: Any = None) -> Any:
        """Parameters that the user froze are included, and get no state, so that a callback can unfreeze them."""
        if self.optimizer is None:
            decayed, named = set(self.get_decay_parameter_names(self.model)), self._run.engine.own_parameters.items()
            groups = [
                {"params": [p for name, p in named if name in decayed], "weight_decay": self.args.weight_decay},
                {"params": [p for name, p in named if name not in decayed], "weight_decay": 0.0},
            ]
            kind, options = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(self.args, self.model)
            self.optimizer = kind(groups, **options)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None:
            schedule = dataclasses.replace(self._run.job.schedule, steps=num_training_steps)
            self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer or self.optimizer, schedule.factor)
        return self.lr_scheduler

    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None:
        self.optimizer = self.create_optimizer() or self.optimizer
        self.lr_scheduler = self.create_scheduler(num_training_steps, self.optimizer) or self.lr_scheduler

    def get_optimizer_group(self, param: Any = None) -> Any:
        """The stock one compares tensors by value, which fails."""
        if self.optimizer is None:
            raise UserError("There is no optimizer until `train` has begun.")
        groups = self.optimizer.param_groups
        own = (group for group in groups if any(parameter is param for parameter in group["params"]))
        return next(own, [group["params"] for group in groups])

    def get_total_train_batch_size(self, args: Any = None) -> int:
        return self._run.job.layout.batch

    def get_sp_size(self) -> int:
        return self._run.job.layout.sequence
