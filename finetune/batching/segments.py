"""A forest as a recurrence sees it: segments that each start from the state which another has left."""

import itertools
from dataclasses import dataclass

import numpy as np

from finetune.batching.blocks import node_runs
from finetune.batching.trees import Node

ROOT = -1  # in place of the token before a document's first
_CHUNK = 64  # kernels pad a segment to this many tokens


@dataclass(frozen=True)
class Segment:
    """The stretch [start, end) of the stream. A state is named by the place of the last token that it has seen."""

    start: int
    end: int
    before: int

    def __len__(self) -> int:
        return self.end - self.start


def _before(nodes: list[Node], node: Node, start: int) -> int:
    if start > node.start:
        return start - 1
    return nodes[node.parent].end - 1 if node.parent >= 0 else ROOT


def inherited_states(nodes: list[Node], places: np.ndarray) -> np.ndarray:
    """The states that `places` start from, and do not leave themselves."""
    runs = zip(nodes, *(x.tolist() for x in node_runs(nodes, places)), strict=True)
    return np.setdiff1d([_before(nodes, node, low) for node, low, high in runs if low < high], places)


def recurrence_waves(nodes: list[Node], places: np.ndarray, limit: int) -> list[list[Segment]]:
    """The segments of `places`, in waves that each need only earlier ones. Padded, a wave has up to `limit` tokens."""
    depths: dict[int, int] = {}
    levels: dict[int, list[Segment]] = {}
    for node, low, high in zip(nodes, *(x.tolist() for x in node_runs(nodes, places)), strict=True):
        for start, end in itertools.pairwise([*range(low, high, limit), high]):
            before = _before(nodes, node, start)
            depths[end - 1] = depths.get(before, -1) + 1
            levels.setdefault(depths[end - 1], []).append(Segment(start, end, before))
    waves = []
    for _, level in sorted(levels.items()):
        level.sort(key=len, reverse=True)
        while level:
            count = max(1, limit // max(_CHUNK, len(level[0])))
            waves.append(level[:count])
            level = level[count:]
    return waves
