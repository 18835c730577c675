"""Mixers: the one step of a layer in which tokens meet, and so the only one that sees the tree and the other ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from finetune.attention.softmax import Attention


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


@dataclass(frozen=True)
class SoftmaxMixer:
    attention: Attention
    exchange: Exchange
    scale: float

    def forward(self, *inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        q, k, v = self.exchange.to_heads(inputs[:1], inputs[1:])
        out, lse = self.attention.forward(q, k, v, self.scale)
        return self.exchange.to_tokens([out], [])[0], [q, k, v, out, lse]

    def backward(self, grad: Tensor, saved: Sequence[Tensor]) -> list[Tensor]:
        (grad,), (q, k, v, out, lse) = self.exchange.to_heads([grad], []), saved
        dq, dk, dv = self.attention.backward(grad, q, k, v, out, lse, self.scale)
        return self.exchange.to_tokens([dq], [dk, dv])

    def essentials(self, saved: Sequence[Tensor]) -> list[Tensor]:
        return [saved[-1]]  # the log-sum-exp

    def backward_from(
        self, grad: Tensor, inputs: list[Tensor], out: Tensor, essentials: Sequence[Tensor]
    ) -> list[Tensor]:
        grad, q, out, k, v = self.exchange.to_heads([grad, inputs[0], out], inputs[1:])
        inputs.clear()
        dq, dk, dv = self.attention.backward(grad, q, k, v, out, essentials[0], self.scale)
        return self.exchange.to_tokens([dq], [dk, dv])


class KeyStore:
    """One layer's keys and values for a whole stream, which fill up as its parts go through the layer."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self.tensors: list[Tensor] = []

    def write(self, places: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        self.tensors = self.tensors or [x.new_empty(self.tokens, *x.shape[1:]) for x in (k, v)]
        for whole, part in zip(self.tensors, (k, v), strict=True):
            whole[places] = part
        return self.tensors


@dataclass(frozen=True)
class StoringMixer(SoftmaxMixer):
    """For one part of a stream. It also attends to the keys that earlier parts have left in the store."""

    store: KeyStore
    places: Tensor
    is_final: bool  # the store then lets go, so that only what is saved for backward stays on the device

    def store_only(self, k: Tensor, v: Tensor) -> None:
        self.store.write(self.places, *self.exchange.to_heads([], [k, v]))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        q, k, v = self.exchange.to_heads(inputs[:1], inputs[1:])
        k, v = self.store.write(self.places, k, v)
        if self.is_final:
            self.store.tensors = []
        out, lse = self.attention.forward(q, k, v, self.scale)
        return self.exchange.to_tokens([out], [])[0], [q, k, v, out, lse]

    def essentials(self, saved: Sequence[Tensor]) -> list[Tensor]:
        _, k, v, _, lse = saved
        return [k, v, lse]

    def backward_from(
        self, grad: Tensor, inputs: list[Tensor], out: Tensor, essentials: Sequence[Tensor]
    ) -> list[Tensor]:
        (q, out), (k, v, lse) = self.exchange.to_heads([inputs[0], out], []), essentials
        inputs.clear()
        return self.backward(grad, [q, k, v, out, lse])
