"""Everything that a run would refuse before it needs its devices.

`train`, `submit`, `sweep` and `doctor` all come here. Downloads and scans happen here too, so that no collective
ever waits on them.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.config.layout import resolve_layout
from finetune.config.recipe import Recipe
from finetune.learner.comparison import check_training
from finetune.learner.objectives.base import Objective
from finetune.models import adapter as adapters
from finetune.models.checkpoint.format import ASSETS, list_checkpoints
from finetune.models.config import source_folder
from finetune.models.export.files import model_damage
from finetune.models.model import check_base_of
from finetune.models.weight_files import SourceWeights, has_weights
from finetune.models.weights import Source
from finetune.run import identity, resuming
from finetune.run.folder import RunFolder
from finetune.run.run import Job, build_job, checked_tokenizer, prepare
from finetune.run.samples import sample_records
from finetune.run.second import Second, open_second
from finetune.run.start import Origin, find_origin
from finetune.run.tokens import untrained_markers, with_tables_trained
from finetune.support.console import size
from finetune.support.errors import UserError
from finetune.support.files import digest


@dataclass(frozen=True)
class Checked:
    job: Job
    folder: RunFolder
    tokenizer: Any
    origin: Origin


@dataclass(frozen=True)
class Start:
    """Where the weights of step 0 come from. An earlier run's checkpoint overrides the source where it has them."""

    source: Source | None  # None if that checkpoint has all weights
    origin: Origin
    stored: SourceWeights | Path  # the files, or the checkpoint's assets, that say how to store the weights
    second: Second | None  # the objective's second model
    identity: dict[str, Any]  # all that decides the run's steps


def _for_untrained_markers(job: Job, origin: Origin) -> Job:
    """A new LoRA also trains the embedding and the head where the data's turn markers need that to end an answer."""
    recipe, record = job.recipe, origin.earlier or (origin.parent and origin.parent.manifest)
    if not recipe.lora_r or job.spec.marker or recipe.lora_modules_to_save:
        return job
    if record:  # it was decided at the first start
        needed = "adapter modules_to_save" in record["identity"]
    elif has_weights(folder := source_folder(recipe)):
        weights = Source.checked(folder, job.spec).base
        needed = bool(untrained_markers(job.spec, job.train, source_folder(recipe, recipe.tokenizer_name), weights))
    else:
        needed = False
    return (
        build_job(recipe, job.layout, with_tables_trained(job.spec), job.train, job.validation, job.objective)
        if needed
        else job
    )


def check_run(recipe: Recipe, ranks: int, ranks_per_node: int, objective: Objective | None = None) -> Checked:
    """Check the folder, the layout, the model's config, the data and the tokenizer. No weights are fetched."""
    if not recipe.output_dir:
        raise UserError("No output_dir is set. Give --output_dir a new folder for the run.")
    folder = RunFolder(recipe.output_dir)
    folder.check_ours()
    origin = find_origin(recipe, folder)
    layout = resolve_layout(recipe, ranks, ranks_per_node, resuming.resumed_batch(recipe, origin.continued))
    job = prepare(recipe, layout, origin.config, objective, origin.rules)
    if (tokenizer := checked_tokenizer(job)) is not None:
        job = _for_untrained_markers(job, origin)
    origin.check(job, folder)
    sample_records(recipe)
    return Checked(job, folder, tokenizer, origin)


def _checked_source(checked: Checked) -> Source:
    """The model's own files. An adapter of ours, wherever it comes from, must have been trained on them."""
    job, adapter = checked.job, checked.job.spec.adapter
    source = Source.checked(source_folder(job.recipe, weights=True), job.spec, job.recipe.seed, job.recipe.cache_dir)
    checkpoints = checked.origin.parent and checked.origin.parent.path, checked.origin.earlier.get("path")
    homes = [adapters.adapter_folder(path) or path / ASSETS for path in checkpoints if path]
    if adapter and adapter.folder:
        homes.append(Path(adapter.folder))
    for home in homes:
        check_base_of(home, source.base)
    return source


def _stored_as(checked: Checked) -> SourceWeights | Path:
    home: Path = checked.origin.parent.path if checked.origin.parent else checked.origin.earlier["path"]
    is_export = not (home / ASSETS).is_dir() and not model_damage(home)
    return Source.checked(home, checked.job.spec).base if is_export else home / ASSETS


def check_start(checked: Checked) -> Start:
    """Fetch and check the starting weights, the second model's, and the integrations that the run reports to."""
    from finetune.run.arguments import check_reporters  # imports the stock Trainer, which takes seconds

    job, recipe, earlier = checked.job, checked.job.recipe, checked.origin.earlier
    check_reporters(recipe.report_to)
    if not job.spec.is_tested:
        check_training(job.spec)
    source = _checked_source(checked) if job.spec.adapter or not recipe.parent_checkpoint else None
    names = {identity.WEIGHTS: checked.origin.name_of_weights(recipe, source)}
    if second := open_second(job, checked.origin, names[identity.WEIGHTS]):
        names[second.model.role] = digest(second.fingerprint)
    described = identity.describe(job, checked.origin.rules, names)
    if earlier:
        identity.refuse_changes(earlier["path"], earlier["identity"], described)
    return Start(source, checked.origin, source.base if source else _stored_as(checked), second, described)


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
