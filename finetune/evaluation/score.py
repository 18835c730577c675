"""This module sums judged predictions up into an evaluation's figures, as a whole and broken down by fields.

The functions take lines of `predictions.jsonl`, and return parts of `summary.json`.
"""

from collections import Counter, defaultdict
from itertools import zip_longest
from statistics import fmean
from typing import Any

from finetune.evaluation.journal import Line
from finetune.evaluation.measures import (
    CALL_PARTS,
    F1,
    LAST_TURNS,
    LOSS,
    PREFERENCES,
    SCORE,
    LineMeasure,
    accuracy_per,
    record_of,
    stored,
)
from finetune.evaluation.outcomes import estimate
from finetune.evaluation.predict import FIRST_BIN
from finetune.evaluation.questions import Question
from finetune.support.errors import UserError

_MOST_CLASSES = 12  # With more kinds of answer than this, the answers are taken for free text.
_LENGTH_NAMES = ("prompt_length", "length")  # These name the prompt's length, unless the records have such a field.


def check_fields(questions: list[Question], group_by: str | None, by: list[str]) -> None:
    """Refuse a record that lacks a field which `--by` or `--group_by` names."""
    flag_by_field = {}
    for name in by:
        if name not in _LENGTH_NAMES or any(name in question.fields for question in questions):
            flag_by_field[name] = "--by"
    for question in questions:
        grouping = {group_by: "--group_by"} if group_by and question.reference is not None else {}
        for name, flag in (flag_by_field | grouping).items():
            if name not in question.fields:
                known = ", ".join(question.fields) or "none"
                raise UserError(f"{question.place} has no field '{name}' for {flag}. Its short fields: {known}.")


def _classes(lines: list[Line], records: int) -> dict[str, dict[str, float]]:
    """Return the count and the accuracy of each expected answer, if the task is a choice among a few.

    Only records with one answer each, and no tool calls, have classes.
    """
    if len(lines) != records or any("calls" in line for line in lines):
        return {}
    expected = Counter(line["expected"] for line in lines)
    most_classes = min(_MOST_CLASSES, max(2, len(lines) // 2))
    if not 1 < len(expected) <= most_classes or len(expected) == len(lines):  # Answers that never repeat are free text.
        return {}
    hits = Counter(line["expected"] for line in lines if line["correct"])
    return {name: {"examples": expected[name], "accuracy": hits[name] / expected[name]} for name in sorted(expected)}


def _best_constant(groups: list[list[Line]]) -> float:
    """Return the highest share of groups that a model gets right by always giving the same answer."""
    uniform = [group for group in groups if len({line["expected"] for line in group}) == 1]
    wins = Counter(group[0]["expected"] for group in uniform)
    return max(wins.values(), default=0) / len(groups)


def _accuracies(lines: list[Line], group_by: str | None) -> dict[str, Any]:
    """Return the figures of the lines that have a reply."""
    lines_by_group = defaultdict(list)
    for line in lines:
        key = line["fields"][group_by] if group_by else record_of(line)
        lines_by_group[key].append(line)
    groups = list(lines_by_group.values())
    per_group = estimate(lines, accuracy_per(group_by or "example"))
    per_example = estimate(lines, accuracy_per("example"))
    assert per_group and per_example and per_example.count
    classes = _classes(lines, per_example.count)
    answers = Counter(line["answer"] for line in lines if line["answer"] is not None)
    turns = {
        "per turn": stored(estimate(lines, accuracy_per("turn"))),
        "of last turns": stored(estimate(lines, LAST_TURNS)),
    }
    calls = {part: stored(estimate(lines, measure)) for part, measure in CALL_PARTS.items()}
    return {
        "groups": len(groups),
        "accuracy": per_group.value,
        "interval": per_group.interval,
        "chance": fmean(len(classes) ** -len(group) for group in groups) if classes else None,
        "best_constant": _best_constant(groups),
        "answered": per_example.count,
        "example_accuracy": per_example.value,
        "example_interval": per_example.interval,
        "example_chance": 1 / len(classes) if classes else None,
        "answers": dict(answers.most_common(_MOST_CLASSES)),
        "classes": classes,
        "turns": turns if len(lines) > per_example.count else None,
        "calls": calls if calls["parse"] else None,
        "score": stored(estimate(lines, SCORE)),
        "f1": None if classes else stored(estimate(lines, F1)),
    }


def summarize(lines: list[Line], group_by: str | None) -> dict[str, Any]:
    """Return one model's figures over all of its judged predictions."""
    answered = [line for line in lines if "answer" in line]
    loss = estimate(lines, LOSS)
    accuracies = _accuracies(answered, group_by) if answered else {"accuracy": None}
    return {
        "examples": len(set(map(record_of, lines))),
        "loss": loss and loss.value,
        "loss_interval": loss and loss.interval,
        **accuracies,
        "unparsable": sum(line["answer"] is None for line in answered),
        "cut_off": sum(line["cut_off"] for line in lines),
        "loss_by_position": _by_position(lines),
        "cut_context": _cut_context(lines),
        "pairs": preferences(lines),
    }


def _field_value(line: Line, name: str) -> Any:
    """Return a field of the line's record, or else the prompt's length, rounded up to a power of two."""
    prompt_tokens = line.get("prompt_tokens", 1)
    rounded_length = 2 ** (prompt_tokens - 1).bit_length()
    return line["fields"].get(name, rounded_length)


def _sort_key(value: Any) -> tuple[float, str]:
    """Order numbers by size, and put all other texts after them."""
    try:
        return float(value), ""
    except (ValueError, OverflowError):
        return float("inf"), str(value)


def breakdown(lines: list[Line], names: list[str], measures: list[LineMeasure]) -> list[dict[str, Any]]:
    """Return the figures for each value of each named field, and then for each combination of all those fields."""
    field_sets = [[name] for name in names]
    if len(names) > 1:
        field_sets.append(names)
    entries = []
    for fields in field_sets:
        cells = defaultdict(list)
        for line in lines:
            cells[tuple(_field_value(line, name) for name in fields)].append(line)
        for values in sorted(cells, key=lambda values: list(map(_sort_key, values))):
            figures = {measure.name: stored(estimate(cells[values], measure)) for measure in measures}
            entries.append({"where": dict(zip(fields, values, strict=True)), **figures})
    return entries


def _cut_context(lines: list[Line]) -> dict[str, Any] | None:
    """For plain text, return the mean loss of the same tokens with their full context and with a cut one."""
    measured = [line | line["cut_context"] for line in lines if "cut_context" in line]
    if not measured:
        return None
    # Each difference poses as a loss, so that `estimate` gives the gain an interval.
    gains = [
        line | {"loss_sum": line["cut_loss_sum"] - line["full_loss_sum"], "target_tokens": line["tokens"]}
        for line in measured
    ]
    tokens = sum(line["tokens"] for line in measured)
    return {
        "tokens": tokens,
        "full_loss": sum(line["full_loss_sum"] for line in measured) / tokens,
        "cut_loss": sum(line["cut_loss_sum"] for line in measured) / tokens,
        "gain": stored(estimate(gains, LOSS)),
    }


def _bin_totals(lines: list[Line], key: str) -> list[float]:
    """Add up the lists that the lines hold under `key`, which may differ in length."""
    lists = [line.get(key, ()) for line in lines]
    return [sum(in_bin) for in_bin in zip_longest(*lists, fillvalue=0)]


def _by_position(lines: list[Line]) -> list[dict[str, Any]]:
    """For plain text, return the mean loss of the tokens from each `start` up to its `end` in their documents."""
    loss_sums = _bin_totals(lines, "loss_by_bin")
    token_counts = _bin_totals(lines, "tokens_by_bin")
    spans = []
    for number, (loss_sum, tokens) in enumerate(zip(loss_sums, token_counts, strict=True)):
        if tokens:
            end = FIRST_BIN * 2**number
            start = end // 2 if number else 0
            spans.append({"start": start, "end": end, "tokens": tokens, "loss": loss_sum / tokens})
    return spans


def _pairs(lines: list[Line]) -> list[Line]:
    return [line for line in lines if "rejected_loss_sum" in line]


def _relative_to(line: Line, base_line: Line) -> Line:
    return line | {key: line[key] - base_line[key] for key in ("loss_sum", "rejected_loss_sum")}


def preferences(lines: list[Line], base: list[Line] | None = None) -> dict[str, Any] | None:
    """Return how often, and by how much, the chosen answer of a pair is likelier than the rejected one.

    Given the base model's lines, return how often the chosen answer has gained more against that model.
    """
    pairs = _pairs(lines)
    if base:
        pairs = [_relative_to(line, base_line) for line, base_line in zip(pairs, _pairs(base), strict=True)]
    accuracy = estimate(pairs, PREFERENCES)
    if not accuracy:
        return None
    margin = fmean(line["rejected_loss_sum"] - line["loss_sum"] for line in pairs)
    return {"count": accuracy.count, "accuracy": accuracy.value, "interval": accuracy.interval, "margin": margin}
