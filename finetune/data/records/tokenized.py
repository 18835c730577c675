"""Records that are already tokens: `input_ids`, with `labels` or a mask, and perhaps padding or several documents."""

from dataclasses import replace
from typing import Any

import numpy as np

from finetune.data.records.fields import CHATS, COMPLETIONS, PROMPTS, Fields, account_for, is_empty, lowered, parsed
from finetune.data.records.record import BadRecord
from finetune.data.records.tokens import ChatEncoder, Example

_MASKS = ("mask", "loss_mask", "assistant_masks", "assistant_mask", "completion_mask")
_NO_TARGET = -100


def is_tokenized(value: Any, fields: Fields) -> bool:
    """A record that also has its text is read from that, which can be checked against the template."""
    record = lowered(value, "a record") if isinstance(value, dict) and not fields.named() else {}
    present = {name for name, item in record.items() if not is_empty(item) and name not in fields.ignored}
    return "input_ids" in present and not (
        present & {*CHATS, "text"} or (present & {*PROMPTS} and present & {*COMPLETIONS})
    )


def _numbers(record: dict[str, Any], name: str, count: int | None = None) -> np.ndarray:
    value = parsed(record.pop(name), f"'{name}'")
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):  # a batch of one
        value = value[0]
    if not isinstance(value, list) or not all(
        isinstance(x, int | float) and abs(x) < 2**31 and x == int(x) for x in value
    ):
        raise BadRecord(f"'{name}' should be a flat list of whole numbers")
    if count is not None and len(value) != count:
        raise BadRecord(f"'{name}' has {len(value):,} entries, and 'input_ids' has {count:,}")
    return np.array(value, np.int32)


def _flags(record: dict[str, Any], name: str, count: int) -> np.ndarray:
    values = _numbers(record, name, count)
    if not np.isin(values, (0, 1)).all():
        raise BadRecord(f"'{name}' should hold only 0 and 1, since targets cannot be weighted")
    return values.astype(bool)


def _labelled(ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    trained = labels != _NO_TARGET
    if (labels != ids)[trained].any():
        shifted = (labels[:-1] == ids[1:])[trained[:-1]].all()
        cause = "are shifted by one. Shift them back" if shifted else "differ from 'input_ids'. Mend them"
        raise BadRecord(f"its 'labels' {cause}, so that each is its own token or {_NO_TARGET}")
    return trained


def _starts(record: dict[str, Any], count: int) -> np.ndarray:
    """Which tokens begin a document, in a record that was packed."""
    starts = _numbers(record, "position_ids", count) == 0 if "position_ids" in record else np.zeros(count, bool)
    if "seq_lengths" in record:
        lengths = _numbers(record, "seq_lengths")
        if lengths.sum() != count or (lengths < 1).any():
            raise BadRecord(f"'seq_lengths' should be positive, and add up to its {count:,} tokens")
        starts[np.cumsum(lengths) - lengths] = True
    return starts


def read_tokenized(value: Any, fields: Fields, encoder: ChatEncoder) -> list[Example]:
    record = {k: x for k, x in lowered(value, "a record").items() if k not in fields.ignored and not is_empty(x)}
    ids, size = _numbers(record, "input_ids"), encoder.backend.get_vocab_size()
    real = _flags(record, "attention_mask", len(ids)) if "attention_mask" in record else np.ones(len(ids), bool)
    if np.count_nonzero(np.diff(np.r_[False, real, False])) != 2:
        raise BadRecord("its 'attention_mask' should be one run of ones, with padding only at the ends")
    for token in ids[real & ((ids < 0) | (ids >= size))][:1]:
        raise BadRecord(f"it has the id {token}, and the tokenizer has {size:,} tokens. Give the one that made it")
    mask = _labelled(ids, _numbers(record, "labels", len(ids))) if "labels" in record else real.copy()
    for name in (name for name in _MASKS if name in record):
        mask &= _flags(record, name, len(ids))
    cuts, examples = np.flatnonzero(_starts(record, len(ids))[real][1:]) + 1, []
    for own, targets in zip(np.split(ids[real], cuts), np.split(mask[real], cuts), strict=True):
        targets[0] = False
        last = targets & ~np.r_[targets[1:], False]
        stops, inner = (frozenset(encoder.control.intersection(own[x].tolist())) for x in (last, targets & ~last))
        examples.append(Example(own, targets, stops, inner))
    if not any(example.mask.any() for example in examples):
        raise BadRecord("it has no target token")
    unused = account_for([("its", name, item) for name, item in record.items()], [], None, fields.ignored)
    return [replace(example, unused=unused) for example in examples]
