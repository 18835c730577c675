"""Kernels for the gated delta rule, the recurrence of Qwen3.5's linear-attention layers.

A call takes adjacent segments that do not depend on each other. Queries and keys are (tokens, heads, key dim), values
(tokens, heads, value dim), the log of the decay and beta (tokens, heads), and the states (segments, heads, key dim,
value dim) in fp32. Autograd sees through it.
"""

import importlib.util
import inspect
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from finetune.attention.blocks import Bounds
from finetune.attention.kernels.base import DETERMINISTIC, Declared

_OPTIONS = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}


class DeltaKernel(Declared, ABC):
    tokens: ClassVar[int]  # the most in one call, which bounds what backward holds

    @abstractmethod
    def run(self, inputs: list[Tensor], states: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
        """`inputs` has the queries, keys, values, decay and beta. Returns the output, and the states at the ends."""


class TorchDelta(DeltaKernel):
    """The model's own code. It knows no boundaries, so each segment is a row of a padded batch."""

    name, title, tokens = "torch", "the delta rule in plain torch", 512

    def __init__(self) -> None:
        from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

        self.rule = inspect.unwrap(torch_chunk_gated_delta_rule)  # its wrapper would pick a kernel, unvetted

    def run(self, inputs: list[Tensor], states: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
        sizes = np.diff(bounds.bounds).tolist()
        # Zeros leave the state as it is: they neither decay it nor write to it.
        rows = [pad_sequence(list(x.split(sizes)), batch_first=True) if len(sizes) > 1 else x[None] for x in inputs]
        out, states = self.rule(*rows, initial_state=states, **_OPTIONS)
        return torch.cat([row[:size] for row, size in zip(out.unbind(), sizes, strict=True)]), states


class FlaDelta(DeltaKernel):
    name, title, tokens = "fla", "flash-linear-attention", 16384
    devices, dtypes, head_dims = ("cuda",), (torch.bfloat16,), range(1, 257)
    features = frozenset({DETERMINISTIC})

    def __init__(self, rule: Any = None) -> None:
        self.rule = rule or importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule

    @classmethod
    def missing(cls) -> str | None:
        return None if importlib.util.find_spec("fla") else "it is not installed; the `linear` extra has it"

    def run(self, inputs: list[Tensor], states: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
        offsets = {"cu_seqlens": bounds.offsets.long(), "cu_seqlens_cpu": torch.tensor(bounds.bounds)}
        out, states = self.rule(*(x.contiguous()[None] for x in inputs), initial_state=states, **offsets, **_OPTIONS)
        return out[0], states
