"""Replies -> answers -> accuracy. Scoring is apart from generating, so another pattern or grouping costs nothing."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean
from typing import Any

from finetune.basics.errors import UserError
from finetune.evaluation.predict import FIRST_BIN
from finetune.evaluation.questions import Question

_MOST_CLASSES = 12  # with more kinds of answer than this, they are taken for free text
TAGGED = r"<answer>(.*?)</answer>"


def wilson(right: int, count: int, z: float = 1.96) -> list[float]:
    """The 95% interval of a proportion."""
    centre, spread = right + z * z / 2, z * math.sqrt(right * (count - right) / count + z * z / 4)
    return [max(0.0, (centre - spread) / (count + z * z)), min(1.0, (centre + spread) / (count + z * z))]


@dataclass(frozen=True)
class AnswerKey:
    pattern: str | None
    group_by: str | None

    def answer(self, text: str) -> str | None:
        """The pattern's last match, or its first group. Case and spacing do not count."""
        if not self.pattern:
            text = re.sub(r"^.*?</think>", "", text, flags=re.DOTALL)  # the prompt may have opened it
        else:
            matches = list(re.finditer(self.pattern, text, re.DOTALL | re.IGNORECASE))
            text = (matches[-1][1 if matches[-1].re.groups else 0] or "") if matches else ""
        return " ".join(text.split()).casefold() or None

    def check(self, questions: list[Question]) -> None:
        for question in (question for question in questions if question.reference is not None):
            if self.answer(question.reference or "") is None:
                raise UserError(
                    f"{question.place}: its own answer does not match --answer_pattern. Correct the pattern."
                )
            if self.group_by and self.group_by not in question.fields:
                known = ", ".join(question.fields) or "none"
                raise UserError(
                    f"{question.place} has no field '{self.group_by}' for --group_by. Its short fields: {known}."
                )

    def _line(self, question: Question, prediction: dict[str, Any]) -> dict[str, Any]:
        line = prediction | {"place": question.place, "fields": question.fields}
        if question.reference is None:
            return line
        answer, expected = self.answer(prediction["reply"]), self.answer(question.reference)
        shown = {"prompt_end": question.prompt_end, "reference": question.reference}
        return line | shown | {"answer": answer, "expected": expected, "correct": answer == expected}

    def _accuracies(self, lines: list[dict[str, Any]]) -> dict[str, Any]:
        groups = defaultdict(list)
        for line in lines:
            groups[line["fields"][self.group_by] if self.group_by else line["index"]].append(line)
        right = sum(all(line["correct"] for line in group) for group in groups.values())
        correct, expected = sum(line["correct"] for line in lines), Counter(line["expected"] for line in lines)
        classes = sorted(expected) if 1 < len(expected) <= min(_MOST_CLASSES, max(2, len(lines) // 2)) else []
        constant = Counter(g[0]["expected"] for g in groups.values() if len({line["expected"] for line in g}) == 1)
        hits = Counter(line["expected"] for line in lines if line["correct"])
        return {
            "groups": len(groups),
            "accuracy": right / len(groups),
            "interval": wilson(right, len(groups)),
            "chance": fmean(len(classes) ** -len(group) for group in groups.values()) if classes else None,
            "best_constant": max(constant.values(), default=0) / len(groups),
            "answered": len(lines),
            "example_accuracy": correct / len(lines),
            "example_interval": wilson(correct, len(lines)),
            "example_chance": 1 / len(classes) if classes else None,
            "answers": dict(Counter(x["answer"] for x in lines if x["answer"] is not None).most_common(_MOST_CLASSES)),
            "classes": {
                name: {"examples": expected[name], "accuracy": hits[name] / expected[name]} for name in classes
            },
        }

    def score(
        self, questions: list[Question], predictions: list[dict[str, Any]]
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        lines = [self._line(*pair) for pair in zip(questions, predictions, strict=True)]
        answered = [line for line in lines if "answer" in line]
        summary = {
            "examples": len(lines),
            "loss": sum(line["loss_sum"] for line in lines) / sum(line["target_tokens"] for line in lines),
            **(self._accuracies(answered) if answered else {"accuracy": None}),
            "unparsable": sum(line["answer"] is None for line in answered),
            "cut_off": sum(line["cut_off"] for line in lines),
            "loss_by_position": _by_position(lines),
            "pairs": preferences(lines),
        }
        return summary, lines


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


def preferences(lines: list[dict[str, Any]], base: list[dict[str, Any]] | None = None) -> dict[str, Any] | None:
    """How often, and by how much, the chosen answer is the likelier. With `base`, more than it is there."""

    def margins(own: list[dict[str, Any]]) -> list[float]:
        return [line["rejected_loss_sum"] - line["loss_sum"] for line in own if "rejected_loss_sum" in line]

    if not (found := margins(lines)):
        return None
    found = [ours - theirs for ours, theirs in zip(found, margins(base), strict=True)] if base else found
    right = sum(margin > 0 for margin in found)
    return {
        "count": len(found),
        "accuracy": right / len(found),
        "interval": wilson(right, len(found)),
        "margin": fmean(found),
    }
