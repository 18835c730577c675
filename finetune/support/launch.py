"""Who this process is among the ranks, from the environment of torchrun, mpiexec, flux run or srun."""

import os
import re
import subprocess
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from finetune.support.errors import UserError
from finetune.support.host import JOB_IDS

# Each launcher has its variables for the rank, the ranks, the local rank, the ranks on this node, and the nodes.
# Inner launchers come first: torchrun may run under any of the others, and mpiexec under a scheduler.
_LAUNCHERS = [
    ("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", ""),
    ("mpiexec", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE", ""),
    ("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", ""),
    ("mpiexec", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE", ""),
    ("flux run", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", "", "FLUX_JOB_NNODES"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "", "SLURM_STEP_NUM_NODES"),
]  # fmt: skip
_FIRST_PORT = 20000
_PORTS = 10000


@dataclass(frozen=True)
class Launch:
    """How this process was started. The defaults describe a lone process."""

    launcher: str | None = None
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1


def detect_launch(env: Mapping[str, str] = os.environ) -> Launch:
    for name, rank, ranks, local_rank, local_ranks, nodes in _LAUNCHERS:
        if all(env.get(variable, "").isdigit() for variable in (rank, ranks, local_rank)):
            total = int(env[ranks])
            if env.get(local_ranks):
                on_node = int(env[local_ranks])
            else:
                node_count = int(env.get(nodes) or 1)
                on_node = -(-total // node_count)
            return Launch(name, int(env[rank]), total, int(env[local_rank]), on_node)
    if "PALS_RANKID" in env:  # Each task would otherwise train alone, into the same folder.
        raise UserError(
            "Cray PALS started this task, and does not say how many there are. Give mpiexec the number twice, as in: "
            "mpiexec -n 16 --env PMI_SIZE=16 finetune train ..."
        )
    return Launch()


def _first_node(launch: Launch, env: Mapping[str, str]) -> str | None:
    """Return the name of the job's first node, if the scheduler tells it."""
    if launch.launcher == "flux run":
        command = ["flux", "hostlist", "--nth=0", "local"]
        try:
            answer = subprocess.run(command, capture_output=True, text=True, timeout=30)
        except (OSError, subprocess.TimeoutExpired):
            return None
        return answer.stdout.strip() if answer.returncode == 0 else None
    nodes = env.get("SLURM_STEP_NODELIST" if launch.launcher == "srun" else "SLURM_JOB_NODELIST")
    if nodes:
        return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]  # "gpu[03-05,09],big1" gives "gpu03".
    if os.path.isfile(env.get("PBS_NODEFILE", "")):
        return next(iter(Path(env["PBS_NODEFILE"]).read_text().split()), None)
    return None


def rendezvous(launch: Launch, env: Mapping[str, str] = os.environ) -> tuple[str, int]:
    """Return the address and the port where the ranks meet."""
    one_node = launch.local_ranks == launch.ranks
    address = env.get("MASTER_ADDR") or ("127.0.0.1" if one_node else _first_node(launch, env))
    loopback = bool(address and re.fullmatch(r"localhost|127\..*|::1", address))
    if not address or (loopback and not one_node and launch.launcher != "torchrun"):
        problem = f"'{address}' reaches only this node" if address else "the first one's name is not known"
        raise UserError(
            f"This {launch.launcher} job spans several nodes, and {problem}. "
            "Export MASTER_ADDR with the name of the node that runs rank 0, for every rank."
        )
    if env.get("MASTER_PORT"):
        return address, int(env["MASTER_PORT"])
    # The port must be the same on all ranks, and unlike other jobs'. With no scheduler, the ranks of one node have
    # only their parent process in common.
    job = [env.get(name, "") for name in (*JOB_IDS.values(), "PALS_APID")]
    parent = os.getppid() if one_node else ""
    within_job = env.get("SLURM_STEP_ID") if launch.launcher == "srun" else parent
    return address, _FIRST_PORT + zlib.crc32(repr((job, within_job)).encode()) % _PORTS
