"""A forest's attention as a few passes of dense blocks, so that no n x n mask ever exists.

Each node attends to itself causally, and all its descendants attend to the whole of it. Blocks of one depth have
disjoint queries and disjoint keys, so one variable-length kernel call serves them all.
"""

from dataclasses import dataclass

import numpy as np

from finetune.batching.trees import Node


def spread(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The ranges [start, end), one after another."""
    sizes = ends - starts
    return np.arange(sizes.sum()) + np.repeat(starts - np.cumsum(sizes) + sizes, sizes)


@dataclass(frozen=True)
class Ranges:
    """One side of a pass: which tokens of the stream to take, and where each block lies once they are adjacent."""

    take: slice | np.ndarray
    offsets: tuple[int, ...]

    @staticmethod
    def of(starts: np.ndarray, ends: np.ndarray) -> "Ranges":
        assert (starts < ends).all(), "an empty block kills the CPU kernel"
        assert (ends[:-1] <= starts[1:]).all(), "the blocks of a pass must be disjoint"
        adjacent = (ends[:-1] == starts[1:]).all()
        take = slice(int(starts[0]), int(ends[-1])) if adjacent else spread(starts, ends)
        return Ranges(take, (0, *np.cumsum(ends - starts).tolist()))


@dataclass(frozen=True)
class Pass:
    queries: Ranges
    keys: Ranges
    causal: bool

    def __post_init__(self) -> None:
        # With fewer queries than keys, CPU kernels align the causal mask top left and CUDA kernels bottom right.
        assert not self.causal or self.queries.offsets == self.keys.offsets, "a causal block must be square"


def attention_passes(nodes: list[Node], wanted: np.ndarray | None = None) -> tuple[np.ndarray, tuple[Pass, ...]]:
    """The tokens that act as queries, and the passes for them. The first pass covers every query once.

    With `wanted` (sorted places in the stream), a node's queries run only from its first wanted token to its last. One
    run per node keeps the number of passes fixed, however many turns a document has.
    """
    start, end, last, depth = np.array([(n.start, n.end, n.last, n.depth) for n in nodes], np.int64).T
    low, high = start, end
    if wanted is not None:
        first, stop = np.searchsorted(wanted, start), np.searchsorted(wanted, end)
        low = np.where(first < stop, wanted[np.minimum(first, len(wanted) - 1)], start)
        high = np.where(first < stop, wanted[stop - 1] + 1, start)
    attending = spread(low, high)
    own = np.searchsorted(attending, low), np.searchsorted(attending, high)
    below = np.searchsorted(attending, end), np.searchsorted(attending, last)

    passes = []
    layers = [(own, (low, high), low < high, True), (own, (start, low), start < low, False)]
    layers += [(below, (start, end), (depth == d) & (below[0] < below[1]), False) for d in range(int(depth.max()))]
    for queries, keys, used, causal in layers:
        if used.any():
            sides = (Ranges.of(starts[used], ends[used]) for starts, ends in (queries, keys))
            passes.append(Pass(next(sides), next(sides), causal))
    return attending, tuple(passes)
