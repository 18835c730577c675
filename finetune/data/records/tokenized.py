"""Records that are already tokens: `input_ids`, with `labels` or a mask, and perhaps padding or several documents."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from finetune.data.columns import COLUMNS, documents_and_targets
from finetune.data.records.accounting import account_for, ignoring, rates_the_answer
from finetune.data.records.fields import CHATS, COMPLETIONS, PROMPTS, Fields, is_empty, lowered, parsed
from finetune.data.records.record import BadRecord
from finetune.data.records.tokens import ChatEncoder, Example
from finetune.support.files import digest

_FROM_THE_TOKENIZER = ("token_type_ids", "special_tokens_mask", "word_ids")
CHECKSUM = "sampled_as"  # a field of `finetune generate`'s lines
_PROMPT_LENGTH = re.compile(r"(prompt|source|context)_len(gth)?|(response|answer|completion)_start\w*")


def _present(value: Any, fields: Fields) -> dict[str, Any]:
    record = lowered(value, "a record") if isinstance(value, dict) and not fields.named() else {}
    return {name: item for name, item in record.items() if not is_empty(item) and name not in fields.ignored}


def is_sampled(value: Any, fields: Fields) -> bool:
    """Then its tokens are what counts. Its text, tokenized again, might give others."""
    return _present(value, fields).keys() >= {"input_ids", "mask", "logprobs"}


def is_tokenized(value: Any, fields: Fields) -> bool:
    """A record that also has its chat is read from that. So is one with plain text, unless it marks its targets."""
    present = (record := _present(value, fields)).keys()
    if "input_ids" not in present or present & {*CHATS} or (present & {*PROMPTS} and present & {*COMPLETIONS}):
        return False
    return "text" not in present or any(may_mark_targets(name, record[name]) for name in present)


def checksum(record: dict[str, Any], ids: list[int], encoder: ChatEncoder) -> str:
    """Of a sampled record's text, and of what its last tokens spell. If either changes, they no longer agree."""
    turns = parsed(record.get("messages") or [], "'messages'")
    texts = [turn.get("content") or "" if isinstance(turn, dict) else "" for turn in turns]
    return "v1-" + digest([texts, encoder.backend.decode(ids[-256:], False)])


def _beside_sampled(record: dict[str, Any], ids: np.ndarray, encoder: ChatEncoder) -> dict[str, Any]:
    """The fields that may still matter. The others were part of the prompt, and so are in the tokens."""
    if CHECKSUM in record and record[CHECKSUM] != checksum(record, ids.tolist(), encoder):
        raise BadRecord(
            "its 'input_ids' no longer spell its 'messages': those were edited, or it was sampled with another "
            "tokenizer. To train on the text, add --ignore input_ids,mask,logprobs"
        )
    return {name: item for name, item in record.items() if rates_the_answer(name) and "reference" not in name}


def may_mark_targets(name: str, value: Any) -> bool:
    if name in ("input_ids", "attention_mask", "position_ids", *_FROM_THE_TOKENIZER):
        return False
    is_list = isinstance(value, list) or str(value).startswith("[")
    return bool(_PROMPT_LENGTH.fullmatch(name) or (is_list and re.search("mask|label|target", name)))


def _is_int32(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 2**31 and value == int(value)


def _numbers(record: dict[str, Any], name: str) -> np.ndarray:
    value = parsed(record.pop(name), f"'{name}'")
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):  # a batch of one
        value = value[0]
    if not isinstance(value, list) or not all(map(_is_int32, value)):
        raise BadRecord(f"'{name}' should be a flat list of whole numbers")
    return np.array(value, np.int32)


def read_tokenized(value: Any, fields: Fields, encoder: ChatEncoder, was_sampled: bool) -> list[Example]:
    record = {k: x for k, x in lowered(value, "a record").items() if k not in fields.ignored and not is_empty(x)}
    ids, size = _numbers(record, "input_ids"), encoder.backend.get_vocab_size()
    try:
        spans, mask = documents_and_targets(ids, {name: _numbers(record, name) for name in COLUMNS if name in record})
    except ValueError as error:
        raise BadRecord(str(error)) from None
    real = ids[spans[0, 0] : spans[-1, 1]]
    unknown = real[(real < 0) | (real >= size)]
    if len(unknown):
        raise BadRecord(f"it has the id {unknown[0]}, and the tokenizer has {size:,} tokens. Give the one that made it")
    examples = []
    for start, end in spans:
        own, targets = ids[start:end], np.ones(end - start, bool) if mask is None else mask[start:end]
        targets[0] = False
        last = targets & ~np.r_[targets[1:], False]
        stops, inner = (frozenset(encoder.control.intersection(own[x].tolist())) for x in (last, targets & ~last))
        examples.append(Example(own, targets, stops, inner, start=int(start)))
    if not any(example.mask.any() for example in examples):
        raise BadRecord("it has no target token")
    for name, item in (open_fields := _beside_sampled(record, ids, encoder) if was_sampled else record).items():
        if may_mark_targets(name, item):
            raise BadRecord(
                f"its field '{name}' may say which tokens are targets. Give them as 'labels' or 'loss_mask', or go "
                f"ahead without it: {ignoring(name)}"
            )
    account_for([("its", name, item) for name, item in open_fields.items()], [], None, fields.ignored)
    unused = frozenset(record) - {CHECKSUM, *(("messages", "completion", "logprobs") if was_sampled else ())}
    return [replace(example, unused=unused) for example in examples]
