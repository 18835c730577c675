"""Validation gives the exact loss and the objective's metrics on held-out data, sample replies, and the best step."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from finetune.batching.order import members
from finetune.config.recipe import Recipe
from finetune.data.files.inputs import Inputs
from finetune.data.files.sources import KINDS
from finetune.data.records.fields import Fields
from finetune.data.records.prompts import read_prompts
from finetune.data.records.record import Record
from finetune.data.shards.mixture import Dataset
from finetune.data.steps import plan_rows
from finetune.engine.decoding.sampler import Sampling
from finetune.learner.learner import Learner
from finetune.models.checkpoint.format import Checkpoint, checkpoint_path
from finetune.run.run import Run
from finetune.run.second_model import Scores, Wanted
from finetune.sampling.episodes import Episode, Player
from finetune.support.console import log
from finetune.support.errors import UserError, nearest
from finetune.support.files import read_lines, write_lines
from finetune.support.measure import Measure
from finetune.support.text import kind_of

_ROWS_AT_ONCE = 64
MOST_SAMPLES = 32
_SHOWN = 200  # So many characters of a prompt's end are stored, and so many of a reply are printed.


# The loss.


@dataclass
class _Sums:
    """The totals of one dataset. Dividing the loss or a metric by `count` gives its mean."""

    loss: float = 0.0
    count: float = 0.0  # What the loss is a mean over.
    targets: int = 0
    metrics: dict[str, float] = field(default_factory=lambda: defaultdict(float))


def validation_rows(dataset: Dataset, max_rows: int | None) -> list[list[int]]:
    """Return evenly spaced rows, in sets that must stay together. A book's claims lie side by side."""
    count = len(dataset.shards)
    rows = np.linspace(0, count - 1, min(count, max_rows or count)).round().astype(int)
    if not np.bincount(dataset.index.row, dataset.targets, count)[rows].any():
        raise UserError(
            f"The {len(rows)} rows chosen from {dataset.shards.location} have no target. Raise max_eval_rows."
        )
    units = dataset.row_units(1) if dataset.index.columns else np.arange(count)
    rows = np.flatnonzero(np.isin(units, units[rows]))
    groups = dataset.index.row_groups()
    sets = [rows[places].tolist() for places in members(units[rows])]
    return sorted(sets, key=lambda together: (groups[together[0]], together[0]))


def rows_to_score(run: Run, datasets: list[Dataset]) -> Wanted:
    """Return the rows for which validation needs the second model's scores."""
    if run.objective.for_validation().is_plain:
        return []
    limit = run.recipe.max_eval_rows
    return [(dataset, [row for rows in validation_rows(dataset, limit) for row in rows]) for dataset in datasets]


def metric_names(datasets: list[Dataset], prefix: str = "eval") -> list[str]:
    """Name the loss over all datasets, the count of targets, and with several datasets, each one's own loss."""
    names = [dataset.shards.location.rstrip("/").rpartition("/")[2] for dataset in datasets]
    if len(set(names)) < len(names):
        names = [dataset.shards.location.strip("/").replace("/", "_") for dataset in datasets]
    by_dataset = [f"{prefix}_{name}_loss" for name in names] if len(names) > 1 else []
    return [f"{prefix}_loss", f"{prefix}_target_tokens", *by_dataset]


def validate(
    run: Run,
    learner: Learner,
    datasets: list[Dataset],
    scores: Scores | None,
    prefix: str,
    after_micro_batch: Callable[[], None],
) -> dict[str, float]:
    """Return the metrics of the present weights on some datasets. Their names begin with `prefix`."""
    each = [_sums_of(run, learner, dataset, scores, after_micro_batch) for dataset in datasets]
    count = sum(sums.count for sums in each)
    overall = [sum(sums.loss for sums in each) / count, sum(sums.targets for sums in each)]
    by_dataset = [sums.loss / sums.count for sums in each]
    metrics = dict(zip(metric_names(datasets, prefix), overall + by_dataset, strict=False))
    of_objective: dict[str, float] = defaultdict(float)
    for sums in each:
        for name, value in sums.metrics.items():
            of_objective[f"{prefix}_{name}"] += value / count
    return metrics | of_objective


def _batches(sets: list[list[int]]) -> Iterator[list[tuple[int, int]]]:
    """Join sets of rows into batches. An entry is (dataset, row), as `plan_rows` takes it, for a single dataset."""
    batch: list[tuple[int, int]] = []
    for number, rows in enumerate(sets, 1):
        batch += [(0, row) for row in rows]
        if len(batch) >= _ROWS_AT_ONCE or number == len(sets):
            yield batch
            batch = []


@torch.no_grad()
def _sums_of(
    run: Run, learner: Learner, dataset: Dataset, scores: Scores | None, after_micro_batch: Callable[[], None]
) -> _Sums:
    objective = run.objective.for_validation()
    sums = _Sums()
    for rows in _batches(validation_rows(dataset, run.recipe.max_eval_rows)):
        step = plan_rows([dataset], rows, learner.planner, learner.rank)
        if scores and not objective.is_plain:
            scores.attach(step, [dataset])
        prepared = objective.prepare(step, learner)
        count = objective.count(step)
        for share in learner.shares(prepared.step, objective):
            sums.loss += float(share) * count
        for _ in prepared.step.micro_batches:
            after_micro_batch()
        for name, value in (prepared.metrics | learner.metrics).items():
            sums.metrics[name] += value * count
        sums.count += count
        sums.targets += step.work.targets
    (sums.loss,) = learner.world.all_reduce([sums.loss])
    return sums


# Sample replies.


def sample_records(recipe: Recipe) -> list[Record]:
    """Read `sample_prompts`. An entry is a question, unless it is one word that ends as a data file does."""
    records: list[Record] = []
    for number, entry in enumerate(recipe.sample_prompts, 1):
        if len(entry.split()) == 1 and kind_of(Path(entry)) in KINDS:
            records += itertools.islice(Inputs([entry], None, Fields()), MOST_SAMPLES + 1)
        else:
            records.append(Record(f"sample_prompts, entry {number}", {"prompt": entry}, 0))
    if len(records) > MOST_SAMPLES:
        raise UserError(f"sample_prompts has over {MOST_SAMPLES} prompts. Give fewer, and run `finetune eval` on all.")
    if records and not (recipe.data or recipe.tokenized_mds_validation):
        raise UserError("sample_prompts are answered at each validation. Set tokenized_mds_validation, or remove them.")
    return records


def sample_line(episode: Episode, backend: Any) -> dict[str, Any]:
    """Return a reply as a line of `samples.jsonl`, without its step."""
    prompt = episode.prompt
    asked = prompt.history[-1]["content"] if prompt.history else backend.decode(prompt.ids[-_SHOWN:].tolist())
    line = {"place": prompt.record.place, "prompt_end": asked[-_SHOWN:]}
    return line | {"reply": episode.text, "finish_reason": episode.finish_reason}


class Samples:
    """A few greedy replies at each validation, so that the user can read what the loss stands for."""

    def __init__(self, learner: Learner, file: Path) -> None:
        self.learner = learner
        self.file = file
        records = sample_records(learner.recipe)
        self.prompts = read_prompts(records, Fields(), learner.chat_encoder) if records else []

    def _greedy_lines(self) -> list[dict[str, Any]]:
        learner = self.learner
        encoder = learner.chat_encoder
        vocabulary = encoder.backend.get_vocab_size()
        sampling = Sampling(learner.recipe.sample_max_new_tokens, 0, 1, vocabulary, learner.source.stop_strings)
        player = Player(encoder, frozenset(learner.source.stop_ids))
        episodes = learner.play([Episode(prompt) for prompt in self.prompts], player, sampling)
        return [sample_line(episode, encoder.backend) for episode in episodes]

    def log(self, step: int, others: list[dict[str, Any]], write: bool) -> None:
        """Sample and print a reply to each prompt. With `write`, store those and the `others` of an online run."""
        own = self._greedy_lines() if self.prompts else []
        for line in own or others[:1]:
            log.info(f"step {step}  {line['prompt_end'][-60:]!r} -> {line['reply'][:_SHOWN]!r}")
        lines = [{"step": step} | line for line in (*own, *others)]
        if write and lines:
            self.learner.world.first(lambda: self._write(step, lines))

    def _write(self, step: int, lines: list[dict[str, Any]]) -> None:
        """Store a step's replies. A resumed run takes some steps again, so replies from this step on are dropped."""
        write_lines(self.file, [line for line in read_lines(self.file) if line["step"] < step] + lines)


# The best so far.


@dataclass
class Best:
    """Which step has had the best value of a validation metric. With no `measure`, none is sought."""

    measure: Measure | None
    run: Path
    data: str  # It names the validation data, since values on other data cannot be compared.
    value: float | None = None
    step: int | None = None
    elsewhere: str | None = None  # The folder of its run, if this run was resumed from another's checkpoint.
    first_step: int = 0  # Earlier steps were validated on other data.

    @property
    def path(self) -> Path | None:
        return None if self.step is None else checkpoint_path(Path(self.elsewhere or self.run), self.step)

    def consider(self, step: int, metrics: dict[str, Any]) -> bool:
        """Take note of a validation. Returns whether it is the best so far."""
        if not self.measure or self.measure.name not in metrics or step < self.first_step:
            return False
        value = metrics[self.measure.name]
        if self.value is not None and not self.measure.is_improvement(value - self.value):
            return False
        self.value = value
        self.step = step
        self.elsewhere = None
        return True

    def in_order(self, history: list[dict[str, Any]]) -> list[tuple[int, float, Path]]:
        """Return the step, value and checkpoint of the best validation, and then of the others from better to worse."""
        measure = self.measure
        assert self.step is not None and self.value is not None and self.path and measure
        lines = [line for line in history if measure.name in line and self.first_step <= line["step"] != self.step]
        lines.sort(key=lambda line: measure.sort_key(line[measure.name]))
        others = [(line["step"], line[measure.name], checkpoint_path(self.run, line["step"])) for line in lines]
        return [(self.step, self.value, self.path), *others]

    def to_manifest(self) -> dict[str, Any]:
        best = {"best_metric": self.value, "best_step": self.step, "best_elsewhere": self.elsewhere}
        return best | {"best_data": self.data, "best_since": self.first_step}

    def restore(self, checkpoint: Checkpoint, history: list[dict[str, Any]]) -> None:
        """Take up the best step that a checkpoint records. `history` is the run's lines of metrics."""
        stored = checkpoint.manifest["trainer"]
        if stored["best_step"] is not None and stored.get("best_data", self.data) != self.data:
            log.warning("The validation data has changed, so the best step is sought among the later ones.")
            self.first_step = checkpoint.step + 1
            return
        self.first_step = stored.get("best_since", 0)
        if stored["best_step"] is not None or not self.measure:  # Otherwise no checkpoint has that value.
            self.value = stored["best_metric"]
            self.step = stored["best_step"]
        home = checkpoint.path.resolve().parent
        self.elsewhere = stored["best_elsewhere"] or (None if home == self.run.resolve() else str(home))
        for line in history:
            if line["step"] == checkpoint.step:  # That step was validated after it was saved.
                self.consider(checkpoint.step, line)


def check_metric(metric: str | None, names: Collection[str]) -> None:
    if metric not in names:
        hint = nearest(metric or "", names)
        raise UserError(f"metric_for_best_model names no metric.{hint} There are: {', '.join(names)}.")
