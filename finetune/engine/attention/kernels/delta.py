"""These kernels run the gated delta rule, the recurrence of Qwen3.5's linear-attention layers.

A head's state is a matrix that maps keys to values. At each token, the state decays, and then what it holds under the
token's key moves towards the token's value, by a share beta. The output is what the state holds under the query.
`selfcheck.delta_by_token` spells that out.

A call takes adjacent segments that do not depend on each other, and autograd can differentiate it. Each key head is
shared by a group of value heads.

    queries and keys          (tokens, key heads, key dim)
    values                    (tokens, heads, value dim)
    log of the decay, beta    (tokens, heads)
    states                    (segments, heads, key dim, value dim) in fp32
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
from finetune.engine.attention.kernels.base import DETERMINISTIC, HOPPER, DeclaredKernel, KernelNeed, join

NORM_EPSILON = 1e-6  # This is added to the squared length of a query or a key before it is normalised.
# A smaller log of a decay counts as this one, which means 1e-13. Subnormal numbers would slow a CPU many times over.
_FADED = -30.0
# On Hopper, these versions of Triton miscompute the backward pass, and flash-linear-attention then refuses to run it.
_FIRST_WRONG_TRITON = Version("3.4")
_FIRST_FIXED_TRITON = Version("3.7.1")


class DeltaKernel(DeclaredKernel, ABC):
    """A delta kernel runs the gated delta rule over some adjacent segments."""

    # One call takes at most this many tokens, which bounds what backward holds.
    tokens_on_gpu: ClassVar[int]
    tokens_on_cpu: ClassVar[int] = 512  # So few tokens stay in the cache.

    @classmethod
    def tokens(cls, on_cpu: bool) -> int:
        """Return the most tokens that one call takes."""
        return cls.tokens_on_cpu if on_cpu else cls.tokens_on_gpu

    @abstractmethod
    def run(self, inputs: list[Tensor], states: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
        """Return the output, and the state at the end of each segment.

        Args:
            inputs: The queries, keys, values, log of the decay, and beta.
            states: The state at the start of each segment.
            bounds: Where each segment starts among the tokens.
        """


def _fade(log_decay: Tensor) -> Tensor:
    return log_decay.clamp(min=_FADED).exp()


def _rule_by_blocks(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Run the rule a block of tokens at a time (arXiv 2412.06464), and return the output and the final state.

    Only one small product for each block has to wait for the block before it. `state` is (segments, key heads, group,
    key dim, value dim). The other tensors are (blocks, segments, key heads, group, tokens, dim), with 1 for an axis
    that they lack.
    """
    decay = decay.cumsum(-2)  # The decay now counts from the start of the block.
    fade_between = _fade((decay - decay.mT).tril())  # (..., later token, earlier token)
    fade_from_start = _fade(decay)

    # A token writes its value, less what the tokens before it have written under its key. This solves for all tokens
    # of a block at once. The decay factors out of the inverse.
    identity = torch.eye(k.shape[-2], device=k.device)
    mixing = torch.linalg.solve_triangular(beta * (k @ k.mT), identity, upper=False, unitriangular=True) * beta.mT

    # A block that starts from a state writes `new_values - reading @ state`. Its final state gains `keeping @` that.
    new_values = (mixing * fade_between) @ v
    reading = fade_from_start * (mixing @ k)
    keeping = (k * _fade(decay[..., -1:, :] - decay)).mT

    # So a block takes a state to `carried @ state + added`.
    fading = fade_from_start[..., -1:, :] * torch.eye(k.shape[-1], device=k.device)
    carried = (fading - keeping @ reading).flatten(1, 3)  # (blocks, segments x heads, key dim, key dim)
    added = (keeping @ new_values).flatten(1, 3)
    states = [state.flatten(0, 2)]
    for block_carried, block_added in zip(carried, added, strict=True):
        states.append(torch.baddbmm(block_added, block_carried, states[-1]))

    # A query reads the state at the start of its block, and what the block has written up to its token.
    starts = torch.stack(states[:-1]).unflatten(1, state.shape[:3])
    written = new_values - reading @ starts
    out = fade_from_start * (q @ starts) + ((q @ k.mT).tril() * fade_between) @ written
    return out, states[-1].view(state.shape)


def _normalised(x: Tensor, length: float) -> Tensor:
    """Scale each vector along the last axis to this length."""
    return x * ((x * x).sum(-1, keepdim=True) + NORM_EPSILON).rsqrt().mul(length)


def _in_blocks(x: Tensor, segment_sizes: list[int], key_heads: int, block_size: int) -> Tensor:
    """Turn (tokens, heads, dim) into (blocks, segments, key heads, group, tokens of a block, dim), padded with 0."""
    batch = pad_sequence(list(x.split(segment_sizes)), batch_first=True) if len(segment_sizes) > 1 else x[None]
    padding = -batch.shape[1] % block_size
    if padding:
        batch = torch.nn.functional.pad(batch, (0, 0, 0, 0, 0, padding))
    batch = batch.unflatten(2, (key_heads, -1)).unflatten(1, (-1, block_size))
    return batch.permute(1, 0, 3, 4, 2, 5).contiguous()


class TorchDelta(DeltaKernel):
    """This kernel computes in fp32, with the segments as a padded batch.

    The padding does no harm, because zeros neither decay the state nor write to it.
    """

    name = "torch"
    title = "the delta rule in plain torch"
    tokens_on_gpu = 4096

    def run(self, inputs: list[Tensor], states: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
        sizes = np.diff(bounds.bounds).tolist()
        _, key_heads, key_dim = inputs[0].shape
        block_size = 64 if key_dim > 32 else 32

        q, k, v, decay, beta = (x.float() for x in inputs)
        q = _normalised(q, key_dim**-0.5)
        k = _normalised(k, 1)
        blocks = (_in_blocks(x, sizes, key_heads, block_size) for x in (q, k, v, decay[..., None], beta[..., None]))
        out, states = _rule_by_blocks(*blocks, states.unflatten(1, (key_heads, -1)))  # type: ignore[call-arg]

        batch = out.permute(1, 0, 4, 2, 3, 5).flatten(3, 4).flatten(1, 2)  # (segments, tokens, heads, value dim)
        unpadded = [segment[:size] for segment, size in zip(batch, sizes, strict=True)]
        return join(unpadded).to(inputs[2].dtype), states.flatten(1, 2)


class FlaDelta(DeltaKernel):
    """This kernel calls the Triton kernels of the package flash-linear-attention. Tests pass a stand-in as `rule`."""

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
        objection = super().objection(need)
        if objection:
            return objection
        if need.generation != HOPPER or importlib.util.find_spec("tilelang"):
            return None
        triton = next((package.version for package in importlib.metadata.distributions(name="triton")), "0")
        if _FIRST_WRONG_TRITON <= Version(triton) < _FIRST_FIXED_TRITON:
            return (
                f"Triton {triton} miscomputes its backward pass on Hopper; install Triton 3.7.1 or later, or tilelang"
            )
        return None

    def run(self, inputs: list[Tensor], states: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
        offsets = bounds.offsets.long()
        offsets_on_cpu = torch.tensor(bounds.bounds)
        out, states = self.rule(
            *(x.contiguous()[None] for x in inputs),
            initial_state=states,
            cu_seqlens=offsets,
            cu_seqlens_cpu=offsets_on_cpu,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        return out[0], states
