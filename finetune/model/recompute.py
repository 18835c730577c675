"""Token-wise work that keeps only its inputs, and is done again in backward, a tile of tokens at a time."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from finetune.model.lora import ADAPTER


@dataclass(frozen=True)
class MemoryPlan:
    levels: tuple[str, ...]  # one per layer; `layers/driver.py` describes them
    tile: int  # tokens of token-wise work done at once
    loss_chunk: int  # targets whose logits exist at once
    chunk_tokens: int | None = None  # in flight on a sequence group, if rows are cut
    keeps_trees: bool = False  # whether a tree that is larger than a micro-batch may run in chunks
    stores_on_host: int = 0  # the first so many layers keep there what outlives a chunk

    def __str__(self) -> str:
        counts = Counter(self.levels)
        return self.levels[0] if len(counts) == 1 else " + ".join(f"{n} layers {level}" for level, n in counts.items())


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def no_values(like: Tensor, *shape: int) -> Tensor:
    """In place of a result that nothing reads. It takes no memory."""
    return like.new_zeros(()).expand(shape)


class _GradientOnly(torch.autograd.Function):
    """A linear layer whose forward product is skipped."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return no_values(x, x.shape[0], weight.shape[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return grad @ weight if for_x else None, grad.T @ x if for_weight else None, grad.sum(0) if for_bias else None


def last_linear(module: Any, x: Tensor, values_needed: bool) -> Tensor:
    """Apply a module whose result reaches a stage's output by linear steps only. Backward needs no value from it."""
    if values_needed or has_hooks(module):
        return module(x)
    if "lora_A" in module._modules:  # PEFT's, of which `model/lora.py` admits only the plain kind
        narrow = module.lora_A[ADAPTER](x) * module.scaling[ADAPTER]
        return last_linear(module.base_layer, x, False) + last_linear(module.lora_B[ADAPTER], narrow, False)
    return _GradientOnly.apply(x, module.weight, module.bias) if type(module) is nn.Linear else module(x)


@dataclass(frozen=True)
class Stage:
    """`function(values_needed, *inputs, *constants)` treats each token by itself. Tokens are each tensor's first axis.

    `values_needed` is false when the stage is run again for its gradients, so that it can skip work with `last_linear`.
    """

    function: Callable[..., tuple[Tensor, ...]]
    parameters: Sequence[nn.Parameter]  # those that train. One that it does not use gets no gradient
    tile: int
    constants: tuple[Tensor, ...] = ()

    def _tiles(self, tokens: int) -> list[slice]:
        count = max(1, -(-tokens // self.tile))
        return [slice(tokens * i // count, tokens * (i + 1) // count) for i in range(count)]

    def whole(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Run on all tokens at once, with autograd keeping what it likes."""
        return self.function(True, *inputs, *self.constants)

    def tiled(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Run a tile at a time. The caller has turned gradients off."""
        tokens = len(inputs[0])
        outputs: list[Tensor] = []
        for tile in self._tiles(tokens):
            parts = self.function(True, *(x[tile].detach() for x in (*inputs, *self.constants)))
            if tokens <= self.tile:
                return parts
            outputs = outputs or [part.new_empty(tokens, *part.shape[1:]) for part in parts]
            for output, part in zip(outputs, parts, strict=True):
                output[tile] = part
        return tuple(outputs)

    def _tile_gradients(self, inputs: Sequence[Tensor], grads: Sequence[Tensor], tile: slice) -> list[Any]:
        leaves = [x[tile].detach().requires_grad_() for x in inputs]
        with torch.enable_grad():
            outputs = self.function(False, *leaves, *(x[tile].detach() for x in self.constants))
        sources = [*leaves, *self.parameters]
        return list(torch.autograd.grad(outputs, sources, [grad[tile] for grad in grads], allow_unused=True))

    def gradients(self, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Any]:
        """Return the gradients of the inputs, then of the parameters. Those are summed over tiles in fp32."""
        tiles = self._tiles(len(inputs[0]))
        if len(tiles) == 1:
            return self._tile_gradients(inputs, grads, tiles[0])
        input_grads = [x.new_empty(x.shape) for x in inputs]
        sums: dict[int, Tensor] = {}
        for tile in tiles:
            found = self._tile_gradients(inputs, grads, tile)
            for whole, part in zip(input_grads, found, strict=False):
                whole[tile] = part
            for number, part in enumerate(found[len(inputs) :]):
                if part is not None:
                    sums[number] = sums[number].add_(part) if number in sums else part.float()
            del found, part
        return input_grads + [sums[n].to(p.dtype) if n in sums else None for n, p in enumerate(self.parameters)]

    def recomputed(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Run a tile at a time, keeping only the inputs for backward."""
        return _Recomputed.apply(self, len(inputs), *inputs, *self.parameters)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stage: Stage, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.stage = stage
        ctx.save_for_backward(*tensors[:count])
        return stage.tiled(*tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.stage.gradients(ctx.saved_tensors, grads)
