"""What the rest of the code needs to know of a decoder layer."""

from typing import Any, Protocol

from torch import Tensor, nn


class LayerSplit(Protocol):
    """A layer as `finish(hidden, mixer(project(hidden)))`. Both halves treat each token by itself.

    `values_needed` is that of a `Stage`.
    """

    module: Any  # the stock layer, which owns the weights
    scale: float  # of the attention scores

    def project(
        self, values_needed: bool, hidden: Tensor, cos: Tensor, sin: Tensor, names: str = "qkv"
    ) -> tuple[Tensor, ...]:
        """(tokens, hidden) -> the mixer's inputs that `names` lists, each (tokens, heads, dim)."""

    def finish(self, values_needed: bool, hidden: Tensor, mixed: Tensor) -> tuple[Tensor]:
        """The layer's input and the mixer's output -> the layer's output."""

    def project_modules(self, names: str) -> list[nn.Module]:
        """The modules that hold the weights which `project` uses."""

    def finish_modules(self) -> list[nn.Module]: ...
