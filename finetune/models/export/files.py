"""A Hugging Face model's files, written one tensor at a time into a folder that may also hold the user's own."""

import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError, deserialize, safe_open

from finetune import __version__
from finetune.models import adapter as adapters
from finetune.models.checkpoint.storage import write_safetensors
from finetune.models.export.assets import FORM, as_json
from finetune.models.weight_files import INDEX, SINGLE_FILE, UNTOUCHED, SourceWeights
from finetune.support.console import log
from finetune.support.errors import UserError
from finetune.support.files import (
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
RECORD, RECORD_VERSION = ".export.json", 2  # lists the files that we wrote, which are the only ones that we replace
CARD, SECOND_CARD = "README.md", "README.long-finetune.md"
# For a config that names no version, or one from 4.57.3 to 4.57.6, transformers 4.57 advises `fix_mistral_regex`, which
# would change the tokens that the model was trained on.
_CONFIG_VERSION = "5.0.0"
_MARKS = ("config.json", adapters.CONFIG)  # written last, so that either marks a whole export

Shapes = dict[str, list[int]]


@dataclass(frozen=True)
class Tensors:
    """The stored tensors of an export. `read` gives one, already rounded to the type that `dtype_of` names."""

    files: dict[str, Shapes]
    read: Callable[[str], torch.Tensor]
    dtype: torch.dtype  # of most
    dtype_of: Callable[[str], torch.dtype]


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


def _index(tensors: Tensors, untouched: bytes | None) -> bytes:
    files, dtype_of = tensors.files, tensors.dtype_of
    total = sum(math.prod(shape) * dtype_of(name).itemsize for held in files.values() for name, shape in held.items())
    weight_map = {name: file for file, held in files.items() for name in held}
    for name, tensor in deserialize(untouched) if untouched else ():
        weight_map[name], total = UNTOUCHED, total + len(tensor["data"])
    return as_json({"metadata": {"total_size": total}, "weight_map": weight_map})


def _model_card(about: dict[str, Any], dtype: str, is_adapter: bool) -> bytes:
    library, title = ("peft", "Adapter") if is_adapter else ("transformers", "Fine-tuned model")
    if about.get("step") == 0 and not about["summary"].get("parent checkpoint"):
        title = "The starting weights, before any training"
    facts = {**about["summary"], "steps done": about.get("step"), "weights stored as": dtype}
    # As an indented block, users' names and paths stay text.
    lines = "".join(f"    {key}: {json.dumps(value)}\n" for key, value in facts.items() if value is not None)
    return (
        f"---\nlibrary_name: {library}\ntags: [long-finetune]\n---\n\n# {title}\n\n"
        f"Trained with long-finetune {__version__}. The base model's licence applies.\n\n{lines}"
    ).encode()


def _record(folder: Path) -> dict[str, Any]:
    record = read_json(folder / RECORD) if _parses(folder / RECORD) else {}
    check_version(folder / RECORD, record, RECORD_VERSION)
    return record


def _recorded(folder: Path) -> dict[str, Any]:
    """File -> its size and checksum, or the target of a link, or None for weights that were still being written."""
    files = _record(folder).get("files", {})
    return {name: entry for name, entry in files.items() if ".." not in Path(name).parts and name[0] != "/"}


def _is_unchanged(path: Path, entry: dict[str, Any] | None) -> bool:
    if entry and "link" in entry:
        return path.is_symlink() and os.readlink(path) == entry["link"]
    return path.is_file() and (entry is None or hash_file(path, xxhash.xxh3_64()) == entry["xxh3_64"])


def remove_export(folder: Path) -> None:
    """Delete an earlier export, but for any file that the user has edited since."""
    for name, entry in sorted(_recorded(folder).items(), key=lambda item: item[0] not in _MARKS):
        if _is_unchanged(folder / name, entry):
            with writing(folder):
                (folder / name).unlink()


def exporting_runs(folder: Path) -> set[str | None]:
    """Which runs' exports the folder holds. None stands for one that did not say."""
    return {_record(place).get("run") for place in (folder, folder / adapters.SUBFOLDER) if _recorded(place)}


def holds_model(folder: Path) -> bool:
    return (folder / "config.json").exists() or bool(adapters.adapter_folder(folder))


def write_model(
    folder: Path, tensors: Tensors, assets: dict[str, bytes], about: dict[str, Any], links: dict[str, Path]
) -> None:
    def checked(name: str) -> torch.Tensor:
        result = tensors.read(name)
        if result.numel() and not torch.stack(result.aminmax()).isfinite().all():
            cause = "too large for float16. Export as bfloat16 or float32"
            cause = cause if result.dtype == torch.float16 else "that are not finite. Export an earlier checkpoint"
            raise UserError(f"{name} has values {cause}.")
        return result

    files, spelt = tensors.files, str(tensors.dtype).removeprefix("torch.")
    remove_export(folder)
    small = {name: data for name, data in sorted(assets.items()) if name not in (*_MARKS, FORM)}
    small[SECOND_CARD if (folder / CARD).exists() else CARD] = _model_card(about, spelt, adapters.CONFIG in assets)
    if len(files) > 1 or UNTOUCHED in assets:
        small[INDEX] = _index(tensors, assets.get(UNTOUCHED))
    if adapters.CONFIG in assets:
        small[adapters.CONFIG] = assets[adapters.CONFIG]
    else:
        small["config.json"] = served_config(assets["config.json"], spelt)
    for name in sorted({*files, *small, *links, SINGLE_FILE, INDEX, *_MARKS}):  # the last would be loaded in our place
        if os.path.lexists(folder / name):
            moved = set_aside(folder / name, "kept")
            log.warning(f"The export needs the name {folder / name}. The file that was there is now {moved.name}.")

    listed: dict[str, Any] = dict.fromkeys(files) | {name: {"link": str(target)} for name, target in links.items()}
    listed |= {name: {"size": len(data), "xxh3_64": xxhash.xxh3_64_hexdigest(data)} for name, data in small.items()}
    record = {"format_version": RECORD_VERSION, "run": about.get("run"), "files": listed}
    write_json(folder / RECORD, record)
    for file, held in files.items():
        listed[file] = write_safetensors(folder / file, held, tensors.dtype_of, checked)
        write_json(folder / RECORD, record)
    for name, target in links.items():
        with writing(folder / name):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).symlink_to(target)
    for name, data in small.items():
        with atomic_file(folder / name) as file_to_write:
            file_to_write.write(data)
    sync_folder(folder)


def served_config(config: bytes, dtype: str) -> bytes:
    return as_json(json.loads(config) | {"dtype": dtype, "torch_dtype": dtype, "transformers_version": _CONFIG_VERSION})


def model_damage(folder: Path, thorough: bool = False) -> str | None:
    """What an exported model lacks, if anything. The user may edit the small files. Only `thorough` reads weights."""
    if (inner := folder / adapters.SUBFOLDER / RECORD).exists():
        problem = model_damage(inner.parent, thorough)
        activated = not problem and read_json(inner.parent / adapters.CONFIG).get("alora_invocation_tokens")
        if problem or activated:  # which has no merged model
            return problem
    recorded = {name: entry for name, entry in _recorded(folder).items() if not (entry and "link" in entry)}
    names = set(recorded) or {_MARKS[(folder / adapters.CONFIG).exists()]}
    for name in sorted(names - {CARD, SECOND_CARD}):
        if not (folder / name).is_file() or not (folder / name).stat().st_size:
            return f"{name} is missing"
        if name.endswith(".json") and not _parses(folder / name):
            return f"{name} is cut short"
        if thorough and name.endswith(".safetensors") and not _is_unchanged(folder / name, recorded[name]):
            return f"{name} fails its checksum"
    try:
        if adapters.CONFIG in names:
            safe_open(folder / adapters.WEIGHTS, "pt")
            if (folder / "base" / RECORD).exists():
                return model_damage(folder / "base", thorough)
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
