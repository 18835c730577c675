"""Token-wise work that keeps only its inputs, and is done again in backward, a tile of tokens at a time."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from finetune.models.adapter import PEFT_NAME, Adapter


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
    if Adapter.wraps(module):  # PEFT's, of which `model/lora.py` admits only the plain kind
        narrow = module.lora_A[PEFT_NAME](x) * module.scaling[PEFT_NAME]
        result = last_linear(module.base_layer, x, False) + last_linear(module.lora_B[PEFT_NAME], narrow, False)
    else:
        result = _GradientOnly.apply(x, module.weight, module.bias) if type(module) is nn.Linear else module(x)
    return module.add_up(result, False) if "add_up" in vars(module) else result  # over a tensor group


@dataclass(frozen=True)
class TokenWise:
    """`function(values_needed, *inputs, *constants)` treats each token by itself. Tokens are each tensor's first axis.

    `values_needed` is false when the stage is run again for its gradients, so that it can skip work with `last_linear`.
    """

    function: Callable[..., tuple[Tensor, ...]]
    parameters: Sequence[Tensor]  # those that train. One that it does not use gets no gradient
    tile: int
    constants: tuple[Tensor, ...] = ()  # few take a gradient: per-layer inputs, and another layer's keys
    most_tokens: int = 0  # on any rank, where all need as many tiles

    def _tiles(self, tokens: int) -> list[slice]:
        count = max(1, -(-max(tokens, self.most_tokens) // self.tile))
        return [slice(tokens * i // count, tokens * (i + 1) // count) for i in range(count)]

    def whole(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Run on all tokens at once, with autograd keeping what it likes."""
        return self.function(True, *inputs, *self.constants)

    def tiled(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Run a tile at a time. The caller has turned gradients off."""
        tokens = len(inputs[0])
        outputs: list[Tensor] = []
        for tile in (tiles := self._tiles(tokens)):
            parts = self.function(True, *(x[tile].detach() for x in (*inputs, *self.constants)))
            if len(tiles) == 1:
                return parts
            outputs = outputs or [part.new_empty(tokens, *part.shape[1:]) for part in parts]
            for output, part in zip(outputs, parts, strict=True):
                output[tile] = part
        return tuple(outputs)

    @property
    def sources(self) -> list[Tensor]:
        """All that takes a gradient beside the inputs."""
        return [*(x for x in self.constants if x.requires_grad), *self.parameters]

    def _tile_gradients(self, inputs: Sequence[Tensor], grads: Sequence[Tensor], tile: slice) -> list[Any]:
        leaves = [x[tile].detach().requires_grad_() for x in inputs]
        constants = [x[tile].detach().requires_grad_(x.requires_grad) for x in self.constants]
        with torch.enable_grad():
            outputs = self.function(False, *leaves, *constants)
        sources = [*leaves, *(x for x in constants if x.requires_grad), *self.parameters]
        graded = [(output, grad[tile]) for output, grad in zip(outputs, grads, strict=True) if output.requires_grad]
        if not graded:
            return [None] * len(sources)
        return list(torch.autograd.grad([x for x, _ in graded], sources, [x for _, x in graded], allow_unused=True))

    def gradients(self, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Any]:
        """Return the gradients of the inputs, then of the sources. The parameters' are summed over tiles in fp32."""
        tiles, every = self._tiles(len(inputs[0])), [*inputs, *self.sources]
        if len(tiles) == 1:
            return self._tile_gradients(inputs, grads, tiles[0])
        by_token, totals = len(every) - len(self.parameters), dict[int, Tensor]()
        for tile in tiles:
            found = self._tile_gradients(inputs, grads, tile)
            for number, part in enumerate(found):
                if part is not None and number < by_token:
                    totals[number] = totals[number] if number in totals else part.new_empty(every[number].shape)
                    totals[number][tile] = part
                elif part is not None:
                    totals[number] = totals[number].add_(part) if number in totals else part.float()
            del found, part
        return [totals[number].to(x.dtype) if number in totals else None for number, x in enumerate(every)]

    def recomputed(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Run a tile at a time, keeping only the inputs for backward."""
        return _Recomputed.apply(self, len(inputs), *inputs, *self.sources)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stage: TokenWise, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.stage = stage
        ctx.save_for_backward(*tensors[:count])
        return stage.tiled(*tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.stage.gradients(ctx.saved_tensors, grads)
