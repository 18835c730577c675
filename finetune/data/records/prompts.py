"""A record, with or without an answer -> what a model is asked, and the record with the model's reply."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from finetune.data.records.accounting import is_about_the_answer, rates_the_answer
from finetune.data.records.conversations import ENDINGS, Conversation
from finetune.data.records.fields import CHATS, Fields, normal_name
from finetune.data.records.forms import SIDES, conversations_of, examples_of
from finetune.data.records.record import BadRecord, NoAnswer, Record, refusal_of
from finetune.data.records.tokenized import CHECKSUM, checksum, may_mark_targets
from finetune.data.records.tokens import ChatEncoder

_ANSWER = {"role": "assistant", "content": "(no answer)"}  # holds a missing one's place
_STALE = (*CHATS, *(name for pair in SIDES for name in pair), *ENDINGS, "input_ids", "attention_mask", "position_ids")


@dataclass(frozen=True)
class Prompt:
    record: Record
    ids: np.ndarray
    stop_ids: frozenset[int] = frozenset()  # with which the template ends an answer
    history: list[dict[str, Any]] | None = None  # its turns, if it is a chat
    reference: Any = None  # the answer that the record had

    def with_reply(self, text: str, finish_reason: str, tokens: dict[str, Any], encoder: ChatEncoder) -> dict[str, Any]:
        """What described the record's own answer does not describe this one, so it goes, or gets another name."""
        line, own = {}, self.record.value if isinstance(self.record.value, dict) else {}
        for key, value in own.items():
            name = normal_name(key)
            if not (name in (*_STALE, "logprobs", CHECKSUM) or may_mark_targets(name, value)):
                line[f"reference_{name}" if self.reference and rates_the_answer(name) else key] = value
        if self.reference:
            line.setdefault("reference", self.reference)
        if self.history is None:
            line["completion"] = text
        else:
            line["messages"] = [*self.history, {"role": "assistant", "content": text}]
        proof = {CHECKSUM: checksum(line, tokens["input_ids"], encoder)} if tokens else {}
        return line | {"finish_reason": finish_reason} | proof | tokens


def _conversations(value: Any, fields: Fields) -> list[Conversation]:
    try:
        return conversations_of(value, fields)
    except NoAnswer as refusal:
        record = value if isinstance(value, dict) else {"messages": value}
        unanswered = {key: item for key, item in record.items() if normal_name(key) != "completion"}
        as_pair = replace(fields, prompt=fields.messages or fields.prompt, messages=None)
        try:
            return conversations_of(unanswered | {"completion": _ANSWER}, as_pair)
        except NoAnswer:
            raise refusal from None


def _of_chat(record: Record, chat: Conversation, encoder: ChatEncoder) -> Prompt:
    if chat.messages[-1]["role"] != "assistant":
        chat = replace(chat, messages=[*chat.messages, _ANSWER])
    *history, answer = chat.messages
    asked = replace(chat, messages=[*history, _ANSWER], cut_off=frozenset()).up_to(len(history))
    example = encoder.encode(asked)[-1]  # which also checks that the template shows all of the prompt
    reference = answer if "tool_calls" in answer else None if answer == _ANSWER else answer["content"]
    turns = [chat.extras.get(number, {}) | turn for number, turn in enumerate(history)]
    return Prompt(record, encoder.prompt(asked, len(history)), example.stop_ids, turns, reference)


def _prompt(record: Record, fields: Fields, encoder: ChatEncoder) -> Prompt:
    """A chat is answered again from before its last answer, if it ends in one. Plain text is continued."""
    if record.problem:
        raise BadRecord(record.problem)
    names = map(normal_name, record.value) if isinstance(record.value, dict) else ()
    moot = {name for name in names if is_about_the_answer(name) and name not in ("mask", "loss_mask", *_STALE)}
    chats = _conversations(record.value, fields := replace(fields, ignored=fields.ignored | moot))
    if chats and chats[0].text is None:
        return _of_chat(record, chats[0], encoder)
    example = examples_of(record.value, chats, fields, encoder)[0][-1]
    if example.is_plain:
        return Prompt(record, example.ids[:-1] if example.ids[-1] == encoder.tokenizer.eos_token_id else example.ids)
    start = np.flatnonzero(example.mask[1:] & ~example.mask[:-1])[-1] + 1  # of its last answer
    reference = encoder.backend.decode(example.ids[start:][example.mask[start:]].tolist())
    return Prompt(record, example.ids[:start], example.stop_ids - example.inner_ids, None, reference)


def read_prompts(records: Iterable[Record], fields: Fields, encoder: ChatEncoder) -> list[Prompt]:
    prompts = []
    for record in records:
        try:
            prompts.append(_prompt(record, fields, encoder))
        except BadRecord as error:
            raise refusal_of(record, str(error)) from None
    return prompts
