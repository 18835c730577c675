"""What a job will need: memory, disk, arithmetic and hours, and which settings would do better. All are estimates."""

import bisect
import dataclasses
import itertools
import math
import shlex
from typing import Any

import torch

from finetune.config.layout import resolve_layout
from finetune.data.steps import GROUP_SIZES, default_max_tokens, estimate_work, make_order, token_saving
from finetune.engine.attention.kernels.flash import Flash2
from finetune.engine.fitting import PROCESS_BYTES, choose, describe_chunks, fitted
from finetune.engine.flops import executed_flops, plain_flops
from finetune.engine.memory import FP32, USABLE_SHARE, Footprint, MemoryModel
from finetune.engine.parallel.apply import compute_dtype, likely_kernels
from finetune.engine.parallel.splitting import split_sizes
from finetune.engine.recompute import MemoryPlan
from finetune.estimate.kernel_use import kernel_use
from finetune.estimate.timing import Speed, run_flops, run_hours, step_traffic
from finetune.models.rounding import Rounding
from finetune.run.concerns import concerns
from finetune.run.run import Run
from finetune.support.console import size
from finetune.support.gpus import Gpu

UTILISATION = 0.4


def _fits(model: MemoryModel, capacity: float) -> bool:
    return model.footprint(choose(model, capacity)).peak <= capacity


def _host_memory(run: Run, footprint: Footprint, per_node: int, on_cpu: bool) -> dict[str, int]:
    """By part, for one node."""
    each = {**footprint.host, "processes": PROCESS_BYTES, **({"tensors": footprint.peak} if on_cpu else {})}
    rounding = Rounding(getattr(torch, run.export_dtype), run.recipe.export_rounding == "stochastic")
    if run.validation and rounding.changes_the_model(compute_dtype(run.recipe)):
        each["copy during validation"] = FP32 * run.shape.trained_parameters // run.layout.shards
    # The export holds its largest tensor as it is rounded, padded and gathered.
    export = 3 * max(run.shape.trained_sizes, default=0) * (FP32 if run.export_dtype == "float32" else 2)
    parts = {part: per_node * count for part, count in each.items()} | {"export": export}
    return parts | {"total": sum(parts.values())}


def host_room(run: Run, per_node: int, host: float) -> float:
    """What a node's memory leaves for each rank's tensors."""
    return (host - _host_memory(run, Footprint({}, {}), per_node, on_cpu=False)["total"]) / per_node


def _longest_row(run: Run, model: MemoryModel, per_node: int, capacity: float, host: float) -> dict[str, Any]:
    """Chunks make the host the limit. Where its size is not known, no keys may wait there."""

    def at(length: int) -> tuple[MemoryPlan, int, bool]:
        longer = dataclasses.replace(model, demand=model.demand.for_row(length))
        footprint = longer.footprint(memory := choose(longer, capacity, host_room(run, per_node, host)))
        on_host = _host_memory(run, footprint, per_node, on_cpu=False)["total"]
        is_bounded = host < math.inf or not (memory.chunk_tokens or longer.demand.frozen) or not memory.stores_on_host
        is_allowed = host < math.inf or memory.chunk_tokens == run.recipe.chunk_tokens
        return memory, on_host, footprint.peak <= capacity and on_host <= host and is_bounded and is_allowed

    longest = bisect.bisect_left(range(1, 2**27), True, key=lambda length: not at(length)[2])
    memory, on_host, _ = at(max(1, longest))
    return {
        "longest_row": longest,
        "longest_row_memory_level": str(memory),
        "longest_row_chunk_tokens": memory.chunk_tokens,
        "longest_row_host_memory": on_host,
    }


def _savings(run: Run, levels: tuple[str, ...]) -> list[dict[str, Any]]:
    """Over one epoch. Where a group is larger than the batch, the batch grows to hold it."""
    savings = []
    for group_size in sorted({*GROUP_SIZES, run.recipe.prefix_group_size}):
        order = make_order(
            run.train,
            max(group_size, run.layout.batch),
            group_size,
            run.recipe.seed,
            run.recipe.mixture_unit,
            bool(run.order.shares),
        )
        budget = run.recipe.per_device_max_tokens or default_max_tokens(run.train, order)
        planner = dataclasses.replace(run.planner, max_tokens=budget)
        work = estimate_work(run.train, order, planner, order.steps_per_epoch)
        savings.append(
            {
                "prefix_group_size": group_size,
                "global_batch_size": order.batch,
                "token_saving": token_saving(work),
                "flop_saving": plain_flops(run.shape, work) / executed_flops(run.shape, work, levels),
            }
        )
    return savings


def _suggestions(
    run: Run, model: MemoryModel, per_node: int, capacity: float, savings: list[dict[str, Any]]
) -> list[str]:
    recipe, layout, tokens = run.recipe, run.layout, run.largest_micro_batch

    def fits(length: int | None = None, /, **changes: Any) -> bool:
        other = recipe.model_copy(update={"global_batch_size": None, **changes})
        demand = model.demand.for_row(length) if length else model.demand
        spread = resolve_layout(other, layout.ranks, per_node, layout.batch)
        return _fits(dataclasses.replace(model, recipe=other, layout=spread, demand=demand), capacity)

    found = []
    if not fits():
        auto = {"memory_level": "auto"}
        sharded = {**auto, "fsdp": "full_shard offload" if recipe.offloads else "full_shard"}
        spread = {**sharded, "seq_parallel_size": layout.ranks // layout.tensor}
        for changes in (
            auto,
            sharded,
            spread,
            {**spread, "bf16": True},
            {**spread, "bf16": True, "fsdp": "full_shard offload"},
        ):
            if fits(**changes):
                flags = " ".join(f"--{key} {str(v).lower()}" for key, v in changes.items() if getattr(recipe, key) != v)
                found.append(f"It fits with: {flags}")
                break
        if run.longest_document < tokens and fits(run.longest_document):
            found.append(f"It fits with: --per_device_max_tokens {run.longest_document}")
        found = found or ["Nothing fits on these GPUs. Use more or larger ones, or shorter rows."]
    if not recipe.bf16 and not model.on_cpu:
        found.append("Set bf16. In fp32 a GPU has no flash attention, and takes many times the hours shown.")
    now, best = next(s for s in savings if s["prefix_group_size"] == recipe.prefix_group_size), savings[-2]
    if (gain := best["flop_saving"] / now["flop_saving"]) > 1.5:
        found.append(
            f"--prefix_group_size {best['prefix_group_size']} --global_batch_size {best['global_batch_size']} needs "
            f"{gain:.1f}x less compute. It changes which rows meet in a step, so sweep the learning rate."
        )
    if layout.ring > 1:
        found.append("Under a ring, each document computes its own prefix. Where the rows fit, use ring_size 1.")
    if not recipe.save_total_limit and run.disk_bytes() > 4 * run.checkpoint_bytes():
        found.append(f"Set save_total_limit: each checkpoint takes {size(run.checkpoint_bytes())}, and all are kept.")
    return found


def _without_offload(
    run: Run, model: MemoryModel, per_node: int, capacity: float, speed: Speed, hours: float
) -> list[str]:
    """State on the GPUs takes room from activations, so dropping offload is advised only where it still saves time."""
    recipe = run.recipe.model_copy(update={"fsdp": run.recipe.fsdp.replace("offload", "").strip() or "full_shard"})
    if not _fits(model := dataclasses.replace(model, recipe=recipe), capacity):
        return []
    memory = choose(model, capacity)
    other = dataclasses.replace(run, recipe=recipe, planner=fitted(run.planner, memory))
    saved = 1 - sum(run_hours(other, memory, per_node, speed).values()) / hours
    advice = f"The state fits on the GPUs, and offload costs {saved:.0%} of the time. Drop it: --fsdp "
    return [advice + shlex.quote(recipe.fsdp)] if saved >= 0.005 else []


def _faster_kernel(run: Run, share: float) -> str:
    is_chosen = run.recipe.attention_kernel != "auto"
    fix = "Set attention_kernel auto" if is_chosen else "The `flash4` extra has a faster kernel for all blocks"
    return f"FlashAttention-2 gets {share:.0%} of attention, and is slow on this GPU. {fix}."


def _other_meshes(
    run: Run, model: MemoryModel, per_node: int, capacity: float, speed: Speed, hours: float
) -> list[str]:
    """Tensor and expert parallelism, where they save a twentieth of the time, or make the job fit. The steps stay."""
    layout, found, fits_now = run.layout, [], _fits(model, capacity)
    tensors = [n for n in (1, 2, 4, 8) if layout.group % n == 0 and per_node % n == 0]
    for tensor, experts in itertools.product(tensors, {1, layout.experts, per_node, layout.ranks}):
        other = dataclasses.replace(layout, sequence=layout.group // tensor, tensor=tensor, experts=experts)
        if other == layout or layout.ring > 1 or split_sizes(run.shape, other) != (tensor, experts):
            continue
        changed = dataclasses.replace(model, layout=other)
        if changed.footprint(memory := choose(changed, capacity)).peak <= capacity:
            variant = dataclasses.replace(run, layout=other, planner=fitted(run.planner, memory))
            found.append((sum(run_hours(variant, memory, per_node, speed).values()), tensor, experts))
    if not found or (fits_now and min(found)[0] > 0.95 * hours) or run.recipe.torch_compile:
        return []
    time, tensor, experts = min(found)
    flags = f"--seq_parallel_size {layout.group // tensor} --tensor_parallel_size {tensor} " * (tensor != layout.tensor)
    flags = (flags + f"--expert_parallel_size {experts}" * (experts != layout.experts)).strip()
    return [f"It takes {1 - time / hours:.0%} less time with: {flags}" if fits_now else f"It also fits with: {flags}"]


def forecast(
    run: Run, per_node: int, gpu: Gpu | None, utilisation: float = UTILISATION, host: float = math.inf
) -> dict[str, Any]:
    """With no `gpu`, for CPU ranks, whose memory and speed are not known. `host` is each node's memory."""
    generation = gpu.generation if gpu else 0
    kernels = likely_kernels(run.shape, run.recipe, run.layout, generation) if gpu else ()
    recipe, model, tokens = run.recipe, run.memory_model(gpu is None, kernels, generation), run.largest_micro_batch
    capacity = gpu.memory * USABLE_SHARE if gpu else math.inf
    memory = choose(model, capacity, host_room(run, per_node, host))
    footprint = model.footprint(memory)
    run = dataclasses.replace(run, planner=fitted(run.planner, memory))
    on_host = _host_memory(run, footprint, per_node, on_cpu=gpu is None)
    work = estimate_work(run.train, run.order, run.planner, run.schedule.steps)
    flops, savings = run_flops(run, memory.levels), _savings(run, memory.levels)
    attention = kernel_use(run, generation)
    speed = Speed(gpu.flops * utilisation, attention.slowdown) if gpu else None
    hours = run_hours(run, memory, per_node, speed) if speed else {}
    suggestions = _suggestions(run, model, per_node, capacity, savings)
    if speed and recipe.offloads:
        suggestions[:0] = _without_offload(run, model, per_node, capacity, speed, sum(hours.values()))
    if attention.slowdown.full > 1.25 and recipe.bf16 and Flash2.name in attention.shares and run.layout.ring == 1:
        suggestions.append(_faster_kernel(run, attention.shares[Flash2.name]))
    if speed:
        suggestions += _other_meshes(run, model, per_node, capacity, speed, sum(hours.values()))
    if on_host["total"] > host:
        suggestions.insert(0, "The host's memory is too small. Offload less, drop async_save, or use more nodes.")
    return {
        "gpu": gpu and gpu.name,
        "layout": str(run.layout),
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
        "fits": footprint.peak <= capacity and on_host["total"] <= host,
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
        "hours": sum(hours.values()) if gpu else None,
        "hours_by_part": hours,
        "traffic": step_traffic(run, memory, per_node),
        "savings": savings,
        "suggestions": suggestions + concerns(run, on_cpu=gpu is None),
    }
