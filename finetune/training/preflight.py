"""Everything that a run would refuse before it needs its devices.

`train`, `submit`, `sweep` and `doctor` all come here.

Downloads and scans happen here too, so that no collective ever waits on them.
"""

import shutil
from dataclasses import dataclass
from typing import Any

from finetune.checkpoint import resume
from finetune.checkpoint.format import Checkpoint, list_checkpoints, named_checkpoint
from finetune.config.layout import resolve_layout
from finetune.config.recipe import Recipe
from finetune.console import size
from finetune.errors import UserError
from finetune.model.config import source_folder
from finetune.model.weights import SourceWeights, empty_model
from finetune.planning.job import Job, checked_tokenizer, prepare
from finetune.runs.folder import RunFolder


@dataclass(frozen=True)
class Checked:
    job: Job
    folder: RunFolder
    tokenizer: Any
    earlier: dict[str, Any]  # the record of the work that this run continues; empty for a new run


@dataclass(frozen=True)
class Start:
    """Where the weights of step 0 come from."""

    weights: SourceWeights | Checkpoint | None  # None: an earlier stage that has since been deleted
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


def check_start(checked: Checked) -> Start:
    """Fetch and check the starting weights, and the integrations that the run reports to."""
    from finetune.training.arguments import check_reporters  # imports the stock Trainer, which takes seconds

    job, recipe, earlier = checked.job, checked.job.recipe, checked.earlier
    check_reporters(recipe.report_to)
    weights: SourceWeights | Checkpoint
    if recipe.init_from_checkpoint:
        try:
            weights = named_checkpoint(recipe.init_from_checkpoint)
        except UserError:
            if not earlier:
                raise
            return Start(None, earlier["identity"])
        name = f"checkpoint {weights.manifest['checksum']}" + (
            " with its optimizer" if recipe.init_optimizer_state else ""
        )
    else:
        weights = SourceWeights(source_folder(recipe, weights=True))
        weights.check(empty_model(job.spec))
        name = weights.fingerprint()
    identity = resume.identity(job, name, resume.uses_first_rule(earlier))
    if earlier:
        resume.refuse_changes(earlier["path"], earlier["identity"], identity)
    return Start(weights, identity)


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
