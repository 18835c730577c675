"""With `data`, this module chooses the precision and the layout that the user leaves unset. No choice changes a step.

It asks the memory model and the clock about each layout, and takes the fastest that fits. Throughout, `per_node` is the
ranks on each node, and `host` is the bytes of a node's memory.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

from finetune.config.layout import resolve_layout
from finetune.config.recipe import Recipe, with_choice
from finetune.engine.fitting import choose, fitted
from finetune.engine.memory import USABLE_SHARE
from finetune.engine.parallel.apply import likely_kernels
from finetune.estimate.host_memory import host_memory, host_room
from finetune.estimate.kernel_use import kernel_use
from finetune.estimate.timing import UTILISATION, Speed, run_hours
from finetune.learner.setup import make_planner
from finetune.models.opening import open_model
from finetune.run.run import Run
from finetune.support.errors import UserError
from finetune.support.gpus import Gpu

_FIRST_WITH_BF16 = 8  # This is NVIDIA's compute capability of Ampere. An unknown GPU is taken to have bf16.
_SHARDINGS = ("", "full_shard", "full_shard offload")
_WORTH_A_CHANGE = 0.97  # A later layout must take at most this share of the time of a plainer one.
_SMALLER_METHODS = ({"lora_r": 16}, {"lora_r": 16, "load_in_4bit": True})


def _with_recipe(run: Run, recipe: Recipe, per_node: int) -> Run:
    layout = resolve_layout(recipe, run.layout.ranks, per_node, run.layout.batch)
    planner = make_planner(recipe, layout, run.spec, run.planner.max_tokens)
    return dataclasses.replace(run, recipe=recipe, layout=layout, planner=planner)


def _hours_if_it_fits(run: Run, per_node: int, gpu: Gpu, host: float) -> float:
    """Return the run's estimated hours, or infinity if it does not fit."""
    kernels = likely_kernels(run.shape, run.recipe, run.layout, gpu.generation)
    model = run.memory_model(False, kernels, gpu.generation)
    capacity = gpu.memory * USABLE_SHARE
    memory = choose(model, capacity, host_room(run, per_node, host))
    footprint = model.footprint(memory)
    if footprint.peak > capacity or host_memory(run, footprint, per_node, on_cpu=False)["total"] > host:
        return math.inf
    run = dataclasses.replace(run, planner=fitted(run.planner, memory))
    speed = Speed(gpu.flops * UTILISATION, kernel_use(run, gpu.generation).slowdown)
    return sum(run_hours(run, memory, per_node, speed).values())


def _candidates(run: Run, per_node: int) -> Iterator[dict[str, Any]]:
    """Yield values for the keys of the layout that are unset, with the plainest first."""
    given = run.recipe.model_fields_set
    most = math.gcd(per_node, run.layout.ranks // run.layout.tensor)
    sizes = [size for size in range(1, most + 1) if most % size == 0]
    options: dict[str, Any] = {"fsdp": _SHARDINGS, "seq_parallel_size": sizes}
    if run.layout.ranks == 1:
        options["fsdp"] = [words for words in _SHARDINGS if words != "full_shard"]
    if run.recipe.per_device_train_batch_size:  # The batch then depends on the sequence size.
        del options["seq_parallel_size"]
    unset = {key: values for key, values in options.items() if key not in given}
    for values in itertools.product(*unset.values()):
        yield dict(zip(unset, values, strict=True))


def _fastest(run: Run, per_node: int, gpu: Gpu, host: float) -> dict[str, Any] | None:
    best = None
    least_hours = math.inf
    for changes in _candidates(run, per_node):
        hours = _hours_if_it_fits(
            _with_recipe(run, run.recipe.model_copy(update=changes), per_node), per_node, gpu, host
        )
        if hours < least_hours * _WORTH_A_CHANGE:
            best = changes
            least_hours = hours
    return best


def with_layout(run: Run, per_node: int, gpu: Gpu, host: float) -> tuple[Run, bool]:
    """Return the run in bf16 on its fastest layout, and whether any layout fits."""
    recipe = run.recipe
    if "bf16" not in recipe.model_fields_set and not 0 < gpu.generation < _FIRST_WITH_BF16:
        recipe = with_choice(recipe, "bf16", True, f"{gpu.name} has it")
    changes = _fastest(_with_recipe(run, recipe, per_node), per_node, gpu, host)
    for key, value in (changes or {}).items():
        if value != getattr(recipe, key):
            recipe = with_choice(recipe, key, value, f"by the plan, the fastest layout that fits on {gpu.name}")
    return _with_recipe(run, recipe, per_node), changes is not None


def smaller_method(run: Run, per_node: int, gpu: Gpu, host: float) -> list[str]:
    """Return the flags of a LoRA, or else of one over 4 bits, with which a run fits. The list is empty if none does."""
    if run.start.kind != "model" or run.start.earlier:
        return []
    for method in _SMALLER_METHODS:
        changes = {key: value for key, value in method.items() if not getattr(run.recipe, key)}
        if run.spec.adapter:
            changes.pop("lora_r", None)
        if not changes:
            continue
        recipe = run.recipe.model_copy(update=changes)
        try:
            model = open_model(recipe.model_name_or_path, recipe, training=True)
        except UserError:  # This model cannot take that method.
            continue
        smaller = dataclasses.replace(run, recipe=recipe, model=model)
        fits = (
            with_layout(smaller, per_node, gpu, host)[1]
            if recipe.data
            else _hours_if_it_fits(smaller, per_node, gpu, host) < math.inf
        )
        if fits:
            return [word for key, value in changes.items() for word in (f"--{key}", str(value).lower())]
    return []
