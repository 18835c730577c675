"""The learning rate of each update, as a share of the peak."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    kind: str
    steps: int
    warmup: int
    floor: float

    def factor(self, update: int) -> float:
        """Updates count from 0."""
        if update < self.warmup:
            return update / self.warmup
        progress = (update - self.warmup) / max(1, self.steps - self.warmup)
        decay = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress}.get(self.kind, 1.0)
        return self.floor + (1 - self.floor) * decay
