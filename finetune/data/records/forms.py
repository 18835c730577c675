"""This module decides what a record is, apart from its kept fields.

A record is already tokens, or one conversation, or a pair of a chosen and a rejected conversation. The two members of a
pair are called its sides.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from finetune.data.records.conversations import Conversation, as_turns, is_chat, to_conversation
from finetune.data.records.fields import CHATS, PROMPTS, Fields, first_filled, lowered, take_path
from finetune.data.records.record import BadRecord
from finetune.data.records.tokenized import is_sampled, is_tokenized, read_tokenized
from finetune.data.records.tokens import ChatEncoder, Example

# These are the usual names of a pair's chosen and rejected field.
SIDES = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_messages", "rejected_messages"),
    ("chosen_response", "rejected_response"),
)


def _common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the number of items that two sequences both open with."""
    for position, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return position
    return min(len(first), len(second))


def _side(record: dict[str, Any], answer: Any, fields: Fields) -> Conversation:
    """Read one side of a pair. If the record has no field for the prompt, the answer is the whole conversation."""
    if fields.prompt or first_filled(record, (*PROMPTS, "input", *CHATS)):
        pair_fields = replace(fields, completion=fields.prompt and "completion")
        return to_conversation(record | {"completion": answer}, pair_fields)
    kind = "messages" if is_chat(answer) else "text"
    return to_conversation(record | {kind: answer}, fields)


def _names_of_sides(record: dict[str, Any], fields: Fields) -> tuple[str, str] | None:
    for names in SIDES:
        if all(name in record and name not in fields.ignored for name in names):
            return names
    return None


def _pair(value: Any, fields: Fields) -> list[Conversation] | None:
    """Return the chosen and the rejected conversation, or None if the record is not read as a pair."""
    names_more_than_prompt = fields.named().keys() - {"prompt"}
    if not isinstance(value, dict) or names_more_than_prompt:
        return None
    record = lowered(value, "a record")
    names = _names_of_sides(record, fields)
    if not names:
        return None
    answers = [as_turns(record.pop(name), name) for name in names]
    # A chat field that only copies one of the sides is not the prompt.
    record = {name: item for name, item in record.items() if name not in CHATS or as_turns(item, name) not in answers}
    chosen, rejected = (_side(record, answer, fields) for answer in answers)
    if chosen.messages == rejected.messages and chosen.text == rejected.text:
        raise BadRecord(f"its '{names[0]}' and '{names[1]}' are the same")
    if (chosen.text is None) != (rejected.text is None):
        raise BadRecord(f"only one of its '{names[0]}' and '{names[1]}' is a chat. Give both in one form")

    # The turns that both sides open with are the prompt.
    prompt_turns = frozenset(range(_common_length(chosen.messages, rejected.messages)))
    sides = [replace(side, untrained=side.untrained | prompt_turns) for side in (chosen, rejected)]
    for name, side in zip(names, sides, strict=True):
        if side.text is None and not side.trained_turns:
            raise BadRecord(f"its '{name}' has no answer that the other side lacks")
    return sides


def _without_kept(value: Any, fields: Fields) -> Any:
    for path in fields.kept:
        _, value = take_path(value, path)
    return value


def conversations_of(value: Any, fields: Fields) -> list[Conversation]:
    """Return a record's one conversation, or its chosen and its rejected one, or none if the record is tokens."""
    if is_sampled(value, fields):
        return []
    value = _without_kept(value, fields)
    if sides := _pair(value, fields):
        return sides
    if is_tokenized(value, fields):
        return []
    return [to_conversation(value, fields)]


def examples_of(value: Any, chats: list[Conversation], fields: Fields, encoder: ChatEncoder) -> list[list[Example]]:
    """Return one list of a record's examples, or a list for each side of a pair. `conversations_of` gives `chats`."""
    if not chats:
        return [read_tokenized(_without_kept(value, fields), fields, encoder, is_sampled(value, fields))]
    sides = list(map(encoder.encode, chats))
    if len(chats) == 1 or chats[0].text is None:
        return sides

    # The sides are two plain texts. The tokens that both open with are the prompt.
    (chosen,), (rejected,) = sides
    prompt_length = _common_length(chosen.ids.tolist(), rejected.ids.tolist())
    if prompt_length < 2:  # One common token may be only the tokenizer's start token.
        raise BadRecord("its two answers have no prompt. Name the field that holds it with --prompt_field")
    for side in (chosen, rejected):
        side.mask[:prompt_length] = False
    return sides
