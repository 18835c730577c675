"""The doctor's checks. Until the imports have passed in a subprocess, this file uses only the standard library."""

import importlib.metadata
import platform
import re
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from finetune.support.errors import RunError, UserError, first_line
from finetune.support.launch import Launch

_IMPORTS = {
    "torch": "import torch",
    "transformers": "from transformers import Trainer, LlamaForCausalLM",
    "long-finetune": "import finetune.config.files, finetune.data.pack, finetune.run.snapshot, pynvml, wandb",
}
_NETWORK = "Check that the nodes reach each other; set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME, and NCCL_DEBUG=INFO."


@dataclass(frozen=True)
class Result:
    name: str
    status: str  # ok, warning or failed
    detail: str
    remedy: str = ""


class Concern(Exception):
    """Worth knowing, but a run can start."""


def _try(name: str, check: Callable[[], str], remedy: str = "") -> Result:
    try:
        return Result(name, "ok", check())
    except Concern as concern:
        return Result(name, "warning", str(concern), remedy)
    except (UserError, RunError) as error:
        return Result(name, "failed", str(error), remedy)
    except Exception as error:  # finding these is the point
        return Result(name, "failed", f"{type(error).__name__}: {first_line(error)}", remedy)


def _versions() -> str:
    found = [f"python {platform.python_version()}"]
    for name in ("torch", "transformers", "accelerate", "wandb"):
        found.append(f"{name} {importlib.metadata.version(name)}")
    return ", ".join(found)


def _import(name: str, statement: str) -> Result:
    try:
        done = subprocess.run([sys.executable, "-c", statement], capture_output=True, text=True, timeout=600)
    except subprocess.TimeoutExpired:
        return Result(f"import {name}", "failed", "it took over 10 minutes", "Move the environment to a faster disk.")
    if not done.returncode:
        return Result(f"import {name}", "ok", "works")
    lines = done.stderr.strip().splitlines() or [f"the process died with status {done.returncode}"]
    mismatch = next(
        (x for x in lines if re.search(r"undefined symbol|GLIBC|cannot open shared object|::nms does not", x)), None
    )
    remedy = "Install again into a new environment: `make install`, or conda with env.yaml."
    if mismatch:
        remedy = (
            "A compiled library does not match the one it was built against: a loaded module (CUDA, NCCL, MPI) shadows "
            "torch's own, or an extension was built for another torch. Try `module purge` and `unset LD_LIBRARY_PATH`, "
            "or rebuild the extension (flash-attn, torchvision) against this torch."
        )
    return Result(f"import {name}", "failed", (mismatch or lines[-1]).strip(), remedy)


def check_installation() -> list[Result]:
    results = [_try("versions", _versions, "Run `make install`, or `pip install .` in the checkout.")]
    return results + [_import(name, statement) for name, statement in _IMPORTS.items()]


def _device(launch: Launch) -> Any:
    from finetune.support.devices import pick_device

    return pick_device(launch.local_rank, launch.local_ranks, launch.launcher == "torchrun")


def _devices(launch: Launch) -> str:
    import torch

    from finetune.support.devices import device_name
    from finetune.support.host import gpus

    if (device := _device(launch)).type == "cpu":
        raise Concern("There is no GPU here, so training would run on the CPU.")
    cards = f"{torch.accelerator.device_count()} x {device_name(device)}"
    return f"{cards}; driver {gpus()['driver']}, torch built for CUDA {torch.version.cuda}"


def check_machine(launch: Launch) -> list[Result]:
    from finetune.cluster import diagnostics
    from finetune.support.world import join, leave

    results = [
        _try(
            "devices", lambda: _devices(launch), "Run this on a GPU node, with a build of torch that suits its driver."
        ),
        _try("attention self-check", lambda: diagnostics.try_attention(_device(launch)), "Try another build of torch."),
    ]
    worlds: list[Any] = []

    def meet() -> str:
        worlds.append(join(launch, 300, 300))
        names = worlds[0].gather(socket.gethostname())
        return ", ".join(f"{name} ({names.count(name)} ranks)" for name in dict.fromkeys(names))

    if launch.launcher:
        results.append(_try("nodes", meet, _NETWORK))
    for world in worlds:
        results += [
            _try(name, partial(diagnostics.try_collective, world, name), _NETWORK)
            for name in ("all-reduce", "all-to-all")
        ]
        remedy = "Mend the checks above first. If they all passed, do not train: report this, with `--json`."
        results.append(_try("training", partial(diagnostics.try_training, world), remedy))
        if world.launch.local_ranks % 2 == 0 and diagnostics.has_fused_experts():
            results.append(_try("tensor and experts", partial(diagnostics.try_training, world, split=True), remedy))
        for rank, theirs in enumerate(world.gather(results)):
            bad = [r for r in theirs if r.status == "failed" and r not in results]
            results += [Result(f"{r.name} on rank {rank}", r.status, r.detail, r.remedy) for r in bad]
        leave()
    return results


def check_recipe(name: str | None, settings: dict[str, Any], launch: Launch) -> list[Result]:
    """Run training's own checks, one at a time."""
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
    passed: list[Any] = []

    def data() -> str:
        ranks = max(launch.ranks, recipe.seq_parallel_size)
        own_folder(recipe)
        run = resolve(recipe, ranks, ranks)
        check_settings(run)
        passed.append(run)
        datasets = (*run.train, *run.validation)
        return ", ".join(f"{d.shards.location}: {len(d.shards):,} rows" for d in datasets) + "; they suit the model"

    def weights() -> str:
        check_weights(passed[0])
        return f"{recipe.model_name_or_path}, {passed[0].shape.parameters / 1e6:,.4g}M parameters"

    def kernels() -> str:
        return try_kernels_of(passed[0], _device(launch))

    def login() -> str:
        if reason := offline_reason():
            raise Concern(f"The run would log offline, because {reason}.")
        return "logged in"

    results = [_try("shards", data)]
    for run in passed:
        disk = partial(check_disk, run, run.start.earlier.step if run.start.earlier else 0)
        results += [_try("model", weights), _try("its kernels", kernels), _try("tokenizer and disk", disk)]
    if "wandb" in recipe.report_to:
        results.append(_try("wandb", login, "Run `wandb login`, or upload later with `wandb sync`."))
    return results
