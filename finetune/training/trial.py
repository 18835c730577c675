"""Short trials on the real devices and network, for `finetune doctor`."""

import time

import numpy as np
import torch
import torch.distributed as dist

from finetune.console import size
from finetune.errors import RunError
from finetune.layout import resolve_layout
from finetune.model.kernels import choose_kernel
from finetune.model.selfcheck import check_kernel
from finetune.model.spec import ModelSpec
from finetune.model.weights import local
from finetune.parallel.world import World
from finetune.recipe import Recipe
from finetune.training.engine import Engine
from finetune.training.imagined import imagine
from finetune.training.job import assemble
from finetune.training.state import make_optimizer

_TINY = {
    "model_type": "llama", "vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2,
}  # fmt: skip


def try_attention(device: torch.device) -> str:
    """With Llama 3's head shape."""
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        kernel = choose_kernel(device, dtype, 128)
        error = check_kernel(kernel, device, dtype, 4, 1, 128)
        results.append(f"{kernel.name} in {str(dtype).removeprefix('torch.')}, error {error:.0e}")
    return "; ".join(results)


def try_collective(world: World, name: str) -> str:
    count = world.size * (2**20 if world.device.type == "cpu" else 2**23)
    for _ in range(2):  # the first sets up the connections
        data = torch.full((count,), float(world.rank), device=world.device)
        result = data if name == "all-reduce" else torch.empty_like(data)
        world.gather(None)
        started = time.perf_counter()
        dist.all_reduce(data) if name == "all-reduce" else dist.all_to_all_single(result, data)
        found = result[:: count // world.size].tolist()  # waits for the device
        seconds = time.perf_counter() - started
    if found != ([sum(range(world.size))] * world.size if name == "all-reduce" else list(range(world.size))):
        raise RunError(f"The {name} gave wrong values")
    return f"{size(4 * count)} per rank in {1000 * seconds:.0f} ms ({size(4 * count / seconds)}/s)"


def try_training(world: World) -> str:
    """Two claims of one book, sequence-parallel and sharded over all ranks."""
    recipe = Recipe(
        global_batch_size=2,
        seq_parallel_size=world.size,
        fsdp="full_shard",
        memory_level="lean",
        learning_rate=3e-3,
        bf16=world.device.type != "cpu",
    )
    layout = resolve_layout(recipe, world.size, world.launch.local_ranks)
    job = assemble(recipe, layout, ModelSpec(_TINY, "float32"), [imagine([(256, 2)])], [])
    engine = Engine(job, world)
    engine.allocate()
    for parameter in engine.parameters.values():
        local(parameter).normal_(0, 0.02) if parameter.ndim > 1 else local(parameter).fill_(1)
    optimizer, losses = make_optimizer(engine.parameters, recipe), []
    rows = [[(np.r_[0:256, start : start + 32].astype(np.int32), np.arange(288) >= 260)] for start in (7, 99)]
    for _ in range(4):
        losses.append(engine.totals(engine.run(job.planner.plan(rows, True, world.rank), lambda: None))[0])
        optimizer.step()
        optimizer.zero_grad()
    if not losses[-1] < losses[0]:
        raise RunError(f"The loss of a tiny model did not fall: {losses}")
    return f"4 steps of a tiny model on {world.size} rank(s); loss {losses[0]:.2f} -> {losses[-1]:.2f}"
