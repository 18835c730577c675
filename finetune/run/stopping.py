"""Notices the reasons to stop early: a signal, a job script's request, a lost launcher, or the clock."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from finetune.support.host import when_orphaned

SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
OUT_OF_TIME = ("max_runtime", "the job's time limit", "SIGUSR1")  # A job requeues only for these reasons.
# A later reason outranks an earlier one, so that the ranks agree by taking the largest index.
REASONS = (None, *OUT_OF_TIME, "the launcher's death", "SIGTERM", "SIGINT")
_SLOW_DISK_BYTES_PER_SECOND = 250e6
_TIME_MARGIN = 1.5


class Stopped(Exception):
    """All ranks have agreed to stop, for the reason in the message."""


class Stopper:
    """Collects this rank's reasons to stop. It asks for a stop early enough to save before `max_runtime` ends."""

    def __init__(self, max_runtime: float | None, stop_file: Path | None, save_bytes: int, started: float) -> None:
        self.deadline = started + max_runtime if max_runtime else float("inf")
        self.stop_file = stop_file
        self.save_seconds = save_bytes / _SLOW_DISK_BYTES_PER_SECOND  # This guess serves until a save has been timed.
        self.slowest = 0.0  # The longest time between two calls of `look`, which is about one micro-batch.
        self._looked: float | None = None
        self._asked = 0

    def ask(self, reason: str) -> None:
        """Ask for a stop, for one of the `REASONS`."""
        self._asked = max(self._asked, REASONS.index(reason))

    def _on_signal(self, number: int, _frame: Any) -> None:
        if number == signal.SIGINT and REASONS[self._asked] == "SIGINT":
            raise KeyboardInterrupt  # The second Ctrl-C does not wait for a save.
        self.ask(signal.Signals(number).name)

    @contextlib.contextmanager
    def listening(self, under_torchrun: bool) -> Iterator[None]:
        """Take signals as requests to stop, and also torchrun's death, after which the ranks would train on unseen."""
        if under_torchrun:
            when_orphaned(lambda: self.ask("the launcher's death"))
        numbers = SIGNALS if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def look(self) -> int:
        """Return this rank's reason to stop now, as an index into `REASONS`."""
        now = time.time()
        if self._looked:
            self.slowest = max(self.slowest, now - self._looked)
        self._looked = now
        if now + _TIME_MARGIN * (self.slowest + self.save_seconds) >= self.deadline:
            self.ask("max_runtime")
        if self.stop_file and self.stop_file.exists():
            self.ask("the job's time limit")
        return self._asked
