"""This module puts a run's rows in order, plans its steps, and counts their work.

The counts come from the real order and the real planner on the real tokens, so they are what the metrics will show. A
large run is counted on an evenly spaced sample of its steps, and its counts are then an estimate.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, Protocol

import numpy as np

from finetune.batching.microbatch import Document
from finetune.batching.order import MixedOrder, Order, WholeOrder
from finetune.batching.step import Planner, Step, Work
from finetune.config.layout import Layout
from finetune.config.recipe import Recipe
from finetune.data.shards.mixture import Dataset, rows_per_epoch
from finetune.support.errors import UserError
from finetune.support.files import digest

USUAL_GROUP_SIZE = 16  # The study in docs/performance.md found prefix groups of this size best for the time spent.
GROUP_SIZES = (1, 2, 4, 8, USUAL_GROUP_SIZE)
ROOM_FOR_BRANCHES = 8192
ROWS_FOR_A_UNIT = 4

# These limits bound the sample of steps, so that counting it takes about a second.
_SAMPLED_TOKENS = 10**8
_SAMPLED_DOCUMENTS = 30_000
_SAMPLED_STEPS = 1500
_SAMPLED_EPOCHS = 16

_counted: dict[str, list["Counted"]] = {}  # Samples are kept, since the points of a sweep mostly ask for the same one.


def _order(train: list[Dataset], counts: list[int], batch: int, group_size: int, seed: int) -> Order:
    """Return an order that takes `counts[i]` rows of dataset i in each epoch."""
    groups = [dataset.index.row_groups() for dataset in train]
    units = [dataset.row_units(group_size) for dataset in train]
    a_unit_has_several_rows = any(len(np.unique(labels)) < len(labels) for labels in units)
    if a_unit_has_several_rows:
        return WholeOrder(groups, units, counts, batch, group_size, seed)
    return Order(groups, counts, batch, group_size, seed)


def _rows_per_step(train: list[Dataset], shares: np.ndarray, batch: int) -> list[int]:
    """Give each dataset at least one row of a step, and come as near to its share of the targets as whole rows can."""
    wanted = shares / [dataset.per_row("targets") for dataset in train]
    rows = np.ones(len(train), int)
    rows += np.floor((batch - len(train)) * wanted / wanted.sum()).astype(int)
    while rows.sum() < batch:
        shortfall = batch * wanted / wanted.sum() - rows
        rows[shortfall.argmax()] += 1
    return rows.tolist()


def make_order(
    train: list[Dataset], batch: int, group_size: int, seed: int, unit: str = "rows", by_loss: bool = False
) -> Order:
    """Return the order in which a run takes the datasets' rows.

    Args:
        batch: The number of rows in a step.
        group_size: The recipe's `prefix_group_size`.
        unit: What the datasets' shares count: "rows", "tokens" or "targets".
        by_loss: If True, the datasets' shares are shares of each step's loss.
    """
    if not by_loss or len(train) == 1 or any(dataset.sign != "@" for dataset in train):
        return _order(train, rows_per_epoch(train, unit), batch, group_size, seed)
    if batch == 1:  # One row is then a whole step's loss, so shares of the rows are shares of the loss.
        return _order(train, rows_per_epoch(train, "rows"), batch, group_size, seed)
    if batch < len(train):
        raise UserError(
            f"With mixture_unit targets, each step holds a row of every dataset, and a batch of {batch} cannot. "
            f"Raise global_batch_size to {len(train)} or more."
        )
    weights = [dataset.weight for dataset in train]
    shares = np.array(weights) / sum(weights)
    total_rows = sum(len(dataset.shards) for dataset in train)
    steps = (total_rows + batch - 1) // batch
    parts = []
    for number, (dataset, rows) in enumerate(zip(train, _rows_per_step(train, shares, batch), strict=True)):
        dataset_seed = (seed + number) % 2**32
        parts.append(_order([dataset], [rows * steps], rows, group_size, dataset_seed))
    return MixedOrder(parts, shares.tolist(), steps)


def default_max_tokens(train: list[Dataset], order: Order) -> int:
    """Return the default size of a micro-batch, in tokens.

    There is room for the longest row and some branches. If the order keeps units whole, there is room for the whole
    tree of the largest unit, up to `ROWS_FOR_A_UNIT` times the longest row.
    """
    longest_row = max(int(dataset.index.row_length.max()) for dataset in train)
    largest_unit = max(int(dataset.index.unit_tokens.max(initial=0)) for dataset in train)
    tree = min(largest_unit, ROWS_FOR_A_UNIT * longest_row) if order.keeps_units else 0
    return max(longest_row, tree) + ROOM_FOR_BRANCHES


def sampled_steps(datasets: list[Dataset], order: Order, steps: int) -> list[int]:
    """Return the numbers of the steps to count, evenly spaced among the first `steps`."""
    tokens_per_row = max(float(dataset.index.row_length.mean()) for dataset in datasets)
    documents_per_row = max(len(dataset.index.row) / len(dataset.index.row_length) for dataset in datasets)
    tokens_per_step = tokens_per_row * sum(order.counts) / order.steps_per_epoch
    documents_per_step = documents_per_row * sum(order.counts) / order.steps_per_epoch
    affordable = int(min(_SAMPLED_TOKENS / tokens_per_step, _SAMPLED_DOCUMENTS / documents_per_step))
    available = min(steps, _SAMPLED_EPOCHS * order.steps_per_epoch)
    count = min(available, _SAMPLED_STEPS, max(2, affordable))
    numbers = np.unique(np.linspace(0, available - 1, count).round())
    return list(map(int, numbers))


def plan_rows(
    datasets: Sequence[Dataset],
    rows: Sequence[tuple[int, int]],
    planner: Planner,
    rank: int | None,
    token_scaled: bool = True,
    shares: Sequence[float] | None = None,
) -> Step:
    """Read some rows, and plan them as one step.

    Args:
        rows: The step's (dataset, row) pairs.
        shares: Each dataset's share of the loss, if the mixture is by loss.
    """
    documents = []
    columns: list[dict[str, Any]] = []
    for dataset, number in rows:
        row = datasets[dataset].shards[number]
        documents.append(row.documents(datasets[dataset].use_mask))
        columns += row.columns or [{} for _ in row.spans]
    owners = [(dataset, shares[dataset]) for dataset, _ in rows] if shares else []
    step = planner.plan(documents, token_scaled, rank, owners, columns)
    return replace(step, rows=rows)


@dataclass(frozen=True)
class Counted:
    """The counts of a planned step, without its tokens."""

    work: Work
    shares: list[list[Work]]  # For each round of micro-batches, this has the work of each data-parallel group.
    # For each round, this says whether it also runs forward beforehand, for a loss that couples it with a later round.
    waiting: list[bool]


class CountedObjective(Protocol):
    """The part of an objective that changes how much work a step is."""

    terms: str

    @property
    def has_step_loss(self) -> bool: ...

    def likely_kept(self, documents: list[Document]) -> list[Document]: ...


def sample_steps(
    datasets: list[Dataset], order: Order, planner: Planner, steps: int, objective: CountedObjective | None = None
) -> list[Counted]:
    """Count a sample of the first `steps` steps. With an objective, only the documents that it trains on count."""
    sample = [order.rows(step) for step in sampled_steps(datasets, order, steps)]
    contents = [(dataset.index.fingerprint, dataset.use_mask) for dataset in datasets]
    key = digest([contents, sample, repr(planner), repr(objective)])

    def counted(rows: Sequence[tuple[int, int]]) -> Counted:
        step = plan_rows(datasets, rows, planner, None)
        if objective:
            kept = objective.likely_kept(step.documents)
            if len(kept) < len(step.documents):
                step = planner.arrange(kept, [], None)
        terms = objective.terms if objective and objective.has_step_loss else "document"
        return Counted(step.work, step.shares, step.waiting(terms))

    if key not in _counted:
        _counted[key] = list(map(counted, sample))
    return _counted[key]


def estimate_work(
    datasets: list[Dataset], order: Order, planner: Planner, steps: int, objective: CountedObjective | None = None
) -> Work:
    """Return the work of the first `steps` steps, scaled up from a sample of them."""
    sample = sample_steps(datasets, order, planner, steps, objective)
    sampled_work = sum((step.work for step in sample), Work())
    return Work(*(round(value * steps / len(sample)) for value in astuple(sampled_work)))


def token_saving(work: Work) -> float:
    """Return how many times fewer tokens are computed than the plain loop would process."""
    return work.tokens / work.computed_tokens if work.computed_tokens else 1.0


def savings_by_group_size(dataset: Dataset) -> dict[int, float]:
    """Return an epoch's saving in tokens on one rank, for each `prefix_group_size` with a batch of as many rows."""
    savings = {}
    for size in GROUP_SIZES:
        order = make_order([dataset], size, size, Recipe().seed)
        planner = Planner(Layout(1, 1, 1, 1, size), default_max_tokens([dataset], order), True, 0)
        work = estimate_work([dataset], order, planner, order.steps_per_epoch)
        savings[size] = token_saving(work)
    return savings


def describe_savings(savings: dict[int, float]) -> str:
    figures = ", ".join(f"{size}: {saving:.2f}x" for size, saving in savings.items())
    return f"with prefix_group_size and global_batch_size both at {figures} fewer tokens computed"
