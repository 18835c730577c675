"""Turns the prompts that a script gives to `Learner.generate` into episodes, and episodes into its replies."""

from typing import Any

import numpy as np

from finetune.data.records.fields import Fields, is_turn
from finetune.data.records.prompts import Prompt, read_prompts
from finetune.data.records.record import Record
from finetune.data.records.tokens import ChatEncoder
from finetune.sampling.episodes import Episode
from finetune.sampling.tools import Tools
from finetune.support.errors import UserError


def as_list_of_prompts(given: Any) -> list[Any]:
    """Put a lone question, record, chat or list of token ids into a list. Its parts are no prompts by themselves."""
    if isinstance(given, str | dict):
        return [given]
    items = list(given)
    is_one_prompt = items and (
        is_turn(items[0]) or (not isinstance(items[0], str | dict | list) and np.ndim(items[0]) == 0)
    )
    return [given] if is_one_prompt else items


def _checked_ids(number: int, given: Any, vocabulary: int) -> np.ndarray:
    ids = np.array(given.tolist() if hasattr(given, "tolist") else given)
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or not 0 <= ids.min() <= ids.max() < vocabulary:
        raise UserError(f"Prompt {number} should be a question, a chat, or a flat list of the model's token ids.")
    return ids.astype(np.int32)


def episode_of_reply(reply: Any, place: str = "the prompt") -> Episode:
    """Read what `generate` or `extend` has returned."""
    needed = ("input_ids", "mask", "logprobs", "finish_reason")
    if not isinstance(reply, dict) or any(name not in reply for name in needed) or 1 not in reply["mask"]:
        raise UserError("extend takes one of the replies that generate has returned, and then a list of turns.")
    start = list(reply["mask"]).index(1)
    ids, mask, logprobs = (np.asarray(reply[name])[start:].tolist() for name in needed[:3])
    prompt_ids = np.array(reply["input_ids"][:start], np.int32)
    options = reply.get("chat_template_kwargs") or {}
    prompt = Prompt(Record(place, None, 0), prompt_ids, tools=reply.get("tools"), options=options)
    turns = reply.get("turns") or [{"role": "assistant", "content": reply.get("text", "")}]
    return Episode(prompt, (0,), ids, mask, logprobs, turns, reply["finish_reason"])


def reply_of_episode(episode: Episode) -> dict[str, Any]:
    """Return an episode as a script sees it. It holds all that `extend` needs to go on."""
    reply: dict[str, Any] = {"text": episode.text} if episode.finish_reason else {}
    reply |= {"finish_reason": episode.finish_reason, **episode.as_tokens()}
    if len(episode.turns) > 1 or episode.prompt.tools:
        reply["turns"] = episode.turns
    shown = {"tools": episode.prompt.tools, "chat_template_kwargs": episode.prompt.options}
    return reply | {name: value for name, value in shown.items() if value}


def first_episode(number: int, given: Any, encoder: ChatEncoder, tools: Tools, vocabulary: int) -> Episode:
    """Read a prompt that is given as a question, a chat, a record, token ids, or what `extend` has returned."""
    place = f"Prompt {number}"
    if isinstance(given, dict) and "turns" in given and given.get("finish_reason", "") is None:
        return episode_of_reply(given, place)
    if isinstance(given, str | dict) or (len(given) and isinstance(given[0], dict)):
        record = Record(place, {"prompt": given} if isinstance(given, str) else given, 0)
        return Episode(read_prompts([record], Fields(options=tools.shown_in({})), encoder)[0])
    return Episode(Prompt(Record(place, None, 0), _checked_ids(number, given, vocabulary)))
