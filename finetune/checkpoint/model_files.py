"""A Hugging Face model's files, written one tensor at a time into a folder that may also hold the user's own."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import xxhash
from huggingface_hub import split_state_dict_into_shards_factory

from finetune import __version__
from finetune.checkpoint.storage import write_safetensors
from finetune.console import log
from finetune.errors import UserError
from finetune.model.weights import INDEX, SINGLE_FILE, SourceWeights
from finetune.storage import (
    atomic_file,
    check_version,
    hash_file,
    read_json,
    set_aside,
    sync_folder,
    write_json,
    writing,
)

FILE_BYTES = 5 * 10**9
RECORD, RECORD_VERSION = ".export.json", 1  # lists the files that we wrote, which are the only ones that we replace
CARD, SECOND_CARD = "README.md", "README.long-finetune.md"
# For a config that names no version, or one from 4.57.3 to 4.57.6, transformers 4.57 advises `fix_mistral_regex`, which
# would change the tokens that the model was trained on.
_CONFIG_VERSION = "5.0.0"

Shapes = dict[str, list[int]]


def plan_files(shapes: Shapes, dtype: torch.dtype, limit: int = FILE_BYTES) -> dict[str, Shapes]:
    """Which tensors go into which file, in the order in which they are written."""
    split = split_state_dict_into_shards_factory(
        shapes,
        get_storage_size=lambda shape: math.prod(shape) * dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=limit,
    )
    return {file: {name: shapes[name] for name in names} for file, names in split.filename_to_tensors.items()}


def _json(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def _model_card(about: dict[str, Any], dtype: str) -> bytes:
    facts = {**about["summary"], "steps done": about["step"], "weights stored as": dtype}
    # As an indented block, users' names and paths stay text.
    lines = "".join(f"    {key}: {json.dumps(value)}\n" for key, value in facts.items())
    return (
        "---\nlibrary_name: transformers\ntags: [long-finetune]\n---\n\n# Fine-tuned model\n\n"
        f"Trained with long-finetune {__version__}. The base model's licence applies.\n\n{lines}"
    ).encode()


def _recorded(folder: Path) -> dict[str, Any]:
    """File -> its size and checksum, or None for weights that were still being written."""
    record = read_json(folder / RECORD) if _parses(folder / RECORD) else {}
    check_version(folder / RECORD, record, RECORD_VERSION)
    return {
        name: entry
        for name, entry in record.get("files", {}).items()
        if ".." not in Path(name).parts and name[0] != "/"
    }


def _remove_ours(folder: Path) -> None:
    """Delete an earlier export, but for any small file that the user has edited since."""
    for name, entry in sorted(_recorded(folder).items(), key=lambda item: item[0] != "config.json"):
        path = folder / name
        if path.is_file() and (name.endswith(".safetensors") or hash_file(path, xxhash.xxh3_64()) == entry["xxh3_64"]):
            path.unlink()


def write_model(
    folder: Path,
    files: dict[str, Shapes],
    tensor: Callable[[str], torch.Tensor],
    dtype: torch.dtype,
    assets: dict[str, bytes],
    about: dict[str, Any],
) -> None:
    """Write the weights that `tensor` gives, already rounded. `config.json` comes last, and so marks a whole model."""

    def checked(name: str) -> torch.Tensor:
        result = tensor(name)
        if dtype == torch.float16 and not result.isfinite().all():
            raise UserError(f"{name} has values too large for float16. Export as bfloat16 or float32.")
        return result

    spelt = str(dtype).removeprefix("torch.")
    with writing(folder):
        _remove_ours(folder)
    small = {name: data for name, data in sorted(assets.items()) if name != "config.json"}
    small[SECOND_CARD if (folder / CARD).exists() else CARD] = _model_card(about, spelt)
    if len(files) > 1:
        total = sum(math.prod(shape) for held in files.values() for shape in held.values()) * dtype.itemsize
        weight_map = {name: file for file, held in files.items() for name in held}
        small[INDEX] = _json({"metadata": {"total_size": total}, "weight_map": weight_map})
    config = json.loads(assets["config.json"])
    small["config.json"] = _json(
        config | {"dtype": spelt, "torch_dtype": spelt, "transformers_version": _CONFIG_VERSION}
    )

    for name in sorted({*files, *small, SINGLE_FILE, INDEX}):  # either of the last two would be loaded in our place
        if (folder / name).exists():
            moved = set_aside(folder / name, "kept")
            log.warning(f"The export needs the name {folder / name}. The file that was there is now {moved.name}.")
    listed: dict[str, Any] = dict.fromkeys(files)
    listed |= {name: {"size": len(data), "xxh3_64": xxhash.xxh3_64_hexdigest(data)} for name, data in small.items()}
    write_json(folder / RECORD, {"format_version": RECORD_VERSION, "files": listed})
    for file, held in files.items():
        listed[file] = write_safetensors(folder / file, held, dtype, checked)
    write_json(folder / RECORD, {"format_version": RECORD_VERSION, "files": listed})
    for name, data in small.items():
        with atomic_file(folder / name) as target:
            target.write(data)
    sync_folder(folder)


def model_damage(folder: Path) -> str | None:
    """What an exported model lacks, if anything. It reads no weights, and lets the user edit the small files."""
    for name in {"config.json", *_recorded(folder)} - {CARD, SECOND_CARD}:
        if not (folder / name).is_file() or not (folder / name).stat().st_size:
            return f"{name} is missing"
        if name.endswith(".json") and not _parses(folder / name):
            return f"{name} is cut short"
    try:
        SourceWeights(folder)
    except UserError:
        return "its weights are missing or cut short"
    return None


def _parses(path: Path) -> bool:
    try:
        read_json(path)
    except UserError:
        return False
    return True
