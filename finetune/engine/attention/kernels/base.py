"""What a kernel is, and how it says what it can do.

Queries are (tokens, heads, dim), keys and values (tokens, kv heads, dim), and the log-sum-exp (heads, tokens) in fp32.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from finetune.engine.attention.blocks import Blocks

Grads = tuple[Tensor, Tensor, Tensor]
DETERMINISTIC, WINDOWS = "a deterministic backward pass", "sliding windows"


@dataclass(frozen=True)
class KernelNeed:
    """What a run asks of a kernel, on one rank."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_dim: int
    features: frozenset[str] = frozenset()
    generation: int = 0  # the major compute capability of an NVIDIA GPU: 8 is Ampere, and 9 is Hopper


class Declared:
    """What a kernel of any kind says of itself."""

    name: ClassVar[str]  # as `attention_kernel` spells it
    title: ClassVar[str]
    devices: ClassVar[Sequence[str] | None] = None  # None means any
    generations: ClassVar[Sequence[int] | None] = None  # A kernel for NVIDIA's GPUs lists those that it runs on.
    dtypes: ClassVar[Sequence[torch.dtype]] = (torch.float32, torch.bfloat16)
    head_dims: ClassVar[range] = range(1, 1025)
    features: ClassVar[frozenset[str]] = frozenset({DETERMINISTIC, WINDOWS})

    @classmethod
    def missing(cls) -> str | None:
        """What must be installed before the kernel can run, if anything."""
        return None

    @classmethod
    def objection(cls, need: KernelNeed) -> str | None:
        """Why the kernel cannot serve, going by what it declares."""
        if cls.devices and need.device.type not in cls.devices:
            return f"it runs on {' or '.join(cls.devices)}, not on {need.device.type}"
        if cls.generations and not need.generation:
            return f"it runs on cuda, not on {need.device.type}"
        if cls.generations and need.generation not in cls.generations:
            return f"it does not run on a GPU of compute capability {need.generation}"
        if need.dtype not in cls.dtypes:
            return f"it does not compute in {need.dtype}; set bf16"
        if need.head_dim not in (dims := cls.head_dims):
            return f"it takes head sizes that are multiples of {dims.step} up to {dims[-1]}, not {need.head_dim}"
        if lacking := sorted(need.features - cls.features):
            return f"it does not offer {lacking[0]}"
        return cls.missing()

    @classmethod
    def for_self_check(cls) -> Any:
        """An instance that takes all of its paths even on the self-check's small blocks."""
        return cls()


class Kernel(Declared, ABC):
    """Softmax attention."""

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        """Return the output and the log-sum-exp."""

    @abstractmethod
    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, blocks: Blocks, scale: float
    ) -> Grads:
        """Return the gradients of q, k and v. `out` and `lse` may have been merged over more keys than these."""


def grouped(groups: int, heads: int, *tensors: Tensor) -> list[Tensor]:
    """(tokens, any heads, dim) -> (kv heads, queries per kv head, tokens, dim), as views."""
    return [x.unflatten(1, (groups, -1)).permute(1, 2, 0, 3).expand(-1, heads // groups, -1, -1) for x in tensors]


def for_each_head(x: Tensor, heads: int) -> Tensor:
    """(tokens, kv heads, dim) -> (tokens, heads, dim), with each key head repeated for its query heads."""
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def merge(out: Tensor, lse: Tensor, more_out: Tensor, more_lse: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output in fp32, and the log-sum-exp, of the same queries over two sets of keys together."""
    share = torch.sigmoid(more_lse - lse).T[:, :, None]  # The share of the softmax that the second set takes.
    return torch.lerp(out.float(), more_out.float(), share), torch.logaddexp(lse, more_lse)


def ungrouped(x: Tensor) -> Tensor:
    return x.permute(2, 0, 1, 3).flatten(1, 2)


def join(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def join_outputs(parts: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The outputs and log-sum-exps of consecutive calls, as those of one."""
    return join([out for out, _ in parts]), join([lse for _, lse in parts], 1)


def join_gradients(parts: Sequence[Sequence[Tensor]]) -> Grads:
    dq, dk, dv = map(join, zip(*parts, strict=True))
    return dq, dk, dv
