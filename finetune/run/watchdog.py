"""The watchdog updates the run's heartbeat, and ends this rank soon after any other fails or dies."""

import contextlib
import logging
import os
import sys
import threading
import traceback
from collections.abc import Iterator

import torch
import torch.distributed as dist

from finetune.run.diagnosis import LOST_RANK, OUT_OF_MEMORY, advice_for
from finetune.run.folder import HEARTBEAT_SECONDS, RunFolder
from finetune.support.console import log
from finetune.support.errors import Echo, RunError, UserError, first_line
from finetune.support.secrets import redact
from finetune.support.world import World

# A rank is lost if it neither answers nor closes its connections for this long, as when its node freezes.
SILENCE_SECONDS = 300
GRACE_SECONDS = 15  # After another rank's failure, this rank has this long to end by itself.
# The ranks exchange the largest of these states, so one failure outranks all else.
_RUNNING, _DONE, _FAILED = range(3)


class _Watchdog(threading.Thread):
    """Asks the other ranks for their state once a second.

    This takes a thread, because a rank that waits in a GPU collective cannot notice that another rank has failed.
    """

    def __init__(self, world: World, folder: RunFolder) -> None:
        super().__init__(daemon=True)
        self.rank = world.rank
        self.folder = folder
        self.group = world.on_host(min(world.timeout, SILENCE_SECONDS), "watch")
        self.outcome = _RUNNING
        self.ended = threading.Event()

    def run(self) -> None:
        try:
            while True:
                outcomes = torch.tensor([self.outcome])
                dist.all_reduce(outcomes, dist.ReduceOp.MAX, self.group)
                if outcomes.item() == _DONE:
                    return
                if outcomes.item() == _FAILED:
                    break
                self.ended.wait(1)
        except RuntimeError as error:
            message = f"{LOST_RANK.title}: {first_line(error)}\n{LOST_RANK.advice}"
            if not self.ended.is_set() and self.folder.fail(self.rank, message):
                print(f"Error on rank {self.rank}: {message}", file=sys.stderr, flush=True)
        if not self.ended.wait(GRACE_SECONDS):
            self.folder.fail(self.rank, "Another rank failed.")
            os._exit(1)

    def end(self, outcome: int) -> None:
        """Tell the other ranks how this rank has ended, and wait for the thread."""
        self.outcome = outcome
        self.ended.set()
        self.join(GRACE_SECONDS)


def _write_heartbeats(folder: RunFolder, ended: threading.Event) -> None:
    while not ended.wait(HEARTBEAT_SECONDS):
        with contextlib.suppress(UserError):  # A full disk is reported by the next write that matters.
            folder.update()


class _Redacting(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return str(redact(super().format(record)))


@contextlib.contextmanager
def _log_file(folder: RunFolder, rank: int) -> Iterator[None]:
    """Within the block, also write this rank's log to a file in the run's folder, with secrets left out."""
    handler = logging.FileHandler(folder.logs / f"rank-{rank}.log", encoding="utf-8")
    handler.setFormatter(_Redacting("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        with contextlib.suppress(OSError):
            handler.close()


def _explained(error: BaseException) -> BaseException:
    """Return a `RunError` with advice for a failure that has a known remedy, and any other error as it is."""
    cause = OUT_OF_MEMORY if isinstance(error, MemoryError | torch.OutOfMemoryError) else advice_for(str(error))
    if cause and not isinstance(error, UserError | RunError):
        return RunError(f"{cause.title}: {first_line(error)}\n{cause.advice}")
    return error


@contextlib.contextmanager
def watched(world: World, folder: RunFolder) -> Iterator[None]:
    """Watch the ranks and record any failure. The first rank to fail raises the cause, and the others `Echo`."""
    watchdog = _Watchdog(world, folder)
    outcome = _FAILED
    heartbeats = threading.Thread(target=_write_heartbeats, args=(folder, watchdog.ended), daemon=True)
    watchdog.start()
    if world.rank == 0:
        heartbeats.start()
    try:
        with _log_file(folder, world.rank):
            try:
                yield
                world.gather(None)  # No rank may leave while another still needs it.
                outcome = _DONE
            except BaseException as error:
                cause = _explained(error)
                is_ours = isinstance(cause, UserError | RunError)
                message = str(cause) if is_ours else f"{type(cause).__name__}: {cause}"
                is_first = folder.fail(world.rank, message)
                log.debug(traceback.format_exc())
                if not is_first:
                    raise Echo(f"The run failed: see {folder.failure_file}") from error
                if isinstance(cause, UserError | RunError):
                    cause.settled = True
                if cause is error:
                    raise
                raise cause from error
    finally:
        watchdog.end(outcome)
        if heartbeats.is_alive():
            heartbeats.join()
