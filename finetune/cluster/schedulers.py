"""Slurm, PBS and Flux: their directives, and their commands to submit, ask after and cancel a job."""

import re
import shlex
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from finetune.cluster.containers import Container
from finetune.support.errors import UserError


@dataclass(frozen=True)
class Resources:
    """Counts and memory are per node."""

    nodes: int
    gpus: int
    gpu_type: str | None
    ranks: int
    cpus: int
    memory: int  # MiB
    seconds: int
    warning: int  # seconds before the time limit at which to stop
    partition: str | None
    account: str | None
    setup: tuple[str, ...]
    directives: tuple[str, ...]
    modules: tuple[str, ...] = ()
    container: Container | None = None


def _clock(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def _quoted(value: str) -> str:
    """Quote a value for a directive. No shell reads those, and schedulers agree only on simple quotes."""
    if not value.isprintable() or re.search(r"""['"\\]""", value):
        raise UserError(f"{value!r} cannot go into a directive. Remove its quotes, backslashes and line breaks.")
    return shlex.quote(value)


def _bare(value: str) -> str:
    if not re.fullmatch(r"[\w.@+/-]+", value):
        raise UserError(f"{value!r} cannot go into a PBS directive. Use only letters, digits and . @ + / - _")
    return value


def _slurm(name: str, r: Resources) -> list[str | None]:
    return [
        f"--job-name={name}",
        f"--nodes={r.nodes}",
        "--ntasks-per-node=1",
        f"--cpus-per-task={r.cpus}",
        f"--gres={_quoted('gpu:' + (r.gpu_type + ':' if r.gpu_type else '') + str(r.gpus))}" if r.gpus else None,
        f"--mem={r.memory}M",
        f"--time={_clock(r.seconds)}",
        f"--signal=B:USR1@{r.warning}",
        "--requeue",
        "--output=slurm-%j.out",
        "--open-mode=append",
        r.partition and f"--partition={_quoted(r.partition)}",
        r.account and f"--account={_quoted(r.account)}",
    ]


def _pbs(name: str, r: Resources) -> list[str | None]:
    gpus = (f":ngpus={r.gpus}" if r.gpus else "") + (f":gpu_type={_bare(r.gpu_type)}" if r.gpu_type else "")
    return [
        f"-N {name}",
        f"-l select={r.nodes}:ncpus={r.cpus}:mpiprocs=1:mem={r.memory}mb{gpus}",
        "-l place=scatter",
        f"-l walltime={_clock(r.seconds)}",
        "-S /bin/bash",
        "-V",
        "-j oe",
        "-k oed",
        "-o pbs.out",
        r.partition and f"-q {_bare(r.partition)}",
        r.account and f"-A {_bare(r.account)}",
    ]


def _flux(name: str, r: Resources) -> list[str | None]:
    """Flux does not schedule memory. Its `--signal` is of no use: it ends the brokers of every node but the first."""
    return [
        f"--job-name={name}",
        f"--nodes={r.nodes}",
        f"--nslots={r.nodes}",
        f"--cores-per-slot={r.cpus}",
        f"--gpus-per-slot={r.gpus}" if r.gpus else None,
        r.gpu_type and f"--requires={_quoted(r.gpu_type)}",
        f"--time-limit={r.seconds}s",
        r.partition and f"--queue={_quoted(r.partition)}",
        r.account and f"--bank={_quoted(r.account)}",
    ]


class Scheduler(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def record(self) -> str:
        """What a job's folder keeps, to find this scheduler again."""

    def directives(self, name: str, resources: Resources) -> list[str]: ...

    def launcher(self, resources: Resources) -> str:
        """The shell words that run a command once on each node, if the job script must do that itself."""

    def send(self, script: Path, resources: Resources) -> str: ...

    def is_live(self, job_id: str) -> bool: ...

    def stop(self, job_id: str) -> None: ...


@dataclass(frozen=True)
class ByCommands:
    name: str
    prefix: str
    options: Callable[[str, Resources], list[str | None]]
    submit: tuple[str, ...]
    status: tuple[str, ...]
    ended: str  # matches what `status` prints for a job that is over or forgotten
    cancel: tuple[str, ...]
    # Shell, for the job script:
    job_id: str
    on_each_node: str
    requeue: str

    @property
    def record(self) -> str:
        return self.name

    def launcher(self, resources: Resources) -> str:
        gpus = f" --gpus-per-task={resources.gpus}" if resources.gpus else ""
        return self.on_each_node.format(nodes=resources.nodes, cpus=resources.cpus, flux_gpus=gpus)

    def directives(self, name: str, resources: Resources) -> list[str]:
        for extra in resources.directives:
            if not extra.startswith("-") or not extra.isprintable():
                raise UserError(f"The directive {extra!r} should be one line of options, such as --qos=high.")
        safe = "ft-" + re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:60]
        return [
            f"{self.prefix} {option}" for option in (*self.options(safe, resources), *resources.directives) if option
        ]

    def _call(
        self, command: tuple[str, ...], argument: str, folder: Path | None = None
    ) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run([*command, argument], cwd=folder, capture_output=True, text=True, timeout=120)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise UserError(
                f"Cannot run {command[0]}: {error}. Run this on a login node, or check --scheduler."
            ) from None

    def _refused(self, result: subprocess.CompletedProcess[str]) -> UserError:
        return UserError(f"`{shlex.join(result.args)}` failed: {(result.stderr or result.stdout).strip()}")

    def send(self, script: Path, resources: Resources) -> str:
        """Submit from the script's folder, where the job's output then lands, so that no directive need hold a path."""
        result = self._call(self.submit, script.name, script.parent)
        if result.returncode or not result.stdout.strip():
            raise self._refused(result)
        return result.stdout.split()[-1].partition(";")[0]

    def is_live(self, job_id: str) -> bool:
        """Whether the job is queued, held, running or suspended. It is an error if the scheduler does not answer."""
        result = self._call(self.status, job_id)
        if re.search(self.ended, result.stdout + result.stderr):
            return False
        if result.returncode:
            raise self._refused(result)
        return bool(result.stdout.strip())

    def stop(self, job_id: str) -> None:
        if (result := self._call(self.cancel, job_id)).returncode:
            raise self._refused(result)


SCHEDULERS = {
    # Flux comes first, since it often runs inside a Slurm allocation, or offers wrappers with Slurm's names.
    "flux": ByCommands(
        "flux", "# flux:", _flux, ("flux", "batch"), ("flux", "jobs", "--no-header", "--format={state}"),
        r"INACTIVE|[Uu]nknown", ("flux", "cancel"),
        job_id="$(flux getattr jobid)",
        on_each_node="flux run --nodes={nodes} --ntasks={nodes} --cores-per-task={cpus}{flux_gpus}",
        requeue='cd "$job" && flux --parent batch job.sh >>ids',
    ),
    "slurm": ByCommands(
        "slurm", "#SBATCH", _slurm, ("sbatch", "--parsable"), ("squeue", "--noheader", "--format=%T", "--jobs"),
        r"Invalid job id|COMPLETED|CANCELLED|FAILED|TIMEOUT|NODE_FAIL|OUT_OF_MEMORY|BOOT_FAIL|DEADLINE", ("scancel",),
        job_id="$SLURM_JOB_ID",
        on_each_node="srun --ntasks-per-node=1 --cpus-per-task={cpus} --kill-on-bad-exit=1",
        requeue='scontrol requeue "$id"',
    ),
    "pbs": ByCommands(
        "pbs", "#PBS", _pbs, ("qsub",), ("qstat",), r"Unknown Job Id|Job has finished", ("qdel",),
        job_id="$PBS_JOBID",
        on_each_node="pbsdsh --",
        requeue='cd "$job" && qsub job.sh >>ids',
    ),
}  # fmt: skip


def find_scheduler(name: str | None) -> Scheduler:
    if name in SCHEDULERS:
        return SCHEDULERS[name]
    for scheduler in SCHEDULERS.values():
        if shutil.which(scheduler.submit[0]) and (scheduler.name != "flux" or _flux_is_up()):
            return scheduler
    raise UserError("None of sbatch, qsub and flux works here. Run this on a login node, or give --scheduler.")


def _flux_is_up() -> bool:
    return SCHEDULERS["flux"]._call(("flux", "getattr"), "size").returncode == 0
