"""Documents -> rows, and which of them are held out. Works on lengths and groups alone."""

import bisect

import numpy as np

from finetune.batching.order import members
from finetune.support.errors import UserError


def best_fit(sizes: list[int], capacity: int) -> list[list[int]]:
    """Largest first, each into the fullest row that has room."""
    rows: list[list[int]] = []
    gaps: list[int] = []  # the distinct amounts of room, sorted
    with_gap: dict[int, list[int]] = {}
    for item in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        at = bisect.bisect_left(gaps, sizes[item])
        if at == len(gaps):
            row, gap = len(rows), capacity
            rows.append([])
        else:
            gap = gaps[at]
            row = with_gap[gap].pop()
            if not with_gap[gap]:
                del with_gap[gap], gaps[at]
        rows[row].append(item)
        gap -= sizes[item]
        if gap not in with_gap:
            bisect.insort(gaps, gap)
        with_gap.setdefault(gap, []).append(row)
    return rows


def pack_rows(
    documents: np.ndarray, lengths: np.ndarray, groups: np.ndarray, units: np.ndarray, capacity: int
) -> list[list[int]]:
    """Pack each unit by itself, then each group, then all. What fits in a row then moves whole, and so stays together.

    A unit that needs several rows has them to itself, so that a step can take it whole without taking others too.
    """

    def merged(bundles: list[list[int]]) -> list[list[int]]:
        rows = best_fit([int(lengths[bundle].sum()) for bundle in bundles], capacity)
        return [[document for bundle in row for document in bundles[bundle]] for row in rows]

    rows: list[list[int]] = []
    loose: list[list[int]] = []
    for group in (documents[indices] for indices in members(groups[documents])):
        bundles = [[document] for document in group[units[group] == 0].tolist()]
        bound = group[units[group] != 0]
        for indices in members(units[bound]) if len(bound) else ():
            own = merged([[document] for document in bound[indices].tolist()])
            (rows if len(own) > 1 else bundles).extend(own)
        loose += merged(bundles) if len(bundles) > 1 else bundles
    return sorted(map(sorted, rows + merged(loose)))


def hold_out(groups: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Which documents go to validation: whole groups, as near to the fraction as they allow, and never all or none."""
    labels, which, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(labels) < 2:
        raise UserError(
            "All the examples are one group, so none can be held out. Add more data, name the groups with --group_by, "
            "or pack the training and validation files separately."
        )
    order = np.random.RandomState(seed).permutation(len(labels))
    chosen, missing = np.zeros(len(labels), bool), fraction * len(groups)
    for group in order[:-1]:
        if sizes[group] < 2 * missing:
            chosen[group], missing = True, missing - sizes[group]
    if not chosen.any():
        chosen[order[sizes[order].argmin()]] = True
    return np.asarray(chosen[which])
