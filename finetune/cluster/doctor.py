"""These are the checks of `finetune doctor`: of the installation, of the machine and its network, and of a recipe.

The doctor must work in a broken environment. So this module uses only the standard library until the heavy imports
have passed in a subprocess.
"""

import importlib.metadata
import platform
import re
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from finetune.support.errors import RunError, UserError, first_line
from finetune.support.launch import Launch

if TYPE_CHECKING:
    import torch

    from finetune.run.run import Run
    from finetune.support.world import World

_IMPORTS = {
    "torch": "import torch",
    "transformers": "from transformers import Trainer, LlamaForCausalLM",
    "long-finetune": "import finetune.config.files, finetune.data.pack, finetune.run.snapshot, pynvml, wandb",
}
_IMPORT_SECONDS = 600
_MEETING_SECONDS = 300
_LIBRARY_MISMATCH = r"undefined symbol|GLIBC|cannot open shared object|::nms does not"

_INSTALL_REMEDY = "Install again into a new environment: `make install`, or conda with env.yaml."
_MISMATCH_REMEDY = (
    "A compiled library does not match the one it was built against: a loaded module (CUDA, NCCL, MPI) shadows "
    "torch's own, or an extension was built for another torch. Try `module purge` and `unset LD_LIBRARY_PATH`, "
    "or rebuild the extension (flash-attn, torchvision) against this torch."
)
_DEVICE_REMEDY = "Run this on a GPU node, with a build of torch that suits its driver."
_NETWORK_REMEDY = (
    "Check that the nodes reach each other; set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME, and NCCL_DEBUG=INFO."
)
_TRAINING_REMEDY = "Mend the checks above first. If they all passed, do not train: report this, with `--json`."


@dataclass(frozen=True)
class Result:
    name: str
    status: str  # The status is "ok", "warning" or "failed".
    detail: str
    remedy: str = ""


class Concern(Exception):
    """A check raises this for something that is worth knowing, but does not keep a run from starting."""


def _try(name: str, check: Callable[[], str], remedy: str = "") -> Result:
    """Run a check, which returns the detail of its result or raises an error."""
    try:
        return Result(name, "ok", check())
    except Concern as concern:
        return Result(name, "warning", str(concern), remedy)
    except (UserError, RunError) as error:
        return Result(name, "failed", str(error), remedy)
    except Exception as error:  # Finding unexpected errors is the doctor's job.
        return Result(name, "failed", f"{type(error).__name__}: {first_line(error)}", remedy)


def _versions() -> str:
    versions = [f"python {platform.python_version()}"]
    for name in ("torch", "transformers", "accelerate", "wandb"):
        versions.append(f"{name} {importlib.metadata.version(name)}")
    return ", ".join(versions)


def _try_import(package: str, statement: str) -> Result:
    """Run an import in a subprocess, where even a crash does no harm."""
    name = f"import {package}"
    command = [sys.executable, "-c", statement]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=_IMPORT_SECONDS)
    except subprocess.TimeoutExpired:
        return Result(name, "failed", "it took over 10 minutes", "Move the environment to a faster disk.")
    if process.returncode == 0:
        return Result(name, "ok", "works")
    lines = process.stderr.strip().splitlines() or [f"the process died with status {process.returncode}"]
    for line in lines:
        if re.search(_LIBRARY_MISMATCH, line):
            return Result(name, "failed", line.strip(), _MISMATCH_REMEDY)
    return Result(name, "failed", lines[-1].strip(), _INSTALL_REMEDY)


def check_installation() -> list[Result]:
    """Check that the packages are installed, and that they can be imported."""
    results = [_try("versions", _versions, "Run `make install`, or `pip install .` in the checkout.")]
    return results + [_try_import(package, statement) for package, statement in _IMPORTS.items()]


def _device(launch: Launch) -> "torch.device":
    from finetune.support.devices import pick_device

    return pick_device(launch.local_rank, launch.local_ranks, launch.launcher == "torchrun")


def _devices(launch: Launch) -> str:
    import torch

    from finetune.support.devices import device_name
    from finetune.support.host import gpus

    device = _device(launch)
    if device.type == "cpu":
        raise Concern("There is no GPU here, so training would run on the CPU.")
    cards = f"{torch.accelerator.device_count()} x {device_name(device)}"
    return f"{cards}; driver {gpus()['driver']}, torch built for CUDA {torch.version.cuda}"


def _exercise_ranks(world: "World") -> list[Result]:
    """Run the collectives and the training that all ranks take part in."""
    from finetune.cluster import diagnostics

    results = []
    for name in ("all-reduce", "all-to-all"):
        results.append(_try(name, partial(diagnostics.try_collective, world, name), _NETWORK_REMEDY))
    train = partial(diagnostics.try_training, world)
    results.append(_try("training", train, _TRAINING_REMEDY))
    if world.launch.local_ranks % 2 == 0 and diagnostics.has_fused_experts():
        results.append(_try("tensor and experts", partial(train, split=True), _TRAINING_REMEDY))
    return results


def _failures_of_other_ranks(world: "World", results: list[Result]) -> list[Result]:
    """Return the failures that other ranks have had, and that are not among this rank's `results`."""
    failures: list[Result] = []
    for rank, of_rank in enumerate(world.gather(results)):
        for result in of_rank:
            if result.status == "failed" and result not in results:
                failures.append(replace(result, name=f"{result.name} on rank {rank}"))
    return failures


def check_machine(launch: Launch) -> list[Result]:
    """Check this rank's device. Under a launcher, also check that the ranks can meet and train together."""
    from finetune.cluster import diagnostics
    from finetune.support.world import join, leave

    results = [
        _try("devices", lambda: _devices(launch), _DEVICE_REMEDY),
        _try("attention self-check", lambda: diagnostics.try_attention(_device(launch)), "Try another build of torch."),
    ]
    world: World | None = None

    def meet() -> str:
        nonlocal world
        world = join(launch, _MEETING_SECONDS, _MEETING_SECONDS)
        hosts = world.gather(socket.gethostname())
        return ", ".join(f"{host} ({hosts.count(host)} ranks)" for host in dict.fromkeys(hosts))

    if launch.launcher:
        results.append(_try("nodes", meet, _NETWORK_REMEDY))
    if world is not None:
        results += _exercise_ranks(world)
        results += _failures_of_other_ranks(world, results)
        leave()
    return results


def check_recipe(name: str | None, settings: dict[str, Any], launch: Launch) -> list[Result]:
    """Run the checks that training itself makes of a recipe, one at a time."""
    from finetune.cluster.diagnostics import try_kernels_of
    from finetune.config.files import load_recipe
    from finetune.run.checks import check_disk, check_settings, check_weights
    from finetune.run.inputs import own_folder
    from finetune.run.resolve import resolve
    from finetune.run.tracking import offline_reason

    try:
        recipe = load_recipe(name, **settings)
    except UserError as error:
        return [Result("recipe", "failed", str(error))]
    resolved: Run | None = None  # This is set once the check of the shards has resolved the run.

    def shards() -> str:
        nonlocal resolved
        ranks = max(launch.ranks, recipe.seq_parallel_size)
        own_folder(recipe)
        run = resolve(recipe, ranks, ranks)
        check_settings(run)
        resolved = run
        sizes = [f"{data.shards.location}: {len(data.shards):,} rows" for data in (*run.train, *run.validation)]
        return ", ".join(sizes) + "; they suit the model"

    def weights(run: "Run") -> str:
        check_weights(run)
        return f"{recipe.model_name_or_path}, {run.shape.parameters / 1e6:,.4g}M parameters"

    def kernels(run: "Run") -> str:
        return try_kernels_of(run, _device(launch))

    def login() -> str:
        if reason := offline_reason():
            raise Concern(f"The run would log offline, because {reason}.")
        return "logged in"

    results = [_try("shards", shards)]
    if resolved is not None:
        first_step = resolved.start.earlier.step if resolved.start.earlier else 0
        results.append(_try("model", partial(weights, resolved)))
        results.append(_try("its kernels", partial(kernels, resolved)))
        results.append(_try("tokenizer and disk", partial(check_disk, resolved, first_step)))
    if "wandb" in recipe.report_to:
        results.append(_try("wandb", login, "Run `wandb login`, or upload later with `wandb sync`."))
    return results
