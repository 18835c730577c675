"""The work of a run, from the real order and the real planner on the real tokens. So it is what the metrics will show.

A large run is counted on an evenly spaced sample of its steps, and is then an estimate.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Protocol

import numpy as np

from finetune.batching.microbatch import Document
from finetune.batching.order import MixedOrder, Order, WholeOrder
from finetune.batching.step import Planner, Step, Work
from finetune.config.layout import Layout
from finetune.config.recipe import Recipe
from finetune.data.shards.mixture import Dataset, rows_per_epoch
from finetune.support.errors import UserError
from finetune.support.files import digest

GROUP_SIZES = (1, 2, 4, 8, 16)
ROOM_FOR_BRANCHES = 8192
ROWS_FOR_A_UNIT = 4
_TOKENS, _DOCUMENTS, _STEPS, _EPOCHS = 10**8, 30_000, 1500, 16  # the most that is sampled, which takes about a second
_counted: dict[str, list["Counted"]] = {}  # the points of a sweep mostly ask the same


def _order(train: list[Dataset], counts: list[int], batch: int, group_size: int, seed: int) -> Order:
    groups = [dataset.index.row_groups() for dataset in train]
    units = [dataset.row_units(group_size) for dataset in train]
    if any(len(np.unique(own)) < len(own) for own in units):
        return WholeOrder(groups, units, counts, batch, group_size, seed)
    return Order(groups, counts, batch, group_size, seed)


def make_order(
    train: list[Dataset], batch: int, group_size: int, seed: int, unit: str = "rows", by_loss: bool = False
) -> Order:
    """With `by_loss`, the datasets' shares are of each step's loss."""
    if not by_loss or len(train) == 1 or any(dataset.sign != "@" for dataset in train):
        return _order(train, rows_per_epoch(train, unit), batch, group_size, seed)
    if batch == 1:  # a row is then a whole step's loss
        return _order(train, rows_per_epoch(train, "rows"), batch, group_size, seed)
    if batch < len(train):
        raise UserError(
            f"With mixture_unit targets, each step holds a row of every dataset, and a batch of {batch} cannot. "
            f"Raise global_batch_size to {len(train)} or more."
        )
    shares = np.array([dataset.weight for dataset in train]) / sum(dataset.weight for dataset in train)
    wanted, rows = shares / [dataset.per_row("targets") for dataset in train], np.ones(len(train), int)
    rows += np.floor((batch - len(train)) * wanted / wanted.sum()).astype(int)
    while rows.sum() < batch:  # as near to those shares of the targets as whole rows come
        rows[(batch * wanted / wanted.sum() - rows).argmax()] += 1
    steps = -(-sum(len(dataset.shards) for dataset in train) // batch)
    parts = [
        _order([each], [own * steps], own, group_size, (seed + n) % 2**32)
        for n, (each, own) in enumerate(zip(train, rows.tolist(), strict=True))
    ]
    return MixedOrder(parts, shares.tolist(), steps)


def default_max_tokens(train: list[Dataset], order: Order) -> int:
    """Room for the longest row and some branches, or within reason, for the whole tree of the largest unit."""
    longest_row = max(int(dataset.index.row_length.max()) for dataset in train)
    largest_unit = max(int(dataset.index.unit_tokens.max(initial=0)) for dataset in train)
    tree = min(largest_unit, ROWS_FOR_A_UNIT * longest_row) if order.keeps_units else 0
    return max(longest_row, tree) + ROOM_FOR_BRANCHES


def sampled_steps(datasets: list[Dataset], order: Order, steps: int) -> list[int]:
    tokens = max(float(d.index.row_length.mean()) for d in datasets) * sum(order.counts) / order.steps_per_epoch
    documents = (
        max(len(d.index.row) / len(d.index.row_length) for d in datasets) * sum(order.counts) / order.steps_per_epoch
    )
    available = min(steps, _EPOCHS * order.steps_per_epoch)
    count = min(available, _STEPS, max(2, int(min(_TOKENS / tokens, _DOCUMENTS / documents))))
    return list(map(int, np.unique(np.linspace(0, available - 1, count).round())))


def plan_rows(
    datasets: Sequence[Dataset],
    rows: Sequence[tuple[int, int]],
    planner: Planner,
    rank: int | None,
    token_scaled: bool = True,
    shares: Sequence[float] | None = None,
) -> Step:
    """Read and plan some (dataset, row) pairs. `shares` has each dataset's of the loss."""
    read = [datasets[dataset].shards[row] for dataset, row in rows]
    documents = [row.documents(datasets[dataset].use_mask) for (dataset, _), row in zip(rows, read, strict=True)]
    columns = [own for row in read for own in row.columns or [{} for _ in row.spans]]
    owners = [(dataset, shares[dataset]) for dataset, _ in rows] if shares else []
    return replace(planner.plan(documents, token_scaled, rank, owners, columns), rows=rows)


@dataclass(frozen=True)
class Counted:
    """A step, as counts only."""

    work: Work
    shares: list[list[Work]]  # for each round of micro-batches, each data group's
    waiting: list[bool]  # whether each round also runs forward beforehand, for a loss that couples it with a later one


class CountedObjective(Protocol):
    """The part of an objective that changes how much work a step is."""

    terms: str

    @property
    def has_step_loss(self) -> bool: ...

    def likely_kept(self, documents: list[Document]) -> list[Document]: ...


def sample_steps(
    datasets: list[Dataset], order: Order, planner: Planner, steps: int, objective: CountedObjective | None = None
) -> list[Counted]:
    """A sample of the first `steps` steps. With an objective, of the documents that it trains on."""
    sample = [order.rows(step) for step in sampled_steps(datasets, order, steps)]
    key = digest([[(d.index.fingerprint, d.use_mask) for d in datasets], sample, repr(planner), repr(objective)])

    def counted(rows: Sequence[tuple[int, int]]) -> Counted:
        step = plan_rows(datasets, rows, planner, None)
        if objective and len(kept := objective.likely_kept(step.documents)) < len(step.documents):
            step = planner.arrange(kept, [], None)
        terms = objective.terms if objective and objective.has_step_loss else "document"
        return Counted(step.work, step.shares, step.waiting(terms))

    if key not in _counted:
        _counted[key] = list(map(counted, sample))
    return _counted[key]


def estimate_work(
    datasets: list[Dataset], order: Order, planner: Planner, steps: int, objective: CountedObjective | None = None
) -> Work:
    """The work of the first `steps` steps."""
    sample = sample_steps(datasets, order, planner, steps, objective)
    return Work(*(round(value * steps / len(sample)) for value in astuple(sum((s.work for s in sample), Work()))))


def token_saving(work: Work) -> float:
    """How many times fewer tokens are computed than the plain loop would process."""
    return work.tokens / work.computed_tokens if work.computed_tokens else 1.0


def savings_by_group_size(dataset: Dataset) -> dict[int, float]:
    """The saving in tokens over an epoch on one rank, with `global_batch_size` equal to `prefix_group_size`."""
    savings = {}
    for size in GROUP_SIZES:
        order = make_order([dataset], size, size, Recipe().seed)
        planner = Planner(Layout(1, 1, 1, 1, size), default_max_tokens([dataset], order), True, 0)
        savings[size] = token_saving(estimate_work([dataset], order, planner, order.steps_per_epoch))
    return savings


def describe_savings(savings: dict[int, float]) -> str:
    figures = ", ".join(f"{size}: {saving:.2f}x" for size, saving in savings.items())
    return f"with prefix_group_size and global_batch_size both at {figures} fewer tokens computed"
