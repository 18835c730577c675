"""This module reads tools' schemas and tool calls, and pairs each result with its call.

Data sets keep schemas under many names, so a schema is recognised by its shape, wherever in a record it lies. Schemas
and calls both come out in the form that most templates expect: {"type": "function", "function": {"name": ...}}.
"""

import contextlib
import json
from typing import Any

from finetune.data.records.fields import is_empty, listed, lowered, normal_name, parsed, take
from finetune.data.records.record import BadRecord
from finetune.support.text import is_valid

_ARGUMENTS = ("arguments", "parameters", "args", "input", "params", "kwargs")
_WRAPPERS = ("function", "tool_spec", "function_declarations")
_MAX_DEPTH = 3  # Schemas are sought inside at most this many nested objects.
_NO_DESCRIPTION = "\0"  # This stands in for a missing description, and is not expected in any text.


def read_call(value: Any, extras: dict[str, Any]) -> dict[str, Any]:
    """Return a tool call in the usual form, and add the call's other fields to `extras`."""
    call = lowered(parsed(value, "a tool call"), "a tool call")
    if isinstance(call.get("function"), dict):
        call |= lowered(call.pop("function"), "a tool call's function")
    given = take(call, _ARGUMENTS)
    arguments = {} if is_empty(given) else parsed(given, "a tool call's arguments")
    name = take(call, ("name", "function"))
    call_id = take(call, ("call_id", "tool_use_id", "id"))
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise BadRecord("a tool call should have a name, and arguments that are a JSON object")
    if not is_valid(json.dumps([name, arguments], ensure_ascii=False, default=str)):
        raise BadRecord("a tool call is not valid Unicode. Save the file as UTF-8")

    others = {key: item for key, item in call.items() if key not in ("type", "index")}
    if given is None:
        stray = [key for key, item in others.items() if not is_empty(item)]
        if stray:
            raise BadRecord(f"a tool call has '{stray[0]}' and no 'arguments'. Rename it, or add \"arguments\": {{}}")
    extras |= others
    result = {"type": "function", "function": {"name": name, "arguments": arguments}}
    if not is_empty(call_id):
        result["id"] = str(call_id)
    return result


def order_of_results(calls: list[dict[str, Any]], results: list[dict[str, Any]], where: str) -> list[int]:
    """Return the results' indices in the order of their calls, which is how templates pair the two.

    A result is matched to a call by its id, or else by its name, or else by its position. `where` names the turn.
    """
    call_of_result: dict[int, int] = {}

    def assign(result_index: int, candidates: list[int]) -> None:
        """Give a result to the first candidate call that has none yet, or else to the last candidate."""
        unanswered = (index for index in candidates if index not in call_of_result.values())
        call_of_result[result_index] = next(unanswered, candidates[-1])

    ids = [call.get("id") for call in calls]
    names = [call["function"]["name"] for call in calls]
    for key, values in (("tool_call_id", ids), ("name", names)):
        for result_index, result in enumerate(results):
            given = result.get(key)
            if result_index in call_of_result or given is None or not any(values):
                continue
            candidates = [index for index, value in enumerate(values) if value == given]
            if candidates:
                assign(result_index, candidates)
            elif key == "tool_call_id":
                raise BadRecord(f"a result after {where} has the tool_call_id '{given}', and no call there has it")
    for result_index in range(len(results)):
        if result_index not in call_of_result:
            assign(result_index, list(range(len(calls))))

    answered = set(call_of_result.values())
    if len(answered) <= max(answered):  # Some call before the last answered one has no result.
        raise BadRecord(f"a call in {where} has no result, so a later call's would be read as its own. Add the result")
    return sorted(call_of_result, key=lambda index: (call_of_result[index], index))


def _function_schema(tool: dict[Any, Any], input_schema_key: str | None) -> dict[str, Any]:
    """Wrap a bare function's schema. Some APIs have its `parameters` under `input_schema_key`."""
    function = {key: item for key, item in tool.items() if key not in ("type", input_schema_key)}
    input_schema = tool.get(input_schema_key)
    if isinstance(input_schema, dict):
        function["parameters"] = input_schema.get("json", input_schema)
    elif input_schema is not None:
        function["parameters"] = input_schema
    return {"type": "function", "function": function}


def _schemas(value: Any) -> list[Any]:
    """Return the tools in any list, JSON text or wrapper. Functions get the usual form, and others stay as they are."""
    schemas = []
    for item in listed(value, "'tools'"):
        tool = parsed(item, "a tool")
        keys = {normal_name(key): key for key in tool} if isinstance(tool, dict) else {}
        wrapped = [tool[keys[name]] for name in _WRAPPERS if name in keys and isinstance(tool[keys[name]], dict | list)]
        if wrapped:
            schemas += _schemas(wrapped[0])
        elif "name" in keys and tool.get("type", "function") == "function":
            schemas.append(_function_schema(tool, keys.get("input_schema")))
        else:
            schemas.append(tool)
    return schemas


def _is_schema(tool: Any, called: set[str]) -> bool:
    """Return whether a value describes a function, and is not just some object that has a name."""
    function = tool.get("function", {}) if isinstance(tool, dict) else {}
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return False
    parameters = function.get("parameters")
    is_typed = isinstance(parameters, dict) and (parameters.get("type") == "object" or "properties" in parameters)
    return is_typed or ("description" in function and (parameters is not None or function["name"] in called))


def _candidate_schemas(value: Any, called: set[str]) -> list[Any]:
    """Read a field as if it held tools. It may also be an object that maps each tool's name to its schema."""
    if isinstance(value, dict) and called & set(value) and all(isinstance(item, dict) for item in value.values()):
        return _schemas([{"name": name, **schema} for name, schema in value.items()])
    return _schemas(value)


def _is_described_in(text: str, tool: Any, called: set[str]) -> bool:
    return _is_schema(tool, called) and tool["function"].get("description", _NO_DESCRIPTION) in text


def take_tools(fields: dict[str, Any], called: set[str], shown: str, depth: int = 0) -> list[Any]:
    """Remove and return the tools' schemas among a record's or a turn's fields.

    Args:
        called: The names of the tools that the chat calls.
        shown: The system text. A schema under an unusual name is not returned if this text has its description.
        depth: How many objects enclose `fields`.
    """
    tools: list[Any] = []
    for name, value in list(fields.items()):
        if name in ("tools", "functions") and depth == 0:
            del fields[name]
            if not is_empty(value):
                tools += _schemas(value)
            continue
        if not isinstance(value, dict | list) and not str(value).lstrip().startswith(("{", "[")):
            continue
        with contextlib.suppress(BadRecord):  # The field is some other text that only begins like JSON.
            value = parsed(value, name)
            candidates = _candidate_schemas(value, called)
            if any(_is_schema(tool, called) for tool in candidates):
                del fields[name]
                tools += [tool for tool in candidates if not _is_described_in(shown, tool, called)]
            elif isinstance(value, dict) and depth < _MAX_DEPTH:
                fields[name] = dict(value)  # The search removes fields, and must not change the caller's record.
                tools += take_tools(fields[name], called, shown, depth + 1)
    return tools
