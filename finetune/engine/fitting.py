"""This module chooses how a job fits in memory: its memory levels, its chunks, and where their stored keys wait.

Plans are tried from the fastest to the smallest, and the first that the memory model says will fit is taken. The choice
follows from the job and from the machine's total memory, never from what happens to be free.
"""

import bisect
import math
from collections.abc import Iterator
from dataclasses import replace

from finetune.batching.step import Planner, Work
from finetune.engine.flops import ahead_flops, needed_flops
from finetune.engine.memory import MemoryModel
from finetune.engine.recompute import MemoryPlan
from finetune.engine.shape import Shape

PROCESS_BYTES = 3 * 2**30  # Each rank takes this much host memory for libraries, the GPU's context and a loader worker.

_CHUNK_SIZE_COUNT = 5  # How many chunk sizes are tried, each half of the one before.
_RUNGS_DOWN_TO_LEAN = 3

# A rung lists the ways from one memory level down to the next. Each entry has a level for every layer, and has one more
# layer at the lower level than the entry before.
Rung = list[tuple[str, ...]]


def _rungs(model: MemoryModel) -> list[Rung]:
    """Return the rungs from the fastest to the smallest.

    On each rung the early layers give way first, since their activations wait the longest.
    """
    count = len(model.shape.layers)
    level = model.recipe.memory_level
    if level != "auto":
        return [[(level,) * count]]
    descents = [("none", "light"), ("light", "lean"), ("lean", "sparse")]
    if not model.on_cpu:  # A CPU has nowhere to offload to.
        descents.append(("lean", "offload"))
    rungs: list[Rung] = [[("none",) * count]]
    for upper, lower in descents:
        rungs.append([(lower,) * lowered + (upper,) * (count - lowered) for lowered in range(1, count + 1)])
    return rungs


def _chunk_sizes(model: MemoryModel) -> list[int]:
    """Return the chunk sizes to try, from the largest.

    By estimate, the largest gives a GPU enough work to hide the store's copies and the gathering of weights.
    """
    ranks = model.layout.sequence
    largest = 4096 * ranks if model.on_cpu else max(32768, 8192 * ranks)
    return [largest >> halvings for halvings in range(_CHUNK_SIZE_COUNT)]


def _strategies(model: MemoryModel) -> list[tuple[list[Rung], int | None, bool]]:
    """Return what to try, in order, each as (rungs, `chunk_tokens`, `keeps_trees`).

    Rows are divided into chunks only when all else has failed, since they then run forward twice.
    """
    rungs = _rungs(model)
    requested_chunk = model.recipe.chunk_tokens
    strategies: list[tuple[list[Rung], int | None, bool]] = []
    if model.demand.trees and not requested_chunk:
        strategies.append((rungs, requested_chunk, True))
    strategies.append((rungs, requested_chunk, False))
    if not requested_chunk and model.layout.ring == 1:
        # A smaller chunk is cheaper than the smallest level, which is for a device that the weights all but fill.
        down_to_lean = rungs[:_RUNGS_DOWN_TO_LEAN]
        smallest = rungs[_RUNGS_DOWN_TO_LEAN:][-1:]
        for group in (down_to_lean, smallest):
            unmixed = [rung[-1:] for rung in group]
            strategies += [(unmixed, size, False) for size in _chunk_sizes(model)]
    return strategies


def _candidates(model: MemoryModel, capacity: float) -> Iterator[MemoryPlan]:
    """Yield the plans that fit a device of `capacity` bytes, from the fastest."""

    def fits(plan: MemoryPlan) -> bool:
        return model.footprint(_placed(model, plan, capacity)).peak <= capacity

    for rungs, chunk_tokens, keeps_trees in _strategies(model):
        for rung in rungs:
            plans = [replace(model.plan(levels), chunk_tokens=chunk_tokens, keeps_trees=keeps_trees) for levels in rung]
            if fits(plans[-1]):
                first_that_fits = bisect.bisect_left(plans, True, key=fits)
                for plan in plans[first_that_fits:]:
                    yield _placed(model, plan, capacity)


def _placed(model: MemoryModel, plan: MemoryPlan, capacity: float) -> MemoryPlan:
    """Return the plan with as few layers' stores on the host as the device needs.

    If the recipe asks for the level `offload`, all stores go to the host.
    """
    count = len(plan.levels)
    if model.recipe.memory_level == "offload":
        return replace(plan, stores_on_host=count)

    def fits(layers_on_host: int) -> bool:
        return model.footprint(replace(plan, stores_on_host=layers_on_host)).peak <= capacity

    if model.on_cpu or not model.stores(plan) or fits(0):
        return plan
    fewest = bisect.bisect_left(range(count), True, lo=1, key=fits) if fits(count) else count
    return replace(plan, stores_on_host=fewest)


def _smallest(model: MemoryModel, capacity: float) -> MemoryPlan:
    """Return the plan with the lowest peak, among those with one level for all layers and the recipe's chunk size."""
    plans = []
    for rung in reversed(_rungs(model)):
        plan = replace(model.plan(rung[-1]), chunk_tokens=model.recipe.chunk_tokens)
        plans.append(_placed(model, plan, capacity))
    return min(plans, key=lambda plan: model.footprint(plan).peak)


def choose(model: MemoryModel, capacity: float, host: float = math.inf) -> MemoryPlan:
    """Return the fastest plan that fits a rank's `capacity` bytes on the device and its `host` bytes on the host.

    If no plan fits both, return the fastest that fits the device. If none does, return the smallest.
    """
    fits_device_only = None
    for plan in _candidates(model, capacity):
        footprint = model.footprint(plan)
        if footprint.peak <= capacity:
            if sum(footprint.host.values()) <= host:
                return plan
            fits_device_only = fits_device_only or plan
    return fits_device_only or _smallest(model, capacity)


def fitted(planner: Planner, memory: MemoryPlan) -> Planner:
    """Return a planner that makes the chunks that the memory plan counts on."""
    return replace(planner, chunk_tokens=memory.chunk_tokens, keeps_trees=memory.keeps_trees)


def describe_chunks(shape: Shape, memory: MemoryPlan, work: Work) -> str:
    """Say which chunks were chosen and what they cost. Return "" if no token runs twice and none waits on the host."""
    if not work.stored_tokens and not (work.frozen_tokens and memory.stores_on_host):
        return ""
    what = f"at most {memory.chunk_tokens:,} tokens at once" if memory.chunk_tokens else "large trees keep their trunk"
    cost = ahead_flops(shape, work) / needed_flops(shape, work)
    on_host = f"the host for {memory.stores_on_host} of {len(memory.levels)} layers"
    place = on_host if memory.stores_on_host else "the device"
    return (
        f"{what}; {work.stored_tokens / work.computed_tokens:.0%} of the tokens run forward twice, "
        f"for {cost:.0%} more arithmetic; keys wait on {place}"
    )
