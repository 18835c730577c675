"""From a recipe to a run that is ready to load its weights, in one function."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers import GenerationConfig

from finetune import host
from finetune.checkpoint.assets import FORM, build_assets, read_form, served_generation
from finetune.checkpoint.rounding import Rounding
from finetune.config.recipe import Recipe
from finetune.console import set_console
from finetune.model.activated import act_from_marker
from finetune.model.build import empty_model
from finetune.model.config import source_folder
from finetune.model.recompute import MemoryPlan
from finetune.model.weights import has_weights
from finetune.parallel.apply import checked_mixing, compute_dtype, parallelize
from finetune.parallel.environment import detect_launch
from finetune.parallel.mesh import Mesh
from finetune.parallel.ring import load_library
from finetune.parallel.world import World, join
from finetune.planning.job import Job
from finetune.planning.memory import USABLE_SHARE
from finetune.runs.folder import RunFolder
from finetune.training.preflight import Start, check_run, check_start
from finetune.training.step import Engine


@dataclass(frozen=True)
class Run:
    job: Job
    folder: RunFolder
    tokenizer: Any
    start: Start
    world: World
    engine: Engine

    @cached_property
    def assets(self) -> dict[str, bytes]:
        """The config and tokenizer files that checkpoints and the export carry. All ranks ask together.

        Only rank 0 writes them. The others get their names, and how the weights are stored.
        """
        built: dict[str, bytes] = {}

        def build() -> dict[str, bytes]:
            built.update(build_assets(self.job, self.tokenizer, self.start.stored, self.start.origin.files))
            return {name: data if name == FORM else b"" for name, data in built.items()}

        return self.world.first(build) | built

    @property
    def rounding(self) -> Rounding:
        """That of the export."""
        recipe, kept = self.job.recipe, frozenset(read_form(self.assets)["float32"])
        return Rounding(
            getattr(torch, self.job.export_dtype), recipe.export_rounding == "stochastic", recipe.seed, kept
        )


def assemble_run(recipe: Recipe) -> Run:
    # Each rank checks what it can alone, before there is a process group that could time out.
    launch = detect_launch()
    set_console("info" if recipe.log_level == "passive" else recipe.log_level, launch.rank)
    checked = check_run(recipe, launch.ranks, launch.local_ranks)
    if recipe.lora_r and not has_weights(source_folder(recipe)):  # they decide what trains beside the adapter
        source_folder(recipe, weights=True)
        checked = check_run(recipe, launch.ranks, launch.local_ranks)
    job, start = checked.job, check_start(checked)
    if job.layout.ring > 1:
        load_library()

    # The ranks meet, and agree on the kernels and on how much to recompute.
    world = join(launch, recipe.ddp_timeout, recipe.save_timeout, recipe.trainer_args.get("use_cpu", False))
    mesh = Mesh(world, job.layout)
    mixing = checked_mixing(mesh, job.shape, recipe)
    memory, expected_peak = choose_memory(job, world, mixing.kernel_names)

    # The stock model, still without weights, is split into its halves and sharded.
    decoder = parallelize(empty_model(job.spec, compute_dtype(recipe)), recipe, mesh, memory)

    # A callback that runs it gets the model that would be served.
    decoder.model.generation_config = GenerationConfig.from_dict(
        served_generation(job, checked.tokenizer, start.origin.files)
    )
    if job.spec.marker:
        act_from_marker(decoder.model, job.spec.marker)
    return Run(job, checked.folder, checked.tokenizer, start, world, Engine(decoder, mixing, mesh, expected_peak))


def choose_memory(job: Job, world: World, kernels: tuple[str, ...]) -> tuple[MemoryPlan, int]:
    """The fastest plan that fits, and its estimated peak. Levels differ in their collectives, so all ranks agree."""
    on_cpu = world.device.type == "cpu"
    if on_cpu:
        capacity = host.memory() / world.launch.local_ranks / 2
    else:
        capacity = torch.get_device_module(world.device).get_device_properties(world.device).total_memory * USABLE_SHARE
    model, tokens = job.memory_model(on_cpu, kernels), job.largest_micro_batch
    memory = model.choose(tokens, min(world.gather(capacity)))
    return memory, model.footprint(memory, tokens).peak
