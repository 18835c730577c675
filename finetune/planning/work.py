"""The work of a run, from the real order and the real balancing, but from the index in place of the tokens.

The index knows one shared prefix per group. Training also finds nested ones, so it can only save more.
"""

from dataclasses import astuple

import numpy as np

from finetune.batching.order import Order
from finetune.batching.step import Planner, Work, count_work
from finetune.batching.trees import MIN_SHARED
from finetune.data.shards.mixture import Dataset

_DOCUMENTS, _STEPS = 50_000, 1500  # enough for a steady figure in about a second


def _step_work(
    datasets: list[Dataset], targets: list[np.ndarray], rows: list[tuple[int, int]], planner: Planner
) -> Work:
    parts = []
    for number, row in rows:
        index = datasets[number].index
        own = slice(*index.row_starts[row : row + 2])
        first = index.first_target[own] if datasets[number].use_mask else np.ones_like(index.length[own])
        group = index.group[own] * len(datasets) + number
        parts.append(np.stack([group, index.length[own], targets[number][own], first, index.shared[own]]))
    every = np.concatenate(parts, axis=1)
    trained = every[:, every[2] > 0]
    group, length, count, first, common = trained[:, np.argsort(trained[0], kind="stable")]
    shared = np.where((np.diff(group, prepend=-1) == 0) & (common >= MIN_SHARED), common, 0)
    taken = planner.arrange(length.tolist(), shared.tolist())[1]
    start = np.maximum(first, taken)
    own_targets = count * (length - start) / (length - first)  # taking targets as spread evenly from the first
    target_pairs = (own_targets * (start + length) / 2).sum()
    return count_work(
        every[1].tolist(), length.tolist(), taken, int(count.sum()), int(own_targets.sum()), int(target_pairs)
    )


def estimate_work(datasets: list[Dataset], order: Order, planner: Planner, steps: int) -> Work:
    """For the first `steps` steps, scaled up from a sample of the first epoch's when there are very many."""
    targets = [dataset.targets for dataset in datasets]
    per_step = order.batch * max(len(d.index.row) / len(d.index.row_length) for d in datasets)
    available = min(steps, order.steps_per_epoch)
    sample = np.unique(
        np.linspace(0, available - 1, min(available, _STEPS, max(8, int(_DOCUMENTS / per_step)))).astype(int)
    )
    total = sum((_step_work(datasets, targets, order.rows(step), planner) for step in sample.tolist()), Work())
    return Work(*(round(value * steps / len(sample)) for value in astuple(total)))
