"""Weights that reach bf16 by stochastic rounding while the model computes.

FSDP casts the weights to the nearest bf16. At a low learning rate most have moved by less than that can show, so
gradients would go on being those of the starting model. Noise of up to half a bf16 step is therefore added to each
weight's bits before the cast. A weight that bf16 holds exactly stays as it is. The noise depends only on a tensor's
name and an element's place, so it is the same on any layout.

Weights on the device get the noise in place, and lose it again afterwards. That is exact in integers, and needs no
copy. Offloaded weights stay as they are on the host, and each copy that FSDP uploads gets the noise instead.
"""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np
import torch
import xxhash
from torch import Tensor

from finetune.engine.engine import Engine
from finetune.engine.parallel.fsdp import changing_uploads
from finetune.models.shards import Shard, local, shard_of

_PERIOD = 1_048_573  # A prime, so that no two rows of a matrix get the same noise.
_HALF_A_STEP = 2**15


@functools.cache
def _noise(device: torch.device) -> Tensor:
    """Return the noise twice over, so that a whole period can be cut from any start."""
    once = np.random.RandomState(0).randint(1 - _HALF_A_STEP, _HALF_A_STEP, _PERIOD, np.int32)
    return torch.from_numpy(np.tile(once, 2)).to(device)


def _pieces(name: str, shard: Shard, values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the pieces of a shard's values, each with its noise."""
    noise = _noise(values.device)
    start = (xxhash.xxh32_intdigest(name.encode()) + shard.first) % _PERIOD
    periods = 1 if values.is_cpu else 16  # A CPU is fastest on small pieces, and a GPU on few large ones.
    if shard.has_whole_rows:
        flat = values.view(-1)
        in_whole_periods = len(flat) - len(flat) % _PERIOD
        for piece in (*flat[:in_whole_periods].view(-1, _PERIOD).split(periods), flat[in_whole_periods:]):
            if piece.numel():
                yield piece, noise[start : start + piece.shape[-1]]
        return
    row_numbers = torch.arange(len(values), device=values.device)
    row_starts = (start + shard.offsets[1] + shard.shape[1] * row_numbers) % _PERIOD
    stretches = noise.unfold(0, values.shape[1], 1)  # stretches[n] is the noise of a row that starts at n.
    rows = max(1, periods * _PERIOD // values.shape[1])
    for piece, starts in zip(values.split(rows), row_starts.split(rows), strict=True):
        yield piece, stretches[starts]


def _add_noise(name: str, shard: Shard, values: Tensor, sign: int = 1) -> None:
    for piece, noise in _pieces(name, shard, values):
        bits = piece.view(torch.int32)
        if piece.is_cpu and piece.count_nonzero() == piece.numel():
            bits.add_(noise, alpha=sign)
        else:  # A zero gets no noise, because the bits just below its own spell NaN.
            bits.addcmul_(noise, piece != 0, value=sign)


@contextlib.contextmanager
def _in_place(weights: dict[str, torch.nn.Parameter]) -> Iterator[None]:
    for name, weight in weights.items():
        _add_noise(name, shard_of(weight), local(weight))
    try:
        yield
    finally:
        for name, weight in weights.items():
            _add_noise(name, shard_of(weight), local(weight), sign=-1)


def dithered(engine: Engine, offloaded: bool) -> contextlib.AbstractContextManager[None]:
    """An adapter's matrices are left alone: they are all update, and so lose none of it."""
    weights = {name: parameter for name, parameter in engine.own_parameters.items() if ".lora_" not in name}
    if not offloaded:
        return _in_place(weights)
    changes = {weight: functools.partial(_add_noise, name, shard_of(weight)) for name, weight in weights.items()}
    return changing_uploads(engine.decoder, changes)
