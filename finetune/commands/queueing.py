"""What `submit` and `sweep` share: the flags of a job, and all the checks that come before it waits in a queue."""

import argparse
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from finetune.commands.flags import Parser, add_gpu_flags, count, mebibytes, number
from finetune.commands.plan import DEFAULT_GPU, described_gpu
from finetune.errors import UserError

if TYPE_CHECKING:
    from finetune.cluster.schedulers import Resources
    from finetune.config.recipe import Recipe
    from finetune.planning.job import Job
    from finetune.training.preflight import Checked


def _seconds(text: str) -> int:
    from finetune.config.recipe import parse_seconds

    try:
        if text.isdigit():  # minutes to Slurm, and seconds to PBS
            raise ValueError("add a unit, as in 90m or 12h")
        return int(parse_seconds(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_job_flags(parser: Parser, scheduler_help: str) -> None:
    parser.flag("--scheduler", scheduler_help, choices=["slurm", "pbs", "flux", "auto"])
    parser.flag("--nodes", "nodes", type=count, default=1)
    parser.flag("--gpus", "GPUs per node; 0 for a job on CPUs", type=number(int, 0), default=8)
    parser.flag("--gpu", f"the GPU to plan for (default: --gpu_type if it is known, or else {DEFAULT_GPU})")
    add_gpu_flags(parser)
    parser.flag("--gpu_type", "the scheduler's name for the GPUs to ask for")
    parser.flag("--nproc_per_node", "ranks per node (default: one per GPU)", type=count)
    parser.flag("--cpus", "cores per node (default: 4 per GPU)", type=count)
    parser.flag("--memory", "host memory per node, as 400G (default: from the plan)", type=mebibytes)
    parser.flag("--time", "the time limit of each attempt, as 12h or 12:00:00", type=_seconds, default="24h")
    parser.flag(
        "--signal_before", "stop and save this long before it (default: 15m, or a quarter if less)", type=_seconds
    )
    parser.flag("--partition", "the partition or queue")
    parser.flag("--account", "the account, project or bank")
    parser.flag("--setup", "a shell line to run first on each node; may be repeated", action="append", default=[])
    parser.flag("--directive", "one more option for the scheduler; may be repeated", action="append", default=[])
    parser.switch("--force", "go on even if the plan says that the run does not fit")
    parser.switch("--dry_run", "check and show, but start and write nothing")


@dataclass(frozen=True)
class Planned:
    checked: "Checked"
    plan: dict[str, Any]

    @property
    def job(self) -> "Job":
        return self.checked.job


def check(recipe: "Recipe", arguments: argparse.Namespace, per_node: int, on_gpus: bool) -> Planned:
    """Run training's own checks, and refuse a run that the plan says will not fit."""
    from finetune.planning.flops import recognise
    from finetune.planning.forecast import forecast
    from finetune.training.preflight import check_run

    checked = check_run(recipe, arguments.nodes * per_node, per_node)
    known = (name for name in (arguments.gpu_type, f"{arguments.gpu_type} 80GB") if name and recognise(name))
    plan = forecast(checked.job, per_node, described_gpu(arguments, next(known, None)) if on_gpus else None)
    if not plan["fits"] and not arguments.force:
        raise UserError(
            f"By the plan, {checked.folder.path} does not fit on {plan['gpu']}. {' '.join(plan['suggestions'][:1])} "
            "Or add --force."
        )
    return Planned(checked, plan)


def ranks_per_node(arguments: argparse.Namespace) -> int:
    return int(arguments.nproc_per_node or arguments.gpus or 1)


def resources(arguments: argparse.Namespace, plan: dict[str, Any]) -> "Resources":
    from finetune.cluster.schedulers import Resources

    ranks, warning = ranks_per_node(arguments), arguments.signal_before or min(900, arguments.time // 4)
    if not 0 < warning < arguments.time:
        raise UserError("--signal_before must be shorter than --time.")
    return Resources(
        nodes=arguments.nodes,
        gpus=arguments.gpus,
        gpu_type=arguments.gpu_type,
        ranks=ranks,
        cpus=arguments.cpus or (4 * arguments.gpus or ranks),
        memory=arguments.memory or 1024 * math.ceil(1.25 * plan["host_memory"]["total"] / 2**30),
        seconds=arguments.time,
        warning=warning,
        partition=arguments.partition,
        account=arguments.account,
        setup=tuple(arguments.setup),
        directives=tuple(arguments.directive),
    )


def pinned(planned: Planned) -> "Recipe":
    """Fetch and check the weights, and name everything from the Hub by its commit, for nodes with no network."""
    from pathlib import Path

    from finetune.hub import fetch
    from finetune.model.config import source_folder
    from finetune.training.preflight import check_start

    check_start(planned.checked)
    recipe, changes = planned.job.recipe, {}
    if not Path(recipe.model_name_or_path).expanduser().exists():
        changes["model_revision"] = source_folder(recipe).name
    for key in ("config_name", "tokenizer_name"):
        if getattr(recipe, key) not in (None, recipe.model_name_or_path):
            changes[key] = str(source_folder(recipe, getattr(recipe, key)))
    if recipe.init_from_adapter and planned.job.spec.adapter:
        changes["init_from_adapter"] = str(planned.job.spec.adapter.folder)
    if recipe.teacher_name_or_path:
        changes["teacher_name_or_path"] = str(fetch(recipe.teacher_name_or_path))
    return recipe.model_copy(update=changes)
