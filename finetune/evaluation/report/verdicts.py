"""Runs and base models side by side on the same records: which is really better, and where they disagree."""

from dataclasses import dataclass
from typing import Any

from finetune.evaluation.measures import LineMeasure
from finetune.evaluation.outcomes import Difference, compare, outcomes
from finetune.evaluation.report.evaluations import Evaluation, data_labels
from finetune.evaluation.report.summary import RunSummary


@dataclass(frozen=True)
class Entrant:
    name: str
    evaluation: Evaluation

    @property
    def is_base(self) -> bool:
        return self.evaluation.role != "model"


def _said(difference: Difference, measure: LineMeasure, other: str) -> str:
    scale, unit = (100, " points") if measure.is_share else (1, "")
    gap, low, high = (f"{scale * x:+.3g}" for x in (difference.value, *difference.interval))
    is_better = measure.is_improvement(difference.value)
    verdict = f"is {'better' if is_better else 'worse'} than" if difference.is_real else "cannot be told from"
    count, books = difference.resampled, difference.books
    drawn = f"{count} books or unrelated records" if count == books else f"{count} questions on only {books} book(s)"
    return f"{verdict if difference.value else 'ties with'} {other}: {gap}{unit} ({low} to {high}), over {drawn}"


@dataclass(frozen=True)
class Contest:
    """On one reading of one file."""

    label: str
    entrants: list[Entrant]

    @property
    def measures(self) -> list[LineMeasure]:
        return list(dict.fromkeys(result.measure for each in self.entrants for result in each.evaluation.results))

    def verdicts(self, measure: LineMeasure) -> list[str]:
        """Compare the best run with the next one, and with each base model."""
        values = {x.name: value for x in self.entrants if (value := x.evaluation.value_of(measure)) is not None}
        able = [entrant for entrant in self.entrants if entrant.name in values]
        runs = sorted((x for x in able if not x.is_base), key=lambda x: (measure.sort_key(values[x.name]), x.name))
        found = []
        for other in [*runs[1:2], *(x for x in able if x.is_base and runs)]:
            if difference := compare(*(outcomes(x.evaluation.lines, measure) for x in (runs[0], other))):
                found.append(f"{runs[0].name} {_said(difference, measure, other.name)}.")
        return found

    def disagreements(self) -> list[list[dict[str, Any]]]:
        """Each entrant's line, for the questions that some got right and others wrong."""
        each = [entrant.evaluation.lines for entrant in self.entrants]
        rows = map(list, zip(*each, strict=True)) if len(set(map(len, each))) == 1 else ()
        split = [row for row in rows if len({line.get("correct") for line in row}) > 1]
        runs = [number for number, entrant in enumerate(self.entrants) if not entrant.is_base]
        return sorted(split, key=lambda row: len({row[number].get("correct") for number in runs}) == 1)


def contests(runs: list[RunSummary]) -> list[Contest]:
    """A base model is known by its weights, so it enters once, whichever runs it was judged beside."""
    entrants: dict[Any, Entrant] = {}
    for run in runs:
        entrants |= {(each.data, run.name): Entrant(run.name, each) for each in run.evaluations}
    for base in (base for run in runs for each in run.evaluations if (base := each.base)):
        key, name = (base.data, base.found.get("fingerprint", base.found["name"]), "base"), base.found["name"]
        if key not in entrants or len(base.results) > len(entrants[key].evaluation.results):
            entrants[key] = Entrant(f"{base.found.get('weights', name)} (base)", base)
    labels = data_labels([entrant.evaluation for entrant in entrants.values()])
    return [
        Contest(label, [entrant for entrant in entrants.values() if entrant.evaluation.data == data])
        for data, label in labels.items()
    ]
