"""A record in any of the usual forms -> one conversation, or a clear reason why not."""

import json
from dataclasses import dataclass, field
from typing import Any

from finetune.text import is_valid

ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "function_response", "observation", "ipython"), "tool"),
    "function_call": "function_call",
}
_CHATS = ("messages", "conversations", "conversation")
_PROMPTS, _COMPLETIONS = ("prompt", "instruction", "question"), ("completion", "output", "response", "answer")
_SYSTEMS = ("system", "system_prompt")
_KEPT = ("name", "tool_call_id", "reasoning_content")


class BadRecord(Exception):
    """One record cannot be used. The caller adds its file and line."""


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]] = field(default_factory=list)
    tools: list[Any] | None = None
    untrained: frozenset[int] = frozenset()  # assistant turns that are only context
    text: str | None = None  # in place of messages, for plain text


@dataclass(frozen=True)
class Fields:
    """The names that the user gave, for records that do not use the usual ones."""

    messages: str | None = None
    prompt: str | None = None
    completion: str | None = None
    text: str | None = None

    def heads(self) -> set[str]:
        """Columns that mark a table's header line."""
        given = [name for name in (self.messages, self.prompt, self.text) if name]
        return {normal_name(name) for name in given or (*_CHATS, *_PROMPTS, "text")}


def normal_name(name: Any) -> str:
    return str(name).strip().lower()


def _lowered(value: Any, what: str) -> dict[str, Any]:
    """Parquet gives every row every field, so a null means absent."""
    if not isinstance(value, dict):
        raise BadRecord(f"{what} should be an object, but is {type(value).__name__}")
    return {normal_name(key): item for key, item in value.items() if item is not None}


def _parsed(value: Any, what: str) -> Any:
    """Tables keep lists and objects as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"{what} is text that is not valid JSON ({error})") from None


def _text(value: Any, what: str) -> str:
    if isinstance(value, list):
        parts = [{"text": part} if isinstance(part, str) else _lowered(part, f"a part of {what}") for part in value]
        if other := [part.get("type") for part in parts if not isinstance(part.get("text"), str)]:
            raise BadRecord(f"{what} has a part of type '{other[0]}', and only text can be trained on")
        value = "".join(part["text"] for part in parts)
    if type(value) is int:
        value = str(value)
    if not isinstance(value, str):
        raise BadRecord(f"{what} should be text, but is {'missing' if value is None else type(value).__name__}")
    if not is_valid(value):
        raise BadRecord(f"{what} is not valid Unicode. Save the file as UTF-8")
    return value


def _tool_call(value: Any) -> dict[str, Any]:
    call = _lowered(value, "a tool call")
    function = _lowered(call.get("function", call), "a tool call's function")
    # Templates expect an object. Given OpenAI's JSON text, they would encode it twice.
    arguments = _parsed(function.get("arguments") or {}, "a tool call's arguments")
    named = {"name": _text(function.get("name"), "a tool call's name"), "arguments": arguments}
    return {"type": "function", "function": named, **({"id": call["id"]} if "id" in call else {})}


def _listed(value: Any, what: str) -> list[Any]:
    value = _parsed(value, what)
    return value if isinstance(value, list) else [value]


def _message(value: Any, number: int) -> tuple[dict[str, Any], bool]:
    """The message, and whether it may be trained on."""
    what = f"turn {number}"
    turn = _lowered(value, what)
    given, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    role = ROLES.get(normal_name(given))
    if not role:
        raise BadRecord(f"{what} has the role {given!r}. Use system, user, assistant or tool")
    calls = turn.get("tool_calls") or turn.get("function_call")
    if role == "function_call":
        role, calls, content = "assistant", content, ""
    message: dict[str, Any] = {
        "role": role,
        "content": _text(content or "" if calls else content, f"the content of {what}"),
    }
    message |= {key: _text(turn[key], f"the {key} of {what}") for key in _KEPT if key in turn}
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in _listed(calls, f"the tool calls of {what}")]
    elif role in ("user", "assistant") and not message["content"].strip():
        raise BadRecord(f"{what} is an empty {'question' if role == 'user' else 'answer'}")
    return message, turn.get("weight", 1) != 0


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(
        isinstance(x, dict) and {"role", "from"} & set(map(normal_name, x)) for x in value
    )


def _pair_turns(record: dict[str, Any], prompt: str, completion: str) -> list[Any]:
    """A prompt and its completion, as text or as turns. Alpaca adds `input` and `history`; Dolly, `context`."""
    asked, answer = record[prompt], record[completion]
    if _is_chat(asked):
        turns = [{**_lowered(turn, "a turn"), "weight": 0} for turn in asked]
    else:
        extra = _text(record.get("input", ""), "'input'") if prompt == "instruction" else ""
        asked = _text(asked, f"'{prompt}'") + (f"\n\n{extra}" if extra.strip() else "")
        if prompt != "context" and (context := _text(record.get("context", ""), "'context'")).strip():
            asked = f"{context}\n\n{asked}"  # first, so that questions about one passage share it
        if not asked.strip():
            raise BadRecord(f"'{prompt}' is empty")
        history = _listed(record.get("history") or [], "'history'")
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise BadRecord("'history' should be a list of [question, answer] pairs")
        turns = [
            {"role": role, "content": text}
            for pair in history
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
        turns.append({"role": "user", "content": asked})
    return turns + (answer if _is_chat(answer) else [{"role": "assistant", "content": answer}])


def _check_nothing_lost(record: dict[str, Any], prompt: str, turns: list[Any]) -> None:
    """A field that is longer than the whole pair is more likely its passage than a note about it."""
    used = [turn["content"] for turn in turns if isinstance(turn, dict) and isinstance(turn.get("content"), str)]
    for name, item in record.items():
        long = isinstance(item, str) and len(item) > max(200, sum(map(len, used)))
        # Alpaca's `text` is the same pair again, ready formatted.
        if long and name not in (*_SYSTEMS, "tools") and str(record[prompt]).strip() not in item:
            raise BadRecord(
                f"its long field '{name}' would be left out. Rename it 'context' to put it before the prompt, "
                "or confirm the fields with --prompt_field and --completion_field"
            )


def to_conversation(value: Any, fields: Fields) -> Conversation:
    record = _lowered({"messages": value} if _is_chat(value) else value, "a record")
    named = {kind: normal_name(name) for kind, name in vars(fields).items() if name}
    present = ", ".join(name + " (empty)" * (item == "") for name, item in record.items()) or "none"
    if absent := [name for name in named.values() if name not in record]:
        raise BadRecord(f"it has no field '{absent[0]}'. Its fields: {present}")

    def find(kind: str, usual: tuple[str, ...]) -> str | None:
        wanted = (
            not named or kind in named or (kind in ("prompt", "completion") and {"prompt", "completion"} & set(named))
        )
        return named.get(kind) or next((name for name in usual if wanted and record.get(name, "") != ""), None)

    prompt, completion = find("prompt", _PROMPTS), find("completion", _COMPLETIONS)
    if chat := find("messages", _CHATS):
        turns = _listed(record[chat], f"'{chat}'")
    elif prompt and completion:
        turns = _pair_turns(record, prompt, completion)
        if not named:
            _check_nothing_lost(record, prompt, turns)
    elif prompt or completion:
        raise BadRecord(
            f"it has '{prompt or completion}' but no {'completion' if prompt else 'prompt'}. Its fields: {present}"
            + ". To train on plain text, add --text_field text" * ("text" in record)
        )
    elif text := find("text", ("text",)):
        if not (content := _text(record[text], f"'{text}'")).strip():
            raise BadRecord(f"'{text}' is empty")
        return Conversation(text=content)
    else:
        raise BadRecord(
            f"its form is not known. Its fields: {present}. "
            "Name yours with --messages_field, --prompt_field and --completion_field, or --text_field"
        )
    read = [_message(turn, number) for number, turn in enumerate(turns, 1)]
    system = next(filter(None, map(record.get, _SYSTEMS)), None)
    if system and not any(message["role"] == "system" for message, _ in read):
        read.insert(0, _message({"role": "system", "content": system}, 0))
    if not any(message["role"] == "assistant" and trained for message, trained in read):
        raise BadRecord("it has no assistant turn to train on")
    tools = _listed(record["tools"], "'tools'") if record.get("tools") else None
    untrained = frozenset(number for number, (_, trained) in enumerate(read) if not trained)
    return Conversation([message for message, _ in read], tools or None, untrained)
