"""The mixers of a micro-batch: which kernel, over which blocks, with which exchange between ranks."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from finetune.batching.blocks import AttentionPass
from finetune.batching.lookback import Shelved, halo_of, look_back
from finetune.batching.microbatch import Chunk, MicroBatch
from finetune.batching.segments import inherited_states, recurrence_waves
from finetune.batching.windows import window_passes
from finetune.engine.attention.chunked import ChunkAttention, DeviceLookback, KeyStore
from finetune.engine.attention.kernels.base import Kernel
from finetune.engine.attention.mixer import Exchange, Mixer, NoExchange, Softmax, SoftmaxMixer
from finetune.engine.attention.recurrence import DeltaMixer, Recurrence, StateStore, Wave
from finetune.engine.attention.sinks import SinkMixer
from finetune.engine.attention.softmax import Attention, BlockAttention
from finetune.engine.layers.split import LayerSplit
from finetune.engine.parallel.ring import RingAttention
from finetune.engine.parallel.ulysses import Heads, Ulysses
from finetune.support.pages import HostPages, HostShelf, Shelf


@dataclass(frozen=True)
class LayerKernel:
    """For one kind of layer."""

    kernel: Any  # None under a ring, whose library calls its own
    heads: Heads | None = None  # None without Ulysses

    @property
    def first_head(self) -> int:
        return self.heads.place * self.heads.local if self.heads else 0


@dataclass(frozen=True)
class Backend:
    """How this rank's tokens meet the others', for a whole run."""

    device: torch.device
    tools: dict[Hashable, LayerKernel]  # by the kind of layer
    ring: Any = None  # its process group
    description: str = ""

    @property
    def kernel_names(self) -> tuple[str, ...]:
        return tuple(each.kernel.name for each in self.tools.values() if each.kernel)


def passes_of(chunk: Chunk, window: int | None, at_targets: bool) -> tuple[AttentionPass, ...]:
    """Return a chunk's attention passes in a layer. In the last layer, only the tokens `at_targets` attend."""
    queries, passes = (chunk.last_places, chunk.last_passes) if at_targets else (chunk.places, chunk.passes)
    if not window:
        return passes
    return window_passes(chunk.nodes, queries, window, min(chunk.nodes[-1].last, len(chunk.places) + window))


class ChunkStore:
    """All that outlives a chunk of a micro-batch. That of the first `on_host` layers waits in `host`."""

    def __init__(self, batch: MicroBatch, host: HostPages | None = None, on_host: int = 0) -> None:
        self.batch, self._host, self._on_host = batch, host, on_host
        self._shelves = Shelf(), HostShelf(host) if host else Shelf()
        self._keys: dict[int, KeyStore] = {}
        self._states: dict[int, StateStore] = {}
        self._shelved: dict[int | None, Shelved] = {}

    def keys(self, layer: int) -> KeyStore:
        return self._keys.setdefault(layer, KeyStore(self._shelves[layer < self._on_host], layer, self.batch.frozen))

    def states(self, layer: int) -> StateStore:
        return self._states.setdefault(layer, StateStore(self._shelves[layer < self._on_host], layer))

    def shelved(self, window: int | None) -> Shelved:
        """The tokens whose keys a layer stores. With a window, only those that it reaches from a later chunk."""
        if window not in self._shelved:
            places, chunks = self.batch.stored, self.batch.chunks
            if window:
                reached = np.concatenate([halo_of(passes_of(chunk, window, False), chunk.places) for chunk in chunks])
                places = [np.intersect1d(own, reached) for own in places]
            self._shelved[window] = Shelved(places, chunks[0].nodes[-1].last)
        return self._shelved[window]

    @cached_property
    def handed_on(self) -> list[set[int]]:
        """For each chunk, the tokens after which another one takes up a recurrence's state."""
        wanted = np.concatenate([inherited_states(chunk.nodes, chunk.places) for chunk in self.batch.chunks])
        return [set(np.intersect1d(own, wanted).tolist()) for own in self.batch.stored]

    def free(self, chunk: int) -> None:
        for keys in self._keys.values():
            keys.free(chunk)
        for states in self._states.values():
            states.free(self.handed_on[chunk])


class MixerFactory:
    """For one chunk. Layers that mix alike share their blocks on the device.

    It has no `store` if it is all of its micro-batch. Run without a graph, it `writes` there what later chunks need.
    """

    def __init__(self, backend: Backend, chunk: Chunk, store: ChunkStore | None = None, writes: bool = False) -> None:
        self.backend, self.chunk, self.store, self.writes = backend, chunk, store, writes
        self.longest = chunk.longest_document
        self._plans: dict[Hashable, Attention | DeviceLookback] = {}
        self._waves: list[Wave] = []

    def for_layer(self, number: int, split: LayerSplit, is_last: bool) -> Mixer:
        if isinstance(split.mixes, Recurrence):
            return self._recurrent(number, split.mixes)
        return self._attending(number, split.mixes, is_last)

    def _exchange(self, heads: Heads | None, query_counts: tuple[int, ...] | None = None) -> Exchange:
        tokens = len(self.chunk.ids)
        return Ulysses(heads, query_counts or [tokens] * heads.size, tokens) if heads else NoExchange()

    def _attending(self, number: int, how: Softmax, at_targets: bool) -> Mixer:
        window = how.window if how.window and how.window < self.longest and not self.backend.ring else None
        tools, key = self.backend.tools[how.kind], (how.kind, window, at_targets)
        if key not in self._plans:
            self._plans[key] = self._plan(tools.kernel, window, at_targets)
        attention = self._plans[key]
        if isinstance(attention, DeviceLookback):
            assert self.store
            attention = ChunkAttention(attention, self.store.keys(number), self.writes)
        exchange = self._exchange(tools.heads, self.chunk.query_counts if at_targets else None)
        if how.sinks:
            return SinkMixer(attention, exchange, how.scale, tools.first_head, how.heads)
        return SoftmaxMixer(attention, exchange, how.scale)

    def _plan(self, kernel: Kernel | None, window: int | None, at_targets: bool) -> Attention | DeviceLookback:
        backend, chunk, passes = self.backend, self.chunk, passes_of(self.chunk, window, at_targets)
        if kernel is None:
            return RingAttention(backend.ring, backend.device, passes)
        if not self.store:
            return BlockAttention(kernel, backend.device, passes)
        shelved = self.store.shelved(window)
        plan, stored = look_back(passes, chunk.places, shelved), chunk.places.searchsorted(shelved.places[chunk.number])
        return DeviceLookback(kernel, backend.device, plan, chunk.number, stored)

    def _recurrent(self, number: int, sizes: Recurrence) -> Mixer:
        chunk, tools, store = self.chunk, self.backend.tools[sizes.kind], self.store
        if not self._waves:
            limit = tools.kernel.tokens(on_cpu=self.backend.device.type == "cpu")
            waves = recurrence_waves(chunk.nodes, chunk.places, limit)
            self._waves = [Wave(wave, chunk.places, sizes.taps, self.backend.device) for wave in waves]
        states = store.states(number) if store else StateStore()
        handed_on = store.handed_on[chunk.number] if store and self.writes else set()
        exchange = self._exchange(tools.heads)
        return DeltaMixer(sizes, tools.kernel, exchange, self._waves, tools.first_head, states, handed_on)
