"""This module prints an evaluation's summary for people: a table with a column for each model, and notes below it."""

import itertools
import textwrap
from typing import Any

from finetune.evaluation.measures import CALL_PARTS, F1, LAST_TURNS, LOSS, SCORE, broken_down, shown
from finetune.support.console import printable, table

_CALL_LABELS = {
    "parse": "calls that parse",
    "name": "  and have the right name",
    "arguments": "  and the right arguments",
}
_PAIR_LABELS = {"pairs": "chosen is the likelier", "pairs_against_base": "chosen has gained more"}
_PREFIX_BY_ROLE = {"base_model": "base: ", "model": ""}
_TITLES = {"base_model": "base", "model": "model"}
_MOST_COMBINATIONS = 100  # A table of more combinations of fields than this is not printed.
_COLUMNS = 80
_MOST_ANSWERS = 4  # This many of the commonest answers are printed.


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def _accuracy(accuracy: float, count: int, interval: list[float]) -> str:
    return f"{accuracy:.1%} of {count} ({interval[0]:.1%} to {interval[1]:.1%})"


def _commonest_answers(counts: dict[str, int]) -> str:
    listed = [f"{count} x {answer[:20]!r}" for answer, count in counts.items()]
    if len(listed) > _MOST_ANSWERS:
        listed[_MOST_ANSWERS:] = ["..."]
    return ", ".join(listed) or "none"


def _answer_cells(figures: dict[str, Any], group_by: str | None) -> dict[str, str]:
    """Return the cells about one model's replies, by their labels."""
    cells = {}
    if group_by:
        cells[f"accuracy per {group_by}"] = _accuracy(figures["accuracy"], figures["groups"], figures["interval"])
    cells["accuracy per example"] = _accuracy(
        figures["example_accuracy"], figures["answered"], figures["example_interval"]
    )
    for name, result in (figures.get("turns") or {}).items():
        cells[f"accuracy {name}"] = shown(LAST_TURNS, result)
    for part, result in (figures.get("calls") or {}).items():
        cells[_CALL_LABELS[part]] = shown(CALL_PARTS[part], result)
    for answer, of_class in figures["classes"].items():
        cells[f"  where the answer is {answer[:30]!r}"] = f"{of_class['accuracy']:.1%} of {of_class['examples']}"
    if figures.get("f1"):
        cells["token F1"] = shown(F1, figures["f1"])
    if figures.get("score"):
        cells["score"] = shown(SCORE, figures["score"])
    cells["unparsable"] = figures["unparsable"]
    cells["cut off"] = figures["cut_off"]
    return cells


def _column(title: str, figures: dict[str, Any], group_by: str | None) -> dict[str, str]:
    """Return one model's cells of the main table, by their labels."""
    cells = {"": title}
    if figures["loss"] is not None:
        cells["loss"] = f"{figures['loss']:.4f}"
    for span in figures["loss_by_position"]:
        label = f"  at positions {span['start']:,} to {span['end'] - 1:,}"
        cells[label] = f"{span['loss']:.4f} of {span['tokens']:,} tokens"
    if contexts := figures.get("cut_context"):
        cells["with the full context"] = f"{contexts['full_loss']:.4f} of {contexts['tokens']:,} tokens"
        cells["the same, with a cut one"] = f"{contexts['cut_loss']:.4f}"
        cells["  which is higher by"] = shown(LOSS, contexts["gain"] | {"count": None})
    for key, label in _PAIR_LABELS.items():
        if pairs := figures.get(key):
            accuracy = _accuracy(pairs["accuracy"], pairs["count"], pairs["interval"])
            cells[label] = f"{accuracy}, by {pairs['margin']:.3g}"
    if figures["accuracy"] is not None:
        cells |= _answer_cells(figures, group_by)
    return cells


def _breakdowns(summary: dict[str, Any]) -> list[str]:
    """Return a table for each field of `--by`, and one for the combinations of those fields."""
    roles = [role for role in _PREFIX_BY_ROLE if role in summary]
    by_role = {}
    for role in roles:
        by_role[role] = {str(entry["where"]): entry for entry in summary[role].get("by", ())}
    entries = list(by_role["model"].values())
    measures = [
        measure for measure in broken_down(summary["group_by"]) if any(entry.get(measure.name) for entry in entries)
    ]
    if len(measures) > 1:
        measures.pop()  # The loss comes last. Beside other measures, it is left to summary.json.
    columns = [(role, measure) for measure in measures for role in roles]
    titles = [_PREFIX_BY_ROLE[role] + measure.name for role, measure in columns]

    def cells_at(where: dict[str, Any]) -> list[str]:
        cells = [str(value) for value in where.values()]
        for role, measure in columns:
            entry = by_role[role].get(str(where), {})
            cells.append(shown(measure, entry.get(measure.name)))
        return cells

    tables = []
    for fields, group in itertools.groupby(entries, lambda entry: list(entry["where"])):
        body = [cells_at(entry["where"]) for entry in group]
        if len(fields) > 1 and len(body) > _MOST_COMBINATIONS:
            tables.append(f"The {len(body):,} combinations of {', '.join(fields)} are in summary.json.")
        else:
            tables.append(table([[*fields, *titles], *body]))
    return tables


def _main_table(summary: dict[str, Any]) -> str:
    columns = [_column(title, summary[role], summary["group_by"]) for role, title in _TITLES.items() if role in summary]
    labels = dict.fromkeys(label for column in reversed(columns) for label in column)  # The model's labels come first.
    return table([(label, *(column.get(label, "-") for column in columns)) for label in labels])


def _note_on_data(summary: dict[str, Any]) -> str:
    figures = summary["model"]
    note = f"{figures['examples']} records of {summary['data']}."
    if figures["loss_by_position"]:
        note += f" Plain text is cut into documents of {summary['max_length']:,} tokens."
    if figures.get("cut_context"):
        note += f" A cut context has {summary['cut_context']:,} tokens, and grows to twice that."
    if figures["accuracy"] is not None:
        pattern = summary["answer_pattern"]
        judged = f"matched by {pattern}" if pattern else "compared whole, or as calls or numbers"
        note += f" Answers are {judged}. In brackets is the 95% interval."
    return note


def _note_on_chance(figures: dict[str, Any], group_by: str | None) -> str:
    unit = group_by or "example"
    per_example = f" and {_share(figures['example_chance'])} per example" if group_by else ""
    return (
        f"Chance is {_share(figures['chance'])} per {unit}{per_example}. "
        f"The best constant answer gets {_share(figures['best_constant'])} per {unit}."
    )


def describe(summary: dict[str, Any]) -> str:
    """Return the text that `finetune eval` prints for the content of a `summary.json`."""
    by_title = {title: summary[role] for role, title in _TITLES.items() if role in summary}
    # Names and answers may be long, so they stand outside the table.
    lines = [f"The {title} is {figures['weights']}" for title, figures in by_title.items()]
    lines.append(_main_table(summary))
    for title, figures in by_title.items():
        if figures["accuracy"] is not None and not figures.get("f1"):
            lines.append(f"The {title}'s answers: {_commonest_answers(figures['answers'])}")
    lines.append(textwrap.fill(_note_on_data(summary), _COLUMNS, break_long_words=False, break_on_hyphens=False))
    if summary["model"].get("chance") is not None:
        lines.append(_note_on_chance(summary["model"], summary["group_by"]))
    return printable("\n\n".join([*_breakdowns(summary), "\n".join(lines)]))
