"""This module finds run folders, and reads each into a `RunSummary`, which holds all that a report shows of it."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from finetune.config.files import read_yaml
from finetune.evaluation.report.evaluations import Evaluation, read_evaluations
from finetune.run.diagnosis import Diagnosis, diagnose
from finetune.run.folder import STEP_METRICS, RunFolder
from finetune.run.identity import Identity
from finetune.support.console import log
from finetune.support.errors import UserError
from finetune.support.files import digest
from finetune.support.measure import Measure

IsQueued = Callable[[RunFolder], object]  # This function asks the scheduler whether it still has the run's job.
# A run's metadata lists its objective's measures. These are for the runs whose metadata has no such list.
_UNLISTED_MEASURES = {
    "dpo": [Measure("eval_accuracy", "higher"), Measure("eval_margin", "higher", depends_on_settings=True)],
    "policy_gradient": [
        Measure("eval_clipped_share", "lower", depends_on_settings=True),
        Measure("eval_sampler_distance", "lower"),
    ],
}
# These settings only name a run, so a report does not list them as differences.
_NAMES_ONLY = ("output_dir", "run_name", "wandb_group")


@dataclass(frozen=True)
class RunSummary:
    """A summary holds one run's recipe as `settings`, its logged metrics as `lines`, and its other records."""

    name: str
    state: str
    metadata: dict[str, Any]
    settings: dict[str, Any]
    lines: list[dict[str, Any]]
    evaluations: list[Evaluation]
    diagnosis: Diagnosis | None

    def curve(self, key: str) -> tuple[list[float], list[float]]:
        """Return the steps at which a metric was logged, and its values there.

        Steps with no target are left out, since they have no loss. So are figures on earlier validation data.
        """
        first_step = self._validated_since if key.startswith("eval_") else 0
        lines = [
            line
            for line in self.lines
            if line.get(key) is not None and line.get("target_tokens") != 0 and line["step"] >= first_step
        ]
        return [line["step"] for line in lines], [line[key] for line in lines]

    @property
    def validation(self) -> str:
        """Return the fingerprint of the run's validation data."""
        return str(self.metadata.get("validation_fingerprint"))

    @cached_property
    def _identity(self) -> Identity:
        return Identity.from_stored(self.metadata.get("identity", {}))

    def measure(self, name: str) -> Measure:
        """Return a metric of the run's objective. Nothing is assumed about one that the objective has not declared."""
        declared = [Measure(**fields) for fields in self.metadata.get("measures", ())]
        declared = declared or _UNLISTED_MEASURES.get(self._identity.objective.name, [])
        for measure in declared:
            if measure.name == name:
                return measure
        return Measure(name, None, depends_on_settings=True)

    def meaning_of(self, measure: Measure) -> str:
        """Return a digest of what a validation figure measures. Two figures are comparable only if these are equal."""
        identity = self._identity
        data = [self.validation, self.settings.get("apply_instruct_masks") is False]
        script_objective = identity.script.objective if identity.script else None
        is_plain = identity.objective.is_plain and not script_objective
        is_cross_entropy = self.metadata.get("validates_by_cross_entropy", is_plain)
        if is_cross_entropy or not identity.weights:
            return digest(data)
        second_model: object = identity.weights.second_models
        names_second_model = self.settings.get("reference_name_or_path") or self.settings.get("teacher_name_or_path")
        if second_model and identity.model.adapter and not names_second_model:
            # The second model is the run's starting point, which a new adapter's settings do not change.
            second_model = [identity.weights.start, identity.model.config, identity.model.in_4bit]
        settings = [identity.objective.settings, script_objective] if measure.depends_on_settings else None
        return digest([data, identity.objective.name, second_model, settings])

    @property
    def _validated_since(self) -> int:
        """Return the step since which the run has had its present validation data."""

        def has_present_data(attempt: dict[str, Any]) -> bool:
            return str(attempt.get("validation_fingerprint")) == self.validation

        attempts = [*self.metadata.get("attempts", []), self.metadata]
        recent = list(itertools.takewhile(has_present_data, reversed(attempts)))
        if len(recent) == len(attempts):
            return 0
        return min(attempt.get("resumed_from_step", 0) for attempt in recent)

    def at_exported_step(self, key: str) -> float | None:
        """Return a metric at the step whose weights the run exported, or else the metric's newest value."""
        steps, values = self.curve(key)
        by_step = dict(zip(steps, values, strict=True))
        return by_step.get(self.metadata.get("exported_step", -1), self.last(key))

    @property
    def eval_loss(self) -> float | None:
        return self.at_exported_step("eval_loss")

    @property
    def objective_metrics(self) -> list[str]:
        """Return the names of the metrics that the run's objective gave, in training and in validation."""
        lines = [line for line in self.lines if "loss" in line or "eval_loss" in line]
        names = dict.fromkeys(name for line in lines for name, value in line.items() if isinstance(value, float))
        return [name for name in names if name not in STEP_METRICS and not re.fullmatch(r"eval_(.*_)?loss", name)]

    def last(self, key: str) -> float | None:
        """Return a metric's newest value."""
        _, values = self.curve(key)
        return values[-1] if values else None

    @property
    def step(self) -> int:
        return max((line["step"] for line in self.lines), default=0)


def _state(folder: RunFolder, is_queued: IsQueued) -> str:
    """Return a run's state, from its folder and from the scheduler."""
    state = folder.state()
    if not state and folder.is_run():
        state = "unknown"  # The run's metadata is lost.
    if state in ("running", "finished"):
        return state
    try:
        if is_queued(folder):
            return "queued"
    except UserError:  # A report may be read far from the scheduler.
        return state or "submitted"
    return state or "failed"  # With no state, the job ended before training began.


def _read(folder: RunFolder, name: str, is_queued: IsQueued) -> RunSummary:
    state = _state(folder, is_queued)
    recipe_file = next((path for path in (folder.recipe_file, folder.job / "recipe.yaml") if path.exists()), None)
    diagnosis = diagnose(folder) if state in ("failed", "dead") else None
    return RunSummary(
        name=name,
        state=state,
        metadata=folder.metadata(),
        settings=read_yaml(recipe_file) if recipe_file else {},
        lines=folder.metrics(),
        evaluations=read_evaluations(folder),
        diagnosis=diagnosis,
    )


def _read_or_warn(folder: RunFolder, name: str, is_queued: IsQueued) -> RunSummary:
    """Read a run, or mark it as unreadable. One damaged run must not hide the rest of a sweep."""
    try:
        return _read(folder, name, is_queued)
    except UserError as error:
        log.warning(f"{name} is shown as unreadable. {error}")
        return RunSummary(name, "unreadable", metadata={}, settings={}, lines=[], evaluations=[], diagnosis=None)


def _is_run(path: Path) -> bool:
    """Return whether a folder holds a run, or a job that has not started one yet."""
    try:
        folder = RunFolder(path)
        return folder.is_run() or (folder.job / "recipe.yaml").exists()
    except UserError:  # The folder holds a run of a later format.
        return True


def runs_in(path: Path) -> list[Path]:
    """Return the path itself if it is a run, or else the runs in it."""
    if _is_run(path):
        return [path]
    return [child for child in sorted(path.glob("*/")) if child.is_dir() and _is_run(child)]


def read_runs(paths: list[Path], is_queued: IsQueued) -> list[RunSummary]:
    """Read each run in these paths once. Runs are named by their folders, or by their paths if two names are equal."""
    given_by_real: dict[Path, Path] = {}
    for path in paths:
        inside = runs_in(path)
        if not inside:
            raise UserError(f"There is no run in {path}. Give the output_dir of a run or of a sweep.")
        given_by_real |= {child.resolve(): child for child in inside}
    names_differ = len({real.name for real in given_by_real}) == len(given_by_real)
    names = {given: real.name if names_differ else str(given) for real, given in given_by_real.items()}
    return [_read_or_warn(RunFolder(path), name, is_queued) for path, name in names.items()]


def differing(runs: list[RunSummary]) -> list[str]:
    """Return the keys of the settings that are not the same in all runs."""
    keys = dict.fromkeys(key for run in runs for key in run.settings if key not in _NAMES_ONLY)
    return [key for key in keys if len({repr(run.settings.get(key)) for run in runs}) > 1]
