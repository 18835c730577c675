"""Runs in the order of one measure, as a table for people and as one for spreadsheets."""

import csv
import io
import re
import statistics
from dataclasses import dataclass
from typing import Any

from finetune.basics.console import duration
from finetune.basics.errors import UserError
from finetune.runs.report.measures import data_labels
from finetune.runs.report.summary import RunSummary, differing

LAST, BEST = "eval loss", "best eval loss"


def _words(name: str) -> list[str]:
    return re.findall(r"[^\s_]+", name.lower())


def _measure(wanted: str, names: list[str]) -> str:
    """The one name that is, or begins with, these words."""
    words = _words(wanted)
    matches = [n for n in names if _words(n) == words] or [n for n in names if _words(n)[: len(words)] == words]
    if len(matches) != 1:
        choices = ", ".join("_".join(name.split()) for name in matches or names)
        raise UserError(
            f"--rank_by {wanted} names {'several measures' if matches else 'no measure'}. Choose from: {choices}"
        )
    return matches[0]


@dataclass(frozen=True)
class Ranking:
    runs: list[RunSummary]  # finished ones first, each kind from the best down
    figures: list[dict[str, Any]]  # each run's, by measure
    evaluated: list[str]  # the measures that come from `finetune eval`
    by: str
    comparable: list[bool]  # whether each run has that measure, on the same data as the others

    @staticmethod
    def of(runs: list[RunSummary], wanted: str = LAST) -> "Ranking":
        labels = data_labels([each for run in runs for each in run.evaluations])
        own = [{f"{k} on {labels[e.data]}": x for e in run.evaluations for k, x in e.figures.items()} for run in runs]
        evaluated = sorted({name for each in own for name in each}, key=lambda n: (n[0] != "a", "per example" in n, n))
        of_objectives = list(dict.fromkeys(name for run in runs for name in run.own_metrics))
        figures = [
            {
                LAST: run.eval_loss,
                BEST: min(run.curve("eval_loss")[1], default=None),
                **{name: run.at_its_model(name) for name in of_objectives},
                **dict.fromkeys(evaluated),
                **each,
            }
            for run, each in zip(runs, own, strict=True)
        ]
        by = _measure(wanted, [LAST, BEST, *evaluated, *(name for name in of_objectives if name.startswith("eval_"))])
        sign = 1 if re.search("^(best eval )?(eval )?loss|loss$|distance$", by) else -1
        measured = [run for run, each in zip(runs, figures, strict=True) if each[by] is not None]
        usual = statistics.mode([run.validation for run in measured] or [""])
        comparable = [
            each[by] is not None and (by in evaluated or run.validation == usual)
            for run, each in zip(runs, figures, strict=True)
        ]
        order = sorted(
            range(len(runs)),
            key=lambda n: (not comparable[n], runs[n].state != "finished", sign * (figures[n][by] or 0)),
        )
        return Ranking(
            [runs[n] for n in order], [figures[n] for n in order], evaluated, by, [comparable[n] for n in order]
        )

    @property
    def own_metrics(self) -> list[str]:
        return list(dict.fromkeys(name for run in self.runs for name in run.own_metrics))

    def entries(self) -> list[dict[str, Any]]:
        accuracies = [name for name in (self.by, *self.evaluated) if name.startswith("accuracy")]
        entries = []
        for place, (run, figures) in enumerate(zip(self.runs, self.figures, strict=True), 1):
            seconds, tokens = run.curve("step_seconds")[1][-50:], run.curve("tokens")[1][-50:]
            steps, (validated, losses) = run.metadata.get("steps"), run.curve("eval_loss")
            is_timed = steps and seconds and run.state == "running"
            entries.append(
                {
                    "rank": place if self.comparable[place - 1] and run.state == "finished" else None,
                    "run": run.name,
                    "state": run.state,
                    "step": run.step,
                    "steps": steps,
                    "seconds_left": (run.metadata["steps"] - run.step) * sum(seconds) / len(seconds)
                    if is_timed
                    else None,
                    "eval_loss": figures[LAST],
                    "accuracy": figures[accuracies[0]] if accuracies else None,
                    "loss": run.last("loss"),
                    "tokens_per_second": sum(tokens) / sum(seconds) if seconds else None,
                    "best_eval_loss": figures[BEST],
                    "best_eval_step": validated[losses.index(figures[BEST])] if losses else None,
                    "accuracy_of": accuracies[0] if accuracies else None,
                    "evaluated_step": run.evaluations[0].step if run.evaluations else None,
                    **{name: figures[name] for name in (*self.evaluated, *self.own_metrics)},
                }
            )
        return entries

    def cells(self) -> list[list[str]]:
        """Header first."""

        def shown(value: Any, form: str = "") -> str:
            return "-" if value is None else format(value, form)

        evaluated = [*self.evaluated, "evaluated step"] if self.evaluated else []
        cells = [
            ["rank", "run", "state", "progress", LAST, "best (step)", *evaluated, *self.own_metrics, "loss", "tokens/s"]
        ]
        for entry in self.entries():
            left = f", {duration(entry['seconds_left'])} left" if entry["seconds_left"] else ""
            best = entry["best_eval_loss"]
            row = [shown(entry["rank"]), entry["run"], entry["state"], f"{entry['step']}/{shown(entry['steps'])}{left}"]
            row += [
                shown(entry["eval_loss"], ".4f"),
                "-" if best is None else f"{best:.4f} ({entry['best_eval_step']})",
            ]
            row += [shown(entry[name], ".1%" if name.startswith("accuracy") else ".4f") for name in self.evaluated]
            row += [shown(entry["evaluated_step"])] if evaluated else []
            row += [shown(entry[name], ".4g") for name in self.own_metrics]
            cells.append([*row, shown(entry["loss"], ".4f"), shown(entry["tokens_per_second"], ",.0f")])
        return cells

    def as_csv(self) -> str:
        def inert(value: Any) -> Any:
            """A spreadsheet would run text that begins like a formula."""
            return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

        keys, text = differing(self.runs), io.StringIO()
        rows = [
            x | {key: run.settings.get(key) for key in keys} for x, run in zip(self.entries(), self.runs, strict=True)
        ]
        csv.writer(text).writerows([map(inert, rows[0]), *(map(inert, row.values()) for row in rows)])
        return text.getvalue()
