"""The one place where devices differ: a kernel runs one pass of adjacent attention blocks.

Queries are (tokens, heads, dim), keys and values (tokens, kv heads, dim), and the log-sum-exp (heads, tokens) in fp32.
`backward` may be given an output and log-sum-exp that were merged over more keys than it sees.
"""

import itertools
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from finetune.batching.blocks import Pass, Ranges
from finetune.model.transfer import to_device

Grads = tuple[Tensor, Tensor, Tensor]


class Side:
    """`Ranges` on a device."""

    def __init__(self, ranges: Ranges, device: torch.device) -> None:
        self.take = ranges.take if isinstance(ranges.take, slice) else to_device(ranges.take, device)
        self.bounds, self.longest = ranges.offsets, ranges.longest
        self.offsets = to_device(ranges.offsets, device, torch.int32)


class Blocks:
    """A `Pass` on a device."""

    def __init__(self, plan: Pass, device: torch.device) -> None:
        self.queries, self.keys, self.causal = Side(plan.queries, device), Side(plan.keys, device), plan.causal

    def __iter__(self) -> Iterator[tuple[slice, slice]]:
        sides = (itertools.starmap(slice, itertools.pairwise(side.bounds)) for side in (self.queries, self.keys))
        return zip(next(sides), next(sides), strict=True)


class Kernel(Protocol):
    name: str

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, blocks: Blocks, scale: float
    ) -> Grads: ...


def _grouped(groups: int, heads: int, *tensors: Tensor) -> list[Tensor]:
    """(tokens, any heads, dim) -> (kv heads, queries per kv head, tokens, dim), as views."""
    return [x.unflatten(1, (groups, -1)).permute(1, 2, 0, 3).expand(-1, heads // groups, -1, -1) for x in tensors]


def _ungrouped(x: Tensor) -> Tensor:
    return x.permute(2, 0, 1, 3).flatten(1, 2)


def _join(parts: tuple[Tensor, ...] | list[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


class CpuFlash:
    """Takes no offsets, so it runs block by block. Key heads are broadcast, which lets backward use every core."""

    name = "CPU flash attention"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        q, k, v = _grouped(k.shape[1], q.shape[1], q, k, v)
        outs, lses = [], []
        for rows, keys in blocks:
            out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                q[:, :, rows], k[:, :, keys], v[:, :, keys], 0.0, blocks.causal, scale=scale
            )
            outs.append(_ungrouped(out))
            lses.append(lse.flatten(0, 1))
        return _join(outs), _join(lses, 1)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, blocks: Blocks, scale: float
    ) -> Grads:
        groups = k.shape[1]
        grad, q, k, v, out = _grouped(groups, q.shape[1], grad, q, k, v, out)
        lse = lse.unflatten(0, (groups, -1))
        parts = []
        for rows, keys in blocks:
            dq, dk, dv = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                grad[:, :, rows], q[:, :, rows], k[:, :, keys], v[:, :, keys], out[:, :, rows], lse[:, :, rows],
                0.0, blocks.causal, scale=scale,
            )  # fmt: skip
            parts.append((_ungrouped(dq), dk.sum(1).transpose(0, 1), dv.sum(1).transpose(0, 1)))
        dq, dk, dv = map(_join, zip(*parts, strict=True))
        return dq, dk, dv


class CudaFlash:
    """torch's own build of FlashAttention: one variable-length call per pass, in bf16 or fp16."""

    name = "CUDA flash attention"

    def __init__(self, operators: Any = torch.ops.aten) -> None:
        self.operators = operators

    @staticmethod
    def _settings(blocks: Blocks) -> tuple[Any, ...]:
        queries, keys = blocks.queries, blocks.keys
        return queries.offsets, keys.offsets, queries.longest, keys.longest, 0.0, blocks.causal

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        if blocks.queries.longest == 1:
            # With grouped heads the kernel would take its decoding path, which splits only long keys, and so lays out
            # its results in a way that no small self-check can vouch for.
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        out, lse, *_ = self.operators._flash_attention_forward(q, k, v, *self._settings(blocks), False, scale=scale)
        return out, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, blocks: Blocks, scale: float
    ) -> Grads:
        tensors = [x.contiguous() for x in (grad, q, k, v, out, lse)]
        # Dropout's random state. The kernel checks these two but, with no dropout, never reads them.
        random_state, unused = (torch.empty(size, dtype=torch.uint64, device=q.device) for size in ((2,), ()))
        dq, dk, dv = self.operators._flash_attention_backward(
            *tensors, *self._settings(blocks), random_state, unused, scale=scale
        )
        return dq, dk, dv


class Portable:
    """Plain torch in fp32, a strip of queries at a time. Slow, but it runs on any device and in any dtype."""

    name = "portable attention (slow)"

    def __init__(self, strip_scores: int = 2**26) -> None:
        self.strip_scores = strip_scores

    def _strips(self, q: Tensor, k: Tensor, blocks: Blocks, scale: float) -> Iterator[tuple[slice, slice, Tensor]]:
        for rows, keys in blocks:
            height = max(1, self.strip_scores // (q.shape[0] * q.shape[1] * (keys.stop - keys.start)))
            for top in range(rows.start, rows.stop, height):
                strip = slice(top, min(top + height, rows.stop))
                seen = slice(keys.start, keys.start + strip.stop - rows.start) if blocks.causal else keys
                scores = q[:, :, strip] @ k[:, :, seen].mT * scale
                if blocks.causal:
                    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(top - rows.start + 1)
                    scores.masked_fill_(future, -torch.inf)
                yield strip, seen, scores

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
        dtype = q.dtype
        q, k, v = _grouped(k.shape[1], q.shape[1], q.float(), k.float(), v.float())
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:3])
        for rows, keys, scores in self._strips(q, k, blocks, scale):
            lse[:, :, rows] = scores.logsumexp(-1)
            out[:, :, rows] = scores.softmax(-1) @ v[:, :, keys]
        return _ungrouped(out).to(dtype), lse.flatten(0, 1)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, blocks: Blocks, scale: float
    ) -> Grads:
        dtype, groups = q.dtype, k.shape[1]
        dk, dv = (torch.zeros(k.shape, device=k.device) for _ in range(2))
        grad, q, k, v, out = _grouped(groups, q.shape[1], *(x.float() for x in (grad, q, k, v, out)))
        dq, lse = torch.empty_like(q), lse.unflatten(0, (groups, -1))
        mean = (grad * out).sum(-1, keepdim=True)
        for rows, keys, scores in self._strips(q, k, blocks, scale):
            weights = (scores - lse[:, :, rows, None]).exp()
            change = weights * (grad[:, :, rows] @ v[:, :, keys].mT - mean[:, :, rows]) * scale
            dq[:, :, rows] = change @ k[:, :, keys]
            dk[keys] += (change.mT @ q[:, :, rows]).sum(1).transpose(0, 1)
            dv[keys] += (weights.mT @ grad[:, :, rows]).sum(1).transpose(0, 1)
        return _ungrouped(dq).to(dtype), dk.to(dtype), dv.to(dtype)


def choose_kernel(device: torch.device, dtype: torch.dtype, head_dim: int) -> Kernel:
    if device.type == "cpu":
        return CpuFlash()
    suits_flash = device.type == "cuda" and dtype != torch.float32 and head_dim % 8 == 0 and head_dim <= 256
    if (
        suits_flash
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability() >= (8, 0)
    ):
        return CudaFlash()
    return Portable()
