"""Tokenizing a long text a window at a time, since the library holds about 165 bytes for each character."""

from typing import Any

import numpy as np

WINDOW = 2**20  # characters
_OVERLAP = 512  # tokens. Two windows must agree on the middle half of these


def _tokens(backend: Any, text: str, start: int, stop: int) -> np.ndarray:
    """(tokens, 3): each one's id, and where it starts and ends in the text."""
    (encoding,) = backend.encode_batch([text[start:stop]], add_special_tokens=False)
    return np.c_[
        np.array(encoding.ids, np.int32), np.array(encoding.offsets, np.int32).reshape(-1, 2) + np.int32(start)
    ]


def tokenize(backend: Any, text: str) -> np.ndarray:
    """What `_tokens` gives for the whole text. A window's two ends may be split otherwise, so neither is used."""
    done: list[np.ndarray] = []
    start, stop, skipped = 0, WINDOW, 0
    tokens = _tokens(backend, text, start, stop)
    while stop < len(text):
        if len(tokens) - skipped > 2 * _OVERLAP:
            following = _tokens(backend, text, restart := int(tokens[-_OVERLAP, 1]), stop + WINDOW)
            seam = tokens[-_OVERLAP * 3 // 4 : -_OVERLAP // 4]
            same = [
                n
                for n in np.flatnonzero(following[:, 1] == seam[0, 1])
                if np.array_equal(following[n:][: len(seam)], seam)
            ]
            if same:
                done.append(tokens[skipped : -_OVERLAP * 3 // 4])
                tokens, skipped, start, stop = following, int(same[0]), restart, stop + WINDOW
                continue
        stop += stop - start  # no seam holds here, as within one enormous word
        tokens = _tokens(backend, text, start, stop)
    return np.concatenate([*done, tokens[skipped:]])
