"""A second model's scores of one dataset, on disk beside the run, where other runs find them.

Each file holds the losses of a fixed set of rows, with NaN for those that no run has needed yet; or else the last
hidden states of one row. It appears whole or not at all, beside its checksum.
"""

import contextlib
import functools
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash

from finetune.data.shards.mixture import Dataset
from finetune.support.errors import RunError
from finetune.support.files import atomic_file, digest, write_text

ROWS_PER_FILE = 64


@dataclass(frozen=True)
class ScoreFiles:
    dataset: Dataset
    root: Path
    name: str  # of the model, and of what it gives
    version: int
    width: int = 0  # of a hidden state, if that is what they hold

    @property
    def _rows_per_file(self) -> int:
        return 1 if self.width else ROWS_PER_FILE

    @cached_property
    def order(self) -> np.ndarray:
        """Rows that share a prefix lie side by side, so that they are scored together."""
        return np.argsort(self.dataset.index.row_groups(), kind="stable")

    @cached_property
    def _places(self) -> np.ndarray:
        return np.argsort(self.order)

    @cached_property
    def _starts(self) -> np.ndarray:
        """How many targets come before each place in the order."""
        counts = np.bincount(self.dataset.index.row, self.dataset.targets, len(self.order)).astype(np.int64)
        return np.r_[0, np.cumsum(counts[self.order])]

    @cached_property
    def folder(self) -> Path:
        data = self.dataset.index.fingerprint, self.dataset.use_mask, self.order.tolist(), self._rows_per_file
        return self.root / digest([self.version, self.name, *data])

    def _path(self, number: int) -> Path:
        return self.folder / f"{number:06}.npy"

    def _count(self, number: int) -> int:
        first, stop = number * self._rows_per_file, min((number + 1) * self._rows_per_file, len(self.order))
        return int(self._starts[stop] - self._starts[first])

    def _locate(self, row: int) -> tuple[int, slice]:
        """The row's file, and its scores in that."""
        number, within = divmod(place := int(self._places[row]), self._rows_per_file)
        return number, slice(*self._starts[place : place + 2] - self._starts[place - within])

    def targets(self, row: int) -> int:
        return int((span := self._locate(row)[1]).stop - span.start)

    def _load(self, number: int) -> np.ndarray | None:
        """Mapped, so that a rank holds only the states that it uses. None if the file is missing or damaged."""
        with contextlib.suppress(OSError, ValueError, EOFError):
            stored, checksum = np.load(self._path(number), "r"), self._path(number).with_suffix(".xxh3")
            is_whole = (
                checksum.read_text() == xxhash.xxh3_64_hexdigest(stored.data) if self.version > 1 else stored.any()
            )
            if is_whole and stored.shape == (self._count(number), *([self.width] if self.width else [])):
                return stored
        return None

    def _found(self, stored: np.ndarray | None, span: slice) -> np.ndarray | None:
        return None if stored is None or (not self.width and np.isnan(stored[span]).any()) else stored[span]

    def unscored(self, rows: list[int]) -> list[int]:
        """`rows` are in the files' order."""
        load, places = functools.lru_cache(1)(self._load), map(self._locate, rows)
        return [row for row, (n, span) in zip(rows, places, strict=True) if self._found(load(n), span) is None]

    def read(self, row: int) -> np.ndarray:
        number, span = self._locate(row)
        if (scores := self._found(self._load(number), span)) is None:
            raise RunError(f"{self._path(number)} was removed or damaged. Run the same command again to restore it.")
        return scores

    def write(self, rows: list[int], scores: np.ndarray) -> None:
        """`scores` has those of each row in turn."""
        files, start = dict[int, np.ndarray](), 0
        for number, span in map(self._locate, rows):
            own = scores[start : (start := start + span.stop - span.start)]
            if self.width:
                files[number] = own
                continue
            if number not in files:
                stored = self._load(number)
                files[number] = np.full(self._count(number), np.nan, np.float32) if stored is None else np.array(stored)
            files[number][span] = own
        for number, values in files.items():
            write_text(self._path(number).with_suffix(".xxh3"), xxhash.xxh3_64_hexdigest(values.tobytes()))
            with atomic_file(self._path(number)) as file:
                np.save(file, values)
