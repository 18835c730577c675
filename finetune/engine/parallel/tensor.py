"""Tensor parallelism: the ranks of a group hold the same tokens, and each has a part of the heads and of the MLP.

Each rank takes the loss of other targets, and so has only a part of every gradient. The sum that ends a block adds up
its gradient too, on the way back. Every weight that is not split, such as a norm over each head, then has a partial
gradient on each rank, which FSDP adds up as it does for different tokens. So none of them needs special care.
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


class _AddUp(torch.autograd.Function):
    @staticmethod
    def _sum(x: Tensor, group: Any) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        if total.numel():
            dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, values_needed: bool) -> Tensor:
        ctx.group = group
        return _AddUp._sum(x, group) if values_needed else x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AddUp._sum(grad, ctx.group), None, None


def add_up(group: Any, x: Tensor, values_needed: bool = True) -> Tensor:
    return _AddUp.apply(x, group, values_needed)


def _then_add_up(forward: Callable[..., Tensor], group: Any, x: Tensor) -> Tensor:
    return add_up(group, forward(x))


def split_layer(layer: Any, plan: dict[str, str], weights: SplitWeights) -> None:
    """`plan` is transformers' own. A map is split by its outputs ("colwise"), or by its inputs ("rowwise")."""
    styles = {re.sub(r"^layers\.\*\.", "", pattern): style for pattern, style in plan.items()}
    for name, module in list(layer.named_modules()):
        if (style := styles.get(name)) not in ("colwise", "rowwise") or "experts" in name:
            continue
        has_lora = Adapter.wraps(module)
        base = module.base_layer if has_lora else module
        if type(base) is not torch.nn.Linear:
            raise UserError(f"Tensor parallelism cannot split {name} while it trains whole. Give it a LoRA instead.")
        axis = int(style == "rowwise")
        weights.split(base, "weight", axis)
        if has_lora:
            weights.split((module.lora_A if axis else module.lora_B)[PEFT_NAME], "weight", axis)
        if base.bias is not None:
            weights.divide(base, "bias") if axis else weights.split(base, "bias", 0)
        if axis:
            module.forward = partial(_then_add_up, module.forward, weights.group)
            module.add_up = partial(add_up, weights.group)  # for `last_linear`
