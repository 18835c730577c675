"""A stock Hugging Face model, run over one micro-batch to its loss."""

import contextlib
from typing import Any, Protocol

import torch
from torch import Tensor

from finetune.attention.mixer import Mixer
from finetune.batching.microbatch import MicroBatch
from finetune.devices import to_device
from finetune.model.build import final_norm
from finetune.model.families import family_of
from finetune.model.head import Head
from finetune.model.layers.driver import Context, FrozenPart, Layer
from finetune.model.layers.llama import LlamaStack
from finetune.model.layers.split import LayerSplit, Stack
from finetune.model.layers.stock import StockStack
from finetune.model.offload import ActivationOffload, HostPages
from finetune.model.recompute import MemoryPlan


class Mixers(Protocol):
    """One micro-batch's mixers. This is where sequence parallelism comes in."""

    def for_layer(self, split: LayerSplit, is_last: bool) -> list[Mixer]:
        """One for each frozen part, and then that of the other tokens."""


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
        self.frozen = [(to_device(part.ids, device), to_device(part.positions, device)) for part in batch.frozen]
        self.mixers = mixers


class Decoder:
    def __init__(self, model: Any, memory: MemoryPlan, compiled: bool) -> None:
        self.model, self.memory = model, memory
        self.stack: Stack = LlamaStack(model) if family_of(model.config.model_type).written_out else StockStack(model)
        splits = self.stack.splits
        self._host: HostPages | None = None
        # The last layer works on few tokens, in shapes of its own, so compiling it would not pay.
        self.layers = [
            Layer(split, level, memory.tile, compiled and split is not splits[-1])
            for split, level in zip(splits, memory.levels, strict=True)
        ]

    def forward(self, inputs: Inputs, objective: Loss) -> Tensor:
        """Return this rank's share of the step's loss."""
        with torch.no_grad():
            frozen = [FrozenPart(*self.stack.embed(*part)) for part in inputs.frozen]
        (hidden, constants), rebuild = self.stack.embed(inputs.ids, inputs.positions), None
        offload = None
        if "offload" in self.memory.levels and torch.is_grad_enabled():
            self._host = self._host or HostPages(hidden.device)
            offload = ActivationOffload(self._host)
        for layer, own in zip(self.layers, constants, strict=True):
            is_last = layer is self.layers[-1]
            context = Context(inputs.mixers.for_layer(layer.split, is_last), own, frozen)
            context.only, context.rebuild_input = (inputs.queries, inputs.predicting) if is_last else None, rebuild
            with offload.layer() if offload and layer.level == "offload" and not is_last else contextlib.nullcontext():
                hidden = layer.forward(hidden, context)
            rebuild = context.rebuild_output
        frozen.clear()
        if offload:
            offload.release()
        hidden = final_norm(self.model)(hidden).index_select(0, inputs.sources)
        return objective.loss(Head.of(self.model, self.memory.loss_chunk), hidden, inputs.predictions)
