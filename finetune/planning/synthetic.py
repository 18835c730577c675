"""A dataset known only by its lengths, for planning before any shards exist."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from finetune.data.shards.index import Index
from finetune.data.shards.mixture import Dataset
from finetune.data.shards.reader import Shards
from finetune.errors import UserError
from finetune.text import read_text

TAIL, ANSWER = 150, 100  # tokens after the book, and how many of them are targets


@dataclass(frozen=True)
class _NoShards:
    location: str
    rows: int

    def __len__(self) -> int:
        return self.rows


def synthetic_books(books: list[tuple[int, int]]) -> Dataset:
    """From (book tokens, claims) pairs. Each claim is a row."""
    tokens, claims = np.array(books).T
    book, count = np.repeat(tokens, claims), int(claims.sum())
    group, shared = np.repeat(np.cumsum(claims) - claims, claims), np.where(np.repeat(claims, claims) > 1, book, 0)
    length, answers = book + TAIL, np.full(count, ANSWER)
    index = Index("", length, np.zeros(count, int), np.arange(count), length, answers, length - ANSWER, group, shared)
    return Dataset(cast(Shards, _NoShards("the lengths given", count)), index, use_mask=True)


def read_books(path: Path) -> list[tuple[int, int]]:
    advice = "Write a JSON list with a [tokens, examples] pair per book, such as [[91000, 24], [45000, 18]]."
    try:
        books = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON: {error}. {advice}") from None
    for pair in books if isinstance(books, list) and books else [books]:
        if not (isinstance(pair, list) and len(pair) == 2 and all(type(n) is int and 0 < n < 10**8 for n in pair)):
            raise UserError(f"{path} holds {str(pair)[:60]}. {advice}")
    return [(tokens, claims) for tokens, claims in books]
