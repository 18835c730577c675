"""This module has the names that records use for their parts, and reads the forms that their values take.

A parameter named `what` says how an error message refers to the value, such as "turn 2".
"""

import math
import re
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any

from finetune.data.records.record import BadRecord
from finetune.support.limits import PastLimit, parse_json

CHATS = ("messages", "conversations", "conversation", "contents")
PROMPTS = ("prompt", "instruction", "question")
COMPLETIONS = ("completion", "output", "response", "answer")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction")
TEACHER_PROMPT = "teacher_prompt"
_API_NAMES = (
    "function_call", "function_response", "function_declarations", "tool_use", "tool_use_id", "tool_result",
    "tool_spec", "reasoning_text", "input_schema", "finish_reason", "stop_reason",
)  # fmt: skip
# In the Responses API, turns of these types have no role.
ITEMS = ("reasoning", "function_call", "function_call_output")
# Files also spell these names in camel case or with spaces, so they are looked up by their letters alone.
_COMPOUNDS = {
    name.replace("_", ""): name
    for name in (*SYSTEMS, "tool_calls", "tool_call_id", "reasoning_content", "input_ids", TEACHER_PROMPT, *_API_NAMES)
}
# These patterns are numbers whose digits are set in groups of three.
_COMMAS_GROUP = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_POINTS_GROUP = re.compile(r"[-+]?[1-9]\d{0,2}((\.\d{3})+,\d+|(\.\d{3}){2,})")
_SPACES_GROUP = re.compile(r"[-+]?[1-9]\d{0,2}([ '\u00a0\u202f]\d{3})+([.,]\d+)?")
AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_YES_OR_NO = {"true": 1.0, "yes": 1.0, "y": 1.0, "false": 0.0, "no": 0.0, "n": 0.0}


@dataclass(frozen=True)
class Sides:
    """The names of the two fields that hold a pair's answers.

    Attributes:
        winner: The field that says which answer won. Without one, the first is chosen and the second is rejected.
        numbering: How a number in that field is read: "0,1" or "1,2" for the first and the second answer, or "signed".
    """

    first: str
    second: str
    winner: str | None = None
    numbering: str | None = None


@dataclass(frozen=True)
class Fields:
    """What the user has said about how to read records. The first four attributes are names of fields."""

    messages: str | None = None
    prompt: str | None = None
    completion: str | None = None
    text: str | None = None
    ignored: frozenset[str] = frozenset()
    delimiter: str | None = None
    quoting: str | None = None
    # The template gets these variables, unless a record sets them itself.
    options: dict[str, Any] = field(default_factory=dict)
    # These fields become columns, or choose records. A path such as `meta.task` names a field inside another.
    kept: tuple[str, ...] = ()
    sides: Sides | None = None
    # True if a reward or a pair rates each answer. An answer may then be empty, or be marked as wrong.
    is_rated: bool = False
    documents: str | None = None  # Records name files in this folder.
    document_field: str | None = None
    documents_for: str | None = None  # With "teacher", the student does not read the document.
    group_by: str | None = None

    def named(self) -> dict[str, str]:
        """Return the names that the user has given, by the kind of field, such as {"prompt": "query"}."""
        given = {"messages": self.messages, "prompt": self.prompt, "completion": self.completion, "text": self.text}
        return {kind: normal_name(name) for kind, name in given.items() if name}

    def beside(self, stored: dict[str, Any]) -> "Fields":
        """Return these settings, with their gaps filled from the settings that a manifest has stored."""
        if not self.named() and not self.sides:
            kinds = ["messages", "prompt", "completion", "text"]
        elif self.prompt or self.completion or self.sides:
            kinds = ["prompt", "completion"]
        else:
            kinds = []
        names: dict[str, Any] = {kind: getattr(self, kind) or stored.get(kind) for kind in kinds}
        for name in ("documents", "document_field", "documents_for"):
            names[name] = getattr(self, name) or stored.get(name)
        merged = replace(
            self,
            **names,
            ignored=self.ignored | set(stored.get("ignored", ())),
            options=stored.get("options", {}) | self.options,
            kept=tuple(stored.get("kept", ())),
            is_rated=bool(stored.get("is_rated")),
            group_by=stored.get("group_by"),
        )
        if stored.get("sides") and not (self.sides or self.completion or self.messages or self.text):
            merged = replace(merged, sides=Sides(**stored["sides"]))
        return merged

    def heads(self) -> set[str]:
        """Return the column names by which a table's header line is recognised."""
        given = {name for kind, name in self.named().items() if kind != "completion"}
        if self.sides:
            given.add(self.sides.first)
        return given or {*CHATS, *PROMPTS, "text", "input_ids", "chosen", "response1", "conversation_a"}


def normal_name(name: Any) -> str:
    """Return a field's name in lower case, with a known compound such as `toolCalls` spelt as `tool_calls`."""
    lower = str(name).strip().lower()
    letters = lower.replace(" ", "").replace("-", "")
    return _COMPOUNDS.get(letters, lower)


def is_turn(value: Any) -> bool:
    """Return whether a value looks like one turn of a chat, and not like a whole record."""
    if not isinstance(value, dict):
        return False
    names = set(map(normal_name, value))
    has_speaker = "role" in names or "from" in names or value.get("type") in ITEMS
    return has_speaker and names.isdisjoint((*CHATS, *PROMPTS))


def lowered(value: Any, what: str, without: Container[str] = ()) -> dict[str, Any]:
    """Return a new dict of an object's fields by their normal names, leaving out the names in `without`.

    Nulls are left out too. Parquet gives every record every field, so a null means that the field is absent.
    """
    if not isinstance(value, dict):
        raise BadRecord(f"{what} should be an object, but is {type(value).__name__}")
    result: dict[str, Any] = {}
    for key, item in value.items():
        if item is None or item != item:  # pandas' null is NaN, which differs from itself.
            continue
        name = normal_name(key)
        if name in without:
            continue
        earlier = result.setdefault(name, item)
        if earlier != item:
            raise BadRecord(f"{what} has two fields named '{name}', but for their case. Rename one")
    return result


def take_path(record: Any, path: str) -> tuple[Any, Any]:
    """Return a field's value or None, and a copy of the record without the field.

    The field may lie inside another, as `meta.task` does.
    """
    if not isinstance(record, dict):
        return None, record
    fields = lowered(record, "a record")
    outer, _, inner = path.partition(".")
    if path in fields or not inner or outer not in fields:
        return fields.pop(path, None), fields
    value, fields[outer] = take_path(fields[outer], inner)
    return value, fields


def parsed(value: Any, what: str) -> Any:
    """Parse a value if it is text. Tables keep lists and objects as JSON text, and some writers encode that twice."""
    try:
        for _ in range(2):
            if isinstance(value, str):
                value = parse_json(value)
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


def first_filled(source: dict[str, Any], names: tuple[str, ...]) -> str | None:
    """Return the first of the names whose field is present and not empty."""
    for name in names:
        if not is_empty(source.get(name)):
            return name
    return None


def take(source: dict[str, Any], names: tuple[str, ...]) -> Any:
    """Remove and return the first of the named fields that is filled, or else the first that is present, or None."""
    present = tuple(name for name in names if name in source)
    if not present:
        return None
    filled = first_filled(source, present)
    return source.pop(present[0] if filled is None else filled)


def listed(value: Any, what: str) -> list[Any]:
    """Parse a value, and put it in a list unless it is one."""
    value = parsed(value, what)
    return value if isinstance(value, list) else [value]


def has_digit_groups(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in (_COMMAS_GROUP, _POINTS_GROUP, _SPACES_GROUP))


def as_number(value: Any) -> float | None:
    """Read a number, a percentage, or a yes or no, however it is spelt. Return None for anything else.

    A number such as "1,200" has two readings, and gives NaN.
    """
    text = str(value).strip().lower()
    if text in _YES_OR_NO:
        return _YES_OR_NO[text]
    digits = text.rstrip("% ").replace("\u2212", "-")
    if AMBIGUOUS_NUMBER.fullmatch(digits):
        return math.nan
    if _COMMAS_GROUP.fullmatch(digits):
        digits = digits.replace(",", "")
    elif _POINTS_GROUP.fullmatch(digits):
        digits = digits.replace(".", "")
    elif _SPACES_GROUP.fullmatch(digits):
        digits = re.sub(r"[\s']", "", digits)
    try:
        number = float(digits.replace(",", "."))
    except ValueError:
        return None
    return number / 100 if "%" in text else number


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    return value in (None, [], {})
