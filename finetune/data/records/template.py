"""A chat template, and what rendering a few small chats shows of it: the form that it wants, and how it ends a turn."""

import itertools
import json
import re
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any

from finetune.data.records.record import BadRecord
from finetune.data.records.turns import REASONINGS
from finetune.support.errors import UserError, first_line

TEMPLATE_DATE = date(2024, 7, 26)  # what Llama 3.1's template says when it is given no date
INSIDE_ANSWERS = re.compile(r"think|thought|reason|tool|function|call|arg|answer", re.IGNORECASE)  # in a tag's name

_GOOD_ID = re.compile(r"[A-Za-z0-9]{9}")
Message = dict[str, Any]
_ASK, _ANSWER = {"role": "user", "content": "ask1"}, {"role": "assistant", "content": "say1"}
_TOOL = {
    "type": "function",
    "function": {
        "name": "tool1",
        "description": "use1",
        "parameters": {
            "type": "object",
            "properties": {"key1": {"type": "string", "description": "a"}},
            "required": [],
        },
    },
}
_CALL = {"type": "function", "function": {"name": "tool1", "arguments": {"key1": "value1"}}}


def _stopped_clock(today: date) -> str:
    """Jinja that shadows the template's `strftime_now`. transformers 5 lets no function be passed in its place."""
    codes = [f"%{code}" for code in (*"aAbBdeFHIjmMpSuwyY", "-d", "-m")]
    values = json.dumps([[code, today.strftime(code)] for code in codes])
    return (
        "{% macro strftime_now(format) %}{% set out = namespace(text=format) %}{% for code, value in " + values + " %}"
        "{% set out.text = out.text | replace(code, value) %}{% endfor %}{{ out.text }}{% endmacro %}{{ '' }}"
    )


@dataclass(frozen=True)
class Dialect:
    """The form in which a template wants its messages. The defaults are the commonest."""

    text_as_parts: bool = False  # as the templates of models that also see pictures want it
    reasoning: str = REASONINGS[0]
    result_role: str = "tool"
    arguments_as_text: bool = False
    flat_calls: bool = False  # without the `function` wrapper
    null_content: bool = False  # beside calls
    numbered_calls: bool = False  # each call has an id of nine characters; its result has that, and its name
    bare_tools: bool = False
    tools_in_system_turn: bool = False

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = dict(call["function"])
        if self.arguments_as_text:
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False, default=str)
        return {**call, **function} if self.flat_calls else {**call, "function": function}

    def _message(self, message: Message) -> Message:
        message = {self.reasoning if key == "reasoning_content" else key: value for key, value in message.items()}
        if "tool_calls" in message:
            message["tool_calls"] = list(map(self._call, message["tool_calls"]))
            message["content"] = None if self.null_content and not message["content"] else message["content"]
        if self.text_as_parts:
            message["content"] = [{"type": "text", "text": message["content"] or ""}]
        return message | {"role": self.result_role} if message["role"] == "tool" else message

    def spell(self, messages: list[Message], tools: list[Any] | None) -> tuple[list[Message], list[Any] | None]:
        messages = list(map(self._message, messages))
        if tools and self.bare_tools:
            tools = [tool.get("function", tool) if isinstance(tool, dict) else tool for tool in tools]
        if tools and self.tools_in_system_turn:
            system = messages.pop(0) if messages[0]["role"] == "system" else {"role": "system", "content": ""}
            return [system | {"tools": json.dumps(tools, ensure_ascii=False)}, *messages], None
        return messages, tools


def number_calls(messages: list[Message]) -> list[Message]:
    """Give each call an id that every template takes, and each result its call's id and name. Good ids are kept."""
    numbers, result, waiting = itertools.count(1), [], list[dict[str, Any]]()
    for message in messages:
        if "tool_calls" in message:
            spares = ((call, f"call{next(numbers):05}") for call in message["tool_calls"])
            waiting = [
                call if _GOOD_ID.fullmatch(call.get("id", "")) else call | {"id": spare} for call, spare in spares
            ]
            message = message | {"tool_calls": list(waiting)}
        elif message["role"] == "tool" and waiting:  # results are in the order of their calls
            call = waiting.pop(0)
            message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
        result.append(message)
    return result


class Template:
    def __init__(self, tokenizer: Any, text: str, today: date) -> None:
        self.tokenizer, self.text = tokenizer, text
        self._program = _stopped_clock(today) + text if "strftime_now" in text else text
        added = {token.content: token for token in tokenizer.added_tokens_decoder.values() if token.content.strip()}
        self._special = {content for content, token in added.items() if token.special}
        self.control = re.compile("|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "(?!)")

    def reads(self, name: str) -> bool:
        """Whether the template might use a field or a variable."""
        return bool(re.search(rf"\b{re.escape(name)}\b", self.text))

    def render(
        self,
        messages: list[Message],
        tools: Any = None,
        options: dict[str, Any] | None = None,
        prompt: bool = False,
        dialect: Dialect | None = None,
    ) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        messages, tools = (dialect or self.dialect).spell(messages, tools)
        variables = {
            **self._named_tokens,
            **(options or {}),
            "chat_template": self._program,
            "add_generation_prompt": prompt,
        }
        try:
            return str(render_jinja_template([messages], tools, **variables)[0][0])
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRecord(f"the chat template refuses it: {first_line(error)}") from None

    @cached_property
    def _named_tokens(self) -> dict[str, Any]:
        return dict(self.tokenizer.special_tokens_map)

    def _try(self, dialect: Dialect, messages: list[Message], tools: Any = None) -> str:
        try:
            return self.render(number_calls(messages) if dialect.numbered_calls else messages, tools, dialect=dialect)
        except BadRecord:
            return ""

    @cached_property
    def dialect(self) -> Dialect:
        """The plainest form in which the template shows everything. Failing that, the usual one."""

        def first(
            base: Dialect, choices: dict[str, list[Any]], chats: list[list[Message]], tools: Any, wanted: str
        ) -> Dialect:
            for values in itertools.product(*choices.values()):
                dialect = replace(base, **dict(zip(choices, values, strict=True)))
                texts = [self._try(dialect, chat, tools) for chat in chats]
                # A template that prints the arguments as they come would show Python's spelling of an object.
                if all(wanted in text and "{'key1': 'value1'}" not in text for text in texts):
                    return dialect
            return base

        either, thinking = [False, True], [_ASK, _ANSWER | {"reasoning_content": "think1"}]
        found = first(Dialect(), {"text_as_parts": either}, [[_ASK, _ANSWER]], None, "ask1")
        found = first(found, {"reasoning": list(REASONINGS)}, [thinking], None, "think1")
        found = first(found, {"tools_in_system_turn": either, "bare_tools": either}, [[_ASK, _ANSWER]], [_TOOL], "use1")
        calling: list[list[Message]] = [
            [
                _ASK,
                {"role": "assistant", "content": "", "tool_calls": [_CALL | link]},
                {"role": "tool", "content": "result1"} | back,
            ]
            for link, back in (({}, {}), ({"id": "call_1"}, {"tool_call_id": "call_1"}))
        ]
        forms = dict.fromkeys(("flat_calls", "null_content", "numbered_calls", "arguments_as_text"), either)
        found = first(found, forms, [chat[:2] for chat in calling], [_TOOL], "value1")
        roles: dict[str, list[Any]] = {
            "numbered_calls": [found.numbered_calls, True],
            "result_role": ["tool", "ipython", "observation", "function", "environment"],
        }
        return first(found, roles, calling, [_TOOL], "result1")

    @cached_property
    def _plain_chats(self) -> tuple[str, str]:
        """Rendered: an exchange, and the same followed by another question."""
        return self._try(self.dialect, [_ASK, _ANSWER]), self._try(
            self.dialect, [_ASK, _ANSWER, _ASK | {"content": "ask2"}]
        )

    @cached_property
    def closes_turns(self) -> bool:
        """Whether an answer has an end token of its own. In GLM's templates, the next role's token ends it."""
        return bool(self.control.search(self._plain_chats[0].partition("say1")[2]))

    @cached_property
    def endings(self) -> list[str]:
        """The tokens that end a plain answer: in the last turn, and before a question."""
        last, early = (text.partition("say1")[2].partition("ask2")[0] for text in self._plain_chats)
        if not self.closes_turns:
            found = self.control.match(early.lstrip())
            return [found[0]] if found else []
        tails = [self.control.findall(tail) for tail in (last, early)]
        always = [pair[0] for pair in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*tails, strict=False))]
        best = [token for token in always if token == self.tokenizer.eos_token] or [
            t for t in always if t in self._special
        ]
        return (best or always)[:1] or [tail[0] for tail in tails if tail]

    @cached_property
    def turn_tokens(self) -> re.Pattern[str]:
        """Matches the tokens that open or end a turn. As a message's text, one would forge a turn or stop an answer."""
        seen = {
            *self.control.findall("".join(self._plain_chats)),
            *(token for token in self._special if token in self.text),
        }
        tokens = {token for token in seen if not INSIDE_ANSWERS.search(token)}
        tokens |= {*self.endings, self.tokenizer.bos_token, self.tokenizer.eos_token} - {None}
        return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def template_text(tokenizer: Any, given: str | dict[str, str] | None, with_tools: bool) -> str:
    """The template that the tokenizer would use. Some have a second one, for chats with tools."""
    templates = given or tokenizer.chat_template
    if isinstance(templates, dict):
        templates = (templates.get("tool_use") if with_tools else None) or templates.get("default")
    if not templates:
        raise UserError("The tokenizer has no chat template, as is usual for a base model. Give --chat_template FILE.")
    return str(templates)
