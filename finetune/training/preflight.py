"""Everything that a run would refuse before it needs its devices.

`train`, `submit`, `sweep` and `doctor` all come here. Downloads and scans happen here too, so that no collective
ever waits on them.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.checkpoint import resume
from finetune.checkpoint.format import ASSETS, Checkpoint, list_checkpoints, named_checkpoint, readable
from finetune.checkpoint.model_files import model_damage
from finetune.checkpoint.saved import SavedModel, check_base
from finetune.config.files import read_yaml
from finetune.config.layout import resolve_layout
from finetune.config.recipe import Recipe
from finetune.console import size
from finetune.errors import UserError
from finetune.model import adapters
from finetune.model.config import source_folder
from finetune.model.source import Source
from finetune.model.weights import SourceWeights
from finetune.planning.job import Job, checked_tokenizer, prepare
from finetune.runs.folder import RunFolder
from finetune.storage import digest
from finetune.training.teacher import open_teacher
from finetune.training.untested import compare_with_stock


@dataclass(frozen=True)
class Checked:
    job: Job
    folder: RunFolder
    tokenizer: Any
    earlier: dict[str, Any]  # the record of the work that this run continues; empty for a new run
    parent: Checkpoint | None
    first_rule: bool  # whether its rows are grouped as in format version 1


@dataclass(frozen=True)
class Start:
    """Where the weights of step 0 come from. An earlier run's checkpoint overrides the source where it has them."""

    source: Source | None  # None if that checkpoint has all weights
    parent: Checkpoint | None  # also None once it has been deleted
    stored: SourceWeights | Path  # the files, or the checkpoint's assets, that say how to store the weights
    teacher: SavedModel | None
    identity: dict[str, Any]  # all that decides the run's steps


def check_run(recipe: Recipe, ranks: int, ranks_per_node: int) -> Checked:
    """Check the folder, the layout, the model's config, the data and the tokenizer. No weights are fetched."""
    if not recipe.output_dir:
        raise UserError("No output_dir is set. Give --output_dir a new folder for the run.")
    folder = RunFolder(recipe.output_dir)
    folder.check_ours()
    earlier = resume.earlier(recipe, folder)
    parent = _parent(recipe, folder, earlier)
    continued = earlier or (parent.manifest if parent and recipe.branch_from_checkpoint else {})
    layout = resolve_layout(recipe, ranks, ranks_per_node, resume.resumed_batch(recipe, continued))
    job = prepare(recipe, layout, first_rule := resume.uses_first_rule(continued))
    checked = Checked(job, folder, checked_tokenizer(job), earlier, parent, first_rule)
    if earlier:
        resume.refuse_another_run(folder, earlier)
        same = resume.identity(
            job, earlier["identity"]["starting weights"], first_rule, earlier["identity"].get("teacher")
        )
        resume.refuse_changes(earlier["path"], earlier["identity"], same)
    elif parent and recipe.branch_from_checkpoint:
        resume.check_branch(parent, resume.identity(job, "", first_rule, None))
    if parent and (parent.path / ASSETS / adapters.CONFIG).exists() != bool(job.spec.adapter):
        fix = "Export it, and give that as model_name_or_path" if job.spec.adapter else "Give the same lora settings"
        holds = "a whole model, and this run trains an adapter" if job.spec.adapter else "only an adapter"
        raise UserError(f"{parent.path} holds {holds}. {fix}.")
    if parent and recipe.init_from_checkpoint and not earlier:
        resume.check_same_adapter(parent, resume.identity(job, "", first_rule, None))
    return checked


def _parent(recipe: Recipe, folder: RunFolder, earlier: dict[str, Any]) -> Checkpoint | None:
    """The checkpoint that a stage or a branch starts from. Once the run has its own, that one may be gone."""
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
    if earlier and parent.path != Path(name).expanduser() and _began_with(folder, name):
        # The name is a run's, which stood for its newest checkpoint then. It may have trained on since.
        began = earlier["identity"]["starting weights"]
        saved = readable(list_checkpoints(parent.path.parent))
        return next((each for each in saved if each.manifest["checksum"] in began), None)
    return parent


def _began_with(folder: RunFolder, parent: str) -> bool:
    stored = read_yaml(folder.recipe_file) if folder.recipe_file.exists() else {}
    return parent in (stored.get("init_from_checkpoint"), stored.get("branch_from_checkpoint"))


def _checked_source(checked: Checked) -> Source:
    """The model's own files. An adapter of ours, wherever it comes from, must have been trained on them."""
    job, adapter = checked.job, checked.job.spec.adapter
    source = Source.checked(source_folder(job.recipe, weights=True), job.spec, job.recipe.seed)
    checkpoints = checked.parent and checked.parent.path, checked.earlier.get("path")
    homes = [path / ASSETS for path in checkpoints if path]
    if adapter and adapter.folder:
        homes.append(Path(adapter.folder))
    for home in homes:
        check_base(home, source)
    return source


def _stored_as(checked: Checked) -> SourceWeights | Path:
    home: Path = checked.parent.path if checked.parent else checked.earlier["path"]
    is_export = not (home / ASSETS).is_dir() and not model_damage(home)
    return Source.checked(home, checked.job.spec).base if is_export else home / ASSETS


def _starting_weights(checked: Checked, source: Source | None) -> str:
    """Their name in the run's identity."""
    recipe, parent = checked.job.recipe, checked.parent
    if source and not recipe.parent_checkpoint:
        return source.fingerprint()
    if not parent:
        return str(checked.earlier["identity"]["starting weights"])
    name = f"checkpoint {parent.manifest['checksum']}"
    if recipe.branch_from_checkpoint:
        return f"{name} as a branch"
    return f"{name} with its optimizer" if recipe.init_optimizer_state else name


def check_start(checked: Checked) -> Start:
    """Fetch and check the starting weights, the teacher's, and the integrations that the run reports to."""
    from finetune.training.arguments import check_reporters  # imports the stock Trainer, which takes seconds

    job, recipe, earlier = checked.job, checked.job.recipe, checked.earlier
    check_reporters(recipe.report_to)
    if not job.spec.is_tested:
        compare_with_stock(job.spec)
    source = _checked_source(checked) if job.spec.adapter or not recipe.parent_checkpoint else None
    teacher = open_teacher(job) if job.teacher else None
    weights = _starting_weights(checked, source)
    identity = resume.identity(job, weights, checked.first_rule, digest(teacher.fingerprint()) if teacher else None)
    if earlier:
        resume.refuse_changes(earlier["path"], earlier["identity"], identity)
    return Start(source, checked.parent, source.base if source else _stored_as(checked), teacher, identity)


def check_disk(job: Job, folder: RunFolder, first_step: int) -> str:
    """Refuse a run whose checkpoints and export would not fit. Returns a line that gives the figures."""
    place = next(path for path in (folder.path, *folder.path.absolute().parents) if path.exists())
    needed, free = job.disk_bytes(first_step, len(list_checkpoints(folder.path))), shutil.disk_usage(place).free
    figures = f"The run needs {size(needed)} in {folder.path}, which has {size(free)} free."
    if needed > free:
        raise UserError(
            f"{figures} A checkpoint takes {size(job.checkpoint_bytes())}. "
            "Lower save_total_limit, free some space, or choose another output_dir."
        )
    return figures
