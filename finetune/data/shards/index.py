"""This module scans a dataset once, and keeps the result in the cache.

The scan checks every row. Its result, the `Index`, has the lengths, the counts of targets, the prefix groups and a
fingerprint, so that a run can be ordered and planned without reading all the rows again.
"""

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
from finetune.data.records.keeping import PLACE
from finetune.data.shards.reader import Shards
from finetune.support.errors import UserError
from finetune.support.store import KeyedStore

_CACHE_VERSION = 4
Read = Callable[[int], np.ndarray]  # Such a function returns the token ids of the document with a given number.


@dataclass(frozen=True)
class Index:
    """What one scan learns of a dataset. `data/groups.py` explains units and groups."""

    fingerprint: str  # This hashes the rows' content, so it is the same wherever and however they are stored.
    row_length: np.ndarray  # (rows,)
    row_max_id: np.ndarray  # (rows,)
    # For each unit that has several documents, this counts its tokens, with a shared prefix counted once.
    unit_tokens: np.ndarray

    # These arrays have one entry for each document, in order.
    row: np.ndarray
    length: np.ndarray
    targets: np.ndarray  # These are counted under the mask, if there is one.
    unit: np.ndarray
    group: np.ndarray
    # This counts the tokens that the whole group has in common. It is at least 1, or 0 for a document that is alone.
    shared: np.ndarray

    # These name the records' columns that any document has, and those that all documents have.
    columns: tuple[str, ...] = ()
    complete_columns: tuple[str, ...] = ()

    def row_groups(self) -> np.ndarray:
        """Return each row's group: that of its longest document that is not alone, or else of its longest document."""
        groups = len(self.row) + np.arange(len(self.row_length))  # A row without documents keeps this unique label.
        is_alone = self.shared == 0
        order = np.lexsort((-self.length, is_alone, self.row))  # The last key sorts first.
        rows, first = np.unique(self.row[order], return_index=True)
        groups[rows] = self.group[order[first]]
        return groups

    def row_units(self, named_only: bool) -> np.ndarray:
        """Return a label for each row. Rows with the same label hold parts of one unit.

        `pack` never puts parts of two units that span several rows into one row.
        """
        labels = np.arange(len(self.row_length))
        in_a_unit = np.flatnonzero(is_named(self.unit) if named_only else self.unit)
        for indices in members(self.unit[in_a_unit]):
            rows = self.row[in_a_unit[indices]]
            labels[rows] = labels[rows].min()
        return labels


def _document_reader(shards: Shards, rows: np.ndarray) -> Read:
    """Return a function that reads a document by its number. `rows` has each document's row."""
    read_row = functools.lru_cache(1)(shards.__getitem__)
    number_in_row = np.arange(len(rows)) - np.searchsorted(rows, rows)

    def read(document: int) -> np.ndarray:
        row = read_row(int(rows[document]))
        start, end = row.spans[number_in_row[document]]
        return row.ids[start:end].copy()  # A view would keep the whole row in memory.

    return read


def _shared_lengths(read: Read, groups: np.ndarray) -> np.ndarray:
    """Compute `Index.shared`."""
    shared = np.zeros(len(groups), np.int64)
    group_sizes = np.bincount(groups)
    not_alone = np.flatnonzero(group_sizes[groups] > 1)
    for indices in members(groups[not_alone]):
        group = not_alone[indices]
        common = read(group[0])
        for document in group[1:]:
            common = common[: common_length(common, read(document))]
        shared[group] = max(1, len(common))
    return shared


def _unit_tokens(read: Read, units: np.ndarray) -> np.ndarray:
    """Compute `Index.unit_tokens`."""
    in_a_unit = np.flatnonzero(units)
    sizes = []
    for indices in members(units[in_a_unit]):
        if len(indices) > 1:
            documents = [read(document) for document in in_a_unit[indices]]
            _, common_lengths = sort_documents(documents)
            sizes.append(sum(map(len, documents)) - sum(common_lengths))
    return np.array(sizes, np.int64)


def _count_bytes(count: int) -> bytes:
    return np.array([count], "<i8").tobytes()


def scan(shards: Shards, progress: bool = True, groups_by_tokens_alone: bool = False) -> Index:
    """Read and check every row, and return the index.

    Args:
        groups_by_tokens_alone: If True, ignore units and group by prefixes alone. Some stored runs are ordered so.
    """
    fingerprint = xxhash.xxh3_64()
    row_facts = array.array("q")  # This gets 2 numbers for each row.
    document_facts = array.array("q")  # This gets 5 numbers for each document.
    column_counts = Counter[str]()
    for number in tqdm(range(len(shards)), "Indexing", unit="row", delay=2, disable=None if progress else True):
        row = shards[number]
        row_facts.extend((len(row.ids), int(row.ids.max(initial=0))))
        fingerprint.update(_count_bytes(len(row.spans)))
        for (ids, targets), unit in zip(row.documents(use_mask=True), row.units.tolist(), strict=True):
            fingerprint.update(_count_bytes(len(ids)) + ids.astype("<i4").tobytes() + targets.tobytes())
            document_facts.extend((number, len(ids), int(np.count_nonzero(targets)), int(targets.argmax()), unit))
        for columns in row.columns:
            column_counts.update(columns.keys())
            content = sorted(columns.keys() - {PLACE})  # A user's files may move.
            plain_columns = {name: np.asarray(columns[name]).tolist() for name in content}
            fingerprint.update(repr(plain_columns).encode())
    if not document_facts:
        raise UserError(f"Every row of {shards.location} is empty. Write the dataset again.")
    row_length, row_max_id = np.array(row_facts).reshape(-1, 2).T
    rows, lengths, target_counts, first_targets, units = np.array(document_facts).reshape(-1, 5).T

    read = _document_reader(shards, rows)
    if groups_by_tokens_alone:
        groups = groups_by_tokens(map(read, range(len(units))))
        units = np.zeros_like(units)
    else:
        groups, _ = find_groups(read, first_targets, units)
    shared = _shared_lengths(read, groups)
    return Index(
        fingerprint=fingerprint.hexdigest(),
        row_length=row_length,
        row_max_id=row_max_id,
        unit_tokens=_unit_tokens(read, units),
        row=rows,
        length=lengths,
        targets=target_counts,
        unit=units,
        group=groups,
        shared=shared,
        columns=tuple(column_counts),
        complete_columns=tuple(name for name, count in column_counts.items() if count == len(units)),
    )


def _read_index(path: Path) -> Index:
    with np.load(path, allow_pickle=False) as stored:
        fields = dict(stored)
    # NumPy has stored the string and the tuples as arrays too.
    fields["fingerprint"] = str(fields["fingerprint"])
    for name in ("columns", "complete_columns"):
        fields[name] = tuple(fields[name].tolist())
    return Index(**fields)


def cached_index(shards: Shards, groups_by_tokens_alone: bool = False) -> Index:
    """Return the shards' index from the cache. The first call checks the shards' hashes and scans their rows."""

    def write(file: IO[bytes]) -> None:
        shards.check_hashes()
        index = scan(shards, groups_by_tokens_alone=groups_by_tokens_alone)
        np.savez(file, **dataclasses.asdict(index))

    columns = sorted({column.name for shard in shards.shards for column in shard.columns})
    key = [_CACHE_VERSION, shards.state, columns, groups_by_tokens_alone]
    return KeyedStore(shards.cache / "index").get(key, ".npz", write, _read_index)
