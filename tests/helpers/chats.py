"""Encoding chats with many templates, and reading packed ones back."""

import importlib.util
import re
from pathlib import Path

import numpy as np
from tiny import TEMPLATES, make_tokenizer

from finetune.data.records.conversations import to_conversation
from finetune.data.records.fields import Fields
from finetune.data.records.tokens import ChatEncoder
from finetune.data.shards.reader import Shards

NO_THOUGHT = "<think>\n\n</think>\n\n"


def encode(tokenizer, record, **options):
    return ChatEncoder(tokenizer, **options).encode(to_conversation(record, Fields()))


def targets(tokenizer, example):
    cuts = np.flatnonzero(np.diff(example.mask)) + 1
    parts = zip(np.split(example.ids, cuts), np.split(example.mask, cuts), strict=True)
    return [tokenizer.backend_tokenizer.decode(ids.tolist(), False) for ids, mask in parts if mask[0]]


CASES = Path(__file__).parent / "chat_cases"


EVERY_TEMPLATE = sorted([*TEMPLATES.glob("*.jinja"), *CASES.glob("templates/*.jinja")])


_TRL = importlib.util.find_spec("trl")


OF_TRL = sorted((Path(_TRL.origin).parent / "chat_templates").glob("*.jinja")) if _TRL else []


TAGS = r"<\|[^\s<>'\"{}]+>|<\w+\|>|<\uff5c[^\s<>'\"{}]+\uff5c>|</?(?:\w+_\w+|think|user|assistant)>|\[/?[A-Z_]{4,}\]"


def tokenizer_for(path):
    """Tiny, with the template's tags as its special tokens."""
    tokenizer, text = make_tokenizer(None), path.read_text()
    tokenizer.add_tokens(sorted(set(re.findall(TAGS, text))), special_tokens=True)
    tokenizer.chat_template = text
    return tokenizer


def documents(folder):
    shards, tokenizer = Shards(str(folder), folder.parent / "cache"), make_tokenizer()
    rows = [shards[row].documents(True) for row in range(len(shards))]
    return [[(tokenizer.decode(ids), tokenizer.decode(ids[mask])) for ids, mask in row] for row in rows]
