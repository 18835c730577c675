"""Decides which checkpoint a run resumes from, and which checkpoints the run may delete."""

import contextlib
import functools
import shlex
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from finetune.config.recipe import Recipe
from finetune.models.checkpoint.format import (
    MANIFEST,
    BadCheckpoint,
    Checkpoint,
    checkpoint_path,
    list_checkpoints,
    named_checkpoint,
    open_checkpoint,
    readable,
    step_of,
)
from finetune.models.checkpoint.writer import find_damage
from finetune.run.folder import RunFolder
from finetune.run.identity import Identity
from finetune.support.console import log
from finetune.support.errors import UserError
from finetune.support.files import set_aside, writing
from finetune.support.world import World


@dataclass(frozen=True)
class StoredWork:
    """What a checkpoint, or the metadata of a finished run, records of the steps so far."""

    path: Path  # The checkpoint's folder, or the finished run's.
    identity: Identity
    batch_flags: int
    step: int  # The step of the weights that it holds.
    is_finished: bool = False

    @staticmethod
    def of(checkpoint: Checkpoint) -> "StoredWork":
        stored = checkpoint.manifest["identity"]
        if "steps" not in stored:
            raise UserError(
                "That checkpoint is a Learner's, and has no place in any data. Give it as init_from_checkpoint."
            )
        identity = Identity.from_stored(stored)
        return StoredWork(checkpoint.path, identity, checkpoint.manifest["batch_flags"], checkpoint.step)

    def checkpoint(self) -> Checkpoint | None:
        """Return the checkpoint of its weights. A finished run's may have been deleted."""
        path = checkpoint_path(self.path, self.step) if self.is_finished else self.path
        return named_checkpoint(path) if path.is_dir() else None


def resume_origin(recipe: Recipe) -> str | None:
    """Return the checkpoint that the recipe names. Later ones record it, so the same command does not go back again."""
    return str(Path(recipe.resume_from_checkpoint).expanduser().resolve()) if recipe.resume_from_checkpoint else None


def resume_candidates(recipe: Recipe, run: Path) -> list[Path]:
    """Return the checkpoints that the run might resume from, newest first."""
    if not recipe.resume_from_checkpoint:
        return list_checkpoints(run)
    # Checkpoints that this run has saved since it went back to the named one come first.
    origin = resume_origin(recipe)
    saved_since = [each.path for each in readable(list_checkpoints(run)) if each.manifest["origin"] == origin]
    if saved_since and not Path(recipe.resume_from_checkpoint).expanduser().exists():
        return saved_since
    named = named_checkpoint(recipe.resume_from_checkpoint).path
    if named.resolve() in [path.resolve() for path in saved_since]:
        return saved_since
    return [*saved_since, named]


def stored_work(recipe: Recipe, folder: RunFolder) -> StoredWork | None:
    """Return the record of the work that this run has done already, or None for a new run."""
    stored = folder.metadata()
    if stored.get("state") == "finished":
        step = stored.get("exported_step", stored["step"])
        identity = Identity.from_stored(stored["identity"])
        return StoredWork(folder.path, identity, stored["batch_flags"], step, is_finished=True)
    for path in resume_candidates(recipe, folder.path):
        for checkpoint in readable([path]):
            return StoredWork.of(checkpoint)
    return None


def find_whole_checkpoint(recipe: Recipe, run: Path, world: World) -> Checkpoint | None:
    """Return the newest whole checkpoint. Any that lie beyond it are kept under another name."""
    problems: dict[Path, str] = {}
    for path in world.first(lambda: resume_candidates(recipe, run)):
        try:
            checkpoint = world.first(partial(open_checkpoint, path))
        except BadCheckpoint as error:
            problems[path] = str(error)
            continue
        problem = find_damage(checkpoint, world)
        if problem:
            problems[path] = f"{path}: {problem}"
            continue
        world.first(partial(_clear_the_way, run, checkpoint, problems))
        return checkpoint
    if problems:
        raise UserError(
            "No checkpoint is usable:\n"
            + "".join(f"  {problem}\n" for problem in problems.values())
            + "Restore one from a backup. To start again from step 0, move them away or choose a new output_dir."
        )
    return None


def _clear_the_way(run: Path, chosen: Checkpoint, problems: dict[Path, str]) -> None:
    """Rename the run's checkpoints that are damaged, or that a resume from `chosen` leaves behind."""
    is_foreign = chosen.path.resolve().parent != run.resolve()
    for path in list_checkpoints(run):
        if path in problems:
            renamed = set_aside(path, "damaged")
            log.warning(f"Passing over {problems[path]}. It is kept as {renamed.name}.")
        elif is_foreign or step_of(path) > chosen.step:  # Under another name, it is out of the reach of pruning.
            renamed = set_aside(path, "superseded")
            log.warning(f"Resuming from {chosen.path}, so {path.name} is kept as {renamed.name}.")


@functools.cache
def _identity_in(path: Path, _inode: int, _changed_at: int) -> Identity | None:
    """Return the identity in a checkpoint's manifest, or None if there is none to read.

    The cache saves reading every manifest at every save. The unused arguments make a changed file miss that cache.
    """
    with contextlib.suppress(UserError):
        return StoredWork.of(open_checkpoint(path)).identity
    return None


def saved_by(run: Path, identity: Identity) -> list[Path]:
    """Return a run's own checkpoints, newest first. Others that the user has put in its folder are not ours."""
    own = []
    for path in list_checkpoints(run):
        if (path / MANIFEST).exists():
            seen = (path / MANIFEST).stat()
            stored = _identity_in(path, seen.st_ino, seen.st_ctime_ns)
            if stored and stored.is_same_run(identity):
                own.append(path)
    return own


def delete_checkpoint(path: Path) -> None:
    """Delete a checkpoint. Its folder is renamed first, so that a kill never leaves half of a checkpoint."""
    with writing(path):
        shutil.rmtree(path.rename(path.with_name(f".{path.name}.partial")))


def prune(run: Path, identity: Identity, limit: int, best_step: int | None) -> None:
    """Delete the oldest checkpoints beyond the limit. The newest and the best always stay."""
    older = saved_by(run, identity)[1:]
    deletable = [path for path in older if step_of(path) != best_step]
    protected = 1 + len(older) - len(deletable)  # This counts the newest, and the best if that is an older one.
    room = limit - protected
    for path in deletable[max(0, room) :]:
        delete_checkpoint(path)


def remove_unfinished_saves(run: Path) -> None:
    for path in run.glob(".checkpoint-*.partial"):
        shutil.rmtree(path, ignore_errors=True)
        log.warning(f"Removed {path.name}, a save that was cut short.")


def advice_after_divergence(run: Path, recipe: Recipe) -> str:
    """Say how to go on with a lower rate. A run cannot change its own, so that takes a new folder."""
    flags = ["--learning_rate", f"{recipe.learning_rate / 3:.2g}", "--output_dir", f"{run}-lower"]
    start = "--init_from_checkpoint" if recipe.init_from_checkpoint else "--branch_from_checkpoint"
    for newest in list_checkpoints(run)[:1]:
        flags += [start, str(newest)]
    return f"To try a lower rate, run the same command with: {shlex.join(flags)}"
