"""Expert parallelism: each rank keeps some of a layer's experts, and tokens travel to theirs and back.

The ranks first tell each other how many tokens each expert gets, so none is ever dropped or padded.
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
from finetune.models.lora import adapted_experts
from finetune.models.quantized.packed import PackedLayer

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


def _on_host(leaving: Tensor, arriving: Tensor, copies: int) -> np.ndarray:
    """Return both tables of counts, as (2, ranks, experts of a rank). The host waits for the device here."""
    counts = np.array(torch.stack([leaving, arriving]).tolist())
    assert counts[0].sum() == copies, "a token chose an expert that no rank has"
    return counts


def _own_experts(module: Any, copies: Tensor, chosen: Tensor, counts: list[int]) -> Tensor:
    """Take each copy through the one expert that `chosen` names. `counts` has the copies of each expert."""
    weights = copies.new_ones(len(copies), 1)
    experts = adapted_experts(module)
    if len(copies) and has_usual_form(experts):
        return through_experts(experts, copies, chosen[:, None], weights, counts=counts)
    return _at_home(partial(type(experts).forward, experts), copies, chosen[:, None], weights)


def _dispatched(module: Any, group: Any, each: int, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Every rank has `each` experts, and this rank's are in `module`."""
    ranks = group.size()
    sorted_experts, order = chosen.flatten().sort(stable=True)  # The tokens' copies, expert by expert.
    bounds = torch.searchsorted(sorted_experts, torch.arange(ranks * each + 1, device=x.device))
    leaving = bounds.diff().view(ranks, each)
    arriving = _swapped(leaving, [1] * ranks, [1] * ranks, group)
    counts = _on_host(leaving, arriving, len(order))
    sent, received = counts.sum(2).tolist()
    copies = _Swap.apply(x.index_select(0, order // chosen.shape[1]), sent, received, group)
    numbers = torch.arange(each, device=x.device).repeat(ranks)
    own = numbers.repeat_interleave(arriving.flatten(), output_size=len(copies))
    results = _Swap.apply(_own_experts(module, copies, own, counts[1].sum(0).tolist()), received, sent, group)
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
    forward = partial(_dispatched, outer, weights.group, each) if weights else partial(_at_home, forward)
    outer.forward, outer.is_spread = partial(_shared_out, forward, tensor_group) if tensor_group else forward, True
