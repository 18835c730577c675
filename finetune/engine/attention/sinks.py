"""Attention sinks: each head has one more score in its softmax, which is learnt, and has no value."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from finetune.engine.attention.mixer import SoftmaxMixer

_WIDER = 8  # kernels take head sizes in multiples of this


@dataclass(frozen=True)
class SinkMixer(SoftmaxMixer):
    """A sink is merged in as one more block of keys would be, so any kernel serves. The sinks are the last input."""

    first_head: int  # of this rank
    heads: int  # of all ranks

    def forward(self, *inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        q, k, v = self.exchange.to_heads(inputs[:1], inputs[1:3])
        sinks = pad(inputs[3].float(), (0, self.first_head + q.shape[1]))[self.first_head :][: q.shape[1], None]
        out, lse = self.attention.forward(q, k, v, self.scale)
        out, lse = (out * torch.sigmoid(lse - sinks).T[:, :, None]).to(q.dtype), torch.logaddexp(lse, sinks)
        return self.exchange.to_tokens([out], [])[0], [q, k, v, out, lse, sinks]

    def _weights_grads(self, grad: Tensor, out: Tensor, essentials: Sequence[Tensor]) -> list[Tensor]:
        """Each rank has its own heads' share, and FSDP adds them up."""
        lse, sinks = essentials
        own = -((sinks - lse).exp() * (grad * out).sum(-1, dtype=torch.float32).T).sum(1)
        return [pad(own, (self.first_head, self.heads))[: self.heads].to(out.dtype)]


def with_sinks(
    attend: Callable[..., Any], module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
) -> Any:
    """Call one of transformers' attention functions that knows no sinks. Tensors are (rows, heads, tokens, dim).

    The sink becomes a first key with a value of zeros. It alone has an extra coordinate, which holds its score.
    """
    if (sinks := options.pop("s_aux", None)) is None:
        return attend(module, q, k, v, mask, **options)
    before = int(mask is None and q.shape[2] > 1)  # a causal kernel needs as many queries as keys
    q, k, v = pad(q, (0, _WIDER, before, 0)), pad(k, (0, _WIDER, 1, 0)), pad(v, (0, _WIDER, 1, 0))
    q[..., -1], k[:, :, 0, -1] = sinks[:, None] / options["scaling"], 1
    mask = None if mask is None else pad(mask, (1, 0), value=mask.dtype == torch.bool)
    return attend(module, q, k, v, mask, **options)[0][:, before:, :, :-_WIDER], None
