"""This module builds a micro-batch's mixers: which kernel, over which blocks, with which exchange between ranks.

A `Backend` lasts for a whole run, a `ChunkStore` for a micro-batch, and a `MixerFactory` for one pass over a chunk.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.distributed import ProcessGroup

from finetune.batching.blocks import AttentionPass
from finetune.batching.lookback import StoredKeyIndex, halo_of, look_back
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
    """This is what one kind of layer runs on: its kernel, and the way in which its heads are dealt to ranks."""

    kernel: Any  # This is a `Kernel` or a `DeltaKernel`. It is None under a ring, whose library calls its own kernel.
    heads: Heads | None = None  # This is None without Ulysses.

    @property
    def first_head(self) -> int:
        """Return the number of the first head that this rank works on."""
        return self.heads.rank * self.heads.local if self.heads else 0


@dataclass(frozen=True)
class Backend:
    """A backend says how this rank's tokens meet those of the other ranks, for a whole run."""

    device: torch.device
    by_kind: dict[Hashable, LayerKernel]  # The key is the `kind` of a layer's `Softmax` or `Recurrence`.
    ring: ProcessGroup | None = None
    description: str = ""

    @property
    def kernel_names(self) -> tuple[str, ...]:
        return tuple(each.kernel.name for each in self.by_kind.values() if each.kernel)


def passes_of(chunk: Chunk, window: int | None, at_targets: bool) -> tuple[AttentionPass, ...]:
    """Return a chunk's attention passes in a layer. In the last layer, only the tokens `at_targets` attend."""
    if not window:
        return chunk.last_passes if at_targets else chunk.passes
    queries = chunk.last_places if at_targets else chunk.places
    most_keys = min(chunk.nodes[-1].last, len(chunk.places) + window)
    return window_passes(chunk.nodes, queries, window, most_keys)


class ChunkStore:
    """This store holds all that outlives a chunk of a micro-batch: keys, recurrent states, and their gradients.

    The first `on_host` layers keep their keys and states in `host`, and the other layers keep them on the device.
    """

    def __init__(self, batch: MicroBatch, host: HostPages | None = None, on_host: int = 0) -> None:
        self.batch = batch
        self._layers_on_host = on_host
        self._device_shelf = Shelf()
        self._host_shelf = HostShelf(host) if host else Shelf()
        self._keys: dict[int, KeyStore] = {}
        self._states: dict[int, StateStore] = {}
        self._shelved: dict[int | None, StoredKeyIndex] = {}

    def _shelf(self, layer: int) -> Shelf:
        return self._host_shelf if layer < self._layers_on_host else self._device_shelf

    def keys(self, layer: int) -> KeyStore:
        return self._keys.setdefault(layer, KeyStore(self._shelf(layer), layer, self.batch.frozen))

    def states(self, layer: int) -> StateStore:
        return self._states.setdefault(layer, StateStore(self._shelf(layer), layer))

    def shelved(self, window: int | None) -> StoredKeyIndex:
        """Return the tokens whose keys a layer stores. With a window, only those that a later chunk reaches count."""
        if window not in self._shelved:
            chunks = self.batch.chunks
            places = self.batch.stored
            if window:
                halos = [halo_of(passes_of(chunk, window, at_targets=False), chunk.places) for chunk in chunks]
                reached = np.concatenate(halos)
                places = [np.intersect1d(stored, reached) for stored in places]
            self._shelved[window] = StoredKeyIndex(places, chunks[0].nodes[-1].last)
        return self._shelved[window]

    @cached_property
    def handed_on(self) -> list[set[int]]:
        """Return, for each chunk, the places of the recurrent states that another chunk starts from."""
        wanted = np.concatenate([inherited_states(chunk.nodes, chunk.places) for chunk in self.batch.chunks])
        return [set(np.intersect1d(stored, wanted).tolist()) for stored in self.batch.stored]

    def free(self, chunk: int) -> None:
        """Drop all that the layers have stored for a chunk."""
        for keys in self._keys.values():
            keys.free(chunk)
        for states in self._states.values():
            states.free(self.handed_on[chunk])


class MixerFactory:
    """This factory makes the mixer of each layer for one chunk. Layers that mix alike share their blocks on the device.

    Args:
        store: What the chunks of the micro-batch leave for each other. It is None if the micro-batch is one chunk.
        writes: Whether the mixers put into `store` what later chunks need. They do so in a pass that has no graph.
    """

    def __init__(self, backend: Backend, chunk: Chunk, store: ChunkStore | None = None, writes: bool = False) -> None:
        self.backend = backend
        self.chunk = chunk
        self.store = store
        self.writes = writes
        self.longest = chunk.longest_document
        self._plans: dict[Hashable, Attention | DeviceLookback] = {}
        self._waves: list[Wave] = []

    def for_layer(self, number: int, split: LayerSplit, is_last: bool) -> Mixer:
        if isinstance(split.mixes, Recurrence):
            return self._recurrent_mixer(number, split.mixes)
        return self._softmax_mixer(number, split.mixes, at_targets=is_last)

    def _exchange(self, heads: Heads | None, query_counts: tuple[int, ...] | None = None) -> Exchange:
        """Return the exchange between ranks. `query_counts` has each rank's queries, if not every token is one."""
        if not heads:
            return NoExchange()
        tokens = len(self.chunk.ids)
        return Ulysses(heads, query_counts or [tokens] * heads.size, tokens)

    def _window(self, softmax: Softmax) -> int | None:
        """Return the layer's window, or None if no document is longer than it. A ring takes no window."""
        if softmax.window and softmax.window < self.longest and not self.backend.ring:
            return softmax.window
        return None

    def _softmax_mixer(self, number: int, softmax: Softmax, at_targets: bool) -> Mixer:
        window = self._window(softmax)
        layer_kernel = self.backend.by_kind[softmax.kind]
        key = (softmax.kind, window, at_targets)
        if key not in self._plans:
            self._plans[key] = self._plan(layer_kernel.kernel, window, at_targets)
        attention = self._plans[key]
        if isinstance(attention, DeviceLookback):
            assert self.store
            attention = ChunkAttention(attention, self.store.keys(number), self.writes)
        query_counts = self.chunk.query_counts if at_targets else None
        exchange = self._exchange(layer_kernel.heads, query_counts)
        if softmax.sinks:
            return SinkMixer(attention, exchange, softmax.scale, layer_kernel.first_head, softmax.heads)
        return SoftmaxMixer(attention, exchange, softmax.scale)

    def _plan(self, kernel: Kernel | None, window: int | None, at_targets: bool) -> Attention | DeviceLookback:
        """Put the chunk's passes on the device. A `DeviceLookback` needs a layer's keys to become an `Attention`."""
        chunk = self.chunk
        device = self.backend.device
        passes = passes_of(chunk, window, at_targets)
        if kernel is None:
            return RingAttention(self.backend.ring, device, passes)
        if not self.store:
            return BlockAttention(kernel, device, passes)
        shelved = self.store.shelved(window)
        lookback = look_back(passes, chunk.places, shelved)
        stored = chunk.places.searchsorted(shelved.places[chunk.number])
        return DeviceLookback(kernel, device, lookback, chunk.number, stored)

    def _recurrent_mixer(self, number: int, sizes: Recurrence) -> Mixer:
        chunk = self.chunk
        device = self.backend.device
        layer_kernel = self.backend.by_kind[sizes.kind]
        if not self._waves:
            most_tokens = layer_kernel.kernel.tokens(on_cpu=device.type == "cpu")
            waves = recurrence_waves(chunk.nodes, chunk.places, most_tokens)
            self._waves = [Wave(segments, chunk.places, sizes.taps, device) for segments in waves]
        states = self.store.states(number) if self.store else StateStore()
        handed_on = self.store.handed_on[chunk.number] if self.store and self.writes else set()
        exchange = self._exchange(layer_kernel.heads)
        return DeltaMixer(sizes, layer_kernel.kernel, exchange, self._waves, layer_kernel.first_head, states, handed_on)
