"""A model of one rank's peak tensor memory. `finetune plan` prints it, and `memory_level: auto` chooses by it."""

import functools
import math
from collections import Counter
from dataclasses import dataclass

from finetune.batching.chunks import frozen_chunk_size
from finetune.batching.step import Work
from finetune.config.layout import Layout, local_heads
from finetune.config.recipe import Recipe
from finetune.engine.attention.kernels.cudnn import Cudnn
from finetune.engine.attention.kernels.delta import FlaDelta, TorchDelta
from finetune.engine.attention.mixer import Softmax
from finetune.engine.layers.experts import pads_experts
from finetune.engine.parallel.apply import compute_dtype
from finetune.engine.parallel.splitting import gathered_shape
from finetune.engine.recompute import MemoryPlan
from finetune.engine.shape import LayerShape, Shape
from finetune.support.pages import PAGE_BYTES

# The rest of a GPU is left for the allocator's fragments, the driver's context and NCCL's buffers.
USABLE_SHARE = 0.85
FP32, INT64 = 4, 8  # bytes
ADAM_MOMENTS = 2
CHECKPOINT_BYTES = (1 + ADAM_MOMENTS) * FP32  # per parameter
_RECURRENCE_COPIES = 40  # of its output in fp32, that backward holds for a run; measured with the torch code
_KL_COPIES, _MIXED_COPIES = 8, 12  # of a chunk's logits in fp32, that each kind of divergence holds; measured
_SPREAD_COPIES = 5  # of a token, for each of its experts; an estimate
_WIDEST_FOR_EXPERTS = 4  # times the usual tile
_EXPERT_PADDING = 1.4  # rows for each copy, where experts are padded and their routing is very uneven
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
class Demand:
    """The most that a micro-batch holds, over its sequence group."""

    tokens: int = 1  # that need a gradient
    targets: int = 0
    frozen: int = 0  # the tokens before an activated adapter's marker
    longest: int = 1  # document. The store holds no more than one path through a tree
    trees: bool = False  # whether there are trees to run in chunks

    @staticmethod
    def of(works: list[Work], longest: int, budget: int) -> "Demand":
        """From planned micro-batches."""
        room = max(budget, longest)
        counts = [(w.computed_tokens - w.frozen_tokens, w.targets, w.frozen_tokens) for w in works]
        tokens, targets, frozen = map(max, zip((1, 0, 0), *counts, strict=True)) if works else (1, 0, 0)
        trees = any(work.computed_tokens > room or work.chunked_trees for work in works)
        return Demand(min(tokens, room), targets, min(frozen, room), longest, trees)

    def for_row(self, length: int) -> "Demand":
        """One row of another length, with as many targets and adapted tokens as now, unless they are most of it."""
        now = self.tokens + self.frozen
        tokens, targets = (
            min(x, now) * length // now if 2 * x > now or length < now else x for x in (self.tokens, self.targets)
        )
        return Demand(max(1, tokens), targets, length - tokens, length)


@dataclass(frozen=True)
class _Token:
    """The bytes that one of a rank's tokens takes in each of a layer's tensors."""

    hidden: int
    hidden_fp32: int
    mlp: int
    routed: int  # the token's copies on their way to its experts and back
    mixed: int  # the mixer's output, with all heads
    inner_norms: int  # what the norms over each head keep
    # The rest are as the kernel sees them, once Ulysses has padded or repeated heads.
    output: int
    inputs: int  # queries, keys and values
    keys_and_values: int  # 0 for a recurrence, which looks back through its state
    essentials: int  # the log-sum-exp, or a share of a recurrence's states

    @property
    def norm(self) -> int:
        """An RMS norm keeps its input in fp32, that input normalised, and its output."""
        return self.hidden_fp32 + 2 * self.hidden


@functools.cache
def _token(hidden: int, layer: LayerShape, width: int, group: int, run: int, copies: float, padding: float) -> _Token:
    """`group` is the size of the Ulysses group, and `run` the tokens between two stored states of a recurrence."""
    routed = int(padding * copies * layer.experts * hidden * width)
    common = hidden * width, hidden * FP32, int(padding * layer.mlp * width), routed
    if not isinstance(sizes := layer.mixes, Softmax):
        padded, values = -(-sizes.heads // group) * group, sizes.group * sizes.value_dim
        gated_norm = sizes.heads * values * (3 * FP32 + 3 * width)
        inputs = padded * (sum(sizes.channels) * width + 2 * sizes.group * FP32)
        states = padded * values * sizes.key_dim * FP32 // run
        return _Token(*common, sizes.heads * values * width, gated_norm, padded * values * width, inputs, 0, states)
    heads, kv_heads, dim = sizes.kind
    inner_norms = (heads + kv_heads) * dim * (FP32 + width) if layer.head_norms else 0
    padded, repeated = (count * group for count in local_heads(heads, kv_heads, group))
    queries, keys_and_values = padded * dim * width, 2 * repeated * dim * width
    sized = queries, queries + keys_and_values, keys_and_values, padded * FP32
    return _Token(*common, heads * dim * width, inner_norms, *sized)


@dataclass(frozen=True)
class MemoryModel:
    whole: Shape
    recipe: Recipe
    layout: Layout
    on_cpu: bool
    demand: Demand
    kernels: tuple[str, ...] = ()  # the names of those that run
    second_head: tuple[int, int] = (0, 0)  # the vocabulary and width of a teacher whose head stays on the device
    trains: bool = True
    generation: int = 0  # the GPU's, if it is known

    @functools.cached_property
    def shape(self) -> Shape:
        return gathered_shape(self.whole, self.layout)

    def plan(self, levels: tuple[str, ...]) -> MemoryPlan:
        # A CPU is fastest on tiles that stay in its cache, and a GPU on large ones.
        tile, logits = (1024, 2**22) if self.on_cpu else (8192, 2**28)
        # Each tile goes through every expert, and adds up all of their gradients, so few tokens for each cost dearly.
        wider = min(_WIDEST_FOR_EXPERTS, max(layer.sparsity for layer in self.shape.layers))
        return MemoryPlan(levels, wider * tile, max(256, min(tile, logits // self.shape.vocabulary)))

    @property
    def _width(self) -> int:
        """Bytes per value in the compute type."""
        return 2 if self.recipe.bf16 else FP32

    @property
    def _recurrent_run(self) -> int:
        return (FlaDelta if FlaDelta.name in self.kernels else TorchDelta).tokens(self.on_cpu)

    def _token(self, layer: LayerShape) -> _Token:
        run = self._recurrent_run if layer.recurrence else 0
        # Spread experts also have a buffer on either side of each exchange.
        copies = 3 if self.layout.experts == self.layout.tensor == 1 else _SPREAD_COPIES / self.layout.tensor
        padding = _EXPERT_PADDING if layer.fused_experts and self._pads_experts else 1
        return _token(self.shape.hidden, layer, self._width, self.layout.ulysses, run, copies, padding)

    @property
    def _pads_experts(self) -> bool:
        return pads_experts(self.generation, compute_dtype(self.recipe))

    def _kept(self, layer: LayerShape, level: str) -> int:
        """Bytes that one layer keeps on the device for backward, for each token that needs a gradient."""
        t = self._token(layer)
        lean = t.hidden + t.mixed + t.essentials
        light = lean + t.inputs + (t.output if self.layout.ulysses > 1 and not layer.recurrence else 0)
        mlp = self.shape.family.mlp_tensors * t.mlp + t.routed
        norm = t.norm if layer.trained == layer.parameters else t.norm - t.hidden  # frozen, it needs no middle value
        none = light - t.hidden + layer.norms * norm + mlp + t.inner_norms
        return {"none": none, "light": light, "lean": lean, "sparse": lean, "offload": 0}[level]

    def _kernel_work_space(self, layer: LayerShape, tokens: float) -> float:
        """What the mixer's backward takes, beyond its results."""
        t = self._token(layer)
        if layer.recurrence:  # autograd's record of one run, of all ranks' tokens with this rank's heads
            run = min(tokens, self._recurrent_run / self.layout.ulysses)
            return run * _RECURRENCE_COPIES * t.output * FP32 / self._width
        per_query_head = 2 * t.output  # gradients of keys and values, before they are summed over each group
        if self.on_cpu:
            return tokens * (t.keys_and_values if layer.window else per_query_head)
        heads = -(-self.shape.heads // self.layout.ulysses)
        # To be deterministic, flash attention sums the queries' gradient apart for each multiprocessor of a head.
        copies = -(-_MULTIPROCESSORS // heads) if self.recipe.deterministic else 1
        padded = 2 * t.output + t.inputs if Cudnn.name in self.kernels and not layer.window else 0  # cuDNN's copies
        return tokens * (padded + per_query_head + (copies * t.output + t.keys_and_values) * FP32 / self._width)

    def _working(self, layer: LayerShape, level: str, tokens: float, tile: int) -> float:
        """The most that one layer's backward holds beyond what was kept."""
        t = self._token(layer)
        if level == "none":
            flowing = tokens * (t.hidden + 2 * t.mlp)
            return max(flowing, self._kernel_work_space(layer, tokens) - 2 * flowing) if layer.recurrence else flowing
        tiles = max(1, -(-tokens // tile))
        mlp = (self.shape.family.mlp_tensors + 2) * t.mlp  # with two of its gradients
        one_tile = mlp + t.routed + (layer.norms - 1) * t.norm + 2 * t.hidden
        one_tile += t.inner_norms if layer.recurrence else 0
        finishing = tokens * t.hidden + tokens / tiles * one_tile + self._width * layer.trained
        if self._pads_experts:  # A bucket's first matrices, or their gradient, are copied. It may hold every expert.
            finishing += self._width * layer.in_experts * 2 / 3
        if tiles > 1:  # the gradients so far, of the inputs and of the weights
            finishing += tokens * (t.hidden + t.mixed) + FP32 * layer.trained

        mixing = t.hidden + t.output + t.inputs  # the gradients of the output and of the inputs
        if level != "light":
            mixing += t.inputs  # projected again
        if self.layout.ulysses > 1:  # the all-to-all's buffer
            mixing += t.output if level == "light" else 2 * t.output + t.inputs
        return max(finishing, tokens * mixing + self._kernel_work_space(layer, tokens) + self._width * layer.trained)

    def _running_ahead(self, layer: LayerShape, tokens: float, tile: int) -> float:
        """The most that a chunk without a graph holds on its way through a layer."""
        t = self._token(layer)
        attending = tokens * (t.inputs + t.keys_and_values + 2 * t.output * (1 + FP32 / self._width))
        finishing = tokens * (t.mixed + t.hidden) + min(tokens, tile) * (3 * t.mlp + t.routed + t.norm)
        return tokens * t.hidden + max(attending, finishing)

    def _looking_back(self, layer: LayerShape, level: str, tokens: float, keys: float) -> float:
        """What attention's backward holds while a chunk's queries meet the `keys` of an earlier one."""
        if layer.recurrence or layer.window or not keys:
            return 0
        t, fp32 = self._token(layer), FP32 / self._width
        own = t.hidden + t.output * (2 + fp32) + t.keys_and_values + (0 if level in ("none", "light") else t.inputs)
        own += 0 if self.on_cpu else t.output * fp32
        own += t.output * fp32 if Cudnn.name in self.kernels else 0  # It sums the queries' gradient over pieces.
        own -= self.shape.family.mlp_tensors * t.mlp if level == "none" else 0  # which backward has freed by now
        return tokens * own + keys * (2 * t.output + t.keys_and_values)

    def _pinned(self, size: int) -> int:
        """torch rounds each pinned allocation up to a power of two."""
        return size if self.on_cpu or not size else 1 << (size - 1).bit_length()

    def _shards(self, sizes: tuple[int, ...], width: int, pinned: bool) -> int:
        shards = ((width * -(-size // self.layout.shards), count) for size, count in Counter(sizes).items())
        return sum(count * (self._pinned(size) if pinned else size) for size, count in shards)

    @functools.cached_property
    def _state(self) -> dict[str, int]:
        """One rank's share of the weights, gradients and moments. Offloaded, each of the first two is pinned."""
        s, pinned = self.whole, self.recipe.offloads
        # Without FSDP, a rank still holds only its part of what is split.
        own = self.shape.stored_bytes(FP32) / s.stored_bytes(FP32) if self.layout.shards == 1 else 1
        packed = self._shards(tuple(layer.packed_bytes for layer in s.layers), 1, pinned)
        frozen = packed + self._shards(s.frozen_sizes, self._width, pinned)
        trained = self._shards(s.trained_sizes, FP32 if self.trains else self._width, pinned)
        moments = ADAM_MOMENTS * self._shards(s.trained_sizes, FP32, pinned=False)
        state = {"weights": trained + frozen} | (
            {"gradients": trained, "optimizer state": moments} if self.trains else {}
        )
        return {part: int(own * size) for part, size in state.items()}

    def _gathered(self) -> int:
        sizes = sorted((layer.stored_bytes(self._width) for layer in self.shape.layers), reverse=True)
        # With real shards, a prefetched layer and the buffer that it arrives in lie beside the current one.
        in_flight = 3 if self.layout.shards > 1 or self.recipe.offloads else 1
        layers = sizes if "shard_grad_op" in self.recipe.fsdp else sizes[:in_flight]
        # One layer at a time is dequantized. A LoRA on experts makes its own sum of their weights, and its gradient.
        unpacked = max(layer.packed + 2 * layer.adapted_experts for layer in self.shape.layers)
        return self._width * (self.shape.outer_parameters + unpacked) + sum(layers)

    @functools.cached_property
    def _constants(self) -> int:
        """A token's rotary phases, id and position, per-layer inputs, and the keys that layers lend, with gradients."""
        layers = self.shape.layers
        attending = [layer.mixes for layer in layers if isinstance(layer.mixes, Softmax)]
        sources = {how.source for how in attending if how.source is not None}
        lent = sum(2 * self._token(layers[number]).keys_and_values for number in sources)
        inputs = self.shape.layer_inputs * (2 * FP32 + 4 * self._width)  # with what their norm keeps
        return 2 * FP32 * sum({how.dim for how in attending}) + 2 * INT64 + lent + inputs

    def _kept_by_inner_layers(self, inner: list[tuple[LayerShape, str]], tokens: float) -> float:
        """By all layers but the last."""
        levels = [level for _, level in inner]
        kept = sum(count * self._kept(*pair) for pair, count in Counter(inner).items())
        on_their_way = min(levels.count("offload"), 2) * max((self._kept(x, "lean") for x, _ in set(inner)), default=0)
        without_input = max(0, levels.count("sparse") - 1) // 2  # one more may have rebuilt its input by now
        forgotten = without_input * self.shape.hidden * self._width
        return tokens * (kept + on_their_way - forgotten + self._constants)

    def parked(self, levels: tuple[str, ...], tokens: float) -> float:
        """The bytes that wait for backward on the host, for so many of a rank's tokens."""
        offloaded = [layer for layer, level in zip(self.shape.layers[:-1], levels, strict=False) if level == "offload"]
        return tokens * sum(self._kept(layer, "lean") for layer in offloaded)

    def _in_flight(self, plan: MemoryPlan) -> tuple[int, int]:
        """The tokens in a chunk that has a backward, and in a frozen one."""
        tokens, frozen, limit = self.demand.tokens, self.demand.frozen, plan.chunk_tokens
        return min(tokens, limit or tokens), min(frozen, frozen_chunk_size(frozen, self.layout.ulysses, limit))

    def _stored(self, plan: MemoryPlan) -> int:
        """The tokens in the store that are owed gradients. A row's last chunk is never there."""
        path = min(self.demand.longest, self.demand.tokens)
        if plan.keeps_trees or (plan.chunk_tokens and self.demand.trees):
            return path
        return max(0, path - self._in_flight(plan)[0])

    def stores(self, plan: MemoryPlan) -> bool:
        return bool(self.demand.frozen or self._stored(plan))

    def stored_per_token(self, layer: LayerShape) -> tuple[float, float]:
        """A rank's bytes for each token of its group: of keys and values, and of their gradients."""
        keys = self._token(layer).keys_and_values / self.layout.sequence
        return keys, keys * FP32 / self._width * self.trains

    def _store(self, layer: LayerShape, plan: MemoryPlan, page: int) -> tuple[float, float]:
        """One layer's store on one rank, with each tensor in whole pages; and the most that is on its way at once."""
        (keys, owed), total, moving = self.stored_per_token(layer), 0.0, 0.0
        kinds = zip((self._stored(plan), self.demand.frozen), self._in_flight(plan), (owed, 0), strict=True)
        for tokens, size, gradients in (kind for kind in kinds if kind[0]):
            if layer.recurrence:  # a state for each chunk
                total += -(-tokens // size) * self._token(layer).essentials * self._recurrent_run / self.layout.ulysses
                continue
            for count, part in ((tokens // size, size), (1, tokens % size)):
                part = min(part, layer.window or part)
                sizes = [part * keys, part * gradients]
                total += count * sum(x + -x % page for x in sizes)
                moving = max(moving, 2 * sizes[0] + 3 * sizes[1] if count else 0)
        return total, moving

    def _store_parts(self, plan: MemoryPlan) -> tuple[int, int]:
        """On the device, and on the host."""
        layers, count = self.shape.layers, plan.stores_on_host
        far = [(n, *self._store(layer, plan, PAGE_BYTES)) for layer, n in Counter(layers[:count]).items()]
        near = sum(n * self._store(layer, plan, 1)[0] for layer, n in Counter(layers[count:]).items())
        return int(near + max((moving for *_, moving in far), default=0)), int(sum(n * size for n, size, _ in far))

    def _moments(self, plan: MemoryPlan) -> list[tuple[float, float, float]]:
        """When a rank may hold the most: its (gathered weights, kept activations, working memory) at each."""
        s, width, last = self.shape, self._width, self.shape.layers[-1]
        in_flight, frozen = self._in_flight(plan)
        tokens, t = -(-in_flight // self.layout.sequence), self._token(last)
        targets = min(tokens, self.demand.targets)  # on one rank
        inner, level = list(zip(s.layers[:-1], plan.levels, strict=False)), plan.levels[-1]
        level = level if level == "none" else "light"
        latest = inner[-4:] or [(last, level)]  # where backward holds the most, and which have each kind of layer
        gathered, predictions = self._gathered(), -(-targets // self.layout.tensor)
        logits = min(predictions, plan.loss_chunk) * s.vocabulary * 2 * FP32  # and their log-softmax
        ahead = max(frozen, 0 if self.trains else in_flight) / self.layout.sequence
        running_ahead = gathered, 0, max(self._running_ahead(layer, ahead, plan.tile) for layer, _ in latest)
        if not self.trains:
            return [running_ahead, (gathered, 0, logits)]

        kept = self._kept_by_inner_layers(inner, tokens)
        kept += width * sum(layer.adapted_experts for layer, own in inner if own == "none")
        kept_by_last = tokens * (t.norm if level == "none" else t.hidden)
        kept_by_last += tokens * (t.inputs if last.recurrence else t.keys_and_values)
        kept_by_last += targets * (self._kept(last, level) + t.norm + t.hidden)  # with the final norm and its output
        head = s.vocabulary * s.hidden if s.head_trains else 0
        if self.second_head[0]:  # the teacher's too, what autograd keeps of a divergence, and the teacher's states
            copies = _KL_COPIES if self.recipe.beta in (None, 0, 1) else _MIXED_COPIES
            logits = copies * logits // 2 + targets * self.second_head[1] * width
        reducing = width * head + FP32 * last.trained  # the head's gradient waits; a layer's is being reduced
        in_the_last_layer = self._working(last, level, targets, plan.tile) + tokens * 2 * t.hidden
        earlier = max(frozen, min(in_flight, self._stored(plan))) / self.layout.sequence
        in_an_inner_layer = max(
            max(self._working(*pair, tokens, plan.tile), self._looking_back(*pair, tokens, earlier)) for pair in latest
        )
        return [
            (gathered, kept + kept_by_last, (FP32 + width) * head + logits),
            (gathered, kept + kept_by_last, reducing + in_the_last_layer),
            (gathered, kept, reducing + in_an_inner_layer),
            running_ahead,
            (0, 0, (width + FP32 + FP32 / self.layout.shards) * s.outer_trained),  # reducing the rest
        ]

    def footprint(self, plan: MemoryPlan) -> Footprint:
        weights, activations, working = map(int, max(self._moments(plan), key=sum))
        device = {"gathered weights": weights, "kept activations": activations, "working memory": working}
        parked = int(self.parked(plan.levels, -(-self._in_flight(plan)[0] // self.layout.sequence))) * self.trains
        on_device, on_host = self._store_parts(plan) if self.stores(plan) else (0, 0)
        saving = self.recipe.async_save and self.trains
        more = {"stored keys": on_device, "the teacher's head": math.prod(self.second_head) * self._width}
        host = {
            "offloaded activations": parked + -parked % PAGE_BYTES,
            "stored keys": on_host,
            "checkpoint copy": saving * CHECKPOINT_BYTES * self.shape.trained_parameters // self.layout.ranks,
        }
        device |= {part: size for part, size in more.items() if size}
        state, host = self._state, {part: size for part, size in host.items() if size}
        return Footprint(device, state | host) if self.recipe.offloads else Footprint(state | device, host)
