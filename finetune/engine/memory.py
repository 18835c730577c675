"""This module predicts one rank's peak tensor memory. `finetune plan` prints it, and `memory_level: auto` goes by it.

The prediction has three parts. The weights, gradients and optimizer state are always there. So are the stored keys, if
rows run in chunks. The rest changes during a pass, so it is added up for each moment at which it may be largest, such
as the loss or one layer's backward, and the largest sum counts. All sizes are in bytes.
"""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from finetune.batching.chunks import frozen_chunk_size
from finetune.batching.step import Work
from finetune.config.layout import Layout, local_heads
from finetune.config.recipe import Recipe
from finetune.engine.attention.kernels.cudnn import Cudnn
from finetune.engine.attention.kernels.delta import FlaDelta, TorchDelta
from finetune.engine.attention.mixer import Softmax
from finetune.engine.attention.recurrence import Recurrence
from finetune.engine.layers.experts import pads_experts
from finetune.engine.parallel.apply import compute_dtype
from finetune.engine.parallel.splitting import shape_on_one_rank
from finetune.engine.recompute import MemoryPlan
from finetune.engine.shape import LayerShape, Shape
from finetune.support.pages import PAGE_BYTES

# The rest of a GPU is left for the allocator's fragments, the driver's context and NCCL's buffers.
USABLE_SHARE = 0.85
FP32 = 4  # Bytes for each value.
INT64 = 8
ADAM_MOMENTS = 2
CHECKPOINT_BYTES = (1 + ADAM_MOMENTS) * FP32  # A checkpoint takes this much for each parameter.

# A recurrence's backward holds this many fp32 copies of one block's output, as measured with the torch code.
_RECURRENCE_COPIES = 40
# A divergence from a teacher holds this many fp32 copies of a tile's logits, as measured for each kind.
_KL_COPIES = 8
_MIXED_COPIES = 12
# A token is copied this many times for each of its experts. Experts that are spread over ranks also have a buffer on
# either side of each exchange, and their number is an estimate.
_LOCAL_COPIES = 3
_SPREAD_COPIES = 5
_WIDEST_FOR_EXPERTS = 4  # A model with experts gets tiles of up to this many times the usual size.
_EXPERT_PADDING = 1.4  # Padded experts take this many slots for each copy, if their routing is very uneven.
_MULTIPROCESSORS = 132  # An H100 has this many, which is the most of the common cards.

# A CPU is fastest on tiles that stay in its cache, and a GPU on large ones.
_CPU_TILE_TOKENS = 1024
_GPU_TILE_TOKENS = 8192
_CPU_TILE_LOGITS = 2**22
_GPU_TILE_LOGITS = 2**28
_SMALLEST_LOSS_TILE = 256

_LATEST_LAYERS = 4  # Backward holds the most in the last few inner layers, and this many include each kind of layer.


def _divide_up(number: int, divisor: int) -> int:
    return -(-number // divisor)


def _in_whole_pages(size: float, page: int) -> float:
    return size + -size % page


def _without_zeros(parts: dict[str, int]) -> dict[str, int]:
    return {part: size for part, size in parts.items() if size}


@dataclass(frozen=True)
class Footprint:
    """One rank's bytes by part, at the moment when its device holds the most."""

    device: dict[str, int]
    host: dict[str, int]

    @property
    def peak(self) -> int:
        return sum(self.device.values())


@dataclass(frozen=True)
class Demand:
    """The most that a micro-batch holds, over all ranks of its sequence group."""

    tokens: int = 1  # How many tokens need a gradient.
    targets: int = 0
    frozen: int = 0  # How many tokens come before an activated adapter's marker.
    longest: int = 1  # The longest document's length. The store holds no more than one path through a tree.
    trees: bool = False  # True if there are trees to run in chunks.

    @staticmethod
    def of(works: list[Work], longest: int, budget: int) -> "Demand":
        """Return the demand of planned micro-batches, which were filled up to `budget` tokens."""
        room = max(budget, longest)
        tokens = max([1, *(work.computed_tokens - work.frozen_tokens for work in works)])
        targets = max([0, *(work.targets for work in works)])
        frozen = max([0, *(work.frozen_tokens for work in works)])
        trees = any(work.computed_tokens > room or work.chunked_trees for work in works)
        return Demand(min(tokens, room), targets, min(frozen, room), longest, trees)

    def for_row(self, length: int) -> "Demand":
        """Return the demand of one row of another length.

        The numbers of targets and of adapted tokens stay, unless they are most of the row or the row gets shorter.
        """
        present_length = self.tokens + self.frozen

        def scaled(count: int) -> int:
            if 2 * count > present_length or length < present_length:
                return min(count, present_length) * length // present_length
            return count

        tokens = scaled(self.tokens)
        return Demand(max(1, tokens), scaled(self.targets), length - tokens, length)


@dataclass(frozen=True)
class _TokenBytes:
    """The bytes that one of a rank's tokens takes in each of a layer's tensors."""

    hidden: int
    hidden_fp32: int
    mlp: int
    routed: int  # The token's copies on their way to its experts and back.
    mixed: int  # The mixer's output, with all heads.
    inner_norms: int  # What the norms over each head keep.
    # The remaining tensors are as the kernel sees them, once Ulysses has padded or repeated heads.
    output: int
    inputs: int  # Queries, keys and values.
    keys_and_values: int  # This is 0 for a recurrence, which looks back through its state.
    essentials: int  # The log-sum-exp, or the token's share of a recurrence's states.

    @property
    def norm(self) -> int:
        """An RMS norm keeps its input in fp32, that input normalised, and its output."""
        return self.hidden_fp32 + 2 * self.hidden


@functools.cache
def _token_bytes(
    hidden: int, layer: LayerShape, width: int, ulysses: int, block: int, copies: float, padding: float
) -> _TokenBytes:
    """Work out a token's bytes in one layer.

    Args:
        hidden: The model's hidden size.
        layer: The layer's sizes.
        width: The bytes for each value in the compute type.
        ulysses: The size of the Ulysses group.
        block: How many tokens lie between two stored states of a recurrence.
        copies: How many times a token is copied for each of its experts.
        padding: How many slots each of those copies takes.
    """
    with_common_sizes = functools.partial(
        _TokenBytes,
        hidden=hidden * width,
        hidden_fp32=hidden * FP32,
        mlp=int(padding * layer.mlp * width),
        routed=int(padding * copies * layer.experts * hidden * width),
    )
    mixes = layer.mixes
    if isinstance(mixes, Recurrence):
        padded_heads = _divide_up(mixes.heads, ulysses) * ulysses
        values = mixes.group * mixes.value_dim
        return with_common_sizes(
            mixed=mixes.heads * values * width,
            inner_norms=mixes.heads * values * (3 * FP32 + 3 * width),  # A recurrence has a gated norm.
            output=padded_heads * values * width,
            inputs=padded_heads * (sum(mixes.channels) * width + 2 * mixes.group * FP32),
            keys_and_values=0,
            essentials=padded_heads * values * mixes.key_dim * FP32 // block,
        )
    heads, kv_heads, dim = mixes.kind
    padded_heads, repeated_kv_heads = (count * ulysses for count in local_heads(heads, kv_heads, ulysses))
    queries = padded_heads * dim * width
    keys_and_values = 2 * repeated_kv_heads * dim * width
    return with_common_sizes(
        mixed=heads * dim * width,
        inner_norms=(heads + kv_heads) * dim * (FP32 + width) if layer.head_norms else 0,
        output=queries,
        inputs=queries + keys_and_values,
        keys_and_values=keys_and_values,
        essentials=padded_heads * FP32,
    )


class _Moment(NamedTuple):
    """What a rank holds at one moment of a pass, beside its state and its stored keys."""

    gathered_weights: float
    kept_activations: float
    working_memory: float


@dataclass(frozen=True)
class MemoryModel:
    """A job on one rank. `footprint` predicts its memory under any memory plan."""

    whole: Shape  # The shape of the model before it is split among ranks.
    recipe: Recipe
    layout: Layout
    on_cpu: bool
    demand: Demand
    kernels: tuple[str, ...] = ()  # The names of the kernels that run.
    second_head: tuple[int, int] = (0, 0)  # The vocabulary and width of a teacher whose head stays on the device.
    trains: bool = True
    generation: int = 0  # The GPU's generation, if it is known.

    @functools.cached_property
    def shape(self) -> Shape:
        """The shape of the model as one rank computes with it, once FSDP has gathered the weights."""
        return shape_on_one_rank(self.whole, self.layout)

    def plan(self, levels: tuple[str, ...]) -> MemoryPlan:
        """Return a plan with the given levels, and with tiles that suit the device and the model."""
        tile = _CPU_TILE_TOKENS if self.on_cpu else _GPU_TILE_TOKENS
        logits = _CPU_TILE_LOGITS if self.on_cpu else _GPU_TILE_LOGITS
        # Each tile goes through every expert, and adds up all of their gradients, so few tokens for each cost dearly.
        widening = min(_WIDEST_FOR_EXPERTS, max(layer.sparsity for layer in self.shape.layers))
        loss_tile = max(_SMALLEST_LOSS_TILE, min(tile, logits // self.shape.vocabulary))
        return MemoryPlan(levels, widening * tile, loss_tile)

    @property
    def _width(self) -> int:
        """The bytes for each value in the compute type."""
        return 2 if self.recipe.bf16 else FP32

    @property
    def _recurrent_block(self) -> int:
        """How many tokens lie between two stored states of a recurrence."""
        kernel = FlaDelta if FlaDelta.name in self.kernels else TorchDelta
        return kernel.tokens(self.on_cpu)

    def _token(self, layer: LayerShape) -> _TokenBytes:
        block = self._recurrent_block if layer.recurrence else 0
        are_experts_local = self.layout.experts == self.layout.tensor == 1
        copies = _LOCAL_COPIES if are_experts_local else _SPREAD_COPIES / self.layout.tensor
        padding = _EXPERT_PADDING if layer.fused_experts and self._pads_experts else 1
        return _token_bytes(self.shape.hidden, layer, self._width, self.layout.ulysses, block, copies, padding)

    @property
    def _pads_experts(self) -> bool:
        return pads_experts(self.generation, compute_dtype(self.recipe))

    def _dropped(self, layer: LayerShape) -> int:
        """Return a token's bytes in the masks of a layer's dropout, and in the copies of the values that it drops."""
        return layer.dropped * (1 + self._width)

    def _kept(self, layer: LayerShape, level: str) -> int:
        """Return the bytes that one layer keeps on the device for backward, for each token that needs a gradient."""
        token = self._token(layer)
        lean = token.hidden + token.mixed + token.essentials
        light = lean + token.inputs
        if self.layout.ulysses > 1 and not layer.recurrence:
            light += token.output
        mlp = self.shape.family.mlp_tensors * token.mlp + token.routed
        norm = token.norm
        if layer.trained != layer.parameters:  # A frozen norm does not keep its normalised input.
            norm -= token.hidden
        none = light - token.hidden + layer.norms * norm + mlp + token.inner_norms + self._dropped(layer)
        return {"none": none, "light": light, "lean": lean, "sparse": lean, "offload": 0}[level]

    def _kernel_work_space(self, layer: LayerShape, tokens: float) -> float:
        """Return what the mixer's backward takes, beyond its results."""
        token = self._token(layer)
        if layer.recurrence:  # Autograd records one block, which has all ranks' tokens and this rank's heads.
            block = min(tokens, self._recurrent_block / self.layout.ulysses)
            return block * _RECURRENCE_COPIES * token.output * FP32 / self._width
        # Each query head has gradients of keys and values, before they are summed over its group.
        per_query_head = 2 * token.output
        if self.on_cpu:
            return tokens * (token.keys_and_values if layer.window else per_query_head)
        heads = _divide_up(self.shape.heads, self.layout.ulysses)
        # To be deterministic, flash attention sums the queries' gradient apart for each multiprocessor of a head.
        copies = _divide_up(_MULTIPROCESSORS, heads) if self.recipe.deterministic else 1
        fp32_sums = (copies * token.output + token.keys_and_values) * FP32 / self._width
        uses_cudnn = Cudnn.name in self.kernels and not layer.window
        padded_copies = 2 * token.output + token.inputs if uses_cudnn else 0
        return tokens * (padded_copies + per_query_head + fp32_sums)

    def _working(self, layer: LayerShape, level: str, tokens: float, tile: int) -> float:
        """Return the most that one layer's backward holds beyond what was kept."""
        if level != "none":
            return max(self._working_in_finish(layer, tokens, tile), self._working_in_mixer(layer, level, tokens))
        token = self._token(layer)
        flowing = tokens * (token.hidden + 2 * token.mlp)
        if layer.recurrence:
            return max(flowing, self._kernel_work_space(layer, tokens) - 2 * flowing)
        return flowing

    def _working_in_finish(self, layer: LayerShape, tokens: float, tile: int) -> float:
        """Return what backward holds while it runs a layer's `finish` again, tile by tile."""
        token = self._token(layer)
        tiles = max(1, -(-tokens // tile))
        mlp = (self.shape.family.mlp_tensors + 2) * token.mlp  # Two of the MLP's gradients exist beside its tensors.
        in_a_tile = mlp + token.routed + (layer.norms - 1) * token.norm + 2 * token.hidden + self._dropped(layer)
        if layer.recurrence:
            in_a_tile += token.inner_norms
        total = tokens * token.hidden + tokens / tiles * in_a_tile + self._width * layer.trained
        if self._pads_experts:  # A bucket's first matrices, or their gradient, are copied. It may hold every expert.
            total += self._width * layer.in_experts * 2 / 3
        if tiles > 1:  # The gradients of the inputs and of the weights are collected over the tiles.
            total += tokens * (token.hidden + token.mixed) + FP32 * layer.trained
        return total

    def _working_in_mixer(self, layer: LayerShape, level: str, tokens: float) -> float:
        """Return what backward holds in a layer's mixer, at any level but `none`."""
        token = self._token(layer)
        per_token = token.hidden + token.output + token.inputs  # These are the gradients of the output and the inputs.
        if level != "light":
            per_token += token.inputs  # The inputs are projected again.
        if self.layout.ulysses > 1:  # The all-to-all needs a buffer.
            per_token += token.output if level == "light" else 2 * token.output + token.inputs
        return tokens * per_token + self._kernel_work_space(layer, tokens) + self._width * layer.trained

    def _running_ahead(self, layer: LayerShape, tokens: float, tile: int) -> float:
        """Return the most that a chunk without a graph holds on its way through a layer."""
        token = self._token(layer)
        attending = tokens * (token.inputs + token.keys_and_values + 2 * token.output * (1 + FP32 / self._width))
        one_tile = min(tokens, tile) * (3 * token.mlp + token.routed + token.norm)
        finishing = tokens * (token.mixed + token.hidden) + one_tile
        return tokens * token.hidden + max(attending, finishing)

    def _looking_back(self, layer: LayerShape, level: str, tokens: float, keys: float) -> float:
        """Return what attention's backward holds while a chunk's queries meet the `keys` of an earlier chunk."""
        if layer.recurrence or layer.window or not keys:
            return 0
        token = self._token(layer)
        output_fp32 = token.output * FP32 / self._width
        per_query = token.hidden + 2 * token.output + output_fp32 + token.keys_and_values
        if level not in ("none", "light"):
            per_query += token.inputs
        if not self.on_cpu:
            per_query += output_fp32
        if Cudnn.name in self.kernels:  # cuDNN sums the queries' gradient over several calls.
            per_query += output_fp32
        if level == "none":  # Backward has freed the MLP's tensors by now.
            per_query -= self.shape.family.mlp_tensors * token.mlp
        per_key = 2 * token.output + token.keys_and_values
        return tokens * per_query + keys * per_key

    def _pinned(self, size: int) -> int:
        """Return what a pinned allocation takes. torch rounds each one up to a power of two."""
        if self.on_cpu or not size:
            return size
        return 1 << (size - 1).bit_length()

    def _shards(self, sizes: tuple[int, ...], width: int, pinned: bool) -> int:
        """Return the bytes of one rank's shards of tensors that have `sizes` values, of `width` bytes each."""
        total = 0
        for size, count in Counter(sizes).items():
            shard = width * _divide_up(size, self.layout.shards)
            total += count * (self._pinned(shard) if pinned else shard)
        return total

    @functools.cached_property
    def _state(self) -> dict[str, int]:
        """One rank's share of the weights, gradients and Adam's moments. Offloaded weights and gradients are pinned."""
        whole = self.whole
        pinned = self.recipe.offloads
        packed = self._shards(tuple(layer.packed_bytes for layer in whole.layers), 1, pinned)
        frozen = packed + self._shards(whole.frozen_sizes, self._width, pinned)
        trained = self._shards(whole.trained_sizes, FP32 if self.trains else self._width, pinned)
        state = {"weights": trained + frozen}
        if self.trains:
            state["gradients"] = trained
            state["optimizer state"] = ADAM_MOMENTS * self._shards(whole.trained_sizes, FP32, pinned=False)
        # Without FSDP, a rank still holds only its part of what is split.
        held_share = self.shape.stored_bytes(FP32) / whole.stored_bytes(FP32) if self.layout.shards == 1 else 1
        return {part: int(held_share * size) for part, size in state.items()}

    def _gathered(self) -> int:
        """Return the most bytes of gathered weights that exist at once."""
        sizes = sorted((layer.stored_bytes(self._width) for layer in self.shape.layers), reverse=True)
        # With real shards, a prefetched layer and the buffer that it arrives in lie beside the current one.
        in_flight = 3 if self.layout.shards > 1 or self.recipe.offloads else 1
        layers = sizes if "shard_grad_op" in self.recipe.fsdp else sizes[:in_flight]
        # One layer at a time is dequantized. A LoRA on experts makes a sum with their weights, and that sum's gradient.
        unpacked = max(layer.packed + 2 * layer.adapted_experts for layer in self.shape.layers)
        return self._width * (self.shape.outer_parameters + unpacked) + sum(layers)

    @functools.cached_property
    def _constants(self) -> int:
        """The bytes of what the layers know of one token beside its hidden state, with any gradients."""
        layers = self.shape.layers
        attending = [layer.mixes for layer in layers if isinstance(layer.mixes, Softmax)]
        rotary_phases = 2 * FP32 * sum({mixes.dim for mixes in attending})
        id_and_position = 2 * INT64
        lenders = {mixes.source for mixes in attending if mixes.source is not None}
        lent_keys = sum(2 * self._token(layers[number]).keys_and_values for number in lenders)
        layer_inputs = self.shape.layer_inputs * (2 * FP32 + 4 * self._width)  # This includes what their norm keeps.
        return rotary_phases + id_and_position + lent_keys + layer_inputs

    def _kept_by_inner_layers(self, inner: list[tuple[LayerShape, str]], tokens: float) -> float:
        """Return the activations that all layers but the last keep. `inner` has each such layer with its level."""
        inner = inner[self.shape.forward_only :]
        levels = [level for _, level in inner]
        counts = Counter(inner)
        kept = sum(count * self._kept(layer, level) for (layer, level), count in counts.items())
        # Up to two offloaded layers are on the device, on their way to or from the host.
        largest_lean = max((self._kept(layer, "lean") for layer, _ in counts), default=0)
        on_their_way = min(levels.count("offload"), 2) * largest_lean
        # Every second sparse layer forgets its input, but one may have rebuilt its input by now.
        without_input = max(0, levels.count("sparse") - 1) // 2
        forgotten = without_input * self.shape.hidden * self._width
        return tokens * (kept + on_their_way - forgotten + self._constants)

    def _kept_by_last_layer(self, level: str, tokens: int, targets: int) -> int:
        """Return the activations that the last layer keeps, with those of the final norm and that norm's output."""
        last = self.shape.layers[-1]
        token = self._token(last)
        per_token = token.norm if level == "none" else token.hidden
        per_token += token.inputs if last.recurrence else token.keys_and_values
        per_target = self._kept(last, level) + token.norm + token.hidden
        return tokens * per_token + targets * per_target

    def parked(self, levels: tuple[str, ...], tokens: float) -> float:
        """Return the bytes that wait for backward on the host, if a rank has so many tokens."""
        offloaded = [layer for layer, level in zip(self.shape.layers[:-1], levels, strict=False) if level == "offload"]
        return tokens * sum(self._kept(layer, "lean") for layer in offloaded)

    def _chunk_tokens(self, plan: MemoryPlan) -> int:
        """Return the most tokens in a chunk that has a backward pass."""
        tokens = self.demand.tokens
        return min(tokens, plan.chunk_tokens or tokens)

    def _frozen_chunk_tokens(self, plan: MemoryPlan) -> int:
        """Return the most tokens in a frozen chunk."""
        frozen = self.demand.frozen
        return min(frozen, frozen_chunk_size(frozen, self.layout.ulysses, plan.chunk_tokens))

    def _stored_tokens(self, plan: MemoryPlan) -> int:
        """Return the most tokens in the store that are owed gradients. A row's last chunk is never in the store."""
        path = min(self.demand.longest, self.demand.tokens)
        if plan.keeps_trees or (plan.chunk_tokens and self.demand.trees):
            return path
        return max(0, path - self._chunk_tokens(plan))

    def stores(self, plan: MemoryPlan) -> bool:
        """Return whether any keys and values outlive their chunk under this plan."""
        return bool(self.demand.frozen or self._stored_tokens(plan))

    def stored_per_token(self, layer: LayerShape) -> tuple[float, float]:
        """Return a rank's stored bytes for each token of its group: of keys and values, and of their gradients."""
        keys = self._token(layer).keys_and_values / self.layout.sequence
        gradients = keys * FP32 / self._width if self.trains else 0.0
        return keys, gradients

    def _layer_store(self, layer: LayerShape, plan: MemoryPlan, page: int) -> tuple[float, float]:
        """Return the size of one layer's store on one rank, and the most of it that is on its way at once.

        Each stored tensor takes whole pages of `page` bytes.
        """
        key_bytes, owed_bytes = self.stored_per_token(layer)
        trained = self._stored_tokens(plan), self._chunk_tokens(plan), owed_bytes
        frozen = self.demand.frozen, self._frozen_chunk_tokens(plan), 0.0
        total = 0.0
        moving = 0.0
        for tokens, chunk_tokens, gradient_bytes in (trained, frozen):
            if not tokens:
                continue
            if layer.recurrence:  # A recurrence stores one state for each chunk.
                chunks = _divide_up(tokens, chunk_tokens)
                total += chunks * self._token(layer).essentials * self._recurrent_block / self.layout.ulysses
                continue
            full_chunks, remainder = divmod(tokens, chunk_tokens)
            for count, length in ((full_chunks, chunk_tokens), (1, remainder)):
                visible = min(length, layer.window or length)
                keys = visible * key_bytes
                gradients = visible * gradient_bytes
                total += count * (_in_whole_pages(keys, page) + _in_whole_pages(gradients, page))
                if count:
                    moving = max(moving, 2 * keys + 3 * gradients)
        return total, moving

    def _store_parts(self, plan: MemoryPlan) -> tuple[int, int]:
        """Return the bytes of the store on the device, and on the host."""
        device_layers = Counter(self.shape.layers[plan.stores_on_host :])
        on_device = sum(count * self._layer_store(layer, plan, 1)[0] for layer, count in device_layers.items())
        host_sizes = []
        most_moving = 0.0
        for layer, count in Counter(self.shape.layers[: plan.stores_on_host]).items():
            size, moving = self._layer_store(layer, plan, PAGE_BYTES)
            host_sizes.append(count * size)
            most_moving = max(most_moving, moving)
        return int(on_device + most_moving), int(sum(host_sizes))

    def _logits(self, plan: MemoryPlan, targets: int) -> int:
        """Return the bytes of one tile's logits and of all that the loss makes from them."""
        predictions = _divide_up(targets, self.layout.tensor)
        one_copy = min(predictions, plan.loss_tile) * self.shape.vocabulary * FP32
        teacher_vocabulary, teacher_width = self.second_head
        if not (self.trains and teacher_vocabulary):
            return 2 * one_copy  # The second copy is the log-softmax.
        # The copies include the teacher's logits, and what autograd keeps of the divergence.
        copies = _KL_COPIES if self.recipe.beta in (None, 0, 1) else _MIXED_COPIES
        teacher_states = targets * teacher_width * self._width
        return copies * one_copy + teacher_states

    def _moments(self, plan: MemoryPlan) -> list[_Moment]:
        """Return what a rank holds at each moment at which it may hold the most."""
        shape = self.shape
        width = self._width
        chunk_tokens = self._chunk_tokens(plan)
        frozen_tokens = self._frozen_chunk_tokens(plan)
        # These two counts are for one rank.
        tokens = _divide_up(chunk_tokens, self.layout.sequence)
        targets = min(tokens, self.demand.targets)

        inner = list(zip(shape.layers[:-1], plan.levels, strict=False))
        last = shape.layers[-1]
        last_level = "none" if plan.levels[-1] == "none" else "light"
        latest = inner[-_LATEST_LAYERS:] or [(last, last_level)]
        gathered = self._gathered()
        logits = self._logits(plan, targets)

        ahead_tokens = max(frozen_tokens, 0 if self.trains else chunk_tokens) / self.layout.sequence
        working_ahead = max(self._running_ahead(layer, ahead_tokens, plan.tile) for layer, _ in latest)
        running_ahead = _Moment(gathered, 0, working_ahead)
        if not self.trains:
            return [running_ahead, _Moment(gathered, 0, logits)]

        kept_by_inner = self._kept_by_inner_layers(inner, tokens)
        kept_by_inner += width * sum(layer.adapted_experts for layer, level in inner if level == "none")
        kept_by_all = kept_by_inner + self._kept_by_last_layer(last_level, tokens, targets)

        head = shape.vocabulary * shape.hidden if shape.head_trains else 0
        in_the_loss = (FP32 + width) * head + logits
        reducing = width * head + FP32 * last.trained  # The head's gradient waits, and a layer's is being reduced.
        in_the_last_layer = self._working(last, last_level, targets, plan.tile) + tokens * 2 * self._token(last).hidden
        earlier_keys = max(frozen_tokens, min(chunk_tokens, self._stored_tokens(plan))) / self.layout.sequence
        in_an_inner_layer = max(
            max(self._working(layer, level, tokens, plan.tile), self._looking_back(layer, level, tokens, earlier_keys))
            for layer, level in latest
        )
        reducing_outer_gradients = (width + FP32 + FP32 / self.layout.shards) * shape.outer_trained
        return [
            _Moment(gathered, kept_by_all, in_the_loss),
            _Moment(gathered, kept_by_all, reducing + in_the_last_layer),
            _Moment(gathered, kept_by_inner, reducing + in_an_inner_layer),
            running_ahead,
            _Moment(0, 0, reducing_outer_gradients),
        ]

    def footprint(self, plan: MemoryPlan) -> Footprint:
        """Predict what one rank holds at its peak under a plan."""
        peak = max(self._moments(plan), key=sum)
        stored_on_device, stored_on_host = self._store_parts(plan) if self.stores(plan) else (0, 0)
        teacher_head = math.prod(self.second_head) * self._width
        device = {
            "gathered weights": int(peak.gathered_weights),
            "kept activations": int(peak.kept_activations),
            "working memory": int(peak.working_memory),
            **_without_zeros({"stored keys": stored_on_device, "the teacher's head": teacher_head}),
        }

        parked = 0
        checkpoint_copy = 0
        if self.trains:
            tokens = _divide_up(self._chunk_tokens(plan), self.layout.sequence)
            parked = int(self.parked(plan.levels, tokens))
            if self.recipe.async_save:
                checkpoint_copy = CHECKPOINT_BYTES * self.shape.trained_parameters // self.layout.ranks
        host = _without_zeros(
            {
                "offloaded activations": _divide_up(parked, PAGE_BYTES) * PAGE_BYTES,
                "stored keys": stored_on_host,
                "checkpoint copy": checkpoint_copy,
            }
        )
        if self.recipe.offloads:
            return Footprint(device, self._state | host)
        return Footprint(self._state | device, host)
