"""A teacher's loss on every target, computed once and kept beside the run, where other runs find it.

A folder is named by the teacher and the dataset. Each file holds the fp32 losses of a fixed set of rows, and appears
whole or not at all, beside its checksum.
So a pass that was killed goes on from its last file, on any layout.
"""

import contextlib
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

    def is_whole(self, number: int) -> bool:
        first = number * ROWS_PER_FILE
        try:
            stored = np.load(self.path(number), "r")
            checksum = xxhash.xxh3_64_hexdigest(stored.tobytes())
            if self.version > 1 and self.path(number).with_suffix(".xxh3").read_text() != checksum:
                return False
        except (OSError, ValueError, EOFError):
            return False
        count = self.starts[first + len(self.rows(number))] - self.starts[first]
        return bool(stored.shape == (count,) and (self.version > 1 or not count or stored.any()))

    def read(self, row: int) -> np.ndarray:
        number, within = divmod(place := int(self.places[row]), ROWS_PER_FILE)
        start, end = self.starts[place : place + 2] - self.starts[place - within]
        if not self.is_whole(number):
            raise RunError(f"{self.path(number)} was removed or damaged. Run the same command again to restore it.")
        return np.load(self.path(number), "r")[start:end]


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

    def _missing(self) -> list[tuple[int, int]]:
        """The (dataset, file) pairs that the run's steps need, and that are not there."""
        order, needed = self.student.order, set()
        every = sum(-(-len(files.order) // ROWS_PER_FILE) for files in self.files)
        for step in range(self.student.schedule.steps):
            needed |= {(d, int(self.files[d].places[row]) // ROWS_PER_FILE) for d, row in order.rows(step)}
            if len(needed) == every:
                break
        return [(d, number) for d, number in sorted(needed) if not self.files[d].is_whole(number)]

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

    def _score_file(self, scorer: Scorer, dataset: int, number: int) -> None:
        files, world = self.files[dataset], self.mesh.world
        rows = [(dataset, row) for row in files.rows(number)]
        step = Steps(self.job.train, lambda _: rows, self.job.planner, True, world.rank).plan(0)
        losses = scorer.losses(step) if step.documents else np.zeros(0)
        if not np.isfinite(losses).all():
            raise RunError(f"The teacher's loss on {files.dataset.shards.location} is not finite. Check the teacher.")

        def write() -> None:
            names = {"teacher": self.job.recipe.model_name_or_path, "data": files.dataset.shards.location}
            write_json(
                files.folder / "about.json", {"format": FORMAT, "format_version": files.version, **redact(names)}
            )
            checksum = xxhash.xxh3_64_hexdigest(losses.astype(np.float32).tobytes())
            write_text(files.path(number).with_suffix(".xxh3"), checksum)
            with atomic_file(files.path(number)) as file:
                np.save(file, losses.astype(np.float32))

        world.first(write)
        self.written += 1

    def _claim(self, stack: contextlib.ExitStack, dataset: int, number: int) -> bool:
        """Wait for any other run that is making this file. Returns whether it is still to be made."""
        files = self.files[dataset]
        stack.enter_context(cache_entry(files.folder / "scoring", "Put output_dir in a folder of your own"))
        return not files.is_whole(number)

    def score(self) -> None:
        world, scorer = self.mesh.world, None
        missing = world.first(self._missing)
        log.info(f"The teacher's losses are in {self.files[0].root}; {counted(len(missing), 'file')} still to compute.")
        for done, (dataset, number) in enumerate(missing, 1):
            with contextlib.ExitStack() as stack:
                if world.first(lambda: self._claim(stack, dataset, number)):  # noqa: B023 (called at once)
                    scorer = scorer or self._load()
                    self._score_file(scorer, dataset, number)
                    log.info(f"Teacher: {done} of {len(missing)}")
        for parameter in scorer.engine.parameters.values() if scorer else ():  # FSDP's hooks may outlive the model
            local(parameter).untyped_storage().resize_(0)
        del scorer
        gc.collect()
