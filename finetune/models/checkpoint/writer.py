"""Saving a checkpoint: every rank writes its share into a staging folder, then one rank commits and prunes."""

import json
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash

from finetune.config.recipe import Recipe
from finetune.learner.state import random_state
from finetune.models.checkpoint import format as checkpoints
from finetune.models.checkpoint.format import Checkpoint
from finetune.models.checkpoint.storage import Share, plan_save
from finetune.support.console import log
from finetune.support.errors import UserError
from finetune.support.files import atomic_file
from finetune.support.world import World


@dataclass(frozen=True)
class _Pending:
    manifest: dict[str, Any]
    shapes: dict[str, list[int]]
    share: Share
    files: "Future[dict[str, Any]]"


def damage(checkpoint: Checkpoint, world: World) -> str | None:
    """The ranks split the reading."""
    return next(filter(None, world.each(lambda: checkpoint.damage(world.rank, world.size))), None)


def verified(checkpoint: Checkpoint, world: World) -> Checkpoint:
    if problem := damage(checkpoint, world):
        raise UserError(f"{checkpoint.path} is damaged: {problem}. Use another checkpoint.")
    return checkpoint


class Saver:
    def __init__(self, world: World, recipe: Recipe, run: Path, assets: dict[str, bytes], step: int) -> None:
        self.world, self.recipe, self.run, self.assets = world, recipe, run, assets
        self.step, self.at = step, time.time()  # of the newest save
        self.seconds: float | None = None  # that the newest took to write
        self.pending: _Pending | None = None

    @property
    def due(self) -> bool:
        return bool(self.recipe.save_minutes and time.time() - self.at >= 60 * self.recipe.save_minutes)

    @property
    def writing(self) -> bool:
        return bool(self.pending and not self.pending.files.done())

    def _write(self, folder: Path, share: Share, small: dict[str, bytes]) -> dict[str, Any]:
        started = time.time()
        files = share.write(folder)
        for name, data in small.items():
            with atomic_file(folder / name) as file:
                file.write(data)
            files[name] = {"size": len(data), "xxh3_64": xxhash.xxh3_64_hexdigest(data)}
        self.seconds = time.time() - started
        return files

    def save(self, state: dict[str, torch.Tensor], manifest: dict[str, Any], wait: bool) -> None:
        """Write a checkpoint. Without `wait`, the state is copied to the host, and `finish` commits it later."""
        self.finish()
        if manifest["step"] == self.step:
            return
        world, self.step, self.at = self.world, manifest["step"], time.time()
        share = plan_save(state, world.rank, world.on_host(world.save_timeout), copy=not wait)
        small = {f"random-{world.rank:05}.json": json.dumps(random_state(world.device)).encode()}
        if world.rank == 0:
            small |= {f"{checkpoints.ASSETS}/{name}": data for name, data in self.assets.items()}
        writer = ThreadPoolExecutor(1)
        files = writer.submit(self._write, checkpoints.staging(self.run, self.step), share, small)
        writer.shutdown(wait=False)
        self.pending = _Pending(manifest, {name: list(x.shape) for name, x in state.items()}, share, files)
        if wait:
            self.finish()

    def finish(self) -> None:
        """Commit the save in flight, if there is one. All ranks call this together."""
        pending, self.pending = self.pending, None
        if not pending:
            return
        try:
            shares = self.world.each(lambda: (pending.files.result(), pending.share.pieces))
            self.world.first(lambda: self._commit(pending, shares))
        except UserError:
            # Freed before the failure is recorded, which on a full disk needs the room.
            self.world.first(lambda: shutil.rmtree(checkpoints.staging(self.run, self.step), ignore_errors=True))
            raise
        self.at = time.time()
        log.info(f"Saved {checkpoints.checkpoint_path(self.run, self.step)}")

    def _commit(self, pending: _Pending, shares: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
        files = {name: entry for written, _ in shares for name, entry in written.items()}
        for name in files:
            if not (checkpoints.staging(self.run, self.step) / name).exists():
                raise UserError(f"Rank 0 cannot see {name}, which another rank wrote. Put output_dir on a shared disk.")
        tensors = {
            name: {"shape": shape, "pieces": [pieces[name] for _, pieces in shares if name in pieces]}
            for name, shape in pending.shapes.items()
        }
        checkpoints.commit(self.run, {**pending.manifest, "ranks": len(shares), "files": files, "tensors": tensors})
        if self.recipe.save_total_limit:
            identity, best = pending.manifest["identity"], pending.manifest["trainer"]["best_step"]
            checkpoints.prune(self.run, identity, self.recipe.save_total_limit, best)
