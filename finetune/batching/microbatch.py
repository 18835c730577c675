"""One rank's part of a micro-batch: a slice of the token stream, the attention over all of it, and its targets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from finetune.batching.blocks import Pass, attention_passes, spread
from finetune.batching.trees import Node, lay_out
from finetune.layout import Layout


@dataclass(frozen=True)
class Document:
    ids: np.ndarray
    targets: np.ndarray  # the positions of its target tokens
    weight: float  # of each target in the step's loss


@dataclass(frozen=True)
class MicroBatch:
    ids: np.ndarray
    positions: np.ndarray
    passes: tuple[Pass, ...]
    # The last layer works only where the loss needs it. Any of these may be empty on a rank.
    queries: np.ndarray  # rows of `ids` that attend there
    query_counts: tuple[int, ...]  # how many each rank of the Ulysses group has
    last_passes: tuple[Pass, ...]
    kept: np.ndarray  # the queries whose output predicts a target
    # A target is (source, label, weight), since the end of a prefix predicts another token in each branch.
    sources: np.ndarray  # indexes `kept`
    labels: np.ndarray
    weights: np.ndarray


def _padding(count: int) -> Document:
    return Document(np.zeros(count, np.int32), np.zeros(0, np.int64), 0.0)


def _targets(documents: Sequence[Document], nodes: list[Node]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Stream rows, labels and weights, sorted by row. Equal targets inside a shared prefix become one."""
    # Attention needs a query, so there is always a target, if only one of no weight.
    found = [] if any(len(d.targets) for d in documents) else [(np.zeros(1, np.int64), np.zeros(1), np.zeros(1))]
    for node in nodes:
        for document in (documents[i] for i in node.documents):
            low, high = document.targets.searchsorted((node.position + 1, node.position + 1 + node.end - node.start))
            if low < high:
                targets = document.targets[low:high]
                rows = targets + (node.start - node.position - 1)
                found.append((rows, document.ids[targets], np.full(high - low, document.weight)))
    rows, labels, weights = map(np.concatenate, zip(*found, strict=True))
    keys, which = np.unique(rows << 32 | labels.astype(np.int64), return_inverse=True)
    return keys >> 32, keys & 0xFFFFFFFF, np.bincount(which, weights).astype(np.float32)


def zigzag(nodes: list[Node], ring: int, place: int) -> np.ndarray:
    """The stream rows of one ring rank: of each document's 2 x ring chunks, one early and one late."""
    start, end = np.array([(node.start, node.end) for node in nodes]).T
    chunk = ((end - start) // (2 * ring))[:, None]
    starts = start[:, None] + chunk * [place, 2 * ring - 1 - place]
    return spread(starts.ravel(), (starts + chunk).ravel())


def build_micro_batch(documents: Sequence[Document], shared: Sequence[int], layout: Layout, rank: int) -> MicroBatch:
    """With no documents, a filler that adds nothing and keeps this rank in step with the others."""
    unit = 2 * layout.ring if layout.ring > 1 else 1
    if unit > 1:  # padding at a document's end is invisible to causal attention
        documents = [Document(np.pad(d.ids, (0, -len(d.ids) % unit)), d.targets, d.weight) for d in documents]
    total, multiple = sum(len(d.ids) for d in documents) - sum(shared), unit * layout.ulysses
    if missing := (-total % multiple if total else multiple):
        documents, shared = [*documents, _padding(missing)], [*shared, 0]

    nodes = lay_out([len(document.ids) for document in documents], shared)
    ids = np.concatenate([document.ids[taken:] for document, taken in zip(documents, shared, strict=True)])
    positions = spread(np.array(shared), np.array([len(document.ids) for document in documents]))
    rows, labels, weights = _targets(documents, nodes)
    ring_place, place = divmod(rank % layout.sequence, layout.ulysses)
    stream, passes = attention_passes(nodes)
    if layout.ring > 1:  # the ring library attends at every position
        stream = zigzag(nodes, layout.ring, ring_place)
        queries, last_passes = stream, passes
    else:
        queries, last_passes = attention_passes(nodes, np.unique(rows))

    slices = stream.reshape(layout.ulysses, -1)
    bounds = [*np.searchsorted(queries, slices[:, 0]).tolist(), len(queries)]
    mine, queries = slices[place], queries[bounds[place] : bounds[place + 1]]
    owned = np.zeros(len(ids), bool)
    owned[mine] = True
    rows, labels, weights = rows[owned[rows]], labels[owned[rows]], weights[owned[rows]]
    kept, sources = np.unique(np.searchsorted(queries, rows), return_inverse=True)
    return MicroBatch(
        ids=ids[mine].astype(np.int64),
        positions=positions[mine],
        passes=passes,
        queries=np.searchsorted(mine, queries),
        query_counts=tuple(np.diff(bounds).tolist()),
        last_passes=last_passes,
        kept=kept,
        sources=sources,
        labels=labels,
        weights=weights,
    )
