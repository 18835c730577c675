"""This module runs a layer's fused experts: each token goes through the few experts that the router chose for it.

A token is copied once for each of its experts, and the copies are laid out expert by expert, so that all experts'
products take only a few kernels. There are two layouts. For experts a to e, with 4, 1, 0, 3 and 2 copies:

    grouped    a a a a b d d d e e                one grouped product
    padded     [a a a a  d d d .]  [e e  b .]     one batched product for each bucket

torch's grouped product is one kernel only in bf16 on Hopper and data-centre Blackwell. On other GPUs it waits for the
host and then loops over the experts, in every product. There, the host waits once to learn the counts, and puts experts
with like counts into a few buckets, in which each expert is padded to the same number of rows.

In this module, a *row* is one place in such a layout. It holds one copy of a token, or padding.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from finetune.engine.attention.kernels.base import BLACKWELL, HOPPER
from finetune.engine.recompute import no_values
from finetune.support import devices
from finetune.support.devices import to_device

BUCKETS = 8  # With 128 experts of which the nth gets 1/n as many copies as the first, this pads by about a quarter.
_IMPLEMENTATION = "long_finetune"  # The name under which transformers knows `_stock_forward`.


def pads_experts(generation: int, dtype: torch.dtype) -> bool:
    """Return whether a device takes the padded layout.

    A CPU has generation 0. It loops over the experts, which costs it no wait and no launch.
    """
    has_grouped_kernel = generation in (HOPPER, BLACKWELL) and dtype == torch.bfloat16
    return bool(generation) and not has_grouped_kernel


def needs_padding(x: Tensor) -> bool:
    return pads_experts(devices.generation(x.device), x.dtype)


class ExpertRows(ABC):
    """Where the tokens' copies lie. Copy number n is choice n % chosen of token n // chosen."""

    copies: Tensor  # (rows,): The copy in each row. A row of padding repeats the first copy.
    rows: Tensor  # (tokens, chosen): The row of each copy.

    def __init__(self, copies: Tensor, rows: Tensor) -> None:
        self.copies = copies
        self.rows = rows
        self.tokens = copies // rows.shape[1]  # (rows,): The token in each row.

    def spread(self, values: Tensor) -> Tensor:
        """Turn a value for each copy, as (tokens, chosen), into (rows,). Padding gets zero."""
        return values.new_zeros(len(self.copies)).index_copy(0, self.rows.flatten(), values.flatten())

    def sum_by_token(self, x: Tensor) -> Tensor:
        """Add up each token's copies, which turns (rows, width) into (tokens, width)."""
        return x.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape).sum(1)

    @abstractmethod
    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        """Multiply each row of (rows, inputs) by its expert's matrix in (experts, inputs, outputs)."""

    @abstractmethod
    def outer_sums(self, left: Tensor, right: Tensor) -> Tensor:
        """Sum the outer products of (rows, m) and (rows, n) over each expert's rows, which gives (experts, m, n)."""


class Grouped(ExpertRows):
    """The layout without padding. `order` lists the copies by expert, and `ends` has where each expert's rows end."""

    def __init__(self, order: Tensor, ends: Tensor, shape: torch.Size) -> None:
        super().__init__(order, order.argsort().view(shape))
        self.ends = ends.int()

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.grouped_mm(x, weight, offs=self.ends)

    def outer_sums(self, left: Tensor, right: Tensor) -> Tensor:
        # Blackwell's kernel has been seen to leave garbage for an expert with no rows.
        is_idle = self.ends.diff(prepend=self.ends.new_zeros(1)) == 0
        return functional.grouped_mm(left.T, right, offs=self.ends).masked_fill_(is_idle[:, None, None], 0)


def bucket_sizes(counts: np.ndarray) -> list[int]:
    """Divide falling counts into at most `BUCKETS` runs, so that padding each run to its first count takes few rows.

    Returns the length of each run. Counts within about 4% of each other stay together, which keeps the search short.
    """
    levels = np.floor(16 * np.log2(counts))  # Sixteen levels to a doubling are about 4% apart.
    starts = np.flatnonzero(np.diff(levels, prepend=np.inf))
    edges = np.r_[starts, len(counts)]  # A run may begin or end only at an edge.
    lengths = edges - starts[:, None]
    # `rows[i, j]` is the number of rows in one run from edge i up to edge j.
    rows = np.where(lengths > 0, lengths * counts[starts, None], np.inf)

    # Each round allows one more run. `fewest[j]` is the fewest rows with which the runs so far reach edge j.
    fewest = rows[0]
    best_starts = []
    for _ in range(min(BUCKETS, len(starts)) - 1):
        with_another_run = fewest[:-1, None] + rows
        best_starts.append(with_another_run.argmin(0))
        fewest = with_another_run.min(0)

    # Walk back from the last edge, through the start of each run.
    run_ends = [len(starts)]
    for choices in reversed(best_starts):
        run_ends.append(choices[run_ends[-1]])
    return np.diff(edges[[0, *reversed(run_ends)]]).tolist()


@dataclass(frozen=True)
class _Bucket:
    """Some experts that are padded to the same number of rows, and so share one batched product."""

    experts: Tensor  # The experts' numbers.
    rows: slice

    def of(self, x: Tensor) -> Tensor:
        """View the bucket's part of (all rows, width) as (the bucket's experts, rows of each, width)."""
        return x[self.rows].unflatten(0, (len(self.experts), -1))


class Padded(ExpertRows):
    """The layout in buckets. An expert with no copy is in no bucket, so its matrices are never read."""

    def __init__(self, order: Tensor, sorted_experts: Tensor, counts: np.ndarray, shape: torch.Size) -> None:
        self.expert_count = len(counts)
        self.buckets = []
        busiest_first = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        sizes = bucket_sizes(counts[busiest_first])
        first_rows = np.zeros_like(counts)
        row_count = 0
        on_device = to_device(busiest_first, order.device).split(sizes)
        on_host = np.split(busiest_first, np.cumsum(sizes)[:-1])
        for experts, experts_on_device in zip(on_host, on_device, strict=True):
            rows_of_each = int(counts[experts[0]])
            first_rows[experts] = row_count + rows_of_each * np.arange(len(experts))
            end = row_count + rows_of_each * len(experts)
            self.buckets.append(_Bucket(experts_on_device, slice(row_count, end)))
            row_count = end

        # All of an expert's copies move by the same distance from where the grouped layout has them.
        grouped_first_rows = np.cumsum(counts) - counts
        distances = to_device(first_rows - grouped_first_rows, order.device)
        sorted_rows = torch.arange(len(order), device=order.device) + distances.index_select(0, sorted_experts)
        copies = order.new_zeros(row_count).index_copy_(0, sorted_rows, order)
        rows = torch.empty_like(order).index_copy_(0, order, sorted_rows).view(shape)
        super().__init__(copies, rows)

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        result = x.new_empty(len(x), weight.shape[2])
        for bucket in self.buckets:
            torch.bmm(bucket.of(x), _some_experts(weight, bucket.experts), out=bucket.of(result))
        return result

    def outer_sums(self, left: Tensor, right: Tensor) -> Tensor:
        result = left.new_zeros(self.expert_count, left.shape[1], right.shape[1])
        for bucket in self.buckets:
            result.index_copy_(0, bucket.experts, torch.bmm(bucket.of(left).mT, bucket.of(right)))
        return result


def _some_experts(weight: Tensor, experts: Tensor) -> Tensor:
    """Copy some experts' matrices in the order that they have in memory, since a copy that transposes is slow."""
    return weight.index_select(0, experts) if weight.stride(2) == 1 else weight.mT.index_select(0, experts).mT


def lay_out(x: Tensor, chosen: Tensor, experts: int, counts: Sequence[int] | None = None) -> ExpertRows:
    """Lay out the tokens' copies in the way that suits the device of `x`. `chosen` is (tokens, chosen).

    A caller that knows how many copies each expert gets can pass those `counts`, which saves the host its wait.
    """
    sorted_experts, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(sorted_experts, torch.arange(experts, device=x.device), right=True)
    if not needs_padding(x):
        return Grouped(order, ends, chosen.shape)
    on_host = np.diff(ends.tolist(), prepend=0) if counts is None else np.array(counts)
    return Padded(order, sorted_experts, on_host, chosen.shape)


def _weight_gradient(layout: ExpertRows, x: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
    """Return the weight's gradient, laid out in memory as the weight is, so that nothing has to transpose it later."""
    return layout.outer_sums(x, grad) if weight.stride(2) == 1 else layout.outer_sums(grad, x).mT


class _ToExperts(torch.autograd.Function):
    """This function copies the tokens, and applies the first matrices.

    Its backward gathers each token's copies, where the backward of `index_select` would add them atomically.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layout: ExpertRows) -> Tensor:
        copies = x.index_select(0, layout.tokens)
        ctx.layout = layout
        ctx.save_for_backward(copies if ctx.needs_input_grad[1] else None, weight)
        return layout.product(copies, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        copies, weight = ctx.saved_tensors
        grad = grad.contiguous()
        weight_grad = _weight_gradient(ctx.layout, copies, grad, weight) if ctx.needs_input_grad[1] else None
        return ctx.layout.sum_by_token(ctx.layout.product(grad, weight.mT)), weight_grad, None


class _FromExperts(torch.autograd.Function):
    """This function applies the last matrices, and adds up each token's copies. Both are linear, and can be skipped."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layout: ExpertRows, values_needed: bool) -> Tensor:
        ctx.layout = layout
        ctx.save_for_backward(x, weight)
        if not values_needed:
            return no_values(x, len(layout.rows), weight.shape[2])
        return layout.sum_by_token(layout.product(x, weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad = grad.index_select(0, ctx.layout.tokens)
        weight_grad = _weight_gradient(ctx.layout, x, grad, weight) if ctx.needs_input_grad[1] else None
        return ctx.layout.product(grad, weight.mT), weight_grad, None, None


def has_usual_form(experts: Any) -> bool:
    """Return whether a module holds fused, gated experts as transformers' interface for experts describes them."""
    is_described = hasattr(experts, "is_transposed") and hasattr(experts, "_apply_gate")
    return is_described and getattr(experts, "has_gate", True) and not getattr(experts, "has_post_expert_norm", False)


def through_experts(
    experts: Any,
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    values_needed: bool = True,
    counts: Sequence[int] | None = None,
) -> Tensor:
    """Take (tokens, hidden size) through the experts. `chosen` and the router's `weights` are (tokens, chosen).

    The router's weights scale what goes into the last matrices, so that backward needs nothing from after them. They
    are zero for padding, which therefore adds nothing to any gradient.
    """
    first = experts.gate_up_proj
    last = experts.down_proj
    if not experts.is_transposed:
        first = first.mT
        last = last.mT
    layout = lay_out(x, chosen, len(first), counts)
    weights = weights.to(x.dtype)
    projected = _ToExperts.apply(x, first, layout)  # (rows, 2 x the experts' width)
    if experts.has_bias:
        projected = projected + functional.embedding(chosen.flatten()[layout.copies], experts.gate_up_proj_bias)
    gated = experts._apply_gate(projected) * layout.spread(weights)[:, None]
    output = _FromExperts.apply(gated, last, layout, values_needed)
    if experts.has_bias:
        # The router's weights, spread out to (tokens, experts), mix the experts' biases.
        output = output + weights.new_zeros(len(x), len(first)).scatter(1, chosen, weights) @ experts.down_proj_bias
    return output


@torch.compiler.disable
def _stock_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return through_experts(experts, hidden_states, top_k_index, top_k_weights)


def route_stock_experts(model: Any) -> None:
    """Make the stock modules' own forward go through this module, where all of a model's experts suit it."""
    fused = [module for module in model.modules() if hasattr(module, "is_transposed")]
    if not fused or not all(map(has_usual_form, fused)):
        return
    from transformers.integrations.moe import ExpertsInterface  # Only transformers 5 has fused experts.

    ExpertsInterface.register(_IMPLEMENTATION, _stock_forward)
    for experts in fused:
        experts.config._experts_implementation = _IMPLEMENTATION
