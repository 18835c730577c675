"""Attention for one chunk of a stream: over its own keys, and over the stored ones of an earlier chunk at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from finetune.batching.blocks import Ranges
from finetune.batching.lookback import Lookback
from finetune.engine.attention.blocks import DevicePass, taken
from finetune.engine.attention.kernels.base import Grads, Kernel
from finetune.engine.attention.softmax import BlockAttention
from finetune.support.devices import to_device
from finetune.support.pages import Shelf


@dataclass(frozen=True)
class KeyStore:
    """One layer's keys and values for each chunk, as (2, tokens, heads, dim), and the fp32 gradients owed to them."""

    shelf: Shelf
    layer: int
    frozen: int  # the chunks before this one need no gradient

    def _held(self, chunk: int, with_owed: bool) -> list[tuple[int, int, str]]:
        names = [(self.layer, chunk, kind) for kind in ("keys", "owed")[: 1 + with_owed]]
        return [name for name in names if name in self.shelf.shapes]

    def announce(self, chunk: int, with_owed: bool) -> None:
        for name in self._held(chunk, with_owed):
            self.shelf.announce(name)

    def keys(self, chunk: int) -> Tensor:
        return self.shelf.get((self.layer, chunk, "keys"))

    def is_owed(self, chunk: int) -> bool:
        return (self.layer, chunk, "owed") in self.shelf.shapes

    def owed(self, chunk: int, device: torch.device) -> Tensor:
        if self.is_owed(chunk):
            return self.shelf.get((self.layer, chunk, "owed"))
        return torch.zeros(self.shelf.shapes[self.layer, chunk, "keys"], device=device)

    def put(self, chunk: int, kind: str, tensor: Tensor) -> None:
        self.shelf.put((self.layer, chunk, kind), tensor)

    def free(self, chunk: int) -> None:
        for name in self._held(chunk, True):
            self.shelf.drop(name)


class DeviceLookback:
    """A `Lookback` on the device. `stored` has the rows of the chunk's own keys that later chunks need."""

    def __init__(self, kernel: Kernel, device: torch.device, plan: Lookback, chunk: int, stored: np.ndarray) -> None:
        self.chunk, self.near = chunk, BlockAttention(kernel, device, plan.near)
        self.halo = {earlier: to_device(rows, device) for earlier, rows in plan.halo.items()}
        self.far = {earlier: [DevicePass(each, device) for each in passes] for earlier, passes in plan.far.items()}
        self.stored = taken(Ranges.taking(stored, np.array([len(stored)])), device) if len(stored) else None


@dataclass(frozen=True)
class ChunkAttention:
    plan: DeviceLookback
    store: KeyStore
    writes: bool  # whether forward leaves the chunk's keys for later ones

    def _with_halo(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if not self.plan.halo:
            return k, v
        before = [self.store.keys(chunk)[:, rows] for chunk, rows in self.plan.halo.items()]
        return torch.cat([*(x[0] for x in before), k]), torch.cat([*(x[1] for x in before), v])

    def _earlier(self, with_owed: bool) -> Iterator[int]:
        """The chunks to look back to. Each is on its way to the device while the work before it is done."""
        chunks = list(self.plan.far)

        def each() -> Iterator[int]:
            for number, chunk in enumerate(chunks, 1):
                if number < len(chunks):
                    self.store.announce(chunks[number], with_owed)
                yield chunk

        if chunks:
            self.store.announce(chunks[0], with_owed)
        return each()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        plan, earlier = self.plan, self._earlier(with_owed=False)
        if self.writes and plan.stored is not None:
            self.store.put(plan.chunk, "keys", torch.stack([k[plan.stored], v[plan.stored]]))
        out, lse = plan.near.forward(q, *self._with_halo(k, v), scale)
        for chunk in earlier:
            k, v = self.store.keys(chunk)
            for each in plan.far[chunk]:
                out = plan.near.merge(each, q, k, v, out, lse, scale)
        return out.to(q.dtype), lse

    def _owe_halo(self, dk: Tensor, dv: Tensor) -> tuple[Tensor, Tensor]:
        """Leave the halo's gradients in the store, and return those of the chunk's own keys."""
        for chunk, rows in self.plan.halo.items():
            if chunk >= self.store.frozen:
                found = torch.stack([dk[: len(rows)], dv[: len(rows)]]).float()
                self.store.put(chunk, "owed", self.store.owed(chunk, dk.device).index_add_(1, rows, found))
            dk, dv = dk[len(rows) :], dv[len(rows) :]
        return dk, dv

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float) -> Grads:
        plan, store, earlier = self.plan, self.store, self._earlier(with_owed=True)
        dq, dk, dv = plan.near.backward(grad, q, *self._with_halo(k, v), out, lse, scale)
        dk, dv = self._owe_halo(dk, dv)
        for chunk in earlier:
            (k, v), dq = store.keys(chunk), dq.float()
            owed = store.owed(chunk, q.device) if chunk >= store.frozen else None
            for each in plan.far[chunk]:
                plan.near.add_gradients(each, [dq] if owed is None else [dq, *owed], (grad, q, k, v, out, lse), scale)
            if owed is not None:
                store.put(chunk, "owed", owed)
        if plan.stored is not None and store.is_owed(plan.chunk):
            for own, owed in zip((dk, dv), store.owed(plan.chunk, q.device), strict=True):
                own[plan.stored] = (owed + own[plan.stored]).to(own.dtype)
        return dq.to(q.dtype), dk, dv
