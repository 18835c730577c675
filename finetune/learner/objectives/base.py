"""Supervised fine-tuning, which is also the base class of every other objective."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from finetune.batching.microbatch import Document
from finetune.batching.step import Step, Work
from finetune.engine.decoder import Predictions
from finetune.engine.head import Head

StepLoss = Tensor | tuple[Tensor, dict[str, Any]]  # a scalar, perhaps with metrics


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


@dataclass(frozen=True)
class SecondModel:
    """A model that scores the data once, before training. Each document gets its scores as the column named `role`."""

    role: str
    name: str | None = None  # None for the starting model
    gives_states: bool = False  # each target's last hidden state, in place of its log-probability
    is_wanted: Callable[[dict[str, Any]], bool] = lambda _columns: True  # for a document with these columns


class Objective:
    """The weighted cross-entropy of the targets. For another loss, override either `step_loss` or `loss`."""

    columns: tuple[str, ...] = ()  # that every document must have
    terms = "step"  # which documents `step_loss` couples, as `Step.waiting` explains. The fewer, the less is repeated
    second_model: SecondModel | None = None
    second_head: Head | None = None  # that of a second model which gives states, from `begin` on
    scores_first = False  # whether `prepare` runs the whole step forward, which `finetune plan` then counts

    def begin(self) -> None:
        """Called on every rank at the start of each attempt, before the model's weights load."""

    def prepare(self, step: Step, student: Student) -> Prepared:
        """Called on every rank before a step's first micro-batch."""
        return Prepared(step)

    def step_loss(self, log_probs: list[Tensor], documents: list[Document]) -> StepLoss:
        """The whole step's loss, from a tensor for each document. Any function is exact on any layout."""
        raise NotImplementedError

    def loss(self, head: Head, hidden: Tensor, predictions: Predictions) -> Tensor:
        """One micro-batch's share of the loss. It is the same on any layout if it is a weighted sum over predictions.

        `hidden` is (predictions, hidden size). Use `head` even when there are none, so that ranks stay in step.
        """
        return head.cross_entropy(hidden, predictions.labels, predictions.weights)

    def for_validation(self) -> "Objective":
        """One that has a `step_loss` is validated by that, and any other by the plain cross-entropy."""
        return self if self.has_step_loss else Objective()

    def count(self, step: Step) -> float:
        """What the step's loss is a mean over. Validation weighs its batches by that."""
        return step.work.targets

    def likely_kept(self, documents: list[Document]) -> list[Document]:
        """Those that `prepare` will train on, or as many, for `finetune plan`."""
        return documents

    @property
    def has_step_loss(self) -> bool:
        return type(self).step_loss is not Objective.step_loss

    @property
    def is_plain(self) -> bool:
        return type(self) is Objective
