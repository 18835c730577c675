"""Models, configs and tokenizers by folder or by Hub name."""

import os
import re
from pathlib import Path

from finetune.errors import UserError, first_line, nearest

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model"]
_IN_SUBFOLDERS = ["*/*.json", "*/*.safetensors"]  # other formats of the model; named chat templates are wanted


def _no_folder(name: str, path: Path) -> str:
    beside = [entry.name for entry in path.parent.glob("*") if os.path.isdir(entry)]
    return f"There is no folder '{name}'.{nearest(path.name, beside)}"


def fetch(name: str, revision: str | None = None, weights: bool = False) -> Path:
    """The local folder of `name`, downloaded if need be. With no network, the Hub's cache serves."""
    path = Path(name).expanduser()
    if path.exists():
        return path if path.is_dir() else path.parent
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UserError(f"{_no_folder(name, path)} Give a model's folder, or its name on the Hugging Face Hub.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    patterns = [*_SMALL_FILES, "model*.safetensors", "adapter_model.safetensors"] if weights else _SMALL_FILES
    disable_progress_bars()  # every rank would draw its own
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=_IN_SUBFOLDERS))
    except Exception as error:  # the Hub's errors share no base class across the versions that we support
        raise UserError(
            f"{_no_folder(name, path)} Cannot get '{name}' from the Hugging Face Hub either: {first_line(error)}\n"
            f"If the model is gated, request access at https://huggingface.co/{name} and run `hf auth login`. "
            f"On a node with no network, run `hf download {name}` elsewhere first, with the same HF_HOME. "
            "Or give the path of a local copy."
        ) from error
