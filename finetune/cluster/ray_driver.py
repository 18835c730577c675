"""This driver is a run's Ray job. It reserves all nodes at once as a placement group, and runs `job.sh` on each.

When a worker or a node is lost, the driver starts again, and the run resumes from its checkpoint. When the job is
stopped, the driver passes the signal on and waits for the save.
"""

import contextlib
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from finetune.cluster.ray_jobs import NEEDS
from finetune.models.checkpoint.format import list_checkpoints
from finetune.run.diagnosis import ATTEMPT_MARK, LOST_RANK, diagnose
from finetune.run.folder import RunFolder
from finetune.support.files import read_json

ATTEMPTS = 4  # The driver gives up after this many attempts in a row with no new checkpoint.
_PATIENCE = 120  # Once a node has failed, the others get this many seconds to save and end.
_POLL_SECONDS = 0.5
_TOKEN_AMOUNT = 0.001  # Asking for this much of an accelerator type selects the nodes that have that type.


class NodeActor:
    """This Ray actor runs `job.sh` on one node."""

    child: subprocess.Popen[bytes]

    def meeting_place(self) -> tuple[str, int]:
        """Return this node's address and a free port, at which the ranks can meet."""
        address = ray.util.get_node_ip_address()
        with socket.create_server((address, 0)) as probe:
            return address, probe.getsockname()[1]

    def start(self, job: Path, address: str, port: int, number: int) -> None:
        with (job / "ray.out").open("ab") as output:
            command = ["/bin/bash", str(job / "job.sh"), "node", address, str(port), str(number)]
            self.child = subprocess.Popen(command, stdout=output, stderr=output)

    def status(self, stop: bool) -> int | None:
        """Return the script's exit status, or None while it runs. With `stop`, first ask the script to stop."""
        if stop:
            self.child.terminate()
        return self.child.poll()


def _status(node: Any, stop: bool) -> int | None:
    """Return a node's exit status, or None while it runs. A node that is lost counts as killed."""
    try:
        return ray.get(node.status.remote(stop))  # type: ignore[no-any-return]
    except RayError:
        return -signal.SIGKILL


def _watch(nodes: list[Any], stopped: threading.Event) -> list[int | None]:
    """Return the nodes' exit statuses when they end. If one fails, or the job is stopped, ask all of them to stop."""
    has_asked = False
    deadline = float("inf")
    statuses: list[int | None] = [None]
    while None in statuses and time.time() < deadline:
        ask_now = not has_asked and (stopped.is_set() or any(statuses))
        statuses = [_status(node, ask_now) for node in nodes]
        has_asked = has_asked or ask_now
        if any(statuses):
            deadline = min(deadline, time.time() + _PATIENCE)
        time.sleep(_POLL_SECONDS)
    return statuses


def _was_killed(status: int | None) -> bool:
    """Return whether a signal other than SIGTERM ended a node's launcher.

    SIGTERM is our request to stop. It kills a launcher that is already exiting, and has dropped its handlers.
    """
    return status is not None and status < 0 and status != -signal.SIGTERM


def _bundle(needs: dict[str, Any]) -> dict[str, float]:
    """Return the Ray resources that each node must have."""
    amounts = {"CPU": needs["cpus"], "GPU": needs["gpus"]}
    if needs["gpu_type"]:
        amounts[f"accelerator_type:{needs['gpu_type']}"] = _TOKEN_AMOUNT
    return {name: amount for name, amount in amounts.items() if amount}


def _attempt(job: Path, stopped: threading.Event) -> bool:
    """Reserve the nodes, and run the job script on them once. Return whether a node or its launcher was killed."""
    needs = read_json(job / NEEDS)
    bundle = _bundle(needs)
    group = placement_group([bundle] * needs["nodes"], "STRICT_SPREAD")
    try:
        print(f"Waiting for {needs['nodes']} node(s), each with {bundle}.", flush=True)
        while not group.wait(1):
            if stopped.is_set():
                return False
        actor = ray.remote(num_cpus=needs["cpus"], num_gpus=needs["gpus"])(NodeActor)
        strategies = (PlacementGroupSchedulingStrategy(group, number) for number in range(needs["nodes"]))
        nodes: list[Any] = [actor.options(scheduling_strategy=strategy).remote() for strategy in strategies]
        with (job / "ray.out").open("a") as output:
            print(ATTEMPT_MARK, file=output)
        address, port = ray.get(nodes[0].meeting_place.remote())
        ray.get([node.start.remote(job, address, port, number) for number, node in enumerate(nodes)])
        print(f"Started. The output is in {job / 'ray.out'}", flush=True)
        return any(map(_was_killed, _watch(nodes, stopped)))
    except RayError:
        return True
    finally:
        with contextlib.suppress(RayError):
            remove_placement_group(group)


def _should_go_on(run: RunFolder, was_killed: bool) -> bool:
    state = run.state()
    lost_a_rank = state == "dead" or (state == "failed" and diagnose(run).title == LOST_RANK.title)
    return state != "finished" and (was_killed or lost_a_rank or run.requeue_file.exists())


def main(job: Path) -> int:
    """Run the job whose folder is `job`, and return 0 if its run has finished."""
    run = RunFolder(job.parent)
    stopped = threading.Event()
    ray.init(log_to_driver=False)  # The job's environment names the cluster.
    for number in (signal.SIGTERM, signal.SIGINT):  # These must come after `ray.init`, which sets handlers too.
        signal.signal(number, lambda *_: stopped.set())

    tries = 0
    while tries < ATTEMPTS and not stopped.is_set():
        for path in (run.stop_file, run.requeue_file):
            path.unlink(missing_ok=True)
        newest_before = list_checkpoints(run.path)[:1]
        was_killed = _attempt(job, stopped)
        while run.state() == "running" and not stopped.wait(1):
            pass  # Ranks that outlived their launcher are still saving.
        if stopped.is_set() or not _should_go_on(run, was_killed):
            break
        made_progress = list_checkpoints(run.path)[:1] != newest_before
        tries = 1 if made_progress else tries + 1
        print(f"The run is {run.state()}, and is tried again from its checkpoint.", flush=True)
    print(f"The run is {run.state() or 'not started'}.", flush=True)
    return 0 if run.state() == "finished" else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
