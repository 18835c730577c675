"""Choosing how a job fits: its memory levels, its chunks, and where their store lies.

The choice follows from the job and from the machine's total memory, never from what happens to be free.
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

PROCESS_BYTES = 3 * 2**30  # of the host, per rank: libraries, the GPU's context and a loader worker


def _rungs(model: MemoryModel) -> list[list[tuple[str, ...]]]:
    """From fastest to smallest. On each rung, early layers give way first, since their activations wait the longest."""
    count, level = len(model.shape.layers), model.recipe.memory_level
    if level != "auto":
        return [[(level,) * count]]
    pairs = [("none", "light"), ("light", "lean"), ("lean", "sparse")]
    pairs += [] if model.on_cpu else [("lean", "offload")]  # a CPU has nowhere to offload to
    mixes = [[(lower,) * n + (upper,) * (count - n) for n in range(1, count + 1)] for upper, lower in pairs]
    return [[("none",) * count], *mixes]


def _chunk_sizes(model: MemoryModel) -> list[int]:
    """By estimate, a GPU's first is enough to hide the store's copies and the gathering of weights behind its work."""
    ranks = model.layout.sequence
    largest = 4096 * ranks if model.on_cpu else max(32768, 8192 * ranks)
    return [largest >> halvings for halvings in range(5)]


def _candidates(model: MemoryModel, capacity: float) -> Iterator[MemoryPlan]:
    """Those that fit the device. Rows are cut only when all else has failed, since they then run forward twice."""
    rungs, chunk = _rungs(model), model.recipe.chunk_tokens
    ways = [(rungs, chunk, keeps) for keeps in ([True, False] if model.demand.trees and not chunk else [False])]
    if not chunk and model.layout.ring == 1:
        # A smaller chunk is cheaper than the smallest level, which is for a device that the weights all but fill.
        for own in (rungs[:3], rungs[3:][-1:]):
            ways += [([rung[-1:] for rung in own], size, False) for size in _chunk_sizes(model)]
    for own, size, keeps_trees in ways:
        for rung in own:
            plans = [replace(model.plan(levels), chunk_tokens=size, keeps_trees=keeps_trees) for levels in rung]

            def fits(plan: MemoryPlan) -> bool:
                return model.footprint(_placed(model, plan, capacity)).peak <= capacity

            if fits(plans[-1]):
                yield from (_placed(model, x, capacity) for x in plans[bisect.bisect_left(plans, True, key=fits) :])


def _placed(model: MemoryModel, plan: MemoryPlan, capacity: float) -> MemoryPlan:
    """With as few layers' stores on the host as the device needs. The level `offload`, asked for, sends them all."""
    count = len(plan.levels)
    if model.recipe.memory_level == "offload":
        return replace(plan, stores_on_host=count)

    def fits(layers: int) -> bool:
        return model.footprint(replace(plan, stores_on_host=layers)).peak <= capacity

    if model.on_cpu or not model.stores(plan) or fits(0):
        return plan
    layers = bisect.bisect_left(range(count), True, 1, key=fits) if fits(count) else count
    return replace(plan, stores_on_host=layers)


def choose(model: MemoryModel, capacity: float, host: float = math.inf) -> MemoryPlan:
    """The fastest plan that fits a rank's device and its share of the host. Or else the device, or the smallest."""
    on_device = None
    for plan in _candidates(model, capacity):
        if (footprint := model.footprint(plan)).peak <= capacity:
            if sum(footprint.host.values()) <= host:
                return plan
            on_device = on_device or plan
    whole = (replace(model.plan(rung[-1]), chunk_tokens=model.recipe.chunk_tokens) for rung in _rungs(model)[::-1])
    return on_device or min((_placed(model, plan, capacity) for plan in whole), key=lambda x: model.footprint(x).peak)


def fitted(planner: Planner, memory: MemoryPlan) -> Planner:
    return replace(planner, chunk_tokens=memory.chunk_tokens, keeps_trees=memory.keeps_trees)


def describe_chunks(shape: Shape, memory: MemoryPlan, work: Work) -> str:
    """What was chosen and what it costs, or nothing if no token runs twice and none waits on the host."""
    if not work.stored_tokens and not (work.frozen_tokens and memory.stores_on_host):
        return ""
    what = f"at most {memory.chunk_tokens:,} tokens at once" if memory.chunk_tokens else "large trees keep their trunk"
    cost = ahead_flops(shape, work) / needed_flops(shape, work)
    on_host = f"the host for {memory.stores_on_host} of {len(memory.levels)} layers"
    return (
        f"{what}; {work.stored_tokens / work.computed_tokens:.0%} of the tokens run forward twice, "
        f"for {cost:.0%} more arithmetic; keys wait on {on_host if memory.stores_on_host else 'the device'}"
    )
