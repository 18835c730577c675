"""One checked scan of a dataset, kept in the cache: lengths, target counts, groups and a fingerprint."""

import array
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import xxhash
from tqdm import tqdm

from finetune.batching.order import members
from finetune.batching.trees import common_length, sort_documents
from finetune.data.groups import find_groups, groups_by_tokens, is_named
from finetune.data.shards.reader import Shards
from finetune.support.errors import UserError
from finetune.support.store import KeyedStore

_CACHE_VERSION = 4
Read = Callable[[int], np.ndarray]


@dataclass(frozen=True)
class Index:
    fingerprint: str  # of the rows' content: the same wherever and however they are stored
    row_length: np.ndarray
    row_max_id: np.ndarray
    unit_tokens: np.ndarray  # the distinct tokens of each unit that has several documents
    # One entry per document, in order:
    row: np.ndarray
    length: np.ndarray
    targets: np.ndarray  # under the mask, if there is one
    unit: np.ndarray
    group: np.ndarray
    shared: np.ndarray  # the tokens that all of its group have in common, and at least 1; 0 if it is alone
    # The names of the records' columns that any document has, and of those that all have:
    columns: tuple[str, ...] = ()
    complete_columns: tuple[str, ...] = ()

    def row_groups(self) -> np.ndarray:
        """A row belongs to the group of its longest document that is in one. Other rows stand alone."""
        groups = len(self.row) + np.arange(len(self.row_length))
        order = np.lexsort((-self.length, self.shared == 0, self.row))
        rows, first = np.unique(self.row[order], return_index=True)
        groups[rows] = self.group[order[first]]
        return groups

    def row_units(self, named_only: bool) -> np.ndarray:
        """Rows with the same label hold parts of one unit. `pack` puts parts of at most one such unit in a row."""
        labels = np.arange(len(self.row_length))
        bound = np.flatnonzero(is_named(self.unit) if named_only else self.unit)
        for rows in (self.row[bound[indices]] for indices in members(self.unit[bound])):
            labels[rows] = labels[rows].min()
        return labels


def _document_reader(shards: Shards, rows: np.ndarray) -> Read:
    read_row = functools.lru_cache(1)(shards.__getitem__)
    place = np.arange(len(rows)) - np.searchsorted(rows, rows)  # of each document within its row

    def read(document: int) -> np.ndarray:
        row = read_row(int(rows[document]))
        return row.ids[slice(*row.spans[place[document]])].copy()

    return read


def _shared_lengths(read: Read, groups: np.ndarray) -> np.ndarray:
    shared = np.zeros(len(groups), np.int64)
    grouped = np.flatnonzero(np.bincount(groups)[groups] > 1)
    for group in (grouped[indices] for indices in members(groups[grouped])):
        common = read(group[0])
        for document in group[1:]:
            common = common[: common_length(common, read(document))]
        shared[group] = max(1, len(common))
    return shared


def _unit_tokens(read: Read, units: np.ndarray) -> np.ndarray:
    bound, sizes = np.flatnonzero(units), []
    for indices in (indices for indices in members(units[bound]) if len(indices) > 1):
        documents = [read(document) for document in bound[indices]]
        sizes.append(sum(map(len, documents)) - sum(sort_documents(documents)[1]))
    return np.array(sizes, np.int64)


def scan(shards: Shards, progress: bool = True, groups_by_tokens_alone: bool = False) -> Index:
    """Read and check every row. Some stored runs have their rows in `groups_by_tokens_alone`."""
    fingerprint, rows, documents = xxhash.xxh3_64(), array.array("q"), array.array("q")
    names = Counter[str]()
    for number in tqdm(range(len(shards)), "Indexing", unit="row", delay=2, disable=None if progress else True):
        row = shards[number]
        rows.extend((len(row.ids), int(row.ids.max(initial=0))))
        fingerprint.update(np.array([len(row.spans)], "<i8").tobytes())
        for (ids, targets), unit in zip(row.documents(use_mask=True), row.units.tolist(), strict=True):
            fingerprint.update(np.array([len(ids)], "<i8").tobytes() + ids.astype("<i4").tobytes() + targets.tobytes())
            documents.extend((number, len(ids), int(np.count_nonzero(targets)), int(targets.argmax()), unit))
        for columns in row.columns:
            names.update(columns.keys())
            fingerprint.update(repr({name: np.asarray(columns[name]).tolist() for name in sorted(columns)}).encode())
    if not documents:
        raise UserError(f"Every row of {shards.location} is empty. Write the dataset again.")
    row_length, row_max_id = np.array(rows).reshape(-1, 2).T
    row_of, length, count, first_target, units = np.array(documents).reshape(-1, 5).T
    read = _document_reader(shards, row_of)
    if groups_by_tokens_alone:
        groups, units = groups_by_tokens(map(read, range(len(units)))), np.zeros_like(units)
    else:
        groups, _ = find_groups(read, first_target, units)
    of_documents = row_of, length, count, units, groups, _shared_lengths(read, groups)
    kept = tuple(names), tuple(name for name in names if names[name] == len(units))
    return Index(fingerprint.hexdigest(), row_length, row_max_id, _unit_tokens(read, units), *of_documents, *kept)


def _read_index(path: Path) -> Index:
    with np.load(path, allow_pickle=False) as stored:
        names = {key: tuple(stored[key].tolist()) for key in ("columns", "complete_columns")}
        return Index(**{**stored, **names, "fingerprint": str(stored["fingerprint"])})


def cached_index(shards: Shards, groups_by_tokens_alone: bool = False) -> Index:
    def write(file: IO[bytes]) -> None:
        shards.check_hashes()
        np.savez(file, **dataclasses.asdict(scan(shards, groups_by_tokens_alone=groups_by_tokens_alone)))

    columns = sorted({column.name for shard in shards.shards for column in shard.columns})
    key = [_CACHE_VERSION, shards.state, columns, groups_by_tokens_alone]
    return KeyedStore(shards.cache / "index").get(key, ".npz", write, _read_index)
