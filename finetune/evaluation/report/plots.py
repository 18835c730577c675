"""A report's plots, as inline SVG. Runs' names never enter one: the page's own text is their key."""

import io
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from finetune.evaluation.measures import Line
from finetune.evaluation.report.summary import RunSummary, differing

CURVES = {
    "loss": "Training loss",
    "eval_loss": "Validation loss",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens per second",
}
_POINTS = 400
_OF_THE_MAP = {"learning_rate", "global_batch_size", "per_device_train_batch_size", "gradient_accumulation_steps"}


def colour(number: int) -> str:
    return matplotlib.colors.to_hex(matplotlib.colormaps["tab20"](2 * number % 20 + number // 10 % 2))


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    with warnings.catch_warnings(), matplotlib.rc_context({"svg.fonttype": "none"}):
        warnings.simplefilter("ignore")
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def curves(runs: list[RunSummary], key: str) -> str | None:
    """Over epochs, so that different batches line up."""
    figure = Figure((5.6, 3.2), layout="constrained")
    axes = figure.subplots()
    for number, run in enumerate(runs):
        steps, values = run.curve(key)
        if steps:
            epochs = {line["step"]: line["epoch"] for line in run.lines}
            bins = np.array_split(np.array([[epochs[step] for step in steps], values]).T, min(len(steps), _POINTS))
            x, y = np.array([part.mean(0) for part in bins]).T
            axes.plot(
                x,
                y,
                color=colour(number),
                linewidth=1.3,
                marker="o" if len(x) < 15 else "",
                markersize=4,
                gid=f"run-{number}-{key}",
            )
    axes.set(title=CURVES.get(key, key.replace("$", r"\$")), xlabel="epoch")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return _svg(figure) if axes.lines else None


def _grid(cells: dict[tuple[Any, Any], float], label: Callable[[Any, Any], str], **colours: Any) -> tuple[Figure, Any]:
    across, up = (sorted(set(values)) for values in zip(*cells, strict=True))
    figure = Figure((5.6, 3.2), layout="constrained")
    axes = figure.subplots()
    mesh: Any = axes.pcolormesh([[cells.get((x, y), np.nan) for x in across] for y in up], **colours)
    for (x, y), value in cells.items():
        ink = "black" if mesh.cmap(mesh.norm(value))[1] > 0.6 else "white"
        axes.text(across.index(x) + 0.5, up.index(y) + 0.5, label(x, y), ha="center", va="center", color=ink)
    for set_ticks, values in ((axes.set_xticks, across), (axes.set_yticks, up)):
        set_ticks(np.arange(len(values)) + 0.5, [f"{x:,}" if isinstance(x, int) else f"{x:g}" for x in values])
    return figure, axes


def rate_by_batch(runs: list[RunSummary]) -> str | None:
    """Only where nothing else differs, or the map would credit these two with it."""
    runs = [run for run in runs if run.state == "finished" and run.eval_loss is not None]
    losses = {(run.settings["learning_rate"], run.settings["global_batch_size"]): run.eval_loss or 0 for run in runs}
    if not 2 <= len(losses) == len(runs) or set(differing(runs)) - _OF_THE_MAP or len({x.validation for x in runs}) > 1:
        return None
    figure, axes = _grid(losses, lambda *cell: f"{losses[cell]:.4f}", cmap="viridis_r")
    axes.set(title="Final validation loss", xlabel="learning rate", ylabel="rows per step")
    return _svg(figure)


def length_by_depth(lines: list[Line]) -> str | None:
    """For records with those two fields, such as probes."""
    right = defaultdict[tuple[Any, Any], list[bool]](list)
    for line in lines:
        cell = tuple(line.get("fields", {}).get(name) for name in ("length", "depth"))
        if "correct" not in line or not all(isinstance(x, int | float) for x in cell):
            return None
        right[cell[0], cell[1]].append(line["correct"])
    if not right or max(len(set(values)) for values in zip(*right, strict=True)) > 12:
        return None
    shares = {cell: sum(each) / len(each) for cell, each in right.items()}
    figure, axes = _grid(shares, lambda *x: f"{sum(right[x])}/{len(right[x])}", cmap="viridis", vmin=0, vmax=1)
    axes.set(xlabel="length", ylabel="depth")
    axes.invert_yaxis()
    return _svg(figure)
