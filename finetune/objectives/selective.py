"""Selective learning: train only where the student's loss most exceeds a teacher's.

`token` is Rho-1 (arXiv 2404.07965), and `batch` is RHO-LOSS (arXiv 2206.07137). Both choose over the whole step, so
every target is first scored without gradients. The step is then planned again with only what was kept.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from finetune.batching.step import Step
from finetune.objectives.sft import Objective, Prepared, Student

TIE = 2e-5  # excess losses this close differ only by fp32 rounding, which depends on the layout


class Teacher(Protocol):
    def score(self) -> None:
        """Compute the losses that are not on disk yet."""

    def losses(self, rows: Sequence[tuple[int, int]]) -> np.ndarray:
        """Of every target of these rows in turn."""


def highest(excess: np.ndarray, ratio: float) -> np.ndarray:
    """Mark the top share, rounded up. Among ties the earliest win. A NaN is kept, so that it stops the run."""
    count, excess = max(1, math.ceil(round(ratio * len(excess), 9))), np.nan_to_num(excess, nan=1e30, posinf=1e30)
    margin = excess - np.partition(excess, -count)[-count]
    kept = margin > TIE
    kept[np.flatnonzero(abs(margin) <= TIE)[: count - np.count_nonzero(kept)]] = True
    return kept


@dataclass
class Selective(Objective):
    teacher: Teacher
    scheme: str
    ratio: float

    def begin(self) -> None:
        self.teacher.score()

    def choose(self, excess: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Which targets are kept. `counts` has each document's number of them."""
        if self.scheme == "token":
            return highest(excess, self.ratio)
        means = np.add.reduceat(excess, np.cumsum(counts) - counts) / counts
        return np.repeat(highest(means, self.ratio), counts)

    def prepare(self, step: Step, student: Student) -> Prepared:
        if not step.documents:
            return Prepared(step)
        losses, counts = student.losses(step), np.array([len(document.targets) for document in step.documents])
        kept = self.choose(losses - self.teacher.losses(step.rows), counts)
        # Targets of equal weight are one dataset's, or all. Those that are kept take over the others' share.
        weights, kinds = np.unique([document.weight for document in step.documents], return_inverse=True)
        left = np.bincount(np.repeat(kinds, counts), kept)
        shares = weights * np.bincount(kinds, counts) * (left > 0)
        documents = [
            replace(document, targets=document.targets[mask], weight=float(shares[kind] / shares.sum() / left[kind]))
            for document, kind, mask in zip(step.documents, kinds, np.split(kept, np.cumsum(counts)[:-1]), strict=True)
            if mask.any()
        ]
        metrics = {"kept_share": float(kept.mean()), "all_targets_loss": float(losses.mean())}
        return Prepared(student.arrange(documents), step.work, metrics)
