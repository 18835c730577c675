"""The learning rate of each update, as a share of the peak."""

import math
from dataclasses import dataclass

from finetune.config.recipe import Recipe
from finetune.support.errors import UserError
from finetune.support.limits import STEPS


@dataclass(frozen=True)
class Schedule:
    kind: str
    steps: int
    warmup: int
    floor: float
    decay: int = 0  # the last steps of `warmup_stable_decay`

    def factor(self, update: int) -> float:
        """Updates count from 0."""
        if update < self.warmup:
            return update / self.warmup
        start = self.steps - self.decay if self.kind == "warmup_stable_decay" else self.warmup
        progress = max(0, update - start) / max(1, self.steps - start)
        cosine = (1 + math.cos(math.pi * progress)) / 2
        decay = {"cosine": cosine, "warmup_stable_decay": cosine, "linear": 1 - progress}.get(self.kind, 1.0)
        return self.floor + (1 - self.floor) * decay


def share_of(ratio: float, steps: int) -> int:
    """Rounded up. Rounding first keeps 0.07 x 100 at 7."""
    return math.ceil(round(ratio * steps, 9))


def make_schedule(recipe: Recipe, steps_per_epoch: int) -> Schedule:
    steps = recipe.max_steps if recipe.max_steps > 0 else share_of(recipe.num_train_epochs, steps_per_epoch)
    if steps > STEPS:
        raise UserError(
            f"The run would have {steps:,} steps, and the limit is {STEPS:,}. Lower num_train_epochs, or a budget."
        )
    warmup, decay = recipe.warmup_steps or share_of(recipe.warmup_ratio, steps), 0
    if steps == 1:  # warm-up begins at a rate of 0, so it would learn nothing
        warmup = 0
    if recipe.lr_scheduler_type == "warmup_stable_decay":
        decay = recipe.decay_steps or share_of(recipe.decay_ratio, steps)
        if warmup + decay > steps:
            raise UserError(
                f"{warmup} steps of warm-up and {decay} of decay are more than the run's {steps}. Shorten one of them."
            )
    return Schedule(recipe.lr_scheduler_type, steps, warmup, recipe.min_lr_ratio, decay)
