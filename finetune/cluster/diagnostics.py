"""These short exercises of the real devices and network are for `finetune doctor`.

Each `try_` function returns a line for the doctor's report, or raises an error if the exercise fails.
"""

import time

import torch
import torch.distributed as dist

from finetune.config.layout import resolve_layout
from finetune.config.recipe import Recipe
from finetune.engine.attention.choice import alone, choose_kernel, kernel_need
from finetune.engine.parallel.apply import requests
from finetune.engine.shape import shape_of
from finetune.learner.comparison import Comparison
from finetune.learner.learner import Learner
from finetune.models.config import ModelSpec
from finetune.models.model import Model
from finetune.models.shards import local, shard_of
from finetune.run.run import Run
from finetune.support.console import size
from finetune.support.errors import RunError
from finetune.support.world import World

# This config is small enough that `Comparison` shrinks it no further.
_TINY = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
# Every token takes both experts, so that bf16 cannot change the routing.
_TINY_WITH_EXPERTS = _TINY | {
    "model_type": "qwen3_moe",
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "mlp_only_layers": [0],
}
_STEPS = 4
_LEARNING_RATE = 3e-4
_BF16_TOLERANCE = 5e-2
_FP32_TOLERANCE = 1e-4


def try_attention(device: torch.device) -> str:
    """Run the self-check of the kernels that `auto` would take, with Llama 3's head shape."""
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        choice = choose_kernel("auto", kernel_need(device, dtype, heads=4, kv_heads=1, dim=128), alone)
        dtype_name = str(dtype).removeprefix("torch.")
        results.append(f"{choice.kernel.title} in {dtype_name}, error {choice.error:.0e}")
    return "; ".join(results)


def try_kernels_of(run: Run, device: torch.device) -> str:
    """Run the self-check of the kernels that a run's model would get, with its heads, window and recurrence."""
    asked = requests(device, run.shape, run.recipe, run.layout).values()
    choices = [request.choose(alone) for request in asked]
    return "; ".join(f"{choice.kernel.title}, error {choice.error:.0e}" for choice in choices)


def try_collective(world: World, name: str) -> str:
    """Time an "all-reduce" or an "all-to-all" over all ranks, and check its values."""
    is_reduce = name == "all-reduce"
    floats_per_peer = 2**20 if world.device.type == "cpu" else 2**23
    count = world.size * floats_per_peer
    for _ in range(2):  # Only the second time counts, since the first sets up the connections.
        data = torch.full((count,), float(world.rank), device=world.device)
        result = data if is_reduce else torch.empty_like(data)
        world.gather(None)  # The ranks start together.
        started = time.perf_counter()
        if is_reduce:
            dist.all_reduce(data)
        else:
            dist.all_to_all_single(result, data)
        received = result[::floats_per_peer].tolist()  # This waits for the device.
        seconds = time.perf_counter() - started
    ranks = list(range(world.size))
    expected = [sum(ranks)] * world.size if is_reduce else ranks
    if received != expected:
        raise RunError(f"The {name} gave wrong values")
    byte_count = count * torch.float32.itemsize
    return f"{size(byte_count)} per rank in {1000 * seconds:.0f} ms ({size(byte_count / seconds)}/s)"


def has_fused_experts() -> bool:
    """Return whether the installed transformers fuses a layer's experts, as expert parallelism needs."""
    shape = shape_of(ModelSpec(dict(_TINY_WITH_EXPERTS), "float32"))
    return bool(shape.layers[-1].fused_experts)


def try_training(world: World, split: bool = False) -> str:
    """Train a tiny model on documents that branch, sequence-parallel and sharded over all ranks.

    With `split`, the model has experts, and pairs of ranks also divide its experts, its heads and its MLP.
    """
    parts = 2 if split else 1
    recipe = Recipe(
        seq_parallel_size=world.size // parts,
        tensor_parallel_size=parts,
        expert_parallel_size=parts,
        fsdp="full_shard",
        memory_level="lean",
        bf16=world.device.type != "cpu",
    )
    spec = ModelSpec(dict(_TINY_WITH_EXPERTS) if split else _TINY, "float32")
    layout = resolve_layout(recipe, world.size, world.launch.local_ranks)
    comparison = Comparison(spec, training=True)
    learner = Learner.build(Model("a tiny model", spec), recipe, world, layout)
    learner.fill_weights(lambda name, parameter: local(comparison.stock.get_parameter(name))[shard_of(parameter).spans])
    examples = [{"input_ids": ids, "mask": mask} for ids, mask in comparison.documents]
    comparison.mean_loss()  # This gives the stock model its gradients.

    losses = []
    for step in range(_STEPS):
        losses.append(learner.forward_backward(examples))
        if step == 0:
            error, _ = comparison.gradient_error(learner.model, world.all_reduce)
        learner.optim_step(_LEARNING_RATE)
    tolerance = _BF16_TOLERANCE if recipe.bf16 else _FP32_TOLERANCE
    if not error <= tolerance:
        raise RunError(f"The gradient of a tiny model differs from the stock model's by {error:.1e}")
    if not losses[-1] < losses[0]:
        raise RunError(f"The loss of a tiny model did not fall: {losses}")
    return (
        f"{_STEPS} steps of a tiny model on {world.size} rank(s); loss {losses[0]:.2f} -> {losses[-1]:.2f}; "
        f"gradient within {error:.0e} of the stock model's"
    )
