"""One item of a user's file, with its place in that file, and the errors that refuse such an item."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from finetune.support.errors import UserError
from finetune.support.limits import RECORD_CHARACTERS

PROSE = (".txt", ".md")  # A file with one of these suffixes is one record of plain text.
TOO_LARGE = f"it is longer than the limit of {RECORD_CHARACTERS:,} characters"


class BadRecord(Exception):
    """One record cannot be used. The caller adds the record's file and line to the message."""


class NoAnswer(BadRecord):
    """The record is only a prompt, so it can be sampled from but not trained on."""


class EmptyAnswer(BadRecord):
    """An answer is empty. That is allowed only where something rates it as a bad one."""


class NoPair(BadRecord):
    """The record is sound, but says that neither of its answers is the better one."""


@dataclass(frozen=True)
class Record:
    """One item of a file, parsed but not yet interpreted."""

    place: str  # Messages name the record by this, such as its file and line.
    value: Any
    size: int  # This is about the number of characters in the record.
    problem: str | None = None  # If the record could not be parsed, this says why.
    unpaired: str | None = None  # If the record is a scored reply that goes into no pair, this says why.


def refusal_of(record: Record, cause: str) -> UserError:
    return UserError(f"{record.place}: {cause}. Mend or remove the record.")


def lines_within_limit(file: IO[str], path: Path) -> Iterator[str]:
    """Yield a file's lines, and refuse one that is over the limit without reading all of it."""
    for number in itertools.count(1):
        line = file.readline(RECORD_CHARACTERS + 1)
        if len(line) > RECORD_CHARACTERS:
            raise UserError(f"{path}, line {number}: {TOO_LARGE}. Is the file one record per line?")
        if not line:
            return
        yield line
