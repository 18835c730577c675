"""Takes the snapshot in `metadata.json`, which says what ran, from which code, and on what hardware."""

import contextlib
import getpass
import importlib.metadata
import os
import platform
import socket
import subprocess
import sys
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import psutil

from finetune import __version__
from finetune.support.host import JOB_IDS, gpus
from finetune.support.secrets import redact, redact_arguments

PACKAGES = (
    "torch", "transformers", "accelerate", "tokenizers", "safetensors", "numpy", "wandb", "mosaicml-streaming",
    "ring-flash-attn", "flash-attn", "flash-attn-3", "peft", "bitsandbytes",
)  # fmt: skip


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


def package_versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"long-finetune": __version__, **dict.fromkeys(PACKAGES)}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def hardware() -> dict[str, Any]:
    """Describe this node. Frequencies are in MHz, disk and memory in GiB, and a GPU's memory in bytes."""
    frequency = None
    per_core = None
    with contextlib.suppress(OSError, NotImplementedError, AttributeError):  # Virtual machines often hide frequencies.
        overall = psutil.cpu_freq()
        frequency = overall._asdict() if overall else None
        per_core = [core._asdict() for core in psutil.cpu_freq(percpu=True)]
    disk = psutil.disk_usage("/")
    return {
        "host": socket.gethostname(),
        "os": platform.platform(),
        "cpu_count": psutil.cpu_count(logical=False),
        "cpu_count_logical": psutil.cpu_count(),
        "cpu_freq": frequency,
        "cpu_freq_per_core": per_core,
        "disk": {"/": {"total": disk.total / 2**30, "used": disk.used / 2**30}},
        "memory": {"total": psutil.virtual_memory().total / 2**30},
        **gpus(),
    }


def _git(folder: Path, *arguments: str) -> str | None:
    """Return the output of a git command, or None if the command fails."""
    try:
        result = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return result.stdout.strip() if result.returncode == 0 else None


def _code() -> dict[str, Any]:
    """Describe the running program and its git repository."""
    program = Path(sys.argv[0]).absolute()
    # An installed command lies in no repository, and then the working folder's is the one that matters.
    root = _git(program.parent, "rev-parse", "--show-toplevel") or _git(Path.cwd(), "rev-parse", "--show-toplevel")
    git = None
    if root:
        changes = _git(Path(root), "--no-optional-locks", "status", "--porcelain", "--untracked-files=no")
        git = {
            "remote": redact(_git(Path(root), "remote", "get-url", "origin")),
            "commit": _git(Path(root), "rev-parse", "HEAD"),
            "dirty": None if changes is None else bool(changes),
        }
    return {
        "program": str(program),
        "codePathLocal": os.path.relpath(program),
        "codePath": os.path.relpath(program, root) if root else None,
        "root": root,
        "git": git,
        "email": _git(Path(root or "."), "config", "user.email"),
    }


def _username() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return None


def take_snapshot() -> dict[str, Any]:
    """Describe this process, its packages, its code and its node, with secrets left out."""
    images = ("WANDB_DOCKER", "DOCKER_IMAGE", "APPTAINER_CONTAINER", "SINGULARITY_CONTAINER")
    jobs = [{"name": name, "job_id": os.environ[key]} for name, key in JOB_IDS.items() if key in os.environ]
    return {
        "startedAt": now(),
        "python": platform.python_version(),
        "executable": sys.executable,
        "args": redact_arguments(sys.argv[1:]),
        "username": _username(),
        "pid": os.getpid(),
        "docker": redact(next((os.environ[name] for name in images if name in os.environ), None)),
        "scheduler": jobs[0] if jobs else None,
        "packages": package_versions(),
        **_code(),
        **hardware(),
    }
