"""FSDP requires every rank to get a gradient for every parameter. These helpers make stock modules keep that rule."""

import torch
from torch import Tensor, nn


def with_a_token(x: Tensor) -> Tensor:
    """Return `x`, or one token of zeros if `x` has no token. The caller drops that token's result.

    Stock code cannot reshape an empty tensor.
    """
    return x if len(x) else torch.cat([x, x.new_zeros(1, *x.shape[1:])])


def idle_gradients(layer: nn.Module, output: Tensor) -> Tensor:
    """Return `output` plus a zero that depends on every expert, so that an expert with no token gets a zero gradient.

    Only transformers 4 needs this, since it has a module for each expert.
    """
    if not torch.is_grad_enabled():
        return output
    parameters: list[nn.Parameter] = []
    for name, module in layer.named_modules():
        if name.endswith("experts") and isinstance(module, nn.ModuleList):
            parameters.extend(module.parameters())
    if not parameters:
        return output
    return output + torch.stack([parameter[:0].sum() for parameter in parameters]).sum()
