"""This module adds attention sinks, to the engine's attention and to that of transformers.

A sink is one more score in a head's softmax. The score is learnt, and the sink has no value, so it only takes weight
away from the keys.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from finetune.engine.attention.mixer import SoftmaxMixer

_EXTRA_DIMS = 8  # One more coordinate would do, but kernels take head sizes in multiples of 8.


@dataclass(frozen=True)
class SinkMixer(SoftmaxMixer):
    """This mixer merges a sink in as it would one more block of keys, so any kernel serves.

    The sinks, of shape (heads,), are a fourth input after q, k and v.
    """

    first_head: int  # This rank's heads start at this one.
    heads: int  # All ranks together have this many heads.

    def _local_sinks(self, sinks: Tensor, local_heads: int) -> Tensor:
        """Return the sinks of this rank's heads as (local heads, 1) in fp32, with zeros for heads that are padding."""
        padded = pad(sinks.float(), (0, self.first_head + local_heads))
        return padded[self.first_head :][:local_heads, None]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        q, k, v = self.exchange.to_heads(inputs[:1], inputs[1:3])
        sinks = self._local_sinks(inputs[3], q.shape[1])
        out, lse = self.attention.forward(q, k, v, self.scale)
        # The sigmoid is the share of the softmax that the keys keep.
        out = (out * torch.sigmoid(lse - sinks).T[:, :, None]).to(q.dtype)
        lse = torch.logaddexp(lse, sinks)
        (out_by_tokens,) = self.exchange.to_tokens([out], [])
        return out_by_tokens, [q, k, v, out, lse, sinks]

    def _weights_grads(self, grad: Tensor, out: Tensor, essentials: Sequence[Tensor]) -> list[Tensor]:
        """Return the sinks' gradient, with zeros for the heads of other ranks. FSDP adds up those of all ranks."""
        lse, sinks = essentials
        sink_share = (sinks - lse).exp()  # (local heads, tokens)
        grad_dot_out = (grad * out).sum(-1, dtype=torch.float32).T
        local_grad = -(sink_share * grad_dot_out).sum(1)
        padded = pad(local_grad, (self.first_head, self.heads))
        return [padded[: self.heads].to(out.dtype)]


def with_sinks(
    attend: Callable[..., Any], module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
) -> Any:
    """Call `attend`, one of transformers' attention functions that knows no sinks, with the sinks in `s_aux`.

    q, k and v are (batch, heads, tokens, dim). The sink becomes a first key with a value of zeros. Every head gets an
    extra coordinate, which is 1 in that key and 0 in the others. In a query, the coordinate holds the sink's score.
    """
    sinks = options.pop("s_aux", None)
    if sinks is None:
        return attend(module, q, k, v, mask, **options)

    # A causal kernel needs as many queries as keys.
    is_causal = mask is None and q.shape[2] > 1
    extra_queries = 1 if is_causal else 0
    q = pad(q, (0, _EXTRA_DIMS, extra_queries, 0))
    k = pad(k, (0, _EXTRA_DIMS, 1, 0))
    v = pad(v, (0, _EXTRA_DIMS, 1, 0))
    q[..., -1] = sinks[:, None] / options["scaling"]
    k[:, :, 0, -1] = 1
    if mask is not None:
        # Every query sees the sink. A boolean mask says so with True, and an additive mask with zero.
        mask = pad(mask, (1, 0), value=mask.dtype == torch.bool)
    out = attend(module, q, k, v, mask, **options)[0]  # (batch, tokens, heads, dim)
    return out[:, extra_queries:, :, :-_EXTRA_DIMS], None
