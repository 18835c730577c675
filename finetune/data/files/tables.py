"""CSV and TSV. A file's separator and quoting are decided once. If it can be read two ways, the user is asked."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.data.records.fields import Fields, normal_name
from finetune.data.records.record import Record, read_lines
from finetune.support.errors import UserError
from finetune.support.limits import RECORD_CHARACTERS
from finetune.support.text import open_text

_HEADER_LINES = 30
_WELL_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
# Unicode's non-characters, which no text holds. They carry a fact about a cell through the csv module.
_OWN_SPACE, _NO_SPACE = "\ufdd0", "\ufdd1"


@dataclass(frozen=True)
class _Header:
    names: list[str]
    delimiter: str
    line: str
    number: int


def _body(path: Path, header: _Header) -> Iterator[str]:
    with open_text(path) as file:
        yield from itertools.islice(read_lines(file, path), header.number, None)


def _find_header(path: Path, fields: Fields, delimiters: str) -> _Header:
    """The first line that names a column we can use."""
    first = ""
    with open_text(path) as file:
        for number, line in enumerate(itertools.islice(read_lines(file, path), _HEADER_LINES), 1):
            first = first or line.strip()
            splits = [(next(csv.reader([line], delimiter=d, skipinitialspace=True), []), d) for d in delimiters]
            names, delimiter = max(splits, key=lambda split: len(split[0]))
            if fields.heads() & set(map(normal_name, names)):
                used = [name for name in map(normal_name, names) if name]
                if len(set(used)) < len(used):
                    raise UserError(f"{path}, line {number}: two columns have the same name. Rename one.")
                return _Header([name.strip() for name in names], delimiter, line, number)
    raise UserError(
        f"{path} has no header that names one of {', '.join(sorted(fields.heads()))}. It begins: {first[:100]!r}. "
        "Name your columns with --prompt_field and --completion_field, --messages_field or --text_field."
    )


def _needed_quotes(path: Path, header: _Header) -> bool:
    """Whether, read as quoted, a cell holds a tab or a line break.

    Also true if that reading fails, so that it says where.
    """
    try:
        rows = csv.reader(_body(path, header), delimiter="\t", strict=True)
        return any("\t" in cell or "\n" in cell for cells in rows for cell in cells)
    except csv.Error:
        return True


def _tabs_are_quoted(path: Path, header: _Header) -> bool:
    """Tabs need no quoting, so many writers use none, and a text's own quotation marks must then be left alone."""
    first_quoted, ragged, bare_quotes, escapes = None, False, False, header.line.startswith('"')
    for number, line in enumerate(_body(path, header), header.number + 1):
        cells = line.rstrip("\n").split("\t")
        ragged |= bool(line.strip()) and len(cells) != len(header.names)
        for cell in (cell for cell in cells if '"' in cell):
            first_quoted = first_quoted or (cell[0] == '"' and (number, cell))
            whole = bool(_WELL_QUOTED.fullmatch(cell))
            bare_quotes, escapes = bare_quotes or not whole, escapes or (whole and '""' in cell[1:-1])
    if not first_quoted or (bare_quotes and not ragged and len(header.names) > 1):
        return False
    if _needed_quotes(path, header) if bare_quotes else escapes:
        return True
    raise UserError(
        f"{path}, line {first_quoted[0]}: the quotes in {first_quoted[1][:40]} may be part of the text, or may only "
        "enclose it. Add --quoting none to keep them, or --quoting csv to remove them."
    )


def _marking_spaces(lines: Iterator[str], delimiter: str) -> Iterator[str]:
    """The csv module skips every space after a delimiter. Only the first belongs to the separator."""
    return (line.replace(f"{delimiter}  ", f"{delimiter} {_OWN_SPACE}") for line in lines)


def _separator_has_a_space(path: Path, header: _Header) -> bool:
    """Whether the rows follow a header such as `prompt, completion` in putting a space after each delimiter."""
    delimiter = header.delimiter
    if not header.line.count(f"{delimiter} ") == len(header.names) - 1 > 0:
        return False
    no_space = re.compile(rf"{re.escape(delimiter)}(?![ \"\n{re.escape(delimiter)}])")
    lines = (no_space.sub(delimiter + _NO_SPACE, line) for line in _marking_spaces(_body(path, header), delimiter))
    reader, indented = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    for cells in reader:
        starts = {cell[0] for cell in cells[1:] if cell.strip(_NO_SPACE + _OWN_SPACE + " ")}
        if _NO_SPACE in starts:
            return False
        indented = indented or (_OWN_SPACE in starts and header.number + reader.line_num)
    if indented:
        raise UserError(
            f"{path}, line {indented}: a cell begins with spaces, and the header has a space after each {delimiter!r}. "
            f"Add --delimiter '{delimiter} ' if the first space is part of the separator, or --delimiter "
            f"'{delimiter}' if not."
        )
    return True


def _rows(path: Path, header: _Header, spaced: bool, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line, and its cells."""
    lines = _marking_spaces(_body(path, header), header.delimiter) if spaced else _body(path, header)
    style: dict[str, Any] = {"skipinitialspace": spaced, "quoting": csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE}
    reader, number = csv.reader(lines, delimiter=header.delimiter, strict=True, **style), header.number + 1
    try:
        for cells in reader:
            yield number, [cell.replace(_OWN_SPACE, " ") for cell in cells] if spaced else cells
            number = header.number + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {number}: {error}. Check the quotes in the row that starts there, or add --quoting none."
        ) from None


def read_table(path: Path, fields: Fields, tabs_first: bool) -> Iterator[Record]:
    csv.field_size_limit(RECORD_CHARACTERS)
    usual = "\t,;|" if tabs_first else ",;\t|"
    try:
        header = _find_header(path, fields, fields.delimiter[0] if fields.delimiter else usual)
        spaced = len(fields.delimiter) > 1 if fields.delimiter else _separator_has_a_space(path, header)
    except csv.Error as error:
        raise UserError(f"{path} is not a table: {error}. Save it as CSV in UTF-8.") from None
    quoted = fields.quoting == "csv" if fields.quoting else header.delimiter != "\t" or _tabs_are_quoted(path, header)
    names = header.names
    named = max(column for column, name in enumerate(names) if name) + 1
    for number, cells in _rows(path, header, spaced, quoted):
        if not any(cell.strip() for cell in cells) or [cell.strip() for cell in cells] in (names, ["```"]):
            continue
        place, size = f"{path}, line {number}", sum(map(len, cells))
        if any(cell.strip() for cell in cells[named:]):
            yield Record(
                place,
                cells,
                size,
                f"it has more cells than the header's {named}. Quote text that holds {header.delimiter!r}",
            )
        else:
            pairs = enumerate(zip(names, cells, strict=False), 1)
            yield Record(
                place, {name or f"column {n}": cell for n, (name, cell) in pairs if name or cell.strip()}, size
            )
