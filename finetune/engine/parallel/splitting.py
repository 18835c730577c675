"""Whether a model can be split by tensor and expert parallelism, and the shape of what a rank then has."""

from collections.abc import Callable
from dataclasses import replace

from finetune.config.layout import Layout
from finetune.engine.attention.mixer import Softmax
from finetune.engine.shape import LayerShape, Shape
from finetune.models.families import FAMILIES
from finetune.support.errors import UserError


def _tensor_problem(shape: Shape, size: int) -> str | None:
    if not shape.family.splits:
        return f"it is exact only for {', '.join(name for name, family in FAMILIES.items() if family.splits)}"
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
    if not (layers := [layer for layer in shape.layers if layer.fused_experts]):
        return "it needs transformers 5" if any(x.experts for x in shape.layers) else "the model has no experts"
    return next((f"the model has {x.fused_experts} experts" for x in layers if x.fused_experts % size), None)


def _refuse(key: str, size: int, ranks: int, problem: Callable[[int], str | None]) -> None:
    if size > 1 and (cause := problem(size)):
        sizes = [n for n in range(2, ranks + 1) if ranks % n == 0 and not problem(n)]
        fix = f"Sizes that work: {', '.join(map(str, [1, *sizes]))}" if sizes else "Set it to 1"
        raise UserError(f"{key} {size} is refused: {cause}. {fix}.")


def check_split(shape: Shape, layout: Layout) -> None:
    _refuse("tensor_parallel_size", layout.tensor, layout.ranks, lambda size: _tensor_problem(shape, size))
    _refuse("expert_parallel_size", layout.experts, layout.ranks, lambda size: _experts_problem(shape, size))


def split_sizes(shape: Shape, layout: Layout) -> tuple[int, int]:
    """Among how many ranks attention and the MLP are split, and the experts. A teacher that cannot be stays whole."""
    return (
        1 if _tensor_problem(shape, layout.tensor) else layout.tensor,
        1 if _experts_problem(shape, layout.experts) else layout.experts,
    )


def part_of_heads(how: Softmax, ranks: int) -> Softmax:
    return replace(how, heads=how.heads // ranks, kv_heads=how.kv_heads // ranks)


def gathered_shape(shape: Shape, layout: Layout) -> Shape:
    """With each layer as one rank computes it. The sizes of the tensors, which say what is stored, stay whole."""
    tensor, experts = split_sizes(shape, layout)

    def part(layer: LayerShape) -> LayerShape:
        away = layer.in_matrices * (tensor - 1) // tensor + layer.in_experts * (experts - 1) // experts
        packed = min(layer.packed, layer.in_experts) * (experts - 1) // experts
        return replace(
            layer,
            mixes=part_of_heads(layer.mixes, tensor) if isinstance(layer.mixes, Softmax) else layer.mixes,
            parameters=layer.parameters - away,
            trained=layer.trained - away * (layer.trained == layer.parameters),
            packed=layer.packed - packed,
            packed_bytes=layer.packed_bytes - layer.packed_bytes * packed // max(1, layer.packed),
            adapted_experts=layer.adapted_experts // experts,
            mlp=layer.mlp // tensor,
        )

    if tensor == experts == 1:
        return shape
    parts = {layer: part(layer) for layer in shape.layers}
    return replace(shape, layers=tuple(parts[layer] for layer in shape.layers), heads=shape.heads // tensor)
