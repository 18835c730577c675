"""This module tokenizes an opening that consecutive texts share, such as a book before its questions, only once.

    the last text   |------------- the book -------------|-- a question --|
    this text       |------------- the book -------------|-- another --|
                                        |-- overlap -----|
                                        ^ both tails start here

Only the two tails are tokenized. A tokenizer first splits text into words, and no token spans two words. So the last
text's tokens are reused up to the start of a word in the overlap, provided that both tails give the same tokens and
words around that place, and that from there on the last text's tail gives the tokens that the whole text did.
Otherwise, as with a tokenizer that never splits, the text is tokenized whole.
"""

import bisect
from typing import Any

import numpy as np

from finetune.data.windows import WINDOW, tokenize

_OVERLAP = 1024  # This counts characters.
_MARGIN_WORDS = 16  # The join has at least this many equal words on each side.


def common_characters(first: str, second: str) -> int:
    lengths = range(min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: not first.startswith(second[:length])) - 1


class Openings:
    """Tokenizes texts, and remembers the last one."""

    def __init__(self) -> None:
        self.backend: Any = None
        self.text = ""
        self.ids = np.zeros(0, np.int32)
        self.reused = 0  # This counts the tokens that were not made again.

    def _joined(self, text: str) -> np.ndarray | None:
        """Return the text's ids from those of the last text, or None if they cannot be shown to be right."""
        start = common_characters(self.text, text) - _OVERLAP
        longest_tail = max(len(text), len(self.text)) - start
        if longest_tail > min(start, WINDOW):  # Too little is shared to save any time.
            return None
        old, new = self.backend.encode_batch([self.text[start:], text[start:]], add_special_tokens=False)
        old_ids = np.array(old.ids, np.int32)
        new_ids = np.array(new.ids, np.int32)
        count = min(len(old_ids), len(new_ids))
        old_words = np.array(old.word_ids[:count], float)
        is_same = (old_ids[:count] == new_ids[:count]) & (old_words == np.array(new.word_ids[:count], float))
        agreed = count if is_same.all() else int(is_same.argmin())
        word_starts = np.flatnonzero(np.diff(old_words[:agreed])) + 1
        if len(word_starts) < 2 * _MARGIN_WORDS:
            return None
        join = word_starts[len(word_starts) // 2]
        checked = old_ids[word_starts[len(word_starts) // 2 - _MARGIN_WORDS // 2] :]
        if not np.array_equal(self.ids[-len(checked) :], checked):
            return None
        kept = len(self.ids) - (len(old_ids) - join)
        self.reused += int(kept)
        return np.r_[self.ids[:kept], new_ids[join:]]

    def tokenize(self, backend: Any, text: str) -> np.ndarray:
        """Return the ids [tokens] that the tokenizer gives for the whole text."""
        ids = self._joined(text) if backend is self.backend else None
        if ids is None and len(text) < WINDOW:
            ids = np.array(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids, np.int32)
        elif ids is None:
            ids = tokenize(backend, text)[:, 0].copy()
        self.backend = backend
        self.text = text
        self.ids = ids
        return ids
