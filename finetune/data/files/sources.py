"""A user's file -> records, one at a time, each with its place. A record that cannot be parsed is passed on as such."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from finetune.data.files.tables import read_table
from finetune.data.records.fields import Fields, is_turn, normal_name
from finetune.data.records.record import PROSE, TOO_LARGE, Record, read_lines
from finetune.support.errors import UserError, first_line
from finetune.support.limits import DECODER, RECORD_CHARACTERS, TOO_DEEP, PastLimit, check_depth, parse_json, text_size
from finetune.support.text import is_valid, kind_of, open_text

KINDS = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", *PROSE)
_BETWEEN_VALUES = re.compile(r"[\s,]*")


def _json_lines(file: IO[str], path: Path) -> Iterator[Record]:
    for number, line in enumerate(read_lines(file, path), 1):
        if text := line.strip().lstrip("\ufeff"):  # files joined with `cat` keep their marks
            place = f"{path}, line {number}"
            try:
                record = Record(place, parse_json(text), len(line))
            except json.JSONDecodeError as error:
                record = Record(place, text, len(line), f"it is not valid JSON: {error.msg} at column {error.colno}")
            except PastLimit as error:
                record = Record(place, text, len(line), str(error))
            yield record


def _checked(place: str, value: Any, source: str) -> Record:
    try:
        check_depth(value)
    except PastLimit as error:
        return Record(place, source, len(source), str(error))
    return Record(place, value, len(source), TOO_LARGE if len(source) > RECORD_CHARACTERS else None)


def _json_values(file: IO[str], path: Path, open_arrays: bool = True) -> Iterator[Record]:
    """The items of an array, or values one after another, without holding the whole file."""
    text, at, line, in_array = "", 0, 1, False
    while True:
        start = _BETWEEN_VALUES.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if open_arrays and text[at : at + 1] == ("]" if in_array else "["):
            in_array, at = not in_array, at + 1
            continue
        try:
            value, end = DECODER.raw_decode(text, at)
        except (PastLimit, RecursionError) as error:
            cause = error if isinstance(error, PastLimit) else TOO_DEEP
            raise UserError(f"{path}, line {line}: {cause}. Mend the record that starts there.") from None
        except json.JSONDecodeError as error:
            pending = len(text) - at
            if more := file.read(max(0, min(max(2**20, pending), RECORD_CHARACTERS + 1 - pending))):
                text, at = text[at:] + more, 0
                continue
            if not pending and not in_array:
                return
            cause = f"not valid JSON: {error.msg if pending else 'the array is never closed'}"
            if pending > RECORD_CHARACTERS and (error.pos >= len(text) - 8 or error.msg.startswith("Unterminated")):
                cause = TOO_LARGE
            where = line + text.count("\n", at, error.pos)
            raise UserError(f"{path}, line {where}: {cause}. Mend the file there.") from None
        yield _checked(f"{path}, line {line}", value, text[at:end])
        line, at = line + text.count("\n", at, end), end


def _json(path: Path) -> Iterator[Record]:
    """Read by content, since `.json` files often hold lines, and `.jsonl` files now and then an array."""
    with open_text(path) as file:
        head = file.read(2**16).lstrip()
    is_array, pretty = head.startswith("["), bool(re.match(r"[{[] *\n", head))
    if is_array:  # of records, or of the turns of one chat?
        with open_text(path) as file:
            is_array = not any(is_turn(first.value) for first in itertools.islice(_json_values(file, path), 1))
    with open_text(path) as file:
        yield from _json_values(file, path, is_array) if is_array or pretty else _json_lines(file, path)


def _columns(value: Any, fields: Fields) -> list[dict[str, Any]] | None:
    """The rows of a table that was saved by columns, each a list, or a mapping from row labels as pandas writes."""
    columns = list(value.values()) if isinstance(value, dict) and fields.heads() & set(map(normal_name, value)) else []
    if not columns or not all(isinstance(column, list | dict) and column for column in columns):
        return None
    labels = [list(column) if isinstance(column, dict) else list(range(len(column))) for column in columns]
    cells = (column[label] for column, own in zip(columns, labels, strict=True) for label in own)
    if "input_ids" in map(normal_name, value) and any(isinstance(c, list) and isinstance(c[0], int) for c in columns):
        return None
    is_one_chat = any(map(is_turn, columns)) or any(is_turn(x) or (isinstance(x, dict) and "type" in x) for x in cells)
    if is_one_chat or any(own != labels[0] for own in labels):
        return None
    return [{name: column[label] for name, column in value.items()} for label in labels[0]]


def _wrapped(value: Any, fields: Fields) -> list[dict[str, Any]] | None:
    """The records in an object such as {"data": [...]}. Its other fields apply to each."""
    if not isinstance(value, dict) or fields.heads() & set(map(normal_name, value)):
        return None
    lists = [
        key for key, x in value.items() if isinstance(x, list) and x and isinstance(x[0], dict) and not is_turn(x[0])
    ]
    lists = [key for key in lists if key == "data" or fields.heads() & set(map(normal_name, value[key][0]))]
    shared = {key: x for key, x in value.items() if key not in lists}
    return [shared | row if isinstance(row, dict) else row for row in value[lists[0]]] if len(lists) == 1 else None


def _by_rows(records: Iterator[Record], fields: Fields) -> Iterator[Record]:
    """A file whose only value holds whole columns, or a list of records, is not one example."""
    first = list(itertools.islice(records, 2))
    rows = _columns(first[0].value, fields) or _wrapped(first[0].value, fields) if len(first) == 1 else None
    yield from read_rows(rows, first[0].place) if rows else itertools.chain(first, records)


def _restored(value: Any, kind: Any) -> Any:
    """An Arrow value as it was written. Arrow gives each object every field that any has: those nulls go."""
    if value is not None and getattr(kind, "extension_name", "") == "arrow.json":
        return parse_json(value)
    if isinstance(value, dict):
        return {key: _restored(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map
        return {key: _restored(item, kind.item_type) for key, item in value}
    is_nested = isinstance(value, list) and hasattr(kind, "value_type") and not isinstance(next(iter(value), 0), int)
    return [_restored(item, kind.value_type) for item in value] if is_nested else value


def read_batches(batches: Iterable[Any], name: str) -> Iterator[Record]:
    try:
        yield from read_rows((_restored(row, batch.schema) for batch in batches for row in batch.to_pylist()), name)
    except (json.JSONDecodeError, PastLimit) as error:
        raise UserError(f"{name} has a value of the type Json that cannot be read: {error}. Mend it.") from None


def read_rows(rows: Any, name: str) -> Iterator[Record]:
    for number, row in enumerate(rows, 1):
        place, size = f"{name}, row {number}", text_size(row)
        try:
            check_depth(row)
        except PastLimit as error:
            yield Record(place, None, size, str(error))
        else:
            yield Record(place, row, size, TOO_LARGE if size > RECORD_CHARACTERS else None)


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            bytes_per_row = group.total_byte_size / max(1, group.num_rows)
            if bytes_per_row > 4 * RECORD_CHARACTERS:  # a character takes 4 bytes at most
                raise UserError(f"{path} has a row that is too large to read: {TOO_LARGE}. Remove that row.")
        yield from read_batches(file.iter_batches(16, use_threads=False), str(path))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {first_line(error)}. Check that it is whole.") from None


def _prose(path: Path, fields: Fields) -> Iterator[Record]:
    """A whole file as one text."""
    with open_text(path) as file:
        text = file.read(RECORD_CHARACTERS + 1)
    if len(text) > RECORD_CHARACTERS:
        raise UserError(f"{path}: {TOO_LARGE}. Divide it into several files.")
    problem = None if is_valid(text) and "\0" not in text else "it is not UTF-8 or UTF-16 text. Save it as UTF-8"
    if re.match(r'[\s[]*\{\s*"[^"\n]{1,60}"\s*:', text):
        problem = "it begins like JSON, and would be trained on as raw text. If it holds records, name it .jsonl"
    header = [normal_name(cell) for cell in text.partition("\n")[0].split("\t")]
    if len(header) > 1 and fields.heads() & set(header):
        problem = "it begins like a table, and would be trained on as raw text. If it holds records, name it .tsv"
    if not text.strip():
        problem = "it is empty"
    yield Record(str(path), {fields.text or "text": text}, len(text), problem)


def read_file(path: Path, fields: Fields) -> Iterator[Record]:
    kind = kind_of(path)
    if kind not in KINDS:
        raise UserError(f"The type of {path} is not known. Use {', '.join(KINDS)}; text ones may add .gz or .zst.")
    if kind in PROSE:
        return _prose(path, fields)
    if "json" in kind:
        return _by_rows(_json(path), fields)
    return _parquet(path) if kind == ".parquet" else read_table(path, fields, tabs_first=kind == ".tsv")
