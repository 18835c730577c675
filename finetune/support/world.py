"""The ranks of a job: their device, their process groups, and the small agreements that they make on the host."""

import functools
import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from finetune.support import host
from finetune.support.devices import pick_device
from finetune.support.errors import RunError, UserError, first_line
from finetune.support.launch import Launch, rendezvous

T = TypeVar("T")


@functools.cache
def _group(members: tuple[tuple[int, ...], ...], seconds: float, backend: str | None, _purpose: str) -> Any:
    """Make a process group for each tuple in `members`, and return the group that this rank is in.

    Every rank must make every group, in the same order. `_purpose` only keeps the cache's entries apart.
    """
    timeout = timedelta(seconds=seconds)
    return dist.new_subgroups_by_enumeration([list(ranks) for ranks in members], timeout, backend)[0]


@dataclass(frozen=True)
class World:
    """This rank's view of the job. All ranks must call a method that communicates together."""

    launch: Launch
    device: torch.device
    timeout: float  # The seconds that a collective may wait.
    save_timeout: float  # The seconds that a rank may wait while others save.

    @property
    def rank(self) -> int:
        return self.launch.rank

    @property
    def size(self) -> int:
        return self.launch.ranks

    def split(self, members: Sequence[Sequence[int]], purpose: str) -> Any:
        """Return this rank's group among `members`, for tensors on the device.

        Each purpose gets a separate group, so that its traffic never queues behind that of another purpose.
        """
        return _group(tuple(map(tuple, members)), self.timeout, None, purpose)

    def on_host(self, seconds: float, purpose: str = "agree", size: int | None = None) -> Any:
        """Return a gloo group of `size` neighbours, by default of all ranks. Waiting on it never waits for the GPU."""
        size = size or self.size
        members = tuple(tuple(range(start, start + size)) for start in range(0, self.size, size))
        return _group(members, seconds, "gloo", purpose)

    def all_reduce(self, values: Sequence[float] | np.ndarray, how: Any = dist.ReduceOp.SUM) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, how, self.on_host(self.timeout))
        return tensor.tolist()

    def add_up(self, values: np.ndarray) -> np.ndarray:
        """Sum an array over all ranks, in place."""
        dist.all_reduce(torch.from_numpy(values), group=self.on_host(self.timeout))
        return values

    def all_max(self, values: Sequence[float]) -> list[float]:
        return self.all_reduce(values, dist.ReduceOp.MAX)

    def gather(self, value: T) -> list[T]:
        """Collect every rank's value on every rank. It waits as long as a save may take."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.on_host(self.save_timeout))
        return values

    def each(self, action: Callable[[], T]) -> list[T]:
        """Run `action` on every rank. If it is refused on any, that same error is raised on all."""
        try:
            outcome: Any = action()
        except (UserError, RunError) as error:
            outcome = error
        outcomes = self.gather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, UserError | RunError):
                raise outcome
        return outcomes

    def first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and give its result or its error to all."""
        results: list[Any] = self.each(lambda: action() if self.rank == 0 else None)
        return results[0]

    def share_cores(self) -> None:
        """Divide the node's cores among its ranks. On torchrun's one thread, an offloaded AdamW is very slow."""
        cores = socket.gethostname(), host.core_ids()
        sharing = self.gather(cores).count(cores)  # This many ranks run on the same cores.
        asked = os.environ.get("OMP_NUM_THREADS", "")
        from_torchrun = asked == "1" and self.launch.launcher == "torchrun" and self.launch.local_ranks > 1
        chosen = int(asked) if asked.isdigit() and not from_torchrun else host.cores() // sharing
        torch.set_num_threads(max(1, chosen))


def _meet(launch: Launch, backend: str, timeout: float) -> None:
    """Start the process group of a job that has several ranks."""
    address, port = rendezvous(launch)
    # accelerate reads these variables too.
    os.environ.update(
        MASTER_ADDR=address,
        MASTER_PORT=str(port),
        RANK=str(launch.rank),
        WORLD_SIZE=str(launch.ranks),
        LOCAL_RANK=str(launch.local_rank),
        LOCAL_WORLD_SIZE=str(launch.local_ranks),
    )
    try:
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
    except RuntimeError as error:
        raise RunError(
            f"Not all {launch.ranks} ranks met at {address}:{port} within {timeout:.0f} s: {first_line(error)}\n"
            "Check that every node started and can reach that address. ddp_timeout sets the wait."
        ) from error


def join(launch: Launch, timeout: float, save_timeout: float, use_cpu: bool = False) -> World:
    """Pick a device and join the process group. A lone process gets a group of one, and so runs the same code."""
    device = pick_device(launch.local_rank, launch.local_ranks, launch.launcher == "torchrun", use_cpu)
    if not dist.is_initialized():
        _group.cache_clear()
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        backend = "gloo"
        if device.type != "cpu":
            backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
        if launch.ranks == 1:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        else:
            _meet(launch, backend, timeout)
    world = World(launch, device, timeout, save_timeout)
    # Making a group takes all ranks, so these two are made now, while the ranks are together.
    world.on_host(timeout)
    world.on_host(save_timeout)
    return world


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    _group.cache_clear()
