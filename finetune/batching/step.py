"""Plan a step: turn its rows into weighted documents, and those into one rank's micro-batches.

Every rank makes the same plan from all of the rows, and builds only its part. The plan also counts the step's work. A
data group is the ranks that share a micro-batch, and a round is one micro-batch on each data group.
"""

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
from finetune.batching.microbatch import Document, MicroBatch, build_micro_batch, holders, plan_forest
from finetune.batching.trees import find_shared
from finetune.config.layout import Layout

_NO_WINDOW = 2**62  # This window is longer than any document.

_Forest = tuple[list[Document], list[int]]  # Sorted documents, and how many tokens each takes from the one before.


@dataclass(frozen=True)
class Work:
    """Counts of a step's work, over all ranks. Pairs are query-key pairs in one layer."""

    # What a plain loop, which shares no prefix, would process.
    tokens: int = 0
    pairs: int = 0
    targets: int = 0
    # What is computed here, where a shared prefix counts once.
    computed_tokens: int = 0
    computed_pairs: int = 0
    computed_targets: int = 0
    target_pairs: int = 0  # The pairs that the last layer needs.
    # The computed tokens that lie before an activated adapter's marker, and their pairs.
    frozen_tokens: int = 0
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
    chunks: int = 0  # The passes through the model that have a backward.
    chunks_ahead: int = 0  # The passes through the model that have no backward.
    chunked_trees: int = 0  # The micro-batches that share a prefix between chunks.

    @property
    def ahead(self) -> "Work":
        """The work of the second forward pass that chunks cost."""
        return Work(
            computed_tokens=self.stored_tokens,
            computed_pairs=self.stored_pairs,
            computed_window_pairs=self.stored_window_pairs,
        )

    def __add__(self, other: "Work") -> "Work":
        return Work(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Step:
    """The plan of one optimizer step, as one rank sees it.

    Attributes:
        micro_batches: This rank's part of each micro-batch. Every rank has equally many. The list is empty if the
            step was planned for no rank, only to count its work.
        work: The step's counts of tokens, query-key pairs and targets, over all ranks.
        documents: The documents that have targets, on all ranks, in the order of their rows.
        shares: For each round of micro-batches, the work of each data-parallel group. The list is empty unless the
            step was planned for no rank.
        rows: The (dataset, row) pairs that the documents were read from, if they came from shards.
        planned: The documents that the micro-batches hold, even if a caller has since changed `documents`.
        rounds: For each micro-batch, the pairs (document, pass) in which that pass predicts targets of that document
            on any rank. The first is an index into `planned`, and the second into the micro-batch's training passes.
    """

    micro_batches: list[MicroBatch]
    work: Work
    documents: list[Document]
    shares: list[list[Work]]
    rows: Sequence[tuple[int, int]] = ()
    planned: tuple[Document, ...] = ()
    rounds: Sequence[list[tuple[int, int]]] = ()

    def waiting(self, terms: str) -> list[bool]:
        """Return, for each micro-batch, whether a term of the loss couples one of its targets with a later target.

        Args:
            terms: "step" if the whole step is one term, "document" if each document is one, or else the column whose
                value a term's documents have in common.
        """

        def term(document: int) -> Any:
            if terms == "step":
                return None
            if terms == "document":
                return document
            documents = self.planned or self.documents  # A step that is only counted has no `planned`.
            return documents[document].columns.get(terms)

        last_seen = {}
        for batch, held in enumerate(self.rounds):
            for document, chunk_pass in held:
                last_seen[term(document)] = (batch, chunk_pass)
        return [
            any(last_seen[term(document)] > (batch, chunk_pass) for document, chunk_pass in held)
            for batch, held in enumerate(self.rounds)
        ]


@dataclass(frozen=True)
class Planner:
    """The settings that decide how a step's documents become micro-batches."""

    layout: Layout
    max_tokens: int  # The budget of computed tokens in a micro-batch.
    share_prefixes: bool
    pair_cost: float  # The work of one query-key pair, as a share of the work of one token.
    window: int | None = None  # The window of the model's sliding-window layers.
    marker: tuple[int, ...] = ()  # The marker of an activated adapter.
    chunk_tokens: int | None = None  # The most tokens that are ever in flight. If None, a document is never divided.
    keeps_trees: bool = False  # Whether a tree that is over budget runs in chunks, where that costs less.

    @property
    def _limit(self) -> int | None:
        """`chunk_tokens`, rounded down, because chunks are padded to divide among the ranks of a Ulysses group."""
        ranks = self.layout.ulysses
        return self.chunk_tokens and max(ranks, self.chunk_tokens - self.chunk_tokens % ranks)

    @property
    def _large_trees(self) -> LargeTrees:
        if self._limit:
            return "whole"
        return "cheaper" if self.keeps_trees else "split"

    def _within_limit(self, tokens: int) -> int:
        return min(tokens, self._limit or tokens)

    def _rounds(self, lengths: Sequence[int], shared: Sequence[int]) -> tuple[Rounds, list[int]]:
        """Return the micro-batches, and what each document still shares once trees have been split among them."""
        can_share = self.share_prefixes and self.layout.ring == 1
        taken = list(shared) if can_share else [0] * len(shared)
        budget = self._within_limit(self.max_tokens)
        rounds = balance(lengths, taken, self.layout.data, budget, self.pair_cost, self._large_trees)
        for micro_batch in itertools.chain.from_iterable(rounds):
            for run in micro_batch:
                taken[run.start] = 0
        return rounds, taken

    def _chunk_plans(self, forests: list[_Forest]) -> list[ChunkPlan]:
        """Divide one round's micro-batches into chunks, so that all data groups move in lock step."""
        plans = []
        for documents, shared in forests:
            room = max([self.max_tokens, *(len(document.ids) for document in documents)])
            plans.append(plan_forest(documents, shared, self._within_limit(room), self._limit, self.layout.ulysses))
        training_walks = in_lock_step([plan.training for plan in plans])
        scoring_walks = in_lock_step([plan.scoring for plan in plans])
        return [
            replace(plan, training=training, scoring=scoring)
            for plan, training, scoring in zip(plans, training_walks, scoring_walks, strict=True)
        ]

    def plan(
        self,
        rows: list[list[tuple[np.ndarray, np.ndarray]]],
        token_scaled: bool,
        rank: int | None,
        shares: Sequence[tuple[int, float]] = (),
        columns: Sequence[dict[str, Any]] = (),
    ) -> Step:
        """Weigh the targets of a step's rows, and plan the step.

        Args:
            rows: Each row is a list of documents. A document is its ids and a mask of its targets, both (tokens,).
            token_scaled: Whether the loss is a mean over targets. If not, it is a mean over the rows' means.
            rank: The rank whose micro-batches are built. With None, the step's work is only counted.
            shares: Each row's dataset, and that dataset's share of the loss. If empty, all rows are one dataset.
            columns: The columns of each document, in order.
        """
        with_targets = [[(ids, np.flatnonzero(mask)) for ids, mask in row] for row in rows]
        target_counts = [sum(len(targets) for _, targets in row) for row in with_targets]
        weights = _target_weights(target_counts, shares or [(0, 1.0)] * len(rows), token_scaled)
        documents = []
        lengths: list[int] = []
        for row, weight in zip(with_targets, weights, strict=True):
            for ids, targets in row:
                number = len(lengths)
                lengths.append(len(ids))
                if len(targets):  # A document with no target has no gradient.
                    documents.append(Document(ids, targets, weight, number, columns=columns[number] if columns else {}))
        return self.arrange(documents, lengths, rank)

    def _annotated(self, documents: list[Document]) -> list[Document]:
        """Return the documents with `first_target` and `frozen` filled in."""
        annotated = []
        first_target = 0
        for document in documents:
            frozen = document.frozen or (marker_start(document.ids, self.marker) if self.marker else 0)
            annotated.append(replace(document, first_target=first_target, frozen=frozen))
            first_target += len(document.targets)
        return annotated

    def arrange(self, documents: list[Document], every: Sequence[int], rank: int | None) -> Step:
        """Plan a step whose targets already have their weights.

        Args:
            documents: The documents that have targets.
            every: The lengths of all of the step's documents, including those without targets.
            rank: The rank whose micro-batches are built. With None, the step's work is only counted.
        """
        documents = self._annotated(documents)
        order, shared = find_shared([flagged(each.ids, each.frozen) if self.marker else each.ids for each in documents])
        in_order = [documents[i] for i in order]
        rounds, shared = self._rounds([len(document.ids) for document in in_order], shared)

        work = _count_work(every, in_order, shared, self.window)
        micro_batches = []
        shares = []
        held = []
        for groups in rounds:
            # These lists have one entry for each data group.
            members = [list(itertools.chain.from_iterable(runs)) for runs in groups]
            forests = [([in_order[i] for i in numbers], [shared[i] for i in numbers]) for numbers in members]
            plans = self._chunk_plans(forests)
            chunk_work = [
                _count_chunks(*forest, plan, self.window) for forest, plan in zip(forests, plans, strict=True)
            ]
            original_numbers = [[order[i] for i in numbers] for numbers in members]

            work = sum(chunk_work, work)
            held.append(_predicting_passes(original_numbers, forests, plans))
            if rank is None:
                token_work = [_count_work([], *forest, self.window) for forest in forests]
                shares.append([tokens + chunks for tokens, chunks in zip(token_work, chunk_work, strict=True)])
            else:
                group = rank // self.layout.group
                micro_batches.append(build_micro_batch(*forests[group], plans[group], self.layout, rank))
        planned = () if rank is None else tuple(documents)
        return Step(micro_batches, work, documents, shares, planned=planned, rounds=held)


def _target_weights(counts: list[int], datasets: Sequence[tuple[int, float]], token_scaled: bool) -> list[float]:
    """Return the weight of one target in each row.

    Args:
        counts: The number of targets in each row.
        datasets: Each row's dataset, and that dataset's share of the loss.
        token_scaled: Whether a dataset's loss is a mean over its targets, in place of a mean over its rows.
    """
    divisors = Counter[tuple[int, float]]()
    for dataset, count in zip(datasets, counts, strict=True):
        divisors[dataset] += count if token_scaled else min(count, 1)
    # A dataset without targets in this step leaves its share to the others.
    total_share = sum(share for (_, share), divisor in divisors.items() if divisor > 0)
    weights = []
    for dataset, count in zip(datasets, counts, strict=True):
        _, share = dataset
        divisor = divisors[dataset] if token_scaled else divisors[dataset] * count
        weights.append(share / total_share / divisor if count else 0.0)
    return weights


def _predicting_passes(
    numbers: list[list[int]], forests: list[_Forest], plans: list[ChunkPlan]
) -> list[tuple[int, int]]:
    """Return one entry of `Step.rounds`. `numbers` has the indices in `Step.documents` of each forest's documents."""
    pairs = []
    for indices, forest, plan in zip(numbers, forests, plans, strict=True):
        pass_of_chunk = {each.chunk: at for at, each in enumerate(plan.training) if each.has_loss}
        pairs += [(indices[document], pass_of_chunk[chunk]) for document, chunk in holders(*forest, plan)]
    return sorted(pairs, key=lambda pair: pair[1])


def _count_chunks(documents: list[Document], shared: list[int], plan: ChunkPlan, window: int | None) -> Work:
    """Count a micro-batch's passes through the model, and the tokens that run twice."""
    with_backward = sum(1 for chunk_pass in plan.training if chunk_pass.has_loss)
    work = Work(chunks=with_backward, chunks_ahead=len(plan.training) - with_backward)
    stored = np.concatenate(plan.stored[plan.frozen :])
    if not len(stored):
        return work
    lengths = np.array([len(document.ids) for document in documents])
    keys_seen = 1 + spread(np.array(shared), lengths)[stored]
    return work + Work(
        stored_tokens=len(stored),
        stored_pairs=int(keys_seen.sum()),
        stored_window_pairs=int(keys_seen.clip(max=window or _NO_WINDOW).sum()),
        chunked_trees=any(shared),
    )


def _pairs(lengths: np.ndarray, window: int | None) -> int:
    """Count the query-key pairs of causal attention over documents of the given lengths."""
    pairs = int((lengths * (lengths + 1)).sum()) // 2
    if window:
        beyond = np.maximum(0, lengths - window)
        pairs -= int((beyond * (beyond + 1)).sum()) // 2
    return pairs


def _count_work(every: Sequence[int], documents: list[Document], shared: Sequence[int], window: int | None) -> Work:
    """Count the tokens, pairs and targets of a forest. `every` has the lengths that a plain loop would process."""
    plain = np.array(every, np.int64)
    taken = np.array(shared, np.int64)
    lengths = np.array([len(document.ids) for document in documents], np.int64)
    frozen = np.maximum(taken, np.array([document.frozen for document in documents], np.int64))
    unshared_targets = [
        document.targets[document.targets >= count] if count else document.targets
        for document, count in zip(documents, shared, strict=True)
    ]
    # A target's position is also the number of keys that the token before it sees.
    targets = np.concatenate([np.zeros(0, np.int64), *unshared_targets])
    return Work(
        tokens=int(plain.sum()),
        pairs=_pairs(plain, None),
        targets=sum(len(document.targets) for document in documents),
        computed_tokens=int((lengths - taken).sum()),
        computed_pairs=_pairs(lengths, None) - _pairs(taken, None),
        computed_targets=len(targets),
        target_pairs=int(targets.sum()),
        frozen_tokens=int((frozen - taken).sum()),
        frozen_pairs=_pairs(frozen, None) - _pairs(taken, None),
        window_pairs=_pairs(plain, window),
        computed_window_pairs=_pairs(lengths, window) - _pairs(taken, window),
        target_window_pairs=int(targets.clip(max=window or _NO_WINDOW).sum()),
        frozen_window_pairs=_pairs(frozen, window) - _pairs(taken, window),
    )
