"""A flag is a field of a dataclass. This module declares such fields, and has the readers that turn text into values.

    @dataclass(frozen=True, kw_only=True)
    class Options:
        shards: str = argument("a folder of shards")
        row: int = flag("the row to show", 0, read=number(int, 0))
        json: bool = switch("print JSON")

It uses only the standard library, so that `--help` is instant and `finetune doctor` runs in a broken environment.
"""

import argparse
import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any, Literal

REQUIRED: Any = dataclasses.MISSING


@dataclass(frozen=True)
class Flag:
    help: str
    read: Callable[[str], Any] = str  # It turns a word into a value, or raises argparse's ArgumentTypeError.
    choices: Sequence[str] | None = None
    metavar: str | None = None
    takes: Literal["one", "none", "several", "one each time"] = "one"
    is_positional: bool = False
    in_site_file: bool = False


def flag(help: str, default: Any = None, **details: Any) -> Any:
    """Declare a flag. The `details` are the fields of `Flag`."""
    return field(default=default, metadata={"flag": Flag(help, **details)})


def switch(help: str) -> Any:
    return flag(help, False, takes="none")


def repeated(help: str, **details: Any) -> Any:
    return flag(f"{help}; may be repeated", (), takes="one each time", **details)


def argument(help: str, **details: Any) -> Any:
    return flag(help, REQUIRED, is_positional=True, **details)


def flags_of(schema: type) -> dict[str, tuple[Flag, Any]]:
    """Return each flag of a schema, with its default. A command's own come before those that it inherits."""
    declared = {each.name: each for each in dataclasses.fields(schema) if "flag" in each.metadata}
    names = [name for kind in schema.__mro__ for name in vars(kind).get("__annotations__", {}) if name in declared]
    return {name: (declared[name].metadata["flag"], declared[name].default) for name in names}


def read_value(declared: Flag, word: str) -> Any:
    if not declared.choices:
        return declared.read(word)
    if word.lower() not in declared.choices:
        raise argparse.ArgumentTypeError(f"invalid choice: '{word}' (choose from {', '.join(declared.choices)})")
    return word.lower()


def number(kind: type, low: float, below: float = math.inf) -> Callable[[str], Any]:
    """Return a reader of an `int` or a `float` that is at least `low` and less than `below`."""

    def read(text: str) -> Any:
        with contextlib.suppress(ValueError):
            value = kind(text)
            if low <= value < below:
                return value
        expected = "a whole number" if kind is int else "a number"
        bounds = f"from {low:g}"
        if below < math.inf:
            bounds += f" and below {below:g}"
        raise argparse.ArgumentTypeError(f"'{text}' is not {expected} {bounds}")

    return read


count = number(int, 1)


def delimiter(text: str) -> str:
    text = text.replace("\\t", "\t")
    if not text or text[0] in '"\n\r ' or text[1:] not in ("", " "):
        raise argparse.ArgumentTypeError("give one character, and a space if one follows it")
    return text


def mapping(text: str) -> dict[str, Any]:
    from finetune.config.values import as_mapping

    try:
        return dict(as_mapping(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def iso_date(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not a date such as 2024-07-26") from None


def home_path(text: str) -> Path:
    return Path(text).expanduser()
