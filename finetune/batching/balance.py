"""Trees -> micro-batches that fit the token budget and keep the data-parallel ranks equally busy.

Sharded ranks move through micro-batches in lock step, so a step takes the sum, over rounds, of the slowest rank.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from finetune.batching.trees import runs

Rounds = list[list[list[range]]]  # [round][rank] -> the runs of neighbouring documents in that micro-batch
# What becomes of a tree that is over budget: it is split, and repeats its trunk; or it stays whole, and runs in chunks.
LargeTrees = Literal["split", "cheaper", "whole"]
_AHEAD = 1 / 3  # the cost of a second forward, as a share of forward and backward
_GAIN = 0.95  # another plan must take no more than this share of the time


class _Forest:
    """Tokens and cost of any run of neighbours. A run computes again whatever its first document shared."""

    def __init__(self, lengths: Sequence[int], shared: Sequence[int], pair_cost: float, budget: int) -> None:
        self.lengths, self.shared, self.pair_cost, self.budget = lengths, shared, pair_cost, budget
        whole, taken = np.array(lengths, np.int64), np.array(shared, np.int64)
        trunks = np.maximum(taken, np.r_[taken[1:], 0])  # where each document's leaf begins
        stored = np.where(whole - trunks > budget, whole, trunks)
        self._tokens = [0, *np.cumsum(whole - taken).tolist()]
        self._costs, self._stored = (
            [0.0, *np.cumsum(end - taken + pair_cost * (end**2 - taken**2) / 2).tolist()] for end in (whole, stored)
        )

    def tokens(self, run: range) -> int:
        return self._tokens[run.stop] - self._tokens[run.start] + self.shared[run.start]

    def cost(self, run: range) -> float:
        again = self.shared[run.start]
        cost = self._costs[run.stop] - self._costs[run.start] + again + self.pair_cost * again**2 / 2
        if self.tokens(run) > self.budget and self.tokens(run) > max(self.lengths[run.start : run.stop]):
            cost += _AHEAD * (self._stored[run.stop] - self._stored[run.start] + again + self.pair_cost * again**2 / 2)
        return cost

    def branches(self, run: range) -> list[range]:
        return list(runs(self.shared, run, min(self.shared[run.start + 1 : run.stop]) + 1))

    def fit(self, run: range, budget: int) -> list[range]:
        """Split a tree that is over budget, where that repeats the least."""
        pieces: list[range] = []
        waiting = [run]
        while waiting:
            piece = waiting.pop()
            if len(piece) > 1 and self.tokens(piece) > budget:
                waiting += reversed(self.branches(piece))
                continue
            joined = range(pieces[-1].start, piece.stop) if pieces else None
            if joined and self.tokens(joined) <= max(budget, self.tokens(pieces[-1])):
                pieces[-1] = joined
            else:
                pieces.append(piece)
        return pieces

    def halve(self, run: range) -> list[range]:
        """Cut a tree between two documents, so that the costlier side costs the least."""
        splits = [[range(run.start, cut), range(cut, run.stop)] for cut in run[1:]]
        return min(splits, key=lambda halves: max(map(self.cost, halves)))


def _fill(forest: _Forest, pieces: list[range], count: int, budget: int) -> tuple[list[list[range]], np.ndarray] | None:
    """Give each piece to the least busy of `count` micro-batches that has room."""
    bins: list[list[range]] = [[] for _ in range(count)]
    tokens, costs = np.zeros(count, np.int64), np.zeros(count)
    for piece in pieces:
        size, best = forest.tokens(piece), int(costs.argmin())
        if tokens[best] and tokens[best] + size > budget:
            open_costs = np.where(tokens + size <= budget, costs, np.inf)
            best = int(open_costs.argmin())
            if open_costs[best] == np.inf:
                return None
        bins[best].append(piece)
        tokens[best] += size
        costs[best] += forest.cost(piece)
    return bins, costs


def _deal(forest: _Forest, pieces: list[range], ranks: int, budget: int) -> tuple[float, Rounds]:
    pieces = sorted(pieces, key=forest.cost, reverse=True)
    rounds = math.ceil(sum(min(forest.tokens(piece), budget) for piece in pieces) / (budget * ranks))
    while not (filled := _fill(forest, pieces, rounds * ranks, budget)):
        rounds += 1 + rounds // 16
    bins, costs = filled
    order = np.argsort(-costs, kind="stable").reshape(rounds, ranks)
    return float(costs[order[:, 0]].sum()), [[bins[i] for i in each] for each in order if bins[each[0]]]


def _spread(forest: _Forest, pieces: list[range], ranks: int) -> tuple[float, Rounds]:
    """A rank that would idle may as well repeat a prefix and take some of its branches."""
    best_time, best = _deal(forest, pieces, ranks, forest.budget)
    for _ in range(2 * (ranks - 1)):
        trees = [piece for piece in pieces if len(piece) > 1]
        if not trees or best_time * ranks <= 1.05 * sum(map(forest.cost, pieces)):
            break
        largest = max(trees, key=forest.cost)
        pieces = [piece for piece in pieces if piece != largest] + forest.halve(largest)
        time, rounds = _deal(forest, pieces, ranks, forest.budget)
        if time < _GAIN * best_time:
            best_time, best = time, rounds
    return best_time, best


def balance(
    lengths: Sequence[int], shared: Sequence[int], ranks: int, budget: int, pair_cost: float, large: LargeTrees
) -> Rounds:
    """`pair_cost` is the work of one query-key pair, as a share of the work of one token."""
    if not lengths:
        return []
    forest, trees = _Forest(lengths, shared, pair_cost, budget), list(runs(shared, range(len(lengths)), 1))
    if large == "whole":
        return _spread(forest, trees, ranks)[1]
    split = [forest.fit(tree, budget) for tree in trees]
    time, rounds = _spread(forest, [piece for pieces in split for piece in pieces], ranks)
    cheaper = [
        [tree] if forest.cost(tree) < _GAIN * sum(map(forest.cost, pieces)) else pieces
        for tree, pieces in zip(trees, split, strict=True)
    ]
    if large == "split" or cheaper == split:
        return rounds
    other_time, other = _spread(forest, [piece for pieces in cheaper for piece in pieces], ranks)
    return other if other_time < _GAIN * time else rounds
