"""A step's rows -> its documents -> one rank's micro-batches, and a count of the work in them."""

import itertools
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np

from finetune.batching.balance import Rounds, balance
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

    def __add__(self, other: "Work") -> "Work":
        return Work(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Step:
    micro_batches: list[MicroBatch]  # as many on every rank
    work: Work


@dataclass(frozen=True)
class Planner:
    layout: Layout
    max_tokens: int
    share_prefixes: bool
    pair_cost: float

    def _arrange(self, lengths: Sequence[int], shared: Sequence[int]) -> tuple[Rounds, list[int]]:
        """The micro-batches, and what each document still shares once trees have been split among them."""
        taken = list(shared) if self.share_prefixes and self.layout.ring == 1 else [0] * len(shared)
        rounds = balance(lengths, taken, self.layout.data, self.max_tokens, self.pair_cost)
        for run in itertools.chain.from_iterable(itertools.chain.from_iterable(rounds)):
            taken[run.start] = 0
        return rounds, taken

    def plan(self, rows: list[list[tuple[np.ndarray, np.ndarray]]], token_scaled: bool, rank: int | None) -> Step:
        """Plan a step for a rank, or with None, only count its work. A row is a list of (ids, which are targets)."""
        marked = [[(ids, np.flatnonzero(mask)) for ids, mask in row] for row in rows]
        counts = [sum(len(targets) for _, targets in row) for row in marked]
        rows_with_targets, total = np.count_nonzero(counts), sum(counts)
        in_turn = ((document, count) for row, count in zip(marked, counts, strict=True) for document in row)
        documents = [
            Document(ids, targets, 1 / total if token_scaled else 1 / (count * rows_with_targets), number)
            for number, ((ids, targets), count) in enumerate(in_turn)
            if len(targets)  # a document with no target has no gradient
        ]
        order, shared = find_shared([document.ids for document in documents])
        documents = [documents[i] for i in order]
        lengths = [len(document.ids) for document in documents]
        rounds, shared = self._arrange(lengths, shared)

        micro_batches = []
        if rank is not None:
            for mine in ([i for run in ranks[rank // self.layout.sequence] for i in run] for ranks in rounds):
                own_documents, own_shared = [documents[i] for i in mine], [shared[i] for i in mine]
                micro_batches.append(build_micro_batch(own_documents, own_shared, self.layout, rank))
        own = [
            d.targets[d.targets >= taken] if taken else d.targets for d, taken in zip(documents, shared, strict=True)
        ]
        every = [len(ids) for row in rows for ids, _ in row]
        work = count_work(every, lengths, shared, total, sum(map(len, own)), sum(int(t.sum()) for t in own))
        return Step(micro_batches, work)


def count_work(
    every: Sequence[int], lengths: Sequence[int], shared: Sequence[int], targets: int, own: int, target_pairs: int
) -> Work:
    """`every` has the lengths of all documents, and `lengths` of those that are computed."""

    def pairs(counts: Sequence[int]) -> int:
        return sum(n * (n + 1) // 2 for n in counts)

    computed = sum(lengths) - sum(shared), pairs(lengths) - pairs(shared)
    return Work(sum(every), pairs(every), targets, *computed, own, target_pairs)
