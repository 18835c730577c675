"""The model that a run leaves."""

from functools import partial
from pathlib import Path

import torch

from finetune.models.checkpoint.format import checkpoint_path
from finetune.models.export.files import model_damage
from finetune.models.export.tensors import stored_checkpoint, surviving_update
from finetune.models.export.writing import write_export
from finetune.models.weights import Source
from finetune.run.assembly import Run
from finetune.run.records import describe_weights
from finetune.run.resuming import advice_after_divergence
from finetune.run.weights import exported_checkpoint, starting_value
from finetune.support.console import command, log
from finetune.support.errors import RunError, UserError


def check_finite(run: Run, step: int) -> None:
    if not run.engine.weights_are_finite():
        advice = advice_after_divergence(run.folder.path, run.job.recipe)
        raise RunError(f"The weights after step {step} are not finite, so they were not saved.\n{advice}")


def export_model(run: Run, folder: Path, step: int) -> None:
    check_finite(run, step)
    run.learner.exporter.write(folder, describe_weights(run, step))


def mend_export(run: Run) -> bool:
    """Export a finished run again if its model is gone or cut short. Returns whether it was."""
    if not (problem := model_damage(run.folder.path)):
        return False
    if not (checkpoint := exported_checkpoint(run)):
        raise UserError(
            f"The run in {run.folder.path} is finished, but its model is damaged ({problem}), and its last checkpoint "
            "is gone too. Restore either from a backup, or train again with a new output_dir."
        )
    log.warning(f"The run's model is damaged ({problem}), so it is exported again from {checkpoint.path}.")
    recipe = run.job.recipe
    stored = stored_checkpoint(checkpoint, recipe.export_dtype, recipe.export_rounding)
    write_export(
        stored, run.folder.path, checkpoint.manifest, run.folder.path, run.learner.exporter.base, recipe.cache_dir
    )
    return True


def finish_run(run: Run, step: int, exported_step: int) -> None:
    """Export the model, measure what rounding left of the update, and mark the run finished."""
    world, folder = run.world, run.folder
    start = run.start.origin.parent if run.job.recipe.parent_checkpoint else run.start.source
    export_model(run, folder.path, exported_step)
    rounding, left = run.learner.exporter.rounding, {}
    start_exists = isinstance(start, Source) or bool(start and start.path.is_dir())
    if rounding.dtype != torch.float32 and all(world.gather(start_exists)) and start:
        left = surviving_update(run.engine.own_parameters, partial(starting_value, start), rounding, world)
    if left and not rounding.stochastic and left["error"] > 0.25:
        checkpoint = checkpoint_path(folder.path, exported_step)
        again = command(
            "export", checkpoint, "--export_rounding", "stochastic", "--output_dir", folder.path / "stochastic"
        )
        log.warning(
            f"Rounding to {str(rounding.dtype).removeprefix('torch.')} kept {left['along']:.0%} of the update that "
            f"training made, with an error of {left['error']:.0%} of its size. export_rounding stochastic keeps it"
            + (f": {again}" if checkpoint.is_dir() else ".")
        )
    world.first(
        lambda: folder.update(state="finished", step=step, exported_step=exported_step, exported_update=left or None)
    )
    log.info(f"Finished. The model is in {folder.path}")
