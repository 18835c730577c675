"""This module reads a record in any of the usual forms into one `Conversation`, or gives a clear reason why not.

`_FORMS` lists the forms: a list of turns, a prompt with a completion, and plain text. Each form's reader removes the
fields that it reads from the record. Whatever is then left must be accounted for, which is the one check that nothing
went unread.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from finetune.data.records.accounting import UnusedField, account_for
from finetune.data.records.fields import (
    CHATS,
    COMPLETIONS,
    PROMPTS,
    SYSTEMS,
    Fields,
    first_filled,
    is_empty,
    is_turn,
    listed,
    lowered,
    parsed,
    take,
)
from finetune.data.records.record import BadRecord, NoAnswer
from finetune.data.records.repeats import after_turns, ends_in_an_answer, is_repeated_whole, opens_a_chat
from finetune.data.records.tools import take_tools
from finetune.data.records.turns import Part, Turn, as_text, read_turns

_TEMPLATE_OPTIONS = ("documents", "enable_thinking", "reasoning_effort")  # A template may read these fields.
_TURNS_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:.*\}\s*\]\s*""", re.DOTALL)
# APIs use these fields to say why an answer ended.
ENDINGS = ("finish_reason", "stop_reason", "done_reason", "incomplete_details", "status", "truncated")
_CUT_OFF = re.compile(r"length|max_?(output_|new_)?tokens|incomplete|^true$", re.IGNORECASE)
RecordFields = dict[str, Any]  # It holds the fields of a record that have not been read yet, by their normal names.


@dataclass(frozen=True)
class Conversation:
    """A chat in the one spelling that the later steps take, or else a plain text. Turns are numbered from 0.

    Attributes:
        messages: The turns, in the form of `Turn.message`.
        tools: The schemas of the tools that the assistant may call.
        untrained: The assistant turns that are only context.
        text: A plain text, in place of messages.
        options: Variables for the template.
        extras: For each turn, the fields that only a template may know.
        unused: The names of the record's fields that were left out and do not matter.
        ignored: The names of what the user allows to go unshown.
        cut_off: The answers that a length limit ended.
        parts: The `Turn.parts` of each answer of which only some is trained.
        is_rated: True if a reward or a pair rates the answer.
        document: The file whose text has been put before the first question.
    """

    messages: list[dict[str, Any]] = field(default_factory=list)
    tools: list[Any] | None = None
    untrained: frozenset[int] = frozenset()
    text: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    extras: dict[int, dict[str, Any]] = field(default_factory=dict)
    unused: frozenset[str] = frozenset()
    ignored: frozenset[str] = frozenset()
    cut_off: frozenset[int] = frozenset()
    parts: dict[int, list[Part]] = field(default_factory=dict)
    is_rated: bool = False
    document: Path | None = None

    @property
    def trained_turns(self) -> list[int]:
        return [
            turn
            for turn, message in enumerate(self.messages)
            if message["role"] == "assistant" and turn not in self.untrained
        ]

    def up_to(self, turn: int) -> "Conversation":
        """Return the conversation as it stood after a turn, with only that turn to train."""
        return replace(self, messages=self.messages[: turn + 1], untrained=frozenset(range(turn)))

    def account_for(self, unused: list[UnusedField], long_matters: bool = True) -> frozenset[str]:
        """Refuse an unused field that matters to this conversation, and return the names of the others.

        With `long_matters`, a field also matters if its length or its name suggests that it is part of the prompt.
        """
        if self.text:
            shown = [self.text]
            prompt_length = len(self.text)
        else:
            keys = ("reasoning_content", "content")
            shown = [message[key] for message in self.messages for key in keys if message.get(key)]
            prompt_length = sum(len(message["content"]) for message in self.messages if message["role"] != "assistant")
        return account_for(unused, shown, prompt_length if long_matters else None, self.ignored, self.is_rated)


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_turn, value))


def as_turns(value: Any, name: str) -> Any:
    """Parse a value that holds turns as JSON text, as a table's cell may. Return any other value as it is."""
    if isinstance(value, str) and _TURNS_AS_TEXT.fullmatch(value):
        return parsed(value, f"'{name}'")
    return value


def _take_side(record: RecordFields, name: str, keys: tuple[str, ...]) -> Any:
    """Remove and return a prompt or an answer.

    The field may be an object that holds the turns under one of `keys`. Its other fields then become the record's.
    """
    value = as_turns(record.pop(name), name)
    if isinstance(value, dict) and not is_turn(value):
        inner = lowered(value, f"'{name}'")
        if inner.keys() & keys:
            value = take(inner, keys)
            record.update(inner | record)
    return value


def _was_cut_off(fields: RecordFields) -> bool:
    """Return whether the fields of a turn or a record, or their metadata, say that a length limit ended the answer."""
    metadata = [lowered(item, "a field") for name, item in fields.items() if isinstance(item, dict) and "meta" in name]
    return any(_CUT_OFF.search(str(place.get(name, ""))) for place in (fields, *metadata) for name in ENDINGS)


def _with_system_turn(record: RecordFields, turns: list[Turn], fields: Fields) -> list[Turn]:
    """Make the record's system text the first turn, unless the chat has a system turn already."""
    name = first_filled(record, SYSTEMS)
    if not name or any(turn.message["role"] == "system" for turn in turns):
        return turns
    system = record.pop(name)
    opening = system if isinstance(system, dict) else {"content": system}
    return read_turns([{**opening, "role": "system"}], fields.ignored) + turns


def _no_answer(record: RecordFields) -> NoAnswer:
    problem = "it has no assistant turn to train on"
    chosen = record.get("chosen")
    if not chosen:
        return NoAnswer(problem)
    flag = "--messages_field" if is_chat(chosen) and len(chosen) > 1 else "--completion_field"
    return NoAnswer(f"{problem}. To train on the chosen one, add {flag} chosen")


def _take_options(record: RecordFields, fields: Fields) -> dict[str, Any]:
    """Remove the template's variables from the record, and return them merged over the user's."""
    given = record.pop("chat_template_kwargs", None)
    kwargs = {} if is_empty(given) else parsed(given, "'chat_template_kwargs'")
    if not isinstance(kwargs, dict):
        raise BadRecord("'chat_template_kwargs' should be an object")
    top_level = {name: record.pop(name) for name in _TEMPLATE_OPTIONS if name in record}
    options = {**fields.options, **top_level, **kwargs}
    return {name: value for name, value in options.items() if name not in fields.ignored}


def _take_all_tools(record: RecordFields, options: dict[str, Any], turns: list[Turn], fields: Fields) -> list[Any]:
    """Remove the tools' schemas from the record, the options and the turns, and return each schema once."""
    messages = [turn.message for turn in turns]
    called = {call["function"]["name"] for message in messages for call in message.get("tool_calls", ())}
    system_text = messages[0]["content"] if messages[0]["role"] == "system" else ""
    places = [record, options, *(turn.extras for turn in turns)]
    tools = [tool for place in places for tool in take_tools(place, called, system_text)]
    if "tools" in fields.ignored:
        return []
    distinct = {repr(tool): tool for tool in tools}
    return list(distinct.values())


def _chat(record: RecordFields, turns: list[Turn], fields: Fields) -> Conversation:
    """Make a conversation of the turns, and of the system text, tools and options that the record has beside them."""
    turns = _with_system_turn(record, turns, fields)
    answers = [number for number, turn in enumerate(turns) if turn.message["role"] == "assistant"]
    if not any(turns[number].trained for number in answers):
        raise _no_answer(record)
    options = _take_options(record, fields)
    tools = _take_all_tools(record, options, turns, fields)
    cut_off = set()
    for number in answers:
        # What the record itself says about an ending applies to the last answer.
        if _was_cut_off(turns[number].extras) or (number == answers[-1] and _was_cut_off(record)):
            cut_off.add(number)
    return Conversation(
        messages=[turn.message for turn in turns],
        tools=tools or None,
        untrained=frozenset(number for number, turn in enumerate(turns) if not turn.trained),
        options=options,
        extras={number: turn.extras for number, turn in enumerate(turns) if turn.extras},
        cut_off=frozenset(cut_off),
        parts={number: turn.parts for number, turn in enumerate(turns) if turn.parts},
    )


def _take_history(record: RecordFields) -> list[Any]:
    history = record.pop("history", [])
    return [] if is_empty(history) else listed(history, "'history'")


def _whole_question(record: RecordFields, asked: Any, prompt_name: str) -> str:
    """Join a prompt with the record's `input` and `context`, and remove those two from the record."""
    question = as_text(asked, f"'{prompt_name}'")
    alpaca_input = record.pop("input", "")
    if not is_empty(alpaca_input):
        input_text = as_text(alpaca_input, "'input'")
        if input_text.strip() != question.strip():
            question = f"{question}\n\n{input_text}"
    context = record.pop("context", "")
    if not is_empty(context):
        # The context comes first, so that questions about one passage share it as a prefix.
        question = f"{as_text(context, 'the context')}\n\n{question}"
    if not question.strip():
        raise BadRecord(f"'{prompt_name}' is empty")
    return question


def _from_pair(record: RecordFields, fields: Fields, prompt_name: str, completion_name: str) -> Conversation:
    """Read a prompt and a completion, each of which may be text or turns."""
    asked = _take_side(record, prompt_name, (*CHATS, "input"))
    answer = _take_side(record, completion_name, (*CHATS, "output"))
    if is_chat(answer):
        answers = answer
        if "instructions" in record and not record.keys() & SYSTEMS:
            record["system"] = record.pop("instructions")  # That is the Responses API's name for the system text.
    elif is_turn(answer):
        answers = [answer]
    else:
        answers = [{"role": "assistant", "content": as_text(answer, f"'{completion_name}'")}]

    if is_chat(asked):
        values, context = after_turns(asked, answers, fields.ignored, prompt_name)
    elif opens_a_chat(answers, fields.ignored):
        values, context = answers, 0
        if not is_repeated_whole(as_text(asked, f"'{prompt_name}'"), answers, fields.ignored, prompt_name):
            record[f"{prompt_name} (a transcript of the turns)"] = True  # The summary then lists it.
    else:
        question = {"role": "user", "content": _whole_question(record, asked, prompt_name)}
        values, context = [*_take_history(record), question, *answers], 0
    return _chat(record, read_turns(values, fields.ignored, context, fields.is_rated), fields)


def _from_turns(record: RecordFields, fields: Fields, name: str) -> Conversation:
    """Read a list of turns. If the assistant does not speak last, the answer may be in another field."""
    turns = listed(_take_side(record, name, CHATS), f"'{name}'")
    completion_name = _completion_name(record, fields)
    if completion_name and turns and not ends_in_an_answer(turns, fields.ignored):
        record[name] = turns
        return _from_pair(record, fields, name, completion_name)
    return _chat(record, read_turns(turns, fields.ignored, may_be_empty=fields.is_rated), fields)


def _completion_name(record: RecordFields, fields: Fields) -> str | None:
    """Return the usual field that holds the record's answer. Only a rated answer may be empty."""
    present = (name for name in COMPLETIONS if name in record)
    return first_filled(record, COMPLETIONS) or (next(present, None) if fields.is_rated else None)


def _from_text(record: RecordFields, fields: Fields, name: str) -> Conversation:
    text = as_text(record.pop(name), f"'{name}'")
    if not text.strip():
        raise BadRecord(f"'{name}' is empty")
    record.pop("label", None)  # Plain text has no answer that a label could rule out.
    return Conversation(text=text)


# Each form has the kinds of field that it needs, and its reader. The first form that fits a record is taken.
_FORMS: list[tuple[tuple[str, ...], Callable[..., Conversation]]] = [
    (("messages",), _from_turns),
    (("prompt", "completion"), _from_pair),
    (("text",), _from_text),
]
_USUAL_NAMES = {"messages": CHATS, "prompt": PROMPTS, "completion": COMPLETIONS, "text": ("text",)}
_FOR_PAIRS = ". For a chosen and a rejected answer, see --chosen_field and --winner_field"
_PAIR = ("prompt", "completion")


def _find_fields(record: RecordFields, fields: Fields, present: str) -> dict[str, str]:
    """Return the names of the fields that hold the record's messages, prompt, completion and text, by those kinds.

    `present` lists the record's fields, for error messages.
    """
    names = fields.named()
    for name in names.values():
        if name not in record:
            raise BadRecord(f"it has no field '{name}'. Its fields: {present}")

    # If the user has named any field, only the other half of a pair is looked for under the usual names.
    if not names:
        sought = list(_USUAL_NAMES)
    elif names.keys() & _PAIR:
        sought = list(_PAIR)
    else:
        sought = []
    for kind in sought:
        for name in _USUAL_NAMES[kind]:
            if record.get(name, "") != "":
                names.setdefault(kind, name)
                break
    if "completion" in sought and fields.is_rated and (empty_name := _completion_name(record, fields)):
        names.setdefault("completion", empty_name)
    if names.keys() == {"completion"}:
        answer = as_turns(record[names["completion"]], names["completion"])
        if prompt_name := first_filled(record, ("input", *CHATS)):
            names["prompt"] = prompt_name
        elif is_chat(answer) and opens_a_chat(answer, fields.ignored):  # The answer brings its own question.
            return {"messages": names["completion"]}

    halves = names.keys() & _PAIR
    if "messages" not in names and len(halves) == 1:
        half = halves.pop()
        missing = "completion" if half == "prompt" else "prompt"
        plain = "" if is_empty(record.get("text")) else ". To train on plain text, add --text_field text"
        problem = f"it has '{names[half]}' but no {missing}"
        refusal = NoAnswer if missing == "completion" else BadRecord
        raise refusal(f"{problem}. Its fields: {present}. Name yours with --{missing}_field{plain}{_FOR_PAIRS}")
    return names


def _unwanted_fields(record: RecordFields, fields: Fields) -> set[str]:
    """Return the names of the record's fields that the user does not want read."""
    named = set(fields.named().values())
    unwanted = set(fields.ignored & record.keys()) - named
    if any(re.match("chosen|preferred", name) for name in named):  # The user has taken one side of a preference.
        unwanted |= {name for name in record if re.search("rejected|non_?preferred", name)}
    return unwanted


def to_conversation(value: Any, fields: Fields) -> Conversation:
    """Read a record's value, which is an object or a bare list of turns."""
    record = lowered({"messages": value} if is_chat(value) else value, "a record")
    present = ", ".join(f"{name} (empty)" if item == "" else name for name, item in record.items()) or "none"
    unwanted = _unwanted_fields(record, fields)
    record = {name: item for name, item in record.items() if name not in unwanted}
    names = _find_fields(record, fields, present)
    for kinds, read in _FORMS:
        if names.keys() >= set(kinds):
            chat = read(record, fields, *(names[kind] for kind in kinds))
            chat = replace(chat, ignored=fields.ignored, is_rated=fields.is_rated)
            unread = [("its", name, item) for name, item in record.items()]
            # Naming the fields confirms that the others are not wanted, however long they are.
            unused = chat.account_for(unread, long_matters=not fields.named())
            return replace(chat, unused=unused | unwanted)
    raise BadRecord(
        f"its form is not known. Its fields: {present}. "
        f"Name yours with --messages_field, --prompt_field and --completion_field, or --text_field{_FOR_PAIRS}"
    )
