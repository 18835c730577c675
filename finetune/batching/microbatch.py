"""One rank's part of a micro-batch: a slice of the token stream, the attention over all of it, and its targets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from finetune.batching.blocks import Pass, attention_passes, spread
from finetune.batching.trees import Node, lay_out
from finetune.config.layout import Layout


@dataclass(frozen=True)
class Document:
    ids: np.ndarray
    targets: np.ndarray  # the positions of its target tokens
    weight: float  # of each target in the step's loss
    number: int = -1  # its place among the step's documents, the same on any layout


@dataclass(frozen=True)
class Targets:
    """One entry for each target of each document. Equal targets inside a shared prefix share one prediction."""

    prediction: np.ndarray  # indexes `MicroBatch.labels`
    document: np.ndarray
    position: np.ndarray  # within that document
    weight: np.ndarray


@dataclass(frozen=True)
class MicroBatch:
    nodes: list[Node]  # of the whole stream
    ids: np.ndarray
    positions: np.ndarray
    passes: tuple[Pass, ...]
    # The last layer works only where the loss needs it. Any of these may be empty on a rank.
    queries: np.ndarray  # the tokens of `ids` that attend there
    query_counts: tuple[int, ...]  # how many each rank of the Ulysses group has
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


def _padding(count: int) -> Document:
    return Document(np.zeros(count, np.int32), np.zeros(0, np.int64), 0.0)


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


def build_micro_batch(documents: Sequence[Document], shared: Sequence[int], layout: Layout, rank: int) -> MicroBatch:
    """Lay documents out as one stream, and cut this rank's part. With none, it is a filler that adds no loss."""
    unit = 2 * layout.ring if layout.ring > 1 else 1
    if unit > 1:  # padding at a document's end is invisible to causal attention
        documents = [replace(d, ids=np.pad(d.ids, (0, -len(d.ids) % unit))) for d in documents]
    total, multiple = sum(len(d.ids) for d in documents) - sum(shared), unit * layout.ulysses
    if missing := (-total % multiple if total else multiple):
        documents, shared = [*documents, _padding(missing)], [*shared, 0]

    nodes = lay_out([len(document.ids) for document in documents], shared)
    ids = np.concatenate([document.ids[taken:] for document, taken in zip(documents, shared, strict=True)])
    positions = spread(np.array(shared), np.array([len(document.ids) for document in documents]))
    places = _predictors(documents, shared)
    ring_place, place = divmod(rank % layout.sequence, layout.ulysses)
    stream, passes = attention_passes(nodes)
    if layout.ring > 1:  # the ring library attends at every position
        stream = zigzag(nodes, layout.ring, ring_place)
        queries, last_passes = stream, passes
    else:  # attention needs a query even where there is no target
        queries, last_passes = attention_passes(nodes, np.unique(places) if len(places) else np.zeros(1, np.int64))

    slices = stream.reshape(layout.ulysses, -1)
    bounds = [*np.searchsorted(queries, slices[:, 0]).tolist(), len(queries)]
    mine, queries = slices[place], queries[bounds[place] : bounds[place + 1]]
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
    )
    return MicroBatch(
        nodes=nodes,
        ids=ids[mine].astype(np.int64),
        positions=positions[mine],
        passes=passes,
        queries=np.searchsorted(mine, queries),
        query_counts=tuple(np.diff(bounds).tolist()),
        last_passes=last_passes,
        predicting=predicting,
        sources=sources,
        labels=pairs & 0xFFFFFFFF,
        targets=targets,
    )
