"""This module turns held-out records into questions in one model's tokens.

A chat gives one question for each turn that is judged, and the model replies to each. Plain text and a preference pair
give one question each, which has losses but no reply.

Plain text is also scored with a *cut context*: some stretches of it are read after only a little of what came before
them. The rise in their loss shows how much the model gains from the long context.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np

from finetune.data.groups import find_groups
from finetune.data.records.calls import Call, reply_text
from finetune.data.records.conversations import Conversation
from finetune.data.records.fields import Fields, normal_name
from finetune.data.records.forms import conversations_of, examples_of
from finetune.data.records.prompts import Prompt, read_prompts
from finetune.data.records.record import BadRecord, Record, refusal_of
from finetune.data.records.tokens import ChatEncoder, Example
from finetune.data.tokenizer import vocabulary_fingerprint
from finetune.support.errors import UserError
from finetune.support.files import digest

NO_LIMIT = 2**31  # No document has this many tokens.
_LONGEST_FIELD = 500  # A prediction repeats those fields of its record that have at most this many characters.
_PROMPT_END_TOKENS = 100  # A prediction repeats this many tokens from the end of its prompt.
_MOST_STRETCHES = 8  # At most this many stretches of each document are also read with a cut context.
_LONGEST_STRETCH = 2048  # By default, such a stretch has at most this many tokens.


@dataclass(frozen=True)
class HeldOut:
    """This class holds the held-out records, and the options that say how to read them."""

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
    # This is (vocabulary fingerprint, template text), if `pack` was given a custom chat template.
    packed_template: tuple[str, str] | None = None
    allow_long_prompts: bool = False
    loss_only: bool = False
    cut_context: int | None = None

    def __post_init__(self) -> None:
        for record in self.records:
            if record.problem:
                raise refusal_of(record, record.problem)
        if not self.records:
            raise UserError(f"{self.name} holds no record. Check --data.")

    def encoder(self, tokenizer: Any, spare_template: str | dict[str, str] | None = None) -> ChatEncoder:
        """Return an encoder for this tokenizer. `spare_template` is used only if there is no other chat template."""
        packed_vocabulary, packed_template = self.packed_template or (None, None)
        if packed_vocabulary != vocabulary_fingerprint(tokenizer):
            packed_template = None
        template = self.template or packed_template or tokenizer.chat_template or spare_template
        return ChatEncoder(tokenizer, template, self.today, self.last_turn_only, True, self.special_tokens)

    def prompts(self, encoder: ChatEncoder) -> list[Prompt]:
        return read_prompts(self.records, self.fields, encoder)

    @property
    def reading(self) -> str:
        """Return a digest of the options that decide a figure, so that a report compares like with like."""
        fields = (self.fields.named(), sorted(self.fields.ignored), self.fields.options)
        reply_tokens = 0 if self.loss_only else self.max_new_tokens
        return digest([fields, self.last_turn_only, self.special_tokens, self.template, reply_tokens])

    @cached_property
    def fingerprint(self) -> str:
        """Return a digest of the records' content."""
        return digest([repr(record.value) for record in self.records])


@dataclass(frozen=True)
class Question:
    """A question is one turn that is judged, or a whole record that has only losses.

    Attributes:
        prompt: The token ids that the model replies to, of shape [tokens].
        examples: The documents whose losses are wanted. Only a record's last question has any.
        reference: The right reply. It is None if only losses are wanted.
        fields: The record's short fields, for `--by` and `--group_by`.
        prompt_end: The text of the prompt's last tokens, for people to read.
        calls: The tool calls of the reference.
        turn: The turn's index in the chat, if several turns are judged.
        rejected: The rejected side of a preference pair. The chosen side is `examples`.
        cut_examples: Stretches of plain text, each with only a little of what came before it.
        cut_targets: For each stretch, where the same tokens lie among the targets of `examples`.
        number: The index of the record.
        book: The same number for all records whose prompts share a long prefix.
    """

    record: Record
    prompt: np.ndarray
    examples: list[Example]
    reference: str | None
    fields: dict[str, Any]
    prompt_end: str = ""
    stop_ids: frozenset[int] = frozenset()
    calls: tuple[Call, ...] = ()
    turn: int | None = None
    rejected: tuple[Example, ...] = ()
    cut_examples: tuple[Example, ...] = ()
    cut_targets: tuple[slice, ...] = ()
    number: int = 0
    book: int = 0

    @property
    def place(self) -> str:
        return self.record.place if self.turn is None else f"{self.record.place}, turn {self.turn + 1}"

    @property
    def scored(self) -> tuple[Example, ...]:
        """Return every document that the model must give losses for."""
        return *self.examples, *self.rejected, *self.cut_examples


def _short_fields(value: Any, prefix: str = "") -> dict[str, Any]:
    """Return a record's numbers and short texts. A nested field is named as for `pack --group_by`: `meta.task`."""
    if not isinstance(value, dict):
        return {}
    fields: dict[str, Any] = {}
    for key, item in value.items():
        name = prefix + normal_name(key)
        if isinstance(item, str | int | float) and len(str(item)) <= _LONGEST_FIELD:
            fields[name] = item
        fields = _short_fields(item, f"{name}.") | fields
    return fields


def _questions_of_chat(
    record: Record, chat: Conversation, examples: list[Example], encoder: ChatEncoder
) -> list[Question]:
    """Return a question for each turn that is judged. Each is asked after the chat's true history."""
    turns = chat.trained_turns[-1:] if encoder.last_turn_only else chat.trained_turns
    stop_ids = frozenset().union(*(example.stop_ids - example.inner_ids for example in examples))
    questions = []
    for turn in turns:
        prompt = encoder.prompt(chat, turn)
        opening = examples[-1].ids[: len(prompt)]
        if np.array_equal(opening, prompt):
            prompt = opening  # A view takes no memory.
        message = chat.messages[turn]
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = tuple((function["name"], function["arguments"]) for function in functions)
        question = Question(
            record,
            prompt,
            examples=examples if turn == turns[-1] else [],
            reference=reply_text(chat, turn, encoder) if calls else str(message["content"]),
            fields=_short_fields(record.value),
            prompt_end=encoder.backend.decode(prompt[-_PROMPT_END_TOKENS:].tolist(), False),
            stop_ids=stop_ids,
            calls=calls,
            turn=turn if len(turns) > 1 else None,
        )
        questions.append(question)
    return questions


def _questions_of_record(
    record: Record, encoder: ChatEncoder, fields: Fields, max_length: int, loss_only: bool
) -> list[Question]:
    chats = conversations_of(record.value, fields)
    short_fields = _short_fields(record.value)
    examples, *rejected = examples_of(record.value, chats, fields, encoder)
    if rejected:
        return [Question(record, examples[0].ids, examples, None, short_fields, rejected=tuple(rejected[0]))]
    if loss_only or not chats or chats[0].text is not None:
        documents: list[Example] = []
        for example in examples:
            documents.extend(example.pieces(max_length) if example.is_plain else [example])
        with_targets = [document for document in documents if document.mask.any()]
        return [Question(record, examples[0].ids[:max_length], with_targets, None, short_fields)]
    return _questions_of_chat(record, chats[0], examples, encoder)


def read_questions(
    records: Iterable[Record], encoder: ChatEncoder, fields: Fields, max_length: int = NO_LIMIT, loss_only: bool = False
) -> list[Question]:
    """Return the questions of all records. Plain text is split into consecutive documents of `max_length` tokens."""
    by_record = []
    for record in records:
        try:
            by_record.append(_questions_of_record(record, encoder, fields, max_length, loss_only))
        except BadRecord as error:
            raise refusal_of(record, str(error)) from None
    if not any(questions[-1].examples for questions in by_record):
        raise UserError("The data holds no record with a target. Check --data.")

    firsts = [questions[0] for questions in by_record]
    first_targets = np.array([0 if first.reference is None else len(first.prompt) for first in firsts])
    units = np.zeros(len(by_record), np.int64)
    books, _ = find_groups(lambda number: by_record[number][-1].prompt, first_targets, units)
    return [
        replace(question, number=number, book=int(books[number]))
        for number, questions in enumerate(by_record)
        for question in questions
    ]


def default_cut_context(questions: list[Question]) -> int:
    """Return the default length of a cut context: a power of two near an eighth of the longest plain document."""
    lengths = [len(example.ids) for question in questions for example in question.examples if example.is_plain]
    longest = max(lengths, default=0)
    exponent = max(4, longest.bit_length() - 4)
    return min(_LONGEST_STRETCH, 2**exponent)


def _stretch_starts(example: Example, length: int) -> list[int]:
    """Return where evenly spaced stretches begin, from the last one back. All have `2 * length` tokens before them."""
    if not example.is_plain:
        return []
    starts = range(len(example.ids) - length, 2 * length - 1, -length)
    stride = max(1, math.ceil(len(starts) / _MOST_STRETCHES))
    return list(starts[::stride])


def with_cut_contexts(question: Question, length: int, bos: int | None) -> Question:
    """Add evenly spaced stretches of `length` tokens to a question, each after only the `length` tokens before it.

    If a document opens with the token `bos`, so does the context of each of its stretches.
    """
    cut_examples = []
    cut_targets = []
    earlier_targets = 0
    for example in question.examples:
        opening = example.ids[: 1 if example.ids[0] == bos else 0]
        for start in _stretch_starts(example, length):
            ids = np.concatenate([opening, example.ids[start - length : start + length]])
            mask = np.arange(len(ids)) >= len(ids) - length
            cut_examples.append(Example(ids, mask))
            first_target = earlier_targets + start - 1  # A document's first token is no target.
            cut_targets.append(slice(first_target, first_target + length))
        earlier_targets += int(example.mask.sum())
    return replace(question, cut_examples=tuple(cut_examples), cut_targets=tuple(cut_targets))
