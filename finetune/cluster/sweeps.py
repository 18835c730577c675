"""This module reads a sweep file into its points, and says what state each point is in.

A sweep file names a recipe, overrides for that recipe, and a grid of values. Each combination of the grid's values is
a *point*: one run, in a folder with a name such as `batch-8_lr-1e-06`.
"""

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
_SHORT_NAMES = {
    "learning_rate": "lr",
    "global_batch_size": "batch",
    "prefix_group_size": "group",
    "model_name_or_path": "model",
}
_LONGEST_LABEL = 40  # A point's name keeps this many characters of each value.

Budget = tuple[str, float]  # A budget is "tokens" or "flops", and how many of those each point gets.


@dataclass(frozen=True)
class Sweep:
    folder: Path
    points: list[Recipe]
    budget: Budget | None


def _label(key: str, value: Any) -> str:
    """Return one setting's part of a point's name. It is safe in a folder's name, and differs for different values."""
    is_single = isinstance(value, list) and len(value) == 1
    text = str(value[0] if is_single else value)
    last_part = text.rstrip("/").rpartition("/")[2]
    safe = re.sub(r"[^A-Za-z0-9.+-]+", "-", last_part).strip("-")[:_LONGEST_LABEL]
    label = f"{_SHORT_NAMES.get(key, key)}-{safe}"
    if safe != text:
        label += f"-{digest(value)[:6]}"
    return label


def _read_sweep_file(name: str) -> tuple[Path, dict[str, Any]]:
    """Find the user's sweep file or a shipped one, and return its path and its content."""
    shipped = SHIPPED / "sweeps" / name
    if not Path(name).exists() and (SHIPPED / name).is_file() and not shipped.exists():
        raise UserError(f"{name} is a recipe. Give a sweep file that has `recipe: {name}`, an output_dir and a grid.")
    path = find_file(name, SHIPPED / "sweeps")
    content = read_yaml(path)
    if "grid" not in content and shipped.is_file():  # The file was the user's recipe of the same name.
        path = shipped
        content = read_yaml(path)
    for key in content:
        if key not in _KEYS:
            raise UserError(f"{path} has the key '{key}'.{nearest(key, _KEYS)} A sweep has: {', '.join(_KEYS)}.")
    return path, content


def _section(path: Path, content: dict[str, Any], name: str) -> dict[str, Any]:
    section = content.get(name) or {}
    if not isinstance(section, dict):
        raise UserError(f"{path}: '{name}' should hold indented `key: value` lines.")
    return {str(key): value for key, value in section.items()}


def _settings_section(path: Path, content: dict[str, Any], name: str) -> dict[str, Any]:
    """Return a section whose keys must be keys of a recipe."""
    return {known_key(key): value for key, value in _section(path, content, name).items()}


def _budget(path: Path, section: dict[str, Any]) -> Budget | None:
    if not section:
        return None
    kind, amount = next(iter(section.items()))
    if len(section) > 1 or kind not in ("tokens", "flops") or type(amount) not in (int, float) or amount <= 0:
        raise UserError(f"{path}: write the budget as `budget: {{tokens: 1e9}}` or `budget: {{flops: 1e19}}`.")
    return kind, float(amount)


def _check_grid(path: Path, grid: dict[str, Any], fixed: dict[str, Any], budget: Budget | None) -> None:
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise UserError(f"{path}: the grid's '{key}' should be a list of values, such as [1, 2].")
        is_set_by_budget = budget and key in ("max_steps", "num_train_epochs")
        if key in fixed or key == "output_dir" or is_set_by_budget:
            raise UserError(
                f"{path}: '{key}' is in the grid, and is also set by an override or by the sweep. Keep one."
            )
    count = math.prod(map(len, grid.values()))
    if count > SWEEP_POINTS:
        raise UserError(
            f"{path}: the grid has {count:,} points, and the limit is {SWEEP_POINTS:,}. Remove some values."
        )


def _base_recipe(path: Path, content: dict[str, Any]) -> Any:
    """Return the name or path of the recipe that the sweep file at `path` starts from, if it names one.

    A file beside the user's sweep file comes first. A sweep that names itself means the shipped recipe of that name.
    """
    given = content.get("recipe")
    if not given:
        return given
    name = str(given)
    beside = path.parent / name
    if beside.is_file() and beside.resolve() != path.resolve() and SHIPPED not in path.parents:
        return beside
    if Path(name).resolve() == path.resolve():
        return SHIPPED / path.name
    return name


def _point_name(recipe: Recipe, settings: dict[str, Any], grid: dict[str, Any]) -> str:
    """Name a point by its values of the grid's keys, as the recipe has parsed them."""
    parsed = recipe.model_dump() | Spellings(**settings).model_dump()
    # The name shows the batch size per device as it was given, before it is multiplied.
    parsed["per_device_train_batch_size"] = settings.get("per_device_train_batch_size")
    return "_".join(_label(key, parsed[key]) for key in sorted(grid))


def load_sweep(name: str, flags: dict[str, Any]) -> Sweep:
    """Read a sweep file. `flags` go on top of the file's overrides, and their `output_dir` moves the whole sweep."""
    path, content = _read_sweep_file(name)
    fixed = _settings_section(path, content, "overrides") | flags
    grid = _settings_section(path, content, "grid")
    output_dir = fixed.pop("output_dir", content.get("output_dir"))
    budget = _budget(path, _section(path, content, "budget"))
    if not output_dir or not grid:
        raise UserError(f"{path} needs an output_dir, and a grid such as `grid: {{learning_rate: [1e-6, 3e-6]}}`.")
    _check_grid(path, grid, fixed, budget)

    base = _base_recipe(path, content)
    folder = Path(str(output_dir)).expanduser()
    points = {}
    for values in itertools.product(*grid.values()):
        settings = fixed | dict(zip(grid, values, strict=True))
        recipe = load_recipe(base, **settings)
        point = _point_name(recipe, settings, grid)
        if point in points:
            raise UserError(f"{path}: the grid gives {point} twice. Remove the repeated value.")
        names = {
            "output_dir": str(folder / point),
            "run_name": point,
            "wandb_group": recipe.wandb_group or folder.absolute().name,
        }
        points[point] = recipe.model_copy(update=names)
    return Sweep(folder, list(points.values()), budget)


def point_state(run: RunFolder) -> str:
    """Return "finished", "live", "failed", "broken" or "new". A broken point was interrupted, and is to be resumed."""
    state = run.state()
    if state == "finished":
        return state
    if state == "running" or live_job(run):
        return "live"
    if state == "failed" and diagnose(run).title != LOST_RANK.title:
        return state
    return "broken" if state or run.job.exists() else "new"
