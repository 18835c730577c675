"""Writing a checkpoint: every rank writes its share into one staged folder, and then rank 0 commits that folder."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from finetune.models.checkpoint.format import MANIFEST, Checkpoint, write_manifest
from finetune.models.checkpoint.storage import Share, plan_save, write_listed
from finetune.support.errors import UserError
from finetune.support.folders import Replaceable, StagedFolder
from finetune.support.world import World


def find_damage(checkpoint: Checkpoint, world: World) -> str | None:
    """Return what is wrong with a checkpoint's files, if anything. The ranks split the reading."""
    problems = world.each(lambda: checkpoint.damage(world.rank, world.size))
    return next(filter(None, problems), None)


class PendingCheckpoint:
    """A checkpoint whose files are being written on a thread. All ranks build it together, and `commit` it together.

    Args:
        tensors: The sharded tensors to store, by name.
        small_files: This rank's other files, by name.
        manifest: What the manifest says beside the list of files and tensors.
        replaceable: Says which files of an existing folder may be replaced.
        copy: If True, the tensors are first copied to the host, so that training may go on before the commit.
    """

    def __init__(
        self,
        world: World,
        folder: Path,
        tensors: dict[str, torch.Tensor],
        small_files: dict[str, bytes],
        manifest: dict[str, Any],
        replaceable: Replaceable,
        copy: bool,
    ) -> None:
        self.world = world
        self.folder = folder
        self.seconds: float | None = None  # How long this rank took to write.
        self._manifest = manifest
        self._shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
        self._share: Share = plan_save(tensors, world.rank, world.on_host(world.save_timeout), copy)
        self._staged: StagedFolder | None = None  # Only rank 0 has it.

        def stage() -> Path:
            self._staged = StagedFolder(folder, replaceable, [MANIFEST])
            return self._staged.path

        thread = ThreadPoolExecutor(1)
        self._files = thread.submit(self._write, world.first(stage), small_files)
        thread.shutdown(wait=False)

    @property
    def is_written(self) -> bool:
        """Whether this rank's files are on the disk."""
        return self._files.done()

    def commit(self) -> None:
        try:
            shares = self.world.each(lambda: (self._files.result(), self._share.pieces))
            self.world.first(lambda: self._commit(shares))
        finally:
            if self._staged:  # On a full disk, the record of the failure needs this room.
                self._staged.discard()

    def _write(self, folder: Path, small_files: dict[str, bytes]) -> dict[str, Any]:
        started = time.time()
        files = self._share.write(folder)
        for name, data in small_files.items():
            files[name] = write_listed(folder / name, data)
        self.seconds = time.time() - started
        return files

    def _commit(self, shares: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
        assert self._staged
        files = {name: entry for written, _ in shares for name, entry in written.items()}
        for name in files:
            if not (self._staged.path / name).exists():
                raise UserError(f"Rank 0 cannot see {name}, which another rank wrote. Put output_dir on a shared disk.")
        tensors = {
            name: {"shape": shape, "pieces": [pieces[name] for _, pieces in shares if name in pieces]}
            for name, shape in self._shapes.items()
        }
        write_manifest(self._staged.path, self._manifest | {"ranks": len(shares), "files": files, "tensors": tensors})
        self._staged.commit()
