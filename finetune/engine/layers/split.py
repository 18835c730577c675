"""These protocols say what the rest of the engine needs to know of a decoder's layers."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

# Constants are what a layer knows of each token beside its hidden state, such as its rotary phases.
Constants = tuple[Tensor, ...]


class LayerSplit(Protocol):
    """A layer as `finish(hidden, mixer(project(hidden)))`. Both halves treat each token by itself.

    `values_needed` is False when a half is run again only for its gradients, as `TokenWise` explains.
    """

    module: Any  # The stock layer, which owns the weights.
    mixes: Any  # A `Softmax` or a `Recurrence`, with this rank's part of a tensor group's heads.

    def project(
        self, values_needed: bool, hidden: Tensor, *constants: Tensor, names: str = "qkv"
    ) -> tuple[Tensor, ...]:
        """Turn (tokens, hidden size) into the mixer's inputs, each (tokens, heads, dim).

        A softmax layer returns those of the queries, keys and values whose letters are in `names`.
        """

    def mixer_weights(self) -> tuple[Tensor, ...]:
        """Return the mixer's weights, if it has any. They follow the mixer's other inputs."""

    def finish(self, values_needed: bool, hidden: Tensor, mixed: Tensor, *constants: Tensor) -> tuple[Tensor]:
        """Return the layer's output, given the layer's input and the mixer's output."""


class Stack(Protocol):
    """A model's layers, and what comes before them."""

    @property
    def splits(self) -> Sequence[LayerSplit]: ...

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, list[Constants]]:
        """Return the first layer's input, as (tokens, hidden size), and each layer's constants."""
