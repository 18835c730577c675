"""Replies that are decoded side by side. They attend to three sets of keys, of which the first exists only once:

        opening               tails, padded on the left     generated
    [ b o o k . . . ]    [ . . c l a i m  1 ]            [ y e s ]
                         [ c l a i m  t w o ]            [ n o . ]

The stock model's cache holds only the generated tokens, and the states of recurrent layers.
"""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

Keys = tuple[Tensor, Tensor]  # and values, each (rows, key heads, tokens, dim)


@dataclass
class Tail:
    """What a prompt has beyond the opening."""

    length: int
    keys: dict[Any, Keys]  # by attention module
    states: dict[int, Any]  # by recurrent layer, at the prompt's end


def _stacked(parts: list[Tensor]) -> Tensor:
    longest = max(part.shape[2] for part in parts)
    return torch.cat([pad(part, (0, 0, longest - part.shape[2], 0)) for part in parts])


def _joined(states: list[Any]) -> Any:
    joined = copy.deepcopy(states[0])
    for name in ("conv_states", "recurrent_states"):
        for number in getattr(joined, name):
            getattr(joined, name)[number] = torch.cat([getattr(state, name)[number] for state in states])
    return joined


class Batch:
    def __init__(self, opening: int, keys: dict[Any, Keys], tails: list[Tail], cache: Any) -> None:
        """The first `opening` of `keys` are the opening's. `tails` has one for each row. `cache` is empty."""
        self.opening, self.cache, self.steps = opening, cache, 0
        self.shared = {module: (k[0, :, :opening], v[0, :, :opening]) for module, (k, v) in keys.items()}
        self.tails = {module: [_stacked([x.keys[module][n] for x in tails]) for n in (0, 1)] for module in keys}
        self.lengths = torch.tensor([tail.length for tail in tails], device=next(iter(keys.values()))[0].device)
        for number in tails[0].states:
            cache.layers[number] = _joined([tail.states[number] for tail in tails])

    @property
    def positions(self) -> Tensor:
        """(rows, 1), of the next token."""
        return (self.lengths + self.opening + self.steps)[:, None]

    def keep(self, rows: np.ndarray) -> None:
        """Drop the rows whose replies have ended."""
        kept = torch.as_tensor(rows, device=self.lengths.device)
        self.lengths = self.lengths[kept]
        for keys in self.tails.values():
            keys[:] = [x[kept] for x in keys]
        self.cache.reorder_cache(kept)

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """`query` is (rows, heads, 1, dim). `key` and `value` are those of the generated tokens."""
        rows, groups, generated = key.shape[:3]
        window = options.get("sliding_window") or 2**31
        q = query.reshape(rows, groups, -1, query.shape[3])  # a group's heads become its queries
        (shared_keys, shared_values), (tail_keys, tail_values) = self.shared[module], self.tails[module]
        shared_keys, shared_values = shared_keys[:, -window:], shared_values[:, -window:]

        def each_row(by_group: Tensor) -> Tensor:
            return by_group.unflatten(1, (rows, q.shape[2])).transpose(0, 1)

        def all_rows(by_row: Tensor) -> Tensor:
            return by_row.transpose(0, 1).flatten(1, 2)

        def hidden(scores: Tensor, room: Tensor) -> Tensor:
            """Each row sees only the last `room` of these keys."""
            distance = torch.arange(scores.shape[3], 0, -1, device=scores.device)
            return scores.masked_fill_(distance > room.view(-1, 1, 1, 1), -torch.inf)

        room = torch.full_like(self.lengths, window - generated)
        from_shared = each_row(all_rows(q) @ shared_keys.mT)
        scores = [
            hidden(from_shared, room - self.lengths) if options.get("sliding_window") else from_shared,
            hidden(q @ tail_keys.mT, torch.minimum(room, self.lengths)),
            q @ key[:, :, -window:].mT,
        ]
        sizes, whole = [x.shape[3] for x in scores], torch.cat(scores, 3).float()
        whole *= options.get("scaling") or q.shape[3] ** -0.5
        if (sinks := options.get("s_aux")) is not None:
            whole = torch.cat([whole, sinks.float().view(1, groups, -1, 1).expand(rows, -1, -1, -1)], 3)
        weights = whole.softmax(3)[..., : sum(sizes)].to(value.dtype).split(sizes, 3)
        out = each_row(all_rows(weights[0]) @ shared_values) + weights[1] @ tail_values
        return (out + weights[2] @ value[:, :, -window:]).reshape(rows, 1, query.shape[1], -1)
