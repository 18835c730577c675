"""This module drives any family's stock layer, by intercepting the layer's call for attention.

To project, the layer runs until it calls for attention, which stops it and hands over the queries, keys and values. To
finish, it runs again from the mixer's output on.
"""

from collections import defaultdict
from typing import Any

from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_flatten, tree_unflatten

from finetune.engine.attention.mixer import Softmax
from finetune.engine.layers.delta import DeltaSplit
from finetune.engine.layers.intercept import (
    Arguments,
    ModelPrelude,
    Proxy,
    Stop,
    intercept_attention,
    read_mixes,
    with_child,
)
from finetune.engine.layers.split import Constants
from finetune.engine.layers.wrapping import idle_gradients, with_a_token
from finetune.models.families import family_of

_SHARED = "shared_kv_states"  # In this argument, layers leave their keys and values for later layers.


class _Call:
    """A template of a layer's arguments after the hidden state.

    The tensors that have a value for each token are taken out. They become the layer's constants, so that a tile can
    put its slice of them back in.
    """

    def __init__(self, arguments: Arguments, tokens: int) -> None:
        leaves, self.structure = self._flat(arguments)
        # For each leaf that is taken out, by its place, this says whether the leaf has a batch axis.
        self.batched = {place: leaf.ndim > 1 for place, leaf in enumerate(leaves) if self._is_by_token(leaf, tokens)}
        self.leaves = [None if place in self.batched else leaf for place, leaf in enumerate(leaves)]

    @staticmethod
    def _flat(arguments: Arguments) -> tuple[list[Any], Any]:
        positional, named = arguments
        without_shared = {name: None if name == _SHARED else value for name, value in named.items()}
        return tree_flatten((positional, without_shared))

    @staticmethod
    def _is_by_token(leaf: Any, tokens: int) -> bool:
        return isinstance(leaf, Tensor) and leaf.shape[:2] in ((1, tokens), (tokens,))

    def constants(self, arguments: Arguments) -> Constants:
        """Take the constants out of a call's arguments. Tokens become the first axis of each."""
        leaves, _ = self._flat(arguments)
        return tuple(leaves[place][0] if batched else leaves[place] for place, batched in self.batched.items())

    def arguments(self, constants: Constants) -> Arguments:
        """Put constants back in. Any beyond those that were taken out are another layer's keys and values."""
        borrowed = [x.transpose(0, 1)[None] for x in constants[len(self.batched) :]]  # (1, heads, tokens, dim)
        leaves = list(self.leaves)
        for (place, batched), x in zip(self.batched.items(), constants, strict=False):
            leaves[place] = x[None] if batched else x
        positional, named = tree_unflatten(leaves, self.structure)
        if _SHARED in named:
            named[_SHARED] = defaultdict(lambda: borrowed)
        return positional, named


class _OutputOnly(Proxy):
    """An attention module from the mixer's output on, so that `finish` does not project again."""

    def forward(self, *_: Any, mixer_output: tuple[Tensor], **__: Any) -> tuple[Tensor, None]:
        return self.o_proj(mixer_output[0].flatten(1))[None], None


class StockSplit:
    """The `LayerSplit` of a stock layer. `plain_output` is True if attention ends with `o_proj` and nothing else."""

    call: _Call  # The stack sets this, once it has seen the model call the layer.

    def __init__(self, module: Any, mixes: Softmax, plain_output: bool) -> None:
        self.module = module
        self.mixes = mixes
        self.finisher = with_child(module, module.self_attn, _OutputOnly(module.self_attn)) if plain_output else module

    def _run(self, hidden: Tensor, constants: Constants, mixer_output: tuple[Tensor, ...]) -> Tensor:
        """Run the layer. If `mixer_output` is empty, the layer raises `Stop` when it calls for attention."""
        positional, named = self.call.arguments(tuple(map(with_a_token, constants)))
        module = self.finisher if mixer_output else self.module
        # Calling the class's forward avoids FSDP's hooks, which already surround both halves.
        result = type(module).forward(
            module,
            with_a_token(hidden)[None],
            *positional,
            **named,
            mixer_output=tuple(map(with_a_token, mixer_output)),
        )
        output = result[0] if isinstance(result, tuple) else result
        return output[0, : len(hidden)].clone()  # FSDP would warn of a view.

    def project(
        self, values_needed: bool, hidden: Tensor, *constants: Tensor, names: str = "qkv"
    ) -> tuple[Tensor, ...]:
        try:
            self._run(hidden, constants, ())
        except Stop as stop:
            projected = dict(zip("qkv", stop.args, strict=False))  # Each is (1, heads, tokens, dim).
        outputs = []
        for name in names:
            x = projected[name][0, :, : len(hidden)].transpose(0, 1).to(projected["v"].dtype)
            missing = self.mixes.dim - x.shape[2]  # Kernels take one size for keys and values.
            outputs.append(pad(x, (0, missing)) if missing else x)
        return tuple(outputs)

    def mixer_weights(self) -> tuple[Tensor, ...]:
        return (self.module.get_parameter(self.mixes.sinks),) if self.mixes.sinks else ()

    def finish(self, values_needed: bool, hidden: Tensor, mixed: Tensor, *constants: Tensor) -> tuple[Tensor]:
        unpadded = mixed[..., : self.mixes.value_dim]
        output = self._run(hidden, constants, (unpadded,))
        return (idle_gradients(self.module, output),)


class StockStack:
    """The `Stack` of a family that is not written out. The model's forward runs up to its layers to embed a chunk."""

    def __init__(self, model: Any) -> None:
        self.prelude = ModelPrelude(model)
        intercept_attention(model.config)
        plain_output = family_of(model.config.model_type).plain_output
        self.splits = [
            StockSplit(layer, mixes, plain_output) if isinstance(mixes, Softmax) else DeltaSplit(layer, mixes)
            for layer, mixes in zip(self.prelude.layers, read_mixes(model), strict=True)
        ]

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, list[Constants]]:
        calls = self.prelude.calls(ids, positions)
        constants: list[Constants] = []
        for split, (_, arguments) in zip(self.splits, calls, strict=True):
            if not isinstance(split, StockSplit):
                constants.append(())
                continue
            if not hasattr(split, "call"):
                split.call = _Call(arguments, len(ids))
            constants.append(split.call.constants(arguments))
        first_input, _ = calls[0]  # (1, tokens, hidden size)
        return first_input[0], constants
