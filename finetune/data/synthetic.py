"""A dataset known only by its lengths, for planning before any shards exist."""

from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from finetune.data.shards.index import Index
from finetune.data.shards.mixture import Dataset
from finetune.data.shards.reader import Row, Shards
from finetune.support.errors import UserError
from finetune.support.files import digest
from finetune.support.limits import PLANNED_EXAMPLES, TEXT_CHARACTERS, parse_json
from finetune.support.text import read_text

TAIL, ANSWER = 150, 100  # tokens after the book, and how many of them are targets


@dataclass(frozen=True)
class _Books:
    """In place of shards. Each row is a book, spelt as one token over and over, and a tail of its own."""

    lengths: np.ndarray
    books: np.ndarray
    marker: tuple[int, ...]
    location: str = "the lengths given"

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int) -> Row:
        length = int(self.lengths[row])
        ids, mask = np.full(length, self.books[row], np.int32), np.zeros(length, bool)
        ids[-TAIL:], mask[-ANSWER:] = len(self) + row, True
        ids[length - TAIL :][: len(self.marker)] = self.marker[:TAIL]
        return Row(ids, np.array([[0, length]]), mask, np.zeros(1, np.int64))


def synthetic_books(books: list[tuple[int, int]], marker: tuple[int, ...] = ()) -> Dataset:
    """A dataset from (book tokens, claims) pairs. Each claim is a row, and begins with the marker."""
    tokens, claims = np.array(books).T
    if (count := int(claims.sum())) > PLANNED_EXAMPLES:
        raise UserError(
            f"That is {count:,} examples, and the limit is {PLANNED_EXAMPLES:,}. Plan a part, and multiply."
        )
    book, group = np.repeat(tokens, claims), np.repeat(np.cumsum(claims) - claims, claims)
    length, zeros = book + TAIL, np.zeros(count, np.int64)
    shared = np.where(np.repeat(claims, claims) > 1, book, 0)
    index = Index(
        digest(books), length, zeros, zeros[:0], np.arange(count), length, zeros + ANSWER, zeros, group, shared
    )
    return Dataset(cast(Shards, _Books(length, group, marker)), index, True, adapted=zeros + TAIL if marker else None)


def read_books(path: Path) -> list[tuple[int, int]]:
    advice = "Write a JSON list with a [tokens, examples] pair per book, such as [[91000, 24], [45000, 18]]."
    try:
        books = parse_json(read_text(path, TEXT_CHARACTERS))
    except ValueError as error:
        raise UserError(f"{path} cannot be read: {error}. {advice}") from None
    for pair in books if isinstance(books, list) and books else [books]:
        if not (isinstance(pair, list) and len(pair) == 2 and all(type(n) is int and 0 < n < 10**8 for n in pair)):
            raise UserError(f"{path} holds {str(pair)[:60]}. {advice}")
    return [(tokens, claims) for tokens, claims in books]
