"""Results that reach the disk as they come, so that an interrupted command carries on; and who works on which."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from tqdm import tqdm

from finetune.batching.order import members
from finetune.data.groups import join_marked, prefix_marks
from finetune.support.files import append_line, read_lines, write_lines

Line = dict[str, Any]  # its `index` is its number


def fingerprint(parts: Iterable[np.ndarray | bytes]) -> str:
    content = xxhash.xxh3_64()
    for part in parts:
        content.update(part if isinstance(part, bytes) else len(part).to_bytes(8, "little") + part.tobytes())
    return content.hexdigest()


def share_of(prompts: Sequence[np.ndarray], todo: list[int], rank: int, ranks: int) -> list[int]:
    """Whole books go to the least busy rank. A book is divided only when there are fewer books than ranks."""
    groups = join_marked(prefix_marks(prompts[number]) for number in todo)
    books = [[todo[i] for i in group] for group in members(groups)] if todo else []
    parts = -(-ranks // max(1, len(books)))
    shares: list[list[int]] = [[] for _ in range(ranks)]
    for piece in sorted((book[part::parts] for book in books for part in range(parts)), key=len, reverse=True):
        min(shares, key=len).extend(piece)
    return sorted(shares[rank])


@dataclass(frozen=True)
class Journal:
    folder: Path
    key: str  # names all that decides the results

    def read(self) -> dict[int, Line]:
        return {line["index"]: line for path in self.folder.glob(f"{self.key}-*.jsonl") for line in read_lines(path)}

    def writer(self, rank: int) -> Callable[[Line], None]:
        part = self.folder / f"{self.key}-{rank}.jsonl"
        write_lines(part, read_lines(part))  # without any line that a kill has torn
        return lambda line: append_line(part, line)

    def record(self, lines: Iterable[Line], count: int, rank: int, doing: str) -> list[Line]:
        if not count:
            return []
        write, found = self.writer(rank), []
        for line in tqdm(lines, doing, count, disable=True if rank else None):
            write(line)
            found.append(line)
        return found
