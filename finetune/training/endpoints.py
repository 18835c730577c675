"""A run's two ends: the weights that it starts from, and the model that it leaves."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from finetune.checkpoint import resume
from finetune.checkpoint.export import export_live, stored_checkpoint, surviving_update
from finetune.checkpoint.format import Checkpoint, checkpoint_path, named_checkpoint
from finetune.checkpoint.model_files import exporting_runs, model_damage
from finetune.checkpoint.rounding import for_computing
from finetune.checkpoint.saved import open_saved
from finetune.checkpoint.serving import write_export
from finetune.checkpoint.state import TrainState
from finetune.checkpoint.storage import read_weight
from finetune.console import command, log
from finetune.errors import RunError, UserError
from finetune.model.adapters import adapter_folder
from finetune.model.source import Source
from finetune.model.weights import grown_rows, local, local_span
from finetune.parallel.apply import compute_dtype
from finetune.runs.folder import RunFolder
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
    if not (run.start.origin.parent and run.job.recipe.branch_from_checkpoint):
        return None
    manifest, no_best = run.start.origin.parent.manifest, dict.fromkeys(("best_metric", "best_step", "best_elsewhere"))
    fresh = {"wandb_id": None, "trainer": manifest["trainer"] | no_best | {"callbacks": {}, "seconds": 0.0}}
    return Checkpoint(verified(run, run.start.origin.parent).path, manifest | fresh)


def _has_grown(checkpoint: Checkpoint, name: str, parameter: torch.Tensor) -> bool:
    """Whether this is the embedding or the head, and a new stage has added tokens."""
    rows, *rest = checkpoint.weight_shapes.get(name, [0])
    config = resume.config_in(checkpoint.manifest["identity"])
    vocabulary = config.get("text_config", config).get("vocab_size")
    return rows == vocabulary and rows < len(parameter) and rest == list(parameter.shape[1:])


def load_checkpoint(run: Run, checkpoint: Checkpoint, optimizer: Any = None) -> None:
    """Fill the model, and the optimizer if one is given. The weights that an adapter freezes come from the source."""
    engine = run.engine
    engine.allocate(run.job.recipe.offloads)
    own = engine.own_parameters
    if run.start.source:
        _load_source(run, run.start.source, {name: p for name, p in engine.parameters.items() if name not in own})
    grown = {} if optimizer else {name: p for name, p in own.items() if _has_grown(checkpoint, name, p)}
    for name, parameter in grown.items():
        local(parameter).copy_(_starting_value(checkpoint, name, parameter, local_span(parameter)))
    run.world.each(lambda: TrainState({k: p for k, p in own.items() if k not in grown}, optimizer).load(checkpoint))


def load_start(run: Run, optimizer: Any = None) -> None:
    """Load the weights of step 0: the source model's, or an earlier stage's."""
    recipe, start = run.job.recipe, run.start
    if start.source and not recipe.parent_checkpoint:
        run.engine.allocate(recipe.offloads)
        _load_source(run, start.source, run.engine.parameters)
        return
    parent = start.origin.parent or named_checkpoint(recipe.parent_checkpoint or "")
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


def _base(run: Run) -> str | None:
    return str(run.start.source.base.folder) if run.start.source else None


def load_newest(run: Run) -> int:
    """Load the weights that the run has reached in earlier attempts, and return their step."""
    if (stored := run.world.first(run.folder.metadata)).get("state") == "finished":
        resume.refuse_changes(run.folder.path, stored["identity"], run.start.identity)
        load_final(run)
        return int(stored.get("exported_step", stored["step"]))
    own = run.world.first(lambda: resume.earlier(run.job.recipe, run.folder))
    if not own:
        load_start(run)
        return 0
    resume.refuse_changes(own["path"], own["identity"], run.start.identity)
    load_checkpoint(run, verified(run, named_checkpoint(own["path"])))
    return int(own["step"])


def load_final(run: Run) -> None:
    """Load a finished run's weights. Its checkpoint has them unrounded."""
    if checkpoint := _exported_checkpoint(run):
        load_checkpoint(run, verified(run, checkpoint))
        return
    run.engine.allocate(run.job.recipe.offloads)
    source = open_saved(adapter_folder(run.folder.path) or run.folder.path, _base(run), run.job.recipe.cache_dir).source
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
    stored = stored_checkpoint(checkpoint, recipe.export_dtype, recipe.export_rounding)
    write_export(stored, run.folder.path, checkpoint.manifest, run.folder.path, _base(run), recipe.cache_dir)
    return True


def refuse_foreign_folder(run: Run, folder: Path) -> None:
    """`save_model` may replace this run's own earlier export, and no other model."""
    start, adapter = run.start, run.job.spec.adapter
    inputs = [_base(run), adapter and adapter.folder, start.teacher and start.teacher.saved.files]
    if RunFolder(folder).is_run():
        holds = "another run, whose model"
    elif folder.resolve() in [Path(path).resolve() for path in inputs if path]:
        holds = "a model that this run is made from, which"
    elif exporting_runs(folder) - {describe_weights(run, 0)["run"]}:
        holds = "the export of another run, which"
    else:
        return
    raise UserError(f"{folder} holds {holds} would be replaced. Choose another folder.")


def check_finite(run: Run, step: int) -> None:
    if not run.engine.weights_are_finite():
        advice = resume.advice_after_divergence(run.folder.path, run.job.recipe)
        raise RunError(f"The weights after step {step} are not finite, so they were not saved.\n{advice}")


def export_model(run: Run, folder: Path, step: int) -> None:
    check_finite(run, step)
    about, cache_dir = describe_weights(run, step), run.job.recipe.cache_dir
    write = partial(write_export, folder=folder, about=about, home=folder, base=_base(run), cache_dir=cache_dir)
    export_live(run.engine.own_parameters, run.engine.mesh, run.assets, run.rounding, write)


@contextlib.contextmanager
def as_exported(run: Run) -> Iterator[None]:
    """For a while, give the weights the values that the export would have. The true ones wait on the host."""
    rounding, dtype, true = run.rounding, compute_dtype(run.job.recipe), {}
    try:
        for name, parameter in run.engine.own_parameters.items():
            if rounding.dtype_of(name) != torch.float32 or dtype != torch.float32:
                true[name], first = local(parameter).to("cpu", copy=True), local_span(parameter).start
                local(parameter).copy_(for_computing(name, rounding.apply(name, true[name], first), dtype, first))
        run.engine.drop_gathered_weights()
        yield
    finally:
        run.engine.drop_gathered_weights()
        for name, values in true.items():
            local(run.engine.parameters[name]).copy_(values)


def _starting_value(start: Source | Checkpoint, name: str, parameter: torch.Tensor, span: slice) -> torch.Tensor:
    """Some rows of a weight at step 0."""
    if isinstance(start, Source):
        return start.read(name, parameter, span)
    return grown_rows(partial(read_weight, start, name), start.weight_shapes[name][0], len(parameter), span)


def finish_run(run: Run, step: int, exported_step: int) -> None:
    """Export the model, measure what rounding left of the update, and mark the run finished."""
    world, folder = run.world, run.folder
    start = run.start.origin.parent if run.job.recipe.parent_checkpoint else run.start.source
    export_model(run, folder.path, exported_step)
    rounding, left = run.rounding, {}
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
