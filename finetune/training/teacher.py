"""A teacher's loss on every target, computed once and kept beside the run, where other runs find it.

A folder is named by the teacher and the dataset. Each file holds the fp32 losses of a fixed set of rows, with NaN for
those that no run has needed yet. It appears
whole or not at all, beside its checksum.
So a pass that was killed goes on from its last file, on any layout.
"""

import contextlib
import functools
import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from finetune.checkpoint.saved import SavedModel, open_saved
from finetune.console import counted, log
from finetune.data.shards.mixture import Dataset
from finetune.errors import RunError
from finetune.hub import fetch
from finetune.model.build import empty_model
from finetune.model.weights import local
from finetune.parallel.apply import checked_mixing, compute_dtype, parallelize
from finetune.parallel.mesh import Mesh
from finetune.planning.job import Job
from finetune.secrets import redact
from finetune.storage import atomic_file, cache_entry, digest, write_json, write_text
from finetune.training.loader import Steps
from finetune.training.scoring import Scorer
from finetune.training.step import Engine
from finetune.training.untested import compare_with_stock

FORMAT, FORMAT_VERSION, FOLDER = "long-finetune/teacher-losses", 2, "teacher-losses"
ROWS_PER_FILE = 64


@dataclass(frozen=True)
class Teacher:
    saved: SavedModel
    fingerprint: Any
    version: int  # of its losses. Version 1 has no checksums, and serves only the runs that began with it


def open_teacher(job: Job, first_identity: bool) -> Teacher:
    saved = open_saved(fetch(job.recipe.teacher_name_or_path or "", weights=True), cache_dir=job.recipe.cache_dir)
    if not saved.spec.is_tested:
        compare_with_stock(saved.spec, training=False)
    if first_identity and saved.source:
        return Teacher(saved, [saved.source.fingerprint(sampled=True), saved.spec.values], 1)
    return Teacher(saved, saved.fingerprint(), FORMAT_VERSION)


@dataclass(frozen=True)
class _Files:
    """Of one dataset. Rows that share a prefix lie side by side, so that they are scored together."""

    dataset: Dataset
    root: Path
    teacher: str
    version: int

    @cached_property
    def order(self) -> np.ndarray:
        return np.argsort(self.dataset.index.row_groups(), kind="stable")

    @cached_property
    def places(self) -> np.ndarray:
        return np.argsort(self.order)

    @cached_property
    def starts(self) -> np.ndarray:
        """How many targets come before each place in the order."""
        counts = np.bincount(self.dataset.index.row, self.dataset.targets, len(self.order)).astype(np.int64)
        return np.r_[0, np.cumsum(counts[self.order])]

    @cached_property
    def folder(self) -> Path:
        data = self.dataset.index.fingerprint, self.dataset.use_mask, self.order.tolist(), ROWS_PER_FILE
        return self.root / digest([self.version, self.teacher, *data])

    def path(self, number: int) -> Path:
        return self.folder / f"{number:06}.npy"

    def rows(self, number: int) -> list[int]:
        return list(self.order[number * ROWS_PER_FILE :][:ROWS_PER_FILE].tolist())

    def load(self, number: int) -> np.ndarray:
        """A file's losses. Those of one that is missing or damaged are all NaN."""
        first = number * ROWS_PER_FILE
        count = self.starts[first + len(self.rows(number))] - self.starts[first]
        with contextlib.suppress(OSError, ValueError, EOFError):
            stored, checksum = np.array(np.load(self.path(number), "r")), self.path(number).with_suffix(".xxh3")
            is_whole = (
                checksum.read_text() == xxhash.xxh3_64_hexdigest(stored.tobytes()) if self.version > 1 else stored.any()
            )
            if is_whole and stored.shape == (count,):
                return stored
        return np.full(count, np.nan, np.float32)

    def store(self, number: int, losses: np.ndarray) -> None:
        write_text(self.path(number).with_suffix(".xxh3"), xxhash.xxh3_64_hexdigest(losses.tobytes()))
        with atomic_file(self.path(number)) as file:
            np.save(file, losses)

    def locate(self, row: int) -> tuple[int, slice]:
        """The row's file, and its losses in that."""
        number, within = divmod(place := int(self.places[row]), ROWS_PER_FILE)
        return number, slice(*self.starts[place : place + 2] - self.starts[place - within])

    def unscored(self, rows: list[int]) -> list[int]:
        """`rows` are in the files' order."""
        load = functools.lru_cache(1)(self.load)
        return [row for row in rows if np.isnan(load(self.locate(row)[0])[self.locate(row)[1]]).any()]

    def read(self, row: int) -> np.ndarray:
        number, span = self.locate(row)
        if np.isnan(losses := self.load(number)[span]).any():
            raise RunError(f"{self.path(number)} was removed or damaged. Run the same command again to restore it.")
        return losses


class TeacherLosses:
    def __init__(self, job: Job, teacher: Teacher, mesh: Mesh, poll: Callable[[], None]) -> None:
        assert job.teacher
        self.student, self.job, self.saved, self.mesh, self.poll = job, job.teacher, teacher.saved, mesh, poll
        root = Path(job.recipe.output_dir).expanduser().absolute().parent / FOLDER
        self.files = [
            _Files(each, root, digest([teacher.fingerprint, job.recipe.bf16]), teacher.version) for each in job.train
        ]
        self.written = 0  # files, by this process

    def losses(self, rows: Sequence[tuple[int, int]]) -> np.ndarray:
        return np.concatenate([self.files[dataset].read(row) for dataset, row in rows])

    def _missing(self) -> list[tuple[int, list[int]]]:
        """The rows that the run's steps need and that have no losses yet, a dataset's some at a time."""
        needed, every = set(), sum(len(files.order) for files in self.files)
        for step in range(self.student.schedule.steps):
            needed |= set(self.student.order.rows(step))
            if len(needed) == every:
                break
        missing = []
        for dataset, files in enumerate(self.files):
            rows = files.unscored([row for row in files.order.tolist() if (dataset, row) in needed])
            missing += [(dataset, rows[at : at + ROWS_PER_FILE]) for at in range(0, len(rows), ROWS_PER_FILE)]
        return missing

    def _load(self) -> Scorer:
        job, recipe, source = self.job, self.job.recipe, self.saved.source
        model = empty_model(job.spec).requires_grad_(False).eval()
        for parameter in model.parameters():
            parameter.data = parameter.data.to(compute_dtype(recipe))
        memory = job.memory_model(self.mesh.world.device.type == "cpu").plan(("lean",) * len(job.shape.layers))
        mixing = checked_mixing(self.mesh, job.shape, recipe)
        engine = Engine(parallelize(model, recipe, self.mesh, memory), mixing, self.mesh, 0)
        engine.allocate(recipe.offloads)
        self.mesh.world.each(lambda: source and source.load_into(engine.parameters))
        return Scorer(engine, job.planner, self.poll)

    def _score_rows(self, scorer: Scorer, dataset: int, own: list[int]) -> None:
        files, world = self.files[dataset], self.mesh.world
        rows = [(dataset, row) for row in own]
        step = Steps(self.job.train, lambda _: rows, self.job.planner, True, world.rank).plan(0)
        losses = scorer.losses(step) if step.documents else np.zeros(0)
        if not np.isfinite(losses).all():
            raise RunError(f"The teacher's loss on {files.dataset.shards.location} is not finite. Check the teacher.")

        def write() -> None:
            names = {"teacher": self.job.recipe.model_name_or_path, "data": files.dataset.shards.location}
            write_json(
                files.folder / "about.json", {"format": FORMAT, "format_version": files.version, **redact(names)}
            )
            stored, start = {number: files.load(number) for number, _ in map(files.locate, own)}, 0
            for number, span in map(files.locate, own):
                stored[number][span] = losses[start : (start := start + span.stop - span.start)]
            for number, values in stored.items():
                files.store(number, values)

        world.first(write)
        self.written += 1

    def _claim(self, stack: contextlib.ExitStack, dataset: int, rows: list[int]) -> list[int]:
        """Wait for any other run that is scoring this dataset. Returns the rows that are still to be scored."""
        files = self.files[dataset]
        stack.enter_context(cache_entry(files.folder / "scoring", "Put output_dir in a folder of your own"))
        return files.unscored(rows)

    def score(self) -> None:
        world, scorer = self.mesh.world, None
        missing = world.first(self._missing)
        log.info(f"The teacher's losses are in {self.files[0].root}; {counted(len(missing), 'file')} still to compute.")
        for done, (dataset, rows) in enumerate(missing, 1):
            with contextlib.ExitStack() as stack:
                if rows := world.first(functools.partial(self._claim, stack, dataset, rows)):
                    scorer = scorer or self._load()
                    self._score_rows(scorer, dataset, rows)
                    log.info(f"Teacher: {done} of {len(missing)}")
        for parameter in scorer.engine.parameters.values() if scorer else ():  # FSDP's hooks may outlive the model
            local(parameter).untyped_storage().resize_(0)
        del scorer
        gc.collect()
