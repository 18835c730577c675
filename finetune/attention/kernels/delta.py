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

from finetune.attention.blocks import Bounds
from finetune.attention.kernels.base import DETERMINISTIC, Declared, Need, join

_FADED = -30.0  # a smaller log of a decay counts as this, which is 1e-13. Subnormal numbers would slow a CPU many times
_WRONG_ON_HOPPER = Version("3.4"), Version("3.7.1")  # Triton from the first up to the second; fla then refuses backward


class DeltaKernel(Declared, ABC):
    tokens: ClassVar[int]  # the most in one call, which bounds what backward holds

    @abstractmethod
    def run(self, inputs: list[Tensor], states: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
        """`inputs` has the queries, keys, values, decay and beta. Returns the output, and the states at the ends."""


def _fade(log_decay: Tensor) -> Tensor:
    return log_decay.clamp(min=_FADED).exp()


def _chunked_rule(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The rule a chunk at a time (arXiv 2412.06464), so that only two small products for each chunk wait their turn.

    All but the state are (chunks, segments, key heads, group, tokens, dim), with 1 for an axis that they lack.
    """
    decay = decay.cumsum(-2)  # from the chunk's start
    between, from_start = _fade((decay - decay.mT).tril()), _fade(decay)
    # A token writes its value, less what the tokens before it have written under its key. This solves for all of them.
    # The decay factors out of the inverse.
    identity = torch.eye(k.shape[-2], device=k.device)
    writes = torch.linalg.solve_triangular(beta * (k @ k.mT), identity, upper=False, unitriangular=True) * beta.mT
    own, read, kept = (writes * between) @ v, from_start * (writes @ k), (k * _fade(decay[..., -1:, :] - decay)).mT
    states, written = [], []
    for own_now, read_now, kept_now, fading in zip(own, read, kept, from_start[..., -1:, :], strict=True):
        states.append(state)
        written.append(own_now - read_now @ state)
        state = torch.addcmul(kept_now @ written[-1], state, fading)
    return from_start * (q @ torch.stack(states)) + ((q @ k.mT).tril() * between) @ torch.stack(written), state


class TorchDelta(DeltaKernel):
    """In fp32. Each segment is a row of a padded batch: zeros neither decay the state nor write to it."""

    name, title, tokens = "torch", "the delta rule in plain torch", 512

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
    name, title, tokens = "fla", "flash-linear-attention", 16384
    devices, dtypes, head_dims = ("cuda",), (torch.bfloat16,), range(1, 257)
    features = frozenset({DETERMINISTIC})

    def __init__(self, rule: Any = None) -> None:
        self.rule = rule or importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule

    @classmethod
    def missing(cls) -> str | None:
        return None if importlib.util.find_spec("fla") else "it is not installed; the `linear` extra has it"

    @classmethod
    def objection(cls, need: Need) -> str | None:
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
