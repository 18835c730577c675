"""What we print, and how sizes and tables are spelt."""

import logging
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from typing import Any

log = logging.getLogger("finetune")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        notice = record.levelno >= logging.WARNING
        stream = sys.stderr if notice else sys.stdout
        prefix = "Note: " if notice else ""
        tqdm.write(prefix + record.getMessage(), file=stream)  # Unlike `print`, this keeps a progress bar whole.
        stream.flush()


def _spell_out(record: logging.LogRecord) -> bool:
    """Spell out a record's control characters. This also covers the log files, which reach a terminal in the end."""
    record.msg = printable(record.getMessage())
    record.args = None
    return True


_console = _Console(logging.INFO)
log.addHandler(_console)
log.addFilter(_spell_out)
log.setLevel(logging.DEBUG)
log.propagate = False


def set_console(level: str, rank: int = 0) -> None:
    """Set how much is printed. Other ranks than 0 print only errors, and log files get everything."""
    level = "info" if level == "passive" else level
    _console.setLevel(level.upper() if rank == 0 else logging.ERROR)


def printable(text: str) -> str:
    """Return a user's text with its control characters spelt out, so that the text cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def say(text: str) -> None:
    """Print what may hold a file's name, or other text of the user's."""
    print(printable(text), flush=True)


def command(*words: object) -> str:
    """Return a `finetune` command for the user to paste, quoted for the shell."""
    return shlex.join(["finetune", *map(str, words)])


def size(count: float) -> str:
    """Spell a number of bytes, such as "1.5 GiB"."""
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count / 2**10:.0f} KiB"


def duration(seconds: float) -> str:
    for unit, scale in (("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.1f} {unit}"
    return f"{seconds:.0f} s"


def counted(count: float, noun: str) -> str:
    """Spell a count with its noun, such as "1 step" or "1,200 steps"."""
    number = f"{count:,}" if isinstance(count, int) else f"{count:.3g}"
    return f"{number} {noun}" if number == "1" else f"{number} {noun}s"


def hours(count: float) -> str:
    if count < 0.01:
        return "under 0.01"
    return f"{count:.3g}" if count < 100 else f"{count:,.0f}"


def table(lines: Iterable[Sequence[object]], indent: str = "") -> str:
    """Lay lines of cells out in columns that are aligned on the left."""
    cells = [[printable(str(cell)) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def describe_mixture(mixture: list[dict[str, Any]]) -> list[tuple[str, str]]:
    """Return a table's line for each dataset, or no lines if there is only one dataset."""
    if len(mixture) < 2:
        return []
    form = "{loss:.1%} of the loss, {rows:.1%} of rows, {tokens:.1%} of tokens, {targets:.1%} of targets: {dataset}"
    return [("Mixture" if number == 0 else "", form.format(**shares)) for number, shares in enumerate(mixture)]
