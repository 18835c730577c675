"""Supervised fine-tuning, which is also the base class of every other objective."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np
from torch import Tensor

from finetune.batching.microbatch import Document
from finetune.batching.step import Step, Work
from finetune.config.recipe import Recipe
from finetune.engine.decoder import Predictions
from finetune.engine.head import Head
from finetune.support.errors import UserError
from finetune.support.measure import Better, Measure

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


@dataclass(frozen=True)
class ColumnAdvice:
    """What to tell a user whose data lacks one of an objective's columns, or has it under another objective."""

    holds: str  # What such data is, as in "pairs of a chosen and a rejected answer".
    to_get_it: str
    to_use_it: str


class Objective:
    """The weighted cross-entropy of the targets. For another loss, override either `step_loss` or `loss`."""

    columns: tuple[str, ...] = ()  # that every document must have
    column_advice: ClassVar[dict[str, ColumnAdvice]] = {}
    # The names of its metrics, by which way is better. `finetune report` ranks runs only by those that are named here.
    higher_is_better: tuple[str, ...] = ()
    lower_is_better: tuple[str, ...] = ()
    independent_of_settings: tuple[str, ...] = ()  # The metrics that mean the same under any of its settings.
    terms = "step"  # which documents `step_loss` couples, as `Step.waiting` explains. The fewer, the less is repeated
    second_model: SecondModel | None = None
    second_head: Head | None = None  # that of a second model which gives states, from `begin` on
    scores_first = False  # whether `prepare` runs the whole step forward, which `finetune plan` then counts

    def check_recipe(self, recipe: Recipe) -> None:
        """Raise a `UserError` if the objective's settings, or the recipe's others, cannot work with it."""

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
    def measures(self) -> list[Measure]:
        """Its metrics, as validation logs them."""
        directions: dict[str, Better] = dict.fromkeys(self.higher_is_better, "higher")
        directions |= dict.fromkeys(self.lower_is_better, "lower")
        return [
            Measure(f"eval_{name}", better, depends_on_settings=name not in self.independent_of_settings)
            for name, better in directions.items()
        ]

    @property
    def has_step_loss(self) -> bool:
        return type(self).step_loss is not Objective.step_loss

    @property
    def is_plain(self) -> bool:
        return type(self) is Objective


def check_loss_types(objective: str, given: Sequence[str], known: Sequence[str]) -> None:
    for word in given:
        if word not in known:
            raise UserError(f"loss_type {word} is not one of {objective}'s. Choose from: {', '.join(known)}.")


def refuse_row_scaling(objective: str, recipe: Recipe) -> None:
    if not recipe.token_scaled_loss:
        raise UserError(f"The objective {objective} takes a mean of its own, so set token_scaled_loss true.")
