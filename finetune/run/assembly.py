"""From a recipe to a run that is ready to load its weights, in one function."""

from dataclasses import dataclass, replace

from finetune.config.recipe import Recipe
from finetune.engine.engine import Engine
from finetune.engine.fitting import fitted
from finetune.engine.parallel.mesh import Mesh
from finetune.engine.parallel.ring import load_library
from finetune.learner.blueprint import Blueprint
from finetune.learner.learner import Learner
from finetune.learner.objectives.base import Objective
from finetune.models.config import source_folder
from finetune.models.export.assets import Product
from finetune.models.weight_files import has_weights
from finetune.run.folder import RunFolder
from finetune.run.resolve import Start, check_run, check_start
from finetune.run.run import Job
from finetune.support.console import set_console
from finetune.support.launch import detect_launch
from finetune.support.world import World, join


@dataclass
class Run:
    job: Job
    folder: RunFolder
    start: Start
    learner: Learner

    @property
    def world(self) -> World:
        return self.learner.world

    @property
    def engine(self) -> Engine:
        return self.learner.engine


def assemble_run(recipe: Recipe, objective: Objective | None) -> Run:
    # Each rank checks what it can alone, before there is a process group that could time out.
    launch = detect_launch()
    set_console("info" if recipe.log_level == "passive" else recipe.log_level, launch.rank)
    checked = check_run(recipe, launch.ranks, launch.local_ranks, objective)
    if recipe.lora_r and not has_weights(source_folder(recipe)):  # they decide what trains beside the adapter
        source_folder(recipe, weights=True)
        checked = check_run(recipe, launch.ranks, launch.local_ranks, checked.job.objective)
    job, start = checked.job, check_start(checked)
    if job.layout.ring > 1:
        load_library()

    world = join(launch, recipe.ddp_timeout, recipe.save_timeout, recipe.trainer_args.get("use_cpu", False))
    product = Product(recipe, job.spec, checked.tokenizer, start.stored, job.train, start.origin.files)
    blueprint = Blueprint(
        recipe,
        job.spec,
        Mesh(world, job.layout),
        start.stored,
        product,
        planner=job.planner,
        demand=job.demand,
        second_head=job.second_head,
        rules=start.origin.rules,
    )
    learner = Learner(blueprint)
    return Run(replace(job, planner=fitted(job.planner, learner.engine.decoder.memory)), checked.folder, start, learner)
