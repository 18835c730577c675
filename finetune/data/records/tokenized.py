"""Records that are already tokens: `input_ids`, with `labels` or a mask, and perhaps padding or several documents."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from finetune.data.records.accounting import account_for, ignoring
from finetune.data.records.fields import CHATS, COMPLETIONS, PROMPTS, Fields, is_empty, lowered, parsed
from finetune.data.records.record import BadRecord
from finetune.data.records.tokens import ChatEncoder, Example

_MASKS = ("mask", "loss_mask", "assistant_masks", "assistant_mask", "completion_mask")
_NO_TARGET = -100
_FROM_THE_TOKENIZER = ("token_type_ids", "special_tokens_mask", "word_ids")
_PROMPT_LENGTH = re.compile(r"(prompt|source|context)_len(gth)?|(response|answer|completion)_start\w*")


def is_tokenized(value: Any, fields: Fields) -> bool:
    """A record that also has its chat is read from that. So is one with plain text, unless it marks its targets."""
    record = lowered(value, "a record") if isinstance(value, dict) and not fields.named() else {}
    present = {name for name, item in record.items() if not is_empty(item) and name not in fields.ignored}
    if "input_ids" not in present or present & {*CHATS} or (present & {*PROMPTS} and present & {*COMPLETIONS}):
        return False
    return "text" not in present or any(_may_mark_targets(name, record[name]) for name in present)


def _may_mark_targets(name: str, value: Any) -> bool:
    if name in ("input_ids", "attention_mask", "position_ids", *_FROM_THE_TOKENIZER):
        return False
    is_list = isinstance(value, list) or str(value).startswith("[")
    return bool(_PROMPT_LENGTH.fullmatch(name) or (is_list and re.search("mask|label|target", name)))


def _is_int32(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 2**31 and value == int(value)


def _numbers(record: dict[str, Any], name: str, count: int | None = None) -> np.ndarray:
    value = parsed(record.pop(name), f"'{name}'")
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):  # a batch of one
        value = value[0]
    if not isinstance(value, list) or not all(map(_is_int32, value)):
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
    for name in (name for name in ("seq_lengths", "cu_seqlens") if name in record):
        lengths = _numbers(record, name) if name == "seq_lengths" else np.diff(_numbers(record, name))
        if lengths.sum() != count or (lengths < 1).any():
            raise BadRecord(f"'{name}' should give positive lengths that add up to its {count:,} tokens")
        starts[np.cumsum(lengths) - lengths] = True
    return starts


def read_tokenized(value: Any, fields: Fields, encoder: ChatEncoder) -> list[Example]:
    record = {k: x for k, x in lowered(value, "a record").items() if k not in fields.ignored and not is_empty(x)}
    ids, size = _numbers(record, "input_ids"), encoder.backend.get_vocab_size()
    real = _flags(record, "attention_mask", len(ids)) if "attention_mask" in record else np.ones(len(ids), bool)
    if np.count_nonzero(np.diff(np.r_[False, real, False])) != 2:
        raise BadRecord("its 'attention_mask' should be one run of ones, with padding only at the ends")
    unknown = ids[real & ((ids < 0) | (ids >= size))]
    if len(unknown):
        raise BadRecord(f"it has the id {unknown[0]}, and the tokenizer has {size:,} tokens. Give the one that made it")
    mask = _labelled(ids, _numbers(record, "labels", len(ids))) if "labels" in record else real.copy()
    for name in _MASKS:
        if name in record:
            mask &= _flags(record, name, len(ids))
    cuts, examples = np.flatnonzero(_starts(record, len(ids))[real][1:]) + 1, []
    for own, targets in zip(np.split(ids[real], cuts), np.split(mask[real], cuts), strict=True):
        targets[0] = False
        last = targets & ~np.r_[targets[1:], False]
        stops, inner = (frozenset(encoder.control.intersection(own[x].tolist())) for x in (last, targets & ~last))
        examples.append(Example(own, targets, stops, inner))
    if not any(example.mask.any() for example in examples):
        raise BadRecord("it has no target token")
    for name, item in record.items():
        if _may_mark_targets(name, item):
            raise BadRecord(
                f"its field '{name}' may say which tokens are targets. Give them as 'labels' or 'loss_mask', or go "
                f"ahead without it: {ignoring(name)}"
            )
    unused = account_for([("its", name, item) for name, item in record.items()], [], None, fields.ignored)
    return [replace(example, unused=unused) for example in examples]
