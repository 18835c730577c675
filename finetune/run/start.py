"""Where a run starts: from a model, as a new stage from a checkpoint's weights, or as a branch of another run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from finetune.config.recipe import Recipe
from finetune.models.checkpoint.format import Checkpoint, checkpoint_in, list_checkpoints, named_checkpoint, readable
from finetune.run.checkpoints import StoredWork, stored_work
from finetune.run.folder import RunFolder
from finetune.run.identity import KeptRules, WeightNames
from finetune.support.errors import UserError
from finetune.support.run_metadata import holds_run


@dataclass(frozen=True)
class Start:
    kind: Literal["model", "stage", "branch"] = "model"
    parent: Checkpoint | None = None  # Of a stage or a branch. Once the run has saved, its parent may have gone.
    earlier: StoredWork | None = None  # The run's own work so far.

    @property
    def continued(self) -> StoredWork | None:
        """The work whose steps go on: the run's own, or else that of a branch's parent."""
        if self.earlier or not (self.parent and self.kind == "branch"):
            return self.earlier
        return StoredWork.of(self.parent)

    @property
    def kept(self) -> KeptRules:
        return self.continued.identity.kept if self.continued else KeptRules()

    @property
    def has_lost_its_parent(self) -> bool:
        return self.kind != "model" and not self.parent


def find_start(recipe: Recipe, folder: RunFolder | None) -> Start:
    """A plan may have no `folder`."""
    earlier = stored_work(recipe, folder) if folder else None
    name = recipe.parent_checkpoint
    if not name and _model_is_a_checkpoint(recipe, earlier):
        name = recipe.model_name_or_path
    if not name:
        return Start("model", None, earlier)
    parent = _find_parent(name, folder, earlier)
    if parent and folder and recipe.branch_from_checkpoint and parent.path.parent.resolve() == folder.path.resolve():
        raise UserError(
            f"A branch needs a folder of its own, and {recipe.output_dir} is its parent's. Change output_dir."
        )
    return Start("branch" if recipe.branch_from_checkpoint else "stage", parent, earlier)


def _model_is_a_checkpoint(recipe: Recipe, earlier: StoredWork | None) -> bool:
    """A run's name meant a checkpoint if that run had not finished at the first start, even if it has since."""
    path = Path(recipe.model_name_or_path).expanduser()
    if earlier and earlier.identity.weights and earlier.identity.weights.start_is_a_checkpoint:
        return not path.exists() or holds_run(path) or bool(checkpoint_in(path))
    return bool(recipe.model_name_or_path and checkpoint_in(path))


def _find_parent(name: str, folder: RunFolder | None, earlier: StoredWork | None) -> Checkpoint | None:
    try:
        newest = named_checkpoint(name)
    except UserError:
        if not earlier:
            raise
        return None
    first_weights = _first_weights(name, folder, earlier) if folder else None
    if newest.path == Path(name).expanduser() or not first_weights:
        return newest
    # The name is a run's. It stood for that run's newest checkpoint at the first start, and there may be newer ones.
    for checkpoint in readable(list_checkpoints(newest.path.parent)):
        if checkpoint.checksum in first_weights:
            return checkpoint
    if folder and not earlier:
        raise UserError(
            f"{folder.path} began from a checkpoint of {name} that has since been deleted, and has saved none of its "
            f"own. To start again from another, name it, as in {newest.path}."
        )
    return None


def _first_weights(name: str, folder: RunFolder, earlier: StoredWork | None) -> str | None:
    """Return the name of the first attempt's starting weights, if its recipe named the same parent."""
    stored = folder.settings()
    if name not in map(stored.get, ("init_from_checkpoint", "branch_from_checkpoint", "model_name_or_path")):
        return None
    weights = earlier.identity.weights if earlier else WeightNames.from_stored(folder.metadata().get("identity", {}))
    return weights.start if weights else None
