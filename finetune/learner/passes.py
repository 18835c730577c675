"""A step's micro-batches through the engine, under any objective.

A loss that is a function of the targets' log-probabilities is differentiated on the host. The cross-entropy with the
weights -dL/dlogp then has its gradient, and adds up over ranks and micro-batches as any other does. Those weights need
the log-probabilities of all documents that the loss couples. So a micro-batch that is coupled with a later one first
runs forward only, and comes again at the end. So does one whose own chunks are coupled.

    micro-batch     1        2        3                        1           2
    runs            forward  forward  forward and backward     both again  both again
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from finetune.batching.step import Step
from finetune.engine.decoder import Predictions
from finetune.engine.engine import BeforePass, Engine
from finetune.engine.head import Head
from finetune.learner.objectives.base import Objective
from finetune.support.devices import to_device
from finetune.support.errors import UserError


@dataclass(frozen=True)
class Outcome:
    shares: list[Tensor]  # their sum over all ranks is the loss
    metrics: dict[str, float] = field(default_factory=dict)


class _LogProbs:
    """In an objective's place, it collects every target's log-probability on every rank."""

    def __init__(self, engine: Engine, step: Step, objective: Objective) -> None:
        self.world, self.documents, self.objective = engine.mesh.world, step.documents, objective
        self.values = np.zeros(sum(len(document.targets) for document in step.documents), np.float32)
        self.weights = np.zeros_like(self.values)
        self.is_complete = False

    def differentiate(self) -> None:
        """Terms whose documents have not all been scored get wrong weights, which are not yet used."""
        leaf = torch.tensor(self.values, requires_grad=True)
        with torch.enable_grad():
            found = self.objective.step_loss(list(leaf.split([len(d.targets) for d in self.documents])), self.documents)
            loss, metrics = found if isinstance(found, tuple) else (found, {})
            if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
                raise UserError(
                    "The loss must be a tensor of one number, computed from log_probs by torch's functions."
                )
            self.weights = -torch.autograd.grad(loss, leaf, materialize_grads=True)[0].numpy()
        share = loss.detach().reshape(()).float().to(self.world.device) * (self.world.rank == 0)
        self.outcome = Outcome([share], {name: torch.as_tensor(value).item() for name, value in metrics.items()})

    def _weights(self, predictions: Predictions) -> Tensor:
        own, labels = predictions.targets, predictions.labels
        return to_device(
            np.bincount(own.prediction, self.weights[own.entry], len(labels)), labels.device, torch.float32
        )

    def loss(self, head: Head, hidden: Tensor, predictions: Predictions) -> Tensor:
        if self.is_complete:
            return head.cross_entropy(hidden, predictions.labels, self._weights(predictions))
        found, own = head.log_probabilities(hidden, predictions.labels), predictions.targets
        mine = np.zeros_like(self.values)
        mine[own.entry] = found.detach().cpu().numpy()[own.prediction]
        self.values += self.world.add_up(mine)  # one rank has each, and the others have 0
        if not torch.is_grad_enabled():
            return found.sum()
        self.differentiate()
        return -(found * self._weights(predictions)).sum()


class _States:
    """Likewise, it collects every target's last hidden state."""

    def __init__(self, step: Step, width: int) -> None:
        self.values = np.zeros((sum(len(document.targets) for document in step.documents), width), np.float32)

    def loss(self, head: Head, hidden: Tensor, predictions: Predictions) -> Tensor:
        self.values[predictions.targets.entry] = hidden.float().cpu().numpy()[predictions.targets.prediction]
        return hidden.sum()


@torch.no_grad()
def score(engine: Engine, step: Step, before_pass: BeforePass, states: bool = False) -> np.ndarray:
    """The log-probability of every target in turn, or its last hidden state."""
    width = engine.model.get_output_embeddings().weight.shape[1]
    collector: _States | _LogProbs = _States(step, width) if states else _LogProbs(engine, step, Objective())
    for batch in step.micro_batches:
        engine.run(batch, collector, before_pass)
    return engine.mesh.world.add_up(collector.values) if states else collector.values


def run_step(engine: Engine, step: Step, objective: Objective, before_pass: BeforePass) -> Outcome:
    """With gradients on, the step's are added to those that are there."""
    if not objective.has_step_loss or not step.documents:
        return Outcome([engine.run(batch, objective, before_pass, step.documents) for batch in step.micro_batches])

    log_probs, waiting = _LogProbs(engine, step, objective), step.waiting(objective.terms)
    for batch, waits in zip(step.micro_batches, waiting, strict=True):
        with torch.set_grad_enabled(torch.is_grad_enabled() and not waits):
            engine.run(batch, log_probs, before_pass)
    if waiting[-1] or not torch.is_grad_enabled():
        log_probs.differentiate()
    if not torch.is_grad_enabled():
        return log_probs.outcome
    log_probs.is_complete = True
    for batch, waits in zip(step.micro_batches, waiting, strict=True):
        if waits:
            engine.run(batch, log_probs, before_pass)
    return log_probs.outcome
