"""Short exercises of the real devices and network, for `finetune doctor`."""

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

# Every token takes both, so that bf16 cannot change the routing.
_EXPERTS = {
    "model_type": "qwen3_moe", "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
    "mlp_only_layers": [0],
}  # fmt: skip
_TINY = {  # small enough that `Comparison` shrinks it no further
    "model_type": "llama", "vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2,
}  # fmt: skip


def try_attention(device: torch.device) -> str:
    """Run the self-check of the kernels that `auto` would take, with Llama 3's head shape."""
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        choice = choose_kernel("auto", kernel_need(device, dtype, 4, 1, 128), alone)
        results.append(f"{choice.kernel.title} in {str(dtype).removeprefix('torch.')}, error {choice.error:.0e}")
    return "; ".join(results)


def try_kernels_of(run: Run, device: torch.device) -> str:
    """The same for the kernels that this model would get, with its own heads, window and recurrence."""
    asked = requests(device, run.shape, run.recipe, run.layout).values()
    choices = [request.choose(alone) for request in asked]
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


def has_fused_experts() -> bool:
    return bool(shape_of(ModelSpec(_TINY | _EXPERTS, "float32")).layers[-1].fused_experts)


def try_training(world: World, split: bool = False) -> str:
    """Train a tiny model on documents that branch, sequence-parallel and sharded over all ranks.

    With `split`, it has experts, and pairs of ranks also divide those, its heads and its MLP.
    """
    parts = 2 if split else 1
    recipe = Recipe(
        seq_parallel_size=world.size // parts, tensor_parallel_size=parts, expert_parallel_size=parts,
        fsdp="full_shard", memory_level="lean", bf16=world.device.type != "cpu",
    )  # fmt: skip
    spec = ModelSpec(_TINY | _EXPERTS if split else _TINY, "float32")
    layout = resolve_layout(recipe, world.size, world.launch.local_ranks)
    both = Comparison(spec, training=True)
    learner = Learner.build(Model("a tiny model", spec), recipe, world, layout)
    learner.fill_weights(lambda name, parameter: local(both.stock.get_parameter(name))[shard_of(parameter).spans])
    examples, losses = [{"input_ids": ids, "mask": mask} for ids, mask in both.documents], []
    both.mean_loss()
    for number in range(4):
        losses.append(learner.forward_backward(examples))
        if number == 0:
            error, _ = both.gradient_error(learner.model, world.all_reduce)
        learner.optim_step(3e-4)
    if not error <= (5e-2 if recipe.bf16 else 1e-4):
        raise RunError(f"The gradient of a tiny model differs from the stock model's by {error:.1e}")
    if not losses[-1] < losses[0]:
        raise RunError(f"The loss of a tiny model did not fall: {losses}")
    return (
        f"4 steps of a tiny model on {world.size} rank(s); loss {losses[0]:.2f} -> {losses[-1]:.2f}; "
        f"gradient within {error:.0e} of the stock model's"
    )
