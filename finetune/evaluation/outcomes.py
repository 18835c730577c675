"""This module estimates a measure with its 95% interval, and says whether two models really differ in it.

The questions on one book are not independent, so both the intervals and the comparisons go by whole books.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from finetune.evaluation.journal import Line
from finetune.evaluation.measures import LineMeasure, Result, record_of

_Z = 1.96  # 95% of a normal distribution lies within this many standard deviations.
_SIGNIFICANCE = 0.05
_DRAWS = 2000
_DRAWS_AT_ONCE = 100
_FEWEST_BOOKS = 6  # With fewer books, not even a win on every one is beyond chance.


@dataclass(frozen=True)
class Outcome:
    """An outcome is what one counted unit adds to a measure, which is the sum of values over the sum of weights."""

    book: Any
    value: float
    weight: float = 1.0


Outcomes = dict[Any, Outcome]  # A key is the unit that is counted: a turn, a record or a group.


def wilson(right: float, count: float) -> list[float]:
    """Return Wilson's 95% interval of the proportion `right / count`."""
    z_squared = _Z * _Z
    centre = right + z_squared / 2
    spread = _Z * math.sqrt(right * (count - right) / count + z_squared / 4)
    low = (centre - spread) / (count + z_squared)
    high = (centre + spread) / (count + z_squared)
    return [max(0.0, low), min(1.0, high)]


def outcomes(lines: list[Line], measure: LineMeasure) -> Outcomes:
    """Return the outcome of each unit. A record, or a group, is right only if all of its turns are."""
    by_unit: Outcomes = {}
    for line in lines:
        contribution = measure.of_line(line)
        if not contribution:
            continue
        unit, value, weight = contribution
        book = line.get("book", ("alone", record_of(line)))
        earlier = by_unit.get(unit, Outcome(book, float(value)))
        by_unit[unit] = Outcome(earlier.book, min(earlier.value, float(value)), weight)
    return by_unit


def _sums(by_unit: Outcomes, by_book: bool) -> np.ndarray:
    """Return the summed value and weight of each book, or else of each unit. The shape is [books or units, 2]."""
    sums: dict[Any, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for unit, outcome in by_unit.items():
        sums[outcome.book if by_book else unit] += (outcome.value, outcome.weight)
    return np.array(list(sums.values()))


def _count_books(by_unit: Outcomes) -> int:
    return len({outcome.book for outcome in by_unit.values()})


def _resampled_interval(sums: np.ndarray) -> list[float]:
    """Return the bootstrap's 95% interval of total value over total weight. `sums` has the shape [books, 2]."""
    random = np.random.default_rng(0)
    batches = []
    for _ in range(_DRAWS // _DRAWS_AT_ONCE):
        drawn = random.integers(len(sums), size=(_DRAWS_AT_ONCE, len(sums)))
        batches.append(sums[drawn].sum(1))
    values, weights = np.concatenate(batches).T
    return [float(bound) for bound in np.percentile(values / weights, [2.5, 97.5])]


def _interval_of_share(book_sums: np.ndarray, share: float, count: int) -> list[float]:
    """Return Wilson's interval for `count` units, widened as far as their books differ by more than chance."""
    books = len(book_sums)
    design_effect = 1.0
    if books < count and 0 < share < 1:
        values, weights = book_sums.T
        observed_variance = np.square(values - share * weights).sum() * books / max(1, books - 1)
        binomial_variance = count * share * (1 - share)
        design_effect = max(1.0, observed_variance / binomial_variance)
    effective_count = count / design_effect
    return wilson(share * effective_count, effective_count)


def estimate(lines: list[Line], measure: LineMeasure) -> Result | None:
    """Return a measure's value and its interval, or None if no line counts toward the measure."""
    by_unit = outcomes(lines, measure)
    if not by_unit:
        return None
    book_sums = _sums(by_unit, by_book=True)
    values, weights = book_sums.T
    mean = float(values.sum() / weights.sum())
    count = len(by_unit)
    if measure.is_share:
        interval = _interval_of_share(book_sums, mean, count)
    elif count == 1:
        interval = None
    elif len(book_sums) >= _FEWEST_BOOKS:
        interval = _resampled_interval(book_sums)
    else:
        interval = _resampled_interval(_sums(by_unit, by_book=False))
    return Result(measure, mean, count, interval)


@dataclass(frozen=True)
class Difference:
    """A difference is one model's value of a measure minus another's, on the same records."""

    value: float
    interval: list[float]
    chance: float  # This is the probability of so large a difference, if the two models were alike.
    resampled: int  # This many books were resampled, or this many units if the books are too few.
    books: int

    @property
    def is_real(self) -> bool:
        low, high = self.interval
        return self.chance < _SIGNIFICANCE and not low <= 0 <= high


def _chance_of(gaps: np.ndarray) -> float:
    """Return how often the total gap is as large if the models swap on random books. `gaps` has the shape [books]."""
    random = np.random.default_rng(0)
    batches = []
    for _ in range(_DRAWS // _DRAWS_AT_ONCE):
        signs = random.choice((-1, 1), (_DRAWS_AT_ONCE, len(gaps)))
        batches.append(signs @ gaps)
    threshold = abs(gaps.sum()) * (1 - 1e-9)  # An equal total must count, however it was rounded.
    as_large = np.count_nonzero(np.abs(np.concatenate(batches)) >= threshold)
    return float((1 + as_large) / (1 + _DRAWS))


def compare(first: Outcomes, second: Outcomes) -> Difference | None:
    """Return the first model's result minus the second's, or None if they were not measured on the same units.

    The interval comes from drawing books again, and the chance from swapping the two models on random books. With very
    few books, their groups or records are taken in their place.
    """
    if not first or first.keys() != second.keys():
        return None
    gaps = {unit: replace(outcome, value=outcome.value - second[unit].value) for unit, outcome in first.items()}
    books = _count_books(gaps)
    sums = _sums(gaps, by_book=books >= _FEWEST_BOOKS)
    values, weights = sums.T
    return Difference(
        value=float(values.sum() / weights.sum()),
        interval=_resampled_interval(sums),
        chance=_chance_of(values),
        resampled=len(sums),
        books=books,
    )
