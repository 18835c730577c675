"""Users' text files, however they were saved: compressed, UTF-16, with a BOM or with any line ending."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import zstandard

from finetune.errors import UserError

COMPRESSED = (".gz", ".zst")


class _Zstd(io.RawIOBase):
    """zstandard's own reader ends quietly on a file that was cut short. This one raises, as gzip does."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.ready, self.unused = file, memoryview(b""), b""
        self.frame = zstandard.ZstdDecompressor().decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self.ready:
            data = self.unused or self.file.read(1024)  # small, since zstd can expand 30,000-fold
            if not data:
                if self.frame.eof:
                    return 0
                raise EOFError("the compressed data ends early")
            if self.frame.eof:
                self.frame = zstandard.ZstdDecompressor().decompressobj()
            self.ready = memoryview(self.frame.decompress(data))
            self.unused = self.frame.unused_data if self.frame.eof else b""
        count = min(len(buffer), len(self.ready))
        buffer[:count], self.ready = self.ready[:count], self.ready[count:]
        return count


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in head[:2] and head[:2] != b"\0\0":  # UTF-16 with no mark, starting with an ASCII character
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    return "utf-8-sig"


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """Lines end in "\\n". Bytes that are not UTF-8 become lone surrogates, which `is_valid` finds."""
    try:
        with path.open("rb") as file:
            data: Any = file
            if path.suffix.lower() in COMPRESSED:
                data = io.BufferedReader(gzip.GzipFile(fileobj=file) if path.suffix.lower() == ".gz" else _Zstd(file))
            yield io.TextIOWrapper(data, _encoding(data.peek(4)[:4]), errors="surrogateescape")
    except (OSError, EOFError, UnicodeError, zlib.error, zstandard.ZstdError) as error:
        raise UserError(f"Cannot read {path}: {error}. Check that the file is there and is whole.") from error


def is_valid(text: str) -> bool:
    try:
        text.encode()
    except UnicodeError:
        return False
    return True


def read_text(path: Path) -> str:
    with open_text(path) as file:
        text = file.read()
    if not is_valid(text):
        raise UserError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.")
    return text
