"""Arithmetic that a step needs, and what common GPUs can do."""

from dataclasses import dataclass

from finetune.batching.step import Work
from finetune.errors import UserError, nearest
from finetune.model.config import Shape


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int  # bytes that a process can address, which is a little under the name's figure
    flops: float  # dense bf16, from the maker's data sheet


GPUS = [
    Gpu(name, int(gibibytes * 2**30), teraflops * 1e12)
    for name, gibibytes, teraflops in [
        ("A100-80GB", 79.1, 312), ("A100-40GB", 39.4, 312), ("H100-80GB", 79.1, 989), ("H100-PCIe", 79.1, 756),
        ("H100-NVL", 93.0, 835), ("H200", 139.7, 989), ("H200-NVL", 139.7, 835), ("GH200", 94.5, 989),
        ("B200", 178.0, 2250), ("L40S", 44.3, 362), ("A40", 44.3, 150), ("RTX-A6000", 47.4, 155),
        ("RTX-4090", 23.5, 165), ("MI300X", 191.0, 1307),
    ]
]  # fmt: skip


def _words(name: str) -> set[str]:
    return set(name.upper().replace("-", " ").split())


def recognise(device_name: str) -> Gpu | None:
    """The entry whose words are all in a driver's name for a device, such as `NVIDIA A100-SXM4-80GB`."""
    matches = [gpu for gpu in GPUS if _words(gpu.name) <= _words(device_name) and "MIG" not in _words(device_name)]
    return max(matches, key=lambda gpu: len(gpu.name), default=None)


def find_gpu(name: str) -> Gpu:
    if gpu := recognise(name) or recognise(f"{name} 80GB"):
        return gpu
    names = [gpu.name for gpu in GPUS]
    raise UserError(f"The GPU '{name}' is not known.{nearest(name.upper(), names)} Choose from: {', '.join(names)}.")


def pair_cost(shape: Shape) -> float:
    """The work of one query-key pair, as a share of the matrix work of one token."""
    return 4 * shape.heads * shape.head_dim / (2 * shape.layer_parameters)


def needed_flops(shape: Shape, work: Work) -> float:
    """Forward, and twice that for backward. Nothing that is shared, skipped, padded or recomputed counts."""
    pair = 4 * shape.heads * shape.head_dim
    inner = (shape.layers - 1) * (2 * shape.layer_parameters * work.computed_tokens + pair * work.computed_pairs)
    at_targets = shape.layer_parameters - shape.kv_parameters + shape.vocabulary * shape.hidden
    last = 2 * shape.kv_parameters * work.computed_tokens + 2 * at_targets * work.computed_targets
    return 3.0 * (inner + last + pair * work.target_pairs)


def executed_flops(shape: Shape, work: Work, levels: tuple[str, ...]) -> float:
    """What is needed, plus the matrix products that each memory level repeats."""
    queries = shape.hidden * shape.heads * shape.head_dim
    light = queries + 2 * shape.hidden * shape.mlp + (queries + shape.kv_parameters // 2 if shape.head_norms else 0)
    lean = light + queries + shape.kv_parameters
    again = sum({"none": 0, "light": light}.get(level, lean) for level in levels[:-1])
    again += levels[:-1].count("sparse") // 2 * (queries + 3 * shape.hidden * shape.mlp)
    return needed_flops(shape, work) + 2.0 * again * work.computed_tokens


def stock_flops(shape: Shape, work: Work, layer_forwards: int = 1) -> float:
    """The stock model's forward and backward, with each document whole and logits at every position."""
    layer = 2 * shape.layer_parameters * work.tokens + 4 * shape.heads * shape.head_dim * work.pairs
    return (layer_forwards + 2.0) * shape.layers * layer + 6.0 * shape.vocabulary * shape.hidden * work.tokens


def plain_flops(shape: Shape, work: Work) -> float:
    """What the usual trainer executes: the stock model, with every layer's forward run twice."""
    return stock_flops(shape, work, layer_forwards=2)
