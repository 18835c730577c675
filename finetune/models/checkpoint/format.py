"""Checkpoint folders: their manifest, and how they are committed, checked, pruned and set aside.

A folder named `checkpoint-N` appears, and disappears, only by a rename. So one that fails its check was damaged later.
"""

import contextlib
import functools
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from finetune.support.errors import UserError
from finetune.support.files import check_version, digest, hash_file, read_json, sync_folder, write_json, writing

FORMAT = "long-finetune/checkpoint"
FORMAT_VERSION = 3
MANIFEST = "manifest.json"
ASSETS = "model"  # the sub-folder with the config and tokenizer, from which an export needs nothing else


class BadCheckpoint(UserError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.manifest["step"])

    @property
    def weight_shapes(self) -> dict[str, list[int]]:
        entries = self.manifest["tensors"].items()
        return {name.removeprefix("weight/"): entry["shape"] for name, entry in entries if name.startswith("weight/")}

    def damage(self, part: int = 0, parts: int = 1) -> str | None:
        """What is wrong with every `parts`-th file, if anything. Ranks split the reading."""
        for name, listed in sorted(self.manifest["files"].items())[part::parts]:
            path = self.path / name
            try:
                if (found := path.stat().st_size) != listed["size"]:
                    return f"{name} has {found} bytes, not {listed['size']}"
                if hash_file(path, xxhash.xxh3_64()) != listed["xxh3_64"]:
                    return f"{name} fails its checksum"
            except FileNotFoundError:
                return f"{name} is missing"
            except OSError as error:  # perhaps a passing fault, and no reason to fall back to older work
                raise UserError(
                    f"Cannot read {path}: {error.strerror}. Check the file system and try again."
                ) from error
        return None


def open_checkpoint(path: Path) -> Checkpoint:
    if not (path / MANIFEST).is_file():
        raise BadCheckpoint(f"{path} has no {MANIFEST}, so it is not a whole long-finetune checkpoint")
    try:
        manifest = read_json(path / MANIFEST)
    except UserError as error:
        if isinstance(error.__cause__, OSError):  # perhaps a passing fault, and no reason to fall back to older work
            raise
        raise BadCheckpoint(f"{path / MANIFEST} is damaged ({error.__cause__ or error})") from None
    if manifest.get("format") != FORMAT or manifest.get("checksum") != _checksum(manifest):
        raise BadCheckpoint(f"{path / MANIFEST} is damaged, or is not a checkpoint's")
    check_version(path, manifest, FORMAT_VERSION)
    for migrate in (_from_version_1, _from_version_2)[manifest["format_version"] - 1 :]:
        manifest = migrate(manifest)
    return Checkpoint(path, manifest)


def _from_version_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """Version 1 knew only AdamW, with one count of updates for all parameters, and never skipped data."""
    # It took that count from the first parameter, and so stored 0 if the embedding was frozen.
    updates = {"step": {"value": manifest["optimizer_updates"] or manifest["step"], "tensor": True}}
    names = [name.removeprefix("exp_avg/") for name in manifest["tensors"] if name.startswith("exp_avg/")]
    return manifest | {
        "optimizer": {"class": "torch.optim.adamw.AdamW", "scalars": dict.fromkeys(names, updates)},
        "trainer": manifest["trainer"] | {"best_step": None, "best_elsewhere": None, "skipped_steps": 0},
        "export_rounding": "stochastic",
    }


def _from_version_2(manifest: dict[str, Any]) -> dict[str, Any]:
    """There, each piece of a tensor was a run of whole rows."""

    def placed(shape: list[int], pieces: list[dict[str, Any]]) -> dict[str, Any]:
        rest = shape[1:]
        boxes = [
            {"file": x["file"], "offsets": [x["row"]] + [0] * len(rest), "sizes": [x["rows"], *rest]} for x in pieces
        ]
        return {"shape": shape, "pieces": boxes}

    return manifest | {"tensors": {name: placed(**entry) for name, entry in manifest["tensors"].items()}}


def _checksum(manifest: dict[str, Any]) -> str:
    """The same in every format version, so that a later version is never taken for damage, nor damage for one."""
    return digest({key: value for key, value in manifest.items() if key != "checksum"})


def checkpoint_path(run: Path, step: int) -> Path:
    return run / f"checkpoint-{step}"


def list_checkpoints(run: Path) -> list[Path]:
    """A run's checkpoint folders, newest first."""
    found = [path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=step_of, reverse=True)


def readable(paths: list[Path]) -> list[Checkpoint]:
    """Those of the folders that have a whole manifest of ours."""
    found = []
    for path in paths:
        with contextlib.suppress(BadCheckpoint):
            found.append(open_checkpoint(path))
    return found


def step_of(path: Path) -> int:
    return int(path.name.rpartition("-")[2])


def named_checkpoint(name: str | Path) -> Checkpoint:
    """A checkpoint that the user named, or the newest of a run that they named."""
    path = Path(name).expanduser()
    if not path.is_dir():
        raise UserError(f"There is no checkpoint at {path}. Give a run's `checkpoint-N` folder.")
    if (path / "config.json").exists() and not list_checkpoints(path):
        raise UserError(f"{path} holds a model and no checkpoint. To train from it, give it as model_name_or_path.")
    if (path / "adapter_config.json").exists() and not list_checkpoints(path):
        raise UserError(f"{path} holds an adapter and no checkpoint. To train from it, give it as init_from_adapter.")
    try:
        return open_checkpoint(next(iter(list_checkpoints(path)), path))
    except BadCheckpoint as error:
        raise UserError(f"{error}. Give another `checkpoint-N` folder.") from None


def staging(run: Path, step: int) -> Path:
    return run / f".checkpoint-{step}.partial"


def clear_staging(run: Path) -> list[Path]:
    unfinished = list(run.glob(".checkpoint-*.partial"))
    for path in unfinished:
        shutil.rmtree(path, ignore_errors=True)
    return unfinished


def commit(run: Path, manifest: dict[str, Any]) -> None:
    """Write the manifest and give the folder its name. Call it on one rank, once every rank's files are synced."""
    manifest = {"format": FORMAT, "format_version": FORMAT_VERSION, **manifest}
    folder = staging(run, manifest["step"])
    write_json(folder / MANIFEST, {**manifest, "checksum": _checksum(manifest)})
    with writing(folder):
        sync_folder(folder / ASSETS)
        sync_folder(folder)
        folder.rename(checkpoint_path(run, manifest["step"]))
        sync_folder(run)


@functools.cache
def _identity_in(path: Path, *_stamp: int) -> str | None:
    """Each manifest is read once, and not at every save."""
    return next((digest(found.manifest["identity"]) for found in readable([path])), None)


def saved_by(run: Path, identity: dict[str, Any]) -> list[Path]:
    """A run's own checkpoints, newest first. Others that the user has put in its folder are never ours to delete."""
    stamps = {path: (path / MANIFEST).stat() for path in list_checkpoints(run) if (path / MANIFEST).exists()}
    return [path for path, x in stamps.items() if _identity_in(path, x.st_ino, x.st_ctime_ns) == digest(identity)]


def prune(run: Path, identity: dict[str, Any], limit: int, best_step: int | None) -> None:
    """Delete the oldest checkpoints beyond the limit. The newest and the best always stay."""
    older = saved_by(run, identity)[1:]
    others = [path for path in older if step_of(path) != best_step]
    room = limit - 1 - (len(older) - len(others))
    for path in others[max(0, room) :]:
        with writing(path):
            shutil.rmtree(path.rename(staging(run, step_of(path))))
