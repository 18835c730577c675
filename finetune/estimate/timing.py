"""An estimate of a run's hours. Ranks move in lock step, so each round of micro-batches takes as long as its slowest.

Only the host's rates were measured. The bandwidths are typical of a node of A100s or H100s with NVLink.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from finetune.batching.step import Work
from finetune.config.layout import local_heads
from finetune.data.steps import Counted, estimate_work, sample_steps
from finetune.engine.attention.mixer import Softmax
from finetune.engine.flops import ahead_flops, forward_flops, needed_flops, recomputed_flops
from finetune.engine.memory import FP32, Demand, MemoryModel
from finetune.engine.parallel.splitting import gathered_shape, split_sizes
from finetune.engine.recompute import MemoryPlan
from finetune.engine.shape import LayerShape, Shape
from finetune.estimate.kernel_use import Slowdown
from finetune.learner.objectives.base import Objective
from finetune.run.run import Run

# Bytes per second.
WITHIN_NODE = 150e9  # for each GPU
BETWEEN_NODES = 50e9  # for each node
TO_HOST = 12e9  # for each GPU, while all of them copy
# Seconds for each parameter, on one core of the host.
HOST_OPTIMIZER = 0.65e-9  # fused AdamW
HOST_CLIPPING = 0.65e-9  # the gradient's norm, and its scaling
HOST_ADDITION = 0.9e-9  # receiving a gradient in new memory, and adding it to the one that is there


@dataclass(frozen=True)
class Speed:
    flops: float  # per second, that one GPU reaches with its best attention kernel
    attention: Slowdown = field(default_factory=Slowdown)


def _trained(run: Run) -> list[Counted]:
    return sample_steps(run.train, run.order, run.planner, run.schedule.steps, _own(run))


def _own(run: Run) -> Objective | None:
    return None if run.objective.is_plain else run.objective


def _forward_passes(run: Run) -> dict[str, tuple[Run, list[list[Work]], float]]:
    """What runs forward beside training: on whose model, a sample of its rounds, and how many times as much in all."""
    steps, passes = run.schedule.steps, {}
    sample = sample_steps(run.train, run.order, run.planner, steps) if run.objective.scores_first else _trained(run)
    rounds = [
        shares
        for step in sample
        for shares, waits in zip(step.shares, step.waiting, strict=True)
        if waits or run.objective.scores_first
    ]
    if rounds:
        passes["scoring"] = run, rounds, steps / len(sample)
    if run.scoring and run.objective.second_model:
        once = min(steps, run.order.steps_per_epoch)
        sample = sample_steps(
            run.train, run.order, run.scoring.planner, once, None if run.objective.scores_first else _own(run)
        )
        passes[run.objective.second_model.role] = (
            run.scoring,
            [x for step in sample for x in step.shares],
            once / len(sample),
        )
    return passes


def run_flops(run: Run, levels: tuple[str, ...]) -> dict[str, float]:
    trained = estimate_work(run.train, run.order, run.planner, run.schedule.steps, _own(run))
    flops = {
        "arithmetic": needed_flops(run.shape, trained),
        "recomputation": recomputed_flops(run.shape, trained, levels),
    }
    if trained.stored_tokens:
        flops["chunks"] = ahead_flops(run.shape, trained)
    for name, (whose, rounds, times) in _forward_passes(run).items():
        flops[name] = times * sum(forward_flops(whose.shape, work) for shares in rounds for work in shares)
    if head := math.prod(run.second_head):
        flops["arithmetic"] += 2 * head * trained.computed_targets
    return flops


@dataclass(frozen=True)
class Clock:
    run: Run
    memory: MemoryPlan
    per_node: int
    speed: Speed

    @property
    def _width(self) -> int:
        return 2 if self.run.recipe.bf16 else FP32

    @cached_property
    def _shape(self) -> Shape:
        return gathered_shape(self.run.shape, self.run.layout)

    def _computing(self, flops: float) -> float:
        """A sequence group's seconds. Ranks beyond the number of heads hold only padding, and are no help."""
        heads, layout = self._shape.heads, self.run.layout
        busy = self.run.shape.heads / -(-heads // layout.ulysses) * layout.ring
        return flops / (self.speed.flops * busy)

    def exchanged(self, work: Work) -> float:
        """The bytes that a rank sends to the others of its Ulysses group: a mixer's inputs, output and gradients."""
        shape, layout, total = self._shape, self.run.layout, 0.0
        graded, last = work.computed_tokens - work.frozen_tokens, len(shape.layers) - 1
        passing = work.computed_tokens + work.stored_tokens + graded  # forward, ahead and backward
        for number, (layer, level) in enumerate(zip(shape.layers, self.memory.levels, strict=True)):
            if isinstance(how := layer.mixes, Softmax):
                heads, kv_heads = local_heads(how.heads, how.kv_heads, layout.ulysses)
                inputs, output = (heads + 2 * kv_heads) * how.dim * self._width, heads * how.dim * self._width
            else:
                own = -(-how.heads // layout.ulysses)
                inputs = own * (sum(how.channels) * self._width + 2 * how.group * FP32)
                output = own * how.channels[2] * self._width
            if number == last and not layer.recurrence:  # only the targets have queries and outputs there
                total += passing * (inputs - output) + 4 * work.computed_targets * output
                continue
            again = 0 if level in ("none", "light") else inputs + (0 if layer.recurrence else output)
            total += passing * (inputs + output) + graded * again
        return total / layout.ring * (1 - 1 / layout.ulysses)

    def _passes(self, work: Work) -> list[tuple[LayerShape, float, float, float]]:
        """For each layer, how many of a rank's tokens it finishes forward, backward, and again for backward."""
        graded, each, count = work.computed_tokens - work.frozen_tokens, [], self.run.layout.sequence
        for number, (layer, level) in enumerate(zip(self._shape.layers, self.memory.levels, strict=True), 1):
            is_last = number == len(self._shape.layers)
            forward, backward = (
                (work.computed_targets,) * 2 if is_last else (work.computed_tokens + work.stored_tokens, graded)
            )
            again = backward * (0 if level == "none" else 1.5 if level == "sparse" and not is_last else 1)
            each.append((layer, forward / count, backward / count, again / count))
        return each

    def added_up(self, work: Work) -> float:
        """The bytes that a rank sends within its tensor group. Running again, a written-out MLP needs no sum."""
        ranks, shape = self.run.layout.tensor, self._shape
        sums = sum(
            2 * (forward + backward) + again * (1 if shape.family.written_out and not layer.experts else 2)
            for layer, forward, backward, again in self._passes(work)
        )
        return sums * shape.hidden * self._width * 2 * (1 - 1 / ranks)

    def routed(self, work: Work) -> float:
        """The bytes that a rank sends to other ranks' experts and back, if the routing is even."""
        layout = self.run.layout
        copies = sum(layer.experts * sum(tokens) for layer, *tokens in self._passes(work)) / layout.tensor
        return 2 * copies * self._shape.hidden * self._width * (1 - 1 / layout.experts)

    def _link(self, neighbours: int) -> float:
        """For each rank, where all ranks of a node send at once."""
        return WITHIN_NODE if neighbours <= self.per_node else BETWEEN_NODES / self.per_node

    def _exchanging(self, work: Work) -> float:
        """Nothing hides these."""
        layout = self.run.layout
        by_heads = self.exchanged(work) / self._link(layout.ulysses * layout.tensor)
        return by_heads + self.added_up(work) / WITHIN_NODE + self.routed(work) / self._link(layout.experts)

    @cached_property
    def _units(self) -> list[tuple[int, float, float, float]]:
        """FSDP's kinds of weight: in how many parts each is split, and a part's bytes: stored, resharded, trained."""
        shape, (tensor, experts) = self.run.shape, split_sizes(self.run.shape, self.run.layout)
        units: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(3))
        units[1] += self._width * shape.outer_parameters, 0, FP32 * shape.outer_trained
        for number, layer in enumerate(shape.layers, 1):
            reshards = "shard_grad_op" not in self.run.recipe.fsdp and number < len(shape.layers)
            rest = layer.parameters - layer.in_matrices - layer.in_experts
            for parts, values in ((tensor, layer.in_matrices), (experts, layer.in_experts), (1, rest)):
                stored = layer.stored_bytes(self._width) * values / layer.parameters / parts
                units[parts] += stored, stored * reshards, FP32 * values / parts * (layer.trained == layer.parameters)
            units[1] += 0, 0, FP32 * layer.trained * (layer.trained < layer.parameters)
        return [(parts, stored, resharded, trained) for parts, (stored, resharded, trained) in units.items()]

    def _sharded(self, work: Work) -> Iterator[tuple[int, float, float]]:
        layout = self.run.layout
        for parts, stored, resharded, trained in self._units:
            shards, reduced = layout.shards_beside(parts), work.chunks * trained
            gathered = work.chunks * (stored + resharded) + work.chunks_ahead * stored
            replicas = layout.ranks // (shards * parts)
            yield parts, (gathered + reduced) * (1 - 1 / shards), 2 * reduced / shards * (1 - 1 / replicas)

    def sharded(self, work: Work) -> tuple[float, float]:
        """The bytes that a rank sends for one micro-batch, within its shard group and to the other replicas.

        For each chunk, the weights are gathered for forward, and again for backward, and the gradients are reduced.
        """
        _, within, between = zip(*self._sharded(work), strict=True)
        return sum(within), sum(between)

    def _sharding(self, work: Work) -> float:
        """Computing hides it. Each ring of ranks crosses between two nodes once, and a node has one for each part."""
        layout, seconds = self.run.layout, 0.0
        for parts, within, between in self._sharded(work):
            rings = min(parts, self.per_node), min(parts * layout.shards_beside(parts), self.per_node)
            for sent, ranks, count in zip((within, between), (layout.shards, layout.ranks), rings, strict=True):
                seconds += sent / (WITHIN_NODE if ranks <= self.per_node else BETWEEN_NODES / count)
        return seconds

    @cached_property
    def _model(self) -> MemoryModel:
        return MemoryModel(self.run.shape, self.run.recipe, self.run.layout, False, Demand())

    def _parking(self, work: Work) -> float:
        """Activations and stored keys go to the host and back. Computing overlaps that, which is not counted on."""
        model, memory = self._model, self.memory
        moved = 2 * model.parked(memory.levels, work.computed_tokens - work.frozen_tokens) / self.run.layout.sequence
        size = memory.chunk_tokens or self.run.planner.max_tokens
        for layer in self._shape.layers[: memory.stores_on_host]:  # each chunk fetches all that it descends from
            keys, owed = model.stored_per_token(layer)
            stored = work.stored_tokens + work.frozen_tokens
            fetched = min(work.computed_pairs / size, work.chunks * stored) if not layer.window else 0
            moved += stored * keys + fetched * (3 * keys + 2 * owed)
        return moved / TO_HOST

    def _offloading(self, rounds: list[Work]) -> float:
        """A rank's weights go to its GPU for each forward and each backward, and its gradients come back.

        The host adds up the gradients of a step's chunks, clips them and steps AdamW, while the GPU waits.
        """
        shape, trained = self.run.shape, self.run.shape.trained_parameters
        weights = (FP32 - self._width) * trained + shape.stored_bytes(self._width)
        moved = sum(work.chunks * (2 * weights + FP32 * trained) + work.chunks_ahead * weights for work in rounds)
        additions = max(0, sum(work.chunks for work in rounds) - 1)
        on_host = trained * (additions * HOST_ADDITION + HOST_CLIPPING + HOST_OPTIMIZER)
        return (moved / TO_HOST + on_host) / self.run.layout.shards

    def training(self, step: Counted) -> dict[str, float]:
        seconds: dict[str, float] = defaultdict(float)
        for shares in step.shares:
            slowest = max(shares, key=lambda work: needed_flops(self.run.shape, work))
            timed = self.speed.attention.applied(slowest)
            needed = self._computing(needed_flops(self.run.shape, timed))
            again = self._computing(recomputed_flops(self.run.shape, slowest, self.memory.levels))
            seconds["arithmetic"] += needed
            seconds["recomputation"] += again
            seconds["chunks"] += (ahead := self._computing(ahead_flops(self.run.shape, timed)))
            unhidden = max(0.0, self._sharding(slowest) - needed - again - ahead)
            seconds["communication"] += self._exchanging(slowest) + unhidden
            seconds["offloaded activations"] += self._parking(slowest)
        seconds["offload"] = self._offloading([each[0] for each in step.shares]) if self.run.recipe.offloads else 0.0
        return seconds

    def scoring(self, rounds: list[list[Work]]) -> float:
        """The seconds of a forward pass."""
        timed = [map(self.speed.attention.applied, shares) for shares in rounds]
        return self._computing(sum(max(forward_flops(self.run.shape, work) for work in shares) for shares in timed))


def run_hours(run: Run, memory: MemoryPlan, per_node: int, speed: Speed) -> dict[str, float]:
    each = list(map(Clock(run, memory, per_node, speed).training, _trained(run)))
    terms = ("arithmetic", "recomputation", "chunks", "communication", "offload", "offloaded activations")
    seconds = {term: sum(step[term] for step in each) * run.schedule.steps / len(each) for term in terms}
    for name, (whose, rounds, times) in _forward_passes(run).items():
        seconds[name] = times * Clock(whose, memory, per_node, speed).scoring(rounds)
    return {term: value / 3600 for term, value in seconds.items()}


def step_traffic(run: Run, memory: MemoryPlan, per_node: int) -> dict[str, int]:
    """The bytes that a rank sends in an average step, by the kind of parallelism."""
    clock, sample = Clock(run, memory, per_node, Speed(1.0)), _trained(run)
    works = [work for step in sample for shares in step.shares for work in shares]
    kinds = {"sequence": clock.exchanged, "tensor": clock.added_up, "experts": clock.routed}
    totals = {name: sum(map(sent, works)) for name, sent in kinds.items()}
    totals["weights"] = sum(sum(clock.sharded(work)) for work in works)
    return {name: round(total / len(sample) / run.layout.data) for name, total in totals.items() if total}
