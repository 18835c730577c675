"""This module declares a setting, and has the types of its values.

A flag's value arrives as text, so the types also read the text forms of lists, mappings and times.
"""

import re
from typing import Annotated, Any, Literal, cast, get_args, get_origin

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic.fields import FieldInfo

from finetune.support.limits import parse_json

SERVER_ADDRESS = re.compile(r"https?://([^/?]*@)?([\w.-]+|\[[\w:]+\])(:\d{1,5})?([/?].*)?")
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}
# These options of the stock Trainer cannot change a step, and our loop honours them.
TRAINER_ARGS = {
    "eval_delay": int,
    "eval_on_start": bool,
    "full_determinism": bool,
    "greater_is_better": bool,
    "logging_first_step": bool,
    "metric_for_best_model": str,
    "restore_callback_states_from_checkpoint": bool,
    "use_cpu": bool,
}


def parse_seconds(value: Any) -> Any:
    """Read a time as 90, 90s, 45m, 12h, 2d, HH:MM:SS or D-HH:MM:SS. A value that is not text is returned as it is."""
    if not isinstance(value, str):
        return value
    with_unit = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", value.lower())
    if with_unit:
        amount, unit = with_unit.groups()
        return float(amount) * _SECONDS_IN[unit or "s"]
    as_clock = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", value)
    if as_clock:
        return sum(int(part or 0) * _SECONDS_IN[unit] for part, unit in zip(as_clock.groups(), "dhms", strict=True))
    raise ValueError("write a time as 90s, 45m, 12h, 2d or HH:MM:SS")


def as_list(value: Any) -> Any:
    if value in (None, ""):
        return []
    return [value] if isinstance(value, str) else value


def _as_names(value: Any) -> Any:
    names = as_list(value)
    if hasattr(names, "column_names") or (isinstance(names, list) and any(isinstance(name, dict) for name in names)):
        raise ValueError("it needs names. Save records as a file and name that, or give them to finetune.SFTTrainer")
    return names


def as_mapping(value: Any) -> Any:
    """Read a mapping, JSON text, or `key=value,key=value`."""
    if value is None or not isinstance(value, str):
        return value or {}
    if value.lstrip().startswith("{"):
        return parse_json(value)
    mapping = {}
    for pair in filter(None, value.split(",")):
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals:
            raise ValueError("write key=value,key=value or a JSON object")
        try:
            mapping[key] = parse_json(text.lower() if text in ("True", "False") else text)
        except ValueError:
            mapping[key] = text
    return mapping


def _split_words(names: list[str]) -> list[str]:
    """Split each name at spaces and commas."""
    return [word for name in names for word in re.findall(r"[^\s,]+", name)]


def _split_numbers(value: Any) -> list[str]:
    """Return the numbers in a list, a single number or a text. pydantic then converts each."""
    return re.findall(r"[^\s,'\[\]]+", str(value or ""))


def _layer_numbers(value: Any) -> list[int]:
    """Read numbers and ranges, such as `0 24-31`."""
    numbers: set[int] = set()
    for word in _split_numbers("" if value is None else str(value)):
        match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", word)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError("write layers as numbers or ranges, such as 24-31")
        numbers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(numbers)


Layers = Annotated[list[int], BeforeValidator(_layer_numbers)]
Names = Annotated[list[str], BeforeValidator(_as_names)]
Words = Annotated[Names, AfterValidator(_split_words)]
Numbers = Annotated[list[float], BeforeValidator(_split_numbers)]
Mapping = Annotated[dict[str, Any], BeforeValidator(as_mapping)]
Seconds = Annotated[float, BeforeValidator(parse_seconds)]


def choices_of(annotation: Any) -> list[str]:
    """Return the words that a setting of this type may be. The list is empty unless the type is a choice of words."""
    kinds = (annotation, *get_args(annotation))
    return [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]


def setting(section: str, default: Any, description: str, path: bool = False, **limits: Any) -> Any:
    """Declare a setting. With `path`, the value may name a local file or folder, which a container must then mount."""
    return Field(default, description=description, json_schema_extra={"section": section, "path": path}, **limits)


def section_of(declared: FieldInfo) -> str:
    """Return the section of the help in which a setting is listed."""
    return str(cast(dict[str, Any], declared.json_schema_extra)["section"])


def is_path(declared: FieldInfo) -> bool:
    """Return whether a setting may name a local file or folder."""
    return bool(cast(dict[str, Any], declared.json_schema_extra)["path"])
