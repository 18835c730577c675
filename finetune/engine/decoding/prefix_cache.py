"""The stock model with one key/value cache, cut back between examples, so that a shared book is read once.

Two kinds of layer cannot be cut back to just any place. A recurrent layer has only its state, so that is remembered
after each of the last few pieces. A layer with a window holds the keys of that window and of a margin: from a little
before the place where the examples have parted so far. A cut that goes further back reads the book again.
"""

import collections
import contextlib
import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from packaging.version import Version
from transformers import DynamicCache

from finetune.batching.markers import flagged, marker_start
from finetune.batching.trees import common_length
from finetune.data.records.tokens import Example
from finetune.engine.decoding.attention import decoding_attention
from finetune.engine.decoding.batch import Batch, Keys, Tail
from finetune.engine.decoding.keys import KeyLayer
from finetune.engine.head import Head
from finetune.engine.layers.experts import route_stock_experts
from finetune.engine.shape import own_setting
from finetune.models.build import body_of
from finetune.models.families import is_tested
from finetune.models.lora import adapters_off
from finetune.support.devices import to_device
from finetune.support.errors import UserError

# With a window, or on top of a cache, the stock model builds a (new tokens x all tokens) mask. Pieces keep that small.
_PIECE = 512
_PIECES_BACK = 16  # The furthest that a recurrent or windowed layer can be cut back.


def _windows(config: Any) -> list[int | None]:
    """Return each layer's window. A family that names no types of layer gives all of them the same one."""
    window = own_setting(config, "sliding_window")
    kinds = own_setting(config, "layer_types") or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


class PrefixCache:
    """With the `marker` of an activated adapter, tokens that the adapter acts on are held with their bits flipped."""

    def __init__(self, model: Any, marker: tuple[int, ...] = ()) -> None:
        self.model = model
        self.marker = marker
        self.head = Head.of(model, _PIECE)
        self.device = self.head.weight.device
        self.tokens_read = 0
        is_renamed = "cache" in inspect.signature(type(body_of(model)).forward).parameters  # in newer versions
        self.cache_name = "cache" if is_renamed else "past_key_values"
        self.batches = is_tested(model.config.model_type)  # Another family may hand its attention more than we know.
        kinds = getattr(model.config, "layer_types", None) or ()
        self.recurrent = [number for number, kind in enumerate(kinds) if kind == "linear_attention"]
        self.in_pieces = bool(self.recurrent or own_setting(model.config, "sliding_window"))
        if self.recurrent and Version(transformers.__version__) < Version("5.27"):
            raise UserError("Decoding linear attention needs a newer cache. Run: pip install 'transformers>=5.27'")
        route_stock_experts(model)
        self._clear()

    def _new_cache(self) -> Any:
        cache = DynamicCache(config=self.model.config) if self.recurrent else DynamicCache()
        # An untested family keeps all keys, since its config may not say which layers have the window.
        windows = _windows(self.model.config) if self.batches else [None] * self.model.config.num_hidden_layers
        cache.layers = [
            cache.layers[number] if number in self.recurrent else KeyLayer(window)
            for number, window in enumerate(windows)
        ]
        return cache

    @staticmethod
    def _key_layers(cache: Any) -> list[KeyLayer]:
        return [layer for layer in cache.layers if isinstance(layer, KeyLayer)]

    def _clear(self) -> None:
        self.cache = self._new_cache()
        self.cached = np.zeros(0, np.int32)
        self.keys: dict[Any, Keys] = {}  # as each attention module last saw them
        self.snapshots: collections.deque[tuple[int, dict[int, Any]]] = collections.deque(maxlen=_PIECES_BACK)
        self.fork: int | None = None  # The earliest place to which the cache has been cut back, or probably will be.

    def _forward(self, ids: np.ndarray, adapted: bool, beside: Batch | dict[Any, Keys], **named: Any) -> torch.Tensor:
        inputs = to_device(ids, self.device, torch.long)
        base_only = contextlib.nullcontext() if adapted else adapters_off(self.model)
        with base_only, decoding_attention(self.model, beside):
            # Not through its hooks, with which an activated adapter looks for a marker that may have come earlier.
            return body_of(self.model).forward(input_ids=inputs, use_cache=True, **named).last_hidden_state

    def _read(self, ids: np.ndarray) -> torch.Tensor:
        length = len(self.cached)
        earliest_cut = max(min(self.fork or length, length) - _PIECE, length - _PIECES_BACK * _PIECE)
        for layer in self._key_layers(self.cache):
            layer.forget_before(earliest_cut)
        self.cached = np.r_[self.cached, ids]
        self.tokens_read += len(ids)
        plain, adapted = (~ids, True) if ids[0] < 0 else (ids, not self.marker)
        return self._forward(plain[None], adapted, self.keys, **{self.cache_name: self.cache})[0]

    def _cut_back(self, length: int) -> None:
        """Keep at most so many tokens."""
        if self.recurrent and length < len(self.cached):
            while self.snapshots and self.snapshots[-1][0] > length:
                self.snapshots.pop()
            length, states = self.snapshots[-1] if self.snapshots else (0, {})
            for number, state in states.items():
                self.cache.layers[number] = copy.deepcopy(state)
        layers = self._key_layers(self.cache)
        if not length or not all(layer.can_cut_to(length) for layer in layers):
            self._clear()
        elif length < len(self.cached):
            for layer in layers:
                layer.cut_to(length)
            self.cached = self.cached[:length]

    def _states(self, ids: np.ndarray, first: int) -> torch.Tensor:
        """Bring the cache to `ids`, and return the hidden states from position `first` on."""
        common = common_length(self.cached, ids[:first])
        is_worth_keeping = common >= len(ids) // 8
        self._cut_back(common if is_worth_keeping else 0)
        fork = common if common and is_worth_keeping else first
        self.fork = min(fork, self.fork or fork)
        unmarked = int(np.count_nonzero(ids >= 0))
        stops = common if self.recurrent else 0, unmarked, len(ids)
        states = []
        while (at := len(self.cached)) < len(ids):
            size = _PIECE if at or self.in_pieces else len(ids)  # From nothing, the causal kernel needs no mask.
            end = min(at + size, *(stop for stop in stops if stop > at))
            states.append(self._read(ids[at:end])[max(0, first - at) :].clone())
            if self.recurrent:
                self.snapshots.append((end, {n: copy.deepcopy(self.cache.layers[n]) for n in self.recurrent}))
        return torch.cat(states)

    def flagged(self, ids: np.ndarray) -> np.ndarray:
        return flagged(ids, marker_start(ids, self.marker)) if self.marker else ids

    @torch.no_grad()
    def losses(self, example: Example) -> np.ndarray:
        """Return the loss of each of the example's targets."""
        targets = np.flatnonzero(example.mask)
        states = self._states(self.flagged(example.ids)[: targets[-1]], targets[0] - 1)
        predicting = states[to_device(targets - targets[0], self.device)]
        labels = to_device(example.ids[targets], self.device, torch.long)
        return -self.head.log_probabilities(predicting, labels).cpu().double().numpy()

    def _tail(self, opening: int) -> Tail:
        length = len(self.cached) - opening
        keys = {module: seen.cut_before_last(length)[1].clone() for module, seen in self.keys.items()}
        return Tail(length, keys, self.snapshots[-1][1] if self.recurrent else {})

    def _opening_keys(self, opening: int, windowed: bool) -> dict[Any, Keys]:
        """Return the opening's keys that the next token can see, in the layers with a window or in those without."""
        tail = len(self.cached) - opening
        chosen = {module: seen for module, seen in self.keys.items() if bool(seen.window) == windowed}
        return {module: seen.cut_before_last(tail)[0] for module, seen in chosen.items()}

    def begin(self, prompts: list[np.ndarray], before: Callable[[int], None]) -> tuple[torch.Tensor, Batch | None]:
        """Read a prompt for each row, after `before(row)`. Returns the last hidden states, and what `advance` needs."""
        prompts = list(map(self.flagged, prompts))
        opening = min(common_length(prompts[0], ids) for ids in prompts)
        shortest = int(np.argmin([len(ids) for ids in prompts]))
        states: list[torch.Tensor] = []
        tails: list[Tail] = []
        for row, ids in enumerate(prompts):
            before(row)
            is_new = not (row and np.array_equal(ids, prompts[row - 1]) and np.array_equal(ids, self.cached))
            states.append(self._states(ids, len(ids) - 1) if is_new else states[-1])
            tails.append(self._tail(opening) if is_new else tails[-1])
            if row == shortest:  # No other row's window reaches further back into the opening.
                in_windows = {module: keys.clone() for module, keys in self._opening_keys(opening, True).items()}
        if not self.batches:
            return torch.cat(states), None
        shared = in_windows | self._opening_keys(opening, False)
        return torch.cat(states), Batch(opening, shared, tails, self._new_cache())

    def advance(self, tokens: list[int], batch: Batch | None) -> torch.Tensor:
        """Add a token to each row. Returns their hidden states."""
        is_flagged = self.cached[-1] < 0
        if not batch:
            return self._read(~np.array(tokens) if is_flagged else np.array(tokens))
        for layer in self._key_layers(batch.cache):
            layer.forget_before(batch.steps)
        named = {"position_ids": batch.positions, self.cache_name: batch.cache}
        batch.steps += 1
        return self._forward(np.array(tokens)[:, None], is_flagged or not self.marker, batch, **named)[:, 0]
