"""Turns a script's examples into documents. An example has the form of a token record that `finetune pack` reads."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from finetune.batching.markers import marker_start
from finetune.batching.microbatch import Document
from finetune.data.columns import COLUMNS, documents_and_targets
from finetune.data.records.accounting import objection_to_rating, rates_the_answer
from finetune.data.records.fields import normal_name
from finetune.data.records.tokenized import may_mark_targets
from finetune.support.errors import UserError


def _numbers(value: Any) -> np.ndarray:
    return np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value)


def _refuse_ratings(example: Mapping[str, Any]) -> None:
    """The plain loss would train on an example whatever its weights, its advantage or its verdict say."""
    for name, value in example.items():
        if name in COLUMNS or not rates_the_answer(name) or name.startswith("reference"):
            continue
        plain_value = value.tolist() if hasattr(value, "tolist") else value
        if objection_to_rating(name, list(plain_value) if isinstance(value, tuple) else plain_value, is_rated=False):
            raise ValueError(
                f"its '{name}' rates or weights the answer, and the plain loss would pass it over. Give "
                "forward_backward a loss that uses it, or remove it"
            )


def _documents_of(
    example: Any, vocabulary: int, marker: tuple[int, ...], is_plain_loss: bool
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the ids and the target positions of each document in an example. A bad example raises `ValueError`."""
    if isinstance(example, Mapping):
        names = list(map(normal_name, example))
        if len(set(names)) < len(names):
            raise ValueError("two of its fields have one name, but for their case. Remove one")
        example = {name: value for name, value in zip(names, example.values(), strict=True) if value is not None}
    if not isinstance(example, Mapping) or "input_ids" not in example:
        raise ValueError('it should be a mapping such as {"input_ids": [...], "mask": [...]}')
    ids = _numbers(example["input_ids"])
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ValueError("its 'input_ids' should be a flat list of whole numbers")
    columns = {name: _numbers(example[name]) for name in COLUMNS if name in example}
    spans, mask = documents_and_targets(ids, columns)
    if is_plain_loss:
        _refuse_ratings(example)
    if mask is None or is_plain_loss:  # A loss of the user's may apply a further mask itself.
        others = [name for name in example if name not in COLUMNS and (mask is None or not np.isscalar(example[name]))]
        possible_masks = [name for name in others if may_mark_targets(name, [])]
        if possible_masks:
            raise ValueError(
                f"its '{possible_masks[0]}' may say which tokens are targets. Give them as 'mask' or 'labels'"
            )
    documents = []
    for start, end in spans:
        tokens = ids[start:end]
        targets = np.arange(1, end - start)  # Nothing predicts a document's first token.
        if mask is not None:
            targets = targets[mask[start + 1 : end]]
        if not 0 <= tokens.min() <= tokens.max() < vocabulary:
            raise ValueError(f"it has ids beyond the model's vocabulary of {vocabulary:,}. Use the model's tokenizer")
        if marker and len(targets) and targets[0] <= marker_start(tokens, marker):
            raise ValueError("the adapter's marker does not come before all of its targets. Move it, or mask them")
        documents.append((tokens.astype(np.int32), targets))
    return documents


def read_examples(
    examples: Sequence[Any], vocabulary: int, marker: tuple[int, ...], is_plain_loss: bool
) -> tuple[list[Document], list[int]]:
    """Return the documents that have targets, and the number of targets in each example.

    The documents are weighted so that the loss is the mean over all targets.
    """
    if isinstance(examples, Mapping | str):
        raise UserError("The examples should be a list. For one, write [example].")
    by_example = []
    for number, example in enumerate(examples):
        try:
            by_example.append(_documents_of(example, vocabulary, marker, is_plain_loss))
        except ValueError as error:
            raise UserError(f"Example {number}: {error}.") from None
    counts = [sum(len(targets) for _, targets in of_example) for of_example in by_example]
    weight = 1 / max(1, sum(counts))
    documents = []
    for number, (ids, targets) in enumerate(itertools.chain.from_iterable(by_example)):
        if len(targets):
            documents.append(Document(ids, targets, weight, number))
    return documents, counts
