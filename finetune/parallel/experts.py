"""Expert parallelism: each rank keeps some of a layer's experts, and tokens travel to theirs and back.

The ranks first tell each other how many tokens each expert gets, so none is ever dropped or padded.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from finetune.model.layers.wrapping import with_a_token
from finetune.model.packed import PackedLayer
from finetune.parallel.split_weights import SplitWeights
from finetune.parallel.tensor import add_up

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]  # tokens, the experts that each chose, and their weights


def _swapped(x: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    result = x.new_empty(sum(received), *x.shape[1:])
    dist.all_to_all_single(result, x.contiguous(), received, sent, group=group)
    return result


class _Swap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        return _swapped(x, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _swapped(grad, *ctx.way_back), None, None, None


def _at_home(experts: Experts, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    return experts(with_a_token(x), with_a_token(chosen), with_a_token(weights))[: len(x)]


def _shares(leaving: Tensor, arriving: Tensor, copies: int) -> tuple[list[int], list[int]]:
    """How many go to each rank, and come from each. The host waits for the device here, once a layer."""
    sent, received = torch.stack([leaving.sum(1), arriving.sum(1)]).tolist()
    assert sum(sent) == copies, "a token chose an expert that no rank has"
    return sent, received


def _dispatched(experts: Experts, group: Any, each: int, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Every rank has `each` experts."""
    ranks, (in_turn, order) = group.size(), chosen.flatten().sort(stable=True)  # a token's copies, expert by expert
    counts = torch.searchsorted(in_turn, torch.arange(ranks * each + 1, device=x.device)).diff().view(ranks, each)
    arriving = _swapped(counts, [1] * ranks, [1] * ranks, group)
    sent, received = _shares(counts, arriving, len(order))
    copies = _Swap.apply(x.index_select(0, order // chosen.shape[1]), sent, received, group)
    own = (
        torch.arange(each, device=x.device).repeat(ranks).repeat_interleave(arriving.flatten(), output_size=len(copies))
    )
    results = _Swap.apply(
        _at_home(experts, copies, own[:, None], copies.new_ones(len(copies), 1)), received, sent, group
    )
    by_token = results.index_select(0, order.argsort()).unflatten(0, chosen.shape)
    return (by_token * weights[:, :, None].to(x.dtype)).sum(1)


def _shared_out(experts: Experts, group: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """The ranks of a tensor group hold the same tokens, so each takes some of them to the experts."""
    start, stop = (len(x) * place // group.size() for place in (group.rank(), group.rank() + 1))
    own = experts(x[start:stop], chosen[start:stop], weights[start:stop])
    return add_up(group, torch.nn.functional.pad(own, (0, 0, start, len(x) - stop)))


def spread_experts(layer: Any, packed: PackedLayer, weights: SplitWeights | None, tensor_group: Any) -> None:
    """For the layer's fused experts, if it has any. Without `weights`, every rank keeps them all."""
    outer: Any = next((module for name, module in layer.named_modules() if name.endswith("experts")), None)
    if outer is None or isinstance(outer, torch.nn.ModuleList):
        return
    experts, forward = outer.get_base_layer() if hasattr(outer, "get_base_layer") else outer, outer.forward
    if weights:
        place, each = weights.group.rank(), experts.num_experts // weights.group.size()
        packed.keep_part(experts, weights.group.size())
        for name, _ in list(experts.named_parameters(recurse=False)):
            weights.split(experts, name, 0)
        experts.num_experts, experts.own = each, slice(place * each, (place + 1) * each)
    forward = partial(_dispatched, forward, weights.group, each) if weights else partial(_at_home, forward)
    outer.forward, outer.is_spread = partial(_shared_out, forward, tensor_group) if tensor_group else forward, True
