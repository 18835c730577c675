"""This module renders chat templates, and learns how each one behaves.

A template is a Jinja program that declares nothing about itself. So `Template` renders a few tiny chats made of
tell-tale words such as "ask1" and "say1". Where those words appear shows the form in which the template wants its
messages, which is its `Dialect`, and the tokens with which it ends a turn.
"""

import itertools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any

from finetune.data.records.record import BadRecord
from finetune.data.records.turns import REASONINGS
from finetune.support.errors import UserError, first_line

TEMPLATE_DATE = date(2024, 7, 26)  # Llama 3.1's template says this date when it is given none.
# A tag with one of these words in its name belongs inside an answer.
INSIDE_ANSWERS = re.compile(r"think|thought|reason|tool|function|call|arg|answer", re.IGNORECASE)

Message = dict[str, Any]

_GOOD_ID = re.compile(r"[A-Za-z0-9]{9}")  # Every template takes a call id of this form.
_ANY_TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Za-z_]{3,20}\]")
_OPENS_A_THOUGHT = re.compile(r"<[^<>\s]*(?:think|thought|channel)")
_MATCHES_NOTHING = "(?!)"
_ASK = {"role": "user", "content": "ask1"}
_ANSWER = {"role": "assistant", "content": "say1"}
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
    """Return Jinja that shadows `strftime_now`, since transformers 5 lets no function be passed in its place."""
    codes = [f"%{code}" for code in (*"aAbBdeFHIjmMpSuwyY", "-d", "-m")]
    values = json.dumps([[code, today.strftime(code)] for code in codes])
    return (
        "{% macro strftime_now(format) %}{% set out = namespace(text=format) %}{% for code, value in " + values + " %}"
        "{% set out.text = out.text | replace(code, value) %}{% endfor %}{{ out.text }}{% endmacro %}{{ '' }}"
    )


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern that matches any of the tokens, and prefers the longest."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or _MATCHES_NOTHING)


def _chat_with_call(call_fields: dict[str, str], result_fields: dict[str, str]) -> list[Message]:
    """Return a tiny chat of a question, a call and its result."""
    return [
        _ASK,
        {"role": "assistant", "content": "", "tool_calls": [_CALL | call_fields]},
        {"role": "tool", "content": "result1"} | result_fields,
    ]


@dataclass(frozen=True)
class Dialect:
    """The form in which a template wants its messages. The defaults are the commonest form.

    Attributes:
        text_as_parts: Content is a list of typed parts, as the templates of models that also see pictures want it.
        reasoning: The name of the field that holds reasoning.
        result_role: The role of a tool's result.
        arguments_as_text: A call's arguments are JSON text.
        flat_calls: A call has its name and arguments at the top, outside the `function` wrapper.
        null_content: A turn with calls and no text has None as its content.
        numbered_calls: Each call has an id of nine characters. Its result has that id, and the tool's name.
        bare_tools: A tool's schema has no `function` wrapper.
        tools_in_system_turn: The tools are JSON text in a field of the system turn.
    """

    text_as_parts: bool = False
    reasoning: str = REASONINGS[0]
    result_role: str = "tool"
    arguments_as_text: bool = False
    flat_calls: bool = False
    null_content: bool = False
    numbered_calls: bool = False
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
            if self.null_content and not message["content"]:
                message["content"] = None
        if self.text_as_parts:
            message["content"] = [{"type": "text", "text": message["content"] or ""}]
        if message["role"] == "tool":
            message["role"] = self.result_role
        return message

    def spell(self, messages: list[Message], tools: list[Any] | None) -> tuple[list[Message], list[Any] | None]:
        """Return the messages and the tools in this dialect. `number_calls` is not applied here."""
        messages = list(map(self._message, messages))
        if tools and self.bare_tools:
            tools = [tool.get("function", tool) if isinstance(tool, dict) else tool for tool in tools]
        if tools and self.tools_in_system_turn:
            system = messages.pop(0) if messages[0]["role"] == "system" else {"role": "system", "content": ""}
            return [system | {"tools": json.dumps(tools, ensure_ascii=False)}, *messages], None
        return messages, tools


def number_calls(messages: list[Message]) -> list[Message]:
    """Give each call an id that every template takes, and each result its call's id and name. Good ids are kept."""
    numbers = itertools.count(1)
    numbered = []
    unanswered: list[dict[str, Any]] = []
    for message in messages:
        if "tool_calls" in message:
            unanswered = []
            for call in message["tool_calls"]:
                spare_id = f"call{next(numbers):05}"
                has_good_id = _GOOD_ID.fullmatch(call.get("id", ""))
                unanswered.append(call if has_good_id else call | {"id": spare_id})
            message = message | {"tool_calls": list(unanswered)}
        elif message["role"] == "tool" and unanswered:
            call = unanswered.pop(0)  # Results are in the order of their calls.
            message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
        numbered.append(message)
    return numbered


class Template:
    """One chat template, with the tokenizer whose tokens it uses. It takes `today` for the current date."""

    def __init__(self, tokenizer: Any, text: str, today: date) -> None:
        self.tokenizer = tokenizer
        self.text = text
        self._program = _stopped_clock(today) + text if "strftime_now" in text else text
        added = {token.content: token for token in tokenizer.added_tokens_decoder.values() if token.content.strip()}
        self._special = {content for content, token in added.items() if token.special}
        self.control = _any_of(added)  # This matches every added token that is not white space.

    def reads(self, name: str) -> bool:
        """Return whether the template might use a field or a variable."""
        return bool(re.search(rf"\b{re.escape(name)}\b", self.text))

    def render(
        self,
        messages: list[Message],
        tools: Any = None,
        options: dict[str, Any] | None = None,
        prompt: bool = False,
        dialect: Dialect | None = None,
    ) -> str:
        """Render a chat. `options` are variables for the template, and `prompt` adds the generation prompt."""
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
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRecord(f"the chat template refuses it: {first_line(error)}") from None

    @cached_property
    def _named_tokens(self) -> dict[str, Any]:
        return dict(self.tokenizer.special_tokens_map)

    def _try(self, dialect: Dialect, messages: list[Message], tools: Any = None) -> str:
        """Render a chat in a dialect, or return "" if the template refuses it."""
        try:
            return self.render(number_calls(messages) if dialect.numbered_calls else messages, tools, dialect=dialect)
        except BadRecord:
            return ""

    def _first_dialect(
        self, base: Dialect, choices: dict[str, list[Any]], chats: list[list[Message]], tools: Any, wanted: str
    ) -> Dialect:
        """Return the first variant of `base` in which every chat shows the word `wanted`, or else `base`.

        `choices` has the values to try for some of the dialect's attributes.
        """
        for values in itertools.product(*choices.values()):
            dialect = replace(base, **dict(zip(choices, values, strict=True)))
            texts = [self._try(dialect, chat, tools) for chat in chats]
            # A template that prints the arguments as they come would show Python's spelling of an object.
            if all(wanted in text and "{'key1': 'value1'}" not in text for text in texts):
                return dialect
        return base

    @cached_property
    def dialect(self) -> Dialect:
        """The plainest form in which the template shows everything. Where no form works, the usual one is kept."""
        either = [False, True]
        exchange: list[Message] = [_ASK, _ANSWER]
        dialect = self._first_dialect(Dialect(), {"text_as_parts": either}, [exchange], None, "ask1")

        thinking = [_ASK, _ANSWER | {"reasoning_content": "think1"}]
        dialect = self._first_dialect(dialect, {"reasoning": list(REASONINGS)}, [thinking], None, "think1")

        tool_forms = {"tools_in_system_turn": either, "bare_tools": either}
        dialect = self._first_dialect(dialect, tool_forms, [exchange], [_TOOL], "use1")

        # Calls and results must be shown whether or not the user's data has ids.
        with_results = [_chat_with_call({}, {}), _chat_with_call({"id": "call_1"}, {"tool_call_id": "call_1"})]
        without_results = [chat[:2] for chat in with_results]
        call_forms = dict.fromkeys(("flat_calls", "null_content", "numbered_calls", "arguments_as_text"), either)
        dialect = self._first_dialect(dialect, call_forms, without_results, [_TOOL], "value1")

        result_forms: dict[str, list[Any]] = {
            "numbered_calls": [dialect.numbered_calls, True],
            "result_role": ["tool", "ipython", "observation", "function", "environment"],
        }
        return self._first_dialect(dialect, result_forms, with_results, [_TOOL], "result1")

    @cached_property
    def _plain_chats(self) -> tuple[str, str]:
        """The text of a question with its answer, and the text of those two followed by another question."""
        exchange = self._try(self.dialect, [_ASK, _ANSWER])
        continued = self._try(self.dialect, [_ASK, _ANSWER, _ASK | {"content": "ask2"}])
        return exchange, continued

    @cached_property
    def _around_a_question(self) -> tuple[str, str]:
        """The text before a lone question, and the text after it, with the generation prompt."""
        try:
            before, _, after = self.render([_ASK], prompt=True).partition("ask1")
        except BadRecord:
            return "", ""
        return before, after

    def has_made(self, prompt: str, answer: str) -> bool:
        """Return whether a prompt is text that this template has rendered already, and not a user's own words."""
        _, after_question = self._around_a_question
        # What follows the assistant's header depends on options, such as whether thinking is on.
        hand_over = _OPENS_A_THOUGHT.split(after_question)[0].strip()
        opens_with_a_tag = self.control.match(prompt.lstrip()) or _ANY_TAG.match(prompt.lstrip())
        return bool(opens_with_a_tag and _ANY_TAG.search(hand_over) and hand_over in prompt + answer)

    def with_start_token(self, prompt: str) -> str:
        """Return a rendered prompt with one start token if this template writes one. Some tools take it off."""
        start = self.tokenizer.bos_token
        before_question, _ = self._around_a_question
        is_missing = start and before_question.startswith(start) and not prompt.startswith(start)
        return start + prompt if is_missing else prompt

    @cached_property
    def closes_turns(self) -> bool:
        """True if the template puts an end token after an answer. In GLM's, the next role's token ends an answer."""
        exchange, _ = self._plain_chats
        after_answer = exchange.partition("say1")[2]
        return bool(self.control.search(after_answer))

    @cached_property
    def endings(self) -> list[str]:
        """The tokens that end a plain answer. There are two if a last answer ends differently from an earlier one."""
        after_last, after_earlier = (text.partition("say1")[2].partition("ask2")[0] for text in self._plain_chats)
        if not self.closes_turns:
            next_role = self.control.match(after_earlier.lstrip())
            return [next_role[0]] if next_role else []

        last_tokens = self.control.findall(after_last)
        earlier_tokens = self.control.findall(after_earlier)
        common = []
        for token, other in zip(last_tokens, earlier_tokens, strict=False):
            if token != other:
                break
            common.append(token)
        if not common:
            return last_tokens[:1] + earlier_tokens[:1]
        eos = [token for token in common if token == self.tokenizer.eos_token]
        special = [token for token in common if token in self._special]
        return (eos or special or common)[:1]

    @cached_property
    def turn_tokens(self) -> re.Pattern[str]:
        """A pattern for the tokens that open or end a turn. In a message, one would forge a turn or stop an answer."""
        rendered = self.control.findall("".join(self._plain_chats))
        mentioned = [token for token in self._special if token in self.text]
        tokens = {token for token in (*rendered, *mentioned) if not INSIDE_ANSWERS.search(token)}
        tokens |= {*self.endings, self.tokenizer.bos_token, self.tokenizer.eos_token} - {None}
        return _any_of(tokens)


def template_text(tokenizer: Any, given: str | dict[str, str] | None, with_tools: bool) -> str:
    """Return the given template, or else the tokenizer's. Some tokenizers have a second one, for chats with tools."""
    templates = given or tokenizer.chat_template
    if isinstance(templates, dict):
        for_tools = templates.get("tool_use") if with_tools else None
        templates = for_tools or templates.get("default")
    if not templates:
        raise UserError("The tokenizer has no chat template, as is usual for a base model. Give --chat_template FILE.")
    return str(templates)
