"""The exact token-weighted loss on the validation data."""

from collections.abc import Callable

import numpy as np
import torch

from finetune.data.mixture import Dataset
from finetune.errors import UserError
from finetune.training.engine import Engine
from finetune.training.loader import Steps, make_loader, planning

_ROWS_AT_ONCE = 64


def _loss(engine: Engine, dataset: Dataset, before_each: Callable[[], None]) -> tuple[float, int]:
    """The summed loss, and the number of targets."""
    recipe, count = engine.job.recipe, len(dataset.shards)
    rows = np.linspace(0, count - 1, min(count, recipe.max_eval_rows or count)).round().astype(int)
    rows = rows[np.argsort(dataset.index.row_groups()[rows], kind="stable")]  # a book's claims side by side
    batches = [[(0, int(row)) for row in rows[at : at + _ROWS_AT_ONCE]] for at in range(0, len(rows), _ROWS_AT_ONCE)]
    steps = Steps([dataset], batches.__getitem__, engine.job.planner, True, engine.world.rank)
    total, targets = 0.0, 0
    with torch.no_grad(), planning(make_loader(steps, range(len(batches)), 0)) as planned:
        for step in planned:
            total += float(engine.run(step, before_each)) * step.work.targets
            targets += step.work.targets
    if not targets:
        raise UserError(
            f"The {len(rows)} rows chosen from {dataset.shards.location} have no target. Raise max_eval_rows."
        )
    return engine.world.reduce([total])[0], targets


def validate(engine: Engine, before_each: Callable[[], None]) -> dict[str, float]:
    """`eval_loss` covers all the datasets. With several, each also has its `eval_NAME_loss`."""
    datasets = engine.job.validation
    results = [_loss(engine, dataset, before_each) for dataset in datasets]
    total, targets = map(sum, zip(*results, strict=True))
    metrics = {"eval_loss": total / targets, "eval_target_tokens": targets}
    if len(datasets) > 1:
        names = [dataset.shards.location.rstrip("/").rpartition("/")[2] for dataset in datasets]
        if len(set(names)) < len(names):
            names = [dataset.shards.location.strip("/").replace("/", "_") for dataset in datasets]
        metrics |= {f"eval_{name}_loss": loss / count for name, (loss, count) in zip(names, results, strict=True)}
    return metrics
