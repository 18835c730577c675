"""A user's file -> records, one at a time, each with its place. A record that cannot be parsed is passed on as such."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from finetune.data.records.conversations import Fields, normal_name
from finetune.errors import UserError, first_line
from finetune.text import COMPRESSED, open_text

MAX_RECORD = 2**25  # characters: about 8 million tokens, or 60 long books
KINDS = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
_TOO_LARGE = f"it is longer than the limit of {MAX_RECORD:,} characters"
_HEADER_LINES = 30


@dataclass(frozen=True)
class Record:
    place: str
    value: Any
    size: int
    problem: str | None = None


def _lines(file: IO[str], place: str, first: int = 1) -> Iterator[str]:
    for number in itertools.count(first):
        line = file.readline(MAX_RECORD + 1)
        if len(line) > MAX_RECORD:
            raise UserError(f"{place}, line {number}: {_TOO_LARGE}. Is the file one record per line?")
        if not line:
            return
        yield line


def _json_lines(file: IO[str], path: Path) -> Iterator[Record]:
    for number, line in enumerate(_lines(file, str(path)), 1):
        if text := line.strip().lstrip("\ufeff"):  # files joined with `cat` keep their marks
            try:
                record = Record(f"{path}, line {number}", json.loads(text), len(line))
            except (ValueError, RecursionError) as error:
                cause = (
                    f"{error.msg} at column {error.colno}"
                    if isinstance(error, json.JSONDecodeError)
                    else "nested too deeply"
                )
                record = Record(f"{path}, line {number}", text, len(line), f"it is not valid JSON: {cause}")
            yield record


def _json_values(file: IO[str], path: Path) -> Iterator[Record]:
    """The items of an array, or objects one after another, without holding the whole file."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    text, at, line, in_array = "", 0, 1, None
    while True:
        start = gap.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if text[at : at + 1] == ("]" if in_array else "["):
            in_array, at = not in_array, at + 1
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            more = file.read(max(2**20, len(text) - at)) if len(text) - at <= MAX_RECORD else ""
            if more:
                text, at = text[at:] + more, 0
                continue
            if at == len(text) and not in_array:
                return
            cause = "the array is never closed" if at == len(text) else getattr(error, "msg", "nested too deeply")
            cause += f", or {_TOO_LARGE}" if len(text) - at > MAX_RECORD else ""
            where = line + text.count("\n", at, getattr(error, "pos", at))
            raise UserError(f"{path}, line {where}: not valid JSON: {cause}. Mend the file there.") from None
        yield Record(f"{path}, line {line}", value, end - at, _TOO_LARGE if end - at > MAX_RECORD else None)
        line, at = line + text.count("\n", at, end), end


def _json(path: Path) -> Iterator[Record]:
    """By content, since `.json` files often hold lines, and `.jsonl` files now and then an array."""
    with open_text(path) as file:
        head = file.read(2**16).lstrip()
    chat_per_line = re.match(r'\[ *\{ *"(role|from)"', head)
    spread = (head.startswith("[") and not chat_per_line) or re.match(r"\{ *\n", head)
    with open_text(path) as file:
        yield from (_json_values if spread else _json_lines)(file, path)


def _header(lines: Iterator[str], path: Path, fields: Fields) -> tuple[list[str], dict[str, Any], int]:
    """The first line that names a column we can use, how it separates its cells, and its number."""
    first = ""
    for number, line in enumerate(itertools.islice(lines, _HEADER_LINES), 1):
        first = first or line.strip()
        splits = [
            (next(csv.reader([line], delimiter=d, skipinitialspace=True), []), d)
            for d in ("\t,;|" if kind_of(path) == ".tsv" else ",;\t|")
        ]
        names, delimiter = max(splits, key=lambda split: len(split[0]))
        if fields.heads() & set(map(normal_name, names)):
            used = [name for name in map(normal_name, names) if name]
            if len(set(used)) < len(used):
                raise UserError(f"{path}, line {number}: two columns have the same name. Rename one.")
            style = {"delimiter": delimiter, "skipinitialspace": line.count(f"{delimiter} ") == len(names) - 1 > 0}
            return [name.strip() for name in names], style, number
    raise UserError(
        f"{path} has no header that names one of {', '.join(sorted(fields.heads()))}. It begins: {first[:100]!r}. "
        "Name your columns with --prompt_field and --completion_field, --messages_field or --text_field."
    )


def _is_unquoted(path: Path, header: int, columns: int) -> bool:
    """Tabs need no quoting, so many writers use none, and a book's own quotation marks must then be left alone."""
    misquoted = False
    with open_text(path) as file:
        for line in filter(str.strip, itertools.islice(_lines(file, str(path)), header, None)):
            if line.count("\t") != columns - 1:
                return False
            try:
                misquoted = misquoted or not list(csv.reader([line], delimiter="\t", strict=True))
            except csv.Error:
                misquoted = True
    return misquoted and columns > 1


def _table(path: Path, fields: Fields) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD)
    with open_text(path) as file:
        lines = _lines(file, str(path))
        try:
            names, style, header = _header(lines, path, fields)
        except csv.Error as error:
            raise UserError(f"{path} is not a table: {error}. Save it as CSV in UTF-8.") from None
        if style["delimiter"] == "\t" and _is_unquoted(path, header, len(names)):
            style["quoting"] = csv.QUOTE_NONE
        reader, number = csv.reader(lines, strict=True, **style), header + 1
        try:
            for cells in reader:
                place, number = f"{path}, line {number}", header + reader.line_num + 1
                if not any(cell.strip() for cell in cells) or [cell.strip() for cell in cells] == names:
                    continue
                size = sum(map(len, cells))
                named = max(column for column, name in enumerate(names) if name) + 1
                if any(cell.strip() for cell in cells[named:]):
                    problem = (
                        f"it has more cells than the header's {named}. Quote text that holds {style['delimiter']!r}"
                    )
                    yield Record(place, cells, size, problem)
                else:
                    yield Record(place, {name: cell for name, cell in zip(names, cells, strict=False) if name}, size)
        except csv.Error as error:
            raise UserError(f"{path}, line {number}: {error}. Check the quotes in the row that starts there.") from None


def _size(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(_size, value)) if isinstance(value, list) else len(value) if isinstance(value, str | bytes) else 8


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object every field that any has, which would put invented arguments into tool calls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def read_rows(rows: Any, name: str) -> Iterator[Record]:
    for number, row in enumerate(map(_without_nulls, rows), 1):
        size = _size(row)
        yield Record(f"{name}, row {number}", row, size, _TOO_LARGE if size > MAX_RECORD else None)


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False).iter_batches(
            16, use_threads=False
        )
        yield from read_rows((row for batch in batches for row in batch.to_pylist()), str(path))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {first_line(error)}. Check that it is whole.") from None


def kind_of(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def read_file(path: Path, fields: Fields) -> Iterator[Record]:
    kind = kind_of(path)
    if kind not in KINDS:
        raise UserError(f"The type of {path} is not known. Use {', '.join(KINDS)}; text ones may add .gz or .zst.")
    return _parquet(path) if kind == ".parquet" else _json(path) if "json" in kind else _table(path, fields)
