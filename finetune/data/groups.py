"""Prefix groups: the documents that are mostly the same opening, such as all the claims about one book.

A document is marked with hashes of its first n tokens, for each n on a ladder that rises by a factor of about 1.4, from
the last rung at or below half its length. Documents with a mark in common are one group. So two documents that share
half of the longer one, and at least 64 tokens, are always grouped, and a system prompt before different books is not
enough. Groups decide the order of rows, so this rule is part of what a checkpoint resumes: it must not change.
"""

import array
import bisect

import numpy as np
import xxhash

_LADDER = [base << shift for shift in range(26) for base in (64, 90)]


def prefix_marks(ids: np.ndarray) -> list[int]:
    first = max(0, bisect.bisect_right(_LADDER, len(ids) // 2) - 1)
    data = ids.astype("<i4").data
    return [xxhash.xxh3_64_intdigest(data[:n]) for n in _LADDER[first : bisect.bisect_right(_LADDER, len(ids))]]


class Grouper:
    """Collects documents' marks, at a few words of memory each."""

    def __init__(self) -> None:
        self._marks, self._owners, self._count = array.array("Q"), array.array("q"), 0

    def add(self, marks: list[int]) -> None:
        self._marks.extend(marks)
        self._owners.extend([self._count] * len(marks))
        self._count += 1

    def groups(self) -> np.ndarray:
        """For each document, the number of the first document of its group."""
        labels, owners = np.arange(self._count), np.array(self._owners, np.int64)
        distinct, marks = np.unique(np.array(self._marks, np.uint64), return_inverse=True)
        while True:
            lowest = np.full(len(distinct), self._count)
            np.minimum.at(lowest, marks, labels[owners])
            merged = labels.copy()
            np.minimum.at(merged, owners, lowest[marks])
            merged = merged[merged]
            if np.array_equal(merged, labels):
                return labels
            labels = merged


def members(groups: np.ndarray) -> list[np.ndarray]:
    """The indices of each group, in order."""
    order = np.argsort(groups, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1) if len(order) else []
