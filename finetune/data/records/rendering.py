"""A conversation -> the chat template's exact text, and the stretches of it that the assistant produces."""

import bisect
import itertools
import os
from dataclasses import dataclass, replace
from typing import Any

from finetune.data.records.accounting import ignoring
from finetune.data.records.conversations import Conversation
from finetune.data.records.pieces import after_last_mark, mark, mark_pieces, mark_values, shown_marks, unmark
from finetune.data.records.record import BadRecord
from finetune.data.records.template import Message, Template, number_calls

_EVERY_ROLE = ("system", "user", "assistant", "tool")
_STAND_IN = "\ue000turn\ue001"
_NEVER_STOPS = (
    "the chat template ends an answer with no special token, so the model would never learn to stop. "
    "Give a --chat_template that puts {{ eos_token }} after each answer"
)


@dataclass(frozen=True)
class Span:
    """Characters of the text. If `ends`, the last token in it is the one that ends the turn."""

    start: int
    end: int
    ends: bool


def _left_out(what: str, name: str) -> BadRecord:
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
        self._marked = mark_pieces(messages, chat.extras, _EVERY_ROLE)
        unmarked, self._places, self._all_places = unmark(self.render(self._marked.messages))
        pieces = self._marked.pieces
        self.dropped = [p for n, p in enumerate(pieces) if 2 * n not in self._places or 2 * n + 1 not in self._places]
        self._shown = {(p.turn, p.kind) for p in pieces} - {(p.turn, p.kind) for p in self.dropped}
        if unmarked != self.text:  # the template acts on words of a question, such as /no_think
            self._marked = mark_pieces(messages, {}, ("assistant", "tool"))
            unmarked, self._places, self._all_places = unmark(self.render(self._marked.messages))
        if unmarked != self.text:
            self._check_turns()
            raise BadRecord(
                "the chat template rewrites an answer or a tool's result, so that the targets cannot be found"
            )
        self._own: dict[int, list[int]] = {}  # turn -> its marks that were shown
        self._others: list[tuple[int, int]] = []  # the places of pieces that the assistant does not produce
        for number, piece in enumerate(self._marked.pieces):
            shown = [n for n in (2 * number, 2 * number + 1) if n in self._places]
            if piece.own:
                self._own.setdefault(piece.turn, []).extend(shown)
            elif len(shown) == 2 and messages[piece.turn]["role"] != "assistant":
                self._others.append((self._places[shown[0]], self._places[shown[1]]))
        self._others.sort()
        self._openings: dict[str, int] = {}
        self._tails: dict[str, str] = {}

    def render(self, messages: list[Message], prompt: bool = False, **changes: Any) -> str:
        chat = replace(self.chat, **changes) if changes else self.chat
        return self.template.render(messages, chat.tools, chat.options, prompt)

    # What the template leaves out.

    def _matters(self, **changes: Any) -> bool:
        """Whether changing something changes the text."""
        try:
            return self.render(changes.pop("messages", self.chat.messages), **changes) != self.text
        except BadRecord:
            return True

    def _check_turns(self) -> None:
        for piece in (piece for piece in self.dropped if piece.kind == "text" and not piece.own):
            if (role := self.chat.messages[piece.turn]["role"]) not in self.chat.ignored:
                raise _left_out(f"turn {piece.turn + 1} ({role})", role)

    def check_context(self) -> frozenset[str]:
        """Refuse a chat whose questions, results, tools or calls are not all shown. Returns its other unused fields."""
        chat = self.chat
        self._check_turns()
        if chat.tools and "tools" not in chat.ignored:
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
            raise _left_out(f"the tools, such as {str(tools[min(missing, default=0)])[:80]}", "tools")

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
                raise _left_out(f"the argument '{name}' of a call in turn {turn + 1}", "arguments")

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
                missing.setdefault(piece.turn, _left_out(what, name))
        return missing

    # Where an answer lies.

    def start(self, turn: int) -> int:
        """Where the model takes over.

        Turns that open alike are measured once, so that a long chat takes linear time.
        """
        if not self._own.get(turn):
            raise BadRecord(f"the chat template shows nothing of turn {turn + 1}, so there is nothing to train")
        first = min(self._places[number] for number in self._own[turn])
        earlier = bisect.bisect_left(self._all_places, first)
        # A piece that ends where this one starts leaves a second mark in that place.
        touching = self._all_places[earlier + 1 : earlier + 2] == [first]
        previous = self._all_places[earlier - 1] if earlier else 0
        opening = first if touching else previous
        gap = key = self.text[opening:first]
        for call in self.chat.messages[turn].get("tool_calls", ())[:1]:
            key = gap.replace(call.get("id") or "\0", "\0")
        if key not in self._openings:
            self._openings[key] = self._header_length(turn, gap)
        return opening + self._openings[key]

    def _header_length(self, turn: int, gap: str) -> int:
        """How much of the text between the last piece and this turn's first is given to the model."""
        messages = self._marked.messages
        plain = {
            key: x for key, x in self.chat.messages[turn].items() if key not in ("tool_calls", "reasoning_content")
        }
        before = [*messages[:turn], plain | {"content": _STAND_IN}]
        try:
            other = self.render([*before, *messages[turn + 1 :]])
        except BadRecord:  # some templates refuse a tool's result after a plain answer
            other = self.render(before)
        header = after_last_mark(other.partition(_STAND_IN)[0])
        if not gap.startswith(header) and turn:  # the template treats reasoning or a tool call in its own way
            prompt = after_last_mark(self.render(messages[:turn], prompt=True))
            if gap.startswith(prompt):
                return len(prompt)
        return len(os.path.commonprefix([gap, header]))  # noqa: RUF071 (not paths)

    def _tail(self, turn: int, last: int, *following: Message) -> str:
        """What follows the turn's last piece where the chat ends with this turn, or with `following`."""
        message = self._marked.messages[turn]
        ends_with_text = "tool_calls" not in message and mark(last) in message["content"]
        key = "." + after_last_mark(message["content"]) if ends_with_text else ""  # only those tails are used again
        if key not in self._tails or not key:
            alone = self.render(
                [{"role": "user", "content": "?"}, message, *following], tools=self.chat.tools and self.chat.tools[:1]
            )
            self._tails[key] = unmark(alone.partition(mark(last))[2])[0]
        return self._tails[key]

    def _closing(self, tail: str, has_calls: bool) -> str:
        """The part of a tail that the model writes before the token that ends its turn."""
        tokens = list(self.template.control.finditer(tail)) if self.template.closes_turns else []
        ending = next((token for token in tokens if token[0] in self.template.endings), None)
        ending = ending or (tokens[-1] if tokens and has_calls else None)
        return (tail[: ending.start()] if ending else tail).rstrip()

    def _end(self, turn: int) -> tuple[int, bool]:
        """Where the turn ends, and whether that is with an end token.

        One that the next role would bring is appended.
        """
        template, message, text = self.template, self.chat.messages[turn], self.text
        last = max(self._own[turn], key=lambda number: (self._places[number], number))
        closing = self._closing(self._tail(turn, last), "tool_calls" in message)
        end = self._places[last] + len(closing)
        if not text.startswith(closing, self._places[last]):  # it closes in another way when more follows
            end = self._places[last]
            later = bisect.bisect_right(self._all_places, end)
            following = self._all_places[later : later + 1]
            for token in template.control.finditer(text, end, following[0] if following else len(text)):
                if token[0] in template.endings:
                    return token.end(), True
            raise BadRecord(f"the chat template ends turn {turn + 1} in a way that cannot be followed")
        blank = len(text[end : end + 64]) - len(text[end : end + 64].lstrip())
        if closer := template.control.match(text, end + blank):
            return closer.end(), True
        if end + blank == len(text) and template.endings and not template.closes_turns:
            ending = template.endings[0]
            if "tool_calls" in message:
                result = {"role": "tool", "content": "?", "tool_call_id": message["tool_calls"][0].get("id", "")}
                found = template.control.search(self._tail(turn, last, result), len(closing))
                ending = found[0] if found else ending
            self.text += ending
            return len(self.text), True
        if template.endings and turn + 1 < len(self.chat.messages) and self.chat.messages[turn + 1]["role"] != "user":
            return end, False  # a result, or more of the answer, follows within the same turn
        raise BadRecord(_NEVER_STOPS)

    def spans(self, turn: int) -> list[Span]:
        """The stretches that the assistant produces in a turn: all of it, but for any result that is put inside it."""
        start, (end, ends), spans = self.start(turn), self._end(turn), []
        inside = self._others[bisect.bisect_left(self._others, (start, 0)) : bisect.bisect_left(self._others, (end, 0))]
        for other_start, other_end in inside:
            spans.append(Span(start, other_start, False))
            start = other_end
        return [*spans, Span(start, end, ends)]
