"""This module says which documents belong together, for the validation split, for packing and for the order of rows.

A *unit* is what is known to belong together: the examples made from one conversation, or all records with one value of
`pack --group_by`. The second kind is a *named* unit. A *prefix group* is a named unit, or else it is found from the
tokens. It is always made of whole units. The tokens join two kinds of documents:

- Documents that are mostly the same opening, such as the claims about one book. Each document gets *marks*, which are
  hashes of its first n tokens. The n are the rungs of a ladder that rises by a factor of about 1.4, from the last rung
  at or below half of the document's length. Documents with a mark in common are one group. So two documents are always
  one group if they share half of the longer one, and at least 64 tokens.
- Documents with the same prompt, such as the rollouts of one task.

    rungs                    64   90   128   180   256   360   512
    A has 300 tokens                    a     a     a
    B has 400 tokens                          a     b     b           B's first 200 tokens are those of A.
    C has 600 tokens                                c     c     c     C's first 100 tokens are those of A.

A and B have the same mark at 180 tokens, so they are one group. C shares too little, and stands alone.

Neither rule counts an opening that nearly all documents have, such as a system prompt. Groups decide the order of rows,
so a change to these rules must keep the old ones for the runs that began under them, as `groups_by_tokens` does.
"""

import array
import bisect
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import xxhash

from finetune.batching.order import members
from finetune.batching.trees import sort_documents

NEARLY_ALL = 0.9
_SAMPLE = 100  # The common opening is found from this many documents.
_SHORTEST_PROMPT = 8  # A prompt joins documents only if it has more tokens than this.
_LADDER = [base << shift for shift in range(26) for base in (64, 90)]


def unit_id(name: str, named: bool) -> int:
    """Return a unit's id: a positive 63-bit number, which is odd if the user named the unit.

    The id 0 is kept for documents that are in no unit.
    """
    hash_61_bits = xxhash.xxh3_64_intdigest(name.encode(errors="replace")) >> 3
    flags = 0b11 if named else 0b10  # The upper flag keeps the id from being 0.
    return hash_61_bits << 2 | flags


def is_named(units: np.ndarray) -> np.ndarray:
    """Return for each id whether its unit comes from `--group_by`."""
    return units % 2 == 1


def prefix_marks(ids: np.ndarray) -> list[int]:
    """Return the hashes of a document's prefixes, one for each rung from about half of its length to all of it."""
    first_rung = max(0, bisect.bisect_right(_LADDER, len(ids) // 2) - 1)
    stop_rung = bisect.bisect_right(_LADDER, len(ids))
    data = ids.astype("<i4").data
    return [xxhash.xxh3_64_intdigest(data[:length]) for length in _LADDER[first_rung:stop_rung]]


def join_marked(documents: Iterable[list[int]]) -> np.ndarray:
    """Take each document's marks, and return for each the first document that a chain of common marks leads to."""
    every_mark = array.array("Q")
    every_owner = array.array("q")
    count = 0
    for document_marks in documents:
        every_mark.extend(document_marks)
        every_owner.extend([count] * len(document_marks))
        count += 1
    owners = np.array(every_owner, np.int64)
    distinct, marks = np.unique(np.array(every_mark, np.uint64), return_inverse=True)

    # Each mark takes the lowest label of its documents and hands it back to all of them, until nothing changes.
    labels = np.arange(count)
    while True:
        lowest = np.full(len(distinct), count)
        np.minimum.at(lowest, marks, labels[owners])
        merged = labels.copy()
        np.minimum.at(merged, owners, lowest[marks])
        merged = merged[merged]  # Taking the label's label shortens long chains.
        if np.array_equal(merged, labels):
            return labels
        labels = merged


def groups_by_tokens(documents: Iterable[np.ndarray]) -> np.ndarray:
    """Group documents by their prefixes alone, even by an opening that all share. Some stored runs are ordered so."""
    return join_marked(map(prefix_marks, documents))


def common_opening(read: Callable[[int], np.ndarray], count: int) -> np.ndarray:
    """Return the longest prefix that nearly all documents of an evenly spaced sample have.

    Args:
        read: A function that returns the token ids of the document with a given number.
        count: The number of documents.
    """
    numbers = np.unique(np.linspace(0, count - 1, min(count, _SAMPLE)).astype(int))
    sample = [read(int(number)) for number in numbers]
    order, common = sort_documents(sample)
    enough = math.ceil(NEARLY_ALL * len(sample))
    # In sorted order, a run of documents shares as many tokens as its least similar neighbours do.
    candidates = []
    for first in range(len(sample) - enough + 1):
        shared = min(common[first + 1 : first + enough], default=0)
        candidates.append((shared, first))
    length, first = max(candidates)
    return sample[order[first]][:length]


def find_groups(
    read: Callable[[int], np.ndarray], first_targets: np.ndarray, units: np.ndarray
) -> tuple[np.ndarray, int]:
    """Return each document's group, as the number of the group's first document, and the common opening's length.

    Args:
        read: A function that returns the token ids of the document with a given number.
        first_targets: (documents,) The position of each document's first target, which is its prompt's length.
        units: (documents,) Each document's unit id, or 0.
    """
    opening = common_opening(read, len(units))

    def marks_of(number: int) -> list[int]:
        unit = int(units[number])
        prompt_length = int(first_targets[number])
        if is_named(units[number]):
            return [unit]
        ids = read(number)
        has_opening = np.array_equal(ids[: len(opening)], opening)
        skipped = len(opening) if has_opening else 0
        marks = prefix_marks(ids[skipped:])
        if unit:
            marks.append(unit)
        if prompt_length > max(skipped, _SHORTEST_PROMPT):
            prompt = ids[:prompt_length].astype("<i4")
            marks.append(xxhash.xxh3_64_intdigest(prompt.data, seed=1))
        return marks

    return join_marked(map(marks_of, range(len(units)))), len(opening)


def prompts_of_rank(prompts: Sequence[np.ndarray], todo: list[int], rank: int, ranks: int) -> list[int]:
    """Return the numbers in `todo` that this rank works on.

    Whole books go to the least busy rank. A book is divided only when there are fewer books than ranks.
    """
    groups = join_marked(prefix_marks(prompts[number]) for number in todo)
    books = [[todo[position] for position in group] for group in members(groups)] if todo else []
    parts_per_book = math.ceil(ranks / max(1, len(books)))
    parts = [book[offset::parts_per_book] for book in books for offset in range(parts_per_book)]
    by_rank: list[list[int]] = [[] for _ in range(ranks)]
    for part in sorted(parts, key=len, reverse=True):
        least_busy = min(by_rank, key=len)
        least_busy.extend(part)
    return sorted(by_rank[rank])
