"""What `submit` and `sweep` share: the flags of a job, and all the checks that come before it waits in a queue."""

import argparse
import math
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from finetune.commands.flags import Parser, count, number
from finetune.commands.plan import DEFAULT_GPU
from finetune.errors import UserError

if TYPE_CHECKING:
    from finetune.recipe import Recipe
    from finetune.runs.schedulers import Resources
    from finetune.training.job import Job


def _seconds(text: str) -> int:
    from finetune.recipe import parse_seconds

    try:
        if text.isdigit():  # minutes to Slurm, and seconds to PBS
            raise ValueError("add a unit, as in 90m or 12h")
        return int(parse_seconds(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _mebibytes(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])(?:I?B)?", text.upper())):
        raise argparse.ArgumentTypeError("write it as 400G")
    return math.ceil(float(match[1]) * 1024 ** "MGT".index(match[2]))


def add_job_flags(parser: Parser, scheduler_help: str) -> None:
    parser.flag("--scheduler", scheduler_help, choices=["slurm", "pbs", "flux", "auto"])
    parser.flag("--nodes", "nodes", type=count, default=1)
    parser.flag("--gpus", "GPUs per node; 0 for a job on CPUs", type=number(int, 0), default=8)
    parser.flag("--gpu", f"the GPU to plan for (default: --gpu_type if it is known, or else {DEFAULT_GPU})")
    parser.flag("--gpu_type", "the scheduler's name for the GPUs to ask for")
    parser.flag("--nproc_per_node", "ranks per node (default: one per GPU)", type=count)
    parser.flag("--cpus", "cores per node (default: 4 per GPU)", type=count)
    parser.flag("--memory", "host memory per node, as 400G (default: from the plan)", type=_mebibytes)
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


def glue_directives(argv: list[str]) -> list[str]:
    """argparse would take the `--qos=high` of `--directive --qos=high` for a flag."""
    words = iter(argv)
    return [f"--directive={next(words, '')}" if word == "--directive" else word for word in words]


@dataclass(frozen=True)
class Checked:
    job: "Job"
    plan: dict[str, Any]


def check(recipe: "Recipe", arguments: argparse.Namespace, per_node: int, on_gpus: bool) -> Checked:
    """Everything that training would refuse before loading weights. Fetches the config, tokenizer and remote shards."""
    from finetune.layout import resolve_layout
    from finetune.model.flops import find_gpu, recognise
    from finetune.runs.folder import RunFolder
    from finetune.training import resume
    from finetune.training.forecast import forecast
    from finetune.training.job import checked_tokenizer, prepare

    if not recipe.output_dir:
        raise UserError("No output_dir is set. Give --output_dir a new folder for the run.")
    run = RunFolder(recipe.output_dir)
    run.check_ours()
    earlier = resume.earlier(recipe, run)
    job = prepare(
        recipe, resolve_layout(recipe, arguments.nodes * per_node, per_node, resume.kept_batch(recipe, earlier))
    )
    checked_tokenizer(job)
    if earlier:
        resume.refuse_changes(
            earlier["path"], earlier["identity"], resume.identity(job, earlier["identity"]["starting weights"])
        )
    name = arguments.gpu or next(
        (n for n in (arguments.gpu_type, f"{arguments.gpu_type} 80GB") if n and recognise(n)), DEFAULT_GPU
    )
    plan = forecast(job, per_node, find_gpu(name) if on_gpus else None)
    if not plan["fits"] and not arguments.force:
        raise UserError(
            f"By the plan, {run.path} does not fit on {plan['gpu']}. {' '.join(plan['suggestions'][:1])} Or add "
            "--force."
        )
    return Checked(job, plan)


def ranks_per_node(arguments: argparse.Namespace) -> int:
    return int(arguments.nproc_per_node or arguments.gpus or 1)


def resources(arguments: argparse.Namespace, plan: dict[str, Any]) -> "Resources":
    from finetune.runs.schedulers import Resources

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


def pinned(checked: Checked) -> "Recipe":
    """Fetch and check the weights, and name everything from the Hub by its commit, for nodes with no network."""
    from pathlib import Path

    from finetune.model.spec import source_folder
    from finetune.model.weights import SourceWeights, empty_model
    from finetune.runs.checkpoints import named_checkpoint
    from finetune.runs.folder import RunFolder
    from finetune.training.compat import check_reporters

    recipe, changes = checked.job.recipe, {}
    check_reporters(recipe.report_to)
    folder = source_folder(recipe, weights=not recipe.init_from_checkpoint)
    if not recipe.init_from_checkpoint:
        SourceWeights(folder).check(empty_model(checked.job.spec))
    elif not RunFolder(recipe.output_dir).metadata():
        named_checkpoint(recipe.init_from_checkpoint)
    if not Path(recipe.model_name_or_path).expanduser().exists():
        changes["model_revision"] = folder.name
    for key in ("config_name", "tokenizer_name"):
        if getattr(recipe, key) not in (None, recipe.model_name_or_path):
            changes[key] = str(source_folder(recipe, getattr(recipe, key)))
    return recipe.model_copy(update=changes)
