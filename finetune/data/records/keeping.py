"""This module takes the fields of a record that go into the shards as columns.

Those are rewards, advantages, a sampler's log-probabilities, and any field that the user names with --keep. For each
example, a column holds either one value, or a list with a number for each target.
"""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from finetune.data.records.fields import (
    AMBIGUOUS_NUMBER,
    TEACHER_PROMPT,
    as_number,
    has_digit_groups,
    is_empty,
    parsed,
    take_path,
)
from finetune.data.records.record import BadRecord
from finetune.data.records.tokens import Example

# A prompt of an online run has these two columns: its record as JSON, and where in the user's files that record is.
ASKED = "asked"
PLACE = "asked_at"
OUR_COLUMNS = ("pair", "chosen", "advantage", "sampler", "reference", "teacher", TEACHER_PROMPT, ASKED, PLACE)
SAMPLING_TEMPERATURE = "sampling_temperature"
_LOGPROBS = "logprobs"
_MIN_LOGPROB = -100  # No token this unlikely is ever sampled. Servers write -9999 for one that was ruled out.
_LARGEST = 1e30  # A column's numbers, and the squares of rewards, must stay finite.
_MAX_LOGPROB = 1e-3  # Rounding may leave a log-probability a little above 0.
# This matches a number that is written as text, but not an id such as 007.
_DECIMAL = re.compile(r"-?(0|[1-9]\d{0,14})([.,]\d+)?(e[-+]?\d+)?", re.IGNORECASE)


def required(record: Any, path: str, flag: str) -> Any:
    """Return the value of the field that a flag names, and refuse a record that lacks it."""
    value, _ = take_path(record, path)
    if is_empty(value):
        present = ", ".join(map(str, record)) if isinstance(record, dict) else "none"
        raise BadRecord(f"it has no '{path}' for {flag}. Its fields: {present}")
    return value


def _number(value: Any, path: str) -> float:
    single = value[0] if isinstance(value, list) and len(value) == 1 else value
    number = as_number(single)
    if AMBIGUOUS_NUMBER.fullmatch(text := str(single).strip("% ")):
        raise BadRecord(
            f"its '{path}' is {text}, which is ambiguous. Write {text.replace(',', '')} or {text.replace(',', '.')}"
        )
    if number is None or not math.isfinite(number):
        raise BadRecord(f"its '{path}' should be a number, but is {str(value)[:40]!r}")
    if abs(number) > _LARGEST:
        raise BadRecord(f"its '{path}' is {number:g}, which is too large to compute with. Scale it below {_LARGEST:g}")
    return number


def _by_target(values: list[Any], path: str, examples: list[Example], tokens: int | None) -> list[list[float]]:
    """Split a record's list of numbers into a list for each example, with one number for each target.

    `tokens` is the length of the record's `input_ids`, if it has them. Such a record may give a number for each token.
    """
    counts = [int(example.mask.sum()) for example in examples]
    if len(values) == 1 and isinstance(values[0], list):  # It is a batch of one, as the tokens may be.
        values = values[0]
    if len(values) == tokens:
        values = [values[at] for example in examples for at in example.start + np.flatnonzero(example.mask)]
    if len(values) != sum(counts):
        each = f"each of its {tokens:,} tokens, or for " if tokens else ""
        raise BadRecord(
            f"its '{path}' has {len(values):,} entries. Give one for {each}each of its {sum(counts):,} targets"
        )
    numbers = np.array([_number(value, path) for value in values])
    boundaries = np.cumsum(counts)[:-1]
    return [part.tolist() for part in np.split(numbers, boundaries)]


def _by_example(column: str, path: str, value: Any, examples: list[Example], tokens: int | None) -> list[Any]:
    """Return each example's entry in a column, given the value of the record's field at `path`."""
    if isinstance(value, str) and value.lstrip()[0] == "[":
        value = parsed(value, f"'{path}'")
    if isinstance(value, list):
        return _by_target(value, path, examples, tokens)
    if column == "sampler":
        raise BadRecord(f"its '{path}' should be a list of numbers")
    if isinstance(value, dict):
        raise BadRecord(f"its '{path}' should be one value")
    # A number that a table holds as text is still a number.
    text = value.strip() if isinstance(value, str) else ""
    is_number_as_text = _DECIMAL.fullmatch(text) or ("," in text and has_digit_groups(text))
    if column == "advantage" or isinstance(value, float) or is_number_as_text:
        value = _number(value, path)
    elif not isinstance(value, int):
        value = str(value)
    return [value] * len(examples)


def _check_log_probabilities(values: np.ndarray, path: str) -> None:
    if values.max(initial=0) > _MAX_LOGPROB:
        raise BadRecord(f"its '{path}' has values above 0. Give log-probabilities, and not losses or probabilities")
    if values.min(initial=0) < _MIN_LOGPROB:
        raise BadRecord(
            f"its '{path}' gives a target {values.min():g}, so that token was not sampled. Mask it, or remove '{path}'"
        )


def temperature_of(record: Any) -> float | None:
    """Return the temperature at which a record says that it was sampled, unless that was 0."""
    value = take_path(record, SAMPLING_TEMPERATURE)[0] or take_path(record, "temperature")[0]
    number = as_number(value)
    return number if number and 0 < number < math.inf else None


@dataclass(frozen=True)
class Keeping:
    """The fields that the user has named with --keep, --reward_field and --advantage_field."""

    keep: tuple[str, ...] = ()
    reward: str | None = None
    advantage: str | None = None
    min_reward: float | None = None  # If this is set, the reward only chooses records.

    @property
    def is_for_rollouts(self) -> bool:
        """True if the records are sampled answers whose reward or advantage is used in training."""
        return bool(self.advantage or (self.reward and self.min_reward is None))

    @property
    def fields(self) -> tuple[str, ...]:
        """The paths of all the fields that are read here, and so are no part of the conversation."""
        named = [*self.keep, self.reward, self.advantage]
        if self.is_for_rollouts:
            named.append(_LOGPROBS)
        return tuple(path for path in named if path)

    def reward_of(self, record: Any) -> float | None:
        if not self.reward:
            return None
        return _number(required(record, self.reward, "--reward_field"), self.reward)

    def _sources(self, record: Any, is_tokens: bool) -> dict[str, tuple[str, Any]]:
        """Return the path and the value of the record's field for each column."""
        sources = {path: (path, required(record, path, "--keep")) for path in self.keep}
        if self.advantage:
            sources["advantage"] = (self.advantage, required(record, self.advantage, "--advantage_field"))
        if self.is_for_rollouts:
            logprobs, _ = take_path(record, _LOGPROBS)
            if not is_empty(logprobs):
                if not is_tokens:
                    raise BadRecord(
                        f"its '{_LOGPROBS}' need the tokens that were sampled. Give 'input_ids', or remove them"
                    )
                sources["sampler"] = (_LOGPROBS, parsed(logprobs, f"'{_LOGPROBS}'"))
        return sources

    def with_columns(self, record: Any, examples: list[Example], is_tokens: bool) -> list[Example]:
        """Return a record's examples with the kept fields as columns. `is_tokens` says that it was read as tokens."""
        tokens = None
        if is_tokens:
            ids, _ = take_path(record, "input_ids")
            tokens = len(np.ravel(parsed(ids, "'input_ids'")))
        all_columns = [dict(example.columns) for example in examples]
        for column, (path, value) in self._sources(record, is_tokens).items():
            entries = _by_example(column, path, value, examples, tokens)
            if column == "sampler":
                _check_log_probabilities(np.concatenate(entries), path)
            for columns, entry in zip(all_columns, entries, strict=True):
                columns[column] = entry
        return [replace(example, columns=columns) for example, columns in zip(examples, all_columns, strict=True)]
