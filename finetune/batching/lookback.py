"""A chunk's attention passes, divided between its own keys and those that earlier chunks have stored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from finetune.batching.blocks import AttentionPass, Ranges, spread


class Shelved:
    """Where each stored token lies: in which chunk's tensor, and in which row of it."""

    def __init__(self, places: Sequence[np.ndarray], tokens: int) -> None:
        self.places = places
        self.chunk, self.row = np.full((2, tokens), -1, np.int32)
        for number, own in enumerate(places):
            self.chunk[own], self.row[own] = number, np.arange(len(own))


@dataclass(frozen=True)
class Lookback:
    halo: dict[int, np.ndarray]  # chunk -> the rows of it that a window reaches. They are put before the own keys
    near: list[AttentionPass]  # over those and the own keys
    far: dict[int, list[AttentionPass]]  # chunk -> the passes over its rows


def _groups(labels: np.ndarray) -> dict[int, np.ndarray]:
    """Where each label stands."""
    order = np.argsort(labels, kind="stable")
    found, firsts = np.unique(labels[order], return_index=True)
    return dict(zip(found.tolist(), np.split(order, firsts[1:]), strict=False))


def _over(plan: AttentionPass, kept: np.ndarray, rows: np.ndarray) -> AttentionPass:
    """A pass without a mask, over only the `kept` of its keys, which are now found at `rows`."""
    blocks, counts = np.unique(np.searchsorted(plan.keys.offsets, kept, "right") - 1, return_counts=True)
    offsets = np.array(plan.queries.offsets)
    starts, ends = offsets[blocks], offsets[blocks + 1]
    queries = Ranges.taking(plan.queries.indices[spread(starts, ends)], ends - starts)
    return AttentionPass(queries, Ranges.taking(rows, counts), False)


def halo_of(passes: Sequence[AttentionPass], places: np.ndarray) -> np.ndarray:
    """The keys outside of a chunk that its causal passes take."""
    return np.setdiff1d(np.concatenate([plan.keys.indices for plan in passes if plan.causal]), places)


def look_back(passes: Sequence[AttentionPass], places: np.ndarray, shelved: Shelved) -> Lookback:
    """`passes` name their keys by places in the stream, and `places` are the chunk's own."""
    outside = halo_of(passes, places)
    halo = {chunk: outside[at] for chunk, at in _groups(shelved.chunk[outside]).items()}
    at_hand = np.concatenate([*halo.values(), places])
    row = np.full(len(shelved.row), -1, np.int32)
    row[at_hand] = np.arange(len(at_hand))
    near: list[AttentionPass] = []
    far: dict[int, list[AttentionPass]] = {}
    for plan in passes:
        keys = plan.keys.indices
        if plan.causal:
            near.append(replace(plan, keys=Ranges.taking(row[keys], np.diff(plan.keys.offsets))))
            continue
        for chunk, kept in _groups(np.where(row[keys] >= 0, -1, shelved.chunk[keys])).items():
            if chunk < 0:
                near.append(_over(plan, kept, row[keys[kept]]))
            else:
                far.setdefault(chunk, []).append(_over(plan, kept, shelved.row[keys[kept]]))
    return Lookback({chunk: shelved.row[own].astype(np.int64) for chunk, own in halo.items()}, near, far)
