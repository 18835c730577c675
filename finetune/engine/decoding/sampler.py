"""Prompts -> replies. Each reply draws from random numbers of its own, whatever shares its batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.batching.trees import common_length
from finetune.engine.decoding.prefix_cache import PrefixCache
from finetune.support.devices import to_device

_MOST_ROWS = 64
_MOST_TOKENS = 2**16  # that a batch's rows hold of their own, beyond their common opening


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    vocabulary: int | None = None  # the tokenizer's. A model may have more rows, which spell nothing


@dataclass(frozen=True)
class Request:
    prompt: np.ndarray
    stop_ids: frozenset[int] = frozenset()
    seed: tuple[int, ...] = (0,)


@dataclass
class Reply:
    ids: list[int] = field(default_factory=list)  # with the token that ended it
    logprobs: list[float] = field(default_factory=list)  # the model's own, before temperature and top_p
    cut_off: bool = True

    def text(self, backend: Any) -> str:
        return str(backend.decode(self.ids if self.cut_off else self.ids[:-1], False))

    @property
    def finish_reason(self) -> str:
        return "length" if self.cut_off else "stop"

    def after(self, prompt: np.ndarray) -> dict[str, list[Any]]:
        """As a token record."""
        return {
            "input_ids": prompt.tolist() + self.ids,
            "mask": [0] * len(prompt) + [1] * len(self.ids),
            "logprobs": [0] * len(prompt) + self.logprobs,
        }


def _choose(logits: Tensor, draws: list[float], sampling: Sampling) -> Tensor:
    """Each row's token: where the running sum of its probabilities passes its draw."""
    logits = logits[:, : sampling.vocabulary]
    if not sampling.temperature:
        return logits.argmax(1)
    chances, order = (logits / sampling.temperature).softmax(1), None
    if sampling.top_p < 1:
        chances, order = chances.sort(descending=True, stable=True)
        chances = chances * (chances.cumsum(1) - chances < sampling.top_p)
    sums = chances.cumsum(1, dtype=torch.float64)
    chosen = torch.searchsorted(sums, sums[:, -1:] * to_device(draws, sums.device)[:, None], right=True)
    return (chosen if order is None else order.gather(1, chosen))[:, 0]


@dataclass(frozen=True)
class Sampler:
    cache: PrefixCache
    sampling: Sampling
    agree: Callable[[list[int]], list[int]] = list  # on each step's tokens, among ranks that run one model together

    def _batches(self, requests: Sequence[Request]) -> Iterator[list[int]]:
        """Neighbours in the order of their prompts, as many as fit."""
        prompts = {id(request.prompt): self.cache.flagged(request.prompt) for request in requests}
        places = {key: n for n, key in enumerate(sorted(prompts, key=lambda key: prompts[key].tobytes()))}
        batch: list[int] = []
        first, opening, longest = np.zeros(0), 0, 0
        for number in sorted(range(len(requests)), key=lambda n: places[id(requests[n].prompt)]):
            ids = prompts[id(requests[number].prompt)]
            opening, longest = min(opening, common_length(first, ids)), max(longest, len(ids))
            own = longest - opening + self.sampling.max_new_tokens
            fits = len(batch) < min(_MOST_ROWS if self.cache.batches else 1, _MOST_TOKENS // own)
            if not (batch and fits and (ids[-1] < 0) == (first[-1] < 0)):  # an adapter is on for all rows, or none
                yield from filter(None, [batch])
                batch, first, opening, longest = [], ids, len(ids), len(ids)
            batch.append(number)
        yield from filter(None, [batch])

    @torch.no_grad()
    def _decode(self, requests: list[Request], before: Callable[[int], None]) -> list[Reply]:
        states, rows = self.cache.begin([request.prompt for request in requests], before)
        randoms, replies = [np.random.default_rng(x.seed) for x in requests], [Reply() for _ in requests]
        going = list(range(len(requests)))
        while True:
            logits = self.cache.head.logits(states).float()
            chosen = _choose(logits, [randoms[n].random() for n in going], self.sampling)
            scores = logits.log_softmax(1).gather(1, chosen[:, None])[:, 0]
            own_tokens, logprobs = torch.stack([chosen.double(), scores.double()]).tolist()  # The host's only wait.
            tokens = self.agree([int(token) for token in own_tokens])
            for n, token, logprob in zip(going, tokens, logprobs, strict=True):
                replies[n].ids.append(token)
                replies[n].logprobs.append(logprob)
                replies[n].cut_off = token not in requests[n].stop_ids
            kept = np.flatnonzero([replies[n].cut_off for n in going])
            if not len(kept) or len(replies[going[0]].ids) == self.sampling.max_new_tokens:
                return replies
            if rows and len(kept) < len(going):
                rows.keep(kept)
            going = [going[row] for row in kept]
            states = self.cache.advance([tokens[row] for row in kept], rows)

    def replies(
        self, requests: Sequence[Request], before: Callable[[int], None] = lambda _: None
    ) -> Iterator[dict[int, Reply]]:
        """A batch at a time, by the requests' numbers. `before` gets each one just before its prompt is read."""
        for batch in self._batches(requests):
            found = self._decode([requests[n] for n in batch], lambda row: before(batch[row]))  # noqa: B023 (at once)
            yield dict(zip(batch, found, strict=True))

    def all_replies(self, requests: Sequence[Request]) -> list[Reply]:
        found = {number: reply for batch in self.replies(requests) for number, reply in batch.items()}
        return [found[number] for number in range(len(requests))]
