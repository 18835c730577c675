"""A stock Hugging Face model, run over one micro-batch to its loss."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from finetune.attention.mixer import Mixer
from finetune.batching.microbatch import Document, MicroBatch
from finetune.model.build import final_norm
from finetune.model.families import family_of
from finetune.model.head import Head
from finetune.model.layers.driver import Context, FrozenPart, Layer
from finetune.model.layers.llama import LlamaStack
from finetune.model.layers.split import LayerSplit, Stack
from finetune.model.layers.stock import StockStack
from finetune.model.offload import ActivationOffload, HostPages
from finetune.model.recompute import MemoryPlan
from finetune.system.devices import to_device

# (a layer, whether it is the last) -> a mixer for each frozen part, and then that of the other tokens. This is where
# sequence parallelism comes in.
MixersOf = Callable[[LayerSplit, bool], list[Mixer]]


class Predictions:
    """What an objective knows of this rank's predictions in one micro-batch. There may be none."""

    def __init__(self, batch: MicroBatch, documents: Sequence[Document], device: torch.device) -> None:
        self.labels = to_device(batch.labels, device)
        # They hold the step's divisor. A prediction that several documents share has the sum of their weights.
        self.weights = to_device(batch.weights, device)
        self.targets = batch.targets  # on the host: each document's own targets, and the prediction of each
        self._documents = documents

    def column(self, name: str) -> Tensor:
        """A column of numbers, with a value for each of `targets`."""
        entries, parts = self.targets.entry, []
        owners = np.searchsorted([document.first_target for document in self._documents], entries, "right") - 1
        for own in np.split(np.arange(len(entries)), np.flatnonzero(np.diff(owners)) + 1):
            if len(own):
                document = self._documents[owners[own[0]]]
                values = np.asarray(document.columns[name])
                parts.append(values[entries[own] - document.first_target] if values.ndim else values.repeat(len(own)))
        found = to_device(np.concatenate(parts) if parts else np.zeros(0), self.labels.device)
        return found.float() if found.dtype == torch.float64 else found


class Loss(Protocol):
    def loss(self, head: Head, hidden: Tensor, predictions: Predictions) -> Tensor: ...


class DeviceBatch:
    """A micro-batch on the device. Not a dataclass, since FSDP would search one for tensors."""

    def __init__(
        self, batch: MicroBatch, documents: Sequence[Document], mixers: MixersOf, device: torch.device
    ) -> None:
        self.ids, self.positions = to_device(batch.ids, device), to_device(batch.positions, device)
        self.queries, self.predicting = to_device(batch.queries, device), to_device(batch.predicting, device)
        self.sources, self.predictions = to_device(batch.sources, device), Predictions(batch, documents, device)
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

    def use_levels(self, memory: MemoryPlan) -> None:
        """They may change between steps."""
        self.memory = memory
        for layer, level in zip(self.layers, memory.levels, strict=True):
            layer.level = level

    def forward(self, inputs: DeviceBatch, objective: Loss) -> Tensor:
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
            context = Context(inputs.mixers(layer.split, is_last), own, frozen)
            context.only, context.rebuild_input = (inputs.queries, inputs.predicting) if is_last else None, rebuild
            with offload.layer() if offload and layer.level == "offload" and not is_last else contextlib.nullcontext():
                hidden = layer.forward(hidden, context)
            rebuild = context.rebuild_output
        frozen.clear()
        if offload:
            offload.release()
        hidden = final_norm(self.model)(hidden).index_select(0, inputs.sources)
        return objective.loss(Head.of(self.model, self.memory.loss_chunk), hidden, inputs.predictions)
