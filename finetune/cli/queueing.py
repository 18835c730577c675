"""`submit` and `sweep` share the flags of a job, and all the checks that come before the job waits in a queue."""

import argparse
import math
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from finetune.cli.flags import GpuFlags, mebibytes
from finetune.cli.schema import Parser, RecipeFlags
from finetune.config.flags import count, flag, flags_of, number, read_value, repeated, switch
from finetune.support.console import log
from finetune.support.errors import UserError, nearest
from finetune.support.gpus import recognise

if TYPE_CHECKING:
    from finetune.cluster.containers import Container
    from finetune.cluster.schedulers import Resources
    from finetune.config.recipe import Recipe
    from finetune.run.run import Run

_site_flag = partial(flag, in_site_file=True)
_repeated_site_flag = partial(repeated, in_site_file=True)
_SITE_SPELLINGS = {"module": "modules", "queue": "partition"}
Job = TypeVar("Job", bound="JobFlags")
_WARNING_SECONDS = 900  # By default, a job is told to stop and save this long before its time limit.
_CORES_PER_GPU = 4
_HOST_MEMORY_MARGIN = 1.25  # A job asks for this multiple of the host memory that the plan expects.


def _seconds(text: str) -> int:
    from finetune.config.values import parse_seconds

    try:
        if text.isdigit():  # That would be minutes to Slurm, and seconds to PBS.
            raise ValueError("add a unit, as in 90m or 12h")
        return int(parse_seconds(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def scheduler_flag(help: str) -> Any:
    return _site_flag(help, choices=["slurm", "pbs", "flux", "ray", "auto"])


@dataclass(frozen=True, kw_only=True)
class JobFlags(GpuFlags, RecipeFlags):
    """The flags that say what a job asks of a scheduler. A site's file may give defaults for most of them."""

    scheduler: str | None = scheduler_flag("the scheduler (default: the one found here)")
    ray_address: str | None = _site_flag("the address of Ray's dashboard, as http://HEAD:8265", metavar="URL")
    site: str | None = flag("a YAML file with defaults for these flags (default: $FINETUNE_SITE)", metavar="FILE")
    nodes: int = flag("nodes", 1, read=count)
    gpus: int = _site_flag("GPUs per node; 0 for a job on CPUs", 8, read=number(int, 0))
    gpu_type: str | None = _site_flag(
        "the scheduler's name for the GPUs to ask for; if it is known, also --gpu's default"
    )
    nproc_per_node: int | None = flag("ranks per node (default: one per GPU)", read=count)
    cpus: int | None = _site_flag("cores per node (default: 4 per GPU)", read=count)
    memory: int | None = _site_flag("host memory per node, as 400G (default: from the plan)", read=mebibytes)
    time: int = _site_flag(
        "the time limit of each attempt in seconds; write it as 12h or 12:00:00", 86400, read=_seconds
    )
    signal_before: int | None = _site_flag(
        "stop and save this long before it (default: 15m, or a quarter if less)", read=_seconds
    )
    partition: str | None = _site_flag("the partition or queue")
    account: str | None = _site_flag("the account, project or bank")
    modules: tuple[str, ...] = _repeated_site_flag("environment modules to load", metavar="NAMES")
    apptainer: str | None = _site_flag(
        "run in this Apptainer image, which has long-finetune installed", metavar="IMAGE"
    )
    container_image: str | None = _site_flag("the same through srun's --container-image", metavar="IMAGE")
    container_python: str = _site_flag("the Python in the image", "python3")
    mount: tuple[str, ...] = _repeated_site_flag("one more SOURCE[:TARGET] for the container")
    setup: tuple[str, ...] = _repeated_site_flag("a shell line to run first on each node")
    directive: tuple[str, ...] = _repeated_site_flag("one more option for the scheduler")
    force: bool = switch("go on even if the plan says that the run does not fit")
    dry_run: bool = switch("check and show, but start and write nothing")

    @property
    def ranks_per_node(self) -> int:
        return self.nproc_per_node or self.gpus or 1

    def _container(self) -> "Container | None":
        from finetune.cluster.containers import Container

        image = self.apptainer or self.container_image
        if (self.apptainer and self.container_image) or (self.mount and not image):
            raise UserError(
                "A job runs in one container, and --mount is for that. Give --apptainer or --container_image."
            )
        if not image:
            return None
        place = os.path.expanduser(image)
        if self.apptainer and "://" not in image and not os.path.exists(place):
            raise UserError(f"There is no image at {image}. Give --apptainer a .sif file, or a docker:// address.")
        place = os.path.abspath(place) if os.path.exists(place) else place
        return Container("apptainer" if self.apptainer else "pyxis", place, self.container_python, self.mount)

    def resources(self, plan: dict[str, Any]) -> "Resources":
        """Return what to ask the scheduler for. The host memory follows from the plan, unless a flag gives it."""
        from finetune.cluster.schedulers import Resources

        warning = self.signal_before or min(_WARNING_SECONDS, self.time // 4)
        if not 0 < warning < self.time:
            raise UserError("--signal_before must be shorter than --time.")
        planned_gibibytes = math.ceil(_HOST_MEMORY_MARGIN * plan["host_memory"]["total"] / 2**30)
        return Resources(
            nodes=self.nodes,
            gpus=self.gpus,
            gpu_type=self.gpu_type,
            ranks=self.ranks_per_node,
            cpus=self.cpus or _CORES_PER_GPU * self.gpus or self.ranks_per_node,
            memory=self.memory or 1024 * planned_gibibytes,
            seconds=self.time,
            warning=warning,
            partition=self.partition,
            account=self.account,
            setup=self.setup,
            directives=self.directive,
            modules=tuple(name for names in self.modules for name in names.replace(",", " ").split()),
            container=self._container(),
        )


def parse_job_flags(parser: Parser[Job], argv: list[str]) -> Job:
    """Parse a job's flags over the defaults in a site's file. Flags replace the file's values, and add to its lists."""
    words = iter(argv)  # The value of --directive is a flag itself, so argparse needs the two as one word.
    argv = [f"{word}={next(words, '')}" if word == "--directive" else word for word in words]
    options = parser.parse(argv)
    site = options.site or os.environ.get("FINETUNE_SITE")
    return parser.parse(argv, _read_site(Path(site).expanduser())) if site else options


def _read_site(path: Path) -> dict[str, Any]:
    """Return the defaults that a site's file gives, by the name of the flag."""
    from finetune.config.files import read_yaml

    flags = {name: declared for name, (declared, _) in flags_of(JobFlags).items() if declared.in_site_file}
    defaults: dict[str, Any] = {}
    for name, value in read_yaml(path, all_text=True).items():
        key = name.strip().lower().replace("-", "_")
        if key not in flags:
            key = _SITE_SPELLINGS.get(key, key.removesuffix("s"))
        if key not in flags:
            raise UserError(f"{path} has the key '{name}'.{nearest(key, flags)} A site has: {', '.join(flags)}.")
        takes_a_list = flags[key].takes != "one"
        entries = value if isinstance(value, list) else [value]
        words = [word for word in entries if word not in ("", "null", "~")]
        if not all(isinstance(word, str) for word in words) or (len(words) > 1 and not takes_a_list):
            raise UserError(f"{path}: '{name}' should hold {'a list of text' if takes_a_list else 'one value'}.")
        try:
            values = [read_value(flags[key], word) for word in words]
        except argparse.ArgumentTypeError as error:
            raise UserError(f"{path}: {name}: {error}.") from None
        if values:
            defaults[key] = [*defaults.get(key, ()), *values] if takes_a_list else values[0]
    return defaults


@dataclass(frozen=True)
class Planned:
    """A resolved run, with the result of `forecast` for it."""

    run: "Run"
    plan: dict[str, Any]


def plan_job(recipe: "Recipe", options: JobFlags, per_node: int, on_gpus: bool) -> Planned:
    """Make training's own checks, and refuse a run that the plan says will not fit."""
    from finetune.run.inputs import check_early

    check_early(recipe, options.nodes * per_node, per_node)

    from finetune.estimate.forecast import forecast
    from finetune.estimate.layouts import with_layout
    from finetune.run.checks import check_settings
    from finetune.run.resolve import resolve

    run = resolve(recipe, options.nodes * per_node, per_node, download=not options.dry_run)
    check_settings(run)
    # A scheduler's name for a GPU often leaves out the size of its memory.
    names = (options.gpu_type, f"{options.gpu_type} 80GB")
    known = next((name for name in names if name and recognise(name)), None)
    gpu = options.described_gpu(known) if on_gpus else None
    if gpu and recipe.data:
        run, _ = with_layout(run, per_node, gpu, (options.memory or math.inf) * 2**20)
    plan = forecast(run.still_to_come(), per_node, gpu)
    if not plan["fits"] and not options.force:
        raise UserError(
            f"By the plan, {recipe.output_dir} does not fit on {plan['gpu']}. {' '.join(plan['suggestions'][:3])} "
            "Or add --force."
        )
    return Planned(run, plan)


def note_missing_weights(run: "Run") -> None:
    """Warn in a dry run of a local model without weights, which a real job would refuse. Nothing is downloaded."""
    from finetune.models.weight_files import WeightFiles

    models = [run.model]
    if run.second_model and run.second_model is not run.model:
        models.append(run.second_model)
    for model in models:
        if not model.base:
            continue
        folder = Path(model.base.name).expanduser()
        if folder.is_dir():
            try:
                WeightFiles(folder)
            except UserError as error:
                log.warning(f"This job would be refused, since {folder} has no usable weights: {error}")


def pinned(run: "Run") -> "Recipe":
    """Fetch and check the weights, and name everything from the Hub by its commit, for nodes with no network."""
    from finetune.run.checks import check_weights
    from finetune.support.hub import fetch

    check_weights(run)
    recipe = run.recipe
    changes = {}
    if not Path(recipe.model_name_or_path).expanduser().exists() and not run.start.has_lost_its_parent:
        changes["model_revision"] = fetch(recipe.model_name_or_path, recipe.model_revision).name
    for key in ("config_name", "tokenizer_name", "init_from_adapter", *recipe.other_models):
        name = getattr(recipe, key)
        if name and (name != recipe.model_name_or_path or key in recipe.other_models):
            changes[key] = str(fetch(name))
    return recipe.model_copy(update=changes)
