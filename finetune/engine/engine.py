"""The arithmetic of a step on this rank's share of the model: losses, gradients, their norm and clipping."""

import contextlib
import math
import resource
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from finetune.batching.microbatch import Document, MicroBatch
from finetune.engine.decoder import Decoder, DeviceChunk, Loss, Predictions
from finetune.engine.head import Head
from finetune.engine.parallel.backend import Backend, ChunkStore, MixerFactory
from finetune.engine.parallel.fsdp import reshard, settle_types
from finetune.engine.parallel.mesh import Mesh
from finetune.models.build import allocate
from finetune.models.lora import adapters_off
from finetune.models.shards import local, shard_of
from finetune.support.errors import RunError

BeforePass = Callable[[], None]  # called before each pass through the model, where a run may stop


def squared_norm(tensors: list[torch.Tensor]) -> float:
    """The sum of squares. On a CPU it is taken in pieces: whole, it is 0.6% short on a shard of an 8B model's head."""
    pieces = [piece for x in tensors for piece in (x.view(-1).split(2**16) if x.is_cpu else [x])]
    return float(torch.stack(torch._foreach_norm(pieces)).cpu().double().square().sum()) if pieces else 0.0


class _CaughtLoss:
    """Stands in for a loss, and keeps its exception until the model's forward has returned.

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
    def __init__(self, decoder: Decoder, backend: Backend, mesh: Mesh) -> None:
        self.decoder, self.backend = decoder, backend
        self.model, self.mesh, self.device = decoder.model, mesh, mesh.world.device
        self.backward_passes = 0  # How many have begun.
        self._is_inside_pass = False  # It stays True if an exception comes from inside the model.
        self.parameters: dict[str, torch.nn.Parameter] = {}  # empty while the model is on the meta device
        self._own_names = [name for name, parameter in self.model.named_parameters() if parameter.requires_grad]

    @property
    def own_parameters(self) -> dict[str, torch.nn.Parameter]:
        """Those that checkpoints and the export hold: all of them, or an adapter's."""
        named = self.parameters or dict(self.model.named_parameters())
        return {name: named[name] for name in self._own_names}

    def allocate(self, offload: bool) -> None:
        """Give the weights their memory, once. They hold garbage until they are loaded."""
        if not self.parameters:
            allocate(self.model, torch.device("cpu") if offload else self.device, self.device)
            self.parameters = dict(self.model.named_parameters())
            settle_types(self.decoder, list(self.own_parameters.values()))
        self.drop_gathered_weights()

    def run(
        self, batch: MicroBatch, objective: Loss, before_pass: BeforePass, documents: Sequence[Document] = ()
    ) -> torch.Tensor:
        """Return this rank's share of the loss. With gradients on, also reduce the batch's into the shards."""
        if self._is_inside_pass:
            raise RunError(
                "An earlier call failed inside the model, and has left its shards in an unknown state. The weights can "
                "still be saved. To go on, build a new Learner or Trainer, and load them there."
            )
        trains = torch.is_grad_enabled()
        on_host = self.decoder.memory.stores_on_host
        store = ChunkStore(batch, self.decoder.host(self.device) if on_host else None, on_host)
        losses = []
        for turn, chunk in batch.turns(trains):
            before_pass()
            has_graph = trains and turn.has_loss
            is_cut = chunk is not batch.idle and len(batch.chunks) > 1
            mixers = MixerFactory(self.backend, chunk, store if is_cut else None, writes=not has_graph)
            inputs = DeviceChunk(chunk, documents, mixers.for_layer, self.device)
            if self.mesh.layout.experts > 1:  # Experts exchange each tile's tokens, so all ranks need as many tiles.
                inputs.most_tokens = [int(count) for count in self.mesh.world.all_max(inputs.most_tokens)]
            is_frozen = is_cut and chunk.number < batch.frozen
            losses.append(self._run_chunk(inputs, objective if turn.has_loss else None, has_graph, is_frozen))
            for finished in turn.frees:
                store.free(finished)
        return sum(losses[1:], losses[0])

    def _run_chunk(self, inputs: DeviceChunk, objective: Loss | None, has_graph: bool, is_frozen: bool) -> torch.Tensor:
        """`is_frozen` is True for the tokens before an activated adapter's marker."""
        caught = _CaughtLoss(objective) if objective else None
        self._is_inside_pass = True
        with torch.set_grad_enabled(has_graph), adapters_off(self.model) if is_frozen else contextlib.nullcontext():
            loss = self.decoder.forward(inputs, caught)
        if has_graph and not (caught and caught.error):
            self.backward_passes += 1
            loss.backward()
        loss = loss.detach()
        self.drop_gathered_weights()  # Layers that had no backward still hold theirs.
        self._is_inside_pass = False
        if caught and caught.error:
            raise caught.error
        return loss

    def drop_gathered_weights(self) -> None:
        reshard(self.decoder)

    def release(self) -> None:
        """Free the weights. FSDP's hooks may outlive the model."""
        for parameter in self.parameters.values():
            storage = local(parameter).untyped_storage()
            if storage.resizable():  # Pinned memory is not. It goes when the model is collected.
                storage.resize_(0)
        if self.device.type != "cpu":
            torch.accelerator.empty_cache()

    def _gradients(self) -> list[torch.Tensor]:
        return [local(p.grad) for p in self.parameters.values() if p.grad is not None and local(p.grad).numel()]

    def gradient_norm(self) -> float:
        """Return the norm of the whole gradient, which is the same number on every rank."""
        by_replicas = defaultdict[int, list[torch.Tensor]](list)
        for gradient in (p.grad for p in self.parameters.values() if p.grad is not None and local(p.grad).numel()):
            by_replicas[shard_of(gradient).replicas].append(local(gradient))
        mine = sum(squared_norm(gradients) / replicas for replicas, gradients in by_replicas.items())
        return math.sqrt(self.mesh.world.all_reduce([mine])[0])

    def weights_are_finite(self) -> bool:
        """On all ranks."""
        mine = [x for parameter in self.own_parameters.values() if (x := local(parameter)).numel()]
        extremes = torch.stack([bound for x in mine for bound in x.aminmax()]) if mine else torch.zeros(1)
        return not self.mesh.world.all_max([not extremes.isfinite().all()])[0]

    def clip(self, norm: float, limit: float) -> None:
        if limit and norm + 1e-6 > limit:
            for gradient in self._gradients():
                gradient.mul_(limit / (norm + 1e-6))

    def end_step(self, empty_cache: bool) -> int:
        """Wait for the device, and return its peak memory in this step. On a CPU, that of the process so far."""
        if self.device.type == "cpu":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        torch.accelerator.synchronize()
        peak = torch.accelerator.max_memory_allocated()
        torch.accelerator.reset_peak_memory_stats()
        if empty_cache:
            torch.accelerator.empty_cache()
        return int(peak)
