"""Which shards a folder holds, from its index files."""

import os
import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from finetune.data.columns import TARGETS
from finetune.data.shards.mds import BASIC_COLUMNS, NEEDED, Column, Damaged, check_encoding
from finetune.support.console import command, log
from finetune.support.errors import UserError
from finetune.support.files import read_json
from finetune.support.folders import settle

MANIFEST = "manifest.json"
VALIDATION, HELD_OUT = "validation", "validation.jsonl"  # as shards, and as records
# Where the data of the shipped recipes comes from.
_PUBLIC = {
    "bookclaim": "\nFor the public BookClaim data, N is 131072 and the input is the Hub dataset chtmp223/CLIPPER.",
    "prolong-ultrachat-64K": "\nProLong publishes its own as shards:\n"
    "  hf download princeton-nlp/prolong-ultrachat-64K --repo-type dataset --local-dir {folder}",
}


@dataclass(frozen=True)
class ShardFile:
    path: Path
    size: int
    hashes: dict[str, str]


@dataclass(frozen=True)
class Shard:
    raw: ShardFile
    packed: ShardFile | None
    compression: str
    rows: int
    columns: tuple[Column, ...]

    @property
    def on_disk(self) -> ShardFile:
        """The library leaves unpacked copies beside compressed shards, at times half written. The original wins."""
        if self.packed and (os.path.exists(self.packed.path) or not os.path.exists(self.raw.path)):
            return self.packed
        return self.raw

    @property
    def has_mask(self) -> bool:
        return any(map(self.has, TARGETS))

    def has(self, name: str) -> bool:
        return any(column.name == name for column in self.columns)


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**40:
        raise ValueError(f"{value!r} is not a size")
    return value


def _stored(folder: Path, entry: dict[str, Any]) -> ShardFile:
    name = Path(entry["basename"])
    if name.is_absolute() or ".." in name.parts or not str(name).isprintable():
        raise ValueError(f"the shard name {str(name)!r} is not a path inside the folder")
    return ShardFile(folder / name, _count(entry["bytes"]), {str(k): str(v) for k, v in entry["hashes"].items()})


def _shard(folder: Path, entry: dict[str, Any], needed: tuple[str, ...]) -> Shard:
    if entry["format"] != "mds":
        raise Damaged(f"its shards have the format {entry['format']!r}. Write them with MDSWriter")
    fields = zip(entry["column_names"], entry["column_encodings"], entry["column_sizes"], strict=True)
    columns = tuple(Column(str(name), str(kind), None if size is None else _count(size)) for name, kind, size in fields)
    # A column is not read once it has no name. One number for a whole row, as a class's label, marks no tokens.
    unread = [
        c
        for c in columns
        if c.name in NEEDED
        and c.name not in BASIC_COLUMNS
        and (c.name not in needed or re.fullmatch(r"u?int\d*|float\d*|str", c.encoding))
    ]
    columns = tuple(replace(column, name="") if column in unread else column for column in columns)
    for column in columns:
        if column.name in NEEDED:
            check_encoding(column)
    packed = _stored(folder, entry["zip_data"]) if entry.get("zip_data") else None
    raw, rows = _stored(folder, entry["raw_data"]), _count(entry["samples"])
    shard = Shard(raw, packed, str(entry.get("compression")), rows, columns)
    if not shard.has("input_ids"):
        names = ", ".join(column.name for column in columns)
        raise Damaged(f"there is no 'input_ids' column, only {names}. Tokenize the data with `finetune pack`")
    return shard


def read_index(path: Path, needed: tuple[str, ...] = NEEDED) -> list[Shard]:
    index = read_json(path)
    try:
        if index["version"] != 2:
            raise ValueError(f"version {index['version']!r} is not 2")
        return [_shard(path.parent, entry, needed) for entry in index["shards"]]
    except Damaged as error:
        raise UserError(f"{path}: {error}.") from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path} is not a whole MDS index ({error!r}). Copy or write it again.") from None


def _nested(folder: Path, seen: frozenset[Path], needed: tuple[str, ...]) -> list[Shard]:
    shards = []
    for child in sorted(folder.iterdir()):
        held_out = child.name == VALIDATION and (folder / MANIFEST).exists()
        if child.is_dir() and not child.name.startswith(".") and not held_out and child.resolve() not in seen:
            shards += _find(child, seen | {child.resolve()}, needed)
    return shards


def _find(folder: Path, seen: frozenset[Path], needed: tuple[str, ...]) -> list[Shard]:
    index = folder / "index.json"
    nested = _nested(folder, seen, needed)
    if not index.exists():
        return nested
    listed = read_index(index, needed)
    known = {shard.raw.path for shard in listed}
    unlisted = [shard for shard in nested if shard.raw.path not in known]
    if not unlisted:
        return listed
    if listed and all(s.raw.path.parent == folder and os.path.exists(s.on_disk.path) for s in listed):
        log.warning(f"{unlisted[0].raw.path.parent} is a dataset of its own, and is not read as part of {folder}.")
        return listed
    # A merged index that is stale or has wrong paths. Whatever it lists that no sub-folder accounts for must exist.
    log.warning(f"{index} leaves out {unlisted[0].on_disk.path}, so the indexes of its sub-folders are used.")
    found, moved = {s.raw.path for s in nested}, {(s.raw.path.name, s.raw.size) for s in unlisted}
    rest = [s for s in listed if s.raw.path not in found]
    return [s for s in rest if os.path.exists(s.on_disk.path) or (s.raw.path.name, s.raw.size) not in moved] + nested


def check_present(folder: Path) -> None:
    settle(folder)
    if folder.is_file():
        raise UserError(
            f"{folder} is a file, and shards are a folder. Give that folder, or if this is a chat file, pack it:\n"
            f"  {command('pack', folder)} --tokenizer MODEL --max_length N --output_dir NEW_FOLDER"
        )
    if not folder.is_dir():
        raise UserError(
            f"There is no folder of shards at {folder}. Point to yours, or make them from a chat file with\n"
            f"  finetune pack chats.jsonl --tokenizer MODEL --max_length N --output_dir {shlex.quote(str(folder))}"
            + _PUBLIC.get(folder.name, "").format(folder=shlex.quote(str(folder)))
        )
    if not next(folder.glob("**/index.json"), None) and not any(path.is_symlink() for path in folder.iterdir()):
        raise UserError(f"{folder} holds no index.json that lists any rows. Make shards with `finetune pack`.")
    if (folder / "index.json").exists():
        read_index(folder / "index.json", BASIC_COLUMNS)


def list_shards(folder: Path, needed: tuple[str, ...] = NEEDED) -> list[Shard]:
    """Every shard under a folder, each checked to exist at its listed size."""
    check_present(folder)
    shards = [shard for shard in _find(folder, frozenset({folder.resolve()}), needed) if shard.rows]
    if not shards:
        raise UserError(f"{folder} holds no index.json that lists any rows. Make shards with `finetune pack`.")
    for shard in shards:
        file = shard.on_disk
        if not os.path.isfile(file.path):
            raise UserError(f"The shard {file.path} is missing. Copy or write the dataset again.")
        if (found := file.path.stat().st_size) != file.size:
            raise UserError(f"The shard {file.path} has {found} bytes, but its index lists {file.size}. Copy it again.")
        if shard.has_mask != shards[0].has_mask:
            raise UserError(
                f"Only one of {shards[0].on_disk.path} and {file.path} has a 'mask'. Give them as separate datasets."
            )
    return shards
