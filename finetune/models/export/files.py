"""Writing a Hugging Face model's files, one tensor at a time, into a folder that may also hold the user's files.

Each export has a record of the files that it wrote, with their checksums. A later export replaces only those files,
and only if the user has not edited them since.
"""

import json
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import xxhash
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError, deserialize, safe_open

from finetune import __version__
from finetune.models import adapter as adapters
from finetune.models.checkpoint.format import FORM, Checkpoint
from finetune.models.checkpoint.storage import write_listed, write_safetensors
from finetune.models.export.assets import as_json
from finetune.models.weight_files import UNTOUCHED, WeightFiles
from finetune.support.errors import UserError
from finetune.support.files import (
    check_version,
    hash_file,
    read_json,
    write_json,
)
from finetune.support.folders import StagedFolder, settle
from finetune.support.hub import INDEX, SINGLE_FILE

FILE_BYTES = 5 * 10**9  # Weights that are larger than this are split over several files.
RECORD = ".export.json"  # It lists the files that we wrote, which are the only ones that we replace.
_MAY_BE_ON_HUB = ("base model", "teacher", "reference")
RECORD_VERSION = 2
CARD = "README.md"
SECOND_CARD = "README.long-finetune.md"  # Our model card gets this name if README.md is the user's.
# For a config that names no version, or one from 4.57.3 to 4.57.6, transformers 4.57 advises `fix_mistral_regex`, which
# would change the tokens that the model was trained on.
_CONFIG_VERSION = "5.0.0"
_MARKS = ("config.json", adapters.CONFIG)  # They move in last, so either one marks a whole export.
LINKED_BASE = "base"  # The subfolder that an adapter names as its base model, where the real one would be wrong.
_PLACES = ("", LINKED_BASE, adapters.SUBFOLDER, f"{adapters.SUBFOLDER}/{LINKED_BASE}")  # Each may have a record.

Shapes = dict[str, list[int]]


@dataclass(frozen=True)
class Provenance:
    """Where some weights come from. A checkpoint's manifest and an export both record it."""

    owner: str | None = None  # Names the run or the Learner that made them. Only that one may replace them.
    step: int | None = None
    summary: dict[str, Any] = field(default_factory=dict)  # Facts for the model card.

    @staticmethod
    def of(checkpoint: Checkpoint) -> "Provenance":
        return Provenance(checkpoint.manifest.get("run"), checkpoint.step, checkpoint.manifest["summary"])

    def without_paths(self) -> "Provenance":
        """Return this with only the last part of each local path, for a card that may be uploaded."""

        def shortened(value: Any, may_be_on_hub: bool) -> Any:
            if isinstance(value, list):
                return [shortened(each, may_be_on_hub) for each in value]
            is_path = isinstance(value, str) and "/" in value and not (may_be_on_hub and _is_hub_name(value))
            return Path(value).name if is_path else value

        summary = {key: shortened(value, key in _MAY_BE_ON_HUB) for key, value in self.summary.items()}
        return replace(self, summary=summary)

    def to_manifest(self) -> dict[str, Any]:
        return {"step": self.step, "run": self.owner, "summary": self.summary}


@dataclass(frozen=True)
class ExportPlace:
    staging: Path  # Where the files are written.
    final: Path  # Where they will lie once the export is whole.

    def inside(self, name: str) -> "ExportPlace":
        return ExportPlace(self.staging / name, self.final / name)


@dataclass(frozen=True)
class Tensors:
    """The stored tensors of an export. `read` gives one, already rounded to the type that `dtype_of` names."""

    files: dict[str, Shapes]
    read: Callable[[str], torch.Tensor]
    dtype: torch.dtype  # The type of most of the tensors.
    dtype_of: Callable[[str], torch.dtype]


def _is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).exists()


def plan_files(shapes: Shapes, dtype: torch.dtype, assets: dict[str, bytes], limit: int) -> dict[str, Shapes]:
    """Decide which tensors go into which file. The result is in the order of writing."""
    if adapters.CONFIG in assets:
        return {adapters.WEIGHTS: shapes}
    split = split_state_dict_into_shards_factory(
        shapes,
        get_storage_size=lambda shape: math.prod(shape) * dtype.itemsize,
        # Beside a file of the plain name, transformers would not read the index.
        filename_pattern="model-trained{suffix}.safetensors" if UNTOUCHED in assets else "model{suffix}.safetensors",
        max_shard_size=limit,
    )
    position = {name: number for number, name in enumerate(shapes)}
    files = sorted(split.filename_to_tensors.items(), key=lambda item: position[item[1][0]])
    return {file: {name: shapes[name] for name in names} for file, names in files}


def _index(tensors: Tensors, untouched: bytes | None) -> bytes:
    """Return the index that names each tensor's file. `untouched` is the file of the tensors that do not train."""
    weight_map = {}
    total = 0
    for file, shapes in tensors.files.items():
        for name, shape in shapes.items():
            weight_map[name] = file
            total += math.prod(shape) * tensors.dtype_of(name).itemsize
    if untouched:
        for name, tensor in deserialize(untouched):
            weight_map[name] = UNTOUCHED
            total += len(tensor["data"])
    return as_json({"metadata": {"total_size": total}, "weight_map": weight_map})


def _record(folder: Path) -> dict[str, Any]:
    record = read_json(folder / RECORD) if _parses(folder / RECORD) else {}
    check_version(folder / RECORD, record, RECORD_VERSION)
    return record


def _recorded(folder: Path) -> dict[str, Any]:
    """Return each file's size and checksum, or a link's target. An export that was killed may list a file with None."""
    files = _record(folder).get("files", {})
    # A record must not be able to name a file outside its folder.
    return {name: entry for name, entry in files.items() if ".." not in Path(name).parts and name[0] != "/"}


def _is_unchanged(path: Path, entry: dict[str, Any] | None) -> bool:
    if entry and "link" in entry:
        return path.is_symlink() and os.readlink(path) == entry["link"]
    return path.is_file() and (entry is None or hash_file(path, xxhash.xxh3_64()) == entry["xxh3_64"])


def _model_card(provenance: Provenance, dtype: str, is_adapter: bool) -> bytes:
    library = "peft" if is_adapter else "transformers"
    title = "Adapter" if is_adapter else "Fine-tuned model"
    if provenance.step == 0 and not provenance.summary.get("parent checkpoint"):
        title = "The starting weights, before any training"
    facts = {**provenance.summary, "steps done": provenance.step, "weights stored as": dtype}
    # As an indented block, users' names and paths stay text.
    lines = "".join(f"    {key}: {json.dumps(value)}\n" for key, value in facts.items() if value is not None)
    base = str(provenance.summary.get("base model"))
    base_line = f"base_model: {base}\n" if _is_hub_name(base) else ""  # The Hub refuses a card that has a path there.
    return (
        f"---\n{base_line}library_name: {library}\ntags: [long-finetune]\n---\n\n# {title}\n\n"
        f"Trained with long-finetune {__version__}. The base model's licence applies.\n\n{lines}"
    ).encode()


def _earlier_export(folder: Path) -> set[Path]:
    """Return the files of an earlier export, apart from any that the user has edited since."""
    files = set()
    for name in _PLACES:
        place = folder / name
        if place != folder and place.is_symlink():
            continue
        recorded = _recorded(place)
        if recorded:
            files.add(place / RECORD)
            files |= {place / file for file, entry in recorded.items() if _is_unchanged(place / file, entry)}
    return files


def staged_export(folder: Path, check_folder: Callable[[], object]) -> StagedFolder:
    """Stage an export that replaces any earlier export in `folder`. `check_folder` may refuse just before that."""

    def replaceable() -> set[Path]:
        check_folder()
        return _earlier_export(folder)

    return StagedFolder(folder, replaceable, _MARKS, reserved=(SINGLE_FILE, INDEX, *_MARKS))


def export_owners(folder: Path) -> set[str | None]:
    """Return the owners of the exports in a folder. None stands for an export that does not say."""
    settle(folder)
    return {_record(place).get("run") for place in (folder, folder / adapters.SUBFOLDER) if _recorded(place)}


def write_model(
    place: ExportPlace,
    tensors: Tensors,
    assets: dict[str, bytes],
    provenance: Provenance,
    links: dict[str, Path] | None = None,
) -> None:
    """Write the files of one model or adapter, and the record that lists them."""

    def checked(name: str) -> torch.Tensor:
        values = tensors.read(name)
        if values.numel() and not torch.stack(values.aminmax()).isfinite().all():
            if values.dtype == torch.float16:
                raise UserError(f"{name} has values too large for float16. Export as bfloat16 or float32.")
            raise UserError(f"{name} has values that are not finite. Export an earlier checkpoint.")
        return values

    dtype = str(tensors.dtype).removeprefix("torch.")
    is_adapter = adapters.CONFIG in assets
    small = {name: data for name, data in sorted(assets.items()) if name != FORM}
    card = SECOND_CARD if _has_the_users_card(place.final) else CARD
    small[card] = _model_card(provenance, dtype, is_adapter)
    if len(tensors.files) > 1 or UNTOUCHED in assets:
        small[INDEX] = _index(tensors, assets.get(UNTOUCHED))
    if not is_adapter:
        small["config.json"] = served_config(assets["config.json"], dtype)

    listed: dict[str, Any] = {}
    for name, shapes in tensors.files.items():
        listed[name] = write_safetensors(place.staging / name, shapes, tensors.dtype_of, checked)
    for name, target in (links or {}).items():
        (place.staging / name).parent.mkdir(exist_ok=True)
        (place.staging / name).symlink_to(target)
        listed[name] = {"link": str(target)}
    for name, data in small.items():
        listed[name] = write_listed(place.staging / name, data)
    write_json(place.staging / RECORD, {"format_version": RECORD_VERSION, "run": provenance.owner, "files": listed})


def _has_the_users_card(folder: Path) -> bool:
    recorded = _recorded(folder)
    return (folder / CARD).exists() and not (CARD in recorded and _is_unchanged(folder / CARD, recorded[CARD]))


def served_config(config: bytes, dtype: str) -> bytes:
    """Return a config.json with the weights' type, under the keys of both transformers 4 and 5, and with a version."""
    return as_json(json.loads(config) | {"dtype": dtype, "torch_dtype": dtype, "transformers_version": _CONFIG_VERSION})


def model_damage(folder: Path, thorough: bool = False) -> str | None:
    """Return what is wrong with an exported model, if anything.

    The user may edit the small files, so their checksums do not count. Only a `thorough` check reads the weights.
    """
    settle(folder)
    inner = folder / adapters.SUBFOLDER
    if (inner / RECORD).exists():
        if problem := model_damage(inner, thorough):
            return problem
        if read_json(inner / adapters.CONFIG).get("alora_invocation_tokens"):
            return None  # An activated adapter has no merged model beside it.
    recorded = {name: entry for name, entry in _recorded(folder).items() if not (entry and "link" in entry)}
    names = set(recorded)
    if not names:
        names = {adapters.CONFIG if (folder / adapters.CONFIG).exists() else "config.json"}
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
            if (folder / LINKED_BASE / RECORD).exists():
                return model_damage(folder / LINKED_BASE, thorough)
            named_base = Path(str(read_json(folder / adapters.CONFIG).get("base_model_name_or_path")))
            if named_base == folder.resolve() / LINKED_BASE and not named_base.is_dir():
                return f"{LINKED_BASE}/ is missing"
        else:
            WeightFiles(folder)
    except (UserError, SafetensorError, OSError):
        return "its weights are missing or cut short"
    return None


def _parses(path: Path) -> bool:
    try:
        read_json(path)
    except UserError:
        return False
    return True
