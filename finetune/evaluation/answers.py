"""Whether a reply is right. Judging is apart from generating, so another pattern or scorer costs nothing."""

import re
from dataclasses import dataclass
from typing import Any

from finetune.evaluation.calls import CallReader, after_thinking, same_json
from finetune.evaluation.questions import Question
from finetune.evaluation.scorers import Scorer
from finetune.support.console import log
from finetune.support.errors import UserError

TAGGED = r"<answer>(.*?)</answer>"


def _numbers(text: str, digits: int) -> str | None:
    """The distinct ones with so many digits, in order of size. A list's own numbering is shorter."""
    found = re.findall(r"\d+", re.sub(r"(?<=\d),(?=\d{3}\b)", "", after_thinking(text)))
    return " ".join(sorted({number for number in found if len(number) >= digits})) or None


def answer_in(text: str, pattern: str | None) -> str | None:
    """The pattern's last match, or its first group. Case and spacing do not count."""
    if not pattern:
        text = after_thinking(text)
    else:
        matches = list(re.finditer(pattern, text, re.DOTALL | re.IGNORECASE))
        text = (matches[-1][1 if matches[-1].re.groups else 0] or "") if matches else ""
    return " ".join(text.split()).casefold() or None


def _final_answers(questions: list[Question]) -> list[Question]:
    return [x for x in questions if x.reference is not None and x.examples and not x.calls]


def choose_pattern(questions: list[Question], given: str | None) -> str | None:
    finals = _final_answers(questions)
    pattern = given or (TAGGED if finals and all(answer_in(x.reference or "", TAGGED) for x in finals) else None)
    for question in finals:
        if answer_in(question.reference or "", pattern) is None:
            raise UserError(f"{question.place}: its own answer does not match --answer_pattern. Correct the pattern.")
    return pattern


@dataclass(frozen=True)
class AnswerKey:
    pattern: str | None
    calls: CallReader | None = None
    scorer: Scorer | None = None

    def _wanted_calls(self, question: Question) -> Any:
        """They are read from the reference as from a reply, so that both have been through the template."""
        found = self.calls.read(question.reference or "") if self.calls and question.calls else None
        if not found or len(found) != len(question.calls):
            return None
        pairs = zip(found, question.calls, strict=True)
        return found if all(a[0] == b[0] and a[1].keys() >= b[1].keys() for a, b in pairs) else None

    def check(self, questions: list[Question]) -> None:
        if unread := [x.place for x in questions if x.calls and not self._wanted_calls(x)]:
            log.warning(
                f"The template spells the calls of {len(unread):,} turn(s), such as {unread[0]}, in a way that is not "
                "understood. Those turns are compared as text."
            )

    def _of_calls(self, wanted: Any, reply: str) -> dict[str, Any]:
        assert self.calls
        found = self.calls.read(reply) or []
        names, wanted_names = (", ".join(name for name, _ in calls) for calls in (found, wanted))
        parts = {"parse": bool(found), "name": names == wanted_names, "arguments": same_json(found, wanted)}
        return {"calls": parts, "answer": names or None, "expected": wanted_names, "correct": parts["arguments"]}

    def _of_text(self, question: Question, reply: str) -> dict[str, Any]:
        reference = question.reference or ""
        if question.fields.get("answer_kind") == "numbers" and not self.pattern:
            digits = min(map(len, re.findall(r"\d+", reference)), default=1)
            answer, expected = _numbers(reply, digits), _numbers(reference, digits)
        else:  # an earlier turn need not have the form of a final answer
            pattern = self.pattern if answer_in(reference, self.pattern) else None
            answer, expected = answer_in(reply, pattern), answer_in(reference, pattern)
        return {"answer": answer, "expected": expected, "correct": answer == expected}

    def judge(self, question: Question, prediction: dict[str, Any]) -> dict[str, Any]:
        """A line of predictions.jsonl."""
        about = {"place": question.place, "record": question.number, "book": question.book, "fields": question.fields}
        line = prediction | about | {"prompt_tokens": len(question.prompt)}
        if question.reference is None:
            return line
        wanted, reply = self._wanted_calls(question), prediction["reply"]
        line |= {"prompt_end": question.prompt_end, "reference": question.reference}
        line |= self._of_calls(wanted, reply) if wanted else self._of_text(question, reply)
        return line | ({"score": self.scorer(question.record, reply)} if self.scorer else {})
