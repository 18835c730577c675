"""The Sampler turns prompts into replies.

It sorts the prompts, so that those with a common opening are decoded in one batch. Each reply has a separate random
generator, so its draws do not depend on what shares its batch.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.batching.trees import common_length
from finetune.engine.decoding.prefix_cache import PrefixCache
from finetune.support.devices import to_device
from finetune.support.errors import UserError

_COLDEST = 1e-6  # Below this temperature, decoding is greedy. The logits would otherwise overflow.
_MOST_SEQUENCES = 64
_MOST_TOKENS = 2**16  # A batch's sequences together hold at most this many tokens beyond their common opening.


@dataclass(frozen=True)
class Sampling:
    """The settings that all replies of a call share."""

    max_new_tokens: int
    temperature: float = 0.0  # At 0, decoding is greedy.
    top_p: float = 1.0
    vocabulary: int | None = None  # The tokenizer's size. A model may have more weight rows, which spell nothing.
    stop_strings: tuple[str, ...] = ()  # A reply also ends with the token that completes one of these.

    def ends_in_stop_string(self, ids: list[int], backend: Any, length: int | None = None) -> bool:
        """Return whether a stop string lies in the last few of a reply's first `length` tokens."""
        if not self.stop_strings:
            return False
        length = length or len(ids)
        # Each token spells at least a byte. One more is read, since a decoder may drop the first one's space.
        reach = 1 + max(len(stop.encode()) for stop in self.stop_strings)
        tail = backend.decode(ids[max(0, length - reach) : length], False)
        return any(stop in tail for stop in self.stop_strings)


@dataclass(frozen=True)
class Request:
    prompt: np.ndarray
    stop_ids: frozenset[int] = frozenset()
    seed: tuple[int, ...] = (0,)


@dataclass
class Reply:
    ids: list[int] = field(default_factory=list)  # These include the token that ended the reply.
    logprobs: list[float] = field(default_factory=list)  # These are the model's, before temperature and top_p.
    cut_off: bool = True  # True unless a stop token or a stop string ended the reply.
    has_end_token: bool = True  # False if a reply that is not cut off ends in its own text.

    def text(self, backend: Any) -> str:
        """Decode the reply without its stop token. Other special tokens stay."""
        ids = self.ids[:-1] if self.has_end_token and not self.cut_off else self.ids
        return str(backend.decode(ids, False))

    @property
    def finish_reason(self) -> str:
        return "length" if self.cut_off else "stop"


def not_a_number() -> UserError:
    return UserError(
        "The model gives NaN, so its weights are damaged or its training has diverged. Take an earlier checkpoint. "
        "If it ran in bf16, try float32."
    )


def _choose(logits: Tensor, draws: list[float], sampling: Sampling) -> Tensor:
    """Choose each sequence's token: the one at which the running sum of its probabilities passes its draw.

    `logits` is (sequences, vocabulary), and `draws` has a number from [0, 1) for each sequence.
    """
    logits = logits[:, : sampling.vocabulary]
    if sampling.temperature < _COLDEST:
        return logits.argmax(1)
    chances = (logits / sampling.temperature).softmax(1)
    order = None
    if sampling.top_p < 1:
        chances, order = chances.sort(descending=True, stable=True)
        # A token stays if the likelier tokens together have less than top_p.
        chances = chances * (chances.cumsum(1) - chances < sampling.top_p)
    sums = chances.cumsum(1, dtype=torch.float64)
    thresholds = sums[:, -1:] * to_device(draws, sums.device)[:, None]
    chosen = torch.searchsorted(sums, thresholds, right=True).clamp_(max=sums.shape[1] - 1)  # NaN would give one more.
    if order is not None:
        chosen = order.gather(1, chosen)
    return chosen[:, 0]


@dataclass(frozen=True)
class Sampler:
    cache: PrefixCache
    sampling: Sampling
    backend: Any = None  # The tokenizer's backend, which stop strings need.
    # Ranks that run one model together use this to agree on each step's tokens.
    agree: Callable[[list[int]], list[int]] = list
    on_token: Callable[[Reply], None] | None = None  # It is given a reply each time that the reply has grown.

    def _in_prompt_order(self, requests: Sequence[Request]) -> list[tuple[int, np.ndarray]]:
        """Return each request's number and flagged prompt, sorted so that prompts that open alike are adjacent."""
        # Many requests may hold the same array, which is then sorted only once.
        prompts = {id(request.prompt): self.cache.flagged(request.prompt) for request in requests}
        sorted_keys = sorted(prompts, key=lambda key: prompts[key].tobytes())
        places = {key: place for place, key in enumerate(sorted_keys)}
        numbers = sorted(range(len(requests)), key=lambda number: places[id(requests[number].prompt)])
        return [(number, prompts[id(requests[number].prompt)]) for number in numbers]

    def batches(self, requests: Sequence[Request]) -> Iterator[list[int]]:
        """Yield the requests' numbers in batches. A batch takes as many neighbours in the prompts' order as fit."""
        most_sequences = _MOST_SEQUENCES if self.cache.batches else 1
        batch: list[int] = []
        first_prompt = np.zeros(0)
        opening = 0
        longest = 0
        for number, ids in self._in_prompt_order(requests):
            opening = min(opening, common_length(first_prompt, ids))
            longest = max(longest, len(ids))
            tokens_of_each = longest - opening + self.sampling.max_new_tokens
            fits = len(batch) < min(most_sequences, _MOST_TOKENS // tokens_of_each)
            # An adapter is on for all sequences of a batch or for none, so their last tokens must be flagged alike.
            joins = batch and fits and (ids[-1] < 0) == (first_prompt[-1] < 0)
            if not joins:
                if batch:
                    yield batch
                batch = []
                first_prompt = ids
                opening = len(ids)
                longest = len(ids)
            batch.append(number)
        if batch:
            yield batch

    @torch.no_grad()
    def _decode(self, requests: list[Request], before: Callable[[int], None]) -> list[Reply]:
        """Decode one batch, until every reply has ended."""
        states, batch = self.cache.begin([request.prompt for request in requests], before)
        generators = [np.random.default_rng(request.seed) for request in requests]
        replies = [Reply() for _ in requests]
        unfinished = list(range(len(requests)))
        while True:
            logits = self.cache.head.logits(states).float()
            draws = [generators[number].random() for number in unfinished]
            chosen = _choose(logits, draws, self.sampling)
            scores = logits.log_softmax(1).gather(1, chosen[:, None])[:, 0]
            # Tokens and scores are read back together, so that the host waits only once in each step.
            local_tokens, logprobs = torch.stack([chosen.double(), scores.double()]).tolist()
            if not all(map(math.isfinite, logprobs)):
                raise not_a_number()
            tokens = self.agree([int(token) for token in local_tokens])
            for sequence, (number, token, logprob) in enumerate(zip(unfinished, tokens, logprobs, strict=True)):
                reply = replies[number]
                reply.ids.append(token)
                reply.logprobs.append(logprob)
                reply.cut_off = token not in requests[number].stop_ids
                if reply.cut_off and self.sampling.ends_in_stop_string(reply.ids, self.backend):
                    reply.cut_off = False
                    reply.has_end_token = False
                has_ended = not reply.cut_off or len(reply.ids) == self.sampling.max_new_tokens
                if has_ended and batch and self.cache.keeps_replies:
                    self.cache.keep_reply(requests[number].prompt, reply.ids, batch, sequence)
                if self.on_token:
                    self.on_token(reply)
            kept = np.flatnonzero([replies[number].cut_off for number in unfinished])
            is_at_limit = len(replies[unfinished[0]].ids) == self.sampling.max_new_tokens
            if not len(kept) or is_at_limit:
                return replies
            if batch and len(kept) < len(unfinished):
                batch.keep(kept)
            unfinished = [unfinished[index] for index in kept]
            states = self.cache.advance([tokens[index] for index in kept], batch)

    def replies(
        self, requests: Sequence[Request], before: Callable[[int], None] = lambda _: None
    ) -> Iterator[dict[int, Reply]]:
        """Yield the replies of one batch at a time, by their requests' numbers.

        `before` is called with each request's number, just before that request's prompt is read.
        """
        self.cache.next_call()
        for numbers in self.batches(requests):

            def before_prompt(index: int, numbers: list[int] = numbers) -> None:
                before(numbers[index])

            replies = self._decode([requests[number] for number in numbers], before_prompt)
            yield dict(zip(numbers, replies, strict=True))

    def all_replies(self, requests: Sequence[Request]) -> list[Reply]:
        """Return the replies in the order of their requests."""
        by_number = {number: reply for batch in self.replies(requests) for number, reply in batch.items()}
        return [by_number[number] for number in range(len(requests))]
