"""The stock model with one key/value cache, cut back between examples, so that a shared book is read once."""

import inspect
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from finetune.data.records.tokens import Example
from finetune.evaluation.attention import use_decoding_attention

# On top of a cache, the stock model builds a (new tokens x all tokens) mask. Short pieces keep that small.
_PIECE = 512


class PrefixCache:
    def __init__(self, model: Any) -> None:
        use_decoding_attention(model)
        renamed = "cache" in inspect.signature(type(model.model).forward).parameters  # in newer versions
        self.model, self.cache_name = model, "cache" if renamed else "past_key_values"
        self.cache, self.cached = DynamicCache(), np.zeros(0, np.int32)
        self.tokens_read = 0

    def _read(self, ids: np.ndarray) -> torch.Tensor:
        inputs = torch.tensor(ids, dtype=torch.long, device=self.model.device)[None]
        self.cached, self.tokens_read = np.r_[self.cached, ids], self.tokens_read + len(ids)
        return self.model.model(input_ids=inputs, use_cache=True, **{self.cache_name: self.cache}).last_hidden_state[0]

    def _states(self, ids: np.ndarray, first: int) -> torch.Tensor:
        """Bring the cache to `ids`, and return the hidden states from position `first` on."""
        count = min(first, len(self.cached))
        common = int(np.r_[self.cached[:count] != ids[:count], True].argmax())
        if common < len(ids) // 8 or not common:  # from nothing, it all goes through the causal kernel at once
            self.cache, self.cached = DynamicCache(), ids[:0]
            return self._read(ids)[first:]
        if common < len(self.cached):
            self.cache.crop(common - len(self.cached))
            self.cached = self.cached[:common]
        pieces = [
            self._read(ids[at : at + _PIECE])[max(0, first - at) :].clone() for at in range(common, len(ids), _PIECE)
        ]
        return torch.cat(pieces)

    @torch.no_grad()
    def loss(self, example: Example) -> float:
        """Summed over the example's targets."""
        targets = np.flatnonzero(example.mask)
        states = self._states(example.ids[: targets[-1]], targets[0] - 1)[targets - targets[0]]
        labels = torch.tensor(example.ids[targets], dtype=torch.long, device=states.device)
        pairs = zip(states.split(_PIECE), labels.split(_PIECE), strict=True)
        return sum(
            float(torch.nn.functional.cross_entropy(self.model.lm_head(x).float(), y, reduction="sum"))
            for x, y in pairs
        )

    @torch.no_grad()
    def generate(self, prompt: np.ndarray, stop_ids: set[int], limit: int) -> tuple[list[int], bool]:
        """Greedily. Returns the reply without its stop token, and whether it was cut off."""
        state, reply = self._states(prompt, len(prompt) - 1), []
        while (token := int(self.model.lm_head(state[-1]).argmax())) not in stop_ids:
            reply.append(token)
            if len(reply) == limit:
                return reply, True
            state = self._read(np.array([token], np.int32))
        return reply, False
