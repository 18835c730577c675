"""A schedule gives the learning rate of each update, as a share of the peak rate."""

import math
from dataclasses import dataclass

from finetune.config.recipe import Recipe
from finetune.support.errors import UserError
from finetune.support.limits import STEPS


@dataclass(frozen=True)
class Schedule:
    """The rate rises linearly from 0 for `warmup` steps, and then follows the curve that `kind` names."""

    kind: str
    steps: int
    warmup: int
    floor: float  # The rate falls to this share of the peak.
    decay: int = 0  # Under `warmup_stable_decay`, the rate falls only in this many last steps.

    def factor(self, update: int) -> float:
        """Return an update's share of the peak rate. Updates count from 0."""
        if update < self.warmup:
            return update / self.warmup
        start = self.steps - self.decay if self.kind == "warmup_stable_decay" else self.warmup
        progress = max(0, update - start) / max(1, self.steps - start)
        if self.kind in ("cosine", "warmup_stable_decay"):
            height = (1 + math.cos(math.pi * progress)) / 2
        elif self.kind == "linear":
            height = 1 - progress
        else:
            height = 1.0
        return self.floor + (1 - self.floor) * height


def share_of(ratio: float, steps: int) -> int:
    """Return a share of the steps, rounded up. Rounding first keeps 0.07 x 100 at 7."""
    return math.ceil(round(ratio * steps, 9))


def make_schedule(recipe: Recipe, steps_per_epoch: int) -> Schedule:
    steps = recipe.max_steps if recipe.max_steps > 0 else share_of(recipe.num_train_epochs, steps_per_epoch)
    if steps > STEPS:
        raise UserError(
            f"The run would have {steps:,} steps, and the limit is {STEPS:,}. Lower num_train_epochs, or a budget."
        )
    warmup = recipe.warmup_steps or share_of(recipe.warmup_ratio, steps)
    if steps == 1:  # Warm-up begins at a rate of 0, so the run would learn nothing.
        warmup = 0
    decay = 0
    if recipe.lr_scheduler_type == "warmup_stable_decay":
        decay = recipe.decay_steps or share_of(recipe.decay_ratio, steps)
        if warmup + decay > steps:
            raise UserError(
                f"{warmup} steps of warm-up and {decay} of decay are more than the run's {steps}. Shorten one of them."
            )
    return Schedule(recipe.lr_scheduler_type, steps, warmup, recipe.min_lr_ratio, decay)
