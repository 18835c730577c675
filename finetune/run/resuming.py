"""The checkpoint that a run goes on from, among those that it has and the one that its recipe names."""

import shlex
from pathlib import Path
from typing import Any

from finetune.config.layout import batch_flags
from finetune.config.recipe import Recipe
from finetune.models.checkpoint import format as checkpoints
from finetune.models.checkpoint.format import (
    BadCheckpoint,
    Checkpoint,
    list_checkpoints,
    named_checkpoint,
    open_checkpoint,
    readable,
)
from finetune.models.checkpoint.writer import damage
from finetune.models.identity import changes
from finetune.run.folder import RunFolder
from finetune.support.console import log
from finetune.support.errors import UserError
from finetune.support.files import set_aside
from finetune.support.world import World


def origin(recipe: Recipe) -> str | None:
    """The checkpoint that the recipe names. Later ones record it, so that the same command does not go back again."""
    return str(Path(recipe.resume_from_checkpoint).expanduser().resolve()) if recipe.resume_from_checkpoint else None


def _candidates(recipe: Recipe, run: Path) -> list[Path]:
    """The checkpoints that the run might resume from, newest first."""
    if not recipe.resume_from_checkpoint:
        return list_checkpoints(run)
    own = [c.path for c in readable(list_checkpoints(run)) if c.manifest["origin"] == origin(recipe)]
    if own and not Path(recipe.resume_from_checkpoint).expanduser().exists():
        return own
    named = named_checkpoint(recipe.resume_from_checkpoint).path
    return own if named.resolve() in [path.resolve() for path in own] else [*own, named]


def earlier(recipe: Recipe, folder: RunFolder) -> dict[str, Any]:
    """The record of the work that this run continues: `identity`, `batch_flags` and `path`. Empty for a new run."""
    if folder.metadata().get("state") == "finished":
        return {**folder.metadata(), "path": folder.path}
    return next(({**c.manifest, "path": c.path} for c in readable(_candidates(recipe, folder.path))), {})


def refuse_another_run(folder: RunFolder, continued: dict[str, Any]) -> None:
    """Refuse to continue one run in the folder of another, whose metrics and model it would replace."""
    for own in readable(list_checkpoints(folder.path))[:1]:
        if differences := changes(own.manifest["identity"], continued["identity"]):
            raise UserError(
                f"{folder.path} holds another run than the one that saved {continued['path']}:\n{differences}"
                "Choose a new output_dir, so that nothing is overwritten."
            )


def resumed_batch(recipe: Recipe, record: dict[str, Any]) -> int | None:
    """The batch of the run being resumed, unless its flags changed. On other ranks they would give another batch."""
    return record["identity"]["global_batch_size"] if record and record["batch_flags"] == batch_flags(recipe) else None


def find_checkpoint(recipe: Recipe, run: Path, world: World) -> Checkpoint | None:
    """The newest whole checkpoint. Any that lie beyond it are kept under another name."""
    problems: dict[Path, str] = {}
    for path in world.first(lambda: _candidates(recipe, run)):
        try:
            checkpoint = world.first(lambda: open_checkpoint(path))  # noqa: B023 (called at once)
        except BadCheckpoint as error:
            problems[path] = str(error)
            continue
        if problem := damage(checkpoint, world):
            problems[path] = f"{path}: {problem}"
            continue
        world.first(lambda: _clear_the_way(run, checkpoint, problems))  # noqa: B023
        return checkpoint
    if problems:
        raise UserError(
            "No checkpoint is usable:\n"
            + "".join(f"  {problem}\n" for problem in problems.values())
            + "Restore one from a backup. To start again from step 0, move them away or choose a new output_dir."
        )
    return None


def _clear_the_way(run: Path, chosen: Checkpoint, problems: dict[Path, str]) -> None:
    foreign = chosen.path.resolve().parent != run.resolve()
    for path in list_checkpoints(run):
        if path in problems:
            log.warning(f"Passing over {problems[path]}. It is kept as {set_aside(path, 'damaged').name}.")
        elif foreign or checkpoints.step_of(path) > chosen.step:  # renamed, it is out of reach of pruning
            renamed = set_aside(path, "superseded")
            log.warning(f"Resuming from {chosen.path}, so {path.name} is kept as {renamed.name}.")


def advice_after_divergence(run: Path, recipe: Recipe) -> str:
    """How to go on with a lower rate. A run cannot change its own, so that takes a new folder."""
    flags = ["--learning_rate", f"{recipe.learning_rate / 3:.2g}", "--output_dir", f"{run}-lower"]
    start = "--init_from_checkpoint" if recipe.init_from_checkpoint else "--branch_from_checkpoint"
    flags += [word for path in list_checkpoints(run)[:1] for word in (start, str(path))]
    return f"To try a lower rate, run the same command with: {shlex.join(flags)}"
