"""One checked pass over a dataset, kept in the cache: lengths, target counts, prefix groups and a fingerprint."""

import array
import dataclasses
import functools
import zipfile
from dataclasses import dataclass

import numpy as np
import xxhash
from tqdm import tqdm

from finetune.data.groups import Grouper, members, prefix_marks
from finetune.data.shards.reader import Shards
from finetune.errors import UserError
from finetune.storage import atomic_file, cache_entry

_CACHE_VERSION = 1


@dataclass(frozen=True)
class Index:
    fingerprint: str  # of the rows' content: the same wherever and however they are stored
    row_length: np.ndarray
    row_max_id: np.ndarray
    # One entry per document, in order:
    row: np.ndarray
    length: np.ndarray
    targets: np.ndarray  # under the mask, if there is one
    first_target: np.ndarray
    group: np.ndarray
    shared: np.ndarray  # tokens that all of its group have in common; 0 if it is alone

    @functools.cached_property
    def row_starts(self) -> np.ndarray:
        """Row r holds the documents from row_starts[r] up to row_starts[r + 1]."""
        return np.searchsorted(self.row, np.arange(len(self.row_length) + 1))

    def row_groups(self) -> np.ndarray:
        """A row belongs to the group of its longest document that is in one. Other rows stand alone."""
        groups = len(self.row) + np.arange(len(self.row_length))
        order = np.lexsort((-self.length, self.shared == 0, self.row))
        rows, first = np.unique(self.row[order], return_index=True)
        groups[rows] = self.group[order[first]]
        return groups


def _shared_lengths(shards: Shards, rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
    read = functools.lru_cache(1)(shards.__getitem__)
    place = np.arange(len(rows)) - np.searchsorted(rows, rows)  # of each document within its row

    def ids(document: int) -> np.ndarray:
        row = read(int(rows[document]))
        return row.ids[slice(*row.spans[place[document]])]

    shared = np.zeros(len(rows), np.int64)
    grouped = np.flatnonzero(np.bincount(groups)[groups] > 1)
    for group in (grouped[indices] for indices in members(groups[grouped])):
        common = ids(group[0])
        for document in group[1:]:
            other = ids(document)[: len(common)]
            differs = np.flatnonzero(common[: len(other)] != other)
            common = other[: differs[0]] if len(differs) else other
        shared[group] = len(common)
    return shared


def scan(shards: Shards, progress: bool = True) -> Index:
    """Read and check every row."""
    fingerprint, grouper = xxhash.xxh3_64(), Grouper()
    rows, documents = array.array("q"), array.array("q")
    for number in tqdm(range(len(shards)), "Indexing", unit="row", delay=2, disable=None if progress else True):
        row = shards[number]
        rows.extend((len(row.ids), int(row.ids.max(initial=0))))
        fingerprint.update(np.array([len(row.spans)], "<i8").tobytes())
        for ids, targets in row.documents(use_mask=True):
            fingerprint.update(np.array([len(ids)], "<i8").tobytes() + ids.astype("<i4").tobytes() + targets.tobytes())
            documents.extend((number, len(ids), int(np.count_nonzero(targets)), int(targets.argmax())))
            grouper.add(prefix_marks(ids))
    if not documents:
        raise UserError(f"Every row of {shards.location} is empty. Write the dataset again.")
    row_length, row_max_id = np.array(rows).reshape(-1, 2).T
    row_of, length, count, first = np.array(documents).reshape(-1, 4).T
    groups = grouper.groups()
    shared = _shared_lengths(shards, row_of, groups)
    return Index(fingerprint.hexdigest(), row_length, row_max_id, row_of, length, count, first, groups, shared)


def cached_index(shards: Shards) -> Index:
    path = shards.cache / "index" / f"{shards.state}-{_CACHE_VERSION}.npz"
    with cache_entry(path) as missing:
        if missing:
            shards.check_hashes()
            index = scan(shards)
            with atomic_file(path) as file:
                np.savez(file, **dataclasses.asdict(index))
            return index
    try:
        with np.load(path, allow_pickle=False) as stored:
            return Index(**{**stored, "fingerprint": str(stored["fingerprint"])})
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"The cached index {path} is damaged ({error}). Delete it, and it is built again.") from None
