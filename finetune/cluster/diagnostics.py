"""Short exercises of the real devices and network, for `finetune doctor`."""

import math
import time
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from finetune.attention.choice import DELTA_KERNELS, choose_kernel
from finetune.config.layout import resolve_layout
from finetune.config.recipe import Recipe
from finetune.console import size
from finetune.errors import RunError
from finetune.model.build import allocate, empty_model
from finetune.model.config import ModelSpec
from finetune.model.weights import local, local_span
from finetune.objectives.sft import Objective
from finetune.parallel.apply import checked_mixing, kernel_need, model_needs, parallelize
from finetune.parallel.mesh import Mesh
from finetune.parallel.world import World
from finetune.planning.job import Job, build_job
from finetune.planning.synthetic import synthetic_books
from finetune.training.assembly import choose_memory
from finetune.training.step import Engine, squared_norm

_TINY = {
    "model_type": "llama", "vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2,
}  # fmt: skip


def try_attention(device: torch.device) -> str:
    """Run the self-check of the kernels that `auto` would take, with Llama 3's head shape."""
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        choice = choose_kernel("auto", kernel_need(device, dtype, 4, 1, 128), lambda verdict: [verdict])
        results.append(f"{choice.kernel.title} in {str(dtype).removeprefix('torch.')}, error {choice.error:.0e}")
    return "; ".join(results)


def try_kernels_of(job: Job, device: torch.device) -> str:
    """The same for the kernels that this model would get, with its own heads, window and recurrence."""
    need, delta_need = model_needs(device, job.shape, job.recipe, job.layout.ulysses)
    choices = [choose_kernel(job.recipe.attention_kernel, need, lambda verdict: [verdict])]
    if delta_need:
        choices.append(choose_kernel("auto", delta_need, lambda verdict: [verdict], DELTA_KERNELS))
    return "; ".join(f"{choice.kernel.title}, error {choice.error:.0e}" for choice in choices)


def try_collective(world: World, name: str) -> str:
    count = world.size * (2**20 if world.device.type == "cpu" else 2**23)
    for _ in range(2):  # the first sets up the connections
        data = torch.full((count,), float(world.rank), device=world.device)
        result = data if name == "all-reduce" else torch.empty_like(data)
        world.gather(None)
        started = time.perf_counter()
        if name == "all-reduce":
            dist.all_reduce(data)
        else:
            dist.all_to_all_single(result, data)
        found = result[:: count // world.size].tolist()  # waits for the device
        seconds = time.perf_counter() - started
    if found != ([sum(range(world.size))] * world.size if name == "all-reduce" else list(range(world.size))):
        raise RunError(f"The {name} gave wrong values")
    return f"{size(4 * count)} per rank in {1000 * seconds:.0f} ms ({size(4 * count / seconds)}/s)"


def _stock_step(spec: ModelSpec, documents: list[tuple[np.ndarray, np.ndarray]]) -> dict[str, torch.nn.Parameter]:
    """Seeded weights, with the gradients that the stock model gives them on the CPU. Documents have equal targets."""
    model, random = empty_model(spec), torch.Generator().manual_seed(0)
    allocate(model, torch.device("cpu"), torch.device("cpu"))
    for parameter in model.parameters():
        if parameter.ndim > 1:
            local(parameter).normal_(0, 0.02, generator=random)
        else:
            local(parameter).fill_(1)
    for ids, mask in documents:
        inputs, labels = (torch.from_numpy(x).long()[None] for x in (ids, np.where(mask, ids, -100)))
        (model(inputs, labels=labels).loss / len(documents)).backward()
    return dict(model.named_parameters())


def _gradient_error(engine: Engine, stock: dict[str, Any]) -> float:
    ours: dict[str, Any] = engine.parameters
    pairs = [(local(p.grad).cpu(), stock[name].grad[local_span(p)]) for name, p in ours.items()]
    squares = squared_norm([found - wanted for found, wanted in pairs]), squared_norm([wanted for _, wanted in pairs])
    difference, length = engine.mesh.world.all_reduce(squares)
    return math.sqrt(difference / length)


def try_training(world: World) -> str:
    """Train a tiny model on two claims of one book, sequence-parallel and sharded over all ranks."""
    recipe = Recipe(
        global_batch_size=2,
        seq_parallel_size=world.size,
        fsdp="full_shard",
        memory_level="lean",
        learning_rate=3e-4,
        bf16=world.device.type != "cpu",
    )
    layout, spec = resolve_layout(recipe, world.size, world.launch.local_ranks), ModelSpec(_TINY, "float32")
    job = build_job(recipe, layout, spec, [synthetic_books([(256, 2)])], [])
    documents = [(np.r_[0:256, start : start + 32].astype(np.int32), np.arange(288) >= 260) for start in (7, 99)]
    stock = _stock_step(spec, documents)
    mesh = Mesh(world, layout)
    mixing = checked_mixing(mesh, job.shape, recipe)
    memory, peak = choose_memory(job, world, mixing.kernel_names)
    engine = Engine(parallelize(empty_model(spec), recipe, mesh, memory), mixing, mesh, peak)
    engine.allocate(offload=False)
    for name, parameter in engine.parameters.items():
        local(parameter).copy_(local(stock[name])[local_span(parameter)])
    optimizer, losses = torch.optim.AdamW(engine.parameters.values(), recipe.learning_rate, fused=True), []
    step = job.planner.plan([[document] for document in documents], True, world.rank)
    for number in range(4):
        shares = torch.stack([engine.run(batch, Objective()) for batch in step.micro_batches])
        losses.append(engine.totals(shares.sum())[0])
        if number == 0:
            error = _gradient_error(engine, stock)
        optimizer.step()
        optimizer.zero_grad()
    if not error <= (5e-2 if recipe.bf16 else 1e-4):
        raise RunError(f"The gradient of a tiny model differs from the stock model's by {error:.1e}")
    if not losses[-1] < losses[0]:
        raise RunError(f"The loss of a tiny model did not fall: {losses}")
    return (
        f"4 steps of a tiny model on {world.size} rank(s); loss {losses[0]:.2f} -> {losses[-1]:.2f}; "
        f"gradient within {error:.0e} of the stock model's"
    )
