"""Users' text files, however they were saved: compressed, UTF-16, with a BOM or with any line ending."""

import contextlib
import io
import json
import lzma
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from finetune.support.errors import UserError

COMPRESSED = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".xz": "xz"}


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """Open a file whose lines then end in "\\n". Bytes that are not UTF-8 become surrogates, which `is_valid` finds."""
    try:
        with path.open("rb") as file:
            data: Any = file
            codec = COMPRESSED.get(path.suffix.lower())
            if codec == "xz":
                data = lzma.LZMAFile(file)  # noqa: SIM115 (It holds nothing but `file`.)
            elif codec:
                import pyarrow

                data = io.BufferedReader(pyarrow.input_stream(file, compression=codec))
            encoding = json.detect_encoding(data.peek(4)[:4])
            yield io.TextIOWrapper(data, encoding, errors="surrogateescape")
    except (OSError, UnicodeError, EOFError, lzma.LZMAError) as error:
        raise UserError(f"Cannot read {path}: {error}. Check that the file is there and is whole.") from error


def kind_of(path: Path) -> str:
    """Return a file's extension under any compression, such as ".jsonl" for "books.jsonl.gz"."""
    if path.suffix.lower() in COMPRESSED:
        path = path.with_suffix("")
    return path.suffix.lower()


def is_valid(text: str) -> bool:
    try:
        text.encode()
    except UnicodeError:
        return False
    return True


def read_text(path: Path, limit: int) -> str:
    with open_text(path) as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        raise UserError(f"{path} is longer than the limit of {limit:,} characters. Check that it is the right file.")
    if not is_valid(text):
        raise UserError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.")
    return text
