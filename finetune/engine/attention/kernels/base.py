"""This module defines what a kernel is and how it declares what it can do. It also has helpers that kernels share.

Queries and outputs are (tokens, heads, dim), and keys and values are (tokens, kv heads, dim). `lse` is the log-sum-exp
of each query's scores, and is (heads, tokens) in fp32.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from finetune.engine.attention.blocks import Blocks

Grads = tuple[Tensor, Tensor, Tensor]  # These are the gradients of q, k and v.

# A run may need these features of a kernel. The texts appear in messages.
DETERMINISTIC = "a deterministic backward pass"
WINDOWS = "sliding windows"

# A generation is the major compute capability of an NVIDIA GPU.
HOPPER = 9
BLACKWELL = 10  # Only the data-centre cards have this number.


@dataclass(frozen=True)
class KernelNeed:
    """A need says what a run asks of a kernel, on one rank."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_dim: int
    features: frozenset[str] = frozenset()
    generation: int = 0  # For example, 8 is Ampere and 9 is Hopper. A device that is no NVIDIA GPU has 0.


class DeclaredKernel:
    """Every kernel, for attention or for a recurrence, declares through this class what it can do."""

    name: ClassVar[str]  # The recipe's `attention_kernel` spells the kernel in this way.
    title: ClassVar[str]
    devices: ClassVar[Sequence[str] | None] = None  # None means any type of device.
    generations: ClassVar[Sequence[int] | None] = None  # A kernel for NVIDIA's GPUs lists those that it runs on.
    dtypes: ClassVar[Sequence[torch.dtype]] = (torch.float32, torch.bfloat16)
    head_dims: ClassVar[range] = range(1, 1025)
    features: ClassVar[frozenset[str]] = frozenset({DETERMINISTIC, WINDOWS})

    @classmethod
    def missing(cls) -> str | None:
        """Return a message about what must be installed before the kernel can run, or None if nothing must."""
        return None

    @classmethod
    def objection(cls, need: KernelNeed) -> str | None:
        """Return why the kernel cannot serve this need, going by what it declares, or None if it can."""
        if cls.devices and need.device.type not in cls.devices:
            return f"it runs on {' or '.join(cls.devices)}, not on {need.device.type}"
        if cls.generations and not need.generation:
            return f"it runs on cuda, not on {need.device.type}"
        if cls.generations and need.generation not in cls.generations:
            return f"it does not run on a GPU of compute capability {need.generation}"
        if need.dtype not in cls.dtypes:
            return f"it does not compute in {need.dtype}; set bf16"
        dims = cls.head_dims
        if need.head_dim not in dims:
            return f"it takes head sizes that are multiples of {dims.step} up to {dims[-1]}, not {need.head_dim}"
        lacking = sorted(need.features - cls.features)
        if lacking:
            return f"it does not offer {lacking[0]}"
        return cls.missing()

    @classmethod
    def for_self_check(cls) -> Any:
        """Return an instance that takes all of its paths even on the self-check's small blocks."""
        return cls()


class Kernel(DeclaredKernel, ABC):
    """A kernel computes softmax attention within each of some adjacent blocks."""

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        """Return the output and the log-sum-exp."""

    @abstractmethod
    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, blocks: Blocks, scale: float
    ) -> Grads:
        """Return the gradients of q, k and v. `out` and `lse` may have been merged over more keys than these."""


def grouped(groups: int, heads: int, *tensors: Tensor) -> list[Tensor]:
    """View each (tokens, heads or kv heads, dim) as (kv heads, query heads per kv head, tokens, dim).

    `groups` is the number of kv heads, and `heads` the number of query heads. Keys and values are broadcast.
    """
    group_size = heads // groups
    return [x.unflatten(1, (groups, -1)).permute(1, 2, 0, 3).expand(-1, group_size, -1, -1) for x in tensors]


def ungrouped(x: Tensor) -> Tensor:
    """Turn (kv heads, query heads per kv head, tokens, dim) back into (tokens, heads, dim)."""
    return x.permute(2, 0, 1, 3).flatten(1, 2)


def for_each_head(x: Tensor, heads: int) -> Tensor:
    """Turn (tokens, kv heads, dim) into (tokens, heads, dim), by repeating each key head for its query heads."""
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def merge(out: Tensor, lse: Tensor, more_out: Tensor, more_lse: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output in fp32, and the log-sum-exp, of the same queries over two sets of keys together."""
    share = torch.sigmoid(more_lse - lse).T[:, :, None]  # The second set takes this share of the softmax.
    return torch.lerp(out.float(), more_out.float(), share), torch.logaddexp(lse, more_lse)


def join(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Concatenate tensors, without a copy if there is only one."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def join_outputs(parts: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Join the outputs and log-sum-exps of consecutive calls, as if one call had made them."""
    outs = [out for out, _ in parts]
    lses = [lse for _, lse in parts]
    return join(outs), join(lses, 1)


def join_gradients(parts: Sequence[Sequence[Tensor]]) -> Grads:
    """Join the gradients of consecutive calls, as if one call had made them."""
    query_grads, key_grads, value_grads = zip(*parts, strict=True)
    return join(query_grads), join(key_grads), join(value_grads)
