"""An episode is a prompt with all that follows it: the model's replies, and the turns that are added between them.

    tokens      prompt ...  call <end>  <tool> result <end> <assistant>  answer <end>
    mask        0 0 0 0 0   1    1      0      0      0     0            1      1

Tokens are only ever appended, so training sees exactly what the model was given and what it wrote.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from finetune.data.records.calls import CallReader, sample_call_ending
from finetune.data.records.continuing import UNKNOWN_TOOL, from_the_end_token
from finetune.data.records.prompts import Prompt
from finetune.data.records.record import BadRecord
from finetune.data.records.template import Message
from finetune.data.records.tokens import ChatEncoder
from finetune.engine.decoding.sampler import Reply, Request, Sampler
from finetune.sampling.tools import Tools, error_result
from finetune.support.errors import UserError

Sample = Callable[[list[Request]], list[Reply]]  # Such a function returns a reply to each request, in order.


@dataclass(frozen=True)
class Episode:
    """An episode so far. `ids`, `mask` and `logprobs` have an entry for each token after the prompt.

    Attributes:
        turns: The messages after the prompt. A reply is one message, with the model's text as it is.
        finish_reason: "stop" or "length" for the last reply, or "tool_calls" if no turn was left to answer its call.
            It is None while a reply is awaited.
    """

    prompt: Prompt
    seed: tuple[int, ...] = (0,)
    ids: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    turns: list[Message] = field(default_factory=list)
    finish_reason: str | None = None

    @property
    def text(self) -> str:
        """The text of the last turn."""
        return str(self.turns[-1]["content"])

    @property
    def replies(self) -> int:
        return sum(turn.get("role") == "assistant" for turn in self.turns)

    @property
    def sampled_tokens(self) -> int:
        """How many tokens the model has written. These are the episode's targets."""
        return sum(self.mask)

    @property
    def all_ids(self) -> np.ndarray:
        return np.r_[self.prompt.ids, self.ids].astype(np.int32) if self.ids else self.prompt.ids

    def with_reply(self, reply: Reply, backend: Any) -> "Episode":
        return replace(
            self,
            ids=self.ids + reply.ids,
            mask=self.mask + [1] * len(reply.ids),
            logprobs=self.logprobs + reply.logprobs,
            turns=[*self.turns, {"role": "assistant", "content": reply.text(backend)}],
            finish_reason=reply.finish_reason,
        )

    def as_tokens(self) -> dict[str, list[Any]]:
        """Return the episode as a token record, in which the sampled tokens are the targets."""
        zeros = [0] * len(self.prompt.ids)
        ids = self.prompt.ids.tolist() + self.ids
        return {"input_ids": ids, "mask": zeros + self.mask, "logprobs": zeros + self.logprobs}

    def progress(self) -> dict[str, Any]:
        """Return all that has happened since the prompt, as JSON. `replace` puts it back."""
        return {name: getattr(self, name) for name in ("ids", "mask", "logprobs", "turns", "finish_reason")}


@dataclass(frozen=True)
class Player:
    """Takes episodes to their end. After a reply that calls tools, it adds their results and samples again.

    Attributes:
        stop_ids: The model's own. The tokens with which the template ends an answer or a call count too.
        max_turns: The most replies in an episode.
        room: A turn is begun only while the episode has at most this many tokens.
        on_one_rank: Where several ranks play the same episodes, this runs the tools once for all of them.
    """

    encoder: ChatEncoder
    stop_ids: frozenset[int]
    tools: Tools = field(default_factory=Tools)
    max_turns: int = 1
    room: float = math.inf
    on_one_rank: Callable[[Callable[[], Any]], Any] = lambda action: action()

    def __post_init__(self) -> None:
        if self.tools and not self._reader:
            raise UserError(
                "The chat template shows no tool calls in a form that can be read, so the model cannot use tools. "
                "Take a model that was made for tools, or give another --chat_template."
            )

    @cached_property
    def _reader(self) -> CallReader | None:
        return CallReader.of(self.encoder)

    @cached_property
    def _all_stop_ids(self) -> frozenset[int]:
        return self.stop_ids | sample_call_ending(self.encoder) if self.tools else self.stop_ids

    @cached_property
    def _guarded_encoder(self) -> ChatEncoder:
        """What a tool returns is text, even where it spells a token that would forge a turn."""
        encoder = self.encoder
        special_tokens = "token" if encoder.special_tokens == "token" else "text"
        return ChatEncoder(encoder.tokenizer, encoder.given, encoder.today, special_tokens=special_tokens)

    def extended(self, episode: Episode, messages: list[Message]) -> Episode:
        """Return an episode with some turns added after its last reply, and then the prompt for the next reply."""
        prompt = episode.prompt
        calls = self._reader.read(episode.text) if self._reader else None
        called = [name for name, _ in calls or ()]
        try:
            added = from_the_end_token(self._guarded_encoder, messages, called, prompt.tools, prompt.options).tolist()
        except BadRecord as error:
            raise UserError(f"The turns after a reply to {prompt.record.place} cannot be added: {error}.") from None
        last = episode.ids[-1]
        closes_turns = self.encoder.template(bool(prompt.tools)).closes_turns
        has_ended = episode.finish_reason != "length" and last in self.encoder.control and closes_turns
        if has_ended or last == added[0]:
            del added[0]
        return replace(
            episode,
            ids=episode.ids + added,
            mask=episode.mask + [0] * len(added),
            logprobs=episode.logprobs + [0] * len(added),
            turns=[*episode.turns, *messages],
            finish_reason=None,
        )

    def _after_reply(self, episode: Episode) -> Episode:
        """Answer the calls in an episode's last reply, if it has any and if another turn may follow."""
        if not self.tools or episode.finish_reason != "stop":
            return episode
        assert self._reader
        if not self._reader.is_tried_in(episode.text):
            return episode
        calls = self._reader.read(episode.text)  # This is None if the reply has a call that cannot be read.
        if calls == []:
            return episode
        if episode.replies >= self.max_turns:
            return replace(episode, finish_reason="tool_calls")
        if calls is None:
            results = [error_result(UNKNOWN_TOOL, "the call could not be read. Write it again in the usual form.")]
        else:
            results = self.on_one_rank(lambda: [self.tools.run(call) for call in calls])
        longer = self.extended(episode, results)
        has_room = len(longer.prompt.ids) + len(longer.ids) <= self.room
        return longer if has_room else replace(episode, finish_reason="length")

    def request(self, episode: Episode) -> Request:
        seed = (*episode.seed, episode.replies) if episode.replies else episode.seed
        return Request(episode.all_ids, self._all_stop_ids | episode.prompt.stop_ids, seed)

    def play(self, episodes: list[Episode], sample: Sample) -> list[Episode]:
        """Return the episodes at their end. All of them take each turn together."""
        episodes = list(episodes)
        while waiting := [number for number, episode in enumerate(episodes) if not episode.finish_reason]:
            replies = sample([self.request(episodes[number]) for number in waiting])
            for number, reply in zip(waiting, replies, strict=True):
                episodes[number] = self._after_reply(episodes[number].with_reply(reply, self.encoder.backend))
        return episodes

    def play_in_batches(self, episodes: list[Episode], sampler: Sampler) -> Iterator[dict[int, Episode]]:
        """Yield the finished episodes of one batch at a time, by their numbers.

        A batch plays to its end before the next begins, so the cache holds the earlier turns of only one batch.
        """
        batches = list(sampler.batches([self.request(episode) for episode in episodes]))
        is_continued_by_hand = any(episode.turns for episode in episodes)
        sampler.cache.keeps_replies = bool(self.tools) or (is_continued_by_hand and len(batches) == 1)
        for numbers in batches:
            played = self.play([episodes[number] for number in numbers], sampler.all_replies)
            yield dict(zip(numbers, played, strict=True))
        if not is_continued_by_hand:
            sampler.cache.kept_replies.clear()
