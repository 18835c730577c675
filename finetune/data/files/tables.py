"""This module reads CSV and TSV files.

A file's header, separator and quoting are decided once, before any row is yielded. If the file can be read in two ways,
an error asks the user which is meant.
"""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from finetune.data.records.fields import Fields, normal_name
from finetune.data.records.record import Record, lines_within_limit
from finetune.support.errors import UserError
from finetune.support.limits import RECORD_CHARACTERS
from finetune.support.text import open_text

_HEADER_LINES = 30  # The header must be among this many first lines.
_WELL_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
# These are Unicode non-characters, which no text holds. They carry a fact about a cell through the csv module.
_CELL_SPACE = "\ufdd0"  # This stands for a leading space that belongs to the cell, and not to the separator.
_NO_SPACE = "\ufdd1"  # This says that no space followed the delimiter before the cell.


@dataclass(frozen=True)
class _Header:
    names: list[str]
    delimiter: str
    line: str
    number: int  # This is the line's number, from 1.


def _body(path: Path, header: _Header) -> Iterator[str]:
    """Yield the lines after the header."""
    with open_text(path) as file:
        yield from itertools.islice(lines_within_limit(file, path), header.number, None)


def _split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(path: Path, fields: Fields, delimiters: str) -> _Header:
    """Return the first line that names a column that we can use. Its delimiter is the one that gives most columns."""
    first = ""
    with open_text(path) as file:
        for number, line in enumerate(itertools.islice(lines_within_limit(file, path), _HEADER_LINES), 1):
            first = first or line.strip()
            readings = [(_split_line(line, delimiter), delimiter) for delimiter in delimiters]
            names, delimiter = max(readings, key=lambda reading: len(reading[0]))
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
    """Return whether a cell holds a tab or a line break, when the file is read as quoted.

    The result is also True if that reading fails, so that the real reading fails too, and says on which line.
    """
    try:
        rows = csv.reader(_body(path, header), delimiter="\t", strict=True)
        return any("\t" in cell or "\n" in cell for cells in rows for cell in cells)
    except csv.Error:
        return True


def _tabs_are_quoted(path: Path, header: _Header) -> bool:
    """Return whether a TSV file quotes its cells, or refuse the file if that cannot be told.

    Tabs need no quoting, so many writers use none, and the quotation marks in a text must then be left alone.
    """
    first_quoted: tuple[int, str] | None = None  # This has the first cell that opens with a quote, after its line.
    is_ragged = False  # This says whether some line has another number of cells than the header.
    has_bare_quotes = False  # This says whether some cell has quotes that quoting would not have written.
    shows_quoting = header.line.startswith('"')
    for number, line in enumerate(_body(path, header), header.number + 1):
        cells = line.rstrip("\n").split("\t")
        if line.strip() and len(cells) != len(header.names):
            is_ragged = True
        for cell in cells:
            if '"' not in cell:
                continue
            if first_quoted is None and cell[0] == '"':
                first_quoted = number, cell
            if not _WELL_QUOTED.fullmatch(cell):
                has_bare_quotes = True
            elif '""' in cell[1:-1]:
                shows_quoting = True

    if first_quoted is None:
        return False
    if has_bare_quotes:
        # A quoted cell that holds a tab or a line break looks like bare quotes too, but it makes the lines ragged.
        if not is_ragged and len(header.names) > 1:
            return False
        if _needed_quotes(path, header):
            return True
    elif shows_quoting:
        return True
    number, cell = first_quoted
    raise UserError(
        f"{path}, line {number}: the quotes in {cell[:40]} may be part of the text, or may only "
        "enclose it. Add --quoting none to keep them, or --quoting csv to remove them."
    )


def _marking_spaces(lines: Iterator[str], delimiter: str) -> Iterator[str]:
    """Protect the second space after a delimiter. The csv module skips all, but only the first is the separator's."""
    return (line.replace(f"{delimiter}  ", f"{delimiter} {_CELL_SPACE}") for line in lines)


def _separator_has_a_space(path: Path, header: _Header) -> bool:
    """Return whether the rows put a space after each delimiter, as a header such as `prompt, completion` does."""
    delimiter = header.delimiter
    separators = len(header.names) - 1
    if separators < 1 or header.line.count(f"{delimiter} ") != separators:
        return False
    no_space = re.compile(rf"{re.escape(delimiter)}(?![ \"\n{re.escape(delimiter)}])")
    lines = (no_space.sub(delimiter + _NO_SPACE, line) for line in _marking_spaces(_body(path, header), delimiter))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    indented = 0  # This is the number of the first line on which a cell begins with further spaces.
    for cells in reader:
        first_characters = {cell[0] for cell in cells[1:] if cell.strip(_NO_SPACE + _CELL_SPACE + " ")}
        if _NO_SPACE in first_characters:
            return False
        if not indented and _CELL_SPACE in first_characters:
            indented = header.number + reader.line_num
    if indented:
        raise UserError(
            f"{path}, line {indented}: a cell begins with spaces, and the header has a space after each {delimiter!r}. "
            f"Add --delimiter '{delimiter} ' if the first space is part of the separator, or --delimiter "
            f"'{delimiter}' if not."
        )
    return True


def _rows(path: Path, header: _Header, spaced: bool, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of each row's first line, and the row's cells."""
    lines = _body(path, header)
    if spaced:
        lines = _marking_spaces(lines, header.delimiter)
    reader = csv.reader(
        lines,
        delimiter=header.delimiter,
        strict=True,
        skipinitialspace=spaced,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    number = header.number + 1
    try:
        for cells in reader:
            if spaced:
                cells = [cell.replace(_CELL_SPACE, " ") for cell in cells]
            yield number, cells
            number = header.number + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {number}: {error}. Check the quotes in the row that starts there, or add --quoting none."
        ) from None


def _is_quoted(path: Path, header: _Header, fields: Fields) -> bool:
    if fields.quoting:
        return fields.quoting == "csv"
    return header.delimiter != "\t" or _tabs_are_quoted(path, header)


def _holds_no_data(cells: list[str], header: _Header) -> bool:
    """Return whether a row is blank, repeats the header, or is the fence of a Markdown code block."""
    stripped = [cell.strip() for cell in cells]
    return not any(stripped) or stripped in (header.names, ["```"])


def _by_name(cells: list[str], header: _Header) -> dict[str, str]:
    """Pair a row's cells with the columns' names. A cell whose column has no name is kept only if it holds text."""
    values = {}
    for column, (name, cell) in enumerate(zip(header.names, cells, strict=False), 1):
        if name or cell.strip():
            values[name or f"column {column}"] = cell
    return values


def read_table(path: Path, fields: Fields, tabs_first: bool) -> Iterator[Record]:
    """Yield a record for each row. With `tabs_first`, a tab wins where several delimiters fit the header alike."""
    csv.field_size_limit(RECORD_CHARACTERS)
    try:
        if fields.delimiter:
            header = _find_header(path, fields, fields.delimiter[0])
            spaced = len(fields.delimiter) > 1
        else:
            header = _find_header(path, fields, "\t,;|" if tabs_first else ",;\t|")
            spaced = _separator_has_a_space(path, header)
    except csv.Error as error:
        raise UserError(f"{path} is not a table: {error}. Save it as CSV in UTF-8.") from None
    quoted = _is_quoted(path, header, fields)
    width = max(column for column, name in enumerate(header.names, 1) if name)
    for number, cells in _rows(path, header, spaced, quoted):
        if _holds_no_data(cells, header):
            continue
        place = f"{path}, line {number}"
        size = sum(map(len, cells))
        if any(cell.strip() for cell in cells[width:]):
            problem = f"it has more cells than the header's {width}. Quote text that holds {header.delimiter!r}"
            yield Record(place, cells, size, problem)
        else:
            yield Record(place, _by_name(cells, header), size)
