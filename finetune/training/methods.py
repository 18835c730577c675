"""The Trainer's constructor, and the stock methods that its loop calls and a subclass may override."""

import dataclasses
import math
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

import torch
from transformers import PrinterCallback, TrainerCallback, TrainerControl

from finetune.batching.step import Step
from finetune.checkpoint import resume
from finetune.checkpoint.save import Saver
from finetune.config.recipe import Recipe
from finetune.devices import device_name
from finetune.errors import RunError, UserError, nearest
from finetune.objectives.selective import Selective
from finetune.objectives.sft import Objective
from finetune.planning.gpus import recognise
from finetune.planning.job import open_validation
from finetune.storage import digest
from finetune.training import arguments, endpoints, script, stock
from finetune.training.assembly import Run, assemble_run
from finetune.training.best import Best
from finetune.training.callbacks.profiling import Profiler
from finetune.training.callbacks.progress import Progress
from finetune.training.callbacks.tracking import Tracker
from finetune.training.loader import Steps, make_loader
from finetune.training.stopping import REASONS, Stopped, Stopper
from finetune.training.teacher import TeacherLosses
from finetune.training.validation import metric_names, validation_metrics, validation_steps


class TrainerMethods(stock.StockTrainer):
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
        stock.refuse_arguments(stock_arguments)
        stock.refuse_overrides(self)
        if not isinstance(recipe, Recipe):
            raise UserError('Trainer takes a recipe first: Trainer(load_recipe("bookclaim.yaml", learning_rate=...)).')
        if objective and recipe.teacher_name_or_path:
            raise UserError("teacher_name_or_path is an objective of its own. Remove it, or the objective argument.")
        run = self._use(assemble_run(recipe))
        self._teacher = run.start.teacher and TeacherLosses(run.job, run.start.teacher, run.engine.mesh, self._poll)
        selective = self._teacher and Selective(self._teacher, recipe.selection_scheme, recipe.selection_ratio)
        self.objective = selective or objective or Objective()
        self._script = script.describe_objective(objective)  # now, before it can keep counts of its own
        self._guard = script.ModelGuard(run.engine.model)
        names = metric_names(run.job.validation)
        if recipe.load_best_model_at_end and recipe.best_metric not in names:
            hint = nearest(recipe.best_metric or "", names)
            raise UserError(f"metric_for_best_model names no metric.{hint} There are: {', '.join(names)}.")

        with stock.quiet_transformers():
            super().__init__(
                model=run.engine.model,
                args=arguments.training_arguments(run.job, run.world.device.type == "cpu"),
                eval_dataset=run.job.validation or None,
                processing_class=run.tokenizer,
                optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            )
        arguments.complete_arguments(self.args, run.job, recomputes=set(run.engine.decoder.memory.levels) != {"none"})
        self._fixed_arguments = {name: getattr(self.args, name) for name in arguments.FIXED}
        run.world.share_cores()

        gpu = recognise(device_name(run.world.device)) if recipe.bf16 else None
        self._peak_flops = gpu.flops * run.world.size if gpu else None
        stop_file = run.folder.stop_file if run.folder.in_job else None
        self._stopper = Stopper(recipe.max_runtime, stop_file, run.job.checkpoint_bytes(), started)
        validation = digest(run.job.validation_fingerprint)
        self._best = Best(recipe.best_metric, bool(self.args.greater_is_better), run.folder.path, validation)
        self._saver: Saver | None = None
        self._tracker: Tracker | None = None
        self._finished = False  # found so by `train`, so that the weights to load are the final ones
        self._weights_step: int | None = None  # of the weights, if they were loaded for `save_model` or `evaluate`
        self._at_start = False  # whether `evaluate` has loaded the starting weights of a run that is further on
        self._frozen: tuple[list[str], list[str]] | None = None  # as the script chose them, and as `train` left them
        self._groups: list[dict[str, Any]] = []  # the optimizer's arguments
        self._seconds = 0.0  # of all the run's steps
        self._skipped = 0  # steps of data that `should_epoch_stop` has passed over
        self._unannounced: Any = None  # the state at a save whose `on_save` is still to come

        self.remove_callback(PrinterCallback)
        own = [*arguments.reporter_callbacks(recipe.report_to), Progress(recipe.disable_tqdm)]
        if recipe.profile_steps:
            own.append(Profiler(recipe.profile_steps, run.folder.path / "profile" / f"rank-{run.world.rank}.json.gz"))
        for callback in (*own, *(callbacks or ())):
            self.add_callback(callback)
        self._event("on_init_end")

    def _use(self, run: Run) -> Run:
        self.recipe, self._run = run.job.recipe, run
        self._job, self._folder, self._world, self._engine = run.job, run.folder, run.world, run.engine
        return run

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
            decayed, named = set(self.get_decay_parameter_names(self.model)), self._engine.own_parameters.items()
            groups = [
                {"params": [p for name, p in named if name in decayed], "weight_decay": self.args.weight_decay},
                {"params": [p for name, p in named if name not in decayed], "weight_decay": 0.0},
            ]
            kind, options = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(self.args, self.model)
            self.optimizer = kind(groups, **options)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None:
            schedule = dataclasses.replace(self._job.schedule, steps=num_training_steps)
            self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer or self.optimizer, schedule.factor)
        return self.lr_scheduler

    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None:
        self.optimizer = self.create_optimizer() or self.optimizer
        self.lr_scheduler = self.create_scheduler(num_training_steps, self.optimizer) or self.lr_scheduler

    def get_train_dataloader(self) -> Any:
        """One batch is one optimizer step, already cut for this rank, so accelerate must not shard it again."""
        job, per_epoch = self._job, self._job.order.steps_per_epoch
        steps = Steps(
            job.train, job.order.rows, job.planner, self.recipe.token_scaled_loss, self._world.rank, job.order.shares
        )
        to_the_epoch_s_end = range(self._position, math.ceil(job.schedule.steps / per_epoch) * per_epoch)
        return make_loader(steps, to_the_epoch_s_end, self.recipe.dataloader_num_workers)

    def training_step(self, model: Any, inputs: Step, num_items_in_batch: Any = None) -> torch.Tensor:
        """Forward and backward through all of a step's micro-batches. Returns this rank's share of the loss."""
        total = torch.zeros((), device=self._world.device)
        self._guard.check(self._engine.parameters, self._engine.own_parameters)
        for number, batch in enumerate(inputs.micro_batches):
            if number:
                self._event("on_substep_end")
            self._poll()
            total += self._engine.run(batch, self.objective)
        return total

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """The loss on the validation data, or on the shards at `eval_dataset`. All ranks call it together.

        It is that of the weights as they would be exported. Before `train`, those are the starting weights, unless
        the recipe names a checkpoint to resume from, or has do_train false.
        """
        if ignore_keys:
            raise UserError("evaluate's ignore_keys does not apply: validation gathers only the loss.")
        if eval_dataset is None or eval_dataset is self.eval_dataset:
            datasets = self._job.validation
        elif self.is_in_train and metric_key_prefix == "eval":
            raise UserError("In a run, eval_loss is that of its own validation data. Give another metric_key_prefix.")
        else:
            datasets = open_validation(self._job, eval_dataset)
        if not datasets:
            raise UserError("There is nothing to evaluate on. Set tokenized_mds_validation.")
        self._ensure_weights(
            newest=self._finished or bool(self.recipe.resume_from_checkpoint) or not self.recipe.do_train
        )
        self._guard.check({}, {})
        with endpoints.as_exported(self._run):
            sums = [self._summed_loss(dataset) for dataset in datasets]
        metrics = validation_metrics(datasets, sums, metric_key_prefix)
        if not math.isfinite(metrics[f"{metric_key_prefix}_loss"]):
            self._fail_together(f"The validation loss at step {self.state.global_step} is not finite.")
        self.log(dict(metrics))
        due = self.control.should_evaluate  # a callback's call must not cancel the run's own validation
        self._event("on_evaluate", metrics)
        self.control.should_evaluate = due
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

    def save_model(self, output_dir: str | os.PathLike[str] | None = None, **_: Any) -> None:
        """Write the present weights as a Hugging Face model, by default into the run. All ranks call it together."""
        folder = Path(output_dir).expanduser() if output_dir else self._folder.path
        is_own = folder.resolve() == self._folder.path.resolve()
        if not is_own:
            self._world.first(lambda: endpoints.refuse_foreign_folder(self._run, folder))
        if is_own and not self.is_in_train:
            if self._world.first(self._folder.state) == "finished":
                self._world.first(lambda: endpoints.mend_export(self._run))
                return
            if not self._world.first(self._folder.metadata):
                raise UserError(f"{folder} is for the run, which has not begun. Give save_model another folder.")
        self._ensure_weights(newest=True)
        endpoints.export_model(
            self._run, folder, self.state.global_step if self._weights_step is None else self._weights_step
        )

    def get_optimizer_group(self, param: Any = None) -> Any:
        """The stock one compares tensors by value, which fails."""
        if self.optimizer is None:
            raise UserError("There is no optimizer until `train` has begun.")
        groups = self.optimizer.param_groups
        own = (group for group in groups if any(parameter is param for parameter in group["params"]))
        return next(own, [group["params"] for group in groups])

    def get_total_train_batch_size(self, args: Any = None) -> int:
        return self._job.layout.batch

    def get_sp_size(self) -> int:
        return self._job.layout.sequence

    def _ensure_weights(self, newest: bool) -> None:
        """Load the run's newest weights, or else its starting ones, unless those or later ones are there."""
        if newest and (self._at_start or not self._engine.parameters):
            self._weights_step, self._at_start = endpoints.load_newest(self._run), False
            self.state.global_step = self.state.global_step or self._weights_step
        elif not self._engine.parameters:
            endpoints.load_start(self._run)
            self._at_start = bool(self._run.start.origin.earlier)

    def _fail_together(self, message: str) -> NoReturn:
        """Stop on every rank. All are healthy and here, so a save in flight can still be committed."""
        if self._saver:
            self._saver.finish()
        raise RunError(f"{message}\n{resume.advice_after_divergence(self._folder.path, self.recipe)}")

    @property
    def _position(self) -> int:
        """The number of the next step's rows in the order of the data."""
        return int(self.state.global_step + self._skipped)

    def _poll(self) -> None:
        """Before each micro-batch: commit a save that every rank has written, and stop if any rank has a reason."""
        if not self.is_in_train:
            return
        saver = self._saver
        self._stopper.save_seconds = (saver and saver.seconds) or self._stopper.save_seconds
        reason, writing = self._world.all_max([self._stopper.look(), bool(saver and saver.writing)])
        if saver and not writing:
            saver.finish()
        if reason:
            raise Stopped(REASONS[int(reason)])

    def _event(self, name: str, *more: Any, state: Any = None) -> None:
        self.control = getattr(self.callback_handler, name)(self.args, state or self.state, self.control, *more)
        self._engine.drop_gathered_weights()  # a callback may have run the model

    @torch.no_grad()
    def _summed_loss(self, dataset: Any) -> tuple[float, int]:
        total, targets = 0.0, 0
        for step in validation_steps(dataset, self._job.planner, self.recipe.max_eval_rows, self._world.rank):
            for batch in step.micro_batches:
                self._poll()
                total += float(self._engine.run(batch, Objective())) * step.work.targets
                self._event("on_prediction_step")
            targets += step.work.targets
        return self._world.all_reduce([total])[0], targets
