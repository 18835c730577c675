"""Keeps a run's `output_dir`: who may write to the folder, the run's state, and the run's metrics.

One job at a time claims the folder with a lock. While the job lives, it renews a heartbeat in `metadata.json`, so that
other processes can tell a running job from a dead one, even on another host.
"""

import contextlib
import errno
import fcntl
import json
import os
import socket
import threading
import time
from datetime import datetime
from pathlib import Path
from typing import IO, Any

import psutil

from finetune.config.files import read_yaml
from finetune.data.shards.listing import HELD_OUT_RECORDS
from finetune.run.snapshot import now
from finetune.support.console import log
from finetune.support.errors import UserError
from finetune.support.files import (
    append_line,
    leftovers,
    read_json,
    read_lines,
    set_aside,
    write_json,
    write_lines,
    writing,
)
from finetune.support.run_metadata import METADATA, RUN_FORMAT, RUN_FORMAT_VERSION, holds_run, read_metadata
from finetune.support.secrets import redact

JOB_VARIABLE = "FINETUNE_JOB"
# Every step's line of metrics has these. Any other figure there is the objective's own.
STEP_METRICS = (
    "step", "epoch", "loss", "grad_norm", "learning_rate", "target_tokens", "tokens", "computed_tokens", "step_seconds",
    "tokens_per_second", "mfu", "peak_memory_bytes",
)  # fmt: skip
HEARTBEAT_SECONDS = 10
STALE_SECONDS = 90  # A run whose heartbeat is older than this is dead.
_START_SLACK_SECONDS = 2  # The system gives a process's start time only roughly.
# These may be in the folder before a run's first attempt: a submitted job, output that the shell redirected, what a
# script's `save_metrics` and `save_state` wrote, and the objects that a TRL script starts from.
_EXPECTED = (
    "job", "logs", ".lock", ".*.partial", "*.log", "*.out", "*.err", "lost+found", "*_results.json",
    "trainer_state.json", "start", "served",
)  # fmt: skip


def _moment(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def _alive(stored: dict[str, Any]) -> bool:
    """Return whether the process in a run's metadata still lives on this host. Its id may have been reused."""
    try:
        process = psutil.Process(stored["pid"])
        reused = process.create_time() > _moment(stored["startedAt"]) + _START_SLACK_SECONDS
        return process.status() != psutil.STATUS_ZOMBIE and not reused
    except psutil.Error:
        return False


class RunFolder:
    """The files of a run's `output_dir`. Any process may read them, and the job that trains calls `claim` first."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.metadata_file = self.path / METADATA
        self.metrics_file = self.path / "metrics.jsonl"
        self.recipe_file = self.path / "recipe.yaml"
        self.held_out = self.path / "held_out"  # With `data`, this has the held-out records and how to read them.
        self.start = self.path / "start"
        self.replies = self.path / "replies"  # An online run keeps each step's replies here.
        self.served = self.path / "served"  # It writes the adapter here for a server.
        self.logs = self.path / "logs"
        self.failure_file = self.logs / "failure.json"
        self.job = self.path / "job"
        self.stop_file = self.job / "stop"  # A job script creates this file to ask for a stop.
        self.requeue_file = self.job / "requeue"  # A job script submits itself again if the run has left this file.
        self._lock: IO[str] | None = None
        self._written: dict[str, Any] = {}
        self._mutex = threading.Lock()

    @property
    def in_job(self) -> bool:
        """Whether the folder's job script started this process. If not, the stop and requeue files mean nothing."""
        return JOB_VARIABLE in os.environ and Path(os.environ[JOB_VARIABLE]).resolve() == self.job.resolve()

    def metadata(self) -> dict[str, Any]:
        """Return the content of `metadata.json`. It is empty if the file is missing, damaged or not ours."""
        return read_metadata(self.path)

    def replies_of(self, step: int) -> Path:
        return self.replies / f"step-{step:06}.jsonl"

    def is_run(self) -> bool:
        return holds_run(self.path)

    def settings(self) -> dict[str, Any]:
        """Return the content of `recipe.yaml`. It is empty until the first attempt has begun."""
        return read_yaml(self.recipe_file) if self.recipe_file.is_file() else {}

    def held_out_records(self) -> Path | None:
        """Return the file of the records that were held out of this run's data, if it is known and still there."""
        settings = self.settings()
        validation = [Path(entry).expanduser().parent for entry in settings.get("tokenized_mds_validation") or ()]
        train = [Path(entry).expanduser() for entry in settings.get("tokenized_mds_train") or ()]
        files = [folder / HELD_OUT_RECORDS for folder in (self.held_out, *(validation or train))]
        return next(filter(Path.is_file, files), None)

    def state(self) -> str | None:
        """Return the recorded state, or `dead` for a run that says `running` but is not."""
        stored = self.metadata()
        if stored.get("state") != "running":
            return stored.get("state")
        if time.time() - _moment(stored["heartbeatAt"]) >= STALE_SECONDS:
            return "dead"
        is_on_this_host = stored["host"] == socket.gethostname()
        return "dead" if is_on_this_host and not _alive(stored) else "running"

    def check_ours(self) -> None:
        """Refuse a folder that cannot be written, or that holds files and is not a run."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if os.path.exists(path))
        exists = nearest == self.path
        may_stay_as_it_is = exists and self.metadata().get("state") == "finished"
        if not exists and not nearest.is_dir():
            raise UserError(f"output_dir {self.path} lies under the file {nearest}. Choose another.")
        if nearest.is_dir() and not may_stay_as_it_is and not os.access(nearest, os.R_OK | os.W_OK | os.X_OK):
            raise UserError(f"Cannot write to {nearest}. Mend its permissions, or choose another output_dir.")
        if exists and not nearest.is_dir():
            raise UserError(f"output_dir {self.path} is a file. Choose a folder.")
        if exists and not self.is_run():
            for entry in sorted(self.path.iterdir()):
                if not any(entry.match(pattern) for pattern in _EXPECTED):
                    raise UserError(
                        f"output_dir {self.path} holds '{entry.name}' but is not a long-finetune run. "
                        "Choose a new or empty folder, so that nothing is overwritten."
                    )

    def claim(self) -> None:
        """Become the only writer. The kernel frees the lock of a dead job, so it never needs deleting."""
        self.check_ours()
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / ".lock").open("a")
        try:
            # Unlike a lock from flock, this one is not inherited by the loader's workers.
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            lock_is_proof = self.metadata().get("host", socket.gethostname()) == socket.gethostname()
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise self._busy() from None
            lock_is_proof = False
        # Some cluster file systems have no locks, or locks that hold only within a node.
        if not lock_is_proof and self.state() == "running":
            self._wait_until_stale()

    def _wait_until_stale(self) -> None:
        """Wait until the last job's heartbeat is too old, and refuse the folder if that heartbeat moves."""
        log.warning(f"{self.path} was in use moments ago. Watching its heartbeat for up to {STALE_SECONDS} s.")
        beat = self.metadata()["heartbeatAt"]
        while self.state() == "running":
            if self.metadata()["heartbeatAt"] != beat:
                raise self._busy()
            time.sleep(1)

    def _busy(self) -> UserError:
        """Let go of the lock file, and return the error that says that another job has the folder."""
        self.release()
        stored = self.metadata()
        owner = f" (process {stored['pid']} on {stored['host']})" if stored else ""
        return UserError(f"Another job is writing to {self.path}{owner}. Stop it first, or choose another output_dir.")

    def release(self) -> None:
        if self._lock:
            self._lock.close()
            self._lock = None

    def begin(self, snapshot: dict[str, Any]) -> None:
        """Write the metadata of a new attempt. The metadata of earlier attempts stays, under `attempts`."""
        previous = self.metadata()
        if not previous and self.metadata_file.exists():
            moved = set_aside(self.metadata_file, "damaged")
            log.warning(f"{self.metadata_file} is damaged, so it is written anew. The old one is kept as {moved.name}.")
        attempts = previous.pop("attempts", [])
        if previous:
            state = "dead" if previous["state"] == "running" else previous["state"]
            attempts.append({**previous, "state": state})
        with writing(self.logs):
            self.logs.mkdir(exist_ok=True)
            self.failure_file.unlink(missing_ok=True)
        head = {"format": RUN_FORMAT, "format_version": RUN_FORMAT_VERSION, "state": "running", "heartbeatAt": now()}
        self._write({**head, "wandb": previous.get("wandb"), **snapshot, "attempts": attempts})
        for stray in leftovers(self.path):
            if stray.is_file():
                stray.unlink()

    def update(self, **fields: Any) -> None:
        """Change fields of the metadata, and its heartbeat. A recorded failure outranks every state but `finished`."""
        with self._mutex:
            stored = self.metadata() or self._written  # Somebody may have deleted the file during the run.
            if not stored or stored.get("state") == "finished":
                return
            updated = {**stored, **fields, "heartbeatAt": now()}
            if not self.failure():
                self._write(updated)
            # Look again, since the write above may have replaced that of a rank which failed in the meantime.
            if failure := self.failure():
                self._write({**updated, "state": "failed", "failure": failure})

    def _write(self, metadata: dict[str, Any]) -> None:
        write_json(self.metadata_file, metadata)
        self._written = metadata

    def failure(self) -> dict[str, Any] | None:
        """Return the first failure that a rank has recorded in the last attempt, if there is one."""
        try:
            return read_json(self.failure_file)
        except UserError:  # There is no such file, or its writer has not finished.
            return None

    def fail(self, rank: int, message: str) -> bool:
        """Record a failure, from any rank. Returns whether it is the first; those after it are echoes."""
        first = True
        try:
            with self.failure_file.open("x") as file:
                json.dump({"rank": rank, "host": socket.gethostname(), "at": now(), "cause": redact(message)}, file)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:  # On a full disk nothing can be recorded, and so every rank reports its error.
            first = not isinstance(error, FileExistsError)
        with contextlib.suppress(UserError):
            self.update(state="failed")
        return first

    def metrics(self) -> list[dict[str, Any]]:
        return [line for line in read_lines(self.metrics_file) if isinstance(line.get("step"), int)]

    def add_metrics(self, line: dict[str, Any]) -> None:
        append_line(self.metrics_file, line)

    def rewind_metrics(self, step: int) -> list[dict[str, Any]]:
        """Drop the lines of steps that will be taken again, and return the rest."""
        remaining = [line for line in self.metrics() if step and line["step"] <= step]
        write_lines(self.metrics_file, remaining)
        return remaining
