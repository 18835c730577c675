"""A step's rows -> its documents -> one rank's micro-batches, and a count of the work in them."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from finetune.batching.balance import LargeTrees, Rounds, balance
from finetune.batching.blocks import spread
from finetune.batching.chunks import ChunkPlan, in_lock_step
from finetune.batching.markers import flagged, marker_start
from finetune.batching.microbatch import Document, MicroBatch, build_micro_batch, cut_forest, holders
from finetune.batching.trees import find_shared
from finetune.config.layout import Layout


@dataclass(frozen=True)
class Work:
    """Counts over all ranks. Pairs are query-key pairs in one layer."""

    tokens: int = 0  # what the plain loop would process
    pairs: int = 0
    targets: int = 0
    computed_tokens: int = 0
    computed_pairs: int = 0
    computed_targets: int = 0  # those inside a shared prefix count once
    target_pairs: int = 0  # what the last layer needs
    frozen_tokens: int = 0  # the computed ones that lie before an activated adapter's marker
    frozen_pairs: int = 0
    # The same four counts of pairs, in a layer with a sliding window.
    window_pairs: int = 0
    computed_window_pairs: int = 0
    target_window_pairs: int = 0
    frozen_window_pairs: int = 0
    # The tokens that also run ahead, because later chunks descend from them, and their pairs.
    stored_tokens: int = 0
    stored_pairs: int = 0
    stored_window_pairs: int = 0
    chunks: int = 0  # passes through the model that have a backward
    chunks_ahead: int = 0  # and those that have none
    chunked_trees: int = 0  # micro-batches that share a prefix between chunks

    @property
    def ahead(self) -> "Work":
        """The second forward that chunks cost."""
        counts = self.stored_tokens, self.stored_pairs, self.stored_window_pairs
        return Work(computed_tokens=counts[0], computed_pairs=counts[1], computed_window_pairs=counts[2])

    def __add__(self, other: "Work") -> "Work":
        return Work(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Step:
    micro_batches: list[MicroBatch]  # as many on every rank
    work: Work
    documents: list[Document]  # those that have targets, on all ranks, in the order of their rows
    shares: list[list[Work]]  # if it was planned for no rank: for each round of micro-batches, each data group's
    rows: Sequence[tuple[int, int]] = ()  # (dataset, row)
    planned: tuple[Document, ...] = ()  # what the micro-batches hold, even if a caller has changed `documents`
    # For each micro-batch, which of those have targets in it on any rank, and in which of its turns.
    rounds: Sequence[list[tuple[int, int]]] = ()

    def waiting(self, terms: str) -> list[bool]:
        """For each micro-batch, whether a term of the loss couples one of its targets with one that comes later.

        `terms` is "step" if the whole step is one term, "document" if each document is one, or else the column whose
        value a term's documents have in common.
        """

        def term(number: int) -> Any:
            return {"step": None, "document": number}.get(terms, self.documents[number].columns.get(terms))

        last = {term(number): (at, turn) for at, held in enumerate(self.rounds) for number, turn in held}
        return [any(last[term(n)] > (at, turn) for n, turn in held) for at, held in enumerate(self.rounds)]


@dataclass(frozen=True)
class Planner:
    layout: Layout
    max_tokens: int
    share_prefixes: bool
    pair_cost: float
    window: int | None = None  # of the model's windowed layers
    marker: tuple[int, ...] = ()  # of an activated adapter
    chunk_tokens: int | None = None  # no more are ever in flight. Without it, a document is never cut
    keeps_trees: bool = False  # whether a tree that is over budget runs in chunks, where that costs less

    @property
    def _limit(self) -> int | None:
        """Chunks are padded to divide among the ranks of a group."""
        ranks = self.layout.ulysses
        return self.chunk_tokens and max(ranks, self.chunk_tokens - self.chunk_tokens % ranks)

    def _rounds(self, lengths: Sequence[int], shared: Sequence[int]) -> tuple[Rounds, list[int]]:
        """The micro-batches, and what each document still shares once trees have been split among them."""
        taken = list(shared) if self.share_prefixes and self.layout.ring == 1 else [0] * len(shared)
        large: LargeTrees = "whole" if self._limit else "cheaper" if self.keeps_trees else "split"
        budget = min(self.max_tokens, self._limit or self.max_tokens)
        rounds = balance(lengths, taken, self.layout.data, budget, self.pair_cost, large)
        for run in itertools.chain.from_iterable(itertools.chain.from_iterable(rounds)):
            taken[run.start] = 0
        return rounds, taken

    def _cuts(self, forests: list[tuple[list[Document], list[int]]]) -> list[ChunkPlan]:
        """Of one round's micro-batches, one for each data group."""
        cuts = []
        for documents, shared in forests:
            room = max([self.max_tokens, *(len(document.ids) for document in documents)])
            cuts.append(cut_forest(documents, shared, min(room, self._limit or room), self._limit, self.layout.ulysses))
        walks = in_lock_step([cut.training for cut in cuts]), in_lock_step([cut.scoring for cut in cuts])
        return [replace(cut, training=a, scoring=b) for cut, a, b in zip(cuts, *walks, strict=True)]

    def plan(
        self,
        rows: list[list[tuple[np.ndarray, np.ndarray]]],
        token_scaled: bool,
        rank: int | None,
        shares: Sequence[tuple[int, float]] = (),
        columns: Sequence[dict[str, Any]] = (),
    ) -> Step:
        """Plan a step for a rank, or with None, only count its work. A row is a list of (ids, which are targets).

        `shares` has each row's dataset, and that dataset's share of the loss. Without it, all rows are one dataset.
        `columns` has those of each document in turn.
        """
        marked = [[(ids, np.flatnonzero(mask)) for ids, mask in row] for row in rows]
        counts = [sum(len(targets) for _, targets in row) for row in marked]
        owners, divisors = shares or [(0, 1.0)] * len(rows), Counter[tuple[int, float]]()
        for owner, count in zip(owners, counts, strict=True):
            divisors[owner] += count if token_scaled else bool(count)
        present = sum(share for _, share in +divisors)
        in_turn = (
            (document, count, owner)
            for row, count, owner in zip(marked, counts, owners, strict=True)
            for document in row
        )
        documents = [
            Document(ids, targets, owner[1] / present / (divisors[owner] * (1 if token_scaled else count)), number)
            for number, ((ids, targets), count, owner) in enumerate(in_turn)
            if len(targets)  # a document with no target has no gradient
        ]
        if columns:
            documents = [replace(document, columns=columns[document.number]) for document in documents]
        return self.arrange(documents, [len(ids) for row in rows for ids, _ in row], rank)

    def arrange(self, documents: list[Document], every: Sequence[int], rank: int | None) -> Step:
        """Plan the documents that have targets. `every` has the lengths of all of the step's documents."""
        firsts = itertools.accumulate((len(document.targets) for document in documents), initial=0)
        documents = [
            replace(d, first_target=first, frozen=marker_start(d.ids, self.marker) if self.marker else d.frozen)
            for d, first in zip(documents, firsts, strict=False)
        ]
        order, shared = find_shared([flagged(d.ids, d.frozen) if self.marker else d.ids for d in documents])
        given, documents = documents, [documents[i] for i in order]
        rounds, shared = self._rounds([len(document.ids) for document in documents], shared)

        mine, shares, held = [], [], []
        work = _count_work(every, documents, shared, self.window)
        for each in rounds:
            numbers = [[i for run in runs for i in run] for runs in each]
            forests = [([documents[i] for i in own], [shared[i] for i in own]) for own in numbers]
            cuts, turns = self._cuts(forests), []
            chunked = [_count_chunks(*forest, cut, self.window) for forest, cut in zip(forests, cuts, strict=True)]
            work = sum(chunked, work)
            for own, forest, cut in zip(numbers, forests, cuts, strict=True):
                turn_of = {turn.chunk: at for at, turn in enumerate(cut.training) if turn.has_loss}
                turns += [(order[own[document]], turn_of[chunk]) for document, chunk in holders(*forest, cut)]
            held.append(sorted(turns, key=lambda pair: pair[1]))
            if rank is None:
                shares.append([_count_work([], *x, self.window) + y for x, y in zip(forests, chunked, strict=True)])
            else:
                group = rank // self.layout.group
                mine.append(build_micro_batch(*forests[group], cuts[group], self.layout, rank))
        return Step(mine, work, given, shares, planned=() if rank is None else tuple(given), rounds=held)


def _count_chunks(documents: list[Document], shared: list[int], cut: ChunkPlan, window: int | None) -> Work:
    chunks = sum(turn.has_loss for turn in cut.training)
    work = Work(chunks=chunks, chunks_ahead=len(cut.training) - chunks)
    if not len(stored := np.concatenate(cut.stored[cut.frozen :])):
        return work
    seen = 1 + spread(np.array(shared), np.array([len(document.ids) for document in documents]))[stored]
    within = int(seen.clip(max=window or 2**62).sum())
    return work + Work(
        stored_tokens=len(stored), stored_pairs=int(seen.sum()), stored_window_pairs=within, chunked_trees=any(shared)
    )


def _pairs(lengths: np.ndarray, window: int | None) -> int:
    """In causal attention over documents of these lengths."""
    beyond = np.maximum(0, lengths - window) if window else lengths[:0]
    return int((lengths * (lengths + 1)).sum() - (beyond * (beyond + 1)).sum()) // 2


def _count_work(every: Sequence[int], documents: list[Document], shared: Sequence[int], window: int | None) -> Work:
    whole, taken = np.array(every, np.int64), np.array(shared, np.int64)
    lengths = np.array([len(document.ids) for document in documents], np.int64)
    frozen = np.maximum(taken, np.array([document.frozen for document in documents], np.int64))
    own = [d.targets[d.targets >= count] if count else d.targets for d, count in zip(documents, shared, strict=True)]
    targets = np.concatenate([whole[:0], *own])
    return Work(
        tokens=int(whole.sum()),
        pairs=_pairs(whole, None),
        targets=sum(len(document.targets) for document in documents),
        computed_tokens=int((lengths - taken).sum()),
        computed_pairs=_pairs(lengths, None) - _pairs(taken, None),
        computed_targets=len(targets),
        target_pairs=int(targets.sum()),
        frozen_tokens=int((frozen - taken).sum()),
        frozen_pairs=_pairs(frozen, None) - _pairs(taken, None),
        window_pairs=_pairs(whole, window),
        computed_window_pairs=_pairs(lengths, window) - _pairs(taken, window),
        target_window_pairs=int(targets.clip(max=window or 2**62).sum()),
        frozen_window_pairs=_pairs(frozen, window) - _pairs(taken, window),
    )
