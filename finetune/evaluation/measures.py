"""The measures that `finetune eval` takes. Each says what one line of `predictions.jsonl` adds to it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from finetune.support.measure import Measure

Line = dict[str, Any]
Contribution = tuple[object, float, float]  # What the line counts toward, its value, and its weight.


@dataclass(frozen=True)
class LineMeasure(Measure):
    of_line: Callable[[Line], Contribution | None] = field(kw_only=True, compare=False)
    form: str = field(default=".1%", kw_only=True)  # How a value is printed.


def record_of(line: Line) -> int:
    return int(line["record" if "record" in line else "index"])


def _share(name: str, of_line: Callable[[Line], Contribution | None]) -> LineMeasure:
    return LineMeasure(name, "higher", is_share=True, of_line=of_line)


def _loss(line: Line) -> Contribution | None:
    return (line["index"], line["loss_sum"], line["target_tokens"]) if line["target_tokens"] else None


def _preference(line: Line) -> Contribution | None:
    return (line["index"], line["rejected_loss_sum"] > line["loss_sum"], 1) if "rejected_loss_sum" in line else None


def _last_turn(line: Line) -> Contribution | None:
    """A record's losses go with its last turn."""
    return (line["index"], line["correct"], 1) if "correct" in line and line["target_tokens"] else None


def _call(part: str, line: Line) -> Contribution | None:
    return (line["index"], line["calls"][part], 1) if "calls" in line else None


def _score(line: Line) -> Contribution | None:
    return (line["index"], line["score"], 1) if "score" in line else None


def _correct(unit: str, line: Line) -> Contribution | None:
    if "correct" not in line:
        return None
    if unit == "example":
        return record_of(line), line["correct"], 1
    return line["fields"].get(unit, line["index"]), line["correct"], 1


LOSS = LineMeasure("loss", "lower", of_line=_loss, form=".4f")
SCORE = LineMeasure("score", "higher", of_line=_score, form=".4g")
PREFERENCES = _share("accuracy of preferences", _preference)
LAST_TURNS = _share("accuracy of last turns", _last_turn)
CALL_PARTS = {part: _share(f"calls {part}", partial(_call, part)) for part in ("parse", "name", "arguments")}
CALLS = replace(CALL_PARTS["arguments"], name="accuracy of calls")


def accuracy_per(unit: str) -> LineMeasure:
    """`unit` is "example", "turn", or a field of the records. A unit is right only if all of its lines are."""
    return _share(f"accuracy per {unit}", partial(_correct, unit))


def broken_down(group_by: str | None) -> list[LineMeasure]:
    """Return the measures that `--by` breaks down."""
    return [accuracy_per(group_by or "example"), CALLS, PREFERENCES, SCORE, LOSS]


@dataclass(frozen=True)
class Result:
    """A measure's value. Where the predictions are at hand, it has a count and a 95% interval too."""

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


def shown(measure: LineMeasure, found: dict[str, Any] | None) -> str:
    """Spell out a result that `summary.json` holds."""
    return str(Result(measure, **found)) if found else "-"
