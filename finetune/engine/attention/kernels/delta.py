"""Kernels for the gated delta rule, the recurrence of Qwen3.5's linear-attention layers.

A call takes adjacent segments that do not depend on each other. Queries and keys are (tokens, key heads, key dim), and
each is shared by a group of value heads. Values are (tokens, heads, value dim), the log of the decay and beta (tokens,
heads), and the states (segments, heads, key dim, value dim) in fp32. Autograd sees through it.
"""

import importlib.metadata
import importlib.util
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from packaging.version import Version
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from finetune.engine.attention.blocks import Bounds
from finetune.engine.attention.kernels.base import DETERMINISTIC, Declared, KernelNeed, join

_FADED = -30.0  # a smaller log of a decay counts as this, which is 1e-13. Subnormal numbers would slow a CPU many times
_WRONG_ON_HOPPER = Version("3.4"), Version("3.7.1")  # Triton from the first up to the second; fla then refuses backward


class DeltaKernel(Declared, ABC):
    # The most tokens in one call, which bounds what backward holds.
    tokens_on_gpu: ClassVar[int]
    tokens_on_cpu: ClassVar[int] = 512  # So few stay in the cache.

    @classmethod
    def tokens(cls, on_cpu: bool) -> int:
        return cls.tokens_on_cpu if on_cpu else cls.tokens_on_gpu

    @abstractmethod
    def run(self, inputs: list[Tensor], states: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
        """`inputs` has the queries, keys, values, decay and beta. Returns the output, and the states at the ends."""


def _fade(log_decay: Tensor) -> Tensor:
    return log_decay.clamp(min=_FADED).exp()


def _chunked_rule(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The rule a chunk at a time (arXiv 2412.06464), so that only one small product for each chunk waits its turn.

    All but the state are (chunks, segments, key heads, group, tokens, dim), with 1 for an axis that they lack.
    """
    decay = decay.cumsum(-2)  # from the chunk's start
    between, from_start = _fade((decay - decay.mT).tril()), _fade(decay)
    # A token writes its value, less what the tokens before it have written under its key. This solves for all of them.
    # The decay factors out of the inverse.
    identity = torch.eye(k.shape[-2], device=k.device)
    writes = torch.linalg.solve_triangular(beta * (k @ k.mT), identity, upper=False, unitriangular=True) * beta.mT
    own, read, kept = (writes * between) @ v, from_start * (writes @ k), (k * _fade(decay[..., -1:, :] - decay)).mT
    # A chunk writes `own - read @ state`, and keeps `kept @` that. So it takes a state to `carried @ state + added`.
    fading = from_start[..., -1:, :] * torch.eye(k.shape[-1], device=k.device)
    carried = (fading - kept @ read).flatten(1, 3)  # (chunks, segments x heads, key dim, key dim)
    added = (kept @ own).flatten(1, 3)
    states = [state.flatten(0, 2)]
    for carried_now, added_now in zip(carried, added, strict=True):
        states.append(torch.baddbmm(added_now, carried_now, states[-1]))
    starts = torch.stack(states[:-1]).unflatten(1, state.shape[:3])
    written = own - read @ starts
    return from_start * (q @ starts) + ((q @ k.mT).tril() * between) @ written, states[-1].view(state.shape)


class TorchDelta(DeltaKernel):
    """In fp32. Each segment is a row of a padded batch: zeros neither decay the state nor write to it."""

    name = "torch"
    title = "the delta rule in plain torch"
    tokens_on_gpu = 4096

    def run(self, inputs: list[Tensor], states: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
        sizes, (_, heads, dim) = np.diff(bounds.bounds).tolist(), inputs[0].shape
        chunk = 64 if dim > 32 else 32

        def in_chunks(x: Tensor) -> Tensor:
            rows = pad_sequence(list(x.split(sizes)), batch_first=True) if len(sizes) > 1 else x[None]
            if short := -rows.shape[1] % chunk:
                rows = torch.nn.functional.pad(rows, (0, 0, 0, 0, 0, short))
            return rows.unflatten(2, (heads, -1)).unflatten(1, (-1, chunk)).permute(1, 0, 3, 4, 2, 5).contiguous()

        q, k, v, decay, beta = (x.float() for x in inputs)
        q, k = (x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt().mul(scale) for x, scale in ((q, dim**-0.5), (k, 1)))
        chunks = map(in_chunks, (q, k, v, decay[..., None], beta[..., None]))
        out, states = _chunked_rule(*chunks, states.unflatten(1, (heads, -1)))  # type: ignore[call-arg]
        rows = out.permute(1, 0, 4, 2, 3, 5).flatten(3, 4).flatten(1, 2)  # (segments, tokens, heads, value dim)
        return join([row[:size] for row, size in zip(rows, sizes, strict=True)]).to(inputs[2].dtype), states.flatten(
            1, 2
        )


class FlaDelta(DeltaKernel):
    name = "fla"
    title = "flash-linear-attention"
    tokens_on_gpu = tokens_on_cpu = 16384
    generations = range(7, 13)
    dtypes = (torch.bfloat16,)
    head_dims = range(1, 257)
    features = frozenset({DETERMINISTIC})

    def __init__(self, rule: Any = None) -> None:
        self.rule = rule or importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule

    @classmethod
    def missing(cls) -> str | None:
        return None if importlib.util.find_spec("fla") else "it is not installed; the `linear` extra has it"

    @classmethod
    def objection(cls, need: KernelNeed) -> str | None:
        if (objection := super().objection(need)) or need.generation != 9 or importlib.util.find_spec("tilelang"):
            return objection
        triton = next((found.version for found in importlib.metadata.distributions(name="triton")), "0")
        if _WRONG_ON_HOPPER[0] <= Version(triton) < _WRONG_ON_HOPPER[1]:
            return (
                f"Triton {triton} miscomputes its backward pass on Hopper; install Triton 3.7.1 or later, or tilelang"
            )
        return None

    def run(self, inputs: list[Tensor], states: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        offsets = {"cu_seqlens": bounds.offsets.long(), "cu_seqlens_cpu": torch.tensor(bounds.bounds)}
        out, states = self.rule(*(x.contiguous()[None] for x in inputs), initial_state=states, **offsets, **options)
        return out[0], states
