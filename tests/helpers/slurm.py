"""A real one-node Slurm on loopback, with its own munge, ports and folders."""

import contextlib
import getpass
import os
import socket
import subprocess
import tempfile
from pathlib import Path

from ranks import free_port, kill_tree, run, until

_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=4096
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@contextlib.contextmanager
def slurm_cluster(monkeypatch):
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, host = Path(name), socket.gethostname().partition(".")[0]
        folder.chmod(0o755)
        (folder / "slurm.conf").write_text(
            _CONFIG.format(host=host, user=getpass.getuser(), folder=folder, ports=(free_port(), free_port()))
        )
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o600)
        (folder / "state").mkdir()
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        for daemon in (
            ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files],
            ["slurmctld", "-D"],
            ["slurmd", "-D"],
        ):
            stack.callback(kill_tree, subprocess.Popen([f"/usr/sbin/{daemon[0]}", *daemon[1:]]))
            until((folder / "munge.socket").exists)
        until(lambda: "idle" in run("sinfo", status=None), 60)
        try:
            yield
        finally:
            run("scancel", "--full", "--signal=KILL", "--partition=all", status=None)  # only this cluster's jobs
