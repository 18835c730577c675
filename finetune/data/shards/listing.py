"""This module lists the shards that a folder holds, from the index.json files in it and in its sub-folders.

It checks those indexes, and that each shard is there at its listed size. It reads no shard.
"""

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
VALIDATION = "validation"  # This sub-folder has the held-out data as shards.
HELD_OUT_RECORDS = "validation.jsonl"  # This file has the held-out data as records.
_SIZE_LIMIT = 2**40
_SCALAR_ENCODING = re.compile(r"u?int\d*|float\d*|str")
# For a missing folder of one of these names, the error says where the shipped recipes' data comes from.
_PUBLIC = {
    "bookclaim": "\nFor the public BookClaim data, N is 131072 and the input is the Hub dataset chtmp223/CLIPPER.",
    "prolong-ultrachat-64K": "\nProLong publishes its own as shards:\n"
    "  hf download princeton-nlp/prolong-ultrachat-64K --repo-type dataset --local-dir {folder}",
}


@dataclass(frozen=True)
class ShardFile:
    """A file, with the size and the hashes that the index lists for it."""

    path: Path
    size: int
    hashes: dict[str, str]


@dataclass(frozen=True)
class Shard:
    """One entry of an index."""

    raw: ShardFile
    packed: ShardFile | None  # This is the compressed file, if the index lists one.
    compression: str
    rows: int
    columns: tuple[Column, ...]

    @property
    def on_disk(self) -> ShardFile:
        """This is the file to read.

        mosaicml-streaming leaves unpacked copies beside compressed shards, at times half written. So the compressed
        file is preferred.
        """
        if self.packed and (os.path.exists(self.packed.path) or not os.path.exists(self.raw.path)):
            return self.packed
        return self.raw

    @property
    def has_mask(self) -> bool:
        return any(map(self.has, TARGETS))

    def has(self, name: str) -> bool:
        return any(column.name == name for column in self.columns)


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < _SIZE_LIMIT:
        raise ValueError(f"{value!r} is not a size")
    return value


def _stored(folder: Path, entry: dict[str, Any]) -> ShardFile:
    name = Path(entry["basename"])
    if name.is_absolute() or ".." in name.parts or not str(name).isprintable():
        raise ValueError(f"the shard name {str(name)!r} is not a path inside the folder")
    size = _count(entry["bytes"])
    hashes = {str(algorithm): str(value) for algorithm, value in entry["hashes"].items()}
    return ShardFile(folder / name, size, hashes)


def _is_passed_over(column: Column, needed: tuple[str, ...]) -> bool:
    """Return whether a column must not be read, although the reader knows its name."""
    if column.name not in NEEDED or column.name in BASIC_COLUMNS:
        return False
    # One value for a whole row, such as the label of a class, marks no tokens.
    return column.name not in needed or bool(_SCALAR_ENCODING.fullmatch(column.encoding))


def _columns(entry: dict[str, Any], needed: tuple[str, ...]) -> tuple[Column, ...]:
    columns = []
    for name, encoding, size in zip(
        entry["column_names"], entry["column_encodings"], entry["column_sizes"], strict=True
    ):
        column = Column(str(name), str(encoding), None if size is None else _count(size))
        if _is_passed_over(column, needed):
            column = replace(column, name="")  # A column without a name is never read.
        columns.append(column)
    return tuple(columns)


def _shard(folder: Path, entry: dict[str, Any], needed: tuple[str, ...]) -> Shard:
    if entry["format"] != "mds":
        raise Damaged(f"its shards have the format {entry['format']!r}. Write them with MDSWriter")
    columns = _columns(entry, needed)
    for column in columns:
        if column.name in NEEDED:
            check_encoding(column)
    packed = _stored(folder, entry["zip_data"]) if entry.get("zip_data") else None
    raw = _stored(folder, entry["raw_data"])
    rows = _count(entry["samples"])
    shard = Shard(raw, packed, str(entry.get("compression")), rows, columns)
    if not shard.has("input_ids"):
        names = ", ".join(column.name for column in columns)
        raise Damaged(f"there is no 'input_ids' column, only {names}. Tokenize the data with `finetune pack`")
    return shard


def read_index(path: Path, needed: tuple[str, ...] = NEEDED) -> list[Shard]:
    """Return the shards that one index.json lists. Beyond the basic columns, only the `needed` ones will be read."""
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
    """Return the shards in a folder's sub-folders, apart from hidden folders and the data that `pack` held out."""
    shards = []
    for child in sorted(folder.iterdir()):
        is_held_out = child.name == VALIDATION and (folder / MANIFEST).exists()
        if not child.is_dir() or child.name.startswith(".") or is_held_out:
            continue
        if child.resolve() not in seen:
            shards += _find(child, seen | {child.resolve()}, needed)
    return shards


def _is_present(shard: Shard) -> bool:
    return os.path.exists(shard.on_disk.path)


def _find(folder: Path, seen: frozenset[Path], needed: tuple[str, ...]) -> list[Shard]:
    """Return the shards in and under a folder. `seen` has the folders on the way here, since links may form a loop."""
    index = folder / "index.json"
    nested = _nested(folder, seen, needed)
    if not index.exists():
        return nested
    listed = read_index(index, needed)
    known = {shard.raw.path for shard in listed}
    unlisted = [shard for shard in nested if shard.raw.path not in known]
    if not unlisted:
        return listed
    if listed and all(shard.raw.path.parent == folder and _is_present(shard) for shard in listed):
        log.warning(f"{unlisted[0].raw.path.parent} is a dataset of its own, and is not read as part of {folder}.")
        return listed

    # This is a merged index that is stale or has wrong paths. A shard that it lists and no sub-folder accounts for is
    # kept, so that it is reported if it is missing.
    log.warning(f"{index} leaves out {unlisted[0].on_disk.path}, so the indexes of its sub-folders are used.")
    nested_paths = {shard.raw.path for shard in nested}
    unlisted_files = {(shard.raw.path.name, shard.raw.size) for shard in unlisted}

    def is_accounted_for(shard: Shard) -> bool:
        if shard.raw.path in nested_paths:
            return True
        return not _is_present(shard) and (shard.raw.path.name, shard.raw.size) in unlisted_files

    return [shard for shard in listed if not is_accounted_for(shard)] + nested


def _no_rows(folder: Path) -> UserError:
    return UserError(f"{folder} holds no index.json that lists any rows. Make shards with `finetune pack`.")


def check_present(folder: Path) -> None:
    """Refuse a path that is plainly no folder of shards. This is quick, since it looks at no shard."""
    settle(folder)
    if folder.is_file():
        raise UserError(
            f"{folder} is a file, and shards are a folder. Give that folder, or if this is a chat file, pack it:\n"
            f"  {command('pack', folder)} --tokenizer MODEL --max_length N --output_dir NEW_FOLDER"
        )
    if not folder.is_dir():
        quoted = shlex.quote(str(folder))
        public_source = _PUBLIC.get(folder.name, "").format(folder=quoted)
        raise UserError(
            f"There is no folder of shards at {folder}. Point to yours, or make them from a chat file with\n"
            f"  finetune pack chats.jsonl --tokenizer MODEL --max_length N --output_dir {quoted}{public_source}"
        )
    has_index = any(folder.glob("**/index.json"))
    # The glob does not follow links, so an index may still lie behind one.
    if not has_index and not any(path.is_symlink() for path in folder.iterdir()):
        raise _no_rows(folder)
    if (folder / "index.json").exists():
        read_index(folder / "index.json", BASIC_COLUMNS)


def list_shards(folder: Path, needed: tuple[str, ...] = NEEDED) -> list[Shard]:
    """Return every shard with rows under a folder, after checking that each exists at its listed size."""
    check_present(folder)
    shards = [shard for shard in _find(folder, frozenset({folder.resolve()}), needed) if shard.rows]
    if not shards:
        raise _no_rows(folder)
    for shard in shards:
        file = shard.on_disk
        if not os.path.isfile(file.path):
            raise UserError(f"The shard {file.path} is missing. Copy or write the dataset again.")
        size = file.path.stat().st_size
        if size != file.size:
            raise UserError(f"The shard {file.path} has {size} bytes, but its index lists {file.size}. Copy it again.")
        if shard.has_mask != shards[0].has_mask:
            raise UserError(
                f"Only one of {shards[0].on_disk.path} and {file.path} has a 'mask'. Give them as separate datasets."
            )
    return shards
