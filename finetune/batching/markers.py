"""Where an activated adapter starts in a document: as in PEFT, at the first token of the marker's last occurrence."""

from collections.abc import Sequence

import numpy as np


def marker_start(ids: np.ndarray, marker: Sequence[int]) -> int:
    """The number of tokens before the adapter starts. With no marker in the document, that is all of them."""
    starts = np.flatnonzero(ids[: max(0, len(ids) - len(marker) + 1)] == marker[0])
    for offset, token in enumerate(marker[1:], 1):
        starts = starts[ids[starts + offset] == token]
    return int(starts[-1]) if len(starts) else len(ids)


def flagged(ids: np.ndarray, start: int) -> np.ndarray:
    """The ids, changed from `start` on, so that a token equals another only if both or neither are adapted."""
    return np.r_[ids[:start], ~ids[start:]] if start < len(ids) else ids
