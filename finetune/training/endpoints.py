"""A run's two ends: the weights that it starts from, and the model that it leaves."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from finetune.checkpoint import resume
from finetune.checkpoint.export import export_checkpoint, export_live, read_weight, rounding_of, surviving_update
from finetune.checkpoint.format import Checkpoint, checkpoint_path, named_checkpoint
from finetune.checkpoint.model_files import model_damage
from finetune.checkpoint.saved import open_saved
from finetune.checkpoint.state import TrainState
from finetune.console import command, log
from finetune.errors import UserError
from finetune.model.source import Source
from finetune.training.assembly import Run
from finetune.training.records import describe_weights


def _load_source(run: Run, source: Source, parameters: dict[str, torch.nn.Parameter]) -> None:
    run.world.each(lambda: source.load_into(parameters))


def verified(run: Run, checkpoint: Checkpoint) -> Checkpoint:
    if problem := resume.damage(checkpoint, run.world):
        raise UserError(f"{checkpoint.path} is damaged: {problem}. Use another checkpoint.")
    return checkpoint


def resumed_checkpoint(run: Run) -> Checkpoint | None:
    """The newest whole one of the run. A branch that has none yet takes its parent's state, as a run of its own."""
    if own := resume.find_checkpoint(run.job.recipe, run.folder.path, run.world):
        resume.refuse_changes(own.path, own.manifest["identity"], run.start.identity)
        return own
    if not (run.start.parent and run.job.recipe.branch_from_checkpoint):
        return None
    manifest, no_best = run.start.parent.manifest, dict.fromkeys(("best_metric", "best_step", "best_elsewhere"))
    fresh = {"wandb_id": None, "trainer": manifest["trainer"] | no_best | {"callbacks": {}}}
    return Checkpoint(verified(run, run.start.parent).path, manifest | fresh)


def load_checkpoint(run: Run, checkpoint: Checkpoint, optimizer: Any = None) -> None:
    """Fill the model, and the optimizer if one is given. The weights that an adapter freezes come from the source."""
    engine = run.engine
    engine.allocate(run.job.recipe.offloads)
    own = engine.own_parameters
    if run.start.source:
        _load_source(run, run.start.source, {name: p for name, p in engine.parameters.items() if name not in own})
    run.world.each(lambda: TrainState(own, optimizer).load(checkpoint))


def load_start(run: Run, optimizer: Any = None) -> None:
    """Load the weights of step 0: the source model's, or an earlier stage's."""
    recipe, start = run.job.recipe, run.start
    if start.source and not recipe.parent_checkpoint:
        run.engine.allocate(recipe.offloads)
        _load_source(run, start.source, run.engine.parameters)
        return
    parent = start.parent or named_checkpoint(recipe.parent_checkpoint or "")
    load_checkpoint(run, verified(run, parent), optimizer if recipe.init_optimizer_state else None)
    if recipe.init_from_checkpoint:
        log.info(
            f"Starting a new stage from {parent.path}. The steps and the data start again from their beginning; "
            "branch_from_checkpoint would go on from its place."
        )
        resume.note_new_config(parent, start.identity)


def _exported_checkpoint(run: Run) -> Checkpoint | None:
    """The checkpoint of a finished run's exported weights, if it is still there."""
    stored = run.folder.metadata()
    path = checkpoint_path(run.folder.path, stored.get("exported_step", stored["step"]))
    return named_checkpoint(path) if path.is_dir() else None


def load_final(run: Run) -> None:
    """Load a finished run's weights. Its checkpoint has them unrounded."""
    if checkpoint := _exported_checkpoint(run):
        load_checkpoint(run, verified(run, checkpoint))
        return
    run.engine.allocate(run.job.recipe.offloads)
    base = str(run.start.source.base.folder) if run.start.source else None
    source = open_saved(run.folder.path, base).source
    assert source
    _load_source(run, source, run.engine.parameters)


def mend_export(run: Run) -> bool:
    """Export a finished run again if its model is gone or cut short. Returns whether it was."""
    if not (problem := model_damage(run.folder.path)):
        return False
    if not (checkpoint := _exported_checkpoint(run)):
        raise UserError(
            f"The run in {run.folder.path} is finished, but its model is damaged ({problem}), and its last checkpoint "
            "is gone too. Restore either from a backup, or train again with a new output_dir."
        )
    log.warning(f"The run's model is damaged ({problem}), so it is exported again from {checkpoint.path}.")
    recipe = run.job.recipe
    rounding = rounding_of(checkpoint.manifest, recipe.export_dtype, recipe.export_rounding)
    export_checkpoint(checkpoint, run.folder.path, rounding)
    return True


def export_model(run: Run, folder: Path, step: int) -> None:
    export_live(run.engine.own_parameters, run.engine.mesh, folder, run.assets, describe_weights(run, step))


def _starting_value(start: Source | Checkpoint, name: str, parameter: torch.Tensor, span: slice) -> torch.Tensor:
    """Some rows of a weight at step 0."""
    return start.read(name, parameter, span) if isinstance(start, Source) else read_weight(start, name, span)


def finish_run(run: Run, step: int, exported_step: int) -> None:
    """Export the model, measure what rounding left of the update, and mark the run finished."""
    world, folder = run.world, run.folder
    start = run.start.parent if run.job.recipe.parent_checkpoint else run.start.source
    export_model(run, folder.path, exported_step)
    rounding, left = rounding_of(describe_weights(run, exported_step)), {}
    start_exists = isinstance(start, Source) or bool(start and start.path.is_dir())
    if rounding.dtype != torch.float32 and all(world.gather(start_exists)) and start:
        left = surviving_update(run.engine.own_parameters, partial(_starting_value, start), rounding, world)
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
