"""This module orders runs by one measure, and makes a table of them for people and another for spreadsheets.

Only like is ranked with like. A validation loss means one thing for a plain run and another for DPO, and another again
at another beta. So a run gets a rank only if it belongs to the largest set of runs whose figures mean the same.
"""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

from finetune.evaluation.measures import Result
from finetune.evaluation.report.evaluations import Evaluation
from finetune.evaluation.report.summary import RunSummary, differing
from finetune.evaluation.report.verdicts import Contest, contests
from finetune.run.folder import RunFolder
from finetune.support.console import duration
from finetune.support.errors import UserError
from finetune.support.measure import Better, Measure

LAST = Measure("eval loss", "lower", depends_on_settings=True)
BEST = Measure("best eval loss", "lower", depends_on_settings=True)
_FIRST_COLUMNS = (
    "rank", "run", "state", "step", "steps", "seconds_left", "eval_loss", "accuracy", "loss", "tokens_per_second",
    "best_eval_loss", "best_eval_step", "accuracy_of", "evaluated_step",
)  # fmt: skip
# These describe an online run's replies. The plots and the spreadsheet have them, and the table for people has no room.
_DIAGNOSTICS = ("reply_tokens", "cut_off_share", "tied_share")
_RECENT_STEPS = 50  # A run's speed is taken over this many of its latest steps.


@dataclass(frozen=True)
class Column:
    """A column holds one measure, and each run's or base model's value of it."""

    measure: Measure
    values: dict[str, float]
    results: dict[str, Result] | None = None  # Only a measure of `finetune eval` has these. Its name includes its data.


def _column_order(measure: Measure) -> tuple[bool, bool, bool, str]:
    """Put shares first. Among those, the accuracies per group or turn lead, and the one per example follows."""
    return not measure.is_share, " per " not in measure.name, "example" in measure.name, measure.name


def _evaluated_columns(all_contests: list[Contest]) -> list[Column]:
    """Return the measures of `finetune eval`, with the accuracies first."""
    by_measure: dict[Measure, dict[str, Result]] = defaultdict(dict)
    for contest in all_contests:
        for entrant in contest.entrants:
            for result in entrant.evaluation.results:
                measure = result.measure
                on_data = Measure(f"{measure.name} on {contest.label}", measure.better, measure.is_share)
                by_measure[on_data][entrant.name] = result
    columns = []
    for on_data in sorted(by_measure, key=_column_order):
        results = by_measure[on_data]
        columns.append(Column(on_data, {name: result.value for name, result in results.items()}, results))
    return columns


def _validation_columns(runs: list[RunSummary]) -> list[Column]:
    """Return the measures that validation took during training."""

    def column(measure: Measure, value_of: Callable[[RunSummary], float | None]) -> Column:
        values = {run.name: value_of(run) for run in runs}
        return Column(measure, {name: value for name, value in values.items() if value is not None})

    columns = [
        column(LAST, lambda run: run.eval_loss),
        column(BEST, lambda run: min(run.curve("eval_loss")[1], default=None)),
    ]
    for name in dict.fromkeys(name for run in runs for name in run.objective_metrics if name.startswith("eval_")):
        measures = [run.measure(name) for run in runs if name in run.objective_metrics]
        declared = next((measure for measure in measures if measure.better), measures[0])
        columns.append(column(declared, partial(RunSummary.at_exported_step, key=name)))
    return columns


def _words(name: str) -> list[str]:
    return re.findall(r"[^\s_]+", name.lower())


def _chosen_column(wanted: str, columns: list[Column]) -> Column:
    """Return the one column whose name is, or begins with, these words. They may end in `:lower` or `:higher`."""
    name, _, better = wanted.rpartition(":")
    if better not in ("lower", "higher"):
        name, better = wanted, ""
    words = _words(name)
    matches = [column for column in columns if _words(column.measure.name) == words]
    matches = matches or [column for column in columns if _words(column.measure.name)[: len(words)] == words]
    if len(matches) != 1:
        choices = ", ".join("_".join(column.measure.name.split()) for column in matches or columns)
        raise UserError(
            f"--rank_by {wanted} names {'several measures' if matches else 'no measure'}. Choose from: {choices}"
        )
    (column,) = matches
    if better:
        return replace(column, measure=replace(column.measure, better=cast(Better, better)))
    if not column.measure.better:
        raise UserError(
            f"The objective does not say which way {column.measure.name} is better. "
            f"Write --rank_by {name}:lower or --rank_by {name}:higher"
        )
    return column


def _alike(runs: list[RunSummary], column: Column) -> list[RunSummary]:
    """Return the largest set of runs whose values mean the same. If several runs all differ, return none."""
    measured = [run for run in runs if run.name in column.values]
    if column.results is not None or len(measured) < 2:
        return measured
    by_meaning = defaultdict(list)
    for run in measured:
        by_meaning[run.meaning_of(column.measure)].append(run)
    largest = max(by_meaning.values(), key=len)
    return largest if len(largest) > 1 else []


def _plain(value: Any, form: str = "") -> str:
    return "-" if value is None else format(value, form)


@dataclass(frozen=True)
class Ranking:
    """A ranking holds runs in the order of the measure `by`. Build one with `Ranking.of`."""

    runs: list[RunSummary]  # The ranked runs come first, from the best down.
    ranks: dict[str, int]  # Only runs that have finished get a rank. Equal figures share a rank.
    by: Measure
    unlike: list[str]  # These runs have a figure whose meaning differs from the others'.
    contests: list[Contest]
    evaluated: list[Column]  # These columns come from `finetune eval`.

    @staticmethod
    def of(runs: list[RunSummary], wanted: str = LAST.name) -> "Ranking":
        """Rank runs by the measure that `wanted` names, in the words of `--rank_by`."""
        runs = sorted(runs, key=lambda run: run.name)  # The order of the arguments must decide nothing.
        all_contests = contests(runs)
        evaluated = _evaluated_columns(all_contests)
        column = _chosen_column(wanted, _validation_columns(runs) + evaluated)
        alike = _alike(runs, column)
        keys = {run.name: column.measure.sort_key(column.values[run.name]) for run in alike}
        finished = [run.name for run in alike if run.state == "finished"]
        ranks = {name: 1 + sum(keys[other] < keys[name] for other in finished) for name in finished}
        unlike = [run.name for run in runs if run.name in column.values and run.name not in keys]
        # Ranked runs come first, then comparable runs that have not finished, and then all others.
        runs.sort(key=lambda run: (run.name not in keys, run.name not in ranks, keys.get(run.name, 0)))
        evaluated.sort(key=lambda each: each.measure.name != column.measure.name)
        return Ranking(runs, ranks, column.measure, unlike, all_contests, evaluated)

    @property
    def note(self) -> str:
        """Say what chance would score, and which runs are left out of the ranking."""
        sentences = self.chances()
        if self.unlike:
            sentences.append(
                f"Not ranked by {self.by.name}: {', '.join(self.unlike)}. They were validated on different data, or by "
                "another objective or with other settings of it, so that figure measures something else. "
                "To compare them, run `finetune eval` on each."
            )
        return " ".join(sentences)

    @property
    def objective_metrics(self) -> list[str]:
        return list(dict.fromkeys(name for run in self.runs for name in run.objective_metrics))

    def verdicts(self) -> dict[str, list[str]]:
        """Return the sentences that compare the best run with others, by measure. The ranking's measure is first."""
        by_measure = {
            f"{measure.name} on {contest.label}": contest.verdicts(measure)
            for contest in self.contests
            for measure in contest.measures
        }
        names = sorted(by_measure, key=lambda name: name != self.by.name)
        return {name: by_measure[name] for name in names if by_measure[name]}

    @cached_property
    def _cut_off(self) -> dict[str, dict[str, int | None]]:
        """Return how many replies reached their limit, by column and then by run or base model."""
        counts: dict[str, dict[str, int | None]] = defaultdict(dict)
        for contest in self.contests:
            for entrant in contest.entrants:
                figures = entrant.evaluation.figures
                if figures.get("accuracy") is not None:
                    counts[f"cut off on {contest.label}"][entrant.name] = figures.get("cut_off")
        return dict(sorted(counts.items()))

    def _of_run(self, run: RunSummary) -> dict[str, Any]:
        """Return the figures that come from a run's training."""
        seconds = run.curve("step_seconds")[1][-_RECENT_STEPS:]
        tokens = run.curve("tokens")[1][-_RECENT_STEPS:]
        steps = run.metadata.get("steps")
        validated_steps, losses = run.curve("eval_loss")
        is_timed = steps and seconds and run.state == "running"
        return {
            "rank": self.ranks.get(run.name),
            "state": run.state,
            "step": run.step,
            "steps": steps,
            "seconds_left": (run.metadata["steps"] - run.step) * sum(seconds) / len(seconds) if is_timed else None,
            "eval_loss": run.eval_loss,
            "eval_target_tokens": run.at_exported_step("eval_target_tokens"),
            "loss": run.last("loss"),
            "tokens_per_second": sum(tokens) / sum(seconds) if seconds else None,
            "best_eval_loss": min(losses, default=None),
            "best_eval_step": validated_steps[losses.index(min(losses))] if losses else None,
            "evaluated_step": run.evaluations[0].step if run.evaluations else None,
            **{name: run.at_exported_step(name) for name in self.objective_metrics},
        }

    def _base_loss(self, evaluation: Evaluation) -> float | None:
        """Return a base model's loss, if it was taken on a run's own held-out data and validation measures the same."""
        run = RunFolder(evaluation.folder.parent.parent)
        records = run.held_out_records()
        evaluated = Path(evaluation.summary.get("data") or "")
        is_own_data = records and evaluated.parts[-2:] == records.parts[-2:]
        is_comparable = is_own_data and run.metadata().get("validates_by_cross_entropy")
        return evaluation.figures.get("loss") if is_comparable else None

    def chances(self) -> list[str]:
        """Return a sentence on what guessing would score, for each data whose answers are a choice among a few."""
        sentences = []
        for contest in self.contests:
            evaluation = contest.entrants[0].evaluation
            if chance := evaluation.figures.get("chance"):
                unit = evaluation.summary.get("group_by") or "example"
                sentences.append(f"On {contest.label}, chance is {chance:.1%} per {unit}.")
        return sentences

    def entries(self) -> list[dict[str, Any]]:
        """Return a line of the spreadsheet for each run, and then for each base model."""
        by_name = {run.name: self._of_run(run) for run in self.runs}
        for contest in self.contests:
            for entrant in contest.entrants:
                by_name.setdefault(entrant.name, {"state": "base", "eval_loss": self._base_loss(entrant.evaluation)})
        accuracy = next((column for column in self.evaluated if column.measure.is_share), None)
        entries = []
        for name, of_training in by_name.items():
            entry = dict.fromkeys(_FIRST_COLUMNS) | {"run": name}
            if accuracy:
                entry |= {"accuracy": accuracy.values.get(name), "accuracy_of": accuracy.measure.name}
            entry |= {column.measure.name: column.values.get(name) for column in self.evaluated}
            entry |= {title: counts.get(name) for title, counts in self._cut_off.items()}
            entry |= dict.fromkeys((*self.objective_metrics, "eval_target_tokens")) | of_training
            for column in self.evaluated:
                result = (column.results or {}).get(name)
                low, high = result.interval if result and result.interval else (None, None)
                title = column.measure.name
                entry |= {f"{title}: count": result and result.count, f"{title}: low": low, f"{title}: high": high}
            entries.append(entry)
        return entries

    def cells(self) -> list[list[str]]:
        """Return the table for people, with its header first."""
        header = ["rank", "run", "state", "progress", LAST.name, "best (step)"]
        if self.evaluated:
            header += [*(column.measure.name for column in self.evaluated), *self._cut_off, "evaluated step"]
        metrics = [name for name in self.objective_metrics if name.removeprefix("eval_") not in _DIAGNOSTICS]
        cells = [[*header, *metrics, "loss", "tokens/s"]]
        for entry in self.entries():
            is_tied = list(self.ranks.values()).count(entry["rank"]) > 1
            left = f", {duration(entry['seconds_left'])} left" if entry["seconds_left"] else ""
            targets = entry["eval_target_tokens"]
            best = entry["best_eval_loss"]
            row = [
                _plain(entry["rank"]) + ("=" if is_tied else ""),
                entry["run"],
                entry["state"],
                "-" if entry["step"] is None else f"{entry['step']}/{_plain(entry['steps'])}{left}",
                _plain(entry["eval_loss"], ".4f") + (f" of {targets:,} tokens" if targets else ""),
                "-" if best is None else f"{best:.4f} ({entry['best_eval_step']})",
            ]
            if self.evaluated:
                row += [str((column.results or {}).get(entry["run"], "-")) for column in self.evaluated]
                row += [_plain(entry[title]) for title in (*self._cut_off, "evaluated_step")]
            row += [_plain(entry[name], ".4g") for name in metrics]
            cells.append([*row, _plain(entry["loss"], ".4f"), _plain(entry["tokens_per_second"], ",.0f")])
        return cells

    def as_csv(self) -> str:
        """Return the table for spreadsheets, which also holds the settings that differ."""

        def inert(value: Any) -> Any:
            """Quote a text that begins like a formula, which a spreadsheet would run."""
            is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
            return f"'{value}" if is_formula else value

        keys = differing(self.runs)
        settings = {run.name: run.settings for run in self.runs}
        entries = self.entries()
        for entry in entries:
            of_run = settings.get(entry["run"], {})
            entry.update({key: of_run.get(key) for key in keys})
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(map(inert, entries[0].keys()))
        for entry in entries:
            writer.writerow(map(inert, entry.values()))
        return text.getvalue()
