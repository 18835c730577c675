"""A stock Hugging Face model, run over one chunk to its loss."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from finetune.batching.microbatch import Chunk, Document
from finetune.engine.attention.mixer import Mixer, Softmax
from finetune.engine.head import Head
from finetune.engine.layers.driver import ChunkContext, Layer
from finetune.engine.layers.experts import route_stock_experts
from finetune.engine.layers.llama import LlamaStack
from finetune.engine.layers.split import Constants, LayerSplit, Stack
from finetune.engine.layers.stock import StockStack
from finetune.engine.offload import ActivationOffload
from finetune.engine.recompute import MemoryPlan
from finetune.models.build import final_norm
from finetune.models.families import family_of
from finetune.models.quantized.formats import Format
from finetune.models.quantized.packed import PackedLayer
from finetune.support.devices import to_device
from finetune.support.pages import HostPages

# (a layer's number, the layer, whether it is the last) -> its mixer. This is where sequence parallelism comes in.
MixerOf = Callable[[int, LayerSplit, bool], Mixer]


class Predictions:
    """What an objective knows of this rank's predictions in one pass through the model. There may be none."""

    def __init__(self, chunk: Chunk, documents: Sequence[Document], device: torch.device) -> None:
        self.labels = to_device(chunk.labels, device)
        # They hold the step's divisor. A prediction that several documents share has the sum of their weights.
        self.weights = to_device(chunk.weights, device)
        self.targets = chunk.targets  # on the host: each document's own targets, and the prediction of each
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


class DeviceChunk:
    """A chunk on the device. Not a dataclass, since FSDP would search one for tensors."""

    def __init__(self, chunk: Chunk, documents: Sequence[Document], mixer_of: MixerOf, device: torch.device) -> None:
        self.ids, self.positions = to_device(chunk.ids, device), to_device(chunk.positions, device)
        self.queries, self.predicting = to_device(chunk.queries, device), to_device(chunk.predicting, device)
        self.sources, self.predictions = to_device(chunk.sources, device), Predictions(chunk, documents, device)
        self.mixer_of = mixer_of
        self.most_tokens = [len(chunk.ids), len(chunk.predicting)]  # that an inner layer finishes, and the last


class Decoder:
    def __init__(self, model: Any, memory: MemoryPlan, compiled: bool, formats: dict[str, Format]) -> None:
        self.model, self.memory = model, memory
        route_stock_experts(model)
        self.stack: Stack = LlamaStack(model) if family_of(model.config.model_type).written_out else StockStack(model)
        splits = self.stack.splits
        self._sources = [split.mixes.source if isinstance(split.mixes, Softmax) else None for split in splits]
        self._host: HostPages | None = None
        packed = {model.get_parameter(name): form for name, form in formats.items()}
        # The last layer works on few tokens, in shapes of its own, so compiling it would not pay.
        self.layers = [
            Layer(split, PackedLayer(split.module, packed), level, memory.tile, compiled and split is not splits[-1])
            for split, level in zip(splits, memory.levels, strict=True)
        ]

    def use_levels(self, memory: MemoryPlan) -> None:
        """They may change between steps."""
        self.memory = memory
        for layer, level in zip(self.layers, memory.levels, strict=True):
            layer.level = level

    def host(self, device: torch.device) -> HostPages:
        self._host = self._host or HostPages(device)
        return self._host

    def forward(self, inputs: DeviceChunk, objective: Loss | None) -> Tensor:
        """Return this rank's share of the step's loss."""
        (hidden, constants), rebuild = self.stack.embed(inputs.ids, inputs.positions), None
        offloads = "offload" in self.memory.levels and torch.is_grad_enabled()
        offload = ActivationOffload(self.host(hidden.device)) if offloads else None
        lent: dict[int | None, Constants] = {None: ()}
        for number, (layer, own) in enumerate(zip(self.layers, constants, strict=True)):
            is_last = layer is self.layers[-1]
            mixer = inputs.mixer_of(number, layer.split, is_last)
            context = ChunkContext(
                mixer, (*own, *lent[self._sources[number]]), number in self._sources, inputs.most_tokens[is_last]
            )
            context.only, context.rebuild_input = (inputs.queries, inputs.predicting) if is_last else None, rebuild
            with offload.layer() if offload and layer.level == "offload" and not is_last else contextlib.nullcontext():
                hidden = layer.forward(hidden, context)
            rebuild, lent[number] = context.rebuild_output, context.lent
        if objective is None:
            return hidden.new_zeros((), dtype=torch.float32)
        if offload:
            offload.release()
        hidden = final_norm(self.model)(hidden).index_select(0, inputs.sources)
        return objective.loss(Head.of(self.model, self.memory.loss_chunk), hidden, inputs.predictions)
