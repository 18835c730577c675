"""A Learner's state is a checkpoint in a folder of any name. So `export`, `eval` and a new stage take it too."""

import contextlib
import shutil
from pathlib import Path
from typing import Any

from finetune.learner.exporting import Exporter
from finetune.learner.state import TrainState
from finetune.models.checkpoint.format import ASSETS, MANIFEST, Checkpoint, checkpoint_path, named_checkpoint, readable
from finetune.models.checkpoint.writer import Saver, verified
from finetune.models.config import export_dtype
from finetune.models.export.assets import Product
from finetune.models.export.files import exporting_runs
from finetune.models.identity import changes, describe_model
from finetune.models.model import check_base_of
from finetune.models.weight_files import SourceWeights
from finetune.run.folder import RunFolder
from finetune.support.errors import UserError
from finetune.support.files import contents, set_aside, sync_folder, writing
from finetune.support.secrets import redact

_RUN = "a Learner"  # in place of the name of the run that saved it


def describe(product: Product, step: int) -> dict[str, Any]:
    """What a manifest and an export say of the weights."""
    recipe = product.recipe
    summary = {"base model": recipe.model_name_or_path, "config overrides": recipe.config_overrides or None}
    return {
        "step": step,
        "identity": describe_model(product.spec) | {"seed": recipe.seed},
        "run": _RUN,
        "export_dtype": export_dtype(recipe, product.spec),
        "export_rounding": recipe.export_rounding,
        "summary": redact(summary),
    }


def refuse_foreign_folder(folder: Path, inputs: list[Any], run: str = _RUN) -> None:
    """An export may replace an earlier one of its own run, and no other model."""
    if RunFolder(folder).is_run():
        holds = "another run, whose model"
    elif folder.resolve() in [Path(path).resolve() for path in inputs if path]:
        holds = "a model that this one is made from, which"
    elif exporting_runs(folder) - {run}:
        holds = "the export of another run, which"
    elif readable([folder]):
        holds = "a checkpoint, which"
    else:
        return
    raise UserError(f"{folder} holds {holds} would be replaced. Choose another folder.")


def _check_replaceable(path: Path) -> None:
    ours = [each for each in readable([path]) if each.manifest.get("run") == _RUN]
    listed = {path / name for each in ours for name in (MANIFEST, *each.manifest["files"])}
    if foreign := [file for file in contents(path) - listed if not file.is_dir()]:
        raise UserError(f"{path} holds {min(foreign).name}, which save_state did not write. Choose another folder.")


def _put_in_place(new: Path, path: Path) -> None:
    """The earlier state is deleted only once the new one has its name."""
    _check_replaceable(path)
    with writing(path):
        if not path.exists():
            sync_folder(new.rename(path).parent)
            return
        shutil.copymode(path, new)
        old = set_aside(path, "replaced")
        sync_folder(new.rename(path).parent)
        shutil.rmtree(old)


def save_state(exporter: Exporter, state: TrainState, step: int, path: Path) -> None:
    world, scratch = exporter.engine.mesh.world, path.with_name(f".{path.name}.saving")
    world.first(lambda: _check_replaceable(path))
    world.first(lambda: shutil.rmtree(scratch, ignore_errors=True))  # of a save that was killed
    manifest = describe(exporter.product, step) | state.describe() | {"origin": None}
    Saver(world, exporter.product.recipe, scratch, exporter.assets, -1).save(state.tensors(), manifest, wait=True)
    world.first(lambda: _put_in_place(checkpoint_path(scratch, step), path))
    with contextlib.suppress(OSError):  # another rank has
        scratch.rmdir()


def open_state(exporter: Exporter, path: Path) -> Checkpoint:
    """A Learner's state or a run's checkpoint, if it is whole and of this model."""
    world, product = exporter.engine.mesh.world, exporter.product
    checkpoint = world.first(lambda: named_checkpoint(path))
    old, new = checkpoint.manifest["identity"], describe_model(product.spec)
    if differences := changes(old, new, "config ") + changes(old, new, "adapter "):
        raise UserError(f"{checkpoint.path} is of another model:\n{differences}Build the Learner as it was then.")
    if isinstance(base := product.stored, SourceWeights):
        world.first(lambda: check_base_of(checkpoint.path / ASSETS, base))
    return verified(checkpoint, world)
