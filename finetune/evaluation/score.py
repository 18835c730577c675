"""Replies -> answers -> accuracy. Scoring is apart from generating, so another pattern or grouping costs nothing."""

import math
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from finetune.errors import UserError

if TYPE_CHECKING:
    from finetune.evaluation.predict import Question

TAGGED = r"<answer>(.*?)</answer>"


def wilson(right: int, count: int, z: float = 1.96) -> list[float]:
    """The 95% interval of a proportion."""
    centre, spread = right + z * z / 2, z * math.sqrt(right * (count - right) / count + z * z / 4)
    return [max(0.0, (centre - spread) / (count + z * z)), min(1.0, (centre + spread) / (count + z * z))]


@dataclass(frozen=True)
class Scorer:
    pattern: str | None
    group_by: str | None

    def answer(self, text: str) -> str | None:
        """The pattern's last match, or its first group. Case and spacing do not count."""
        if not self.pattern:
            text = re.sub(r"^\s*<think>.*?</think>", "", text, flags=re.DOTALL)
        else:
            matches = list(re.finditer(self.pattern, text, re.DOTALL | re.IGNORECASE))
            text = (matches[-1][1 if matches[-1].re.groups else 0] or "") if matches else ""
        return " ".join(text.split()).casefold() or None

    def check(self, questions: list["Question"]) -> None:
        for question in questions:
            if self.answer(question.reference) is None:
                raise UserError(
                    f"{question.place}: its own answer does not match --answer_pattern. Correct the pattern."
                )
            if self.group_by and self.group_by not in question.fields:
                known = ", ".join(question.fields) or "none"
                raise UserError(
                    f"{question.place} has no field '{self.group_by}' for --group_by. Its short fields: {known}."
                )

    def score(
        self, questions: list["Question"], predictions: list[dict[str, Any]]
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        lines: list[dict[str, Any]] = []
        groups: dict[Any, bool] = {}
        for question, prediction in zip(questions, predictions, strict=True):
            answer, expected = self.answer(prediction["reply"]), self.answer(question.reference)
            lines.append(
                {
                    **prediction,
                    "answer": answer,
                    "expected": expected,
                    "correct": answer == expected,
                    "place": question.place,
                    "fields": question.fields,
                }
            )
            group = question.fields[self.group_by] if self.group_by else prediction["index"]
            groups[group] = groups.get(group, True) and answer == expected
        right = sum(groups.values())
        summary = {
            "examples": len(lines),
            "loss": sum(line["loss_sum"] for line in lines) / sum(line["target_tokens"] for line in lines),
            "groups": len(groups),
            "accuracy": right / len(groups),
            "interval": wilson(right, len(groups)),
            "example_accuracy": sum(line["correct"] for line in lines) / len(lines),
            "unparsable": sum(line["answer"] is None for line in lines),
            "cut_off": sum(line["cut_off"] for line in lines),
        }
        return summary, lines
