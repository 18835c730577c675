"""The Trainer: the stock Trainer's constructor and methods, as a face on a `Run`, a `Learner` and the `Loop`.

The stock loop is private, was rewritten between transformers 4 and 5, and wraps, moves, clips and saves a model in ways
that fail on ours. Overriding the public `train` depends on none of that.
"""

import math
import os
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, TrainerCallback, TrainerControl
from transformers.trainer_utils import TrainOutput

from finetune.batching.step import Step
from finetune.config.recipe import Recipe
from finetune.data.shards.mixture import Dataset
from finetune.engine.parallel.ring import load_library
from finetune.learner.learner import Learner
from finetune.learner.objectives.base import Objective
from finetune.learner.objectives.choice import check_columns
from finetune.learner.optimizer import decayed_names, default_optimizer, parameter_groups
from finetune.learner.owner import refuse_foreign_folder
from finetune.learner.setup import join_for
from finetune.models.adapter import adapter_folder
from finetune.models.checkpoint.format import list_checkpoints
from finetune.models.model import Model
from finetune.models.opening import open_model
from finetune.run import stock
from finetune.run.checkpoints import StoredWork, stored_work
from finetune.run.checks import check_settings, check_tokenizer_of, check_weights
from finetune.run.identity import refuse_changes
from finetune.run.inputs import own_folder
from finetune.run.loop import Loop, fire, mean_loss
from finetune.run.online import OnlineSteps
from finetune.run.profiling import Profiler
from finetune.run.progress import Progress
from finetune.run.records import mend_export, provenance_of
from finetune.run.resolve import open_datasets, resolve, suited_datasets
from finetune.run.run import Run
from finetune.run.script import Script
from finetune.run.second_model import Scores, starting_model
from finetune.run.steps import ShardSteps, StepSource, make_loader
from finetune.run.stopping import Stopper
from finetune.run.validation import Samples, check_metric, metric_names, rows_to_score, validate
from finetune.support.console import log, set_console
from finetune.support.errors import NotFinite, UserError, first_line
from finetune.support.launch import Launch, detect_launch


class Trainer(stock.StockTrainer):
    """Trains a recipe, in one process or on every rank of a launcher.

    The constructor checks the settings, the model and the data. The weights load in `train`, `evaluate` or
    `save_model`, which all ranks call together.

    Args:
        recipe: What `load_recipe` returns.
        callbacks: Stock `TrainerCallback` objects.
        objective: A loss of your own, in place of the recipe's.
        optimizer_cls_and_kwargs: A torch optimizer's class and its arguments, in place of AdamW.
        **stock_arguments: The stock Trainer's other arguments are refused, each with what to do in its place.

    Example:
        >>> Trainer(load_recipe("bookclaim.yaml", learning_rate=2e-6)).train()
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
        stock.refuse_arguments(stock_arguments)
        stock.refuse_overrides(self)
        if not isinstance(recipe, Recipe):
            raise UserError('Trainer takes a recipe first: Trainer(load_recipe("bookclaim.yaml", learning_rate=...)).')
        if objective and recipe.objective_name != "sft":
            raise UserError(f"The recipe has the objective {recipe.objective_name}. Remove that, or the argument.")
        launch = detect_launch()
        set_console(recipe.log_level, launch.rank)
        self._folder = own_folder(recipe)
        run = _checked_run(recipe, launch, objective)
        self.objective = run.objective
        self._learner = Learner.build(run.model, recipe, join_for(recipe, launch), run.layout)
        self._adopt(run)
        self._script = Script(self._learner, objective)
        self._samples = Samples(self._learner, self._folder.path / "samples.jsonl")
        stop_file = self._folder.stop_file if self._folder.in_job else None
        self._stopper = Stopper(recipe.max_runtime, stop_file, run.checkpoint_bytes(), started)
        self._loop: Loop | None = None  # It is set while `train` runs.
        self._weights_step: int | None = None  # The step of the loaded weights, if that is not the Trainer's step.
        self._has_outdated_weights = False  # True while it holds the starting weights of a run that is further on.
        self._found_finished = False  # True once `train` has found the run finished.

        with stock.quiet_transformers():
            super().__init__(
                model=self._learner.model,
                args=stock.training_arguments(run, self._learner.world.device.type == "cpu"),
                eval_dataset=run.validation or None,
                processing_class=self._learner.tokenizer,
                optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            )
        self._fixed_arguments = stock.complete_arguments(self.args, run, self._learner.memory)
        self._learner.world.share_cores()

        self.remove_callback(PrinterCallback)
        own = [*stock.reporter_callbacks(recipe.report_to), Progress(recipe.disable_tqdm)]
        if recipe.profile_steps:
            own.append(Profiler(recipe.profile_steps, self._folder.path / "profile" / f"rank-{launch.rank}.json.gz"))
        for callback in (*own, *(callbacks or ())):
            self.add_callback(callback)
        fire(self, self._learner, "on_init_end")

    def _adopt(self, run: Run) -> None:
        if run.recipe.load_best_model_at_end and not run.objective.for_validation().has_step_loss:
            check_metric(run.recipe.best_metric, metric_names(run.validation))
        self._run = run
        self.recipe = run.recipe
        self._learner.expect(run.workload)
        self._online = OnlineSteps(run, self._learner, self._folder) if run.recipe.scorer else None
        self._scores = Scores(run, self._learner) if run.second_model and not self._online else None

    # Training.

    def train(
        self,
        resume_from_checkpoint: bool | str | os.PathLike[str] | None = None,
        trial: Any = None,
        ignore_keys_for_eval: Any = None,
    ) -> TrainOutput:
        """Resume or start the run, and return when it is finished, or has been stopped and saved.

        Args:
            resume_from_checkpoint: A checkpoint to resume from, in place of the run's newest. False insists on starting
                at step 0, and is refused if that would discard work.
            trial: Refused. `finetune sweep` runs a grid.
            ignore_keys_for_eval: Refused. Validation gathers only the loss.

        Returns:
            The stock `TrainOutput`. Its `metrics["state"]` is `finished` or `preempted`.

        Example:
            >>> trainer.train("runs/mine/checkpoint-500")
        """
        self._check_call({"trial": trial, "ignore_keys_for_eval": ignore_keys_for_eval})
        if resume_from_checkpoint and resume_from_checkpoint is not True:
            self._resume_from(os.fspath(resume_from_checkpoint))
        run = self._run
        learner = self._learner
        folder = self._folder
        world = learner.world
        with self._stopper.listening(world.launch.launcher == "torchrun"):
            try:
                world.first(folder.claim)
                earlier = world.first(lambda: stored_work(run.recipe, folder))
                identity = self._script.checked_identity(self, run, earlier)
                if resume_from_checkpoint is False:
                    world.first(self._refuse_to_start_again)
                if earlier and earlier.is_finished:
                    self._adopt_finished(earlier)
                else:
                    self._weights_step = None
                    self._has_outdated_weights = False
                    source: StepSource = self._online or ShardSteps(run, self._scores, self._open_loader)
                    self._loop = Loop(self, run, identity, learner, folder, source, self._stopper)
                    self._loop.train()
                    self._weights_step = self._loop.exported_step
                self._script.note_end()
            finally:
                self._loop = None
                folder.release()
        loss = mean_loss(self.state.log_history)
        return TrainOutput(self.state.global_step, loss, {"train_loss": loss, "state": folder.state()})

    def _check_call(self, unused: dict[str, Any]) -> None:
        stock.refuse_overrides(self)
        for name, value in unused.items():
            if value is not None:
                raise UserError(f"train's {name} does not apply in long-finetune. Run a grid with `finetune sweep`.")
        for name, value in self._fixed_arguments.items():
            if getattr(self.args, name) != value:
                raise UserError(
                    f"trainer.args.{name} was changed, but the steps follow the recipe. Set it in load_recipe."
                )
        if self.objective is not self._run.objective:
            raise UserError("trainer.objective was replaced, and the run has checked another. Pass it as objective=.")

    def _resume_from(self, checkpoint: str) -> None:
        """Make the run that the recipe would give if it named this checkpoint."""
        recipe = self.recipe.model_copy(update={"resume_from_checkpoint": checkpoint})
        run = _checked_run(recipe, self._learner.world.launch, self.objective)
        if changes := self._run.model.identity.changes_to(run.model.identity):
            raise UserError(
                f"{checkpoint} is of another model than this Trainer has built:\n{changes}"
                "Give it to load_recipe as resume_from_checkpoint."
            )
        self._adopt(run)
        self._fixed_arguments = stock.complete_arguments(self.args, run, self._learner.memory)

    def _refuse_to_start_again(self) -> None:
        folder = self._folder
        if self.recipe.resume_from_checkpoint or list_checkpoints(folder.path) or folder.state() == "finished":
            raise UserError(
                f"train(False) starts from step 0, but {folder.path} has work to resume, and a run is never "
                "overwritten. Call train() to carry on, or choose a new output_dir."
            )

    def _adopt_finished(self, finished: StoredWork) -> None:
        folder = self._folder
        refuse_changes(folder.path, finished.identity, self._run.identity)
        mended = self._learner.world.first(lambda: mend_export(self._run, folder))
        log.info(f"The run in {folder.path} is already finished." + ("" if mended else " Nothing was changed."))
        self.state.global_step = folder.metadata()["step"]
        self.state.epoch = self.state.global_step / self._run.order.steps_per_epoch
        self.state.log_history = folder.metrics()
        self._found_finished = True
        if self._learner.has_weights:  # An earlier `evaluate` has loaded the starting weights.
            self._load_newest_weights()

    # Evaluating and saving.

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Return the loss, and the objective's metrics, of the weights as they would be exported.

        Before `train`, those are the starting weights, unless the recipe names a checkpoint to resume from or has
        `do_train` false.

        Args:
            eval_dataset: A folder of shards, or several, in place of the recipe's validation data.
            ignore_keys: Refused. Validation gathers only the loss.
            metric_key_prefix: The start of the metrics' names. During a run, other data needs another one.

        Example:
            >>> trainer.evaluate("data/test", metric_key_prefix="test")["test_loss"]
        """
        run = self._run
        learner = self._learner
        if ignore_keys:
            raise UserError("evaluate's ignore_keys does not apply: validation gathers only the loss.")
        is_own_data = eval_dataset is None or eval_dataset is self.eval_dataset
        if not is_own_data and self._online:
            raise UserError("An online run validates on its own held-out prompts. Use `finetune generate` for others.")
        if not is_own_data and self.is_in_train and metric_key_prefix == "eval":
            raise UserError("In a run, eval_loss is that of its own validation data. Give another metric_key_prefix.")
        datasets = run.validation if is_own_data else _other_validation(run, eval_dataset)
        if not datasets:
            raise UserError("There is nothing to evaluate on. Set tokenized_mds_validation.")
        if self._scores and not (self._loop and is_own_data):
            self._scores.prepare(rows_to_score(run, datasets))
        self._ensure_weights(
            self._found_finished or bool(self.recipe.resume_from_checkpoint) or not self.recipe.do_train
        )
        self._script.guard.check_hooks()
        after_micro_batch = partial(fire, self, learner, "on_prediction_step")
        with learner.as_exported():
            if self._online:
                metrics, replies = self._online.validate(metric_key_prefix)
            else:
                metrics = validate(run, learner, datasets, self._scores, metric_key_prefix, after_micro_batch)
                replies = []
            if is_own_data:
                self._samples.log(self.state.global_step, replies, write=bool(self._loop))
        if not math.isfinite(metrics[f"{metric_key_prefix}_loss"]):
            raise NotFinite(f"The validation loss at step {self.state.global_step} is not finite.")
        self.log(dict(metrics))
        is_due = self.control.should_evaluate  # A callback's call must not cancel the run's own validation.
        fire(self, learner, "on_evaluate", metrics)
        self.control.should_evaluate = is_due
        return metrics

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        """Record some figures under the present step, and tell the callbacks.

        Args:
            logs: The figures, by name.
            start_time: Unused. The stock Trainer has it.

        Example:
            >>> trainer.log({"my_figure": 0.5})
        """
        line = {"step": self.state.global_step, "epoch": self.state.epoch, **logs}
        if self._loop:
            self._loop.record(line)
        self.state.log_history.append(line)
        numbers = {key: value for key, value in line.items() if value is not None and key != "step"}
        fire(self, self._learner, "on_log", numbers)

    def save_model(self, output_dir: str | os.PathLike[str] | None = None, **_: Any) -> None:
        """Write the run's newest weights as a Hugging Face model, or as a PEFT adapter.

        Args:
            output_dir: Any folder but that of another run, of its export or of this run's base. By default it is the
                run's own.

        Example:
            >>> trainer.save_model("models/mine")
        """
        run = self._run
        world = self._learner.world
        folder = Path(output_dir).expanduser() if output_dir else self._folder.path
        is_own_folder = folder.resolve() == self._folder.path.resolve()

        def check_folder() -> None:
            if not is_own_folder:
                inputs = run.model.folders + (run.second_model.folders if run.second_model else [])
                refuse_foreign_folder(folder, inputs, [provenance_of(run, 0).owner])

        world.first(check_folder)
        if is_own_folder and not self.is_in_train:
            if world.first(self._folder.state) == "finished":
                world.first(lambda: mend_export(run, self._folder))
                return
            if not world.first(self._folder.metadata):
                raise UserError(f"{folder} is for the run, which has not begun. Give save_model another folder.")
        self._ensure_weights(newest=True)
        step = self._loop.exported_step if self._loop else self._weights_step
        provenance = provenance_of(run, self.state.global_step if step is None else step)
        self._learner.saver.export(folder, provenance, check_folder)

    def _ensure_weights(self, newest: bool) -> None:
        """Load the run's newest weights, or else its starting ones, unless those or later ones are there."""
        if newest and (self._has_outdated_weights or not self._learner.has_weights):
            self._load_newest_weights()
        elif not self._learner.has_weights:
            self._learner.load_weights(starting_model(self._run, "to evaluate them"))
            self._has_outdated_weights = bool(self._run.start.earlier)
        self.state.global_step = self.state.global_step or self._weights_step or 0

    def _load_newest_weights(self) -> None:
        run = self._run
        earlier = self._learner.world.first(lambda: stored_work(run.recipe, self._folder))
        self._learner.load_weights(
            _newest_model(run, earlier) if earlier else starting_model(run, "as it has no others")
        )
        self._weights_step = earlier.step if earlier else 0
        self._has_outdated_weights = False

    # The loop calls these, and a subclass may override them.

    def training_step(self, model: Any, inputs: Step, num_items_in_batch: Any = None) -> torch.Tensor:
        """Run all of a step's micro-batches forward and backward, and return this rank's share of the loss."""
        self._script.guard.check()
        return self._learner.run(inputs, self.objective)

    def get_train_dataloader(self) -> Any:
        """Return a loader whose every batch is one optimizer step, already planned for this rank."""
        if self._online:
            raise UserError("An online run samples each step when it comes, so it has no loader.")
        first = self._loop.position if self._loop else self.state.global_step
        return make_loader(self._run, self._learner.planner, self._learner.rank, first)

    def _open_loader(self) -> Any:
        self.callback_handler.train_dataloader = self.get_train_dataloader()
        return self.callback_handler.train_dataloader

    def get_decay_parameter_names(self, model: Any) -> list[str]:
        """Return the names of the parameters that get weight decay: the matrices."""
        return decayed_names(model)

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> tuple[Any, dict[str, Any]]:
        """Return fused AdamW, and its arguments."""
        return default_optimizer(args)

    def create_optimizer(self, model: Any = None) -> Any:
        """Set `self.optimizer`, unless it is set, and return it. The weights have been loaded by then."""
        if self.optimizer is None:
            decayed = self.get_decay_parameter_names(self.model)
            groups = parameter_groups(self._learner.trained_parameters, decayed, self.args.weight_decay)
            kind, options = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(self.args, self.model)
            try:
                self.optimizer = kind(groups, **options)
            except ValueError as error:
                raise UserError(
                    f"The optimizer cannot be built: {first_line(error)}\nIf it takes only some weights, as Muon does, "
                    "override create_optimizer to give it those, beside AdamW for the rest. See examples/muon.py."
                ) from error
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Set `self.lr_scheduler` to the recipe's schedule, unless it is set, and return it."""
        if self.lr_scheduler is None:
            schedule = replace(self._run.schedule, steps=num_training_steps)
            self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer or self.optimizer, schedule.factor)
        return self.lr_scheduler

    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None:
        """Call `create_optimizer` and `create_scheduler`. An override of either may set its result, or return it."""
        self.optimizer = self.create_optimizer() or self.optimizer
        self.lr_scheduler = self.create_scheduler(num_training_steps, self.optimizer) or self.lr_scheduler

    def get_optimizer_group(self, param: Any = None) -> Any:
        """Return the optimizer's group of one parameter, or else the parameters of every group."""
        if self.optimizer is None:
            raise UserError("There is no optimizer until `train` has begun.")
        groups = self.optimizer.param_groups
        # The stock method compares tensors by value, which fails.
        own = (group for group in groups if any(parameter is param for parameter in group["params"]))
        return next(own, [group["params"] for group in groups])

    def get_total_train_batch_size(self, args: Any = None) -> int:
        """Return the number of rows in a step."""
        return self._run.layout.batch

    def get_sp_size(self) -> int:
        """Return the number of ranks that share each row."""
        return self._run.layout.sequence


def _checked_run(recipe: Recipe, launch: Launch, objective: Objective | None) -> Run:
    """Each rank checks what it can alone, before there is a process group that could time out."""
    run = resolve(recipe, launch.ranks, launch.local_ranks, objective)
    check_settings(run)
    check_weights(run)
    if run.layout.ring > 1:
        load_library()
    return run


def _other_validation(run: Run, given: Any) -> list[Dataset]:
    """Open and check shards that are not in the recipe: one folder or URL, or a list of them."""
    entries = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(entry, str | os.PathLike) for entry in entries):
        raise UserError("eval_dataset should name a folder of shards, or several. `finetune pack` makes one.")
    datasets = suited_datasets(open_datasets(run.recipe, map(os.fspath, entries)), run.model, run.layout)
    check_columns(run.objective, datasets, in_validation=True)
    check_tokenizer_of(run.model, datasets)
    return datasets


def _newest_model(run: Run, earlier: StoredWork) -> Model:
    """Return the model that the run has reached. A checkpoint has a finished run's weights unrounded."""
    refuse_changes(earlier.path, earlier.identity, run.identity)
    if checkpoint := earlier.checkpoint():
        return run.model.at(checkpoint)
    exported = adapter_folder(earlier.path) or earlier.path
    return open_model(exported, Recipe(cache_dir=run.recipe.cache_dir), base=run.model.base_folder)
