"""Models, configs and tokenizers by folder or by Hub name."""

import contextlib
import functools
import os
import queue
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from finetune.support.errors import UserError, first_line, nearest
from finetune.support.files import write_text

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model"]
_IN_SUBFOLDERS = ["*/*.json", "*/*.safetensors"]  # other formats of the model; named chat templates are wanted


PATIENCE, PATIENCE_WITH_A_COPY = 30.0, 3.0  # seconds that the Hub has to answer


def _no_folder(name: str, path: Path) -> str:
    beside = [entry.name for entry in path.parent.glob("*") if os.path.isdir(entry)]
    return f"There is no folder '{name}'.{nearest(path.name, beside)}"


def _cached(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import snapshot_download

    with contextlib.suppress(OSError, ValueError):
        return Path(snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True))
    return None


@functools.cache
def _ask(name: str, revision: str | None) -> Any:
    """The Hub's listing of a model, or the error that came in its place.

    The client's own timeout starts again for each of a host's addresses, and does not cover the search for them.
    """
    from huggingface_hub import HfApi

    seconds = PATIENCE_WITH_A_COPY if _cached(name, revision) else PATIENCE
    answers: queue.Queue[Any] = queue.Queue()

    def ask() -> None:
        try:
            answers.put(HfApi().model_info(name, revision=revision, timeout=seconds))
        except Exception as error:
            answers.put(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        return answers.get(timeout=seconds)
    except queue.Empty:
        return TimeoutError(f"it did not answer within {seconds:.0f} s")


def _download(name: str, revision: str | None, commit: str, files: list[str]) -> Path:
    """Fetches `files` by name, as `from_pretrained` does. `snapshot_download` would ask for two more listings."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()  # every rank would draw its own
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(lambda file: hf_hub_download(name, file, revision=commit), files))
    snapshot = Path(paths[0].removesuffix(files[0]))
    if revision != commit:  # with no network, the cache finds a branch by this file
        write_text(snapshot.parents[1] / "refs" / (revision or "main"), commit)
    return snapshot


def _snapshot(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub.utils import filter_repo_objects

    listing, copy = _ask(name, revision), _cached(name, revision)
    if isinstance(listing, Exception):
        if copy:
            return copy
        raise listing
    listed = [file.rfilename for file in listing.siblings]
    files = list(filter_repo_objects(listed, allow_patterns=patterns, ignore_patterns=_IN_SUBFOLDERS))
    if not files:
        raise FileNotFoundError("it holds no config, tokenizer or safetensors file")
    if copy and copy.name == listing.sha and all((copy / file).exists() for file in files):
        return copy
    return _download(name, revision, listing.sha, files)


def fetch(name: str, revision: str | None = None, weights: bool = False) -> Path:
    """The local folder of `name`, downloaded if need be. With no network, the Hub's cache serves."""
    path = Path(name).expanduser()
    if path.exists():
        return path if path.is_dir() else path.parent
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UserError(f"{_no_folder(name, path)} Give a model's folder, or its name on the Hugging Face Hub.")
    patterns = [*_SMALL_FILES, "model*.safetensors", "adapter_model.safetensors"] if weights else _SMALL_FILES
    try:
        return _snapshot(name, revision, patterns)
    except Exception as error:  # the Hub's errors share no base class across the versions that we support
        raise UserError(
            f"{_no_folder(name, path)} Cannot get '{name}' from the Hugging Face Hub either: {first_line(error)}\n"
            f"If the model is gated, request access at https://huggingface.co/{name} and run `hf auth login`. "
            f"On a node with no network, run `hf download {name}` elsewhere first, with the same HF_HOME. "
            "Or give the path of a local copy."
        ) from error
