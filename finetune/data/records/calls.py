"""This module reads the tool calls in a reply.

Each chat template spells calls in a different way, which is learnt by having the template spell a known sample call.
Three forms are understood:

    <call>{"name": "tool1", "arguments": {"key1": 1111}}    The name and the arguments are one JSON object.
    <call>tool1{"key1": 1111}                               The name is in the text, and the arguments are JSON.
    <call>tool1<key>key1</key><value>1111</value>           The keys and values stand between the template's delimiters.
"""

import contextlib
import functools
import json
import re
from dataclasses import dataclass
from typing import Any

from finetune.data.records.conversations import Conversation
from finetune.data.records.record import BadRecord
from finetune.data.records.tokens import ChatEncoder
from finetune.data.records.tools import read_call

Call = tuple[str, Any]  # A call is a tool's name and its arguments.
_SAMPLE_NAME = "tool1"
_SAMPLE_ARGUMENTS = {"key1": 1111, "key2": 2222}
# The groups are the text before the name, and then the four delimiters of `CallReader`.
_SAMPLE_PATTERN = rf"(.*){_SAMPLE_NAME}(.*?)key1(.*?)1111(.*?)key2.*?2222(.*)"
_LAST_TAG_OR_WORD = r"<[^<\n]*$|\[?[^\s<\[]*$"
_WORD = r"[\w.\-]+"
# A tag such as Llama's <|python_tag|> may come first.
_BARE_JSON_CALL = r"""(?s)\s*(<[^<>\s]+>\s*)?\{.*["']name["']"""


def reply_text(chat: Conversation, turn: int, encoder: ChatEncoder) -> str:
    """Return a turn as the template spells it, since that is what the model writes."""
    example = encoder.encode(chat.up_to(turn))[-1]
    targets = example.ids[example.mask].tolist()
    if targets[-1] in example.stop_ids:
        targets = targets[:-1]
    return str(encoder.backend.decode(targets, False))


def after_thinking(text: str) -> str:
    """Return what follows the first `</think>`. The opening tag is not needed, since the prompt may hold it."""
    return re.sub(r"^.*?</think>", "", text, flags=re.DOTALL)


def _json_at(text: str, start: int) -> tuple[Any, int]:
    """Return the first JSON object from `start` on, and the offset at which it ends."""
    return json.JSONDecoder().raw_decode(text, text.index("{", start))


def _loose_pattern(literal: str) -> str:
    """Return a pattern that matches `literal` with any spacing, and any flag for whether a value is text."""
    words = [re.escape(word) for word in literal.split()]
    pattern = r"\s*".join(["", *words, ""])
    return pattern.replace("false", "(?:true|false)")


def _json_or_text(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return text


def same_json(a: Any, b: Any) -> bool:
    """Return whether two JSON values are equal. The order of keys does not count, and 1 equals 1.0 but not true."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same_json(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(same_json, a, b))
    return bool(a == b and isinstance(a, bool) == isinstance(b, bool))


def _chat_with_sample_call(encoder: ChatEncoder) -> Conversation | None:
    """Return a question and the sample call, in a form that the template shows, or None if there is no such form."""
    properties = {key: {"type": "integer", "description": "a"} for key in _SAMPLE_ARGUMENTS}
    parameters = {"type": "object", "properties": properties, "required": []}
    tool = {"type": "function", "function": {"name": _SAMPLE_NAME, "description": "a", "parameters": parameters}}
    call = {"type": "function", "id": "call00001", "function": {"name": _SAMPLE_NAME, "arguments": _SAMPLE_ARGUMENTS}}
    turns: list[Any] = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    for tools in ([tool], None):  # Some templates show no call without tools, and some cannot show tools.
        with contextlib.suppress(BadRecord):
            chat = Conversation(turns, tools)
            encoder.encode(chat)
            return chat
    return None


@functools.lru_cache(1)
def sample_call_ending(encoder: ChatEncoder) -> frozenset[int]:
    """Return the token with which the template ends a call. It may be another one than ends an answer."""
    chat = _chat_with_sample_call(encoder)
    return encoder.encode(chat)[-1].stop_ids if chat else frozenset()


@dataclass(frozen=True)
class CallReader:
    """A call reader parses calls as one template spells them.

    Attributes:
        opener: The text that stands just before a call.
        name_is_json: Whether the name and the arguments are one JSON object.
        delimiters: Patterns for what stands before the first key, after a key, before a later key, and after the last
            value. There are none if the arguments are JSON.
    """

    opener: str
    name_is_json: bool
    delimiters: tuple[str, ...] = ()

    @staticmethod
    def of(encoder: ChatEncoder) -> "CallReader | None":
        """Return a reader for the encoder's template, or None if that template's calls cannot be understood."""
        chat = _chat_with_sample_call(encoder)
        text = after_thinking(reply_text(chat, 1, encoder)) if chat else ""
        match = re.search(_SAMPLE_PATTERN, text, re.DOTALL)
        if not match:
            return None
        before_name, *delimiters = match.groups()
        before_json = before_name.partition("{")[0].strip()
        opener = re.findall(_LAST_TAG_OR_WORD, before_json)[0]
        closing_lines = delimiters[-1].strip().splitlines()
        delimiters[-1] = "\n".join(closing_lines[:2])  # Any further lines close all calls, and not just this one.
        json_reader = CallReader(opener, "{" in before_name)
        delimited_reader = CallReader(opener, False, tuple(map(_loose_pattern, delimiters)))
        for reader in (json_reader, delimited_reader):
            if same_json(reader.read(text), [(_SAMPLE_NAME, _SAMPLE_ARGUMENTS)]):
                return reader
        return None

    def _delimited_arguments(self, text: str, offset: int) -> tuple[Any, int]:
        """Return the arguments that begin at `offset`, and the offset at which their last value ends."""
        before_first_key, after_key, before_later_key, after_last_value = self.delimiters
        end_of_value = rf"(?={before_later_key}{_WORD}{after_key}|{after_last_value})"
        key_and_value = rf"({_WORD}){after_key}(.*?){end_of_value}"
        arguments: dict[str, Any] = {}
        while True:
            before_key = before_later_key if arguments else before_first_key
            pair = re.compile(before_key + key_and_value, re.DOTALL).match(text, offset)
            if not pair:
                break
            arguments[pair[1]] = _json_or_text(pair[2])
            offset = pair.end()
        if not arguments and re.compile(before_first_key + _WORD).match(text, offset):
            raise ValueError("the arguments do not end")
        return arguments, offset

    def _call_at(self, text: str, offset: int) -> tuple[Call, int]:
        """Return the call that begins at `offset`, and the offset at which it ends."""
        if self.name_is_json:
            value, end = _json_at(text, offset)
            function = read_call(value, {})["function"]
            return (function["name"], function["arguments"]), end
        name = re.compile(rf"\s*({_WORD})").match(text, offset)
        if not name:
            raise ValueError("there is no name")
        read_arguments = self._delimited_arguments if self.delimiters else _json_at
        arguments, end = read_arguments(text, name.end())
        return (name[1], arguments), end

    def _next_opener(self, text: str, offset: int, follows_call: bool) -> re.Match[str] | None:
        """Return the match at whose end the next call begins, or None if there is no further call."""
        if follows_call and self.name_is_json:
            # Another JSON call may follow without an opener.
            separator = re.compile(r"[\s,;]*(?=\{)").match(text, offset)
            if separator:
                return separator
        if self.opener:
            pattern = re.escape(self.opener)
        elif self.name_is_json:
            pattern = r"(?=\{)"
        else:
            pattern = "^"
        return re.compile(pattern).search(text, offset)

    def is_tried_in(self, reply: str) -> bool:
        """Return whether a reply sets out to call a tool. Without an opener, a mere brace in an answer does not."""
        text = after_thinking(reply)
        if self.opener:
            return self.opener in text
        return bool(re.match(_BARE_JSON_CALL, text)) if self.name_is_json else bool(self.read(text))

    def read(self, reply: str) -> list[Call] | None:
        """Return the calls in a reply, or None if a call is begun and does not parse."""
        text = after_thinking(reply)
        offset = 0
        calls: list[Call] = []
        try:
            while opener := self._next_opener(text, offset, follows_call=bool(calls)):
                call, offset = self._call_at(text, opener.end())
                calls.append(call)
        except (ValueError, RecursionError, BadRecord):
            return None
        return calls
