"""This module says whether tensor and expert parallelism can split a model, and what shape a rank then has."""

from collections.abc import Callable
from dataclasses import replace

from finetune.config.layout import Layout
from finetune.engine.attention.mixer import Softmax
from finetune.engine.shape import LayerShape, Shape
from finetune.models.families import FAMILIES
from finetune.support.errors import UserError


def _tensor_problem(shape: Shape, size: int) -> str | None:
    """Return why tensor parallelism cannot split the model among `size` ranks, or None if it can."""
    if not shape.family.splits:
        supported = [name for name, family in FAMILIES.items() if family.splits]
        return f"it is exact only for {', '.join(supported)}"
    if any(layer.packed for layer in shape.layers):
        return "it cannot split a quantized base"
    for layer in shape.layers:
        assert isinstance(layer.mixes, Softmax)
        if layer.mixes.kv_heads % size:
            return f"the model has {layer.mixes.kv_heads} key heads"
        if not layer.experts and layer.mlp % size:
            return f"the model's MLP has a width of {layer.mlp}"
    return None


def _experts_problem(shape: Shape, size: int) -> str | None:
    """Return why expert parallelism cannot spread the experts over `size` ranks, or None if it can."""
    expert_counts = [layer.fused_experts for layer in shape.layers if layer.fused_experts]
    if not expert_counts:
        has_unfused_experts = any(layer.experts for layer in shape.layers)
        return "it needs transformers 5" if has_unfused_experts else "the model has no experts"
    for count in expert_counts:
        if count % size:
            return f"the model has {count} experts"
    return None


def _check_size(key: str, size: int, ranks: int, problem: Callable[[int], str | None]) -> None:
    """Refuse the recipe's `key` if its `size` has a `problem`, and name the sizes that would work on these ranks."""
    cause = problem(size) if size > 1 else None
    if not cause:
        return
    working = [other for other in range(2, ranks + 1) if ranks % other == 0 and not problem(other)]
    fix = f"Sizes that work: {', '.join(map(str, [1, *working]))}" if working else "Set it to 1"
    raise UserError(f"{key} {size} is refused: {cause}. {fix}.")


def check_split(shape: Shape, layout: Layout) -> None:
    """Raise a UserError if the model cannot be split as the layout asks."""
    _check_size("tensor_parallel_size", layout.tensor, layout.ranks, lambda size: _tensor_problem(shape, size))
    _check_size("expert_parallel_size", layout.experts, layout.ranks, lambda size: _experts_problem(shape, size))


def split_sizes(shape: Shape, layout: Layout) -> tuple[int, int]:
    """Return among how many ranks attention and the MLP are split, and among how many the experts are.

    A teacher that cannot be split stays whole, so a size may be 1 where the layout has more.
    """
    tensor_ranks = 1 if _tensor_problem(shape, layout.tensor) else layout.tensor
    expert_ranks = 1 if _experts_problem(shape, layout.experts) else layout.experts
    return tensor_ranks, expert_ranks


def part_of_heads(softmax: Softmax, ranks: int) -> Softmax:
    """Return how one rank attends if tensor parallelism splits the heads among `ranks`."""
    return replace(softmax, heads=softmax.heads // ranks, kv_heads=softmax.kv_heads // ranks)


def _part_of_layer(layer: LayerShape, tensor_ranks: int, expert_ranks: int) -> LayerShape:
    """Return the shape of one rank's part of a layer."""
    # These count the parameters that lie on other ranks.
    matrices_elsewhere = layer.in_matrices * (tensor_ranks - 1) // tensor_ranks
    experts_elsewhere = layer.in_experts * (expert_ranks - 1) // expert_ranks
    elsewhere = matrices_elsewhere + experts_elsewhere
    trained_elsewhere = elsewhere if layer.trained == layer.parameters else 0
    packed_elsewhere = min(layer.packed, layer.in_experts) * (expert_ranks - 1) // expert_ranks
    packed_bytes_elsewhere = layer.packed_bytes * packed_elsewhere // max(1, layer.packed)
    return replace(
        layer,
        mixes=part_of_heads(layer.mixes, tensor_ranks) if isinstance(layer.mixes, Softmax) else layer.mixes,
        parameters=layer.parameters - elsewhere,
        trained=layer.trained - trained_elsewhere,
        packed=layer.packed - packed_elsewhere,
        packed_bytes=layer.packed_bytes - packed_bytes_elsewhere,
        adapted_experts=layer.adapted_experts // expert_ranks,
        mlp=layer.mlp // tensor_ranks,
    )


def shape_on_one_rank(shape: Shape, layout: Layout) -> Shape:
    """Return the model's shape with each layer as one rank computes it.

    The sizes of the tensors stay whole, since they say what is stored.
    """
    tensor_ranks, expert_ranks = split_sizes(shape, layout)
    if tensor_ranks == expert_ranks == 1:
        return shape
    parts = {layer: _part_of_layer(layer, tensor_ranks, expert_ranks) for layer in shape.layers}
    return replace(shape, layers=tuple(parts[layer] for layer in shape.layers), heads=shape.heads // tensor_ranks)
