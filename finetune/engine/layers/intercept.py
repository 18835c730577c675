"""The cut in a stock layer, where it calls transformers' `AttentionInterface`, and what the layer asks for there.

What the model does before its layers, such as scaling embeddings and building rope tables, is found by running its own
forward over stand-ins for them. All of this also runs on a model that has no weights yet.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from finetune.engine.attention.mixer import Softmax
from finetune.engine.attention.recurrence import Recurrence
from finetune.engine.attention.sinks import with_sinks
from finetune.engine.layers.delta import recurrence_of
from finetune.models.build import body_of, layers_of
from finetune.support.errors import UserError, first_line

_CUT, _UNMASKED = "long_finetune", "long_finetune_unmasked"  # for the second, transformers builds no mask
_UNDERSTOOD = ("scaling", "sliding_window", "s_aux", "is_causal")


class Stop(Exception):
    """Ends a stock forward early. Its arguments are what had been computed."""


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, cut: Any = None, **options: Any) -> Any:
    """`cut` is empty to project, and holds the mixer's output to finish. Without it, this is plain attention."""
    if cut is None:
        return with_sinks(sdpa_attention_forward, module, q, k, v, mask, **options)
    if not cut:
        raise Stop(q, k, v, {"is_causal": getattr(module, "is_causal", True), **options})
    return cut[0][None], None


def cut_attention(config: Any) -> None:
    AttentionInterface.register(_CUT, _attention)
    AttentionMaskInterface.register(_CUT, sdpa_mask)
    config._attn_implementation = _CUT


def with_child(module: Any, old: nn.Module, new: nn.Module) -> Any:
    """A twin of a module that shares all of its parts but one."""
    twin = copy.copy(module)
    vars(twin)["_modules"] = {name: new if child is old else child for name, child in module._modules.items()}
    return twin


class Proxy(nn.Module):
    """Has the attributes of another module, and a forward of its own."""

    def __init__(self, real: nn.Module) -> None:
        super().__init__()
        vars(self)["real"] = real

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["real"], name)


class _StandIn(Proxy):
    """Records how the model calls a layer. The last one ends the forward."""

    def __init__(self, layer: nn.Module, calls: list[Any], count: int) -> None:
        super().__init__(layer)
        vars(self).update(calls=calls, count=count)

    def forward(self, hidden_states: Tensor, *positional: Any, **named: Any) -> Tensor:
        first = self.calls[0][0] if self.calls else hidden_states  # some models unwrap what a layer returns
        self.calls.append((first, (positional, named)))
        if len(self.calls) == self.count:
            raise Stop
        return first


class ModelPrelude:
    """A model's forward up to its layers."""

    def __init__(self, model: Any) -> None:
        self.body, self.layers, self.unmasked = body_of(model), layers_of(model), copy.deepcopy(model.config)
        self.unmasked._attn_implementation = _UNMASKED

    def calls(self, ids: Tensor, positions: Tensor) -> list[Any]:
        """For each layer, the first one's input, and its own other arguments."""
        calls: list[Any] = []
        stand_ins = nn.ModuleList(_StandIn(layer, calls, len(self.layers)) for layer in self.layers)
        twin = with_child(self.body, self.layers, stand_ins)  # shares the embedding and the rope with the real one
        vars(twin)["config"] = self.unmasked
        try:
            twin.forward(input_ids=ids[None], position_ids=positions[None], use_cache=False)
        except Stop:
            found, calls[:] = list(calls), []  # the stand-ins outlive this until they are collected
            return found
        raise NotImplementedError(f"{type(self.body).__name__} does not run each of its layers once")


class _Weightless(TorchDispatchMode):
    """Where real values meet a weight on the meta device, the result is zeros of the right shape."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len({x.is_meta for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}) < 2:
            return function(*args, **(kwargs or {}))
        if function._schema.is_mutable:
            return args[0]

        def weightless(x: Tensor) -> Tensor:  # a frozen weight may be in 16 bits, and an adapter in 32
            return torch.empty(x.shape, dtype=torch.float32 if x.is_floating_point() else x.dtype, device="meta")

        args, kwargs = tree_map_only(Tensor, weightless, (args, kwargs or {}))
        return tree_map_only(Tensor, lambda x: torch.zeros(x.shape, dtype=x.dtype), function(*args, **kwargs))


def _read_layer(layer: Any, call: Any, earlier_keys: list[Tensor | None]) -> tuple[Softmax, Tensor]:
    hidden, (positional, named) = call
    try:
        layer.forward(hidden, *positional, **named, cut=())
    except Stop as stop:
        q, k, v, options = stop.args  # each (1, heads, tokens, dim)
    else:
        raise NotImplementedError("a layer mixes tokens by other means than transformers' attention functions")
    if options["is_causal"] is False:
        raise NotImplementedError("its attention sees later tokens, so no prefix could be shared")
    for name, value in options.items():
        is_idle = value is None or (not isinstance(value, Tensor) and not value) or name == "dropout"
        if not (is_idle or name in _UNDERSTOOD or name in named):
            raise NotImplementedError(f"its attention takes the argument '{name}', which the kernels do not apply")
    sinks = next((name for name, p in layer.named_parameters() if p is options.get("s_aux")), None)
    if sinks is None and options.get("s_aux") is not None:
        raise NotImplementedError("its attention sinks are computed, and only stored ones are supported")
    scale = float(options.get("scaling") or q.shape[3] ** -0.5)
    source = next((number for number, keys in enumerate(earlier_keys) if keys is k), None)
    sizes = q.shape[1], k.shape[1], k.shape[3], v.shape[3]
    return Softmax(scale, options.get("sliding_window"), *sizes, sinks, source), k


@torch.no_grad()
def read_mixes(model: Any) -> list[Softmax | Recurrence]:
    """How each layer mixes tokens. A softmax layer is run up to its cut, on a few tokens."""
    config, mixes, keys = model.config, list[Softmax | Recurrence](), list[Tensor | None]()
    before = config._attn_implementation
    cut_attention(config)
    try:
        with _Weightless():
            calls = ModelPrelude(model).calls(torch.zeros(3, dtype=torch.long), torch.arange(3))
            for layer, call in zip(layers_of(model), calls, strict=True):
                sizes = recurrence_of(layer, config)
                how, own_keys = (sizes, None) if sizes else _read_layer(layer, call, keys)
                mixes.append(how)
                keys.append(own_keys)
    except UserError:
        raise
    except Exception as error:  # a family may raise anything
        reason = first_line(error)
        if not isinstance(error, NotImplementedError):
            reason = f"its layers cannot be run up to transformers' attention functions ({reason})"
        raise UserError(f"The model type '{config.model_type}' is refused: {reason}. Choose another model.") from error
    finally:
        config._attn_implementation = before
    return mixes
