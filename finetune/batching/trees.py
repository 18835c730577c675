"""Prefix trees over a step's documents.

Sorted by their tokens, documents with a common prefix are neighbours. A whole forest is then one list, `shared`, where
shared[i] counts the tokens that document i takes from document i - 1 and does not compute again. Any run of neighbours
is a forest too, which is how trees get split. Laid out depth first, a forest's token stream is just each document's
unshared tail, in order.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

MIN_SHARED = 64  # a shorter prefix saves less than its attention block costs
MAX_DEPTH = 4  # levels of shared prefixes; each costs one kernel call per layer


@dataclass(frozen=True)
class Node:
    """A stretch of the stream, [start, end). Its descendants follow it, up to `last`."""

    start: int
    end: int
    last: int
    depth: int
    position: int  # of its first token, within its documents
    documents: range


def runs(shared: Sequence[int], span: range, at_least: int) -> Iterator[range]:
    """Split neighbours wherever they share fewer than `at_least` tokens."""
    cuts = [span.start, *(i for i in span[1:] if shared[i] < at_least), span.stop]
    return itertools.starmap(range, itertools.pairwise(cuts))


def _common(a: np.ndarray, b: np.ndarray) -> int:
    count = min(len(a), len(b))
    if count < MIN_SHARED or a[MIN_SHARED - 1] != b[MIN_SHARED - 1]:
        return 0
    differs = a[:count] != b[:count]
    first = int(differs.argmax())
    return first if differs[first] else count


def _prune(common: list[int], shared: list[int], span: range, start: int, shortest: int, depth: int) -> bool:
    """Fill in `shared`, keeping only prefixes that add `shortest` tokens. False if that nests too deep."""
    for run in runs(common, span, start + shortest):
        if len(run) > 1:
            end = min(common[run.start + 1 : run.stop])
            shared[run.start + 1 : run.stop] = [end] * (len(run) - 1)
            if depth == MAX_DEPTH or not _prune(common, shared, run, end, shortest, depth + 1):
                return False
    return True


def find_shared(documents: list[np.ndarray]) -> tuple[list[int], list[int]]:
    """An order that makes common prefixes neighbours, and what each document in it shares with the one before."""
    order = sorted(range(len(documents)), key=lambda i: documents[i].tobytes())
    common = [0, *(_common(documents[a], documents[b]) for a, b in itertools.pairwise(order))]
    shared = [0] * len(order)
    for tree in runs(common, range(len(order)), MIN_SHARED):
        shortest = MIN_SHARED
        while not _prune(common, shared, tree, 0, shortest, 0):
            shortest *= 2  # the short levels go first, and the book stays
            shared[tree.start : tree.stop] = [0] * len(tree)
    return order, shared


def lay_out(lengths: Sequence[int], shared: Sequence[int]) -> list[Node]:
    """The nodes of a forest, in stream order. A document that ends inside a shared prefix has no node of its own."""
    ends = list(itertools.accumulate(length - taken for length, taken in zip(lengths, shared, strict=True)))
    nodes = []

    def visit(span: range, position: int, depth: int) -> None:
        for run in runs(shared, span, position + 1):
            stop = min(shared[run.start + 1 : run.stop], default=lengths[run.start])
            origin = ends[run.start] - lengths[run.start]  # where the run's first document would begin
            if stop > position:
                nodes.append(Node(origin + position, origin + stop, ends[run.stop - 1], depth, position, run))
                if len(run) > 1:
                    visit(run, stop, depth + 1)

    visit(range(len(lengths)), 0, 0)
    return nodes
