"""This module renders a report as one HTML page. The plots are inline SVG, so the page runs and fetches nothing."""

import json
from pathlib import Path
from typing import Any

import jinja2

from finetune.evaluation.report.evaluations import MOST_LISTED
from finetune.evaluation.report.plots import CURVES, colour, curves, length_by_depth, rate_by_batch
from finetune.evaluation.report.ranking import LAST, Ranking
from finetune.evaluation.report.summary import differing

# The page shows these keys of each run's metadata.
_HOST_KEYS = (
    "host", "os", "cpu_count_logical", "memory", "gpu", "gpu_count", "driver", "nccl", "kernel", "layout", "git",
    "packages", "scheduler", "startedAt",
)  # fmt: skip


def _plain(value: Any) -> str:
    """Return a setting or a value of the metadata as the text of a cell."""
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
    templates.filters |= {"plain": _plain, "grid": length_by_depth}
    template = templates.from_string(Path(__file__).with_name("page.html.jinja").read_text())
    plots = [rate_by_batch(runs), *(curves(runs, key) for key in dict.fromkeys([*CURVES, *ranking.objective_metrics]))]
    return template.render(
        runs=runs,
        cells=ranking.cells(),
        measure="validation loss" if ranking.by == LAST else ranking.by.name,
        note=ranking.note,
        most_listed=MOST_LISTED,
        verdicts=ranking.verdicts(),
        contests=ranking.contests,
        colours=[colour(number) for number in range(len(runs))],
        plots=[plot for plot in plots if plot],
        differing=differing(runs),
        host_keys=_HOST_KEYS,
    )
