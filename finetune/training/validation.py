"""The exact token-weighted loss on validation data."""

from collections.abc import Iterator

import numpy as np

from finetune.batching.step import Planner, Step
from finetune.data.shards.mixture import Dataset
from finetune.errors import UserError
from finetune.training.loader import Steps, make_loader, planning

_ROWS_AT_ONCE = 64


def validation_steps(dataset: Dataset, planner: Planner, max_rows: int | None, rank: int) -> Iterator[Step]:
    """Plan evenly spaced rows of a dataset, a few at a time. Each step's loss is the mean over its own targets."""
    count = len(dataset.shards)
    rows = np.linspace(0, count - 1, min(count, max_rows or count)).round().astype(int)
    if not np.bincount(dataset.index.row, dataset.targets, count)[rows].any():
        raise UserError(
            f"The {len(rows)} rows chosen from {dataset.shards.location} have no target. Raise max_eval_rows."
        )
    rows = rows[np.argsort(dataset.index.row_groups()[rows], kind="stable")]  # a book's claims side by side
    batches = [[(0, int(row)) for row in rows[at : at + _ROWS_AT_ONCE]] for at in range(0, len(rows), _ROWS_AT_ONCE)]
    with planning(
        make_loader(Steps([dataset], batches.__getitem__, planner, True, rank), range(len(batches)), 0)
    ) as steps:
        yield from steps


def metric_names(datasets: list[Dataset], prefix: str = "eval") -> list[str]:
    """The loss over all datasets, the count of targets, and with several datasets, each one's own loss."""
    names = [dataset.shards.location.rstrip("/").rpartition("/")[2] for dataset in datasets]
    if len(set(names)) < len(names):
        names = [dataset.shards.location.strip("/").replace("/", "_") for dataset in datasets]
    own = [f"{prefix}_{name}_loss" for name in names] if len(names) > 1 else []
    return [f"{prefix}_loss", f"{prefix}_target_tokens", *own]


def validation_metrics(datasets: list[Dataset], sums: list[tuple[float, int]], prefix: str) -> dict[str, float]:
    """`sums` has each dataset's summed loss and number of targets."""
    total, targets = map(sum, zip(*sums, strict=True))
    values = [total / targets, targets, *(loss / count for loss, count in sums)]
    return dict(zip(metric_names(datasets, prefix), values, strict=False))
