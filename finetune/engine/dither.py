"""Dithering rounds the weights that train stochastically, while the model computes in bf16.

FSDP casts fp32 weights to the nearest bf16 value. Noise is therefore added to each weight before that cast, as
`models/rounding.py` explains. Weights on the device get the noise in place, and lose it again afterwards, which needs
no copy. Offloaded weights stay as they are on the host, and each copy that FSDP uploads gets the noise instead.
"""

import contextlib
import functools
from collections.abc import Iterator

import torch

from finetune.engine.engine import Engine
from finetune.engine.parallel.fsdp import changing_uploads
from finetune.models.adapter import Adapter
from finetune.models.rounding import add_noise
from finetune.models.shards import local, shard_of


@contextlib.contextmanager
def _in_place(weights: dict[str, torch.nn.Parameter]) -> Iterator[None]:
    for name, weight in weights.items():
        add_noise(name, shard_of(weight), local(weight))
    try:
        yield
    finally:
        for name, weight in weights.items():
            add_noise(name, shard_of(weight), local(weight), sign=-1)


def dithered(engine: Engine, offloaded: bool) -> contextlib.AbstractContextManager[None]:
    """Within the block, FSDP's cast of the engine's fp32 weights is a stochastic rounding."""
    weights = {name: parameter for name, parameter in engine.own_parameters.items() if not Adapter.is_matrix(name)}
    if not offloaded:
        return _in_place(weights)
    changes = {weight: functools.partial(add_noise, name, shard_of(weight)) for name, weight in weights.items()}
    return changing_uploads(engine.decoder, changes)
