"""Parallelism applied to a plain model from outside, in order: kernel, exchange, recomputation, sharding."""

from dataclasses import dataclass
from typing import Any

import torch

from finetune.attention.choice import choose_kernel
from finetune.attention.kernels.base import DETERMINISTIC, Kernel, Need
from finetune.attention.mixer import Exchange, Mixer, NoExchange, SoftmaxMixer
from finetune.attention.softmax import Attention, BlockAttention
from finetune.batching.microbatch import MicroBatch
from finetune.config.layout import local_heads
from finetune.config.recipe import Recipe
from finetune.model.config import Shape
from finetune.model.decoder import Decoder
from finetune.model.layers.split import LayerSplit
from finetune.model.recompute import MemoryPlan
from finetune.parallel import fsdp, ring
from finetune.parallel.mesh import Mesh
from finetune.parallel.ulysses import Heads, Ulysses


@dataclass(frozen=True)
class Mixing:
    """How this rank's tokens meet the others'."""

    mesh: Mesh
    kernel: Kernel | None  # None under a ring, whose library calls its own
    heads: Heads | None  # None without Ulysses
    description: str


class BatchMixers:
    """The mixers of one micro-batch. Layers that attend alike share their blocks on the device."""

    def __init__(self, mixing: Mixing, batch: MicroBatch) -> None:
        self.mixing, self.batch = mixing, batch
        self._attentions: dict[bool, Attention] = {}

    def for_layer(self, split: LayerSplit, is_last: bool) -> Mixer:
        if is_last not in self._attentions:
            self._attentions[is_last] = self._attention(is_last)
        return SoftmaxMixer(self._attentions[is_last], self._exchange(is_last), split.scale)

    def _attention(self, is_last: bool) -> Attention:
        mesh, kernel = self.mixing.mesh, self.mixing.kernel
        passes = self.batch.last_passes if is_last else self.batch.passes
        if kernel is None:
            return ring.RingAttention(mesh.ring, mesh.world.device, passes)
        return BlockAttention(kernel, mesh.world.device, passes)

    def _exchange(self, is_last: bool) -> Exchange:
        heads, tokens = self.mixing.heads, len(self.batch.ids)
        if heads is None:
            return NoExchange()
        return Ulysses(heads, self.batch.query_counts if is_last else [tokens] * heads.size, tokens)


def kernel_need(device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int, *features: str) -> Need:
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    return Need(device, dtype, heads, kv_heads, dim, frozenset(features), generation)


def _checked_mixing(mesh: Mesh, shape: Shape, recipe: Recipe, dtype: torch.dtype) -> Mixing:
    world, layout = mesh.world, mesh.layout
    features = [DETERMINISTIC] if recipe.deterministic else []
    local = local_heads(shape.heads, shape.kv_heads, layout.ulysses)
    need = kernel_need(world.device, dtype, *local, shape.head_dim, *features)
    if layout.ring > 1:
        group = mesh.ring
        kernel, title, error = None, ring.TITLE, max(world.each(lambda: ring.check_ring(group, need)))
    else:
        choice = choose_kernel(recipe.attention_kernel, need, world.gather)
        kernel, title, error = choice.kernel, f"{choice.kernel.name}: {choice.kernel.title}", choice.error
    heads = Heads(mesh.ulysses, shape.heads, shape.kv_heads, world.device) if layout.ulysses > 1 else None
    description = f"{title} in {str(dtype).removeprefix('torch.')}; self-check passed (error {error:.0e})"
    return Mixing(mesh, kernel, heads, description)


def parallelize(model: Any, shape: Shape, recipe: Recipe, mesh: Mesh, memory: MemoryPlan) -> tuple[Decoder, Mixing]:
    dtype = torch.bfloat16 if recipe.bf16 else torch.float32
    mixing = _checked_mixing(mesh, shape, recipe, dtype)
    decoder = Decoder(model, memory, recipe.torch_compile)
    fsdp.shard(decoder, mesh, dtype, recipe.offloads, keep_gathered="shard_grad_op" in recipe.fsdp)
    return decoder, mixing
