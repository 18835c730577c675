"""Predictions -> a measure's value and interval, and whether two models really differ in it.

The questions on one book are not independent, so both go by whole books.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from finetune.evaluation.measures import Line, LineMeasure, Result, record_of

_Z, _DRAWS = 1.96, 2000
_FEWEST = 6  # with fewer, not even a win on every one is beyond chance


@dataclass(frozen=True)
class Outcome:
    """A measure is the sum of the values over the sum of the weights."""

    book: Any
    value: float
    weight: float = 1.0


Outcomes = dict[Any, Outcome]  # by what is counted: a turn, a record or a group


def wilson(right: float, count: float) -> list[float]:
    """The 95% interval of a proportion."""
    centre, spread = right + _Z * _Z / 2, _Z * math.sqrt(right * (count - right) / count + _Z * _Z / 4)
    return [max(0.0, (centre - spread) / (count + _Z * _Z)), min(1.0, (centre + spread) / (count + _Z * _Z))]


def outcomes(lines: list[Line], measure: LineMeasure) -> Outcomes:
    """A record, or a group, is right only if all its turns are."""
    result: Outcomes = {}
    for line in lines:
        if found := measure.of_line(line):
            key, value, weight = found
            earlier = result.get(key, Outcome(line.get("book", ("alone", record_of(line))), float(value)))
            result[key] = Outcome(earlier.book, min(earlier.value, float(value)), weight)
    return result


def _sums(each: Outcomes, by_book: bool) -> np.ndarray:
    """(books, or else outcomes; value and weight)"""
    sums: dict[Any, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for key, outcome in each.items():
        sums[outcome.book if by_book else key] += outcome.value, outcome.weight
    return np.array(list(sums.values()))


def _books(each: Outcomes) -> int:
    return len({outcome.book for outcome in each.values()})


def _resampled(sums: np.ndarray) -> list[float]:
    random = np.random.default_rng(0)
    totals = np.concatenate(
        [sums[random.integers(len(sums), size=(100, len(sums)))].sum(1) for _ in range(_DRAWS // 100)]
    )
    return [float(x) for x in np.percentile(totals[:, 0] / totals[:, 1], [2.5, 97.5])]


def estimate(lines: list[Line], measure: LineMeasure) -> Result | None:
    """A share has Wilson's interval, widened as far as books differ more than chance. A mean's is by resampling."""
    if not (each := outcomes(lines, measure)):
        return None
    values, weights = (sums := _sums(each, by_book=True)).T
    mean, count = float(values.sum() / weights.sum()), len(each)
    if not measure.is_share:
        interval = _resampled(sums if len(sums) >= _FEWEST else _sums(each, by_book=False)) if count > 1 else None
    else:
        spread = np.square(values - mean * weights).sum() * len(sums) / max(1, len(sums) - 1)
        effective = count / max(1.0, spread / (count * mean * (1 - mean)) if len(sums) < count and 0 < mean < 1 else 1)
        interval = wilson(mean * effective, effective)
    return Result(measure, mean, count, interval)


@dataclass(frozen=True)
class Difference:
    value: float
    interval: list[float]
    chance: float  # of so large a difference, if the two were alike
    resampled: int
    books: int

    @property
    def is_real(self) -> bool:
        return self.chance < 0.05 and not self.interval[0] <= 0 <= self.interval[1]


def compare(first: Outcomes, second: Outcomes) -> Difference | None:
    """The interval comes from drawing books again, and the chance from swapping the two models on random books.

    With very few books, their groups or records are taken in their place.
    """
    if not first or first.keys() != second.keys():
        return None
    gaps = {key: Outcome(own.book, own.value - second[key].value, own.weight) for key, own in first.items()}
    sums, random = _sums(gaps, by_book=_books(gaps) >= _FEWEST), np.random.default_rng(0)
    gap, total = sums[:, 0], abs(sums[:, 0].sum())
    swapped = np.concatenate([random.choice((-1, 1), (100, len(gap))) @ gap for _ in range(_DRAWS // 100)])
    chance = (1 + np.count_nonzero(np.abs(swapped) >= total * (1 - 1e-9))) / (1 + _DRAWS)
    return Difference(float(gap.sum() / sums[:, 1].sum()), _resampled(sums), float(chance), len(sums), _books(gaps))
