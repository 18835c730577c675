"""One rank's part of a micro-batch: a slice of the token stream, the attention over all of it, and its targets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from finetune.batching.blocks import AttentionPass, attention_passes, spread
from finetune.batching.chunks import IDLE, ChunkPass, ChunkPlan, frozen_chunk_size, plan_chunks
from finetune.batching.trees import Node, lay_out
from finetune.config.layout import Layout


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

    prediction: np.ndarray  # indexes `Chunk.labels`
    document: np.ndarray
    position: np.ndarray  # within that document
    weight: np.ndarray
    entry: np.ndarray  # its place among all the targets of `Step.documents`


@dataclass(frozen=True)
class Chunk:
    """Tokens that go through the model together, usually a whole micro-batch. Ulysses ranks take equal slices."""

    number: int
    nodes: list[Node]  # of the whole stream
    places: np.ndarray  # of all of its tokens, in the stream
    ids: np.ndarray  # of this rank's
    positions: np.ndarray
    passes: tuple[AttentionPass, ...]
    # The last layer works only where the loss needs it. Any of these may be empty on a rank.
    queries: np.ndarray  # the tokens of `ids` that attend there
    query_counts: tuple[int, ...]  # how many each rank of the Ulysses group has
    last_places: np.ndarray  # all ranks' queries, in the stream
    last_passes: tuple[AttentionPass, ...]
    predicting: np.ndarray  # the queries whose output predicts a target
    # A prediction is (source, label), since the end of a prefix predicts another token in each branch.
    sources: np.ndarray  # indexes `predicting`
    labels: np.ndarray
    targets: Targets

    @property
    def longest_document(self) -> int:
        """The length of the longest document in the whole stream."""
        return max(node.position + node.end - node.start for node in self.nodes)

    @property
    def weights(self) -> np.ndarray:
        """Each prediction's weight in the step's loss."""
        return np.bincount(self.targets.prediction, self.targets.weight, len(self.labels)).astype(np.float32)


@dataclass(frozen=True)
class MicroBatch:
    chunks: list[Chunk]
    ahead: dict[int, Chunk]  # by number: a chunk's stored tokens alone, with no targets
    idle: Chunk | None  # what runs while other ranks have a turn. It adds no loss
    stored: list[np.ndarray]  # these four are as in a `ChunkPlan`
    frozen: int
    training: list[ChunkPass]
    scoring: list[ChunkPass]

    def turns(self, backward: bool) -> Iterator[tuple[ChunkPass, Chunk]]:
        for turn in self.training if backward else self.scoring:
            if turn.chunk == IDLE:
                assert self.idle
                yield turn, self.idle
            else:
                yield turn, self.chunks[turn.chunk] if turn.has_loss else self.ahead[turn.chunk]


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


def cut_forest(
    documents: Sequence[Document], shared: Sequence[int], size: int, limit: int | None, ranks: int
) -> ChunkPlan:
    """Into chunks of at most `size` tokens. `limit` is the user's bound, which holds for frozen tokens too."""
    lengths, starts = (np.array(x, np.int64) for x in ([len(document.ids) for document in documents], shared))
    frozen = np.array([document.frozen for document in documents], np.int64)
    if (tokens := int((lengths - starts).sum())) <= size and not frozen.any():
        return ChunkPlan.whole(tokens)
    is_frozen = spread(starts, lengths) < np.repeat(frozen, lengths - starts)
    frozen_size = frozen_chunk_size(min(int(is_frozen.sum()), max(size, *frozen)), ranks, limit)
    return plan_chunks(lay_out(lengths.tolist(), shared), is_frozen, size, frozen_size)


def holders(documents: Sequence[Document], shared: Sequence[int], cut: ChunkPlan) -> list[tuple[int, int]]:
    """Each (document, chunk) where that chunk predicts a target of that document."""
    if len(cut.places) == 1:
        return [(number, 0) for number in range(len(documents))]
    chunks = np.searchsorted([own[0] for own in cut.places[cut.frozen :]], _predictors(documents, shared), "right") - 1
    owners = np.repeat(np.arange(len(documents)), [len(document.targets) for document in documents])
    return [divmod(pair, 2**32) for pair in np.unique(owners << 32 | cut.frozen + chunks).tolist()]


class _Stream:
    """Documents laid out one after another, with `padding` more tokens that form a document of their own."""

    def __init__(self, documents: Sequence[Document], shared: Sequence[int], padding: int) -> None:
        if padding:
            documents = [*documents, Document(np.zeros(padding, np.int32), np.zeros(0, np.int64), 0.0)]
            shared = [*shared, 0]
        lengths = np.array([len(document.ids) for document in documents])
        counts = [len(document.targets) for document in documents]
        self.nodes = lay_out(lengths.tolist(), shared)
        self.ids = np.concatenate([d.ids[taken:] for d, taken in zip(documents, shared, strict=True)], dtype=np.int64)
        self.positions, self.predictors = spread(np.array(shared), lengths), _predictors(documents, shared)
        self.padding = np.arange(len(self.ids) - padding, len(self.ids))
        self.labels = np.concatenate([document.ids[document.targets] for document in documents]).astype(np.int64)
        self.targets = {
            "document": np.repeat([document.number for document in documents], counts),
            "position": np.concatenate([document.targets for document in documents]),
            "weight": np.repeat([document.weight for document in documents], counts),
            "entry": np.concatenate([d.first_target + np.arange(len(d.targets)) for d in documents]),
        }

    def _among(self, places: np.ndarray) -> np.ndarray:
        """For each target, whether one of these tokens predicts it."""
        is_there = np.zeros(len(self.ids), bool)
        is_there[places] = True
        return is_there[self.predictors]

    def chunk(self, number: int, places: np.ndarray | None, has_loss: bool, layout: Layout, rank: int) -> Chunk:
        """This rank's part of some tokens, or with None, of all."""
        ring_place, place = divmod(rank // layout.tensor % layout.sequence, layout.ulysses)
        if places is not None:
            places = np.r_[places, self.padding[: -len(places) % layout.ulysses]]
        places, passes = attention_passes(self.nodes, places)
        if layout.ring > 1:  # the ring library attends at every position
            places = zigzag(self.nodes, layout.ring, ring_place)
            last_places, last_passes = places, passes
        elif has_loss and len(wanted := np.unique(self.predictors[self._among(places)])):
            last_places, last_passes = attention_passes(self.nodes, wanted)
        else:  # attention needs a query even here. Nothing reads its result, so it need not look back
            last_places, last_passes = attention_passes(self.nodes, places[:1])
            last_passes = last_passes[:1]

        slices = places.reshape(layout.ulysses, -1)
        bounds = [*np.searchsorted(last_places, slices[:, 0]).tolist(), len(last_places)]
        mine, queries = slices[place], last_places[bounds[place] : bounds[place + 1]]
        owned = self._among(mine) & has_loss
        predicting = np.unique(np.searchsorted(queries, self.predictors[owned]))
        if layout.tensor > 1:  # the group's ranks finish the same tokens, and each takes the loss of some
            turns = np.searchsorted(queries[predicting], self.predictors) % layout.tensor
            owned &= turns == rank % layout.tensor
        pairs, prediction = np.unique((self.predictors << 32 | self.labels)[owned], return_inverse=True)
        sources = np.searchsorted(queries[predicting], pairs >> 32)
        return Chunk(
            number=number,
            nodes=self.nodes,
            places=places,
            ids=self.ids[mine],
            positions=self.positions[mine],
            passes=passes,
            queries=np.searchsorted(mine, queries),
            query_counts=tuple(np.diff(bounds).tolist()),
            last_places=last_places,
            last_passes=last_passes,
            predicting=predicting,
            sources=sources,
            labels=pairs & 0xFFFFFFFF,
            targets=Targets(prediction, **{name: values[owned] for name, values in self.targets.items()}),
        )


def _whole(documents: Sequence[Document], shared: Sequence[int], layout: Layout, rank: int) -> Chunk:
    """With no documents, it is a filler that adds no loss."""
    unit = 2 * layout.ring if layout.ring > 1 else 1
    if unit > 1:  # padding at a document's end is invisible to causal attention
        documents = [replace(d, ids=np.pad(d.ids, (0, -len(d.ids) % unit))) for d in documents]
    tokens, multiple = sum(len(document.ids) for document in documents) - sum(shared), unit * layout.ulysses
    return _Stream(documents, shared, -tokens % multiple if tokens else multiple).chunk(0, None, True, layout, rank)


def build_micro_batch(
    documents: Sequence[Document], shared: Sequence[int], cut: ChunkPlan, layout: Layout, rank: int
) -> MicroBatch:
    """Lay documents out as one stream, and take this rank's part of each of its chunks."""
    is_ever_idle = any(turn.chunk == IDLE for turn in (*cut.training, *cut.scoring))
    idle = _whole([], [], layout, rank) if is_ever_idle else None
    if len(cut.places) == 1:
        chunks, ahead = [_whole(documents, shared, layout, rank)], {}
    else:
        stream = _Stream(documents, shared, layout.ulysses - 1)
        chunks = [stream.chunk(n, own, n >= cut.frozen, layout, rank) for n, own in enumerate(cut.places)]
        ahead = {
            n: chunks[n] if n < cut.frozen else stream.chunk(n, own, False, layout, rank)
            for n, own in enumerate(cut.stored)
            if len(own)
        }
    return MicroBatch(chunks, ahead, idle, cut.stored, cut.frozen, cut.training, cut.scoring)
