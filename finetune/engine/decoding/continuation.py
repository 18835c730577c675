"""A Continuation holds what a model has read of a finished reply, so that a later turn need not read it again.

    opening              own
    [ b o o k . . . ]    [ q u e s t i o n  r e p l y ]

The replies of a batch hold one copy of their opening's keys between them. A layer with a window holds only the last of
its keys, and a recurrent layer only its state.
"""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from finetune.engine.decoding.batch import STATE_NAMES, Keys
from finetune.engine.decoding.keys import KeyLayer


@dataclass(frozen=True)
class Continuation:
    ids: np.ndarray  # The flagged tokens that have been read. A reply's last token is not among them.
    keys: dict[int, list[Keys]]  # For each layer's number, these are consecutive stretches that end with `ids`.
    states: dict[int, Any]  # Each recurrent layer's state, by the layer's number.

    def opens(self, ids: np.ndarray) -> bool:
        return len(self.ids) < len(ids) and np.array_equal(self.ids, ids[: len(self.ids)])

    def restore(self, cache: Any) -> None:
        """Fill an empty cache of the stock model."""
        for number, stretches in self.keys.items():
            layer = cache.layers[number]
            keys = torch.cat([stretch.keys for stretch in stretches], 2)
            values = torch.cat([stretch.values for stretch in stretches], 2)
            layer.update(keys, values)
            layer.forgotten = len(self.ids) - keys.shape[2]
        for number, state in self.states.items():
            cache.layers[number] = copy.deepcopy(state)
            # The stock model takes its positions from this count, of which a batch has only one.
            cache.layers[number].cumulative_length_linear.fill_(len(self.ids))


def held_keys(cache: Any, sequence: int = 0) -> dict[int, Keys]:
    """Return views of one sequence's keys in a cache, by the number of the layer."""
    rows = slice(sequence, sequence + 1)
    return {
        number: Keys(layer.keys[rows], layer.values[rows], layer.window)
        for number, layer in enumerate(cache.layers)
        if isinstance(layer, KeyLayer) and layer.is_initialized
    }


def state_of(states: Any, sequence: int) -> Any:
    """Return a copy of one sequence's part of a recurrent layer's cache."""
    part = copy.copy(states)
    for name in STATE_NAMES:
        setattr(part, name, {key: x[sequence : sequence + 1].clone() for key, x in getattr(states, name).items()})
    return copy.deepcopy(part)


def seen_by_next_token(stretches: list[Keys]) -> list[Keys]:
    """Leave out a windowed layer's earlier stretch if the last one fills the window, as a gap may part them."""
    last = stretches[-1]
    return [last] if last.window and len(last) >= last.window - 1 else stretches
