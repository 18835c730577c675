"""Which checkpoint is the best so far, by a validation metric."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.models.checkpoint.format import Checkpoint, checkpoint_path
from finetune.support.console import log
from finetune.support.errors import UserError, nearest


@dataclass
class Best:
    metric: str | None
    greater_is_better: bool
    run: Path
    data: str  # names the validation data, since values on other data cannot be compared
    value: float | None = None
    step: int | None = None
    elsewhere: str | None = None  # the folder of its run, if this one was resumed from another's checkpoint
    first_step: int = 0  # earlier ones were validated on other data

    @property
    def path(self) -> Path | None:
        return None if self.step is None else checkpoint_path(Path(self.elsewhere or self.run), self.step)

    def consider(self, step: int, metrics: dict[str, Any]) -> bool:
        """Take note of a validation. Returns whether it is the best so far."""
        if self.metric not in metrics or step < self.first_step:
            return False
        value = metrics[self.metric]
        if self.value is not None and (value <= self.value if self.greater_is_better else value >= self.value):
            return False
        self.value, self.step, self.elsewhere = value, step, None
        return True

    def in_order(self, history: list[dict[str, Any]]) -> list[tuple[int, float, Path]]:
        """The step, value and checkpoint of the best validation, and then of the others from better to worse."""
        assert self.step is not None and self.value is not None and self.path and self.metric
        lines = [line for line in history if self.metric in line and self.first_step <= line["step"] != self.step]
        others = [(line["step"], line[self.metric], checkpoint_path(self.run, line["step"])) for line in lines]
        return [(self.step, self.value, self.path), *sorted(others, key=lambda x: x[1], reverse=self.greater_is_better)]

    def describe(self) -> dict[str, Any]:
        found = {"best_metric": self.value, "best_step": self.step, "best_elsewhere": self.elsewhere}
        return found | {"best_data": self.data, "best_since": self.first_step}

    def restore(self, checkpoint: Checkpoint, history: list[dict[str, Any]]) -> None:
        stored, home = checkpoint.manifest["trainer"], checkpoint.path.resolve().parent
        if stored["best_step"] is not None and stored.get("best_data", self.data) != self.data:
            log.warning(f"The validation data has changed, so the best {self.metric} is sought among the later steps.")
            self.first_step = checkpoint.step + 1
            return
        self.first_step = stored.get("best_since", 0)
        if stored["best_step"] is not None or not self.metric:  # otherwise no checkpoint has that value
            self.value, self.step = stored["best_metric"], stored["best_step"]
        self.elsewhere = stored["best_elsewhere"] or (None if home == self.run.resolve() else str(home))
        for line in history:
            if line["step"] == checkpoint.step:  # validated after it was saved
                self.consider(checkpoint.step, line)


def check_metric(metric: str | None, names: Collection[str]) -> None:
    if metric not in names:
        hint = nearest(metric or "", names)
        raise UserError(f"metric_for_best_model names no metric.{hint} There are: {', '.join(names)}.")
