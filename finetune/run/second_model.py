"""The second model's pass over the data. It is made once, goes on after a kill on any layout, and frees the model."""

import contextlib
import functools
import gc
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from finetune.batching.step import Step
from finetune.data.shards.mixture import Dataset
from finetune.data.steps import plan_rows
from finetune.engine.head import Head
from finetune.engine.parallel.apply import compute_dtype
from finetune.learner.blueprint import Blueprint
from finetune.learner.learner import Learner
from finetune.models.build import empty_model
from finetune.run import score_files
from finetune.run.score_files import ScoreFiles
from finetune.run.second import Second
from finetune.run.weights import Weights
from finetune.support.console import counted, log
from finetune.support.errors import RunError
from finetune.support.files import cache_entry, digest, write_json
from finetune.support.secrets import redact

FORMAT, FOLDER = "long-finetune/teacher-losses", "teacher-losses"
_STATES_AT_ONCE = 2**26  # values


def _pieces(files: ScoreFiles, rows: list[int]) -> Iterator[list[int]]:
    piece: list[int] = []
    for row in rows:
        values = files.width and files.width * sum(map(files.targets, [*piece, row]))
        if piece and (len(piece) == score_files.ROWS_PER_FILE or values > _STATES_AT_ONCE):
            yield piece
            piece = []
        piece.append(row)
    if piece:
        yield piece


class Scores:
    """All ranks use it together."""

    def __init__(self, weights: Weights, second: Second) -> None:
        self.run, self.weights, self.second, self.model = weights.run, weights, second, second.model
        self.root = self.run.folder.path.absolute().parent / FOLDER
        self.written = 0  # pieces, by this process
        self._files: dict[tuple[str, bool], ScoreFiles] = {}

    def _files_of(self, dataset: Dataset) -> ScoreFiles:
        job, width = self.run.job, self.run.job.second_head[1]
        kind = [] if self.model.role == "teacher" and not width else [self.model.role, width]
        name = digest([self.second.fingerprint, job.recipe.bf16, *kind])
        new = ScoreFiles(dataset, self.root, name, self.second.version, width)
        return self._files.setdefault((dataset.shards.state, dataset.use_mask), new)

    def _is_needed(self, dataset: Dataset) -> bool:
        return self.model.role not in dataset.index.complete_columns

    def attach(self, step: Step, datasets: Sequence[Dataset]) -> None:
        """Give each of the step's documents its scores as a column, unless it has brought its own."""
        documents = iter(step.documents)
        for dataset, row in ((datasets[number], row) for number, row in step.rows):
            counts = dataset.targets[slice(*dataset.index.row.searchsorted([row, row + 1]))]
            own = [next(documents) for count in counts if count]
            if own and self._is_needed(dataset):
                parts = np.split(self._files_of(dataset).read(row), np.cumsum(counts[counts > 0])[:-1])
                for document, part in zip(own, parts, strict=True):
                    document.columns.setdefault(self.model.role, part if self.model.gives_states else -np.array(part))

    def of_training(self) -> list[tuple[Dataset, list[int]]]:
        """The rows that the run's steps reach."""
        job, needed = self.run.job, set()
        for step in range(job.schedule.steps):
            needed |= set(job.order.rows(step))
            if len(needed) == sum(len(dataset.shards) for dataset in job.train):
                break
        return [(dataset, [row for owner, row in needed if owner == n]) for n, dataset in enumerate(job.train)]

    def _missing(self, wanted: list[tuple[Dataset, list[int]]]) -> list[tuple[int, list[int]]]:
        missing = []
        for number, (dataset, rows) in enumerate(wanted):
            if self._is_needed(dataset):
                files = self._files_of(dataset)
                in_order = [row for row in files.order[np.isin(files.order, rows)].tolist() if files.targets(row)]
                missing += [(number, piece) for piece in _pieces(files, files.unscored(in_order))]
        return missing

    def _load(self) -> Learner:
        job, saved = self.run.job.second, self.second.saved
        assert job
        recipe = job.recipe.model_copy(update={"torch_compile": False})
        stored = saved.stored if saved else self.run.start.stored
        learner = Learner(Blueprint(recipe, job.spec, self.run.engine.mesh, stored, trains=False, planner=job.planner))
        learner.between = self.run.learner.between
        if saved:
            learner.load(saved.read)
        else:
            self.weights.copy_start_into(learner)
        return learner

    def _score_rows(self, learner: Learner, files: ScoreFiles, rows: list[int]) -> None:
        assert self.run.job.second
        every = plan_rows([files.dataset], [(0, row) for row in rows], self.run.job.second.planner, None).documents
        is_wanted = [self.model.role not in each.columns and self.model.is_wanted(each.columns) for each in every]
        found = learner.score(
            learner.arrange([x for x, its in zip(every, is_wanted, strict=True) if its]), files.width > 0
        )
        if not np.isfinite(found).all():
            raise RunError(
                f"The {self.model.role}'s scores are not finite on {files.dataset.shards.where(rows[0])} or after."
            )
        scores = np.zeros((sum(len(document.targets) for document in every), *found.shape[1:]), np.float32)
        scores[np.repeat(is_wanted, [len(document.targets) for document in every])] = found if files.width else -found
        if files.width and self.run.job.recipe.bf16:  # numpy lacks the type, so its bits are kept
            scores = torch.from_numpy(scores).bfloat16().view(torch.int16).numpy()

        def write() -> None:
            names = {self.model.role: self.model.name or self.run.job.recipe.model_name_or_path}
            names |= {"data": files.dataset.shards.location}
            write_json(
                files.folder / "about.json", {"format": FORMAT, "format_version": files.version, **redact(names)}
            )
            files.write(rows, scores)

        self.run.world.first(write)
        self.written += 1

    def _claim(self, stack: contextlib.ExitStack, files: ScoreFiles, rows: list[int]) -> list[int]:
        """Wait for any other run that is scoring this dataset. Returns the rows that are still to be scored."""
        stack.enter_context(cache_entry(files.folder / "scoring", "Put output_dir in a folder of your own"))
        return files.unscored(rows)

    def _compute(self, wanted: list[tuple[Dataset, list[int]]]) -> None:
        """Score those of these rows that are not on disk yet."""
        world, role, learner = self.run.world, self.model.role, None
        missing = world.first(lambda: self._missing(wanted))
        log.info(f"The {role}'s scores are in {self.root}; {counted(len(missing), 'file')} still to compute.")
        for done, (number, rows) in enumerate(missing, 1):
            with contextlib.ExitStack() as stack:
                files = self._files_of(wanted[number][0])
                if rows := world.first(functools.partial(self._claim, stack, files, rows)):
                    learner = learner or self._load()
                    self._score_rows(learner, files, rows)
                    log.info(f"{role.title()}: {done} of {len(missing)}")
        if learner:
            learner.engine.release()
            del learner
            gc.collect()

    def prepare(self, wanted: list[tuple[Dataset, list[int]]]) -> None:
        if wanted:
            self._compute(wanted)
        if self.model.gives_states and not self.run.job.objective.second_head:
            self.run.job.objective.second_head = self._head()

    def _head(self) -> Head:
        """The second model's, whole, on this rank's device."""
        job, saved = self.run.job, self.second.saved
        assert saved
        model = empty_model(saved.spec)
        empty = Head.of(model, self.run.engine.decoder.memory.loss_chunk)
        name = next(name for name, parameter in model.named_parameters() if parameter is empty.weight)
        return replace(
            empty, weight=saved.read(name, empty.weight).to(self.run.world.device, compute_dtype(job.recipe))
        )
