"""A sweep file -> its points, and what state each point is in."""

import itertools
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.cluster.jobs import live_job
from finetune.config.files import SHIPPED, find_file, known_key, load_recipe, read_yaml
from finetune.config.recipe import Recipe
from finetune.config.spellings import Spellings
from finetune.run.diagnosis import LOST_RANK, diagnose
from finetune.run.folder import RunFolder
from finetune.support.errors import UserError, nearest
from finetune.support.files import digest
from finetune.support.limits import SWEEP_POINTS

_KEYS = ("recipe", "output_dir", "overrides", "grid", "budget")
_SHORT = {
    "learning_rate": "lr",
    "global_batch_size": "batch",
    "prefix_group_size": "group",
    "model_name_or_path": "model",
}


@dataclass(frozen=True)
class Sweep:
    folder: Path
    points: list[Recipe]
    budget: tuple[str, float] | None  # "tokens" or "flops", and how many for each point


def _label(key: str, value: Any) -> str:
    """Readable, safe as a folder's name, and different for different values."""
    text = str(value[0] if isinstance(value, list) and len(value) == 1 else value)
    safe = re.sub(r"[^A-Za-z0-9.+-]+", "-", text.rstrip("/").rpartition("/")[2]).strip("-")[:40]
    return f"{_SHORT.get(key, key)}-{safe}" + (f"-{digest(value)[:6]}" if safe != text else "")


def _mapping(path: Path, spec: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(spec.get(name) or {}, dict):
        raise UserError(f"{path}: '{name}' should hold indented `key: value` lines.")
    return {str(key): value for key, value in (spec.get(name) or {}).items()}


def _budget(path: Path, given: dict[str, Any]) -> tuple[str, float] | None:
    for kind, amount in given.items():
        if len(given) > 1 or kind not in ("tokens", "flops") or type(amount) not in (int, float) or amount <= 0:
            raise UserError(f"{path}: write the budget as `budget: {{tokens: 1e9}}` or `budget: {{flops: 1e19}}`.")
        return kind, float(amount)
    return None


def load_sweep(name: str, flags: dict[str, Any]) -> Sweep:
    """`flags` go on top of the file's overrides. Their `output_dir` moves the whole sweep."""
    if not Path(name).exists() and (SHIPPED / name).is_file() and not (SHIPPED / "sweeps" / name).exists():
        raise UserError(f"{name} is a recipe. Give a sweep file that has `recipe: {name}`, an output_dir and a grid.")
    path = find_file(name, SHIPPED / "sweeps")
    spec = read_yaml(path)
    if "grid" not in spec and (SHIPPED / "sweeps" / name).is_file():  # the user's recipe of the same name
        spec = read_yaml(path := SHIPPED / "sweeps" / name)
    for key in spec:
        if key not in _KEYS:
            raise UserError(f"{path} has the key '{key}'.{nearest(key, _KEYS)} A sweep has: {', '.join(_KEYS)}.")
    fixed, grid = ({known_key(k): v for k, v in _mapping(path, spec, part).items()} for part in ("overrides", "grid"))
    fixed |= flags
    folder, budget = fixed.pop("output_dir", spec.get("output_dir")), _budget(path, _mapping(path, spec, "budget"))
    if not folder or not grid:
        raise UserError(f"{path} needs an output_dir, and a grid such as `grid: {{learning_rate: [1e-6, 3e-6]}}`.")
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise UserError(f"{path}: the grid's '{key}' should be a list of values, such as [1, 2].")
        if key in fixed or key == "output_dir" or (budget and key in ("max_steps", "num_train_epochs")):
            raise UserError(
                f"{path}: '{key}' is in the grid, and is also set by an override or by the sweep. Keep one."
            )
    if (count := math.prod(map(len, grid.values()))) > SWEEP_POINTS:
        raise UserError(
            f"{path}: the grid has {count:,} points, and the limit is {SWEEP_POINTS:,}. Remove some values."
        )
    base = spec.get("recipe") and str(spec["recipe"])
    if (
        base
        and (beside := path.parent / base).is_file()
        and beside.resolve() != path.resolve()
        and SHIPPED not in path.parents
    ):
        base = beside
    elif base and Path(base).resolve() == path.resolve():
        base = SHIPPED / path.name
    root, points = Path(str(folder)).expanduser(), {}
    for values in itertools.product(*grid.values()):
        settings = fixed | dict(zip(grid, values, strict=True))
        recipe = load_recipe(base, **settings)
        read = recipe.model_dump() | Spellings(**settings).model_dump()
        read["per_device_train_batch_size"] = settings.get("per_device_train_batch_size")  # before it is multiplied
        point = "_".join(_label(key, read[key]) for key in sorted(grid))
        if point in points:
            raise UserError(f"{path}: the grid gives {point} twice. Remove the repeated value.")
        own = {
            "output_dir": str(root / point),
            "run_name": point,
            "wandb_group": recipe.wandb_group or root.absolute().name,
        }
        points[point] = recipe.model_copy(update=own)
    return Sweep(root, list(points.values()), budget)


def point_state(run: RunFolder) -> str:
    """finished, live, failed, broken (to be resumed) or new."""
    state = run.state()
    if state == "finished":
        return state
    if state == "running" or live_job(run):
        return "live"
    if state == "failed" and diagnose(run).title != LOST_RANK.title:
        return state
    return "broken" if state or run.job.exists() else "new"
