"""Models, configs and tokenizers by folder or by Hub name."""

import contextlib
import functools
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from finetune.support.errors import UserError, first_line, nearest
from finetune.support.files import read_json, write_text
from finetune.support.folders import settle

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model"]
_WEIGHTS = ["model*.safetensors", "adapter_model.safetensors"]
_IN_SUBFOLDERS = ["*/*.json", "*/*.safetensors"]  # Other formats of the model. Named chat templates are wanted.
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"

# The seconds that the Hub has to answer.
PATIENCE = 30.0
PATIENCE_WITH_A_COPY = 3.0


def weight_file_names(folder: Path) -> set[str]:
    """Return the names of a model's weight files. As in transformers, a single file outranks an index."""
    if (folder / INDEX).exists() and not (folder / SINGLE_FILE).exists():
        return set(read_json(folder / INDEX).get("weight_map", {}).values())
    return {SINGLE_FILE}


def has_weights(folder: Path) -> bool:
    """Whether a folder has all the files of a model's or an adapter's weights."""
    if (folder / "adapter_model.safetensors").exists():
        return True
    names = weight_file_names(folder)
    return bool(names) and all((folder / name).exists() for name in names)


def _no_folder(name: str, path: Path) -> str:
    beside = [entry.name for entry in path.parent.glob("*") if os.path.isdir(entry)]
    return f"There is no folder '{name}'.{nearest(path.name, beside)}"


def _cached(name: str, revision: str | None, weights: bool) -> Path | None:
    """Return the copy in the Hub's cache, unless it lacks the weights and those are wanted."""
    from huggingface_hub import snapshot_download

    with contextlib.suppress(OSError, ValueError):
        copy = Path(snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True))
        return copy if not weights or has_weights(copy) else None
    return None


_listings: dict[tuple[str, str | None], Any] = {}


@functools.cache
def _ask(name: str, revision: str | None, seconds: float) -> Any:
    """Return the Hub's listing of a model, or the error that came in its place. Neither is asked for twice."""
    from huggingface_hub import HfApi

    try:
        if (name, revision) not in _listings:
            _listings[name, revision] = HfApi().model_info(name, revision=revision, timeout=seconds)
    except Exception as error:  # The Hub's errors share no base class across the versions that we support.
        return error
    return _listings[name, revision]


def _download(name: str, revision: str | None, commit: str, files: list[str]) -> Path:
    """Fetch `files` by name, as `from_pretrained` does. `snapshot_download` would ask for two more listings."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()  # Every rank would draw its own.
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(lambda file: hf_hub_download(name, file, revision=commit), files))
    snapshot = Path(paths[0].removesuffix(files[0]))
    if revision != commit:  # With no network, the cache finds a branch by this file.
        write_text(snapshot.parents[1] / "refs" / (revision or "main"), commit)
    return snapshot


def _snapshot(name: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub.utils import filter_repo_objects

    copy = _cached(name, revision, weights)
    listing = _ask(name, revision, PATIENCE_WITH_A_COPY if copy else PATIENCE)
    if isinstance(listing, Exception):
        if copy:
            return copy
        raise listing
    listed = [file.rfilename for file in listing.siblings]
    wanted = _SMALL_FILES + _WEIGHTS if weights else _SMALL_FILES
    files = list(filter_repo_objects(listed, allow_patterns=wanted, ignore_patterns=_IN_SUBFOLDERS))
    if not files:
        raise FileNotFoundError("it holds no config, tokenizer or safetensors file")
    if copy and copy.name == listing.sha and all((copy / file).exists() for file in files):
        return copy
    return _download(name, revision, listing.sha, files)


def fetch(name: str, revision: str | None = None, weights: bool = False) -> Path:
    """Return the local folder of `name`, downloaded if need be. With no network, the Hub's cache serves."""
    path = Path(name).expanduser()
    if path.exists():
        settle(path)
        return path if path.is_dir() else path.parent
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UserError(f"{_no_folder(name, path)} Give a model's folder, or its name on the Hugging Face Hub.")
    try:
        return _snapshot(name, revision, weights)
    except Exception as error:  # The Hub's errors share no base class across the versions that we support.
        raise UserError(
            f"{_no_folder(name, path)} Cannot get '{name}' from the Hugging Face Hub either: {first_line(error)}\n"
            f"If the model is gated, request access at https://huggingface.co/{name} and run `hf auth login`. "
            f"On a node with no network, run `hf download {name}` elsewhere first, with the same HF_HOME. "
            "Or give the path of a local copy."
        ) from error
