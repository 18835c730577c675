"""This module tokenizes a long text one window at a time, since the library holds about 165 bytes for each character.

The tokens near the two ends of a window may differ from those of the whole text, so they are never used. Each window
starts at the last `_OVERLAP` tokens of the window before it. The middle half of those tokens is the *seam*. The two
windows are joined only if both give exactly the same tokens there.
"""

from typing import Any

import numpy as np

WINDOW = 2**20  # This counts characters.
_OVERLAP = 512  # This counts tokens.
# The seam's bounds count back from the end of a window's tokens.
_SEAM_START = -_OVERLAP * 3 // 4
_SEAM_STOP = -_OVERLAP // 4


def _tokens(backend: Any, text: str, start: int, stop: int) -> np.ndarray:
    """Tokenize `text[start:stop]`. The result is laid out as that of `tokenize` is."""
    (encoding,) = backend.encode_batch([text[start:stop]], add_special_tokens=False)
    ids = np.array(encoding.ids, np.int32)
    offsets = np.array(encoding.offsets, np.int32).reshape(-1, 2) + np.int32(start)
    return np.c_[ids, offsets]


def _find_seam(tokens: np.ndarray, seam: np.ndarray) -> int | None:
    """Return the index at which `tokens` holds the whole seam, or None if it does not hold the seam."""
    for index in np.flatnonzero(tokens[:, 1] == seam[0, 1]):
        if np.array_equal(tokens[index : index + len(seam)], seam):
            return int(index)
    return None


def tokenize(backend: Any, text: str) -> np.ndarray:
    """Return a (tokens, 3) array: each token's id, and where the token starts and ends in the text."""
    done: list[np.ndarray] = []
    start, stop = 0, WINDOW
    tokens = _tokens(backend, text, start, stop)
    first_usable = 0  # The window's tokens before this index are already in `done`.
    while stop < len(text):
        if len(tokens) - first_usable > 2 * _OVERLAP:
            next_start = int(tokens[-_OVERLAP, 1])
            next_tokens = _tokens(backend, text, next_start, stop + WINDOW)
            seam_index = _find_seam(next_tokens, tokens[_SEAM_START:_SEAM_STOP])
            if seam_index is not None:
                done.append(tokens[first_usable:_SEAM_START])
                tokens = next_tokens
                first_usable = seam_index
                start = next_start
                stop += WINDOW
                continue
        # No seam holds here, as happens within one enormous word, so the window doubles.
        stop += stop - start
        tokens = _tokens(backend, text, start, stop)
    return np.concatenate([*done, tokens[first_usable:]])
