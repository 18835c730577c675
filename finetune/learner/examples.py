"""Examples as a script gives them -> documents. They have the form of the token records that `finetune pack` reads."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from finetune.batching.markers import marker_start
from finetune.batching.microbatch import Document
from finetune.data.columns import COLUMNS, documents_and_targets
from finetune.data.records.tokenized import may_mark_targets
from finetune.support.errors import UserError


def _numbers(value: Any) -> np.ndarray:
    return np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value)


def _parts(example: Any, vocabulary: int, marker: tuple[int, ...]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each of its documents' ids, and the positions of their targets."""
    if not isinstance(example, Mapping) or "input_ids" not in example:
        raise ValueError('it should be a mapping such as {"input_ids": [...], "mask": [...]}')
    ids = _numbers(example["input_ids"])
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ValueError("its 'input_ids' should be a flat list of whole numbers")
    spans, mask = documents_and_targets(ids, {name: _numbers(example[name]) for name in COLUMNS if name in example})
    if mask is None and (others := [name for name in example if may_mark_targets(name, [])]):
        raise ValueError(f"its '{others[0]}' may say which tokens are targets. Give them as 'mask' or 'labels'")
    parts = []
    for start, end in spans:
        own, targets = ids[start:end], np.arange(1, end - start)
        targets = targets if mask is None else targets[mask[start + 1 : end]]
        if not 0 <= own.min() <= own.max() < vocabulary:
            raise ValueError(f"it has ids beyond the model's vocabulary of {vocabulary:,}. Use the model's tokenizer")
        if marker and len(targets) and targets[0] <= marker_start(own, marker):
            raise ValueError("the adapter's marker does not come before all of its targets. Move it, or mask them")
        parts.append((own.astype(np.int32), targets))
    return parts


def read_examples(
    examples: Sequence[Any], vocabulary: int, marker: tuple[int, ...]
) -> tuple[list[Document], list[int]]:
    """The documents that have targets, weighted for the mean; and the number of targets in each example."""
    each = []
    for number, example in enumerate(examples):
        try:
            each.append(_parts(example, vocabulary, marker))
        except ValueError as error:
            raise UserError(f"Example {number}: {error}.") from None
    counts = [sum(len(targets) for _, targets in parts) for parts in each]
    in_turn, weight = (part for parts in each for part in parts), 1 / max(1, sum(counts))
    return [Document(ids, targets, weight, n) for n, (ids, targets) in enumerate(in_turn) if len(targets)], counts
