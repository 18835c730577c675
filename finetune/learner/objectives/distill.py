"""Distillation minimises the exact divergence from a teacher, over the whole vocabulary (GKD, arXiv 2306.13649).

A target's last hidden state in the teacher, with the teacher's head, gives its whole distribution. So the teacher
scores the data beforehand, and only its head stays. The teacher may read another prompt than the student.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from finetune.config.recipe import Recipe
from finetune.data.records.fields import TEACHER_PROMPT
from finetune.data.shards.mixture import Dataset
from finetune.engine.decoder import Predictions
from finetune.engine.head import Head
from finetune.learner.objectives.base import Objective, SecondModel
from finetune.support.errors import UserError


def _kl(first: Tensor, second: Tensor) -> Tensor:
    """Return KL(first || second) for each prediction. Both are log-probabilities, (predictions, vocabulary)."""
    return (first.exp() * (first - second)).sum(-1)


@dataclass
class Distill(Objective):
    """The generalised Jensen-Shannon divergence between the teacher and the student.

    A `beta` of 0 gives KL(teacher || student), and a `beta` of 1 gives KL(student || teacher).
    """

    teacher_name_or_path: str | None = None  # None means the model that the run starts from.
    beta: float = 1.0
    temperature: float = 1.0

    def __post_init__(self) -> None:
        self.second_model = SecondModel("teacher", self.teacher_name_or_path, gives_states=True, has_own_prompt=True)

    def check_recipe(self, recipe: Recipe) -> None:
        if self.beta > 1:
            raise UserError(f"distill needs a beta from 0 to 1, and it is {self.beta:g}. Lower it.")

    def meet_data(self, datasets: list[Dataset], recipe: Recipe, is_new_run: bool) -> None:
        if not self.teacher_name_or_path and not any(TEACHER_PROMPT in each.index.columns for each in datasets):
            raise UserError(
                "The objective distill needs teacher_name_or_path. Set it to the teacher's name or folder. The "
                f"starting model can be the teacher only where the records give it a {TEACHER_PROMPT} of its own."
            )

    def for_validation(self) -> Objective:
        return self

    def _divergence(self, teacher: Tensor, student: Tensor) -> Tensor:
        """Return each prediction's divergence. The arguments are log-probabilities, (predictions, vocabulary)."""
        if self.beta == 0:
            return _kl(teacher, student)
        if self.beta == 1:
            return _kl(student, teacher)
        mixture = torch.logaddexp(teacher + math.log(self.beta), student + math.log(1 - self.beta))
        return self.beta * _kl(teacher, mixture) + (1 - self.beta) * _kl(student, mixture)

    def loss(self, head: Head, hidden: Tensor, predictions: Predictions) -> Tensor:
        teacher = self.second_head
        assert teacher
        # Targets that share a prediction have the same tokens before them, and so the same state.
        _, first_targets = np.unique(predictions.targets.prediction, return_index=True)
        states = predictions.column("teacher")[first_targets].view(teacher.weight.dtype)
        # Any further weight rows of the larger head are padding, which no token uses.
        vocabulary = min(len(head.weight), len(teacher.weight))

        def log_probs(logits: Tensor) -> Tensor:
            return (logits[:, :vocabulary] / self.temperature).log_softmax(-1)

        def loss_of_tile(student_logits: Tensor, tile: slice) -> Tensor:
            teacher_logits = teacher.logits(states[tile]).float()
            divergences = self._divergence(log_probs(teacher_logits), log_probs(student_logits))
            return (divergences * predictions.weights[tile]).sum()

        return head.sum_over(hidden, loss_of_tile)
