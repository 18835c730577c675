"""Each target's loss, by the forward pass that training uses."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from finetune.batching.microbatch import Document
from finetune.batching.step import Planner, Step
from finetune.model.decoder import Predictions
from finetune.model.head import Head
from finetune.objectives.sft import Objective
from finetune.training.step import Engine


class _Recorder(Objective):
    def loss(self, head: Head, hidden: Tensor, predictions: Predictions) -> Tensor:
        self.found = -head.log_probabilities(hidden, predictions.labels)
        return self.found.sum()


@dataclass(frozen=True)
class Scorer:
    engine: Engine
    planner: Planner
    poll: Callable[[], None]  # called before each micro-batch, where the run may stop

    @torch.no_grad()
    def losses(self, step: Step) -> np.ndarray:
        if list(map(id, step.documents)) != list(map(id, step.planned)):
            step = self.arrange(step.documents)
        found, recorder = np.zeros(sum(len(document.targets) for document in step.documents)), _Recorder()
        for batch in step.micro_batches:
            self.poll()
            self.engine.run(batch, recorder)
            own = batch.targets
            found[own.entry] = recorder.found.cpu().numpy()[own.prediction]
        return np.array(self.engine.mesh.world.all_reduce(found))  # one rank has each, and the others have 0

    def arrange(self, documents: list[Document]) -> Step:
        lengths = [len(document.ids) for document in documents]
        return self.planner.arrange(documents, lengths, self.engine.mesh.world.rank)
