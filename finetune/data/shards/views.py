"""A view reads a dataset's rows in another form than they are stored in. Plans and steps take it as any dataset."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from finetune.data.records.fields import TEACHER_PROMPT
from finetune.data.records.keeping import ASKED, PLACE
from finetune.data.records.prompts import Prompt
from finetune.data.records.record import Record
from finetune.data.records.teacher import opening_of
from finetune.data.shards.index import cached_index
from finetune.data.shards.mixture import Dataset
from finetune.data.shards.reader import Row, Shards
from finetune.support.files import digest

# Each stand-in for a reply repeats another id from here on. So it shares nothing but its prompt, and is no marker.
_NO_TOKEN = 2**30


def _joined(documents: list[tuple[np.ndarray, np.ndarray]], units: np.ndarray, columns: list[dict[str, Any]]) -> Row:
    """Return the row of some documents, each of which is its ids and the mask of its targets."""
    ids, masks = zip(*documents, strict=True)
    ends = np.cumsum([len(each) for each in ids])
    spans = np.c_[np.r_[0, ends[:-1]], ends]
    return Row(np.concatenate(ids).astype(np.int32), spans, np.concatenate(masks), units, tuple(columns))


class _ForTeacher(Shards):
    def __init__(self, stored: Shards) -> None:
        super().__init__(stored.location, stored.cache)
        self.state = digest([self.state, TEACHER_PROMPT])

    def __getitem__(self, row: int) -> Row:
        stored = super().__getitem__(row)
        all_columns = list(stored.columns) or [{} for _ in stored.spans]
        documents = []
        for (ids, mask), columns in zip(stored.documents(use_mask=True), all_columns, strict=True):
            first = mask.argmax()
            opening = opening_of(columns) if TEACHER_PROMPT in columns else ids[:first]
            documents.append((np.r_[opening, ids[first:]], np.r_[np.zeros(len(opening), bool), mask[first:]]))
        return _joined(documents, stored.units, all_columns)


def as_the_teacher_reads(dataset: Dataset) -> Dataset:
    """Return the dataset with each teacher's prompt in place of the student's. The rows keep their targets."""
    if TEACHER_PROMPT not in dataset.index.columns:
        return dataset
    shards = _ForTeacher(dataset.shards)
    return replace(dataset, shards=shards, index=cached_index(shards), adapted=None)


class PromptShards(Shards):
    """The prompts of an online run, one to a row. For plans, a row reads as a group of replies of the greatest length.

    Args:
        replies: How many replies a prompt gets.
        reply_tokens: The most tokens that are sampled for one of them.
    """

    def __init__(self, stored: Shards, replies: int, reply_tokens: int) -> None:
        super().__init__(stored.location, stored.cache)
        self.replies = replies
        self.reply_tokens = reply_tokens

    def prompt(self, row: int) -> Prompt:
        stored = super().__getitem__(row)
        (columns,) = stored.columns
        asked = json.loads(columns[ASKED])
        record = Record(columns[PLACE], asked["record"], len(columns[ASKED]))
        return Prompt(record, stored.ids[:-1], tools=asked["tools"], options=asked["options"])

    def __getitem__(self, row: int) -> Row:
        stored = super().__getitem__(row)
        prompt = stored.ids[:-1]
        mask = np.arange(len(prompt) + self.reply_tokens) >= len(prompt)
        stand_ins = [np.full(self.reply_tokens, _NO_TOKEN + number) for number in range(self.replies)]
        documents = [(np.r_[prompt, stand_in], mask) for stand_in in stand_ins]
        return _joined(documents, stored.units.repeat(self.replies), [{"advantage": 1.0} for _ in documents])


def with_replies(dataset: Dataset, replies: int, reply_tokens: int) -> Dataset:
    """Return a dataset of prompts as it will be once each prompt has its replies, at their greatest length."""
    index = dataset.index
    prompt_tokens = index.length - 1
    expanded = replace(
        index,
        fingerprint=digest([index.fingerprint, replies, reply_tokens]),
        row_length=prompt_tokens + replies * reply_tokens,  # A row computes its prompt once.
        row=index.row.repeat(replies),
        length=(prompt_tokens + reply_tokens).repeat(replies),
        targets=np.full(len(index.row) * replies, reply_tokens),
        unit=index.unit.repeat(replies),
        group=index.group.repeat(replies) * replies,
        shared=index.shared.repeat(replies),
        columns=("advantage",),
        complete_columns=("advantage",),
    )
    return replace(dataset, shards=PromptShards(dataset.shards, replies, reply_tokens), index=expanded)
