"""Which rows each step holds: a pure function of the seed, the data, the batch and the group size.

Checkpoints store only the step, so a change to this order would break the resuming of released runs. It draws from
numpy's RandomState, whose stream is frozen across numpy versions.
"""

import heapq
import math

import numpy as np


def _deal(pieces: list[list[int]], batch: int) -> list[list[int]]:
    """Fill steps with the largest piece that fits, and cut the smallest piece only when none does."""
    by_size: dict[int, list[list[int]]] = {}
    for piece in pieces:
        by_size.setdefault(len(piece), []).append(piece)
    steps = []
    while by_size:
        step: list[int] = []
        while by_size and (gap := batch - len(step)):
            size = max((size for size in by_size if size <= gap), default=min(by_size))
            piece = by_size[size].pop()
            if not by_size[size]:
                del by_size[size]
            step += piece[:gap]
            if size > gap:
                by_size.setdefault(size - gap, []).append(piece[gap:])
        steps.append(step)
    return steps


class Order:
    """`groups[d][r]` is the prefix group of row r of dataset d, which gives `counts[d]` rows to each epoch."""

    shares: list[float] | None = None  # of each step's loss. With None, a dataset has the share of its targets there

    def __init__(self, groups: list[np.ndarray], counts: list[int], batch: int, group_size: int, seed: int) -> None:
        self.counts, self.batch, self.group_size, self.seed = counts, batch, min(group_size, batch), seed
        self.starts = np.cumsum([0, *map(len, groups)])
        self.groups = np.concatenate([labels * len(groups) + number for number, labels in enumerate(groups)])
        self.steps_per_epoch = math.ceil(sum(counts) / batch)
        self._epoch: tuple[int, np.ndarray] | None = None

    def _visits(self, epoch: int) -> np.ndarray:
        """An epoch's rows before shuffling. A part of a dataset moves on each epoch, so that all of it gets seen."""
        visits = []
        for number, count in enumerate(self.counts):
            start, size = self.starts[number], self.starts[number + 1] - self.starts[number]
            whole, part = divmod(count, size)
            cycle = np.random.RandomState([self.seed, 0, number]).permutation(size)
            visits += [start + np.tile(np.arange(size), whole), start + cycle[(epoch * part + np.arange(part)) % size]]
        return np.concatenate(visits)

    def _shuffled(self, epoch: int) -> np.ndarray:
        random = np.random.RandomState([self.seed, 1, epoch])
        rows = random.permutation(self._visits(epoch))
        if self.group_size == 1:
            return rows
        by_group: dict[int, list[int]] = {}
        for row, group in zip(rows.tolist(), self.groups[rows].tolist(), strict=True):
            by_group.setdefault(group, []).append(row)
        size = self.group_size
        pieces = [group[at : at + size] for group in by_group.values() for at in range(0, len(group), size)]
        steps = _deal([pieces[i] for i in random.permutation(len(pieces))], self.batch)
        full = len(rows) // self.batch
        return np.concatenate([steps[i] for i in random.permutation(full)] + steps[full:])

    def _places(self, epoch: int, place: int) -> np.ndarray:
        """A step's rows, numbered across all datasets."""
        if self._epoch is None or self._epoch[0] != epoch:
            self._epoch = epoch, self._shuffled(epoch)
        return self._epoch[1][place * self.batch : (place + 1) * self.batch]

    @property
    def most_rows(self) -> int:
        """A bound on the rows of a step."""
        return self.batch

    @property
    def keeps_units(self) -> bool:
        return isinstance(self, WholeOrder)

    def rows(self, step: int) -> list[tuple[int, int]]:
        """The (dataset, row) pairs of an update, counted from 0."""
        rows = self._places(*divmod(step, self.steps_per_epoch))
        datasets = np.searchsorted(self.starts, rows, side="right") - 1
        return list(zip(datasets.tolist(), (rows - self.starts[datasets]).tolist(), strict=True))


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
        self.units = np.concatenate(
            [np.unique(own, return_inverse=True)[1] + self.starts[n] for n, own in enumerate(units)]
        )
        self.steps_per_epoch = math.ceil(sum(min(len(piece), batch) for piece in self._pieces(0)) / batch)
        self._steps: tuple[int, list[list[int]]] | None = None

    def _visited_units(self, epoch: int) -> list[list[int]]:
        """The rows of each unit that an epoch visits. A part of a dataset moves on each epoch, by whole units."""
        visited = []
        for number, count in enumerate(self.counts):
            rows = np.arange(self.starts[number], self.starts[number + 1])
            own = [rows[indices].tolist() for indices in members(self.units[rows])]
            whole, part = divmod(count, len(rows))
            cycle = np.random.RandomState([self.seed, 0, number]).permutation(len(own))
            some = max(1, round(part * len(own) / len(rows))) if part else 0
            visited += own * whole + [own[cycle[(epoch * some + n) % len(own)]] for n in range(some)]
        return visited

    def _pieces(self, epoch: int) -> list[list[int]]:
        """The sets of rows that stay together, in random order."""
        random, units = np.random.RandomState([self.seed, 1, epoch]), self._visited_units(epoch)
        pieces: list[list[int]] = []
        newest: dict[int, list[int]] = {}
        for unit in (units[i] for i in random.permutation(len(units))):
            group = int(self.groups[unit[0]])
            if group not in newest or len(newest[group]) + len(unit) > self.group_size:
                pieces.append([])
                newest[group] = pieces[-1]
            newest[group] += unit
        return [pieces[i] for i in random.permutation(len(pieces))]

    def _dealt(self, epoch: int) -> list[list[int]]:
        """Give each piece, largest first, to the step with the fewest rows."""
        steps: list[list[int]] = [[] for _ in range(self.steps_per_epoch)]
        emptiest = [(0, number) for number in range(len(steps))]
        for piece in sorted(self._pieces(epoch), key=len, reverse=True):
            size, number = emptiest[0]
            steps[number] += piece
            heapq.heapreplace(emptiest, (size + len(piece), number))
        return [steps[i] for i in np.random.RandomState([self.seed, 2, epoch]).permutation(len(steps))]

    def _places(self, epoch: int, place: int) -> np.ndarray:
        if self._steps is None or self._steps[0] != epoch:
            self._steps = epoch, self._dealt(epoch)
        return np.array(self._steps[1][place], np.int64)

    @property
    def most_rows(self) -> int:
        return self.batch + int(np.bincount(self.units).max()) + self.group_size - 2


class MixedOrder(Order):
    """Every step holds rows of every dataset, each in its own order, so that each has its share of the loss."""

    def __init__(self, parts: list[Order], shares: list[float], steps_per_epoch: int) -> None:
        self.parts, self.shares, self.steps_per_epoch = parts, shares, steps_per_epoch
        self.counts, self.batch = [part.counts[0] for part in parts], sum(part.batch for part in parts)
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
    """The indices that have each label, in order."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(order) else []
