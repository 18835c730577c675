"""Choose the rows of each step, as a pure function of the seed, the data, the batch and the group size.

Rows that share a long prefix form a prefix group. They are dealt in bundles, so that they meet in one step.

Checkpoints store only the step, so a change to this order would break the resuming of released runs. The order draws
from numpy's RandomState, whose stream is frozen across numpy versions.
"""

import heapq
import math

import numpy as np

# Each use of randomness has a separate stream, which one of these numbers selects.
_CYCLE_STREAM = 0
_EPOCH_STREAM = 1
_STEP_STREAM = 2


def _deal(bundles: list[list[int]], batch: int) -> list[list[int]]:
    """Fill steps with the largest bundle that fits. Only when none fits is the smallest bundle divided."""
    by_size: dict[int, list[list[int]]] = {}
    for bundle in bundles:
        by_size.setdefault(len(bundle), []).append(bundle)
    steps = []
    while by_size:
        step: list[int] = []
        while by_size and len(step) < batch:
            gap = batch - len(step)
            size = max((size for size in by_size if size <= gap), default=min(by_size))
            bundle = by_size[size].pop()
            if not by_size[size]:
                del by_size[size]
            step += bundle[:gap]
            if size > gap:
                by_size.setdefault(size - gap, []).append(bundle[gap:])
        steps.append(step)
    return steps


def _permuted(lists: list[list[int]], random: np.random.RandomState) -> list[list[int]]:
    return [lists[i] for i in random.permutation(len(lists))]


class Order:
    """An order in which each step holds `batch` rows, apart from the last step of an epoch.

    Args:
        groups: `groups[d][r]` is the prefix group of row r of dataset d.
        counts: How many rows each dataset gives to an epoch. That may be more or fewer than the dataset has.
        batch: The rows in a step.
        group_size: How many rows of one prefix group are dealt together.
        seed: The seed of all shuffling.
    """

    # Each dataset's share of a step's loss. With None, a dataset's share is its share of the step's targets.
    shares: list[float] | None = None

    def __init__(self, groups: list[np.ndarray], counts: list[int], batch: int, group_size: int, seed: int) -> None:
        self.counts = counts
        self.batch = batch
        self.group_size = min(group_size, batch)
        self.seed = seed
        # Rows and groups are numbered across all datasets, so no group spans two datasets.
        self.starts = np.cumsum([0, *map(len, groups)])
        self.groups = np.concatenate([labels * len(groups) + dataset for dataset, labels in enumerate(groups)])
        self.steps_per_epoch = math.ceil(sum(counts) / batch)
        self._epoch: tuple[int, np.ndarray] | None = None  # The latest epoch's number and rows.

    def _random(self, stream: int, number: int) -> np.random.RandomState:
        return np.random.RandomState([self.seed, stream, number])

    def _visits(self, epoch: int) -> np.ndarray:
        """Return an epoch's rows before shuffling. A part of a dataset moves on each epoch, so all rows get seen."""
        visits = []
        for dataset, count in enumerate(self.counts):
            start = self.starts[dataset]
            size = self.starts[dataset + 1] - start
            repeats, remainder = divmod(count, size)
            cycle = self._random(_CYCLE_STREAM, dataset).permutation(size)
            visits.append(start + np.tile(np.arange(size), repeats))
            visits.append(start + cycle[(epoch * remainder + np.arange(remainder)) % size])
        return np.concatenate(visits)

    def _shuffled(self, epoch: int) -> np.ndarray:
        """Return an epoch's rows in the order of its steps."""
        random = self._random(_EPOCH_STREAM, epoch)
        rows = random.permutation(self._visits(epoch))
        if self.group_size == 1:
            return rows
        by_group: dict[int, list[int]] = {}
        for row, group in zip(rows.tolist(), self.groups[rows].tolist(), strict=True):
            by_group.setdefault(group, []).append(row)
        size = self.group_size
        bundles = [group[at : at + size] for group in by_group.values() for at in range(0, len(group), size)]
        steps = _deal(_permuted(bundles, random), self.batch)
        full_steps = len(rows) // self.batch  # A step that is not full must stay last.
        return np.concatenate(_permuted(steps[:full_steps], random) + steps[full_steps:])

    def _step_rows(self, epoch: int, step: int) -> np.ndarray:
        """Return the rows of one step of an epoch, numbered across all datasets."""
        if self._epoch is None or self._epoch[0] != epoch:
            self._epoch = (epoch, self._shuffled(epoch))
        _, rows = self._epoch
        return rows[step * self.batch : (step + 1) * self.batch]

    @property
    def most_rows(self) -> int:
        """An upper bound on the rows of a step."""
        return self.batch

    @property
    def keeps_units(self) -> bool:
        """Whether the rows of a unit, such as the turns of a trace, stay in one step."""
        return isinstance(self, WholeOrder)

    def rows(self, step: int) -> list[tuple[int, int]]:
        """Return the (dataset, row) pairs of a step. Steps are counted from 0."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        rows = self._step_rows(epoch, step_in_epoch)
        datasets = np.searchsorted(self.starts, rows, side="right") - 1
        rows_in_dataset = rows - self.starts[datasets]
        return list(zip(datasets.tolist(), rows_in_dataset.tolist(), strict=True))


class WholeOrder(Order):
    """An order that never parts the rows of one unit, such as the turns of a trace. `units[d][r]` is a row's unit.

    A step holds whole units, and `batch` rows on average. A unit with more rows than that is a step by itself. Units of
    one prefix group are dealt together until they have `group_size` rows.
    """

    def __init__(
        self,
        groups: list[np.ndarray],
        units: list[np.ndarray],
        counts: list[int],
        batch: int,
        group_size: int,
        seed: int,
    ) -> None:
        super().__init__(groups, counts, batch, group_size, seed)
        renumbered = []
        for dataset, labels in enumerate(units):
            _, numbers = np.unique(labels, return_inverse=True)
            renumbered.append(numbers + self.starts[dataset])
        self.units = np.concatenate(renumbered)
        room_needed = sum(min(len(bundle), batch) for bundle in self._bundles(0))
        self.steps_per_epoch = math.ceil(room_needed / batch)
        self._steps: tuple[int, list[list[int]]] | None = None  # The latest epoch's number and steps.

    def _visited_units(self, epoch: int) -> list[list[int]]:
        """Return the rows of each unit that an epoch visits. A part of a dataset moves on each epoch, by units."""
        visited = []
        for dataset, count in enumerate(self.counts):
            rows = np.arange(self.starts[dataset], self.starts[dataset + 1])
            units = [rows[indices].tolist() for indices in members(self.units[rows])]
            repeats, remainder = divmod(count, len(rows))
            cycle = self._random(_CYCLE_STREAM, dataset).permutation(len(units))
            extra = max(1, round(remainder * len(units) / len(rows))) if remainder else 0
            visited += units * repeats
            visited += [units[cycle[(epoch * extra + offset) % len(units)]] for offset in range(extra)]
        return visited

    def _bundles(self, epoch: int) -> list[list[int]]:
        """Return the sets of rows that stay together, in random order."""
        random = self._random(_EPOCH_STREAM, epoch)
        bundles: list[list[int]] = []
        newest: dict[int, list[int]] = {}  # The bundle that each prefix group is filling.
        for unit in _permuted(self._visited_units(epoch), random):
            group = int(self.groups[unit[0]])
            if group not in newest or len(newest[group]) + len(unit) > self.group_size:
                bundles.append([])
                newest[group] = bundles[-1]
            newest[group] += unit
        return _permuted(bundles, random)

    def _dealt(self, epoch: int) -> list[list[int]]:
        """Return an epoch's steps. Each bundle, largest first, goes to the step with the fewest rows."""
        steps: list[list[int]] = [[] for _ in range(self.steps_per_epoch)]
        emptiest = [(0, number) for number in range(len(steps))]
        for bundle in sorted(self._bundles(epoch), key=len, reverse=True):
            size, number = emptiest[0]
            steps[number] += bundle
            heapq.heapreplace(emptiest, (size + len(bundle), number))
        return _permuted(steps, self._random(_STEP_STREAM, epoch))

    def _step_rows(self, epoch: int, step: int) -> np.ndarray:
        if self._steps is None or self._steps[0] != epoch:
            self._steps = (epoch, self._dealt(epoch))
        _, steps = self._steps
        return np.array(steps[step], np.int64)

    @property
    def most_rows(self) -> int:
        largest_unit = int(np.bincount(self.units).max())
        return self.batch + largest_unit + self.group_size - 2


class MixedOrder(Order):
    """An order in which every step holds rows of every dataset, so that each dataset has its share of the loss.

    `parts` has a separate order for each dataset.
    """

    def __init__(self, parts: list[Order], shares: list[float], steps_per_epoch: int) -> None:
        self.parts = parts
        self.shares = shares
        self.steps_per_epoch = steps_per_epoch
        self.counts = [part.counts[0] for part in parts]
        self.batch = sum(part.batch for part in parts)
        self.group_size = max(part.group_size for part in parts)

    @property
    def most_rows(self) -> int:
        return sum(part.most_rows for part in self.parts)

    @property
    def keeps_units(self) -> bool:
        return any(part.keeps_units for part in self.parts)

    def rows(self, step: int) -> list[tuple[int, int]]:
        return [(dataset, row) for dataset, part in enumerate(self.parts) for _, row in part.rows(step)]


def members(labels: np.ndarray) -> list[np.ndarray]:
    """Return the indices that have each label, in the order of the labels."""
    order = np.argsort(labels, kind="stable")
    if not len(order):
        return []
    changes = np.flatnonzero(np.diff(labels[order])) + 1
    return np.split(order, changes)
