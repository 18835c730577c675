"""A list of turns, in any of the usual spellings -> messages in one form, the one that chat templates mostly take."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from finetune.data.records.accounting import WEIGHTS, ignoring
from finetune.data.records.fields import COMPLETIONS, PROMPTS, as_number, is_empty, listed, lowered, normal_name, take
from finetune.data.records.record import BadRecord
from finetune.data.records.tools import order_of_results, read_call
from finetune.support.limits import text_size
from finetune.support.text import is_valid

ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(
        ("tool", "function", "function_response", "observation", "ipython", "tool_response", "tool_result"), "tool"
    ),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("function_call_output", "environment"), "tool"),
    "reasoning": "reasoning",
}
REASONINGS = ("reasoning_content", "thinking", "reasoning", "thought")
_CONTENTS = ("content", "value", "text", "parts")
_CALLS = ("tool_calls", "function_call", "function_calls", "tool_call")
_RESULTS, _CALL_IDS = (*_CONTENTS, "output", "response", "result"), ("tool_call_id", "tool_use_id", "call_id")


# The type of a part of a turn, or its only field -> what it is.
_PARTS = {
    **dict.fromkeys((*REASONINGS, "reasoning_text", "summary_text"), "reasoning"),
    **dict.fromkeys(("tool_use", "tool_call", "function_call"), "call"),
    **dict.fromkeys(("tool_result", "function_response"), "result"),
}
_TEXTS = ("text", "value", "content")
_ASKING = ("human", "user", "input", "query", *PROMPTS)  # the two halves of a turn that is stored as a pair
_ANSWERING = ("assistant", "gpt", "bot", *COMPLETIONS)
_SPELT_CALL = re.compile(r"\s*<tool_call>.*?</tool_call>", re.DOTALL)


@dataclass
class Turn:
    """`message` has role, content, and any of reasoning_content, tool_calls, tool_call_id and name."""

    message: dict[str, Any]
    trained: bool = True
    extras: dict[str, Any] = field(default_factory=dict)  # the fields that we do not know. A template may
    is_item: bool = False  # whether it may be one of several that make up a reply


def _text_of(part: Any, what: str) -> str:
    fields = {"text": part} if isinstance(part, str) else lowered(part, f"a part of {what}")
    kind = str(fields.get("type") or next(iter(fields), ""))
    text = take(fields, _TEXTS if "text" in kind else _TEXTS[:1])
    if not isinstance(text, str):
        raise BadRecord(f"{what} has a part of type '{kind}', which is not text. To go ahead without: {ignoring(kind)}")
    return text


def as_text(value: Any, what: str) -> str:
    if isinstance(value, list):
        if len(value) > 1 and all(isinstance(part, str) for part in value):
            raise BadRecord(f"{what} is a list of {len(value)} texts. Keep one, join them, or make each a record")
        value = "".join(_text_of(part, what) for part in value)
    if type(value) is int:
        value = str(value)
    if isinstance(value, bool | float):
        raise BadRecord(f"{what} should be text, but is {type(value).__name__}. Put it in quotes, spelt as you want it")
    if not isinstance(value, str):
        raise BadRecord(f"{what} should be text, but is {'missing' if value is None else type(value).__name__}")
    if not is_valid(value):
        raise BadRecord(f"{what} is not valid Unicode. Save the file as UTF-8")
    return value


def _result_text(value: Any, what: str, ignored: frozenset[str]) -> str:
    """A tool's result may be any JSON value, or parts."""
    parts = value if isinstance(value, list) and all(isinstance(p, dict) and 0 < len(p) < 4 for p in value) else []
    kinds = [str(part.get("type", next(iter(part)) if len(part) == 1 else "")) for part in parts]
    if parts and all(kinds) and any(re.search("text|image|^json$", kind) for kind in kinds):
        kept = [part for part, kind in zip(parts, kinds, strict=True) if kind not in ignored]
        return "".join(_result_text(p["json"], what, ignored) if "json" in p else as_text([p], what) for p in kept)
    return as_text(
        value
        if isinstance(value, str)
        else ""
        if value is None
        else json.dumps(value, ensure_ascii=False, default=str),
        what,
    )


def _thought(value: Any, what: str) -> str:
    """Reasoning, out of whatever objects it is wrapped in."""
    if isinstance(value, list):
        return "\n\n".join(filter(None, (_thought(item, what) for item in value)))
    if isinstance(value, dict):
        inner = take(lowered(value, what), (*REASONINGS, "reasoning_text", *_TEXTS, "summary"))
        return "" if inner is None else _thought(inner, what)
    return as_text(value, f"the reasoning of {what}")


def _sort_parts(content: Any, what: str, ignored: frozenset[str]) -> dict[str, list[Any]]:
    """Typed parts, as most APIs have them -> the text, reasoning, calls and tools' results."""
    found: dict[str, list[Any]] = {"text": [], "reasoning": [], "call": [], "result": []}
    for given in content:
        part = lowered(given, f"a part of {what}") if isinstance(given, dict) else {}
        name = str(
            part.get("type")
            or next((key for key, x in part.items() if key in _PARTS and isinstance(x, dict)), next(iter(part), ""))
        )
        kind = (
            "reasoning"
            if part.get("thought") is True
            else "text"
            if "text" in part and not part.get("type")
            else _PARTS.get(name, "text")
        )
        if name not in ignored:
            is_wrapped = kind in ("call", "result") and "name" not in part and part.keys() & {name, "value"}
            found[kind].append(take(part, (name, "value")) if is_wrapped else given)
    return found


def _fields_of_parts(parts: list[Any], role: str) -> dict[str, Any]:
    """What text parts hold beside their text, to be accounted for as the turn's. A question's weight says nothing."""
    found: dict[str, Any] = {}
    for part in parts:
        for name, value in lowered(part, "a part", ("type", *_TEXTS)).items() if isinstance(part, dict) else ():
            is_usual_weight = role != "assistant" or as_number(value) == 1
            if not (is_usual_weight if WEIGHTS.fullmatch(name) else value is False):
                found[name] = value
    return found


def _is_trained(turn: dict[str, Any], role: str, what: str) -> bool:
    """Take the turn's weights. Only all and nothing can be honoured."""
    trained = True
    if as_number(turn.get("masked")) in (0, 1):
        trained = not as_number(turn.pop("masked"))
    for name in [name for name in turn if WEIGHTS.fullmatch(name) and name != "mask"]:
        value = turn.pop(name)
        weight = 1 if is_empty(value) else as_number(value)
        if role == "assistant" and weight not in (0, 1):
            raise BadRecord(
                f"{what} has '{name}' {str(value)[:40]}, and only 0 and 1 can be honoured. To train it as 1: "
                f"{ignoring(name)}"
            )
        if role != "assistant" and value is True:
            raise BadRecord(f"{what} has '{name}' true, but only answers are trained. To go ahead: {ignoring(name)}")
        trained = trained and weight != 0
    return trained


def _read_result(turn: dict[str, Any], what: str, ignored: frozenset[str]) -> Turn:
    content = take(turn, _RESULTS)
    message = {"role": "tool", "content": _result_text(content, f"the content of {what}", ignored)}
    links = {"tool_call_id": take(turn, _CALL_IDS), "name": take(turn, ("name", "tool_name"))}
    if content is None and (stray := [name for name, item in turn.items() if text_size(item)]):
        raise BadRecord(f"{what} has '{stray[0]}' and no 'content'. Rename it, or add \"content\": \"\"")
    return Turn(
        message | {key: as_text(x, f"the {key} of {what}") for key, x in links.items() if not is_empty(x)}, True, turn
    )


def _read_message(turn: dict[str, Any], role: str, what: str, ignored: frozenset[str]) -> list[Turn]:
    """A turn that may have text, reasoning and calls. Any results among its parts come before it."""
    content = take(turn, _CONTENTS)
    content = take(turn, ("refusal",)) if is_empty(content) and role == "assistant" and "refusal" in turn else content
    parts = _sort_parts(content if isinstance(content, list) else [], what, ignored)
    turn |= _fields_of_parts(parts["text"], role)
    calls, thoughts = parts["call"], parts["reasoning"]
    calls += [
        call
        for name in _CALLS
        if not is_empty(more := turn.pop(name, None))
        for call in listed(more, f"the calls of {what}")
    ]
    thoughts += [turn.pop(name) for name in REASONINGS if name in turn and role == "assistant"]
    if role != "assistant" and (calls or thoughts):
        raise BadRecord(f"{what} has a tool call or reasoning, but its role is {role}. Make it the assistant's")
    text = as_text(
        parts["text"] if isinstance(content, list) else "" if content is None and (calls or thoughts) else content,
        f"the content of {what}",
    )

    # What stands in two fields counts once.
    reasons = dict.fromkeys(thought for thought in (_thought(x, what) for x in thoughts) if thought.strip())
    opening = re.sub(r"^\s*(<think>\s*)?", "", text)
    new = [x for x in reasons if x.strip() not in (text if len(x) > 20 else opening[: len(x.strip())])]
    read = [read_call(call, turn) for call in calls]
    read = [call for n, call in enumerate(read) if "id" not in call or call not in read[:n]]
    text = _SPELT_CALL.sub("", text) if read and len(_SPELT_CALL.findall(text)) == len(read) else text
    message: dict[str, Any] = {"role": role, "content": text}
    message |= {"reasoning_content": "\n\n".join(new)} if new and "reasoning" not in ignored else {}
    message |= {"tool_calls": read} if read else {}
    results = [
        _read_result(lowered(x, f"a result in {what}", ("type", *ignored)), f"a result in {what}", ignored)
        for x in parts["result"]
    ]
    return results if results and not text.strip() and not read else [*results, Turn(message, True, turn)]


def _read_turn(value: Any, what: str, ignored: frozenset[str]) -> list[Turn]:
    if isinstance(value, list) and len(value) == 2 and not any(isinstance(half, dict | list) for half in value):
        value = dict(zip(("user", "assistant"), value, strict=True))
    turn = lowered(value, what, ignored - {"reasoning"})
    kind = turn.pop("type", None)
    if (
        not (given := take(turn, ("role", "from", "speaker")) or kind)
        and turn.keys() & _ASKING
        and turn.keys() & _ANSWERING
    ):
        halves = {"system": turn.pop("system", ""), "user": take(turn, _ASKING), "assistant": take(turn, _ANSWERING)}
        spelt = [{"role": role, "content": x} | (turn if role == "assistant" else {}) for role, x in halves.items()]
        return [each for half in spelt[not halves["system"] :] for each in _read_turn(half, what, ignored)]
    if not (role := ROLES.get(normal_name(given))):
        problem = f"the role {given!r}" if given else f"no role, only {', '.join(turn) or 'empty fields'}"
        raise BadRecord(f"{what} has {problem}. Use system, user, assistant or tool")
    trained = _is_trained(turn, "assistant" if role in ("call", "reasoning") else role, what)
    if role == "call":
        content = take(turn, _CONTENTS)
        turn = {"tool_calls": [turn]} if content is None else turn | {"tool_calls": content}
    elif role == "reasoning":
        turn = {"reasoning_content": [take(turn, (*_CONTENTS, "summary")) or ""]}
    spoken = "assistant" if role in ("call", "reasoning") else role
    turns = [_read_result(turn, what, ignored)] if role == "tool" else _read_message(turn, spoken, what, ignored)
    turns[-1].trained, turns[-1].is_item = trained, kind == "message" or role in ("call", "reasoning")
    return turns


def _is_one_reply(first: Turn, second: Turn, results_follow: bool) -> bool:
    """Some formats give reasoning, text and each call an entry of its own, but the model writes them in one turn."""
    a, b = first.message, second.message
    if not a["role"] == b["role"] == "assistant" or first.trained != second.trained:
        return False
    if "tool_calls" in a:
        return results_follow or not b["content"].strip()
    return not (a["content"].strip() and b["content"].strip()) or (first.is_item and second.is_item)


def _joined(turns: list[Turn]) -> list[Turn]:
    joined: list[Turn] = []
    for number, turn in enumerate(turns):
        later = (turns[n].message["role"] for n in range(number, len(turns)))
        if not joined or not _is_one_reply(
            joined[-1], turn, next((x for x in later if x != "assistant"), "") == "tool"
        ):
            joined.append(turn)
            continue
        reply, more = joined[-1].message, turn.message
        for key in {"content", "reasoning_content"} & more.keys():
            reply[key] = "\n\n".join(filter(None, (reply.get(key), more[key])))
        if "tool_calls" in more:
            reply["tool_calls"] = reply.get("tool_calls", []) + more["tool_calls"]
        joined[-1].extras |= turn.extras
    return joined


def read_turns(values: list[Any], ignored: frozenset[str], context: int = 0) -> list[Turn]:
    """The first `context` values are not trained."""
    read = [(n, turn) for n, value in enumerate(values, 1) for turn in _read_turn(value, f"turn {n}", ignored)]
    for number, turn in read:
        turn.trained &= number > context
    turns = _joined([turn for _, turn in read])
    for start, turn in enumerate(turns, 1):
        message, stop = turn.message, start
        if calls := message.get("tool_calls"):
            while stop < len(turns) and turns[stop].message["role"] == "tool":
                stop += 1
            if results := turns[start:stop]:
                turns[start:stop] = [
                    results[n] for n in order_of_results(calls, [x.message for x in results], f"turn {start}")
                ]
            message["content"] = "" if "text_beside_calls" in ignored else message["content"]
        elif message["role"] in ("user", "assistant") and not message["content"].strip():
            raise BadRecord(f"turn {start} is an empty {'question' if message['role'] == 'user' else 'answer'}")
        if "calls" in ignored and message.pop("tool_calls", None) and not message["content"].strip():
            message["role"] = "calls"
    return [turn for turn in turns if turn.message["role"] not in ignored & {"system", "tool", "calls"}]
