"""Prefix trees over a step's documents.

Sorted by their tokens, documents with a common prefix are neighbours. A whole forest is then one list, `shared`, where
shared[i] counts the tokens that document i takes from document i - 1 and does not compute again. Any run of neighbours
is a forest too, which is how trees get split. Laid out depth first, a forest's token stream is just each document's
unshared tail, in order. Nothing here recurses, since a long trace is a tree thousands of levels deep.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

# A prefix is shared if that saves this many tokens over all its documents, and this share of the tokens that follow it.
# Below either, its attention block costs more than it saves.
MIN_SAVING, MIN_SAVING_SHARE = 64, 1 / 64


@dataclass(frozen=True)
class Node:
    """A stretch of the stream, [start, end). Its descendants follow it, up to `last`."""

    start: int
    end: int
    last: int
    parent: int  # its index among the nodes, or -1
    position: int  # of its first token, within its documents
    documents: range


@dataclass
class _Fork:
    """A longest run of neighbours, [first, stop), that all share `length` tokens."""

    length: int
    first: int
    stop: int = 0
    above: "_Fork | None" = None  # the next larger run, which shares less


def runs(shared: Sequence[int], span: range, at_least: int) -> Iterator[range]:
    """Split neighbours wherever they share fewer than `at_least` tokens."""
    cuts = [span.start, *(i for i in span[1:] if shared[i] < at_least), span.stop]
    return itertools.starmap(range, itertools.pairwise(cuts))


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    count = min(len(a), len(b))
    if not count or a[0] != b[0]:
        return 0
    differs = a[:count] != b[:count]
    first = int(differs.argmax())
    return first if differs[first] else count


def _forks(shared: Sequence[int]) -> tuple[list[_Fork], list[_Fork]]:
    """Every fork, each before those inside it; and for each document, the fork at which it leaves the one before."""
    root = _Fork(0, 0, len(shared))
    opened, closed, leaves_at = [root], [], [root]
    for number, length in enumerate([*shared[1:], 0], 1):
        inner = None
        while length < opened[-1].length:
            inner = opened.pop()
            inner.stop, inner.above = number, opened[-1]
            closed.append(inner)
        if length > opened[-1].length:
            opened.append(_Fork(length, inner.first if inner else number - 1))
            if inner:
                inner.above = opened[-1]
        leaves_at.append(opened[-1])
    return closed[::-1], leaves_at[: len(shared)]


def sort_documents(documents: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """Return an order that makes common prefixes neighbours, and each one's common length with the one before."""
    order = sorted(range(len(documents)), key=lambda i: documents[i].tobytes())
    common = [common_length(documents[a], documents[b]) for a, b in itertools.pairwise(order)]
    return order, [0, *common][: len(order)]


def find_shared(documents: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """As `sort_documents`, but without the prefixes that are not worth sharing."""
    order, common = sort_documents(documents)
    ends = [0, *itertools.accumulate(len(documents[i]) - taken for i, taken in zip(order, common, strict=True))]
    forks, leaves_at = _forks(common)
    for fork in forks:
        already = fork.above.length if fork.above else 0
        saving = (fork.length - already) * (fork.stop - fork.first - 1)
        following = ends[fork.stop] - ends[fork.first] + common[fork.first] - fork.length
        if saving < max(MIN_SAVING, MIN_SAVING_SHARE * following):
            fork.length = already
    return order, [fork.length for fork in leaves_at]


def lay_out(lengths: Sequence[int], shared: Sequence[int]) -> list[Node]:
    """The nodes of a forest, in stream order. A document that ends inside a shared prefix has no node of its own."""
    ends = list(itertools.accumulate(length - taken for length, taken in zip(lengths, shared, strict=True)))
    stretches = [(f.first, f.stop, f.above.length if f.above else 0, f.length) for f in _forks(shared)[0]]
    tails = zip(lengths, map(max, shared, [*shared[1:], 0]), strict=True)
    stretches += [(i, i + 1, position, length) for i, (length, position) in enumerate(tails) if position < length]
    nodes: list[Node] = []
    ancestors: list[int] = []
    for first, stop, position, end in sorted(stretches, key=lambda stretch: (stretch[0], stretch[2])):
        origin = ends[first] - lengths[first]  # where the run's first document would begin
        while ancestors and nodes[ancestors[-1]].documents.stop <= first:
            ancestors.pop()
        parent = ancestors[-1] if ancestors else -1
        ancestors.append(len(nodes))
        nodes.append(Node(origin + position, origin + end, ends[stop - 1], parent, position, range(first, stop)))
    return nodes
