"""The tables and the plot of `quality_study.py`. Every interval is a 95% bootstrap over the test stories.

A point is one model: its trial, its seconds and steps of training, and `lines` with each test question's figures.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from finetune.evaluation.measures import F1, LOSS, LineMeasure
from finetune.evaluation.outcomes import compare, estimate, outcomes

Point = dict[str, Any]
_TRAINERS = {"ours": "long-finetune", "trl": "TRL"}
_HEAD = "| Model | Trial | Time | Training | Loss | Difference | F1 | Difference |\n" + "| --- " * 8 + "|"
_METHODS = {
    "all": "All weights",
    "lora": "LoRA",
    "top": "LoRA on the top quarter",
    "alora": "Activated LoRA",
    "evidence": "LoRA, taught from the evidence",
}


def _value(point: Point, measure: LineMeasure) -> float:
    result = estimate(point["lines"], measure)
    assert result
    return result.value


def loss_of(point: Point) -> float:
    return _value(point, LOSS)


def _with_interval(point: Point, measure: LineMeasure) -> str:
    result = estimate(point["lines"], measure)
    if not result or not result.interval:
        return ""
    return "{:.2f} ({:.2f} to {:.2f})".format(result.value, *result.interval)


def _difference(point: Point, other: Point, measure: LineMeasure) -> str:
    """Return a point's figure less another's. The interval pairs the two models story by story."""
    found = compare(outcomes(point["lines"], measure), outcomes(other["lines"], measure))
    if not found or point["lines"] == other["lines"]:
        return ""
    return "{:+.3f} ({:+.3f} to {:+.3f})".format(found.value, *found.interval)


def _row(label: str, point: Point, other: Point, questions: int) -> str:
    examples = round(point.get("epoch", 0) * questions)
    cells = [label, point["trial"], f"{point['seconds']:.0f} s", f"{point['steps']} steps, {examples} examples"]
    for measure in (LOSS, F1):
        cells += [_with_interval(point, measure), _difference(point, other, measure)]
    return f"| {' | '.join(cells)} |"


def _time_to_reach(curve: list[Point], loss: float) -> str:
    """Say when a snapshot first had a loss. The true time lies between that snapshot and the one before."""
    reached = [point["seconds"] for point in curve if loss_of(point) <= loss]
    return f"by {reached[0]:.0f} s" if reached else "never"


def _tried(parts: Iterable[dict[str, Any]]) -> list[str]:
    losses = [f"  {loss:.3f}  {trial}" for part in parts for trial, loss in part.get("tried", {}).items()]
    return ["", "Losses on the tuning stories:", *losses]


def _beside_trl(part: dict[str, Any], questions: int) -> list[str]:
    lines = ["Differences are from TRL's final model of that seed.", _HEAD]
    reached = []
    for seed, (ours, theirs) in enumerate(zip(part["ours"]["curves"], part["trl"]["curves"], strict=True)):
        for name, curve in zip(_TRAINERS.values(), (ours, theirs), strict=True):
            lines += [_row(f"{name}, seed {seed}", point, theirs[-1], questions) for point in curve]
        reached.append(f"With seed {seed}, we reach TRL's final loss {_time_to_reach(ours, loss_of(theirs[-1]))}.")
    tuned = part["ours"]["curves"][0][-1]
    lines += ["", *reached, "", "Differences are from our final model of seed 0.", _HEAD]
    lines += [_row(name, part[name], tuned, questions) for name in ("base", "base, wrong story", "wrong story")]
    return lines + _tried([part["ours"], part["trl"]])


def _by_group(part: dict[str, Any], questions: int) -> list[str]:
    rows = [_row(name, point, part[f"{name.rpartition(' ')[0]} 1"], questions) for name, point in sorted(part.items())]
    return ["Differences are from groups of 1. A group of 0 is a whole story.", _HEAD, *rows]


def _by_method(part: dict[str, Any], questions: int) -> list[str]:
    rows = [_row(name, part[method], part["lora"], questions) for method, name in _METHODS.items()]
    return ["Differences are from the LoRA.", _HEAD, *rows, *_tried(part.values())]


def tables(summary: dict[str, Any]) -> str:
    lines = [summary["hardware"], str(summary["sizes"])]
    for name, describe in (("beside_trl", _beside_trl), ("by_group", _by_group), ("by_method", _by_method)):
        if name in summary:
            lines += ["", *describe(summary[name], summary["sizes"]["train"]["questions"])]
    return "\n".join(lines)


def plot(summary: dict[str, Any], path: Path) -> None:
    main = summary["beside_trl"]
    figure = Figure((9, 3.4), layout="constrained")
    for axes, measure, title in zip(figure.subplots(1, 2), (LOSS, F1), ("Held-out loss", "Token F1"), strict=True):
        base = _value(main["base"], measure)
        axes.axhline(base, color="grey", linestyle=":", label="base model")
        for colour, (trainer, name) in zip(("C0", "C1"), _TRAINERS.items(), strict=True):
            for seed, curve in enumerate(main[trainer]["curves"]):
                judged = [point for point in curve if measure.of_line(point["lines"][0])]
                points = np.array([(0, base), *((point["seconds"], _value(point, measure)) for point in judged)])
                axes.plot(*points.T, "o-", color=colour, markersize=3, label=None if seed else name)
        axes.set(title=title, xlabel="seconds of training")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[1].legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=110)
