"""Builds the objective that a recipe names, and checks that the recipe's keys and the data's columns suit it."""

import dataclasses
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from finetune.batching.microbatch import Document
from finetune.config.recipe import Recipe
from finetune.data.records.accounting import rates_the_answer
from finetune.data.shards.mixture import Dataset
from finetune.learner.objectives.base import UNRECORDED_AT_DEFAULT, ColumnAdvice, Objective, StepLoss
from finetune.learner.objectives.distill import Distill
from finetune.learner.objectives.dpo import Dpo
from finetune.learner.objectives.policy_gradient import PolicyGradient
from finetune.learner.objectives.selective import Selective
from finetune.support.errors import UserError, nearest
from finetune.support.imports import imported
from finetune.support.source import code_fingerprint

BUILT_IN: dict[str, type[Objective]] = {
    "sft": Objective,
    "selective": Selective,
    "dpo": Dpo,
    "policy_gradient": PolicyGradient,
    "distill": Distill,
}


@dataclass
class Function(Objective):
    """A user's `function(log_probs)`. It also gets the `documents`, if it has a parameter of that name."""

    function: Callable[..., StepLoss]

    def step_loss(self, log_probs: list[Tensor], documents: list[Document]) -> StepLoss:
        if "documents" in inspect.signature(self.function).parameters:
            return self.function(log_probs, documents=documents)
        return self.function(log_probs)


def _keys_of(name: str) -> list[str]:
    """Return the recipe keys that an objective takes. A built-in one declares them as the fields of its class."""
    if name not in BUILT_IN:
        return ["objective_args"]
    return [each.name for each in _fields_of(name)]


def _fields_of(name: str) -> tuple[dataclasses.Field[Any], ...]:
    kind = BUILT_IN[name]
    return dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()


def objective_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the arguments of the recipe's objective, where they are set."""
    if recipe.objective_name not in BUILT_IN:
        return recipe.objective_args
    values = {key: getattr(recipe, key) for key in _keys_of(recipe.objective_name)}
    for each in _fields_of(recipe.objective_name):
        if each.metadata.get(UNRECORDED_AT_DEFAULT) and values[each.name] == each.default:
            del values[each.name]
    return {key: value for key, value in values.items() if value not in (None, [])}


def objective_code(objective: Objective) -> str | None:
    """Return a fingerprint of the code of a user's objective, or None for a built-in one."""
    if isinstance(objective, Function):
        return code_fingerprint(getattr(objective.function, "func", objective.function))
    return None if type(objective) in BUILT_IN.values() else code_fingerprint(type(objective))


def _refuse_idle_keys(recipe: Recipe) -> None:
    """Refuse a key that is set, but that only another objective would read."""
    used_keys = _keys_of(recipe.objective_name)
    built_in_keys = [key for name in BUILT_IN for key in _keys_of(name)]
    for key in ("objective_args", *built_in_keys):
        if key not in used_keys and getattr(recipe, key) != Recipe.model_fields[key].default:
            users = " or ".join(name for name in BUILT_IN if key in _keys_of(name)) or "module:name"
            needed = "teacher_name_or_path" if users == "selective" else f"objective {users}"
            raise UserError(f"{key} does nothing without {needed}. Set that, or remove {key}.")


def make_objective(recipe: Recipe) -> Objective:
    """Return the objective that the recipe names, built with the recipe's settings and checked against them."""
    name = recipe.objective_name
    if name not in BUILT_IN and ":" not in name:
        hint = " GRPO is policy_gradient, with a scorer." if name == "grpo" else nearest(name, BUILT_IN)
        raise UserError(
            f"There is no objective '{name}'.{hint} Choose one of {', '.join(BUILT_IN)}, "
            "or name your own as my_module:MyObjective."
        )
    _refuse_idle_keys(recipe)
    arguments = objective_settings(recipe)
    if name == "selective" and not recipe.teacher_name_or_path:
        raise UserError(f"The objective {name} needs teacher_name_or_path. Set it to the teacher's name or folder.")
    objective = BUILT_IN[name](**arguments) if name in BUILT_IN else _users_objective(name, arguments)
    objective.check_recipe(recipe)
    return objective


def _users_objective(name: str, arguments: dict[str, Any]) -> Objective:
    """Import `module:name`, which is a subclass of `Objective` or a function, and give it the arguments."""
    definition = imported(name, "objective")
    is_class = isinstance(definition, type) and issubclass(definition, Objective)
    is_function = callable(definition) and not isinstance(definition, type)
    if not (is_class or is_function):
        raise UserError(f"The objective {name} must be a subclass of finetune.Objective, or a function of log_probs.")
    signature = inspect.signature(definition)
    # Empty lists stand in for the `log_probs` and the `documents` that a function gets at each step.
    positional: list[Any] = [[]] if is_function else []
    keywords: dict[str, Any] = {"documents": []} if is_function and "documents" in signature.parameters else {}
    try:
        signature.bind(*positional, **keywords, **arguments)
    except TypeError as error:
        raise UserError(f"objective_args do not suit {name}: {error}. Correct them.") from None
    return definition(**arguments) if is_class else Function(partial(definition, **arguments))


def check_columns(objective: Objective, datasets: list[Dataset], in_validation: bool = False) -> None:
    """Refuse data that lacks a column which the objective needs, or that has one which it must not pass over."""
    kinds = [*BUILT_IN.values(), type(objective)]
    advice = {name: each for kind in kinds for name, each in kind.column_advice.items()}
    needed = (objective.for_validation() if in_validation else objective).columns
    for dataset in datasets:
        place = dataset.shards.location
        if dataset.index.columns and not dataset.use_mask:
            raise UserError(f"The columns of {place} belong to its targets. Leave apply_instruct_masks unset.")
        for name in needed:
            if name not in dataset.index.complete_columns:
                known = advice.get(name, ColumnAdvice(f"the column '{name}'", f"Pack with --keep {name}", ""))
                raise UserError(
                    f"The objective needs {known.holds} throughout, which {place} does not have. {known.to_get_it}."
                )
        if type(objective) not in BUILT_IN.values():
            continue  # A user's objective may read columns that it does not declare.
        unused = set(dataset.index.columns) - set(needed)
        for name in sorted(unused & advice.keys()):
            raise UserError(
                f"{place} holds {advice[name].holds}, and this objective would train on the bad ones too. "
                f"{advice[name].to_use_it}."
            )
        for name in sorted(unused):
            if rates_the_answer(name) and not needed:
                raise UserError(
                    f"{place} has the column '{name}', which this objective would pass over. Name one that reads it, "
                    f"as --objective my_module:my_loss, or pack without --keep {name}."
                )
