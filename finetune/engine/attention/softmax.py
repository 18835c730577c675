"""This module computes softmax attention over a stream of prefix trees.

Each planned pass runs through a kernel, and shows some queries a part of their keys. A kernel returns the log-sum-exp
(`lse`) of each query's scores beside the output. That is enough to merge the passes into one softmax over all the keys.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from finetune.batching.blocks import AttentionPass
from finetune.engine.attention.blocks import DevicePass
from finetune.engine.attention.kernels.base import Grads, Kernel, join_outputs, merge


class Attention(Protocol):
    """Attention runs over the whole stream, for this rank's heads. `kernels/base.py` gives the shapes."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Grads: ...


def _add(total: Tensor, tokens: slice | Tensor, part: Tensor) -> None:
    """Add `part` in place to these tokens of `total`, which is in fp32."""
    if isinstance(tokens, slice):
        total[tokens].add_(part)
    else:
        total.index_add_(0, tokens, part.float())


class BlockAttention:
    """This is the `Attention` of a stream whose keys are all at hand.

    The causal passes take each query once, in order. The other passes add more keys to some of the queries.
    """

    def __init__(self, kernel: Kernel, device: torch.device, passes: Sequence[AttentionPass]) -> None:
        self.kernel = kernel
        self.passes = [DevicePass(plan, device) for plan in passes]

    def _run(self, one_pass: DevicePass, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        return self.kernel.forward(q[one_pass.queries], k[one_pass.keys], v[one_pass.keys], one_pass.blocks, scale)

    def merge(
        self, one_pass: DevicePass, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Tensor:
        """Let the queries of a pass see its keys too. Return the output in fp32, and change `lse` in place."""
        out = out.float()
        queries = one_pass.queries
        out[queries], lse[:, queries] = merge(out[queries], lse[:, queries], *self._run(one_pass, q, k, v, scale))
        return out

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        causal_passes = [one_pass for one_pass in self.passes if one_pass.blocks.causal]
        out, lse = join_outputs([self._run(one_pass, q, k, v, scale) for one_pass in causal_passes])
        for one_pass in self.passes:
            if not one_pass.blocks.causal:
                out = self.merge(one_pass, q, k, v, out, lse, scale)
        return out.to(q.dtype), lse

    def _gradients(self, one_pass: DevicePass, tensors: Sequence[Tensor], scale: float) -> Grads:
        """Given the merged output and log-sum-exp, a kernel returns exactly its own keys' share of the gradient."""
        grad, q, k, v, out, lse = tensors
        queries = one_pass.queries
        keys = one_pass.keys
        return self.kernel.backward(
            grad[queries], q[queries], k[keys], v[keys], out[queries], lse[:, queries], one_pass.blocks, scale
        )

    def add_gradients(
        self, one_pass: DevicePass, totals: list[Tensor], tensors: Sequence[Tensor], scale: float
    ) -> None:
        """Add one pass's share of the gradients to `totals`, in place.

        Args:
            totals: The fp32 gradients of q, k and v, or of q alone.
            tensors: The tensors that `backward` takes, which are grad, q, k, v, out and lse.
        """
        parts = self._gradients(one_pass, tensors, scale)
        selections = (one_pass.queries, one_pass.keys, one_pass.keys)
        for total, tokens, part in zip(totals, selections, parts, strict=False):
            _add(total, tokens, part)

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float) -> Grads:
        tensors = (grad, q, k, v, out, lse)
        first, *remaining = self.passes
        takes_all_queries = first.blocks.queries.bounds[-1] == len(q)
        takes_all_keys = isinstance(first.keys, slice) and first.blocks.keys.bounds[-1] == len(k)
        if takes_all_queries and takes_all_keys:
            # The first pass's gradients can start the totals. They need fp32 only if more will be added to them.
            totals = [part.float() if remaining else part for part in self._gradients(first, tensors, scale)]
        else:
            totals = [torch.zeros(x.shape, device=q.device) for x in (q, k, v)]
            remaining = self.passes
        for one_pass in remaining:
            self.add_gradients(one_pass, totals, tensors, scale)
        dq, dk, dv = totals
        return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)
