"""A second model is a teacher, a reference or a sampler. It scores the data once, and is then freed.

The scores lie on disk beside the run, where other runs find them, and a pass that was killed goes on from there on any
layout. Each file holds the losses of a fixed set of rows, with NaN for those that no run has needed yet; or else the
last hidden states of one row. A file appears whole or not at all, beside its checksum.
"""

import contextlib
import functools
import gc
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
import xxhash

from finetune.batching.step import Step
from finetune.data.shards.mixture import Dataset
from finetune.data.steps import plan_rows
from finetune.engine.head import Head
from finetune.engine.parallel.apply import compute_dtype
from finetune.learner.learner import Learner, Workload
from finetune.models.build import empty_model
from finetune.models.model import Model
from finetune.models.rounding import precision_name
from finetune.run.run import Run
from finetune.support.console import counted, log
from finetune.support.errors import RunError, UserError
from finetune.support.files import atomic_file, digest, write_json, write_text
from finetune.support.secrets import redact
from finetune.support.store import KeyedStore

SCORES_FORMAT = "long-finetune/teacher-losses"
SCORES_FOLDER = "teacher-losses"
SCORES_VERSION = 2  # Version 1 has no checksums, and serves only the runs that began with it.
ROWS_PER_FILE = 64
_STATES_AT_ONCE = 2**26  # At most this many numbers of hidden states are scored at once.

Wanted = list[tuple[Dataset, list[int]]]  # Some rows of each of some datasets.


@dataclass(frozen=True)
class ScoreFiles:
    """One model's scores of one dataset."""

    dataset: Dataset
    store: KeyedStore
    name: str  # It names the model, and what the model gives.
    version: int
    width: int = 0  # The size of a hidden state, if the files hold those.

    @cached_property
    def order(self) -> np.ndarray:
        """The rows in the order of the files. Rows that share a prefix lie side by side, to be scored together."""
        return np.argsort(self.dataset.index.row_groups(), kind="stable")

    @cached_property
    def key(self) -> list[object]:
        data = self.dataset.index.fingerprint, self.dataset.use_mask, self.order.tolist(), self._rows_per_file
        return [self.version, self.name, *data]

    @cached_property
    def folder(self) -> Path:
        return self.store.path(self.key)

    def targets(self, row: int) -> int:
        """Return how many targets a row has."""
        _, span = self._locate(row)
        return int(span.stop - span.start)

    def unscored(self, rows: list[int]) -> list[int]:
        """Return those of the rows that have no scores yet. `rows` must be in the order of the files."""
        load = functools.lru_cache(1)(self._load)
        unscored = []
        for row in rows:
            number, span = self._locate(row)
            if self._part(load(number), span) is None:
                unscored.append(row)
        return unscored

    def read(self, row: int) -> np.ndarray:
        """Return a row's losses, (targets,), or its hidden states, (targets, width)."""
        number, span = self._locate(row)
        scores = self._part(self._load(number), span)
        if scores is None:
            raise RunError(f"{self._path(number)} was removed or damaged. Run the same command again to restore it.")
        return scores

    def write(self, rows: list[int], scores: np.ndarray) -> None:
        """Store the scores of some rows. `scores` has those of one row after those of another."""
        files: dict[int, np.ndarray] = {}
        ends = np.cumsum([self.targets(row) for row in rows])
        for row, of_row in zip(rows, np.split(scores, ends[:-1]), strict=True):
            number, span = self._locate(row)
            if self.width:
                files[number] = of_row
                continue
            if number not in files:
                stored = self._load(number)
                files[number] = np.full(self._count(number), np.nan, np.float32) if stored is None else np.array(stored)
            files[number][span] = of_row
        for number, values in files.items():
            write_text(self._path(number).with_suffix(".xxh3"), xxhash.xxh3_64_hexdigest(values.tobytes()))
            with atomic_file(self._path(number)) as file:
                np.save(file, values)

    @property
    def _rows_per_file(self) -> int:
        return 1 if self.width else ROWS_PER_FILE

    @cached_property
    def _places(self) -> np.ndarray:
        """Each row's place in `order`."""
        return np.argsort(self.order)

    @cached_property
    def _starts(self) -> np.ndarray:
        """How many targets come before each place in the order."""
        counts = np.bincount(self.dataset.index.row, self.dataset.targets, len(self.order)).astype(np.int64)
        return np.r_[0, np.cumsum(counts[self.order])]

    def _path(self, number: int) -> Path:
        return self.folder / f"{number:06}.npy"

    def _count(self, number: int) -> int:
        """Return how many targets a file has."""
        first = number * self._rows_per_file
        stop = min(first + self._rows_per_file, len(self.order))
        return int(self._starts[stop] - self._starts[first])

    def _locate(self, row: int) -> tuple[int, slice]:
        """Return the number of a row's file, and where its scores lie in that file."""
        place = int(self._places[row])
        number, within = divmod(place, self._rows_per_file)
        start_of_file = self._starts[place - within]
        start, stop = self._starts[place : place + 2] - start_of_file
        return number, slice(start, stop)

    def _load(self, number: int) -> np.ndarray | None:
        """Map a file, so that a rank holds only the states that it uses. Returns None if it is missing or damaged."""
        with contextlib.suppress(OSError, ValueError, EOFError):
            stored = np.load(self._path(number), "r")
            if self.version > 1:
                is_whole = self._path(number).with_suffix(".xxh3").read_text() == xxhash.xxh3_64_hexdigest(stored.data)
            else:
                is_whole = stored.any()
            shape = (self._count(number), self.width) if self.width else (self._count(number),)
            if is_whole and stored.shape == shape:
                return stored
        return None

    def _part(self, stored: np.ndarray | None, span: slice) -> np.ndarray | None:
        """Return one row's scores from a loaded file, or None if the row is not scored yet."""
        if stored is None or (not self.width and np.isnan(stored[span]).any()):
            return None
        return stored[span]


class Scores:
    """A run's second model and its scores. All ranks use it together. `student` is the Learner that trains."""

    def __init__(self, run: Run, student: Learner) -> None:
        assert run.scoring and run.objective.second_model
        self.run = run
        self.student = student
        self.written = 0  # How many batches of rows this process has scored.
        self._scoring = run.scoring
        self._wanted = run.objective.second_model
        self._role = self._wanted.role
        root = Path(run.recipe.output_dir).expanduser().absolute().parent / SCORES_FOLDER
        self._store = KeyedStore(root, "Put output_dir in a folder of your own")
        self._files: dict[tuple[str, bool], ScoreFiles] = {}

    def rows_of_training(self) -> Wanted:
        """Return the rows that the run's steps reach."""
        run = self.run
        reached: set[tuple[int, int]] = set()
        for step in range(run.schedule.steps):
            reached |= set(run.order.rows(step))
            if len(reached) == sum(len(dataset.shards) for dataset in run.train):
                break
        return [
            (dataset, [row for owner, row in reached if owner == number]) for number, dataset in enumerate(run.train)
        ]

    def prepare(self, wanted: Wanted) -> None:
        """Score those of these rows that are not on disk yet, and give the objective the head that it needs."""
        if wanted:
            self._compute(wanted)
        if self._wanted.gives_states and not self.run.objective.second_head:
            self.run.objective.second_head = self._head()

    def attach(self, step: Step, datasets: Sequence[Dataset]) -> None:
        """Give each of the step's documents its scores as a column, unless it has brought its own."""
        documents = iter(step.documents)
        for number, row in step.rows:
            dataset = datasets[number]
            first, stop = dataset.index.row.searchsorted([row, row + 1])
            counts = dataset.targets[first:stop]  # A step holds only the documents that have targets.
            of_row = [next(documents) for count in counts if count]
            if of_row and self._is_needed(dataset):
                parts = np.split(self._files_of(dataset).read(row), np.cumsum(counts[counts > 0])[:-1])
                for document, part in zip(of_row, parts, strict=True):
                    # A file holds losses, and a column holds log-probabilities.
                    column = part if self._wanted.gives_states else -np.array(part)
                    document.columns.setdefault(self._role, column)

    def _is_needed(self, dataset: Dataset) -> bool:
        """Return whether the model must score a dataset. The data may bring all of its scores as a column."""
        return self._role not in dataset.index.complete_columns

    def _files_of(self, dataset: Dataset) -> ScoreFiles:
        """Return the scores of a dataset. Their own `dataset` is that one as the second model reads it."""
        which = dataset.shards.state, dataset.use_mask
        if which not in self._files:
            run = self.run
            width = run.second_head[1]
            kind: list[object] = [] if self._role == "teacher" and not width else [self._role, width]
            if self._wanted.temperature != 1:
                kind.append(self._wanted.temperature)
            precision = precision_name(torch.bfloat16) if run.recipe.bf16 else False
            version = 1 if run.start.kept.knows_weights_by_sample and not run.recipe.bf16 else SCORES_VERSION
            name = digest([run.second_model_key, precision, *kind])
            self._files[which] = ScoreFiles(run.as_second_model_reads(dataset), self._store, name, version, width)
        return self._files[which]

    def _missing(self, wanted: Wanted) -> list[tuple[int, list[int]]]:
        """Return the batches that are still to be scored, each as a place in `wanted` and some rows."""
        missing = []
        for number, (dataset, rows) in enumerate(wanted):
            if self._is_needed(dataset):
                files = self._files_of(dataset)
                in_order = [row for row in files.order[np.isin(files.order, rows)].tolist() if files.targets(row)]
                missing += [(number, batch) for batch in _batches(files, files.unscored(in_order))]
        return missing

    def _compute(self, wanted: Wanted) -> None:
        world = self.student.world
        missing = world.first(lambda: self._missing(wanted))
        log.info(
            f"The {self._role}'s scores are in {self._store.folder}; {counted(len(missing), 'file')} still to compute."
        )
        learner = None
        for done, (number, rows) in enumerate(missing, 1):
            files = self._files_of(wanted[number][0])
            with contextlib.ExitStack() as held:
                unscored = world.first(partial(_claim, held, files, rows))
                if unscored:
                    learner = learner or self._load()
                    self._score_rows(learner, files, unscored)
                    log.info(f"{self._role.title()}: {done} of {len(missing)}")
        if learner:
            learner.release()
            del learner
            gc.collect()

    def _load(self) -> Learner:
        """Shard the second model over the student's ranks, and load its weights."""
        scoring = self._scoring
        model = second_model_of(self.run)
        recipe = scoring.recipe.model_copy(update={"torch_compile": False})
        learner = Learner.build(model, recipe, self.student.world, scoring.layout, trains=False)
        learner.expect(Workload(scoring.planner))
        learner.before_pass = self.student.before_pass
        learner.load_weights()
        return learner

    def _score_rows(self, learner: Learner, files: ScoreFiles, rows: list[int]) -> None:
        documents = plan_rows([files.dataset], [(0, row) for row in rows], self._scoring.planner, None).documents
        is_wanted = [self._role not in each.columns and self._wanted.is_wanted(each.columns) for each in documents]
        step = learner.arrange(list(itertools.compress(documents, is_wanted)))
        outputs = learner.score(step, states=files.width > 0, temperature=self._wanted.temperature)
        if not np.isfinite(outputs).all():
            place = files.dataset.shards.where(rows[0])
            raise RunError(f"The {self._role}'s scores are not finite on {place} or after.")
        counts = [len(document.targets) for document in documents]
        scores = np.zeros((sum(counts), *outputs.shape[1:]), np.float32)
        scores[np.repeat(is_wanted, counts)] = outputs if files.width else -outputs
        if files.width and self.run.recipe.bf16:  # numpy lacks the type, so its bits are kept.
            scores = torch.from_numpy(scores).bfloat16().view(torch.int16).numpy()

        def write() -> None:
            about = {self._role: self._scoring.model.name, "data": files.dataset.shards.location}
            write_json(
                files.folder / "about.json", {"format": SCORES_FORMAT, "format_version": files.version, **redact(about)}
            )
            files.write(rows, scores)

        learner.world.first(write)
        self.written += 1

    def _head(self) -> Head:
        """Return the second model's head, whole, on this rank's device."""
        model = second_model_of(self.run)
        stock = empty_model(model.spec)
        empty = Head.of(stock, self.student.memory.loss_tile)
        name = next(name for name, parameter in stock.named_parameters() if parameter is empty.weight)
        weight = model.read(name, empty.weight.to(compute_dtype(self.run.recipe)))
        return replace(empty, weight=weight.to(self.student.world.device))


def starting_model(run: Run, purpose: str) -> Model:
    """Return the run's model of step 0, and refuse if its weights are gone."""
    if run.start.has_lost_its_parent:
        parent = run.recipe.parent_checkpoint or run.recipe.model_name_or_path
        raise UserError(
            f"The run needs the weights that it started from, {purpose}, and that checkpoint of {parent} has since "
            "been deleted. Restore it, or start a new stage from this run's checkpoint with init_from_checkpoint."
        )
    return run.model


def second_model_of(run: Run) -> Model:
    """Return the run's second model, and refuse if that is the starting model and its weights are gone."""
    assert run.second_model and run.objective.second_model
    if run.second_model is run.model:
        return starting_model(run, f"as its {run.objective.second_model.role}")
    return run.second_model


def _batches(files: ScoreFiles, rows: list[int]) -> Iterator[list[int]]:
    """Divide rows into the batches that are scored at once."""
    batch: list[int] = []
    for row in rows:
        state_values = files.width * sum(map(files.targets, [*batch, row])) if files.width else 0
        if batch and (len(batch) == ROWS_PER_FILE or state_values > _STATES_AT_ONCE):
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


def _claim(held: contextlib.ExitStack, files: ScoreFiles, rows: list[int]) -> list[int]:
    """Wait for any other run that is scoring this dataset, and return the rows that are still to be scored."""
    held.enter_context(files.store.locked(files.key))
    return files.unscored(rows)
