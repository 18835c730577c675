"""Tool calls in a reply. Each template spells them in its own way, which is learnt by having it spell a known one.

The name and the arguments may be one JSON object. Or the name is in the text, and the arguments follow as JSON, or as
keys and values between marks of the template's own.
"""

import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any

from finetune.data.records.conversations import Conversation
from finetune.data.records.record import BadRecord
from finetune.data.records.tokens import ChatEncoder
from finetune.data.records.tools import read_call

Call = tuple[str, Any]  # a name, and arguments
_NAME, _ARGUMENTS = "tool1", {"key1": 1111, "key2": 2222}
_WORD = r"[\w.\-]+"


def reply_text(chat: Conversation, turn: int, encoder: ChatEncoder) -> str:
    """A turn as the template spells it, since that is what the model writes."""
    example = encoder.encode(chat.up_to(turn))[-1]
    targets = example.ids[example.mask].tolist()
    return str(encoder.backend.decode(targets[:-1] if targets[-1] in example.stop_ids else targets, False))


def after_thinking(text: str) -> str:
    return re.sub(r"^.*?</think>", "", text, flags=re.DOTALL)  # the prompt may have opened it


def _json_at(text: str, at: int) -> tuple[Any, int]:
    return json.JSONDecoder().raw_decode(text, text.index("{", at))


def _loosely(literal: str) -> str:
    """Spacing does not count. Nor does a flag for whether a value is text."""
    return r"\s*".join(["", *map(re.escape, literal.split()), ""]).replace("false", "(?:true|false)")


def _value(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return text


def same_json(a: Any, b: Any) -> bool:
    """The order of keys does not count, and 1 is 1.0, but not true."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same_json(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(same_json, a, b))
    return bool(a == b and isinstance(a, bool) == isinstance(b, bool))


@dataclass(frozen=True)
class CallReader:
    opener: str  # what stands just before a call
    name_is_json: bool
    marks: tuple[str, ...] = ()  # patterns: before the first key, after a key, before a later key, after the last value

    @staticmethod
    def of(encoder: ChatEncoder) -> "CallReader | None":
        """None if the template's calls cannot be understood."""
        properties = {key: {"type": "integer", "description": "a"} for key in _ARGUMENTS}
        parameters = {"type": "object", "properties": properties, "required": []}
        tool = {"type": "function", "function": {"name": _NAME, "description": "a", "parameters": parameters}}
        call = {"type": "function", "id": "call00001", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
        turns: list[Any] = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        text = ""
        for tools in (None, [tool]):  # some templates cannot show tools, and some show no call without them
            with contextlib.suppress(BadRecord):
                text = after_thinking(reply_text(Conversation(turns, tools), 1, encoder))
        if not (parts := re.search(rf"(.*){_NAME}(.*?)key1(.*?)1111(.*?)key2.*?2222(.*)", text, re.DOTALL)):
            return None
        lead, *marks = parts.groups()
        opener = re.findall(r"<[^<\n]*$|\[?[^\s<\[]*$", lead.partition("{")[0].strip())[0]
        marks[-1] = "\n".join(marks[-1].strip().splitlines()[:2])  # any more closes all calls, and not this one
        for reader in (
            CallReader(opener, "{" in lead),
            CallReader(opener, False, tuple(map(_loosely, marks))),
        ):
            if same_json(reader.read(text), [(_NAME, _ARGUMENTS)]):
                return reader
        return None

    def _marked(self, text: str, at: int) -> tuple[Any, int]:
        first, after_key, between, last = self.marks
        arguments: dict[str, Any] = {}
        while pair := re.compile(
            rf"{between if arguments else first}({_WORD}){after_key}(.*?)(?={between}{_WORD}{after_key}|{last})",
            re.DOTALL,
        ).match(text, at):
            arguments[pair[1]], at = _value(pair[2]), pair.end()
        if not arguments and re.compile(first + _WORD).match(text, at):
            raise ValueError("the arguments do not end")
        return arguments, at

    def _call(self, text: str, at: int) -> tuple[Call, int]:
        if self.name_is_json:
            value, end = _json_at(text, at)
            function = read_call(value, {})["function"]
            return (function["name"], function["arguments"]), end
        if not (name := re.compile(rf"\s*({_WORD})").match(text, at)):
            raise ValueError("there is no name")
        arguments, end = (self._marked if self.marks else _json_at)(text, name.end())
        return (name[1], arguments), end

    def read(self, reply: str) -> list[Call] | None:
        """None if a call is begun, and does not parse."""
        text, at, calls = after_thinking(reply), 0, list[Call]()
        begins = re.compile(r"[\s,;]*(?=\{)" if self.name_is_json else "(?!)")  # one more, with no opener of its own
        opens = re.compile(re.escape(self.opener) if self.opener else r"(?=\{)" if self.name_is_json else "^")
        try:
            while start := (calls and begins.match(text, at)) or opens.search(text, at):
                call, at = self._call(text, start.end())
                calls.append(call)
        except (ValueError, RecursionError, BadRecord):
            return None
        return calls
