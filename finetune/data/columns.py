"""What comes beside `input_ids` in a record or in another writer's shards, and says which tokens are what."""

import numpy as np

MASKS = ("mask", "loss_mask", "assistant_masks", "assistant_mask", "completion_mask")
TARGETS = (*MASKS, "labels")
_LENGTHS = ("seq_lengths", "cu_seqlens")
COLUMNS = (*TARGETS, "attention_mask", "position_ids", *_LENGTHS)
_NO_TARGET = -100


def _labelled(ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    trained = labels != _NO_TARGET
    if (labels != ids)[trained].any():
        shifted = (labels[:-1] == ids[1:])[trained[:-1]].all()
        cause = "are shifted by one. Shift them back" if shifted else "differ from 'input_ids'. Mend them"
        raise ValueError(f"its 'labels' {cause}, so that each is its own token or {_NO_TARGET}")
    return trained


def documents_and_targets(ids: np.ndarray, columns: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray | None]:
    """Each document's start and end, without padding; and which tokens are targets, if a column says so."""
    starts = np.zeros(len(ids), bool)
    for name, values in columns.items():
        if name in _LENGTHS:
            lengths = (values if name == "seq_lengths" else np.diff(values)).astype(np.int64)
            if lengths.ndim != 1 or lengths.sum() != len(ids) or (lengths < 1).any():
                raise ValueError(f"'{name}' should give positive lengths that add up to its {len(ids):,} tokens")
            starts[np.cumsum(lengths) - lengths] = True
        elif values.shape != ids.shape or values.dtype.kind not in "biuf":
            raise ValueError(f"'{name}' has {values.size:,} entries, and 'input_ids' has {len(ids):,}")
        elif name == "position_ids":
            starts |= values == 0
        elif name != "labels" and not ((values == 0) | (values == 1)).all():
            raise ValueError(f"'{name}' should hold only 0 and 1, since targets cannot be weighted")
    real = np.flatnonzero(columns["attention_mask"]) if "attention_mask" in columns else np.arange(len(ids))
    if not len(real) or real[-1] - real[0] >= len(real):
        raise ValueError("its 'attention_mask' should be one run of ones, with padding only at the ends")
    bounds = np.r_[real[0], real[1:][starts[real[1:]]], real[-1] + 1]
    masks = [columns[name] != 0 for name in MASKS if name in columns]
    masks += [_labelled(ids, columns["labels"])] if "labels" in columns else []
    return np.c_[bounds[:-1], bounds[1:]], np.logical_and.reduce(masks) if masks else None
