"""Direct preference optimisation (arXiv 2305.18290), and the relatives that TRL offers under the same names.

Each side of a pair has a score: its targets' summed log-probability, less the reference's. The loss is the mean over
the step's pairs of some function of the two scores. Both sides share their prompt, so it is computed once.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from finetune.batching.microbatch import Document
from finetune.batching.step import Step
from finetune.config.recipe import Recipe
from finetune.learner.objectives.base import (
    ColumnAdvice,
    Objective,
    SecondModel,
    StepLoss,
    check_loss_types,
    refuse_row_scaling,
)
from finetune.support.errors import UserError

DPO_LOSSES = ("sigmoid", "sigmoid_norm", "ipo", "hinge", "apo_zero", "robust", "sft")


def _sides(documents: list[Document]) -> np.ndarray:
    """Number the side of each document. Pair n has the chosen side 2n and the rejected side 2n + 1.

    A side may consist of several documents.
    """
    times_seen: Counter[tuple[object, ...]] = Counter()
    pairs: dict[tuple[object, int], int] = {}
    sides = []
    for document in documents:
        pair = document.columns["pair"]
        is_chosen = document.columns["chosen"]
        # A repeated dataset may bring a pair twice, and each copy then counts as a separate pair.
        key = pair, is_chosen, len(document.ids)
        times_seen[key] += 1
        number = pairs.setdefault((pair, times_seen[key]), len(pairs))
        sides.append(2 * number if is_chosen else 2 * number + 1)
    if len(set(sides)) < 2 * len(pairs):
        raise UserError("A step holds only one side of a pair. Give both sides one value of `units`, as `pack` does.")
    return np.array(sides)


@dataclass
class Dpo(Objective):
    """A weighted sum of the losses in `loss_type`. The reference is the starting model, unless another is named."""

    reference_name_or_path: str | None = None
    beta: float = 0.1
    loss_type: Sequence[str] = ("sigmoid",)
    loss_weights: Sequence[float] = ()
    label_smoothing: float = 0.0
    columns = ("pair", "chosen")
    column_advice: ClassVar = {
        "pair": ColumnAdvice(
            "pairs of a chosen and a rejected answer",
            "Pack records that have 'chosen' and 'rejected'",
            "Add --objective dpo. To train on the chosen answers alone, pack with --completion_field chosen",
        )
    }
    higher_is_better = ("accuracy", "margin")
    independent_of_settings = ("accuracy",)
    terms = "pair"
    uses_dropout = False

    def __post_init__(self) -> None:
        self.second_model = SecondModel("reference", self.reference_name_or_path)

    def check_recipe(self, recipe: Recipe) -> None:
        check_loss_types("dpo", self.loss_type, DPO_LOSSES)
        refuse_row_scaling("dpo", recipe)
        if not self.beta:
            raise UserError("dpo needs a beta above 0. Remove beta, for the default of 0.1.")
        if self.loss_weights and len(self.loss_weights) != len(self.loss_type):
            raise UserError("loss_weights needs one number for each loss_type. Give as many of each.")
        if self.label_smoothing and "robust" not in self.loss_type:
            raise UserError("label_smoothing does nothing without loss_type robust. Set that, or remove it.")
        if recipe.mixture_unit == "targets":
            raise UserError("The loss of dpo is the mean over pairs, so set mixture_unit to rows or tokens.")

    def count(self, step: Step) -> float:
        return len(set(_sides(step.documents))) / 2

    def _of_type(self, kind: str, log_probs: Tensor, scores: Tensor, lengths: Tensor) -> Tensor:
        """Return the loss of one `loss_type`. Each tensor is (pairs, 2), with the chosen side first."""
        if kind == "sft":
            return -log_probs[:, 0].sum() / lengths[:, 0].sum()
        if kind in ("sigmoid_norm", "ipo"):
            scores = scores / lengths
        chosen, rejected = scores.T
        margin = self.beta * (chosen - rejected)
        wrong = self.label_smoothing  # This share of the pairs is assumed to have its labels swapped.
        match kind:
            case "ipo":
                losses = (chosen - rejected - 1 / (2 * self.beta)) ** 2
            case "hinge":
                losses = torch.relu(1 - margin)
            case "apo_zero":
                losses = 1 - torch.sigmoid(self.beta * chosen) + torch.sigmoid(self.beta * rejected)
            case "robust":
                losses = (wrong * logsigmoid(-margin) - (1 - wrong) * logsigmoid(margin)) / (1 - 2 * wrong)
            case _:
                losses = -logsigmoid(margin)
        return losses.mean()

    def step_loss(self, log_probs: list[Tensor], documents: list[Document]) -> StepLoss:
        sides = torch.from_numpy(_sides(documents))

        def by_side(values: list[Tensor]) -> Tensor:
            """Sum a tensor for each document into one of the shape (pairs, 2)."""
            sums = torch.stack([value.double().sum() for value in values])
            return sums.new_zeros(int(sides.max()) + 1).index_add(0, sides, sums).view(-1, 2)

        policy = by_side(log_probs)
        lengths = by_side([torch.ones_like(of_document) for of_document in log_probs])
        reference = by_side([torch.tensor(document.columns["reference"]) for document in documents])
        scores = policy - reference
        weights = self.loss_weights or [1.0] * len(self.loss_type)
        losses = [
            weight * self._of_type(kind, policy, scores, lengths)
            for kind, weight in zip(self.loss_type, weights, strict=True)
        ]
        loss = torch.stack(losses).sum()
        margins = self.beta * (scores[:, 0] - scores[:, 1])
        return loss, {"accuracy": (margins > 0).double().mean(), "margin": margins.mean()}
