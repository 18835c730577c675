"""This module reads one of a user's files as records, one at a time, each with its place in the file.

A record that cannot be parsed is yielded with its problem, so that the caller can refuse it or set it aside.
"""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from finetune.data.files.tables import read_table
from finetune.data.records.fields import Fields, is_turn, normal_name
from finetune.data.records.record import PROSE, TOO_LARGE, Record, lines_within_limit
from finetune.support.errors import UserError, first_line
from finetune.support.limits import DECODER, RECORD_CHARACTERS, TOO_DEEP, PastLimit, check_depth, parse_json, text_size
from finetune.support.text import is_valid, kind_of, open_text

KINDS = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", *PROSE)
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_READ_AHEAD = 2**20  # A JSON file is read at least this many characters at a time.
_LONGEST_LITERAL = 8  # An error this near to the end of the buffer may only mean that the text goes on.


def _json_lines(file: IO[str], path: Path) -> Iterator[Record]:
    for number, line in enumerate(lines_within_limit(file, path), 1):
        text = line.strip().lstrip("\ufeff")  # Files that were joined with `cat` keep their byte order marks.
        if not text:
            continue
        place = f"{path}, line {number}"
        try:
            record = Record(place, parse_json(text), len(line))
        except json.JSONDecodeError as error:
            record = Record(place, text, len(line), f"it is not valid JSON: {error.msg} at column {error.colno}")
        except PastLimit as error:
            record = Record(place, text, len(line), str(error))
        yield record


def _checked(place: str, value: Any, source: str) -> Record:
    """Return the record of a value that was parsed from `source`, with a problem if it is too deep or too large."""
    try:
        check_depth(value)
    except PastLimit as error:
        return Record(place, source, len(source), str(error))
    return Record(place, value, len(source), TOO_LARGE if len(source) > RECORD_CHARACTERS else None)


def _cause_of(error: json.JSONDecodeError, buffered: int, pending: int) -> str:
    """Say why a value cannot be parsed. It begins `pending` characters before the end of a buffer of `buffered`."""
    if not pending:
        return "not valid JSON: the array is never closed"
    ran_out_of_text = error.pos >= buffered - _LONGEST_LITERAL or error.msg.startswith("Unterminated")
    if pending > RECORD_CHARACTERS and ran_out_of_text:
        return TOO_LARGE
    return f"not valid JSON: {error.msg}"


def _json_values(file: IO[str], path: Path, open_arrays: bool = True) -> Iterator[Record]:
    """Yield JSON values that follow each other, without holding the whole file.

    With `open_arrays`, an array at the top level gives its items. Otherwise the array is one value.
    """
    buffer = ""
    position = 0
    line = 1  # This is the file's line at `position`.
    in_array = False
    while True:
        start = _BETWEEN_VALUES.match(buffer, position).end()  # type: ignore[union-attr]
        line += buffer.count("\n", position, start)
        position = start
        bracket = "]" if in_array else "["
        if open_arrays and buffer.startswith(bracket, position):
            in_array = not in_array
            position += 1
            continue
        try:
            value, end = DECODER.raw_decode(buffer, position)
        except (PastLimit, RecursionError) as error:
            cause = error if isinstance(error, PastLimit) else TOO_DEEP
            raise UserError(f"{path}, line {line}: {cause}. Mend the record that starts there.") from None
        except json.JSONDecodeError as error:
            # The value may only be incomplete. Each try doubles its text, up to just past the limit for a record.
            pending = len(buffer) - position
            allowed = max(0, RECORD_CHARACTERS + 1 - pending)
            more = file.read(min(max(_READ_AHEAD, pending), allowed))
            if more:
                buffer = buffer[position:] + more
                position = 0
                continue
            if not pending and not in_array:
                return
            error_line = line + buffer.count("\n", position, error.pos)
            cause = _cause_of(error, len(buffer), pending)
            raise UserError(f"{path}, line {error_line}: {cause}. Mend the file there.") from None
        yield _checked(f"{path}, line {line}", value, buffer[position:end])
        line += buffer.count("\n", position, end)
        position = end


def _starts_with_a_turn(path: Path) -> bool:
    with open_text(path) as file:
        first = next(_json_values(file, path), None)
    return first is not None and is_turn(first.value)


def _json(path: Path) -> Iterator[Record]:
    """Read a JSON file by its content, since `.json` files often hold lines, and some `.jsonl` files hold an array."""
    with open_text(path) as file:
        head = file.read(2**16).lstrip()
    is_indented = bool(re.match(r"[{[] *\n", head))
    # An array of turns is one chat, and so one record.
    is_array_of_records = head.startswith("[") and not _starts_with_a_turn(path)
    with open_text(path) as file:
        if is_array_of_records or is_indented:
            yield from _json_values(file, path, open_arrays=is_array_of_records)
        else:
            yield from _json_lines(file, path)


def _has_a_known_field(value: dict[str, Any], fields: Fields) -> bool:
    return bool(fields.heads() & set(map(normal_name, value)))


def _is_part_of_a_chat(cell: Any) -> bool:
    return is_turn(cell) or (isinstance(cell, dict) and "type" in cell)


def _rows_of_columns(value: Any, fields: Fields) -> list[dict[str, Any]] | None:
    """Return the rows of a table that was saved by columns, or None if the value is no such table.

    A column is a list, or a mapping from row labels, as pandas writes it.
    """
    if not isinstance(value, dict) or not _has_a_known_field(value, fields):
        return None
    columns = list(value.values())
    if not all(isinstance(column, list | dict) and column for column in columns):
        return None

    # The lists of one tokenized record, or of one chat, look like columns too.
    has_numbers = any(isinstance(column, list) and isinstance(column[0], int) for column in columns)
    if has_numbers and "input_ids" in map(normal_name, value):
        return None
    cells = (cell for column in columns for cell in (column.values() if isinstance(column, dict) else column))
    if any(map(is_turn, columns)) or any(map(_is_part_of_a_chat, cells)):
        return None

    labels = [list(column) if isinstance(column, dict) else list(range(len(column))) for column in columns]
    if any(column_labels != labels[0] for column_labels in labels):
        return None
    return [{name: column[label] for name, column in value.items()} for label in labels[0]]


def _is_list_of_records(key: str, item: Any, fields: Fields) -> bool:
    if not isinstance(item, list) or not item:
        return False
    first = item[0]
    if not isinstance(first, dict) or is_turn(first):
        return False
    return key == "data" or _has_a_known_field(first, fields)


def _wrapped_rows(value: Any, fields: Fields) -> list[dict[str, Any]] | None:
    """Return the records in an object such as {"data": [...]}, or None. Each record gets the object's other fields."""
    if not isinstance(value, dict) or _has_a_known_field(value, fields):
        return None
    keys = [key for key, item in value.items() if _is_list_of_records(key, item, fields)]
    if len(keys) != 1:
        return None
    shared = {key: item for key, item in value.items() if key != keys[0]}
    return [shared | row if isinstance(row, dict) else row for row in value[keys[0]]]


def _by_rows(records: Iterator[Record], fields: Fields) -> Iterator[Record]:
    """Yield the records. If a file's only value holds whole columns or a list of records, yield that value's rows."""
    first = list(itertools.islice(records, 2))
    rows = None
    if len(first) == 1:
        rows = _rows_of_columns(first[0].value, fields) or _wrapped_rows(first[0].value, fields)
    if rows:
        yield from read_rows(rows, first[0].place)
    else:
        yield from itertools.chain(first, records)


def _restored(value: Any, kind: Any) -> Any:
    """Return a value of the Arrow type `kind` as it was written.

    Arrow gives each object every field that any object has, with null for the missing ones. Those nulls are dropped.
    """
    if value is not None and getattr(kind, "extension_name", "") == "arrow.json":
        return parse_json(value)
    if isinstance(value, dict):
        return {key: _restored(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if not isinstance(value, list):
        return value
    if hasattr(kind, "item_type"):  # Arrow gives a map as a list of pairs.
        return {key: _restored(item, kind.item_type) for key, item in value}
    # A list of integers, such as token ids, is long and has nothing to restore.
    if hasattr(kind, "value_type") and value and not isinstance(value[0], int):
        return [_restored(item, kind.value_type) for item in value]
    return value


def read_batches(batches: Iterable[Any], name: str) -> Iterator[Record]:
    """Yield a record for each row of some Arrow batches. `name` is what messages call their source."""
    rows = (_restored(row, batch.schema) for batch in batches for row in batch.to_pylist())
    try:
        yield from read_rows(rows, name)
    except (json.JSONDecodeError, PastLimit) as error:
        raise UserError(f"{name} has a value of the type Json that cannot be read: {error}. Mend it.") from None


def read_rows(rows: Iterable[Any], name: str) -> Iterator[Record]:
    """Yield a record for each row that is already parsed. `name` is what messages call the rows' source."""
    for number, row in enumerate(rows, 1):
        place = f"{name}, row {number}"
        size = text_size(row)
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
            if bytes_per_row > 4 * RECORD_CHARACTERS:  # A character takes at most 4 bytes.
                raise UserError(f"{path} has a row that is too large to read: {TOO_LARGE}. Remove that row.")
        yield from read_batches(file.iter_batches(16, use_threads=False), str(path))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {first_line(error)}. Check that it is whole.") from None


def _problem_with_prose(text: str, fields: Fields) -> str | None:
    """Return why a text file should not be trained on as it is, or None."""
    if not text.strip():
        return "it is empty"
    header = [normal_name(cell) for cell in text.partition("\n")[0].split("\t")]
    if len(header) > 1 and fields.heads() & set(header):
        return "it begins like a table, and would be trained on as raw text. If it holds records, name it .tsv"
    if re.match(r'[\s[]*\{\s*"[^"\n]{1,60}"\s*:', text):
        return "it begins like JSON, and would be trained on as raw text. If it holds records, name it .jsonl"
    if not is_valid(text) or "\0" in text:
        return "it is not UTF-8 or UTF-16 text. Save it as UTF-8"
    return None


def _prose(path: Path, fields: Fields) -> Iterator[Record]:
    """Yield a whole file as one text."""
    with open_text(path) as file:
        text = file.read(RECORD_CHARACTERS + 1)
    if len(text) > RECORD_CHARACTERS:
        raise UserError(f"{path}: {TOO_LARGE}. Divide it into several files.")
    yield Record(str(path), {fields.text or "text": text}, len(text), _problem_with_prose(text, fields))


def read_file(path: Path, fields: Fields) -> Iterator[Record]:
    """Return a file's records. An unknown type is refused at once, but nothing is read until they are iterated."""
    kind = kind_of(path)
    if kind not in KINDS:
        raise UserError(f"The type of {path} is not known. Use {', '.join(KINDS)}; text ones may add .gz or .zst.")
    if kind in PROSE:
        return _prose(path, fields)
    if "json" in kind:
        return _by_rows(_json(path), fields)
    if kind == ".parquet":
        return _parquet(path)
    return read_table(path, fields, tabs_first=kind == ".tsv")
