"""Policy gradients on rollouts, with the losses of DAPO (arXiv 2503.14476) and CISPO (arXiv 2506.13585).

Each target's loss follows from its rollout's advantage, and from the ratio of its probability now to that under the
model which sampled it. The rollouts of a task share their prompt, so it is computed once. In an online run the
model is its own sampler, so every ratio is 1.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from finetune.batching.microbatch import Document
from finetune.batching.step import Step
from finetune.config.recipe import Recipe
from finetune.data.shards.mixture import Dataset
from finetune.learner.objectives.base import (
    UNRECORDED_AT_DEFAULT,
    ColumnAdvice,
    Objective,
    Prepared,
    SecondModel,
    StepLoss,
    Student,
    check_loss_types,
    refuse_row_scaling,
)
from finetune.support.console import log
from finetune.support.errors import UserError
from finetune.support.measure import Measure

POLICY_LOSSES = ("dapo", "cispo", "importance_sampling")

_CISPO_CAP = 5.0
# Fresh replies differ from the model by rounding alone, which gives a distance of about 0.001 in bf16.
_FAR_DISTANCE = 0.02
_FAR_SHARE = 0.1  # Rollouts are also far if this share of their targets has a ratio beyond 0.8 to 1.25.
_FAR_LOG_RATIO = math.log(1.25)
_LARGEST_LOG_RATIO = 3  # In the check, a few wild targets must not decide the mean.


def _has_a_gradient(columns: dict[str, Any]) -> bool:
    return bool(np.any(columns["advantage"]))


@dataclass(frozen=True, order=True)
class Fit:
    """How near a sampler's log-probabilities are to the model's own at one temperature."""

    distance: float
    far_share: float
    temperature: float

    @property
    def is_far(self) -> bool:
        return self.distance > _FAR_DISTANCE or self.far_share > _FAR_SHARE

    def __str__(self) -> str:
        return f"their distance is {self.distance:.3f}, and {self.far_share:.0%} of the targets are over a fifth off"


def nearest_temperature(student: Student, step: Step, sampled: np.ndarray, temperatures: list[float]) -> Fit:
    """Return the best fit of a sampler's log-probabilities, which `sampled` has for each of the step's targets."""
    fits = []
    for temperature in temperatures:
        log_ratios = student.score(step, temperature=temperature) - sampled
        log_ratios = log_ratios.clip(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
        distance = np.mean(np.expm1(log_ratios) - log_ratios)
        fits.append(Fit(float(distance), float(np.mean(np.abs(log_ratios) > _FAR_LOG_RATIO)), temperature))
    return min(fits)


@dataclass
class PolicyGradient(Objective):
    """A loss on rollouts with advantages.

    `dapo` clips the ratio to between 1 - `epsilon` and 1 + `epsilon_high`, and `cispo` caps it at `epsilon_high`.

    A sampler's stored log-probabilities are either the model's own, or were taken after its temperature. Before the
    first step, `settle` finds out which: it tries each temperature that the data states, on the starting model. If
    none fits, the rollouts came from another model, and the run stops.
    """

    loss_type: Sequence[str] = ("dapo",)
    epsilon: float = 0.2
    epsilon_high: float | None = None
    temperature: float = field(default=1.0, metadata={UNRECORDED_AT_DEFAULT: True})
    kl_coefficient: float = field(default=0.0, metadata={UNRECORDED_AT_DEFAULT: True})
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
    uses_dropout = False

    def __post_init__(self) -> None:
        self.second_model = SecondModel("sampler", is_wanted=_has_a_gradient, temperature=self.temperature)
        self._possible_temperatures: list[float] = []  # This is empty if the data stores no log-probabilities.
        self._may_be_off_policy = False
        self._is_online = False

    def check_recipe(self, recipe: Recipe) -> None:
        check_loss_types("policy_gradient", self.loss_type, POLICY_LOSSES)
        if len(self.loss_type) > 1:
            raise UserError("policy_gradient takes one loss_type. Remove the others.")
        if recipe.scorer:
            refuse_row_scaling("policy_gradient with a scorer", recipe)
            self._is_online = True
            self.second_model = SecondModel("reference") if self.kl_coefficient else None

    def meet_data(self, datasets: list[Dataset], recipe: Recipe, is_new_run: bool) -> None:
        if is_new_run and self.loss_type[0] == "cispo" and (self.epsilon_high or _CISPO_CAP) <= 1:
            raise UserError(
                f"cispo caps every ratio at epsilon_high, and {self.epsilon_high:g} would cap even those of fresh "
                "replies. Set it above 1, such as --epsilon_high 5"
            )
        self._may_be_off_policy = "off_policy" in recipe.allow
        if any("sampler" in dataset.index.columns for dataset in datasets):
            manifests = [manifest for dataset in datasets for manifest in dataset.shards.manifests()]
            stated = {value for manifest in manifests for value in manifest.get("sampler_temperatures", ())}
            self._possible_temperatures = [1.0, *sorted(stated - {1})] if self.temperature == 1 else [self.temperature]

    def settle(self, step: Step, student: Student) -> dict[str, Any] | None:
        temperatures = self._possible_temperatures
        if not temperatures or (self._may_be_off_policy and len(temperatures) == 1):
            return {}
        rollouts = self.likely_kept(step.documents)
        if not rollouts:
            return None
        stored = np.concatenate([np.broadcast_to(each.columns["sampler"], len(each.targets)) for each in rollouts])
        fit = nearest_temperature(student, student.arrange(rollouts), stored, temperatures)
        temperature = fit.temperature
        if fit.is_far and not self._may_be_off_policy:
            raise UserError(
                f"The starting model is far from the sampler whose logprobs the data holds: {fit}. Either the "
                "server ran other weights, such as a base without its adapter, or the logprobs were taken after a "
                "temperature or a top_p. For a temperature, give it as --temperature. If the rollouts are meant to "
                "come from another model, add --allow off_policy"
            )
        if temperature != self.temperature:
            log.info(f"The data's logprobs were taken at the temperature {temperature:g}, so the loss uses it too.")
        return {"temperature": temperature}

    @property
    def logit_temperature(self) -> float:
        return float((self.settled or {}).get("temperature", self.temperature))

    @property
    def measures(self) -> list[Measure]:
        return [Measure("eval_reward", "higher", depends_on_settings=True)] if self._is_online else super().measures

    def likely_kept(self, documents: list[Document]) -> list[Document]:
        return [document for document in documents if self.kl_coefficient or _has_a_gradient(document.columns)]

    def prepare(self, step: Step, student: Student) -> Prepared:
        """Leave out the rollouts that have no gradient. Their targets still count in the other rollouts' weights."""
        kept = self.likely_kept(step.documents)
        return Prepared(step if len(kept) == len(step.documents) else student.arrange(kept))

    def step_loss(self, log_probs: list[Tensor], documents: list[Document]) -> StepLoss:
        def by_target(values: list[Any]) -> Tensor:
            """Join each document's value, a number or one for each target, into an fp64 tensor (targets,)."""
            spread = [np.broadcast_to(value, len(scores)) for value, scores in zip(values, log_probs, strict=True)]
            return torch.from_numpy(np.concatenate(spread, dtype=np.float64))

        advantage = by_target([document.columns["advantage"] for document in documents])
        policy = torch.cat(log_probs).double()
        sampler = policy.detach() if self._is_online else by_target([each.columns["sampler"] for each in documents])
        high = self.epsilon_high or (_CISPO_CAP if self.loss_type[0] == "cispo" else self.epsilon)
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
        if self._is_online:
            metrics = {}
        if self.kl_coefficient:
            to_reference = by_target([document.columns["reference"] for document in documents]) - policy
            # As in TRL, the ratio makes this estimate's gradient that of the true KL divergence.
            divergence = (to_reference.exp() - 1 - to_reference) * ratio
            gains = gains - self.kl_coefficient * divergence
            metrics["kl"] = divergence.mean()
        weights = by_target([document.weight for document in documents])
        return -(gains * weights).sum(), metrics
