"""The Engine does a step's arithmetic on this rank's share of the model: losses, gradients, their norm and clipping.

It takes a micro-batch through the decoder in passes, one chunk to a pass, in the order that the micro-batch lists.
"""

import contextlib
import math
import resource
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch

from finetune.batching.microbatch import Document, MicroBatch
from finetune.engine.decoder import Decoder, DeviceChunk, Loss, Predictions
from finetune.engine.head import Head
from finetune.engine.layers.driver import Dropping
from finetune.engine.parallel.backend import Backend, ChunkStore, MixerFactory
from finetune.engine.parallel.fsdp import fix_gradient_types, reshard
from finetune.engine.parallel.mesh import Mesh
from finetune.models.build import allocate
from finetune.models.lora import adapters_off
from finetune.models.shards import local, shard_of
from finetune.support.devices import to_device
from finetune.support.errors import RunError

BeforePass = Callable[[], None]  # This is called before each pass through the model, where a run may stop.

_CPU_NORM_VALUES = 2**16  # The most values of which a CPU takes a norm at once.
_CLIP_EPSILON = 1e-6


def squared_norm(tensors: list[torch.Tensor]) -> float:
    """Return the sum of the squares of all values.

    A CPU sums them in parts, because its norm of a whole shard of an 8B model's head comes out 0.6% short.
    """
    parts: list[torch.Tensor] = []
    for tensor in tensors:
        parts += tensor.view(-1).split(_CPU_NORM_VALUES) if tensor.is_cpu else [tensor]
    if not parts:
        return 0.0
    norms = torch.stack(torch._foreach_norm(parts)).cpu()
    return float(norms.double().square().sum())


class _CaughtLoss:
    """A wrapper that holds back a loss's exception until the model's forward has returned.

    The loss is computed inside FSDP's forward. If an exception left that, FSDP would keep its gathered weights for
    good, and later passes would compute with them after the real ones had changed.
    """

    def __init__(self, objective: Loss) -> None:
        self.objective = objective
        self.error: BaseException | None = None

    def loss(self, head: Head, hidden: torch.Tensor, predictions: Predictions) -> torch.Tensor:
        try:
            return self.objective.loss(head, hidden, predictions)
        except BaseException as error:
            self.error = error
            return hidden.new_zeros(())


class Engine:
    """A sharded decoder with its attention kernels. It runs micro-batches, and measures and clips their gradients."""

    def __init__(self, decoder: Decoder, backend: Backend, mesh: Mesh) -> None:
        self.decoder = decoder
        self.backend = backend
        self.model = decoder.model
        self.mesh = mesh
        self.device = mesh.world.device
        self.backward_passes = 0  # How many backward passes have begun.
        self._draw: str | None = None  # While dropout is on, this names the seed and the step.
        self._is_inside_pass = False  # This stays True if an exception comes from inside the model.
        self.parameters: dict[str, torch.nn.Parameter] = {}  # This is empty while the model is on the meta device.
        self._own_names = [name for name, parameter in self.model.named_parameters() if parameter.requires_grad]

    @property
    def own_parameters(self) -> dict[str, torch.nn.Parameter]:
        """The parameters that train, which checkpoints and the export hold: the whole model's, or an adapter's."""
        named = self.parameters or dict(self.model.named_parameters())
        return {name: named[name] for name in self._own_names}

    def allocate(self, offload: bool) -> None:
        """Give the weights their memory, once. They hold garbage until they are loaded."""
        if not self.parameters:
            allocate(self.model, torch.device("cpu") if offload else self.device, self.device)
            self.parameters = dict(self.model.named_parameters())
            fix_gradient_types(self.decoder, list(self.own_parameters.values()))
        self.drop_gathered_weights()

    @contextlib.contextmanager
    def with_dropout(self, seed: int, step: int) -> Iterator[None]:
        """Within the block, an adapter's dropout is on. Passes without a graph get the same masks as the others."""
        self._draw = f"{seed} {step}" if self.decoder.has_dropout else None
        try:
            yield
        finally:
            self._draw = None

    def run(
        self, batch: MicroBatch, objective: Loss, before_pass: BeforePass, documents: Sequence[Document] = ()
    ) -> torch.Tensor:
        """Return this rank's share of the batch's loss. With gradients on, also reduce its gradient into the shards."""
        if self._is_inside_pass:
            raise RunError(
                "An earlier call failed inside the model, and has left its shards in an unknown state. The weights can "
                "still be saved. To go on, build a new Learner or Trainer, and load them there."
            )
        trains = torch.is_grad_enabled()
        layers_on_host = self.decoder.memory.stores_on_host
        host = self.decoder.host(self.device) if layers_on_host else None
        store = ChunkStore(batch, host, layers_on_host)
        losses = []
        for chunk_pass, chunk in batch.chunk_passes(trains):
            before_pass()
            has_graph = trains and chunk_pass.has_loss
            is_one_of_several = chunk is not batch.idle and len(batch.chunks) > 1
            mixers = MixerFactory(self.backend, chunk, store if is_one_of_several else None, writes=not has_graph)
            inputs = DeviceChunk(chunk, documents, mixers.for_layer, self.device)
            if self._draw:
                part = self.mesh.world.rank % self.mesh.layout.tensor
                inputs.dropping = Dropping(to_device(chunk.keys, self.device), self._draw, part)
            if self.mesh.layout.experts > 1:  # Experts exchange each tile's tokens, so all ranks need as many tiles.
                inputs.most_tokens = [int(count) for count in self.mesh.world.all_max(inputs.most_tokens)]
            is_frozen = is_one_of_several and chunk.number < batch.frozen
            losses.append(self._run_chunk(inputs, objective if chunk_pass.has_loss else None, has_graph, is_frozen))
            for finished in chunk_pass.frees:
                store.free(finished)
        return sum(losses[1:], losses[0])

    def _run_chunk(self, inputs: DeviceChunk, objective: Loss | None, has_graph: bool, is_frozen: bool) -> torch.Tensor:
        """Make one pass, and return its loss. `is_frozen` is True for tokens before an activated adapter's marker."""
        caught = _CaughtLoss(objective) if objective else None
        self._is_inside_pass = True
        with torch.set_grad_enabled(has_graph), adapters_off(self.model) if is_frozen else contextlib.nullcontext():
            loss = self.decoder.forward(inputs, caught)
        if has_graph and not (caught and caught.error):
            self.backward_passes += 1
            loss.backward()
        loss = loss.detach()
        self.drop_gathered_weights()  # Layers that had no backward still hold their gathered weights.
        self._is_inside_pass = False
        if caught and caught.error:
            raise caught.error
        return loss

    def drop_gathered_weights(self) -> None:
        reshard(self.decoder)

    def release(self) -> None:
        """Free the weights explicitly, because FSDP's hooks may outlive the model."""
        for parameter in self.parameters.values():
            storage = local(parameter).untyped_storage()
            if storage.resizable():  # Pinned memory cannot be resized. It is freed when the model is collected.
                storage.resize_(0)
        if self.device.type != "cpu":
            torch.accelerator.empty_cache()

    def _gradients(self) -> list[torch.Tensor]:
        """Return the sharded gradients of which this rank holds at least one value."""
        gradients = (parameter.grad for parameter in self.parameters.values())
        return [gradient for gradient in gradients if gradient is not None and local(gradient).numel()]

    def gradient_norm(self) -> float:
        """Return the norm of the whole gradient, which is the same number on every rank."""
        by_replicas = defaultdict[int, list[torch.Tensor]](list)
        for gradient in self._gradients():
            by_replicas[shard_of(gradient).replicas].append(local(gradient))
        # A shard that several ranks hold must count only once in the sum over ranks.
        local_sum = sum(squared_norm(gradients) / replicas for replicas, gradients in by_replicas.items())
        return math.sqrt(self.mesh.world.all_reduce([local_sum])[0])

    def weights_are_finite(self) -> bool:
        """Return whether the weights that train are finite on all ranks."""
        extremes: list[torch.Tensor] = []
        for parameter in self.own_parameters.values():
            shard = local(parameter)
            if shard.numel():
                extremes.extend(shard.aminmax())
        stacked = torch.stack(extremes) if extremes else torch.zeros(1)
        extremes.clear()  # Each of these scalars takes a whole block of a GPU's allocator.
        has_non_finite = not stacked.isfinite().all()
        return not self.mesh.world.all_max([has_non_finite])[0]

    def clip(self, norm: float, limit: float) -> None:
        """Scale the gradient, whose norm is `norm`, down to a norm of `limit`. A limit of 0 turns clipping off."""
        if limit and norm + _CLIP_EPSILON > limit:
            for gradient in self._gradients():
                local(gradient).mul_(limit / (norm + _CLIP_EPSILON))

    def end_step(self, empty_cache: bool) -> int:
        """Wait for the device, and return its peak bytes in this step. On a CPU, return the process's peak so far."""
        if self.device.type == "cpu":
            bytes_per_unit = 1 if sys.platform == "darwin" else 1024
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
        torch.accelerator.synchronize()
        peak = torch.accelerator.max_memory_allocated()
        torch.accelerator.reset_peak_memory_stats()
        if empty_cache:
            torch.accelerator.empty_cache()
        return int(peak)
