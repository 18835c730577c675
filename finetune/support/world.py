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
    """Every rank makes every group, in the same order, and gets its own."""
    timeout = timedelta(seconds=seconds)
    return dist.new_subgroups_by_enumeration([list(ranks) for ranks in members], timeout, backend)[0]


@dataclass(frozen=True)
class World:
    launch: Launch
    device: torch.device
    timeout: float
    save_timeout: float

    @property
    def rank(self) -> int:
        return self.launch.rank

    @property
    def size(self) -> int:
        return self.launch.ranks

    def split(self, members: Sequence[Sequence[int]], purpose: str) -> Any:
        """This rank's group, for tensors on the device. A purpose has its own, so that its traffic never queues."""
        return _group(tuple(map(tuple, members)), self.timeout, None, purpose)

    def on_host(self, seconds: float, purpose: str = "agree", size: int | None = None) -> Any:
        """A gloo group of `size` neighbours, by default of all ranks. Waiting on it never waits for the GPU."""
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
        mine = socket.gethostname(), host.core_ids()
        sharing = self.gather(mine).count(mine)
        asked = os.environ.get("OMP_NUM_THREADS", "")
        from_torchrun = asked == "1" and self.launch.launcher == "torchrun" and self.launch.local_ranks > 1
        chosen = int(asked) if asked.isdigit() and not from_torchrun else host.cores() // sharing
        torch.set_num_threads(max(1, chosen))


def join(launch: Launch, timeout: float, save_timeout: float, use_cpu: bool = False) -> World:
    """Pick a device and join the process group. A lone process gets a group of one, and so runs the same code."""
    device = pick_device(launch.local_rank, launch.local_ranks, launch.launcher == "torchrun", use_cpu)
    if not dist.is_initialized():
        _group.cache_clear()
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        backend = (
            "gloo" if device.type == "cpu" else f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
        )
        if launch.ranks == 1:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        else:
            address, port = rendezvous(launch)
            # accelerate reads these too.
            names = "MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
            values = address, port, launch.rank, launch.ranks, launch.local_rank, launch.local_ranks
            os.environ.update(zip(names, map(str, values), strict=True))
            try:
                dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
            except RuntimeError as error:
                raise RunError(
                    f"Not all {launch.ranks} ranks met at {address}:{port} within {timeout:.0f} s: "
                    f"{first_line(error)}\n"
                    "Check that every node started and can reach that address. ddp_timeout sets the wait."
                ) from error
    world = World(launch, device, timeout, save_timeout)
    world.on_host(timeout)
    world.on_host(save_timeout)
    return world


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    _group.cache_clear()
