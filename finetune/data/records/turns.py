"""A list of turns, in any of the usual spellings -> messages in one form, the one that chat templates mostly take."""

import json
from dataclasses import dataclass, field
from typing import Any

from finetune.data.records.accounting import WEIGHTS, ignoring
from finetune.data.records.fields import as_number, is_empty, listed, lowered, normal_name, parsed
from finetune.data.records.record import BadRecord
from finetune.limits import text_size
from finetune.text import is_valid

ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(
        ("tool", "function", "function_response", "observation", "ipython", "tool_response", "tool_result"), "tool"
    ),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("function_call_output", "environment"), "tool"),
}
REASONINGS = ("reasoning_content", "thinking", "reasoning", "thought")
_CONTENTS = ("content", "value", "text", "parts")
_CALLS = ("tool_calls", "function_call", "function_calls", "tool_call")
_ARGUMENTS = ("arguments", "parameters", "args", "input", "params", "kwargs")
_RESULTS, _CALL_IDS = (*_CONTENTS, "output", "response", "result"), ("tool_call_id", "tool_use_id", "call_id")


@dataclass
class Turn:
    """`message` has role, content, and any of reasoning_content, tool_calls, tool_call_id and name."""

    message: dict[str, Any]
    trained: bool = True
    extras: dict[str, Any] = field(default_factory=dict)  # the fields that we do not know. A template may


def _take(source: dict[str, Any], names: tuple[str, ...]) -> Any:
    """Remove and return the first of these fields that is filled, or else is present."""
    present = [name for name in names if name in source]
    return source.pop(next((name for name in present if not is_empty(source[name])), present[0])) if present else None


def as_text(value: Any, what: str) -> str:
    if isinstance(value, list):
        if len(value) > 1 and all(isinstance(part, str) for part in value):
            raise BadRecord(f"{what} is a list of {len(value)} texts. Keep one, join them, or make each a record")
        parts = [{"text": part} if isinstance(part, str) else lowered(part, f"a part of {what}") for part in value]
        texts = [part.get("text", part.get("value") if part.get("type") == "text" else None) for part in parts]
        for part in (part for part, text in zip(parts, texts, strict=True) if not isinstance(text, str)):
            kind = part.get("type") or next(iter(part), "")
            raise BadRecord(f"{what} has a part of type '{kind}', and only text can be trained on")
        value = "".join(map(str, texts))
    if type(value) is int:
        value = str(value)
    if isinstance(value, bool | float):
        raise BadRecord(f"{what} should be text, but is {type(value).__name__}. Put it in quotes, spelt as you want it")
    if not isinstance(value, str):
        raise BadRecord(f"{what} should be text, but is {'missing' if value is None else type(value).__name__}")
    if not is_valid(value):
        raise BadRecord(f"{what} is not valid Unicode. Save the file as UTF-8")
    return value


def _result_text(value: Any, what: str) -> str:
    """A tool's result may be any JSON value."""
    is_parts = (
        isinstance(value, list) and value and all(isinstance(p, dict) and "type" in p and len(p) < 4 for p in value)
    )
    is_content = is_parts and any("text" in str(p["type"]) or "image" in str(p["type"]) for p in value)
    if isinstance(value, str) or is_content:
        return as_text(value, what)
    return "" if value is None else as_text(json.dumps(value, ensure_ascii=False, default=str), what)


def _call(value: Any, extras: dict[str, Any]) -> dict[str, Any]:
    call = lowered(parsed(value, "a tool call"), "a tool call")
    if isinstance(call.get("function"), dict):
        call |= lowered(call.pop("function"), "a tool call's function")
    given = _take(call, _ARGUMENTS)
    arguments = {} if is_empty(given) else parsed(given, "a tool call's arguments")
    if not isinstance(arguments, dict) or not is_valid(json.dumps(arguments, ensure_ascii=False, default=str)):
        raise BadRecord("a tool call's arguments should be a JSON object of valid Unicode")
    name, call_id = as_text(_take(call, ("name", "function")), "a tool call's name"), _take(call, ("call_id", "id"))
    others = {key: item for key, item in call.items() if key not in ("type", "index")}
    if given is None and (stray := [key for key, item in others.items() if not is_empty(item)]):
        raise BadRecord(f"a tool call has '{stray[0]}' and no 'arguments'. Rename it, or add \"arguments\": {{}}")
    extras |= others
    result = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return result if is_empty(call_id) else result | {"id": str(call_id)}


def _sort_parts(content: Any, what: str) -> tuple[Any, list[str], list[Any], list[dict[str, Any]]]:
    """Typed parts, as Anthropic's and Google's APIs have them -> the text, reasoning, calls and tools' results."""
    if not isinstance(content, list):
        return content, [], [], []
    texts, thoughts, calls, results = [], [], [], []
    for given in content:
        part = lowered(given, f"a part of {what}") if isinstance(given, dict) else {}
        kind, call = part.get("type"), part.get("functioncall") or part.get("function_call")
        if kind in ("thinking", "reasoning") or part.get("thought") is True:
            thoughts.append(
                as_text(_take(part, ("thinking", "reasoning", "text", "value")), f"the reasoning of {what}")
            )
        elif call or kind in ("tool_use", "tool_call"):
            calls.append(call or part)
        elif result := part.get("functionresponse") or part.get("function_response"):
            results.append({"role": "tool", **lowered(result, f"a result in {what}")})
        elif kind == "tool_result":
            results.append({**part, "role": "tool"})
        elif calls and not is_empty(part.get("text") if part else given):
            raise BadRecord(f"{what} has text after a tool call, and templates put it before. Move it to a later turn")
        else:
            texts.append(given)
    return texts, thoughts, calls, results


def _fields_of_parts(content: Any, role: str) -> dict[str, Any]:
    """What text parts hold beside their text, to be accounted for as the turn's. A question's weight says nothing."""
    found: dict[str, Any] = {}
    for part in content if isinstance(content, list) else ():
        for name, value in lowered(part, "a part").items() if isinstance(part, dict) else ():
            is_usual_weight = role != "assistant" or as_number(value) == 1
            says_nothing = is_usual_weight if WEIGHTS.fullmatch(name) else value is False
            if name not in ("type", "text", "value") and not says_nothing:
                found[name] = value
    return found


def _is_trained(turn: dict[str, Any], role: str, what: str, ignored: frozenset[str]) -> bool:
    """Take the turn's weights. Only all and nothing can be honoured."""
    trained = True
    if "masked" not in ignored and as_number(turn.get("masked")) in (0, 1):
        trained = not as_number(turn.pop("masked"))
    for name in [name for name in turn if WEIGHTS.fullmatch(name) and name not in ignored and name != "mask"]:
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


def _read_turn(value: Any, what: str, ignored: frozenset[str]) -> list[Turn]:
    turn = lowered(value, what)
    given = _take(turn, ("role", "from", "speaker")) or turn.get("type")
    role = ROLES.get(normal_name(given))
    if not role:
        raise BadRecord(f"{what} has the role {given!r}. Use system, user, assistant or tool")
    turn.pop("type", None)
    trained = _is_trained(turn, "assistant" if role == "call" else role, what, ignored)
    content = _take(turn, _RESULTS if role == "tool" else _CONTENTS)
    if role == "tool":
        message = {"role": role, "content": _result_text(content, f"the content of {what}")}
        links = {"tool_call_id": _take(turn, _CALL_IDS), "name": turn.pop("name", None)}
        if content is None and (stray := [name for name, item in turn.items() if text_size(item)]):
            raise BadRecord(f"{what} has '{stray[0]}' and no 'content'. Rename it, or add \"content\": \"\"")
        return [
            Turn(
                message | {key: as_text(x, f"the {key} of {what}") for key, x in links.items() if not is_empty(x)},
                trained,
                turn,
            )
        ]
    thoughts: list[str] = []
    results: list[dict[str, Any]] = []
    if role == "call":
        calls = listed(turn if content is None else content, f"the tool calls of {what}")
        role, content = "assistant", ""
        turn = {} if calls == [turn] else turn
    else:
        content, thoughts, calls, results = _sort_parts(content, what)
        turn |= _fields_of_parts(content, role)
    if role == "assistant":
        calls += [] if is_empty(more := _take(turn, _CALLS)) else listed(more, f"the tool calls of {what}")
        thoughts += [] if is_empty(more := _take(turn, REASONINGS)) else [as_text(more, f"the reasoning of {what}")]
        content = _take(turn, ("refusal",)) if is_empty(content) and "refusal" in turn else content
    elif calls or thoughts or any(not is_empty(turn.get(name)) for name in _CALLS):
        raise BadRecord(f"{what} has a tool call or reasoning, but its role is {role}. Make it the assistant's")
    own: dict[str, Any] = {
        "role": role,
        "content": as_text(content or "" if calls or results else content, f"the content of {what}"),
    }
    own |= {"reasoning_content": "\n\n".join(thoughts)} if thoughts else {}
    own |= {"tool_calls": [_call(call, turn) for call in calls]} if calls else {}
    before = [part for result in results for part in _read_turn(result, f"a result in {what}", ignored)]
    if role != "system" and not calls and not own["content"].strip():
        if before:
            return before
        raise BadRecord(f"{what} is an empty {'question' if role == 'user' else 'answer'}")
    return [*before, Turn(own, trained, turn)]


def read_turns(values: list[Any], ignored: frozenset[str]) -> list[Turn]:
    turns: list[Turn] = []
    for number, value in enumerate(values, 1):
        for turn in _read_turn(value, f"turn {number}", ignored):
            last = turns[-1] if turns else None
            only_calls = turn.message.keys() == {"role", "content", "tool_calls"} and not turn.message["content"]
            if last and only_calls and last.message["role"] == "assistant" and last.trained == turn.trained:
                # Some formats give each call an entry of its own, but the model makes them in one turn.
                last.message["tool_calls"] = [*last.message.get("tool_calls", []), *turn.message["tool_calls"]]
                last.extras |= turn.extras
            else:
                turns.append(turn)
    return turns


def read_tools(value: Any) -> list[Any]:
    """Tool schemas, each function's in the wrapper that most templates expect."""
    tools = []
    for tool in (parsed(item, "a tool") for item in listed(value, "'tools'")):
        declared = isinstance(tool, dict) and (tool.get("function_declarations") or tool.get("functionDeclarations"))
        for one in declared or [tool]:
            if isinstance(one, dict) and "name" in one and one.get("type", "function") == "function":
                schema = {"parameters" if key == "input_schema" else key: x for key, x in one.items() if key != "type"}
                one = {"type": "function", "function": schema}
            tools.append(one)
    return tools
