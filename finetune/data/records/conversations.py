"""A record in any of the usual forms -> one conversation, or a clear reason why not.

`_FORMS` lists the forms. Each takes the fields that it reads out of the record. Whatever is then left must be accounted
for, which is the one check that nothing went unread.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from finetune.data.records.accounting import account_for
from finetune.data.records.fields import (
    CHATS,
    COMPLETIONS,
    PROMPTS,
    SYSTEMS,
    Fields,
    is_empty,
    is_turn,
    listed,
    lowered,
    normal_name,
    parsed,
    take,
)
from finetune.data.records.record import BadRecord, NoAnswer
from finetune.data.records.tools import take_tools
from finetune.data.records.turns import ROLES, Turn, as_text, read_turns

_TEMPLATE_OPTIONS = ("documents", "enable_thinking", "reasoning_effort")  # fields that a template may read
_TURNS_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:.*\}\s*\]\s*""", re.DOTALL)
ENDINGS = ("finish_reason", "stop_reason", "done_reason", "incomplete_details", "status", "truncated")
_CUT_OFF = re.compile(r"length|max_?(output_|new_)?tokens|incomplete|^true$", re.IGNORECASE)
Record = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]] = field(default_factory=list)
    tools: list[Any] | None = None
    untrained: frozenset[int] = frozenset()  # assistant turns that are only context
    text: str | None = None  # in place of messages, for plain text
    options: dict[str, Any] = field(default_factory=dict)  # variables for the template
    extras: dict[int, dict[str, Any]] = field(default_factory=dict)  # turn -> its fields that only a template may know
    unused: frozenset[str] = frozenset()  # the record's fields that do not matter
    ignored: frozenset[str] = frozenset()  # what the user lets go unshown
    cut_off: frozenset[int] = frozenset()  # answers that a length limit ended

    @property
    def trained_turns(self) -> list[int]:
        return [n for n, turn in enumerate(self.messages) if turn["role"] == "assistant" and n not in self.untrained]

    def up_to(self, turn: int) -> "Conversation":
        """The conversation as it stood after that turn, with only that turn to train."""
        return replace(self, messages=self.messages[: turn + 1], untrained=frozenset(range(turn)))

    def account_for(self, unused: list[tuple[str, str, Any]], long_matters: bool = True) -> frozenset[str]:
        if self.text:
            shown, asked = [self.text], len(self.text)
        else:
            shown = [m[key] for m in self.messages for key in ("reasoning_content", "content") if m.get(key)]
            asked = sum(len(m["content"]) for m in self.messages if m["role"] != "assistant")
        return account_for(unused, shown, asked if long_matters else None, self.ignored)


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_turn, value))


def as_turns(value: Any, name: str) -> Any:
    """A table's cell may hold turns as JSON text."""
    return parsed(value, f"'{name}'") if isinstance(value, str) and _TURNS_AS_TEXT.fullmatch(value) else value


def _take_side(record: Record, name: str, keys: tuple[str, ...]) -> Any:
    """A prompt or an answer. Where it is an object that holds turns, its other fields become the record's."""
    value = as_turns(record.pop(name), name)
    if isinstance(value, dict) and not is_turn(value) and (inner := lowered(value, f"'{name}'")).keys() & keys:
        value = take(inner, keys)
        record.update(inner | record)
    return value


def _was_cut_off(fields: Record) -> bool:
    inner = [lowered(x, "a field") for name, x in fields.items() if isinstance(x, dict) and "meta" in name]
    return any(_CUT_OFF.search(str(each.get(name, ""))) for each in (fields, *inner) for name in ENDINGS)


def _chat(record: Record, turns: list[Turn], fields: Fields) -> Conversation:
    """Add the system text, tools and template options that the record has beside its turns."""
    system = next((name for name in SYSTEMS if not is_empty(record.get(name))), None)
    if system and not any(turn.message["role"] == "system" for turn in turns):
        opening = text if isinstance(text := record.pop(system), dict) else {"content": text}
        turns[:0] = read_turns([{**opening, "role": "system"}], fields.ignored)
    answers = [n for n, turn in enumerate(turns) if turn.message["role"] == "assistant"]
    if not any(turns[n].trained for n in answers):
        chosen = record.get("chosen")
        flag = "messages_field chosen" if is_chat(chosen) and len(chosen or ()) > 1 else "completion_field chosen"
        raise NoAnswer(
            f"it has no assistant turn to train on{f'. To train on the chosen one, add --{flag}' if chosen else ''}"
        )

    given = record.pop("chat_template_kwargs", None)
    if not isinstance(given := {} if is_empty(given) else parsed(given, "'chat_template_kwargs'"), dict):
        raise BadRecord("'chat_template_kwargs' should be an object")
    options = {**fields.options, **{name: record.pop(name) for name in _TEMPLATE_OPTIONS if name in record}, **given}
    options = {name: value for name, value in options.items() if name not in fields.ignored}
    messages = [turn.message for turn in turns]
    called = {call["function"]["name"] for message in messages for call in message.get("tool_calls", ())}
    shown = messages[0]["content"] if messages[0]["role"] == "system" else ""
    found = [
        tool for place in (record, options, *(x.extras for x in turns)) for tool in take_tools(place, called, shown)
    ]
    tools = [] if "tools" in fields.ignored else list({repr(tool): tool for tool in found}.values())
    cut_off = {n for n in answers if _was_cut_off(turns[n].extras) or (n == answers[-1] and _was_cut_off(record))}
    untrained = frozenset(n for n, turn in enumerate(turns) if not turn.trained)
    extras = {n: turn.extras for n, turn in enumerate(turns) if turn.extras}
    return Conversation(messages, tools or None, untrained, None, options, extras, cut_off=frozenset(cut_off))


def _history(record: Record) -> list[Any]:
    return [] if is_empty(history := record.pop("history", [])) else listed(history, "'history'")


def _from_pair(record: Record, fields: Fields, prompt: str, completion: str) -> Conversation:
    asked, answer = _take_side(record, prompt, (*CHATS, "input")), _take_side(record, completion, (*CHATS, "output"))
    answers = (
        answer
        if is_chat(answer)
        else [answer if is_turn(answer) else {"role": "assistant", "content": as_text(answer, f"'{completion}'")}]
    )
    if is_chat(answer) and "instructions" in record and not record.keys() & SYSTEMS:
        record["system"] = record.pop("instructions")  # its name in the Responses API
    # Preference data often repeats the prompt at the start of each answer.
    if is_chat(asked):
        return _chat(
            record,
            read_turns(answers if answers[: len(asked)] == asked else asked + answers, fields.ignored, len(asked)),
            fields,
        )
    if any(isinstance(turn, dict) and asked in turn.values() for turn in answers[:-1]):
        return _chat(record, read_turns(answers, fields.ignored), fields)
    asked = as_text(asked, f"'{prompt}'")
    if not is_empty(extra := record.pop("input", "")) and (extra := as_text(extra, "'input'")).strip() != asked.strip():
        asked = f"{asked}\n\n{extra}"  # Alpaca's form
    if not is_empty(context := record.pop("context", "")):
        asked = f"{as_text(context, 'the context')}\n\n{asked}"  # first, so that questions about one passage share it
    if not asked.strip():
        raise BadRecord(f"'{prompt}' is empty")
    values = [*_history(record), {"role": "user", "content": asked}, *answers]
    return _chat(record, read_turns(values, fields.ignored), fields)


def _from_turns(record: Record, fields: Fields, name: str) -> Conversation:
    turns = listed(_take_side(record, name, CHATS), f"'{name}'")
    last = lowered(turns[-1], "a turn") if turns and is_turn(turns[-1]) else {}
    answer = next((key for key in COMPLETIONS if not is_empty(record.get(key))), None)
    if answer and ROLES.get(normal_name(last.get("role") or last.get("from"))) == "user":
        record[name] = turns
        return _from_pair(record, fields, name, answer)
    return _chat(record, read_turns(turns, fields.ignored), fields)


def _from_text(record: Record, fields: Fields, name: str) -> Conversation:
    if not (text := as_text(record.pop(name), f"'{name}'")).strip():
        raise BadRecord(f"'{name}' is empty")
    record.pop("label", None)  # there is no answer for it to rule out
    return Conversation(text=text)


# The kinds of field that a form needs, and its reader. The first form that a record has is taken.
_FORMS: list[tuple[tuple[str, ...], Callable[..., Conversation]]] = [
    (("messages",), _from_turns),
    (("prompt", "completion"), _from_pair),
    (("text",), _from_text),
]
_USUAL = {"messages": CHATS, "prompt": PROMPTS, "completion": COMPLETIONS, "text": ("text",)}


def _find(record: Record, fields: Fields, present: str) -> dict[str, str]:
    """Which of the record's fields hold its messages, prompt, completion and text."""
    found = fields.named()
    if absent := [name for name in found.values() if name not in record]:
        raise BadRecord(f"it has no field '{absent[0]}'. Its fields: {present}")
    half_a_pair = ("prompt", "completion") if found.keys() & {"prompt", "completion"} else ()
    for kind in half_a_pair if found else _USUAL:
        if name := next((name for name in _USUAL[kind] if record.get(name, "") != ""), None):
            found.setdefault(kind, name)
    if found.keys() == {"completion"} and (
        name := next((x for x in ("input", *CHATS) if not is_empty(record.get(x))), None)
    ):
        found["prompt"] = name
    if "messages" not in found and len(half := found.keys() & {"prompt", "completion"}) == 1:
        missing = "completion" if "prompt" in half else "prompt"
        plain = ". To train on plain text, add --text_field text" if not is_empty(record.get("text")) else ""
        problem = f"it has '{found[half.pop()]}' but no {missing}"
        refusal = NoAnswer if missing == "completion" else BadRecord
        raise refusal(f"{problem}. Its fields: {present}. Name yours with --{missing}_field{plain}")
    return found


def to_conversation(value: Any, fields: Fields) -> Conversation:
    record = lowered({"messages": value} if is_chat(value) else value, "a record")
    present = ", ".join(f"{name} (empty)" if item == "" else name for name, item in record.items()) or "none"
    unread = set(fields.ignored & record.keys()) - set(fields.named().values())
    if any(re.match("chosen|preferred", name) for name in fields.named().values()):  # the user has taken a side
        unread |= {name for name in record if re.search("rejected|non_?preferred", name)}
    record = {name: item for name, item in record.items() if name not in unread}
    found = _find(record, fields, present)
    for kinds, read in _FORMS:
        if found.keys() >= set(kinds):
            chat = replace(read(record, fields, *map(found.get, kinds)), ignored=fields.ignored)
            # Naming the fields confirms that the others are not wanted, however long.
            rest = [("its", name, item) for name, item in record.items()]
            return replace(chat, unused=chat.account_for(rest, long_matters=not fields.named()) | unread)
    raise BadRecord(
        f"its form is not known. Its fields: {present}. "
        "Name yours with --messages_field, --prompt_field and --completion_field, or --text_field"
    )
