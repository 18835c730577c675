"""Two things that stock modules need, so that every rank gets a gradient for every parameter, as FSDP requires."""

import torch
from torch import Tensor, nn


def with_a_token(x: Tensor) -> Tensor:
    """Stock code cannot reshape an empty tensor. So a rank with no token runs one of zeros, and drops the result."""
    return x if len(x) else torch.cat([x, x.new_zeros(1, *x.shape[1:])])


def idle_gradients(layer: nn.Module, output: Tensor) -> Tensor:
    """Give a gradient of zeros to an expert that gets no token. Only transformers 4 has a module for each expert."""
    if not torch.is_grad_enabled():
        return output
    experts = (module for name, module in layer.named_modules() if name.endswith("experts"))
    separate = [p for module in experts if isinstance(module, nn.ModuleList) for p in module.parameters()]
    return output + torch.stack([p[:0].sum() for p in separate]).sum() if separate else output
