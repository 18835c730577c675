"""This module decides what a record is, apart from its kept fields.

A record is already tokens, or one conversation, or a pair of a chosen and a rejected conversation.
"""

from typing import Any

from finetune.batching.trees import common_length
from finetune.data.records.conversations import Conversation, to_conversation
from finetune.data.records.documents import take_document, with_document
from finetune.data.records.fields import TEACHER_PROMPT, Fields, normal_name, take_path
from finetune.data.records.pairs import read_pair
from finetune.data.records.record import BadRecord
from finetune.data.records.tokenized import is_sampled, is_tokenized, read_tokenized
from finetune.data.records.tokens import ChatEncoder, Example


def _without_kept(value: Any, fields: Fields) -> Any:
    """Leave out the fields that become columns, and so are no part of the conversation."""
    has_teacher_prompt = isinstance(value, dict) and TEACHER_PROMPT in map(normal_name, value)
    for path in (*fields.kept, TEACHER_PROMPT) if has_teacher_prompt else fields.kept:
        _, value = take_path(value, path)
    return value


def conversations_of(value: Any, fields: Fields) -> list[Conversation]:
    """Return a record's one conversation, or its chosen and its rejected one, or none if the record is tokens."""
    if is_sampled(value, fields):
        return []
    value = _without_kept(value, fields)
    document, rest = take_document(value, fields)
    chats = read_pair(rest, fields)
    if not chats and is_tokenized(value, fields):
        if document:
            raise BadRecord("it is tokens already, so no document can go into it. Remove --documents")
        return []
    chats = chats or [to_conversation(rest, fields)]
    if not document or fields.documents_for == "teacher":
        return chats
    return [with_document(chat, document) for chat in chats]


def examples_of(value: Any, chats: list[Conversation], fields: Fields, encoder: ChatEncoder) -> list[list[Example]]:
    """Return one list of a record's examples, or a list for each side of a pair. `conversations_of` gives `chats`."""
    if not chats:
        return [read_tokenized(_without_kept(value, fields), fields, encoder, is_sampled(value, fields))]
    sides = list(map(encoder.encode, chats))
    if len(chats) > 1 and not all(any(example.mask.any() for example in side) for side in sides):
        raise BadRecord("one of its two answers was cut off before its first token, so there is nothing to compare")
    if len(chats) == 1 or chats[0].text is None:
        return sides

    # The sides are two plain texts. The tokens that both open with are the prompt.
    (chosen,), (rejected,) = sides
    prompt_length = common_length(chosen.ids, rejected.ids)
    if prompt_length < 2:  # One common token may be only the tokenizer's start token.
        raise BadRecord("its two answers have no prompt. Name the field that holds it with --prompt_field")
    for side in (chosen, rejected):
        side.mask[:prompt_length] = False
    return sides
