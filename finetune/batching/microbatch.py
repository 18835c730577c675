"""One rank's part of a micro-batch: a slice of the token stream, the attention over all of it, and its targets."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from finetune.batching.blocks import Pass, attention_passes, spread
from finetune.batching.trees import Node, lay_out
from finetune.config.layout import Layout

# Frozen tokens go through a layer in this many parts, so that little but their keys and values exists for all at once.
FROZEN_PARTS, _SMALLEST_PART = 8, 256


@dataclass(frozen=True)
class Document:
    ids: np.ndarray
    targets: np.ndarray  # the positions of its target tokens
    weight: float  # of each target in the step's loss
    number: int = -1  # its place among the step's documents, the same on any layout
    frozen: int = 0  # its tokens before an activated adapter's marker, which need no gradient
    first_target: int = 0  # how many targets the documents before it in `Step.documents` have
    columns: dict[str, Any] = field(default_factory=dict)  # each is one value, or an array with one for each target


@dataclass(frozen=True)
class Targets:
    """One entry for each target of each document. Equal targets inside a shared prefix share one prediction."""

    prediction: np.ndarray  # indexes `MicroBatch.labels`
    document: np.ndarray
    position: np.ndarray  # within that document
    weight: np.ndarray
    entry: np.ndarray  # its place among all the targets of `Step.documents`


@dataclass(frozen=True)
class Part:
    """Tokens of the stream that go through a layer together. The ranks of a Ulysses group take equal slices."""

    places: np.ndarray  # of all of them, in the stream
    ids: np.ndarray  # of this rank's
    positions: np.ndarray
    passes: tuple[Pass, ...]


@dataclass(frozen=True)
class MicroBatch(Part):
    """As a `Part`, the tokens that need a gradient. Without an activated adapter, that is all of them."""

    nodes: list[Node]  # of the whole stream
    frozen: tuple[Part, ...]  # the other tokens. Each part attends only to itself and to those before it
    # The last layer works only where the loss needs it. Any of these may be empty on a rank.
    queries: np.ndarray  # the tokens of `ids` that attend there
    query_counts: tuple[int, ...]  # how many each rank of the Ulysses group has
    last_places: np.ndarray  # all ranks' queries, in the stream
    last_passes: tuple[Pass, ...]
    predicting: np.ndarray  # the queries whose output predicts a target
    # A prediction is (source, label), since the end of a prefix predicts another token in each branch.
    sources: np.ndarray  # indexes `predicting`
    labels: np.ndarray
    targets: Targets

    @property
    def weights(self) -> np.ndarray:
        """Each prediction's weight in the step's loss."""
        return np.bincount(self.targets.prediction, self.targets.weight, len(self.labels)).astype(np.float32)


def _padding(documents: Sequence[Document], shared: Sequence[int], multiple: int) -> list[Document]:
    """Documents that make the frozen tokens, and the others, divide evenly. There is always a token of the latter."""
    frozen = sum(max(0, document.frozen - taken) for document, taken in zip(documents, shared, strict=True))
    others = sum(len(document.ids) for document in documents) - sum(shared) - frozen
    sizes = (-frozen % multiple, True), (-others % multiple if others else multiple, False)
    no_targets = np.zeros(0, np.int64)
    return [Document(np.zeros(n, np.int32), no_targets, 0.0, frozen=n * is_frozen) for n, is_frozen in sizes if n]


def _predictors(documents: Sequence[Document], shared: Sequence[int]) -> np.ndarray:
    """For every target in turn, the place in the stream of the token before it."""
    # A document's tokens lie in the tails of itself and of some before it: each from a position on, at a fixed shift.
    firsts, shifts = np.zeros((2, len(documents)), np.int64)
    places, depth, end = [], 0, 0
    for document, taken in zip(documents, shared, strict=True):
        depth = int(firsts[:depth].searchsorted(taken)) if taken else 0
        firsts[depth], shifts[depth] = taken, end - taken
        depth, end, before = depth + 1, end + len(document.ids) - taken, document.targets - 1
        places.append(before + (shifts[firsts[:depth].searchsorted(before, "right") - 1] if taken else shifts[0]))
    return np.concatenate(places)


def zigzag(nodes: list[Node], ring: int, place: int) -> np.ndarray:
    """The tokens of one ring rank: of each document's 2 x ring chunks, one early and one late."""
    start, end = np.array([(node.start, node.end) for node in nodes]).T
    chunk = ((end - start) // (2 * ring))[:, None]
    starts = start[:, None] + chunk * [place, 2 * ring - 1 - place]
    return spread(starts.ravel(), (starts + chunk).ravel())


def _frozen_parts(
    nodes: list[Node], places: np.ndarray, ids: np.ndarray, positions: np.ndarray, ranks: int, place: int
) -> tuple[Part, ...]:
    size, parts = ranks * max(_SMALLEST_PART, -(-len(places) // (FROZEN_PARTS * ranks))), []
    for start in range(0, len(places), size):
        own, passes = attention_passes(nodes, places[start : start + size])
        mine = own.reshape(ranks, -1)[place]
        parts.append(Part(own, ids[mine], positions[mine], passes))
    return tuple(parts)


def build_micro_batch(documents: Sequence[Document], shared: Sequence[int], layout: Layout, rank: int) -> MicroBatch:
    """Lay documents out as one stream, and cut this rank's part. With none, it is a filler that adds no loss."""
    unit = 2 * layout.ring if layout.ring > 1 else 1
    if unit > 1:  # padding at a document's end is invisible to causal attention
        documents = [replace(d, ids=np.pad(d.ids, (0, -len(d.ids) % unit))) for d in documents]
    padding = _padding(documents, shared, unit * layout.ulysses)
    documents, shared = [*documents, *padding], [*shared, *[0] * len(padding)]

    lengths = np.array([len(document.ids) for document in documents])
    nodes = lay_out(lengths.tolist(), shared)
    ids = np.concatenate([d.ids[taken:] for d, taken in zip(documents, shared, strict=True)], dtype=np.int64)
    positions, places = spread(np.array(shared), lengths), _predictors(documents, shared)
    ring_place, place = divmod(rank % layout.sequence, layout.ulysses)
    is_frozen = positions < np.repeat([document.frozen for document in documents], lengths - shared)
    frozen = _frozen_parts(nodes, np.flatnonzero(is_frozen), ids, positions, layout.ulysses, place)
    stream, passes = attention_passes(nodes, np.flatnonzero(~is_frozen) if frozen else None)
    if layout.ring > 1:  # the ring library attends at every position
        stream = zigzag(nodes, layout.ring, ring_place)
        last_places, last_passes = stream, passes
    else:  # attention needs a query even where there is no target
        last_places, last_passes = attention_passes(nodes, np.unique(places) if len(places) else stream[:1])
    if frozen:
        limit = max(len(frozen[0].places), len(stream))
        passes, last_passes = (tuple(q for p in each for q in p.narrowed(limit)) for each in (passes, last_passes))

    slices = stream.reshape(layout.ulysses, -1)
    bounds = [*np.searchsorted(last_places, slices[:, 0]).tolist(), len(last_places)]
    mine, queries = slices[place], last_places[bounds[place] : bounds[place + 1]]
    is_mine = np.zeros(len(ids), bool)
    is_mine[mine] = True
    owned, counts = is_mine[places], [len(document.targets) for document in documents]
    labels = np.concatenate([document.ids[document.targets] for document in documents]).astype(np.int64)
    pairs, prediction = np.unique((places << 32 | labels)[owned], return_inverse=True)
    predicting, sources = np.unique(np.searchsorted(queries, pairs >> 32), return_inverse=True)
    targets = Targets(
        prediction=prediction,
        document=np.repeat([document.number for document in documents], counts)[owned],
        position=np.concatenate([document.targets for document in documents])[owned],
        weight=np.repeat([document.weight for document in documents], counts)[owned],
        entry=np.concatenate([d.first_target + np.arange(len(d.targets)) for d in documents])[owned],
    )
    return MicroBatch(
        nodes=nodes,
        frozen=frozen,
        places=stream,
        ids=ids[mine],
        positions=positions[mine],
        passes=passes,
        queries=np.searchsorted(mine, queries),
        query_counts=tuple(np.diff(bounds).tolist()),
        last_places=last_places,
        last_passes=last_passes,
        predicting=predicting,
        sources=sources,
        labels=pairs & 0xFFFFFFFF,
        targets=targets,
    )
