"""One item of a user's file, with its place."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from finetune.support.errors import UserError
from finetune.support.limits import RECORD_CHARACTERS

PROSE = (".txt", ".md")  # each such file is one record of plain text
TOO_LARGE = f"it is longer than the limit of {RECORD_CHARACTERS:,} characters"


class BadRecord(Exception):
    """One record cannot be used. The caller adds its file and line."""


class NoAnswer(BadRecord):
    """It is only a prompt."""


@dataclass(frozen=True)
class Record:
    place: str
    value: Any
    size: int
    problem: str | None = None  # why it could not be parsed


def refusal_of(record: Record, cause: str) -> UserError:
    return UserError(f"{record.place}: {cause}. Mend or remove the record.")


def read_lines(file: IO[str], path: Path) -> Iterator[str]:
    for number in itertools.count(1):
        line = file.readline(RECORD_CHARACTERS + 1)
        if len(line) > RECORD_CHARACTERS:
            raise UserError(f"{path}, line {number}: {TOO_LARGE}. Is the file one record per line?")
        if not line:
            return
        yield line
