"""The `offload` memory level: activations wait for backward in host memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class _Parked:
    def __init__(self, layer: int, host: Tensor, on_device: Tensor) -> None:
        self.layer, self.host = layer, host
        self.on_device: Tensor | None = on_device
        self.uses = 0


class ActivationOffload:
    """Parks what a layer saves for backward in pinned host memory, on a side stream.

    A layer's copies out overlap the next layer's forward, and its copies back overlap the next layer's backward. Device
    memory is only ever allocated on the main stream, and held until that stream has waited for the copy.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.streams = device, torch.get_device_module(device)
        self.side = self.streams.Stream()
        self.layers: list[list[_Parked]] = []
        self.copies: dict[int, Any] = {}  # layer -> the event that ends its copies in flight
        self.fetched: set[int] = set()

    def _copy(self, layer: int, pairs: list[tuple[Tensor, Tensor]]) -> None:
        self.side.wait_stream(self.streams.current_stream())
        with self.streams.stream(self.side):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        self.copies[layer] = self.side.record_event()

    def _wait(self, layer: int) -> None:
        if layer in self.copies:
            self.streams.current_stream().wait_event(self.copies.pop(layer))

    def release(self) -> None:
        """Let go of the device's copy of the newest parked layer."""
        if self.layers:
            self._wait(len(self.layers) - 1)
            for parked in self.layers[-1]:
                parked.on_device = None

    def _fetch(self, layer: int) -> None:
        if layer >= 0 and layer not in self.fetched:
            self.fetched.add(layer)
            pairs = []
            for parked in self.layers[layer]:
                parked.on_device = torch.empty_like(parked.host, device=self.device)
                pairs.append((parked.on_device, parked.host))
            self._copy(layer, pairs)

    def _unpack(self, parked: _Parked) -> Tensor:
        self._fetch(parked.layer)
        self._wait(parked.layer)
        self._fetch(parked.layer - 1)
        tensor = parked.on_device
        assert tensor is not None
        parked.uses -= 1
        if not parked.uses:
            parked.on_device = None
        return tensor

    @contextmanager
    def layer(self) -> Iterator[None]:
        number = len(self.layers)
        saved: dict[int, tuple[Tensor, _Parked]] = {}  # holds each tensor, so that no id is used twice

        def pack(tensor: Tensor) -> _Parked:
            if id(tensor) not in saved:
                host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=self.device.type != "cpu")
                saved[id(tensor)] = tensor, _Parked(number, host, tensor.detach())
            saved[id(tensor)][1].uses += 1
            return saved[id(tensor)][1]

        with torch.autograd.graph.saved_tensors_hooks(pack, self._unpack):
            yield
        self.release()
        self.layers.append([parked for _, parked in saved.values()])
        self._copy(number, [(parked.host, tensor.detach()) for tensor, parked in saved.values()])
        saved.clear()
