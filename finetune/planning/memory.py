"""A model of one rank's peak tensor memory. `finetune plan` prints it, and `memory_level: auto` chooses by it."""

from dataclasses import dataclass

from finetune.config.layout import Layout, local_heads
from finetune.config.recipe import Recipe
from finetune.model.config import Shape
from finetune.model.recompute import MemoryPlan

# The rest of a GPU is left for the allocator's fragments, the driver's context and NCCL's buffers.
USABLE_SHARE = 0.85
FP32, INT64 = 4, 8  # bytes
ADAM_MOMENTS = 2
CHECKPOINT_BYTES = (1 + ADAM_MOMENTS) * FP32  # per parameter
_MULTIPROCESSORS = 132  # of an H100, which has the most of the common cards


@dataclass(frozen=True)
class Footprint:
    """Bytes by part, at the moment when the device holds the most."""

    device: dict[str, int]
    host: dict[str, int]  # per rank

    @property
    def peak(self) -> int:
        return sum(self.device.values())


@dataclass(frozen=True)
class _Token:
    """The bytes that one of a rank's tokens takes in each of a layer's tensors."""

    hidden: int
    hidden_fp32: int
    mlp: int
    mixed: int  # the attention output, with all heads
    # These four are as the kernel sees them, once Ulysses has padded or repeated heads.
    queries: int
    queries_fp32: int
    keys_and_values: int
    log_sum_exp: int

    @property
    def norm(self) -> int:
        """An RMS norm keeps its input in fp32, that input normalised, and its output."""
        return self.hidden_fp32 + 2 * self.hidden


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

    @property
    def _width(self) -> int:
        """Bytes per value in the compute type."""
        return 2 if self.recipe.bf16 else FP32

    @property
    def _token(self) -> _Token:
        s, width, group = self.shape, self._width, self.layout.ulysses
        heads, kv_heads = (count * group for count in local_heads(s.heads, s.kv_heads, group))
        return _Token(
            hidden=s.hidden * width,
            hidden_fp32=s.hidden * FP32,
            mlp=s.mlp * width,
            mixed=s.heads * s.head_dim * width,
            queries=heads * s.head_dim * width,
            queries_fp32=heads * s.head_dim * FP32,
            keys_and_values=2 * kv_heads * s.head_dim * width,
            log_sum_exp=heads * FP32,
        )

    def _kept(self, level: str) -> int:
        """Bytes per token that one layer keeps on the device for backward."""
        s, t = self.shape, self._token
        lean = t.hidden + t.mixed + t.log_sum_exp
        output_by_heads = t.queries if self.layout.ulysses > 1 else 0
        light = lean + t.queries + t.keys_and_values + output_by_heads
        mlp = 4 * t.mlp  # gate, its activation, up, and their product
        head_norms = (s.heads + s.kv_heads) * s.head_dim * (FP32 + self._width) if s.head_norms else 0
        none = light - t.hidden + 2 * t.norm + mlp + head_norms
        return {"none": none, "light": light, "lean": lean, "sparse": lean, "offload": 0}[level]

    def _kernel_work_space(self) -> int:
        """Bytes per token that the attention kernel's backward takes, beyond its results."""
        t = self._token
        per_query_head = 2 * t.queries  # gradients of keys and values, before they are summed over each group
        if self.on_cpu:
            return per_query_head
        heads, _ = local_heads(self.shape.heads, self.shape.kv_heads, self.layout.ulysses)
        # To be deterministic, flash attention sums the queries' gradient apart for each multiprocessor of a head.
        copies = -(-_MULTIPROCESSORS // heads) if self.recipe.deterministic else 1
        merged_passes = t.keys_and_values * FP32 // self._width
        return per_query_head + copies * t.queries_fp32 + merged_passes

    def _working(self, level: str, tokens: int, tile: int) -> float:
        """The most that one layer's backward holds beyond what was kept."""
        t, layer = self._token, self.shape.layer_parameters
        if level == "none":
            return tokens * (t.hidden + 2 * t.mlp)  # the gradient that flows through
        tile_tokens = tokens / max(1, -(-tokens // tile))
        one_tile = tile_tokens * (6 * t.mlp + t.norm + 2 * t.hidden)  # the MLP's four tensors, and two gradients
        weight_gradients = (FP32 + self._width) * layer  # their sum so far, and one tile's
        finishing = tokens * (2 * t.hidden + t.mixed) + one_tile + weight_gradients

        inputs = t.queries + t.keys_and_values
        attending = t.hidden + t.queries + inputs + self._kernel_work_space()  # with the gradients of out, q, k and v
        if level != "light":
            attending += inputs  # projected again
        if self.layout.ulysses > 1:  # the all-to-all's buffer
            attending += t.queries if level == "light" else 2 * t.queries + inputs
        return max(finishing, tokens * attending + self._width * layer)

    def _pinned(self, size: int) -> int:
        """torch rounds each pinned allocation up to a power of two."""
        return size if self.on_cpu or not size else 1 << (size - 1).bit_length()

    def _state(self) -> dict[str, int]:
        """One rank's share of the fp32 weights, gradients and moments. Offloaded, each of the first two is pinned."""
        shards = [FP32 * -(-size // self.layout.shards) for size in self.shape.tensor_sizes]
        weights = sum(map(self._pinned, shards)) if self.recipe.offloads else sum(shards)
        return {"weights": weights, "gradients": weights, "optimizer state": ADAM_MOMENTS * sum(shards)}

    def _gathered(self) -> int:
        s = self.shape
        # With real shards, a prefetched layer and the buffer that it arrives in lie beside the current one.
        in_flight = 3 if self.layout.shards > 1 or self.recipe.offloads else 1
        layers = s.layers if "shard_grad_op" in self.recipe.fsdp else min(s.layers, in_flight)
        return self._width * (s.outer_parameters + layers * s.layer_parameters)

    def _kept_by_inner_layers(self, levels: tuple[str, ...]) -> int:
        """Bytes per token, for all layers but the last."""
        on_their_way = min(levels.count("offload"), 2) * self._kept("lean")
        forgotten = max(0, levels.count("sparse") - 1) // 2 * self._token.hidden  # one may be back, rebuilt
        rotation, ids_and_positions = self.shape.head_dim * FP32, 2 * INT64
        return sum(map(self._kept, levels)) + on_their_way - forgotten + rotation + ids_and_positions

    def _on_host(self, plan: MemoryPlan, tokens: int) -> dict[str, int]:
        host, t = {}, self._token
        if parked := plan.levels[:-1].count("offload"):
            layer = sum(self._pinned(tokens * size) for size in (t.hidden, t.mixed, t.log_sum_exp))
            host["offloaded activations"] = parked * layer
        if self.recipe.async_save:
            host["checkpoint copy"] = CHECKPOINT_BYTES * self.shape.parameters // self.layout.ranks
        return host

    def footprint(self, plan: MemoryPlan, micro_batch_tokens: int) -> Footprint:
        s, t, width = self.shape, self._token, self._width
        tokens = -(-micro_batch_tokens // self.layout.sequence)
        targets = min(tokens, round(micro_batch_tokens * self.target_share))  # one rank may hold them all
        inner, last = plan.levels[:-1], "none" if plan.levels[-1] == "none" else "light"
        kept = tokens * self._kept_by_inner_layers(inner)
        kept_by_last = tokens * ((t.norm if last == "none" else t.hidden) + t.keys_and_values)
        kept_by_last += targets * (self._kept(last) + t.norm + t.hidden)  # with the final norm, and the head's input

        head = s.vocabulary * s.hidden
        logits = min(targets, plan.loss_chunk) * s.vocabulary * 2 * FP32  # and their log-softmax
        reducing = width * head + FP32 * s.layer_parameters  # the head's gradient waits; a layer's is being reduced
        in_the_loss = (FP32 + width) * head + logits
        in_the_last_layer = reducing + self._working(last, targets, plan.tile) + tokens * 2 * t.hidden
        in_an_inner_layer = reducing + self._working(inner[-1] if inner else last, tokens, plan.tile)
        reducing_the_rest = (width + FP32 + FP32 / self.layout.shards) * s.outer_parameters
        moments = [  # (gathered weights, kept activations, working memory)
            (self._gathered(), kept + kept_by_last, in_the_loss),
            (self._gathered(), kept + kept_by_last, in_the_last_layer),
            (self._gathered(), kept, in_an_inner_layer),
            (0, 0, reducing_the_rest),
        ]
        weights, activations, working = map(int, max(moments, key=sum))
        device = {"gathered weights": weights, "kept activations": activations, "working memory": working}
        state, host = self._state(), self._on_host(plan, tokens)
        return Footprint(device, state | host) if self.recipe.offloads else Footprint(state | device, host)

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
