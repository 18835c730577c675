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
    """Return the fields of a cgroup v2 limit file, for each group that sets the limit, from our group upwards."""
    limits = []
    with contextlib.suppress(OSError):
        membership = Path("/proc/self/cgroup").read_text().strip()  # It reads "0::/path/of/the/group".
        group = Path(membership.rpartition("::")[2].lstrip("/"))
        for folder in (group, *group.parents):
            file = Path("/sys/fs/cgroup") / folder / name
            if not file.exists():
                continue
            fields = file.read_text().split()
            if fields[0] != "max":
                limits.append(fields)
    return limits


def core_ids() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def cores() -> int:
    """Return how many cores this process may use, under its affinity and any cgroup's quota."""
    quotas = [math.ceil(int(quota) / int(period)) for quota, period in _limits("cpu.max")]
    return min([len(core_ids()), *quotas])


def memory() -> int:
    """Return how many bytes of host memory the job may use."""
    import psutil

    limits = [int(fields[0]) for fields in _limits("memory.max")]
    return min([psutil.virtual_memory().total, *limits])


def gpus() -> dict[str, Any]:
    """Return what the driver reports, whether or not torch can use the cards. With no cards, every value is None."""
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
            devices = []
            for handle in handles:
                name = pynvml.nvmlDeviceGetName(handle)
                devices.append({"name": name, "memory_total": pynvml.nvmlDeviceGetMemoryInfo(handle).total})
            driver = pynvml.nvmlSystemGetDriverVersion()
            cuda = pynvml.nvmlSystemGetCudaDriverVersion()  # 12040 stands for 12.4.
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
