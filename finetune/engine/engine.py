"""The arithmetic of a step on this rank's share of the model: losses, gradients, their norm and clipping."""

import contextlib
import math
import resource
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from finetune.batching.microbatch import Document, MicroBatch
from finetune.engine.decoder import Decoder, DeviceChunk, Loss
from finetune.engine.parallel.backend import Backend, MixerFactory, Store
from finetune.engine.parallel.fsdp import reshard, settle_types
from finetune.engine.parallel.mesh import Mesh
from finetune.models.build import allocate
from finetune.models.lora import adapters_off
from finetune.models.shards import local, shard_of

Between = Callable[[], None]  # called before each pass through the model, where a run may stop


def squared_norm(tensors: list[torch.Tensor]) -> float:
    """The sum of squares. On a CPU it is taken in pieces: whole, it is 0.6% short on a shard of an 8B model's head."""
    pieces = [piece for x in tensors for piece in (x.view(-1).split(2**16) if x.is_cpu else [x])]
    return float(torch.stack(torch._foreach_norm(pieces)).cpu().double().square().sum()) if pieces else 0.0


class Engine:
    def __init__(self, decoder: Decoder, backend: Backend, mesh: Mesh) -> None:
        self.decoder, self.backend = decoder, backend
        self.model, self.mesh, self.device = decoder.model, mesh, mesh.world.device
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
        self, batch: MicroBatch, objective: Loss, between: Between, documents: Sequence[Document] = ()
    ) -> torch.Tensor:
        """Return this rank's share of the loss. With gradients on, also reduce the batch's into the shards."""
        on_host, trains, losses = self.decoder.memory.stores_on_host, torch.is_grad_enabled(), []
        store = Store(batch, self.decoder.host(self.device) if on_host else None, on_host)
        for turn, chunk in batch.turns(trains):
            between()
            has_graph, is_cut = trains and turn.has_loss, chunk is not batch.idle and len(batch.chunks) > 1
            mixers = MixerFactory(self.backend, chunk, store if is_cut else None, writes=not has_graph)
            inputs = DeviceChunk(chunk, documents, mixers.for_layer, self.device)
            if self.mesh.layout.experts > 1:  # experts exchange each tile's tokens, so all ranks need as many tiles
                inputs.most_tokens = [int(x) for x in self.mesh.world.all_max(inputs.most_tokens)]
            base_only = adapters_off(self.model) if is_cut and chunk.number < batch.frozen else contextlib.nullcontext()
            with torch.set_grad_enabled(has_graph), base_only:
                loss = self.decoder.forward(inputs, objective if turn.has_loss else None)
            if has_graph:
                loss.backward()
            losses.append(loss.detach())
            del loss
            self.drop_gathered_weights()  # of layers that had no backward
            for finished in turn.frees:
                store.free(finished)
        return sum(losses[1:], losses[0])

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

    def totals(self, loss: torch.Tensor) -> tuple[float, float]:
        """The step's loss and gradient norm: the same two numbers on every rank."""
        by_replicas = defaultdict[int, list[torch.Tensor]](list)
        for gradient in (p.grad for p in self.parameters.values() if p.grad is not None and local(p.grad).numel()):
            by_replicas[shard_of(gradient).replicas].append(local(gradient))
        mine = sum(squared_norm(gradients) / replicas for replicas, gradients in by_replicas.items())
        loss_sum, squares = self.mesh.world.all_reduce([float(loss), mine])
        return loss_sum, math.sqrt(squares)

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
