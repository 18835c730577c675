"""Run folders, read into what a report shows."""

import contextlib
import csv
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.config.files import read_yaml
from finetune.console import duration, log
from finetune.errors import UserError
from finetune.runs.diagnosis import Diagnosis, diagnose
from finetune.runs.folder import RunFolder
from finetune.storage import read_json

IsQueued = Callable[[RunFolder], object]  # asks the scheduler
_NAMES_ONLY = ("output_dir", "run_name", "wandb_group")


@dataclass(frozen=True)
class Run:
    name: str
    state: str
    metadata: dict[str, Any]
    settings: dict[str, Any]
    lines: list[dict[str, Any]]
    evaluation: dict[str, Any]  # a summary of `finetune eval`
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


def _state(folder: RunFolder, is_queued: IsQueued) -> str:
    state = folder.state() or ("unknown" if folder.is_run() else None)  # its metadata is lost
    if state in ("running", "finished"):
        return state
    try:
        if is_queued(folder):
            return "queued"
    except UserError:  # a report may be read far from the scheduler
        return state or "submitted"
    return state or "failed"  # its job ended before training began


def _evaluation(folder: RunFolder) -> dict[str, Any]:
    """The newest evaluation with no --limit: of the final model, or while there is none, of the last checkpoint."""
    paths = sorted(folder.path.glob("eval/*/summary.json"), key=lambda path: -path.stat().st_mtime)
    whole = [summary for summary in map(read_json, paths) if not summary.get("limit")]
    if folder.state() == "finished":
        exported = folder.metadata().get("exported_step", folder.metadata()["step"])
        return next((s for s in whole if s.get("checkpoint_step") in (None, exported)), {})
    return max(whole, key=lambda summary: summary.get("checkpoint_step") or 0, default={})


def _read(folder: RunFolder, name: str, is_queued: IsQueued) -> Run:
    state = _state(folder, is_queued)
    recipe = next((path for path in (folder.path / "recipe.yaml", folder.job / "recipe.yaml") if path.exists()), None)
    diagnosis = diagnose(folder) if state in ("failed", "dead") else None
    return Run(
        name,
        state,
        folder.metadata(),
        read_yaml(recipe) if recipe else {},
        folder.metrics(),
        _evaluation(folder),
        diagnosis,
    )


def _read_or_note(folder: RunFolder, name: str, is_queued: IsQueued) -> Run:
    """One damaged run must not hide the rest of a sweep."""
    try:
        return _read(folder, name, is_queued)
    except UserError as error:
        log.warning(f"{name} is shown as unreadable. {error}")
        return Run(name, "unreadable", {}, {}, [], {}, None)


def read_runs(paths: list[Path], is_queued: IsQueued) -> list[Run]:
    """Each path is a run, or a folder of runs. Finished runs come first, each kind by its last validation loss."""

    def is_run(path: Path) -> bool:
        with contextlib.suppress(UserError):
            return RunFolder(path).is_run() or (RunFolder(path).job / "recipe.yaml").exists()
        return True  # of a later format

    found: dict[Path, Path] = {}
    for path in paths:
        inside = (
            [path] if is_run(path) else [child for child in sorted(path.glob("*/")) if child.is_dir() and is_run(child)]
        )
        if not inside:
            raise UserError(f"There is no run in {path}. Give the output_dir of a run or of a sweep.")
        found |= {child.resolve(): child for child in inside}
    distinct = len({path.name for path in found}) == len(found)
    runs = [
        _read_or_note(RunFolder(path), whole.name if distinct else str(path), is_queued)
        for whole, path in found.items()
    ]
    return sorted(
        runs, key=lambda run: (run.last("eval_loss") is None, run.state != "finished", run.last("eval_loss") or 0)
    )


def differing(runs: list[Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key not in _NAMES_ONLY)
    return [key for key in keys if len({repr(run.settings.get(key)) for run in runs}) > 1]


def ranking(runs: list[Run]) -> list[dict[str, Any]]:
    entries = []
    for place, run in enumerate(runs, 1):
        seconds, tokens = run.curve("step_seconds")[1][-50:], run.curve("tokens")[1][-50:]
        steps = run.metadata.get("steps")
        left = (
            (steps - run.step) * sum(seconds) / len(seconds) if steps and seconds and run.state == "running" else None
        )
        entries.append(
            {
                "rank": place if run.last("eval_loss") is not None and run.state == "finished" else None,
                "run": run.name,
                "state": run.state,
                "step": run.step,
                "steps": steps,
                "seconds_left": left,
                "eval_loss": run.last("eval_loss"),
                "accuracy": run.evaluation.get("model", {}).get("accuracy"),
                "loss": run.last("loss"),
                "tokens_per_second": sum(tokens) / sum(seconds) if seconds else None,
            }
        )
    return entries


def ranking_cells(runs: list[Run]) -> list[list[str]]:
    """The ranking as people read it, header first."""

    def shown(value: Any, form: str) -> str:
        return "-" if value is None else format(value, form)

    cells = [["rank", "run", "state", "progress", "eval loss", "accuracy", "loss", "tokens/s"]]
    for entry in ranking(runs):
        progress = f"{entry['step']}/{shown(entry['steps'], '')}" + (
            f", {duration(entry['seconds_left'])} left" if entry["seconds_left"] else ""
        )
        figures = shown(entry["eval_loss"], ".4f"), shown(entry["accuracy"], ".1%"), shown(entry["loss"], ".4f")
        cells.append(
            [
                shown(entry["rank"], ""),
                entry["run"],
                entry["state"],
                progress,
                *figures,
                shown(entry["tokens_per_second"], ",.0f"),
            ]
        )
    return cells


def as_csv(runs: list[Run]) -> str:
    def inert(value: Any) -> Any:
        """A spreadsheet would run text that begins like a formula."""
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    keys = differing(runs)
    entries = [
        entry | {key: run.settings.get(key) for key in keys} for entry, run in zip(ranking(runs), runs, strict=True)
    ]
    text = io.StringIO()
    csv.writer(text).writerows([map(inert, entries[0]), *(map(inert, entry.values()) for entry in entries)])
    return text.getvalue()
