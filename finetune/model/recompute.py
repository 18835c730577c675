"""Token-wise work that keeps only its inputs, and is done again in backward, a tile of tokens at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Linear = Callable[[nn.Linear, Tensor], Tensor]


def evaluate(module: nn.Linear, x: Tensor) -> Tensor:
    return module(x)


class _GradientOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x.new_zeros(()).expand(len(x), len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x, grad.sum(0) if ctx.needs_input_grad[2] else None


def _differentiate_only(module: nn.Linear, x: Tensor) -> Tensor:
    return _GradientOnly.apply(x, module.weight, module.bias)


@dataclass(frozen=True)
class Stage:
    """`function(last_linear, *inputs, *constants)` maps rows to rows.

    It applies through `last_linear` each matrix whose result goes to the output by linear steps only. Backward needs no
    value from such a product, so the second run skips it.
    """

    function: Callable[..., tuple[Tensor, ...]]
    modules: Sequence[nn.Module]
    tile: int
    constants: tuple[Tensor, ...] = ()

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for module in self.modules for parameter in module.parameters()]

    def _tiles(self, rows: int) -> list[slice]:
        count = max(1, -(-rows // self.tile))
        return [slice(rows * i // count, rows * (i + 1) // count) for i in range(count)]

    def whole(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.function(evaluate, *inputs, *self.constants)

    def tiled(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Without a graph."""
        if len(inputs[0]) <= self.tile:
            return self.whole(*inputs)
        outputs: list[Tensor] = []
        for tile in self._tiles(len(inputs[0])):
            parts = self.function(evaluate, *(x[tile] for x in (*inputs, *self.constants)))
            outputs = outputs or [part.new_empty(len(inputs[0]), *part.shape[1:]) for part in parts]
            for output, part in zip(outputs, parts, strict=True):
                output[tile] = part
        return tuple(outputs)

    def gradients(self, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
        """For the inputs, then the parameters. The parameters' are summed over tiles in fp32."""
        parameters = self.parameters()
        input_grads = [x.new_empty(x.shape) for x in inputs]
        sums: list[Tensor] = []
        for tile in self._tiles(len(inputs[0])):
            leaves = [x[tile].detach().requires_grad_() for x in inputs]
            with torch.enable_grad():
                outputs = self.function(_differentiate_only, *leaves, *(x[tile] for x in self.constants))
            found = torch.autograd.grad(outputs, [*leaves, *parameters], [grad[tile] for grad in grads])
            for whole, part in zip(input_grads, found, strict=False):
                whole[tile] = part
            if sums:
                for total, part in zip(sums, found[len(inputs) :], strict=True):
                    total.add_(part)
            else:
                sums = [part.float() for part in found[len(inputs) :]]
            del outputs, found
        return input_grads + [total.to(p.dtype) for total, p in zip(sums, parameters, strict=True)]

    def recomputed(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return _Recomputed.apply(self, len(inputs), *inputs, *self.parameters())


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stage: Stage, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.stage = stage
        ctx.save_for_backward(*tensors[:count])
        return stage.tiled(*tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.stage.gradients(ctx.saved_tensors, grads)
