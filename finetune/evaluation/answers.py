"""This module judges whether a reply is right.

A reply is compared with its reference as tool calls, as a set of numbers, or as text. Judging is apart from generating,
so trying another pattern or scorer costs nothing.
"""

import re
import string
from collections import Counter
from dataclasses import dataclass

from finetune.data.records.calls import Call, CallReader, after_thinking, same_json
from finetune.evaluation.journal import Line
from finetune.evaluation.questions import Question
from finetune.sampling.scorers import Scorer
from finetune.support.console import log
from finetune.support.errors import UserError

TAGGED = r"<answer>(.*?)</answer>"
_THOUSANDS_SEPARATOR = r"(?<=\d),(?=\d{3}\b)"


def _numbers_in(text: str, min_digits: int) -> str | None:
    """Return the distinct numbers in a text, sorted. `min_digits` leaves out a list's numbering, which is shorter."""
    text = re.sub(_THOUSANDS_SEPARATOR, "", after_thinking(text))
    numbers = {number for number in re.findall(r"\d+", text) if len(number) >= min_digits}
    return " ".join(sorted(numbers)) or None


def _last_match(text: str, pattern: str) -> str:
    """Return the pattern's last match, or that match's first group if the pattern has groups."""
    matches = list(re.finditer(pattern, text, re.DOTALL | re.IGNORECASE))
    if not matches:
        return ""
    last = matches[-1]
    group = 1 if last.re.groups else 0
    return last[group] or ""


def answer_in(text: str, pattern: str | None) -> str | None:
    """Return the answer in a text, in a form where case and spacing do not count, or None if there is none.

    Without a pattern, the answer is all that follows the model's thinking.
    """
    answer = _last_match(text, pattern) if pattern else after_thinking(text)
    return " ".join(answer.split()).casefold() or None


def _words(answer: str) -> Counter[str]:
    without_punctuation = answer.lower().translate(str.maketrans("", "", string.punctuation))
    return Counter(re.sub(r"\b(a|an|the)\b", " ", without_punctuation).split())


def token_f1(answer: str, expected: str) -> float:
    """Return SQuAD's F1: the overlap of two answers' words, without case, punctuation and articles."""
    given = _words(answer)
    wanted = _words(expected)
    if not given or not wanted:
        return float(given == wanted)
    return 2 * (given & wanted).total() / (given.total() + wanted.total())


def _has_final_answer(question: Question) -> bool:
    """Return whether a question is its record's last, and is answered in text."""
    return question.reference is not None and bool(question.examples) and not question.calls


def choose_pattern(questions: list[Question], given: str | None) -> str | None:
    """Return the user's pattern, or else `TAGGED` if every final answer has those tags."""
    finals = list(filter(_has_final_answer, questions))
    pattern = given or None
    if not pattern and finals and all(answer_in(question.reference or "", TAGGED) for question in finals):
        pattern = TAGGED
    for question in finals:
        if answer_in(question.reference or "", pattern) is None:
            raise UserError(f"{question.place}: its own answer does not match --answer_pattern. Correct the pattern.")
    return pattern


def _names_of(calls: list[Call]) -> str:
    return ", ".join(name for name, _ in calls)


@dataclass(frozen=True)
class AnswerKey:
    """An answer key judges the replies of one model. `calls` reads tool calls as that model's template spells them."""

    pattern: str | None
    calls: CallReader | None = None
    scorer: Scorer | None = None

    def _wanted_calls(self, question: Question) -> list[Call] | None:
        """Return the calls that a reply must make, or None if there are none or they cannot be read.

        The calls are read from the reference as from a reply, so that both sides have been through the template.
        """
        if not self.calls or not question.calls:
            return None
        parsed = self.calls.read(question.reference or "")
        if not parsed or len(parsed) != len(question.calls):
            return None
        for (name, arguments), (true_name, true_arguments) in zip(parsed, question.calls, strict=True):
            if name != true_name or not arguments.keys() >= true_arguments.keys():
                return None
        return parsed

    def check(self, questions: list[Question]) -> None:
        """Warn of any references whose calls cannot be read."""
        unread = [question.place for question in questions if question.calls and not self._wanted_calls(question)]
        if unread:
            log.warning(
                f"The template spells the calls of {len(unread):,} turn(s), such as {unread[0]}, in a way that is not "
                "understood. Those turns are compared as text."
            )

    def _judge_calls(self, wanted: list[Call], reply: str) -> Line:
        assert self.calls
        made = self.calls.read(reply) or []
        names = _names_of(made)
        wanted_names = _names_of(wanted)
        parts = {"parse": bool(made), "name": names == wanted_names, "arguments": same_json(made, wanted)}
        return {"calls": parts, "answer": names or None, "expected": wanted_names, "correct": parts["arguments"]}

    def _judge_text(self, question: Question, reply: str) -> Line:
        reference = question.reference or ""
        if question.fields.get("answer_kind") == "numbers" and not self.pattern:
            min_digits = min(map(len, re.findall(r"\d+", reference)), default=1)
            answer = _numbers_in(reply, min_digits)
            expected = _numbers_in(reference, min_digits)
        else:
            # An earlier turn need not have the form of a final answer.
            pattern = self.pattern if answer_in(reference, self.pattern) else None
            answer = answer_in(reply, pattern)
            expected = answer_in(reference, pattern)
        f1 = token_f1(answer, expected or "") if answer else 0.0
        return {"answer": answer, "expected": expected, "correct": answer == expected, "f1": f1}

    def judge(self, question: Question, prediction: Line) -> Line:
        """Return a line of `predictions.jsonl`: the prediction, facts about its question, and the verdict."""
        line = prediction | {
            "place": question.place,
            "record": question.number,
            "book": question.book,
            "fields": question.fields,
            "prompt_tokens": len(question.prompt),
        }
        if question.reference is None:
            return line
        wanted = self._wanted_calls(question)
        reply = prediction["reply"]
        line |= {"prompt_end": question.prompt_end, "reference": question.reference}
        line |= self._judge_calls(wanted, reply) if wanted else self._judge_text(question, reply)
        if self.scorer:
            line["score"] = self.scorer(question.record, reply)
        return line
