"""Divide a forest into segments for a recurrent layer.

Each segment starts from the state that the token before it has left. For a node's first segment, that token is the last
of the node's parent. Segments that do not depend on each other run together, as one wave.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from finetune.batching.blocks import node_runs
from finetune.batching.trees import Node

ROOT = -1  # This stands for the place before a document's first token.
_BLOCK = 64  # Kernels pad a segment to this many tokens.


@dataclass(frozen=True)
class Segment:
    """The stretch [start, end) of the stream. A state is named by the place of the last token that it has seen."""

    start: int
    end: int
    before: int  # The state that the segment starts from.

    def __len__(self) -> int:
        return self.end - self.start


def _before(nodes: list[Node], node: Node, start: int) -> int:
    """Return the place of the token that precedes the place `start` of a node, in that node's documents."""
    if start > node.start:
        return start - 1
    return nodes[node.parent].end - 1 if node.parent >= 0 else ROOT


def inherited_states(nodes: list[Node], places: np.ndarray) -> np.ndarray:
    """Return the states that the tokens at `places` start from, apart from the states that these tokens leave."""
    lows, highs = node_runs(nodes, places)
    runs = zip(nodes, lows.tolist(), highs.tolist(), strict=True)
    needed = [_before(nodes, node, low) for node, low, high in runs if low < high]
    return np.setdiff1d(needed, places)


def recurrence_waves(nodes: list[Node], places: np.ndarray, limit: int) -> list[list[Segment]]:
    """Return the segments of `places`, in waves that each need only the states of earlier waves.

    With its segments padded to one length, a wave has up to `limit` tokens.
    """
    lows, highs = node_runs(nodes, places)
    depth_of_state: dict[int, int] = {}
    levels: dict[int, list[Segment]] = {}
    for node, low, high in zip(nodes, lows.tolist(), highs.tolist(), strict=True):
        for start, end in itertools.pairwise([*range(low, high, limit), high]):
            before = _before(nodes, node, start)
            depth = depth_of_state.get(before, -1) + 1
            depth_of_state[end - 1] = depth
            levels.setdefault(depth, []).append(Segment(start, end, before))

    waves = []
    for _, level in sorted(levels.items()):
        level.sort(key=len, reverse=True)
        while level:
            padded_length = max(_BLOCK, len(level[0]))
            count = max(1, limit // padded_length)
            waves.append(level[:count])
            level = level[count:]
    return waves
