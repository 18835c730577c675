"""A mixer is the one step of a layer in which tokens meet, and so the only one that sees the tree and the other ranks.

This module has the interface of all mixers, and the mixer for softmax attention. `sinks.py` and `recurrence.py` have
the other mixers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from finetune.engine.attention.softmax import Attention


class Mixer(Protocol):
    """A mixer takes and returns tensors for this rank's tokens, with all heads. It runs without an autograd graph."""

    def forward(self, *inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the output, and the tensors that `backward` needs."""

    def backward(self, grad: Tensor, saved: Sequence[Tensor]) -> list[Tensor]:
        """Return the gradients of the inputs."""

    def essentials(self, saved: Sequence[Tensor]) -> list[Tensor]:
        """Return the few saved tensors that cannot be had cheaply from the inputs and the output."""

    def backward_from(
        self, grad: Tensor, inputs: list[Tensor], out: Tensor, essentials: Sequence[Tensor]
    ) -> list[Tensor]:
        """Do the work of `backward` for a layer that kept only the output and the essentials.

        This method empties the list `inputs`, so that the tensors are freed early.
        """


class Exchange(Protocol):
    """An exchange trades a slice of the tokens with all heads for all tokens with a slice of the heads, and back.

    `like_queries` are tensors with the tokens and heads of the queries, such as the output and its gradient.
    `like_keys` have those of the keys. Both methods return one list, in which `like_queries` come first.
    """

    def to_heads(self, like_queries: Sequence[Tensor], like_keys: Sequence[Tensor]) -> list[Tensor]:
        """Turn each (this rank's tokens, all heads, dim) into (all tokens, this rank's heads, dim)."""

    def to_tokens(self, like_queries: Sequence[Tensor], like_keys: Sequence[Tensor]) -> list[Tensor]:
        """Turn each (all tokens, this rank's heads, dim) into (this rank's tokens, all heads, dim)."""


class NoExchange:
    """This exchange changes nothing. It serves a rank that holds the whole stream."""

    def to_heads(self, like_queries: Sequence[Tensor], like_keys: Sequence[Tensor]) -> list[Tensor]:
        return [*like_queries, *like_keys]

    to_tokens = to_heads


@dataclass(frozen=True)
class Softmax:
    """These settings say how a layer attends."""

    scale: float  # The scores are multiplied by this.
    window: int | None
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    sinks: str | None = None  # If the layer has sinks, this is the name of their parameter within the layer.
    source: int | None = None  # If the layer uses an earlier layer's keys and values, this is that layer.

    @property
    def dim(self) -> int:
        """Return the head size for the kernel. It takes one size, so the narrower of keys and values is padded."""
        return max(self.key_dim, self.value_dim)

    @property
    def kind(self) -> tuple[int, int, int]:
        """Return the sizes that decide the kernel. Layers of one kind share a kernel."""
        return self.heads, self.kv_heads, self.dim


@dataclass(frozen=True)
class SoftmaxMixer:
    """This mixer runs softmax attention between two exchanges. Its inputs are q, k and v, each (tokens, heads, dim).

    It saves [q, k, v, out, lse] for all tokens and this rank's heads. The essentials start at `lse`, the log-sum-exp.
    """

    attention: Attention
    exchange: Exchange
    scale: float

    def forward(self, *inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        q, k, v = self.exchange.to_heads(inputs[:1], inputs[1:])
        out, lse = self.attention.forward(q, k, v, self.scale)
        (out_by_tokens,) = self.exchange.to_tokens([out], [])
        return out_by_tokens, [q, k, v, out, lse]

    def _weights_grads(self, grad: Tensor, out: Tensor, essentials: Sequence[Tensor]) -> list[Tensor]:
        """Return the gradients of any inputs that follow q, k and v. Only a subclass has such inputs."""
        return []

    def _backward(self, tensors: Sequence[Tensor], essentials: Sequence[Tensor]) -> list[Tensor]:
        """Return the gradients of the inputs, from tensors that have all tokens and this rank's heads."""
        grad, q, k, v, out = tensors
        lse = essentials[0]
        dq, dk, dv = self.attention.backward(grad, q, k, v, out, lse, self.scale)
        grads_by_tokens = self.exchange.to_tokens([dq], [dk, dv])
        return [*grads_by_tokens, *self._weights_grads(grad, out, essentials)]

    def backward(self, grad: Tensor, saved: Sequence[Tensor]) -> list[Tensor]:
        (grad_by_heads,) = self.exchange.to_heads([grad], [])
        q, k, v, out = saved[:4]
        return self._backward([grad_by_heads, q, k, v, out], self.essentials(saved))

    def essentials(self, saved: Sequence[Tensor]) -> list[Tensor]:
        return list(saved[4:])

    def backward_from(
        self, grad: Tensor, inputs: list[Tensor], out: Tensor, essentials: Sequence[Tensor]
    ) -> list[Tensor]:
        grad, q, out, k, v = self.exchange.to_heads([grad, inputs[0], out], inputs[1:])
        inputs.clear()
        return self._backward([grad, q, k, v, out], essentials)
