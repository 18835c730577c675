"""This module intercepts a stock layer's call to transformers' `AttentionInterface`, and reads what the layer asks for.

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

# These are names of attention implementations. The second is not registered, so transformers builds no mask for it.
_INTERCEPTING = "long_finetune"
_UNMASKED = "long_finetune_unmasked"
_UNDERSTOOD = ("scaling", "sliding_window", "s_aux", "is_causal")  # The options of attention that the kernels apply.
_PROBE_TOKENS = 3

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # A layer's positional and named arguments after the hidden state.
LayerCall = tuple[Tensor, Arguments]  # The first layer's input, and one layer's other arguments.


class Stop(Exception):
    """This exception ends a stock forward early. Its arguments are what had been computed."""


def _attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    mixer_output: tuple[Tensor, ...] | None = None,
    **options: Any,
) -> Any:
    """Stand in for attention. A layer hands `mixer_output` down to here with its other named arguments.

    To project, `mixer_output` is empty. To finish, it holds the mixer's output. Without it, this is plain attention.
    """
    if mixer_output is None:
        return with_sinks(sdpa_attention_forward, module, q, k, v, mask, **options)
    if not mixer_output:
        raise Stop(q, k, v, {"is_causal": getattr(module, "is_causal", True), **options})
    return mixer_output[0][None], None


def intercept_attention(config: Any) -> None:
    """Make the layers of the model with this config call `_attention`."""
    AttentionInterface.register(_INTERCEPTING, _attention)
    AttentionMaskInterface.register(_INTERCEPTING, sdpa_mask)
    config._attn_implementation = _INTERCEPTING


def with_child(module: Any, old: nn.Module, new: nn.Module) -> Any:
    """Return a twin of a module that has the child `new` in place of `old`, and shares all of the other parts."""
    twin = copy.copy(module)
    vars(twin)["_modules"] = {name: new if child is old else child for name, child in module._modules.items()}
    return twin


class Proxy(nn.Module):
    """A module that has the attributes of another module. A subclass gives it a different forward."""

    def __init__(self, real: nn.Module) -> None:
        super().__init__()
        vars(self)["real"] = real  # A plain assignment would register the real module as a child.

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["real"], name)


class _StandIn(Proxy):
    """A stand-in records how the model calls a layer. The last of `count` stand-ins ends the forward."""

    def __init__(self, layer: nn.Module, calls: list[LayerCall], count: int) -> None:
        super().__init__(layer)
        vars(self).update(calls=calls, count=count)

    def forward(self, hidden_states: Tensor, *positional: Any, **named: Any) -> Tensor:
        # Every stand-in returns the first layer's input, because some models unwrap what a layer returns.
        first = self.calls[0][0] if self.calls else hidden_states
        self.calls.append((first, (positional, named)))
        if len(self.calls) == self.count:
            raise Stop
        return first


class ModelPrelude:
    """A model's forward up to its layers."""

    def __init__(self, model: Any) -> None:
        self.body = body_of(model)
        self.layers = layers_of(model)
        self.unmasked = copy.deepcopy(model.config)
        self.unmasked._attn_implementation = _UNMASKED

    def calls(self, ids: Tensor, positions: Tensor) -> list[LayerCall]:
        """Run the model over stand-ins for its layers, and return how each layer was called."""
        calls: list[LayerCall] = []
        stand_ins = nn.ModuleList(_StandIn(layer, calls, len(self.layers)) for layer in self.layers)
        twin = with_child(self.body, self.layers, stand_ins)  # The twin shares the real body's embedding and rope.
        vars(twin)["config"] = self.unmasked
        try:
            twin.forward(input_ids=ids[None], position_ids=positions[None], use_cache=False)
        except Stop:
            recorded = list(calls)
            calls.clear()  # The stand-ins live on until they are collected, and must not keep the tensors alive.
            return recorded
        raise NotImplementedError(f"{type(self.body).__name__} does not run each of its layers once")


class _Weightless(TorchDispatchMode):
    """Where real values meet a weight on the meta device, the result is zeros of the right shape."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        has_meta = any(tensor.is_meta for tensor in tensors)
        has_real = any(not tensor.is_meta for tensor in tensors)
        if not (has_meta and has_real):
            return function(*args, **(kwargs or {}))
        if function._schema.is_mutable:
            return args[0]

        def on_meta(x: Tensor) -> Tensor:
            # All floats get one type, because a frozen weight may be in 16 bits and an adapter in 32.
            dtype = torch.float32 if x.is_floating_point() else x.dtype
            return torch.empty(x.shape, dtype=dtype, device="meta")

        args, kwargs = tree_map_only(Tensor, on_meta, (args, kwargs or {}))
        result = function(*args, **kwargs)
        return tree_map_only(Tensor, lambda x: torch.zeros(x.shape, dtype=x.dtype), result)


def _check_options(options: dict[str, Any], layer_arguments: dict[str, Any]) -> None:
    """Refuse options of attention that the kernels do not apply. Arguments that the layer only hands on are fine."""
    if options["is_causal"] is False:
        raise NotImplementedError("its attention sees later tokens, so no prefix could be shared")
    for name, value in options.items():
        is_off = not isinstance(value, Tensor) and not value
        if not (is_off or name == "dropout" or name in _UNDERSTOOD or name in layer_arguments):
            raise NotImplementedError(f"its attention takes the argument '{name}', which the kernels do not apply")


def _name_of_sinks(layer: Any, sinks: Tensor | None) -> str | None:
    """Return the name of the layer's parameter that holds its attention sinks, or None if it has no sinks."""
    if sinks is None:
        return None
    for name, parameter in layer.named_parameters():
        if parameter is sinks:
            return name
    raise NotImplementedError("its attention sinks are computed, and only stored ones are supported")


def _read_layer(layer: Any, call: LayerCall, earlier_keys: list[Tensor | None]) -> tuple[Softmax, Tensor]:
    """Return how a layer attends, and its keys. A layer that borrows keys has the very tensor of an earlier layer."""
    hidden, (positional, named) = call
    try:
        layer.forward(hidden, *positional, **named, mixer_output=())
    except Stop as stop:
        q, k, v, options = stop.args  # Each tensor is (1, heads, tokens, dim).
    else:
        raise NotImplementedError("a layer mixes tokens by other means than transformers' attention functions")
    _check_options(options, named)
    sinks = _name_of_sinks(layer, options.get("s_aux"))
    mixes = Softmax(
        scale=float(options.get("scaling") or q.shape[3] ** -0.5),
        window=options.get("sliding_window"),
        heads=q.shape[1],
        kv_heads=k.shape[1],
        key_dim=k.shape[3],
        value_dim=v.shape[3],
        sinks=sinks,
        source=next((number for number, keys in enumerate(earlier_keys) if keys is k), None),
    )
    return mixes, k


@torch.no_grad()
def read_mixes(model: Any) -> list[Softmax | Recurrence]:
    """Return how each layer mixes tokens. A softmax layer is run on a few tokens, until it calls for attention."""
    config = model.config
    mixes: list[Softmax | Recurrence] = []
    keys_by_layer: list[Tensor | None] = []
    before = config._attn_implementation
    intercept_attention(config)
    try:
        with _Weightless():
            prelude = ModelPrelude(model)
            calls = prelude.calls(torch.zeros(_PROBE_TOKENS, dtype=torch.long), torch.arange(_PROBE_TOKENS))
            for layer, call in zip(layers_of(model), calls, strict=True):
                recurrence = recurrence_of(layer, config)
                if recurrence:
                    mixes.append(recurrence)
                    keys_by_layer.append(None)
                else:
                    softmax, keys = _read_layer(layer, call, keys_by_layer)
                    mixes.append(softmax)
                    keys_by_layer.append(keys)
    except UserError:
        raise
    except Exception as error:  # A family's code may raise anything.
        reason = first_line(error)
        if not isinstance(error, NotImplementedError):
            reason = f"its layers cannot be run up to transformers' attention functions ({reason})"
        raise UserError(f"The model type '{config.model_type}' is refused: {reason}. Choose another model.") from error
    finally:
        config._attn_implementation = before
    return mixes
