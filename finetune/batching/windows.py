"""Sliding-window attention over a forest.

A window counts positions in a document, not places in the stream. So each run of queries gets a halo: the last keys
before it on its path to the root, gathered in front of its keys. The run is then one windowed causal block.
"""

from dataclasses import dataclass

import numpy as np

from finetune.batching.blocks import AttentionPass, Ranges, node_runs
from finetune.batching.trees import Node


@dataclass
class _Run:
    """The queries [low, high) of the stream, which are consecutive in their documents too."""

    halo: list[tuple[int, int]]  # The stretches of the stream that hold the keys before the run, in order.
    low: int
    high: int

    @property
    def keys(self) -> list[tuple[int, int]]:
        return [*self.halo, (self.low, self.high)]


def _halo(nodes: list[Node], node: Node, low: int, size: int) -> list[tuple[int, int]]:
    """Return the stretches of the stream that hold the last `size` tokens before the place `low` of a node."""
    stretches = []
    while True:
        taken = min(size, low - node.start)
        if taken:
            stretches.append((low - taken, low))
        size -= taken
        if not size or node.parent < 0:
            return stretches[::-1]
        node = nodes[node.parent]
        low = node.end


def _runs(nodes: list[Node], queries: np.ndarray, window: int) -> list[_Run]:
    runs: list[_Run] = []
    lows, highs = node_runs(nodes, queries)
    for number, (node, low, high) in enumerate(zip(nodes, lows.tolist(), highs.tolist(), strict=True)):
        if low == high:
            continue
        if runs and node.parent == number - 1 and runs[-1].high == low == node.start:
            runs[-1].high = high  # A first child carries straight on from its parent, and needs no halo.
        else:
            runs.append(_Run(_halo(nodes, node, low, window - 1), low, high))
    return runs


def window_passes(nodes: list[Node], queries: np.ndarray, window: int, limit: int) -> tuple[AttentionPass, ...]:
    """Return passes that cover the queries, which are sorted places in the stream, one after another.

    However many halos there are, a pass has no more keys than `limit`, unless a single run has more.
    """
    groups: list[list[_Run]] = []
    room = 0
    for run in _runs(nodes, queries, window):
        size = sum(end - start for start, end in run.keys)
        if size > room:
            groups.append([])
            room = limit
        groups[-1].append(run)
        room -= size
    passes = []
    for group in groups:
        query_starts, query_ends = np.searchsorted(queries, [(run.low, run.high) for run in group]).T
        key_starts, key_ends = np.array([stretch for run in group for stretch in run.keys]).T
        keys = Ranges.of(key_starts, key_ends, [len(run.keys) for run in group])
        passes.append(AttentionPass(Ranges.of(query_starts, query_ends), keys, causal=True, window=window))
    return tuple(passes)
