"""Runs in the order of one measure, as a table for people and as one for spreadsheets."""

import csv
import io
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from finetune.evaluation.outcomes import shown
from finetune.evaluation.report.summary import RunSummary, differing
from finetune.evaluation.report.verdicts import Contest, contests
from finetune.support.console import duration
from finetune.support.errors import UserError

LAST, BEST = "eval loss", "best eval loss"
_CUT_OFF = "cut off"
_FIRST_COLUMNS = (
    "rank", "run", "state", "step", "steps", "seconds_left", "eval_loss", "accuracy", "loss", "tokens_per_second",
    "best_eval_loss", "best_eval_step", "accuracy_of", "evaluated_step",
)  # fmt: skip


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


def _evaluated(every: list[Contest]) -> dict[str, dict[str, Any]]:
    """By run or base model, and then by column: a figure with its count and interval."""
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    for contest in every:
        for entrant in contest.entrants:
            own = entrant.evaluation
            found[entrant.name] |= {f"{name} on {contest.label}": figure for name, figure in own.figures.items()}
            if own.found.get("accuracy") is not None:
                found[entrant.name][f"{_CUT_OFF} on {contest.label}"] = {"value": own.found.get("cut_off")}
    return found


def _plain(value: Any, form: str = "") -> str:
    return "-" if value is None else format(value, form)


@dataclass(frozen=True)
class Ranking:
    runs: list[RunSummary]  # finished ones first, each kind from the best down
    figures: list[dict[str, Any]]  # each run's, by measure
    ranks: list[int | None]  # equal figures share one. None unless it has finished, with that measure on the same data
    by: str
    contests: list[Contest]

    @staticmethod
    def of(runs: list[RunSummary], wanted: str = LAST) -> "Ranking":
        runs = sorted(runs, key=lambda run: run.name)  # so that the order of the arguments decides nothing
        found = _evaluated(every := contests(runs))
        evaluated = {name for each in found.values() for name in each if not name.startswith(_CUT_OFF)}
        of_objectives = list(dict.fromkeys(name for run in runs for name in run.own_metrics))
        figures = [
            {
                LAST: run.eval_loss,
                BEST: min(run.curve("eval_loss")[1], default=None),
                **{name: run.at_its_model(name) for name in of_objectives},
                **{name: found[run.name].get(name, {}).get("value") for name in evaluated},
            }
            for run in runs
        ]
        by = _measure(wanted, [LAST, BEST, *sorted(evaluated), *(x for x in of_objectives if x.startswith("eval_"))])
        sign = 1 if re.search("^(best eval )?(eval )?loss|loss$|distance$", by) else -1
        measured = {n: sign * each[by] for n, each in enumerate(figures) if each[by] is not None}
        usual = statistics.mode([runs[n].validation for n in measured] or [""])
        comparable = {n: value for n, value in measured.items() if by in evaluated or runs[n].validation == usual}
        ranked = {n: value for n, value in comparable.items() if runs[n].state == "finished"}
        ranks = {n: 1 + sum(other < value for other in ranked.values()) for n, value in ranked.items()}
        order = sorted(range(len(runs)), key=lambda n: (n not in comparable, n not in ranked, measured.get(n, 0)))
        return Ranking([runs[n] for n in order], [figures[n] for n in order], list(map(ranks.get, order)), by, every)

    @property
    def own_metrics(self) -> list[str]:
        return list(dict.fromkeys(name for run in self.runs for name in run.own_metrics))

    @cached_property
    def _found(self) -> dict[str, dict[str, Any]]:
        return _evaluated(self.contests)

    @cached_property
    def evaluated(self) -> list[str]:
        """The columns that come from `finetune eval`."""
        names = {name for each in self._found.values() for name in each}
        ordered = sorted(
            names, key=lambda x: (x[0] != "a", x.startswith(_CUT_OFF), " per " not in x, "example" in x, x)
        )
        return sorted(ordered, key=lambda name: name != self.by)

    def verdicts(self) -> dict[str, list[str]]:
        found = {f"{name} on {each.label}": each.verdicts(name) for each in self.contests for name in each.measures}
        return {name: found[name] for name in sorted(found, key=lambda name: name != self.by) if found[name]}

    def _of_run(self, run: RunSummary, figures: dict[str, Any]) -> dict[str, Any]:
        seconds, tokens = run.curve("step_seconds")[1][-50:], run.curve("tokens")[1][-50:]
        steps, (validated, losses) = run.metadata.get("steps"), run.curve("eval_loss")
        is_timed = steps and seconds and run.state == "running"
        return {
            "state": run.state,
            "step": run.step,
            "steps": steps,
            "seconds_left": (run.metadata["steps"] - run.step) * sum(seconds) / len(seconds) if is_timed else None,
            "eval_loss": figures[LAST],
            "eval_target_tokens": run.at_its_model("eval_target_tokens"),
            "loss": run.last("loss"),
            "tokens_per_second": sum(tokens) / sum(seconds) if seconds else None,
            "best_eval_loss": figures[BEST],
            "best_eval_step": validated[losses.index(figures[BEST])] if losses else None,
            "evaluated_step": run.evaluations[0].step if run.evaluations else None,
            **{name: figures[name] for name in self.own_metrics},
        }

    def entries(self) -> list[dict[str, Any]]:
        """The runs, and then the base models."""
        each = zip(self.runs, self.figures, self.ranks, strict=True)
        rows = {run.name: {"rank": rank, **self._of_run(run, figures)} for run, figures, rank in each}
        rows |= {name: {"state": "base"} for name in self._found if name not in rows}
        first = next((name for name in (self.by, *self.evaluated) if name.startswith("accuracy")), None)
        entries = []
        for name, row in rows.items():
            found = {column: self._found[name].get(column, {}) for column in self.evaluated}
            entry = dict.fromkeys(_FIRST_COLUMNS) | {"run": name, "accuracy_of": first}
            entry |= {"accuracy": found[first].get("value") if first else None}
            entry |= {column: figure.get("value") for column, figure in found.items()}
            entry |= dict.fromkeys((*self.own_metrics, "eval_target_tokens")) | row
            for column, figure in found.items():
                if not column.startswith(_CUT_OFF):
                    low, high = figure.get("interval") or (None, None)
                    entry |= {f"{column}: count": figure.get("count"), f"{column}: low": low, f"{column}: high": high}
            entries.append(entry)
        return entries

    def cells(self) -> list[list[str]]:
        """Header first."""
        evaluated = [*self.evaluated, "evaluated step"] if self.evaluated else []
        cells = [
            ["rank", "run", "state", "progress", LAST, "best (step)", *evaluated, *self.own_metrics, "loss", "tokens/s"]
        ]
        for entry in self.entries():
            left = f", {duration(entry['seconds_left'])} left" if entry["seconds_left"] else ""
            best, found, targets = entry["best_eval_loss"], self._found[entry["run"]], entry["eval_target_tokens"]
            row = [_plain(entry["rank"]) + "=" * bool(entry["rank"] and self.ranks.count(entry["rank"]) > 1)]
            row += [entry["run"], entry["state"]]
            row += ["-" if entry["step"] is None else f"{entry['step']}/{_plain(entry['steps'])}{left}"]
            row += [_plain(entry["eval_loss"], ".4f") + (f" of {targets:,} tokens" if targets else "")]
            row += ["-" if best is None else f"{best:.4f} ({entry['best_eval_step']})"]
            row += [_plain(entry[x]) if x.startswith(_CUT_OFF) else shown(found.get(x), x) for x in self.evaluated]
            row += [_plain(entry["evaluated_step"])] if evaluated else []
            row += [_plain(entry[name], ".4g") for name in self.own_metrics]
            cells.append([*row, _plain(entry["loss"], ".4f"), _plain(entry["tokens_per_second"], ",.0f")])
        return cells

    def as_csv(self) -> str:
        def inert(value: Any) -> Any:
            """A spreadsheet would run text that begins like a formula."""
            return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

        keys, text = differing(self.runs), io.StringIO()
        settings = {run.name: run.settings for run in self.runs}
        rows = [x | {key: settings.get(x["run"], {}).get(key) for key in keys} for x in self.entries()]
        csv.writer(text).writerows([map(inert, rows[0]), *(map(inert, row.values()) for row in rows)])
        return text.getvalue()
