"""This module reads records that are already tokens.

Such a record has `input_ids`, and may have `labels` or a mask, padding, and several documents. A sampled record is one
that also has the log-probabilities with which a model sampled its tokens, as `finetune generate` writes them.
"""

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
CHECKSUM = "sampled_as"  # `finetune generate` writes this field into its lines.
SAMPLED_TURNS = "sampled_turns"  # In a line of an episode with tools, this many messages follow the prompt.
SAMPLED_VERSION = 2
_CHECKSUM_TOKENS = 256  # The checksum covers this many of the last tokens.
_PROMPT_LENGTH = re.compile(r"(prompt|source|context)_len(gth)?|(response|answer|completion)_start\w*")


def _filled_fields(value: Any, fields: Fields) -> dict[str, Any]:
    """Return a record's fields, without those that are empty or ignored."""
    record = lowered(value, "a record")
    return {name: item for name, item in record.items() if not is_empty(item) and name not in fields.ignored}


def _may_be_tokens(value: Any, fields: Fields) -> bool:
    """Return False if the user has named a field, which asks for the record to be read as text."""
    return isinstance(value, dict) and not fields.named()


def is_sampled(value: Any, fields: Fields) -> bool:
    """Return whether a record was sampled. Then its tokens count, since its text might tokenize to other ones."""
    return _may_be_tokens(value, fields) and _filled_fields(value, fields).keys() >= {"input_ids", "mask", "logprobs"}


def is_tokenized(value: Any, fields: Fields) -> bool:
    """Return whether a record is read from its tokens.

    A record that also has its chat is read from the chat. One that also has plain text is read from the text, unless
    some field marks its targets.
    """
    if not _may_be_tokens(value, fields):
        return False
    record = _filled_fields(value, fields)
    if "input_ids" not in record:
        return False
    names = record.keys()
    if names & CHATS or (names & PROMPTS and names & COMPLETIONS):
        return False
    return "text" not in record or any(may_mark_targets(name, item) for name, item in record.items())


def checksum(record: dict[str, Any], ids: list[int], encoder: ChatEncoder, version: int = SAMPLED_VERSION) -> str:
    """Return a digest of a sampled record's text and of what its last tokens spell, to detect a change in either."""
    turns = parsed(record.get("messages") or [], "'messages'")
    texts = [(turn.get("content") or "") if isinstance(turn, dict) else "" for turn in turns]
    if version > 1 and not turns:  # A record that is no chat has its text in these fields.
        texts = [str(lowered(record, "a record").get(name, "")) for name in ("text", "completion")]
    spelt = encoder.backend.decode(ids[-_CHECKSUM_TOKENS:], skip_special_tokens=False)
    return f"v{version}-{digest([texts, spelt])}"


def _check_unedited(record: dict[str, Any], ids: np.ndarray, encoder: ChatEncoder) -> None:
    if CHECKSUM not in record:
        return
    versions = range(1, SAMPLED_VERSION + 1)
    version = next((each for each in versions if str(record[CHECKSUM]).startswith(f"v{each}-")), None)
    if not version:
        raise BadRecord(f"its '{CHECKSUM}' is of a format that this release does not know. Upgrade long-finetune")
    if record[CHECKSUM] != checksum(record, ids.tolist(), encoder, version):
        text = "messages" if "messages" in record else "completion"
        raise BadRecord(
            f"its 'input_ids' no longer spell its '{text}': that was edited, or it was sampled with another "
            "tokenizer. To train on the text, add --ignore input_ids,mask,logprobs"
        )


def may_mark_targets(name: str, value: Any) -> bool:
    """Return whether a field looks as if it says which tokens are targets."""
    if name in ("input_ids", "attention_mask", "position_ids", *_FROM_THE_TOKENIZER):
        return False
    is_list = isinstance(value, list) or str(value).startswith("[")
    return bool(_PROMPT_LENGTH.fullmatch(name) or (is_list and re.search("mask|label|target", name)))


def _is_int32(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 2**31 and value == int(value)


def _take_numbers(record: dict[str, Any], name: str) -> np.ndarray:
    """Remove a field that has a whole number for each token, and return it as int32 [tokens]."""
    value = parsed(record.pop(name), f"'{name}'")
    is_batch_of_one = isinstance(value, list) and len(value) == 1 and isinstance(value[0], list)
    if is_batch_of_one:
        value = value[0]
    if not isinstance(value, list) or not all(map(_is_int32, value)):
        raise BadRecord(f"'{name}' should be a flat list of whole numbers")
    return np.array(value, np.int32)


def _check_vocabulary(ids: np.ndarray, size: int) -> None:
    unknown = ids[(ids < 0) | (ids >= size)]
    if len(unknown):
        raise BadRecord(f"it has the id {unknown[0]}, and the tokenizer has {size:,} tokens. Give the one that made it")


def _document(ids: np.ndarray, targets: np.ndarray, start: int, encoder: ChatEncoder) -> Example:
    """Make the example of one document. `ids` and `targets` are [tokens], and `targets` is changed in place."""
    targets[0] = False  # Nothing predicts the first token.
    next_is_target = np.r_[targets[1:], False]
    ends_answer = targets & ~next_is_target
    stop_ids = encoder.control.intersection(ids[ends_answer].tolist())
    inner_ids = encoder.control.intersection(ids[targets & ~ends_answer].tolist())
    return Example(ids, targets, frozenset(stop_ids), frozenset(inner_ids), start=start)


def _check_unread(unread: dict[str, Any], fields: Fields) -> None:
    """Refuse a record if a field beside its tokens would change what should be learnt."""
    for name, item in unread.items():
        if may_mark_targets(name, item):
            raise BadRecord(
                f"its field '{name}' may say which tokens are targets. Give them as 'labels' or 'loss_mask', or go "
                f"ahead without it: {ignoring(name)}"
            )
    account_for([("its", name, item) for name, item in unread.items()], [], None, fields.ignored, fields.is_rated)


def read_tokenized(value: Any, fields: Fields, encoder: ChatEncoder, was_sampled: bool) -> list[Example]:
    """Return an example for each document in a record's `input_ids`."""
    record = _filled_fields(value, fields)
    ids = _take_numbers(record, "input_ids")
    try:
        columns = {name: _take_numbers(record, name) for name in COLUMNS if name in record}
        spans, mask = documents_and_targets(ids, columns)
    except ValueError as error:
        raise BadRecord(str(error)) from None
    without_padding = ids[spans[0, 0] : spans[-1, 1]]
    _check_vocabulary(without_padding, encoder.backend.get_vocab_size())

    examples = []
    for start, end in spans:
        targets = np.ones(end - start, bool) if mask is None else mask[start:end]
        examples.append(_document(ids[start:end], targets, int(start), encoder))
    if not any(example.mask.any() for example in examples):
        raise BadRecord("it has no target token")

    unused = frozenset(record) - {CHECKSUM}
    unread = record
    if was_sampled:
        _check_unedited(record, ids, encoder)
        unused -= {"messages", "completion", "logprobs", SAMPLED_TURNS}
        # Only the sample's ratings may still matter. Other fields were part of the prompt, so the tokens have them.
        unread = {name: item for name, item in record.items() if rates_the_answer(name) and "reference" not in name}
    _check_unread(unread, fields)
    return [replace(example, unused=unused) for example in examples]
