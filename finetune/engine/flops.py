"""Arithmetic that a step needs."""

from finetune.batching.step import Work
from finetune.engine.attention.mixer import Softmax
from finetune.engine.shape import LayerShape, Shape


def _per_pair(layer: LayerShape) -> int:
    how = layer.mixes
    return 2 * how.heads * (how.key_dim + how.value_dim) if isinstance(how, Softmax) else 0


def _for_keys(shape: Shape, layer: LayerShape) -> int:
    """The products that the last layer needs for every token."""
    if not isinstance(how := layer.mixes, Softmax):
        return layer.projections
    return 0 if how.source is not None else min(layer.projections, 2 * shape.hidden * how.kv_heads * how.dim)


def _per_recurrent_token(layer: LayerShape) -> int:
    """The delta rule reads its state twice and writes it once."""
    sizes = layer.recurrence
    return 6 * sizes.heads * sizes.group * sizes.key_dim * sizes.value_dim if sizes else 0


def _mixing(layer: LayerShape, tokens: int, pairs: int, window_pairs: int) -> int:
    """One forward pass of a layer's mixer."""
    if layer.recurrence:
        return _per_recurrent_token(layer) * tokens
    return _per_pair(layer) * (window_pairs if layer.window else pairs)


def _passes(layer: LayerShape) -> float:
    """Over a layer's matrices: forward, back for the inputs, and again for the weights that train."""
    return 2 + min(1.0, layer.trained / layer.products)


def pair_cost(shape: Shape) -> float:
    """The work of one query-key pair in the layers that see all keys, as a share of the matrix work of one token."""
    full = sum(_per_pair(layer) for layer in shape.layers if not layer.window)
    return full / sum(2 * layer.products for layer in shape.layers)


def _arithmetic(shape: Shape, work: Work, backward: bool) -> float:
    total, frozen = 0.0, work.frozen_tokens
    for number, layer in enumerate(shape.layers, 1):
        passes, mixer_passes = (_passes(layer), 3) if backward else (1, 1)
        mixing = _mixing(layer, work.computed_tokens, work.computed_pairs, work.computed_window_pairs)
        frozen_mixing = _mixing(layer, frozen, work.frozen_pairs, work.frozen_window_pairs)
        everywhere = layer.products
        if number == len(shape.layers):  # it finishes only the tokens that predict a target
            everywhere = _for_keys(shape, layer)
            if not layer.recurrence:
                mixing, frozen_mixing = _mixing(layer, 0, work.target_pairs, work.target_window_pairs), 0
        total += 2 * everywhere * (frozen + passes * (work.computed_tokens - frozen))
        total += 2 * (layer.products - everywhere) * passes * work.computed_targets
        total += frozen_mixing + mixer_passes * (mixing - frozen_mixing)
    head_passes = 2 + shape.head_trains if backward else 1
    return total + 2 * head_passes * shape.vocabulary * shape.hidden * work.computed_targets


def forward_flops(shape: Shape, work: Work) -> float:
    return _arithmetic(shape, work, backward=False)


def needed_flops(shape: Shape, work: Work) -> float:
    """Forward and backward. Nothing that is shared, skipped, frozen, padded or recomputed counts."""
    return _arithmetic(shape, work, backward=True)


def ahead_flops(shape: Shape, work: Work) -> float:
    """The second forward that chunks cost."""
    return forward_flops(shape, work.ahead)


def _finishing(shape: Shape, layer: LayerShape) -> int:
    """The products of `finish`. A stock layer with gated attention starts from its beginning, and projects again."""
    return layer.products - (layer.projections if shape.family.plain_output or layer.recurrence else 0)


def _repeated(shape: Shape, layer: LayerShape, level: str) -> int:
    """The products that a layer repeats for each token."""
    once = _finishing(shape, layer) + layer.projections
    if level == "none":
        return once - layer.products
    again = once
    if shape.family.written_out or layer.recurrence:  # backward needs no values from each half's last linear maps
        values = _for_keys(shape, layer) // 2 if layer.head_norms and not layer.recurrence else layer.projections
        again -= values + shape.hidden * layer.mlp
    return once - layer.products + again + (0 if level == "light" else layer.projections)


def recomputed_flops(shape: Shape, work: Work, levels: tuple[str, ...]) -> float:
    """What the memory levels repeat. A recurrence always runs again in backward."""
    inner = list(zip(shape.layers[:-1], levels, strict=False))
    products = sum(_repeated(shape, layer, level) for layer, level in inner)
    sparse = [layer for layer, level in zip(shape.layers, levels, strict=False) if level == "sparse"]
    products += sum(_finishing(shape, layer) for layer in sparse[:-1:2])
    per_token = 2.0 * products + sum(map(_per_recurrent_token, shape.layers))
    return per_token * (work.computed_tokens - work.frozen_tokens)


def executed_flops(shape: Shape, work: Work, levels: tuple[str, ...]) -> float:
    return needed_flops(shape, work) + recomputed_flops(shape, work, levels) + ahead_flops(shape, work)


def stock_flops(shape: Shape, work: Work, layer_forwards: int = 1) -> float:
    """The stock model's forward and backward, with each document whole and logits at every position."""
    total = 2.0 * (2 + shape.head_trains) * shape.vocabulary * shape.hidden * work.tokens
    for layer in shape.layers:
        total += 2 * layer.products * work.tokens * (layer_forwards - 1 + _passes(layer))
        total += _mixing(layer, work.tokens, work.pairs, work.window_pairs) * (layer_forwards + 2)
    return total


def plain_flops(shape: Shape, work: Work) -> float:
    """What the usual trainer executes: the stock model, with every layer's forward run twice."""
    return stock_flops(shape, work, layer_forwards=2)
