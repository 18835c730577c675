"""Estimate a run's FLOPs, hours and traffic from the counted work of a sample of its steps.

Ranks move in lock step, so each round of micro-batches takes as long as its slowest micro-batch.

Only the host's rates were measured. The bandwidths are typical of a node of A100s or H100s with NVLink.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from finetune.batching.step import Work
from finetune.config.layout import local_heads
from finetune.data.steps import Counted, estimate_work, sample_steps
from finetune.engine.attention.mixer import Softmax
from finetune.engine.flops import ahead_flops, forward_flops, needed_flops, recomputed_flops
from finetune.engine.memory import FP32, Demand, MemoryModel
from finetune.engine.parallel.splitting import shape_on_one_rank, split_sizes
from finetune.engine.recompute import MemoryPlan
from finetune.engine.shape import LayerShape, Shape
from finetune.estimate.kernel_use import Slowdown
from finetune.learner.objectives.base import Objective
from finetune.run.run import Run

UTILISATION = 0.4  # The share of a GPU's peak FLOPs that a run is assumed to reach.
# These bandwidths are in bytes per second.
WITHIN_NODE = 150e9  # Each GPU has this much.
BETWEEN_NODES = 50e9  # Each node has this much.
TO_HOST = 12e9  # Each GPU has this much while all of them copy.
# These are the seconds for each parameter, on one core of the host.
HOST_OPTIMIZER = 0.65e-9  # Fused AdamW takes a step.
HOST_CLIPPING = 0.65e-9  # The gradient's norm is taken, and the gradient is scaled.
HOST_ADDITION = 0.9e-9  # A gradient is received in new memory, and added to the one that is there.

_BF16 = 2  # The bytes of one value.
_SPARSE_REPEATS = 1.5  # At the memory level `sparse`, a layer runs again this many times on average.
_SECONDS_PER_HOUR = 3600


@dataclass(frozen=True)
class Speed:
    flops: float  # The FLOPs per second that one GPU reaches with its best attention kernel.
    attention: Slowdown = field(default_factory=Slowdown)


class _ForwardOnly(NamedTuple):
    """Forward passes that run beside training."""

    run: Run  # The run whose model makes the passes.
    rounds: list[list[Work]]  # For each round of a sample, each data group's work.
    scale: float  # The whole run has this many times the sample's work.


class _LayerTokens(NamedTuple):
    """How many of a rank's tokens a layer finishes."""

    layer: LayerShape
    forward: float
    backward: float
    recomputed: float


class _Weights(NamedTuple):
    """All weights that are split into equally many parts before FSDP shards them. The bytes are of one part."""

    parts: int
    stored: float  # The bytes that are gathered for a forward pass.
    resharded: float  # The bytes that are gathered again for a backward pass.
    trained: float  # The bytes of the gradients.


def _special_objective(run: Run) -> Objective | None:
    """Return the run's objective, or None if it is the plain one, which changes nothing in a step's work."""
    return None if run.objective.is_plain else run.objective


def _training_sample(run: Run) -> list[Counted]:
    return sample_steps(run.train, run.order, run.planner, run.schedule.steps, _special_objective(run))


def _forward_passes(run: Run) -> dict[str, _ForwardOnly]:
    """Return what runs forward beside training, by its name in the estimate."""
    steps = run.schedule.steps
    scores_first = run.objective.scores_first
    passes = {}
    sample = sample_steps(run.train, run.order, run.planner, steps) if scores_first else _training_sample(run)
    rounds = [
        shares
        for step in sample
        for shares, waits in zip(step.shares, step.waiting, strict=True)
        if waits or scores_first
    ]
    if rounds:
        passes["scoring"] = _ForwardOnly(run, rounds, steps / len(sample))
    if run.scoring and run.objective.second_model:
        scored_steps = min(steps, run.order.steps_per_epoch)  # A second model scores each row only once.
        if run.recipe.scorer:
            scored_steps = steps
        objective = None if scores_first else _special_objective(run)
        sample = sample_steps(run.scoring.train, run.order, run.scoring.planner, scored_steps, objective)
        rounds = [shares for step in sample for shares in step.shares]
        passes[run.objective.second_model.role] = _ForwardOnly(run.scoring, rounds, scored_steps / len(sample))
    return passes


def run_flops(run: Run, levels: tuple[str, ...]) -> dict[str, float]:
    """Return a whole run's FLOPs, by what they are spent on. `levels` has each layer's memory level."""
    trained = estimate_work(run.train, run.order, run.planner, run.schedule.steps, _special_objective(run))
    flops = {
        "arithmetic": needed_flops(run.shape, trained),
        "recomputation": recomputed_flops(run.shape, trained, levels),
    }
    if trained.stored_tokens:
        flops["chunks"] = ahead_flops(run.shape, trained)
    for name, passes in _forward_passes(run).items():
        sampled = sum(forward_flops(passes.run.shape, work) for shares in passes.rounds for work in shares)
        flops[name] = passes.scale * sampled
    second_head_parameters = math.prod(run.second_head)
    if second_head_parameters:
        flops["arithmetic"] += 2 * second_head_parameters * trained.computed_targets
    return flops


@dataclass(frozen=True)
class Clock:
    """Turns the work of a micro-batch into the bytes that a rank sends, and into seconds."""

    run: Run
    memory: MemoryPlan
    per_node: int  # The ranks on each node.
    speed: Speed

    @property
    def _width(self) -> int:
        """The bytes of one value in the compute type."""
        return _BF16 if self.run.recipe.bf16 else FP32

    @cached_property
    def _shape(self) -> Shape:
        return shape_on_one_rank(self.run.shape, self.run.layout)

    def _compute_seconds(self, flops: float) -> float:
        """Return a sequence group's seconds. Ranks beyond the number of heads hold only padding, and are no help."""
        layout = self.run.layout
        heads_per_rank = math.ceil(self._shape.heads / layout.ulysses)
        busy_ranks = self.run.shape.heads / heads_per_rank * layout.ring
        return flops / (self.speed.flops * busy_ranks)

    def _mixer_bytes(self, layer: LayerShape) -> tuple[int, int]:
        """Return the bytes of one token's inputs to a layer's mixer, and of its output, for one rank's heads."""
        mixer = layer.mixes
        ulysses = self.run.layout.ulysses
        if isinstance(mixer, Softmax):
            heads, kv_heads = local_heads(mixer.heads, mixer.kv_heads, ulysses)
            inputs = (heads + 2 * kv_heads) * mixer.dim * self._width
            output = heads * mixer.dim * self._width
        else:
            heads = math.ceil(mixer.heads / ulysses)
            inputs = heads * (sum(mixer.channels) * self._width + 2 * mixer.group * FP32)
            output = heads * mixer.channels[2] * self._width
        return inputs, output

    def exchanged(self, work: Work) -> float:
        """Return the bytes that a rank sends within its Ulysses group: the mixers' inputs, outputs and gradients."""
        layout = self.run.layout
        last = len(self._shape.layers) - 1
        backward_tokens = work.computed_tokens - work.frozen_tokens
        passing_tokens = work.computed_tokens + work.stored_tokens + backward_tokens
        total = 0.0
        for number, (layer, level) in enumerate(zip(self._shape.layers, self.memory.levels, strict=True)):
            inputs, output = self._mixer_bytes(layer)
            if number == last and not layer.recurrence:  # Only the targets have queries and outputs there.
                total += passing_tokens * (inputs - output) + 4 * work.computed_targets * output
                continue
            if level in ("none", "light"):
                sent_again = 0
            elif layer.recurrence:
                sent_again = inputs
            else:
                sent_again = inputs + output
            total += passing_tokens * (inputs + output) + backward_tokens * sent_again
        return total / layout.ring * (1 - 1 / layout.ulysses)

    def _layer_tokens(self, work: Work) -> Iterator[_LayerTokens]:
        ranks = self.run.layout.sequence
        for number, (layer, level) in enumerate(zip(self._shape.layers, self.memory.levels, strict=True), 1):
            is_last = number == len(self._shape.layers)
            if is_last:
                forward = backward = work.computed_targets
            else:
                forward = work.computed_tokens + work.stored_tokens
                backward = work.computed_tokens - work.frozen_tokens
            if level == "none":
                recomputed = 0.0
            elif level == "sparse" and not is_last:
                recomputed = backward * _SPARSE_REPEATS
            else:
                recomputed = backward
            yield _LayerTokens(layer, forward / ranks, backward / ranks, recomputed / ranks)

    def added_up(self, work: Work) -> float:
        """Return the bytes that a rank sends within its tensor group, which sums after attention and after the MLP."""
        shape = self._shape
        summed_tokens = []
        for layer, forward, backward, recomputed in self._layer_tokens(work):
            # When it runs again, a written-out MLP needs no sum.
            sums_again = 1 if shape.family.written_out and not layer.experts else 2
            summed_tokens.append(2 * (forward + backward) + recomputed * sums_again)
        return sum(summed_tokens) * shape.hidden * self._width * 2 * (1 - 1 / self.run.layout.tensor)

    def routed(self, work: Work) -> float:
        """Return the bytes that a rank sends to other ranks' experts and back, if the routing is even."""
        layout = self.run.layout
        copies = sum(layer.experts * sum(tokens) for layer, *tokens in self._layer_tokens(work)) / layout.tensor
        return 2 * copies * self._shape.hidden * self._width * (1 - 1 / layout.experts)

    def _bandwidth(self, neighbours: int) -> float:
        """Return a rank's bandwidth in a group of so many adjacent ranks, when all ranks of a node send at once."""
        return WITHIN_NODE if neighbours <= self.per_node else BETWEEN_NODES / self.per_node

    def _exchange_seconds(self, work: Work) -> float:
        """Return the seconds of sequence, tensor and expert parallelism. No computing hides their exchanges."""
        layout = self.run.layout
        sequence = self.exchanged(work) / self._bandwidth(layout.ulysses * layout.tensor)
        tensor = self.added_up(work) / WITHIN_NODE
        experts = self.routed(work) / self._bandwidth(layout.experts)
        return sequence + tensor + experts

    @cached_property
    def _weights(self) -> list[_Weights]:
        """The kinds of weight that FSDP handles."""
        shape = self.run.shape
        tensor, experts = split_sizes(shape, self.run.layout)
        # For each number of parts, the bytes are (stored, resharded, trained).
        totals: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(3))
        totals[1] += (self._width * shape.outer_parameters, 0, FP32 * shape.outer_trained)
        for number, layer in enumerate(shape.layers, 1):
            reshards = "shard_grad_op" not in self.run.recipe.fsdp and number < len(shape.layers)
            rest = layer.parameters - layer.in_matrices - layer.in_experts
            for parts, values in ((tensor, layer.in_matrices), (experts, layer.in_experts), (1, rest)):
                stored = layer.stored_bytes(self._width) * values / layer.parameters / parts
                resharded = stored if reshards else 0.0
                trained = FP32 * values / parts if layer.trained == layer.parameters else 0.0
                totals[parts] += (stored, resharded, trained)
            if layer.trained < layer.parameters:  # An adapter's weights are counted as not split.
                totals[1] += (0, 0, FP32 * layer.trained)
        return [_Weights(parts, *counts) for parts, counts in totals.items()]

    def _sharded_by_parts(self, work: Work) -> Iterator[tuple[int, float, float]]:
        """Yield, for each kind of weight, its number of parts and its share of the two counts of `sharded`."""
        layout = self.run.layout
        for parts, stored, resharded, trained in self._weights:
            shards = layout.shards_beside(parts)
            replicas = layout.ranks // (shards * parts)
            gathered = work.chunks * (stored + resharded) + work.chunks_ahead * stored
            reduced = work.chunks * trained
            within_shards = (gathered + reduced) * (1 - 1 / shards)
            between_replicas = 2 * reduced / shards * (1 - 1 / replicas)
            yield parts, within_shards, between_replicas

    def sharded(self, work: Work) -> tuple[float, float]:
        """Return the bytes that a rank sends for one micro-batch, within its shard group and to the other replicas.

        For each chunk, the weights are gathered for forward, and again for backward, and the gradients are reduced.
        """
        _, within, between = zip(*self._sharded_by_parts(work), strict=True)
        return sum(within), sum(between)

    def _sharding_seconds(self, work: Work) -> float:
        """Return the seconds of FSDP's collectives, which computing can hide."""
        layout = self.run.layout

        def bandwidth(ranks: int, rings: int) -> float:
            # Each ring of ranks crosses between two nodes once, and a node has a ring for each part.
            return WITHIN_NODE if ranks <= self.per_node else BETWEEN_NODES / min(rings, self.per_node)

        seconds = 0.0
        for parts, within, between in self._sharded_by_parts(work):
            seconds += within / bandwidth(layout.shards, rings=parts)
            seconds += between / bandwidth(layout.ranks, rings=parts * layout.shards_beside(parts))
        return seconds

    @cached_property
    def _memory_model(self) -> MemoryModel:
        return MemoryModel(self.run.shape, self.run.recipe, self.run.layout, False, Demand())

    def _parking_seconds(self, work: Work) -> float:
        """Return the seconds in which activations and stored keys go to the host and back.

        Computing overlaps those copies, but the estimate does not count on that.
        """
        model = self._memory_model
        backward_tokens = work.computed_tokens - work.frozen_tokens
        moved = 2 * model.parked(self.memory.levels, backward_tokens) / self.run.layout.sequence
        chunk_tokens = self.memory.chunk_tokens or self.run.planner.max_tokens
        stored = work.stored_tokens + work.frozen_tokens
        for layer in self._shape.layers[: self.memory.stores_on_host]:
            key_bytes, gradient_bytes = model.stored_per_token(layer)
            # Each chunk fetches all the tokens that it descends from.
            fetched = 0 if layer.window else min(work.computed_pairs / chunk_tokens, work.chunks * stored)
            moved += stored * key_bytes + fetched * (3 * key_bytes + 2 * gradient_bytes)
        return moved / TO_HOST

    def _offload_seconds(self, rounds: list[Work]) -> float:
        """Return the seconds that a step loses because its weights and optimizer state lie on the host.

        A rank's weights go to its GPU for each forward and each backward, and its gradients come back. The host adds up
        the gradients of a step's chunks, clips them and steps AdamW, while the GPU waits.
        """
        trained = self.run.shape.trained_parameters
        weights = (FP32 - self._width) * trained + self.run.shape.stored_bytes(self._width)
        moved = sum(work.chunks * (2 * weights + FP32 * trained) + work.chunks_ahead * weights for work in rounds)
        additions = max(0, sum(work.chunks for work in rounds) - 1)
        on_host = trained * (additions * HOST_ADDITION + HOST_CLIPPING + HOST_OPTIMIZER)
        return (moved / TO_HOST + on_host) / self.run.layout.shards

    def training(self, step: Counted) -> dict[str, float]:
        """Return a training step's seconds, by what they are spent on."""
        shape = self.run.shape
        seconds: dict[str, float] = defaultdict(float)
        for shares in step.shares:
            slowest = max(shares, key=lambda work: needed_flops(shape, work))
            slowed = self.speed.attention.applied(slowest)
            needed = self._compute_seconds(needed_flops(shape, slowed))
            recomputed = self._compute_seconds(recomputed_flops(shape, slowest, self.memory.levels))
            ahead = self._compute_seconds(ahead_flops(shape, slowed))
            unhidden = max(0.0, self._sharding_seconds(slowest) - needed - recomputed - ahead)
            seconds["arithmetic"] += needed
            seconds["recomputation"] += recomputed
            seconds["chunks"] += ahead
            seconds["communication"] += self._exchange_seconds(slowest) + unhidden
            seconds["offloaded activations"] += self._parking_seconds(slowest)
        first_group = [shares[0] for shares in step.shares]
        seconds["offload"] = self._offload_seconds(first_group) if self.run.recipe.offloads else 0.0
        return seconds

    def scoring(self, rounds: list[list[Work]]) -> float:
        """Return the seconds of a forward pass through the rounds."""

        def flops(work: Work) -> float:
            return forward_flops(self.run.shape, self.speed.attention.applied(work))

        return self._compute_seconds(sum(max(map(flops, shares)) for shares in rounds))


def run_hours(run: Run, memory: MemoryPlan, per_node: int, speed: Speed) -> dict[str, float]:
    """Return a whole run's hours, by what they are spent on."""
    clock = Clock(run, memory, per_node, speed)
    sample = [clock.training(step) for step in _training_sample(run)]
    parts = ("arithmetic", "recomputation", "chunks", "communication", "offload", "offloaded activations")
    seconds = {part: sum(step[part] for step in sample) * run.schedule.steps / len(sample) for part in parts}
    for name, passes in _forward_passes(run).items():
        seconds[name] = passes.scale * Clock(passes.run, memory, per_node, speed).scoring(passes.rounds)
    return {part: value / _SECONDS_PER_HOUR for part, value in seconds.items()}


def step_traffic(run: Run, memory: MemoryPlan, per_node: int) -> dict[str, int]:
    """Return the bytes that a rank sends in an average step, by the kind of parallelism."""
    clock = Clock(run, memory, per_node, Speed(1.0))  # The speed does not affect the bytes.
    sample = _training_sample(run)
    micro_batches = [work for step in sample for shares in step.shares for work in shares]
    totals = {
        "sequence": sum(map(clock.exchanged, micro_batches)),
        "tensor": sum(map(clock.added_up, micro_batches)),
        "experts": sum(map(clock.routed, micro_batches)),
        "weights": sum(sum(clock.sharded(work)) for work in micro_batches),
    }
    return {name: round(total / len(sample) / run.layout.data) for name, total in totals.items() if total}
