"""The stock model with one key/value cache, cut back between examples, so that a shared book is read once."""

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

from finetune.basics.errors import UserError
from finetune.batching.markers import flagged, marker_start
from finetune.data.records.tokens import Example
from finetune.decoding.attention import decoding_attention
from finetune.decoding.batch import Batch, Keys, Tail
from finetune.model.build import body_of
from finetune.model.families import is_tested
from finetune.model.head import Head
from finetune.model.lora import adapters_off
from finetune.model.shape import own_setting

# With a window, or on top of a cache, the stock model builds a (new tokens x all tokens) mask. Pieces keep that small.
_PIECE = 512
_SNAPSHOTS = 16  # a recurrent state cannot be cut back, so it is remembered after each of the last so many pieces


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    count = min(len(a), len(b))
    return int(np.r_[a[:count] != b[:count], True].argmax())


class PrefixCache:
    """With the `marker` of an activated adapter, tokens that the adapter acts on are held with their bits flipped."""

    def __init__(self, model: Any, marker: tuple[int, ...] = ()) -> None:
        renamed = "cache" in inspect.signature(type(body_of(model)).forward).parameters  # in newer versions
        self.model, self.marker, self.cache_name = model, marker, "cache" if renamed else "past_key_values"
        self.head, self.tokens_read = Head.of(model, _PIECE), 0
        self.batches = is_tested(model.config.model_type)  # another family may hand its attention more than we know
        kinds = getattr(model.config, "layer_types", None) or ()
        self.recurrent = [number for number, kind in enumerate(kinds) if kind == "linear_attention"]
        self.in_pieces = bool(self.recurrent or own_setting(model.config, "sliding_window"))
        if self.recurrent and Version(transformers.__version__) < Version("5.27"):
            raise UserError("Decoding linear attention needs a newer cache. Run: pip install 'transformers>=5.27'")
        self._clear()

    def _new_cache(self) -> Any:
        return DynamicCache(config=self.model.config) if self.recurrent else DynamicCache()

    def _clear(self) -> None:
        self.cache, self.cached = self._new_cache(), np.zeros(0, np.int32)
        self.keys: dict[Any, Keys] = {}  # as each attention module last saw them
        self.snapshots: collections.deque[tuple[int, dict[int, Any]]] = collections.deque(maxlen=_SNAPSHOTS)

    def _forward(self, ids: np.ndarray, adapted: bool, beside: Batch | dict[Any, Keys], **named: Any) -> torch.Tensor:
        inputs = torch.tensor(ids, dtype=torch.long, device=self.head.weight.device)
        base_only = contextlib.nullcontext() if adapted else adapters_off(self.model)
        with base_only, decoding_attention(self.model, beside):
            # Not through its hooks, with which an activated adapter looks for a marker that may have come earlier.
            return body_of(self.model).forward(input_ids=inputs, use_cache=True, **named).last_hidden_state

    def _read(self, ids: np.ndarray) -> torch.Tensor:
        self.cached, self.tokens_read = np.r_[self.cached, ids], self.tokens_read + len(ids)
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
        if not length:
            self._clear()
        elif length < len(self.cached):
            for number, layer in enumerate(self.cache.layers):
                if number not in self.recurrent:
                    layer.crop(length - len(self.cached))
            self.cached = self.cached[:length]

    def _states(self, ids: np.ndarray, first: int) -> torch.Tensor:
        """Bring the cache to `ids`, and return the hidden states from position `first` on."""
        common, unmarked = common_length(self.cached, ids[:first]), int(np.count_nonzero(ids >= 0))
        self._cut_back(0 if common < len(ids) // 8 else common)
        states = []
        while (at := len(self.cached)) < len(ids):
            size = _PIECE if at or self.in_pieces else len(ids)  # from nothing, the causal kernel needs no mask
            end = min(at + size, *(stop for stop in (common if self.recurrent else 0, unmarked, len(ids)) if stop > at))
            states.append(self._read(ids[at:end])[max(0, first - at) :].clone())
            if self.recurrent:
                self.snapshots.append((end, {n: copy.deepcopy(self.cache.layers[n]) for n in self.recurrent}))
        return torch.cat(states)

    def flagged(self, ids: np.ndarray) -> np.ndarray:
        return flagged(ids, marker_start(ids, self.marker)) if self.marker else ids

    @torch.no_grad()
    def losses(self, example: Example) -> np.ndarray:
        """Of each of the example's targets."""
        targets = np.flatnonzero(example.mask)
        states = self._states(self.flagged(example.ids)[: targets[-1]], targets[0] - 1)[targets - targets[0]]
        labels = torch.tensor(example.ids[targets], dtype=torch.long, device=states.device)
        return -self.head.log_probabilities(states, labels).cpu().double().numpy()

    def _tail(self, opening: int) -> Tail:
        keys = {module: (k[:, :, opening:].clone(), v[:, :, opening:].clone()) for module, (k, v) in self.keys.items()}
        return Tail(len(self.cached) - opening, keys, self.snapshots[-1][1] if self.recurrent else {})

    def begin(self, prompts: list[np.ndarray], before: Callable[[int], None]) -> tuple[torch.Tensor, Batch | None]:
        """Read a prompt for each row, after `before(row)`. Returns the last hidden states, and what `advance` needs."""
        prompts = list(map(self.flagged, prompts))
        opening, states, tails = min(common_length(prompts[0], ids) for ids in prompts), list[Any](), list[Tail]()
        for row, ids in enumerate(prompts):
            before(row)
            is_new = not (row and np.array_equal(ids, prompts[row - 1]) and np.array_equal(ids, self.cached))
            states.append(self._states(ids, len(ids) - 1) if is_new else states[-1])
            tails.append(self._tail(opening) if is_new else tails[-1])
        return torch.cat(states), Batch(opening, self.keys, tails, self._new_cache()) if self.batches else None

    def advance(self, tokens: list[int], batch: Batch | None) -> torch.Tensor:
        """Add a token to each row. Returns their hidden states."""
        is_flagged = self.cached[-1] < 0
        if not batch:
            return self._read(~np.array(tokens) if is_flagged else np.array(tokens))
        named = {"position_ids": batch.positions, self.cache_name: batch.cache}
        batch.steps += 1
        return self._forward(np.array(tokens)[:, None], is_flagged or not self.marker, batch, **named)[:, 0]
