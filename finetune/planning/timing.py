"""An estimate of a run's hours. Ranks move in lock step, so each round of micro-batches takes as long as its slowest.

Only the optimizer's rate was measured. The bandwidths are typical of a node of A100s or H100s with NVLink.
"""

from collections import defaultdict
from dataclasses import dataclass

from finetune.batching.step import Step, Work
from finetune.config.layout import local_heads
from finetune.planning.flops import forward_flops, needed_flops, recomputed_flops
from finetune.planning.job import Job
from finetune.planning.memory import FP32
from finetune.planning.work import estimate_work, sample_steps

# Bytes per second.
WITHIN_NODE = 150e9  # for each GPU
BETWEEN_NODES = 50e9  # for each node
TO_HOST = 12e9  # for each GPU, while all of them copy
HOST_OPTIMIZER = 0.65e-9  # seconds per parameter, for fused AdamW on one core


def kept_documents(job: Job) -> float:
    return job.recipe.selection_ratio if job.teacher and job.recipe.selection_scheme == "batch" else 1.0


def _teacher_steps(job: Job) -> int:
    return min(job.schedule.steps, job.order.steps_per_epoch)


def run_flops(job: Job, levels: tuple[str, ...]) -> dict[str, float]:
    data, steps = (job.train, job.order, job.planner), job.schedule.steps
    trained = estimate_work(*data, steps, kept_documents(job))
    flops = {
        "arithmetic": needed_flops(job.shape, trained),
        "recomputation": recomputed_flops(job.shape, trained, levels),
    }
    if teacher := job.teacher:
        flops["scoring"] = forward_flops(job.shape, estimate_work(*data, steps))
        once = estimate_work(job.train, job.order, teacher.planner, _teacher_steps(job))
        flops["teacher"] = forward_flops(teacher.shape, once)
    return flops


@dataclass(frozen=True)
class Clock:
    job: Job
    levels: tuple[str, ...]
    per_node: int
    flops: float  # per second, that one GPU reaches

    @property
    def _width(self) -> int:
        return 2 if self.job.recipe.bf16 else FP32

    def _computing(self, flops: float) -> float:
        """A sequence group's seconds. Ranks beyond the number of heads hold only padding, and are no help."""
        shape, layout = self.job.shape, self.job.layout
        busy = shape.heads / local_heads(shape.heads, shape.kv_heads, layout.ulysses)[0] * layout.ring
        return flops / (self.flops * busy)

    def _exchanging(self, work: Work) -> float:
        """Queries, keys, values and outputs between a sequence group's ranks, and their gradients. Nothing hides it."""
        shape, layout = self.job.shape, self.job.layout
        heads, kv_heads = local_heads(shape.heads, shape.kv_heads, layout.ulysses)
        passes = sum(2 if level in ("none", "light") else 3 for level in self.levels)
        sent = work.computed_tokens / layout.ring * 2 * (heads + kv_heads) * shape.head_dim * self._width * passes
        link = WITHIN_NODE if layout.ulysses <= self.per_node else BETWEEN_NODES / self.per_node
        return sent * (1 - 1 / layout.ulysses) / link

    def _sharding(self) -> float:
        """Gathering the weights twice and reducing the gradients, for one micro-batch. Computing hides it."""
        shape, layout = self.job.shape, self.job.layout
        gathered, reduced = 2 * self._width * shape.parameters, FP32 * shape.trained_parameters
        within = (gathered + reduced) * (1 - 1 / layout.shards)
        among_replicas = 2 * reduced * (1 - layout.shards / layout.ranks)
        links = [WITHIN_NODE if ranks <= self.per_node else BETWEEN_NODES for ranks in (layout.shards, layout.ranks)]
        return within / links[0] + among_replicas / links[1]

    def _offloading(self, rounds: int) -> float:
        """A rank's weights go to its GPU twice for each micro-batch, and its gradients come back."""
        shape, trained = self.job.shape, self.job.shape.trained_parameters
        moved = 3 * FP32 * trained + 2 * self._width * (shape.parameters - trained)
        return (rounds * moved / TO_HOST + trained * HOST_OPTIMIZER) / self.job.layout.shards

    def training(self, step: Step) -> dict[str, float]:
        seconds: dict[str, float] = defaultdict(float)
        for shares in step.shares:
            slowest = max(shares, key=lambda work: needed_flops(self.job.shape, work))
            needed = self._computing(needed_flops(self.job.shape, slowest))
            again = self._computing(recomputed_flops(self.job.shape, slowest, self.levels))
            seconds["arithmetic"] += needed
            seconds["recomputation"] += again
            seconds["communication"] += self._exchanging(slowest) + max(0.0, self._sharding() - needed - again)
        seconds["offload"] = self._offloading(len(step.shares)) if self.job.recipe.offloads else 0.0
        return seconds

    def scoring(self, steps: int) -> float:
        """The seconds of a forward pass over so many steps."""
        job = self.job
        sample = sample_steps(job.train, job.order, job.planner, steps)
        flops = sum(max(forward_flops(job.shape, work) for work in shares) for step in sample for shares in step.shares)
        return self._computing(flops) * steps / len(sample)


def run_hours(job: Job, levels: tuple[str, ...], per_node: int, flops: float) -> dict[str, float]:
    clock, steps = Clock(job, levels, per_node, flops), job.schedule.steps
    each = [
        clock.training(step) for step in sample_steps(job.train, job.order, job.planner, steps, kept_documents(job))
    ]
    terms = ("arithmetic", "recomputation", "communication", "offload")
    seconds = {term: sum(step[term] for step in each) * steps / len(each) for term in terms}
    if job.teacher:
        seconds["scoring"] = clock.scoring(steps)
        seconds["teacher"] = Clock(job.teacher, (), per_node, flops).scoring(_teacher_steps(job))
    return {term: value / 3600 for term, value in seconds.items()}
