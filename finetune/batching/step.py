"""A step's rows -> its documents -> one rank's micro-batches, and a count of the work in them."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from finetune.batching.balance import Rounds, balance
from finetune.batching.markers import flagged, marker_start
from finetune.batching.microbatch import Document, MicroBatch, build_micro_batch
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
    rounds: Sequence[list[int]] = ()  # for each micro-batch in turn, which of those it holds on any rank

    def waiting(self, terms: str) -> list[bool]:
        """For each micro-batch, whether a term of the loss couples one of its documents with one in a later one.

        `terms` is "step" if the whole step is one term, "document" if each document is one, or else the column whose
        value a term's documents have in common.
        """

        def term(number: int) -> Any:
            return {"step": None, "document": number}.get(terms, self.documents[number].columns.get(terms))

        last = {term(number): turn for turn, held in enumerate(self.rounds) for number in held}
        return [any(last[term(number)] > turn for number in held) for turn, held in enumerate(self.rounds)]


@dataclass(frozen=True)
class Planner:
    layout: Layout
    max_tokens: int
    share_prefixes: bool
    pair_cost: float
    window: int | None = None  # of the model's windowed layers
    marker: tuple[int, ...] = ()  # of an activated adapter

    def _rounds(self, lengths: Sequence[int], shared: Sequence[int]) -> tuple[Rounds, list[int]]:
        """The micro-batches, and what each document still shares once trees have been split among them."""
        taken = list(shared) if self.share_prefixes and self.layout.ring == 1 else [0] * len(shared)
        rounds = balance(lengths, taken, self.layout.data, self.max_tokens, self.pair_cost)
        for run in itertools.chain.from_iterable(itertools.chain.from_iterable(rounds)):
            taken[run.start] = 0
        return rounds, taken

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

        def chosen(runs: list[range]) -> tuple[list[Document], list[int]]:
            return [documents[i] for run in runs for i in run], [shared[i] for run in runs for i in run]

        work = _count_work(every, documents, shared, self.window)
        held = [[order[i] for runs in each for run in runs for i in run] for each in rounds]
        if rank is None:
            shares = [[_count_work([], *chosen(runs), self.window) for runs in each] for each in rounds]
            return Step([], work, given, shares, rounds=held)
        mine = [build_micro_batch(*chosen(each[rank // self.layout.sequence]), self.layout, rank) for each in rounds]
        return Step(mine, work, given, [], planned=tuple(given), rounds=held)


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
