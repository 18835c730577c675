"""This module decides which documents share a row, and which are held out. It needs only their lengths and groups."""

import bisect

import numpy as np

from finetune.batching.order import members
from finetune.support.errors import UserError


def best_fit(sizes: list[int], capacity: int) -> list[list[int]]:
    """Put each item, largest first, into the fullest row that has room. Return the numbers of each row's items."""
    rows: list[list[int]] = []
    gaps: list[int] = []  # These are the distinct amounts of room that the rows have left, in ascending order.
    rows_with_gap: dict[int, list[int]] = {}
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        tightest = bisect.bisect_left(gaps, sizes[item])
        if tightest == len(gaps):
            row = len(rows)
            gap = capacity
            rows.append([])
        else:
            gap = gaps[tightest]
            row = rows_with_gap[gap].pop()
            if not rows_with_gap[gap]:
                del rows_with_gap[gap]
                del gaps[tightest]
        rows[row].append(item)
        gap -= sizes[item]
        if gap not in rows_with_gap:
            bisect.insort(gaps, gap)
        rows_with_gap.setdefault(gap, []).append(row)
    return rows


def pack_rows(
    documents: np.ndarray, lengths: np.ndarray, groups: np.ndarray, units: np.ndarray, capacity: int
) -> list[list[int]]:
    """Return the numbers of each row's documents.

    Each unit is packed by itself, then each group, and then everything. Documents that have been packed together are a
    *bundle*, which moves whole from then on. A unit that needs several rows has those rows to itself, so that a step
    can take the whole unit without taking others too.

    Args:
        documents: The numbers of the documents to pack. They index `lengths`, `groups` and `units`.
        capacity: The most tokens that a row holds.
    """

    def merge(bundles: list[list[int]]) -> list[list[int]]:
        sizes = [int(lengths[bundle].sum()) for bundle in bundles]
        return [[document for bundle in row for document in bundles[bundle]] for row in best_fit(sizes, capacity)]

    finished_rows: list[list[int]] = []
    all_bundles: list[list[int]] = []
    for group_indices in members(groups[documents]):
        group = documents[group_indices]
        in_no_unit = group[units[group] == 0]
        in_a_unit = group[units[group] != 0]
        bundles = [[document] for document in in_no_unit.tolist()]
        if len(in_a_unit):
            for unit_indices in members(units[in_a_unit]):
                unit_rows = merge([[document] for document in in_a_unit[unit_indices].tolist()])
                if len(unit_rows) > 1:
                    finished_rows += unit_rows
                else:
                    bundles += unit_rows
        all_bundles += merge(bundles) if len(bundles) > 1 else bundles
    rows = finished_rows + merge(all_bundles)
    return sorted(map(sorted, rows))


def hold_out(groups: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return for each document whether it goes to validation.

    Whole groups are held out, as near to the fraction as their sizes allow, but never all of them and never none.
    """
    labels, group_of_document, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(labels) < 2:
        raise UserError(
            "All the examples are one group, so none can be held out. Add more data, name the groups with --group_by, "
            "or pack the training and validation files separately."
        )
    order = np.random.RandomState(seed).permutation(len(labels))
    chosen = np.zeros(len(labels), bool)
    missing = fraction * len(groups)
    for group in order[:-1]:  # The last group is passed over, so that one is always left for training.
        if sizes[group] < 2 * missing:  # Taking this group brings the count nearer to the fraction.
            chosen[group] = True
            missing -= sizes[group]
    if not chosen.any():
        smallest = order[sizes[order].argmin()]
        chosen[smallest] = True
    return np.asarray(chosen[group_of_document])
