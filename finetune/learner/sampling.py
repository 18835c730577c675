"""Prepares the prompts and the sharded weights for sampling from a model while it trains."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from finetune.data.records.fields import Fields, is_turn
from finetune.data.records.prompts import read_prompts
from finetune.data.records.record import Record
from finetune.data.records.tokens import ChatEncoder
from finetune.engine.engine import Engine
from finetune.engine.parallel.fsdp import keep_gathered
from finetune.support.errors import UserError


def as_list_of_prompts(given: Any) -> list[Any]:
    """Put a lone question, record, chat or list of token ids into a list. Its parts are no prompts by themselves."""
    if isinstance(given, str | dict):
        return [given]
    items = list(given)
    is_one_prompt = items and (
        is_turn(items[0]) or (not isinstance(items[0], str | dict | list) and np.ndim(items[0]) == 0)
    )
    return [given] if is_one_prompt else items


def prompt_ids(number: int, given: Any, encoder: ChatEncoder, vocabulary: int) -> np.ndarray:
    """Return the tokens of a prompt that is given as a question, a chat, a record or token ids."""
    if isinstance(given, str | dict) or (len(given) and isinstance(given[0], dict)):
        value = {"prompt": given} if isinstance(given, str) else given
        record = Record(f"Prompt {number}", value, 0)
        return read_prompts([record], Fields(), encoder)[0].ids
    ids = np.array(given.tolist() if hasattr(given, "tolist") else given)
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or not 0 <= ids.min() <= ids.max() < vocabulary:
        raise UserError(f"Prompt {number} should be a question, a chat, or a flat list of the model's token ids.")
    return ids.astype(np.int32)


@contextlib.contextmanager
def decoding(engine: Engine, has_room: bool, fsdp: str) -> Iterator[Callable[[list[int]], list[int]]]:
    """With room for the weights, gather and dequantize them once, and not for each token.

    Yields the function by which all ranks take rank 0's tokens.
    """
    world = engine.mesh.world
    usually_kept = "shard_grad_op" in fsdp

    def agree(tokens: list[int]) -> list[int]:
        offered = tokens if world.rank == 0 else [0] * len(tokens)
        return [int(token) for token in world.all_max(offered)]

    def keep_weights(keep: bool) -> None:
        keep_gathered(engine.decoder, keep or usually_kept)
        for layer in engine.decoder.layers:
            layer.packed.stays_filled = keep

    keep_weights(has_room)
    engine.model.unshard()
    try:
        yield agree
    finally:
        keep_weights(False)
        engine.drop_gathered_weights()
