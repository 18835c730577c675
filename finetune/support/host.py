"""This machine: the cores and memory that the job may use, and its NVIDIA cards."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

JOB_IDS = {"flux": "FLUX_JOB_ID", "slurm": "SLURM_JOB_ID", "pbs": "PBS_JOBID"}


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
    import psutil

    return min([psutil.virtual_memory().total, *(int(fields[0]) for fields in _limits("memory.max"))])


def gpus() -> dict[str, Any]:
    """What the driver reports, whether or not torch can use the cards. All None where there are none."""
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            handles = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
            devices = [
                {"name": pynvml.nvmlDeviceGetName(h), "memory_total": pynvml.nvmlDeviceGetMemoryInfo(h).total}
                for h in handles
            ]
            driver, cuda = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        devices = []
    if not devices:
        return dict.fromkeys(("gpu", "gpu_count", "gpu_devices", "driver", "cuda"))
    cuda_version = f"{cuda // 1000}.{cuda % 1000 // 10}"
    return {
        "gpu": devices[0]["name"],
        "gpu_count": len(devices),
        "gpu_devices": devices,
        "driver": driver,
        "cuda": cuda_version,
    }


def when_orphaned(action: Callable[[], object]) -> None:
    """Call `action` once the process that started this one is gone."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        action()

    threading.Thread(target=watch, daemon=True).start()
