"""This module reads and writes the MDS format of mosaicml-streaming, for the few columns that we use.

    shard:  | row count | each row's offset, then the end's | a JSON copy of the settings | row | row | ...
    row:    | the size of each column of variable size | column | column | ...
    array:  | dtype code | axes and width | each axis's length | values

Counts, offsets and sizes are uint32. An array leaves out its dtype or its shape if the column's encoding states that,
as "ndarray:uint32" and "ndarray:uint32:4,2" do.

The library's datasets keep shared memory and write into the data folder. This reader keeps no state and only reads. It
trusts no size that a file states.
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

UNITS = "prefix_units"  # This column has each document's unit id.
# This column has a JSON object for each document, with the columns kept from its record.
RECORD_COLUMNS = "record_columns"
BASIC_COLUMNS = ("input_ids", "indices", "mask", UNITS)
NEEDED = (*BASIC_COLUMNS, "units", RECORD_COLUMNS, *COLUMNS)
SHARD_BYTES = 64 * 2**20
# These are the library's codes for dtypes.
_DTYPES = {
    8: "uint8", 9: "int8", 16: "uint16", 17: "int16", 18: "float16", 32: "uint32",
    33: "int32", 34: "float32", 64: "uint64", 65: "int64", 66: "float64",
}  # fmt: skip


class Damaged(Exception):
    """Some bytes are not what the index promised. The caller adds the shard and the row to the message."""


@dataclass(frozen=True)
class Column:
    name: str
    encoding: str
    size: int | None  # This counts bytes. It is None if each row states the size.


def check_encoding(column: Column) -> None:
    """Refuse a column that is neither an array nor JSON."""
    kind = column.encoding.partition(":")[0]
    if kind in ("ndarray", "json"):
        return
    if kind == "pkl":
        reason = "is pickled, and pickles are never loaded because they can run code"
    elif kind == "bytes":
        reason = "holds raw bytes, which do not say how wide a value is"
    else:
        reason = f"has the encoding '{column.encoding}'"
    raise Damaged(f"the column '{column.name}' {reason}. Write it as 'ndarray:<dtype>' or 'json'")


def _decode_array(encoding: str, data: bytes) -> np.ndarray:
    _, dtype, dims = [*encoding.split(":"), "", ""][:3]  # The encoding is "ndarray[:dtype[:dims]]".
    offset = 0
    if not dtype:
        dtype = _DTYPES[data[0]]
        offset = 1
    if dtype not in _DTYPES.values():
        raise ValueError(f"unknown dtype {dtype}")
    if dims:
        shape = [int(dim) for dim in dims.split(",")]
    else:
        # One byte holds the number of axes and, in its two lowest bits, log2 of the bytes that each length takes.
        axes = data[offset] >> 2
        width = 1 << (data[offset] & 0b11)
        shape = np.frombuffer(data, f"<u{width}", count=axes, offset=offset + 1).tolist()
        offset += 1 + axes * width
    if math.prod(shape) * np.dtype(dtype).itemsize != len(data) - offset:
        raise ValueError(f"{len(data) - offset} bytes do not make a {dtype} array of that shape")
    return np.frombuffer(data, dtype, offset=offset).reshape(shape)


def _decode(column: Column, data: bytes) -> np.ndarray:
    try:
        if column.encoding == "json":
            return np.array(json.loads(data))
        return _decode_array(column.encoding, data)
    except (ValueError, LookupError, OverflowError, RecursionError) as error:
        raise Damaged(f"the column '{column.name}' cannot be decoded ({error})") from error


def _read(file: IO[bytes], start: int, count: int) -> bytes:
    file.seek(start)
    data = file.read(count)
    if len(data) != count:
        raise Damaged("the file ends early")
    return data


def _table_bytes(rows: int) -> int:
    """Return the size of a shard's row count and its offsets, of which there is one more than there are rows."""
    return 4 + 4 * (rows + 1)


def read_columns(file: IO[bytes], columns: tuple[Column, ...], rows: int, row: int) -> dict[str, np.ndarray]:
    """Decode the needed columns of one row. The other columns are never read.

    Args:
        rows: How many rows the index says that the shard has.
        row: The row's number within the shard.
    """
    (stored_rows,) = struct.unpack("<I", _read(file, 0, 4))
    if stored_rows != rows:
        raise Damaged(f"the file says that it has {stored_rows} rows, and the index says {rows}")
    start, end = struct.unpack("<II", _read(file, 4 + 4 * row, 8))
    if not _table_bytes(rows) <= start <= end <= os.fstat(file.fileno()).st_size:
        raise Damaged("its offsets point outside the file")

    variable_columns = sum(column.size is None for column in columns)
    stated_sizes = iter(struct.unpack(f"<{variable_columns}I", _read(file, start, 4 * variable_columns)))
    sizes = [next(stated_sizes) if column.size is None else column.size for column in columns]
    offset = start + 4 * variable_columns
    if offset + sum(sizes) != end:
        raise Damaged("the sizes of its columns do not add up")

    values = {}
    for column, size in zip(columns, sizes, strict=True):
        if column.name in NEEDED:
            values[column.name] = _decode(column, _read(file, offset, size))
        offset += size
    return values


# These are the settings of the shards that we write. The library wants the columns' names in alphabetical order.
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
_OPTIONAL = (Column(UNITS, "ndarray:int64", None), Column(RECORD_COLUMNS, "json", None))


def _written(optional: int) -> dict[str, Any]:
    """Return the settings of shards that also have the first `optional` of the optional columns."""
    added = _OPTIONAL[:optional]
    return _WRITTEN | {
        "column_encodings": _WRITTEN["column_encodings"] + [column.encoding for column in added],
        "column_names": _WRITTEN["column_names"] + [column.name for column in added],
        "column_sizes": _WRITTEN["column_sizes"] + [column.size for column in added],
    }


def _encode_array(values: np.ndarray, dtype: str) -> bytes:
    # The axes' lengths take the narrowest of 1, 2, 4 and 8 bytes that holds them all.
    log_width = next(power for power in range(4) if max(values.shape) < 256 ** (1 << power))
    axes_and_width = bytes([values.ndim << 2 | log_width])
    shape = np.array(values.shape, f"<u{1 << log_width}")
    return axes_and_width + shape.tobytes() + values.astype(dtype).tobytes()


def _encode_row(
    ids: np.ndarray,
    indices: np.ndarray,
    mask: np.ndarray,
    units: np.ndarray | None = None,
    kept: list[dict[str, Any]] | None = None,
) -> bytes:
    # The column "length" has a fixed size, so the row states the sizes of only the columns before and after it.
    before = [_encode_array(indices, "<u4"), _encode_array(ids, "<u4")]
    length = struct.pack("<q", len(ids))
    after = [_encode_array(mask, "u1")]
    if units is not None:
        after.append(_encode_array(units, "<i8"))
    if kept is not None:
        after.append(json.dumps(kept).encode())
    sizes = [len(column) for column in before + after]
    return b"".join([struct.pack(f"<{len(sizes)}I", *sizes), *before, length, *after])


def _shards(rows: Iterable[bytes], limit: int) -> Iterator[list[bytes]]:
    """Divide encoded rows into shards of at most `limit` bytes. A larger row has a shard to itself."""
    shard: list[bytes] = []
    size = 0
    for row in rows:
        row_size = len(row) + 4  # Each row also takes an offset.
        if shard and size + row_size > limit:
            yield shard
            shard = []
            size = 0
        shard.append(row)
        size += row_size
    if shard:
        yield shard


def write_shards(folder: Path, rows: Iterable[tuple[Any, ...]], limit: int = SHARD_BYTES, optional: int = 0) -> None:
    """Write rows as shards, and then the shards' index.

    Args:
        rows: Each row is (input_ids, indices, mask), followed by its optional columns.
        limit: The most bytes of rows in a shard.
        optional: How many optional columns each row has. The units come first, and the records' columns second.
    """
    written = _written(optional)
    settings = json.dumps(written).encode()
    encoded_rows = (_encode_row(*row) for row in rows)
    entries = []
    for number, shard in enumerate(_shards(encoded_rows, limit)):
        first_offset = _table_bytes(len(shard)) + len(settings)
        offsets = np.cumsum([first_offset, *map(len, shard)])
        name = f"shard.{number:05}.mds"
        checksum = xxhash.xxh64()
        with atomic_file(folder / name) as file:
            for part in (struct.pack("<I", len(shard)), offsets.astype("<u4").tobytes(), settings, *shard):
                file.write(part)
                checksum.update(part)
        raw = {"basename": name, "bytes": int(offsets[-1]), "hashes": {"xxh64": checksum.hexdigest()}}
        entries.append({**written, "raw_data": raw, "samples": len(shard), "zip_data": None})
    write_json(folder / "index.json", {"shards": entries, "version": 2})
