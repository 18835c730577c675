"""Weights that reach bf16 by stochastic rounding while the model computes.

FSDP casts them to the nearest bf16. At a low learning rate most have moved by less than that can show, so gradients
would go on being those of the starting model. Noise of up to half a bf16 step is therefore added to each weight's bits
before the cast, and taken away afterwards. That is exact in integers, and needs no copy. A weight that bf16 holds
exactly stays as it is. The noise depends only on a tensor's name and an element's place, so not on the layout.
"""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np
import torch
import xxhash

from finetune.learner.engine import Engine
from finetune.model.shards import local, shard_of

_PERIOD = 1_048_573  # a prime, so that no two rows of a matrix get the same noise
_HALF_A_STEP = 2**15


@functools.cache
def _noise(device: torch.device) -> torch.Tensor:
    """Twice over, so that a whole period can be cut from any start."""
    once = np.random.RandomState(0).randint(1 - _HALF_A_STEP, _HALF_A_STEP, _PERIOD, np.int32)
    return torch.from_numpy(np.tile(once, 2)).to(device)


def _pieces(name: str, parameter: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Of this rank's part, each with its noise. A CPU is fastest on small ones, and a GPU on few large ones."""
    own, shard = local(parameter), shard_of(parameter)
    start, periods = (xxhash.xxh32_intdigest(name.encode()) + shard.first) % _PERIOD, 1 if own.is_cpu else 16
    if shard.has_whole_rows:
        own, noise, whole = own.view(-1), _noise(own.device)[start : start + _PERIOD], own.numel() // _PERIOD * _PERIOD
        for piece in (*own[:whole].view(-1, _PERIOD).split(periods), own[whole:]):
            yield piece, noise[: piece.shape[-1]]
        return
    starts = (start + shard.offsets[1] + shard.shape[1] * torch.arange(len(own), device=own.device)) % _PERIOD
    stretches, rows = _noise(own.device).unfold(0, own.shape[1], 1), max(1, periods * _PERIOD // own.shape[1])
    for piece, own_starts in zip(own.split(rows), starts.split(rows), strict=True):
        yield piece, stretches[own_starts]


def _shift(name: str, parameter: torch.Tensor, sign: int) -> None:
    for piece, noise in _pieces(name, parameter):
        if piece.is_cpu and piece.count_nonzero() == piece.numel():
            piece.view(torch.int32).add_(noise, alpha=sign)
        else:  # the bits just below those of 0 spell NaN
            piece.view(torch.int32).addcmul_(noise, piece != 0, value=sign)


@contextlib.contextmanager
def dithered(engine: Engine) -> Iterator[None]:
    """An adapter's matrices are left alone: they are all update, and so lose none of it."""
    weights = {name: parameter for name, parameter in engine.own_parameters.items() if ".lora_" not in name}
    for name, parameter in weights.items():
        _shift(name, parameter, 1)
    try:
        yield
    finally:
        for name, parameter in weights.items():
            _shift(name, parameter, -1)
