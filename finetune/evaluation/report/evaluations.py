"""This module reads what `finetune eval` wrote about a run and about its base model.

In a report, a measure is named by what it counts and by the data that it was taken on.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from finetune.evaluation.journal import Line
from finetune.evaluation.measures import CALLS, F1, LOSS, PREFERENCES, SCORE, LineMeasure, Result, accuracy_per
from finetune.evaluation.outcomes import estimate
from finetune.run.folder import RunFolder
from finetune.support.files import check_version, read_json, read_lines
from finetune.support.folders import settle

FORMAT_VERSION = 2  # Version 1 judged only a chat's last turn.
FILES = {"model": "predictions.jsonl", "base_model": "base_predictions.jsonl"}
MOST_LISTED = 50  # Each of a report's lists shows at most this many records.

# This is a data file's name, and a text that tells it from another file of that name or another reading of the file.
DataKey = tuple[str, str]


@dataclass(frozen=True)
class Evaluation:
    """An evaluation is one model's part of the results in `folder`."""

    folder: Path
    summary: dict[str, Any]
    step: int | None  # The evaluated weights are from this step.
    role: str = "model"  # The role is "model" or "base_model".

    @property
    def figures(self) -> dict[str, Any]:
        """Return this model's part of the summary."""
        return dict(self.summary.get(self.role, {}))

    @property
    def base(self) -> "Evaluation | None":
        """Return the base model's evaluation in the same folder, if there is one."""
        return replace(self, role="base_model", step=None) if "base_model" in self.summary else None

    @cached_property
    def lines(self) -> list[Line]:
        return read_lines(self.folder / FILES[self.role])

    @property
    def data(self) -> DataKey:
        """Return what was evaluated on. Two evaluations can be compared only if they agree in this."""
        summary = self.summary
        figures = self.figures
        name = Path(summary.get("data") or self.folder.name).name
        if summary.get("split"):
            name += f" ({summary['split']})"
        max_length = summary.get("max_length") if figures.get("loss_by_position") else None
        # A loss is a mean over tokens, so it depends on the vocabulary.
        vocabulary = figures.get("vocabulary") if LOSS in self._values else None
        reading = (summary.get("reading"), bool(figures.get("turns")), bool(figures.get("calls")))
        details = [summary.get("data_fingerprint"), summary.get("answer_pattern"), max_length, reading, vocabulary]
        return name, str(details)

    def _accuracy_by_unit(self) -> dict[str, float | None]:
        """Return the accuracy under each grouping that these predictions have been scored by, now or earlier."""
        figures = self.figures
        group_by = self.summary.get("group_by") or "example"
        by_unit = {"example": figures.get("example_accuracy"), group_by: figures.get("accuracy")}
        for unit, value in self.summary.get("accuracy_per", {}).items():
            if unit in by_unit:
                continue
            if self.role == "model":
                by_unit[unit] = value
            elif result := estimate(self.lines, accuracy_per(unit)):  # The summary holds only the model's values.
                by_unit[unit] = result.value
        return by_unit

    @cached_property
    def _values(self) -> dict[LineMeasure, float]:
        """Return the values that the summary has. The loss counts only where there is nothing else."""
        figures = self.figures
        by_unit = self._accuracy_by_unit()
        example_last = sorted(by_unit, key=lambda unit: unit == "example")
        values = {accuracy_per(unit): by_unit[unit] for unit in example_last}
        values[PREFERENCES] = (figures.get("pairs") or {}).get("accuracy")
        scorer = self.summary.get("scorer")
        stored_results = {
            accuracy_per("turn"): (figures.get("turns") or {}).get("per turn"),
            F1: figures.get("f1"),
            CALLS: (figures.get("calls") or {}).get("arguments"),
            replace(SCORE, name=f"score by {scorer}"): figures.get("score") if scorer else None,
        }
        for measure, result in stored_results.items():
            if result:
                values[measure] = result["value"]
        known = {measure: value for measure, value in values.items() if value is not None}
        if not known and "loss" in figures:
            return {LOSS: figures["loss"]}
        return known

    @cached_property
    def results(self) -> list[Result]:
        """Return the summary's values. Each has its count and its interval, unless the predictions are gone."""
        results = []
        for measure, value in self._values.items():
            estimated = estimate(self.lines, measure)
            results.append(replace(estimated, value=value) if estimated else Result(measure, value))
        return results

    def value_of(self, measure: LineMeasure) -> float | None:
        return self._values.get(measure)

    def wrong(self) -> list[Line]:
        """Return the predictions that were judged wrong."""
        return [line for line in self.lines if line.get("correct") is False]


def read_evaluations(folder: RunFolder) -> list[Evaluation]:
    """Return the evaluations of a run's final model, oldest first, without those that had a `--limit`.

    Until the run has finished, return those of the latest checkpoint that was evaluated.
    """
    for results_folder in folder.path.glob("eval/*/"):
        settle(results_folder)
    metadata = folder.metadata()
    exported_step = metadata.get("exported_step", metadata.get("step")) if folder.state() == "finished" else None
    evaluations = []
    for path in sorted(folder.path.glob("eval/*/summary.json"), key=lambda path: path.stat().st_mtime):
        summary = read_json(path)
        check_version(path, summary, FORMAT_VERSION)
        if not summary.get("limit"):
            evaluations.append(Evaluation(path.parent, summary, summary.get("checkpoint_step") or exported_step))
    step = exported_step
    if step is None:
        step = max((evaluation.step or 0 for evaluation in evaluations), default=0)
    newest_by_data = {evaluation.data: evaluation for evaluation in evaluations if (evaluation.step or 0) == step}
    return list(newest_by_data.values())


def data_labels(evaluations: list[Evaluation]) -> dict[DataKey, str]:
    """Return a distinct label for each set of data.

    A label is the file's name. Where several sets share a name, it is the path, with a number if they share that too.
    """
    paths = {each.data: str(each.summary.get("data") or each.folder.name) for each in evaluations}
    name_counts = Counter(name for name, _ in paths)
    labels = {}
    for data, path in sorted(paths.items()):
        name, _ = data
        labels[data] = name if name_counts[name] == 1 else path
    label_counts = Counter(labels.values())
    seen: Counter[str] = Counter()
    for data, label in labels.items():
        seen[label] += 1
        if label_counts[label] > 1:
            labels[data] = f"{label} #{seen[label]}"
    return labels
