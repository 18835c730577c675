"""One rank's part of a micro-batch: a slice of the token stream, the attention over all of the stream, and its targets.

A target is predicted from the token before it. That token may be shared, so one token can predict several labels, and
several documents can have the same prediction. Here a letter is a token, and a capital is a target of weight 1/5:

    document 0   a b C D        place     0 1 2 3 4 5
    document 1   a b C E F      ids       a b c d e f       d and e both follow c
                                position  0 1 2 3 3 4

    prediction   from the token   label   weight   targets, as (document, position)
        0              b            c      2/5     (0, 2) and (1, 2)
        1              c            d      1/5     (0, 3)
        2              c            e      1/5     (1, 3)
        3              e            f      1/5     (1, 4)

On one rank, the last layer has `queries` [1, 2, 4], which are b, c and e, and `sources` is [0, 1, 1, 2]. Of two Ulysses
ranks, the first takes `a b c` with the predictions 0 to 2, and the second takes `d e f` with prediction 3.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from finetune.batching.blocks import AttentionPass, attention_passes, spread
from finetune.batching.chunks import IDLE, ChunkPass, ChunkPlan, frozen_chunk_size, plan_chunks
from finetune.batching.trees import Node, lay_out
from finetune.config.layout import Layout

# Two numbers are packed into one int64, so that `np.unique` can sort pairs and drop the repeated ones.
_LOW_BITS = 32
_LOW_MASK = 2**_LOW_BITS - 1
_HASH_MULTIPLIERS = np.array([0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)  # These are SplitMix64's.


@dataclass(frozen=True)
class Document:
    """One sequence of tokens that attends only to itself, with the targets that the loss is taken on.

    Attributes:
        ids: The token ids, of shape (tokens,).
        targets: The positions in `ids` of the target tokens, in rising order, of shape (targets,). Each target is
            predicted from the tokens before it.
        weight: The weight of each of these targets in the step's loss. It includes the step's divisor.
        number: The document's index among all of the step's documents, including those without targets. It is the
            same on any layout of ranks.
        frozen: How many tokens lie before an activated adapter's marker. These tokens need no gradient.
        first_target: How many targets the documents before this one in `Step.documents` have.
        columns: Further data, by name. Each is one value, or an array with one value for each target.

    Example:
        >>> answer = document.ids[document.targets]
        >>> weight = document.columns["weight"]
    """

    ids: np.ndarray
    targets: np.ndarray
    weight: float
    number: int = -1
    frozen: int = 0
    first_target: int = 0
    columns: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Targets:
    """Arrays with one entry for each target of each document. Equal targets in a shared prefix share one prediction."""

    prediction: np.ndarray  # The target's index in `Chunk.labels`.
    document: np.ndarray  # The `number` of the target's document.
    position: np.ndarray  # The target's position within that document.
    weight: np.ndarray  # The target's weight in the step's loss.
    entry: np.ndarray  # The target's index among all the targets of `Step.documents`.


@dataclass(frozen=True)
class Chunk:
    """Tokens that go through the model together, usually a whole micro-batch. Ulysses ranks take equal slices."""

    number: int
    nodes: list[Node]  # The nodes of the whole stream.
    places: np.ndarray  # The places in the stream of the chunk's tokens, over all ranks of the Ulysses group.
    ids: np.ndarray  # The token ids of this rank's slice.
    positions: np.ndarray  # The position of each of `ids` within its documents.
    keys: np.ndarray  # For each of `ids`, a hash of its documents up to and including it. Dropout follows from it.
    passes: tuple[AttentionPass, ...]

    # The last layer works only where the loss needs it. Any of these arrays may be empty on a rank.
    queries: np.ndarray  # The indices in `ids` of the tokens that attend in the last layer.
    query_counts: tuple[int, ...]  # How many queries each rank of the Ulysses group has.
    last_places: np.ndarray  # The places in the stream of all ranks' queries.
    last_passes: tuple[AttentionPass, ...]
    predicting: np.ndarray  # The indices in `queries` of the tokens whose output predicts a target.

    # A prediction is (source, label), since the end of a prefix predicts another token in each branch.
    sources: np.ndarray  # For each prediction, an index into `predicting`.
    labels: np.ndarray  # For each prediction, the token id that is predicted.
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
    """One rank's part of each chunk of a micro-batch, and the order in which the chunks run."""

    chunks: list[Chunk]
    ahead: dict[int, Chunk]  # By a chunk's number, that chunk's stored tokens alone, with no targets.
    idle: Chunk | None  # What this rank runs while only other ranks have a chunk. It adds no loss.

    # These four fields are as in a `ChunkPlan`.
    stored: list[np.ndarray]
    frozen: int
    training: list[ChunkPass]
    scoring: list[ChunkPass]

    def chunk_passes(self, backward: bool) -> Iterator[tuple[ChunkPass, Chunk]]:
        """Yield each pass with the tokens that it runs: for training if `backward` is set, and else for scoring."""
        for chunk_pass in self.training if backward else self.scoring:
            if chunk_pass.chunk == IDLE:
                assert self.idle
                yield chunk_pass, self.idle
            elif chunk_pass.has_loss:
                yield chunk_pass, self.chunks[chunk_pass.chunk]
            else:
                yield chunk_pass, self.ahead[chunk_pass.chunk]


def _predictors(documents: Sequence[Document], shared: Sequence[int]) -> np.ndarray:
    """Return, for every target of every document, the place in the stream of the token before that target."""
    # A document's tokens lie in its tail and in the tails of some earlier documents. Those tails are kept as a stack.
    # Tail i holds the positions from firsts[i] on, and a token's place is its position plus shifts[i].
    firsts, shifts = np.zeros((2, len(documents)), np.int64)
    depth = 0
    stream_length = 0
    places = []
    for document, taken in zip(documents, shared, strict=True):
        depth = int(firsts[:depth].searchsorted(taken)) if taken else 0
        firsts[depth] = taken
        shifts[depth] = stream_length - taken
        depth += 1
        stream_length += len(document.ids) - taken
        positions = document.targets - 1
        tails = firsts[:depth].searchsorted(positions, "right") - 1 if taken else 0
        places.append(positions + shifts[tails])
    return np.concatenate(places)


def token_hashes(ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return an int64 hash of each token at its position. A token's key is the sum of these along its document."""
    mixed = ((positions.astype(np.int64) + 1) << _LOW_BITS | ids).view(np.uint64)
    for multiplier in _HASH_MULTIPLIERS:
        mixed *= multiplier
        mixed ^= mixed >> np.uint64(_LOW_BITS)
    return mixed.view(np.int64)


def _token_keys(documents: Sequence[Document], shared: Sequence[int], hashes: np.ndarray) -> np.ndarray:
    """Return the key of each token of a stream. Each tail goes on from the key of the last token that it shares."""
    keys = np.empty_like(hashes)
    at_the_fork = [replace(each, targets=np.array([taken])) for each, taken in zip(documents, shared, strict=True)]
    start = 0
    for document, taken, fork in zip(documents, shared, _predictors(at_the_fork, shared), strict=True):
        tail = slice(start, start + len(document.ids) - taken)
        keys[tail] = np.cumsum(hashes[tail]) + (keys[fork] if taken else 0)
        start = tail.stop
    return keys


def zigzag(nodes: list[Node], ring: int, place: int) -> np.ndarray:
    """Return the places in the stream of the tokens that the rank at `place` in a ring holds.

    Each document is divided into 2 x `ring` segments. A rank takes an early one and a late one, for equal work.
    """
    start, end = np.array([(node.start, node.end) for node in nodes]).T
    segment_length = ((end - start) // (2 * ring))[:, None]
    starts = start[:, None] + segment_length * [place, 2 * ring - 1 - place]  # The shape is (documents, 2).
    return spread(starts.ravel(), (starts + segment_length).ravel())


def plan_forest(
    documents: Sequence[Document], shared: Sequence[int], size: int, limit: int | None, ranks: int
) -> ChunkPlan:
    """Divide a micro-batch's forest into chunks of at most `size` tokens, for a Ulysses group of `ranks`.

    Frozen chunks have another size. `limit` is the user's bound, which holds for frozen chunks too.
    """
    lengths = np.array([len(document.ids) for document in documents], np.int64)
    taken = np.array(shared, np.int64)
    frozen = np.array([document.frozen for document in documents], np.int64)
    tokens = int((lengths - taken).sum())
    if tokens <= size and not frozen.any():
        return ChunkPlan.whole(tokens)
    is_frozen = spread(taken, lengths) < np.repeat(frozen, lengths - taken)
    frozen_tokens = min(int(is_frozen.sum()), max(size, *frozen))
    frozen_size = frozen_chunk_size(frozen_tokens, ranks, limit)
    return plan_chunks(lay_out(lengths.tolist(), shared), is_frozen, size, frozen_size)


def holders(documents: Sequence[Document], shared: Sequence[int], plan: ChunkPlan) -> list[tuple[int, int]]:
    """Return each pair (document, chunk) in which the chunk predicts a target of the document."""
    if len(plan.places) == 1:
        return [(number, 0) for number in range(len(documents))]
    chunk_starts = [places[0] for places in plan.places[plan.frozen :]]
    chunk_of_target = plan.frozen + np.searchsorted(chunk_starts, _predictors(documents, shared), "right") - 1
    document_of_target = np.repeat(np.arange(len(documents)), [len(document.targets) for document in documents])
    pairs = np.unique((document_of_target << _LOW_BITS) | chunk_of_target)
    return [divmod(pair, 2**_LOW_BITS) for pair in pairs.tolist()]


class _Stream:
    """Documents laid out one after another, with `padding` more tokens that form a further document."""

    def __init__(self, documents: Sequence[Document], shared: Sequence[int], padding: int) -> None:
        if padding:
            filler = Document(ids=np.zeros(padding, np.int32), targets=np.zeros(0, np.int64), weight=0.0)
            documents = [*documents, filler]
            shared = [*shared, 0]
        lengths = np.array([len(document.ids) for document in documents])
        self.nodes = lay_out(lengths.tolist(), shared)
        tails = [document.ids[taken:] for document, taken in zip(documents, shared, strict=True)]
        self.ids = np.concatenate(tails, dtype=np.int64)
        self.positions = spread(np.array(shared), lengths)
        self.keys = _token_keys(documents, shared, token_hashes(self.ids, self.positions))
        self.padding = np.arange(len(self.ids) - padding, len(self.ids))

        # The remaining arrays have one entry for each target.
        counts = [len(document.targets) for document in documents]
        self.predictors = _predictors(documents, shared)
        self.labels = np.concatenate([document.ids[document.targets] for document in documents]).astype(np.int64)
        self.targets = {
            "document": np.repeat([document.number for document in documents], counts),
            "position": np.concatenate([document.targets for document in documents]),
            "weight": np.repeat([document.weight for document in documents], counts),
            "entry": np.concatenate([each.first_target + np.arange(len(each.targets)) for each in documents]),
        }

    def _is_predicted_from(self, places: np.ndarray) -> np.ndarray:
        """Return, for each target, whether one of the tokens at `places` predicts it."""
        is_there = np.zeros(len(self.ids), bool)
        is_there[places] = True
        return is_there[self.predictors]

    def _last_layer(self, places: np.ndarray, has_loss: bool) -> tuple[np.ndarray, tuple[AttentionPass, ...]]:
        """Return the places of a chunk's queries in the last layer, and their passes."""
        if has_loss:
            wanted = np.unique(self.predictors[self._is_predicted_from(places)])
            if len(wanted):
                return attention_passes(self.nodes, wanted)
        # Attention needs a query even here. Nothing reads the result, so that query need not look back.
        last_places, last_passes = attention_passes(self.nodes, places[:1])
        return last_places, last_passes[:1]

    def chunk(self, number: int, places: np.ndarray | None, has_loss: bool, layout: Layout, rank: int) -> Chunk:
        """Return a rank's part of the tokens at `places`. None means the whole stream."""
        ring_rank, ulysses_rank = divmod(rank // layout.tensor % layout.sequence, layout.ulysses)
        if places is not None:
            missing = -len(places) % layout.ulysses
            places = np.r_[places, self.padding[:missing]]
        places, passes = attention_passes(self.nodes, places)
        if layout.ring > 1:  # The ring library attends at every position, even in the last layer.
            places = zigzag(self.nodes, layout.ring, ring_rank)
            last_places = places
            last_passes = passes
        else:
            last_places, last_passes = self._last_layer(places, has_loss)

        slices = places.reshape(layout.ulysses, -1)
        query_bounds = [*np.searchsorted(last_places, slices[:, 0]).tolist(), len(last_places)]
        local_places = slices[ulysses_rank]
        query_places = last_places[query_bounds[ulysses_rank] : query_bounds[ulysses_rank + 1]]

        is_local_target = self._is_predicted_from(local_places) & has_loss
        predicting = np.unique(np.searchsorted(query_places, self.predictors[is_local_target]))
        predicting_places = query_places[predicting]
        if layout.tensor > 1:  # A tensor group's ranks finish the same tokens, and each takes the loss of some.
            tensor_ranks = np.searchsorted(predicting_places, self.predictors) % layout.tensor
            is_local_target &= tensor_ranks == rank % layout.tensor
        pair_of_target = ((self.predictors << _LOW_BITS) | self.labels)[is_local_target]
        pairs, prediction = np.unique(pair_of_target, return_inverse=True)
        local_targets = {name: values[is_local_target] for name, values in self.targets.items()}
        return Chunk(
            number=number,
            nodes=self.nodes,
            places=places,
            ids=self.ids[local_places],
            positions=self.positions[local_places],
            keys=self.keys[local_places],
            passes=passes,
            queries=np.searchsorted(local_places, query_places),
            query_counts=tuple(np.diff(query_bounds).tolist()),
            last_places=last_places,
            last_passes=last_passes,
            predicting=predicting,
            sources=np.searchsorted(predicting_places, pairs >> _LOW_BITS),
            labels=pairs & _LOW_MASK,
            targets=Targets(prediction, **local_targets),
        )


def _whole(documents: Sequence[Document], shared: Sequence[int], layout: Layout, rank: int) -> Chunk:
    """Return a rank's part of a micro-batch that runs at once. With no documents, it is a filler that adds no loss."""
    segments = 2 * layout.ring if layout.ring > 1 else 1
    if segments > 1:  # Padding at a document's end is invisible to causal attention.
        documents = [replace(each, ids=np.pad(each.ids, (0, -len(each.ids) % segments))) for each in documents]
    tokens = sum(len(document.ids) for document in documents) - sum(shared)
    multiple = segments * layout.ulysses
    padding = -tokens % multiple if tokens else multiple
    return _Stream(documents, shared, padding).chunk(0, None, True, layout, rank)


def build_micro_batch(
    documents: Sequence[Document], shared: Sequence[int], plan: ChunkPlan, layout: Layout, rank: int
) -> MicroBatch:
    """Lay documents out as one stream, and take this rank's part of each of the stream's chunks."""
    is_ever_idle = any(chunk_pass.chunk == IDLE for chunk_pass in (*plan.training, *plan.scoring))
    idle = _whole([], [], layout, rank) if is_ever_idle else None
    ahead: dict[int, Chunk] = {}
    if len(plan.places) == 1:
        chunks = [_whole(documents, shared, layout, rank)]
    else:
        stream = _Stream(documents, shared, padding=layout.ulysses - 1)
        chunks = []
        for number, (places, stored) in enumerate(zip(plan.places, plan.stored, strict=True)):
            is_frozen = number < plan.frozen
            chunks.append(stream.chunk(number, places, not is_frozen, layout, rank))
            if len(stored):
                ahead[number] = chunks[number] if is_frozen else stream.chunk(number, stored, False, layout, rank)
    return MicroBatch(chunks, ahead, idle, plan.stored, plan.frozen, plan.training, plan.scoring)
