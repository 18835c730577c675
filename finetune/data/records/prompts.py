"""This module reads records as prompts to sample from, and writes a model's reply back into its record.

A record need not have an answer. A chat that ends in one is answered again from just before it, and the old answer
becomes the reference. A `prompt` that ends in the start of an answer is continued from there. Plain text is continued.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from finetune.data.records.accounting import is_about_the_answer, rates_the_answer
from finetune.data.records.conversations import ENDINGS, Conversation
from finetune.data.records.fields import CHATS, Fields, normal_name
from finetune.data.records.forms import conversations_of, examples_of
from finetune.data.records.keeping import ASKED, PLACE, SAMPLING_TEMPERATURE
from finetune.data.records.pairs import USUAL_SIDES
from finetune.data.records.record import BadRecord, EmptyAnswer, NoAnswer, Record, refusal_of
from finetune.data.records.tokenized import CHECKSUM, SAMPLED_TURNS, checksum, may_mark_targets
from finetune.data.records.tokens import ChatEncoder, Example

_PLACEHOLDER = {"role": "assistant", "content": "(no answer)"}  # This stands in for an answer that is still to come.
# A new reply makes these fields of a record out of date.
_OF_PAIRS = [name for sides in USUAL_SIDES for name in (sides.first, sides.second)]
_STALE = (*CHATS, *_OF_PAIRS, *ENDINGS, "input_ids", "attention_mask", "position_ids", SAMPLING_TEMPERATURE)
_STALE += (SAMPLED_TURNS,)


@dataclass(frozen=True)
class Prompt:
    """What a model is asked for one record."""

    record: Record
    ids: np.ndarray  # The shape is [tokens].
    stop_ids: frozenset[int] = frozenset()  # The template ends an answer with these tokens.
    history: list[dict[str, Any]] | None = None  # If the record is a chat, these are the turns before the answer.
    reference: Any = None  # This is the answer that the record had, if any.
    opening: str = ""  # The prompt ends in this start of the answer.
    tools: list[Any] | None = None  # The prompt shows these schemas.
    options: dict[str, Any] = field(default_factory=dict)  # The template was given these variables.

    def as_example(self) -> Example:
        """Return the prompt as an online run packs it: with one stand-in for a reply, and with its record."""
        ids = np.r_[self.ids, 0].astype(np.int32)
        asked = {"record": self.record.value, "tools": self.tools, "options": self.options}
        columns = {ASKED: json.dumps(asked, default=str), PLACE: self.record.place}
        return Example(ids, np.arange(len(ids)) == len(self.ids), self.stop_ids, columns=columns)

    def _lasting_fields(self) -> dict[str, Any]:
        """Return the record's fields. Those that describe its old answer are dropped, or get another name."""
        if not isinstance(self.record.value, dict):
            return {}
        lasting = {}
        for key, value in self.record.value.items():
            name = normal_name(key)
            if name in (*_STALE, "logprobs", CHECKSUM) or may_mark_targets(name, value):
                continue
            if rates_the_answer(name):
                lasting[f"reference_{name}"] = value
            else:
                lasting[key] = value
        return lasting

    def with_reply(
        self, turns: list[dict[str, Any]], finish_reason: str, tokens: dict[str, Any], encoder: ChatEncoder
    ) -> dict[str, Any]:
        """Return the record with the model's reply in place of its old answer. An episode has several `turns`.

        `tokens` is empty, or has the sample's `input_ids` and the fields that go with them.
        """
        line = self._lasting_fields()
        if self.reference:
            line.setdefault("reference", self.reference)
        if self.history is None:
            line["completion"] = turns[-1]["content"]
        else:
            first, *later = turns
            line["messages"] = [*self.history, first | {"content": self.opening + first["content"]}, *later]
            if later:
                line[SAMPLED_TURNS] = len(turns)
            if self.tools:
                line.setdefault("tools", self.tools)
            if not tokens:  # Such a line is packed from its text, and only the new reply may be trained.
                for number, turn in enumerate(self.history):
                    line["messages"][number] = turn | {"weight": 0} if turn["role"] == "assistant" else turn
        proof = {CHECKSUM: checksum(line, tokens["input_ids"], encoder)} if tokens else {}
        return line | {"finish_reason": finish_reason} | proof | tokens


def _conversations(value: Any, fields: Fields) -> list[Conversation]:
    """Read a record as training does. A record without an answer is given a placeholder for one."""
    try:
        return conversations_of(value, fields)
    except (NoAnswer, EmptyAnswer) as refusal:
        record = value if isinstance(value, dict) else {"messages": value}
        unanswered = {key: item for key, item in record.items() if normal_name(key) != "completion"}
        # A chat may also end in an empty answer, which is answered again like any other.
        as_pair = replace(fields, prompt=fields.messages or fields.prompt, messages=None, is_rated=True)
        try:
            return conversations_of(unanswered | {"completion": _PLACEHOLDER}, as_pair)
        except NoAnswer:
            raise refusal from None


def _prompt_of_chat(record: Record, chat: Conversation, encoder: ChatEncoder) -> Prompt:
    if chat.messages[-1]["role"] != "assistant":
        chat = replace(chat, messages=[*chat.messages, _PLACEHOLDER])
    *history, answer = chat.messages
    turn = len(history)
    first_part, is_trained = chat.parts.get(turn, [(answer, True)])[0]
    opening = "" if is_trained or "tool_calls" in first_part else first_part["content"]
    stand_in = _PLACEHOLDER | {"content": opening + _PLACEHOLDER["content"]}
    parts = {turn: [(_PLACEHOLDER | {"content": opening}, False), (stand_in, True)]} if opening else {}
    asked = replace(chat, messages=[*history, stand_in], cut_off=frozenset(), parts=parts).up_to(turn)
    # Encoding gives the stop ids, and also checks that the template shows all of the prompt.
    example = encoder.encode(asked)[-1]
    reference: Any
    if "tool_calls" in answer:
        reference = answer
    elif answer == stand_in:
        reference = None
    else:
        reference = answer["content"].removeprefix(opening)
    turns = [chat.extras.get(number, {}) | message for number, message in enumerate(history)]
    return Prompt(
        record, encoder.prompt(asked, turn), example.stop_ids, turns, reference, opening, chat.tools, chat.options
    )


def _without_the_answer(value: Any, fields: Fields) -> Fields:
    """Ignore the fields that describe a record's old answer, since they do not matter to its prompt."""
    names = map(normal_name, value) if isinstance(value, dict) else ()
    still_read = ("mask", "loss_mask", *_STALE)
    about_answer = {name for name in names if is_about_the_answer(name) and name not in still_read}
    return replace(fields, ignored=fields.ignored | about_answer)


def unanswered_conversations(value: Any, fields: Fields) -> list[Conversation]:
    """Read a record that need not have an answer. The list is empty if the record is tokens."""
    return _conversations(value, _without_the_answer(value, fields))


def _prompt_of_text(record: Record, chats: list[Conversation], fields: Fields, encoder: ChatEncoder) -> Prompt:
    """Read a record that is plain text or tokens."""
    if "tools" in fields.options:
        raise BadRecord("it is no chat, so it cannot show the tools. Give it as a question or as turns")
    first_side = examples_of(record.value, chats, fields, encoder)[0]
    example = first_side[-1]
    ids = example.ids
    mask = example.mask
    if example.is_plain:
        has_ended = ids[-1] == encoder.tokenizer.eos_token_id
        return Prompt(record, ids[:-1] if has_ended else ids)
    answer_starts = np.flatnonzero(mask[1:] & ~mask[:-1]) + 1
    start = answer_starts[-1]
    reference = encoder.backend.decode(ids[start:][mask[start:]].tolist())
    return Prompt(record, ids[:start], example.stop_ids - example.inner_ids, None, reference)


def prompt_and_conversations(record: Record, fields: Fields, encoder: ChatEncoder) -> tuple[Prompt, list[Conversation]]:
    """Return a record's prompt, and its `unanswered_conversations`."""
    if record.problem:
        raise BadRecord(record.problem)
    fields = _without_the_answer(record.value, fields)
    chats = _conversations(record.value, fields)
    if chats and chats[0].text is None:
        return _prompt_of_chat(record, chats[0], encoder), chats
    return _prompt_of_text(record, chats, fields, encoder), chats


def prompt_of(record: Record, fields: Fields, encoder: ChatEncoder) -> Prompt:
    return prompt_and_conversations(record, fields, encoder)[0]


def read_prompts(records: Iterable[Record], fields: Fields, encoder: ChatEncoder) -> list[Prompt]:
    """Return each record's prompt. A bad record raises a `UserError` that names its place."""
    prompts = []
    for record in records:
        try:
            prompts.append(prompt_of(record, fields, encoder))
        except BadRecord as error:
            raise refusal_of(record, str(error)) from None
    return prompts
