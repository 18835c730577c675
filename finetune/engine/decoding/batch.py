"""A Batch decodes replies side by side. They attend to three sets of keys, of which the first exists only once:

        opening               tails, padded on the left     generated
    [ b o o k . . . ]    [ . . c l a i m  1 ]            [ y e s ]
                         [ c l a i m  t w o ]            [ n o . ]

The opening is the prefix that all prompts share. The stock model's cache holds only the generated tokens, and the
states of recurrent layers.

Scores are kept in fp32, as a flash kernel keeps them: rounded to bf16, they spoil a model whose keys have large biases,
such as Qwen2. The short sets are therefore multiplied in fp32. The opening goes through an attention kernel, in a few
stretches so that it fills a GPU. Each stretch then acts as one more key, with its log-sum-exp as the score and its
output as the value. A layer with a window sees so little of the opening that it treats that as a short set too.
"""

import copy
import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from finetune.engine.attention.blocks import Blocks
from finetune.engine.attention.choice import alone, choose_kernel, kernel_need
from finetune.engine.attention.kernels.base import Kernel
from finetune.support.devices import to_device

_SHORTEST_STRETCH = 4096  # The opening is not divided into stretches of fewer keys than this.
_MOST_STRETCHES = 32
STATE_NAMES = ("conv_states", "recurrent_states")  # A recurrent layer's cache has its tensors under these names.
_NO_WINDOW = 2**31  # A window of this many keys reaches all of them.


@dataclass(frozen=True)
class Keys:
    """The last keys and values that an attention module has seen, each (sequences, key heads, tokens, dim)."""

    keys: Tensor
    values: Tensor
    window: int | None

    def __len__(self) -> int:
        return self.keys.shape[2]

    def __getitem__(self, tokens: slice) -> "Keys":
        return Keys(self.keys[:, :, tokens], self.values[:, :, tokens], self.window)

    def clone(self) -> "Keys":
        return Keys(self.keys.clone(), self.values.clone(), self.window)

    def split_before_last(self, count: int) -> tuple["Keys", "Keys"]:
        """Split the keys that the next token can see into the earlier ones and the last `count`."""
        seen = self[-self.window :] if self.window else self
        boundary = max(0, len(seen) - count)
        return seen[:boundary], seen[boundary:]


@dataclass
class Tail:
    """What a prompt has beyond the opening."""

    length: int
    keys: dict[Any, Keys]  # The tail's keys in each attention module.
    states: dict[int, Any]  # Each recurrent layer's state at the prompt's end, by the layer's number.
    # If the reply is to be continued, this has the tail's keys in each layer of the cache.
    in_cache: dict[int, Keys] = field(default_factory=dict)


@functools.cache
def _kernel(device: torch.device, dtype: torch.dtype, heads: int, dim: int) -> Kernel:
    return choose_kernel("auto", kernel_need(device, dtype, heads, heads, dim), alone).kernel


def _stacked(tails: list[Keys]) -> Keys:
    """Pad the tails on the left to one length, and stack them."""
    longest = max(map(len, tails))
    keys = torch.cat([pad(tail.keys, (0, 0, longest - len(tail), 0)) for tail in tails])
    values = torch.cat([pad(tail.values, (0, 0, longest - len(tail), 0)) for tail in tails])
    return Keys(keys, values, tails[0].window)


def _joined(states: list[Any]) -> Any:
    """Join one recurrent layer's caches, one for each sequence, into that layer's cache for the batch."""
    joined = copy.deepcopy(states[0])
    for name in STATE_NAMES:
        tensors = getattr(joined, name)
        for number in tensors:
            tensors[number] = torch.cat([getattr(state, name)[number] for state in states])
    return joined


def _widened(x: Tensor, dim: int) -> Tensor:
    """Pad the last axis to `dim`, because a kernel takes one size for keys and values."""
    return x if x.shape[-1] == dim else pad(x, (0, dim - x.shape[-1]))


def _as_one_sequence(x: Tensor) -> Tensor:
    """Fold the sequences into the queries, so that they can meet keys that all sequences share.

    (sequences, key heads, group, width) becomes (1, key heads, sequences x group, width).
    """
    return x.transpose(0, 1).flatten(1, 2)[None]


def _by_sequence(x: Tensor, sequences: int) -> Tensor:
    """Undo `_as_one_sequence`."""
    return x[0].unflatten(1, (sequences, -1)).transpose(0, 1)


def _masked(scores: Tensor, room: Tensor) -> Tensor:
    """Let each sequence see only its last `room` keys. `scores` is (sequences, key heads, group, keys)."""
    distance = torch.arange(scores.shape[3], 0, -1, device=scores.device)
    return scores.masked_fill_(distance > room.view(-1, 1, 1, 1), -torch.inf)


class Batch:
    """The keys and states of replies that are decoded together.

    Args:
        opening: How many tokens all prompts share.
        shared: For each attention module, the opening's keys that any sequence sees.
        tails: What each sequence's prompt has beyond the opening.
        cache: An empty cache of the stock model, for the generated tokens.
    """

    def __init__(self, opening: int, shared: dict[Any, Keys], tails: list[Tail], cache: Any) -> None:
        self.opening = opening
        self.cache = cache
        self.steps = 0  # How many generated tokens each sequence has been given.
        self.shared = shared
        self.in_cache = [tail.in_cache for tail in tails]
        self.tails = {module: _stacked([tail.keys[module] for tail in tails]) for module in shared}
        self.device = next(iter(shared.values())).keys.device
        self.lengths = to_device([tail.length for tail in tails], self.device)
        self._for_kernel: dict[Any, list[Tensor]] = {}  # The opening's keys and values, as (tokens, key heads, dim).
        self._stretches: dict[int, Blocks] = {}  # `_blocks` caches its results here.
        for number in tails[0].states:
            cache.layers[number] = _joined([tail.states[number] for tail in tails])

    @property
    def positions(self) -> Tensor:
        """The position of each sequence's next token, as (sequences, 1)."""
        return (self.lengths + self.opening + self.steps)[:, None]

    def keep(self, sequences: np.ndarray) -> None:
        """Keep only the given sequences, once the other replies have ended."""
        kept = to_device(sequences, self.device)
        self.lengths = self.lengths[kept]
        self.in_cache = [self.in_cache[sequence] for sequence in sequences]
        for module, tails in self.tails.items():
            self.tails[module] = Keys(tails.keys[kept], tails.values[kept], tails.window)
        self.cache.reorder_cache(kept)

    def _blocks(self, queries: int) -> Blocks:
        """Return the kernel's blocks, in which each stretch of the opening meets one copy of the queries."""
        if queries not in self._stretches:
            count = min(_MOST_STRETCHES, max(1, self.opening // _SHORTEST_STRETCH))
            query_bounds = [queries * number for number in range(count + 1)]
            key_bounds = [self.opening * number // count for number in range(count + 1)]
            self._stretches[queries] = Blocks(query_bounds, key_bounds, False, self.device)
        return self._stretches[queries]

    def _through_kernel(self, module: Any, q: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """Attend to each stretch of the opening.

        Returns the log-sum-exps as (sequences, key heads, group, stretches), and the outputs, which have one more axis
        for the values.
        """
        shared = self.shared[module]
        sequences, key_heads, group, _ = q.shape
        value_dim = shared.values.shape[3]
        dim = max(q.shape[3], value_dim)
        if module not in self._for_kernel:
            tensors = shared.keys, shared.values
            self._for_kernel[module] = [_widened(x[0].transpose(0, 1), dim).contiguous() for x in tensors]
        blocks = self._blocks(sequences * group)
        queries = _widened(q, dim).transpose(1, 2).expand(len(blocks), -1, -1, -1, -1).flatten(0, 2)
        kernel = _kernel(self.device, q.dtype, key_heads, dim)
        keys, values = self._for_kernel[module]
        out, lse = kernel.forward(queries, keys, values, blocks, scale)
        scores = lse.unflatten(1, (-1, sequences, group)).permute(2, 0, 3, 1)
        return scores, out[..., :value_dim].unflatten(0, (-1, sequences, group)).permute(1, 3, 2, 0, 4)

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Attend from (sequences, heads, 1, dim) to all three sets. `key` and `value` are the generated tokens'."""
        sequences, key_heads = key.shape[:2]
        scale = options.get("scaling") or query.shape[3] ** -0.5
        shared = self.shared[module]
        tails = self.tails[module]
        window = shared.window
        _, generated = Keys(key, value, window).split_before_last(self.steps)
        q = query.reshape(sequences, key_heads, -1, query.shape[3])  # A group's heads become its queries.
        q_fp32 = q.float() * scale

        # Each set of keys gives scores, as (sequences, key heads, group, keys).
        room = (window or _NO_WINDOW) - self.steps  # How many of the prompt's keys the window still reaches.
        scores = {
            "generated": q_fp32 @ generated.keys.float().mT,
            "tails": _masked(q_fp32 @ tails.keys.float().mT, self.lengths.clamp(max=room)),
        }
        if window:
            opening_scores = _by_sequence(_as_one_sequence(q_fp32) @ shared.keys.float().mT, sequences)
            scores["opening"] = _masked(opening_scores, room - self.lengths)
        elif self.opening:
            scores["stretches"], stretch_outputs = self._through_kernel(module, q, scale)
        sinks = options.get("s_aux")
        if sinks is not None:
            scores["sinks"] = sinks.float().view(1, key_heads, -1, 1).expand(sequences, -1, -1, -1)

        # One softmax over all sets gives the weights of each set's values. Sinks have no values.
        sizes = [part.shape[3] for part in scores.values()]
        probabilities = torch.cat(list(scores.values()), 3).softmax(3)
        weights = dict(zip(scores, probabilities.split(sizes, 3), strict=True))
        out = (weights["generated"].to(value.dtype) @ generated.values).float()
        out += weights["tails"].to(value.dtype) @ tails.values
        if window:
            out += _by_sequence(_as_one_sequence(weights["opening"]).to(value.dtype) @ shared.values, sequences)
        elif self.opening:
            out += (weights["stretches"][..., None] * stretch_outputs).sum(3)
        return out.to(value.dtype).reshape(sequences, 1, query.shape[1], -1)
