"""A Hugging Face model's files, written one tensor at a time into a folder that may also hold the user's own."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import xxhash
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError, deserialize, safe_open

from finetune import __version__
from finetune.checkpoint.assets import FORM, UNTOUCHED, as_json
from finetune.checkpoint.storage import write_safetensors
from finetune.console import log
from finetune.errors import UserError
from finetune.model import adapters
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
_MARKS = ("config.json", adapters.CONFIG)  # written last, so that either marks a whole export

Shapes = dict[str, list[int]]


def plan_files(shapes: Shapes, dtype: torch.dtype, assets: dict[str, bytes], limit: int) -> dict[str, Shapes]:
    """Which tensors go into which file, in the order in which they are written."""
    if adapters.CONFIG in assets:
        return {adapters.WEIGHTS: shapes}
    split = split_state_dict_into_shards_factory(
        shapes,
        get_storage_size=lambda shape: math.prod(shape) * dtype.itemsize,
        # Beside a file of the plain name, transformers would not read the index.
        filename_pattern="model-trained{suffix}.safetensors" if UNTOUCHED in assets else "model{suffix}.safetensors",
        max_shard_size=limit,
    )
    place = {name: number for number, name in enumerate(shapes)}
    files = sorted(split.filename_to_tensors.items(), key=lambda item: place[item[1][0]])
    return {file: {name: shapes[name] for name in names} for file, names in files}


def _index(files: dict[str, Shapes], dtype: torch.dtype, untouched: bytes | None) -> bytes:
    total = sum(math.prod(shape) for held in files.values() for shape in held.values()) * dtype.itemsize
    weight_map = {name: file for file, held in files.items() for name in held}
    for name, tensor in deserialize(untouched) if untouched else ():
        weight_map[name], total = UNTOUCHED, total + len(tensor["data"])
    return as_json({"metadata": {"total_size": total}, "weight_map": weight_map})


def _model_card(about: dict[str, Any], dtype: str, is_adapter: bool) -> bytes:
    library, title = ("peft", "Adapter") if is_adapter else ("transformers", "Fine-tuned model")
    facts = {**about["summary"], "steps done": about.get("step"), "weights stored as": dtype}
    # As an indented block, users' names and paths stay text.
    lines = "".join(f"    {key}: {json.dumps(value)}\n" for key, value in facts.items() if value is not None)
    return (
        f"---\nlibrary_name: {library}\ntags: [long-finetune]\n---\n\n# {title}\n\n"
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
    for name, entry in sorted(_recorded(folder).items(), key=lambda item: item[0] not in _MARKS):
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
    """Write the weights that `tensor` gives, already rounded."""

    def checked(name: str) -> torch.Tensor:
        result = tensor(name)
        if dtype == torch.float16 and not result.isfinite().all():
            raise UserError(f"{name} has values too large for float16. Export as bfloat16 or float32.")
        return result

    spelt = str(dtype).removeprefix("torch.")
    with writing(folder):
        _remove_ours(folder)
    small = {name: data for name, data in sorted(assets.items()) if name not in (*_MARKS, FORM)}
    small[SECOND_CARD if (folder / CARD).exists() else CARD] = _model_card(about, spelt, adapters.CONFIG in assets)
    if len(files) > 1 or UNTOUCHED in assets:
        small[INDEX] = _index(files, dtype, assets.get(UNTOUCHED))
    if adapters.CONFIG in assets:
        small[adapters.CONFIG] = assets[adapters.CONFIG]
    else:
        stored_as = {"dtype": spelt, "torch_dtype": spelt, "transformers_version": _CONFIG_VERSION}
        small["config.json"] = as_json(json.loads(assets["config.json"]) | stored_as)

    for name in sorted({*files, *small, SINGLE_FILE, INDEX, *_MARKS}):  # the last would be loaded in our place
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
    names = set(_recorded(folder)) or {_MARKS[(folder / adapters.CONFIG).exists()]}
    for name in sorted(names - {CARD, SECOND_CARD}):
        if not (folder / name).is_file() or not (folder / name).stat().st_size:
            return f"{name} is missing"
        if name.endswith(".json") and not _parses(folder / name):
            return f"{name} is cut short"
    try:
        if adapters.CONFIG in names:
            safe_open(folder / adapters.WEIGHTS, "pt")
        else:
            SourceWeights(folder)
    except (UserError, SafetensorError, OSError):
        return "its weights are missing or cut short"
    return None


def _parses(path: Path) -> bool:
    try:
        read_json(path)
    except UserError:
        return False
    return True
