"""Fields of a record that go into the shards as columns: rewards, advantages, a sampler's log-probabilities, or any."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from finetune.data.records.fields import as_number, is_empty, parsed, take_path
from finetune.data.records.record import BadRecord
from finetune.data.records.tokens import Example

OUR_COLUMNS = ("pair", "chosen", "advantage", "sampler", "reference", "teacher")
_LOGPROBS = "logprobs"
_DECIMAL = re.compile(r"-?(0|[1-9]\d{0,14})([.,]\d+)?(e[-+]?\d+)?", re.IGNORECASE)  # and not an id such as 007


def required(record: Any, path: str, flag: str) -> Any:
    if is_empty(value := take_path(record, path)[0]):
        present = ", ".join(map(str, record)) if isinstance(record, dict) else "none"
        raise BadRecord(f"it has no '{path}' for {flag}. Its fields: {present}")
    return value


def _number(value: Any, path: str) -> float:
    number = as_number(value[0] if isinstance(value, list) and len(value) == 1 else value)
    if number is None or not math.isfinite(number):
        raise BadRecord(f"its '{path}' should be a number, but is {str(value)[:40]!r}")
    return number


def _by_target(values: list[Any], path: str, examples: list[Example], tokens: int | None) -> list[list[float]]:
    """A list for each example. `tokens` counts those of a token record, which may give a value for each."""
    counts = [int(example.mask.sum()) for example in examples]
    if len(values) == tokens:
        values = [values[at] for example in examples for at in example.start + np.flatnonzero(example.mask)]
    if len(values) != sum(counts):
        each = f"each of its {tokens:,} tokens, or for " if tokens else ""
        raise BadRecord(
            f"its '{path}' has {len(values):,} entries. Give one for {each}each of its {sum(counts):,} targets"
        )
    numbers = np.array([_number(value, path) for value in values])
    return [part.tolist() for part in np.split(numbers, np.cumsum(counts)[:-1])]


@dataclass(frozen=True)
class Keeping:
    keep: tuple[str, ...] = ()
    reward: str | None = None
    advantage: str | None = None
    min_reward: float | None = None  # then the reward only chooses records

    @property
    def is_for_rollouts(self) -> bool:
        return bool(self.advantage or (self.reward and self.min_reward is None))

    @property
    def fields(self) -> tuple[str, ...]:
        named = [*self.keep, self.reward, self.advantage, _LOGPROBS if self.is_for_rollouts else None]
        return tuple(filter(None, named))

    def reward_of(self, record: Any) -> float | None:
        return _number(required(record, self.reward, "--reward_field"), self.reward) if self.reward else None

    def with_columns(self, record: Any, examples: list[Example], is_tokens: bool) -> list[Example]:
        """A number that a table holds as text is a number."""
        tokens = len(np.ravel(parsed(take_path(record, "input_ids")[0], "'input_ids'"))) if is_tokens else None
        found = {path: (path, required(record, path, "--keep")) for path in self.keep}
        if self.advantage:
            found["advantage"] = self.advantage, required(record, self.advantage, "--advantage_field")
        if self.is_for_rollouts and not is_empty(sampled := take_path(record, _LOGPROBS)[0]):
            if not is_tokens:
                raise BadRecord(
                    f"its '{_LOGPROBS}' need the tokens that were sampled. Give 'input_ids', or remove them"
                )
            found["sampler"] = _LOGPROBS, parsed(sampled, f"'{_LOGPROBS}'")
        columns: list[dict[str, Any]] = [dict(example.columns) for example in examples]
        for name, (path, value) in found.items():
            value = parsed(value, f"'{path}'") if isinstance(value, str) and value.lstrip()[0] == "[" else value
            each: list[Any]
            if isinstance(value, list):
                each = _by_target(value, path, examples, tokens)
            elif isinstance(value, dict) or name == "sampler":
                raise BadRecord(f"its '{path}' should be {'a list of numbers' if name == 'sampler' else 'one value'}")
            elif (
                name == "advantage"
                or isinstance(value, float)
                or (isinstance(value, str) and _DECIMAL.fullmatch(value.strip()))
            ):
                each = [_number(value, path)] * len(examples)
            else:
                each = [value if isinstance(value, int) else str(value)] * len(examples)
            if name == "sampler" and max(max(part, default=0) for part in each) > 1e-3:
                raise BadRecord(
                    f"its '{path}' has values above 0. Give log-probabilities, and not losses or probabilities"
                )
            for own, part in zip(columns, each, strict=True):
                own[name] = part
        return [replace(example, columns=own) for example, own in zip(examples, columns, strict=True)]
