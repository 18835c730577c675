"""This module compares runs and base models on the same records.

It says which of two models is really better, and lists the questions on which the models disagree.
"""

from dataclasses import dataclass

from finetune.evaluation.journal import Line
from finetune.evaluation.measures import LineMeasure
from finetune.evaluation.outcomes import Difference, compare, outcomes
from finetune.evaluation.report.evaluations import Evaluation, data_labels
from finetune.evaluation.report.summary import RunSummary
from finetune.support.console import counted


@dataclass(frozen=True)
class Entrant:
    """An entrant is a run or a base model, with its evaluation on one contest's data."""

    name: str
    evaluation: Evaluation

    @property
    def is_base(self) -> bool:
        return self.evaluation.role != "model"


def _verdict(difference: Difference, measure: LineMeasure, other: str) -> str:
    """Return the words that follow a run's name, to say how the run compares with the model named `other`."""
    scale = 100 if measure.is_share else 1
    unit = " points" if measure.is_share else ""
    gap, low, high = (f"{scale * value:+.3g}" for value in (difference.value, *difference.interval))
    if not difference.value:
        relation = "ties with"
    elif not difference.is_real:
        relation = "cannot be told from"
    elif measure.is_improvement(difference.value):
        relation = "is better than"
    else:
        relation = "is worse than"
    if difference.resampled == difference.books:
        drawn = f"{difference.resampled} documents or unrelated records"
    else:
        drawn = f"{difference.resampled} questions on only {counted(difference.books, 'document')}"
    return f"{relation} {other}: {gap}{unit} ({low} to {high}), over {drawn}"


def _all_agree(lines: list[Line]) -> bool:
    return len({line.get("correct") for line in lines}) == 1


@dataclass(frozen=True)
class Contest:
    """A contest holds all models that were evaluated on one reading of one file."""

    label: str
    entrants: list[Entrant]

    @property
    def measures(self) -> list[LineMeasure]:
        results = [result for entrant in self.entrants for result in entrant.evaluation.results]
        return list(dict.fromkeys(result.measure for result in results))

    def verdicts(self, measure: LineMeasure) -> list[str]:
        """Return sentences that compare the best run with the next one, and with each base model."""
        values = {}
        for entrant in self.entrants:
            value = entrant.evaluation.value_of(measure)
            if value is not None:
                values[entrant.name] = value
        measured = [entrant for entrant in self.entrants if entrant.name in values]
        runs = [entrant for entrant in measured if not entrant.is_base]
        bases = [entrant for entrant in measured if entrant.is_base]
        if not runs:
            return []
        best, *rest = sorted(runs, key=lambda run: (measure.sort_key(values[run.name]), run.name))
        sentences = []
        for other in [*rest[:1], *bases]:
            difference = compare(outcomes(best.evaluation.lines, measure), outcomes(other.evaluation.lines, measure))
            if difference:
                sentences.append(f"{best.name} {_verdict(difference, measure, other.name)}.")
        return sentences

    def disagreements(self) -> list[list[Line]]:
        """Return every entrant's line for each question that some got right and others wrong.

        Questions on which the runs disagree come before those on which only a base model differs.
        """
        by_entrant = [entrant.evaluation.lines for entrant in self.entrants]
        if len({len(lines) for lines in by_entrant}) != 1:
            return []
        by_question = [list(lines) for lines in zip(*by_entrant, strict=True)]
        disputed = [lines for lines in by_question if not _all_agree(lines)]
        runs = [number for number, entrant in enumerate(self.entrants) if not entrant.is_base]
        return sorted(disputed, key=lambda lines: _all_agree([lines[number] for number in runs]))


def contests(runs: list[RunSummary]) -> list[Contest]:
    """Return a contest for each set of data that any of the runs was evaluated on."""
    entrants: dict[tuple[object, ...], Entrant] = {}
    bases = []
    for run in runs:
        for evaluation in run.evaluations:
            entrants[evaluation.data, run.name] = Entrant(run.name, evaluation)
            if base := evaluation.base:
                bases.append(base)
    # A base model is known by its weights, so it enters once, whichever runs it was judged beside.
    for base in bases:
        name = base.figures["name"]
        key = (base.data, base.figures.get("fingerprint", name), "base")
        if key not in entrants or len(base.results) > len(entrants[key].evaluation.results):
            entrants[key] = Entrant(f"{base.figures.get('weights', name)} (base)", base)
    labels = data_labels([entrant.evaluation for entrant in entrants.values()])
    return [
        Contest(label, [entrant for entrant in entrants.values() if entrant.evaluation.data == data])
        for data, label in labels.items()
    ]
