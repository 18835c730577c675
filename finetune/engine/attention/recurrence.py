"""A short convolution and the gated delta rule, over a forest.

Each segment starts from what the one before it on its path has left: the rule's state, and the convolution's last
inputs. Backward runs the segments again in reverse order, and hands the gradients of both back the same way.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from finetune.batching.blocks import spread
from finetune.batching.segments import ROOT, Segment
from finetune.engine.attention.blocks import Bounds
from finetune.engine.attention.kernels.delta import DeltaKernel
from finetune.engine.attention.mixer import Exchange
from finetune.support.devices import to_device
from finetune.support.pages import Shelf

States = dict[int, Sequence[Tensor]]  # the place of a token -> the rule's state after it, and the last inputs up to it


@dataclass(frozen=True)
class Recurrence:
    """A layer's sizes. A head here is a key head, with the `group` value heads that share it."""

    heads: int
    group: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def kind(self) -> "Recurrence":
        return self

    @property
    def channels(self) -> list[int]:
        """Of one head's query, key and values."""
        return [self.key_dim, self.key_dim, self.group * self.value_dim]


@dataclass(frozen=True)
class StateStore:
    """One layer's states that chunks leave for later ones, and the gradients owed to them."""

    shelf: Shelf = field(default_factory=Shelf)
    layer: int = 0
    owed: States = field(default_factory=dict)  # summed over the segments that start from each

    def _names(self, place: int) -> list[tuple[int, int, str]]:
        return [(self.layer, place, "state"), (self.layer, place, "last inputs")]

    def put(self, place: int, tensors: Sequence[Tensor]) -> None:
        for name, tensor in zip(self._names(place), tensors, strict=True):
            self.shelf.put(name, tensor.clone())  # A view would keep its whole wave's states alive.

    def fetch(self, places: set[int]) -> States:
        """Bring these states to the device. All copies start before the device waits for any."""
        names = {place: self._names(place) for place in sorted(places)}
        for name in itertools.chain.from_iterable(names.values()):
            self.shelf.announce(name)
        return {place: [self.shelf.get(name) for name in own] for place, own in names.items()}

    def free(self, places: set[int]) -> None:
        for place in places:
            self.owed.pop(place, None)
            for name in self._names(place):
                self.shelf.drop(name)


class Wave:
    """Segments that run in one kernel call.

    The convolution runs once along a line that has, for each segment, the last inputs before it and then its own:

        line     . . . a a a a a . . . b b      with 4 taps, and segments a and b
        outputs        ^ ^ ^ ^ ^       ^ ^      each from that input and the three before it
    """

    def __init__(self, segments: list[Segment], places: np.ndarray, taps: int, device: torch.device) -> None:
        self.segments, sizes, past = segments, np.array([len(segment) for segment in segments]), taps - 1
        firsts = np.searchsorted(places, [segment.start for segment in segments])
        ends = np.cumsum(sizes + past)  # in the line
        own, before = spread(ends - sizes, ends), spread(ends - sizes - past, ends - sizes)
        self.tokens = to_device(spread(firsts, firsts + sizes), device)
        self.bounds = Bounds([0, *np.cumsum(sizes).tolist()], device)
        self.order = to_device(np.argsort(np.r_[before, own]), device)
        self.outputs, self.lasts = to_device(own - past, device), to_device(spread(ends - past, ends), device)


@dataclass(frozen=True)
class DeltaMixer:
    """Its inputs are (tokens, heads, channels), the gates (tokens, heads, 2 x group), and the convolution's filters."""

    sizes: Recurrence
    kernel: DeltaKernel
    exchange: Exchange
    waves: list[Wave]
    first_head: int  # of this rank
    store: StateStore
    handed_on: set[int]  # the states that forward leaves there

    def _advance(
        self, wave: Wave, x: Tensor, gates: Tensor, filters: Tensor, states: Tensor, lasts: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        sizes = self.sizes
        line = torch.cat([lasts.flatten(0, 1), x]).index_select(0, wave.order)
        # Each channel by itself: (1, channels, line), under filters of (channels, 1, taps).
        channels, taps = line.flatten(1).T.contiguous()[None], filters.flatten(1).T[:, None].to(x.dtype)
        summed = torch.nn.functional.conv1d(channels, taps, groups=len(taps))[0].T.index_select(0, wave.outputs)
        q, k, v = torch.nn.functional.silu(summed).view(x.shape).split(sizes.channels, -1)
        decay, beta = (y.flatten(1) for y in gates.chunk(2, -1))
        inputs = [q, k, v.reshape(len(x), -1, sizes.value_dim), decay, beta.to(x.dtype)]
        out, states = self.kernel.run(inputs, states, wave.bounds)
        return out.reshape(v.shape), states, line.index_select(0, wave.lasts).view(lasts.shape)

    def _zeros(self, x: Tensor) -> Sequence[Tensor]:
        sizes = self.sizes
        state = x.new_zeros(x.shape[1] * sizes.group, sizes.key_dim, sizes.value_dim, dtype=torch.float32)
        return state, x.new_zeros(sizes.taps - 1, *x.shape[1:])

    def _stacked(self, known: States, places: list[int], x: Tensor) -> list[Tensor]:
        zeros = self._zeros(x)
        sides = zip(*(known.get(place, zeros) for place in places), strict=True)
        return [torch.stack(side) for side in sides]

    def _inherited(self) -> States:
        """Return the states that these segments start from, and that earlier chunks have left."""
        segments = [segment for wave in self.waves for segment in wave.segments]
        left_here = {segment.end - 1 for segment in segments}
        return self.store.fetch({segment.before for segment in segments} - left_here - {ROOT})

    @property
    def _needed(self) -> list[int]:
        """The states that one of these segments leaves and another starts from."""
        segments = [segment for wave in self.waves for segment in wave.segments]
        return sorted({segment.before for segment in segments} & {segment.end - 1 for segment in segments})

    def _scan(self, x: Tensor, gates: Tensor, filters: Tensor) -> tuple[Tensor, States]:
        out = x.new_empty(*x.shape[:2], self.sizes.channels[2])
        known = self._inherited()
        needed = set(self._needed)
        for wave in self.waves:
            starts = self._stacked(known, [segment.before for segment in wave.segments], x)
            out[wave.tokens], states, lasts = self._advance(wave, x[wave.tokens], gates[wave.tokens], filters, *starts)
            for segment, *left in zip(wave.segments, states, lasts, strict=True):
                if segment.end - 1 in needed:
                    known[segment.end - 1] = left
                if segment.end - 1 in self.handed_on:
                    self.store.put(segment.end - 1, left)
        return out, known

    def _to_heads(self, *tensors: Tensor) -> list[Tensor]:
        return [self.exchange.to_heads([x], [])[0] for x in tensors]  # one by one, since their widths differ

    def forward(self, *inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        x, gates = self._to_heads(*inputs[:2])
        mine = inputs[2][:, self.first_head : self.first_head + x.shape[1]]
        filters = torch.nn.functional.pad(mine.float(), (0, 0, 0, x.shape[1] - mine.shape[1])).clone()
        out, known = self._scan(x, gates, filters)
        # A deep tree has more states than are worth keeping. Backward then finds them again.
        worth_keeping = 0 < len(self._needed) * self._zeros(x)[0].nbytes <= out.nbytes
        states = self._stacked(known, self._needed, x) if worth_keeping else []
        return self.exchange.to_tokens([out], [])[0], [x, gates, filters, *states]

    def backward(self, grad: Tensor, saved: Sequence[Tensor]) -> list[Tensor]:
        (grad,), (x, gates, filters, *states) = self._to_heads(grad), saved
        if states or not self._needed:
            known = self._inherited() | dict(zip(self._needed, zip(*states, strict=True), strict=True))
        else:
            known = self._scan(x, gates, filters)[1]
        x_grad, gates_grad, filters_grad = torch.empty_like(x), torch.empty_like(gates), torch.zeros_like(filters)
        owed = self.store.owed
        for wave in reversed(self.waves):
            starts = self._stacked(known, [segment.before for segment in wave.segments], x)
            leaves = [y.detach().requires_grad_() for y in (x[wave.tokens], gates[wave.tokens], filters, *starts)]
            with torch.enable_grad():
                outputs = self._advance(wave, *leaves)
            ends = [segment.end - 1 for segment in wave.segments]
            found = torch.autograd.grad(outputs, leaves, [grad[wave.tokens], *self._stacked(owed, ends, x)])
            x_grad[wave.tokens], gates_grad[wave.tokens] = found[:2]
            filters_grad += found[2]
            for segment, *parts in zip(wave.segments, *found[3:], strict=True):
                owed.pop(segment.end - 1, None)
                if earlier := owed.get(segment.before):
                    parts = [a + b for a, b in zip(earlier, parts, strict=True)]
                if segment.before != ROOT:
                    owed[segment.before] = parts
        # Each rank has its own heads' share of the filters' gradient, and FSDP adds them up.
        all_filters = torch.nn.functional.pad(filters_grad, (0, 0, self.first_head, self.sizes.heads))
        by_tokens = [self.exchange.to_tokens([y], [])[0] for y in (x_grad, gates_grad)]
        return [*by_tokens, all_filters[:, : self.sizes.heads].to(x.dtype)]

    def essentials(self, saved: Sequence[Tensor]) -> list[Tensor]:
        return list(saved[2:])

    def backward_from(
        self, grad: Tensor, inputs: list[Tensor], out: Tensor, essentials: Sequence[Tensor]
    ) -> list[Tensor]:
        by_heads = self._to_heads(*inputs)
        inputs.clear()
        return self.backward(grad, [*by_heads, *essentials])
