"""This module reads a list of turns in any of the usual spellings, into the one form that most chat templates take.

`read_turns` has three steps. It reads each entry by itself, whatever its roles and fields are called. It joins the
entries that make up one reply, since some formats list reasoning, text and calls apart. Then it puts tools' results in
the order of their calls.

Each reader removes the fields that it knows from a turn. The fields that are left become the turn's `extras`. The
parameter `what` says how an error message refers to the value, and `ignored` has the names given to --ignore.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from finetune.data.records.accounting import WEIGHTS, ignoring
from finetune.data.records.fields import COMPLETIONS, PROMPTS, as_number, is_empty, listed, lowered, normal_name, take
from finetune.data.records.record import BadRecord, EmptyAnswer
from finetune.data.records.tools import order_of_results, read_call
from finetune.support.limits import text_size
from finetune.support.text import is_valid

# This gives the meaning of each spelling of a role. A "call" or "reasoning" becomes part of an assistant turn.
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
_RESULTS = (*_CONTENTS, "output", "response", "result")
_CALL_IDS = ("tool_call_id", "tool_use_id", "call_id")

# This says what a part of a turn is, by the part's type or by its only field.
_PARTS = {
    **dict.fromkeys((*REASONINGS, "reasoning_text", "summary_text"), "reasoning"),
    **dict.fromkeys(("tool_use", "tool_call", "function_call"), "call"),
    **dict.fromkeys(("tool_result", "function_response"), "result"),
}
_TEXTS = ("text", "value", "content")
# An entry may hold both a question and its answer, under these names.
_ASKING = ("human", "user", "input", "query", *PROMPTS)
_ANSWERING = ("assistant", "gpt", "bot", *COMPLETIONS)
_SPELT_CALL = re.compile(r"\s*<tool_call>.*?</tool_call>", re.DOTALL)
_SHORT_THOUGHT = 20  # Reasoning of at most this many characters may occur in an answer by chance.
_MOST_FIELDS_OF_A_PART = 3  # An object with more fields in a tool's result is data, and not a typed part.


Part = tuple[dict[str, Any], bool]


@dataclass
class Turn:
    """One turn of a chat.

    Attributes:
        message: It has `role` and `content`, and any of `reasoning_content`, `tool_calls`, `tool_call_id` and `name`.
        trained: False if the turn is only context.
        extras: The fields that we do not know. A template may know them.
        is_item: True if the turn may be one of several entries that make up a reply.
        parts: Set if only some of the turn is trained. It has the message as it stood after each of the entries that
            make it up, and whether that entry is trained.
    """

    message: dict[str, Any]
    trained: bool = True
    extras: dict[str, Any] = field(default_factory=dict)
    is_item: bool = False
    parts: list[Part] = field(default_factory=list)


def _text_of(part: Any, what: str) -> str:
    """Return the text of one part of a turn's content, and refuse a part such as an image."""
    fields = {"text": part} if isinstance(part, str) else lowered(part, f"a part of {what}")
    kind = str(fields.get("type") or next(iter(fields), ""))
    text = take(fields, _TEXTS if "text" in kind else ("text",))
    if not isinstance(text, str):
        raise BadRecord(f"{what} has a part of type '{kind}', which is not text. To go ahead without: {ignoring(kind)}")
    return text


def as_text(value: Any, what: str) -> str:
    """Return a text, a whole number or a list of text parts as one text. Refuse anything else."""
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


def _types_of_result_parts(value: Any) -> list[str]:
    """Return each part's type if a tool's result is a list of typed parts. Return [] if it is any other value."""
    if not isinstance(value, list):
        return []
    if not all(isinstance(part, dict) and 0 < len(part) <= _MOST_FIELDS_OF_A_PART for part in value):
        return []
    kinds = []
    for part in value:
        only_field = next(iter(part)) if len(part) == 1 else ""
        kinds.append(str(part.get("type", only_field)))
    are_parts = all(kinds) and any(re.search("text|image|^json$", kind) for kind in kinds)
    return kinds if are_parts else []


def _result_text(value: Any, what: str, ignored: frozenset[str]) -> str:
    """Return a tool's result as text. The result may be any JSON value, or a list of typed parts."""
    if kinds := _types_of_result_parts(value):
        texts = []
        for part, kind in zip(value, kinds, strict=True):
            if kind not in ignored:
                texts.append(_result_text(part["json"], what, ignored) if "json" in part else as_text([part], what))
        return "".join(texts)
    if value is None:
        value = ""
    elif not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return as_text(value, what)


def _thought(value: Any, what: str) -> str:
    """Return the text of some reasoning, out of whatever lists and objects it is wrapped in."""
    if isinstance(value, list):
        thoughts = [_thought(item, what) for item in value]
        return "\n\n".join(filter(None, thoughts))
    if isinstance(value, dict):
        inner = take(lowered(value, what), (*REASONINGS, "reasoning_text", *_TEXTS, "summary"))
        return "" if inner is None else _thought(inner, what)
    return as_text(value, f"the reasoning of {what}")


def _type_of_part(part: dict[str, Any]) -> str:
    """Return a part's `type`. A part without one goes by the known field that wraps it, or else by its first field."""
    if part.get("type"):
        return str(part["type"])
    for key, item in part.items():
        if key in _PARTS and isinstance(item, dict):
            return key
    return next(iter(part), "")


def _sort_parts(content: Any, what: str, ignored: frozenset[str]) -> dict[str, list[Any]]:
    """Sort a list of typed parts, as most APIs have them, into text, reasoning, calls and tools' results."""
    by_kind: dict[str, list[Any]] = {"text": [], "reasoning": [], "call": [], "result": []}
    for given in content:
        part = lowered(given, f"a part of {what}") if isinstance(given, dict) else {}
        name = _type_of_part(part)
        if name in ignored:
            continue
        if part.get("thought") is True:
            kind = "reasoning"
        elif "text" in part and not part.get("type"):
            kind = "text"
        else:
            kind = _PARTS.get(name, "text")
        is_wrapped = kind in ("call", "result") and "name" not in part and part.keys() & {name, "value"}
        by_kind[kind].append(take(part, (name, "value")) if is_wrapped else given)
    return by_kind


def _fields_of_parts(parts: list[Any], role: str) -> dict[str, Any]:
    """Return what text parts hold beside their text, so that it can be accounted for with the turn's fields."""
    fields: dict[str, Any] = {}
    for part in parts:
        if not isinstance(part, dict):
            continue
        for name, value in lowered(part, "a part", without=("type", *_TEXTS)).items():
            # A weight says nothing if it is 1 or belongs to a question. Nor does any other field that is false.
            is_usual_weight = role != "assistant" or as_number(value) == 1
            says_nothing = is_usual_weight if WEIGHTS.fullmatch(name) else value is False
            if not says_nothing:
                fields[name] = value
    return fields


def _take_weights(turn: dict[str, Any], role: str, what: str) -> bool:
    """Remove a turn's weights, and return whether the turn is trained. Only the weights 0 and 1 can be honoured."""
    trained = True
    if as_number(turn.get("masked")) in (0, 1):
        trained = not as_number(turn.pop("masked"))
    weight_names = [name for name in turn if WEIGHTS.fullmatch(name) and name != "mask"]
    for name in weight_names:
        value = turn.pop(name)
        weight = 1 if is_empty(value) else as_number(value)
        if role == "assistant" and weight not in (0, 1):
            raise BadRecord(
                f"{what} has '{name}' {str(value)[:40]}, and only 0 and 1 can be honoured. To train it as 1: "
                f"{ignoring(name)}"
            )
        if role != "assistant" and value is True:
            raise BadRecord(f"{what} has '{name}' true, but only answers are trained. To go ahead: {ignoring(name)}")
        if weight == 0:
            trained = False
    return trained


def _read_result(turn: dict[str, Any], what: str, ignored: frozenset[str]) -> Turn:
    """Read a tool's result, with the id and the name that link it to its call."""
    content = take(turn, _RESULTS)
    message = {"role": "tool", "content": _result_text(content, f"the content of {what}", ignored)}
    links = {"tool_call_id": take(turn, _CALL_IDS), "name": take(turn, ("name", "tool_name"))}
    if content is None:
        stray = [name for name, item in turn.items() if text_size(item)]
        if stray:
            raise BadRecord(f"{what} has '{stray[0]}' and no 'content'. Rename it, or add \"content\": \"\"")
    for key, link in links.items():
        if not is_empty(link):
            message[key] = as_text(link, f"the {key} of {what}")
    return Turn(message, extras=turn)


def _take_calls(turn: dict[str, Any], what: str) -> list[Any]:
    calls = []
    for name in _CALLS:
        value = turn.pop(name, None)
        if not is_empty(value):
            calls += listed(value, f"the calls of {what}")
    return calls


def _new_reasoning(thoughts: list[Any], text: str, what: str) -> str:
    """Join a turn's reasoning. What stands in two fields, or also in the turn's text, counts once."""
    opening = re.sub(r"^\s*(<think>\s*)?", "", text)
    new = []
    for thought in dict.fromkeys(_thought(value, what) for value in thoughts):
        core = thought.strip()
        is_in_text = core in text if len(thought) > _SHORT_THOUGHT else opening.startswith(core)
        if core and not is_in_text:
            new.append(thought)
    return "\n\n".join(new)


def _distinct_calls(values: list[Any], extras: dict[str, Any]) -> list[dict[str, Any]]:
    """Read a turn's calls. A call with an id counts once, even if it stands in two fields."""
    calls = [read_call(value, extras) for value in values]
    return [call for index, call in enumerate(calls) if "id" not in call or call not in calls[:index]]


def _read_message(turn: dict[str, Any], role: str, what: str, ignored: frozenset[str]) -> list[Turn]:
    """Read a turn that may have text, reasoning and calls. Any results among its parts become turns before it."""
    content = take(turn, _CONTENTS)
    if is_empty(content) and role == "assistant" and "refusal" in turn:
        content = turn.pop("refusal")
    parts = _sort_parts(content if isinstance(content, list) else [], what, ignored)
    turn |= _fields_of_parts(parts["text"], role)
    given_calls = parts["call"] + _take_calls(turn, what)
    thoughts = parts["reasoning"]
    if role == "assistant":
        thoughts += [turn.pop(name) for name in REASONINGS if name in turn]
    elif given_calls or thoughts:
        raise BadRecord(f"{what} has a tool call or reasoning, but its role is {role}. Make it the assistant's")
    if isinstance(content, list):
        content = parts["text"]
    elif content is None and (given_calls or thoughts):
        content = ""
    text = as_text(content, f"the content of {what}")

    reasoning = _new_reasoning(thoughts, text, what)
    calls = _distinct_calls(given_calls, turn)
    if calls and len(_SPELT_CALL.findall(text)) == len(calls):  # The text spells out the same calls again.
        text = _SPELT_CALL.sub("", text)
    message: dict[str, Any] = {"role": role, "content": text}
    if reasoning and "reasoning" not in ignored:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls

    results = []
    for part in parts["result"]:
        where = f"a result in {what}"
        results.append(_read_result(lowered(part, where, without=("type", *ignored)), where, ignored))
    if results and not text.strip() and not calls:  # The turn was only a container for results.
        return results
    return [*results, Turn(message, extras=turn)]


def _read_exchange(entry: dict[str, Any], what: str, ignored: frozenset[str]) -> list[Turn]:
    """Read an entry that holds a question and its answer, and perhaps a system text. The answer gets the rest."""
    system = entry.pop("system", "")
    question = take(entry, _ASKING)
    answer = take(entry, _ANSWERING)
    values = [{"role": "system", "content": system}] if system else []
    values.append({"role": "user", "content": question})
    values.append({"role": "assistant", "content": answer} | entry)
    return [turn for value in values for turn in _read_turn(value, what, ignored)]


def _read_turn(value: Any, what: str, ignored: frozenset[str]) -> list[Turn]:
    """Read one entry of a chat, which may hold several turns."""
    if isinstance(value, list) and len(value) == 2 and not any(isinstance(half, dict | list) for half in value):
        value = {"user": value[0], "assistant": value[1]}
    turn = lowered(value, what, without=ignored - {"reasoning"})
    kind = turn.pop("type", None)
    given_role = take(turn, ("role", "from", "speaker")) or kind
    if not given_role and turn.keys() & _ASKING and turn.keys() & _ANSWERING:
        return _read_exchange(turn, what, ignored)
    role = ROLES.get(normal_name(given_role))
    if not role:
        problem = f"the role {given_role!r}" if given_role else f"no role, only {', '.join(turn) or 'empty fields'}"
        raise BadRecord(f"{what} has {problem}. Use system, user, assistant or tool")

    is_part_of_reply = role in ("call", "reasoning")
    speaker = "assistant" if is_part_of_reply else role
    trained = _take_weights(turn, speaker, what)
    if role == "call":
        content = take(turn, _CONTENTS)
        # An entry without content is itself the call.
        turn = {"tool_calls": [turn]} if content is None else turn | {"tool_calls": content}
    elif role == "reasoning":
        turn = {"reasoning_content": [take(turn, (*_CONTENTS, "summary")) or ""]}
    turns = [_read_result(turn, what, ignored)] if role == "tool" else _read_message(turn, speaker, what, ignored)
    turns[-1].trained = trained
    turns[-1].is_item = kind == "message" or is_part_of_reply
    return turns


def _is_one_reply(first: Turn, second: Turn, results_follow: bool) -> bool:
    """Return whether the model writes two neighbouring entries as one turn.

    Some formats have a separate entry for the reasoning, for the text and for each call.
    """
    if first.message["role"] != "assistant" or second.message["role"] != "assistant":
        return False
    second_has_text = second.message["content"].strip()
    if "tool_calls" in first.message:
        return results_follow or not second_has_text
    both_have_text = first.message["content"].strip() and second_has_text
    return not both_have_text or (first.is_item and second.is_item)


def _results_follow(turns: list[Turn], start: int) -> bool:
    """Return whether the first turn from `start` on that is not the assistant's is a tool's result."""
    for index in range(start, len(turns)):
        role = turns[index].message["role"]
        if role != "assistant":
            return role == "tool"
    return False


def _extend_reply(reply: Turn, more: Turn, separator: str = "\n\n") -> None:
    """Add a later entry to a reply. The reply is trained if any of its entries is."""
    if not reply.parts and reply.trained != more.trained:
        reply.parts.append((dict(reply.message), reply.trained))
    for key in ("content", "reasoning_content"):
        if key in more.message:
            texts = (reply.message.get(key), more.message[key])
            reply.message[key] = separator.join(filter(None, texts))
    if "tool_calls" in more.message:
        reply.message["tool_calls"] = reply.message.get("tool_calls", []) + more.message["tool_calls"]
    reply.extras |= more.extras
    reply.trained |= more.trained
    if reply.parts:
        reply.parts.append((dict(reply.message), more.trained))


def _joined(turns: list[Turn], prompt_turns: int) -> list[Turn]:
    """Merge the entries that make up one reply. The prompt, which is the first turns, may end in that reply's start."""
    joined: list[Turn] = []
    for index, turn in enumerate(turns):
        is_continued = index == prompt_turns > 0 and joined[-1].message["role"] == turn.message["role"] == "assistant"
        if is_continued and "tool_calls" not in joined[-1].message:
            _extend_reply(joined[-1], turn, separator="")
        elif joined and _is_one_reply(joined[-1], turn, _results_follow(turns, index)):
            _extend_reply(joined[-1], turn)
        else:
            joined.append(turn)
    return joined


def _order_results(turns: list[Turn], caller: int) -> None:
    """Sort the results that follow the turn at index `caller` into the order of that turn's calls, in place."""
    start = caller + 1
    stop = start
    while stop < len(turns) and turns[stop].message["role"] == "tool":
        stop += 1
    results = turns[start:stop]
    if results:
        calls = turns[caller].message["tool_calls"]
        order = order_of_results(calls, [result.message for result in results], f"turn {caller + 1}")
        turns[start:stop] = [results[index] for index in order]


def gist_of(value: Any, ignored: frozenset[str]) -> list[tuple[str, str, str]]:
    """Return who speaks in one entry, what they say and what they call, in a form that no spelling changes."""
    messages = [turn.message for turn in _read_turn(value, "a turn", ignored)]
    return [
        (each["role"], " ".join(each["content"].split()), str([x["function"] for x in each.get("tool_calls", ())]))
        for each in messages
    ]


def read_turns(values: list[Any], ignored: frozenset[str], context: int = 0, may_be_empty: bool = False) -> list[Turn]:
    """Read a chat's entries into turns.

    Args:
        context: This many entries, from the first, are the prompt and are not trained.
        may_be_empty: If True, an answer may be empty.
    """
    turns: list[Turn] = []
    prompt_turns = 0
    for number, value in enumerate(values, 1):
        for turn in _read_turn(value, f"turn {number}", ignored):
            if number <= context:
                turn.trained = False
                prompt_turns += 1
            turns.append(turn)
    turns = _joined(turns, prompt_turns)

    for index, turn in enumerate(turns):
        message = turn.message
        if message.get("tool_calls"):
            _order_results(turns, index)
            if "text_beside_calls" in ignored:
                message["content"] = ""
        elif message["role"] == "user" and not message["content"].strip():
            raise BadRecord(f"turn {index + 1} is an empty question")
        elif message["role"] == "assistant" and not message["content"].strip() and not may_be_empty:
            raise EmptyAnswer(f"turn {index + 1} is an empty answer")
        if "calls" in ignored:
            removed_calls = message.pop("tool_calls", None)
            if removed_calls and not message["content"].strip():
                message["role"] = "calls"  # Nothing is left of the turn, so it is dropped below.
    dropped_roles = ignored & {"system", "tool", "calls"}
    return [turn for turn in turns if turn.message["role"] not in dropped_roles]
