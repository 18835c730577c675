"""Divide a chunk's attention passes between the keys that are at hand and those that earlier chunks have stored.

The keys at hand are the chunk's, with a halo in front: the stored keys that a causal pass takes, because a window
reaches them. Passes without a mask are divided by the chunk that holds their keys, so that one stored chunk is
read at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from finetune.batching.blocks import AttentionPass, Ranges, spread

_AT_HAND = -1  # This stands for the chunk of a key that need not be read from the store.


class StoredKeyIndex:
    """Where each stored token lies. `chunk` and `row` have shape (tokens,), and are -1 for a token that is not stored.

    The token at a place of the stream has the index `row[place]` in the tensor of the chunk `chunk[place]`.
    """

    def __init__(self, places: Sequence[np.ndarray], tokens: int) -> None:
        self.places = places
        self.chunk, self.row = np.full((2, tokens), -1, np.int32)
        for number, stored in enumerate(places):
            self.chunk[stored] = number
            self.row[stored] = np.arange(len(stored))


@dataclass(frozen=True)
class Lookback:
    """A chunk's attention passes, by where their keys lie."""

    halo: dict[int, np.ndarray]  # For each earlier chunk, the indices of its stored keys that a window reaches.
    near: list[AttentionPass]  # The passes over the halo's keys, followed by this chunk's keys.
    far: dict[int, list[AttentionPass]]  # For each earlier chunk, the passes over its stored keys.


def _groups(labels: np.ndarray) -> dict[int, np.ndarray]:
    """Return the indices at which each label occurs."""
    order = np.argsort(labels, kind="stable")
    distinct, firsts = np.unique(labels[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, firsts[1:]), strict=False))


def _over(plan: AttentionPass, kept: np.ndarray, indices: np.ndarray) -> AttentionPass:
    """Narrow a pass without a mask to those of its keys that `kept` indexes. These keys now lie at `indices`."""
    block_of_key = np.searchsorted(plan.keys.offsets, kept, "right") - 1
    blocks, key_counts = np.unique(block_of_key, return_counts=True)
    offsets = np.array(plan.queries.offsets)
    starts = offsets[blocks]
    ends = offsets[blocks + 1]
    queries = Ranges.taking(plan.queries.indices[spread(starts, ends)], ends - starts)
    return AttentionPass(queries, Ranges.taking(indices, key_counts), False)


def halo_of(passes: Sequence[AttentionPass], places: np.ndarray) -> np.ndarray:
    """Return the places of the keys that a chunk's causal passes take from outside the chunk's `places`."""
    causal_keys = np.concatenate([plan.keys.indices for plan in passes if plan.causal])
    is_outside = ~np.isin(causal_keys, places)  # `np.setdiff1d` would first sort all keys, and few lie outside.
    return np.unique(causal_keys[is_outside])


def look_back(passes: Sequence[AttentionPass], places: np.ndarray, shelved: StoredKeyIndex) -> Lookback:
    """Divide the passes of the chunk whose tokens are at `places`. The passes name keys by places in the stream."""
    outside = halo_of(passes, places)
    halo_places = {chunk: outside[at] for chunk, at in _groups(shelved.chunk[outside]).items()}
    at_hand = np.concatenate([*halo_places.values(), places])
    index_at_hand = np.full(len(shelved.row), -1, np.int32)
    index_at_hand[at_hand] = np.arange(len(at_hand))

    near: list[AttentionPass] = []
    far: dict[int, list[AttentionPass]] = {}
    for plan in passes:
        keys = plan.keys.indices
        if plan.causal:
            near.append(replace(plan, keys=Ranges.taking(index_at_hand[keys], np.diff(plan.keys.offsets))))
            continue
        holders = np.where(index_at_hand[keys] >= 0, _AT_HAND, shelved.chunk[keys])
        for chunk, kept in _groups(holders).items():
            if chunk == _AT_HAND:
                near.append(_over(plan, kept, index_at_hand[keys[kept]]))
            else:
                far.setdefault(chunk, []).append(_over(plan, kept, shelved.row[keys[kept]]))
    halo = {chunk: shelved.row[reached].astype(np.int64) for chunk, reached in halo_places.items()}
    return Lookback(halo, near, far)
