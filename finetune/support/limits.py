"""The limits on what users' files may hold, and a JSON parser that keeps to them. `docs/limits.md` lists them."""

import json
from collections.abc import Iterator
from typing import Any

RECORD_CHARACTERS = 2**25  # about 8 million tokens, or 60 long books
DEPTH = 64  # of lists and objects within each other
DIGITS = 1000
RECIPE_CHARACTERS = 2**17
TEXT_CHARACTERS = 2**22  # of a chat template, or a list of book lengths
JSON_BYTES = 2**27  # of an index, a manifest or a config
SWEEP_POINTS = 10_000
ROWS_PER_EPOCH = 10**8
STEPS, RANKS, ADAPTER_RANK = 10**8, 2**14, 2**12
PLANNED_EXAMPLES = 2 * 10**6


class PastLimit(ValueError):
    """Well-formed JSON that we do not take. The message completes a sentence about the file or record."""


TOO_DEEP = f"it is nested more than {DEPTH} levels deep, which is the limit"


def levels(value: Any) -> Iterator[list[Any]]:
    """A value, then all that lies directly inside it, and so on, without recursion."""
    level = [value]
    while level:
        yield level
        level = [x for v in level if isinstance(v, dict | list) for x in (v.values() if isinstance(v, dict) else v)]


def text_size(value: Any) -> int:
    return sum(len(x) for level in levels(value) for x in level if isinstance(x, str | bytes))


def check_depth(value: Any) -> None:
    for depth, _ in enumerate(levels(value)):
        if depth > DEPTH:
            raise PastLimit(TOO_DEEP)


def _integer(digits: str) -> int:
    if len(digits) > DIGITS:
        raise PastLimit(f"it has a number of {len(digits):,} digits, and the limit is {DIGITS:,}; put it in quotes")
    return int(digits)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    for key, value in pairs if len(result) < len(pairs) else ():
        if result[key] != value:
            raise PastLimit(f"it has the key '{key[:60]}' twice, with different values")
    return result


DECODER = json.JSONDecoder(parse_int=_integer, object_pairs_hook=_object)


def parse_json(text: str) -> Any:
    """Raises a `ValueError` that names the cause."""
    try:
        value = DECODER.decode(text)
    except RecursionError:
        raise PastLimit(TOO_DEEP) from None
    check_depth(value)
    return value
