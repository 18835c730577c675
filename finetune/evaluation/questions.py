"""Held-out records, in one model's tokens."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np

from finetune.data.groups import find_groups
from finetune.data.records.conversations import Conversation
from finetune.data.records.fields import Fields, normal_name
from finetune.data.records.forms import conversations_of, examples_of
from finetune.data.records.prompts import Prompt, read_prompts
from finetune.data.records.record import BadRecord, Record, refusal_of
from finetune.data.records.tokens import ChatEncoder, Example
from finetune.data.tokenizer import vocabulary_fingerprint
from finetune.evaluation.calls import Call, reply_text
from finetune.support.errors import UserError
from finetune.support.files import digest

_SHORT = 500  # characters of a record's own field that a prediction repeats
_PROMPT_END = 100  # tokens
_WINDOWS, _LONGEST_CUT = 8, 2048  # stretches of each document that are also read with a cut context, and their length


@dataclass(frozen=True)
class HeldOut:
    """The records, and how the user wants them read."""

    name: str
    records: list[Record]
    fields: Fields
    template: str | None
    today: date
    last_turn_only: bool
    special_tokens: str
    max_length: int | None
    limit: int | None
    max_new_tokens: int
    split: str | None = None
    packed_template: tuple[str, str] | None = None  # one that `pack` was given, after the vocabulary that it was for
    loss_only: bool = False
    cut_context: int | None = None

    def __post_init__(self) -> None:
        for record in self.records:
            if record.problem:
                raise refusal_of(record, record.problem)
        if not self.records:
            raise UserError(f"{self.name} holds no record. Check --data.")

    def encoder(self, tokenizer: Any, spare_template: str | None = None) -> ChatEncoder:
        vocabulary, packed = self.packed_template or (None, None)
        packed = packed if vocabulary == vocabulary_fingerprint(tokenizer) else None
        template = self.template or packed or tokenizer.chat_template or spare_template
        return ChatEncoder(tokenizer, template, self.today, self.last_turn_only, True, self.special_tokens)

    def prompts(self, encoder: ChatEncoder) -> list[Prompt]:
        return read_prompts(self.records, self.fields, encoder)

    @property
    def reading(self) -> str:
        """Names all else that decides a figure, so that a report compares like with like."""
        fields = self.fields.named(), sorted(self.fields.ignored), self.fields.options
        replies = 0 if self.loss_only else self.max_new_tokens
        return digest([fields, self.last_turn_only, self.special_tokens, self.template, replies])

    @cached_property
    def fingerprint(self) -> str:
        return digest([repr(record.value) for record in self.records])


@dataclass(frozen=True)
class Question:
    """One for each turn that is judged. A record's losses go with its last."""

    record: Record
    prompt: np.ndarray
    examples: list[Example]
    reference: str | None  # None where there is only a loss to find, and no reply
    fields: dict[str, Any]
    prompt_end: str = ""
    stop_ids: frozenset[int] = frozenset()
    calls: tuple[Call, ...] = ()  # those of the reference
    turn: int | None = None  # its place in the chat, where several are judged
    rejected: tuple[Example, ...] = ()  # of a pair, whose chosen side is `examples`
    cut: tuple[Example, ...] = ()  # stretches of plain text, with only a little of what came before them
    cut_targets: tuple[slice, ...] = ()  # where the same tokens lie among the targets of `examples`
    number: int = 0  # of its record
    book: int = 0

    @property
    def place(self) -> str:
        return self.record.place if self.turn is None else f"{self.record.place}, turn {self.turn + 1}"

    @property
    def scored(self) -> tuple[Example, ...]:
        return *self.examples, *self.rejected, *self.cut


def _short_fields(value: Any, prefix: str = "") -> dict[str, Any]:
    """One that lies inside another is named as for `pack --group_by`: `meta.task`."""
    found: dict[str, Any] = {}
    for key, item in value.items() if isinstance(value, dict) else ():
        name = prefix + normal_name(key)
        if isinstance(item, str | int | float) and len(str(item)) <= _SHORT:
            found[name] = item
        found = _short_fields(item, f"{name}.") | found
    return found


def _turns(record: Record, chat: Conversation, examples: list[Example], encoder: ChatEncoder) -> list[Question]:
    """Each is asked with the true history."""
    turns, questions = chat.trained_turns[-1:] if encoder.last_turn_only else chat.trained_turns, []
    stops = frozenset().union(*(example.stop_ids - example.inner_ids for example in examples))
    for turn in turns:
        prompt, message = encoder.prompt(chat, turn), chat.messages[turn]
        if np.array_equal(opening := examples[-1].ids[: len(prompt)], prompt):
            prompt = opening  # which takes no memory
        calls = tuple((x["function"]["name"], x["function"]["arguments"]) for x in message.get("tool_calls", ()))
        reference = reply_text(chat, turn, encoder) if calls else str(message["content"])
        ending, own = (
            encoder.backend.decode(prompt[-_PROMPT_END:].tolist(), False),
            examples if turn == turns[-1] else [],
        )
        place = turn if len(turns) > 1 else None
        questions.append(
            Question(record, prompt, own, reference, _short_fields(record.value), ending, stops, calls, place)
        )
    return questions


def _questions(
    record: Record, encoder: ChatEncoder, fields: Fields, max_length: int, loss_only: bool
) -> list[Question]:
    chats, short = conversations_of(record.value, fields), _short_fields(record.value)
    examples, *rejected = examples_of(record.value, chats, fields, encoder)
    if rejected:
        return [Question(record, examples[0].ids, examples, None, short, rejected=tuple(rejected[0]))]
    if loss_only or not chats or chats[0].text is not None:
        pieces = [piece for whole in examples for piece in (whole.pieces(max_length) if whole.is_plain else [whole])]
        return [Question(record, examples[0].ids[:max_length], [x for x in pieces if x.mask.any()], None, short)]
    return _turns(record, chats[0], examples, encoder)


def read_questions(
    records: Iterable[Record], encoder: ChatEncoder, fields: Fields, max_length: int = 2**31, loss_only: bool = False
) -> list[Question]:
    """Plain text is cut into consecutive documents of `max_length`."""
    each = []
    for record in records:
        try:
            each.append(_questions(record, encoder, fields, max_length, loss_only))
        except BadRecord as error:
            raise refusal_of(record, str(error)) from None
    if not any(own[-1].examples for own in each):
        raise UserError("The data holds no record with a target. Check --data.")
    prompts = np.array([0 if own[0].reference is None else len(own[0].prompt) for own in each])
    books, _ = find_groups(lambda number: each[number][-1].prompt, prompts, np.zeros(len(each), np.int64))
    return [replace(x, number=number, book=int(books[number])) for number, own in enumerate(each) for x in own]


def default_cut(questions: list[Question]) -> int:
    """About an eighth of the longest plain document."""
    longest = max((len(x.ids) for question in questions for x in question.examples if x.is_plain), default=0)
    return min(_LONGEST_CUT, 1 << max(4, longest.bit_length() - 4))


def with_cut_contexts(question: Question, cut: int, bos: int | None) -> Question:
    """Evenly spaced stretches of `cut` tokens, each after only the `cut` before it, and any token that opens a text."""
    examples, targets, before = [], [], 0
    for example in question.examples:
        starts = np.arange(len(example.ids) - cut, 2 * cut - 1, -cut) if example.is_plain else np.zeros(0, int)
        opening = example.ids[: int(example.ids[0] == bos)]
        for start in starts[:: max(1, -(-len(starts) // _WINDOWS))].tolist():
            ids = np.r_[opening, example.ids[start - cut : start + cut]]
            examples.append(Example(ids, np.arange(len(ids)) >= len(ids) - cut))
            targets.append(slice(before + start - 1, before + start - 1 + cut))
        before += int(example.mask.sum())
    return replace(question, cut=tuple(examples), cut_targets=tuple(targets))
