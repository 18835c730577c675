"""This module renders a conversation under a chat template, and checks that the template shows all of it.

Every check works in the same way. It puts the marks of `pieces` into some part of the chat, renders the chat, and looks
for the marks in the result.
"""

import itertools
from dataclasses import replace
from typing import Any

from finetune.data.records.accounting import UnusedField, ignoring
from finetune.data.records.conversations import Conversation
from finetune.data.records.pieces import (
    Piece,
    mark,
    mark_pieces,
    mark_values,
    marks_of,
    shown_marks,
    unmark,
    with_function,
)
from finetune.data.records.record import BadRecord
from finetune.data.records.template import Message, Template, number_calls

_EVERY_ROLE = ("system", "user", "assistant", "tool")


def left_out(what: str, name: str) -> BadRecord:
    """Return the refusal of a chat whose template drops `what`. `--ignore NAME` lifts it."""
    return BadRecord(
        f"the chat template leaves out {what}. Give a --chat_template that shows it, or go ahead without: "
        f"{ignoring(name)}"
    )


class Rendering:
    """A chat's text under a template, and the place of each piece of the chat in that text.

    Attributes:
        chat: The conversation, with the call ids and the extra fields that this template needs in its messages.
        text: The rendered chat.
        marked: The messages with their marks, and the pieces.
        marked_text: The rendering of the marked messages.
        places: For each mark that the template shows, its offset in `text`.
        dropped: The pieces that the template does not show whole.
    """

    def __init__(self, template: Template, chat: Conversation) -> None:
        numbered = number_calls(chat.messages) if template.dialect.numbered_calls else chat.messages
        messages = []
        for turn, message in enumerate(numbered):
            extras = {name: value for name, value in chat.extras.get(turn, {}).items() if template.reads(name)}
            messages.append(extras | message)
        self.template = template
        self.chat = replace(chat, messages=messages)
        self.text = self.render(messages)

        self.marked = mark_pieces(messages, chat.extras, _EVERY_ROLE)
        self.marked_text = self.render(self.marked.messages)
        unmarked, self.places = unmark(self.marked_text)
        self.dropped: list[Piece] = []
        for number, piece in enumerate(self.marked.pieces):
            opening, closing = marks_of(number)
            if opening not in self.places or closing not in self.places:
                self.dropped.append(piece)
        self._shown = {(piece.turn, piece.kind) for piece in self.marked.pieces}
        self._shown -= {(piece.turn, piece.kind) for piece in self.dropped}

        if unmarked != self.text:
            # The template may act on the words of a question, such as /no_think, so leave the questions unmarked.
            self.marked = mark_pieces(messages, {}, ("assistant", "tool"))
            self.marked_text = self.render(self.marked.messages)
            unmarked, self.places = unmark(self.marked_text)
        if unmarked != self.text:
            self._check_turns()
            raise BadRecord(
                "the chat template rewrites an answer or a tool's result, so that the targets cannot be found"
            )

    def render(self, messages: list[Message], prompt: bool = False, **changes: Any) -> str:
        """Render messages with the chat's tools and options, or with those in `changes`.

        With `prompt`, the text ends in the generation prompt.
        """
        chat = replace(self.chat, **changes) if changes else self.chat
        return self.template.render(messages, chat.tools, chat.options, prompt)

    def _matters(self, **changes: Any) -> bool:
        """Return whether these changes to the conversation change its text."""
        messages = changes.pop("messages", self.chat.messages)
        try:
            return self.render(messages, **changes) != self.text
        except BadRecord:
            return True

    def _check_turns(self) -> None:
        """Refuse a chat whose template drops a system text, a question or a tool's result."""
        for piece in self.dropped:
            if piece.kind == "text" and not piece.by_assistant:
                role = self.chat.messages[piece.turn]["role"]
                if role not in self.chat.ignored:
                    raise left_out(f"turn {piece.turn + 1} ({role})", role)

    def check_context(self) -> frozenset[str]:
        """Refuse a chat whose questions, results, tools or calls are not all shown.

        Returns the names of the options and the turns' fields that are not shown and do not matter.
        """
        chat = self.chat
        self._check_turns()
        self._check_order()
        if chat.tools:
            self._check_tools(chat.tools)
        if "arguments" not in chat.ignored and any("tool_calls" in message for message in chat.messages):
            self._check_arguments()
        unused = self._unshown_fields()
        return chat.account_for(unused) if unused else frozenset()

    def _unshown_fields(self) -> list[UnusedField]:
        chat = self.chat
        unused = [("its", name, value) for name, value in chat.options.items() if not self._option_is_shown(name)]
        for turn, extras in chat.extras.items():
            if turn >= len(chat.messages):  # `up_to` has removed this turn.
                continue
            for name, value in extras.items():
                # Only text can carry marks. Any other value counts as shown if the template reads its name.
                is_read = name in chat.messages[turn] and not isinstance(value, str)
                if not is_read and (turn, name) not in self._shown:
                    unused.append((f"turn {turn + 1}'s", name, value))
        return unused

    def _check_order(self) -> None:
        """Refuse a template that moves the text beside a call behind the result, which the model has not yet seen."""
        starts = []
        for number, piece in enumerate(self.marked.pieces):
            opening, _ = marks_of(number)
            if opening in self.places:
                starts.append((piece, self.places[opening]))
        result_starts = {
            piece.turn: start for piece, start in starts if self.chat.messages[piece.turn]["role"] == "tool"
        }
        for piece, start in starts:
            result_start = result_starts.get(piece.turn + 1)
            if piece.by_assistant and result_start is not None and start > result_start:
                raise BadRecord(
                    f"the chat template puts the text beside the call in turn {piece.turn + 1} after its result. "
                    f"Move it to the next answer, or go ahead without: {ignoring('text_beside_calls')}"
                )

    def _option_is_shown(self, name: str) -> bool:
        if not self.template.reads(name):
            return False
        options = self.chat.options
        if not isinstance(options[name], str | list | dict):  # A switch may well be at the template's default.
            return True
        marked_value = mark_values(options[name], itertools.count(), [])
        return self._matters(options=options | {name: marked_value})

    def _check_tools(self, tools: list[Any]) -> None:
        """Refuse a chat unless each function's name is shown. Tools with no function must at least change the text."""
        functions = set()
        marked_tools = list(tools)
        for number, tool in enumerate(tools):
            if isinstance(tool, dict) and "name" in (tool.get("function") or {}):
                functions.add(number)
                marked_tools[number] = with_function(tool, name=f"{tool['function']['name']}{mark(number)}")
        missing = functions - shown_marks(self.render(self.chat.messages, tools=marked_tools))
        if missing or not (functions or self._matters(tools=None)):
            first_missing = tools[min(missing, default=0)]
            raise left_out(f"the tools, such as {str(first_missing)[:80]}", "tools")

    def _check_arguments(self) -> None:
        """Refuse a chat whose template shows a call, but not every value in the call's arguments."""
        numbers = itertools.count()
        messages = list(self.chat.messages)
        expected: list[tuple[int, str, list[int]]] = []  # Each entry has an argument's turn, name and marks.
        turns_with_dropped_calls = {piece.turn for piece in self.dropped if piece.kind == "call"}
        for turn, message in enumerate(self.chat.messages):
            if turn in turns_with_dropped_calls:
                continue
            calls = []
            for call in message.get("tool_calls", ()):
                arguments = {}
                for name, value in call["function"]["arguments"].items():
                    marks: list[int] = []
                    arguments[name] = mark_values(value, numbers, marks)
                    expected.append((turn, name, marks))
                calls.append(with_function(call, arguments=arguments))
            if calls:
                messages[turn] = message | {"tool_calls": calls}
        shown = shown_marks(self.render(messages))
        for turn, name, marks in expected:
            if not shown.issuperset(marks):
                raise left_out(f"the argument '{name}' of a call in turn {turn + 1}", "arguments")

    def _describe(self, piece: Piece) -> tuple[str, str]:
        """Return how a message refers to a piece of an answer, and the piece's name for --ignore."""
        number = piece.turn + 1
        if piece.kind == "reasoning":
            return f"part of turn {number}, its reasoning", "reasoning"
        if piece.kind == "call":
            return f"the tool call in turn {number}", "calls"
        if "tool_calls" in self.chat.messages[piece.turn]:
            return f"the text beside the call in turn {number}", "text_beside_calls"
        return f"part of turn {number}", "assistant"

    def missing_from_answers(self, trained: set[int]) -> dict[int, BadRecord]:
        """Return the refusal for each assistant turn that is not shown whole.

        A turn that is not in `trained` is only context, and may lose its reasoning.
        """
        missing: dict[int, BadRecord] = {}
        for piece in self.dropped:
            if not piece.by_assistant:
                continue
            what, name = self._describe(piece)
            if name not in self.chat.ignored and (piece.turn in trained or piece.kind != "reasoning"):
                missing.setdefault(piece.turn, left_out(what, name))
        return missing
