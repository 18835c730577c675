"""These are the measures of `finetune eval`. Each says what one line of `predictions.jsonl` adds to it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from finetune.evaluation.journal import Line
from finetune.support.measure import Measure

Contribution = tuple[object, float, float]  # These are the unit that a line counts toward, its value and its weight.


@dataclass(frozen=True)
class LineMeasure(Measure):
    """This measure is computed from lines. `of_line` returns None for a line that does not count toward it."""

    of_line: Callable[[Line], Contribution | None] = field(kw_only=True, compare=False)
    form: str = field(default=".1%", kw_only=True)  # Values are printed in this format.


def record_of(line: Line) -> int:
    """Return the number of the line's record. A line that names none is a record by itself."""
    return int(line["record" if "record" in line else "index"])


def _share(name: str, of_line: Callable[[Line], Contribution | None]) -> LineMeasure:
    return LineMeasure(name, "higher", is_share=True, of_line=of_line)


def _loss(line: Line) -> Contribution | None:
    if "loss_sum" not in line or not line["target_tokens"]:  # A server gives no loss.
        return None
    return line["index"], line["loss_sum"], line["target_tokens"]


def _preference(line: Line) -> Contribution | None:
    if "rejected_loss_sum" not in line:
        return None
    prefers_chosen = line["rejected_loss_sum"] > line["loss_sum"]
    return line["index"], prefers_chosen, 1


def _last_turn(line: Line) -> Contribution | None:
    """Count only a record's last turn, which is the line that holds the record's losses."""
    return (line["index"], line["correct"], 1) if "correct" in line and line["target_tokens"] else None


def _call(part: str, line: Line) -> Contribution | None:
    return (line["index"], line["calls"][part], 1) if "calls" in line else None


def _score(line: Line) -> Contribution | None:
    return (line["index"], line["score"], 1) if "score" in line else None


def _f1(line: Line) -> Contribution | None:
    return (line["index"], line["f1"], 1) if "f1" in line else None


def _correct(unit: str, line: Line) -> Contribution | None:
    if "correct" not in line:
        return None
    if unit == "example":
        return record_of(line), line["correct"], 1
    return line["fields"].get(unit, line["index"]), line["correct"], 1


LOSS = LineMeasure("loss", "lower", of_line=_loss, form=".4f")
SCORE = LineMeasure("score", "higher", of_line=_score, form=".4g")
F1 = LineMeasure("token F1", "higher", of_line=_f1)
PREFERENCES = _share("accuracy of preferences", _preference)
LAST_TURNS = _share("accuracy of last turns", _last_turn)
CALL_PARTS = {part: _share(f"calls {part}", partial(_call, part)) for part in ("parse", "name", "arguments")}
CALLS = replace(CALL_PARTS["arguments"], name="accuracy of calls")


def accuracy_per(unit: str) -> LineMeasure:
    """Return the accuracy per "example", "turn" or field of the records. A unit is right if all of its lines are."""
    return _share(f"accuracy per {unit}", partial(_correct, unit))


def broken_down(group_by: str | None) -> list[LineMeasure]:
    """Return the measures that `--by` breaks down."""
    return [accuracy_per(group_by or "example"), CALLS, PREFERENCES, SCORE, LOSS]


@dataclass(frozen=True)
class Result:
    """A result is a measure's value. Where the predictions are at hand, it has a count and a 95% interval too."""

    measure: LineMeasure
    value: float
    count: int | None = None
    interval: list[float] | None = None

    def __str__(self) -> str:
        form = self.measure.form
        count = f" of {self.count}" if self.count else ""
        interval = f" ({self.interval[0]:{form}} to {self.interval[1]:{form}})" if self.interval else ""
        return f"{self.value:{form}}{count}{interval}"


def stored(result: Result | None) -> dict[str, Any] | None:
    """Return a result as `summary.json` holds it."""
    return {"value": result.value, "count": result.count, "interval": result.interval} if result else None


def shown(measure: LineMeasure, entry: dict[str, Any] | None) -> str:
    """Spell out a result that `summary.json` holds."""
    return str(Result(measure, **entry)) if entry else "-"
