"""In expert parallelism, each rank keeps some of a layer's experts, and tokens travel to their experts and back.

A token has one copy for each expert that it chose. The ranks first tell each other how many copies each expert gets, so
no copy is ever dropped, and nothing is padded.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from finetune.engine.layers.experts import has_usual_form, through_experts
from finetune.engine.layers.wrapping import with_a_token
from finetune.engine.parallel.split_weights import SplitWeights
from finetune.engine.parallel.tensor import add_up
from finetune.engine.parallel.ulysses import swapped
from finetune.models.lora import adapted_experts
from finetune.models.quantized.packed import PackedLayer

# This is the forward of a layer's experts. It takes the tokens as (tokens, hidden), the experts that each token chose
# as (tokens, choices), and the weights of those choices in the same shape. It returns (tokens, hidden).
Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


class _Swap(torch.autograd.Function):
    """This is `swapped` with a backward, which sends the gradients the opposite way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = (received, sent, group)
        return swapped(x, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return swapped(grad, *ctx.way_back), None, None, None


def _run_even_if_empty(experts: Experts, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Run the experts on this rank. Stock code cannot take an empty tensor, so a stand-in token may go through."""
    return experts(with_a_token(x), with_a_token(chosen), with_a_token(weights))[: len(x)]


def _on_host(leaving: Tensor, arriving: Tensor, copies: int) -> np.ndarray:
    """Return both tables of counts, as (2, ranks, experts of a rank). The host waits for the device here."""
    counts = np.array(torch.stack([leaving, arriving]).tolist())
    assert counts[0].sum() == copies, "a token chose an expert that no rank has"
    return counts


def _run_local_experts(module: Any, copies: Tensor, chosen: Tensor, counts: list[int]) -> Tensor:
    """Take each copy through the one expert that `chosen` names. `counts` has the number of copies for each expert."""
    weights = copies.new_ones(len(copies), 1)  # The real weights are applied on the rank that the token came from.
    experts = adapted_experts(module)
    if len(copies) and has_usual_form(experts):
        return through_experts(experts, copies, chosen[:, None], weights, counts=counts)
    stock_forward = partial(type(experts).forward, experts)
    return _run_even_if_empty(stock_forward, copies, chosen[:, None], weights)


def _run_across_ranks(
    module: Any, group: dist.ProcessGroup, experts_per_rank: int, x: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """Send each token's copies to their experts, and return the weighted sum of the results.

    `module` has this rank's experts. The tensors are those of `Experts`.
    """
    ranks = group.size()
    choices = chosen.shape[1]

    # Sort the copies by their expert, and tell each rank how many copies each of its experts will get.
    sorted_experts, order = chosen.flatten().sort(stable=True)
    bounds = torch.searchsorted(sorted_experts, torch.arange(ranks * experts_per_rank + 1, device=x.device))
    leaving = bounds.diff().view(ranks, experts_per_rank)
    arriving = swapped(leaving, [1] * ranks, [1] * ranks, group)
    counts = _on_host(leaving, arriving, len(order))
    sent, received = counts.sum(2).tolist()
    copies_per_expert = counts[1].sum(0).tolist()

    # The copies arrive rank by rank, and those of one rank expert by expert.
    copies = _Swap.apply(x.index_select(0, order // choices), sent, received, group)
    expert_numbers = torch.arange(experts_per_rank, device=x.device).repeat(ranks)
    expert_of_copy = expert_numbers.repeat_interleave(arriving.flatten(), output_size=len(copies))
    results = _Swap.apply(_run_local_experts(module, copies, expert_of_copy, copies_per_expert), received, sent, group)

    by_token = results.index_select(0, order.argsort()).unflatten(0, chosen.shape)  # (tokens, choices, hidden)
    return (by_token * weights[:, :, None].to(x.dtype)).sum(1)


def _run_share_of_tokens(
    experts: Experts, group: dist.ProcessGroup, x: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """Take this rank's share of the tokens to the experts, and return the results of all shares.

    The ranks of a tensor group hold the same tokens, so they would otherwise repeat each other's work.
    """
    start = len(x) * group.rank() // group.size()
    stop = len(x) * (group.rank() + 1) // group.size()
    share = experts(x[start:stop], chosen[start:stop], weights[start:stop])
    return add_up(group, torch.nn.functional.pad(share, (0, 0, start, len(x) - stop)))


def _keep_local_experts(experts: Any, packed: PackedLayer, weights: SplitWeights) -> int:
    """Split the weights of fused experts along their first axis, and return how many experts each rank keeps."""
    rank = weights.group.rank()
    ranks = weights.group.size()
    experts_per_rank: int = experts.num_experts // ranks
    packed.keep_part(experts, ranks)
    for name, _ in list(experts.named_parameters(recurse=False)):
        weights.split(experts, name, 0)
    experts.num_experts = experts_per_rank
    # A LoRA on the experts reads this slice, to find its part.
    experts.own = slice(rank * experts_per_rank, (rank + 1) * experts_per_rank)
    return experts_per_rank


def spread_experts(
    layer: Any, packed: PackedLayer, weights: SplitWeights | None, tensor_group: dist.ProcessGroup | None
) -> None:
    """Spread the work of a layer's fused experts over ranks. A layer that has none is left as it is.

    Args:
        layer: The transformers module of the layer.
        packed: The layer's quantized weights.
        weights: Takes the experts' weights as they are split. With None, every rank keeps all the experts.
        tensor_group: The ranks that hold the same tokens as this one, under tensor parallelism.
    """
    # The module may be PEFT's wrapper around the experts.
    module: Any = next((child for name, child in layer.named_modules() if name.endswith("experts")), None)
    if module is None or isinstance(module, torch.nn.ModuleList):
        return
    experts = module.get_base_layer() if hasattr(module, "get_base_layer") else module
    if weights:
        experts_per_rank = _keep_local_experts(experts, packed, weights)
        forward = partial(_run_across_ranks, module, weights.group, experts_per_rank)
    else:
        forward = partial(_run_even_if_empty, module.forward)
    if tensor_group:
        forward = partial(_run_share_of_tokens, forward, tensor_group)
    module.forward = forward
    module.is_spread = True
