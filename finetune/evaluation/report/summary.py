"""Run folders, read into what a report shows."""

import contextlib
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

IsQueued = Callable[[RunFolder], object]  # asks the scheduler
# A run's metadata lists its objective's measures. These are for the runs whose metadata has no such list.
_UNLISTED_MEASURES = {
    "dpo": [Measure("eval_accuracy", "higher"), Measure("eval_margin", "higher", depends_on_settings=True)],
    "policy_gradient": [
        Measure("eval_clipped_share", "lower", depends_on_settings=True),
        Measure("eval_sampler_distance", "lower"),
    ],
}
_NAMES_ONLY = ("output_dir", "run_name", "wandb_group")


@dataclass(frozen=True)
class RunSummary:
    name: str
    state: str
    metadata: dict[str, Any]
    settings: dict[str, Any]
    lines: list[dict[str, Any]]
    evaluations: list[Evaluation]
    diagnosis: Diagnosis | None

    def curve(self, key: str) -> tuple[list[float], list[float]]:
        """A step with no target has no loss to draw. Nor does a loss on earlier validation data belong to it."""
        first = self._validated_since if key.startswith("eval_") else 0
        lines = [x for x in self.lines if x.get(key) is not None and x.get("target_tokens") != 0 and x["step"] >= first]
        return [line["step"] for line in lines], [line[key] for line in lines]

    @property
    def validation(self) -> str:
        return str(self.metadata.get("validation_fingerprint"))

    @cached_property
    def _identity(self) -> Identity:
        return Identity.from_stored(self.metadata.get("identity", {}))

    def measure(self, name: str) -> Measure:
        """Return one of its objective's metrics. Of one that the objective has not declared, nothing is assumed."""
        declared = [Measure(**each) for each in self.metadata.get("measures", ())]
        declared = declared or _UNLISTED_MEASURES.get(self._identity.objective.name, [])
        return next((each for each in declared if each.name == name), Measure(name, None, depends_on_settings=True))

    def meaning_of(self, measure: Measure) -> str:
        """Name what one of its validation figures measures. Two figures can be compared only if these are equal."""
        identity = self._identity
        data = [self.validation, self.settings.get("apply_instruct_masks") is False]
        of_script = identity.script.objective if identity.script else None
        is_cross_entropy = self.metadata.get(
            "validates_by_cross_entropy", identity.objective.is_plain and not of_script
        )
        if is_cross_entropy or not identity.weights:
            return digest(data)
        second_model: object = identity.weights.second_models
        is_named = self.settings.get("reference_name_or_path") or self.settings.get("teacher_name_or_path")
        if (
            second_model and identity.model.adapter and not is_named
        ):  # A new adapter's settings change nothing at first.
            second_model = [identity.weights.start, identity.model.config, identity.model.in_4bit]
        settings = [identity.objective.settings, of_script] if measure.depends_on_settings else None
        return digest([data, identity.objective.name, second_model, settings])

    @property
    def _validated_since(self) -> int:
        attempts = [*self.metadata.get("attempts", []), self.metadata][::-1]
        alike = list(itertools.takewhile(lambda x: str(x.get("validation_fingerprint")) == self.validation, attempts))
        return min(x.get("resumed_from_step", 0) for x in alike) if len(alike) < len(attempts) else 0

    def at_its_model(self, key: str) -> float | None:
        """At the step that it exported, or until then, the newest."""
        return dict(zip(*self.curve(key), strict=True)).get(self.metadata.get("exported_step", -1), self.last(key))

    @property
    def eval_loss(self) -> float | None:
        return self.at_its_model("eval_loss")

    @property
    def own_metrics(self) -> list[str]:
        """Those that its objective gave, in training and in validation."""
        lines = [line for line in self.lines if "loss" in line or "eval_loss" in line]
        names = dict.fromkeys(key for line in lines for key, x in line.items() if isinstance(x, float))
        return [name for name in names if name not in STEP_METRICS and not re.fullmatch(r"eval_(.*_)?loss", name)]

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


def _read(folder: RunFolder, name: str, is_queued: IsQueued) -> RunSummary:
    state = _state(folder, is_queued)
    recipe = next((path for path in (folder.recipe_file, folder.job / "recipe.yaml") if path.exists()), None)
    diagnosis = diagnose(folder) if state in ("failed", "dead") else None
    return RunSummary(
        name,
        state,
        folder.metadata(),
        read_yaml(recipe) if recipe else {},
        folder.metrics(),
        read_evaluations(folder),
        diagnosis,
    )


def _read_or_note(folder: RunFolder, name: str, is_queued: IsQueued) -> RunSummary:
    """One damaged run must not hide the rest of a sweep."""
    try:
        return _read(folder, name, is_queued)
    except UserError as error:
        log.warning(f"{name} is shown as unreadable. {error}")
        return RunSummary(name, "unreadable", {}, {}, [], [], None)


def runs_in(path: Path) -> list[Path]:
    """The path itself if it is a run, or else the runs in it."""

    def is_run(path: Path) -> bool:
        with contextlib.suppress(UserError):
            return RunFolder(path).is_run() or (RunFolder(path).job / "recipe.yaml").exists()
        return True  # of a later format

    return [path] if is_run(path) else [child for child in sorted(path.glob("*/")) if child.is_dir() and is_run(child)]


def read_runs(paths: list[Path], is_queued: IsQueued) -> list[RunSummary]:
    found: dict[Path, Path] = {}
    for path in paths:
        if not (inside := runs_in(path)):
            raise UserError(f"There is no run in {path}. Give the output_dir of a run or of a sweep.")
        found |= {child.resolve(): child for child in inside}
    distinct = len({path.name for path in found}) == len(found)
    names = {path: whole.name if distinct else str(path) for whole, path in found.items()}
    return [_read_or_note(RunFolder(path), name, is_queued) for path, name in names.items()]


def differing(runs: list[RunSummary]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key not in _NAMES_ONLY)
    return [key for key in keys if len({repr(run.settings.get(key)) for run in runs}) > 1]
