"""Checkpoint folders: their manifest, and how they are found, opened and checked.

A folder named `checkpoint-N` appears, and disappears, only by a rename. So one that fails its check was damaged later.
"""

import contextlib
import json
import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from finetune.models.adapter import adapter_folder
from finetune.models.identity import ModelIdentity
from finetune.support.errors import UserError
from finetune.support.files import check_version, digest, hash_file, read_json, write_json
from finetune.support.folders import settle
from finetune.support.hub import fetch
from finetune.support.run_metadata import read_metadata

FORMAT = "long-finetune/checkpoint"
FORMAT_VERSION = 3
MANIFEST = "manifest.json"
ASSETS = "model"  # The subfolder with the config and the tokenizer, from which an export needs nothing else.
FORM = "stored_as.json"  # Among the assets: the stored tensors of each parameter that has another form in files.
FORM_VERSION = 2


class BadCheckpoint(UserError):
    """A folder has no whole manifest of ours. A caller may then fall back to an older checkpoint."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]
    _found_whole: set[tuple[int, int]] = field(default_factory=set, compare=False)  # The parts that `damage` has read.

    @property
    def assets(self) -> Path:
        return self.path / ASSETS

    @property
    def checksum(self) -> str:
        return str(self.manifest["checksum"])

    @property
    def model(self) -> ModelIdentity:
        return ModelIdentity.from_stored(self.manifest["identity"])

    @property
    def step(self) -> int:
        return int(self.manifest["step"])

    @cached_property
    def weight_shapes(self) -> dict[str, list[int]]:
        entries = self.manifest["tensors"].items()
        return {name.removeprefix("weight/"): entry["shape"] for name, entry in entries if name.startswith("weight/")}

    def read_assets(self) -> dict[str, bytes]:
        names = [name for name in self.manifest["files"] if name.startswith(f"{ASSETS}/")]
        return {name.removeprefix(f"{ASSETS}/"): (self.path / name).read_bytes() for name in names}

    def verify(self, part: int = 0, parts: int = 1) -> None:
        if problem := self.damage(part, parts):
            raise UserError(f"{self.path} is damaged: {problem}. Use another checkpoint.")

    def damage(self, part: int = 0, parts: int = 1) -> str | None:
        """Return what is wrong with the files, if anything. Ranks split the reading: each takes `part` of `parts`."""
        if (part, parts) in self._found_whole:
            return None
        for name, listed in sorted(self.manifest["files"].items())[part::parts]:
            path = self.path / name
            try:
                size = path.stat().st_size
                if size != listed["size"]:
                    return f"{name} has {size} bytes, not {listed['size']}"
                if hash_file(path, xxhash.xxh3_64()) != listed["xxh3_64"]:
                    return f"{name} fails its checksum"
            except FileNotFoundError:
                return f"{name} is missing"
            except OSError as error:  # The fault may pass, so it is no reason to fall back to older work.
                raise UserError(
                    f"Cannot read {path}: {error.strerror}. Check the file system and try again."
                ) from error
        self._found_whole.add((part, parts))
        return None


def open_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint's manifest, and bring it up to the newest format version. The other files are not checked."""
    settle(path)
    if not (path / MANIFEST).is_file():
        raise BadCheckpoint(f"{path} has no {MANIFEST}, so it is not a whole long-finetune checkpoint")
    try:
        manifest = read_json(path / MANIFEST)
    except UserError as error:
        if isinstance(error.__cause__, OSError):  # The fault may pass, so it is no reason to fall back to older work.
            raise
        raise BadCheckpoint(f"{path / MANIFEST} is damaged ({error.__cause__ or error})") from None
    if manifest.get("format") != FORMAT or manifest.get("checksum") != _checksum(manifest):
        raise BadCheckpoint(f"{path / MANIFEST} is damaged, or is not a checkpoint's")
    check_version(path, manifest, FORMAT_VERSION)
    for migrate in (_from_version_1, _from_version_2)[manifest["format_version"] - 1 :]:
        manifest = migrate(manifest)
    return Checkpoint(path, manifest)


def _from_version_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """Convert a manifest to version 2.

    Version 1 knew only AdamW, with one count of updates for all parameters, and never skipped data.
    """
    # Version 1 took that count from the first parameter, and so stored 0 if the embedding was frozen.
    updates = {"step": {"value": manifest["optimizer_updates"] or manifest["step"], "tensor": True}}
    names = [name.removeprefix("exp_avg/") for name in manifest["tensors"] if name.startswith("exp_avg/")]
    return manifest | {
        "optimizer": {"class": "torch.optim.adamw.AdamW", "scalars": dict.fromkeys(names, updates)},
        "trainer": manifest["trainer"] | {"best_step": None, "best_elsewhere": None, "skipped_steps": 0},
        "export_rounding": "stochastic",
    }


def _from_version_2(manifest: dict[str, Any]) -> dict[str, Any]:
    """Convert a manifest to version 3. In version 2, each stored shard was a range of whole weight rows."""

    def placed(shape: list[int], pieces: list[dict[str, Any]]) -> dict[str, Any]:
        rest = shape[1:]
        boxes = []
        for old in pieces:
            offsets = [old["row"]] + [0] * len(rest)
            boxes.append({"file": old["file"], "offsets": offsets, "sizes": [old["rows"], *rest]})
        return {"shape": shape, "pieces": boxes}

    return manifest | {"tensors": {name: placed(**entry) for name, entry in manifest["tensors"].items()}}


def _checksum(manifest: dict[str, Any]) -> str:
    """Return a manifest's checksum.

    The rule is the same in every format version, so that a later version and a damaged manifest are never confused.
    """
    return digest({key: value for key, value in manifest.items() if key != "checksum"})


def checkpoint_path(run: Path, step: int) -> Path:
    return run / f"checkpoint-{step}"


def list_checkpoints(run: Path) -> list[Path]:
    """Return a run's checkpoint folders, newest first."""
    folders = [path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(folders, key=step_of, reverse=True)


def readable(paths: list[Path]) -> list[Checkpoint]:
    """Open the folders that have a whole manifest of ours, and pass over the others."""
    checkpoints = []
    for path in paths:
        with contextlib.suppress(BadCheckpoint):
            checkpoints.append(open_checkpoint(path))
    return checkpoints


def step_of(path: Path) -> int:
    return int(path.name.rpartition("-")[2])


def named_checkpoint(name: str | Path) -> Checkpoint:
    """Open the checkpoint that the user named, or the newest checkpoint of the run that the user named."""
    path = Path(name).expanduser()
    if not path.is_dir():
        raise UserError(f"There is no checkpoint at {path}. Give a run's `checkpoint-N` folder.")
    if (path / "config.json").exists() and not list_checkpoints(path):
        raise UserError(f"{path} holds a model and no checkpoint. To train from it, give it as model_name_or_path.")
    if adapter_folder(path) and not list_checkpoints(path):
        raise UserError(f"{path} holds an adapter and no checkpoint. To train from it, give it as init_from_adapter.")
    try:
        return open_checkpoint(next(iter(list_checkpoints(path)), path))
    except BadCheckpoint as error:
        raise UserError(f"{error}. Give another `checkpoint-N` folder.") from None


def holds_model(folder: Path) -> bool:
    return (folder / "config.json").exists() or bool(adapter_folder(folder))


def checkpoint_in(name: str | Path) -> Checkpoint | None:
    """Return the checkpoint that a model's name stands for: the one that it names, or an unfinished run's newest."""
    path = Path(name).expanduser()
    if not os.path.isdir(path):
        return None
    settle(path)
    state = read_metadata(path).get("state")
    if state == "finished" or (state is None and holds_model(path)):
        return None
    if state and not list_checkpoints(path):
        raise UserError(f"The run in {path} is {state}, and has no model or checkpoint yet. Wait for its first save.")
    return named_checkpoint(path) if list_checkpoints(path) or (path / MANIFEST).exists() else None


def write_manifest(folder: Path, content: dict[str, Any]) -> None:
    manifest = {"format": FORMAT, "format_version": FORMAT_VERSION, **content}
    write_json(folder / MANIFEST, {**manifest, "checksum": _checksum(manifest)})


def read_form(assets: dict[str, bytes]) -> dict[str, Any]:
    """Return the stored `pieces` of each parameter that has another form in files, and those that stay `float32`."""
    form = {"pieces": {}, "float32": [], **json.loads(assets.get(FORM, "{}"))}
    check_version(Path(FORM), form, FORM_VERSION)
    return form


def text_files_of(name: str) -> Path:
    """Return the folder with a model's tokenizer and generation settings. This needs no torch."""
    checkpoint = checkpoint_in(name)
    if checkpoint:
        return checkpoint.assets
    folder = fetch(name)
    return adapter_folder(folder) or folder
