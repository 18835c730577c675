"""Selective learning trains only where the student's loss most exceeds a teacher's.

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

TIE = 2e-5  # Excess losses that are this close differ only by fp32 rounding, which depends on the layout.


def _share_of(ratio: float, count: int) -> int:
    """Return a share of a count, rounded up and at least 1. Rounding first keeps 0.07 x 100 at 7."""
    return max(1, math.ceil(round(ratio * count, 9)))


def highest(excess: np.ndarray, ratio: float) -> np.ndarray:
    """Return a mask of the highest values. It marks the share `ratio` of them, rounded up.

    Among ties the earliest win. A NaN is kept, so that it stops the run.
    """
    count = _share_of(ratio, len(excess))
    excess = np.nan_to_num(excess, nan=1e30, posinf=1e30)
    threshold = np.partition(excess, -count)[-count]
    margin = excess - threshold
    kept = margin > TIE
    ties = np.flatnonzero(abs(margin) <= TIE)
    places_left = count - np.count_nonzero(kept)
    kept[ties[:places_left]] = True
    return kept


def _kept_documents(documents: list[Document], counts: np.ndarray, kept: np.ndarray) -> list[Document]:
    """Return the documents with only their kept targets, and with weights that sum to 1 over those targets.

    `counts` has each document's number of targets, and `kept` is a mask over all targets.
    """
    # Targets of equal weight form a group, which is one dataset or the whole step. A group's kept targets take over
    # the share of the loss that its other targets had.
    weights, groups = np.unique([document.weight for document in documents], return_inverse=True)
    kept_in_group = np.bincount(np.repeat(groups, counts), kept)
    group_is_left = kept_in_group > 0
    shares = weights * np.bincount(groups, counts) * group_is_left
    masks = np.split(kept, np.cumsum(counts)[:-1])
    remaining = []
    for document, group, mask in zip(documents, groups, masks, strict=True):
        if mask.any():
            weight = float(shares[group] / shares.sum() / kept_in_group[group])
            remaining.append(replace(document, targets=document.targets[mask], weight=weight))
    return remaining


@dataclass
class Selective(Objective):
    """The cross-entropy of the targets (`token`) or of the documents (`batch`) that have the highest excess loss."""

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
        count = _share_of(self.selection_ratio, len(documents))
        drawn = np.random.default_rng(0).permutation(len(documents))[:count]
        return [documents[number] for number in drawn]

    def choose(self, excess: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return a mask of the kept targets. `excess` is (targets,), and `counts` has the targets per document."""
        if self.selection_scheme == "token":
            return highest(excess, self.selection_ratio)
        starts = np.cumsum(counts) - counts
        means = np.add.reduceat(excess, starts) / counts
        return np.repeat(highest(means, self.selection_ratio), counts)

    def prepare(self, step: Step, student: Student) -> Prepared:
        if not step.documents:
            return Prepared(step)
        losses = student.losses(step)
        counts = np.array([len(document.targets) for document in step.documents])
        teacher_log_probs = np.concatenate([document.columns["teacher"] for document in step.documents])
        excess = losses + teacher_log_probs  # This is the student's loss less the teacher's.
        kept = self.choose(excess, counts)
        documents = _kept_documents(step.documents, counts, kept)
        metrics = {"kept_share": float(kept.mean()), "all_targets_loss": float(losses.mean())}
        return Prepared(student.arrange(documents), step.work, metrics)
