"""This module follows each piece of a chat through a template.

A piece is one stretch of a message's text: a question, an answer, some reasoning, or the name of a called tool. The
chat is rendered again with two numbered marks around every piece. Piece n has the marks 2n and 2n + 1, shown here in
brackets:

    rendered with marks    <user>[0]Hi[1]<end><assistant>[2]Hello[3]<end>
    after `unmark`         <user>Hi<end><assistant>Hello<end>
    the marks' places      {0: 6, 1: 8, 2: 24, 3: 29}

A mark that is missing from the result belongs to a piece that the template drops. Taking the marks out gives the real
text back, and with it each piece's place. That costs one more rendering however long the chat is, and needs no search
for words that another speaker may also have said.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from finetune.data.records.template import Message

# A mark is made of digits, because templates escape other characters or change their case.
_MARK_PREFIX = "790431862055"
_MARK = re.compile(rf"{_MARK_PREFIX}(\d{{7}})")
# Templates act on tags, such as <think>, so marks go between them and never around them.
TAG = r"(?:<[^<>\s]{1,40}>|\[/?[A-Z_]{3,20}\])"
_TAGS = re.compile(rf"((?:\s*{TAG})+\s*)")
_LEADING_TAGS = re.compile(rf"(?:\s*{TAG})*\s*")
_TRAILING_TAGS = re.compile(rf"(?:{TAG}\s*)*\Z")
_TRAILING_TAGS_REACH = 200  # Trailing tags are sought only among this many last characters of a text.
_CLOSES_A_THOUGHT = re.compile(r"[<\[]/\W*(think|thought|reason)", re.IGNORECASE)


def mark(number: int) -> str:
    return f"{_MARK_PREFIX}{number:07}"


def marks_of(piece_number: int) -> tuple[int, int]:
    """Return the numbers of the marks before and after a piece."""
    return 2 * piece_number, 2 * piece_number + 1


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    """Return a copy of a tool call or a tool's schema, with some entries of its `function` changed."""
    return call | {"function": call["function"] | changes}


@dataclass(frozen=True)
class Piece:
    """One stretch of a turn's text that has marks around it."""

    turn: int
    kind: str  # This is "text", "reasoning" or "call", or the name of a field that only the template knows.
    by_assistant: bool  # True if the model has to write the piece.


@dataclass
class Marked:
    """A chat's messages with marks in their text, and the pieces in the order of their marks."""

    messages: list[Message] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)

    def _wrap(self, text: str, piece: Piece) -> str:
        """Put marks around a text, inside its outer white space, and record the piece. A blank text gets none."""
        core = text.strip()
        if not core:
            return text
        opening, closing = marks_of(len(self.pieces))
        self.pieces.append(piece)
        start = len(text) - len(text.lstrip())
        end = start + len(core)
        return f"{text[:start]}{mark(opening)}{core}{mark(closing)}{text[end:]}"

    def _wrap_inside_tags(self, text: str, piece: Piece) -> str:
        """Put marks around a text, inside any tags that open and end it."""
        start = _LEADING_TAGS.match(text).end()  # type: ignore[union-attr]
        search_from = max(start, len(text) - _TRAILING_TAGS_REACH)
        end = _TRAILING_TAGS.search(text, search_from).start()  # type: ignore[union-attr]
        if start >= end:  # The text is nothing but tags.
            return self._wrap(text, piece)
        return text[:start] + self._wrap(text[start:end], piece) + text[end:]

    def _wrap_answer(self, text: str, turn: int) -> str:
        """Mark each stretch between an answer's tags. What comes before a closing tag such as </think> is reasoning."""
        parts = _TAGS.split(text)  # Text is at the even indices, and tags are at the odd ones.
        if not any(part.strip() for part in parts[::2]):
            return self._wrap(text, Piece(turn, "text", by_assistant=True))
        closing_tags = [index for index in range(1, len(parts), 2) if _CLOSES_A_THOUGHT.search(parts[index])]
        reasoning_end = max(closing_tags, default=0)
        for index in range(0, len(parts), 2):
            kind = "reasoning" if index < reasoning_end else "text"
            parts[index] = self._wrap(parts[index], Piece(turn, kind, by_assistant=True))
        return "".join(parts)

    def _wrap_call(self, call: dict[str, Any], turn: int) -> dict[str, Any]:
        name = self._wrap(call["function"]["name"], Piece(turn, "call", by_assistant=True))
        return with_function(call, name=name)

    def add(self, message: Message, extras: dict[str, Any], roles: tuple[str, ...]) -> None:
        """Append a copy of a message, with marks if its role is one of `roles`."""
        turn = len(self.messages)
        message = dict(message)
        self.messages.append(message)
        if message["role"] not in roles:
            return
        if message["role"] != "assistant":
            message["content"] = self._wrap_inside_tags(message["content"], Piece(turn, "text", by_assistant=False))
        else:
            if "reasoning_content" in message:
                reasoning = Piece(turn, "reasoning", by_assistant=True)
                message["reasoning_content"] = self._wrap_inside_tags(message["reasoning_content"], reasoning)
            message["content"] = self._wrap_answer(message["content"], turn)
            if "tool_calls" in message:
                message["tool_calls"] = [self._wrap_call(call, turn) for call in message["tool_calls"]]
        for name, value in extras.items():
            if isinstance(value, str) and name in message:
                message[name] = self._wrap(message[name], Piece(turn, name, by_assistant=False))


def mark_pieces(messages: list[Message], extras: dict[int, dict[str, Any]], roles: tuple[str, ...]) -> Marked:
    """Mark the messages whose role is one of `roles`, and those of their fields that `extras` names for their turn."""
    marked = Marked()
    for turn, message in enumerate(messages):
        marked.add(message, extras.get(turn, {}), roles)
    return marked


def unmark(marked: str) -> tuple[str, dict[int, int]]:
    """Return a text without its marks, and for each mark's number the offset at which it first stood in that text."""
    parts = _MARK.split(marked)
    texts = parts[::2]
    numbers = map(int, parts[1::2])
    offsets = itertools.accumulate(map(len, texts))
    places = list(zip(numbers, offsets, strict=False))
    return "".join(texts), dict(reversed(places))  # The reversal lets a repeated mark's first place win.


def last_mark(marked: str) -> str:
    """Return the last mark in a text, or "" if the text has none."""
    start = marked.rfind(_MARK_PREFIX)
    if start < 0:
        return ""
    return marked[start : start + len(mark(0))]


def mark_values(value: Any, numbers: Iterator[int], given: list[int]) -> Any:
    """Return a JSON value with a mark in place of each scalar, apart from nulls and empty texts.

    The marks' numbers are drawn from `numbers`, and appended to `given`.
    """
    if isinstance(value, dict):
        return {key: mark_values(item, numbers, given) for key, item in value.items()}
    if isinstance(value, list):
        return [mark_values(item, numbers, given) for item in value]
    if value is None or value == "":
        return value
    number = next(numbers)
    given.append(number)
    return mark(number)


def shown_marks(marked: str) -> set[int]:
    """Return the numbers of the marks in a text."""
    return set(map(int, _MARK.findall(marked)))
