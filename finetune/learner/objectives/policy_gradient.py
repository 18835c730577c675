"""Policy gradients on stored rollouts, with the losses of DAPO (arXiv 2503.14476) and CISPO (arXiv 2506.13585).

Each target's loss follows from its rollout's advantage, and from the ratio of its probability now to that under the
model which sampled it. The rollouts of a task share their prompt, so it is computed once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from finetune.batching.microbatch import Document
from finetune.batching.step import Step
from finetune.config.recipe import Recipe
from finetune.learner.objectives.base import (
    ColumnAdvice,
    Objective,
    Prepared,
    SecondModel,
    StepLoss,
    Student,
    check_loss_types,
)
from finetune.support.errors import UserError

POLICY_LOSSES = ("dapo", "cispo", "importance_sampling")


def _has_a_gradient(columns: dict[str, Any]) -> bool:
    return bool(np.any(columns["advantage"]))


@dataclass
class PolicyGradient(Objective):
    """A loss on rollouts with advantages.

    `dapo` clips the ratio to between 1 - `epsilon` and 1 + `epsilon_high`, and `cispo` caps it at `epsilon_high`.
    Without an `epsilon_high`, both use `epsilon` in its place.
    """

    loss_type: Sequence[str] = ("dapo",)
    epsilon: float = 0.2
    epsilon_high: float | None = None
    columns = ("advantage",)
    column_advice: ClassVar = {
        "advantage": ColumnAdvice(
            "rollouts with rewards",
            "Pack with --reward_field and --group_by, or with --advantage_field",
            "Add --objective policy_gradient. To train on the good ones alone, pack with --min_reward",
        )
    }
    lower_is_better = ("clipped_share", "sampler_distance")
    independent_of_settings = ("sampler_distance",)
    terms = "document"
    second_model = SecondModel("sampler", is_wanted=_has_a_gradient)

    def check_recipe(self, recipe: Recipe) -> None:
        check_loss_types("policy_gradient", self.loss_type, POLICY_LOSSES)
        if len(self.loss_type) > 1:
            raise UserError("policy_gradient takes one loss_type. Remove the others.")

    def likely_kept(self, documents: list[Document]) -> list[Document]:
        return [document for document in documents if _has_a_gradient(document.columns)]

    def prepare(self, step: Step, student: Student) -> Prepared:
        """Leave out the rollouts that have no advantage. Their targets still count in the other rollouts' weights."""
        kept = self.likely_kept(step.documents)
        return Prepared(step if len(kept) == len(step.documents) else student.arrange(kept))

    def step_loss(self, log_probs: list[Tensor], documents: list[Document]) -> StepLoss:
        def by_target(values: list[Any]) -> Tensor:
            """Join each document's value, a number or one for each target, into an fp64 tensor (targets,)."""
            spread = [np.broadcast_to(value, len(scores)) for value, scores in zip(values, log_probs, strict=True)]
            return torch.from_numpy(np.concatenate(spread, dtype=np.float64))

        advantage = by_target([document.columns["advantage"] for document in documents])
        sampler = by_target([document.columns["sampler"] for document in documents])
        policy = torch.cat(log_probs).double()
        high = self.epsilon_high or self.epsilon
        ratio = (policy - sampler).exp()
        match self.loss_type[0]:
            case "cispo":
                gains = ratio.detach().clamp(max=high) * advantage * policy
                clipped = (ratio > high) & (advantage > 0)
            case "dapo":
                gains = torch.minimum(ratio * advantage, ratio.clamp(1 - self.epsilon, 1 + high) * advantage)
                clipped = gains < ratio * advantage
            case _:
                gains = ratio * advantage
                clipped = torch.zeros_like(ratio)
        # The mean of this distance estimates the KL divergence of the sampler from the model.
        distance = ratio - 1 - (policy - sampler)
        metrics = {"clipped_share": clipped.double().mean(), "sampler_distance": distance.mean()}
        weights = by_target([document.weight for document in documents])
        return -(gains * weights).sum(), metrics
