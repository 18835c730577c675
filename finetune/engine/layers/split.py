"""What the rest of the code needs to know of a decoder's layers."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

Constants = tuple[Tensor, ...]  # what a layer knows of each token beside its hidden state, such as its rotary phases


class LayerSplit(Protocol):
    """A layer as `finish(hidden, mixer(project(hidden)))`. Both halves treat each token by itself.

    `values_needed` is that of a `TokenWise`.
    """

    module: Any  # the stock layer, which owns the weights

    mixes: Any  # a `Softmax` or a `Recurrence`, for this rank's part of a tensor group's heads

    def project(
        self, values_needed: bool, hidden: Tensor, *constants: Tensor, names: str = "qkv"
    ) -> tuple[Tensor, ...]:
        """(tokens, hidden) -> the mixer's inputs, each (tokens, heads, dim). For softmax, those that `names` lists."""

    def mixer_weights(self) -> tuple[Tensor, ...]:
        """The mixer's further inputs, if it has weights of its own."""

    def finish(self, values_needed: bool, hidden: Tensor, mixed: Tensor, *constants: Tensor) -> tuple[Tensor]:
        """The layer's input and the mixer's output -> the layer's output."""


class Stack(Protocol):
    """A model's layers, and what comes before them."""

    @property
    def splits(self) -> Sequence[LayerSplit]: ...

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, list[Constants]]:
        """The first layer's input, and each layer's constants."""
