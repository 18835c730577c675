"""The MDS format of mosaicml-streaming, for the few columns that we read.

A shard is a uint32 row count, a uint32 offset per row and one for the end, a JSON copy of its settings, and the rows.
A row is a uint32 size for each column of variable size, then the columns. The library's own datasets keep shared memory
and write into the data folder; this codec keeps no state and only reads. No size in a file is trusted.
"""

import json
import math
import os
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from finetune.data.columns import COLUMNS
from finetune.support.files import atomic_file, write_json

UNITS, KEPT = "prefix_units", "record_columns"
BASIC_COLUMNS = ("input_ids", "indices", "mask", UNITS)
NEEDED = (*BASIC_COLUMNS, "units", KEPT, *COLUMNS)
SHARD_BYTES = 64 * 2**20
_DTYPES = {
    8: "uint8", 9: "int8", 16: "uint16", 17: "int16", 18: "float16", 32: "uint32",
    33: "int32", 34: "float32", 64: "uint64", 65: "int64", 66: "float64",
}  # fmt: skip


class Damaged(Exception):
    """Bytes that are not what the index promised. The caller adds the shard and row."""


@dataclass(frozen=True)
class Column:
    name: str
    encoding: str
    size: int | None


def check_encoding(column: Column) -> None:
    kind = column.encoding.partition(":")[0]
    if kind in ("ndarray", "json"):
        return
    reason = {
        "pkl": "is pickled, and pickles are never loaded because they can run code",
        "bytes": "holds raw bytes, which do not say how wide a value is",
    }.get(kind, f"has the encoding '{column.encoding}'")
    raise Damaged(f"the column '{column.name}' {reason}. Write it as 'ndarray:<dtype>' or 'json'")


def _decode_array(encoding: str, data: bytes) -> np.ndarray:
    _, dtype, dims = [*encoding.split(":"), "", ""][:3]
    at = 0
    if not dtype:
        dtype, at = _DTYPES[data[0]], 1
    if dtype not in _DTYPES.values():
        raise ValueError(f"unknown dtype {dtype}")
    if dims:
        shape = [int(dim) for dim in dims.split(",")]
    else:  # one byte holds the number of axes and the width of each axis length
        axes, width = data[at] >> 2, 1 << (data[at] & 3)
        shape = np.frombuffer(data, f"<u{width}", axes, at + 1).tolist()
        at += 1 + axes * width
    if math.prod(shape) * np.dtype(dtype).itemsize != len(data) - at:
        raise ValueError(f"{len(data) - at} bytes do not make a {dtype} array of that shape")
    return np.frombuffer(data, dtype, offset=at).reshape(shape)


def _decode(column: Column, data: bytes) -> np.ndarray:
    try:
        return np.array(json.loads(data)) if column.encoding == "json" else _decode_array(column.encoding, data)
    except (ValueError, LookupError, OverflowError, RecursionError) as error:
        raise Damaged(f"the column '{column.name}' cannot be decoded ({error})") from error


def _read(file: IO[bytes], start: int, count: int) -> bytes:
    file.seek(start)
    data = file.read(count)
    if len(data) != count:
        raise Damaged("the file ends early")
    return data


def read_columns(file: IO[bytes], columns: tuple[Column, ...], rows: int, row: int) -> dict[str, np.ndarray]:
    """Decode the needed columns of one row. The others are never read."""
    (stored,) = struct.unpack("<I", _read(file, 0, 4))
    if stored != rows:
        raise Damaged(f"the file says that it has {stored} rows, and the index says {rows}")
    start, end = struct.unpack("<II", _read(file, 4 + 4 * row, 8))
    if not 8 + 4 * rows <= start <= end <= os.fstat(file.fileno()).st_size:
        raise Damaged("its offsets point outside the file")
    variable = sum(column.size is None for column in columns)
    head = iter(struct.unpack(f"<{variable}I", _read(file, start, 4 * variable)))
    sizes = [next(head) if column.size is None else column.size for column in columns]
    at = start + 4 * variable
    if at + sum(sizes) != end:
        raise Damaged("the sizes of its columns do not add up")
    values = {}
    for column, size in zip(columns, sizes, strict=True):
        if column.name in NEEDED:
            values[column.name] = _decode(column, _read(file, at, size))
        at += size
    return values


_WRITTEN: dict[str, Any] = {
    "column_encodings": ["ndarray:uint32", "ndarray:uint32", "int", "ndarray:uint8"],
    "column_names": ["indices", "input_ids", "length", "mask"],
    "column_sizes": [None, None, 8, None],
    "compression": None,
    "format": "mds",
    "hashes": ["xxh64"],
    "size_limit": SHARD_BYTES,
    "version": 2,
}


_OPTIONAL = {UNITS: "ndarray:int64", KEPT: "json"}  # the library wants the names in alphabetical order


def _written(optional: int) -> dict[str, Any]:
    """With the first so many optional columns."""
    more: dict[str, list[Any]] = {"encodings": [*_OPTIONAL.values()], "names": [*_OPTIONAL], "sizes": [None] * optional}
    return _WRITTEN | {f"column_{key}": _WRITTEN[f"column_{key}"] + values[:optional] for key, values in more.items()}


def _encode_array(values: np.ndarray, dtype: str) -> bytes:
    code = next(code for code in range(4) if max(values.shape) < 256 ** (1 << code))
    shape = np.array(values.shape, f"<u{1 << code}")
    return bytes([values.ndim << 2 | code]) + shape.tobytes() + values.astype(dtype).tobytes()


def _encode_row(ids: np.ndarray, indices: np.ndarray, mask: np.ndarray, units: Any = None, kept: Any = None) -> bytes:
    parts = [_encode_array(indices, "<u4"), _encode_array(ids, "<u4"), _encode_array(mask, "u1")]
    parts += [] if units is None else [_encode_array(units, "<i8")]
    parts += [] if kept is None else [json.dumps(kept).encode()]
    sizes = struct.pack(f"<{len(parts)}I", *map(len, parts))
    return b"".join([sizes, *parts[:2], struct.pack("<q", len(ids)), *parts[2:]])


def _shards(rows: Iterable[bytes], limit: int) -> Iterator[list[bytes]]:
    shard: list[bytes] = []
    size = 0
    for row in rows:
        if shard and size + len(row) + 4 > limit:
            yield shard
            shard, size = [], 0
        shard.append(row)
        size += len(row) + 4
    if shard:
        yield shard


def write_shards(folder: Path, rows: Iterable[tuple[Any, ...]], limit: int = SHARD_BYTES, optional: int = 0) -> None:
    """Write rows of (input_ids, indices, mask) as shards and their index. `optional` counts the columns after those."""
    written = _written(optional)
    settings = json.dumps(written).encode()
    entries = []
    for number, shard in enumerate(_shards((_encode_row(*row) for row in rows), limit)):
        offsets = np.cumsum([8 + 4 * len(shard) + len(settings), *map(len, shard)])
        name, checksum = f"shard.{number:05}.mds", xxhash.xxh64()
        with atomic_file(folder / name) as file:
            for part in (struct.pack("<I", len(shard)), offsets.astype("<u4").tobytes(), settings, *shard):
                file.write(part)
                checksum.update(part)
        raw = {"basename": name, "bytes": int(offsets[-1]), "hashes": {"xxh64": checksum.hexdigest()}}
        entries.append({**written, "raw_data": raw, "samples": len(shard), "zip_data": None})
    write_json(folder / "index.json", {"shards": entries, "version": 2})
