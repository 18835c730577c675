"""One layer's forward and backward at a memory level: project, mix, finish.

The first and last are token-wise, so they can be tiled, recomputed, or run on a few tokens. Attention is the costly
step and its output is small, so every level keeps that output and no level runs the kernel twice:

    none     keeps everything
    light    keeps the layer's input, queries, keys, values and attention output; repeats no communication
    lean     keeps the input and attention output; projects and exchanges queries, keys and values again
    sparse   as lean, but every second layer forgets its input, and rebuilds it from what the layer before has kept
    offload  as lean, in host memory
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from finetune.engine.attention.mixer import Mixer, Softmax
from finetune.engine.layers.split import Constants, LayerSplit
from finetune.engine.recompute import TokenWise
from finetune.models.quantized.packed import PackedLayer
from finetune.models.shards import gather_weights

Rebuild = Callable[[], Tensor]


class ChunkContext:
    """What a layer needs to know of its chunk. Not a dataclass, since FSDP would search one for tensors."""

    def __init__(self, mixer: Mixer, constants: Constants, lends: bool, most_tokens: int) -> None:
        self.mixer, self.constants, self.lends, self.most_tokens = mixer, constants, lends, most_tokens
        self.lent: Constants = ()  # the layer's keys and values, if it lends them to later ones
        self.only: tuple[Tensor, Tensor] | None = None  # in the last layer: the tokens that attend, and which predict
        self.rebuild_input: Rebuild | None = None  # offered by the layer before
        self.rebuild_output: Rebuild | None = None


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mixer: Mixer, *inputs: Tensor) -> Tensor:
        mixed, saved = mixer.forward(*inputs)
        ctx.mixer = mixer
        ctx.save_for_backward(*saved)
        return mixed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.mixer.backward(grad, ctx.saved_tensors)


class _ProjectAndMix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mixer: Mixer, projection: TokenWise, hidden: Tensor, *others: Tensor) -> Tensor:
        """`others` has the projection's sources, and then the mixer's weights."""
        mixed, saved = mixer.forward(*projection.tiled(hidden), *others[len(projection.sources) :])
        ctx.mixer, ctx.projection = mixer, projection
        ctx.save_for_backward(hidden, mixed, *mixer.essentials(saved))  # `finish` saves the first two as well
        return mixed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, mixed, *essentials = ctx.saved_tensors
        inputs = list(ctx.projection.tiled(hidden))
        count, grads = len(inputs), ctx.mixer.backward_from(grad, inputs, mixed, essentials)
        return None, None, *ctx.projection.gradients([hidden], grads[:count]), *grads[count:]


def _forgetting(hidden: Tensor, rebuild: Rebuild) -> torch.autograd.graph.saved_tensors_hooks:
    """While this is active, autograd does not save `hidden`, and calls `rebuild` when backward first needs it."""
    once, identity = cache(rebuild), id(hidden)
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: None if id(tensor) == identity else tensor.detach(),
        lambda saved: once() if saved is None else saved,
    )


class _Compiled:
    """A stage's function under torch.compile, for any number of tokens. All layers share the compiled code."""

    def __init__(self, function: Callable[..., tuple[Tensor, ...]]) -> None:
        self.eager, self.compiled = function, torch.compile(function, dynamic=False)

    def __call__(self, values_needed: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        if len(tensors[0]) < 2:  # the compiler would make a special case of it
            return self.eager(values_needed, *tensors)
        inputs = [x.contiguous() for x in tensors]  # layouts differ between kernels and passes
        for x in inputs:
            torch._dynamo.maybe_mark_dynamic(x, 0)
        return self.compiled(values_needed, *inputs)


class Layer:
    def __init__(self, split: LayerSplit, packed: PackedLayer, level: str, tile: int, compiled: bool) -> None:
        self.split, self.packed, self.level, self.tile = split, packed, level, tile
        self._project = _Compiled(split.project) if compiled else split.project
        self._finish = _Compiled(split.finish) if compiled else split.finish

    def forward(self, hidden: Tensor, context: ChunkContext) -> Tensor:
        """(tokens, hidden) -> the same, or (predicting tokens, hidden) for the last layer."""
        self.packed.before(hidden)
        rebuild, constants = context.rebuild_input if self.level == "sparse" else None, context.constants
        with _forgetting(hidden, rebuild) if rebuild else contextlib.nullcontext():
            if context.lends:  # before the rest, so that its backward comes while FSDP still holds the weights
                context.lent = self._run(self._projection("kv", constants), hidden)
            if context.only:
                mixed, (queries, predicting) = self._mix_at_targets(hidden, context, *context.only), context.only
                hidden, *rest = (x.index_select(0, queries[predicting]) for x in (hidden, *constants))
                constants = tuple(rest)
            else:
                mixed = self._mix(hidden, context)
            finish = replace(self._stage(self._finish, constants), most_tokens=context.most_tokens)
            (output,) = self._run(finish, hidden, mixed)
        if self.level == "sparse" and not rebuild and torch.is_grad_enabled():
            context.rebuild_output = partial(self._rebuild_output, finish, hidden.detach(), mixed.detach())
        self.packed.after(output)
        return output

    def _stage(self, function: Callable[..., tuple[Tensor, ...]], constants: Constants) -> TokenWise:
        trained = [  # as their modules see them, which of a weight that is split among ranks is a part
            getattr(owner, name)
            for owner in self.split.module.modules()
            for name, parameter in owner._parameters.items()
            if parameter is not None and parameter.requires_grad
        ]
        return TokenWise(function, trained, self.tile, constants)

    def _run(self, stage: TokenWise, *inputs: Tensor) -> tuple[Tensor, ...]:
        return stage.whole(*inputs) if self.level == "none" and torch.is_grad_enabled() else stage.recomputed(*inputs)

    def _projection(self, names: str, constants: Constants) -> TokenWise:
        return self._stage(self._project if names == "qkv" else partial(self.split.project, names=names), constants)

    def _mix(self, hidden: Tensor, context: ChunkContext) -> Tensor:
        projection, weights = self._projection("qkv", context.constants), self.split.mixer_weights()
        if self.level in ("none", "light"):
            return _Mix.apply(context.mixer, *self._run(projection, hidden), *weights)
        return _ProjectAndMix.apply(context.mixer, projection, hidden, *projection.sources, *weights)

    def _mix_at_targets(self, hidden: Tensor, context: ChunkContext, queries: Tensor, predicting: Tensor) -> Tensor:
        """The mixer's output for the predicting tokens."""
        if not isinstance(self.split.mixes, Softmax):  # a recurrence passes through every token anyway
            return self._mix(hidden, context).index_select(0, queries[predicting])
        # Every token gives keys and values. They are small, so even `lean` keeps them.
        k, v = self._run(self._projection("kv", context.constants), hidden)
        hidden, *constants = (x.index_select(0, queries) for x in (hidden, *context.constants))
        (q,) = self._run(self._projection("q", tuple(constants)), hidden)
        return _Mix.apply(context.mixer, q, k, v, *self.split.mixer_weights()).index_select(0, predicting)

    def _rebuild_output(self, finish: TokenWise, hidden: Tensor, mixed: Tensor) -> Tensor:
        gather_weights(self.split.module)  # FSDP has already begun to: their own backward comes next
        self.packed.fill()
        with torch.no_grad():
            return finish.tiled(hidden, mixed)[0]
