"""A forest's attention as a few passes of dense blocks, so that no n x n mask ever exists.

Each node attends to itself causally, in the first pass. It must also attend to the whole of each of its ancestors. For
that, a tree is split at its centroid: all that lies below the centroid attends to the whole path down to it, in one
block, and the parts that remain are split in turn. No part has more than about half of the nodes, so n nodes need about
log2(n) passes. The blocks of a pass have disjoint queries and disjoint keys, so one variable-length kernel call serves
them all.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from finetune.batching.trees import Node

Block = tuple[list[int], list[int]]  # the nodes whose tokens are its queries, and its keys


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
    def of(starts: np.ndarray, ends: np.ndarray, counts: list[int] | None = None) -> "Ranges":
        """Each range is a block, or with `counts`, each so many ranges are."""
        assert (starts < ends).all(), "an empty block kills the CPU kernel"
        adjacent = (ends[:-1] == starts[1:]).all()
        take = slice(int(starts[0]), int(ends[-1])) if adjacent else spread(starts, ends)
        offsets = np.cumsum(ends - starts)
        return Ranges(take, (0, *(offsets[np.cumsum(counts) - 1] if counts else offsets).tolist()))

    @staticmethod
    def taking(tokens: np.ndarray, sizes: np.ndarray) -> "Ranges":
        """These tokens, in blocks of these sizes."""
        adjacent = (np.diff(tokens) == 1).all()
        take = slice(int(tokens[0]), int(tokens[-1]) + 1) if adjacent else tokens.astype(np.int64)
        return Ranges(take, (0, *np.cumsum(sizes).tolist()))

    @property
    def indices(self) -> np.ndarray:
        return np.arange(self.take.start, self.take.stop) if isinstance(self.take, slice) else self.take


@dataclass(frozen=True)
class AttentionPass:
    queries: Ranges
    keys: Ranges
    causal: bool
    window: int | None = None  # a query sees this many keys, its own included. A block's last query has its last key

    def __post_init__(self) -> None:
        # With fewer queries than keys, CPU kernels align the causal mask top left and CUDA kernels bottom right.
        square = self.queries.offsets == self.keys.offsets
        assert square or self.window or not self.causal, "a causal block must be square"


def _subtree_sizes(part: list[int], parents: list[int]) -> dict[int, int]:
    sizes = dict.fromkeys(part, 1)
    for node in part[:0:-1]:
        sizes[parents[node]] += sizes[node]
    return sizes


def _split(part: list[int], parents: list[int]) -> tuple[Block, list[list[int]]]:
    """The block at a part's centroid, and the parts that remain.

    A part is a connected set of nodes, in stream order.
    """
    sizes = _subtree_sizes(part, parents)
    path = [node for node in part if 2 * sizes[node] > len(part)]
    first = part.index(path[-1]) + 1
    stop = first + sizes[path[-1]] - 1
    below = part[first:stop]
    children = [below[at : at + sizes[node]] for at, node in enumerate(below) if parents[node] == path[-1]]
    return (below, path), [part[:first] + part[stop:], *children]


def ancestor_blocks(nodes: list[Node]) -> list[list[Block]]:
    """For each pass, its blocks. Together they cover every (descendant, ancestor) pair exactly once."""
    parents = [node.parent for node in nodes]
    roots = [number for number, parent in enumerate(parents) if parent < 0]
    parts = [list(range(root, stop)) for root, stop in itertools.pairwise([*roots, len(nodes)])]
    passes = []
    while splits := [_split(part, parents) for part in parts if len(part) > 1]:
        passes.append([block for block, _ in splits])
        parts = [part for _, remaining in splits for part in remaining]
    return passes


def _ranges(groups: list[list[int]], starts: np.ndarray, ends: np.ndarray) -> Ranges:
    every = np.concatenate(groups)
    return Ranges.of(starts[every], ends[every], [len(group) for group in groups])


def node_runs(nodes: list[Node], wanted: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """For each node, the stretch from its first wanted token to just past its last. It is empty if there is none."""
    start, end = np.array([(node.start, node.end) for node in nodes], np.int64).T
    if wanted is None:
        return start, end
    first, stop = np.searchsorted(wanted, start), np.searchsorted(wanted, end)
    low = np.where(first < stop, wanted[np.minimum(first, len(wanted) - 1)], start)
    return low, np.where(first < stop, wanted[stop - 1] + 1, start)


def attention_passes(
    nodes: list[Node], wanted: np.ndarray | None = None
) -> tuple[np.ndarray, tuple[AttentionPass, ...]]:
    """The tokens that act as queries, and the passes for them. The first pass covers every query once.

    With `wanted` (sorted places in the stream), a node's queries run only from its first wanted token to its last. One
    run per node keeps the number of passes fixed, however many turns a document has.
    """
    start, end = node_runs(nodes)
    low, high = node_runs(nodes, wanted)
    attending = spread(low, high)
    begins, ends = np.searchsorted(attending, low), np.searchsorted(attending, high)  # each node's, among the queries

    passes = []
    for keys, used, causal in (((low, high), low < high, True), ((start, low), start < low, False)):
        if used.any():
            passes.append(
                AttentionPass(Ranges.of(begins[used], ends[used]), Ranges.of(keys[0][used], keys[1][used]), causal)
            )
    has_queries = (low < high).tolist()
    for blocks in ancestor_blocks(nodes):
        asking = [([node for node in below if has_queries[node]], path) for below, path in blocks]
        if needed := [block for block in asking if block[0]]:
            queries, paths = ([block[side] for block in needed] for side in (0, 1))
            passes.append(AttentionPass(_ranges(queries, begins, ends), _ranges(paths, start, end), False))
    return attending, tuple(passes)
