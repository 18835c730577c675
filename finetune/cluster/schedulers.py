"""This module drives Slurm, PBS and Flux.

For each, it has the directives at the top of a job script, and the commands that submit, query and cancel a job.
"""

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

_COMMAND_SECONDS = 120  # A scheduler's command must answer within this time.
_LONGEST_NAME = 60  # A job's name keeps this many characters of the run's name.


@dataclass(frozen=True)
class Resources:
    """These are the resources that a job asks for. The counts of GPUs, ranks and CPUs, and the memory, are per node."""

    nodes: int
    gpus: int
    gpu_type: str | None
    ranks: int
    cpus: int
    memory: int  # The unit is MiB.
    seconds: int
    warning: int  # The run stops this many seconds before the time limit.
    partition: str | None
    account: str | None
    setup: tuple[str, ...]  # These shell lines run on each node before training.
    directives: tuple[str, ...]  # The user gives these further options to the scheduler.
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
    """Check a value for a PBS directive, which gets no quotes."""
    if not re.fullmatch(r"[\w.@+/-]+", value):
        raise UserError(f"{value!r} cannot go into a PBS directive. Use only letters, digits and . @ + / - _")
    return value


def _slurm_options(name: str, resources: Resources) -> list[str | None]:
    gpu_type = f"{resources.gpu_type}:" if resources.gpu_type else ""
    gpus = f"gpu:{gpu_type}{resources.gpus}"
    return [
        f"--job-name={name}",
        f"--nodes={resources.nodes}",
        "--ntasks-per-node=1",
        f"--cpus-per-task={resources.cpus}",
        f"--gres={_quoted(gpus)}" if resources.gpus else None,
        f"--mem={resources.memory}M",
        f"--time={_clock(resources.seconds)}",
        f"--signal=B:USR1@{resources.warning}",
        "--requeue",
        "--output=slurm-%j.out",
        "--open-mode=append",
        resources.partition and f"--partition={_quoted(resources.partition)}",
        resources.account and f"--account={_quoted(resources.account)}",
    ]


def _pbs_options(name: str, resources: Resources) -> list[str | None]:
    gpus = f":ngpus={resources.gpus}" if resources.gpus else ""
    gpu_type = f":gpu_type={_bare(resources.gpu_type)}" if resources.gpu_type else ""
    return [
        f"-N {name}",
        f"-l select={resources.nodes}:ncpus={resources.cpus}:mpiprocs=1:mem={resources.memory}mb{gpus}{gpu_type}",
        "-l place=scatter",
        f"-l walltime={_clock(resources.seconds)}",
        "-S /bin/bash",
        "-V",
        "-j oe",
        "-k oed",
        "-o pbs.out",
        resources.partition and f"-q {_bare(resources.partition)}",
        resources.account and f"-A {_bare(resources.account)}",
    ]


def _flux_options(name: str, resources: Resources) -> list[str | None]:
    # Flux does not schedule memory. Its `--signal` is of no use: it ends the brokers of every node but the first.
    return [
        f"--job-name={name}",
        f"--nodes={resources.nodes}",
        f"--nslots={resources.nodes}",
        f"--cores-per-slot={resources.cpus}",
        f"--gpus-per-slot={resources.gpus}" if resources.gpus else None,
        resources.gpu_type and f"--requires={_quoted(resources.gpu_type)}",
        f"--time-limit={resources.seconds}s",
        resources.partition and f"--queue={_quoted(resources.partition)}",
        resources.account and f"--bank={_quoted(resources.account)}",
    ]


class Scheduler(Protocol):
    """A scheduler queues job scripts. `CommandScheduler` and `Ray` implement this protocol."""

    @property
    def name(self) -> str: ...

    @property
    def record(self) -> str:
        """Return the text that a job's folder keeps in order to find this scheduler again."""

    def directives(self, name: str, resources: Resources) -> list[str]:
        """Return the lines at the top of the job script of the run `name`."""

    def launcher(self, resources: Resources) -> str:
        """Return the shell words that run a command once on each node, if the job script must do that itself."""

    def send(self, script: Path, resources: Resources) -> str:
        """Queue a job script, and return the job's id."""

    def is_live(self, job_id: str) -> bool:
        """Return whether a job is queued, held, running or suspended. It is an error if there is no answer."""

    def stop(self, job_id: str) -> None: ...


@dataclass(frozen=True)
class CommandScheduler:
    """This kind of scheduler is driven by its command-line programs.

    Attributes:
        prefix: The text that begins each directive.
        options: Returns the directives' options for a job's name and resources. Empty entries are dropped.
        submit: The command that queues a job, without its last argument, which is the script.
        status: The command that prints a job's state, without its last argument, which is the job's id.
        ended: A pattern for what `status` prints about a job that is over or forgotten.
        cancel: The command that stops a job, without the job's id.
        job_id: Shell text that gives the job script its id.
        on_each_node: Shell text that runs a command once on each node. `launcher` fills in its fields.
        requeue: Shell text with which the job script queues itself again.
    """

    name: str
    prefix: str
    options: Callable[[str, Resources], list[str | None]]
    submit: tuple[str, ...]
    status: tuple[str, ...]
    ended: str
    cancel: tuple[str, ...]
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
        job_name = "ft-" + re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:_LONGEST_NAME]
        options = (*self.options(job_name, resources), *resources.directives)
        return [f"{self.prefix} {option}" for option in options if option]

    def _call(
        self, command: tuple[str, ...], argument: str, folder: Path | None = None
    ) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [*command, argument], cwd=folder, capture_output=True, text=True, timeout=_COMMAND_SECONDS
            )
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
        last_word = result.stdout.split()[-1]
        return last_word.partition(";")[0]  # Slurm may print `ID;CLUSTER`.

    def is_live(self, job_id: str) -> bool:
        result = self._call(self.status, job_id)
        if re.search(self.ended, result.stdout + result.stderr):
            return False
        if result.returncode:
            raise self._refused(result)
        return bool(result.stdout.strip())

    def stop(self, job_id: str) -> None:
        result = self._call(self.cancel, job_id)
        if result.returncode:
            raise self._refused(result)


SCHEDULERS = {
    # Flux comes first, since it often runs inside a Slurm allocation, or offers wrappers with Slurm's names.
    "flux": CommandScheduler(
        name="flux",
        prefix="# flux:",
        options=_flux_options,
        submit=("flux", "batch"),
        status=("flux", "jobs", "--no-header", "--format={state}"),
        ended=r"INACTIVE|[Uu]nknown",
        cancel=("flux", "cancel"),
        job_id="$(flux getattr jobid)",
        on_each_node="flux run --nodes={nodes} --ntasks={nodes} --cores-per-task={cpus}{flux_gpus}",
        requeue='cd "$job" && flux --parent batch job.sh >>ids',
    ),
    "slurm": CommandScheduler(
        name="slurm",
        prefix="#SBATCH",
        options=_slurm_options,
        submit=("sbatch", "--parsable"),
        status=("squeue", "--noheader", "--format=%T", "--jobs"),
        ended=r"Invalid job id|COMPLETED|CANCELLED|FAILED|TIMEOUT|NODE_FAIL|OUT_OF_MEMORY|BOOT_FAIL|DEADLINE",
        cancel=("scancel",),
        job_id="$SLURM_JOB_ID",
        on_each_node="srun --ntasks-per-node=1 --cpus-per-task={cpus} --kill-on-bad-exit=1",
        requeue='scontrol requeue "$id"',
    ),
    "pbs": CommandScheduler(
        name="pbs",
        prefix="#PBS",
        options=_pbs_options,
        submit=("qsub",),
        status=("qstat",),
        ended=r"Unknown Job Id|Job has finished",
        cancel=("qdel",),
        job_id="$PBS_JOBID",
        on_each_node="pbsdsh --",
        requeue='cd "$job" && qsub job.sh >>ids',
    ),
}


def find_scheduler(name: str | None) -> Scheduler:
    """Return the scheduler of this name. For any other name, return the first that works on this machine."""
    if name in SCHEDULERS:
        return SCHEDULERS[name]
    for scheduler in SCHEDULERS.values():
        if shutil.which(scheduler.submit[0]) and (scheduler.name != "flux" or _flux_is_up()):
            return scheduler
    raise UserError("None of sbatch, qsub and flux works here. Run this on a login node, or give --scheduler.")


def _flux_is_up() -> bool:
    return SCHEDULERS["flux"]._call(("flux", "getattr"), "size").returncode == 0
