"""Tools' schemas, known by their shape wherever they lie; and calls, with the results that belong to them."""

import contextlib
import json
from typing import Any

from finetune.data.records.fields import is_empty, listed, lowered, normal_name, parsed, take
from finetune.data.records.record import BadRecord
from finetune.support.text import is_valid

_ARGUMENTS = ("arguments", "parameters", "args", "input", "params", "kwargs")
_WRAPPERS = ("function", "tool_spec", "function_declarations")


def read_call(value: Any, extras: dict[str, Any]) -> dict[str, Any]:
    """Its other fields are added to `extras`."""
    call = lowered(parsed(value, "a tool call"), "a tool call")
    if isinstance(call.get("function"), dict):
        call |= lowered(call.pop("function"), "a tool call's function")
    given = take(call, _ARGUMENTS)
    arguments = {} if is_empty(given) else parsed(given, "a tool call's arguments")
    name, call_id = take(call, ("name", "function")), take(call, ("call_id", "tool_use_id", "id"))
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise BadRecord("a tool call should have a name, and arguments that are a JSON object")
    if not is_valid(json.dumps([name, arguments], ensure_ascii=False, default=str)):
        raise BadRecord("a tool call is not valid Unicode. Save the file as UTF-8")
    others = {key: item for key, item in call.items() if key not in ("type", "index")}
    if given is None and (stray := [key for key, item in others.items() if not is_empty(item)]):
        raise BadRecord(f"a tool call has '{stray[0]}' and no 'arguments'. Rename it, or add \"arguments\": {{}}")
    extras |= others
    result = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return result if is_empty(call_id) else result | {"id": str(call_id)}


def order_of_results(calls: list[dict[str, Any]], results: list[dict[str, Any]], where: str) -> list[int]:
    """The results' numbers in the order of their calls, which is how templates pair them. By id, or else by name."""
    owners: dict[int, int] = {}
    for key, values in (
        ("tool_call_id", [call.get("id") for call in calls]),
        ("name", [call["function"]["name"] for call in calls]),
        (None, [None] * len(calls)),
    ):
        for number, given in ((n, result.get(key or "")) for n, result in enumerate(results) if n not in owners):
            if key and (given is None or not any(values)):
                continue
            fitting = [n for n, value in enumerate(values) if value == given]
            if key == "tool_call_id" and not fitting:
                raise BadRecord(f"a result after {where} has the tool_call_id '{given}', and no call there has it")
            if fitting:
                owners[number] = next((n for n in fitting if n not in owners.values()), fitting[-1])
    if len(answered := set(owners.values())) <= max(answered):
        raise BadRecord(f"a call in {where} has no result, so a later call's would be read as its own. Add the result")
    return sorted(owners, key=lambda number: (owners[number], number))


def _schemas(value: Any) -> list[Any]:
    """Out of any list, JSON text or wrapper, each function's in the one wrapper that most templates expect."""
    found = []
    for item in (parsed(item, "a tool") for item in listed(value, "'tools'")):
        names = {normal_name(key): key for key in item} if isinstance(item, dict) else {}
        if wrapper := next(
            (names[name] for name in _WRAPPERS if isinstance(item[names[name]] if name in names else 0, dict | list)),
            None,
        ):
            found += _schemas(item[wrapper])
        elif "name" in names and item.get("type", "function") == "function":
            schema = {key: x for key, x in item.items() if key not in ("type", names.get("input_schema"))}
            if (own := item.get(names.get("input_schema"))) is not None:
                schema["parameters"] = own.get("json", own) if isinstance(own, dict) else own
            found.append({"type": "function", "function": schema})
        else:
            found.append(item)
    return found


def _is_schema(tool: Any, called: set[str]) -> bool:
    function = tool.get("function", {}) if isinstance(tool, dict) else {}
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return False
    parameters = function.get("parameters")
    is_typed = isinstance(parameters, dict) and (parameters.get("type") == "object" or "properties" in parameters)
    return is_typed or ("description" in function and (parameters is not None or function["name"] in called))


def take_tools(fields: dict[str, Any], called: set[str], shown: str, depth: int = 0) -> list[Any]:
    """Remove and return the schemas among a record's or a turn's fields, but for those that its text has `shown`."""
    tools: list[Any] = []
    for name, value in list(fields.items()):
        if name in ("tools", "functions") and not depth:
            tools += [] if is_empty(fields.pop(name)) else _schemas(value)
            continue
        if not isinstance(value, dict | list) and not str(value).lstrip().startswith(("{", "[")):
            continue
        with contextlib.suppress(BadRecord):  # it is some other text
            value = parsed(value, name)
            by_name = (
                isinstance(value, dict) and called & set(value) and all(isinstance(x, dict) for x in value.values())
            )
            found = _schemas([{"name": key, **x} for key, x in value.items()] if by_name else value)
            if any(_is_schema(tool, called) for tool in found):
                del fields[name]
                tools += [
                    x for x in found if not (_is_schema(x, called) and x["function"].get("description", "\0") in shown)
                ]
            elif isinstance(value, dict) and depth < 3:
                fields[name] = dict(value)
                tools += take_tools(fields[name], called, shown, depth + 1)
    return tools
