"""What `finetune eval` found of a run, and of the base model. A measure is named by what it counts and by its data."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from finetune.evaluation.measures import CALLS, LOSS, PREFERENCES, SCORE, Line, LineMeasure, Result, accuracy_per
from finetune.evaluation.outcomes import estimate
from finetune.run.folder import RunFolder
from finetune.support.files import check_version, read_json, read_lines
from finetune.support.folders import settle

FORMAT_VERSION = 2  # the first judged only a chat's last turn
FILES = {"model": "predictions.jsonl", "base_model": "base_predictions.jsonl"}
MOST_LISTED = 50  # records in one of a report's lists


@dataclass(frozen=True)
class Evaluation:
    folder: Path
    summary: dict[str, Any]
    step: int | None  # of the weights
    role: str = "model"

    @property
    def found(self) -> dict[str, Any]:
        return dict(self.summary.get(self.role, {}))

    @property
    def base(self) -> "Evaluation | None":
        return replace(self, role="base_model", step=None) if "base_model" in self.summary else None

    @cached_property
    def lines(self) -> list[Line]:
        return read_lines(self.folder / FILES[self.role])

    @property
    def data(self) -> tuple[str, str]:
        """The file's name, and what tells it from another of that name or from another reading of it."""
        own, found = self.summary, self.found
        cut = own.get("max_length") if found.get("loss_by_position") else None
        tokens = found.get("vocabulary") if LOSS in self._values else None  # a loss is for each token
        name = Path(own.get("data") or self.folder.name).name + (f" ({own['split']})" if own.get("split") else "")
        reading = own.get("reading"), bool(found.get("turns")), bool(found.get("calls"))
        return name, str([own.get("data_fingerprint"), own.get("answer_pattern"), cut, reading, tokens])

    @cached_property
    def _values(self) -> dict[LineMeasure, float]:
        """The values that the summary has. The loss counts only where there is nothing else."""
        found = self.found
        group_by = self.summary.get("group_by") or "example"
        by_unit = {"example": found.get("example_accuracy"), group_by: found.get("accuracy")}
        for unit, value in self.summary.get("accuracy_per", {}).items():  # These include earlier groupings.
            if unit not in by_unit and self.role == "model":
                by_unit[unit] = value
            elif unit not in by_unit and (again := estimate(self.lines, accuracy_per(unit))):
                by_unit[unit] = again.value
        values = {accuracy_per(unit): by_unit[unit] for unit in sorted(by_unit, key=lambda unit: unit == "example")}
        values[PREFERENCES] = (found.get("pairs") or {}).get("accuracy")
        scorer = self.summary.get("scorer")
        for measure, estimated in (
            (accuracy_per("turn"), (found.get("turns") or {}).get("per turn")),
            (CALLS, (found.get("calls") or {}).get("arguments")),
            (replace(SCORE, name=f"score by {scorer}"), scorer and found.get("score")),
        ):
            if estimated:
                values[measure] = estimated["value"]
        known = {measure: value for measure, value in values.items() if value is not None}
        return {LOSS: found["loss"]} if "loss" in found and not known else known

    @cached_property
    def results(self) -> list[Result]:
        """Each has its count and its interval, unless the predictions are gone."""
        return [
            replace(estimate(self.lines, measure) or Result(measure, value), value=value)
            for measure, value in self._values.items()
        ]

    def value_of(self, measure: LineMeasure) -> float | None:
        return self._values.get(measure)

    def wrong(self) -> list[Line]:
        return [line for line in self.lines if line.get("correct") is False]


def read_evaluations(folder: RunFolder) -> list[Evaluation]:
    """Those with no --limit, oldest first: of the final model, or until then of the last checkpoint evaluated."""
    for place in folder.path.glob("eval/*/"):
        settle(place)
    paths, stored, whole = folder.path.glob("eval/*/summary.json"), folder.metadata(), []
    exported = stored.get("exported_step", stored.get("step")) if folder.state() == "finished" else None
    for path in sorted(paths, key=lambda path: path.stat().st_mtime):
        check_version(path, summary := read_json(path), FORMAT_VERSION)
        if not summary.get("limit"):
            whole.append(Evaluation(path.parent, summary, summary.get("checkpoint_step") or exported))
    step = max((each.step or 0 for each in whole), default=0) if exported is None else exported
    return list({each.data: each for each in whole if (each.step or 0) == step}.values())


def data_labels(evaluations: list[Evaluation]) -> dict[tuple[str, str], str]:
    """The file's name. Where several differ under it, its path, and a number if that is the same too."""
    paths = {each.data: str(each.summary.get("data") or each.folder.name) for each in evaluations}
    names = Counter(name for name, _ in paths)
    labels = {data: data[0] if names[data[0]] == 1 else path for data, path in sorted(paths.items())}
    counts, seen = Counter(labels.values()), Counter[str]()
    for data, label in labels.items():
        seen[label] += 1
        if counts[label] > 1:
            labels[data] = f"{label} #{seen[label]}"
    return labels
