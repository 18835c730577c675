"""A model of one rank's peak tensor memory. `finetune plan` prints it, and `memory_level: auto` chooses by it."""

from collections import Counter
from dataclasses import dataclass

from finetune.layout import Layout, local_heads
from finetune.model.spec import Shape
from finetune.recipe import Recipe

# The rest of a GPU is left for the allocator's fragments, the driver's context and NCCL's buffers.
USABLE_SHARE = 0.85


@dataclass(frozen=True)
class MemoryPlan:
    levels: tuple[str, ...]  # one per layer
    tile: int  # rows of token-wise work done at once
    loss_chunk: int

    def __str__(self) -> str:
        counts = Counter(self.levels)
        return self.levels[0] if len(counts) == 1 else " + ".join(f"{n} layers {level}" for level, n in counts.items())


@dataclass(frozen=True)
class Footprint:
    """Bytes by part, at the moment when the device holds the most."""

    device: dict[str, int]
    host: dict[str, int]  # per rank

    @property
    def peak(self) -> int:
        return sum(self.device.values())


@dataclass(frozen=True)
class MemoryModel:
    shape: Shape
    recipe: Recipe
    layout: Layout
    on_cpu: bool
    target_share: float  # of a micro-batch's computed tokens, at most

    def plan(self, levels: tuple[str, ...]) -> MemoryPlan:
        # A CPU is fastest on tiles that stay in its cache, and a GPU on large ones.
        tile, logits = (1024, 2**22) if self.on_cpu else (8192, 2**28)
        return MemoryPlan(levels, tile, max(256, min(tile, logits // self.shape.vocabulary)))

    def _kept(self) -> dict[str, float]:
        """Bytes per local token that one layer keeps for backward, at each level."""
        s, width = self.shape, 2 if self.recipe.bf16 else 4
        queries, keys = self._exchanged()
        own = s.heads * s.head_dim
        lean = (s.hidden + own) * width + 4 * queries / s.head_dim
        light = lean + (queries + 2 * keys + (queries if self.layout.ulysses > 1 else 0)) * width
        # An RMS norm keeps its input in fp32, that input normalised, and its output.
        norm = 4 + 2 * width
        none = light - s.hidden * width + 2 * s.hidden * norm + 4 * s.mlp * width
        none += s.head_norms * (own + s.kv_heads * s.head_dim) * (4 + width)
        return {"none": none, "light": light, "lean": lean, "sparse": lean, "offload": 0}

    def _exchanged(self) -> tuple[int, int]:
        """Elements per local token of the queries, and of the keys, once heads are padded or repeated."""
        heads, kv_heads = local_heads(self.shape.heads, self.shape.kv_heads, self.layout.ulysses)
        return heads * self.layout.ulysses * self.shape.head_dim, kv_heads * self.layout.ulysses * self.shape.head_dim

    def _working(self, level: str, rows: int, tile: int) -> float:
        """The most that one layer's backward holds beyond what was kept."""
        s, width = self.shape, 2 if self.recipe.bf16 else 4
        queries, keys = self._exchanged()
        stream = s.hidden * width
        if level == "none":
            return rows * (stream + 2 * s.mlp * width)
        tiled = rows / max(1, -(-rows // tile)) * (6 * s.mlp * width + s.hidden * (4 + 4 * width))
        finish = rows * (2 * stream + s.heads * s.head_dim * width) + tiled + (4 + width) * s.layer_parameters
        # The kernels hold key and value gradients for every query head, and on a GPU fp32 ones for the queries.
        attend = stream + (4 * queries + 2 * keys) * width + (0 if self.on_cpu else 4 * queries + 8 * keys)
        if level != "light":
            attend += (queries + 2 * keys) * width
        if self.layout.ulysses > 1:
            attend += (queries if level == "light" else 3 * queries + 2 * keys) * width
        return max(finish, rows * attend + width * s.layer_parameters)

    def footprint(self, plan: MemoryPlan, tokens: int) -> Footprint:
        s, recipe, width = self.shape, self.recipe, 2 if self.recipe.bf16 else 4
        rows = -(-tokens // self.layout.sequence)
        targets = min(rows, round(tokens * self.target_share))  # one rank may hold them all
        shard = s.parameters // self.layout.shards
        state = {"weights": 4 * shard, "gradients": 4 * shard, "optimizer state": 8 * shard}
        # With real shards, a prefetched layer and the buffer that it arrives in lie beside the current one.
        in_flight = 3 if self.layout.shards > 1 or recipe.offloads else 1
        gathered_layers = s.layers if "shard_grad_op" in recipe.fsdp else min(s.layers, in_flight)
        gathered = width * (s.outer_parameters + gathered_layers * s.layer_parameters)
        head = s.vocabulary * s.hidden

        kept, (_, keys) = self._kept(), self._exchanged()
        inner, last = plan.levels[:-1], "none" if plan.levels[-1] == "none" else "light"
        parked = inner.count("offload")
        saved = rows * (sum(kept[level] for level in inner) + min(parked, 2) * kept["lean"] + 4 * s.head_dim + 16)
        saved -= rows * (max(0, inner.count("sparse") - 1) // 2) * s.hidden * width  # one may be back, rebuilt
        last_saved: float = rows * (s.hidden * (4 + 2 * width if last == "none" else width) + 2 * keys * width)
        last_saved += targets * (kept[last] + s.hidden * (4 + 3 * width))
        chunk = min(targets, plan.loss_chunk)
        reducing = width * head + 4 * s.layer_parameters
        moments = [  # (gathered weights, activations kept, working memory)
            (gathered, saved + last_saved, (4 + width) * head + chunk * s.vocabulary * 8),
            (
                gathered,
                saved + last_saved,
                reducing + self._working(last, targets, plan.tile) + rows * 2 * s.hidden * width,
            ),
            (gathered, saved, reducing + self._working(inner[-1] if inner else last, rows, plan.tile)),
            (0, 0, (width + 4 + 4 / self.layout.shards) * s.outer_parameters),
        ]
        weights, activations, working = map(int, max(moments, key=sum))
        device = {"gathered weights": weights, "kept activations": activations, "working memory": working}
        host = {}
        if parked:  # torch rounds each pinned block up to a power of two
            blocks = (s.hidden * width * rows, s.heads * s.head_dim * width * rows, s.heads * 4 * rows)
            host["offloaded activations"] = parked * sum(
                n if self.on_cpu else 1 << (n - 1).bit_length() for n in blocks
            )
        if recipe.async_save:
            host["checkpoint copy"] = 12 * s.parameters // self.layout.ranks
        return Footprint(device, state | host) if recipe.offloads else Footprint(state | device, host)

    def candidates(self) -> list[MemoryPlan]:
        """From fastest to smallest. Early layers give way first, since their activations wait the longest."""
        count = self.shape.layers
        level = self.recipe.memory_level if self.recipe.gradient_checkpointing else "none"
        if level != "auto":
            return [self.plan((level,) * count)]
        ladder = [("none", "light"), ("light", "lean"), ("lean", "sparse")]
        ladder += [] if self.on_cpu else [("lean", "offload")]  # a CPU has nowhere to offload to
        mixes = [(lower,) * n + (upper,) * (count - n) for upper, lower in ladder for n in range(1, count + 1)]
        return [self.plan(levels) for levels in [("none",) * count, *mixes]]

    def choose(self, tokens: int, capacity: float) -> MemoryPlan:
        """The fastest plan that fits, or else the smallest."""
        plans = self.candidates()
        return next((plan for plan in plans if self.footprint(plan, tokens).peak <= capacity), plans[-1])
