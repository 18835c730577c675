"""What `finetune eval` found of a run, and of the base model. A measure is named by what it counts and by its data."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from finetune.evaluation.outcomes import Line, estimate
from finetune.run.folder import RunFolder
from finetune.support.files import check_version, read_json, read_lines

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
        tokens = found.get("vocabulary") if "loss" in self._values else None  # a loss is for each token
        name = Path(own.get("data") or self.folder.name).name + (f" ({own['split']})" if own.get("split") else "")
        reading = own.get("reading"), bool(found.get("turns")), bool(found.get("calls"))
        return name, str([own.get("data_fingerprint"), own.get("answer_pattern"), cut, reading, tokens])

    @cached_property
    def _values(self) -> dict[str, float]:
        """By measure, from the summary."""
        found, own = self.found, self.summary
        per = {"example": found.get("example_accuracy"), own.get("group_by") or "example": found.get("accuracy")}
        for unit, value in own.get("accuracy_per", {}).items():  # earlier groupings too
            if unit not in per:
                again = self.role != "model" and estimate(self.lines, f"accuracy per {unit}")
                per[unit] = value if self.role == "model" else again["value"] if again else None
        values = {f"accuracy per {unit}": per[unit] for unit in sorted(per, key=lambda unit: unit == "example")}
        values["accuracy of preferences"] = (found.get("pairs") or {}).get("accuracy")
        for name, estimated in (
            ("accuracy per turn", (found.get("turns") or {}).get("per turn")),
            ("accuracy of calls", (found.get("calls") or {}).get("arguments")),
            (f"score by {own.get('scorer')}", own.get("scorer") and found.get("score")),
        ):
            values[name] = estimated["value"] if estimated else None
        known = {name: value for name, value in values.items() if value is not None}
        return known or {"loss": found["loss"]} if "loss" in found else known

    @cached_property
    def figures(self) -> dict[str, dict[str, Any]]:
        """Each with its count and interval, unless the predictions are gone."""
        return {name: (estimate(self.lines, name) or {}) | {"value": value} for name, value in self._values.items()}

    def wrong(self) -> list[Line]:
        return [line for line in self.lines if line.get("correct") is False]


def read_evaluations(folder: RunFolder) -> list[Evaluation]:
    """Those with no --limit, oldest first: of the final model, or until then of the last checkpoint evaluated."""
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
