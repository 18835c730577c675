"""What a Python script decides beyond the recipe. A run records it, so that it cannot be resumed without it."""

import json
import re
from dataclasses import replace
from typing import Any

from torch import nn

from finetune.config.rules import RULES
from finetune.learner.objectives.base import Objective
from finetune.models.build import body_of, layers_of
from finetune.models.families import family_of
from finetune.models.identity import SCRIPT
from finetune.run import identity, resuming
from finetune.run.assembly import Run
from finetune.support.errors import UserError
from finetune.support.files import digest
from finetune.support.secrets import redact

_OPTIMIZER_METHODS = (
    "create_optimizer", "create_scheduler", "create_optimizer_and_scheduler", "get_optimizer_cls_and_kwargs",
    "get_decay_parameter_names",
)  # fmt: skip
_ONLY_SPEED = ("params", "fused", "foreach", "capturable")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def _is_plain(value: Any) -> bool:
    return isinstance(value, bool | int | float | str) or (isinstance(value, tuple) and all(map(_is_plain, value)))


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """The settings among them: public numbers, words, and tuples of those."""
    settings = {key: value for key, value in values.items() if _is_plain(value) and not key.startswith("_")}
    return dict(redact(json.loads(json.dumps(settings))))


def _describe_objective(objective: Objective | None) -> dict[str, Any]:
    if objective is None or objective.is_plain:
        return {}
    of_classes = {
        key: x for kind in type(objective).__mro__[::-1] if kind is not Objective for key, x in vars(kind).items()
    }
    return {f"{SCRIPT}objective": [type(objective).__name__, _plain(of_classes | getattr(objective, "__dict__", {}))]}


def frozen_names(parameters: dict[str, nn.Parameter]) -> list[str]:
    return [name for name, parameter in parameters.items() if not parameter.requires_grad]


def _describe_choices(trainer: Any, frozen: list[str]) -> dict[str, Any]:
    """Those that differ from what the command line would do."""
    homes = {name: getattr(trainer, name).__module__ for name in _OPTIMIZER_METHODS}
    kind, options = trainer.optimizer_cls_and_kwargs or (None, {})
    found = {
        "methods": [name for name, module in homes.items() if not str(module).startswith("finetune.")],
        "optimizer": kind and [getattr(kind, "__name__", type(kind).__name__), _plain(options)],
        "frozen weights": frozen and f"{len(frozen)}, from {frozen[0]} on ({digest(frozen)})",
    }
    return {SCRIPT + key: value for key, value in found.items() if value}


def describe_groups(optimizer: Any, parameters: dict[str, nn.Parameter]) -> list[dict[str, Any]]:
    """A new optimizer's arguments, for each group of parameters."""
    names = {parameter: name for name, parameter in parameters.items()}
    return [
        _plain(
            {key: x for key, x in group.items() if key not in _ONLY_SPEED}
            | {"lr": group.get("initial_lr", group["lr"])}
        )
        | {"parameters": digest(sorted(names.get(parameter, "") for parameter in group["params"]))}
        for group in optimizer.param_groups
    ]


def refuse_other_groups(where: Any, old: list[dict[str, Any]], new: list[dict[str, Any]]) -> None:
    """Keys that only one side has come from another version of torch."""
    changes = [f"{len(old)} groups of parameters, and now {len(new)}"] if len(old) != len(new) else []
    for was, now in zip(old, new, strict=False):
        changes += [f"{key} {was[key]}, and now {now[key]}" for key in was if now.get(key, was[key]) != was[key]]
    if changes:
        raise UserError(
            f"{where} was trained with other optimizer arguments: {changes[0]}. Restore them to resume, or go on in a "
            "new output_dir with branch_from_checkpoint."
        )


class Script:
    def __init__(self, run: Run, objective: Objective | None) -> None:
        self.run, self.guard = run, ModelGuard(run.engine.model)
        self._objective = _describe_objective(objective)  # now, before it can keep counts of its own
        self._chosen: list[str] = []  # the frozen weights, as the script chose them
        self._left: list[str] | None = None  # and as the last `train` left them

    def record(self, trainer: Any) -> None:
        """Add its choices to the run's identity, and refuse to go on with another script's steps."""
        run, origin = self.run, self.run.start.origin
        if (frozen := frozen_names(run.engine.own_parameters)) != self._left:  # or else callbacks made any change
            self._chosen = frozen
        self.guard.check(dict(run.engine.model.named_parameters()), run.engine.own_parameters)
        if origin.rules < RULES:
            return
        described = {key: x for key, x in run.start.identity.items() if not key.startswith(SCRIPT)}
        described |= self._objective | _describe_choices(trainer, self._chosen)
        if record := run.world.first(lambda: resuming.earlier(run.job.recipe, run.folder)):
            identity.refuse_another_script(record["path"], record["identity"], described)
        elif origin.branch:
            identity.refuse_another_script(origin.branch.path, origin.branch.manifest["identity"], described, True)
        run.start = replace(run.start, identity=described)

    def note_end(self) -> None:
        self._left = frozen_names(self.run.engine.own_parameters)


class ModelGuard:
    """Refuses changes to `trainer.model` that a step would silently pass over."""

    def __init__(self, model: Any) -> None:
        """The layers' halves and the chunked loss use these modules' weights, but never call the modules."""
        parts = "self_attn|linear_attn|conv1d"
        if family_of(model.config.model_type).written_out:
            parts += "|rotary_emb|mlp|block_sparse_moe|experts"
        whole = {model, body_of(model), model.get_output_embeddings(), *layers_of(model)}
        whole |= {layer.mlp for layer in layers_of(model) if hasattr(layer, "linear_attn")}
        self.passed_over = {
            name or "the model": (module, self._hooks(module))  # those of FSDP and our own
            for name, module in model.named_modules()
            if module in whole or re.search(rf"\.({parts})$", name)
        }

    @staticmethod
    def _hooks(module: nn.Module) -> set[int]:
        return {key for kind in _HOOKS for key in getattr(module, kind)}

    def check(self, parameters: dict[str, nn.Parameter], own: dict[str, nn.Parameter]) -> None:
        for name, (module, ours) in self.passed_over.items():
            if self._hooks(module) - ours:
                raise UserError(
                    f"There is a hook on {name}, which training never calls as a whole. Hook a linear map, a norm or "
                    "the embedding, or change the loss with an Objective."
                )
        for name, parameter in parameters.items():
            if parameter.requires_grad and name not in own:
                raise UserError(
                    f"{name} was unfrozen, but beside an adapter it would not be trained or saved. "
                    "Name its module in lora_modules_to_save."
                )
