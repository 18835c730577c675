"""A PrefixCache runs the stock model with one key/value cache, and rewinds it between examples to read a book once.

Two kinds of layer cannot be rewound to just any place. A recurrent layer has only its state, so that is remembered
after each of the last few blocks of tokens. A layer with a window holds the keys of that window and of a margin: from a
little before the place where the examples have parted so far. To rewind any further, the book is read again.

With `keeps_replies`, each finished reply leaves a `Continuation`, from which a prompt of the next call may go on.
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
from finetune.engine.decoding.continuation import Continuation, held_keys, seen_by_next_token, state_of
from finetune.engine.decoding.keys import KeyLayer
from finetune.engine.head import Head
from finetune.engine.layers.experts import route_stock_experts
from finetune.engine.shape import own_setting
from finetune.models.build import body_of
from finetune.models.families import is_tested
from finetune.models.lora import adapters_off
from finetune.support.devices import to_device
from finetune.support.errors import UserError

# With a window, or on top of a cache, the stock model builds a (new tokens x all tokens) mask. Tokens are read in
# blocks of this size, which keeps the mask small.
_TOKENS_READ_AT_ONCE = 512
_BLOCKS_BACK = 16  # A recurrent or windowed layer can be rewound by at most this many blocks.
_WORTHWHILE_DIVISOR = 8  # A cached prefix is kept only if it is at least an eighth of the new sequence.


def _windows(config: Any) -> list[int | None]:
    """Return each layer's window. A family that names no types of layer gives all of them the same one."""
    window = own_setting(config, "sliding_window")
    kinds = own_setting(config, "layer_types") or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


class PrefixCache:
    """A stock model with the keys and values of the last sequence that it has read.

    Args:
        model: The transformers model.
        marker: An activated adapter's marker, if there is one. The tokens that such an adapter acts on are *flagged*:
            they are held with their bits flipped, so they are negative, and never equal a token of the base model.
    """

    def __init__(self, model: Any, marker: tuple[int, ...] = ()) -> None:
        self.model = model
        self.marker = marker
        self.head = Head.of(model, _TOKENS_READ_AT_ONCE)
        self.device = self.head.weight.device
        self.tokens_read = 0
        self.keeps_replies = False
        self.kept_replies: list[Continuation] = []
        self._continuable: list[Continuation] = []  # The call before this one has left these.
        # Newer versions of transformers have renamed the cache's argument.
        is_renamed = "cache" in inspect.signature(type(body_of(model)).forward).parameters
        self.cache_name = "cache" if is_renamed else "past_key_values"
        # Only a tested family decodes in batches, since another may hand its attention more than we know of.
        self.batches = is_tested(model.config.model_type)
        kinds = getattr(model.config, "layer_types", None) or ()
        self.recurrent = [number for number, kind in enumerate(kinds) if kind == "linear_attention"]
        self.always_in_blocks = bool(self.recurrent or own_setting(model.config, "sliding_window"))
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
        self.cached = np.zeros(0, np.int32)  # The flagged ids of the tokens in the cache.
        self.keys: dict[Any, Keys] = {}  # The keys and values as each attention module last saw them.
        # A snapshot has a number of tokens, and each recurrent layer's state after that many.
        self.snapshots: collections.deque[tuple[int, dict[int, Any]]] = collections.deque(maxlen=_BLOCKS_BACK)
        self.fork: int | None = None  # The earliest place to which the cache has been rewound, or probably will be.

    def _forward(self, ids: np.ndarray, adapted: bool, beside: Batch | dict[Any, Keys], **named: Any) -> torch.Tensor:
        """Return the final hidden states of (sequences, tokens) plain ids. Adapters act only if `adapted`."""
        inputs = to_device(ids, self.device, torch.long)
        base_only = contextlib.nullcontext() if adapted else adapters_off(self.model)
        with base_only, decoding_attention(self.model, beside):
            # This avoids the hooks, with which an activated adapter looks for a marker that may have come earlier.
            return body_of(self.model).forward(input_ids=inputs, use_cache=True, **named).last_hidden_state

    def _read(self, ids: np.ndarray) -> torch.Tensor:
        """Add tokens to the cache, and return their hidden states. Either all of them are flagged, or none is."""
        length = len(self.cached)
        before_fork = min(self.fork or length, length) - _TOKENS_READ_AT_ONCE
        earliest_rewind = max(before_fork, length - _BLOCKS_BACK * _TOKENS_READ_AT_ONCE)
        for layer in self._key_layers(self.cache):
            layer.forget_before(earliest_rewind)
        self.cached = np.r_[self.cached, ids]
        self.tokens_read += len(ids)
        is_flagged = ids[0] < 0
        plain_ids = ~ids if is_flagged else ids
        adapted = is_flagged or not self.marker
        return self._forward(plain_ids[None], adapted, self.keys, **{self.cache_name: self.cache})[0]

    def _rewind(self, length: int) -> None:
        """Keep at most `length` tokens. Recurrent and windowed layers may force the cache to keep fewer."""
        if self.recurrent and length < len(self.cached):
            while self.snapshots and self.snapshots[-1][0] > length:
                self.snapshots.pop()
            length, states = self.snapshots[-1] if self.snapshots else (0, {})
            for number, state in states.items():
                self.cache.layers[number] = copy.deepcopy(state)
        layers = self._key_layers(self.cache)
        if not length or not all(layer.can_rewind_to(length) for layer in layers):
            self._clear()
        elif length < len(self.cached):
            for layer in layers:
                layer.rewind_to(length)
            self.cached = self.cached[:length]

    def _take_snapshot(self) -> None:
        states = {number: copy.deepcopy(self.cache.layers[number]) for number in self.recurrent}
        self.snapshots.append((len(self.cached), states))

    def _states(self, ids: np.ndarray, first: int) -> torch.Tensor:
        """Bring the cache to the flagged `ids`, and return the hidden states from position `first` on."""
        common = common_length(self.cached, ids[:first])
        is_worth_keeping = common >= len(ids) // _WORTHWHILE_DIVISOR
        self._rewind(common if is_worth_keeping else 0)
        fork = common if common and is_worth_keeping else first
        self.fork = min(fork, self.fork or fork)

        # A block ends where the adapter begins to act. A recurrence also needs a snapshot where the examples part.
        unflagged = int(np.count_nonzero(ids >= 0))
        stops = [unflagged, len(ids)]
        if self.recurrent:
            stops.append(common)
        states = []
        while len(self.cached) < len(ids):
            start = len(self.cached)
            # On an empty cache the causal kernel needs no mask, so all tokens can be read at once.
            size = _TOKENS_READ_AT_ONCE if start or self.always_in_blocks else len(ids)
            next_stop = min(stop for stop in stops if stop > start)
            end = min(start + size, next_stop)
            unwanted = max(0, first - start)
            states.append(self._read(ids[start:end])[unwanted:].clone())
            if self.recurrent:
                self._take_snapshot()
        return torch.cat(states)

    def flagged(self, ids: np.ndarray) -> np.ndarray:
        """Return the ids, with the bits flipped in those that an activated adapter acts on."""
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
        """Copy what the cache holds beyond its first `opening` tokens."""
        length = len(self.cached) - opening
        keys = {module: seen.split_before_last(length)[1].clone() for module, seen in self.keys.items()}
        states = self.snapshots[-1][1] if self.recurrent else {}
        in_cache = {}
        for number, held in held_keys(self.cache).items() if self.keeps_replies else ():
            in_cache[number] = (held[-held.window :] if held.window else held[opening:]).clone()
        return Tail(length, keys, states, in_cache)

    def next_call(self) -> None:
        """Offer the replies that have been kept so far to the coming prompts, and forget any older ones."""
        self._continuable = self.kept_replies
        self.kept_replies = []

    def _go_on_from_a_reply(self, ids: np.ndarray) -> None:
        """Bring the cache to the end of an earlier reply, if the flagged `ids` go on from one."""
        earlier = next((each for each in self._continuable if each.opens(ids)), None)
        if earlier and len(earlier.ids) > common_length(self.cached, ids):
            self._clear()
            earlier.restore(self.cache)
            self.cached = earlier.ids
            if self.recurrent:
                self._take_snapshot()

    def keep_reply(self, prompt: np.ndarray, reply: list[int], batch: Batch, sequence: int) -> None:
        """Keep what has been read of a reply that has just ended. `sequence` is its present place in the batch."""
        flagged_prompt = self.flagged(prompt)
        read = np.array(reply[:-1], np.int32)
        ids = np.r_[flagged_prompt, ~read if flagged_prompt[-1] < 0 else read]
        of_last_prompt = held_keys(self.cache)
        generated = held_keys(batch.cache, sequence)
        keys = {}
        for number, tail in batch.in_cache[sequence].items():
            stretches = [tail] if tail.window else [of_last_prompt[number][: batch.opening], tail]
            if number in generated:
                stretches = seen_by_next_token([*stretches, generated[number].clone()])
            keys[number] = stretches
        states = {number: state_of(batch.cache.layers[number], sequence) for number in self.recurrent}
        self.kept_replies.append(Continuation(ids, keys, states))

    def _opening_keys(self, opening: int, windowed: bool) -> dict[Any, Keys]:
        """Return the opening's keys that the next token can see, in the layers with a window or in those without."""
        tail_length = len(self.cached) - opening
        chosen = {module: seen for module, seen in self.keys.items() if bool(seen.window) == windowed}
        return {module: seen.split_before_last(tail_length)[0] for module, seen in chosen.items()}

    def begin(self, prompts: list[np.ndarray], before: Callable[[int], None]) -> tuple[torch.Tensor, Batch | None]:
        """Read the prompts of a batch. `before` is called with each prompt's index, just before that prompt is read.

        Returns each prompt's last hidden state, as (prompts, hidden size), and the Batch that `advance` needs. The
        Batch is None for a family that decodes one reply at a time.
        """
        prompts = list(map(self.flagged, prompts))
        opening = min(common_length(prompts[0], ids) for ids in prompts)
        shortest = int(np.argmin([len(ids) for ids in prompts]))
        states: list[torch.Tensor] = []
        tails: list[Tail] = []
        for index, ids in enumerate(prompts):
            before(index)
            is_repeat = index > 0 and np.array_equal(ids, prompts[index - 1]) and np.array_equal(ids, self.cached)
            if is_repeat:
                states.append(states[-1])
                tails.append(tails[-1])
            else:
                self._go_on_from_a_reply(ids)
                states.append(self._states(ids, len(ids) - 1))
                tails.append(self._tail(opening))
            if index == shortest:  # No other prompt's window reaches further back into the opening.
                in_windows = {
                    module: keys.clone() for module, keys in self._opening_keys(opening, windowed=True).items()
                }
        if not self.batches:
            return torch.cat(states), None
        shared = in_windows | self._opening_keys(opening, windowed=False)
        return torch.cat(states), Batch(opening, shared, tails, self._new_cache())

    def advance(self, tokens: list[int], batch: Batch | None) -> torch.Tensor:
        """Add one token to each sequence, and return the new hidden states, as (sequences, hidden size)."""
        is_flagged = self.cached[-1] < 0
        ids = np.array(tokens)
        if not batch:
            return self._read(~ids if is_flagged else ids)
        for layer in self._key_layers(batch.cache):
            layer.forget_before(batch.steps)
        named = {"position_ids": batch.positions, self.cache_name: batch.cache}
        batch.steps += 1
        adapted = is_flagged or not self.marker
        return self._forward(ids[:, None], adapted, batch, **named)[:, 0]
