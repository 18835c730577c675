"""A folder of MDS shards as a sequence of checked rows."""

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
from finetune.data.shards.mds import KEPT, NEEDED, UNITS, Damaged, read_columns
from finetune.data.shards.remote import fetch_remote, is_remote
from finetune.support.errors import UserError
from finetune.support.files import check_version, digest, hash_file, read_json
from finetune.support.store import KeyedStore, existing

FORMAT = "long-finetune/shards"
FORMAT_VERSION = 3  # 2 adds the units, and 3 the records' columns. Shards that have none of those are still version 2
_HASHES = {name: getattr(xxhash, name) for name in xxhash.algorithms_available}
_HASHES |= {name: getattr(hashlib, name) for name in hashlib.algorithms_guaranteed if not name.startswith("shake")}


@dataclass(frozen=True)
class Row:
    ids: np.ndarray  # (tokens,) int32
    spans: np.ndarray  # (documents, 2), each document's start and end
    mask: np.ndarray | None  # (tokens,) bool
    units: np.ndarray  # (documents,); `data/groups.py` explains them
    columns: tuple[dict[str, Any], ...] = ()  # each document's, if it has any

    def documents(self, use_mask: bool) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each document's ids, and which of them are targets. Its first token never is."""
        targets = self.mask.copy() if use_mask and self.mask is not None else np.ones(len(self.ids), bool)
        targets[self.spans[:, 0]] = False
        return [(self.ids[start:end], targets[start:end]) for start, end in self.spans.tolist()]


def _checked_columns(given: Any, targets: int) -> dict[str, Any]:
    """Each is one value, or a list with a number for each target."""
    if not isinstance(given, dict):
        raise Damaged(f"'{KEPT}' should have an object for each document")
    for name, value in given.items():
        is_numbers = isinstance(value, list) and all(isinstance(item, int | float) for item in value)
        if not (isinstance(value, str | int | float) or (is_numbers and len(value) == targets)):
            raise Damaged(f"a document's '{name}' should be one value, or a number for each of its {targets} targets")
    return {name: np.array(value, np.float32) if isinstance(value, list) else value for name, value in given.items()}


def _checked_row(values: dict[str, np.ndarray]) -> Row:
    ids, mask = values["input_ids"], values.get("mask")
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise Damaged(f"'input_ids' should be a flat list of integers, but is {ids.dtype} of shape {ids.shape}")
    if ids.size and not 0 <= ids.min() <= ids.max() < 2**31:
        raise Damaged(f"'input_ids' holds {ids.min() if ids.min() < 0 else ids.max()}, which is not a token id")
    spans, marked = np.array([[0, len(ids)]]), None
    if len(ids) and (columns := {name: x for name, x in values.items() if name in COLUMNS and name != "mask"}):
        try:
            spans, marked = documents_and_targets(ids, columns)
        except ValueError as error:
            raise Damaged(str(error)) from None
    if "indices" in values:  # they outrank the other columns that part documents
        spans = values["indices"].clip(spans.min(), spans.max()) if "attention_mask" in values else values["indices"]
    if spans.ndim != 2 or spans.shape[1] != 2 or spans.dtype.kind not in "iu":
        raise Damaged(f"'indices' should be n x 2 integers, but is {spans.dtype} of shape {spans.shape}")
    for start, end in spans.tolist():
        if not 0 <= start <= end <= len(ids):
            raise Damaged(f"'indices' has the document [{start}, {end}], outside the row's {len(ids)} tokens")
    units = values.get(UNITS, values.get("units", np.zeros(len(spans), np.int64)))
    if units.shape != (len(spans),) or not np.can_cast(units.dtype, np.int64) or (units < 0).any():
        raise Damaged(
            f"'{UNITS}' should be a 64-bit number for each document, but is {units.dtype} of shape {units.shape}"
        )
    filled = spans[:, 0] < spans[:, 1]
    spans, units = spans[filled].astype(np.int64), units[filled].astype(np.int64)
    ordered = spans[np.argsort(spans[:, 0])]
    if (ordered[1:, 0] < ordered[:-1, 1]).any():
        raise Damaged("'indices' has documents that overlap")
    if mask is not None and (mask.shape != ids.shape or mask.dtype.kind not in "biuf"):
        raise Damaged(f"'mask' should be {len(ids)} numbers, one per token, but is {mask.dtype} of shape {mask.shape}")
    masks = [x != 0 for x in (mask, marked) if x is not None]
    row = Row(ids.astype(np.int32), spans, np.logical_and.reduce(masks) if masks else None, units)
    if KEPT not in values:
        return row
    if values[KEPT].shape != filled.shape:
        raise Damaged(f"'{KEPT}' should have an object for each document")
    counts = (int(targets.sum()) for _, targets in row.documents(use_mask=True))
    return replace(row, columns=tuple(map(_checked_columns, values[KEPT][filled], counts)))


def _is_whole(manifest: dict[str, Any]) -> bool:
    match manifest:
        case {
            "tokenizer": {"name": str(), "fingerprint": str()},
            "chat_template": None | {"text": str()},
            "stop_ids": [*ids],
        }:
            return all(type(token) is int for token in ids) and isinstance(manifest.get("settings", {}), dict)
    return False


def _state(shard: Shard) -> list[Any]:
    """What changes when a shard or its index entry does."""
    path = shard.on_disk.path
    stat = path.stat()
    listed = [shard.rows, shard.raw.size, shard.on_disk.hashes, shard.compression, repr(shard.columns)]
    return [str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, listed]


def _stamp(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _hash_matches(file: ShardFile) -> bool | None:
    """Compare a shard with a hash from its index. None if that lists none that we can compute."""
    name = max(file.hashes.keys() & _HASHES.keys(), default=None)  # xxhash's come last, and are the fastest
    return None if name is None else hash_file(file.path, _HASHES[name]()) == file.hashes[name]


class Shards:
    """Holds no open file and writes nothing to the data folder, so any number of ranks and jobs can share one."""

    def __init__(self, location: str, cache: Path, columns: tuple[str, ...] = NEEDED) -> None:
        self.location = location
        self.cache = cache
        self.folder = fetch_remote(location, cache) if is_remote(location) else Path(location).expanduser()
        self.shards = list_shards(self.folder, columns)
        self.starts = [0, *itertools.accumulate(shard.rows for shard in self.shards)]
        self.has_mask = self.shards[0].has_mask
        self._states = [digest(_state(shard)) for shard in self.shards]
        self._stamps = [_stamp(shard.on_disk.path.stat()) for shard in self.shards]
        self.state = digest(self._states)

    def __len__(self) -> int:
        return self.starts[-1]

    def manifests(self) -> list[dict[str, Any]]:
        """What `finetune pack` recorded about these shards. Other writers' shards have none."""
        found = []
        for folder in sorted({shard.raw.path.parent for shard in self.shards}):
            if (folder / MANIFEST).exists() and (manifest := read_json(folder / MANIFEST)).get("format") == FORMAT:
                check_version(folder / MANIFEST, manifest, FORMAT_VERSION)
                if not _is_whole(manifest):
                    raise UserError(f"{folder / MANIFEST} is damaged. Restore it, or pack the data again.")
                found.append(manifest)
        return found

    def _locate(self, row: int) -> tuple[int, int]:
        number = bisect.bisect_right(self.starts, row) - 1
        return number, row - self.starts[number]

    def where(self, row: int) -> str:
        number, local = self._locate(row)
        return f"{self.shards[number].on_disk.path}, row {local}"

    def _readable(self, number: int) -> Path:
        shard = self.shards[number]
        if shard.on_disk is shard.raw:
            return shard.raw.path
        write = partial(unpack, shard.on_disk.path, shard.compression, shard.raw.size)
        return KeyedStore(self.cache / "unpacked").get(self._states[number], ".mds", write, existing)

    def _check_unchanged(self, number: int, opened: IO[bytes]) -> None:
        """Refuse a shard that was written again since it was listed, unless its hash shows the same bytes."""
        file = self.shards[number].on_disk
        stamp = _stamp(os.fstat(opened.fileno()) if file is self.shards[number].raw else file.path.stat())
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
        """Compare each shard with a hash from its index. Returns how many shards list one that we can compute."""
        matches = [_hash_matches(shard.on_disk) for shard in self.shards]
        if False in matches:
            path = self.shards[matches.index(False)].on_disk.path
            raise UserError(f"The shard {path} is corrupt: its hash differs. Copy it again.")
        return matches.count(True)
