"""The `offload` memory level: activations wait for backward in host memory."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from finetune.support.pages import HostPages, as_bytes


class _Parked:
    def __init__(self, layer: int, on_device: Tensor, pieces: list[Tensor]) -> None:
        self.layer, self.shape, self.dtype, self.pieces = layer, on_device.shape, on_device.dtype, pieces
        self.on_device: Tensor | None = on_device
        self.uses = 0

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each piece on the host, with the same bytes on the device."""
        assert self.on_device is not None
        stretches = as_bytes(self.on_device).split([len(piece) for piece in self.pieces])
        return list(zip(self.pieces, stretches, strict=True))


class ActivationOffload:
    """Parks what a micro-batch's layers save for backward in host memory.

    A layer's copies out overlap the next layer's forward, and its copies back overlap the next layer's backward.
    """

    def __init__(self, host: HostPages) -> None:
        self.host = host
        self.layers: list[list[_Parked]] = []
        self.copies: dict[int, Any] = {}  # layer -> the event that ends its copies in flight
        self.fetched: set[int] = set()
        self.pages: list[Tensor] = []
        self.unused = torch.empty(0, dtype=torch.uint8)  # what is left of the newest page
        weakref.finalize(self, host.free.extend, self.pages)  # autograd holds this object until backward ends

    def _room(self, size: int) -> list[Tensor]:
        pieces: list[Tensor] = []
        while size or not pieces:
            if not len(self.unused):
                self.pages.append(self.host.take())
                self.unused = self.pages[-1]
            pieces.append(self.unused[:size])
            self.unused, size = self.unused[size:], size - len(pieces[-1])
        return pieces

    def _wait(self, layer: int) -> None:
        if layer in self.copies:
            self.host.wait(self.copies.pop(layer))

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
                parked.on_device = torch.empty(parked.shape, dtype=parked.dtype, device=self.host.device)
                pairs += [(on_device, on_host) for on_host, on_device in parked.pairs()]
            self.copies[layer] = self.host.copy(pairs)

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
                saved[id(tensor)] = tensor, _Parked(number, tensor.detach().contiguous(), self._room(tensor.nbytes))
            saved[id(tensor)][1].uses += 1
            return saved[id(tensor)][1]

        with torch.autograd.graph.saved_tensors_hooks(pack, self._unpack):
            yield
        self.release()
        self.layers.append([parked for _, parked in saved.values()])
        self.copies[number] = self.host.copy(pair for parked in self.layers[-1] for pair in parked.pairs())
        saved.clear()
