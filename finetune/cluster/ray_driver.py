"""A run's Ray job. It takes all its nodes at once as a placement group, and runs `job.sh` on each.

When a worker or a node is lost, it does so again, and the run resumes from its checkpoint. When the job is stopped, it
passes the signal on and waits for the save.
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

ATTEMPTS = 4  # in a row with no new checkpoint
_PATIENCE = 120  # seconds that the other nodes get to save and end, once one has ended


class NodeActor:
    child: subprocess.Popen[bytes]

    def meeting_place(self) -> tuple[str, int]:
        address = ray.util.get_node_ip_address()
        with socket.create_server((address, 0)) as probe:
            return address, probe.getsockname()[1]

    def start(self, job: Path, address: str, port: int, number: int) -> None:
        with (job / "ray.out").open("ab") as output:
            command = ["/bin/bash", str(job / "job.sh"), "node", address, str(port), str(number)]
            self.child = subprocess.Popen(command, stdout=output, stderr=output)

    def status(self, stop: bool) -> int | None:
        if stop:
            self.child.terminate()
        return self.child.poll()


def _status(node: Any, stop: bool) -> int | None:
    """A node's exit status, or None while it runs. One that is lost counts as killed."""
    try:
        return ray.get(node.status.remote(stop))  # type: ignore[no-any-return]
    except RayError:
        return -signal.SIGKILL


def _watch(nodes: list[Any], stopped: threading.Event) -> list[int | None]:
    """Wait for the nodes to end. Once one has failed, or the job is stopped, ask the others to."""
    asked, deadline = False, float("inf")
    statuses: list[int | None] = [None]
    while None in statuses and time.time() < deadline:
        ask = not asked and (stopped.is_set() or any(statuses))
        statuses, asked = [_status(node, ask) for node in nodes], asked or ask
        deadline = min(deadline, time.time() + _PATIENCE) if any(statuses) else deadline
        time.sleep(0.5)
    return statuses


def _was_killed(status: int | None) -> bool:
    """SIGTERM is our own request to stop. It kills a launcher that is already exiting, and has dropped its handlers."""
    return status is not None and status < 0 and status != -signal.SIGTERM


def _attempt(job: Path, stopped: threading.Event) -> bool:
    """Returns whether a node or its launcher was killed."""
    needs = read_json(job / NEEDS)
    kind = {f"accelerator_type:{needs['gpu_type']}": 0.001} if needs["gpu_type"] else {}
    bundle = {name: count for name, count in {"CPU": needs["cpus"], "GPU": needs["gpus"], **kind}.items() if count}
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
        place = ray.get(nodes[0].meeting_place.remote())
        ray.get([node.start.remote(job, *place, number) for number, node in enumerate(nodes)])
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
    run, stopped, tries = RunFolder(job.parent), threading.Event(), 0
    ray.init(log_to_driver=False)  # the job's environment names the cluster
    for number in (signal.SIGTERM, signal.SIGINT):  # after Ray has set its own
        signal.signal(number, lambda *_: stopped.set())
    while tries < ATTEMPTS and not stopped.is_set():
        for path in (run.stop_file, run.requeue_file):
            path.unlink(missing_ok=True)
        newest, was_killed = list_checkpoints(run.path)[:1], _attempt(job, stopped)
        while run.state() == "running" and not stopped.wait(1):  # ranks that outlived their launcher are saving
            pass
        if stopped.is_set() or not _should_go_on(run, was_killed):
            break
        tries = 1 if list_checkpoints(run.path)[:1] != newest else tries + 1
        print(f"The run is {run.state()}, and is tried again from its checkpoint.", flush=True)
    print(f"The run is {run.state() or 'not started'}.", flush=True)
    return int(run.state() != "finished")


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
