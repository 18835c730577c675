"""This module reads a preference pair: a chosen and a rejected conversation, which are called its sides.

A record gives its two answers in one of three ways.

    two fields whose names say which is which      {"chosen": ..., "rejected": ...}
    two fields, and one that says which won        {"response1": ..., "response2": ..., "overall_preference": -2}
    a chat or a completion, and the other answer   {"messages": [...], "rejected_response": ...}

Each answer is then read with the rest of the record, as a completion would be.
"""

import re
from dataclasses import replace
from typing import Any

from finetune.data.records.accounting import ignoring, may_be_a_question
from finetune.data.records.conversations import Conversation, RecordFields, as_turns, is_chat, to_conversation
from finetune.data.records.fields import (
    CHATS,
    COMPLETIONS,
    PROMPTS,
    Fields,
    Sides,
    as_number,
    first_filled,
    is_empty,
    is_turn,
    listed,
    lowered,
    normal_name,
)
from finetune.data.records.record import BadRecord, EmptyAnswer, NoPair
from finetune.data.records.repeats import ends_in_an_answer
from finetune.data.records.turns import gist_of

USUAL_SIDES = (
    Sides("chosen", "rejected"),
    Sides("preferred_output", "non_preferred_output"),
    Sides("chosen_messages", "rejected_messages"),
    Sides("chosen_response", "rejected_response"),
    Sides("response1", "response2", "overall_preference", "signed"),
    Sides("response_0", "response_1", "better_response_id", "0,1"),
    Sides("conversation_a", "conversation_b", "winner"),
)
_LONE_REJECTED = ("rejected_response", "rejected_messages")
_QUESTIONS = ("human", "user", "query", "problem", "context")  # Beside a pair, these hold the prompt if no other does.
_FIRST = re.compile(r"((model|response|answer|output)[_ ]?)?a|first|left")
_SECOND = re.compile(r"((model|response|answer|output)[_ ]?)?b|second|right")
_TIE = re.compile(r"(tie|draw|equal|same|both|neither|none)\b.*|both_?bad")
_REPEATED_WORDS = 4  # Two answers that both begin with a prompt of this many words have it as their opening.


def _common_turns(first: list[Any], second: list[Any]) -> int:
    """Return the number of turns that two chats both open with."""
    for position, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return position
    return min(len(first), len(second))


# Finding the two answers.


def _first_won(value: Any, sides: Sides) -> bool:
    word = normal_name(value)
    if word == sides.first or _FIRST.fullmatch(word):
        return True
    if word == sides.second or _SECOND.fullmatch(word):
        return False
    number = as_number(value)
    if _TIE.fullmatch(word) or (sides.numbering == "signed" and number == 0):
        raise NoPair(f"its '{sides.winner}' is {value}, so neither answer won")
    if number is None:
        raise BadRecord(
            f"its '{sides.winner}' is {str(value)[:40]!r}. Write '{sides.first}', '{sides.second}' or 'tie'"
        )
    if not sides.numbering:
        raise BadRecord(
            f"its '{sides.winner}' is {value}, which could mean either answer. Say how it counts: "
            "--winner_numbering 0,1 or 1,2, or signed where a number above 0 means the second"
        )
    if sides.numbering == "signed":
        return number < 0
    first, second = map(int, sides.numbering.split(","))
    if number not in (first, second):
        raise BadRecord(f"its '{sides.winner}' is {value}, and only {first} and {second} name an answer")
    return number == first


def _names_of_sides(record: RecordFields, fields: Fields) -> tuple[str, str] | None:
    """Return the names of the chosen and the rejected field, and remove any field that says which is which."""
    for sides in [fields.sides] if fields.sides else USUAL_SIDES:
        missing = [name for name in (sides.first, sides.second, sides.winner) if name and name not in record]
        if missing and fields.sides:
            raise BadRecord(f"it has no field '{missing[0]}'. Its fields: {', '.join(record)}")
        if not missing:
            is_in_order = not sides.winner or _first_won(record.pop(sides.winner), sides)
            return (sides.first, sides.second) if is_in_order else (sides.second, sides.first)
    return None


def _without_last_answer(entries: list[Any], fields: Fields) -> list[Any]:
    while entries and ends_in_an_answer(entries, fields.ignored):
        entries = entries[:-1]
    return entries


def _names_beside_lone_rejected(record: RecordFields, fields: Fields) -> tuple[str, str] | None:
    """Where only the rejected answer has a field, move the chosen one out of the chat into a field too."""
    rejected = next((name for name in _LONE_REJECTED if name in record), None)
    if not rejected:
        return None
    if completion := first_filled(record, COMPLETIONS):
        return completion, rejected
    if not (chat := first_filled(record, CHATS)):
        return None
    entries = listed(record.pop(chat), f"'{chat}'")
    record[chat] = _without_last_answer(entries, fields)
    record["last answer"] = entries[len(record[chat]) :]
    return "last answer", rejected


# Finding the prompt.


def _words_of(answer: Any, fields: Fields) -> list[str]:
    """Return what the assistant says in an answer's last entry."""
    last = answer[-1] if is_chat(answer) else answer
    return [words for _, words, _ in gist_of(last, fields.ignored)] if is_turn(last) else [" ".join(str(last).split())]


def _opens_alike(entries: list[Any], answers: list[Any], fields: Fields) -> bool:
    """Return whether a side begins with the same entry as a chat, and so is a whole chat itself."""
    opening = gist_of(entries[0], fields.ignored)
    return any(is_chat(answer) and gist_of(answer[0], fields.ignored) == opening for answer in answers)


def _take_answer_from_chat(record: RecordFields, answers: list[Any], fields: Fields) -> set[str]:
    """A chat beside the sides may end in one of them, or in a third answer. Keep only its prompt.

    Returns a name for the third answer, which is left out.
    """
    name = first_filled(record, CHATS)
    entries = as_turns(record[name], name) if name else []
    if not name or not is_chat(entries) or not ends_in_an_answer(entries, fields.ignored):
        return set()
    if entries in answers:
        del record[name]
        return set()
    is_a_side = any(_words_of(entries, fields) == _words_of(answer, fields) for answer in answers)
    first_roles = {gist_of(answer[0], fields.ignored)[0][0] for answer in answers if is_chat(answer)}
    if first_roles & {"user", "tool"} and not is_a_side and not _opens_alike(entries, answers, fields):
        return set()  # The sides go on from the chat's last turn.
    record[name] = _without_last_answer(entries, fields)
    return set() if is_a_side else {f"{name} (its last answer)"}


def _without_repeated_prompt(prompt: Any, answers: list[Any]) -> list[Any]:
    """Two texts may each be the prompt and then the answer. Return only the answers."""
    if not all(isinstance(text, str) for text in (prompt, *answers)) or len(prompt.split()) < _REPEATED_WORDS:
        return answers
    if not all(answer.lstrip().startswith(prompt.strip()) for answer in answers):
        return answers
    return [answer.lstrip().removeprefix(prompt.strip()).lstrip() for answer in answers]


def _read_side(record: RecordFields, name: str, answer: Any, fields: Fields, has_prompt: bool) -> Conversation:
    """Read one side. If the record has no field for the prompt, the answer is the whole conversation."""
    try:
        if has_prompt:
            if is_empty(answer) and not fields.is_rated:
                raise EmptyAnswer
            as_completion = replace(fields, completion=fields.prompt and "completion")
            return to_conversation(record | {"completion": answer}, as_completion)
        if is_empty(answer):
            raise BadRecord(f"its '{name}' is empty, and it has no prompt. Name the field for one with --prompt_field")
        return to_conversation(record | {"messages" if is_chat(answer) else "text": answer}, fields)
    except EmptyAnswer:
        raise BadRecord(f"its '{name}' has an empty answer, and only the rejected one may be empty") from None


def _refuse_unread_question(record: RecordFields, chosen: Conversation) -> None:
    """Two plain texts have their common opening for a prompt, unless some other field may be the real one."""
    for name, value in record.items():
        if may_be_a_question(name, value, [chosen.text or ""]):
            raise BadRecord(
                f"its two answers have no prompt, and its field '{name}' is not read. If that is the question, add "
                f"--prompt_field {name}. If each answer opens with its prompt, add {ignoring(name)}"
            )


def read_pair(value: Any, fields: Fields) -> list[Conversation] | None:
    """Return the chosen and the rejected conversation, or None if the record is not read as a pair."""
    if not isinstance(value, dict) or fields.named().keys() - {"prompt"}:
        return None
    whole = lowered(value, "a record")
    record = {name: item for name, item in whole.items() if name not in fields.ignored}
    left_out = whole.keys() - record.keys()
    names = _names_of_sides(record, fields) or _names_beside_lone_rejected(record, fields)
    if not names:
        return None
    answers = [as_turns(record.pop(name), name) for name in names]
    if not fields.prompt:
        left_out |= _take_answer_from_chat(record, answers, fields)
    if "completion" in record:  # Each side takes this name in turn.
        record["completion (a third answer)"] = record.pop("completion")

    prompt_name = fields.named().get("prompt") or first_filled(record, (*PROMPTS, "input", *CHATS))
    if not prompt_name and (prompt_name := first_filled(record, _QUESTIONS)):
        record["prompt"] = record.pop(prompt_name)
        prompt_name = "prompt"
    answers = _without_repeated_prompt(record.get(prompt_name or ""), answers)
    chosen = _read_side(record, names[0], answers[0], replace(fields, is_rated=False), bool(prompt_name))
    rejected = _read_side(record, names[1], answers[1], replace(fields, is_rated=True), bool(prompt_name))
    if chosen.messages == rejected.messages and chosen.text == rejected.text:
        raise BadRecord(f"its '{names[0]}' and '{names[1]}' are the same")
    if (chosen.text is None) != (rejected.text is None):
        raise BadRecord(f"only one of its '{names[0]}' and '{names[1]}' is a chat. Give both in one form")
    if chosen.text is not None:
        _refuse_unread_question(record, chosen)

    # The turns that both sides open with are the prompt.
    prompt_turns = frozenset(range(_common_turns(chosen.messages, rejected.messages)))
    sides = []
    for name, side in zip(names, (chosen, rejected), strict=True):
        sides.append(replace(side, untrained=side.untrained | prompt_turns, unused=side.unused | left_out))
        if side.text is None and not sides[-1].trained_turns:
            raise BadRecord(f"its '{name}' has no answer that the other side lacks")
    return sides
