"""A record in any of the usual forms -> one conversation, or a clear reason why not."""

import re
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
)
from finetune.data.records.record import BadRecord
from finetune.data.records.turns import ROLES, as_text, read_tools, read_turns

_TEMPLATE_OPTIONS = ("documents", "enable_thinking", "reasoning_effort")  # fields that a template may read
_TURNS_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:.*\}\s*\]\s*""", re.DOTALL)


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


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_turn, value))


def _ends_with_a_question(turns: list[Any]) -> bool:
    last = lowered(turns[-1], "a turn") if turns and is_turn(turns[-1]) else {}
    return ROLES.get(normal_name(last.get("role") or last.get("from"))) == "user"


def _answer_turns(answer: Any, name: str) -> list[Any]:
    if _is_chat(answer):
        return list(answer)
    return [answer if is_turn(answer) else {"role": "assistant", "content": as_text(answer, f"'{name}'")}]


def _pair_turns(record: dict[str, Any], prompt: str, completion: str) -> tuple[list[Any], int]:
    """Take a prompt and its completion, as text or as turns. Also returns how many turns are only context."""
    asked, answer = record.pop(prompt), record.pop(completion)
    if isinstance(asked, str) and _TURNS_AS_TEXT.fullmatch(asked):  # a table's cell
        asked = parsed(asked, f"'{prompt}'")
        answer = parsed(answer, f"'{completion}'") if _TURNS_AS_TEXT.fullmatch(str(answer)) else answer
    answers = _answer_turns(answer, completion)
    # Preference data often repeats the prompt at the start of each answer.
    if _is_chat(asked):
        return answers if answers[: len(asked)] == asked else asked + answers, len(asked)
    if any(isinstance(turn, dict) and asked in turn.values() for turn in answers[:-1]):
        return answers, 0
    asked = as_text(asked, f"'{prompt}'")
    if not is_empty(extra := record.pop("input", "")) and (extra := as_text(extra, "'input'")).strip() != asked.strip():
        asked = f"{asked}\n\n{extra}"  # Alpaca's form
    if not is_empty(context := record.pop("context", "")):
        asked = f"{as_text(context, 'the context')}\n\n{asked}"  # first, so that questions about one passage share it
    if not asked.strip():
        raise BadRecord(f"'{prompt}' is empty")
    history = [] if is_empty(history := record.pop("history", [])) else listed(history, "'history'")
    if not _is_chat(history):
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise BadRecord("'history' should be a list of [question, answer] pairs, or of turns")
        history = [
            {"role": role, "content": pair[n]} for pair in history for n, role in enumerate(("user", "assistant"))
        ]
    return [*history, {"role": "user", "content": asked}, *answers], 0


def _find(record: dict[str, Any], fields: Fields, present: str) -> dict[str, str]:
    """Which of the record's fields hold its messages, prompt, completion and text."""
    found = fields.named()
    if absent := [name for name in found.values() if name not in record]:
        raise BadRecord(f"it has no field '{absent[0]}'. Its fields: {present}")
    usual = {"messages": CHATS, "prompt": PROMPTS, "completion": COMPLETIONS, "text": ("text",)}
    half_a_pair = ("prompt", "completion") if found.keys() & {"prompt", "completion"} else ()
    for kind in half_a_pair if found else usual:
        if name := next((name for name in usual[kind] if record.get(name, "") != ""), None):
            found.setdefault(kind, name)
    if found.keys() == {"completion"} and not is_empty(record.get("input")):
        found["prompt"] = "input"
    return found


def _chat(record: dict[str, Any], values: list[Any], context_turns: int, ignored: frozenset[str]) -> Conversation:
    """Read the turns, and take the system text, tools and template options from the record."""
    context = len(read_turns(values[:context_turns], ignored))
    turns = read_turns(values, ignored)
    system = next((name for name in SYSTEMS if not is_empty(record.get(name))), None)
    if system and not any(turn.message["role"] == "system" for turn in turns):
        text = record.pop(system)
        opening = text if isinstance(text, dict) else {"content": text}
        turns[:0] = read_turns([{**opening, "role": "system"}], ignored)
        context += 1
    untrained = frozenset(number for number, turn in enumerate(turns) if not turn.trained or number < context)
    if not any(turn.message["role"] == "assistant" and n not in untrained for n, turn in enumerate(turns)):
        advice = ". If 'chosen' holds the whole chat, add --messages_field chosen" if "chosen" in record else ""
        raise BadRecord(f"it has no assistant turn to train on{advice}")
    given = record.pop("chat_template_kwargs", None)
    options = {} if is_empty(given) else parsed(given, "'chat_template_kwargs'")
    if not isinstance(options, dict):
        raise BadRecord("'chat_template_kwargs' should be an object")
    options = {**{name: record.pop(name) for name in _TEMPLATE_OPTIONS if name in record}, **options}
    schemas = [record.pop("tools", None), record.pop("functions", None), options.pop("tools", None)]
    tools = [tool for value in schemas if not is_empty(value) for tool in read_tools(value)]
    extras = {number: turn.extras for number, turn in enumerate(turns) if turn.extras}
    return Conversation(
        [turn.message for turn in turns], tools or None, untrained, None, options, extras, ignored=ignored
    )


def to_conversation(value: Any, fields: Fields) -> Conversation:
    record = lowered({"messages": value} if _is_chat(value) else value, "a record")
    present = ", ".join(f"{name} (empty)" if item == "" else name for name, item in record.items()) or "none"
    found = _find(record, fields, present)
    used = set(found.values())
    set_apart = {name: record.pop(name) for name in fields.ignored - used - {"tools", "system"} if name in record}
    if name := found.get("messages"):
        record[name] = listed(record[name], f"'{name}'")
        answer = next((key for key in COMPLETIONS if not is_empty(record.get(key))), None)
        if answer and _ends_with_a_question(record[name]):
            chat = _chat(record, *_pair_turns(record, name, answer), fields.ignored)
        else:
            chat = _chat(record, record.pop(name), 0, fields.ignored)
    elif "prompt" in found and "completion" in found:
        chat = _chat(record, *_pair_turns(record, found["prompt"], found["completion"]), fields.ignored)
    elif name := found.get("prompt") or found.get("completion"):
        missing = "completion" if "prompt" in found else "prompt"
        advice = f"Name yours with --{missing}_field"
        if "text" in record:
            advice += ". To train on plain text, add --text_field text"
        raise BadRecord(f"it has '{name}' but no {missing}. Its fields: {present}. {advice}")
    elif name := found.get("text"):
        if not (text := as_text(record.pop(name), f"'{name}'")).strip():
            raise BadRecord(f"'{name}' is empty")
        chat = Conversation(text=text, ignored=fields.ignored)
    else:
        raise BadRecord(
            f"its form is not known. Its fields: {present}. "
            "Name yours with --messages_field, --prompt_field and --completion_field, or --text_field"
        )
    if any("chosen" in name for name in used):  # the user has taken a side
        set_apart |= {name: record.pop(name) for name in list(record) if "rejected" in name}
    # Naming the fields confirms that the others are not wanted, however long. Plain text has no answer to rule out.
    rest = [("its", name, item) for name, item in record.items() if not (chat.text and name == "label")]
    return replace(chat, unused=chat.account_for(rest, long_matters=not fields.named()) | set(set_apart))
