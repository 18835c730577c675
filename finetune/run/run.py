"""A recipe resolved against its model, its data and its ranks. No weights are read and no process group is joined."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from finetune.batching.order import Order
from finetune.batching.step import Planner
from finetune.config.layout import Layout
from finetune.config.recipe import Recipe
from finetune.config.rules import RULES
from finetune.data.shards.markers import with_marker
from finetune.data.shards.mixture import Dataset, open_dataset
from finetune.data.steps import default_max_tokens, make_order, sample_steps, sampled_steps
from finetune.data.tokenizer import (
    family_tokenizer,
    has_tokenizer,
    load_tokenizer,
    rules_fingerprint,
    vocabulary_fingerprint,
)
from finetune.engine.flops import pair_cost
from finetune.engine.memory import CHECKPOINT_BYTES, Demand, MemoryModel
from finetune.engine.parallel.splitting import check_split
from finetune.engine.shape import Shape, shape_of
from finetune.learner.objectives.base import Objective
from finetune.learner.objectives.choice import make_objective
from finetune.models.config import ModelSpec, export_dtype, load_spec, source_folder
from finetune.run.inputs import check_inputs
from finetune.run.needs import check_columns, second_spec
from finetune.run.schedule import Schedule, make_schedule
from finetune.run.tokens import check_templates, with_new_tokens
from finetune.support.console import counted
from finetune.support.errors import UserError
from finetune.support.files import cache_root


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    layout: Layout
    spec: ModelSpec
    shape: Shape
    train: list[Dataset]
    validation: list[Dataset]
    order: Order
    planner: Planner
    schedule: Schedule
    objective: Objective
    second: "Job | None" = None  # the same data and layout, with the objective's second model

    @property
    def longest_document(self) -> int:
        return max(int(dataset.index.length.max()) for dataset in self.train)

    @property
    def mixture(self) -> list[dict[str, Any]]:
        """Each dataset's share of the loss, and of an epoch's rows, tokens and targets."""
        amounts = {
            "loss": self._loss_shares(),
            **{unit: self.per_epoch(unit) for unit in ("rows", "tokens", "targets")},
        }
        return [
            {"dataset": dataset.shards.location, **{unit: float(x[n] / x.sum()) for unit, x in amounts.items()}}
            for n, dataset in enumerate(self.train)
        ]

    def _loss_shares(self) -> np.ndarray:
        """Each step divides by its own targets, so they are summed step by step."""
        if self.order.shares or len(self.train) == 1:
            return np.array(self.order.shares or [1.0])
        per_row, total = (
            [np.bincount(d.index.row, d.targets, len(d.shards)) for d in self.train],
            np.zeros(len(self.train)),
        )
        for step in range(min(self.schedule.steps, 4 * self.order.steps_per_epoch, 2000)):
            datasets, counts = np.array([(d, per_row[d][row]) for d, row in self.order.rows(step)], int).T
            own = np.bincount(datasets, counts if self.recipe.token_scaled_loss else counts > 0, len(total))
            total += own / max(1, own.sum())
        return total

    def per_epoch(self, unit: str) -> np.ndarray:
        return np.array([dataset.per_row(unit) for dataset in self.train]) * self.order.counts

    @property
    def validation_fingerprint(self) -> list[Any]:
        return [[dataset.index.fingerprint for dataset in self.validation], self.recipe.max_eval_rows]

    def after(self, step: int) -> "Job":
        """For estimates of a branch: a job with only as many steps as come after that one."""
        return replace(self, schedule=replace(self.schedule, steps=max(1, self.schedule.steps - step), warmup=0))

    @property
    def export_dtype(self) -> str:
        return export_dtype(self.recipe, self.spec)

    @property
    def step_holds(self) -> str:
        """What one step is made of, in words."""
        order = self.order
        if order.keeps_units:
            sizes = [len(order.rows(step)) for step in range(order.steps_per_epoch)]
            rows = counted(sizes[0], "row") if min(sizes) == max(sizes) else f"{min(sizes):,} to {max(sizes):,} rows"
            return f"whole conversations or named groups, in {rows}"
        return counted(order.batch, "row") + (
            f", in prefix groups of {order.group_size}" if order.group_size > 1 else ""
        )

    def _most_in_a_step(self, per_document: list[Any]) -> int:
        """A bound on the sum of some count, which is given for each document of each dataset."""
        per_row = [np.bincount(d.index.row, counts) for d, counts in zip(self.train, per_document, strict=True)]
        visits = zip(per_row, self.order.counts, strict=True)
        values = np.concatenate([np.tile(rows, -(-count // len(rows))) for rows, count in visits])
        return int(np.sort(values)[-self.order.most_rows :].sum())

    @property
    def largest_micro_batch(self) -> int:
        """A bound on its tokens."""
        in_a_step = self._most_in_a_step([dataset.index.length for dataset in self.train])
        return max(self.longest_document, min(self.planner.max_tokens, in_a_step))

    @cached_property
    def demand(self) -> Demand:
        """Bounds on a micro-batch. For a short run of an activated adapter, they are exact."""
        tokens, steps, longest = self.largest_micro_batch, self.schedule.steps, self.longest_document
        targets = self._most_in_a_step([dataset.targets for dataset in self.train])
        in_a_step = self._most_in_a_step([dataset.index.length for dataset in self.train])
        if not self.spec.marker and in_a_step <= min(tokens, self.recipe.chunk_tokens or tokens):
            return Demand(tokens, targets, 0, longest)
        sample = sample_steps(self.train, self.order, self.planner, steps)
        found = Demand.of([x for step in sample for each in step.shares for x in each], longest, tokens)
        if not self.spec.marker:
            return Demand(tokens, targets, 0, longest, found.trees)
        if self.objective.is_plain and len(sampled_steps(self.train, self.order, steps)) == steps:
            return found
        adapted = min(tokens, self._most_in_a_step([dataset.adapted for dataset in self.train]))
        return Demand(adapted, targets, max(found.frozen, tokens - adapted), longest, found.trees)

    @property
    def second_head(self) -> tuple[int, int]:
        """Its shape, if the objective keeps it."""
        model, second = self.objective.second_model, self.second
        return (second.shape.vocabulary, second.shape.hidden) if model and second and model.gives_states else (0, 0)

    def memory_model(self, on_cpu: bool, kernels: tuple[str, ...] = (), generation: int = 0) -> MemoryModel:
        sizes = self.shape, self.recipe, self.layout, on_cpu, self.demand
        return MemoryModel(*sizes, kernels, self.second_head, generation=generation)

    def scores_bytes(self) -> int:
        """What the second model's scores take on disk, for the rows that the run reaches."""
        if not self.second:
            return 0
        seen = self.per_epoch("targets") * self.schedule.steps / self.order.steps_per_epoch
        targets = np.minimum(seen, [dataset.targets.sum() for dataset in self.train]).sum()
        if not self.objective.for_validation().is_plain:
            targets += sum(dataset.targets.sum() for dataset in self.validation)
        return int(targets * (self.second_head[1] * (2 if self.recipe.bf16 else 4) or 4))

    def checkpoint_bytes(self) -> int:
        return CHECKPOINT_BYTES * self.shape.trained_parameters

    def disk_bytes(self, start: int = 0, present: int = 0) -> int:
        """The most that the run adds to its folder, from step `start` with `present` checkpoints there."""
        recipe, steps = self.recipe, self.schedule.steps
        saves = -(-steps // recipe.save_steps) - start // recipe.save_steps if recipe.save_steps else 0
        saves = 0 if start == steps else max(saves, (recipe.save_total_limit or 0) + 1 if recipe.save_minutes else 0)
        if recipe.best_metric and recipe.eval_steps and saves:  # each validation may be the best so far
            saves += (steps - start) // recipe.eval_steps
        at_end = most = present + saves
        if recipe.save_total_limit and saves:  # the oldest goes only after the newest is whole
            limit = max(recipe.save_total_limit, 2 if recipe.best_metric else 1)
            at_end, most = min(most, limit), min(most, max(present, limit) + 1)
        export = self.shape.trained_parameters * (4 if self.export_dtype == "float32" else 2)
        if self.spec.adapter and recipe.config_overrides:  # it is also merged
            export += self.shape.parameters * (4 if self.spec.dtype == "float32" else 2)
        if self.spec.adapter and self.spec.adapter.in_4bit:  # its base is written as training saw it
            export += self.shape.parameters * (2 if recipe.bf16 else 4)
        size = self.checkpoint_bytes()
        return max(most * size, at_end * size + export) - present * size + (0 if start else self.scores_bytes())


def _with_markers(recipe: Recipe, spec: ModelSpec, datasets: list[Dataset]) -> list[Dataset]:
    return [
        with_marker(each, spec.marker, source_folder(recipe, recipe.tokenizer_name)) if each.adapted is None else each
        for each in datasets
    ]


def check_ring_suits(shape: Shape, spec: ModelSpec, longest: int) -> None:
    unsupported = {
        f"a sliding window of {shape.window} on documents of {longest:,} tokens": (shape.window or longest) < longest,
        "linear-attention layers": shape.recurrence,
        "an activated adapter": spec.marker,
    }
    for feature, present in unsupported.items():
        if present:
            raise UserError(f"Ring attention cannot run {feature}. Set ring_size 1.")


def make_planner(recipe: Recipe, layout: Layout, spec: ModelSpec, budget: int) -> Planner:
    """It is `fitted` once the device is known."""
    if recipe.chunk_tokens and layout.ring > 1:
        raise UserError("Ring attention cannot run in chunks. Set ring_size 1, or remove chunk_tokens.")
    shape = shape_of(spec)
    return Planner(
        layout, budget, recipe.share_prefixes, pair_cost(shape), shape.window, spec.marker, recipe.chunk_tokens, True
    )


def build_job(
    recipe: Recipe,
    layout: Layout,
    spec: ModelSpec,
    train: list[Dataset],
    validation: list[Dataset],
    objective: Objective | None = None,
    rules: int = RULES,
) -> Job:
    """The objective is by default the recipe's."""
    objective = objective or make_objective(recipe)
    shape = shape_of(spec)
    check_split(shape, layout)
    if spec.marker:
        train, validation = (_with_markers(recipe, spec, each) for each in (train, validation))
    for dataset in (*train, *validation):
        dataset.check_vocabulary(shape.vocabulary)
        if layout.ring > 1:
            check_ring_suits(shape, spec, int(dataset.index.length.max()))
        if not dataset.targets.any():
            raise UserError(
                f"{dataset.shards.location} has no target tokens: its mask is all zeros. "
                "Pack it again, or set apply_instruct_masks false to train on every token."
            )
    by_loss = recipe.mixture_unit == "targets" and rules == RULES
    order = make_order(train, layout.batch, recipe.prefix_group_size, recipe.seed, recipe.mixture_unit, by_loss)
    budget, schedule = (
        recipe.per_device_max_tokens or default_max_tokens(train, order),
        make_schedule(recipe, order.steps_per_epoch, rules),
    )
    job = Job(
        recipe,
        layout,
        spec,
        shape,
        train,
        validation,
        order,
        make_planner(recipe, layout, spec, budget),
        schedule,
        objective,
    )
    check_columns(objective, train, validation)
    if not (other := second_spec(recipe, spec, objective, train, validation)):
        return job
    if (
        (name := next(iter(recipe.other_models.values()), None))
        and job.longest_document > other.positions
        and rules == RULES
    ):
        raise UserError(
            f"The longest document has {job.longest_document:,} tokens, and {name} is made for "
            f"{other.positions:,}. Its scores beyond that would mean nothing. Choose one with a longer context, or "
            "extend the rope in a copy of its config.json."
        )
    if layout.ring > 1:
        check_ring_suits(shape_of(other), other, job.longest_document)
    planner = make_planner(recipe, layout, other, budget)
    return replace(job, second=replace(job, spec=other, shape=shape_of(other), planner=planner, objective=Objective()))


def prepare(
    recipe: Recipe,
    layout: Layout,
    of_parent: dict[str, Any] | None = None,
    objective: Objective | None = None,
    rules: int = RULES,
) -> Job:
    """Open the model's config and the data. `of_parent` is the config of the checkpoint that the run starts from."""
    check_inputs(recipe)
    spec = load_spec(recipe, of_parent, rules)
    train, validation = (
        [open_dataset(entry, cache_root(recipe.cache_dir), recipe.apply_instruct_masks, rules) for entry in entries]
        for entries in (recipe.tokenized_mds_train, recipe.tokenized_mds_validation)
    )
    if rules == RULES:
        spec = with_new_tokens(recipe, spec, max(int(each.index.row_max_id.max()) for each in (*train, *validation)))
        check_templates(recipe, train)
    return build_job(recipe, layout, spec, train, validation, objective, rules)


def open_validation(job: Job, given: Any) -> list[Dataset]:
    """Open and check shards that are not in the recipe: one folder or URL, or a list of them."""
    entries = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(entry, str | os.PathLike) for entry in entries):
        raise UserError("eval_dataset should name a folder of shards, or several. `finetune pack` makes one.")
    cache, masks = cache_root(job.recipe.cache_dir), job.recipe.apply_instruct_masks
    datasets = [open_dataset(os.fspath(entry), cache, masks) for entry in entries]
    other = build_job(job.recipe, job.layout, job.spec, job.train, datasets, job.objective, job.train[0].shards.rules)
    checked_tokenizer(other)
    return other.validation


def checked_tokenizer(job: Job) -> Any:
    """The model's tokenizer, if it is the one that made the shards. None if the model comes without one."""
    folder = source_folder(job.recipe, job.recipe.tokenizer_name)
    packed = [(d.shards.location, m["tokenizer"]) for d in (*job.train, *job.validation) for m in d.shards.manifests()]
    if not packed and not has_tokenizer(folder):
        return None
    tokenizer = load_tokenizer(folder)
    rules, vocabulary = rules_fingerprint(tokenizer), vocabulary_fingerprint(tokenizer)
    for location, used in packed:
        if "rules" in used:
            same = used["rules"] == rules
        else:  # older shards name only a vocabulary, which the family's class may have added to
            same = used["fingerprint"] == vocabulary or used["fingerprint"] == vocabulary_fingerprint(
                family_tokenizer(folder)
            )
        if not same:
            raise UserError(
                f"{location} was packed with the tokenizer of '{used['name']}', and that of "
                f"'{job.recipe.tokenizer_name or job.recipe.model_name_or_path}' is different. "
                "Pack the data again with this model's tokenizer."
            )
    return tokenizer
