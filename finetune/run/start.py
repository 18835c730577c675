"""Where a run starts: fresh, resumed, as a branch or as a new stage, and what it takes over from there."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.config.files import read_yaml
from finetune.config.recipe import Recipe
from finetune.config.rules import RULES
from finetune.models.adapter import CONFIG, adapter_folder
from finetune.models.checkpoint.format import ASSETS, Checkpoint, list_checkpoints, named_checkpoint, readable
from finetune.models.export.files import holds_model
from finetune.models.identity import config_in
from finetune.models.weights import Source
from finetune.run import identity, resuming
from finetune.run.folder import RunFolder
from finetune.run.run import Job
from finetune.support.errors import UserError
from finetune.support.hub import fetch


@dataclass(frozen=True)
class Origin:
    earlier: dict[str, Any]  # the record of the run's own work so far: `identity`, `batch_flags`, `path`. Or empty
    parent: Checkpoint | None  # of a stage or a branch. Once the run has a checkpoint of its own, it may be gone
    continued: dict[str, Any]  # the record whose steps go on: `earlier`, or else that of a branch's parent
    # A stage, a branch or a continued adapter keeps the config, template and stop ids that it began with.
    config: dict[str, Any] | None
    files: Path | None

    @property
    def rules(self) -> int:
        return identity.rules_of(self.continued["identity"]) if self.continued else RULES

    @property
    def branch(self) -> Checkpoint | None:
        """The parent whose steps the run goes on with, until it has a checkpoint of its own."""
        return self.parent if self.continued and not self.earlier else None

    def name_of_weights(self, recipe: Recipe, source: Source | None) -> str:
        """That of step 0, in the run's identity."""
        if source and not recipe.parent_checkpoint:
            return source.fingerprint(sampled=self.rules < RULES)
        if not self.parent:
            return str(self.earlier["identity"][identity.WEIGHTS])
        name = f"checkpoint {self.parent.manifest['checksum']}"
        if recipe.branch_from_checkpoint:
            return f"{name} as a branch"
        return f"{name} with its optimizer" if recipe.init_optimizer_state else name

    def check(self, job: Job, folder: RunFolder) -> None:
        """Refuse a job that cannot start here. Weights are not compared yet, since they may not have been fetched."""
        parent, described = self.parent, identity.describe(job, self.rules, self.continued.get("identity", {}))
        if self.earlier:
            resuming.refuse_another_run(folder, self.earlier)
            identity.refuse_changes(self.earlier["path"], self.earlier["identity"], described)
        elif self.branch:
            identity.check_branch(self.branch, described)
        if parent and (parent.path / ASSETS / CONFIG).exists() != bool(job.spec.adapter):
            fix = (
                "Export it, and give that as model_name_or_path" if job.spec.adapter else "Give the same lora settings"
            )
            holds = "a whole model, and this run trains an adapter" if job.spec.adapter else "only an adapter"
            raise UserError(f"{parent.path} holds {holds}. {fix}.")
        if parent and not self.continued:
            identity.check_same_adapter(parent, described)


def _first_named(recipe: Recipe, folder: RunFolder, earlier: dict[str, Any]) -> str | None:
    """The starting weights of the first attempt, if that had the same parent in its recipe."""
    stored = read_yaml(folder.recipe_file) if folder.recipe_file.exists() else {}
    same = recipe.parent_checkpoint in (stored.get("init_from_checkpoint"), stored.get("branch_from_checkpoint"))
    record = earlier or folder.metadata()
    return str(record["identity"]["starting weights"]) if same and record else None


def _parent(recipe: Recipe, folder: RunFolder, earlier: dict[str, Any]) -> Checkpoint | None:
    if not (name := recipe.parent_checkpoint):
        return None
    try:
        parent = named_checkpoint(name)
    except UserError:
        if not earlier:
            raise
        return None
    if recipe.branch_from_checkpoint and parent.path.parent.resolve() == folder.path.resolve():
        raise UserError(
            f"A branch needs a folder of its own, and {recipe.output_dir} is its parent's. Change output_dir."
        )
    if parent.path == Path(name).expanduser() or not (began := _first_named(recipe, folder, earlier)):
        return parent
    # The name is a run's, which stood for its newest checkpoint then. It may have trained on since.
    first = [each for each in readable(list_checkpoints(parent.path.parent)) if each.manifest["checksum"] in began]
    if not first and not earlier:
        raise UserError(
            f"{folder.path} began from a checkpoint of {name} that has since been deleted, and has saved none of its "
            f"own. To start again from another, name it, as in {parent.path}."
        )
    return next(iter(first), None)


def _files_of(path: Path) -> Path:
    """Where a checkpoint or a finished run has its template and generation settings."""
    return path / ASSETS if (path / ASSETS).is_dir() else adapter_folder(path) or path


def find_origin(recipe: Recipe, folder: RunFolder) -> Origin:
    earlier = resuming.earlier(recipe, folder)
    if not earlier and not folder.metadata() and not list_checkpoints(folder.path) and holds_model(folder.path):
        raise UserError(
            f"{folder.path} holds a trained model, with no checkpoint or metadata.json to say how it was made. "
            "Choose a new output_dir, so that it is not overwritten."
        )
    parent = _parent(recipe, folder, earlier)
    continued = earlier or (parent.manifest if parent and recipe.branch_from_checkpoint else {})
    if continued and "steps" not in continued["identity"]:
        raise UserError(
            "That checkpoint is a Learner's, and has no place in any data. Give it as init_from_checkpoint."
        )
    config = files = None
    if recipe.parent_checkpoint or recipe.init_from_adapter:
        if record := earlier or (parent and parent.manifest | {"path": parent.path}):
            config, files = config_in(record["identity"]), _files_of(record["path"])
        else:
            files = adapter_folder(fetch(recipe.init_from_adapter or ""))
    return Origin(earlier, parent, continued, config, files)
