"""The exact loss on validation data, and the objective's own metrics there."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch

from finetune.batching.order import members
from finetune.data.shards.mixture import Dataset
from finetune.data.steps import plan_rows
from finetune.run.assembly import Run
from finetune.run.second_model import Scores
from finetune.support.errors import UserError

_ROWS_AT_ONCE = 64


@dataclass
class Sums:
    loss: float = 0.0
    count: float = 0.0  # what the loss is a mean over
    targets: int = 0
    metrics: dict[str, float] = field(default_factory=dict)


def validation_rows(dataset: Dataset, max_rows: int | None) -> list[list[int]]:
    """Evenly spaced rows, in sets that must stay together. A book's claims lie side by side."""
    count = len(dataset.shards)
    rows = np.linspace(0, count - 1, min(count, max_rows or count)).round().astype(int)
    if not np.bincount(dataset.index.row, dataset.targets, count)[rows].any():
        raise UserError(
            f"The {len(rows)} rows chosen from {dataset.shards.location} have no target. Raise max_eval_rows."
        )
    units = dataset.row_units(1) if dataset.index.columns else np.arange(count)
    rows, groups = np.flatnonzero(np.isin(units, units[rows])), dataset.index.row_groups()
    return sorted((rows[own].tolist() for own in members(units[rows])), key=lambda own: (groups[own[0]], own[0]))


def rows_to_score(run: Run, datasets: list[Dataset]) -> list[tuple[Dataset, list[int]]]:
    """Those for which validation needs the second model."""
    if run.job.objective.for_validation().is_plain:
        return []
    limit = run.job.recipe.max_eval_rows
    return [(dataset, [row for rows in validation_rows(dataset, limit) for row in rows]) for dataset in datasets]


def _batches(sets: list[list[int]]) -> Iterator[list[tuple[int, int]]]:
    batch: list[tuple[int, int]] = []
    for number, rows in enumerate(sets, 1):
        batch += [(0, row) for row in rows]
        if len(batch) >= _ROWS_AT_ONCE or number == len(sets):
            yield batch
            batch = []


@torch.no_grad()
def validate(run: Run, dataset: Dataset, scores: Scores | None, after_each: Callable[[], None]) -> Sums:
    """`after_each` is called for each micro-batch."""
    learner, objective, sums, metrics = (
        run.learner,
        run.job.objective.for_validation(),
        Sums(),
        defaultdict[str, float](float),
    )
    for rows in _batches(validation_rows(dataset, run.job.recipe.max_eval_rows)):
        step = plan_rows([dataset], rows, run.job.planner, run.world.rank)
        if scores and not objective.is_plain:
            scores.attach(step, [dataset])
        prepared, count = objective.prepare(step, learner), objective.count(step)
        for share in learner.shares(prepared.step, objective):
            sums.loss += float(share) * count
        for _ in prepared.step.micro_batches:
            after_each()
        for name, value in (prepared.metrics | learner.metrics).items():
            metrics[name] += value * count
        sums.count, sums.targets = sums.count + count, sums.targets + step.work.targets
    return Sums(run.world.all_reduce([sums.loss])[0], sums.count, sums.targets, dict(metrics))


def metric_names(datasets: list[Dataset], prefix: str = "eval") -> list[str]:
    """The loss over all datasets, the count of targets, and with several datasets, each one's own loss."""
    names = [dataset.shards.location.rstrip("/").rpartition("/")[2] for dataset in datasets]
    if len(set(names)) < len(names):
        names = [dataset.shards.location.strip("/").replace("/", "_") for dataset in datasets]
    own = [f"{prefix}_{name}_loss" for name in names] if len(names) > 1 else []
    return [f"{prefix}_loss", f"{prefix}_target_tokens", *own]


def validation_metrics(datasets: list[Dataset], each: list[Sums], prefix: str) -> dict[str, float]:
    count, metrics = sum(sums.count for sums in each), dict[str, float]()
    values = [sum(sums.loss for sums in each) / count, sum(sums.targets for sums in each)]
    for sums in each:
        for name, value in sums.metrics.items():
            metrics[f"{prefix}_{name}"] = metrics.get(f"{prefix}_{name}", 0.0) + value / count
    values += [sums.loss / sums.count for sums in each]
    return dict(zip(metric_names(datasets, prefix), values, strict=False)) | metrics
