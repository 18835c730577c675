"""Documents -> rows, and which of them are held out. Works on lengths and groups alone."""

import bisect

import numpy as np

from finetune.data.groups import members
from finetune.errors import UserError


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


def pack_rows(documents: np.ndarray, lengths: np.ndarray, groups: np.ndarray, capacity: int) -> list[list[int]]:
    """Each group is packed by itself first, and its bundles then move whole, so that its documents stay together."""
    bundles = []
    for group in (documents[indices] for indices in members(groups[documents])):
        bundles += [group[row].tolist() for row in best_fit(lengths[group].tolist(), capacity)]
    rows = best_fit([int(lengths[bundle].sum()) for bundle in bundles], capacity)
    return sorted(sorted(document for bundle in row for document in bundles[bundle]) for row in rows)


def hold_out(groups: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Which documents go to validation: whole groups, as near to the fraction as they allow, and never all or none."""
    labels, which, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(labels) < 2:
        raise UserError(
            "All the examples share one long prefix, so no group of them can be held out. "
            "Add more data, or pack the training and validation files separately."
        )
    order = np.random.RandomState(seed).permutation(len(labels))
    chosen, missing = np.zeros(len(labels), bool), fraction * len(groups)
    for group in order[:-1]:
        if sizes[group] < 2 * missing:
            chosen[group], missing = True, missing - sizes[group]
    if not chosen.any():
        chosen[order[sizes[order].argmin()]] = True
    return np.asarray(chosen[which])
