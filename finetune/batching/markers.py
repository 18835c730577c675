"""Find where an activated adapter starts. As in PEFT, that is the first token of its marker's last occurrence."""

from collections.abc import Sequence

import numpy as np


def marker_start(ids: np.ndarray, marker: Sequence[int]) -> int:
    """Return the number of tokens before the adapter starts. In a document with no marker, that is all tokens."""
    possible_starts = max(0, len(ids) - len(marker) + 1)
    starts = np.flatnonzero(ids[:possible_starts] == marker[0])
    for offset, token in enumerate(marker[1:], 1):
        starts = starts[ids[starts + offset] == token]
    return int(starts[-1]) if len(starts) else len(ids)


def flagged(ids: np.ndarray, start: int) -> np.ndarray:
    """Return the ids, inverted from `start` on, so that two tokens are equal only if both or neither are adapted."""
    return np.r_[ids[:start], ~ids[start:]] if start < len(ids) else ids
