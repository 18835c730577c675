"""Tensors that wait in host memory until the device needs them again.

A `Shelf` keeps tensors by name on the device. A `HostShelf` has the same methods, and keeps the tensors in pinned pages
from a `HostPages`. The copies run on a separate stream, so they overlap with computation.
"""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

PAGE_BYTES = 2**24


class HostPages:
    """Pinned host memory in pages of one size, which every micro-batch uses again, and the stream that copies.

    torch rounds each pinned tensor up to a power of two, and keeps it for tensors of that size alone. With rows of
    mixed lengths, it would hold up to four times what the longest needs.

    Device memory is only ever allocated on the main stream, and held until that stream has waited for its copy.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.streams = torch.get_device_module(device)
        # All copies queue on this one stream, so no copy overwrites a page that is still being read.
        self.side = self.streams.Stream()
        self.free: list[Tensor] = []

    def take(self) -> Tensor:
        if self.free:
            return self.free.pop()
        return self._pinned(PAGE_BYTES)

    def _pinned(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=self.device.type != "cpu")

    def take_room(self, size: int) -> list[Tensor]:
        """Return pages for so many bytes. A small tensor, such as a recurrent state, gets a short page of its own."""
        if 0 < size <= PAGE_BYTES // 4:
            return [self._pinned(size)]
        return [self.take() for _ in range(0, size, PAGE_BYTES)]

    def give_back(self, pages: list[Tensor]) -> None:
        self.free += [page for page in pages if len(page) == PAGE_BYTES]

    def copy(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> Any:
        """Start copying each (target, source) pair, and return the event that marks the end of the copies."""
        self.side.wait_stream(self.streams.current_stream())
        with self.streams.stream(self.side):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return self.side.record_event()

    def wait(self, event: Any) -> None:
        """Make the current stream wait for the copies that `event` ends. The host does not wait."""
        self.streams.current_stream().wait_event(event)


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


class Shelf:
    """Tensors by name, which stay on the device."""

    def __init__(self) -> None:
        self.shapes: dict[Hashable, torch.Size] = {}
        self._tensors: dict[Hashable, Tensor] = {}

    def put(self, name: Hashable, tensor: Tensor) -> None:
        self.shapes[name] = tensor.shape
        self._tensors[name] = tensor

    def announce(self, name: Hashable) -> None:
        """Say that `get` will soon ask for this tensor, so that a copy to the device can start early."""

    def get(self, name: Hashable) -> Tensor:
        """Return a tensor on the device. Whoever changes the tensor must `put` it back."""
        return self._tensors[name]

    def drop(self, name: Hashable) -> None:
        del self.shapes[name]
        del self._tensors[name]


class HostShelf(Shelf):
    """A shelf whose tensors wait in host memory. A copy to the host overlaps whatever comes before the next `put`."""

    def __init__(self, host: HostPages) -> None:
        self.host = host
        self.shapes = {}
        self._parked: dict[Hashable, tuple[torch.dtype, list[Tensor]]] = {}  # Each tensor's type and pages.
        # These hold a device tensor whose copy is under way, with the event that ends the copy.
        self._arriving: dict[Hashable, tuple[Tensor, Any]] = {}
        self._leaving: tuple[Tensor, Any] | None = None

    def _pairs(self, name: Hashable, tensor: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Pair each page of `name` with the bytes of `tensor` that belong on that page."""
        _, pages = self._parked[name]
        parts = as_bytes(tensor).split(PAGE_BYTES)
        return [(page[: len(part)], part) for page, part in zip(pages, parts, strict=True)]

    def put(self, name: Hashable, tensor: Tensor) -> None:
        if name not in self.shapes:
            self.shapes[name] = tensor.shape
            self._parked[name] = tensor.dtype, self.host.take_room(tensor.nbytes)
        if self._leaving:
            self.host.wait(self._leaving[1])
        self._leaving = tensor, self.host.copy(self._pairs(name, tensor))

    def announce(self, name: Hashable) -> None:
        if name not in self._arriving:
            dtype, _ = self._parked[name]
            tensor = torch.empty(self.shapes[name], dtype=dtype, device=self.host.device)
            event = self.host.copy((part, page) for page, part in self._pairs(name, tensor))
            self._arriving[name] = tensor, event

    def get(self, name: Hashable) -> Tensor:
        self.announce(name)
        tensor, event = self._arriving.pop(name)
        self.host.wait(event)
        return tensor

    def drop(self, name: Hashable) -> None:
        del self.shapes[name]
        _, pages = self._parked.pop(name)
        self.host.give_back(pages)
