"""A micro-batch that is too large to run at once is divided into chunks, which are walked depth first.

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
SMALLEST_FROZEN_CHUNK = 2048  # This counts the tokens on each rank.
IDLE = -1  # This stands for the chunk of a rank that has none while other ranks have one.


@dataclass(frozen=True)
class ChunkPass:
    """One pass through the model, which all ranks make together."""

    chunk: int
    has_loss: bool  # If False, only the chunk's stored tokens run, without a graph.
    frees: tuple[int, ...] = ()  # The chunks whose keys no later pass needs.


@dataclass(frozen=True)
class ChunkPlan:
    """How a micro-batch is divided into chunks, and the order in which the chunks run."""

    places: list[np.ndarray]  # The places of each chunk's tokens in the stream. The frozen chunks come first.
    stored: list[np.ndarray]  # For each chunk, the places of the tokens that a later chunk descends from.
    frozen: int  # The number of leading chunks that get no backward pass.
    training: list[ChunkPass]
    scoring: list[ChunkPass]  # The passes when there is no backward. Each chunk then runs once.

    @staticmethod
    def whole(tokens: int) -> "ChunkPlan":
        """Return the plan of a micro-batch that runs at once."""
        return ChunkPlan(
            places=[np.arange(tokens)],
            stored=[np.arange(0)],
            frozen=0,
            training=[ChunkPass(0, True)],
            scoring=[ChunkPass(0, True)],
        )


def frozen_chunk_size(tokens: int, ranks: int, limit: int | None) -> int:
    """Return the size of the chunks for so many frozen tokens. It is at most `limit`.

    Each rank's share is a power of two. Books of all lengths then have few shapes of block, which cuDNN needs.
    """
    share = max(1, int(tokens) // (FROZEN_CHUNKS * ranks))
    power_of_two = 1 << (share.bit_length() - 1)
    size = ranks * max(SMALLEST_FROZEN_CHUNK, power_of_two)
    return min(size, limit or size)


def _bounds(nodes: list[Node], places: np.ndarray, size: int) -> list[int]:
    """Return where chunks of at most `size` tokens begin and end, as indices into `places`.

    Chunks fill from the end, since the last needs no second forward. A leaf is divided only if it is longer than a
    chunk. A chunk that later chunks descend from takes whole subtrees only, or the store would have to keep the rest
    of those subtrees.
    """
    starts, ends, lasts = np.searchsorted(places, [(node.start, node.end, node.last) for node in nodes]).T

    def largest_subtree(node: int, end: int) -> int:
        """Climb from a node for as long as the parent has tokens here, and its subtree is complete at `end`."""
        parent = nodes[node].parent
        while parent >= 0 and lasts[parent] <= end and starts[parent] < ends[parent]:
            node = parent
            parent = nodes[node].parent
        return node

    bounds = [len(places)]
    while bounds[-1] > size:
        end = bounds[-1]
        start = end - size
        first, final = np.searchsorted(starts, [start, end - 1], "right") - 1  # The nodes at the chunk's two ends.
        has_later_descendants = ((lasts > end) & (starts < ends))[first : final + 1].any()
        if has_later_descendants:
            if lasts[first] <= end:
                top = largest_subtree(first, end)
                if starts[top] != start:  # The chunk would begin inside this subtree.
                    start = lasts[top]
        else:
            is_short_leaf = lasts[first] == ends[first] <= starts[first] + size
            if is_short_leaf and starts[first] < start:
                start = ends[first]
        bounds.append(int(start))
    return [0, *reversed(bounds)]


def _with_frees(passes: list[ChunkPass], places: list[np.ndarray], reaches: list[int]) -> list[ChunkPass]:
    """Return the passes, with each chunk's keys freed by the last pass that may need those keys."""
    firsts, finals = np.array([places[each.chunk][[0, -1]] for each in passes]).T
    storing = {each.chunk for each in passes if reaches[each.chunk]}
    frees: list[list[int]] = [[] for _ in passes]
    for chunk in sorted(storing):
        needs_chunk = (finals >= places[chunk][0]) & (firsts < reaches[chunk])
        last_pass = np.flatnonzero(needs_chunk)[-1]
        frees[last_pass].append(chunk)
    return [ChunkPass(each.chunk, each.has_loss, tuple(freed)) for each, freed in zip(passes, frees, strict=True)]


def _walk(
    places: list[np.ndarray], stored: list[np.ndarray], reaches: list[int], frozen_count: int
) -> tuple[list[ChunkPass], list[ChunkPass]]:
    """Return the passes for training, and the passes for scoring."""
    training: list[ChunkPass] = []
    scoring: list[ChunkPass] = []
    awaiting_backward: list[int] = []
    next_frozen = 0
    for chunk in range(frozen_count, len(places)):
        end = places[chunk][-1] + 1
        while next_frozen < frozen_count and places[next_frozen][0] < end:
            training.append(ChunkPass(next_frozen, False))
            scoring.append(ChunkPass(next_frozen, False))
            next_frozen += 1
        scoring.append(ChunkPass(chunk, True))
        awaiting_backward.append(chunk)
        if len(stored[chunk]):
            training.append(ChunkPass(chunk, False))
        while awaiting_backward and reaches[awaiting_backward[-1]] <= end:
            training.append(ChunkPass(awaiting_backward.pop(), True))
    return training, scoring


def plan_chunks(nodes: list[Node], is_frozen: np.ndarray, size: int, frozen_size: int) -> ChunkPlan:
    """Divide a forest into chunks, and order their passes.

    Args:
        nodes: The forest.
        is_frozen: For each token of the stream, whether it lies before an activated adapter's marker.
        size: The most tokens in a chunk that gets a backward pass.
        frozen_size: The most tokens in a frozen chunk.
    """
    frozen = np.flatnonzero(is_frozen)
    trained = np.flatnonzero(~is_frozen)
    frozen_chunks = [frozen[start : start + frozen_size] for start in range(0, len(frozen), frozen_size)]
    trained_chunks = [trained[start:end] for start, end in itertools.pairwise(_bounds(nodes, trained, size))]
    places = frozen_chunks + trained_chunks

    # A token's or a chunk's reach is the place at which its descendants end.
    token_reaches = np.repeat([node.last for node in nodes], [node.end - node.start for node in nodes])
    stored = frozen_chunks + [chunk[token_reaches[chunk] > chunk[-1] + 1] for chunk in trained_chunks]
    reaches = [int(token_reaches[tokens].max(initial=0)) for tokens in stored]

    training, scoring = _walk(places, stored, reaches, len(frozen_chunks))
    return ChunkPlan(
        places=places,
        stored=stored,
        frozen=len(frozen_chunks),
        training=_with_frees(training, places, reaches),
        scoring=_with_frees(scoring, places, reaches),
    )


def _phases(walk: list[ChunkPass]) -> list[list[ChunkPass]]:
    """Divide a walk into phases. The passes of even phases have no loss, and the passes of odd phases have one."""
    phases = [list(phase) for _, phase in itertools.groupby(walk, lambda each: each.has_loss)]
    return [[], *phases] if walk[0].has_loss else phases


def in_lock_step(walks: Sequence[list[ChunkPass]]) -> list[list[ChunkPass]]:
    """Add idle passes until all walks have a loss in the same passes, since FSDP and the loss communicate in each.

    Idle passes go first in each phase, so that the first chunks of all walks, which are the fullest, end together.
    """
    aligned: list[list[ChunkPass]] = [[] for _ in walks]
    for number, phases in enumerate(itertools.zip_longest(*map(_phases, walks), fillvalue=())):
        longest = max(map(len, phases))
        idle = ChunkPass(IDLE, has_loss=number % 2 == 1)
        for walk, phase in zip(aligned, phases, strict=True):
            walk.extend([idle] * (longest - len(phase)))
            walk.extend(phase)
    return aligned
