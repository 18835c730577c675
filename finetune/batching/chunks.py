"""A micro-batch that is too large to run at once, cut into chunks and walked depth first.

A chunk attends to its own keys, and to those that its ancestors have left in a store. Going down the tree, the tokens
that later chunks descend from run ahead, without a graph, to fill that store. Coming back up, each chunk runs with a
graph, once all of its descendants have added their gradients to its keys. A book in two chunks, and two answers:

    stream      [ book 1 ][ book 2 ][ answer a ][ answer b ]
    ahead           1         2
    backward        6         5          3           4          the answers need no second forward

The tokens before an activated adapter's marker are chunks that only ever run ahead.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from finetune.batching.trees import Node

# Frozen tokens run in at least so many chunks even where they would fit, so that only their keys exist all at once.
FROZEN_CHUNKS = 8
SMALLEST_FROZEN_CHUNK = 2048  # tokens on each rank
IDLE = -1  # in place of a chunk, while other ranks have one


@dataclass(frozen=True)
class ChunkPass:
    """One pass through the model, which all ranks make together."""

    chunk: int
    has_loss: bool  # if not, only the chunk's stored tokens run, without a graph
    frees: tuple[int, ...] = ()  # the chunks whose keys no later turn needs


@dataclass(frozen=True)
class ChunkPlan:
    places: list[np.ndarray]  # of each chunk's tokens, in the stream. The frozen chunks come first
    stored: list[np.ndarray]  # those of them that a later chunk descends from
    frozen: int  # how many chunks are
    training: list[ChunkPass]
    scoring: list[ChunkPass]  # with no backward, each chunk runs once

    @staticmethod
    def whole(tokens: int) -> "ChunkPlan":
        return ChunkPlan([np.arange(tokens)], [np.arange(0)], 0, [ChunkPass(0, True)], [ChunkPass(0, True)])


def frozen_chunk_size(tokens: int, ranks: int, limit: int | None) -> int:
    """Each rank's share is a power of two. Books of all lengths then have few shapes of block, which cuDNN needs."""
    share = max(1, int(tokens) // (FROZEN_CHUNKS * ranks))
    size = ranks * max(SMALLEST_FROZEN_CHUNK, 1 << (share.bit_length() - 1))
    return min(size, limit or size)


def _bounds(nodes: list[Node], places: np.ndarray, size: int) -> list[int]:
    """Where chunks begin and end among `places`.

    They fill from the end, since the last needs no second forward. A leaf is cut only if it is longer than a chunk. A
    chunk that later ones descend from takes whole subtrees only, or the store would have to keep the rest of them.
    """
    starts, ends, lasts = np.searchsorted(places, [(node.start, node.end, node.last) for node in nodes]).T
    bounds = [len(places)]
    while (end := bounds[-1]) > size:
        start = end - size
        first, final = np.searchsorted(starts, [start, end - 1], "right") - 1
        if ((lasts > end) & (starts < ends))[first : final + 1].any():
            top = first if lasts[first] <= end else None  # the largest subtree that this start would cut
            while top is not None and (up := nodes[top].parent) >= 0 and lasts[up] <= end and starts[up] < ends[up]:
                top = up
            start = start if top is None or starts[top] == start else lasts[top]
        elif starts[first] < start and lasts[first] == ends[first] <= starts[first] + size:
            start = ends[first]
        bounds.append(int(start))
    return [0, *reversed(bounds)]


def _with_frees(turns: list[ChunkPass], places: list[np.ndarray], reaches: list[int]) -> list[ChunkPass]:
    firsts, finals = np.array([places[turn.chunk][[0, -1]] for turn in turns]).T
    frees: list[list[int]] = [[] for _ in turns]
    for chunk in sorted({turn.chunk for turn in turns if reaches[turn.chunk]}):
        frees[np.flatnonzero((finals >= places[chunk][0]) & (firsts < reaches[chunk]))[-1]].append(chunk)
    return [ChunkPass(turn.chunk, turn.has_loss, tuple(freed)) for turn, freed in zip(turns, frees, strict=True)]


def plan_chunks(nodes: list[Node], is_frozen: np.ndarray, size: int, frozen_size: int) -> ChunkPlan:
    frozen, others = np.flatnonzero(is_frozen), np.flatnonzero(~is_frozen)
    places = [frozen[start : start + frozen_size] for start in range(0, len(frozen), frozen_size)]
    count = len(places)
    places += [others[start:end] for start, end in itertools.pairwise(_bounds(nodes, others, size))]
    lasts = np.repeat([node.last for node in nodes], [node.end - node.start for node in nodes])
    stored = [*places[:count], *(own[lasts[own] > own[-1] + 1] for own in places[count:])]
    reaches = [int(lasts[own].max(initial=0)) for own in stored]  # where the descendants of each end

    training: list[ChunkPass] = []
    scoring: list[ChunkPass] = []
    waiting: list[int] = []
    next_frozen = 0
    for chunk in range(count, len(places)):
        end = places[chunk][-1] + 1
        while next_frozen < count and places[next_frozen][0] < end:
            training.append(ChunkPass(next_frozen, False))
            scoring.append(ChunkPass(next_frozen, False))
            next_frozen += 1
        scoring.append(ChunkPass(chunk, True))
        waiting.append(chunk)
        if len(stored[chunk]):
            training.append(ChunkPass(chunk, False))
        while waiting and reaches[waiting[-1]] <= end:
            training.append(ChunkPass(waiting.pop(), True))
    return ChunkPlan(
        places, stored, count, _with_frees(training, places, reaches), _with_frees(scoring, places, reaches)
    )


def in_lock_step(walks: Sequence[list[ChunkPass]]) -> list[list[ChunkPass]]:
    """Add idle turns until all have a loss at the same turns, since FSDP and the loss communicate in each.

    They go first in each run of turns, so that the first chunks of all walks, which are the fullest, end together.
    """
    runs = []
    for walk in walks:
        own = [list(run) for _, run in itertools.groupby(walk, lambda turn: turn.has_loss)]
        runs.append([[], *own] if walk[0].has_loss else own)
    aligned: list[list[ChunkPass]] = [[] for _ in walks]
    for number, together in enumerate(itertools.zip_longest(*runs, fillvalue=())):
        longest = max(map(len, together))
        for turns, run in zip(aligned, together, strict=True):
            turns += [*[ChunkPass(IDLE, number % 2 == 1)] * (longest - len(run)), *run]
    return aligned
