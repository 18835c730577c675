"""This module computes attention for one chunk of a stream, which looks back to keys that earlier chunks have stored.

The chunk first attends to its near keys. Those are the chunk's keys, and before them its halo: the stored keys that a
sliding window reaches. It then attends to its far keys, one earlier chunk at a time, and merges by log-sum-exp.

In backward, a chunk also gets gradients for the keys of earlier chunks. These gradients are "owed". They wait in the
store until the backward of the chunk that made those keys adds them to its result.
"""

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
    """This store holds one layer's keys and values for each chunk, and the fp32 gradients that are owed to them.

    Each tensor is (2, tokens, heads, dim), with the keys first and the values second.
    """

    shelf: Shelf
    layer: int
    frozen: int  # The chunks before this one need no gradient.

    def _held(self, chunk: int, with_owed: bool) -> list[tuple[int, int, str]]:
        """Return the names of the tensors that the shelf has for a chunk."""
        kinds = ("keys", "owed") if with_owed else ("keys",)
        names = [(self.layer, chunk, kind) for kind in kinds]
        return [name for name in names if name in self.shelf.shapes]

    def announce(self, chunk: int, with_owed: bool) -> None:
        """Start bringing a chunk's tensors to the device."""
        for name in self._held(chunk, with_owed):
            self.shelf.announce(name)

    def keys(self, chunk: int) -> Tensor:
        return self.shelf.get((self.layer, chunk, "keys"))

    def is_owed(self, chunk: int) -> bool:
        return (self.layer, chunk, "owed") in self.shelf.shapes

    def owed(self, chunk: int, device: torch.device) -> Tensor:
        """Return the gradients owed to a chunk so far, or zeros. A caller that changes them must `put` them back."""
        if self.is_owed(chunk):
            return self.shelf.get((self.layer, chunk, "owed"))
        return torch.zeros(self.shelf.shapes[self.layer, chunk, "keys"], device=device)

    def put(self, chunk: int, kind: str, tensor: Tensor) -> None:
        self.shelf.put((self.layer, chunk, kind), tensor)

    def free(self, chunk: int) -> None:
        for name in self._held(chunk, with_owed=True):
            self.shelf.drop(name)


class DeviceLookback:
    """This is a `Lookback` whose indices are on the device.

    `stored` has the indices, among the chunk's tokens, of the keys that later chunks need.
    """

    def __init__(self, kernel: Kernel, device: torch.device, plan: Lookback, chunk: int, stored: np.ndarray) -> None:
        self.chunk = chunk
        self.near = BlockAttention(kernel, device, plan.near)
        self.halo = {earlier: to_device(indices, device) for earlier, indices in plan.halo.items()}
        self.far = {earlier: [DevicePass(each, device) for each in passes] for earlier, passes in plan.far.items()}
        self.stored: slice | Tensor | None = None
        if len(stored):
            one_block = Ranges.taking(stored, np.array([len(stored)]))
            self.stored = taken(one_block, device)


@dataclass(frozen=True)
class ChunkAttention:
    """This is the `Attention` of one chunk in one layer."""

    plan: DeviceLookback
    store: KeyStore
    writes: bool  # If True, forward stores the chunk's keys for later chunks.

    def _with_halo(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Return the near keys and values: those of the halo, and then those of the chunk."""
        if not self.plan.halo:
            return k, v
        halos = [self.store.keys(chunk)[:, indices] for chunk, indices in self.plan.halo.items()]
        near_keys = torch.cat([*(halo[0] for halo in halos), k])
        near_values = torch.cat([*(halo[1] for halo in halos), v])
        return near_keys, near_values

    def _far_chunks(self, with_owed: bool) -> Iterator[int]:
        """Return the chunks to look back to. Each travels to the device while the work before it is done.

        This method is not itself a generator, because the first copy must start at the call, before the near passes.
        """
        chunks = list(self.plan.far)

        def announcing_the_next() -> Iterator[int]:
            for following, chunk in enumerate(chunks, 1):
                if following < len(chunks):
                    self.store.announce(chunks[following], with_owed)
                yield chunk

        if chunks:
            self.store.announce(chunks[0], with_owed)
        return announcing_the_next()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        plan = self.plan
        far_chunks = self._far_chunks(with_owed=False)
        if self.writes and plan.stored is not None:
            self.store.put(plan.chunk, "keys", torch.stack([k[plan.stored], v[plan.stored]]))
        out, lse = plan.near.forward(q, *self._with_halo(k, v), scale)
        for chunk in far_chunks:
            k, v = self.store.keys(chunk)
            for far_pass in plan.far[chunk]:
                out = plan.near.merge(far_pass, q, k, v, out, lse, scale)
        return out.to(q.dtype), lse

    def _owe_halo(self, dk: Tensor, dv: Tensor) -> tuple[Tensor, Tensor]:
        """Leave the halo's gradients in the store, and return the gradients of this chunk's keys and values."""
        for chunk, indices in self.plan.halo.items():
            count = len(indices)
            if chunk >= self.store.frozen:
                halo_grads = torch.stack([dk[:count], dv[:count]]).float()
                self.store.put(chunk, "owed", self.store.owed(chunk, dk.device).index_add_(1, indices, halo_grads))
            dk = dk[count:]
            dv = dv[count:]
        return dk, dv

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float) -> Grads:
        plan = self.plan
        store = self.store
        far_chunks = self._far_chunks(with_owed=True)
        dq, dk, dv = plan.near.backward(grad, q, *self._with_halo(k, v), out, lse, scale)
        dk, dv = self._owe_halo(dk, dv)

        for chunk in far_chunks:
            keys_and_values = store.keys(chunk)
            dq = dq.float()
            k, v = keys_and_values
            owed = store.owed(chunk, q.device) if chunk >= store.frozen else None
            for far_pass in plan.far[chunk]:
                totals = [dq] if owed is None else [dq, *owed]
                plan.near.add_gradients(far_pass, totals, (grad, q, k, v, out, lse), scale)
                del totals  # Its views would keep `owed` on the device for longer.
            if owed is not None:
                store.put(chunk, "owed", owed)

        # Later chunks have had their backward already, so all that they owe to this chunk is in the store.
        if plan.stored is not None and store.is_owed(plan.chunk):
            for total, owed in zip((dk, dv), store.owed(plan.chunk, q.device), strict=True):
                total[plan.stored] = (owed + total[plan.stored]).to(total.dtype)
        return dq.to(q.dtype), dk, dv
