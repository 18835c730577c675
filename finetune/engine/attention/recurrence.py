"""This module runs a linear-attention layer over a forest: a short convolution, and then the gated delta rule.

A recurrence reads tokens in order, and all that it remembers is a state: the rule's matrix, and the convolution's last
inputs. So a shared prefix runs once, and each of its branches starts from the state that the prefix has left.

The stream is divided into segments, none of which forks. A state is named by the place in the stream of the last token
that it has seen. Segments that do not depend on each other form a wave, which is one kernel call. Here are two
documents, of 7 and 6 tokens, that share their first 4:

                  +-- b b b       place    0 1 2 3 4 5 6 7 8
        a a a a --+               stream   a a a a b b b c c
                  +-- c c

        wave   segment   starts from   leaves
          0       a      zeros         state 3
          1       b      state 3       state 6
          1       c      state 3       state 8

Backward runs the waves again in reverse order. Wave 1 gives two gradients for state 3, one from b and one from c. Their
sum is "owed" to state 3, and enters wave 0 as the gradient of a's final state. Nothing is owed to states 6 and 8.

If a lies in an earlier chunk than b and c, then state 3 and the gradient owed to it wait in a `StateStore`.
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

# This maps the place of a token to two tensors: the rule's state after that token, which is (value heads, key dim,
# value dim) in fp32, and the convolution's last inputs up to that token, which are (taps - 1, heads, channels).
States = dict[int, Sequence[Tensor]]


@dataclass(frozen=True)
class Recurrence:
    """These are a recurrent layer's sizes. A head here is a key head, with the `group` value heads that share it."""

    heads: int
    group: int
    key_dim: int
    value_dim: int
    taps: int  # The convolution reads this many inputs for each output.

    @property
    def kind(self) -> "Recurrence":
        """Return what decides the kernel. Layers of one kind share a kernel."""
        return self

    @property
    def channels(self) -> list[int]:
        """Return the widths of one head's query, key and values."""
        return [self.key_dim, self.key_dim, self.group * self.value_dim]


@dataclass(frozen=True)
class StateStore:
    """This store holds the states that one layer's chunks leave for later chunks, and the gradients owed to states."""

    shelf: Shelf = field(default_factory=Shelf)
    layer: int = 0
    owed: States = field(default_factory=dict)  # A state's gradient is summed over the segments that start from it.

    def _names(self, place: int) -> list[tuple[int, int, str]]:
        return [(self.layer, place, "state"), (self.layer, place, "last inputs")]

    def put(self, place: int, tensors: Sequence[Tensor]) -> None:
        for name, tensor in zip(self._names(place), tensors, strict=True):
            self.shelf.put(name, tensor.clone())  # A view would keep its whole wave's states alive.

    def fetch(self, places: set[int]) -> States:
        """Bring the states at these places to the device. All copies start before the device waits for any."""
        names_by_place = {place: self._names(place) for place in sorted(places)}
        for name in itertools.chain.from_iterable(names_by_place.values()):
            self.shelf.announce(name)
        return {place: [self.shelf.get(name) for name in names] for place, names in names_by_place.items()}

    def free(self, places: set[int]) -> None:
        for place in places:
            self.owed.pop(place, None)
            for name in self._names(place):
                self.shelf.drop(name)


class Wave:
    """A wave holds segments that run in one kernel call, and their indices on the device.

    The convolution runs once along a line. For each segment, the line has the last inputs before the segment (the dots)
    and then the segment's inputs:

        line     . . . b b b . . . c c      with 4 taps, and segments b and c
        outputs        ^ ^ ^       ^ ^      each from that input and the three before it

    Attributes:
        tokens: The indices of the segments' tokens among `places`, which are the chunk's places in the stream.
        bounds: Where each segment starts among `tokens`.
        order: The indices that make the line from all the dots followed by all the segments' inputs.
        outputs: The indices of the convolution's results that belong to tokens. Here they are 0, 1, 2, 6 and 7.
        lasts: The indices in the line of the last inputs that each segment leaves. Here they are 3, 4, 5 and 8, 9, 10.
    """

    def __init__(self, segments: list[Segment], places: np.ndarray, taps: int, device: torch.device) -> None:
        self.segments = segments
        sizes = np.array([len(segment) for segment in segments])
        first_tokens = np.searchsorted(places, [segment.start for segment in segments])

        history = taps - 1
        ends_in_line = np.cumsum(sizes + history)
        starts_in_line = ends_in_line - sizes
        inputs_in_line = spread(starts_in_line, ends_in_line)
        history_in_line = spread(starts_in_line - history, starts_in_line)

        self.tokens = to_device(spread(first_tokens, first_tokens + sizes), device)
        self.bounds = Bounds([0, *np.cumsum(sizes).tolist()], device)
        self.order = to_device(np.argsort(np.r_[history_in_line, inputs_in_line]), device)
        self.outputs = to_device(inputs_in_line - history, device)
        self.lasts = to_device(spread(ends_in_line - history, ends_in_line), device)

    @property
    def start_states(self) -> list[int]:
        """Return the place of the state that each segment starts from, or `ROOT` at the start of a document."""
        return [segment.before for segment in self.segments]

    @property
    def end_states(self) -> list[int]:
        """Return the place of the state that each segment leaves."""
        return [segment.end - 1 for segment in self.segments]


@dataclass(frozen=True)
class DeltaMixer:
    """This mixer runs the convolution and the gated delta rule over the waves of one chunk. It has three inputs:

    - `x` is (tokens, heads, channels), with each head's query, key and values side by side.
    - `gates` is (tokens, heads, 2 x group), with the log of the decay and then beta.
    - `filters` is (taps, heads, channels), the weights of the convolution.
    """

    sizes: Recurrence
    kernel: DeltaKernel
    exchange: Exchange
    waves: list[Wave]
    first_head: int  # This rank's heads start at this one.
    store: StateStore
    handed_on: set[int]  # Forward leaves the states at these places in `store`, for later chunks.

    def _advance(
        self, wave: Wave, x: Tensor, gates: Tensor, filters: Tensor, states: Tensor, lasts: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run one wave. Return its output, and the `states` and last inputs (`lasts`) at the ends of its segments.

        `x` and `gates` have only the wave's tokens. The first axis of `states` and `lasts` is the segment.
        """
        sizes = self.sizes
        line = torch.cat([lasts.flatten(0, 1), x]).index_select(0, wave.order)

        # Each channel is convolved by itself.
        signal = line.flatten(1).T.contiguous()[None]  # (1, channels, line)
        weights = filters.flatten(1).T[:, None].to(x.dtype)  # (channels, 1, taps)
        convolved = torch.nn.functional.conv1d(signal, weights, groups=len(weights))
        convolved = convolved[0].T.index_select(0, wave.outputs)  # (tokens, channels)

        q, k, v = torch.nn.functional.silu(convolved).view(x.shape).split(sizes.channels, -1)
        decay, beta = (gate.flatten(1) for gate in gates.chunk(2, -1))
        inputs = [q, k, v.reshape(len(x), -1, sizes.value_dim), decay, beta.to(x.dtype)]
        out, states = self.kernel.run(inputs, states, wave.bounds)
        return out.reshape(v.shape), states, line.index_select(0, wave.lasts).view(lasts.shape)

    def _zeros(self, x: Tensor) -> Sequence[Tensor]:
        """Return the state and the last inputs that a document starts from."""
        sizes = self.sizes
        value_heads = x.shape[1] * sizes.group
        state = x.new_zeros(value_heads, sizes.key_dim, sizes.value_dim, dtype=torch.float32)
        last_inputs = x.new_zeros(sizes.taps - 1, *x.shape[1:])
        return state, last_inputs

    def _stacked(self, known: States, places: list[int], x: Tensor) -> list[Tensor]:
        """Return the states at `places` as one tensor, and the last inputs as another. An unknown place gets zeros."""
        zeros = self._zeros(x)
        pairs = [known.get(place, zeros) for place in places]
        return [torch.stack(tensors) for tensors in zip(*pairs, strict=True)]

    def _start_states(self) -> set[int]:
        return {place for wave in self.waves for place in wave.start_states}

    def _end_states(self) -> set[int]:
        return {place for wave in self.waves for place in wave.end_states}

    def _inherited(self) -> States:
        """Return the states that this chunk's segments start from, and that earlier chunks have left."""
        return self.store.fetch(self._start_states() - self._end_states() - {ROOT})

    @property
    def _inner_states(self) -> list[int]:
        """Return the places of the states that one segment of this chunk leaves and another starts from."""
        return sorted(self._start_states() & self._end_states())

    def _scan(self, x: Tensor, gates: Tensor, filters: Tensor) -> tuple[Tensor, States]:
        """Run all waves in order. Return the output, and every state that a segment has started from."""
        value_channels = self.sizes.channels[2]
        out = x.new_empty(*x.shape[:2], value_channels)
        known = self._inherited()
        inner_states = set(self._inner_states)
        for wave in self.waves:
            starts = self._stacked(known, wave.start_states, x)
            out[wave.tokens], states, lasts = self._advance(wave, x[wave.tokens], gates[wave.tokens], filters, *starts)
            for place, *state_and_lasts in zip(wave.end_states, states, lasts, strict=True):
                if place in inner_states:
                    known[place] = state_and_lasts
                if place in self.handed_on:
                    self.store.put(place, state_and_lasts)
        return out, known

    def _to_heads(self, *tensors: Tensor) -> list[Tensor]:
        # The tensors travel one by one, since their widths differ.
        return [self.exchange.to_heads([tensor], [])[0] for tensor in tensors]

    def _to_tokens(self, *tensors: Tensor) -> list[Tensor]:
        return [self.exchange.to_tokens([tensor], [])[0] for tensor in tensors]

    def _local_filters(self, filters: Tensor, local_heads: int) -> Tensor:
        """Return a copy in fp32 of the filters of this rank's heads, with zeros for any heads that are padding."""
        real = filters[:, self.first_head : self.first_head + local_heads]
        padding_heads = local_heads - real.shape[1]
        return torch.nn.functional.pad(real.float(), (0, 0, 0, padding_heads)).clone()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        x, gates = self._to_heads(*inputs[:2])
        filters = self._local_filters(inputs[2], x.shape[1])
        out, known = self._scan(x, gates, filters)

        # A deep tree has more states than are worth keeping. Backward then computes them again.
        inner_states = self._inner_states
        state_bytes = len(inner_states) * self._zeros(x)[0].nbytes
        worth_keeping = 0 < state_bytes <= out.nbytes
        kept_states = self._stacked(known, inner_states, x) if worth_keeping else []

        (out_by_tokens,) = self._to_tokens(out)
        return out_by_tokens, [x, gates, filters, *kept_states]

    def _states_for_backward(self, x: Tensor, gates: Tensor, filters: Tensor, kept_states: list[Tensor]) -> States:
        """Return every state that a segment starts from. Run the waves again if forward has not kept those states."""
        inner_states = self._inner_states
        if inner_states and not kept_states:
            return self._scan(x, gates, filters)[1]
        inherited = self._inherited()
        pairs = zip(*kept_states, strict=True)
        return inherited | dict(zip(inner_states, pairs, strict=True))

    def backward(self, grad: Tensor, saved: Sequence[Tensor]) -> list[Tensor]:
        (grad,) = self._to_heads(grad)
        x, gates, filters, *kept_states = saved
        known = self._states_for_backward(x, gates, filters, kept_states)
        x_grad = torch.empty_like(x)
        gates_grad = torch.empty_like(gates)
        filters_grad = torch.zeros_like(filters)
        owed = self.store.owed
        for wave in reversed(self.waves):
            # Run the wave again, this time with a graph.
            starts = self._stacked(known, wave.start_states, x)
            leaves = [y.detach().requires_grad_() for y in (x[wave.tokens], gates[wave.tokens], filters, *starts)]
            with torch.enable_grad():
                outputs = self._advance(wave, *leaves)
            grads = torch.autograd.grad(outputs, leaves, [grad[wave.tokens], *self._stacked(owed, wave.end_states, x)])
            x_grad[wave.tokens] = grads[0]
            gates_grad[wave.tokens] = grads[1]
            filters_grad += grads[2]

            # The debt to each segment's end state is now paid, and the state that it started from is owed instead.
            for segment, *start_grads in zip(wave.segments, *grads[3:], strict=True):
                owed.pop(segment.end - 1, None)
                already_owed = owed.get(segment.before)
                if already_owed:
                    start_grads = [old + new for old, new in zip(already_owed, start_grads, strict=True)]
                if segment.before != ROOT:
                    owed[segment.before] = start_grads

        # Each rank has the filters' gradient for its heads and zeros for the others, and FSDP adds them up.
        padded_filters_grad = torch.nn.functional.pad(filters_grad, (0, 0, self.first_head, self.sizes.heads))
        grads_by_tokens = self._to_tokens(x_grad, gates_grad)
        return [*grads_by_tokens, padded_filters_grad[:, : self.sizes.heads].to(x.dtype)]

    def essentials(self, saved: Sequence[Tensor]) -> list[Tensor]:
        """Return this rank's filters, and any states that forward has kept."""
        return list(saved[2:])

    def backward_from(
        self, grad: Tensor, inputs: list[Tensor], out: Tensor, essentials: Sequence[Tensor]
    ) -> list[Tensor]:
        by_heads = self._to_heads(*inputs)
        inputs.clear()
        return self.backward(grad, [*by_heads, *essentials])
