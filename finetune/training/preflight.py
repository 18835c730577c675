"""Everything that a run would refuse before it needs its devices.

`train`, `submit`, `sweep` and `doctor` all come here. Downloads and scans happen here too, so that no collective
ever waits on them.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.checkpoint import resume
from finetune.checkpoint.format import ASSETS, Checkpoint, list_checkpoints, named_checkpoint
from finetune.checkpoint.model_files import model_damage
from finetune.checkpoint.saved import check_base
from finetune.config.layout import resolve_layout
from finetune.config.recipe import Recipe
from finetune.console import size
from finetune.errors import UserError
from finetune.model import adapters
from finetune.model.config import source_folder
from finetune.model.families import FAMILIES
from finetune.model.source import Source
from finetune.model.weights import SourceWeights
from finetune.planning.job import Job, checked_tokenizer, prepare
from finetune.runs.folder import RunFolder
from finetune.training.untested import compare_with_stock


@dataclass(frozen=True)
class Checked:
    job: Job
    folder: RunFolder
    tokenizer: Any
    earlier: dict[str, Any]  # the record of the work that this run continues; empty for a new run


@dataclass(frozen=True)
class Start:
    """Where the weights of step 0 come from. An earlier run's checkpoint overrides the source where it has them."""

    source: Source | None  # None if that checkpoint has all weights
    parent: Checkpoint | None  # also None once it has been deleted
    stored: SourceWeights | Path  # the files, or the checkpoint's assets, that say how to store the weights
    identity: dict[str, Any]  # all that decides the run's steps


def check_run(recipe: Recipe, ranks: int, ranks_per_node: int) -> Checked:
    """Check the folder, the layout, the model's config, the data and the tokenizer. No weights are fetched."""
    if not recipe.output_dir:
        raise UserError("No output_dir is set. Give --output_dir a new folder for the run.")
    folder = RunFolder(recipe.output_dir)
    folder.check_ours()
    earlier = resume.earlier(recipe, folder)
    layout = resolve_layout(recipe, ranks, ranks_per_node, resume.resumed_batch(recipe, earlier))
    job = prepare(recipe, layout, first_rule := resume.uses_first_rule(earlier))
    tokenizer = checked_tokenizer(job)
    if earlier:
        resume.refuse_another_run(folder, earlier)
        same_weights = earlier["identity"]["starting weights"]
        resume.refuse_changes(earlier["path"], earlier["identity"], resume.identity(job, same_weights, first_rule))
    return Checked(job, folder, tokenizer, earlier)


def _parent(checked: Checked) -> Checkpoint | None:
    """The checkpoint that a new stage starts from. Once the run has its own, that one may be gone."""
    job, name = checked.job, checked.job.recipe.init_from_checkpoint
    try:
        parent = named_checkpoint(name) if name else None
    except UserError:
        if not checked.earlier:
            raise
        return None
    if parent and (parent.path / ASSETS / adapters.CONFIG).exists() != bool(job.spec.adapter):
        fix = "Export it, and give that as model_name_or_path" if job.spec.adapter else "Give the same lora settings"
        holds = "a whole model, and this run trains an adapter" if job.spec.adapter else "only an adapter"
        raise UserError(f"{parent.path} holds {holds}. {fix}.")
    return parent


def _stored_as(checked: Checked, parent: Checkpoint | None) -> SourceWeights | Path:
    home: Path = parent.path if parent else checked.earlier["path"]
    is_export = not (home / ASSETS).is_dir() and not model_damage(home)
    return Source.checked(home, checked.job.spec).base if is_export else home / ASSETS


def check_start(checked: Checked) -> Start:
    """Fetch and check the starting weights, and the integrations that the run reports to."""
    from finetune.training.arguments import check_reporters  # imports the stock Trainer, which takes seconds

    job, recipe, earlier = checked.job, checked.job.recipe, checked.earlier
    check_reporters(recipe.report_to)
    if job.spec.text["model_type"] not in FAMILIES:
        compare_with_stock(job.spec)
    parent, source, has_parent = _parent(checked), None, bool(recipe.init_from_checkpoint)
    if job.spec.adapter or not has_parent:
        source = Source.checked(source_folder(recipe, weights=True), job.spec, recipe.seed)
        homes = [record / ASSETS for record in (parent and parent.path, earlier.get("path")) if record]
        for home in (
            *homes,
            *([Path(job.spec.adapter.folder)] if job.spec.adapter and job.spec.adapter.folder else []),
        ):
            check_base(home, source)
    if parent:
        name = f"checkpoint {parent.manifest['checksum']}" + (
            " with its optimizer" if recipe.init_optimizer_state else ""
        )
    else:
        name = source.fingerprint() if source and not has_parent else earlier["identity"]["starting weights"]
    identity = resume.identity(job, name, resume.uses_first_rule(earlier))
    if earlier:
        resume.refuse_changes(earlier["path"], earlier["identity"], identity)
    return Start(source, parent, source.base if source else _stored_as(checked, parent), identity)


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
