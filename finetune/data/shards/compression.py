"""Compressed shards are unpacked once, into the cache, so that a shuffled read costs one seek per row."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

from finetune.support.errors import UserError, first_line

_CODECS = {"zstd": "zstd", "gz": "gzip", "bz2": "bz2", "br": "brotli", "snappy": "snappy"}  # MDS's name -> Arrow's


def _pieces(path: Path, codec: str, size: int) -> Iterator[bytes]:
    import pyarrow

    try:
        if codec == "snappy":  # it is no stream, and expands at most 22-fold
            data = path.read_bytes()
            stream = pyarrow.BufferReader(pyarrow.decompress(data, min(size, 32 * len(data)), codec))
        else:
            stream = pyarrow.input_stream(path, compression=codec)
        with stream:
            while size >= 0 and (piece := stream.read_buffer(2**22)):  # `read` leaks its buffer when it fails
                size -= len(piece)
                yield piece
        if size:
            raise ValueError("it does not have the size that the index lists")
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"The shard {path} is corrupt: {first_line(error)}. Copy or write it again.") from error


def unpack(source: Path, compression: str, size: int, target: IO[bytes]) -> None:
    if not (codec := _CODECS.get(compression.partition(":")[0])):
        raise UserError(f"{source} has the unknown compression '{compression}'. Use one of {', '.join(_CODECS)}.")
    target.writelines(_pieces(source, codec, size))
