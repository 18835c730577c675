"""What `finetune eval` found of a run. A measure is named by what it counts and by its data."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.runs.folder import RunFolder
from finetune.system.storage import check_version, read_json, read_lines

MOST_WRONG = 50  # answers that a report lists for each evaluation


@dataclass(frozen=True)
class Evaluation:
    folder: Path
    summary: dict[str, Any]
    step: int | None  # of the weights

    @property
    def data(self) -> tuple[str, str]:
        """The file's name, and what tells it from another of that name or from another reading of it."""
        own = self.summary
        cut = own.get("max_length") if own.get("model", {}).get("loss_by_position") else None
        tokens = own.get("model", {}).get("vocabulary") if "loss" in self.figures else None  # a loss is for each token
        name = Path(own.get("data") or self.folder.name).name + (f" ({own['split']})" if own.get("split") else "")
        return name, str([own.get("data_fingerprint"), own.get("answer_pattern"), cut, own.get("reading"), tokens])

    @property
    def figures(self) -> dict[str, float]:
        found = self.summary.get("model", {})
        first_form = {self.summary.get("group_by") or "example": found.get("accuracy")}
        per = {"example": found.get("example_accuracy")} | self.summary.get("accuracy_per", first_form)
        figures = {f"accuracy per {unit}": per[unit] for unit in sorted(per, key=lambda unit: unit == "example")}
        figures["accuracy of preferences"] = (found.get("pairs") or {}).get("accuracy")
        figures = {name: value for name, value in figures.items() if value is not None}
        return figures or {"loss": found["loss"]} if "loss" in found else figures

    def wrong(self) -> list[dict[str, Any]]:
        return [line for line in read_lines(self.folder / "predictions.jsonl") if line.get("correct") is False]


def read_evaluations(folder: RunFolder) -> list[Evaluation]:
    """Those with no --limit, oldest first: of the final model, or until then of the last checkpoint evaluated."""
    paths, stored, whole = folder.path.glob("eval/*/summary.json"), folder.metadata(), []
    exported = stored.get("exported_step", stored.get("step")) if folder.state() == "finished" else None
    for path in sorted(paths, key=lambda path: path.stat().st_mtime):
        check_version(path, summary := read_json(path), 1)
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
