"""A run: a recipe that has been resolved against its model, its data and its ranks. `run/resolve.py` makes one.

A run is frozen. It holds no weights and has joined no process group, so `plan` and `submit` can have one too.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from finetune.batching.order import Order
from finetune.batching.step import Planner
from finetune.config.data_flags import read_data_options
from finetune.config.layout import Layout
from finetune.config.recipe import SAMPLING_KEYS, Recipe
from finetune.data.packer import chat_encoder
from finetune.data.records.tokens import ChatEncoder
from finetune.data.shards.mixture import Dataset
from finetune.data.shards.views import as_the_teacher_reads
from finetune.data.steps import ROOM_FOR_BRANCHES, sample_steps
from finetune.engine.memory import CHECKPOINT_BYTES, Demand, MemoryModel
from finetune.engine.shape import Shape, shape_of
from finetune.learner.learner import Workload
from finetune.learner.objectives.base import Objective
from finetune.learner.objectives.choice import objective_code, objective_settings
from finetune.learner.setup import make_planner
from finetune.models.config import ModelSpec, export_dtype
from finetune.models.identity import as_stored
from finetune.models.model import Model
from finetune.run.identity import Identity, ObjectiveChoice, RowOrder, Updates, WeightNames
from finetune.run.own_data import Packed
from finetune.run.schedule import Schedule
from finetune.run.start import Start
from finetune.support.console import counted
from finetune.support.files import digest
from finetune.support.secrets import redact


@dataclass(frozen=True)
class Run:
    recipe: Recipe
    layout: Layout
    start: Start
    model: Model  # The model of step 0. If the run has lost its parent, this has the run's own newest weights.
    train: list[Dataset]
    validation: list[Dataset]
    order: Order
    ordered: list[Dataset]  # The training data as the order was made from it. See `KeptRules`.
    planner: Planner
    schedule: Schedule
    objective: Objective
    second_model: Model | None = None  # A teacher, a reference or a sampler, unless the data brings all its scores.
    assumptions: tuple[str, ...] = ()  # What a plan had to assume, for lack of the weights.
    packed: Packed | None = None  # The shards that the recipe's `data` gave.

    @property
    def spec(self) -> ModelSpec:
        return self.model.spec

    @cached_property
    def shape(self) -> Shape:
        return shape_of(self.spec)

    @property
    def export_dtype(self) -> str:
        return export_dtype(self.recipe, self.spec)

    @cached_property
    def scoring(self) -> "Run | None":
        """The same data and layout under the second model, which scores it."""
        if not self.second_model:
            return None
        train = list(map(self.as_second_model_reads, self.train))
        max_tokens = self.planner.max_tokens
        if longest_document(train) > self.longest_document and not self.recipe.per_device_max_tokens:
            max_tokens = max(max_tokens, longest_document(train) + ROOM_FOR_BRANCHES)
        planner = make_planner(self.recipe, self.layout, self.second_model.spec, max_tokens)
        changes: dict[str, Any] = {"model": self.second_model, "train": train, "planner": planner}
        return replace(self, objective=Objective(), second_model=None, **changes)

    def as_second_model_reads(self, dataset: Dataset) -> Dataset:
        wanted = self.objective.second_model
        return as_the_teacher_reads(dataset) if wanted and wanted.has_own_prompt else dataset

    @property
    def chat_encoder(self) -> ChatEncoder:
        """The encoder that has packed the run's `data`."""
        options = read_data_options(self.recipe.data_options)
        return chat_encoder(options, self.model.needed_tokenizer(), self.model.given_template)

    def still_to_come(self) -> "Run":
        """For estimates of a branch: return a run with only as many steps as come after its parent's."""
        if not (self.start.kind == "branch" and self.start.parent):
            return self
        steps = max(1, self.schedule.steps - self.start.parent.step)
        return replace(self, schedule=replace(self.schedule, steps=steps, warmup=0))

    # Its identity.

    @cached_property
    def settings_identity(self) -> Identity:
        """The identity without the names of the weights, which may not have been fetched."""
        recipe = self.recipe
        row_groups = None
        if (recipe.prefix_group_size > 1 or self.order.keeps_units) and not self.start.kept.groups_by_tokens_alone:
            indexes = [dataset.index for dataset in self.ordered]
            row_groups = digest([(x.row_groups().tolist(), x.row_units(named_only=False).tolist()) for x in indexes])
        order = RowOrder(
            seed=recipe.seed,
            prefix_group_size=recipe.prefix_group_size,
            global_batch_size=self.layout.batch,
            datasets=[f"{each.index.fingerprint} ({len(each.shards)} rows)" for each in self.ordered],
            rows_per_epoch=as_stored(self.order.counts),
            masks=[each.use_mask for each in self.ordered],
            loss_shares=as_stored(self.order.shares) or None,
            row_groups=row_groups,
        )
        updates = Updates(
            steps=self.schedule.steps,
            warmup_steps=self.schedule.warmup,
            decay_steps=self.schedule.decay or None,
            learning_rate=recipe.learning_rate,
            lr_scheduler_type=recipe.lr_scheduler_type,
            min_lr_ratio=recipe.min_lr_ratio,
            adam_beta1=recipe.adam_beta1,
            adam_beta2=recipe.adam_beta2,
            adam_epsilon=recipe.adam_epsilon,
            weight_decay=recipe.weight_decay,
            max_grad_norm=recipe.max_grad_norm,
            token_scaled_loss=recipe.token_scaled_loss,
        )
        # A second model is known by its content, and not by the name that the recipe gives it.
        settings = {key: value for key, value in objective_settings(recipe).items() if key not in recipe.other_models}
        if recipe.scorer:  # The scorer's code is left out, so that a run goes on once that has been corrected.
            settings |= {key: getattr(recipe, key) for key in SAMPLING_KEYS}
        objective = ObjectiveChoice(recipe.objective_name, as_stored(redact(settings)), objective_code(self.objective))
        return Identity(order, self.model.identity, updates, objective, self.start.kept)

    @cached_property
    def identity(self) -> Identity:
        """The whole identity, apart from a script's choices. This reads every byte of the weights once."""
        role = self.objective.second_model.role if self.objective.second_model else ""
        second_models = {role: digest(self.second_model_key)} if self.second_model else {}
        return replace(self.settings_identity, weights=WeightNames(self._starting_weights, second_models))

    @property
    def _starting_weights(self) -> str | None:
        start = self.start
        if start.kind == "model":
            return self.model.weights.files_fingerprint(sampled=start.kept.knows_weights_by_sample)
        if not start.parent:
            return start.earlier.identity.weights.start if start.earlier and start.earlier.identity.weights else None
        name = f"checkpoint {start.parent.checksum}"
        if start.kind == "branch":
            return f"{name} as a branch"
        return f"{name} with its optimizer" if self.recipe.init_optimizer_state else name

    @cached_property
    def second_model_key(self) -> object:
        """All that decides the second model's scores, apart from the data and the compute type."""
        second = self.second_model
        assert second and self.objective.second_model
        if self.objective.second_model.name:
            if self.start.kept.knows_weights_by_sample:
                return [second.weights.files_fingerprint(sampled=True), second.spec.values]
            return second.fingerprint
        # A branch's second model is the one that its parent started from.
        weights = second.weights.files_fingerprint() if self.start.kind == "branch" else self._starting_weights
        return [weights, self.model.identity.to_stored()]

    @property
    def validation_fingerprint(self) -> list[Any]:
        return [[dataset.index.fingerprint for dataset in self.validation], self.recipe.max_eval_rows]

    # Its data.

    @property
    def longest_document(self) -> int:
        return longest_document(self.train)

    def per_epoch(self, unit: str) -> np.ndarray:
        """Return the rows, tokens or targets that each dataset gives to an epoch."""
        return np.array([dataset.per_row(unit) for dataset in self.train]) * self.order.counts

    @property
    def mixture(self) -> list[dict[str, Any]]:
        """Each dataset's share of the loss, and of an epoch's rows, tokens and targets."""
        amounts = {"loss": self._loss_shares()} | {unit: self.per_epoch(unit) for unit in ("rows", "tokens", "targets")}
        return [
            {"dataset": dataset.shards.location, **{unit: float(x[number] / x.sum()) for unit, x in amounts.items()}}
            for number, dataset in enumerate(self.train)
        ]

    def _loss_shares(self) -> np.ndarray:
        """Each step divides by its own targets, so the shares are summed step by step."""
        if self.order.shares or len(self.train) == 1:
            return np.array(self.order.shares or [1.0])
        row_targets = [np.bincount(each.index.row, each.targets, len(each.shards)) for each in self.train]
        total = np.zeros(len(self.train))
        for step in range(min(self.schedule.steps, 4 * self.order.steps_per_epoch, 2000)):
            rows = self.order.rows(step)
            counts = np.array([row_targets[dataset][row] for dataset, row in rows], int)
            weights = counts if self.recipe.token_scaled_loss else counts > 0
            by_dataset = np.bincount([dataset for dataset, _ in rows], weights, len(total))
            total += by_dataset / max(1, by_dataset.sum())
        return total

    @cached_property
    def row_noun(self) -> str:
        """What a row is called for the user. A row of `data`, or of a TRL script, is one example or one prompt."""
        if self.recipe.scorer:
            return "prompt"
        manifest = next(iter(self.train[0].shards.manifests()), {})
        return "example" if manifest.get("settings", {}).get("one_to_a_row") else "row"

    @property
    def step_holds(self) -> str:
        """What one step is made of, in words."""
        order = self.order
        if order.keeps_units:
            sizes = [len(order.rows(step)) for step in range(order.steps_per_epoch)]
            rows = counted(max(sizes), self.row_noun)
            if min(sizes) < max(sizes):
                rows = f"{min(sizes):,} to {rows}"
            return f"whole conversations or named groups, in {rows}"
        groups = f", in prefix groups of {order.group_size}" if order.group_size > 1 else ""
        replies = f" with {self.recipe.num_generations} replies each" if self.recipe.scorer else ""
        return counted(order.batch, self.row_noun) + replies + groups

    # What it needs of a device.

    def _most_in_a_step(self, per_document: list[Any]) -> int:
        """Return a bound on a step's sum of some count, which is given for each document of each dataset."""
        values = []
        for dataset, counts, visits in zip(self.train, per_document, self.order.counts, strict=True):
            per_row = np.bincount(dataset.index.row, counts)
            values.append(np.tile(per_row, math.ceil(visits / len(per_row))))
        return int(np.sort(np.concatenate(values))[-self.order.most_rows :].sum())

    @property
    def _most_tokens_in_a_step(self) -> int:
        return self._most_in_a_step([dataset.index.length for dataset in self.train])

    @property
    def largest_micro_batch(self) -> int:
        """A bound on the tokens of a micro-batch."""
        return max(self.longest_document, min(self.planner.max_tokens, self._most_tokens_in_a_step))

    @cached_property
    def demand(self) -> Demand:
        """Bounds on a micro-batch. For a short run of an activated adapter, they are exact."""
        tokens = self.largest_micro_batch
        longest = self.longest_document
        targets = self._most_in_a_step([dataset.targets for dataset in self.train])
        if not self.spec.marker and self._most_tokens_in_a_step <= min(tokens, self.recipe.chunk_tokens or tokens):
            return Demand(tokens, targets, 0, longest)
        sample = sample_steps(self.train, self.order, self.planner, self.schedule.steps)
        sampled = Demand.of([work for step in sample for each in step.shares for work in each], longest, tokens)
        if not self.spec.marker:
            return Demand(tokens, targets, 0, longest, sampled.trees)
        if self.objective.is_plain and len(sample) == self.schedule.steps:
            return sampled
        adapted = min(tokens, self._most_in_a_step([dataset.adapted for dataset in self.train]))
        return Demand(adapted, targets, max(sampled.frozen, tokens - adapted), longest, sampled.trees)

    @property
    def second_head(self) -> tuple[int, int]:
        """The shape of the second model's head, if the objective keeps that head."""
        if self.scoring and self.objective.second_model and self.objective.second_model.gives_states:
            return self.scoring.shape.vocabulary, self.scoring.shape.hidden
        return 0, 0

    @property
    def workload(self) -> Workload:
        # An online step's size is known only once it has been sampled.
        return Workload(self.planner, None if self.recipe.scorer else self.demand, self.second_head)

    def memory_model(self, on_cpu: bool, kernels: tuple[str, ...] = (), generation: int = 0) -> MemoryModel:
        sizes = self.shape, self.recipe, self.layout, on_cpu, self.demand
        return MemoryModel(*sizes, kernels, self.second_head, generation=generation)

    # What it needs of a disk.

    def scores_bytes(self) -> int:
        """Return what the second model's scores take, for the rows that the run reaches."""
        if not self.second_model or self.recipe.scorer:
            return 0
        seen = self.per_epoch("targets") * self.schedule.steps / self.order.steps_per_epoch
        targets = np.minimum(seen, [dataset.targets.sum() for dataset in self.train]).sum()
        if not self.objective.for_validation().is_plain:
            targets += sum(dataset.targets.sum() for dataset in self.validation)
        state_bytes = self.second_head[1] * (2 if self.recipe.bf16 else 4)
        return int(targets * (state_bytes or 4))

    def checkpoint_bytes(self) -> int:
        return CHECKPOINT_BYTES * self.shape.trained_parameters

    def saves_after(self, step: int) -> int:
        """Return a bound on the number of saves, or on the number that are kept."""
        recipe = self.recipe
        steps = self.schedule.steps
        if step == steps:
            return 0
        saves = math.ceil(steps / recipe.save_steps) - step // recipe.save_steps if recipe.save_steps else 0
        if recipe.save_minutes:
            saves = max(saves, (recipe.save_total_limit or 0) + 1)
        if recipe.best_metric and recipe.eval_steps and saves:  # Each validation may be the best so far.
            saves += (steps - step) // recipe.eval_steps
        return saves

    def _export_bytes(self) -> int:
        size = self.shape.trained_parameters * (4 if self.export_dtype == "float32" else 2)
        if self.spec.adapter and self.recipe.config_overrides:  # The adapter is also merged.
            size += self.shape.parameters * (4 if self.spec.dtype == "float32" else 2)
        if self.spec.adapter and self.spec.adapter.in_4bit:  # Its base is written as training saw it.
            size += self.shape.parameters * (2 if self.recipe.bf16 else 4)
        return size

    def disk_bytes(self, start: int = 0, present: int = 0) -> int:
        """Return the most that the run adds to its folder, from step `start` with `present` checkpoints there."""
        saves = self.saves_after(start)
        at_most = present + saves
        at_end = at_most
        if self.recipe.save_total_limit and saves:  # The oldest goes only after the newest is whole.
            limit = max(self.recipe.save_total_limit, 2 if self.recipe.best_metric else 1)
            at_end = min(at_most, limit)
            at_most = min(at_most, max(present, limit) + 1)
        size = self.checkpoint_bytes()
        peak = max(at_most * size, at_end * size + self._export_bytes())
        return peak - present * size + (0 if start else self.scores_bytes())


def longest_document(datasets: list[Dataset]) -> int:
    return max(int(dataset.index.length.max()) for dataset in datasets)
