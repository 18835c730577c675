"""A report as one HTML page, with its plots inline as SVG: no script, and nothing to fetch."""

import io
import json
import warnings
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from finetune.runs.report.measures import MOST_WRONG
from finetune.runs.report.ranking import LAST, Ranking
from finetune.runs.report.summary import RunSummary, differing

CURVES = {
    "loss": "Training loss",
    "eval_loss": "Validation loss",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens per second",
}
_HOST = (
    "host", "os", "cpu_count_logical", "memory", "gpu", "gpu_count", "driver", "nccl", "kernel", "layout", "git",
    "packages", "scheduler", "startedAt",
)  # fmt: skip
_POINTS = 400


def _colour(number: int) -> str:
    return matplotlib.colors.to_hex(matplotlib.colormaps["tab20"](2 * number % 20 + number // 10 % 2))


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    with warnings.catch_warnings(), matplotlib.rc_context({"svg.fonttype": "none"}):
        warnings.simplefilter("ignore")
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def _curves(runs: list[RunSummary], key: str) -> str | None:
    """Over epochs, so that different batches line up. Runs' names never enter a plot: the table is its key."""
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
                color=_colour(number),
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


def _heat_map(runs: list[RunSummary]) -> str | None:
    best: dict[tuple[float, int], float] = {}
    for run in runs:
        if run.state == "finished" and (loss := run.eval_loss) is not None:
            cell = run.settings["learning_rate"], run.settings["global_batch_size"]
            best[cell] = min(loss, best.get(cell, loss))
    if len(best) < 2:
        return None
    rates, batches = (sorted(set(values)) for values in zip(*best, strict=True))
    figure = Figure((5.6, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.pcolormesh([[best.get((rate, batch), np.nan) for rate in rates] for batch in batches], cmap="viridis_r")
    for (rate, batch), loss in best.items():
        ink = "black" if loss < (min(best.values()) + max(best.values())) / 2 else "white"
        axes.text(
            rates.index(rate) + 0.5, batches.index(batch) + 0.5, f"{loss:.4f}", ha="center", va="center", color=ink
        )
    axes.set_xticks(np.arange(len(rates)) + 0.5, [f"{rate:g}" for rate in rates])
    axes.set_yticks(np.arange(len(batches)) + 0.5, [str(batch) for batch in batches])
    axes.set(title="Best final validation loss", xlabel="learning rate", ylabel="rows per step")
    return _svg(figure)


def _plain(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_plain(item)}" for key, item in value.items() if item is not None)
    if isinstance(value, float):
        return f"{value:.4g}"
    if value is None:
        return "-"
    return value if isinstance(value, str) else json.dumps(value)


def render_page(ranking: Ranking) -> str:
    runs = ranking.runs
    templates = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.filters["plain"] = _plain
    return templates.from_string(Path(__file__).with_name("page.html.jinja").read_text()).render(
        runs=runs,
        cells=ranking.cells(),
        measure="validation loss" if ranking.by == LAST else ranking.by,
        most_wrong=MOST_WRONG,
        colours=[_colour(number) for number in range(len(runs))],
        plots=[
            plot for plot in (_heat_map(runs), *(_curves(runs, key) for key in (*CURVES, *ranking.own_metrics))) if plot
        ],
        differing=differing(runs),
        host_keys=_HOST,
    )
