"""Watches what a Python script decides beyond the recipe: the objective, the optimizer and the frozen weights.

A run records those choices, so that it cannot be resumed without them.
"""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from finetune.learner.learner import Learner
from finetune.learner.objectives.base import Objective
from finetune.models.build import body_of, layers_of
from finetune.models.families import family_of
from finetune.run.checkpoints import StoredWork
from finetune.run.identity import Identity, ScriptChoices, refuse_another_script
from finetune.run.run import Run
from finetune.support.errors import UserError
from finetune.support.files import digest
from finetune.support.secrets import redact

if TYPE_CHECKING:
    from finetune.run.trainer import Trainer

_OPTIMIZER_METHODS = (
    "create_optimizer", "create_scheduler", "create_optimizer_and_scheduler", "get_optimizer_cls_and_kwargs",
    "get_decay_parameter_names",
)  # fmt: skip
_ONLY_SPEED = ("params", "fused", "foreach", "capturable")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def _is_plain(value: Any) -> bool:
    return isinstance(value, bool | int | float | str) or (isinstance(value, tuple) and all(map(_is_plain, value)))


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """Return the values that count as settings, as JSON: numbers, words and tuples of those, under public names."""
    settings = {key: value for key, value in values.items() if _is_plain(value) and not key.startswith("_")}
    return dict(redact(json.loads(json.dumps(settings))))


def _describe_objective(objective: Objective | None) -> list[Any] | None:
    """Return the name of a script's objective and its settings, or None for the plain cross-entropy."""
    if objective is None or objective.is_plain:
        return None
    classes = [kind for kind in reversed(type(objective).__mro__) if kind is not Objective]
    attributes = {key: value for kind in classes for key, value in vars(kind).items()}
    return [type(objective).__name__, _plain(attributes | getattr(objective, "__dict__", {}))]


def frozen_names(parameters: dict[str, nn.Parameter]) -> list[str]:
    return [name for name, parameter in parameters.items() if not parameter.requires_grad]


class Script:
    """Watches what a script does with its Trainer, from the moment when the Trainer is built."""

    def __init__(self, learner: Learner, objective: Objective | None) -> None:
        self.guard = ModelGuard(learner)
        self._learner = learner
        self._objective = _describe_objective(objective)  # It is described now, before it can keep counts of its own.
        self._chosen: list[str] = []  # The weights that the script has frozen.
        self._left: list[str] | None = None  # The weights that were frozen when the last `train` ended.

    def checked_identity(self, trainer: "Trainer", run: Run, earlier: StoredWork | None) -> Identity:
        """Return the run's identity with the script's choices, and refuse to go on with another script's steps."""
        frozen = frozen_names(self._learner.trained_parameters)
        if frozen != self._left:  # Otherwise any change was made by callbacks, in an earlier `train`.
            self._chosen = frozen
        self.guard.check()
        identity = replace(run.identity, script=self._choices(trainer))
        if earlier:
            refuse_another_script(earlier.path, earlier.identity, identity)
        elif parent := run.start.continued:
            refuse_another_script(parent.path, parent.identity.as_branch(identity), identity)
        return identity

    def note_end(self) -> None:
        """Remember which weights are frozen now that `train` has ended."""
        self._left = frozen_names(self._learner.trained_parameters)

    def _choices(self, trainer: "Trainer") -> ScriptChoices:
        modules = {name: str(getattr(trainer, name).__module__) for name in _OPTIMIZER_METHODS}
        overridden = [name for name, module in modules.items() if not module.startswith("finetune.")]
        kind, options = trainer.optimizer_cls_and_kwargs or (None, {})
        frozen = self._chosen
        return ScriptChoices(
            objective=self._objective,
            frozen_weights=f"{len(frozen)}, from {frozen[0]} on ({digest(frozen)})" if frozen else None,
            optimizer=[getattr(kind, "__name__", type(kind).__name__), _plain(options)] if kind else None,
            optimizer_methods=overridden or None,
        )


def describe_groups(optimizer: Any, parameters: dict[str, nn.Parameter]) -> list[dict[str, Any]]:
    """Return a new optimizer's arguments for each group of parameters, with a digest of the names in the group."""
    names = {parameter: name for name, parameter in parameters.items()}
    descriptions = []
    for group in optimizer.param_groups:
        arguments = {key: value for key, value in group.items() if key not in _ONLY_SPEED}
        arguments["lr"] = group.get("initial_lr", group["lr"])  # A scheduler may have changed `lr` already.
        members = sorted(names.get(parameter, "") for parameter in group["params"])
        descriptions.append(_plain(arguments) | {"parameters": digest(members)})
    return descriptions


def refuse_other_groups(where: Path, old: list[dict[str, Any]], new: list[dict[str, Any]]) -> None:
    """Refuse to resume with other optimizer arguments than the checkpoint at `where` was trained with.

    A key that only one side has comes from another version of torch, and is ignored.
    """
    changes = [f"{len(old)} groups of parameters, and now {len(new)}"] if len(old) != len(new) else []
    for was, now in zip(old, new, strict=False):
        changes += [f"{key} {was[key]}, and now {now[key]}" for key in was if now.get(key, was[key]) != was[key]]
    if changes:
        raise UserError(
            f"{where} was trained with other optimizer arguments: {changes[0]}. Restore them to resume, or go on in a "
            "new output_dir with branch_from_checkpoint."
        )


class ModelGuard:
    """Refuses changes to `trainer.model` that a step would silently pass over."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        model = learner.model
        # The layers' halves and the chunked loss use these modules' weights, but never call the modules.
        parts = "self_attn|linear_attn|conv1d"
        if family_of(model.config.model_type).written_out:
            parts += "|rotary_emb|mlp|block_sparse_moe|experts"
        whole = {model, body_of(model), model.get_output_embeddings(), *layers_of(model)}
        whole |= {layer.mlp for layer in layers_of(model) if hasattr(layer, "linear_attn")}
        # The hooks that these modules have now are FSDP's and this package's, and are allowed.
        self.passed_over = {
            name or "the model": (module, self._hooks(module))
            for name, module in model.named_modules()
            if module in whole or re.search(rf"\.({parts})$", name)
        }

    @staticmethod
    def _hooks(module: nn.Module) -> set[int]:
        return {key for kind in _HOOKS for key in getattr(module, kind)}

    def check_hooks(self) -> None:
        """Refuse a new hook on a module that training never calls."""
        for name, (module, ours) in self.passed_over.items():
            if self._hooks(module) - ours:
                raise UserError(
                    f"There is a hook on {name}, which training never calls as a whole. Hook a linear map, a norm or "
                    "the embedding, or change the loss with an Objective."
                )

    def check(self) -> None:
        """Refuse hooks that would never run, and unfrozen weights that would never train."""
        self.check_hooks()
        trained = self._learner.trained_parameters
        for name, parameter in self._learner.model.named_parameters():
            if parameter.requires_grad and name not in trained:
                raise UserError(
                    f"{name} was unfrozen, but beside an adapter it would not be trained or saved. "
                    "Name its module in lora_modules_to_save."
                )
