"""A conversation under a chat template, and the check that the template shows all of it."""

import itertools
from dataclasses import replace
from typing import Any

from finetune.data.records.accounting import ignoring
from finetune.data.records.conversations import Conversation
from finetune.data.records.pieces import mark, mark_pieces, mark_values, shown_marks, unmark
from finetune.data.records.record import BadRecord
from finetune.data.records.template import Message, Template, number_calls

_EVERY_ROLE = ("system", "user", "assistant", "tool")


def left_out(what: str, name: str) -> BadRecord:
    return BadRecord(
        f"the chat template leaves out {what}. Give a --chat_template that shows it, or go ahead without: "
        f"{ignoring(name)}"
    )


class Rendering:
    def __init__(self, template: Template, chat: Conversation) -> None:
        messages = number_calls(chat.messages) if template.dialect.numbered_calls else chat.messages
        messages = [
            {name: value for name, value in chat.extras.get(turn, {}).items() if template.reads(name)} | message
            for turn, message in enumerate(messages)
        ]
        self.template, self.chat = template, replace(chat, messages=messages)
        self.text = self.render(messages)
        self.marked = mark_pieces(messages, chat.extras, _EVERY_ROLE)
        self.marked_text = self.render(self.marked.messages)
        unmarked, self.places = unmark(self.marked_text)
        pieces = self.marked.pieces
        self.dropped = [p for n, p in enumerate(pieces) if 2 * n not in self.places or 2 * n + 1 not in self.places]
        self._shown = {(p.turn, p.kind) for p in pieces} - {(p.turn, p.kind) for p in self.dropped}
        if unmarked != self.text:  # the template acts on words of a question, such as /no_think
            self.marked = mark_pieces(messages, {}, ("assistant", "tool"))
            self.marked_text = self.render(self.marked.messages)
            unmarked, self.places = unmark(self.marked_text)
        if unmarked != self.text:
            self._check_turns()
            raise BadRecord(
                "the chat template rewrites an answer or a tool's result, so that the targets cannot be found"
            )

    def render(self, messages: list[Message], prompt: bool = False, **changes: Any) -> str:
        chat = replace(self.chat, **changes) if changes else self.chat
        return self.template.render(messages, chat.tools, chat.options, prompt)

    def _matters(self, **changes: Any) -> bool:
        """Whether changing something changes the text."""
        try:
            return self.render(changes.pop("messages", self.chat.messages), **changes) != self.text
        except BadRecord:
            return True

    def _check_turns(self) -> None:
        for piece in (piece for piece in self.dropped if piece.kind == "text" and not piece.own):
            if (role := self.chat.messages[piece.turn]["role"]) not in self.chat.ignored:
                raise left_out(f"turn {piece.turn + 1} ({role})", role)

    def check_context(self) -> frozenset[str]:
        """Refuse a chat whose questions, results, tools or calls are not all shown. Returns its other unused fields."""
        chat = self.chat
        self._check_turns()
        self._check_order()
        if chat.tools:
            self._check_tools(chat.tools)
        if "arguments" not in chat.ignored and any("tool_calls" in message for message in chat.messages):
            self._check_arguments()
        unused = [("its", name, value) for name, value in chat.options.items() if not self._option_is_shown(name)]
        for turn, extras in chat.extras.items():
            for name, value in extras.items() if turn < len(chat.messages) else ():
                is_read = name in chat.messages[turn] and not isinstance(value, str)
                if not is_read and (turn, name) not in self._shown:
                    unused.append((f"turn {turn + 1}'s", name, value))
        return chat.account_for(unused) if unused else frozenset()

    def _check_order(self) -> None:
        """Some templates move the text beside a call behind the call's result, which the model has not yet seen."""
        pieces = [(piece, self.places.get(2 * n, -1)) for n, piece in enumerate(self.marked.pieces)]
        results = {p.turn: place for p, place in pieces if self.chat.messages[p.turn]["role"] == "tool" and place >= 0}
        for piece, place in pieces:
            if piece.own and place > results.get(piece.turn + 1, place):
                raise BadRecord(
                    f"the chat template puts the text beside the call in turn {piece.turn + 1} after its result. "
                    f"Move it to the next answer, or go ahead without: {ignoring('text_beside_calls')}"
                )

    def _option_is_shown(self, name: str) -> bool:
        options = self.chat.options
        if not isinstance(options[name], str | list | dict):  # a switch may well be at the template's default
            return self.template.reads(name)
        return self.template.reads(name) and self._matters(
            options=options | {name: mark_values(options[name], itertools.count(), [])}
        )

    def _check_tools(self, tools: list[Any]) -> None:
        functions = {
            n: tool for n, tool in enumerate(tools) if isinstance(tool, dict) and "name" in tool.get("function", {})
        }
        marked = [
            tool | {"function": tool["function"] | {"name": f"{tool['function']['name']}{mark(n)}"}}
            if n in functions
            else tool
            for n, tool in enumerate(tools)
        ]
        missing = functions.keys() - shown_marks(self.render(self.chat.messages, tools=marked))
        if missing or not (functions or self._matters(tools=None)):
            raise left_out(f"the tools, such as {str(tools[min(missing, default=0)])[:80]}", "tools")

    def _check_arguments(self) -> None:
        numbers, messages = itertools.count(), list(self.chat.messages)
        owners: list[tuple[int, str, list[int]]] = []
        without_calls = {piece.turn for piece in self.dropped if piece.kind == "call"}
        for turn, message in enumerate(self.chat.messages):
            calls = []
            for call in message.get("tool_calls", ()) if turn not in without_calls else ():
                arguments = {}
                for name, value in call["function"]["arguments"].items():
                    owners.append((turn, name, []))
                    arguments[name] = mark_values(value, numbers, owners[-1][2])
                calls.append(call | {"function": call["function"] | {"arguments": arguments}})
            messages[turn] = message | {"tool_calls": calls} if calls else message
        shown = shown_marks(self.render(messages))
        for turn, name, given in owners:
            if not shown.issuperset(given):
                raise left_out(f"the argument '{name}' of a call in turn {turn + 1}", "arguments")

    def missing_from_answers(self, trained: set[int]) -> dict[int, BadRecord]:
        """For each assistant turn that is not shown whole, why that is refused. Context may lose its reasoning."""
        missing: dict[int, BadRecord] = {}
        for piece in (piece for piece in self.dropped if piece.own):
            number, beside = piece.turn + 1, "tool_calls" in self.chat.messages[piece.turn]
            what, name = {
                "reasoning": (f"part of turn {number}, its reasoning", "reasoning"),
                "call": (f"the tool call in turn {number}", "calls"),
                "text": (f"the text beside the call in turn {number}", "text_beside_calls")
                if beside
                else (f"part of turn {number}", "assistant"),
            }[piece.kind]
            if name not in self.chat.ignored and (piece.turn in trained or piece.kind != "reasoning"):
                missing.setdefault(piece.turn, left_out(what, name))
        return missing
