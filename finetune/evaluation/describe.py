"""An evaluation's summary, as people read it."""

import itertools
from typing import Any

from finetune.evaluation.measures import CALL_PARTS, LAST_TURNS, LOSS, SCORE, broken_down, shown
from finetune.support.console import printable, table

_CALLS = {"parse": "calls that parse", "name": "  and have the right name", "arguments": "  and the right arguments"}
_MOST_COMBINATIONS = 100  # that are printed


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def _accuracy(accuracy: float, count: int, interval: list[float]) -> str:
    return f"{accuracy:.1%} of {count} ({interval[0]:.1%} to {interval[1]:.1%})"


def _answers(found: dict[str, Any], group_by: str | None) -> dict[str, str]:
    rows = {}
    if group_by:
        rows[f"accuracy per {group_by}"] = _accuracy(found["accuracy"], found["groups"], found["interval"])
    rows["accuracy per example"] = _accuracy(found["example_accuracy"], found["answered"], found["example_interval"])
    rows |= {f"accuracy {name}": shown(LAST_TURNS, own) for name, own in (found.get("turns") or {}).items()}
    rows |= {_CALLS[part]: shown(CALL_PARTS[part], own) for part, own in (found.get("calls") or {}).items()}
    rows |= {"score": shown(SCORE, found["score"])} if found.get("score") else {}
    for name, own in found["classes"].items():
        rows[f"  where the answer is {name[:30]!r}"] = f"{own['accuracy']:.1%} of {own['examples']}"
    given = ", ".join(f"{count} x {name[:20]!r}" for name, count in list(found["answers"].items())[:4])
    rows["answers given"] = (given or "none") + (", ..." if len(found["answers"]) > 4 else "")
    return rows | {"unparsable": found["unparsable"], "cut off": found["cut_off"]}


def _column(found: dict[str, Any], group_by: str | None) -> dict[str, str]:
    rows = {"weights": found["weights"], "loss": f"{found['loss']:.4f}"}
    for span in found["loss_by_position"]:
        rows[f"  at positions {span['start']:,} to {span['end'] - 1:,}"] = (
            f"{span['loss']:.4f} of {span['tokens']:,} tokens"
        )
    if cut := found.get("cut_context"):
        rows["with the full context"] = f"{cut['full_loss']:.4f} of {cut['tokens']:,} tokens"
        rows["the same, with a cut one"] = f"{cut['cut_loss']:.4f}"
        rows["  which is higher by"] = shown(LOSS, cut["gain"] | {"count": None})
    for key, name in (("pairs", "chosen is the likelier"), ("pairs_against_base", "chosen has gained more")):
        if pairs := found.get(key):
            rows[name] = _accuracy(pairs["accuracy"], pairs["count"], pairs["interval"]) + f", by {pairs['margin']:.3g}"
    return rows | (_answers(found, group_by) if found["accuracy"] is not None else {})


def _breakdowns(summary: dict[str, Any]) -> list[str]:
    """A table for each field, and one for their combinations. With replies, the loss is left to summary.json."""
    roles = {"base_model": "base: ", "model": ""}
    by = {
        prefix: {str(x["where"]): x for x in summary[role].get("by", ())}
        for role, prefix in roles.items()
        if role in summary
    }
    rows, tables = list(by[""].values()), []
    measures = [each for each in broken_down(summary["group_by"]) if any(row.get(each.name) for row in rows)]
    columns = [(prefix, measure) for measure in measures[:-1] or measures for prefix in by]
    for keys, own in itertools.groupby(rows, lambda row: list(row["where"])):
        cells = [
            [
                *map(str, x["where"].values()),
                *(shown(each, by[of].get(str(x["where"]), {}).get(each.name)) for of, each in columns),
            ]
            for x in own
        ]
        if len(keys) > 1 and len(cells) > _MOST_COMBINATIONS:
            tables.append(f"The {len(cells):,} combinations of {', '.join(keys)} are in summary.json.")
        else:
            tables.append(table([[*keys, *(prefix + measure.name for prefix, measure in columns)], *cells]))
    return tables


def describe(summary: dict[str, Any]) -> str:
    model, unit = summary["model"], summary["group_by"]
    columns = [_column(summary[role], unit) for role in ("base_model", "model") if role in summary]
    names = dict.fromkeys(name for column in reversed(columns) for name in column)
    lines = [table([(name, *(column.get(name, "-") for column in columns)) for name in names])]
    lines.append(f"{model['examples']} records of {summary['data']}.")
    if model["loss_by_position"]:
        lines[-1] += f" Plain text is cut into documents of {summary['max_length']:,} tokens."
    if model.get("cut_context"):
        lines[-1] += f" A cut context has {summary['cut_context']:,} tokens, and grows to twice that."
    if model["accuracy"] is not None:
        answers = (
            f"matched by {summary['answer_pattern']}"
            if summary["answer_pattern"]
            else "compared whole, or as calls or numbers"
        )
        lines[-1] += f" Answers are {answers}. In brackets is the 95% interval."
    if model.get("chance") is not None:
        each = f" and {_share(model['example_chance'])} per example" if unit else ""
        lines.append(
            f"Chance is {_share(model['chance'])} per {unit or 'example'}{each}. "
            f"The best constant answer gets {_share(model['best_constant'])} per {unit or 'example'}."
        )
    return printable("\n\n".join([*_breakdowns(summary), "\n".join(lines)]))
