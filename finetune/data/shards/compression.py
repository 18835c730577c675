"""Compressed shards are unpacked once, into the cache, so that a shuffled read costs one seek per row."""

import bz2
import gzip
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import zstandard

from finetune.errors import UserError, first_line
from finetune.storage import atomic_file

_PIECE = 2**22


def _package(name: str, requirement: str, path: Path) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UserError(f"Unpacking {path} needs another package: pip install '{requirement}'") from None


def _pieces(file: IO[bytes], path: Path, codec: str, size: int) -> Iterator[bytes]:
    if codec == "br":
        decoder = _package("brotli", "brotli>=1.2", path).Decompressor()
        piece = decoder.process(file.read(), output_buffer_limit=_PIECE)
        while piece:
            yield piece
            piece = b"" if decoder.is_finished() else decoder.process(b"", output_buffer_limit=_PIECE)
    elif codec == "snappy":
        snappy, data = _package("cramjam", "cramjam", path).snappy, file.read()
        if snappy.decompress_raw_len(data) != size or size > 32 * len(data):  # snappy expands at most 22-fold
            raise ValueError("its stated size is wrong")
        yield bytes(snappy.decompress_raw(data))
    elif codec in ("zstd", "gz", "bz2"):
        opener: Any = {"zstd": zstandard.open, "gz": gzip.open, "bz2": bz2.open}[codec]
        with opener(file, "rb") as stream:
            while piece := stream.read(_PIECE):
                yield piece
    else:
        raise UserError(f"{path} has the unknown compression '{codec}'. Use zstd, gz, bz2, br or snappy.")


def _checked_pieces(path: Path, codec: str, size: int) -> Iterator[bytes]:
    try:
        done = 0
        with path.open("rb") as file:
            for piece in _pieces(file, path, codec, size):
                done += len(piece)
                if done > size:
                    break
                yield piece
        if done != size:
            raise ValueError(f"it does not hold the {size} bytes that the index lists")
    except UserError:
        raise
    except Exception as error:  # each codec has errors of its own
        raise UserError(f"The shard {path} is corrupt: {first_line(error)}. Copy or write it again.") from error


def unpack(source: Path, target: Path, compression: str, size: int) -> None:
    with atomic_file(target) as file:
        file.writelines(_checked_pieces(source, compression.partition(":")[0], size))
