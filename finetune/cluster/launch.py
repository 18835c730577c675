"""This module runs torchrun so that a signal reaches the ranks, and their save may take as long as it needs.

`python -m finetune.cluster.launch` takes torchrun's arguments. torchrun itself kills the ranks 30 seconds after a
signal, and torch 2.11 has no option to wait longer. So torchrun is told to leave SIGTERM, SIGINT and SIGUSR1 alone, and
this module passes them on. The ranks then save and exit by themselves, and torchrun ends as it does after any run.
"""

import contextlib
import os
import signal
import sys
from pathlib import Path

import psutil

from finetune.run.folder import JOB_VARIABLE
from finetune.support.host import when_orphaned

TORCHRUN = [sys.executable, "-m", "finetune.cluster.launch"]


def launcher_for(ranks: int) -> list[str]:
    """Return the start of a command that runs a Python module on so many ranks of this machine."""
    if ranks == 1:
        return [sys.executable]
    return [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]


def train_command(recipe: Path, ranks: int) -> list[str]:
    """Return the command that trains on this machine."""
    return [*launcher_for(ranks), "-m", "finetune", "train", "--recipe", str(recipe)]


def _pass_on(number: int, _frame: object) -> None:
    ranks = psutil.Process().children()
    if not ranks and number != signal.SIGUSR1:
        # torchrun is still waiting for other nodes, so there is nothing to save.
        sys.exit(128 + number)
    for rank in ranks:
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.send_signal(number)


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        # A job script ignores SIGUSR1, so that ranks are born ignoring it, and asks them to stop through a file.
        stays_ignored = number == signal.SIGUSR1 and signal.getsignal(number) == signal.SIG_IGN
        if not stays_ignored:
            signal.signal(number, _pass_on)
    if JOB_VARIABLE in os.environ:
        # Stop if the process that started the job on this node dies, as when a Ray worker is killed.
        when_orphaned(lambda: os.kill(os.getpid(), signal.SIGTERM))
    from torch.distributed import run

    run.main(["--signals-to-handle=SIGHUP,SIGQUIT", *sys.argv[1:]])


if __name__ == "__main__":
    main()
