"""This module draws a report's plots as inline SVG. No plot holds a run's name: the page's text is the legend."""

import io
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from finetune.evaluation.journal import Line
from finetune.evaluation.report.summary import RunSummary, differing

CURVES = {
    "reward": "Reward",
    "eval_reward": "Held-out reward",
    "loss": "Training loss",
    "eval_loss": "Validation loss",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens per second",
}
_FIGURE_INCHES = (5.6, 3.2)
_MOST_POINTS = 400  # A longer curve is averaged down to this many points.
_MOST_DOTS = 14  # A curve of at most this many points shows each as a dot.
_MOST_TICKS = 12  # A map of right answers has at most this many lengths, and this many depths.
_LIGHT_GREEN = 0.6  # A cell with more green than this is light enough for black text.
# These settings may differ among the runs in a map of learning rate by batch size.
_MAPPED_SETTINGS = {"learning_rate", "global_batch_size", "per_device_train_batch_size", "gradient_accumulation_steps"}


def colour(number: int) -> str:
    """Return a run's colour. The palette pairs dark with light colours, and the ten dark ones are used first."""
    hue = number % 10
    shade = number // 10 % 2
    return matplotlib.colors.to_hex(matplotlib.colormaps["tab20"](2 * hue + shade))


def _svg(figure: Figure) -> str:
    """Return a figure as an `<svg>` element, without the XML header."""
    buffer = io.StringIO()
    with warnings.catch_warnings(), matplotlib.rc_context({"svg.fonttype": "none"}):
        warnings.simplefilter("ignore")
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    text = buffer.getvalue()
    return text[text.index("<svg") :]


def curves(runs: list[RunSummary], key: str) -> str | None:
    """Plot one metric of all runs. The axis counts epochs, so that runs with different batch sizes line up."""
    figure = Figure(_FIGURE_INCHES, layout="constrained")
    axes = figure.subplots()
    for number, run in enumerate(runs):
        steps, values = run.curve(key)
        if not steps:
            continue
        epoch_of_step = {line["step"]: line["epoch"] for line in run.lines}
        epochs = [epoch_of_step[step] for step in steps]
        points = np.array([epochs, values]).T  # The shape is [steps, 2].
        bins = np.array_split(points, min(len(steps), _MOST_POINTS))
        x, y = np.array([in_bin.mean(0) for in_bin in bins]).T
        axes.plot(
            x,
            y,
            color=colour(number),
            linewidth=1.3,
            marker="o" if len(x) <= _MOST_DOTS else "",
            markersize=4,
            gid=f"run-{number}-{key}",  # The page's checkboxes hide a run's curves by this id.
        )
    axes.set(title=CURVES.get(key, key.replace("$", r"\$")), xlabel="epoch")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return _svg(figure) if axes.lines else None


def _tick_labels(values: list[Any]) -> list[str]:
    return [f"{value:,}" if isinstance(value, int) else f"{value:g}" for value in values]


def _heat_map(
    cells: dict[tuple[Any, Any], float], label: Callable[[Any, Any], str], **colours: Any
) -> tuple[Figure, Any]:
    """Draw values that are keyed by (x, y), with the text `label(x, y)` in each cell. Return the figure and axes."""
    xs = sorted({x for x, _ in cells})
    ys = sorted({y for _, y in cells})
    figure = Figure(_FIGURE_INCHES, layout="constrained")
    axes = figure.subplots()
    mesh: Any = axes.pcolormesh([[cells.get((x, y), np.nan) for x in xs] for y in ys], **colours)
    for (x, y), value in cells.items():
        green = mesh.cmap(mesh.norm(value))[1]
        ink = "black" if green > _LIGHT_GREEN else "white"
        axes.text(xs.index(x) + 0.5, ys.index(y) + 0.5, label(x, y), ha="center", va="center", color=ink)
    axes.set_xticks(np.arange(len(xs)) + 0.5, _tick_labels(xs))
    axes.set_yticks(np.arange(len(ys)) + 0.5, _tick_labels(ys))
    return figure, axes


def rate_by_batch(runs: list[RunSummary]) -> str | None:
    """Map the final validation loss by learning rate and batch size.

    Return None if anything else differs among the runs, since the map would credit these two settings with its effect.
    """
    runs = [run for run in runs if run.state == "finished" and run.eval_loss is not None]
    losses = {(run.settings["learning_rate"], run.settings["global_batch_size"]): run.eval_loss or 0 for run in runs}
    if len(runs) < 2 or len(losses) < len(runs):
        return None
    if set(differing(runs)) - _MAPPED_SETTINGS or len({run.validation for run in runs}) > 1:
        return None
    figure, axes = _heat_map(losses, lambda rate, batch: f"{losses[rate, batch]:.4f}", cmap="viridis_r")
    axes.set(title="Final validation loss", xlabel="learning rate", ylabel="rows per step")
    return _svg(figure)


def length_by_depth(lines: list[Line]) -> str | None:
    """Map the right answers by the fields `length` and `depth`, if all records have both, as probes do."""
    verdicts: dict[tuple[Any, Any], list[bool]] = defaultdict(list)
    for line in lines:
        fields = line.get("fields", {})
        cell = (fields.get("length"), fields.get("depth"))
        if "correct" not in line or not all(isinstance(value, int | float) for value in cell):
            return None
        verdicts[cell].append(line["correct"])
    lengths = {length for length, _ in verdicts}
    depths = {depth for _, depth in verdicts}
    if not verdicts or max(len(lengths), len(depths)) > _MOST_TICKS:
        return None

    def label(length: float, depth: float) -> str:
        in_cell = verdicts[length, depth]
        return f"{sum(in_cell)}/{len(in_cell)}"

    shares = {cell: sum(in_cell) / len(in_cell) for cell, in_cell in verdicts.items()}
    figure, axes = _heat_map(shares, label, cmap="viridis", vmin=0, vmax=1)
    axes.set(xlabel="length", ylabel="depth")
    axes.invert_yaxis()
    return _svg(figure)
