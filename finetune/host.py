"""The share of this machine that the job may use."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil


def _limits(name: str) -> list[list[str]]:
    """The fields of a cgroup v2 limit file, for our group and for each one above it that sets the limit."""
    found = []
    with contextlib.suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().strip().rpartition("::")[2].lstrip("/"))
        for folder in (group, *group.parents):
            file = Path("/sys/fs/cgroup") / folder / name
            if file.exists() and (fields := file.read_text().split())[0] != "max":
                found.append(fields)
    return found


def core_ids() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def cores() -> int:
    return min([len(core_ids()), *(math.ceil(int(quota) / int(period)) for quota, period in _limits("cpu.max"))])


def memory() -> int:
    return min([psutil.virtual_memory().total, *(int(fields[0]) for fields in _limits("memory.max"))])


def when_orphaned(action: Callable[[], object]) -> None:
    """Call `action` once the process that started this one is gone."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        action()

    threading.Thread(target=watch, daemon=True).start()
