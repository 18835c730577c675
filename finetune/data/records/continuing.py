"""This module gives the tokens that a chat template puts between a sampled reply and the next one.

    <assistant> a call <end> <tool> its result <end> <assistant>
    '------ sampled -------' '------------ added --------------'

Sampled tokens are never rendered again, since a template may drop or respell what a model wrote. So the new turns are
rendered after a stand-in for the reply, and all that follows the stand-in is taken.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from finetune.data.records.conversations import Conversation, to_conversation
from finetune.data.records.fields import Fields
from finetune.data.records.record import BadRecord
from finetune.data.records.template import Message
from finetune.data.records.tokens import ChatEncoder
from finetune.data.records.turns import read_turns

_QUESTION = {"role": "user", "content": "(the question)"}
_ANSWER = {"role": "assistant", "content": "(the answer)"}
UNKNOWN_TOOL = "unknown"  # This is the name of a call that could not be read.


def _calling(names: Sequence[str]) -> Message:
    calls = [{"type": "function", "function": {"name": name, "arguments": {"key": "value"}}} for name in names]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _after(stand_in: Message, messages: list[Any], tools: Any, options: dict[str, Any]) -> Conversation:
    record = {"messages": [_QUESTION, stand_in, *messages, _ANSWER], "tools": tools}
    chat = to_conversation(record, Fields(options=options))
    return replace(chat, messages=chat.messages[:-1])


def from_the_end_token(
    encoder: ChatEncoder, messages: list[Any], called: Sequence[str], tools: Any, options: dict[str, Any]
) -> np.ndarray:
    """Return the template's token that ends a reply, then the tokens of `messages`, and then the generation prompt.

    Args:
        called: The names of the tools that the reply has called, as far as they are known.
        tools: The schemas that the prompt has shown.
        options: The template's variables.
    """
    turns = [turn.message for turn in read_turns([_QUESTION, _ANSWER, *messages, _ANSWER], frozenset())]
    added = turns[2:-1]
    are_merged = turns[1] != _ANSWER or turns[-1] != _ANSWER  # An answer may be read as a part of its neighbour.
    if are_merged or not added or "assistant" in (added[0]["role"], added[-1]["role"]):
        raise BadRecord("the added turns must begin and end with a tool's result or a user's turn")
    if added[0]["role"] != "tool":
        return encoder.after_answer(_after(_ANSWER, messages, tools, options), 1)
    names = called or [turn.get("name", UNKNOWN_TOOL) for turn in added if turn["role"] == "tool"]
    with contextlib.suppress(BadRecord):  # Some templates show only one call in a turn, and still show every result.
        return encoder.after_answer(_after(_calling(names), messages, tools, options), 1)
    return encoder.after_answer(_after(_calling(names[:1]), messages, tools, options), 1)
