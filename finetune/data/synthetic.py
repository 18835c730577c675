"""This module makes a dataset from lengths alone, so that a run can be planned before any shards exist.

Each row is one example: a book, which all of the book's examples share, and then a short tail that no other row has.
"""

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

TAIL = 150  # This many tokens follow the book in each example.
ANSWER = 100  # This many of the tail's tokens, at its end, are targets.
_COUNT_LIMIT = 10**8  # A book's tokens, and its examples, must be fewer than this.


@dataclass(frozen=True)
class _Books:
    """This stands in for `Shards`. A row spells its book as one token over and over, and its tail as another."""

    lengths: np.ndarray
    books: np.ndarray  # For each row, this is the token that spells its book.
    marker: tuple[int, ...]
    location: str = "the lengths given"

    def __len__(self) -> int:
        return len(self.lengths)

    def manifests(self) -> list[dict[str, object]]:
        return []

    def __getitem__(self, row: int) -> Row:
        length = int(self.lengths[row])
        ids = np.full(length, self.books[row], np.int32)
        ids[-TAIL:] = len(self) + row
        ids[length - TAIL :][: len(self.marker)] = self.marker[:TAIL]
        mask = np.zeros(length, bool)
        mask[-ANSWER:] = True
        return Row(ids, np.array([[0, length]]), mask, np.zeros(1, np.int64))


def synthetic_books(books: list[tuple[int, int]], marker: tuple[int, ...] = ()) -> Dataset:
    """Make a dataset from (book tokens, examples) pairs. Each example is a row, whose tail begins with the marker."""
    tokens, examples = np.array(books).T
    count = int(examples.sum())
    if count > PLANNED_EXAMPLES:
        raise UserError(
            f"That is {count:,} examples, and the limit is {PLANNED_EXAMPLES:,}. Plan a part, and multiply."
        )
    book_length = np.repeat(tokens, examples)
    length = book_length + TAIL
    first_rows = np.cumsum(examples) - examples
    group = np.repeat(first_rows, examples)
    is_shared = np.repeat(examples, examples) > 1
    zeros = np.zeros(count, np.int64)
    index = Index(
        fingerprint=digest(books),
        row_length=length,
        row_max_id=zeros,
        unit_tokens=zeros[:0],
        row=np.arange(count),
        length=length,
        targets=zeros + ANSWER,
        unit=zeros,
        group=group,
        shared=np.where(is_shared, book_length, 0),
    )
    shards = cast(Shards, _Books(length, group, marker))
    adapted = zeros + TAIL if marker else None
    return Dataset(shards, index, use_mask=True, adapted=adapted)


def _is_pair_of_counts(value: object) -> bool:
    if not isinstance(value, list) or len(value) != 2:
        return False
    return all(type(count) is int and 0 < count < _COUNT_LIMIT for count in value)


def read_books(path: Path) -> list[tuple[int, int]]:
    """Read a JSON file that has a [tokens, examples] pair for each book."""
    advice = "Write a JSON list with a [tokens, examples] pair per book, such as [[91000, 24], [45000, 18]]."
    try:
        books = parse_json(read_text(path, TEXT_CHARACTERS))
    except ValueError as error:
        raise UserError(f"{path} cannot be read: {error}. {advice}") from None
    # A file that holds no list, or an empty one, is shown whole in the error.
    pairs = books if isinstance(books, list) and books else [books]
    for pair in pairs:
        if not _is_pair_of_counts(pair):
            raise UserError(f"{path} holds {str(pair)[:60]}. {advice}")
    return [(tokens, examples) for tokens, examples in books]
