"""A forest's attention as a few passes of dense blocks, so that no n x n mask ever exists.

Each node attends to itself causally, in the first pass. It must also attend to the whole of each of its ancestors. For
that, a tree is split at its centroid: all that lies below the centroid attends to the whole path down to it, in one
block, and the parts that remain are split in turn. No part has more than about half of the nodes, so n nodes need about
log2(n) passes. The blocks of a pass have disjoint queries and disjoint keys, so one variable-length kernel call serves
them all. The passes' outputs are merged by their log-sum-exp.

This tree has its centroid at the node `d e`. The table says which pass covers each query-key pair:

                                     keys
                                     a b c d e f g h i
    a b c               queries  a   1                      pass 1   five causal blocks, one for each node
    +-- d e                      b   1 1                    pass 2   f g      attend to  a b c d e
    |   +-- f                    c   1 1 1                  pass 3   d e h i  attend to  a b c
    |   +-- g                    d   3 3 3 1
    +-- h i                      e   3 3 3 1 1
                                 f   2 2 2 2 2 1
                                 g   2 2 2 2 2 . 1
                                 h   3 3 3 . . . . 1
                                 i   3 3 3 . . . . 1 1
"""

import itertools
from dataclasses import dataclass

import numpy as np

from finetune.batching.trees import Node

Block = tuple[list[int], list[int]]  # The nodes that give a block's queries, and the nodes that give its keys.


def spread(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the integers of the ranges [start, end), one range after another."""
    sizes = ends - starts
    shifts = starts - np.cumsum(sizes) + sizes
    return np.arange(sizes.sum()) + np.repeat(shifts, sizes)


@dataclass(frozen=True)
class Ranges:
    """The queries or the keys of a pass."""

    take: slice | np.ndarray  # Which tokens to take. A slice needs no copy.
    offsets: tuple[int, ...]  # Block i is [offsets[i], offsets[i + 1]) among the tokens that were taken.

    @staticmethod
    def of(starts: np.ndarray, ends: np.ndarray, counts: list[int] | None = None) -> "Ranges":
        """Take the ranges [start, end). Each is a block, or with `counts`, block i consists of counts[i] ranges."""
        assert (starts < ends).all(), "an empty block kills the CPU kernel"
        adjacent = (ends[:-1] == starts[1:]).all()
        take = slice(int(starts[0]), int(ends[-1])) if adjacent else spread(starts, ends)
        block_ends = np.cumsum(ends - starts)
        if counts:
            block_ends = block_ends[np.cumsum(counts) - 1]
        return Ranges(take, (0, *block_ends.tolist()))

    @staticmethod
    def taking(tokens: np.ndarray, sizes: np.ndarray) -> "Ranges":
        """Take the tokens at the indices `tokens`, in blocks of the given sizes."""
        adjacent = (np.diff(tokens) == 1).all()
        take = slice(int(tokens[0]), int(tokens[-1]) + 1) if adjacent else tokens.astype(np.int64)
        return Ranges(take, (0, *np.cumsum(sizes).tolist()))

    @property
    def indices(self) -> np.ndarray:
        return np.arange(self.take.start, self.take.stop) if isinstance(self.take, slice) else self.take


@dataclass(frozen=True)
class AttentionPass:
    """One call of a variable-length kernel, in which block i of the queries attends to block i of the keys."""

    queries: Ranges
    keys: Ranges
    causal: bool
    # A query sees this many keys, including itself. A block's last query is aligned with the block's last key.
    window: int | None = None

    def __post_init__(self) -> None:
        # With fewer queries than keys, CPU kernels align the causal mask top left and CUDA kernels bottom right.
        square = self.queries.offsets == self.keys.offsets
        assert square or self.window or not self.causal, "a causal block must be square"


def _subtree_sizes(part: list[int], parents: list[int]) -> dict[int, int]:
    """Return how many nodes of the part lie in each node's subtree."""
    sizes = dict.fromkeys(part, 1)
    for node in reversed(part[1:]):
        sizes[parents[node]] += sizes[node]
    return sizes


def _split(part: list[int], parents: list[int]) -> tuple[Block, list[list[int]]]:
    """Return the block at a part's centroid, and the parts that remain.

    A part is a connected set of nodes, in stream order.
    """
    sizes = _subtree_sizes(part, parents)
    path = [node for node in part if 2 * sizes[node] > len(part)]
    centroid = path[-1]
    first = part.index(centroid) + 1
    stop = first + sizes[centroid] - 1
    below = part[first:stop]
    rest = part[:first] + part[stop:]
    subtrees = [below[at : at + sizes[node]] for at, node in enumerate(below) if parents[node] == centroid]
    return (below, path), [rest, *subtrees]


def ancestor_blocks(nodes: list[Node]) -> list[list[Block]]:
    """Return the blocks of each pass. Together they cover every (descendant, ancestor) pair exactly once."""
    parents = [node.parent for node in nodes]
    roots = [number for number, parent in enumerate(parents) if parent < 0]
    parts = [list(range(root, stop)) for root, stop in itertools.pairwise([*roots, len(nodes)])]
    passes: list[list[Block]] = []
    while True:
        splits = [_split(part, parents) for part in parts if len(part) > 1]
        if not splits:
            return passes
        passes.append([block for block, _ in splits])
        parts = [part for _, remaining in splits for part in remaining]


def _ranges(groups: list[list[int]], starts: np.ndarray, ends: np.ndarray) -> Ranges:
    """Make one block of each group of nodes. `starts` and `ends` have an entry for every node."""
    members = np.concatenate(groups)
    return Ranges.of(starts[members], ends[members], [len(group) for group in groups])


def node_runs(nodes: list[Node], wanted: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return where each node's wanted tokens begin, and the place just past its last one. Both have shape (nodes,).

    `wanted` holds sorted places in the stream, and None means all. A node without a wanted token gets an empty run.
    """
    start, end = np.array([(node.start, node.end) for node in nodes], np.int64).T
    if wanted is None:
        return start, end
    first = np.searchsorted(wanted, start)
    stop = np.searchsorted(wanted, end)
    has_wanted = first < stop
    low = np.where(has_wanted, wanted[np.minimum(first, len(wanted) - 1)], start)
    high = np.where(has_wanted, wanted[stop - 1] + 1, start)
    return low, high


def attention_passes(
    nodes: list[Node], wanted: np.ndarray | None = None
) -> tuple[np.ndarray, tuple[AttentionPass, ...]]:
    """Return the places of the tokens that act as queries, and their passes. The first pass covers every query once.

    A pass names its queries by their index among those places, and its keys by their place in the stream.

    With `wanted` (sorted places in the stream), a node's queries run only from its first wanted token to its last. One
    run per node keeps the number of passes fixed, however many turns a document has.
    """
    start, end = node_runs(nodes)
    low, high = node_runs(nodes, wanted)
    attending = spread(low, high)
    query_starts = np.searchsorted(attending, low)
    query_ends = np.searchsorted(attending, high)

    # A node's queries attend causally to themselves, and then to all of the node's tokens before them.
    passes = []
    for key_starts, key_ends, causal in ((low, high, True), (start, low, False)):
        used = key_starts < key_ends
        if used.any():
            queries = Ranges.of(query_starts[used], query_ends[used])
            keys = Ranges.of(key_starts[used], key_ends[used])
            passes.append(AttentionPass(queries, keys, causal))

    has_queries = (low < high).tolist()
    for blocks in ancestor_blocks(nodes):
        query_nodes = []
        key_nodes = []
        for below, path in blocks:
            asking = [node for node in below if has_queries[node]]
            if asking:
                query_nodes.append(asking)
                key_nodes.append(path)
        if query_nodes:
            queries = _ranges(query_nodes, query_starts, query_ends)
            keys = _ranges(key_nodes, start, end)
            passes.append(AttentionPass(queries, keys, False))
    return attending, tuple(passes)
