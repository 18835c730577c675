"""Deal prefix trees into micro-batches that fit the token budget and keep the data-parallel ranks equally busy.

A round is one micro-batch on each rank. Sharded ranks move through the rounds in lock step, so a step's time is the sum
of each round's slowest rank. The unit that is dealt is a run: a range of neighbouring documents, which is a tree or a
part of one. Costs and times are in units of one token's work outside attention.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from finetune.batching.trees import runs

Rounds = list[list[list[range]]]  # rounds[round][rank] lists the runs of one micro-batch.
# A tree that is over budget is either "split", and repeats its trunk, or stays "whole", and runs in chunks. With
# "cheaper", the cost decides.
LargeTrees = Literal["split", "cheaper", "whole"]
_AHEAD = 1 / 3  # The cost of a second forward pass, as a share of forward and backward.
_GAIN = 0.95  # Another plan is chosen only if it takes less than this share of the time.
_EVEN_ENOUGH = 1.05  # A plan that takes at most this many times the ideal time is not improved.
_GROWTH_DIVISOR = 16  # If the runs do not fit, the rounds grow by one and by this part of their number.


class _Forest:
    """The tokens and the cost of any run. A run computes again whatever its first document shared."""

    def __init__(self, lengths: Sequence[int], shared: Sequence[int], pair_cost: float, budget: int) -> None:
        self.lengths = lengths
        self.shared = shared
        self.pair_cost = pair_cost
        self.budget = budget
        whole = np.array(lengths, np.int64)
        taken = np.array(shared, np.int64)
        leaf_starts = np.maximum(taken, np.r_[taken[1:], 0])
        # In chunks, a document's trunk also runs ahead. So does its leaf, if that is longer than a chunk.
        stored = np.where(whole - leaf_starts > budget, whole, leaf_starts)

        def running_costs(ends: np.ndarray) -> list[float]:
            costs = ends - taken + pair_cost * (ends**2 - taken**2) / 2
            return [0.0, *np.cumsum(costs).tolist()]

        # These are running totals over the documents, so a run's total is one subtraction.
        self._tokens = [0, *np.cumsum(whole - taken).tolist()]
        self._costs = running_costs(whole)
        self._stored_costs = running_costs(stored)

    def tokens(self, run: range) -> int:
        return self._tokens[run.stop] - self._tokens[run.start] + self.shared[run.start]

    def cost(self, run: range) -> float:
        repeated = self.shared[run.start]
        repeated_attention = self.pair_cost * repeated**2 / 2
        cost = self._costs[run.stop] - self._costs[run.start] + repeated + repeated_attention
        tokens = self.tokens(run)
        needs_chunks = tokens > self.budget and tokens > max(self.lengths[run.start : run.stop])
        if needs_chunks:
            ahead = self._stored_costs[run.stop] - self._stored_costs[run.start] + repeated + repeated_attention
            cost += _AHEAD * ahead
        return cost

    def total_cost(self, parts: list[range]) -> float:
        return sum(map(self.cost, parts))

    def branches(self, run: range) -> list[range]:
        """Split a run at its first fork."""
        trunk_length = min(self.shared[run.start + 1 : run.stop])
        return list(runs(self.shared, run, trunk_length + 1))

    def fit(self, run: range, budget: int) -> list[range]:
        """Split a tree that is over budget, at the places that repeat the fewest tokens."""
        parts: list[range] = []
        waiting = [run]
        while waiting:
            part = waiting.pop()
            if len(part) > 1 and self.tokens(part) > budget:
                waiting += reversed(self.branches(part))
                continue
            joined = range(parts[-1].start, part.stop) if parts else None
            if joined and self.tokens(joined) <= max(budget, self.tokens(parts[-1])):
                parts[-1] = joined
            else:
                parts.append(part)
        return parts

    def halve(self, run: range) -> list[range]:
        """Split a tree between two documents, so that the costlier side costs the least."""
        splits = [[range(run.start, middle), range(middle, run.stop)] for middle in run[1:]]
        return min(splits, key=lambda halves: max(map(self.cost, halves)))


def _fill(forest: _Forest, parts: list[range], count: int, budget: int) -> tuple[list[list[range]], np.ndarray] | None:
    """Give each run to the least busy of `count` micro-batches that has room. An empty one has room for any run.

    Returns:
        The micro-batches and their costs, or None if some run finds no room.
    """
    batches: list[list[range]] = [[] for _ in range(count)]
    tokens = np.zeros(count, np.int64)
    costs = np.zeros(count)
    for part in parts:
        size = forest.tokens(part)
        best = int(costs.argmin())
        if tokens[best] and tokens[best] + size > budget:
            costs_with_room = np.where(tokens + size <= budget, costs, np.inf)
            best = int(costs_with_room.argmin())
            if costs_with_room[best] == np.inf:
                return None
        batches[best].append(part)
        tokens[best] += size
        costs[best] += forest.cost(part)
    return batches, costs


def _deal(forest: _Forest, parts: list[range], ranks: int, budget: int) -> tuple[float, Rounds]:
    """Deal the runs into few rounds, with micro-batches of like cost in each. Return the step's time and the rounds."""
    parts = sorted(parts, key=forest.cost, reverse=True)
    room_needed = sum(min(forest.tokens(part), budget) for part in parts)
    round_count = math.ceil(room_needed / (budget * ranks))
    filled = _fill(forest, parts, round_count * ranks, budget)
    while not filled:
        round_count += 1 + round_count // _GROWTH_DIVISOR
        filled = _fill(forest, parts, round_count * ranks, budget)
    batches, costs = filled
    order = np.argsort(-costs, kind="stable").reshape(round_count, ranks)  # Rank 0 is the slowest of each round.
    time = float(costs[order[:, 0]].sum())
    rounds = [[batches[number] for number in numbers] for numbers in order if batches[numbers[0]]]
    return time, rounds


def _spread(forest: _Forest, parts: list[range], ranks: int) -> tuple[float, Rounds]:
    """Deal the runs, and halve the costliest trees where that saves time. Return the step's time and the rounds.

    A rank that would idle may as well repeat a prefix and take some of that prefix's branches.
    """
    best_time, best_rounds = _deal(forest, parts, ranks, forest.budget)
    for _ in range(2 * (ranks - 1)):
        trees = [part for part in parts if len(part) > 1]
        if not trees or best_time * ranks <= _EVEN_ENOUGH * forest.total_cost(parts):
            break
        largest = max(trees, key=forest.cost)
        parts = [part for part in parts if part != largest] + forest.halve(largest)
        time, rounds = _deal(forest, parts, ranks, forest.budget)
        if time < _GAIN * best_time:
            best_time = time
            best_rounds = rounds
    return best_time, best_rounds


def balance(
    lengths: Sequence[int], shared: Sequence[int], ranks: int, budget: int, pair_cost: float, large: LargeTrees
) -> Rounds:
    """Deal a forest into rounds of micro-batches.

    Args:
        lengths: The length of each document, in sorted order.
        shared: How many tokens each document takes from the document before it.
        ranks: The number of data-parallel ranks.
        budget: The computed tokens that a micro-batch may hold. A longer run is a micro-batch by itself.
        pair_cost: The work of one query-key pair, as a share of the work of one token.
        large: What becomes of a tree that is over budget.
    """
    if not lengths:
        return []
    forest = _Forest(lengths, shared, pair_cost, budget)
    trees = list(runs(shared, range(len(lengths)), 1))
    if large == "whole":
        _, rounds = _spread(forest, trees, ranks)
        return rounds

    split = [forest.fit(tree, budget) for tree in trees]
    time, rounds = _spread(forest, list(itertools.chain.from_iterable(split)), ranks)
    cheaper = [
        [tree] if forest.cost(tree) < _GAIN * forest.total_cost(parts) else parts
        for tree, parts in zip(trees, split, strict=True)
    ]
    if large == "split" or cheaper == split:
        return rounds
    other_time, other_rounds = _spread(forest, list(itertools.chain.from_iterable(cheaper)), ranks)
    return other_rounds if other_time < _GAIN * time else rounds
