"""Supervised fine-tuning, which is also the base class of every other objective."""

from torch import Tensor

from finetune.batching.step import Step
from finetune.model.decoder import Predictions
from finetune.model.head import Head


class Objective:
    """The weighted cross-entropy of the targets. For another loss, subclass it and pass `Trainer(objective=...)`.

    A step's loss is the sum of `loss` over all ranks and micro-batches. So it is the same on any layout as long as it
    is a sum over predictions, each scaled by its weight. Validation always uses the plain cross-entropy.
    """

    def prepare(self, step: Step) -> Step:
        """Called on every rank before a step's first micro-batch. Returns the step to train on."""
        return step

    def loss(self, head: Head, hidden: Tensor, predictions: Predictions) -> Tensor:
        """`hidden` is (predictions, hidden size).

        Use `head` even when that is empty, so that all ranks stay in step.
        """
        return head.cross_entropy(hidden, predictions.labels, predictions.weights)
