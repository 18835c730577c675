"""What `submit` and `sweep` share: the flags of a job, and all the checks that come before it waits in a queue."""

import argparse
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.cli.flags import Parser, add_gpu_flags, count, mebibytes, number
from finetune.cli.plan import DEFAULT_GPU, described_gpu
from finetune.support.console import log
from finetune.support.errors import UserError, nearest

if TYPE_CHECKING:
    from finetune.cluster.containers import Container
    from finetune.cluster.schedulers import Resources
    from finetune.config.recipe import Recipe
    from finetune.run.resolve import Checked
    from finetune.run.run import Job

_SITE_KEYS = (
    "modules", "setup", "directive", "mount",  # these four take lists
    "scheduler", "ray_address", "account", "partition", "gpus", "gpu", "gpu_type", "gpu_memory", "gpu_tflops", "cpus",
    "memory", "time", "signal_before", "apptainer", "container_image", "container_python",
)  # fmt: skip


def _seconds(text: str) -> int:
    from finetune.config.recipe import parse_seconds

    try:
        if text.isdigit():  # minutes to Slurm, and seconds to PBS
            raise ValueError("add a unit, as in 90m or 12h")
        return int(parse_seconds(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_job_flags(parser: Parser, scheduler_help: str) -> None:
    parser.flag("--scheduler", scheduler_help, choices=["slurm", "pbs", "flux", "ray", "auto"])
    parser.flag("--ray_address", "the address of Ray's dashboard, as http://HEAD:8265", metavar="URL")
    parser.flag(
        "--site", "a YAML file with defaults for these flags (default: $FINETUNE_SITE)", type=Path, metavar="FILE"
    )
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
    parser.flag(
        "--modules", "environment modules to load; may be repeated", action="append", default=[], metavar="NAMES"
    )
    parser.flag("--apptainer", "run in this Apptainer image, which has long-finetune installed", metavar="IMAGE")
    parser.flag("--container_image", "the same through srun's --container-image", metavar="IMAGE")
    parser.flag("--container_python", "the Python in the image", default="python3")
    parser.flag("--mount", "one more SOURCE[:TARGET] for the container; may be repeated", action="append", default=[])
    parser.flag("--setup", "a shell line to run first on each node; may be repeated", action="append", default=[])
    parser.flag("--directive", "one more option for the scheduler; may be repeated", action="append", default=[])
    parser.switch("--force", "go on even if the plan says that the run does not fit")
    parser.switch("--dry_run", "check and show, but start and write nothing")


def parse_with_site(parser: Parser, argv: list[str]) -> argparse.Namespace:
    """A site's file is read as flags that come before the user's, so those replace its values and add to its lists."""
    from finetune.config.files import read_yaml

    arguments = parser.parse(argv)
    if not (path := arguments.site or os.environ.get("FINETUNE_SITE")):
        return arguments
    words = []
    for name, value in read_yaml(Path(path).expanduser(), all_text=True).items():
        key = str(name).strip().lower().replace("-", "_")
        key = key if key in _SITE_KEYS else {"module": "modules", "queue": "partition"}.get(key, key.removesuffix("s"))
        if key not in _SITE_KEYS:
            raise UserError(
                f"{path} has the key '{name}'.{nearest(key, _SITE_KEYS)} A site has: {', '.join(_SITE_KEYS)}."
            )
        items = [item for item in (value if isinstance(value, list) else [value]) if item not in ("", "null", "~")]
        if not all(isinstance(item, str) for item in items) or (len(items) > 1 and key not in _SITE_KEYS[:4]):
            raise UserError(
                f"{path}: '{name}' should hold {'a list of text' if key in _SITE_KEYS[:4] else 'one value'}."
            )
        words += [f"--{key}={item}" for item in items]
    first_flag = next((number for number, word in enumerate(argv) if word.startswith("-")), len(argv))
    try:
        return parser.parse([*argv[:first_flag], *words, *argv[first_flag:]])
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def note_missing_weights(recipe: "Recipe") -> None:
    """For a dry run, which downloads nothing. A real one stops at this."""
    from finetune.models.weight_files import SourceWeights

    needed = [
        *recipe.other_models.values(),
        None if recipe.parent_checkpoint and not recipe.lora_r else recipe.model_name_or_path,
    ]
    for folder in filter(Path.is_dir, (Path(name).expanduser() for name in needed if name)):
        try:
            SourceWeights(folder)
        except UserError as error:
            log.warning(f"This job would be refused, since {folder} has no usable weights: {error}")


@dataclass(frozen=True)
class Planned:
    checked: "Checked"
    plan: dict[str, Any]

    @property
    def job(self) -> "Job":
        return self.checked.job


def check(recipe: "Recipe", arguments: argparse.Namespace, per_node: int, on_gpus: bool) -> Planned:
    """Run training's own checks, and refuse a run that the plan says will not fit."""
    from finetune.cli.early import check_early

    check_early(recipe, arguments.nodes * per_node, per_node)

    from finetune.estimate.forecast import forecast
    from finetune.run.resolve import check_run
    from finetune.support.gpus import recognise

    checked = check_run(recipe, arguments.nodes * per_node, per_node)
    known = (name for name in (arguments.gpu_type, f"{arguments.gpu_type} 80GB") if name and recognise(name))
    parent = checked.origin.parent
    job = checked.job.after(parent.step) if parent and recipe.branch_from_checkpoint else checked.job
    plan = forecast(job, per_node, described_gpu(arguments, next(known, None)) if on_gpus else None)
    if not plan["fits"] and not arguments.force:
        raise UserError(
            f"By the plan, {checked.folder.path} does not fit on {plan['gpu']}. {' '.join(plan['suggestions'][:1])} "
            "Or add --force."
        )
    return Planned(checked, plan)


def ranks_per_node(arguments: argparse.Namespace) -> int:
    return int(arguments.nproc_per_node or arguments.gpus or 1)


def _container(arguments: argparse.Namespace) -> "Container | None":
    from finetune.cluster.containers import Container

    images = {k: x for k, x in {"apptainer": arguments.apptainer, "pyxis": arguments.container_image}.items() if x}
    if len(images) > 1 or (arguments.mount and not images):
        raise UserError("A job runs in one container, and --mount is for that. Give --apptainer or --container_image.")
    for runtime, image in images.items():
        if runtime == "apptainer" and "://" not in image and not Path(image).expanduser().exists():
            raise UserError(f"There is no image at {image}. Give --apptainer a .sif file, or a docker:// address.")
        place = os.path.expanduser(image)
        place = os.path.abspath(place) if os.path.exists(place) else place
        return Container(runtime, place, arguments.container_python, tuple(arguments.mount))
    return None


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
        modules=tuple(name for names in arguments.modules for name in names.replace(",", " ").split()),
        container=_container(arguments),
    )


def pinned(planned: Planned) -> "Recipe":
    """Fetch and check the weights, and name everything from the Hub by its commit, for nodes with no network."""
    from finetune.models.config import source_folder
    from finetune.run.resolve import check_start
    from finetune.support.hub import fetch

    check_start(planned.checked)
    recipe, changes = planned.job.recipe, {}
    if not Path(recipe.model_name_or_path).expanduser().exists():
        changes["model_revision"] = source_folder(recipe).name
    for key in ("config_name", "tokenizer_name"):
        if getattr(recipe, key) not in (None, recipe.model_name_or_path):
            changes[key] = str(source_folder(recipe, getattr(recipe, key)))
    if recipe.init_from_adapter and planned.job.spec.adapter:
        changes["init_from_adapter"] = str(planned.job.spec.adapter.folder)
    changes |= {key: str(fetch(name)) for key, name in recipe.other_models.items()}
    return recipe.model_copy(update=changes)
