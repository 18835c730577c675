"""Real ranks, on the device at hand: CUDA if there is a GPU for each, and the CPU otherwise.

They fork from a server that has already imported torch, so a launch takes about a second.
"""

import multiprocessing.forkserver
import os
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

import psutil
import pytest
import simulator
import torch
import torch.distributed as dist
from tiny import flags

from finetune import load_recipe

ROOT = Path(__file__).parents[2]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["preloaded"])


def fork(function, *arguments):
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):  # before 3.13, it preloads without them
        multiprocessing.forkserver.ensure_running()
    (process := CONTEXT.Process(target=function, args=arguments)).start()
    return process


def _rank(function, arguments, env, folder, cwd):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
    output = os.open(f"{folder}/{rank}.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    if simulator.GENERATION_VARIABLE in env:
        simulator.install()
        backend = "cpu:gloo,sim:gloo"
    if size > 1:  # through a file, so that there is no port to find
        dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)
    sys.exit(function(*arguments))


class Ranks:
    def __init__(self, size, function, *arguments, per_node=None, env=None):
        self._folder = tempfile.TemporaryDirectory()
        per_node, self.processes = per_node or size, []
        common = {
            **os.environ,
            "WORLD_SIZE": size,
            "LOCAL_WORLD_SIZE": per_node,
            "MASTER_ADDR": "127.0.0.1",
            **(env or {}),
        }
        if torch.cuda.device_count() < size or per_node < size:
            if "SKIP_CPU_RANKS" in os.environ:  # scripts/gpu_check has little time
                pytest.skip(f"needs {size} GPUs")
            common["CUDA_VISIBLE_DEVICES"] = ""
        for rank in range(size):
            own = {key: str(value) for key, value in {**common, "RANK": rank, "LOCAL_RANK": rank % per_node}.items()}
            self.processes.append(fork(_rank, function, arguments, own, self._folder.name, os.getcwd()))

    def output(self, rank="*"):
        return "".join(path.read_text() for path in sorted(Path(self._folder.name).glob(f"{rank}.txt")))

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    def refusal(self):
        """Rank 0's message about a mistake. As a launcher would, this then ends the others."""
        self.processes[0].join(200)
        self.kill()
        assert self.processes[0].exitcode == 2 and "Traceback" not in self.output(), self.output()
        return self.output(0)

    def wait(self, ok=True, timeout=400):
        deadline = time.time() + timeout
        try:
            while None in (codes := [process.exitcode for process in self.processes]) and not (ok and any(codes)):
                assert time.time() < deadline, f"The ranks did not end:\n{self.output()}"
                time.sleep(0.05)
        finally:
            self.kill()
        self.codes = codes
        assert not ok or codes == [0] * len(codes), self.output()
        return self


def check_each(cases, check, describe=str):
    """Within a launch, check every case, and then fail with the name and the traceback of each one that failed.

    The other ranks go on to the next case, so `check` must make its assertions after its last collective.
    """
    failures = []
    for number, case in enumerate(cases):
        name = f"case {number}: {describe(case)}"
        print(name, flush=True)  # If the launch dies or hangs, this is its last line.
        try:
            check(case)
        except AssertionError:
            failures.append(f"FAILED {name}\n{traceback.format_exc()}")
    assert not failures, f"{len(failures)} of {len(cases)} cases failed:\n\n" + "\n".join(failures)


def _command(argv):
    from finetune.cli import main

    sys.argv = ["finetune", *argv]
    return main(argv)


def start(settings, ranks=1, **options):
    """`finetune train` on each rank."""
    return Ranks(ranks, _command, ["train", *flags(settings)], **options)


def train(settings, ranks=1, ok=True, **options):
    return start(settings, ranks, **options).wait(ok)


def _with_callbacks(settings, callbacks):
    from finetune import Trainer
    from finetune.cli import report_error
    from finetune.support.errors import RunError, UserError

    try:
        Trainer(load_recipe(**settings), callbacks).train()
    except (UserError, RunError) as error:
        os._exit(report_error(error))


def train_with(settings, *callbacks, ranks=1, ok=True):
    return Ranks(ranks, _with_callbacks, settings, callbacks).wait(ok)


def until(condition, timeout=120):
    deadline = time.time() + timeout
    while not (result := condition()):
        assert time.time() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def kill_tree(process):
    """A process that the test started, and all that it started in turn."""
    parent = psutil.Process(process.pid)
    parent.suspend()
    for member in [parent, *parent.children(recursive=True)]:
        try:
            member.kill()
        except psutil.NoSuchProcess:
            continue
    process.wait()


def run(*command, status=0, timeout=400, **options):
    result = subprocess.run(
        [str(word) for word in command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
        **options,
    )
    assert status is None or result.returncode == status, result.stdout
    return result.stdout


ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
