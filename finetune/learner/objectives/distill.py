"""Distillation by the exact divergence from a teacher, over the whole vocabulary (GKD, arXiv 2306.13649).

A target's last hidden state in the teacher, with the teacher's head, gives its whole distribution. So the teacher
scores the data beforehand, and only its head stays.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from finetune.config.recipe import Recipe
from finetune.engine.decoder import Predictions
from finetune.engine.head import Head
from finetune.learner.objectives.base import Objective, SecondModel
from finetune.support.errors import UserError


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(-1)


@dataclass
class Distill(Objective):
    teacher_name_or_path: str
    beta: float = 1.0
    temperature: float = 1.0

    def __post_init__(self) -> None:
        self.second_model = SecondModel("teacher", self.teacher_name_or_path, gives_states=True)

    def check_recipe(self, recipe: Recipe) -> None:
        if self.beta > 1:
            raise UserError(f"distill needs a beta from 0 to 1, and it is {self.beta:g}. Lower it.")

    def for_validation(self) -> Objective:
        return self

    def _divergence(self, teacher: Tensor, student: Tensor) -> Tensor:
        """Both are log-probabilities, (predictions, vocabulary)."""
        if self.beta in (0, 1):
            return _kl(student, teacher) if self.beta else _kl(teacher, student)
        mixture = torch.logaddexp(teacher + math.log(self.beta), student + math.log(1 - self.beta))
        return self.beta * _kl(teacher, mixture) + (1 - self.beta) * _kl(student, mixture)

    def loss(self, head: Head, hidden: Tensor, predictions: Predictions) -> Tensor:
        teacher = self.second_head
        assert teacher
        # Targets that share a prediction have the same tokens before them, and so the same state.
        _, firsts = np.unique(predictions.targets.prediction, return_index=True)
        states = predictions.column("teacher")[firsts].view(teacher.weight.dtype)
        common = min(len(head.weight), len(teacher.weight))  # the rest is padding, which no token has

        def of_chunk(logits: Tensor, which: slice) -> Tensor:
            both = teacher.logits(states[which]).float(), logits
            divergences = self._divergence(*((x[:, :common] / self.temperature).log_softmax(-1) for x in both))
            return (divergences * predictions.weights[which]).sum()

        return head.sum_over(hidden, of_chunk)
