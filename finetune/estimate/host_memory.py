"""This module estimates the host memory that one node of a run needs."""

import torch

from finetune.engine.fitting import PROCESS_BYTES
from finetune.engine.memory import FP32, Footprint
from finetune.engine.parallel.apply import compute_dtype
from finetune.models.rounding import Rounding
from finetune.run.run import Run

_EXPORT_COPIES = 3  # The export holds its largest tensor as it is rounded, padded and gathered.


def host_memory(run: Run, footprint: Footprint, per_node: int, on_cpu: bool) -> dict[str, int]:
    """Return the bytes that one node needs in host memory, by part and as a "total"."""
    per_rank = {**footprint.host, "processes": PROCESS_BYTES}
    if on_cpu:
        per_rank["tensors"] = footprint.peak
    rounding = Rounding(getattr(torch, run.export_dtype), run.recipe.export_rounding == "stochastic")
    if run.validation and rounding.changes_the_model(compute_dtype(run.recipe)):
        per_rank["copy during validation"] = FP32 * run.shape.trained_parameters // run.layout.shards
    if run.recipe.kl_coefficient:
        per_rank["starting weights"] = FP32 * run.shape.trained_parameters // run.layout.shards
    parts = {part: per_node * count for part, count in per_rank.items()}
    export_width = FP32 if run.export_dtype == "float32" else 2
    parts["export"] = _EXPORT_COPIES * max(run.shape.trained_sizes, default=0) * export_width
    return parts | {"total": sum(parts.values())}


def host_room(run: Run, per_node: int, host: float) -> float:
    """Return the bytes that a node's memory leaves for each rank's tensors."""
    without_tensors = host_memory(run, Footprint({}, {}), per_node, on_cpu=False)["total"]
    return (host - without_tensors) / per_node
