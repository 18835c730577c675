"""The names that records use for their parts, and the forms that their values take."""

import re
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any

from finetune.data.records.record import BadRecord
from finetune.support.limits import PastLimit, parse_json

CHATS = ("messages", "conversations", "conversation", "contents")
PROMPTS, COMPLETIONS = ("prompt", "instruction", "question"), ("completion", "output", "response", "answer")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction")
_OF_APIS = (
    "function_call", "function_response", "function_declarations", "tool_use", "tool_use_id", "tool_result",
    "tool_spec", "reasoning_text", "input_schema", "finish_reason", "stop_reason",
)  # fmt: skip
ITEMS = ("reasoning", "function_call", "function_call_output")  # the types of the Responses API's turns with no role
# Names that files also spell in camel case or with spaces, by their letters alone.
_COMPOUNDS = {
    name.replace("_", ""): name
    for name in (*SYSTEMS, "tool_calls", "tool_call_id", "reasoning_content", "input_ids", *_OF_APIS)
}
_YES_OR_NO = {"true": 1.0, "yes": 1.0, "y": 1.0, "false": 0.0, "no": 0.0, "n": 0.0}


@dataclass(frozen=True)
class Fields:
    """How to read records, where the user has said."""

    messages: str | None = None
    prompt: str | None = None
    completion: str | None = None
    text: str | None = None
    ignored: frozenset[str] = frozenset()
    delimiter: str | None = None
    quoting: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # variables for the template, unless a record has its own
    kept: tuple[str, ...] = ()  # fields that become columns, or that choose records. `meta.task` lies inside another

    def named(self) -> dict[str, str]:
        given = {"messages": self.messages, "prompt": self.prompt, "completion": self.completion, "text": self.text}
        return {kind: normal_name(name) for kind, name in given.items() if name}

    def beside(self, stored: dict[str, Any]) -> "Fields":
        """With the fields that a manifest names, wherever these name none of the kind."""
        pair = ["prompt", "completion"] if self.prompt or self.completion else []
        usable = pair if self.named() else ["messages", "prompt", "completion", "text"]
        names = {kind: getattr(self, kind) or stored.get(kind) for kind in usable}
        ignored, options = self.ignored | set(stored.get("ignored", ())), stored.get("options", {}) | self.options
        return replace(self, **names, ignored=ignored, options=options, kept=tuple(stored.get("kept", ())))

    def heads(self) -> set[str]:
        """Columns that mark a table's header line."""
        given = {name for kind, name in self.named().items() if kind != "completion"}
        return given or {*CHATS, *PROMPTS, "text", "input_ids", "chosen"}


def normal_name(name: Any) -> str:
    lower = str(name).strip().lower()
    return _COMPOUNDS.get(lower.replace(" ", "").replace("-", ""), lower)


def is_turn(value: Any) -> bool:
    names = set(map(normal_name, value)) if isinstance(value, dict) else set()
    return bool(names and ({"role", "from"} & names or value.get("type") in ITEMS)) and not {*CHATS, *PROMPTS} & names


def lowered(value: Any, what: str, without: Container[str] = ()) -> dict[str, Any]:
    """An object's fields by their normal names. Parquet gives every row every field, so a null means absent."""
    if not isinstance(value, dict):
        raise BadRecord(f"{what} should be an object, but is {type(value).__name__}")
    result: dict[str, Any] = {}
    for key, item in value.items():
        is_null = item is None or item != item or normal_name(key) in without  # NaN is pandas' null
        if not is_null and result.setdefault(normal_name(key), item) != item:
            raise BadRecord(f"{what} has two fields named '{normal_name(key)}', but for their case. Rename one")
    return result


def take_path(record: Any, path: str) -> tuple[Any, Any]:
    """The value of a field, which may lie inside another as `meta.task` does; and the record without it."""
    if not isinstance(record, dict):
        return None, record
    fields, (outer, _, inner) = lowered(record, "a record"), path.partition(".")
    if path in fields or not inner or outer not in fields:
        return fields.pop(path, None), fields
    value, fields[outer] = take_path(fields[outer], inner)
    return value, fields


def parsed(value: Any, what: str) -> Any:
    """Tables keep lists and objects as JSON text, and some writers encode that twice."""
    try:
        for _ in range(2):
            value = parse_json(value) if isinstance(value, str) else value
    except PastLimit as error:
        raise BadRecord(f"{what} cannot be read: {error}") from None
    except ValueError as error:
        if re.match(r"[\s[{]+'", value):
            raise BadRecord(
                f"{what} is in Python's spelling, as pandas' to_csv leaves a list, and that can lose parts of it. "
                "Save the table with to_parquet, or with to_json(orient='records', lines=True)"
            ) from None
        raise BadRecord(f"{what} is text that is not valid JSON ({error})") from None
    return value


def take(source: dict[str, Any], names: tuple[str, ...]) -> Any:
    """Remove and return the first of these fields that is filled, or else is present."""
    present = [name for name in names if name in source]
    return source.pop(next((name for name in present if not is_empty(source[name])), present[0])) if present else None


def listed(value: Any, what: str) -> list[Any]:
    value = parsed(value, what)
    return value if isinstance(value, list) else [value]


def as_number(value: Any) -> float | None:
    """A number or a yes or no, however it is spelt."""
    text = str(value).strip().lower().replace(",", ".")
    try:
        return _YES_OR_NO[text] if text in _YES_OR_NO else float(text.rstrip("%")) / (100 if "%" in text else 1)
    except ValueError:
        return None


def is_empty(value: Any) -> bool:
    return value.strip() in ("", "[]", "{}") if isinstance(value, str) else value in (None, [], {})
