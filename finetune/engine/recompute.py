"""Token-wise work can keep only its inputs, and be done again in backward, one tile of tokens at a time.

`TokenWise` runs such work, and `MemoryPlan` says which layers run that way and how large a tile is.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from finetune.models.adapter import PEFT_NAME, Adapter


@dataclass(frozen=True)
class MemoryPlan:
    """The choices that decide how much memory a step takes."""

    levels: tuple[str, ...]  # Each layer's memory level. `layers/driver.py` describes the levels.
    tile: int  # How many tokens go through token-wise work at once.
    loss_tile: int  # How many predictions have their logits at once.
    chunk_tokens: int | None = None  # The most tokens in flight on a sequence group, if rows are divided into chunks.
    keeps_trees: bool = False  # True if a tree that is larger than a micro-batch may run in chunks.
    stores_on_host: int = 0  # How many layers, from the first, keep their stored keys and values in host memory.

    def __str__(self) -> str:
        counts = Counter(self.levels)
        if len(counts) == 1:
            return self.levels[0]
        return " + ".join(f"{count} layers {level}" for level, count in counts.items())


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def no_values(like: Tensor, *shape: int) -> Tensor:
    """Return a stand-in for a result that nothing reads. It takes no memory."""
    return like.new_zeros(()).expand(shape)


class _GradientOnly(torch.autograd.Function):
    """A linear layer whose forward product is skipped."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return no_values(x, x.shape[0], weight.shape[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x_needs_grad, weight_needs_grad, bias_needs_grad = ctx.needs_input_grad
        x_grad = grad @ weight if x_needs_grad else None
        weight_grad = grad.T @ x if weight_needs_grad else None
        bias_grad = grad.sum(0) if bias_needs_grad else None
        return x_grad, weight_grad, bias_grad


def last_linear(module: Any, x: Tensor, values_needed: bool) -> Tensor:
    """Apply a linear module whose result reaches the output of a `TokenWise` by linear steps only.

    Backward needs no value from such a module. So unless `values_needed`, its product is skipped.
    """
    if values_needed or has_hooks(module):
        return module(x)
    if Adapter.wraps(module):  # This is PEFT's LoRA layer, of which `models/lora.py` admits only the plain kind.
        narrow = module.lora_A[PEFT_NAME](module.lora_dropout[PEFT_NAME](x)) * module.scaling[PEFT_NAME]
        result = last_linear(module.base_layer, x, False) + last_linear(module.lora_B[PEFT_NAME], narrow, False)
    elif type(module) is nn.Linear:
        result = _GradientOnly.apply(x, module.weight, module.bias)
    else:
        result = module(x)
    if "add_up" in vars(module):  # The module's result is summed over a tensor group.
        return module.add_up(result, False)
    return result


@dataclass(frozen=True)
class TokenWise:
    """Work that treats each token by itself, and so can run in tiles. Tokens are the first axis of every tensor.

    Args:
        function: It is called as `function(values_needed, *inputs, *constants)`. `values_needed` is False when the work
            is run again only for its gradients, so that the function can skip products with `last_linear`.
        parameters: The parameters that train. One that the function does not use gets no gradient.
        tile: The most tokens in a tile.
        constants: Further tensors with a value for each token. Few of them take a gradient: per-layer inputs, and
            another layer's keys and values.
        most_tokens: The most tokens on any rank, where all ranks need the same number of tiles.
    """

    function: Callable[..., tuple[Tensor, ...]]
    parameters: Sequence[Tensor]
    tile: int
    constants: tuple[Tensor, ...] = ()
    most_tokens: int = 0

    def _tiles(self, tokens: int) -> list[slice]:
        """Divide the tokens into tiles of nearly equal size. There is always at least one tile."""
        count = max(1, math.ceil(max(tokens, self.most_tokens) / self.tile))
        return [slice(tokens * i // count, tokens * (i + 1) // count) for i in range(count)]

    def whole(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Run on all tokens at once, with autograd keeping what it likes."""
        return self.function(True, *inputs, *self.constants)

    def tiled(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Run a tile at a time. The caller has turned gradients off."""
        tokens = len(inputs[0])
        tiles = self._tiles(tokens)
        outputs: list[Tensor] = []
        for tile in tiles:
            parts = self.function(True, *(x[tile].detach() for x in (*inputs, *self.constants)))
            if len(tiles) == 1:
                return parts
            if not outputs:
                outputs = [part.new_empty(tokens, *part.shape[1:]) for part in parts]
            for output, part in zip(outputs, parts, strict=True):
                output[tile] = part
        return tuple(outputs)

    @property
    def sources(self) -> list[Tensor]:
        """The tensors beside the inputs that take a gradient: some of the constants, and then the parameters."""
        return [*(x for x in self.constants if x.requires_grad), *self.parameters]

    def _tile_gradients(self, inputs: Sequence[Tensor], grads: Sequence[Tensor], tile: slice) -> list[Tensor | None]:
        """Run one tile again, and return its gradients of the inputs and then of the sources."""
        leaves = [x[tile].detach().requires_grad_() for x in inputs]
        constants = [x[tile].detach().requires_grad_(x.requires_grad) for x in self.constants]
        with torch.enable_grad():
            outputs = self.function(False, *leaves, *constants)
        wanted = [*leaves, *(x for x in constants if x.requires_grad), *self.parameters]
        roots = []
        root_grads = []
        for output, grad in zip(outputs, grads, strict=True):
            if output.requires_grad:
                roots.append(output)
                root_grads.append(grad[tile])
        if not roots:
            return [None] * len(wanted)
        return list(torch.autograd.grad(roots, wanted, root_grads, allow_unused=True))

    def gradients(self, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor | None]:
        """Return the gradients of the inputs and then of the sources, given the gradients `grads` of the outputs.

        A parameter's gradient is summed over the tiles in fp32.
        """
        tiles = self._tiles(len(inputs[0]))
        if len(tiles) == 1:
            return self._tile_gradients(inputs, grads, tiles[0])
        wanted = [*inputs, *self.sources]
        first_parameter = len(wanted) - len(self.parameters)
        totals: dict[int, Tensor] = {}
        for tile in tiles:
            parts = self._tile_gradients(inputs, grads, tile)
            for number, part in enumerate(parts):
                if part is None:
                    continue
                if number < first_parameter:  # This gradient has a value for each token.
                    if number not in totals:
                        totals[number] = part.new_empty(wanted[number].shape)
                    totals[number][tile] = part
                elif number in totals:
                    totals[number].add_(part)
                else:
                    totals[number] = part.float()
            del parts, part  # Free this tile's gradients before the next tile runs.
        return [totals[number].to(x.dtype) if number in totals else None for number, x in enumerate(wanted)]

    def recomputed(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Run a tile at a time, keeping only the inputs for backward."""
        return _Recomputed.apply(self, len(inputs), *inputs, *self.sources)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: TokenWise, input_count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        """`tensors` has the inputs and then the sources. The sources are passed only so that they get gradients."""
        inputs = tensors[:input_count]
        ctx.work = work
        ctx.save_for_backward(*inputs)
        return work.tiled(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.work.gradients(ctx.saved_tensors, grads)
