"""This module drives one layer's forward and backward at a memory level, in three steps: project, mix and finish.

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
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finetune.engine.attention.mixer import Mixer, Softmax
from finetune.engine.layers.split import Constants, LayerSplit
from finetune.engine.recompute import TokenWise
from finetune.models.dropout import KeyedDropout
from finetune.models.quantized.packed import PackedLayer
from finetune.models.shards import gather_weights

Rebuild = Callable[[], Tensor]  # This computes again a layer's input that was not kept for backward.


class Dropping(NamedTuple):
    """What decides the masks of an adapter's dropout in one chunk."""

    keys: Tensor  # This has the key of each token.
    draw: str  # This names the seed and the step.
    part: int  # This is the rank's place in its tensor group.


class ChunkContext:
    """What a layer needs to know of its chunk, and what it leaves for later layers.

    This is not a dataclass, because FSDP would search a dataclass for tensors.

    Args:
        mixer: The mixer for this layer and this chunk.
        constants: The layer's constants, followed by any keys and values that it borrows.
        lends: True if later layers use this layer's keys and values.
        most_tokens: The most tokens that the layer finishes on any rank that needs the same number of tiles.
    """

    def __init__(self, mixer: Mixer, constants: Constants, lends: bool, most_tokens: int) -> None:
        self.mixer = mixer
        self.constants = constants
        self.lends = lends
        self.most_tokens = most_tokens
        self.lent: Constants = ()  # The layer leaves its keys and values here, if it lends them.
        # In the last layer, this has the indices of the tokens that attend, and of those among them that predict.
        self.only: tuple[Tensor, Tensor] | None = None
        self.rebuild_input: Rebuild | None = None  # The layer before offers this.
        self.rebuild_output: Rebuild | None = None  # This layer offers this to the next.
        self.dropping: Dropping | None = None

    def drop_values(self, dropping: Dropping) -> None:
        """Turn dropout on. The keys become the last constant, so that each tile gets those of its own tokens."""
        self.dropping = dropping
        self.constants = (*self.constants, dropping.keys)


class _Mix(torch.autograd.Function):
    """This function runs the mixer, and keeps the mixer's inputs for backward."""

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
    """This function projects and runs the mixer. It does not keep the mixer's inputs, so backward projects again."""

    @staticmethod
    def forward(ctx: Any, mixer: Mixer, projection: TokenWise, hidden: Tensor, *others: Tensor) -> Tensor:
        """`others` has the projection's sources, and then the mixer's weights."""
        mixer_weights = others[len(projection.sources) :]
        mixed, saved = mixer.forward(*projection.tiled(hidden), *mixer_weights)
        ctx.mixer = mixer
        ctx.projection = projection
        # Saving `hidden` and `mixed` costs nothing, since `finish` saves them as well.
        ctx.save_for_backward(hidden, mixed, *mixer.essentials(saved))
        return mixed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, mixed, *essentials = ctx.saved_tensors
        inputs = list(ctx.projection.tiled(hidden))
        input_count = len(inputs)  # The mixer may empty the list, to free the inputs early.
        grads = ctx.mixer.backward_from(grad, inputs, mixed, essentials)
        projection_grads = ctx.projection.gradients([hidden], grads[:input_count])
        return None, None, *projection_grads, *grads[input_count:]


def _forgetting(hidden: Tensor, rebuild: Rebuild) -> torch.autograd.graph.saved_tensors_hooks:
    """Return hooks under which autograd does not save `hidden`, and calls `rebuild` when backward first needs it."""
    rebuild_once = cache(rebuild)
    hidden_id = id(hidden)  # The hooks must not hold the tensor itself.

    def pack(tensor: Tensor) -> Tensor | None:
        return None if id(tensor) == hidden_id else tensor.detach()

    def unpack(saved: Tensor | None) -> Tensor:
        return rebuild_once() if saved is None else saved

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


class _Compiled:
    """A token-wise function under torch.compile, for any number of tokens. All layers share the compiled code."""

    def __init__(self, function: Callable[..., tuple[Tensor, ...]]) -> None:
        self.eager = function
        self.compiled = torch.compile(function, dynamic=False)

    def __call__(self, values_needed: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        if len(tensors[0]) < 2:  # The compiler would make special cases of no token and of one.
            return self.eager(values_needed, *tensors)
        inputs = [x.contiguous() for x in tensors]  # Layouts differ between kernels and passes.
        for x in inputs:
            torch._dynamo.maybe_mark_dynamic(x, 0)
        return self.compiled(values_needed, *inputs)


class Layer:
    """One decoder layer at a memory level. `packed` dequantizes the layer's weights while they are needed."""

    def __init__(self, split: LayerSplit, packed: PackedLayer, level: str, tile: int, compiled: bool) -> None:
        self.split = split
        self.packed = packed
        self.level = level
        self.tile = tile
        self.dropouts = [module for module in split.module.modules() if isinstance(module, KeyedDropout)]
        self._draw_and_part: tuple[str, int] | None = None  # This is None unless the last forward had dropout on.
        self._project = _Compiled(split.project) if compiled else split.project
        self._finish = _Compiled(split.finish) if compiled else split.finish

    def forward(self, hidden: Tensor, context: ChunkContext) -> Tensor:
        """Run the layer on (tokens, hidden size). The last layer returns only the predicting tokens."""
        self.packed.before(hidden)
        self._draw_and_part = (context.dropping.draw, context.dropping.part) if context.dropping else None
        rebuild = context.rebuild_input if self.level == "sparse" else None
        constants = context.constants
        with _forgetting(hidden, rebuild) if rebuild else contextlib.nullcontext():
            if context.lends:  # This comes first, so that its backward runs while FSDP still holds the weights.
                context.lent = self._run(self._projection("kv", constants), hidden)
            if context.only:
                queries, predicting = context.only
                mixed = self._mix_at_targets(hidden, context, queries, predicting)
                hidden = hidden.index_select(0, queries[predicting])
                constants = tuple(x.index_select(0, queries[predicting]) for x in constants)
            else:
                mixed = self._mix(hidden, context)
            finish = replace(self._token_wise(self._finish, constants), most_tokens=context.most_tokens)
            (output,) = self._run(finish, hidden, mixed)
        # A sparse layer that has kept its input lets the next layer forget its input.
        if self.level == "sparse" and not rebuild and torch.is_grad_enabled():
            context.rebuild_output = partial(self._rebuild_output, finish, hidden.detach(), mixed.detach())
        self.packed.after(output)
        return output

    def _token_wise(self, function: Callable[..., tuple[Tensor, ...]], constants: Constants) -> TokenWise:
        # Read each parameter through its module, so that a tensor-parallel weight gives this rank's slice.
        trained = [
            getattr(owner, name)
            for owner in self.split.module.modules()
            for name, parameter in owner._parameters.items()
            if parameter is not None and parameter.requires_grad
        ]
        if self._draw_and_part:
            function = partial(self._with_dropout, function, *self._draw_and_part)
        return TokenWise(function, trained, self.tile, constants)

    def _with_dropout(
        self, function: Callable[..., tuple[Tensor, ...]], draw: str, part: int, values_needed: bool, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        """Call a token-wise function while the layer's dropout has the keys, which are the last of `tensors`."""
        for dropout in self.dropouts:
            dropout.keys = tensors[-1]
            dropout.draw = draw
            dropout.part = part
        try:
            return function(values_needed, *tensors[:-1])
        finally:
            for dropout in self.dropouts:
                dropout.keys = None

    def _run(self, work: TokenWise, *inputs: Tensor) -> tuple[Tensor, ...]:
        if self.level == "none" and torch.is_grad_enabled():
            return work.whole(*inputs)
        return work.recomputed(*inputs)

    def _projection(self, names: str, constants: Constants) -> TokenWise:
        """Return the work that gives those of the queries, keys and values whose letters are in `names`."""
        function = self._project if names == "qkv" else partial(self.split.project, names=names)
        return self._token_wise(function, constants)

    def _mix(self, hidden: Tensor, context: ChunkContext) -> Tensor:
        """Return the mixer's output for all tokens."""
        projection = self._projection("qkv", context.constants)
        weights = self.split.mixer_weights()
        if self.level in ("none", "light"):
            return _Mix.apply(context.mixer, *self._run(projection, hidden), *weights)
        return _ProjectAndMix.apply(context.mixer, projection, hidden, *projection.sources, *weights)

    def _mix_at_targets(self, hidden: Tensor, context: ChunkContext, queries: Tensor, predicting: Tensor) -> Tensor:
        """Return the mixer's output for the predicting tokens."""
        if not isinstance(self.split.mixes, Softmax):  # A recurrence passes through every token anyway.
            return self._mix(hidden, context).index_select(0, queries[predicting])
        # Every token gives keys and values. They are small, so even `lean` keeps them.
        k, v = self._run(self._projection("kv", context.constants), hidden)
        hidden = hidden.index_select(0, queries)
        constants = tuple(x.index_select(0, queries) for x in context.constants)
        (q,) = self._run(self._projection("q", constants), hidden)
        return _Mix.apply(context.mixer, q, k, v, *self.split.mixer_weights()).index_select(0, predicting)

    def _rebuild_output(self, finish: TokenWise, hidden: Tensor, mixed: Tensor) -> Tensor:
        """Compute this layer's output again, during the next layer's backward."""
        gather_weights(self.split.module)  # FSDP has already begun this, since this layer's backward comes next.
        self.packed.fill()
        with torch.no_grad():
            return finish.tiled(hidden, mixed)[0]
