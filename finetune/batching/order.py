"""Which rows each step holds: a pure function of the seed, the data, the batch and the group size.

Checkpoints store only the step, so a change to this order would break the resuming of released runs. It draws from
numpy's RandomState, whose stream is frozen across numpy versions.
"""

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

    def rows(self, step: int) -> list[tuple[int, int]]:
        """The (dataset, row) pairs of an update, counted from 0."""
        epoch, place = divmod(step, self.steps_per_epoch)
        if self._epoch is None or self._epoch[0] != epoch:
            self._epoch = epoch, self._shuffled(epoch)
        rows = self._epoch[1][place * self.batch : (place + 1) * self.batch]
        datasets = np.searchsorted(self.starts, rows, side="right") - 1
        return list(zip(datasets.tolist(), (rows - self.starts[datasets]).tolist(), strict=True))
