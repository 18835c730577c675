"""Which documents belong together: for the validation split, for packing, and for dealing rows into steps.

A *unit* is what is known to belong together: the examples made from one conversation, or all records with one value of
`pack --group_by`. A *prefix group* is a named unit, or else is found from the tokens, and is made of whole units:

- Documents that are mostly the same opening, such as the claims about one book. Each is marked with hashes of its first
  n tokens, for each n on a ladder that rises by a factor of about 1.4, from the last rung at or below half its length.
  Documents with a mark in common are one group. So two that share half of the longer one, and 64 tokens, always are.
- Documents with the same prompt, such as the rollouts of one task.

Neither counts an opening that nearly all documents have, such as a system prompt. Groups decide the order of rows, so a
change to this rule must leave the old one for the runs that began under it, as `groups_by_tokens` does.
"""

import array
import bisect
import math
from collections.abc import Callable, Iterable

import numpy as np
import xxhash

from finetune.batching.trees import sort_documents

NEARLY_ALL = 0.9
_SAMPLE = 100  # documents from which the common opening is found
_SHORTEST_PROMPT = 8
_LADDER = [base << shift for shift in range(26) for base in (64, 90)]


def unit_id(name: str, named: bool) -> int:
    """A positive 63-bit number, which is odd if the user named the unit. 0 means that a document is in none."""
    return xxhash.xxh3_64_intdigest(name.encode(errors="replace")) >> 3 << 2 | 2 | named


def is_named(units: np.ndarray) -> np.ndarray:
    """For each id, whether its unit comes from `--group_by`."""
    return units % 2 == 1


def prefix_marks(ids: np.ndarray) -> list[int]:
    first = max(0, bisect.bisect_right(_LADDER, len(ids) // 2) - 1)
    data = ids.astype("<i4").data
    return [xxhash.xxh3_64_intdigest(data[:n]) for n in _LADDER[first : bisect.bisect_right(_LADDER, len(ids))]]


def join_marked(documents: Iterable[list[int]]) -> np.ndarray:
    """For each document's marks, the number of the first document that a chain of common marks leads to."""
    every_mark, every_owner, count = array.array("Q"), array.array("q"), 0
    for count, own in enumerate(documents, 1):
        every_mark.extend(own)
        every_owner.extend([count - 1] * len(own))
    labels, owners = np.arange(count), np.array(every_owner, np.int64)
    distinct, marks = np.unique(np.array(every_mark, np.uint64), return_inverse=True)
    while True:
        lowest = np.full(len(distinct), count)
        np.minimum.at(lowest, marks, labels[owners])
        merged = labels.copy()
        np.minimum.at(merged, owners, lowest[marks])
        merged = merged[merged]
        if np.array_equal(merged, labels):
            return labels
        labels = merged


def groups_by_tokens(documents: Iterable[np.ndarray]) -> np.ndarray:
    """Group documents by their prefixes alone, even by an opening that all share. Some stored runs are ordered so."""
    return join_marked(map(prefix_marks, documents))


def common_opening(read: Callable[[int], np.ndarray], count: int) -> np.ndarray:
    """The longest prefix that nearly all of an evenly spaced sample of the documents has."""
    sample = [read(int(number)) for number in np.unique(np.linspace(0, count - 1, min(count, _SAMPLE)).astype(int))]
    order, common = sort_documents(sample)
    enough = math.ceil(NEARLY_ALL * len(sample))
    windows = [(min(common[first + 1 : first + enough], default=0), first) for first in range(len(sample) - enough + 1)]
    length, first = max(windows)
    return sample[order[first]][:length]


def find_groups(
    read: Callable[[int], np.ndarray], first_targets: np.ndarray, units: np.ndarray
) -> tuple[np.ndarray, int]:
    """Each document's group, as the number of the group's first document; and the length of the common opening."""
    opening = common_opening(read, len(units))

    def marks(number: int) -> list[int]:
        unit, prompt = int(units[number]), int(first_targets[number])
        if is_named(units[number]):
            return [unit]
        ids = read(number)
        skipped = len(opening) if np.array_equal(ids[: len(opening)], opening) else 0
        found = prefix_marks(ids[skipped:]) + ([unit] if unit else [])
        if prompt > max(skipped, _SHORTEST_PROMPT):
            found.append(xxhash.xxh3_64_intdigest(ids[:prompt].astype("<i4").data, seed=1))
        return found

    return join_marked(map(marks, range(len(units)))), len(opening)
