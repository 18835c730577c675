"""The mixers of a micro-batch: which kernel, over which blocks, with which exchange between ranks."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from finetune.attention.kernels.base import Kernel
from finetune.attention.kernels.delta import DeltaKernel
from finetune.attention.mixer import Exchange, KeyStore, Mixer, NoExchange, Softmax, SoftmaxMixer, StoringMixer
from finetune.attention.recurrence import DeltaMixer, Recurrence, States, Wave
from finetune.attention.softmax import Attention, BlockAttention
from finetune.batching.microbatch import MicroBatch, Part
from finetune.batching.segments import recurrence_waves
from finetune.batching.windows import window_passes
from finetune.model.layers.split import LayerSplit
from finetune.parallel.ring import RingAttention
from finetune.parallel.ulysses import Heads, Ulysses
from finetune.system.devices import to_device


@dataclass(frozen=True)
class Backend:
    """How this rank's tokens meet the others', for a whole run."""

    device: torch.device
    kernel: Kernel | None  # None under a ring, whose library calls its own
    delta_kernel: DeltaKernel | None = None  # for a model with recurrent layers
    heads: Heads | None = None  # None without Ulysses
    delta_heads: Heads | None = None
    ring: Any = None  # its process group
    description: str = ""

    @property
    def kernel_names(self) -> tuple[str, ...]:
        return tuple(kernel.name for kernel in (self.kernel, self.delta_kernel) if kernel)


def _exchange(heads: Heads | None, part: Part, query_counts: tuple[int, ...] | None = None) -> Exchange:
    tokens = len(part.ids)
    return Ulysses(heads, query_counts or [tokens] * heads.size, tokens) if heads else NoExchange()


class MixerFactory:
    """Layers that mix alike share their blocks on the device."""

    def __init__(self, backend: Backend, batch: MicroBatch) -> None:
        self.backend, self.batch, self.parts = backend, batch, [*batch.frozen, batch]
        self.longest = max(node.position + node.end - node.start for node in batch.nodes)
        self._attentions: dict[tuple[int, int | None, bool], Attention] = {}
        self._waves: dict[int, list[Wave]] = {}

    def for_layer(self, split: LayerSplit, is_last: bool) -> list[Mixer]:
        if isinstance(split.mixes, Recurrence):
            states: States = {}
            return [self._recurrent(split.mixes, number, states) for number in range(len(self.parts))]
        store = KeyStore(self.batch.nodes[-1].last)
        return [self._attending(split.mixes, number, store, is_last) for number in range(len(self.parts))]

    @cached_property
    def _places(self) -> list[torch.Tensor]:
        return [to_device(part.places, self.backend.device) for part in self.parts]

    def _attending(self, how: Softmax, number: int, store: KeyStore, is_last: bool) -> Mixer:
        part, batch = self.parts[number], self.batch
        at_targets = is_last and part is batch
        window = how.window if how.window and how.window < self.longest and not self.backend.ring else None
        if (key := (number, window, at_targets)) not in self._attentions:
            self._attentions[key] = self._attention(part, window, at_targets)
        exchange = _exchange(self.backend.heads, part, batch.query_counts if at_targets else None)
        if not batch.frozen:
            return SoftmaxMixer(self._attentions[key], exchange, how.scale)
        return StoringMixer(self._attentions[key], exchange, how.scale, store, self._places[number], part is batch)

    def _attention(self, part: Part, window: int | None, at_targets: bool) -> Attention:
        backend, batch = self.backend, self.batch
        queries, passes = (batch.last_places, batch.last_passes) if at_targets else (part.places, part.passes)
        if backend.kernel is None:
            return RingAttention(backend.ring, backend.device, passes)
        graded: np.ndarray | None = batch.places if batch.frozen and part is batch else None
        passes = window_passes(batch.nodes, queries, window) if window else passes
        return BlockAttention(backend.kernel, backend.device, passes, graded)

    def _recurrent(self, sizes: Recurrence, number: int, states: States) -> Mixer:
        part, kernel, heads = self.parts[number], self.backend.delta_kernel, self.backend.delta_heads
        assert kernel
        if number not in self._waves:
            waves = recurrence_waves(self.batch.nodes, part.places, kernel.tokens)
            self._waves[number] = [Wave(wave, part.places, sizes.taps, self.backend.device) for wave in waves]
        first_head, exchange = heads.place * heads.local if heads else 0, _exchange(heads, part)
        return DeltaMixer(sizes, kernel, exchange, self._waves[number], first_head, states, part is self.batch)
