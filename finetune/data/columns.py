"""This module reads the columns that come beside `input_ids`, in a tokenized record or in another writer's shards.

Those columns say where each document starts, which tokens are padding, and which tokens are targets.
"""

import numpy as np

MASKS = ("mask", "loss_mask", "assistant_masks", "assistant_mask", "completion_mask")
TARGETS = (*MASKS, "labels")
_LENGTHS = ("seq_lengths", "cu_seqlens")
COLUMNS = (*TARGETS, "attention_mask", "position_ids", *_LENGTHS)
_NO_TARGET = -100


def _labelled(ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return which tokens the labels make targets. Each label must be its own token, or `_NO_TARGET`."""
    trained = labels != _NO_TARGET
    if (labels != ids)[trained].any():
        shifted = (labels[:-1] == ids[1:])[trained[:-1]].all()
        cause = "are shifted by one. Shift them back" if shifted else "differ from 'input_ids'. Mend them"
        raise ValueError(f"its 'labels' {cause}, so that each is its own token or {_NO_TARGET}")
    return trained


def _document_starts(ids: np.ndarray, columns: dict[str, np.ndarray]) -> np.ndarray:
    """Check every column, and return for each token whether a column says that a document starts there."""
    starts = np.zeros(len(ids), bool)
    for name, values in columns.items():
        if name in _LENGTHS:
            lengths = values if name == "seq_lengths" else np.diff(values)
            lengths = lengths.astype(np.int64)
            if lengths.ndim != 1 or lengths.sum() != len(ids) or (lengths < 1).any():
                raise ValueError(f"'{name}' should give positive lengths that add up to its {len(ids):,} tokens")
            starts[np.cumsum(lengths) - lengths] = True
        elif values.shape != ids.shape or values.dtype.kind not in "biuf":
            raise ValueError(f"'{name}' has {values.size:,} entries, and 'input_ids' has {len(ids):,}")
        elif name == "position_ids":
            starts |= values == 0
        elif name != "labels" and not ((values == 0) | (values == 1)).all():
            raise ValueError(f"'{name}' should hold only 0 and 1, since targets cannot be weighted")
    return starts


def documents_and_targets(ids: np.ndarray, columns: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the documents and the targets that the columns describe. A column that is wrong raises a ValueError.

    Returns:
        A (documents, 2) array with each document's start and end, without padding; and a (tokens,) mask of the
        targets, which is None if no column marks targets.
    """
    starts = _document_starts(ids, columns)
    unpadded = np.flatnonzero(columns["attention_mask"]) if "attention_mask" in columns else np.arange(len(ids))
    if not len(unpadded) or unpadded[-1] - unpadded[0] >= len(unpadded):
        raise ValueError("its 'attention_mask' should be one run of ones, with padding only at the ends")
    after_first = unpadded[1:]
    later_starts = after_first[starts[after_first]]
    bounds = np.r_[unpadded[0], later_starts, unpadded[-1] + 1]
    spans = np.c_[bounds[:-1], bounds[1:]]

    masks = [columns[name] != 0 for name in MASKS if name in columns]
    if "labels" in columns:
        masks.append(_labelled(ids, columns["labels"]))
    targets = np.logical_and.reduce(masks) if masks else None
    return spans, targets
