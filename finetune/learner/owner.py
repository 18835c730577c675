"""Whose save a folder holds. A save replaces only an earlier one of the same Learner, or of the same run."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from finetune.config.recipe import Recipe
from finetune.models.checkpoint.format import MANIFEST, Checkpoint, readable
from finetune.models.export.files import Provenance, export_owners
from finetune.models.model import Model
from finetune.models.opening import open_model
from finetune.support.errors import UserError
from finetune.support.files import digest
from finetune.support.folders import contents
from finetune.support.run_metadata import holds_run
from finetune.support.secrets import redact

_A_LEARNER = "a Learner"  # Every Learner's name begins so. Some stored saves have only this for a name.
_DECISIVE = ("seed", "learning_rate", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay", "max_grad_norm")


def refuse_foreign_folder(folder: Path, inputs: Iterable[Path], owners: Collection[str | None]) -> None:
    """Refuse to export over a run, a checkpoint, one of the model's own `inputs`, or an export of other `owners`."""
    if holds_run(folder):
        holds = "another run, whose model"
    elif folder.resolve() in [path.resolve() for path in inputs]:
        holds = "a model that this one is made from, which"
    elif export_owners(folder) - set(owners):
        holds = "the export of another run or Learner, which"
    elif readable([folder]):
        holds = "a checkpoint, which"
    else:
        return
    raise UserError(f"{folder} holds {holds} would be replaced. Choose another folder.")


class Owner:
    """A Learner's name on its saves.

    Two Learners have the same name if they began from the same model with the same settings, as when a script is run
    again. A Learner that loads a state takes over the name on that state.
    """

    def __init__(self, start: Model, recipe: Recipe) -> None:
        self._start = start
        self._recipe = recipe
        self._adopted: list[str] = []

    @cached_property
    def _own_name(self) -> str:
        settings = [getattr(self._recipe, key) for key in _DECISIVE]
        return f"{_A_LEARNER} {digest([self._start.fingerprint, settings])}"

    @property
    def _names(self) -> list[str]:
        """All the names whose saves this Learner may replace."""
        return [self._own_name, *self._adopted]

    def adopt(self, state: Checkpoint) -> None:
        name = Provenance.of(state).owner or ""
        if name.startswith(_A_LEARNER):
            self._adopted.append(name)

    def provenance(self, step: int) -> Provenance:
        name = next(name for name in reversed(self._names) if name != _A_LEARNER)
        summary = {"base model": self._recipe.model_name_or_path, "config overrides": self._start.overrides or None}
        return Provenance(name, step, redact(summary))

    def check_model_folder(self, folder: Path) -> None:
        refuse_foreign_folder(folder, self._start.folders, self._names)

    def replaceable_state(self, folder: Path) -> set[Path]:
        """Return the files of this Learner's earlier state in a folder, and refuse one that holds anything else."""
        ours: set[Path] = set()
        for state in readable([folder]):
            if Provenance.of(state).owner not in self._names:
                raise UserError(
                    f"{folder} holds a checkpoint of another run or Learner, which would be replaced. "
                    "Choose another folder, or go on from it with load_state."
                )
            ours = {folder / name for name in (MANIFEST, *state.manifest["files"])}
        if foreign := [path for path in contents(folder) - ours if not path.is_dir()]:
            raise UserError(
                f"{folder} holds {min(foreign).name}, which save_state did not write. Choose another folder."
            )
        return ours


def model_of_state(model: Model, state: Checkpoint) -> Model:
    """Return the model that a state holds. An adapter's state lacks the base model, so `model` supplies that."""
    stored = open_model(state, base=model.base_folder if model.spec.adapter else None)
    return replace(
        model.at(state),
        base=model.base if model.spec.adapter else None,
        tokenizer_folder=stored.tokenizer_folder,
        given_template=None,
        generation=stored.generation,
        trained_stop_ids=(),
    )
