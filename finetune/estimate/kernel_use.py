"""Estimate each attention kernel's share of a run's arithmetic, and how much the slower kernels slow the run.

The shares are counted on the blocks of real step plans, because cuDNN takes only the large ones.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from finetune.batching.blocks import AttentionPass
from finetune.batching.chunks import IDLE
from finetune.batching.lookback import look_back
from finetune.batching.microbatch import MicroBatch
from finetune.batching.step import Work
from finetune.data.steps import plan_rows, sampled_steps
from finetune.engine.attention.kernels.base import BLACKWELL, HOPPER
from finetune.engine.attention.kernels.cudnn import Cudnn, cudnn_key_spans
from finetune.engine.attention.kernels.flash import Flash2
from finetune.engine.attention.mixer import Softmax
from finetune.engine.parallel.apply import planned_requests
from finetune.engine.parallel.backend import ChunkStore, passes_of
from finetune.engine.parallel.splitting import shape_on_one_rank
from finetune.run.run import Run

# These give each kernel's speed as a share of the best kernel's, by the GPU's generation. They are assumptions, not
# measurements.
_FLASH2_SPEED = {HOPPER: 0.55, BLACKWELL: 0.3}
_CUDNN_SPEED = {HOPPER: 0.9, BLACKWELL: 1.0}
_CUDNN_SPEED_ELSEWHERE = 0.8
_SHARE_OF_FLASH2_SPEED = {"efficient": 0.5, "portable": 0.05}
_MOST_STEPS = 16
_MOST_TOKENS = 2**21  # The sample of steps ends once it has so many computed tokens.
_FLOPS_PER_PAIR = 4  # For each channel, the score and the output each take a multiplication and an addition.
_WITH_BACKWARD = 3  # Forward and backward together cost this many times the forward pass.


def relative_speed(kernel: str, generation: int) -> float:
    """Return a kernel's assumed speed, as a share of the best kernel's on that generation of GPU."""
    flash2 = _FLASH2_SPEED.get(generation, 1.0)
    if kernel == Cudnn.name:
        return _CUDNN_SPEED.get(generation, _CUDNN_SPEED_ELSEWHERE)
    if kernel == Flash2.name:
        return flash2
    return flash2 * _SHARE_OF_FLASH2_SPEED[kernel] if kernel in _SHARE_OF_FLASH2_SPEED else 1.0


@dataclass(frozen=True)
class Slowdown:
    """How many times longer attention takes than on the GPU's best kernel."""

    full: float = 1.0  # The factor in the layers without a window.
    windowed: float = 1.0  # The factor in the layers with a sliding window.

    def applied(self, work: Work) -> Work:
        """Return `work` with its query-key pairs scaled to what the best kernel would do in the same time."""
        changes = {}
        for kind in ("computed", "target", "frozen", "stored"):
            for name, factor in ((f"{kind}_pairs", self.full), (f"{kind}_window_pairs", self.windowed)):
                changes[name] = round(getattr(work, name) * factor)
        return replace(work, **changes)


@dataclass(frozen=True)
class KernelUse:
    shares: dict[str, float]  # Each kernel's share of attention's FLOPs, by name, with the largest first.
    slowdown: Slowdown


def _kernel_calls(batch: MicroBatch, window: int | None, is_last: bool) -> Iterator[tuple[AttentionPass, bool]]:
    """Yield each pass that one layer gives its kernel in training, and whether that pass has a backward."""
    store = ChunkStore(batch)
    for chunk_pass, chunk in batch.chunk_passes(backward=True):
        if chunk_pass.chunk == IDLE:
            continue
        active_window = window if window and window < chunk.longest_document else None
        passes = list(passes_of(chunk, active_window, is_last))
        if len(batch.chunks) > 1 and not active_window:  # Each earlier chunk's keys need a separate call.
            divided = look_back(passes, chunk.places, store.shelved(None))
            passes = divided.near + [each for far in divided.far.values() for each in far]
        for each in passes:
            yield each, chunk_pass.has_loss


def _pairs_by_kernel(plan: AttentionPass, kernel: str, width: int) -> Counter[str]:
    """Count a pass's query-key pairs. `width` is the heads of one rank times their size."""
    pairs = Counter[str]()
    sizes = zip(np.diff(plan.queries.offsets).tolist(), np.diff(plan.keys.offsets).tolist(), strict=True)
    for queries, keys in sizes:
        if plan.window:
            all_pairs = int(np.arange(keys - queries + 1, keys + 1).clip(max=plan.window).sum())
        elif plan.causal:
            all_pairs = queries * (queries + 1) // 2
        else:
            all_pairs = queries * keys
        if kernel != Cudnn.name:
            pairs[kernel] += all_pairs
            continue
        cudnn_keys = 0 if plan.window else sum(cudnn_key_spans(queries, keys, plan.causal, width))
        cudnn_pairs = all_pairs * cudnn_keys // keys
        pairs.update({Cudnn.name: cudnn_pairs, Flash2.name: all_pairs - cudnn_pairs})
    return pairs


def _sampled_micro_batches(run: Run) -> Iterator[MicroBatch]:
    """Yield the first rank's micro-batches in a sample of steps. That rank gets the costliest one of each round."""
    steps = sampled_steps(run.train, run.order, run.schedule.steps)
    stride = math.ceil(len(steps) / _MOST_STEPS)
    tokens = 0
    for number in steps[::stride]:
        step = plan_rows(run.train, run.order.rows(number), run.planner, rank=0)
        yield from step.micro_batches
        tokens += step.work.computed_tokens // run.layout.data
        if tokens >= _MOST_TOKENS:
            return


def _slowdown(flops: Counter[str], generation: int) -> float:
    seconds = sum(count / relative_speed(kernel, generation) for kernel, count in flops.items())
    return seconds / flops.total() if flops.total() else 1.0


def kernel_use(run: Run, generation: int) -> KernelUse:
    """Estimate how a run's attention divides among the kernels.

    A `generation` of 0 means an unknown GPU. No shares are given for it, and attention is taken to run at full speed.
    """
    if not generation:
        return KernelUse({}, Slowdown())
    requests = planned_requests(run.shape, run.recipe, run.layout, generation)
    layers = shape_on_one_rank(run.shape, run.layout).layers
    # Layers that attend alike have the same blocks, but for the last, in which only the targets have queries.
    alike = Counter(
        (replace(layer.mixes, sinks=None, source=None), number == len(layers))
        for number, layer in enumerate(layers, 1)
        if isinstance(layer.mixes, Softmax)
    )
    full = Counter[str]()
    windowed = Counter[str]()
    for batch in _sampled_micro_batches(run):
        for (mixer, is_last), layer_count in alike.items():
            request = requests[mixer.kind]
            kernel = Flash2.name if run.layout.ring > 1 else request.likely_kernel
            width = request.need.heads * request.need.head_dim
            flops = windowed if mixer.window else full
            for plan, has_backward in _kernel_calls(batch, mixer.window, is_last):
                per_pair = _FLOPS_PER_PAIR * width * layer_count * (_WITH_BACKWARD if has_backward else 1)
                for name, pairs in _pairs_by_kernel(plan, kernel, width).items():
                    flops[name] += per_pair * pairs
    together = full + windowed
    shares = {kernel: count / together.total() for kernel, count in together.most_common()}
    return KernelUse(shares, Slowdown(_slowdown(full, generation), _slowdown(windowed, generation)))
