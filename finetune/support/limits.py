"""The limits on what users' files may hold, and a JSON parser that keeps to them. `docs/limits.md` lists them."""

import json
from collections.abc import Iterator
from typing import Any

RECORD_CHARACTERS = 2**25  # This is about 8 million tokens, or 60 long books.
DEPTH = 64  # How deeply lists and objects may lie within each other.
DIGITS = 1000
RECIPE_CHARACTERS = 2**17
TEXT_CHARACTERS = 2**22  # The limit for a chat template, or for a list of book lengths.
JSON_BYTES = 2**27  # The limit for an index, a manifest or a config.
SWEEP_POINTS = 10_000
ROWS_PER_EPOCH = 10**8
STEPS = 10**8
RANKS = 2**14
ADAPTER_RANK = 2**12
REPLIES_PER_PROMPT = 2**12
REPLY_TOKENS = 2**20
TURNS = 2**10  # The most replies in an episode.
USUAL_TURNS = 4
PROBES_PER_SETTING = 10**4
PLANNED_EXAMPLES = 2 * 10**6


class PastLimit(ValueError):
    """Well-formed JSON that we do not take. The message completes a sentence about the file or record."""


TOO_DEEP = f"it is nested more than {DEPTH} levels deep, which is the limit"


def levels(value: Any) -> Iterator[list[Any]]:
    """Yield a list with the value, then a list of all that lies directly inside it, and so on, without recursion."""
    level = [value]
    while level:
        yield level
        inside: list[Any] = []
        for item in level:
            if isinstance(item, (dict, list)):  # Most items are neither, and take only this one test.
                inside.extend(item.values() if isinstance(item, dict) else item)
        level = inside


def text_size(value: Any) -> int:
    """Return the total length of the strings and bytes within a value, without the keys of its objects."""
    return sum(len(item) for level in levels(value) for item in level if isinstance(item, str | bytes))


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
    if len(result) == len(pairs):
        return result
    for key, value in pairs:
        if result[key] != value:
            raise PastLimit(f"it has the key '{key[:60]}' twice, with different values")
    return result


DECODER = json.JSONDecoder(parse_int=_integer, object_pairs_hook=_object)


def parse_json(text: str) -> Any:
    """Parse JSON within the limits, or raise a `ValueError` that names the cause."""
    try:
        value = DECODER.decode(text)
    except RecursionError:
        raise PastLimit(TOO_DEEP) from None
    check_depth(value)
    return value
