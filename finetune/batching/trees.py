"""Prefix trees over a step's documents.

Sorted by their tokens, documents with a common prefix are neighbours. A whole forest is then one list, `shared`, where
shared[i] counts the tokens that document i takes from document i - 1 and does not compute again. Any run of neighbours
is a forest too, which is how trees get split. Laid out depth first, a forest's token stream is just each document's
unshared tail, in order. In this example a letter is a token, and every common prefix is shared:

    document   tokens         shared   tail             a b c              node 0
       0       a b c d e f      0      a b c d e f      +-- d e            node 1
       1       a b c d e g      5                g      |   +-- f          node 2
       2       a b c h i        3            h i        |   +-- g          node 3
                                                        +-- h i            node 4

    stream     a b c d e f g h i       9 tokens in place of 17
    place      0 1 2 3 4 5 6 7 8       a token's index in the stream
    position   0 1 2 3 4 5 5 3 4       a token's index in its documents
    node       0 0 0 1 1 2 3 4 4

Node 1 is Node(start=3, end=5, last=7, parent=0, position=3, documents=range(0, 2)).

Nothing here recurses, since a long trace is a tree that is thousands of levels deep.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

# A prefix is shared if that saves this many tokens over all its documents, and this share of the tokens that follow it.
# Below either bound, the prefix's attention block costs more than it saves.
MIN_SAVING = 64
MIN_SAVING_SHARE = 1 / 64


@dataclass(frozen=True)
class Node:
    """A node of a prefix tree. Its tokens are the stretch [start, end) of the stream."""

    start: int
    end: int
    last: int  # The node's descendants are the stretch [end, last).
    parent: int  # The parent's index among the nodes, or -1 for a root.
    position: int  # The position of the node's first token within its documents.
    documents: range  # The documents that contain the node.


@dataclass
class _Fork:
    """A longest run of neighbours, [first, stop), that all share `length` tokens."""

    length: int
    first: int
    stop: int = 0
    above: "_Fork | None" = None  # The next larger run, which shares fewer tokens.

    @property
    def inherited(self) -> int:
        """How many of the shared tokens the next larger run shares too."""
        return self.above.length if self.above else 0


def runs(shared: Sequence[int], span: range, at_least: int) -> Iterator[range]:
    """Split the documents in `span` wherever two neighbours share fewer than `at_least` tokens."""
    breaks = [number for number in span[1:] if shared[number] < at_least]
    return itertools.starmap(range, itertools.pairwise([span.start, *breaks, span.stop]))


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    """Return the length of the common prefix of two arrays of token ids."""
    count = min(len(a), len(b))
    if not count or a[0] != b[0]:
        return 0
    differs = a[:count] != b[:count]
    first = int(differs.argmax())
    return first if differs[first] else count


def _forks(shared: Sequence[int]) -> tuple[list[_Fork], list[_Fork]]:
    """Find the forks of a forest.

    Returns:
        Every fork, each before the forks inside it; and for each document, the fork at which that document parts
        from the document before it.
    """
    root = _Fork(0, 0, len(shared))
    opened = [root]
    closed = []
    parts_at = [root]
    for number, length in enumerate([*shared[1:], 0], 1):  # The final 0 closes every fork.
        inner = None
        while length < opened[-1].length:
            inner = opened.pop()
            inner.stop = number
            inner.above = opened[-1]
            closed.append(inner)
        if length > opened[-1].length:
            opened.append(_Fork(length, inner.first if inner else number - 1))
            if inner:
                inner.above = opened[-1]
        parts_at.append(opened[-1])
    return closed[::-1], parts_at[: len(shared)]


def sort_documents(documents: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """Return an order that makes common prefixes neighbours, and each document's common length with its predecessor."""
    order = sorted(range(len(documents)), key=lambda i: documents[i].tobytes())
    common = [common_length(documents[a], documents[b]) for a, b in itertools.pairwise(order)]
    return order, [0, *common] if order else []


def find_shared(documents: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """Return what `sort_documents` does, but leave out the prefixes that are not worth sharing."""
    order, common = sort_documents(documents)
    tail_lengths = (len(documents[i]) - taken for i, taken in zip(order, common, strict=True))
    tail_bounds = [0, *itertools.accumulate(tail_lengths)]
    forks, parts_at = _forks(common)
    for fork in forks:
        inherited = fork.inherited
        saving = (fork.length - inherited) * (fork.stop - fork.first - 1)
        following = tail_bounds[fork.stop] - tail_bounds[fork.first] + common[fork.first] - fork.length
        if saving < max(MIN_SAVING, MIN_SAVING_SHARE * following):
            fork.length = inherited
    return order, [fork.length for fork in parts_at]


def lay_out(lengths: Sequence[int], shared: Sequence[int]) -> list[Node]:
    """Return the nodes of a forest, in stream order. A document that ends inside a shared prefix has no leaf."""
    tail_ends = list(itertools.accumulate(length - taken for length, taken in zip(lengths, shared, strict=True)))

    # A stretch is a range of documents and a range of positions: (first, stop, position, end).
    forks, _ = _forks(shared)
    stretches = [(fork.first, fork.stop, fork.inherited, fork.length) for fork in forks]
    leaf_positions = map(max, shared, [*shared[1:], 0])
    for number, (length, position) in enumerate(zip(lengths, leaf_positions, strict=True)):
        if position < length:
            stretches.append((number, number + 1, position, length))
    stretches.sort(key=lambda stretch: (stretch[0], stretch[2]))

    nodes: list[Node] = []
    ancestors: list[int] = []
    for first, stop, position, end in stretches:
        origin = tail_ends[first] - lengths[first]  # The place at which the run's first document would begin.
        while ancestors and nodes[ancestors[-1]].documents.stop <= first:
            ancestors.pop()
        parent = ancestors[-1] if ancestors else -1
        ancestors.append(len(nodes))
        nodes.append(Node(origin + position, origin + end, tail_ends[stop - 1], parent, position, range(first, stop)))
    return nodes
