"""Takes a step's micro-batches through the engine, under any objective.

A loss that is a function of the targets' log-probabilities is differentiated on the host. The cross-entropy with the
weights -dL/dlogp then has its gradient, and adds up over ranks and micro-batches as any other does. Those weights need
the log-probabilities of all documents that the loss couples. So a micro-batch that is coupled with a later one first
runs forward only, and comes again at the end. So does a micro-batch whose chunks are coupled with each other.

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

_ROUNDING = 1e-4  # The ranks' copies of a loss may differ by this share, since their processors may differ.


@dataclass(frozen=True)
class Outcome:
    """What this rank knows of a step's loss after the step has run."""

    shares: list[Tensor]  # The loss is the sum of these scalars over all ranks.
    metrics: dict[str, float] = field(default_factory=dict)


def _count_targets(step: Step) -> int:
    return sum(len(document.targets) for document in step.documents)


class _LogProbs:
    """Stands in for an objective in the engine, and collects every target's log-probability on every rank."""

    def __init__(self, engine: Engine, step: Step, objective: Objective, temperature: float) -> None:
        self.temperature = temperature
        self.world = engine.mesh.world
        self.documents = step.documents
        self.objective = objective
        # Both arrays have the shape (targets,). A target's weight is -dL/dlogp.
        self.values = np.zeros(_count_targets(step), np.float32)
        self.weights = np.zeros_like(self.values)
        self.is_complete = False  # True once every target is scored, and the weights are final.

    def differentiate(self) -> None:
        """Compute the step's loss from the values so far, and set `weights` and `outcome`.

        A term of the loss whose documents have not all been scored gets wrong weights, which are not used yet.
        """
        leaf = torch.tensor(self.values, requires_grad=True)
        counts = [len(document.targets) for document in self.documents]
        with torch.enable_grad():
            result = self.objective.step_loss(list(leaf.split(counts)), self.documents)
            loss, metrics = result if isinstance(result, tuple) else (result, {})
            if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
                raise UserError(
                    "The loss must be a tensor of one number, computed from log_probs by torch's functions."
                )
            (gradient,) = torch.autograd.grad(loss, leaf, materialize_grads=True)
            self.weights = -gradient.numpy()
        self._refuse_different_losses(loss.item())
        # Every rank has the whole loss, so only rank 0's copy counts in the sum over ranks.
        factor = 1 if self.world.rank == 0 else 0
        share = loss.detach().reshape(()).float().to(self.world.device) * factor
        self.outcome = Outcome([share], {name: torch.as_tensor(value).item() for name, value in metrics.items()})

    def _refuse_different_losses(self, loss: float) -> None:
        """Each rank differentiates the whole loss. If theirs differ, the sum of their gradients is that of no loss."""
        if self.world.size == 1:
            return
        # A fixed pattern of signs tells weights apart even where their sum is the same.
        pattern = np.cos(np.arange(len(self.weights)))
        figures = np.array(self.world.gather([loss, float(self.weights @ pattern), float(np.abs(self.weights).sum())]))
        sizes = np.abs(figures).max(0)[[0, 2, 2]]
        if (np.ptp(figures, axis=0) > _ROUNDING * sizes).any():
            raise UserError(
                f"The ranks computed different losses from the same log-probabilities: {figures[:, 0].tolist()}. "
                "Give every rank the same rewards, and seed whatever the loss draws at random."
            )

    def _weights(self, predictions: Predictions) -> Tensor:
        """Return each prediction's weight, which is the sum over the targets that share the prediction."""
        targets = predictions.targets
        labels = predictions.labels
        sums = np.bincount(targets.prediction, self.weights[targets.entry], len(labels))
        return to_device(sums, labels.device, torch.float32)

    def loss(self, head: Head, hidden: Tensor, predictions: Predictions) -> Tensor:
        """Return a scalar that has the gradient of the step's loss. Its value is not that loss."""
        head = head.at_temperature(self.temperature)
        if self.is_complete:
            return head.cross_entropy(hidden, predictions.labels, self._weights(predictions))
        log_probs = head.log_probabilities(hidden, predictions.labels)
        targets = predictions.targets
        on_this_rank = np.zeros_like(self.values)
        on_this_rank[targets.entry] = log_probs.detach().cpu().numpy()[targets.prediction]
        self.values += self.world.add_up(on_this_rank)  # One rank has each value, and the others have 0.
        if not torch.is_grad_enabled():
            return log_probs.sum()
        self.differentiate()
        return -(log_probs * self._weights(predictions)).sum()


class _States:
    """Stands in for an objective in the engine, and collects the last hidden state of each of this rank's targets."""

    def __init__(self, step: Step, width: int) -> None:
        self.values = np.zeros((_count_targets(step), width), np.float32)

    def loss(self, head: Head, hidden: Tensor, predictions: Predictions) -> Tensor:
        self.values[predictions.targets.entry] = hidden.float().cpu().numpy()[predictions.targets.prediction]
        return hidden.sum()


@torch.no_grad()
def score(engine: Engine, step: Step, before_pass: BeforePass, states: bool, temperature: float) -> np.ndarray:
    """Return every target's log-probability, (targets,), or with `states` its last hidden state, (targets, width)."""
    width = engine.model.get_output_embeddings().weight.shape[1]
    collector: _States | _LogProbs = (
        _States(step, width) if states else _LogProbs(engine, step, Objective(), temperature)
    )
    for batch in step.micro_batches:
        engine.run(batch, collector, before_pass)
    return engine.mesh.world.add_up(collector.values) if states else collector.values


def run_step(engine: Engine, step: Step, objective: Objective, before_pass: BeforePass) -> Outcome:
    """Run a step's micro-batches. If gradients are enabled, add the step's gradient to the gradient so far."""
    if not objective.has_step_loss or not step.documents:
        return Outcome([engine.run(batch, objective, before_pass, step.documents) for batch in step.micro_batches])

    log_probs = _LogProbs(engine, step, objective, objective.logit_temperature)
    waiting = step.waiting(objective.terms)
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
