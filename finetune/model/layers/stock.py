"""Any family's own layer, cut where it calls transformers' `AttentionInterface`.

To project, the layer runs until that call, which stops it and hands over the queries, keys and values. To finish, it
runs again from the mixer's output on. What the model does before its layers, such as scaling embeddings and building
rope tables, is found by running its own forward over stand-ins for them.
"""

import copy
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from finetune.attention.mixer import Softmax
from finetune.model.build import body_of, layers_of
from finetune.model.families import family_of
from finetune.model.layers.delta import DeltaSplit
from finetune.model.layers.split import Constants
from finetune.model.layers.wrapping import idle_gradients, with_a_token
from finetune.model.shape import head_dim_of, layer_windows, recurrence_of

_CUT, _UNMASKED = "long_finetune", "long_finetune_unmasked"  # for the second, transformers builds no mask


class _Stop(Exception):
    """Ends a stock forward early. Its arguments are what had been computed."""


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, cut: Any = None, **options: Any) -> Any:
    """`cut` is empty to project, and holds the mixer's output to finish. Without it, this is plain attention."""
    if cut is None:
        return sdpa_attention_forward(module, q, k, v, mask, **options)
    if not cut:
        raise _Stop(q, k, v)
    return cut[0][None], None


class _Call:
    """A layer's arguments after the hidden state, with the tensors that have a value for each token taken out."""

    def __init__(self, arguments: Any, tokens: int) -> None:
        leaves, self.structure = tree_flatten(arguments)
        self.batched = {n: x.ndim > 1 for n, x in enumerate(leaves) if self._is_by_token(x, tokens)}
        self.leaves = [None if n in self.batched else x for n, x in enumerate(leaves)]

    @staticmethod
    def _is_by_token(x: Any, tokens: int) -> bool:
        return isinstance(x, Tensor) and x.shape[:2] in ((1, tokens), (tokens,))

    def constants(self, arguments: Any) -> Constants:
        leaves, _ = tree_flatten(arguments)
        return tuple(leaves[n][0] if batched else leaves[n] for n, batched in self.batched.items())

    def arguments(self, constants: Constants) -> Any:
        leaves = list(self.leaves)
        for (n, batched), x in zip(self.batched.items(), constants, strict=True):
            leaves[n] = x[None] if batched else x
        return tree_unflatten(leaves, self.structure)


def _with_child(module: Any, old: nn.Module, new: nn.Module) -> Any:
    """A twin of a module that shares all of its parts but one."""
    twin = copy.copy(module)
    vars(twin)["_modules"] = {name: new if child is old else child for name, child in module._modules.items()}
    return twin


class _Proxy(nn.Module):
    """Has the attributes of another module, and a forward of its own."""

    def __init__(self, real: nn.Module) -> None:
        super().__init__()
        vars(self)["real"] = real

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["real"], name)


class _OutputOnly(_Proxy):
    """An attention module from the mixer's output on, so that `finish` does not project again."""

    def forward(self, *_: Any, cut: tuple[Tensor], **__: Any) -> tuple[Tensor, None]:
        return self.o_proj(cut[0].flatten(1))[None], None


class StockSplit:
    call: _Call  # set by the stack, once it has seen the model call the layer

    def __init__(self, module: Any, window: int | None, head_dim: int, plain_output: bool) -> None:
        scales = [m.scaling for m in module.modules() if isinstance(getattr(m, "scaling", None), int | float)]
        self.module, self.mixes = module, Softmax(float(scales[0]) if scales else head_dim**-0.5, window)
        self.finisher = _with_child(module, module.self_attn, _OutputOnly(module.self_attn)) if plain_output else module

    def _run(self, hidden: Tensor, constants: Constants, cut: tuple[Tensor, ...]) -> Tensor:
        positional, named = self.call.arguments(tuple(map(with_a_token, constants)))
        # Not through `__call__`, whose FSDP hooks already surround both halves.
        output = (self.finisher if cut else self.module).forward(
            with_a_token(hidden)[None], *positional, **named, cut=tuple(map(with_a_token, cut))
        )
        return (output[0] if isinstance(output, tuple) else output)[0, : len(hidden)].clone()  # FSDP warns of a view

    def project(
        self, values_needed: bool, hidden: Tensor, *constants: Tensor, names: str = "qkv"
    ) -> tuple[Tensor, ...]:
        try:
            self._run(hidden, constants, ())
        except _Stop as stop:
            found = dict(zip("qkv", stop.args, strict=True))  # each (1, heads, tokens, dim)
            return tuple(found[name][0, :, : len(hidden)].transpose(0, 1).to(found["v"].dtype) for name in names)
        raise NotImplementedError(f"{type(self.module).__name__} does not attend through AttentionInterface")

    def mixer_weights(self) -> tuple[Tensor, ...]:
        return ()

    def finish(self, values_needed: bool, hidden: Tensor, mixed: Tensor, *constants: Tensor) -> tuple[Tensor]:
        return (idle_gradients(self.module, self._run(hidden, constants, (mixed,))),)


class _StandIn(_Proxy):
    """Records how the model calls a layer. The last one ends the forward."""

    def __init__(self, layer: nn.Module, calls: list[Any], count: int) -> None:
        super().__init__(layer)
        vars(self).update(calls=calls, count=count)

    def forward(self, hidden_states: Tensor, *positional: Any, **named: Any) -> Tensor:
        self.calls.append((hidden_states, (positional, named)))
        if len(self.calls) == self.count:
            raise _Stop
        return self.calls[0][0]


class StockStack:
    def __init__(self, model: Any) -> None:
        AttentionInterface.register(_CUT, _attention)
        AttentionMaskInterface.register(_CUT, sdpa_mask)
        self.body, self.layers, config = body_of(model), layers_of(model), model.config
        config._attn_implementation = _CUT
        if getattr(config, "_experts_implementation", None) == "auto":
            # For few tokens, as in the last layer, `auto` would copy an expert's weights for each of them.
            config._experts_implementation = "grouped_mm"
        self.unmasked = copy.deepcopy(config)
        self.unmasked._attn_implementation = _UNMASKED
        alike = head_dim_of(model), family_of(config.model_type).plain_output
        self.splits = [
            DeltaSplit(layer, sizes) if (sizes := recurrence_of(layer, config)) else StockSplit(layer, window, *alike)
            for layer, window in zip(self.layers, layer_windows(config), strict=False)
        ]

    def _calls(self, ids: Tensor, positions: Tensor) -> list[Any]:
        calls: list[Any] = []
        stand_ins = nn.ModuleList(_StandIn(layer, calls, len(self.layers)) for layer in self.layers)
        twin = _with_child(self.body, self.layers, stand_ins)  # shares the embedding and the rope with the real one
        vars(twin)["config"] = self.unmasked
        try:
            twin.forward(input_ids=ids[None], position_ids=positions[None], use_cache=False)
        except _Stop:
            found, calls[:] = list(calls), []  # the stand-ins outlive this until they are collected
            return found
        raise NotImplementedError(f"{type(self.body).__name__} does not run each of its layers once")

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, list[Constants]]:
        calls, constants = self._calls(ids, positions), []
        for split, (_, arguments) in zip(self.splits, calls, strict=True):
            if isinstance(split, StockSplit) and not hasattr(split, "call"):
                split.call = _Call(arguments, len(ids))
            constants.append(split.call.constants(arguments) if isinstance(split, StockSplit) else ())
        return calls[0][0][0], constants
