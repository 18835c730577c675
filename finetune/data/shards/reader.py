"""This module reads a folder of MDS shards as a sequence of rows.

A row is a packed sequence: the tokens of one or more documents, with each document's span and a mask of the targets.
Other tools write shards too, so every row is checked as it is read.
"""

import bisect
import hashlib
import itertools
import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from finetune.data.columns import COLUMNS, documents_and_targets
from finetune.data.shards.compression import unpack
from finetune.data.shards.listing import MANIFEST, Shard, ShardFile, list_shards
from finetune.data.shards.mds import NEEDED, RECORD_COLUMNS, UNITS, Damaged, read_columns
from finetune.data.shards.remote import fetch_remote, is_remote
from finetune.support.errors import UserError
from finetune.support.files import check_version, digest, hash_file, read_json
from finetune.support.store import KeyedStore, existing

FORMAT = "long-finetune/shards"
# Version 2 added the units, version 3 the records' columns, and version 4 the column of a teacher's prompt.
FORMAT_VERSION = 4
_HASHES = {name: getattr(xxhash, name) for name in xxhash.algorithms_available}
_HASHES |= {name: getattr(hashlib, name) for name in hashlib.algorithms_guaranteed if not name.startswith("shake")}


@dataclass(frozen=True)
class Row:
    """A packed sequence of documents."""

    ids: np.ndarray  # (tokens,) int32
    spans: np.ndarray  # (documents, 2) These are each document's start and end.
    mask: np.ndarray | None  # (tokens,) bool
    units: np.ndarray  # (documents,) These are unit ids, which `data/groups.py` explains.
    columns: tuple[dict[str, Any], ...] = ()  # This has each document's columns, or is empty if the shard has none.

    def documents(self, use_mask: bool) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each document's ids, and which of them are targets. A document's first token is never a target."""
        targets = self.mask.copy() if use_mask and self.mask is not None else np.ones(len(self.ids), bool)
        targets[self.spans[:, 0]] = False
        return [(self.ids[start:end], targets[start:end]) for start, end in self.spans.tolist()]


def _checked_columns(given: Any, targets: int) -> dict[str, Any]:
    """Return one document's columns. Each must be one value, or a list with a number for each target."""
    if not isinstance(given, dict):
        raise Damaged(f"'{RECORD_COLUMNS}' should have an object for each document")
    for name, value in given.items():
        is_numbers = isinstance(value, list) and all(isinstance(item, int | float) for item in value)
        if not (isinstance(value, str | int | float) or (is_numbers and len(value) == targets)):
            raise Damaged(f"a document's '{name}' should be one value, or a number for each of its {targets} targets")
    return {name: np.array(value, np.float32) if isinstance(value, list) else value for name, value in given.items()}


def _check_ids(ids: np.ndarray) -> None:
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise Damaged(f"'input_ids' should be a flat list of integers, but is {ids.dtype} of shape {ids.shape}")
    if ids.size and not 0 <= ids.min() <= ids.max() < 2**31:
        wrong_id = ids.min() if ids.min() < 0 else ids.max()
        raise Damaged(f"'input_ids' holds {wrong_id}, which is not a token id")


def _spans_and_targets(values: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a row's (documents, 2) spans, and the (tokens,) targets that columns other than 'mask' mark, if any do."""
    ids = values["input_ids"]
    spans = np.array([[0, len(ids)]])
    targets = None
    columns = {name: value for name, value in values.items() if name in COLUMNS and name != "mask"}
    if len(ids) and columns:
        try:
            spans, targets = documents_and_targets(ids, columns)
        except ValueError as error:
            raise Damaged(str(error)) from None

    # 'indices' outranks the other columns that part documents, but padding still stays out.
    if "indices" in values and "attention_mask" in values:
        spans = values["indices"].clip(spans.min(), spans.max())
    elif "indices" in values:
        spans = values["indices"]
    if spans.ndim != 2 or spans.shape[1] != 2 or spans.dtype.kind not in "iu":
        raise Damaged(f"'indices' should be n x 2 integers, but is {spans.dtype} of shape {spans.shape}")
    for start, end in spans.tolist():
        if not 0 <= start <= end <= len(ids):
            raise Damaged(f"'indices' has the document [{start}, {end}], outside the row's {len(ids)} tokens")
    return spans, targets


def _checked_units(values: dict[str, np.ndarray], documents: int) -> np.ndarray:
    units = values.get(UNITS, values.get("units", np.zeros(documents, np.int64)))
    if units.shape != (documents,) or not np.can_cast(units.dtype, np.int64) or (units < 0).any():
        raise Damaged(
            f"'{UNITS}' should be a 64-bit number for each document, but is {units.dtype} of shape {units.shape}"
        )
    return units


def _checked_row(values: dict[str, np.ndarray]) -> Row:
    """Make a row from its decoded columns, without its empty documents. Anything wrong raises `Damaged`."""
    ids = values["input_ids"]
    _check_ids(ids)
    spans, other_targets = _spans_and_targets(values)
    units = _checked_units(values, len(spans))

    filled = spans[:, 0] < spans[:, 1]
    spans = spans[filled].astype(np.int64)
    units = units[filled].astype(np.int64)
    ordered = spans[np.argsort(spans[:, 0])]
    if (ordered[1:, 0] < ordered[:-1, 1]).any():
        raise Damaged("'indices' has documents that overlap")

    mask = values.get("mask")
    if mask is not None and (mask.shape != ids.shape or mask.dtype.kind not in "biuf"):
        raise Damaged(f"'mask' should be {len(ids)} numbers, one per token, but is {mask.dtype} of shape {mask.shape}")
    masks = [each != 0 for each in (mask, other_targets) if each is not None]
    joint_mask = np.logical_and.reduce(masks) if masks else None
    row = Row(ids.astype(np.int32), spans, joint_mask, units)

    if RECORD_COLUMNS not in values:
        return row
    if values[RECORD_COLUMNS].shape != filled.shape:
        raise Damaged(f"'{RECORD_COLUMNS}' should have an object for each document")
    counts = (int(targets.sum()) for _, targets in row.documents(use_mask=True))
    return replace(row, columns=tuple(map(_checked_columns, values[RECORD_COLUMNS][filled], counts)))


def _is_whole(manifest: dict[str, Any]) -> bool:
    """Return whether a manifest has the entries that a run reads, each with the right type."""
    match manifest:
        case {
            "tokenizer": {"name": str(), "fingerprint": str()},
            "chat_template": None | {"text": str()},
            "stop_ids": [*ids],
        }:
            return all(type(token) is int for token in ids) and isinstance(manifest.get("settings", {}), dict)
    return False


def _state(shard: Shard) -> list[Any]:
    """Return facts that change whenever a shard or its index entry does. They go into the keys of the caches."""
    path = shard.on_disk.path
    stat = path.stat()
    listed = [shard.rows, shard.raw.size, shard.on_disk.hashes, shard.compression, repr(shard.columns)]
    return [str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, listed]


def _stamp(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _hash_matches(file: ShardFile) -> bool | None:
    """Compare a shard with a hash from its index. Return None if the index lists no hash that we can compute."""
    # xxhash's algorithms are the fastest, and their names come last in the alphabet.
    name = max(file.hashes.keys() & _HASHES.keys(), default=None)
    if name is None:
        return None
    return hash_file(file.path, _HASHES[name]()) == file.hashes[name]


class Shards:
    """The rows of a folder of shards, by number.

    An instance holds no open file and writes nothing to the data folder, so any number of ranks and jobs can share
    one folder.

    Args:
        location: A folder, or a remote address such as s3://bucket/data.
        cache: The folder for downloaded and unpacked shards, and for indexes.
        columns: The columns to read, where the shards have them.
    """

    def __init__(self, location: str, cache: Path, columns: tuple[str, ...] = NEEDED) -> None:
        self.location = location
        self.cache = cache
        self.folder = fetch_remote(location, cache) if is_remote(location) else Path(location).expanduser()
        self.shards = list_shards(self.folder, columns)
        # These are the number of each shard's first row, and then the number of all rows.
        self.starts = [0, *itertools.accumulate(shard.rows for shard in self.shards)]
        self.has_mask = self.shards[0].has_mask
        self._states = [digest(_state(shard)) for shard in self.shards]
        self._stamps = [_stamp(shard.on_disk.path.stat()) for shard in self.shards]
        self.state = digest(self._states)

    def __len__(self) -> int:
        return self.starts[-1]

    def manifests(self) -> list[dict[str, Any]]:
        """Return what `finetune pack` recorded about these shards. Other writers' shards have no manifest."""
        manifests = []
        for folder in sorted({shard.raw.path.parent for shard in self.shards}):
            path = folder / MANIFEST
            if not path.exists():
                continue
            manifest = read_json(path)
            if manifest.get("format") != FORMAT:
                continue
            check_version(path, manifest, FORMAT_VERSION)
            if not _is_whole(manifest):
                raise UserError(f"{path} is damaged. Restore it, or pack the data again.")
            manifests.append(manifest)
        return manifests

    def _locate(self, row: int) -> tuple[int, int]:
        """Return the number of the shard that holds a row, and the row's number within that shard."""
        number = bisect.bisect_right(self.starts, row) - 1
        return number, row - self.starts[number]

    def where(self, row: int) -> str:
        """Return a row's file and its number there, for a message."""
        number, local = self._locate(row)
        return f"{self.shards[number].on_disk.path}, row {local}"

    def _readable(self, number: int) -> Path:
        """Return the path of a shard's plain bytes. A compressed shard is unpacked into the cache on first use."""
        shard = self.shards[number]
        if shard.on_disk is shard.raw:
            return shard.raw.path
        write = partial(unpack, shard.on_disk.path, shard.compression, shard.raw.size)
        return KeyedStore(self.cache / "unpacked").get(self._states[number], ".mds", write, existing)

    def _check_unchanged(self, number: int, opened: IO[bytes]) -> None:
        """Refuse a shard that was written again since it was listed, unless its hash shows the same bytes."""
        file = self.shards[number].on_disk
        # For a compressed shard, the open file is only the cache's copy.
        is_opened_itself = file is self.shards[number].raw
        stamp = _stamp(os.fstat(opened.fileno()) if is_opened_itself else file.path.stat())
        if stamp != self._stamps[number] and not _hash_matches(file):
            raise UserError(
                f"{file.path} has changed since this run opened it. The run stops, and its checkpoints are intact. "
                "Put the earlier data back to resume, or give the new data a new output_dir."
            )
        self._stamps[number] = stamp

    def __getitem__(self, row: int) -> Row:
        number, local = self._locate(row)
        shard = self.shards[number]
        try:
            with self._readable(number).open("rb") as file:
                self._check_unchanged(number, file)
                return _checked_row(read_columns(file, shard.columns, shard.rows, local))
        except (Damaged, OSError) as error:
            raise UserError(f"{self.where(row)}: {error}. Copy or write the shard again.") from None

    def check_hashes(self) -> int:
        """Compare each shard with a hash from its index. Return how many shards list one that we can compute."""
        matches = [_hash_matches(shard.on_disk) for shard in self.shards]
        if False in matches:
            path = self.shards[matches.index(False)].on_disk.path
            raise UserError(f"The shard {path} is corrupt: its hash differs. Copy it again.")
        return matches.count(True)
