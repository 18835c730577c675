"""Run folders, read into what a report shows."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.console import duration
from finetune.errors import UserError
from finetune.recipe_files import read_yaml
from finetune.runs.diagnosis import Diagnosis, diagnose
from finetune.runs.folder import RunFolder
from finetune.runs.jobs import live_job
from finetune.storage import read_json

_NAMES_ONLY = ("output_dir", "run_name", "wandb_group")


@dataclass(frozen=True)
class Run:
    name: str
    state: str
    metadata: dict[str, Any]
    settings: dict[str, Any]
    lines: list[dict[str, Any]]
    judged: dict[str, Any]  # a summary of `finetune eval`
    diagnosis: Diagnosis | None

    def curve(self, key: str) -> tuple[list[float], list[float]]:
        """A step with no target has no loss to draw."""
        lines = [line for line in self.lines if line.get(key) is not None and line.get("target_tokens") != 0]
        return [line["step"] for line in lines], [line[key] for line in lines]

    def last(self, key: str) -> float | None:
        return next(reversed(self.curve(key)[1]), None)

    @property
    def step(self) -> int:
        return max((line["step"] for line in self.lines), default=0)


def _state(folder: RunFolder) -> str:
    state = folder.state()
    if state in ("running", "finished"):
        return state
    try:
        if live_job(folder):
            return "queued"
    except UserError:  # a report may be read far from the scheduler
        return state or "submitted"
    return state or "failed"  # its job ended before training began


def _judged(folder: RunFolder) -> dict[str, Any]:
    """The newest evaluation with no --limit: of the final model, or while there is none, of the last checkpoint."""
    paths = sorted(folder.path.glob("eval/*/summary.json"), key=lambda path: -path.stat().st_mtime)
    whole = [summary for summary in map(read_json, paths) if not summary.get("limit")]
    if folder.state() == "finished":
        return next((s for s in whole if s.get("checkpoint_step") in (None, folder.metadata()["step"])), {})
    return max(whole, key=lambda summary: summary.get("checkpoint_step") or 0, default={})


def _read(folder: RunFolder, name: str) -> Run:
    state = _state(folder)
    recipe = next((path for path in (folder.path / "recipe.yaml", folder.job / "recipe.yaml") if path.exists()), None)
    diagnosis = diagnose(folder) if state in ("failed", "dead") else None
    return Run(
        name,
        state,
        folder.metadata(),
        read_yaml(recipe) if recipe else {},
        folder.metrics(),
        _judged(folder),
        diagnosis,
    )


def read_runs(paths: list[Path]) -> list[Run]:
    """Each path is a run, or a folder of runs. Finished runs come first, each kind by its last validation loss."""

    def is_run(path: Path) -> bool:
        return bool(RunFolder(path).metadata()) or (RunFolder(path).job / "recipe.yaml").exists()

    found: dict[Path, Path] = {}
    for path in paths:
        inside = (
            [path] if is_run(path) else [child for child in sorted(path.glob("*/")) if child.is_dir() and is_run(child)]
        )
        if not inside:
            raise UserError(f"There is no run in {path}. Give the output_dir of a run or of a sweep.")
        found |= {child.resolve(): child for child in inside}
    distinct = len({path.name for path in found}) == len(found)
    runs = [_read(RunFolder(path), whole.name if distinct else str(path)) for whole, path in found.items()]
    return sorted(
        runs, key=lambda run: (run.last("eval_loss") is None, run.state != "finished", run.last("eval_loss") or 0)
    )


def differing(runs: list[Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key not in _NAMES_ONLY)
    return [key for key in keys if len({repr(run.settings.get(key)) for run in runs}) > 1]


def ranking(runs: list[Run]) -> list[dict[str, Any]]:
    rows = []
    for place, run in enumerate(runs, 1):
        seconds, tokens = run.curve("step_seconds")[1][-50:], run.curve("tokens")[1][-50:]
        steps = run.metadata.get("steps")
        left = (
            (steps - run.step) * sum(seconds) / len(seconds) if steps and seconds and run.state == "running" else None
        )
        rows.append(
            {
                "rank": place if run.last("eval_loss") is not None and run.state == "finished" else None,
                "run": run.name,
                "state": run.state,
                "step": run.step,
                "steps": steps,
                "seconds_left": left,
                "eval_loss": run.last("eval_loss"),
                "accuracy": run.judged.get("model", {}).get("accuracy"),
                "loss": run.last("loss"),
                "tokens_per_second": sum(tokens) / sum(seconds) if seconds else None,
            }
        )
    return rows


def ranking_cells(runs: list[Run]) -> list[list[str]]:
    """The ranking as people read it, header first."""

    def shown(value: Any, form: str) -> str:
        return "-" if value is None else format(value, form)

    cells = [["rank", "run", "state", "progress", "eval loss", "accuracy", "loss", "tokens/s"]]
    for row in ranking(runs):
        progress = f"{row['step']}/{shown(row['steps'], '')}" + (
            f", {duration(row['seconds_left'])} left" if row["seconds_left"] else ""
        )
        figures = shown(row["eval_loss"], ".4f"), shown(row["accuracy"], ".1%"), shown(row["loss"], ".4f")
        cells.append(
            [
                shown(row["rank"], ""),
                row["run"],
                row["state"],
                progress,
                *figures,
                shown(row["tokens_per_second"], ",.0f"),
            ]
        )
    return cells


def as_csv(runs: list[Run]) -> str:
    def inert(value: Any) -> Any:
        """A spreadsheet would run text that begins like a formula."""
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    keys = differing(runs)
    rows = [row | {key: run.settings.get(key) for key in keys} for row, run in zip(ranking(runs), runs, strict=True)]
    text = io.StringIO()
    csv.writer(text).writerows([map(inert, rows[0]), *(map(inert, row.values()) for row in rows)])
    return text.getvalue()
