"""Following each piece of a chat through a template.

The chat is rendered again with a numbered mark around every piece of its text. A mark that is missing from the result
is a piece that the template drops. Taking the marks out gives the real text back, and with it each piece's place. That
is one more rendering however long the chat, and no search for words that someone else may also have said.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from finetune.data.records.template import Message

# Digits, since templates escape other characters or change their case.
_MARK_PREFIX = "790431862055"
_MARK = re.compile(rf"{_MARK_PREFIX}(\d{{7}})")
# Templates act on tags, such as <think>, so marks go between them and never around them.
TAG = r"(?:<[^<>\s]{1,40}>|\[/?[A-Z_]{3,20}\])"
_TAGS = re.compile(rf"((?:\s*{TAG})+\s*)")
_LEADING_TAGS = re.compile(rf"(?:\s*{TAG})*\s*")
_TRAILING_TAGS = re.compile(rf"(?:{TAG}\s*)*\Z")


def mark(number: int) -> str:
    return f"{_MARK_PREFIX}{number:07}"


@dataclass(frozen=True)
class Piece:
    """Its marks are numbered 2n and 2n + 1."""

    turn: int
    kind: str  # text, reasoning or call; or for a field that only the template knows, its name
    own: bool  # whether the turn's speaker produces it


@dataclass
class Marked:
    messages: list[Message] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)

    def _wrap(self, text: str, piece: Piece) -> str:
        core, number = text.strip(), 2 * len(self.pieces)
        if not core:
            return text
        self.pieces.append(piece)
        lead = len(text) - len(text.lstrip())
        return f"{text[:lead]}{mark(number)}{core}{mark(number + 1)}{text[lead + len(core) :]}"

    def _wrap_inside_tags(self, text: str, piece: Piece) -> str:
        start = _LEADING_TAGS.match(text).end()  # type: ignore[union-attr]
        end = _TRAILING_TAGS.search(text, max(start, len(text) - 200)).start()  # type: ignore[union-attr]
        return (
            text[:start] + self._wrap(text[start:end], piece) + text[end:] if start < end else self._wrap(text, piece)
        )

    def _wrap_answer(self, text: str, turn: int) -> str:
        """What comes before a closing tag such as </think> is reasoning."""
        parts = _TAGS.split(text)  # text, tags, text, ...
        if not any(part.strip() for part in parts[::2]):
            return self._wrap(text, Piece(turn, "text", True))
        closing = [
            n for n in range(1, len(parts), 2) if re.search(r"[<\[]/\W*(think|thought|reason)", parts[n], re.IGNORECASE)
        ]
        for n in range(0, len(parts), 2):
            parts[n] = self._wrap(parts[n], Piece(turn, "reasoning" if closing and n < closing[-1] else "text", True))
        return "".join(parts)

    def add(self, message: Message, extras: dict[str, Any], roles: tuple[str, ...]) -> None:
        """Append a message, with marks if its role is one of `roles`."""
        turn, message = len(self.messages), dict(message)
        self.messages.append(message)
        if message["role"] not in roles:
            return
        if message["role"] != "assistant":
            message["content"] = self._wrap_inside_tags(message["content"], Piece(turn, "text", False))
        else:
            if "reasoning_content" in message:
                message["reasoning_content"] = self._wrap_inside_tags(
                    message["reasoning_content"], Piece(turn, "reasoning", True)
                )
            message["content"] = self._wrap_answer(message["content"], turn)
            if "tool_calls" in message:
                message["tool_calls"] = [
                    call
                    | {
                        "function": call["function"]
                        | {"name": self._wrap(call["function"]["name"], Piece(turn, "call", True))}
                    }
                    for call in message["tool_calls"]
                ]
        for name, value in extras.items():
            if isinstance(value, str) and name in message:
                message[name] = self._wrap(message[name], Piece(turn, name, False))


def mark_pieces(messages: list[Message], extras: dict[int, dict[str, Any]], roles: tuple[str, ...]) -> Marked:
    marked = Marked()
    for turn, message in enumerate(messages):
        marked.add(message, extras.get(turn, {}), roles)
    return marked


def unmark(marked: str) -> tuple[str, dict[int, int]]:
    """The text without its marks, and where each mark first stood in it."""
    parts = _MARK.split(marked)  # text, number, text, ...
    places = list(zip(map(int, parts[1::2]), itertools.accumulate(map(len, parts[::2])), strict=False))
    return "".join(parts[::2]), dict(reversed(places))


def last_mark(marked: str) -> str:
    """Or nothing, if it has none."""
    at = marked.rfind(_MARK_PREFIX)
    return marked[at : at + len(mark(0))] if at >= 0 else ""


def mark_values(value: Any, numbers: Iterator[int], given: list[int]) -> Any:
    """A JSON value with a mark in place of each scalar. Their numbers are appended to `given`."""
    if isinstance(value, dict):
        return {key: mark_values(item, numbers, given) for key, item in value.items()}
    if isinstance(value, list):
        return [mark_values(item, numbers, given) for item in value]
    if value is None or value == "":
        return value
    given.append(next(numbers))
    return mark(given[-1])


def shown_marks(marked: str) -> set[int]:
    return set(map(int, _MARK.findall(marked)))
