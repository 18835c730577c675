"""Steps planned ahead of the model, in loader workers."""

import contextlib
import gc
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from finetune.batching.step import Planner, Step
from finetune.data.shards.mixture import Dataset
from finetune.data.steps import plan_rows
from finetune.run.stopping import SIGNALS
from finetune.support.errors import UserError
from finetune.support.host import when_orphaned


@dataclass(frozen=True)
class Steps:
    """Step number -> this rank's plan for it. Every rank reads all of a step's rows, and so makes the same plan."""

    datasets: Sequence[Dataset]
    rows_of: Callable[[int], Sequence[tuple[int, int]]]
    planner: Planner
    token_scaled: bool
    rank: int
    shares: Sequence[float] | None = None  # of the loss, for each dataset

    def plan(self, step: int) -> Step:
        return plan_rows(self.datasets, self.rows_of(step), self.planner, self.rank, self.token_scaled, self.shares)

    def __getitem__(self, step: int) -> Step | UserError:
        try:
            return self.plan(step)
        except UserError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback


def _unchanged(step: Any) -> Any:
    return step


def _start_worker(_worker: int) -> None:
    gc.freeze()  # Collecting the parent's garbage here could free pinned memory, which a forked process must not do.
    gc.enable()
    when_orphaned(lambda: os._exit(1))


def make_loader(steps: Steps, numbers: range, workers: int) -> DataLoader[Any]:
    dataset: Any = steps
    # With a generator of its own, starting the loader does not advance the global one.
    return DataLoader(
        dataset, None, sampler=numbers, num_workers=workers, collate_fn=_unchanged, worker_init_fn=_start_worker,
        generator=torch.Generator(), multiprocessing_context="fork" if workers else None,
    )  # fmt: skip


def _raised(step: Step | UserError) -> Step:
    if isinstance(step, UserError):
        raise step
    return step


@contextlib.contextmanager
def planning(loader: DataLoader[Any]) -> Iterator[Iterator[Step]]:
    """Start the workers now, and end them however the block ends.

    Schedulers signal every process of a job. Workers are born with those signals blocked, and so outlive them.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    was_collecting = gc.isenabled()
    gc.disable()  # A worker must not collect before `_start_worker` has run.
    try:
        steps: Any = iter(loader)
    finally:
        if was_collecting:
            gc.enable()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        yield map(_raised, steps)
    finally:
        if loader.num_workers:  # a traceback would keep them alive, and at exit they would ignore SIGTERM for ever
            steps._shutdown_workers()
