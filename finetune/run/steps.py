"""The loop gets its steps from a `StepSource`. A run on shards plans them ahead of the model, in loader workers."""

import contextlib
import math
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader

from finetune.batching.step import Planner, Step
from finetune.data.shards.mixture import Dataset
from finetune.data.steps import plan_rows
from finetune.run.run import Run
from finetune.run.second_model import Scores
from finetune.run.stopping import SIGNALS
from finetune.run.validation import rows_to_score
from finetune.support.console import command
from finetune.support.errors import UserError
from finetune.support.workers import begin_as_worker, forking


class StepSource(Protocol):
    """Gives the loop its steps.

    A step's `position` is its place in the order of the data. The position runs ahead of the step count once an epoch
    has been ended early.
    """

    metrics: dict[str, float]  # What the source has to say about the last step that it gave.

    @property
    def steps_per_epoch(self) -> int: ...

    @property
    def has_progressed(self) -> bool:
        """Whether `prepare` has stored any work, which another attempt would not repeat."""

    def prepare(self) -> None:
        """Do what must be done before the model's weights load."""

    def opened(self, position: int) -> contextlib.AbstractContextManager[None]:
        """Within the block, steps may be asked for, from this position on."""

    def step_at(self, position: int) -> Step:
        """Return this rank's plan of a step. Each call asks for a later position than the call before."""

    def how_to_inspect(self, position: int) -> str:
        """Tell the user how to look at a step's examples."""


class ShardSteps:
    """The steps of a run on shards, each with its second model's scores."""

    def __init__(self, run: Run, scores: Scores | None, open_loader: Callable[[], DataLoader[Any]]) -> None:
        self.metrics: dict[str, float] = {}
        self._run = run
        self._scores = scores
        self._open_loader = open_loader
        self._steps: Iterator[Step] = iter(())
        self._next_position = 0

    @property
    def steps_per_epoch(self) -> int:
        return self._run.order.steps_per_epoch

    @property
    def has_progressed(self) -> bool:
        return bool(self._scores and self._scores.written)

    def prepare(self) -> None:
        if self._scores:
            self._scores.prepare(self._scores.rows_of_training() + rows_to_score(self._run, self._run.validation))

    @contextlib.contextmanager
    def opened(self, position: int) -> Iterator[None]:
        self._next_position = position
        with _planning(self._open_loader()) as self._steps:
            yield

    def step_at(self, position: int) -> Step:
        for _ in range(position - self._next_position):  # A callback has ended an epoch early.
            next(self._steps)
        self._next_position = position + 1
        step = next(self._steps)
        if self._scores:
            self._scores.attach(step, self._run.train)
        return step

    def how_to_inspect(self, position: int) -> str:
        lines = ["Check its rows:"]
        for number, row in self._run.order.rows(position):
            shards = self._run.train[number].shards
            lines.append(f"  {command('inspect', shards.location, '--row', row)}  # {shards.where(row)}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Steps:
    """The loader's dataset, which maps a step's position to this rank's plan of the step.

    Every rank reads all of a step's rows, and so makes the same plan.
    """

    datasets: Sequence[Dataset]
    rows_of: Callable[[int], Sequence[tuple[int, int]]]
    planner: Planner
    token_scaled: bool
    rank: int
    shares: Sequence[float] | None = None  # Each dataset has this share of the loss.

    def plan(self, step: int) -> Step:
        return plan_rows(self.datasets, self.rows_of(step), self.planner, self.rank, self.token_scaled, self.shares)

    def __getitem__(self, step: int) -> Step | UserError:
        try:
            return self.plan(step)
        except UserError as error:
            return error  # If a worker raised the error, it would come back wrapped in a traceback.


def _unchanged(step: Any) -> Any:
    return step


def _start_worker(_worker: int) -> None:
    begin_as_worker()


def make_loader(run: Run, planner: Planner, rank: int, first: int) -> DataLoader[Any]:
    """Return a loader of this rank's steps, from the position `first` to the end of the run's last epoch."""
    order = run.order
    workers = run.recipe.dataloader_num_workers
    dataset: Any = Steps(run.train, order.rows, planner, run.recipe.token_scaled_loss, rank, order.shares)
    epochs = math.ceil(run.schedule.steps / order.steps_per_epoch)
    positions = range(first, epochs * order.steps_per_epoch)
    # With a generator of its own, starting the loader does not advance the global one.
    return DataLoader(
        dataset,
        batch_size=None,
        sampler=positions,
        num_workers=workers,
        collate_fn=_unchanged,
        worker_init_fn=_start_worker,
        generator=torch.Generator(),
        multiprocessing_context="fork" if workers else None,
    )


def _raised(step: Step | UserError) -> Step:
    """Return a worker's step, or raise the error that the worker returned in its place."""
    if isinstance(step, UserError):
        raise step
    return step


@contextlib.contextmanager
def _planning(loader: DataLoader[Any]) -> Iterator[Iterator[Step]]:
    """Start the workers now, and end them however the block ends.

    Schedulers signal every process of a job. Workers are born with those signals blocked, and so outlive them.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        with forking():
            steps: Any = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        yield map(_raised, steps)
    finally:
        # A traceback would keep the workers alive, and at exit they would ignore SIGTERM for ever.
        if loader.num_workers:
            steps._shutdown_workers()
