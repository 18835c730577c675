"""Supervised fine-tuning, which is also the base class of every other objective."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from torch import Tensor

from finetune.batching.microbatch import Document
from finetune.batching.step import Step, Work
from finetune.model.decoder import Predictions
from finetune.model.head import Head


class Student(Protocol):
    """What an objective may ask of the model that trains. All ranks ask together, and get the same answers."""

    def losses(self, step: Step) -> np.ndarray:
        """The cross-entropy of every target of `step.documents` in turn, under the present weights."""

    def arrange(self, documents: list[Document]) -> Step:
        """Plan a step of other documents, or of the same ones with other targets or weights."""


@dataclass(frozen=True)
class Prepared:
    step: Step  # to train on
    scored: Work = field(default_factory=Work)  # what was also run forward, for the count of FLOPs
    metrics: dict[str, float] = field(default_factory=dict)  # more figures for the step's line


class Objective:
    """The weighted cross-entropy of the targets. For another loss, subclass it and pass `Trainer(objective=...)`.

    A step's loss is the sum of `loss` over all ranks and micro-batches. So it is the same on any layout as long as it
    is a sum over predictions, each scaled by its weight. Validation always uses the plain cross-entropy.
    """

    def begin(self) -> None:
        """Called on every rank at the start of each attempt, before the model's weights load."""

    def prepare(self, step: Step, student: Student) -> Prepared:
        """Called on every rank before a step's first micro-batch."""
        return Prepared(step)

    def loss(self, head: Head, hidden: Tensor, predictions: Predictions) -> Tensor:
        """`hidden` is (predictions, hidden size). Use `head` even when there are none, so that ranks stay in step."""
        return head.cross_entropy(hidden, predictions.labels, predictions.weights)
