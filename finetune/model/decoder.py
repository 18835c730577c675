"""A stock Hugging Face model, run over one micro-batch to its loss. The model itself is not changed."""

import contextlib
from typing import Any, Protocol

import torch
from torch import Tensor

from finetune.attention.mixer import Mixer
from finetune.batching.microbatch import MicroBatch
from finetune.devices import to_device
from finetune.model.head import Head
from finetune.model.layers.driver import Context, Layer
from finetune.model.layers.llama import LlamaSplit
from finetune.model.layers.split import LayerSplit
from finetune.model.offload import ActivationOffload
from finetune.model.recompute import MemoryPlan


class Mixers(Protocol):
    """One micro-batch's mixers. This is where sequence parallelism comes in."""

    def for_layer(self, split: LayerSplit, is_last: bool) -> Mixer: ...


class Predictions:
    """What an objective knows of this rank's predictions in one micro-batch. There may be none."""

    def __init__(self, batch: MicroBatch, device: torch.device) -> None:
        self.labels = to_device(batch.labels, device)
        # They hold the step's divisor. A prediction that several documents share has the sum of their weights.
        self.weights = to_device(batch.weights, device)
        self.targets = batch.targets  # on the host: each document's own targets, and the prediction of each


class Loss(Protocol):
    def loss(self, head: Head, hidden: Tensor, predictions: Predictions) -> Tensor: ...


class Inputs:
    """A micro-batch on the device. Not a dataclass, since FSDP would search one for tensors."""

    def __init__(self, batch: MicroBatch, mixers: Mixers, device: torch.device) -> None:
        self.ids, self.positions = to_device(batch.ids, device), to_device(batch.positions, device)
        self.queries, self.predicting = to_device(batch.queries, device), to_device(batch.predicting, device)
        self.sources, self.predictions = to_device(batch.sources, device), Predictions(batch, device)
        self.mixers = mixers


def rotation(rotary: Any, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines and sines of the rotary phases, each (tokens, 1, dim / 2) in fp32."""
    # Not the module's own forward: transformers 4 uses a matrix product there, which TF32 would round.
    phases = positions.float()[:, None, None] * rotary.inv_freq
    return phases.cos() * rotary.attention_scaling, phases.sin() * rotary.attention_scaling


class Decoder:
    def __init__(self, model: Any, memory: MemoryPlan, compiled: bool) -> None:
        self.model, self.memory, modules = model, memory, model.model.layers
        # The last layer works on few tokens, in shapes of its own, so compiling it would not pay.
        self.layers = [
            Layer(LlamaSplit(module), level, memory.tile, compiled and module is not modules[-1])
            for module, level in zip(modules, memory.levels, strict=True)
        ]

    def forward(self, inputs: Inputs, objective: Loss) -> Tensor:
        """Return this rank's share of the step's loss."""
        body = self.model.model
        hidden, waves, rebuild = body.embed_tokens(inputs.ids), rotation(body.rotary_emb, inputs.positions), None
        offloads = "offload" in self.memory.levels and torch.is_grad_enabled()
        offload = ActivationOffload(hidden.device) if offloads else None
        for layer in self.layers:
            is_last = layer is self.layers[-1]
            only = (inputs.queries, inputs.predicting) if is_last else None
            context = Context(inputs.mixers.for_layer(layer.split, is_last), waves, only)
            context.rebuild_input = rebuild
            with offload.layer() if offload and layer.level == "offload" and not is_last else contextlib.nullcontext():
                hidden = layer.forward(hidden, context)
            rebuild = context.rebuild_output
        if offload:
            offload.release()
        hidden = body.norm(hidden).index_select(0, inputs.sources)
        return objective.loss(Head(self.model.lm_head.weight, self.memory.loss_chunk), hidden, inputs.predictions)
