"""Any family's own layer, driven from both sides of its cut.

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
from finetune.engine.layers.intercept import ModelPrelude, Proxy, Stop, cut_attention, read_mixes, with_child
from finetune.engine.layers.split import Constants
from finetune.engine.layers.wrapping import idle_gradients, with_a_token
from finetune.models.families import family_of

_SHARED = "shared_kv_states"  # the argument in which layers leave their keys and values for later ones


class _Call:
    """A layer's arguments after the hidden state, with the tensors that have a value for each token taken out."""

    def __init__(self, arguments: Any, tokens: int) -> None:
        leaves, self.structure = self._flat(arguments)
        self.batched = {n: x.ndim > 1 for n, x in enumerate(leaves) if self._is_by_token(x, tokens)}
        self.leaves = [None if n in self.batched else x for n, x in enumerate(leaves)]

    @staticmethod
    def _flat(arguments: Any) -> tuple[list[Any], Any]:
        positional, named = arguments
        return tree_flatten((positional, {name: None if name == _SHARED else x for name, x in named.items()}))

    @staticmethod
    def _is_by_token(x: Any, tokens: int) -> bool:
        return isinstance(x, Tensor) and x.shape[:2] in ((1, tokens), (tokens,))

    def constants(self, arguments: Any) -> Constants:
        leaves, _ = self._flat(arguments)
        return tuple(leaves[n][0] if batched else leaves[n] for n, batched in self.batched.items())

    def arguments(self, constants: Constants) -> Any:
        """Any constants beyond its own are another layer's keys and values."""
        leaves, borrowed = list(self.leaves), [x.transpose(0, 1)[None] for x in constants[len(self.batched) :]]
        for (n, batched), x in zip(self.batched.items(), constants, strict=False):
            leaves[n] = x[None] if batched else x
        positional, named = tree_unflatten(leaves, self.structure)
        return positional, named | ({_SHARED: defaultdict(lambda: borrowed)} if _SHARED in named else {})


class _OutputOnly(Proxy):
    """An attention module from the mixer's output on, so that `finish` does not project again."""

    def forward(self, *_: Any, cut: tuple[Tensor], **__: Any) -> tuple[Tensor, None]:
        return self.o_proj(cut[0].flatten(1))[None], None


class StockSplit:
    call: _Call  # set by the stack, once it has seen the model call the layer

    def __init__(self, module: Any, mixes: Softmax, plain_output: bool) -> None:
        self.module, self.mixes = module, mixes
        self.finisher = with_child(module, module.self_attn, _OutputOnly(module.self_attn)) if plain_output else module

    def _run(self, hidden: Tensor, constants: Constants, cut: tuple[Tensor, ...]) -> Tensor:
        positional, named = self.call.arguments(tuple(map(with_a_token, constants)))
        module = self.finisher if cut else self.module
        output = type(module).forward(  # and not through FSDP's hooks, which already surround both halves
            module, with_a_token(hidden)[None], *positional, **named, cut=tuple(map(with_a_token, cut))
        )
        return (output[0] if isinstance(output, tuple) else output)[0, : len(hidden)].clone()  # FSDP warns of a view

    def project(
        self, values_needed: bool, hidden: Tensor, *constants: Tensor, names: str = "qkv"
    ) -> tuple[Tensor, ...]:
        try:
            self._run(hidden, constants, ())
        except Stop as stop:
            found = dict(zip("qkv", stop.args, strict=False))  # each (1, heads, tokens, dim)
        wanted = (found[name][0, :, : len(hidden)].transpose(0, 1).to(found["v"].dtype) for name in names)
        return tuple(x if x.shape[2] == self.mixes.dim else pad(x, (0, self.mixes.dim - x.shape[2])) for x in wanted)

    def mixer_weights(self) -> tuple[Tensor, ...]:
        return (self.module.get_parameter(self.mixes.sinks),) if self.mixes.sinks else ()

    def finish(self, values_needed: bool, hidden: Tensor, mixed: Tensor, *constants: Tensor) -> tuple[Tensor]:
        return (idle_gradients(self.module, self._run(hidden, constants, (mixed[..., : self.mixes.value_dim],))),)


class StockStack:
    def __init__(self, model: Any) -> None:
        config, self.opening = model.config, ModelPrelude(model)
        cut_attention(config)
        plain_output = family_of(config.model_type).plain_output
        self.splits = [
            StockSplit(layer, how, plain_output) if isinstance(how, Softmax) else DeltaSplit(layer, how)
            for layer, how in zip(self.opening.layers, read_mixes(model), strict=True)
        ]

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, list[Constants]]:
        calls, constants = self.opening.calls(ids, positions), []
        for split, (_, arguments) in zip(self.splits, calls, strict=True):
            if isinstance(split, StockSplit) and not hasattr(split, "call"):
                split.call = _Call(arguments, len(ids))
            constants.append(split.call.constants(arguments) if isinstance(split, StockSplit) else ())
        return calls[0][0][0], constants
