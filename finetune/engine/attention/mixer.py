"""Mixers: the one step of a layer in which tokens meet, and so the only one that sees the tree and the other ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from finetune.engine.attention.softmax import Attention


class Mixer(Protocol):
    """Takes and returns tensors for this rank's tokens, with all heads. It runs without an autograd graph."""

    def forward(self, *inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the output, and the tensors that `backward` needs."""

    def backward(self, grad: Tensor, saved: Sequence[Tensor]) -> list[Tensor]:
        """Return the gradients of the inputs."""

    def essentials(self, saved: Sequence[Tensor]) -> list[Tensor]:
        """The few of the saved tensors that the inputs and the output do not give cheaply."""

    def backward_from(
        self, grad: Tensor, inputs: list[Tensor], out: Tensor, essentials: Sequence[Tensor]
    ) -> list[Tensor]:
        """`backward`, for a layer that kept only the output and the essentials.

        Empties `inputs`, to free them early.
        """


class Exchange(Protocol):
    """Trades a slice of the tokens with all heads for all tokens with a slice of the heads, and back."""

    def to_heads(self, like_queries: Sequence[Tensor], like_keys: Sequence[Tensor]) -> list[Tensor]: ...

    def to_tokens(self, like_queries: Sequence[Tensor], like_keys: Sequence[Tensor]) -> list[Tensor]: ...


class NoExchange:
    """For a rank that holds the whole stream."""

    def to_heads(self, like_queries: Sequence[Tensor], like_keys: Sequence[Tensor]) -> list[Tensor]:
        return [*like_queries, *like_keys]

    to_tokens = to_heads


@dataclass(frozen=True)
class Softmax:
    """How a layer attends."""

    scale: float  # of the scores
    window: int | None
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    sinks: str | None = None  # the name of their parameter within the layer
    source: int | None = None  # the earlier layer whose keys and values it uses

    @property
    def dim(self) -> int:
        """Kernels take one size, so the narrower of keys and values is padded."""
        return max(self.key_dim, self.value_dim)

    @property
    def kind(self) -> tuple[int, int, int]:
        """Layers of one kind share a kernel."""
        return self.heads, self.kv_heads, self.dim


@dataclass(frozen=True)
class SoftmaxMixer:
    attention: Attention
    exchange: Exchange
    scale: float

    def forward(self, *inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        q, k, v = self.exchange.to_heads(inputs[:1], inputs[1:])
        out, lse = self.attention.forward(q, k, v, self.scale)
        return self.exchange.to_tokens([out], [])[0], [q, k, v, out, lse]

    def _weights_grads(self, grad: Tensor, out: Tensor, essentials: Sequence[Tensor]) -> list[Tensor]:
        return []

    def _backward(self, tensors: Sequence[Tensor], essentials: Sequence[Tensor]) -> list[Tensor]:
        grad, q, k, v, out = tensors
        dq, dk, dv = self.attention.backward(grad, q, k, v, out, essentials[0], self.scale)
        return [*self.exchange.to_tokens([dq], [dk, dv]), *self._weights_grads(grad, out, essentials)]

    def backward(self, grad: Tensor, saved: Sequence[Tensor]) -> list[Tensor]:
        return self._backward([*self.exchange.to_heads([grad], []), *saved[:4]], self.essentials(saved))

    def essentials(self, saved: Sequence[Tensor]) -> list[Tensor]:
        return list(saved[4:])  # from the log-sum-exp on

    def backward_from(
        self, grad: Tensor, inputs: list[Tensor], out: Tensor, essentials: Sequence[Tensor]
    ) -> list[Tensor]:
        grad, q, out, k, v = self.exchange.to_heads([grad, inputs[0], out], inputs[1:])
        inputs.clear()
        return self._backward([grad, q, k, v, out], essentials)
