"""A recipe resolved against its model, its data and its ranks. No weights are read and no process group is joined."""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from finetune.batching.order import Order
from finetune.batching.step import Planner, Work
from finetune.config.layout import Layout
from finetune.config.recipe import Recipe
from finetune.console import counted
from finetune.data.shards.mixture import Dataset, open_dataset
from finetune.data.tokenizer import (
    family_tokenizer,
    has_tokenizer,
    load_tokenizer,
    rules_fingerprint,
    stored_vocabulary,
    vocabulary_fingerprint,
)
from finetune.errors import UserError
from finetune.hub import fetch
from finetune.model import adapters
from finetune.model.config import ModelSpec, load_spec, read_spec, source_folder
from finetune.model.families import refuse_unknown
from finetune.model.shape import Shape, shape_of
from finetune.planning.flops import pair_cost
from finetune.planning.invocation import with_marker
from finetune.planning.memory import CHECKPOINT_BYTES, MemoryModel
from finetune.planning.schedule import Schedule, make_schedule
from finetune.planning.tokens import check_templates, with_new_tokens
from finetune.planning.work import default_max_tokens, make_order, sample_steps, sampled_steps
from finetune.storage import cache_root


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
    teacher: "Job | None" = None  # the same data and layout, with the teacher's model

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
        return self.recipe.export_dtype or ("float32" if self.spec.adapter else self.spec.dtype)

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

    def _most_after_a_marker(self) -> tuple[int, int]:
        """Bounds on a micro-batch's targets, and on its tokens from the marker on. For a short run they are exact."""
        steps = self.schedule.steps
        if self.teacher or len(sampled_steps(self.train, self.order, steps)) < steps:  # the first plans steps again
            targets, adapted = [d.targets for d in self.train], [d.adapted for d in self.train]
            return self._most_in_a_step(targets), self._most_in_a_step(adapted)
        planned = sample_steps(self.train, self.order, self.planner, steps)
        works = [work for step in planned for shares in step.shares for work in shares] or [Work()]
        return max(work.targets for work in works), max(work.computed_tokens - work.frozen_tokens for work in works)

    def memory_model(self, on_cpu: bool, kernels: tuple[str, ...] = ()) -> MemoryModel:
        tokens = self.largest_micro_batch
        if self.spec.marker:
            targets, graded = self._most_after_a_marker()
        else:
            targets, graded = self._most_in_a_step([dataset.targets for dataset in self.train]), tokens
        targets = min(targets, graded)
        shares = min(1.0, targets / tokens), min(1.0, graded / tokens)
        return MemoryModel(self.shape, self.recipe, self.layout, on_cpu, *shares, kernels)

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
        if self.spec.adapter and (recipe.config_overrides or recipe.config_overrides_json):  # it is also merged
            export += self.shape.parameters * (4 if self.spec.dtype == "float32" else 2)
        size = self.checkpoint_bytes()
        return max(most * size, at_end * size + export) - present * size


def _with_markers(recipe: Recipe, spec: ModelSpec, datasets: list[Dataset]) -> list[Dataset]:
    return [
        with_marker(each, spec.marker, source_folder(recipe, recipe.tokenizer_name)) if each.adapted is None else each
        for each in datasets
    ]


def _check_ring(shape: Shape, spec: ModelSpec, longest: int) -> None:
    unsupported = {
        f"a sliding window of {shape.window} on documents of {longest:,} tokens": (shape.window or longest) < longest,
        "linear-attention layers": shape.recurrence,
        "an activated adapter": spec.marker,
    }
    for feature, present in unsupported.items():
        if present:
            raise UserError(f"Ring attention cannot run {feature}. Set ring_size 1.")


def _teacher_job(recipe: Recipe, layout: Layout, student: Shape, train: list[Dataset]) -> Job:
    name = recipe.teacher_name_or_path or ""
    folder, own = fetch(name), source_folder(recipe, recipe.tokenizer_name)
    if (folder / adapters.CONFIG).exists():
        raise UserError(f"The teacher {name} is an adapter. Make it a whole model with `finetune export --merge`.")
    spec = read_spec(folder, training=False)
    refuse_unknown(spec.values, spec.text["model_type"], recipe.allow_untested_model)
    if has_tokenizer(folder) and has_tokenizer(own):  # the embeddings may be padded to different sizes
        highest = max(int(dataset.index.row_max_id.max()) for dataset in train)
        same = stored_vocabulary(folder, highest) == stored_vocabulary(own, highest)
    else:
        same = shape_of(spec).vocabulary == student.vocabulary
    if not same:
        raise UserError(
            f"The teacher {name} has another vocabulary than the model, so its losses would be of other tokens. "
            "Choose a teacher with the same tokenizer."
        )
    changes = {"model_name_or_path": name, "teacher_name_or_path": None, "torch_compile": False}
    return build_job(recipe.model_copy(update=changes), layout, spec, train, [], first_order=True)


def build_job(
    recipe: Recipe,
    layout: Layout,
    spec: ModelSpec,
    train: list[Dataset],
    validation: list[Dataset],
    first_order: bool = False,
) -> Job:
    shape = shape_of(spec)
    if spec.marker:
        train, validation = (_with_markers(recipe, spec, each) for each in (train, validation))
    for dataset in (*train, *validation):
        dataset.check_vocabulary(shape.vocabulary)
        if layout.ring > 1:
            _check_ring(shape, spec, int(dataset.index.length.max()))
        if not dataset.targets.any():
            raise UserError(
                f"{dataset.shards.location} has no target tokens: its mask is all zeros. "
                "Pack it again, or set apply_instruct_masks false to train on every token."
            )
    by_loss = recipe.mixture_unit == "targets" and not first_order  # runs before identity version 2 shared only rows
    order = make_order(train, layout.batch, recipe.prefix_group_size, recipe.seed, recipe.mixture_unit, by_loss)
    budget = recipe.per_device_max_tokens or default_max_tokens(train, order)
    planner = Planner(layout, budget, recipe.share_prefixes, pair_cost(shape), shape.window, spec.marker)
    schedule = make_schedule(recipe, order.steps_per_epoch)
    teacher = _teacher_job(recipe, layout, shape, train) if recipe.teacher_name_or_path else None
    return Job(recipe, layout, spec, shape, train, validation, order, planner, schedule, teacher)


def prepare(
    recipe: Recipe,
    layout: Layout,
    first_rule: bool = False,
    of_parent: dict[str, Any] | None = None,
    first_identity: bool = False,
) -> Job:
    """Open the model's config and the data. A first run often lacks both, so one message covers both."""
    problems = []
    try:
        spec = load_spec(recipe, of_parent, first_identity)
    except UserError as error:
        problems.append(str(error))
    try:
        if not recipe.tokenized_mds_train:
            raise UserError("No data is set. Give --tokenized_mds_train a folder of shards; `finetune pack` makes one.")
        train, validation = (
            [
                open_dataset(
                    entry, cache_root(recipe.cache_dir), recipe.apply_instruct_masks, first_rule, first_identity
                )
                for entry in entries
            ]
            for entries in (recipe.tokenized_mds_train, recipe.tokenized_mds_validation)
        )
    except UserError as error:
        problems.append(str(error))
    if problems:
        raise UserError("\n\n".join(problems))
    if not first_identity:
        spec = with_new_tokens(recipe, spec, [*train, *validation])
        check_templates(recipe, train)
    return build_job(recipe, layout, spec, train, validation, first_identity)


def open_validation(job: Job, given: Any) -> list[Dataset]:
    """Open and check shards that are not in the recipe: one folder or URL, or a list of them."""
    entries = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(entry, str | os.PathLike) for entry in entries):
        raise UserError("eval_dataset should name a folder of shards, or several. `finetune pack` makes one.")
    cache, masks = cache_root(job.recipe.cache_dir), job.recipe.apply_instruct_masks
    datasets = [open_dataset(os.fspath(entry), cache, masks) for entry in entries]
    other = build_job(job.recipe, job.layout, job.spec, job.train, datasets, first_order=True)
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
