"""The Decoder runs a stock Hugging Face model over one chunk, from its token ids to its loss.

It does not call the model's forward. It embeds the tokens, drives each layer at that layer's memory level, and gives
the final hidden states of the predicting tokens to an objective.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from finetune.batching.microbatch import Chunk, Document
from finetune.engine.attention.mixer import Mixer, Softmax
from finetune.engine.head import Head
from finetune.engine.layers.driver import ChunkContext, Dropping, Layer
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

# This takes a layer's number, the layer, and whether the layer is the last, and returns the layer's mixer. Sequence
# parallelism comes in through the mixer.
MixerOf = Callable[[int, LayerSplit, bool], Mixer]


class Predictions:
    """What an objective knows of this rank's predictions in one pass through the model. There may be none.

    A target is a token that one document is trained on. Equal targets inside a shared prefix share one prediction, so
    there may be more targets than predictions. The engine builds this object and gives it to `Objective.loss`.

    Args:
        chunk: The tokens of this pass.
        documents: The step's documents, from which `column` reads.
        device: The device that the model computes on.

    Attributes:
        labels: The token id that each prediction should give, as (predictions,).
        weights: Each prediction's weight in the loss, as (predictions,). The weights already hold the step's divisor.
            A prediction that several documents share has the sum of their weights.
        targets: Numpy arrays on the host, with an entry for each target of each document: the target's `prediction`,
            `document`, `position` and `weight`.

    Example:
        >>> def loss(self, head, hidden, predictions):
        ...     return head.cross_entropy(hidden, predictions.labels, predictions.weights)
    """

    def __init__(self, chunk: Chunk, documents: Sequence[Document], device: torch.device) -> None:
        self.labels = to_device(chunk.labels, device)
        self.weights = to_device(chunk.weights, device)
        self.targets = chunk.targets
        self._documents = documents

    def column(self, name: str) -> Tensor:
        """Read a column of numbers from the documents.

        Args:
            name: The column's name. A document has either one value for each of its targets, or one for all of them.

        Returns:
            A tensor on the device, with one value for each entry of `targets`. Values in fp64 become fp32.

        Example:
            >>> log_p = head.log_probabilities(hidden, predictions.labels)[predictions.targets.prediction]
            >>> ratio = (log_p - predictions.column("logprobs")).exp()
        """
        entries = self.targets.entry
        first_targets = [document.first_target for document in self._documents]
        owners = np.searchsorted(first_targets, entries, "right") - 1
        owner_changes = np.flatnonzero(np.diff(owners)) + 1
        parts = []
        for indices in np.split(np.arange(len(entries)), owner_changes):
            if not len(indices):
                continue
            document = self._documents[owners[indices[0]]]
            values = np.asarray(document.columns[name])
            if values.ndim:
                parts.append(values[entries[indices] - document.first_target])
            else:
                parts.append(values.repeat(len(indices)))
        column = to_device(np.concatenate(parts) if parts else np.zeros(0), self.labels.device)
        return column.float() if column.dtype == torch.float64 else column


class Loss(Protocol):
    """The part of an objective that the decoder calls."""

    def loss(self, head: Head, hidden: Tensor, predictions: Predictions) -> Tensor: ...


class DeviceChunk:
    """A chunk's tensors on the device. This is not a dataclass, because FSDP would search a dataclass for tensors."""

    def __init__(self, chunk: Chunk, documents: Sequence[Document], mixer_of: MixerOf, device: torch.device) -> None:
        self.ids = to_device(chunk.ids, device)
        self.positions = to_device(chunk.positions, device)
        self.queries = to_device(chunk.queries, device)
        self.predicting = to_device(chunk.predicting, device)
        self.sources = to_device(chunk.sources, device)
        self.predictions = Predictions(chunk, documents, device)
        self.mixer_of = mixer_of
        self.dropping: Dropping | None = None  # This is set in a training step of an adapter that has dropout.
        # The first count is of the tokens that an inner layer finishes, and the second of those that the last one does.
        self.most_tokens = [len(chunk.ids), len(chunk.predicting)]


class Decoder:
    """A stock model's layers, each ready to run at its memory level.

    Args:
        model: The transformers model, which owns the weights.
        memory: The memory level of each layer, and the sizes of tiles.
        compiled: Whether the token-wise work runs under torch.compile.
        formats: The format of each quantized parameter, by the parameter's name.
    """

    def __init__(self, model: Any, memory: MemoryPlan, compiled: bool, formats: dict[str, Format]) -> None:
        self.model = model
        self.memory = memory
        route_stock_experts(model)
        is_written_out = family_of(model.config.model_type).written_out
        self.stack: Stack = LlamaStack(model) if is_written_out else StockStack(model)
        splits = self.stack.splits
        # For each layer, this is the number of the earlier layer whose keys and values it borrows, or None.
        self._sources = [split.mixes.source if isinstance(split.mixes, Softmax) else None for split in splits]
        self._host: HostPages | None = None
        packed = {model.get_parameter(name): form for name, form in formats.items()}
        self.layers: list[Layer] = []
        for split, level in zip(splits, memory.levels, strict=True):
            # The last layer works on few tokens, in shapes that no other layer has, so compiling it would not pay.
            is_compiled = compiled and split is not splits[-1]
            self.layers.append(Layer(split, PackedLayer(split.module, packed), level, memory.tile, is_compiled))

    @property
    def has_dropout(self) -> bool:
        return any(layer.dropouts for layer in self.layers)

    def use_levels(self, memory: MemoryPlan) -> None:
        """Switch to another plan's memory levels. The levels may change between steps."""
        self.memory = memory
        for layer, level in zip(self.layers, memory.levels, strict=True):
            layer.level = level

    def host(self, device: torch.device) -> HostPages:
        """Return the pool of host memory, which is made on first use."""
        self._host = self._host or HostPages(device)
        return self._host

    def forward(self, inputs: DeviceChunk, objective: Loss | None) -> Tensor:
        """Return this rank's share of the step's loss, or zero if there is no objective."""
        hidden, constants_by_layer = self.stack.embed(inputs.ids, inputs.positions)
        offloads = "offload" in self.memory.levels and torch.is_grad_enabled()
        offload = ActivationOffload(self.host(hidden.device)) if offloads else None
        rebuild = None
        lent: dict[int | None, Constants] = {None: ()}  # Keys and values, by the number of the layer that lends them.
        for number, (layer, constants) in enumerate(zip(self.layers, constants_by_layer, strict=True)):
            is_last = layer is self.layers[-1]
            context = ChunkContext(
                mixer=inputs.mixer_of(number, layer.split, is_last),
                constants=(*constants, *lent[self._sources[number]]),
                lends=number in self._sources,
                most_tokens=inputs.most_tokens[1 if is_last else 0],
            )
            if inputs.dropping:
                context.drop_values(inputs.dropping)
            context.rebuild_input = rebuild
            if is_last:
                context.only = inputs.queries, inputs.predicting
            is_offloaded = layer.level == "offload" and not is_last
            with offload.layer() if offload and is_offloaded else contextlib.nullcontext():
                hidden = layer.forward(hidden, context)
            rebuild = context.rebuild_output
            lent[number] = context.lent
        if objective is None:
            return hidden.new_zeros((), dtype=torch.float32)
        if offload:
            offload.release()
        hidden = final_norm(self.model)(hidden).index_select(0, inputs.sources)  # (predictions, hidden size)
        return objective.loss(Head.of(self.model, self.memory.loss_tile), hidden, inputs.predictions)
