"""In tensor parallelism, the ranks of a group hold the same tokens, and each has a part of the heads and of the MLP.

Each rank takes the loss of different targets, and so has only a part of every gradient. Attention and the MLP each end
in a sum over the ranks, and on the way back that sum adds up the ranks' gradients too. Every weight that is not split,
such as a norm over each head, then has a partial gradient on each rank. FSDP adds those up as it does for different
tokens, so no such weight needs special care.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from finetune.engine.parallel.split_weights import SplitWeights
from finetune.models.adapter import PEFT_NAME, Adapter
from finetune.support.errors import UserError

# A linear map's weight is (outputs, inputs).
_OUTPUT_AXIS = 0
_INPUT_AXIS = 1


class _AddUp(torch.autograd.Function):
    """This function sums a tensor over the ranks of a group, and its backward sums the gradient."""

    @staticmethod
    def _sum(x: Tensor, group: dist.ProcessGroup) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        if total.numel():
            dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup, values_needed: bool) -> Tensor:
        ctx.group = group
        return _AddUp._sum(x, group) if values_needed else x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AddUp._sum(grad, ctx.group), None, None


def add_up(group: dist.ProcessGroup, x: Tensor, values_needed: bool = True) -> Tensor:
    """Return the sum of `x` over the ranks of `group`.

    A recomputation that needs only the graph sets `values_needed` to False. Then only backward makes a sum.
    """
    return _AddUp.apply(x, group, values_needed)


def _then_add_up(forward: Callable[..., Tensor], group: dist.ProcessGroup, x: Tensor) -> Tensor:
    return add_up(group, forward(x))


def _split_by_outputs(module: Any, base: torch.nn.Linear, has_lora: bool, weights: SplitWeights) -> None:
    """Let each rank compute some of a linear map's outputs, from all of its inputs."""
    weights.split(base, "weight", _OUTPUT_AXIS)
    if has_lora:
        weights.split(module.lora_B[PEFT_NAME], "weight", _OUTPUT_AXIS)
    if base.bias is not None:
        weights.split(base, "bias", _OUTPUT_AXIS)


def _split_by_inputs(module: Any, base: torch.nn.Linear, has_lora: bool, weights: SplitWeights) -> None:
    """Let each rank take some of a linear map's inputs, and add up the outputs of all ranks."""
    weights.split(base, "weight", _INPUT_AXIS)
    if has_lora:
        weights.split(module.lora_A[PEFT_NAME], "weight", _INPUT_AXIS)
    if base.bias is not None:
        weights.divide(base, "bias")
    module.forward = partial(_then_add_up, module.forward, weights.group)
    module.add_up = partial(add_up, weights.group)  # `last_linear` bypasses the module's forward, and calls this.


def split_layer(layer: Any, plan: dict[str, str], weights: SplitWeights) -> None:
    """Split a layer's linear maps, apart from those of experts, and record them in `weights`.

    `plan` comes from transformers. It says whether a map is split by its outputs ("colwise") or its inputs ("rowwise").
    """
    styles = {re.sub(r"^layers\.\*\.", "", pattern): style for pattern, style in plan.items()}
    for name, module in list(layer.named_modules()):
        style = styles.get(name)
        if style not in ("colwise", "rowwise") or "experts" in name:
            continue
        has_lora = Adapter.wraps(module)
        base = module.base_layer if has_lora else module
        if type(base) is not torch.nn.Linear:
            raise UserError(f"Tensor parallelism cannot split {name} while it trains whole. Give it a LoRA instead.")
        if style == "colwise":
            _split_by_outputs(module, base, has_lora, weights)
        else:
            _split_by_inputs(module, base, has_lora, weights)
