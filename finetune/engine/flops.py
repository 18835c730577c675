"""This module counts a step's floating-point operations (FLOPs), for this engine and for the usual trainer.

A *product* is one multiplication and one addition, so it is two FLOPs. A token takes one product for each value of a
matrix that it meets. A *pair* is one query with one key that the query sees.
"""

from finetune.batching.step import Work
from finetune.engine.attention.mixer import Softmax
from finetune.engine.shape import LayerShape, Shape

_MIXER_PASSES = 3  # A mixer's backward costs twice as much as its forward.


def _flops_per_pair(layer: LayerShape) -> int:
    mixes = layer.mixes
    if not isinstance(mixes, Softmax):
        return 0
    return 2 * mixes.heads * (mixes.key_dim + mixes.value_dim)


def _key_products(shape: Shape, layer: LayerShape) -> int:
    """Return the products that the last layer needs for every token: for keys and values, or a recurrence's inputs."""
    mixes = layer.mixes
    if not isinstance(mixes, Softmax):
        return layer.projections
    if mixes.source is not None:  # The layer borrows its keys and values.
        return 0
    return min(layer.projections, 2 * shape.hidden * mixes.kv_heads * mixes.dim)


def _flops_per_recurrent_token(layer: LayerShape) -> int:
    """Return a token's FLOPs in the delta rule, which reads its state twice and writes it once."""
    sizes = layer.recurrence
    return 6 * sizes.heads * sizes.group * sizes.key_dim * sizes.value_dim if sizes else 0


def _mixer_flops(layer: LayerShape, tokens: int, pairs: int, window_pairs: int) -> int:
    """Return the FLOPs of one forward pass of a layer's mixer."""
    if layer.recurrence:
        return _flops_per_recurrent_token(layer) * tokens
    return _flops_per_pair(layer) * (window_pairs if layer.window else pairs)


def _matrix_passes(layer: LayerShape) -> float:
    """Count the passes over a layer's matrices: forward, back for the inputs, and back for the weights that train."""
    return 2 + min(1.0, layer.trained / layer.products)


def _head_passes(shape: Shape) -> int:
    return 3 if shape.head_trains else 2


def pair_cost(shape: Shape) -> float:
    """Return the work of one pair in the layers that see all keys, as a share of the matrix work of one token."""
    pair_flops = sum(_flops_per_pair(layer) for layer in shape.layers if not layer.window)
    token_flops = sum(2 * layer.products for layer in shape.layers)
    return pair_flops / token_flops


def _flops(shape: Shape, work: Work, backward: bool) -> float:
    """Return the FLOPs of the forward pass, and of backward if asked. Frozen tokens only ever run forward."""
    frozen = work.frozen_tokens
    total = 0.0
    for number, layer in enumerate(shape.layers, 1):
        has_backward = backward and number > shape.forward_only
        mixer_passes = _MIXER_PASSES if has_backward else 1
        passes = _matrix_passes(layer) if has_backward else 1
        mixing = _mixer_flops(layer, work.computed_tokens, work.computed_pairs, work.computed_window_pairs)
        frozen_mixing = _mixer_flops(layer, frozen, work.frozen_pairs, work.frozen_window_pairs)
        for_every_token = layer.products
        if number == len(shape.layers):  # The last layer finishes only the tokens that predict a target.
            for_every_token = _key_products(shape, layer)
            if not layer.recurrence:
                mixing = _mixer_flops(layer, 0, work.target_pairs, work.target_window_pairs)
                frozen_mixing = 0
        for_targets_only = layer.products - for_every_token
        total += 2 * for_every_token * (frozen + passes * (work.computed_tokens - frozen))
        total += 2 * for_targets_only * passes * work.computed_targets
        total += frozen_mixing + mixer_passes * (mixing - frozen_mixing)
    head_passes = _head_passes(shape) if backward else 1
    return total + 2 * head_passes * shape.vocabulary * shape.hidden * work.computed_targets


def forward_flops(shape: Shape, work: Work) -> float:
    return _flops(shape, work, backward=False)


def needed_flops(shape: Shape, work: Work) -> float:
    """Return the FLOPs of forward and backward. Nothing that is shared, skipped, frozen, padded or repeated counts."""
    return _flops(shape, work, backward=True)


def ahead_flops(shape: Shape, work: Work) -> float:
    """Return the FLOPs of the second forward pass that chunks cost."""
    return forward_flops(shape, work.ahead)


def _finish_products(shape: Shape, layer: LayerShape) -> int:
    """Return a token's products in a layer's `finish`."""
    if shape.family.plain_output or layer.recurrence:
        return layer.products - layer.projections
    return layer.products  # A stock layer with gated attention starts from its beginning, and projects again.


def _repeated_products(shape: Shape, layer: LayerShape, level: str) -> int:
    """Return the products that a layer repeats for each token at a memory level."""
    in_forward = _finish_products(shape, layer) + layer.projections
    repeated_in_forward = in_forward - layer.products
    if level == "none":
        return repeated_in_forward
    in_backward = in_forward
    if shape.family.written_out or layer.recurrence:
        # Backward needs no values from the last linear maps of `project` and of `finish`. It does need the queries and
        # keys if they go through norms, and then only the map for the values is skipped.
        has_head_norms = layer.head_norms and not layer.recurrence
        skipped_projections = _key_products(shape, layer) // 2 if has_head_norms else layer.projections
        in_backward -= skipped_projections + shape.hidden * layer.mlp
    for_the_mixer = 0 if level == "light" else layer.projections
    return repeated_in_forward + in_backward + for_the_mixer


def recomputed_flops(shape: Shape, work: Work, levels: tuple[str, ...]) -> float:
    """Return the FLOPs that the memory levels repeat. A recurrence always runs again in backward."""
    layers = shape.layers[shape.forward_only :]
    levels = levels[shape.forward_only :]
    inner = zip(layers[:-1], levels, strict=False)
    products = sum(_repeated_products(shape, layer, level) for layer, level in inner)
    # Every second sparse layer finishes once more, to rebuild the input of the next.
    sparse = [layer for layer, level in zip(layers, levels, strict=False) if level == "sparse"]
    products += sum(_finish_products(shape, layer) for layer in sparse[:-1:2])
    per_token = 2.0 * products + sum(map(_flops_per_recurrent_token, layers))
    return per_token * (work.computed_tokens - work.frozen_tokens)


def executed_flops(shape: Shape, work: Work, levels: tuple[str, ...]) -> float:
    return needed_flops(shape, work) + recomputed_flops(shape, work, levels) + ahead_flops(shape, work)


def stock_flops(shape: Shape, work: Work, layer_forwards: int = 1) -> float:
    """Return the FLOPs of the stock model's forward and backward, with each document whole and logits everywhere."""
    total = 2.0 * _head_passes(shape) * shape.vocabulary * shape.hidden * work.tokens
    repeats = layer_forwards - 1
    for layer in shape.layers:
        total += 2 * layer.products * work.tokens * (repeats + _matrix_passes(layer))
        total += _mixer_flops(layer, work.tokens, work.pairs, work.window_pairs) * (repeats + _MIXER_PASSES)
    return total


def plain_flops(shape: Shape, work: Work) -> float:
    """Return the FLOPs that the usual trainer executes: the stock model, with every layer's forward run twice."""
    return stock_flops(shape, work, layer_forwards=2)
