"""At the `offload` memory level, activations wait for backward in host memory.

Autograd's hooks for saved tensors catch what a layer saves. The bytes are laid end to end in pages of host memory, and
come back to the device one layer ahead of backward.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from finetune.support.pages import HostPages, as_bytes


class _Parked:
    """A saved tensor that has room on the host. Its bytes may span several pages, with one part in each."""

    def __init__(self, layer: int, on_device: Tensor, host_parts: list[Tensor]) -> None:
        self.layer = layer
        self.shape = on_device.shape
        self.dtype = on_device.dtype
        self.host_parts = host_parts
        self.on_device: Tensor | None = on_device
        self.uses = 0  # How many times backward will still ask for the tensor.

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Return each part on the host, paired with the same bytes on the device."""
        assert self.on_device is not None
        device_parts = as_bytes(self.on_device).split([len(part) for part in self.host_parts])
        return list(zip(self.host_parts, device_parts, strict=True))


class ActivationOffload:
    """This class parks in host memory what the layers save for backward during one pass.

    A layer's copies to the host overlap the next layer's forward, and its copies back overlap that layer's backward.
    """

    def __init__(self, host: HostPages) -> None:
        self.host = host
        self.layers: list[list[_Parked]] = []
        self.copies: dict[int, Any] = {}  # For each layer with copies in flight, this has the event that ends them.
        self.fetched: set[int] = set()  # The layers whose copies back to the device have begun.
        self.pages: list[Tensor] = []
        self.unused = torch.empty(0, dtype=torch.uint8)  # What is left of the newest page.
        # Autograd holds this object until backward ends. The pages then go back to the pool.
        weakref.finalize(self, host.free.extend, self.pages)

    def _room(self, size: int) -> list[Tensor]:
        """Reserve `size` bytes on the host. Return at least one part, even for an empty tensor."""
        parts: list[Tensor] = []
        while size or not parts:
            if not len(self.unused):
                self.pages.append(self.host.take())
                self.unused = self.pages[-1]
            parts.append(self.unused[:size])
            self.unused = self.unused[size:]
            size -= len(parts[-1])
        return parts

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
        """Begin to copy a layer's tensors back to the device, unless that has already begun."""
        if layer < 0 or layer in self.fetched:
            return
        self.fetched.add(layer)
        pairs = []
        for parked in self.layers[layer]:
            parked.on_device = torch.empty(parked.shape, dtype=parked.dtype, device=self.host.device)
            pairs += [(on_device, on_host) for on_host, on_device in parked.pairs()]
        self.copies[layer] = self.host.copy(pairs)

    def _unpack(self, parked: _Parked) -> Tensor:
        """Give autograd a saved tensor, and begin to fetch the layer that backward reaches next."""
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
        """Park all that autograd saves within the block, which must be one layer's forward."""
        number = len(self.layers)
        # Each entry holds on to its tensor, so that no other tensor can get the same id.
        saved: dict[int, tuple[Tensor, _Parked]] = {}

        def pack(tensor: Tensor) -> _Parked:
            if id(tensor) not in saved:
                saved[id(tensor)] = tensor, _Parked(number, tensor.detach().contiguous(), self._room(tensor.nbytes))
            _, parked = saved[id(tensor)]
            parked.uses += 1
            return parked

        with torch.autograd.graph.saved_tensors_hooks(pack, self._unpack):
            yield
        self.release()
        self.layers.append([parked for _, parked in saved.values()])
        self.copies[number] = self.host.copy(pair for parked in self.layers[-1] for pair in parked.pairs())
        saved.clear()
