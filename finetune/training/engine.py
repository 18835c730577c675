"""This rank's sharded model and optimizer, and the arithmetic of a step."""

import math
import resource
import sys
from collections.abc import Callable

import torch

from finetune import host
from finetune.batching.step import Step
from finetune.model.flops import recognise
from finetune.model.memory import USABLE_SHARE
from finetune.model.stream import micro_batch_loss
from finetune.model.weights import allocate, empty_model, local
from finetune.parallel.apply import parallelize
from finetune.parallel.fsdp import reshard
from finetune.parallel.world import World
from finetune.training.job import Job


def squared_norm(tensors: list[torch.Tensor]) -> float:
    """A CPU's fp32 norm is 0.6% short on one shard of an 8B model's head, so there it is taken in pieces."""
    pieces = [piece for x in tensors for piece in (x.view(-1).split(2**16) if x.is_cpu else [x])]
    return float(torch.stack(torch._foreach_norm(pieces)).cpu().double().square().sum()) if pieces else 0.0


class Engine:
    def __init__(self, job: Job, world: World) -> None:
        """The model is still on the meta device afterwards."""
        self.job, self.world, self.on_cpu = job, world, world.device.type == "cpu"
        if self.on_cpu:
            self.device_name, capacity = "CPU", host.memory() / world.launch.local_ranks / 2
        else:
            properties = torch.get_device_module(world.device).get_device_properties(world.device)
            self.device_name, capacity = properties.name, properties.total_memory * USABLE_SHARE
        gpu = recognise(self.device_name) if job.recipe.bf16 else None
        self.peak_flops = gpu.flops * world.size if gpu else None
        # Levels differ in their collectives, so all ranks choose for the smallest device.
        model, (tokens, _) = job.memory_model(self.on_cpu), job.largest_micro_batch()
        self.memory = model.choose(tokens, min(world.gather(capacity)))
        self.expected_peak = model.footprint(self.memory, tokens).peak
        self.model = empty_model(job.spec)
        self.kernel = parallelize(self.model, job.shape, job.recipe, world, job.layout, self.memory)
        self.parameters: dict[str, torch.nn.Parameter] = {}

    def allocate(self) -> None:
        allocate(self.model, torch.device("cpu") if self.job.recipe.offloads else self.world.device, self.world.device)
        self.parameters = dict(self.model.named_parameters())

    def run(self, step: Step, before_each: Callable[[], None]) -> torch.Tensor:
        """This rank's share of the loss. With gradients on, each micro-batch's are reduced into the shards at once."""
        total = torch.zeros((), device=self.world.device)
        for micro_batch in step.micro_batches:
            before_each()
            loss = micro_batch_loss(self.model, micro_batch)
            if torch.is_grad_enabled():
                loss.backward()
            else:
                reshard(self.model)
            total += loss.detach()
        return total

    def _gradients(self) -> list[torch.Tensor]:
        return [local(p.grad) for p in self.parameters.values() if p.grad is not None and local(p.grad).numel()]

    def totals(self, loss: torch.Tensor) -> tuple[float, float]:
        """The step's loss and gradient norm: the same two numbers on every rank."""
        loss_sum, squares = self.world.reduce([float(loss), squared_norm(self._gradients())])
        return loss_sum, math.sqrt(squares * self.job.layout.shards / self.job.layout.ranks)

    def clip(self, norm: float) -> None:
        limit = self.job.recipe.max_grad_norm
        if limit and norm + 1e-6 > limit:
            for gradient in self._gradients():
                gradient.mul_(limit / (norm + 1e-6))

    def end_step(self) -> int:
        """Wait for the device, and return its peak memory in this step. On a CPU, that of the process so far."""
        if self.on_cpu:
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        torch.accelerator.synchronize()
        peak = torch.accelerator.max_memory_allocated()
        torch.accelerator.reset_peak_memory_stats()
        if self.job.recipe.cuda_empty_cache:
            torch.accelerator.empty_cache()
        return int(peak)
