"""The final model, as Hugging Face's sharded safetensors, written one tensor at a time."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from finetune import __version__
from finetune.errors import UserError
from finetune.model.weights import local
from finetune.parallel.world import World
from finetune.runs.checkpoints import ASSETS, Checkpoint
from finetune.storage import atomic_file, sync_folder, write_json, write_text
from finetune.training.tensor_files import load_tensors, write_safetensors

FILE_BYTES = 5 * 10**9


def _split(shapes: dict[str, list[int]], width: int, limit: int) -> dict[str, dict[str, list[int]]]:
    files: list[dict[str, list[int]]] = [{}]
    used = 0
    for name, shape in shapes.items():
        size = math.prod(shape) * width
        if used and used + size > limit:
            files.append({})
            used = 0
        files[-1][name] = shape
        used += size
    if len(files) == 1:
        return {"model.safetensors": files[0]}
    return {f"model-{number:05}-of-{len(files):05}.safetensors": file for number, file in enumerate(files, 1)}


def _model_card(about: dict[str, Any], dtype: str) -> str:
    facts = {**about["summary"], "steps done": about["step"], "weights stored as": dtype}
    # As an indented block, users' names and paths stay text.
    lines = "".join(f"    {key}: {json.dumps(value)}\n" for key, value in facts.items())
    return (
        "---\nlibrary_name: transformers\ntags: [long-finetune]\n---\n\n# Fine-tuned model\n\n"
        f"Trained with long-finetune {__version__}. The base model's licence applies.\n\n{lines}"
    )


def write_model(
    folder: Path,
    shapes: dict[str, list[int]],
    tensor: Callable[[str], torch.Tensor],
    dtype: str,
    assets: dict[str, bytes],
    about: dict[str, Any],
    limit: int = FILE_BYTES,
) -> None:
    """`config.json` comes last, so a folder that has one holds a whole model."""
    kind = getattr(torch, dtype)

    def rounded(name: str) -> torch.Tensor:
        result = tensor(name).to(kind)
        if kind == torch.float16 and not result.isfinite().all():
            raise UserError(f"{name} has values too large for float16. Export as bfloat16 or float32.")
        return result

    for stale in (folder / "config.json", *folder.glob("model*.safetensors*")):  # from an export that was cut short
        stale.unlink(missing_ok=True)
    files = _split(shapes, kind.itemsize, limit)
    for file, held in files.items():
        write_safetensors(folder / file, held, kind, rounded)
    if len(files) > 1:
        total = sum(map(math.prod, shapes.values())) * kind.itemsize
        weight_map = {name: file for file, held in files.items() for name in held}
        write_json(
            folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": weight_map}
        )
    for name in assets.keys() - {"config.json"}:
        with atomic_file(folder / name) as target:
            target.write(assets[name])
    write_text(folder / "README.md", _model_card(about, dtype))
    write_json(folder / "config.json", {**json.loads(assets["config.json"]), "dtype": dtype, "torch_dtype": dtype})
    sync_folder(folder)


def export_checkpoint(checkpoint: Checkpoint, folder: Path, dtype: str | None, limit: int = FILE_BYTES) -> None:
    """On one CPU process."""
    if problem := checkpoint.damage():
        raise UserError(f"{checkpoint.path} is damaged: {problem}. Use another checkpoint.")
    manifest = checkpoint.manifest
    weights = {
        name.removeprefix("weight/"): e["shape"]
        for name, e in manifest["tensors"].items()
        if name.startswith("weight/")
    }

    def read(name: str) -> torch.Tensor:
        whole = torch.empty(weights[name])
        load_tensors(checkpoint, {f"weight/{name}": whole})
        return whole

    names = [name for name in manifest["files"] if name.startswith(f"{ASSETS}/")]
    assets = {Path(name).name: (checkpoint.path / name).read_bytes() for name in names}
    write_model(folder, weights, read, dtype or manifest["export_dtype"], assets, manifest, limit)


def export_live(
    parameters: dict[str, torch.nn.Parameter],
    world: World,
    shards: int,
    folder: Path,
    assets: dict[str, bytes],
    about: dict[str, Any],
) -> None:
    """From the ranks' memory. Those that hold the first copy of the weights send each tensor to rank 0 as it asks."""
    group, kind = world.on_host(world.save_timeout, "export", shards), getattr(torch, about["export_dtype"])

    def gather(name: str) -> torch.Tensor:
        whole, mine = parameters[name], local(parameters[name])
        piece = torch.zeros(-(-len(whole) // shards), *whole.shape[1:], dtype=kind)
        piece[: len(mine)] = mine
        pieces = torch.empty(shards if world.rank == 0 else 0, *piece.shape, dtype=kind)
        dist.gather(piece, list(pieces) if world.rank == 0 else None, dst=0, group=group)
        return pieces.flatten(0, 1)[: len(whole)]

    if world.rank == 0:
        shapes = {name: list(parameter.shape) for name, parameter in parameters.items()}
        write_model(folder, shapes, gather, about["export_dtype"], assets, about)
    elif world.rank < shards:
        for name in parameters:
            gather(name)
    world.gather(None)


def surviving_update(
    parameters: dict[str, torch.nn.Parameter],
    source: Callable[[str, torch.Tensor], torch.Tensor],
    dtype: str,
    world: World,
) -> dict[str, float]:
    """How much of the training is left after rounding to `dtype`.

    `changed` is the share of trained weights that still differ from the source's. `along` is the length of the exported
    update along the true one, and `error` its distance from the true one, both as shares of the true one's length.
    """
    sums = torch.zeros(5, dtype=torch.float64)
    for name, parameter in parameters.items():
        trained, start = local(parameter).cpu().flatten(), source(name, parameter).float().flatten()
        true, kept = trained - start, trained.to(getattr(torch, dtype)).float() - start
        parts = true.count_nonzero(), kept.count_nonzero(), true.dot(true), kept.dot(true), (kept - true).square().sum()
        sums += torch.tensor([float(part) for part in parts], dtype=torch.float64)
    moved, changed, length, along, error = (
        torch.tensor(world.gather(sums.tolist()), dtype=torch.float64).sum(0).tolist()
    )
    return {"changed": changed / moved, "along": along / length, "error": math.sqrt(error / length)} if length else {}
