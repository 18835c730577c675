"""With `data`, what the user leaves unset is chosen by the rules in this module. Each choice keeps its reason.

The size of a prefix group comes from the study in docs/performance.md. The other rules are common practice, and have
not been tuned. `estimate/layouts.py` chooses the layout.
"""

import math
from typing import Any

from finetune.config.recipe import Recipe, with_choice
from finetune.data.records.fields import TEACHER_PROMPT
from finetune.data.shards.mixture import Dataset
from finetune.data.steps import USUAL_GROUP_SIZE, make_order
from finetune.run.schedule import make_schedule

_BATCH = 32
_PROMPTS_ONLINE = 8  # In an online step, each prompt brings `num_generations` examples.
_HELD_OUT_ONLINE = 64
_ENOUGH_STEPS = 20
_MUCH_SHARED = 1 / 3  # Examples are grouped if at least this share of their tokens is a prefix that others have.
_WARMUP = 0.05
_VALIDATIONS = 4
# These are the peak rates for all weights and for an adapter, of plain training and of rated answers.
_PLAIN_RATES = (1e-5, 1e-4)
_RATED_RATES = (1e-6, 1e-5)
_BATCH_KEYS = {"global_batch_size", "per_device_train_batch_size"}


class Chooser:
    """Fills in a recipe. `stored` is the recipe.yaml of a run that has begun, and its values outrank the rules."""

    def __init__(self, recipe: Recipe, stored: dict[str, Any]) -> None:
        self.recipe = recipe
        self.stored = stored

    def choose(self, key: str, value: Any, reason: str, unless_set: set[str] | None = None) -> None:
        """Set a key, unless the user has set it or any of the keys in `unless_set`."""
        if self.recipe.model_fields_set & {key, *(unless_set or ())}:
            return
        if self.stored.get(key, value) != value:
            value = self.stored[key]
            reason = "the run began with it"
        self.recipe = with_choice(self.recipe, key, value, reason)

    def objective(self, train: Dataset) -> None:
        columns = train.index.complete_columns
        if TEACHER_PROMPT in train.index.columns:
            self.choose("objective", "distill", "the records give the teacher a prompt of its own")
        elif "chosen" in columns:
            self.choose("objective", "dpo", "the data is pairs", {"teacher_name_or_path"})
        elif "advantage" in columns:
            self.choose("objective", "policy_gradient", "the data is rated rollouts", {"teacher_name_or_path"})

    def batch(self, train: Dataset) -> None:
        examples = len(train.shards)
        passes = self.recipe.num_train_epochs
        usual = _PROMPTS_ONLINE if self.recipe.scorer else _BATCH
        batch = usual
        while batch > 1 and self.recipe.max_steps <= 0 and examples * passes / batch < _ENOUGH_STEPS:
            batch //= 2
        reason = "the usual size" if batch == usual else f"a larger one would give under {_ENOUGH_STEPS} steps"
        self.choose("global_batch_size", min(batch, examples), reason, _BATCH_KEYS)

    def group(self, train: Dataset, batch: int | None) -> None:
        shared = train.index.shared.sum() / train.index.length.sum()
        if shared >= _MUCH_SHARED and self.recipe.share_prefixes:
            group = min(USUAL_GROUP_SIZE, batch or USUAL_GROUP_SIZE)
            self.choose("prefix_group_size", group, f"{shared:.0%} of the tokens are in prefixes that examples share")

    def rate(self, has_adapter: bool) -> None:
        objective = self.recipe.objective_name
        is_rated = objective in ("dpo", "policy_gradient")
        for_all_weights, for_adapter = _RATED_RATES if is_rated else _PLAIN_RATES
        reason = f"usual for {'an adapter' if has_adapter else 'all weights'}"
        if is_rated:
            reason += f" under {objective}"
        self.choose("learning_rate", for_adapter if has_adapter else for_all_weights, reason)
        self.choose("warmup_ratio", _WARMUP, "a short warm-up steadies the first steps", {"warmup_steps"})

    def validation(self, train: Dataset) -> None:
        if self.recipe.scorer:
            self.choose("max_eval_rows", _HELD_OUT_ONLINE, "each held-out prompt is sampled at every validation")
        recipe = self.recipe
        if "eval_on_start" not in recipe.trainer_args and recipe.do_eval is not False:
            self.recipe = recipe.model_copy(update={"trainer_args": recipe.trainer_args | {"eval_on_start": True}})
        if recipe.global_batch_size and recipe.do_eval is not False:
            order = make_order([train], recipe.global_batch_size, recipe.prefix_group_size, recipe.seed)
            steps = make_schedule(recipe, order.steps_per_epoch).steps
            reason = f"validates at the start and about {_VALIDATIONS} times more"
            self.choose("eval_steps", math.ceil(steps / _VALIDATIONS), reason)


def with_choices(
    recipe: Recipe, stored: dict[str, Any], train: Dataset, *, validates: bool, has_adapter: bool, has_objective: bool
) -> Recipe:
    """Return the recipe with a value for each of these settings that it leaves unset.

    Args:
        stored: The recipe.yaml of the run's first attempt, or nothing.
        has_objective: True if a script brings its own objective.
    """
    chooser = Chooser(recipe, stored)
    if not has_objective:
        chooser.objective(train)
    chooser.batch(train)
    chooser.group(train, chooser.recipe.global_batch_size)
    chooser.rate(has_adapter)
    if validates:
        chooser.validation(train)
    return chooser.recipe
