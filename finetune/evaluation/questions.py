"""Held-out records, in one model's tokens."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np

from finetune.basics.errors import UserError
from finetune.data.records.conversations import Conversation
from finetune.data.records.fields import Fields, normal_name
from finetune.data.records.forms import conversations_of, examples_of
from finetune.data.records.record import BadRecord, Record
from finetune.data.records.tokens import ChatEncoder, Example
from finetune.system.storage import digest

_SHORT = 500  # characters of a record's own field that a prediction repeats
_PROMPT_END = 100  # tokens


@dataclass(frozen=True)
class HeldOut:
    """The records, and how the user wants them read and scored."""

    name: str
    records: list[Record]
    fields: Fields
    template: str | None
    today: date
    last_turn_only: bool
    special_tokens: str
    max_length: int | None
    limit: int | None
    pattern: str | None
    group_by: str | None
    max_new_tokens: int
    split: str | None = None
    packed_template: tuple[str, str] | None = None  # one that `pack` was given, after the vocabulary that it was for
    loss_only: bool = False

    def __post_init__(self) -> None:
        for record in self.records:
            if record.problem:
                raise _refusal(record, record.problem)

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
    place: str
    prompt: np.ndarray
    examples: list[Example]
    reference: str | None  # None where there is only a loss to find, and no reply
    fields: dict[str, Any]
    prompt_end: str = ""
    rejected: tuple[Example, ...] = ()  # of a pair, whose chosen side is `examples`


def _refusal(record: Record, cause: str) -> UserError:
    return UserError(f"{record.place}: {cause}. Mend or remove the record.")


def _short_fields(value: Any, prefix: str = "") -> dict[str, Any]:
    """One that lies inside another is named as for `pack --group_by`: `meta.task`."""
    found: dict[str, Any] = {}
    for key, item in value.items() if isinstance(value, dict) else ():
        name = prefix + normal_name(key)
        if isinstance(item, str | int | float) and len(str(item)) <= _SHORT:
            found[name] = item
        found = _short_fields(item, f"{name}.") | found
    return found


def _reference(chat: Conversation, turn: int, encoder: ChatEncoder) -> str:
    """The reply that is wanted. A tool call is spelt as the template has it, since that is what the model writes."""
    if "tool_calls" not in chat.messages[turn]:
        return str(chat.messages[turn]["content"])
    example = encoder.encode(chat.up_to(turn))[-1]
    targets = example.ids[example.mask].tolist()
    return str(encoder.backend.decode(targets[:-1] if targets[-1] in example.stop_ids else targets, False))


def _question(record: Record, encoder: ChatEncoder, fields: Fields, max_length: int, loss_only: bool) -> Question:
    chats, short = conversations_of(record.value, fields), _short_fields(record.value)
    examples, *rejected = examples_of(record.value, chats, fields, encoder)
    if rejected:
        return Question(record.place, examples[0].ids, examples, None, short, rejected=tuple(rejected[0]))
    if loss_only or not chats or (chat := chats[0]).text is not None:
        pieces = [piece for whole in examples for piece in (whole.pieces(max_length) if whole.is_plain else [whole])]
        return Question(record.place, examples[0].ids[:max_length], [x for x in pieces if x.mask.any()], None, short)
    last = max(turn for turn, message in enumerate(chat.messages) if message["role"] == "assistant")
    prompt = encoder.prompt(chat, last)
    ending = encoder.backend.decode(prompt[-_PROMPT_END:].tolist(), False)
    return Question(record.place, prompt, examples, _reference(chat, last, encoder), short, ending)


def read_questions(
    records: Iterable[Record], encoder: ChatEncoder, fields: Fields, max_length: int = 2**31, loss_only: bool = False
) -> list[Question]:
    """Plain text is cut into consecutive documents of `max_length`."""
    questions = []
    for record in records:
        try:
            questions.append(_question(record, encoder, fields, max_length, loss_only))
        except BadRecord as error:
            raise _refusal(record, str(error)) from None
    if not any(question.examples for question in questions):
        raise UserError("The data holds no record with a target. Check --data.")
    return questions
