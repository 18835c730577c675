"""A stock Hugging Face model, run over one micro-batch to its loss.

`attach` adds one method, `stream`, to the model and to each layer, for FSDP to hook. Their own `forward` is untouched.
"""

import contextlib
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from finetune.batching.blocks import Pass
from finetune.batching.microbatch import MicroBatch
from finetune.model.attention import Attention, Exchange
from finetune.model.layer import Context, run_layer
from finetune.model.loss import target_loss
from finetune.model.memory import MemoryPlan
from finetune.model.transfer import ActivationOffload, to_device

METHOD = "stream"


class Runtime:
    """How this rank runs micro-batches. The two factories are where parallelism comes in."""

    def __init__(
        self,
        device: torch.device,
        memory: MemoryPlan,
        attention: Callable[[Sequence[Pass]], Attention],
        exchange: Callable[[Sequence[int], int], Exchange],
    ) -> None:
        self.device, self.memory, self.attention, self.exchange = device, memory, attention, exchange


def _loss(runtime: Runtime, model: Any, next_batch: Callable[[], MicroBatch]) -> Tensor:
    batch, body, memory = next_batch(), model.model, runtime.memory
    ids, positions, queries, kept, sources, labels, weights = (
        to_device(values, runtime.device)
        for values in (
            batch.ids,
            batch.positions,
            batch.queries,
            batch.kept,
            batch.sources,
            batch.labels,
            batch.weights,
        )
    )
    # Not the module's own forward: transformers 4 uses a matrix product there, which TF32 would round.
    phases = positions.float()[:, None, None] * body.rotary_emb.inv_freq  # (tokens, 1, dim / 2)
    cos, sin = (wave * body.rotary_emb.attention_scaling for wave in (phases.cos(), phases.sin()))
    del phases
    everywhere = runtime.exchange([len(ids)] * len(batch.query_counts), len(ids))
    inner = Context(runtime.attention(batch.passes), everywhere, (cos, sin), memory.tile)
    at_targets = runtime.exchange(batch.query_counts, len(ids))
    last = Context(runtime.attention(batch.last_passes), at_targets, (cos, sin), memory.tile, queries, kept)

    offload = ActivationOffload(runtime.device) if "offload" in memory.levels and torch.is_grad_enabled() else None
    hidden = body.embed_tokens(ids)
    for layer, level in zip(body.layers, memory.levels, strict=True):
        is_last = layer is body.layers[-1]
        with offload.layer() if offload and level == "offload" and not is_last else contextlib.nullcontext():
            hidden = getattr(layer, METHOD)(hidden, last if is_last else inner, level)
    if offload:
        offload.release()
    hidden = body.norm(hidden).index_select(0, sources)
    return target_loss(hidden, model.lm_head.weight, labels, weights, memory.loss_chunk)


def attach(model: Any, runtime: Runtime) -> None:
    setattr(model, METHOD, types.MethodType(lambda self, next_batch: _loss(runtime, self, next_batch), model))
    for layer in model.model.layers:
        setattr(layer, METHOD, types.MethodType(run_layer, layer))


def micro_batch_loss(model: Any, batch: MicroBatch) -> Tensor:
    """This rank's share of the step's loss."""
    # FSDP searches a call's arguments for tensors. Behind a function, thousands of block bounds are spared that.
    return getattr(model, METHOD)(lambda: batch)
