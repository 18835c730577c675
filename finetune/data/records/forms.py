"""What a record is, beside its kept fields: tokens, one conversation, or a chosen and a rejected one."""

from dataclasses import replace
from typing import Any

from finetune.data.records.conversations import Conversation, as_turns, is_chat, to_conversation
from finetune.data.records.fields import CHATS, PROMPTS, Fields, is_empty, lowered, take_path
from finetune.data.records.record import BadRecord
from finetune.data.records.tokenized import is_sampled, is_tokenized, read_tokenized
from finetune.data.records.tokens import ChatEncoder, Example

SIDES = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_messages", "rejected_messages"),
    ("chosen_response", "rejected_response"),
)


def _side(record: dict[str, Any], answer: Any, fields: Fields) -> Conversation:
    if fields.prompt or any(not is_empty(record.get(name)) for name in (*PROMPTS, "input", *CHATS)):
        return to_conversation(
            record | {"completion": answer}, replace(fields, completion=fields.prompt and "completion")
        )
    return to_conversation(record | {"messages" if is_chat(answer) else "text": answer}, fields)


def _pair(value: Any, fields: Fields) -> list[Conversation] | None:
    """The turns that both sides open with are the prompt."""
    record = lowered(value, "a record") if isinstance(value, dict) and not fields.named().keys() - {"prompt"} else {}
    if not (names := next((x for x in SIDES if all(n in record and n not in fields.ignored for n in x)), None)):
        return None
    answers = [as_turns(record.pop(name), name) for name in names]
    record = {name: item for name, item in record.items() if name not in CHATS or as_turns(item, name) not in answers}
    chosen, rejected = (_side(record, answer, fields) for answer in answers)
    if (chosen.messages, chosen.text) == (rejected.messages, rejected.text):
        raise BadRecord(f"its '{names[0]}' and '{names[1]}' are the same")
    if (chosen.text is None) != (rejected.text is None):
        raise BadRecord(f"only one of its '{names[0]}' and '{names[1]}' is a chat. Give both in one form")
    same = [a == b for a, b in zip(chosen.messages, rejected.messages, strict=False)]
    prompt = frozenset(range([*same, False].index(False)))
    sides = [replace(side, untrained=side.untrained | prompt) for side in (chosen, rejected)]
    for name, side in zip(names, sides, strict=True):
        if side.text is None and not side.trained_turns:
            raise BadRecord(f"its '{name}' has no answer that the other side lacks")
    return sides


def _without_kept(value: Any, fields: Fields) -> Any:
    for path in fields.kept:
        value = take_path(value, path)[1]
    return value


def conversations_of(value: Any, fields: Fields) -> list[Conversation]:
    """One, or the chosen and the rejected one; or none if the record is tokens."""
    if is_sampled(value, fields):
        return []
    value = _without_kept(value, fields)
    return _pair(value, fields) or ([] if is_tokenized(value, fields) else [to_conversation(value, fields)])


def examples_of(value: Any, chats: list[Conversation], fields: Fields, encoder: ChatEncoder) -> list[list[Example]]:
    """Those of each side, if the record is a pair."""
    if not chats:
        return [read_tokenized(_without_kept(value, fields), fields, encoder, is_sampled(value, fields))]
    sides = list(map(encoder.encode, chats))
    if len(chats) == 1 or chats[0].text is None:
        return sides
    # Two plain texts. The tokens that both open with are the prompt.
    (chosen,), (rejected,) = sides
    same = [a == b for a, b in zip(chosen.ids.tolist(), rejected.ids.tolist(), strict=False)]
    if (prompt := [*same, False].index(False)) < 2:
        raise BadRecord("its two answers have no prompt. Name the field that holds it with --prompt_field")
    for side in (chosen, rejected):
        side.mask[:prompt] = False
    return sides
