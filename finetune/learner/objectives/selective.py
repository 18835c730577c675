"""Selective learning: train only where the student's loss most exceeds a teacher's.

`token` is Rho-1 (arXiv 2404.07965), and `batch` is RHO-LOSS (arXiv 2206.07137). Both choose over the whole step, so
every target is first scored without gradients. The step is then planned again with only what was kept.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from finetune.batching.microbatch import Document
from finetune.batching.step import Step
from finetune.config.recipe import Recipe
from finetune.learner.objectives.base import Objective, Prepared, SecondModel, Student, refuse_row_scaling

TIE = 2e-5  # excess losses this close differ only by fp32 rounding, which depends on the layout


def _share_of(ratio: float, count: int) -> int:
    return max(1, math.ceil(round(ratio * count, 9)))


def highest(excess: np.ndarray, ratio: float) -> np.ndarray:
    """Mark the top share, rounded up. Among ties the earliest win. A NaN is kept, so that it stops the run."""
    count, excess = _share_of(ratio, len(excess)), np.nan_to_num(excess, nan=1e30, posinf=1e30)
    margin = excess - np.partition(excess, -count)[-count]
    kept = margin > TIE
    kept[np.flatnonzero(abs(margin) <= TIE)[: count - np.count_nonzero(kept)]] = True
    return kept


@dataclass
class Selective(Objective):
    teacher_name_or_path: str
    selection_scheme: str
    selection_ratio: float
    scores_first = True

    def __post_init__(self) -> None:
        self.second_model = SecondModel("teacher", self.teacher_name_or_path)

    def check_recipe(self, recipe: Recipe) -> None:
        refuse_row_scaling("selective", recipe)

    def likely_kept(self, documents: list[Document]) -> list[Document]:
        if self.selection_scheme == "token":
            return documents
        drawn = np.random.default_rng(0).permutation(len(documents))[: _share_of(self.selection_ratio, len(documents))]
        return [documents[number] for number in drawn]

    def choose(self, excess: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Which targets are kept. `counts` has each document's number of them."""
        if self.selection_scheme == "token":
            return highest(excess, self.selection_ratio)
        means = np.add.reduceat(excess, np.cumsum(counts) - counts) / counts
        return np.repeat(highest(means, self.selection_ratio), counts)

    def prepare(self, step: Step, student: Student) -> Prepared:
        if not step.documents:
            return Prepared(step)
        losses, counts = student.losses(step), np.array([len(document.targets) for document in step.documents])
        kept = self.choose(losses + np.concatenate([each.columns["teacher"] for each in step.documents]), counts)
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
