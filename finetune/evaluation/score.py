"""Judged predictions -> an evaluation's figures, as a whole and broken down."""

from collections import Counter, defaultdict
from itertools import zip_longest
from statistics import fmean
from typing import Any

from finetune.evaluation.measures import (
    CALL_PARTS,
    LAST_TURNS,
    LOSS,
    PREFERENCES,
    SCORE,
    Line,
    LineMeasure,
    accuracy_per,
    record_of,
    stored,
)
from finetune.evaluation.outcomes import estimate
from finetune.evaluation.predict import FIRST_BIN
from finetune.evaluation.questions import Question
from finetune.support.errors import UserError

_MOST_CLASSES = 12  # with more kinds of answer than this, they are taken for free text
_LENGTHS = ("prompt_length", "length")  # names for the prompt's tokens, unless the records have such a field


def check_fields(questions: list[Question], group_by: str | None, by: list[str]) -> None:
    wanted = {name: "--by" for name in by if name not in _LENGTHS or any(name in x.fields for x in questions)}
    for question in questions:
        grouping = {group_by: "--group_by"} if group_by and question.reference is not None else {}
        for name, flag in (wanted | grouping).items():
            if name not in question.fields:
                known = ", ".join(question.fields) or "none"
                raise UserError(f"{question.place} has no field '{name}' for {flag}. Its short fields: {known}.")


def _accuracies(lines: list[Line], group_by: str | None) -> dict[str, Any]:
    """Classes and chance are for records of one answer."""
    groups = defaultdict(list)
    for line in lines:
        groups[line["fields"][group_by] if group_by else record_of(line)].append(line)
    whole = estimate(lines, accuracy_per(group_by or "example"))
    each = estimate(lines, accuracy_per("example"))
    assert whole and each and each.count
    expected, hits = Counter(x["expected"] for x in lines), Counter(x["expected"] for x in lines if x["correct"])
    has_classes = len(lines) == each.count and not any("calls" in line for line in lines)
    classes = (
        sorted(expected) if has_classes and 1 < len(expected) <= min(_MOST_CLASSES, max(2, len(lines) // 2)) else []
    )
    constant = Counter(g[0]["expected"] for g in groups.values() if len({line["expected"] for line in g}) == 1)
    turns = {
        "per turn": stored(estimate(lines, accuracy_per("turn"))),
        "of last turns": stored(estimate(lines, LAST_TURNS)),
    }
    calls = {part: stored(estimate(lines, measure)) for part, measure in CALL_PARTS.items()}
    return {
        "groups": len(groups),
        "accuracy": whole.value,
        "interval": whole.interval,
        "chance": fmean(len(classes) ** -len(group) for group in groups.values()) if classes else None,
        "best_constant": max(constant.values(), default=0) / len(groups),
        "answered": each.count,
        "example_accuracy": each.value,
        "example_interval": each.interval,
        "example_chance": 1 / len(classes) if classes else None,
        "answers": dict(Counter(x["answer"] for x in lines if x["answer"] is not None).most_common(_MOST_CLASSES)),
        "classes": {name: {"examples": expected[name], "accuracy": hits[name] / expected[name]} for name in classes},
        "turns": turns if len(lines) > each.count else None,
        "calls": calls if calls["parse"] else None,
        "score": stored(estimate(lines, SCORE)),
    }


def summarize(lines: list[Line], group_by: str | None) -> dict[str, Any]:
    answered = [line for line in lines if "answer" in line]
    loss = estimate(lines, LOSS)
    assert loss
    return {
        "examples": len(set(map(record_of, lines))),
        "loss": loss.value,
        "loss_interval": loss.interval,
        **(_accuracies(answered, group_by) if answered else {"accuracy": None}),
        "unparsable": sum(line["answer"] is None for line in answered),
        "cut_off": sum(line["cut_off"] for line in lines),
        "loss_by_position": _by_position(lines),
        "cut_context": _cut_context(lines),
        "pairs": preferences(lines),
    }


def _value(line: Line, name: str) -> Any:
    """A prompt's length is rounded up to a power of two."""
    return line["fields"].get(name, 1 << (line.get("prompt_tokens", 1) - 1).bit_length())


def _order(value: Any) -> tuple[float, str]:
    try:
        return float(value), ""
    except ValueError:
        return float("inf"), value


def breakdown(lines: list[Line], names: list[str], measures: list[LineMeasure]) -> list[dict[str, Any]]:
    """A row for each value of each field, and then for each combination of them all."""
    rows = []
    for keys in [*([name] for name in names), *([names] if len(names) > 1 else [])]:
        cells = defaultdict(list)
        for line in lines:
            cells[tuple(_value(line, key) for key in keys)].append(line)
        for values in sorted(cells, key=lambda values: list(map(_order, values))):
            found = {measure.name: stored(estimate(cells[values], measure)) for measure in measures}
            rows.append({"where": dict(zip(keys, values, strict=True)), **found})
    return rows


def _cut_context(lines: list[Line]) -> dict[str, Any] | None:
    """Of plain text: the mean loss of the same tokens with all of their context and with a cut one."""
    own = [line | line["cut_context"] for line in lines if "cut_context" in line]
    if not own:
        return None
    gains = [x | {"loss_sum": x["cut_loss_sum"] - x["full_loss_sum"], "target_tokens": x["tokens"]} for x in own]
    tokens = sum(line["tokens"] for line in own)
    losses = {f"{kind}_loss": sum(line[f"{kind}_loss_sum"] for line in own) / tokens for kind in ("full", "cut")}
    return {"tokens": tokens, **losses, "gain": stored(estimate(gains, LOSS))}


def _by_position(lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Of plain text: the mean loss of the tokens from `start` up to `end` in their documents."""
    sums, counts = (
        map(sum, zip_longest(*(line.get(key, ()) for line in lines), fillvalue=0))
        for key in ("loss_by_bin", "tokens_by_bin")
    )
    return [
        {"start": FIRST_BIN << n >> 1 if n else 0, "end": FIRST_BIN << n, "tokens": count, "loss": total / count}
        for n, (total, count) in enumerate(zip(sums, counts, strict=True))
        if count
    ]


def preferences(lines: list[Line], base: list[Line] | None = None) -> dict[str, Any] | None:
    """How often, and by how much, the chosen answer is the likelier. With `base`, more than it is there."""

    def pairs(own: list[Line]) -> list[Line]:
        return [line for line in own if "rejected_loss_sum" in line]

    lines = pairs(lines)
    if base:
        keys = "loss_sum", "rejected_loss_sum"
        lines = [x | {key: x[key] - y[key] for key in keys} for x, y in zip(lines, pairs(base), strict=True)]
    if not (found := estimate(lines, PREFERENCES)):
        return None
    margin = fmean(line["rejected_loss_sum"] - line["loss_sum"] for line in lines)
    return {"count": found.count, "accuracy": found.value, "interval": found.interval, "margin": margin}
