"""A record may give the teacher another prompt than the student. Both models then read the same answer.

    student    <user> a whole book ... question <assistant> answer
    teacher    <user> one passage ... question <assistant> answer
               '---------- the teacher's opening ---------'

An example keeps the teacher's opening as a column. Its own tokens from the first target on are the rest.
"""

import base64
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from finetune.data.records.conversations import Conversation, as_turns, is_chat, to_conversation
from finetune.data.records.documents import take_document, with_document
from finetune.data.records.fields import TEACHER_PROMPT, Fields, is_empty, listed, take_path
from finetune.data.records.record import BadRecord
from finetune.data.records.tokens import ChatEncoder, Example

_STAND_IN = {"role": "assistant", "content": "(the answer)"}
Value = TypeVar("Value")


def opening_of(columns: dict[str, Any]) -> np.ndarray:
    """Return the teacher's tokens before the first target, from a document's columns."""
    return np.frombuffer(base64.b64decode(columns[TEACHER_PROMPT]), "<i4")


def _given_prompt(value: Any, fields: Fields) -> Any:
    given = None if TEACHER_PROMPT in fields.ignored else take_path(value, TEACHER_PROMPT)[0]
    return None if is_empty(given) else as_turns(given, TEACHER_PROMPT)


def _read_prompt(given: Any, student_turns: list[Any], fields: Fields) -> Conversation:
    """Read the teacher's turns, and put a stand-in after them. A text keeps the student's system turn."""
    if not is_chat(given):
        if not isinstance(given, str):
            raise BadRecord(f"its '{TEACHER_PROMPT}' should be a text, or a list of turns")
        system = [turn for turn in student_turns[:1] if turn.get("role") == "system"]
        given = [*system, {"role": "user", "content": given}]
    try:
        chat = to_conversation([*given, _STAND_IN], Fields(ignored=fields.ignored))
    except BadRecord as error:
        raise BadRecord(f"in its '{TEACHER_PROMPT}', {error}") from None
    if chat.messages[-1] != _STAND_IN or chat.messages[-2]["role"] == "assistant":
        raise BadRecord(f"its '{TEACHER_PROMPT}' ends in an answer. Give only the turns before the answer")
    return chat


def _after_prompt(chat: Conversation, prompt: Conversation) -> Conversation:
    """Return a chat with another prompt's turns in place of all that precedes its first trained answer."""
    first = chat.trained_turns[0]
    count = len(prompt.messages) - 1

    def moved(by_turn: dict[int, Value]) -> dict[int, Value]:
        return {turn - first + count: value for turn, value in by_turn.items() if turn >= first}

    return replace(
        chat,
        messages=[*prompt.messages[:count], *chat.messages[first:]],
        untrained=frozenset([*range(count), *moved(dict.fromkeys(chat.untrained))]),
        cut_off=frozenset(moved(dict.fromkeys(chat.cut_off))),
        extras=prompt.extras | moved(chat.extras),
        parts=moved(chat.parts),
    )


def _from_first_target(example: Example) -> np.ndarray:
    return example.ids[example.mask.argmax() :]


def _openings_of_chat(
    value: Any, given: Any, chat: Conversation, examples: list[Example], fields: Fields, encoder: ChatEncoder
) -> list[np.ndarray]:
    if encoder.last_turn_only:
        chat = chat.up_to(chat.trained_turns[-1])
    if given:
        chat = _after_prompt(chat, _read_prompt(given, chat.messages, fields))
    if fields.documents_for == "teacher":
        document, _ = take_document(take_path(value, TEACHER_PROMPT)[1], fields)
        assert document
        chat = with_document(chat, document)
    of_teacher = encoder.encode(chat)
    answers = [[_from_first_target(each).tolist() for each in side] for side in (examples, of_teacher)]
    if answers[0] != answers[1]:
        raise BadRecord(
            "its answer has other tokens after the teacher's prompt than after its own, so the two models cannot be "
            "compared. Let both prompts end in a turn of the same role"
        )
    return [example.ids[: example.mask.argmax()] for example in of_teacher]


def _opening_of_tokens(value: Any, given: Any, fields: Fields, encoder: ChatEncoder) -> np.ndarray:
    """A sampled reply is tokens already, so only the teacher's prompt is rendered."""
    turns = listed(take_path(value, "messages")[0] or [], "'messages'")
    prompt = _read_prompt(given, turns, fields)
    shown_too = {name: take_path(value, name)[0] for name in ("tools", "chat_template_kwargs")}
    chat = to_conversation(shown_too | {"messages": prompt.messages}, Fields(options=fields.options))
    return encoder.prompt(chat, len(chat.messages) - 1)


def with_teacher_prompt(
    value: Any, chats: list[Conversation], examples: list[Example], fields: Fields, encoder: ChatEncoder
) -> list[Example]:
    """Return a record's examples with the teacher's opening as a column, if the teacher has a prompt of its own."""
    given = _given_prompt(value, fields)
    if not given and fields.documents_for != "teacher":
        return examples
    if len(chats) == 1 and chats[0].text is None:
        openings = _openings_of_chat(value, given, chats[0], examples, fields, encoder)
    elif not chats and len(examples) == 1 and not examples[0].is_plain and given:
        openings = [_opening_of_tokens(value, given, fields, encoder)]
    else:
        raise BadRecord(f"a teacher's prompt needs a record with one question and its answer. Remove {TEACHER_PROMPT}")
    columns = [{TEACHER_PROMPT: base64.b64encode(ids.astype("<i4").tobytes()).decode()} for ids in openings]
    return [replace(example, columns=example.columns | new) for example, new in zip(examples, columns, strict=True)]
