"""finetune doctor. Until the imports have passed in a subprocess, this file uses only the standard library."""

import importlib.metadata
import platform
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from finetune.commands.flags import Parser, print_json
from finetune.errors import RunError, UserError, first_line
from finetune.launch import Launch, detect_launch

_IMPORTS = {
    "torch": "import torch",
    "transformers": "from transformers import Trainer, LlamaForCausalLM",
    "long-finetune": "import finetune.recipe_files, finetune.data.pack, finetune.runs.snapshot, pynvml, wandb",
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


def _devices(launch: Launch) -> str:
    import torch

    from finetune.parallel.world import pick_device
    from finetune.runs.snapshot import gpus

    seen, device = gpus(), pick_device(launch)
    if device.type == "cpu" and seen["gpu"]:
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
        raise RunError(
            f"Driver {seen['driver']} (CUDA {seen['cuda']}) has a {seen['gpu']}, but torch, built for {build}, "
            "cannot use it."
        )
    if device.type == "cpu":
        raise Concern("There is no GPU here, so training would run on the CPU.")
    name = torch.get_device_module(device).get_device_properties(device).name
    count = torch.accelerator.device_count()
    return f"{count} x {name}; driver {seen['driver']}, torch built for CUDA {torch.version.cuda}"


def _machine_checks(launch: Launch) -> list[Result]:
    from finetune.parallel.world import join, leave, pick_device
    from finetune.training import trial

    results = [
        _try(
            "devices", lambda: _devices(launch), "Run this on a GPU node, with a build of torch that suits its driver."
        ),
        _try("attention self-check", lambda: trial.try_attention(pick_device(launch)), "Try another build of torch."),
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
            _try(name, partial(trial.try_collective, world, name), _NETWORK) for name in ("all-reduce", "all-to-all")
        ]
        remedy = "Mend the checks above first. If they all passed, do not train: report this, with `--json`."
        results.append(_try("training", partial(trial.try_training, world), remedy))
        for rank, theirs in enumerate(world.gather(results)):
            bad = [r for r in theirs if r.status == "failed" and r not in results]
            results += [Result(f"{r.name} on rank {rank}", r.status, r.detail, r.remedy) for r in bad]
        leave()
    return results


def _recipe_checks(flags: list[str]) -> list[Result]:
    from finetune.console import size
    from finetune.data.mixture import open_dataset
    from finetune.layout import resolve_layout
    from finetune.model.spec import load_spec, source_folder
    from finetune.model.weights import SourceWeights, empty_model
    from finetune.recipe_files import recipe_from_flags
    from finetune.runs.checkpoints import list_checkpoints
    from finetune.runs.folder import RunFolder
    from finetune.storage import cache_root
    from finetune.training.job import checked_tokenizer, prepare
    from finetune.training.tracking import offline_reason

    try:
        recipe = recipe_from_flags(flags)
    except UserError as error:
        return [Result("recipe", "failed", str(error))]

    def model() -> str:
        spec = load_spec(recipe)
        SourceWeights(source_folder(recipe, weights=True)).check(empty_model(spec))
        return f"{recipe.model_name_or_path}, {spec.shape().parameters / 1e6:,.4g}M parameters"

    def shards() -> str:
        if not recipe.tokenized_mds_train:
            raise UserError("No data is set. Give --tokenized_mds_train.")
        entries = (*recipe.tokenized_mds_train, *recipe.tokenized_mds_validation)
        return ", ".join(f"{e}: {len(open_dataset(e, cache_root(recipe.cache_dir)).shards):,} rows" for e in entries)

    def together() -> str:
        ranks = max(detect_launch().ranks, recipe.seq_parallel_size)
        job, run = prepare(recipe, resolve_layout(recipe, ranks, ranks)), RunFolder(recipe.output_dir)
        checked_tokenizer(job)
        if not recipe.output_dir:
            raise UserError("No output_dir is set. Give --output_dir.")
        run.check_ours()
        place: Path = next(path for path in (run.path, *run.path.absolute().parents) if path.exists())
        needed, free = job.disk_bytes(present=len(list_checkpoints(run.path))), shutil.disk_usage(place).free
        if needed > free:
            raise UserError(
                f"The run needs {size(needed)}, and {place} has {size(free)}. Lower save_total_limit, or move "
                "output_dir."
            )
        return f"the shards suit the model; the run needs {size(needed)}, and {size(free)} is free"

    def login() -> str:
        if reason := offline_reason():
            raise Concern(f"The run would log offline, because {reason}.")
        return "logged in, and its server answers"

    results = [_try("model", model), _try("shards", shards)]
    if all(result.status == "ok" for result in results):
        results.append(_try("tokenizer and disk", together))
    if "wandb" in recipe.report_to:
        results.append(_try("wandb", login, "Run `wandb login`, or upload later with `wandb sync`."))
    return results


def main(argv: list[str]) -> int:
    parser = Parser("doctor", "Run it under your launcher to try the network. Takes --recipe and the flags of `train`.")
    parser.switch("--json", "print JSON")
    arguments, flags = parser.parse_some(argv)
    launch = detect_launch()
    results = [_try("versions", _versions, "Run `make install`, or `pip install .` in the checkout.")]
    results += [_import(name, statement) for name, statement in _IMPORTS.items()]
    if all(result.status == "ok" for result in results):
        results += _machine_checks(launch)
        results += _recipe_checks(flags) if flags and launch.rank == 0 else []
    elif launch.rank:  # there is no group through which to tell rank 0
        print(f"{socket.gethostname()}: {[r.detail for r in results if r.status == 'failed']}", file=sys.stderr)
    healthy = all(result.status != "failed" for result in results)
    if launch.rank == 0 and arguments.json:
        print_json({"ok": healthy, "checks": [asdict(result) for result in results]})
    elif launch.rank == 0:
        for result in results:
            text = "\n".join(filter(None, (result.detail, result.remedy and f"Fix: {result.remedy}")))
            print(f"{result.status:<8}{result.name:<22}" + text.replace("\n", "\n" + " " * 30))
    return int(not healthy and launch.rank == 0)  # a launcher would end rank 0 before it had printed
