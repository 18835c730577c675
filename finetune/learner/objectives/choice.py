"""A recipe's `objective` -> the object."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from finetune.batching.microbatch import Document
from finetune.config.recipe import Recipe
from finetune.learner.objectives.base import Objective, StepLoss
from finetune.learner.objectives.distill import Distill
from finetune.learner.objectives.dpo import Dpo
from finetune.learner.objectives.policy_gradient import PolicyGradient
from finetune.learner.objectives.selective import Selective
from finetune.support.errors import UserError
from finetune.support.imports import imported

_BUILT_IN = {
    "sft": Objective,
    "selective": Selective,
    "dpo": Dpo,
    "policy_gradient": PolicyGradient,
    "distill": Distill,
}


@dataclass
class Function(Objective):
    """`function(log_probs)`. It also gets the `documents`, if it has a parameter of that name."""

    function: Callable[..., StepLoss]

    def step_loss(self, log_probs: list[Tensor], documents: list[Document]) -> StepLoss:
        wants_them = "documents" in inspect.signature(self.function).parameters
        return self.function(log_probs, documents=documents) if wants_them else self.function(log_probs)


def is_built_in(objective: Objective) -> bool:
    return type(objective) in _BUILT_IN.values()


def make_objective(recipe: Recipe) -> Objective:
    name, arguments = recipe.objective_name, recipe.objective_settings
    found = _BUILT_IN.get(name) or imported(name, "objective")
    is_class = isinstance(found, type) and issubclass(found, Objective)
    if not is_class and (isinstance(found, type) or not callable(found)):
        raise UserError(f"The objective {name} must be a subclass of finetune.Objective, or a function of log_probs.")
    signature = inspect.signature(found)
    handed: dict[str, Any] = {"documents": []} if not is_class and "documents" in signature.parameters else {}
    try:
        signature.bind(*([] if is_class else [[]]), **handed, **arguments)
    except TypeError as error:
        raise UserError(f"objective_args do not suit {name}: {error}. Correct them.") from None
    return found(**arguments) if is_class else Function(partial(found, **arguments))
