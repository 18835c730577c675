"""A journal writes results to the disk as they come, so that an interrupted command carries on."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from tqdm import tqdm

from finetune.support.files import append_line, drop_torn_line, read_lines

Line = dict[str, Any]  # A line is one result. Its `index` is the number of its question or request.


def fingerprint(parts: Iterable[np.ndarray | bytes]) -> str:
    """Return a hash of a sequence of arrays and bytes. An array's length goes in too, so that boundaries count."""
    content = xxhash.xxh3_64()
    for part in parts:
        if isinstance(part, bytes):
            content.update(part)
        else:
            content.update(len(part).to_bytes(8, "little") + part.tobytes())
    return content.hexdigest()


@dataclass(frozen=True)
class Journal:
    """A journal is a file `KEY-RANK.jsonl` for each rank that has written to it."""

    folder: Path
    key: str  # The key is a digest of all that decides the results.

    def read(self) -> dict[int, Line]:
        """Return the lines of all ranks, by their index."""
        paths = self.folder.glob(f"{self.key}-*.jsonl")
        return {line["index"]: line for path in paths for line in read_lines(path, limit=math.inf)}

    def writer(self, rank: int) -> Callable[[Line], None]:
        """Return a function that appends a line to this rank's file."""
        path = self.folder / f"{self.key}-{rank}.jsonl"
        drop_torn_line(path)
        return lambda line: append_line(path, line)

    def record(self, lines: Iterable[Line], count: int, rank: int, doing: str) -> list[Line]:
        """Write `count` lines as they come, and return them. Rank 0 shows a progress bar with the title `doing`."""
        if not count:
            return []
        write = self.writer(rank)
        written = []
        for line in tqdm(lines, doing, count, disable=True if rank else None):
            write(line)
            written.append(line)
        return written
