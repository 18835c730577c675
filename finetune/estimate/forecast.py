"""Forecast a job's memory, disk, arithmetic and hours, and suggest settings that would do better. All are estimates.

A suggestion is found by trying: the memory model and the clock are run again on a changed recipe or layout. Throughout,
`per_node` is the ranks on each node, `capacity` is a GPU's usable bytes, and `host` is the bytes of a node's memory.
A size that is not known is infinite.
"""

import bisect
import dataclasses
import itertools
import math
import shlex
from typing import Any, TypedDict

from finetune.config.layout import resolve_layout
from finetune.config.recipe import describe_choices
from finetune.data.steps import (
    GROUP_SIZES,
    USUAL_GROUP_SIZE,
    default_max_tokens,
    estimate_work,
    make_order,
    token_saving,
)
from finetune.engine.attention.kernels.flash import Flash2
from finetune.engine.fitting import choose, describe_chunks, fitted
from finetune.engine.flops import executed_flops, plain_flops
from finetune.engine.memory import FP32, USABLE_SHARE, MemoryModel
from finetune.engine.parallel.apply import likely_kernels
from finetune.engine.parallel.splitting import split_sizes
from finetune.engine.recompute import MemoryPlan
from finetune.estimate.host_memory import host_memory, host_room
from finetune.estimate.kernel_use import KernelUse, kernel_use
from finetune.estimate.layouts import smaller_method
from finetune.estimate.timing import UTILISATION, Speed, run_flops, run_hours, step_traffic
from finetune.run.concerns import concerns
from finetune.run.run import Run
from finetune.support.console import size
from finetune.support.gpus import Gpu

_ROW_SEARCH_LIMIT = 2**27  # The longest row that fits is sought below this many tokens.
_TENSOR_SIZES = (1, 2, 4, 8)

# These bounds decide whether a suggestion is worth making.
_GROUPING_GAIN = 1.5  # Larger prefix groups must divide the compute by more than this.
_MANY_CHECKPOINTS = 4  # The run must save more checkpoints than this.
_OFFLOAD_COST = 0.005  # Offload must cost this share of the time.
_SLOW_ATTENTION = 1.25  # Attention must take more than this many times as long as on the best kernel.
_MESH_GAIN = 0.95  # Another mesh must take at most this share of the time.


class _Saving(TypedDict):
    """How many times fewer tokens and FLOPs than a plain loop one size of prefix group needs."""

    prefix_group_size: int
    global_batch_size: int
    token_saving: float
    flop_saving: float


def _fits(model: MemoryModel, capacity: float) -> bool:
    return model.footprint(choose(model, capacity)).peak <= capacity


def _total_hours(run: Run, memory: MemoryPlan, per_node: int, speed: Speed) -> float:
    return sum(run_hours(run, memory, per_node, speed).values())


def _longest_row(run: Run, model: MemoryModel, per_node: int, capacity: float, host: float) -> dict[str, Any]:
    """Return the forecast's entries on the longest row that would fit.

    Chunks make the host's memory the limit. Where its size is not known, no keys may wait there, and no chunks are
    added to what the recipe asks for.
    """

    def try_row(length: int) -> tuple[MemoryPlan, int, bool]:
        """Return the memory plan for a row of this length, its bytes on the host, and whether the row fits."""
        longer = dataclasses.replace(model, demand=model.demand.for_row(length))
        memory = choose(longer, capacity, host_room(run, per_node, host))
        footprint = longer.footprint(memory)
        on_host = host_memory(run, footprint, per_node, on_cpu=False)["total"]
        fits = footprint.peak <= capacity and on_host <= host
        if host == math.inf:
            keys_wait_on_host = (memory.chunk_tokens or longer.demand.frozen) and memory.stores_on_host
            fits = fits and not keys_wait_on_host and memory.chunk_tokens == run.recipe.chunk_tokens
        return memory, on_host, fits

    def is_too_long(length: int) -> bool:
        _, _, fits = try_row(length)
        return not fits

    # The lengths start at 1, so the index of the first that is too long is the last that fits.
    longest = bisect.bisect_left(range(1, _ROW_SEARCH_LIMIT), True, key=is_too_long)
    memory, on_host, _ = try_row(max(1, longest))
    return {
        "longest_row": longest,
        "longest_row_memory_level": str(memory),
        "longest_row_chunk_tokens": memory.chunk_tokens,
        "longest_row_host_memory": on_host,
    }


def _savings(run: Run, levels: tuple[str, ...]) -> list[_Saving]:
    """Return what each size of prefix group saves over one epoch. A batch that is smaller than the group grows."""
    savings = []
    for group_size in sorted({*GROUP_SIZES, run.recipe.prefix_group_size}):
        batch = max(group_size, run.layout.batch)
        has_shares = bool(run.order.shares)
        order = make_order(run.train, batch, group_size, run.recipe.seed, run.recipe.mixture_unit, has_shares)
        budget = run.recipe.per_device_max_tokens or default_max_tokens(run.train, order)
        planner = dataclasses.replace(run.planner, max_tokens=budget)
        work = estimate_work(run.train, order, planner, order.steps_per_epoch)
        savings.append(
            _Saving(
                prefix_group_size=group_size,
                global_batch_size=order.batch,
                token_saving=token_saving(work),
                flop_saving=plain_flops(run.shape, work) / executed_flops(run.shape, work, levels),
            )
        )
    return savings


def _offloaded_bytes(run: Run, per_node: int) -> float:
    """Return a node's share of the trained weights, their gradients and AdamW's two moments."""
    return 4 * FP32 * run.shape.trained_parameters * per_node / run.layout.ranks


def _ways_to_fit(run: Run, model: MemoryModel, per_node: int, capacity: float) -> list[str]:
    """Suggest the mildest changes with which the job fits the GPUs, unless it fits already."""
    recipe = run.recipe
    layout = run.layout

    def fits(length: int | None = None, /, **changes: Any) -> bool:
        other_recipe = recipe.model_copy(update={"global_batch_size": None, **changes})
        demand = model.demand.for_row(length) if length else model.demand
        other_layout = resolve_layout(other_recipe, layout.ranks, per_node, layout.batch)
        return _fits(dataclasses.replace(model, recipe=other_recipe, layout=other_layout, demand=demand), capacity)

    if fits():
        return []
    auto = {"memory_level": "auto"}
    sharded = {**auto, "fsdp": "full_shard offload" if recipe.offloads else "full_shard"}
    sequence_parallel = {**sharded, "seq_parallel_size": layout.ranks // layout.tensor}
    in_bf16 = {**sequence_parallel, "bf16": True}
    offloaded = {**in_bf16, "fsdp": "full_shard offload"}
    ways = []
    for changes in (auto, sharded, sequence_parallel, in_bf16, offloaded):
        if fits(**changes):
            flags = [f"--{key} {str(value).lower()}" for key, value in changes.items() if getattr(recipe, key) != value]
            ways.append(f"It fits with: {' '.join(flags)}")
            if changes is offloaded and not recipe.offloads:
                ways.append(
                    f"Offload holds about {size(_offloaded_bytes(run, per_node))} of state in each host's memory."
                )
            break
    if run.longest_document < run.largest_micro_batch and fits(run.longest_document):
        ways.append(f"It fits with: --per_device_max_tokens {run.longest_document}")
    return ways or ["Nothing fits on these GPUs. Use more or larger ones, or shorter rows."]


def _better_settings(run: Run, on_cpu: bool, savings: list[_Saving]) -> list[str]:
    """Suggest settings that save much compute or disk."""
    recipe = run.recipe
    advice = []
    if not recipe.bf16 and not on_cpu:
        advice.append("Set bf16. In fp32 a GPU has no flash attention, and takes many times the hours shown.")
    current = next(saving for saving in savings if saving["prefix_group_size"] == recipe.prefix_group_size)
    proposed = next(saving for saving in savings if saving["prefix_group_size"] == USUAL_GROUP_SIZE)
    gain = proposed["flop_saving"] / current["flop_saving"]
    if gain > _GROUPING_GAIN:
        advice.append(
            f"--prefix_group_size {proposed['prefix_group_size']} --global_batch_size {proposed['global_batch_size']} "
            f"needs {gain:.1f}x less compute. It changes which rows meet in a step, so sweep the learning rate."
        )
    if run.layout.ring > 1:
        advice.append("Under a ring, each document computes its own prefix. Where the rows fit, use ring_size 1.")
    if not recipe.save_total_limit and run.saves_after(0) > _MANY_CHECKPOINTS:
        advice.append(f"Set save_total_limit: each checkpoint takes {size(run.checkpoint_bytes())}, and all are kept.")
    return advice


def _without_offload(
    run: Run, model: MemoryModel, per_node: int, capacity: float, speed: Speed, hours: float
) -> list[str]:
    """Suggest dropping offload, but only where that saves time, since state on the GPUs takes room from activations."""
    fsdp = run.recipe.fsdp.replace("offload", "").strip() or "full_shard"
    recipe = run.recipe.model_copy(update={"fsdp": fsdp})
    model = dataclasses.replace(model, recipe=recipe)
    if not _fits(model, capacity):
        return []
    memory = choose(model, capacity)
    other = dataclasses.replace(run, recipe=recipe, planner=fitted(run.planner, memory))
    saved = 1 - _total_hours(other, memory, per_node, speed) / hours
    advice = f"The state fits on the GPUs, and offload costs {saved:.0%} of the time. Drop it: --fsdp "
    return [advice + shlex.quote(fsdp)] if saved >= _OFFLOAD_COST else []


def _faster_kernel(run: Run, attention: KernelUse) -> list[str]:
    """Suggest another kernel where FlashAttention-2 slows attention, and a ring does not force that kernel."""
    is_slowed = attention.slowdown.full > _SLOW_ATTENTION and Flash2.name in attention.shares
    if not is_slowed or not run.recipe.bf16 or run.layout.ring > 1:
        return []
    is_chosen = run.recipe.attention_kernel != "auto"
    fix = "Set attention_kernel auto" if is_chosen else "The `flash4` extra has a faster kernel for all blocks"
    return [f"FlashAttention-2 gets {attention.shares[Flash2.name]:.0%} of attention, and is slow on this GPU. {fix}."]


def _other_meshes(
    run: Run, model: MemoryModel, per_node: int, capacity: float, speed: Speed, hours: float
) -> list[str]:
    """Suggest tensor and expert parallelism where they save time or make the job fit. The steps stay the same."""
    layout = run.layout
    fits_now = _fits(model, capacity)
    tensor_sizes = [tensor for tensor in _TENSOR_SIZES if layout.group % tensor == 0 and per_node % tensor == 0]
    expert_sizes = {1, layout.experts, per_node, layout.ranks}
    candidates = []
    for tensor, experts in itertools.product(tensor_sizes, expert_sizes):
        other = dataclasses.replace(layout, sequence=layout.group // tensor, tensor=tensor, experts=experts)
        if other == layout or layout.ring > 1 or split_sizes(run.shape, other) != (tensor, experts):
            continue
        changed = dataclasses.replace(model, layout=other)
        memory = choose(changed, capacity)
        if changed.footprint(memory).peak <= capacity:
            variant = dataclasses.replace(run, layout=other, planner=fitted(run.planner, memory))
            candidates.append((_total_hours(variant, memory, per_node, speed), tensor, experts))
    if not candidates or run.recipe.torch_compile:
        return []

    best_hours, tensor, experts = min(candidates)
    if fits_now and best_hours > _MESH_GAIN * hours:
        return []
    flags = []
    if tensor != layout.tensor:
        flags.append(f"--seq_parallel_size {layout.group // tensor} --tensor_parallel_size {tensor}")
    if experts != layout.experts:
        flags.append(f"--expert_parallel_size {experts}")
    benefit = f"It takes {1 - best_hours / hours:.0%} less time" if fits_now else "It also fits"
    return [f"{benefit} with: {' '.join(flags)}"]


def forecast(
    run: Run, per_node: int, gpu: Gpu | None, utilisation: float = UTILISATION, host: float = math.inf
) -> dict[str, Any]:
    """Return the forecast that `finetune plan` shows.

    Args:
        run: The resolved run.
        per_node: The ranks on each node.
        gpu: The kind of GPU. None means CPU ranks, whose memory and speed are not known.
        utilisation: The share of the GPU's peak FLOPs that the run is assumed to reach.
        host: The bytes of each node's memory.
    """
    on_cpu = gpu is None
    generation = gpu.generation if gpu else 0
    kernels = likely_kernels(run.shape, run.recipe, run.layout, generation) if gpu else ()
    model = run.memory_model(on_cpu, kernels, generation)
    tokens = run.largest_micro_batch
    capacity = gpu.memory * USABLE_SHARE if gpu else math.inf
    memory = choose(model, capacity, host_room(run, per_node, host))
    footprint = model.footprint(memory)
    run = dataclasses.replace(run, planner=fitted(run.planner, memory))
    on_host = host_memory(run, footprint, per_node, on_cpu)

    work = estimate_work(run.train, run.order, run.planner, run.schedule.steps)
    flops = run_flops(run, memory.levels)
    savings = _savings(run, memory.levels)
    attention = kernel_use(run, generation)
    speed = Speed(gpu.flops * utilisation, attention.slowdown) if gpu else None
    hours = run_hours(run, memory, per_node, speed) if speed else {}
    total_hours = sum(hours.values())

    suggestions = []
    if on_host["total"] > host:
        suggestions.append("The host's memory is too small. Offload less, drop async_save, or use more nodes.")
    if speed and run.recipe.offloads:
        suggestions += _without_offload(run, model, per_node, capacity, speed, total_hours)
    suggestions += _ways_to_fit(run, model, per_node, capacity)
    is_too_large = footprint.peak > capacity or on_host["total"] > host
    # On one GPU, offload moves all of the state to the host and back in each step.
    is_cramped = run.layout.ranks == 1 and run.recipe.offloads and not run.spec.adapter
    if gpu and (is_too_large or is_cramped) and (flags := smaller_method(run, per_node, gpu, host)):
        suggestions.append(f"With an adapter, which is another method, it fits as it is: {' '.join(flags)}")
    suggestions += _better_settings(run, model.on_cpu, savings)
    suggestions += _faster_kernel(run, attention)
    if speed:
        suggestions += _other_meshes(run, model, per_node, capacity, speed, total_hours)

    return {
        "gpu": gpu and gpu.name,
        "layout": str(run.layout),
        "chosen": describe_choices(run.recipe),
        "global_batch_size": run.layout.batch,
        "step_holds": run.step_holds,
        "mixture": run.mixture,
        "steps": run.schedule.steps,
        "micro_batch_tokens": tokens,
        "memory_level": str(memory),
        "chunk_tokens": memory.chunk_tokens,
        "chunks": describe_chunks(run.shape, memory, work),
        "gpu_memory": {**footprint.device, "total": footprint.peak},
        "gpu_memory_usable": int(capacity) if gpu else None,
        "host_memory": on_host,
        "host_memory_usable": host if host < math.inf else None,
        "fits": not is_too_large,
        **(_longest_row(run, model, per_node, capacity, host) if gpu else {"longest_row": None}),
        "disk_bytes": run.disk_bytes(),
        "tokens": work.tokens,
        "computed_tokens": work.computed_tokens,
        "token_saving": token_saving(work),
        "flops": sum(flops.values()),
        "flops_by_part": flops,
        "flops_needed": flops["arithmetic"] + flops.get("scoring", 0.0),
        "attention_kernels": attention.shares,
        "utilisation": utilisation,
        "hours": total_hours if gpu else None,
        "hours_by_part": hours,
        "traffic": step_traffic(run, memory, per_node),
        "savings": savings,
        "suggestions": suggestions + concerns(run, on_cpu=on_cpu),
    }
