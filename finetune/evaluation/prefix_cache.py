"""The stock model with one key/value cache, cut back between examples, so that a shared book is read once."""

import collections
import contextlib
import copy
import inspect
from typing import Any

import numpy as np
import torch
import transformers
from packaging.version import Version
from transformers import DynamicCache

from finetune.basics.errors import UserError
from finetune.batching.markers import flagged, marker_start
from finetune.data.records.tokens import Example
from finetune.evaluation.attention import use_decoding_attention
from finetune.learner.comparison import comparing, refusal
from finetune.model.build import body_of
from finetune.model.config import ModelSpec
from finetune.model.head import Head
from finetune.model.lora import adapters_off
from finetune.model.shape import own_setting

# With a window, or on top of a cache, the stock model builds a (new tokens x all tokens) mask. Pieces keep that small.
_PIECE = 512
_SNAPSHOTS = 16  # a recurrent state cannot be cut back, so it is remembered after each of the last so many pieces


class PrefixCache:
    """With the `marker` of an activated adapter, tokens that the adapter acts on are held with their bits flipped."""

    def __init__(self, model: Any, marker: tuple[int, ...] = ()) -> None:
        use_decoding_attention(model)
        renamed = "cache" in inspect.signature(type(body_of(model)).forward).parameters  # in newer versions
        self.model, self.marker, self.cache_name = model, marker, "cache" if renamed else "past_key_values"
        self.head, self.tokens_read = Head.of(model, _PIECE), 0
        kinds = getattr(model.config, "layer_types", None) or ()
        self.recurrent = [number for number, kind in enumerate(kinds) if kind == "linear_attention"]
        self.in_pieces = bool(self.recurrent or own_setting(model.config, "sliding_window"))
        if self.recurrent and Version(transformers.__version__) < Version("5.27"):
            raise UserError("eval on linear attention needs a newer cache. Run: pip install 'transformers>=5.27'")
        self._clear()

    def _clear(self) -> None:
        self.cache = DynamicCache(config=self.model.config) if self.recurrent else DynamicCache()
        self.cached = np.zeros(0, np.int32)
        self.snapshots: collections.deque[tuple[int, dict[int, Any]]] = collections.deque(maxlen=_SNAPSHOTS)

    def _forward(self, ids: np.ndarray, adapted: bool) -> torch.Tensor:
        inputs = torch.tensor(ids, dtype=torch.long, device=self.model.device)[None]
        with contextlib.nullcontext() if adapted else adapters_off(self.model):
            output = body_of(self.model)(input_ids=inputs, use_cache=True, **{self.cache_name: self.cache})
        return output.last_hidden_state[0]

    def _read(self, ids: np.ndarray) -> torch.Tensor:
        self.cached, self.tokens_read = np.r_[self.cached, ids], self.tokens_read + len(ids)
        return self._forward(~ids, True) if ids[0] < 0 else self._forward(ids, not self.marker)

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
        count, unmarked = min(first, len(self.cached)), int(np.count_nonzero(ids >= 0))
        common = int(np.r_[self.cached[:count] != ids[:count], True].argmax())
        self._cut_back(0 if common < len(ids) // 8 else common)
        states = []
        while (at := len(self.cached)) < len(ids):
            size = _PIECE if at or self.in_pieces else len(ids)  # from nothing, the causal kernel needs no mask
            end = min(at + size, *(stop for stop in (common if self.recurrent else 0, unmarked, len(ids)) if stop > at))
            states.append(self._read(ids[at:end])[max(0, first - at) :].clone())
            if self.recurrent:
                self.snapshots.append((end, {n: copy.deepcopy(self.cache.layers[n]) for n in self.recurrent}))
        return torch.cat(states)

    def _flagged(self, ids: np.ndarray) -> np.ndarray:
        return flagged(ids, marker_start(ids, self.marker)) if self.marker else ids

    @torch.no_grad()
    def losses(self, example: Example) -> np.ndarray:
        """Of each of the example's targets."""
        targets = np.flatnonzero(example.mask)
        states = self._states(self._flagged(example.ids)[: targets[-1]], targets[0] - 1)[targets - targets[0]]
        labels = torch.tensor(example.ids[targets], dtype=torch.long, device=states.device)
        return -self.head.log_probabilities(states, labels).cpu().double().numpy()

    @torch.no_grad()
    def generate(self, prompt: np.ndarray, stop_ids: set[int], limit: int) -> tuple[list[int], bool]:
        """Greedily. Returns the reply without its stop token, and whether it was cut off."""
        state, reply = self._states(self._flagged(prompt), len(prompt) - 1), []
        while (token := int(self.head.logits(state[-1]).argmax())) not in stop_ids:
            reply.append(token)
            if len(reply) == limit:
                return reply, True
            state = self._read(np.array([~token if self.cached[-1] < 0 else token], np.int32))
        return reply, False


def check_cache(spec: ModelSpec) -> None:
    """For a family with no tests: through the cache, a shrunken copy must get each of the stock model's losses."""
    errors = []
    with comparing(spec, training=False) as both, torch.no_grad():
        cache = PrefixCache(both.copy())
        for ids, _ in both.documents:
            for targets in (15, 1):  # the second cuts the cache back and reads one token, as decoding does
                mask = np.arange(len(ids)) >= len(ids) - targets
                errors.append(cache.losses(Example(ids, mask)) - both.losses(ids, mask).numpy())
    if not (error := np.abs(np.concatenate(errors)).max()) < 1e-4:
        raise refusal(
            spec, f"read through a cache, a shrunken copy's losses are up to {error:.1e} off the stock model's"
        )
