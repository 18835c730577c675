"""This module unpacks a compressed shard once, into the cache, so that a shuffled read costs one seek for each row."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

from finetune.support.errors import UserError, first_line

# This maps MDS's name for a compression to Arrow's.
_CODECS = {"zstd": "zstd", "gz": "gzip", "bz2": "bz2", "br": "brotli", "snappy": "snappy"}
_SNAPPY_EXPANSION = 32  # Snappy data expands at most 22-fold, so a larger size in an index is not believed.
_BLOCK_BYTES = 2**22


def _blocks(path: Path, codec: str, size: int) -> Iterator[bytes]:
    """Yield a file's unpacked bytes, and refuse the file unless they come to `size`."""
    import pyarrow

    try:
        if codec == "snappy":  # Snappy is not a stream format, so the file is unpacked whole.
            data = path.read_bytes()
            believable_size = min(size, _SNAPPY_EXPANSION * len(data))
            stream = pyarrow.BufferReader(pyarrow.decompress(data, believable_size, codec))
        else:
            stream = pyarrow.input_stream(path, compression=codec)
        remaining = size
        with stream:
            while remaining >= 0:
                block = stream.read_buffer(_BLOCK_BYTES)  # The stream's `read` leaks its buffer when it fails.
                if not block:
                    break
                remaining -= len(block)
                yield block
        if remaining:
            raise ValueError("it does not have the size that the index lists")
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"The shard {path} is corrupt: {first_line(error)}. Copy or write it again.") from error


def unpack(source: Path, compression: str, size: int, target: IO[bytes]) -> None:
    """Write a shard's `size` unpacked bytes to `target`. `compression` is as the index has it, such as "zstd:7"."""
    codec = _CODECS.get(compression.partition(":")[0])
    if not codec:
        raise UserError(f"{source} has the unknown compression '{compression}'. Use one of {', '.join(_CODECS)}.")
    target.writelines(_blocks(source, codec, size))
