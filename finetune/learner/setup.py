"""What comes before a Learner is built: its settings, the checks on its model, its planner, and its ranks."""

import os
from typing import Any

from finetune.batching.step import Planner
from finetune.config.files import known_key, load_recipe
from finetune.config.layout import Layout
from finetune.config.recipe import ADAPTER, LAYOUT, MODEL, Recipe
from finetune.config.spellings import KEYS
from finetune.config.values import section_of
from finetune.engine.flops import pair_cost
from finetune.engine.shape import Shape, shape_of
from finetune.learner.comparison import check_training
from finetune.models.config import ModelSpec
from finetune.models.model import Model
from finetune.models.weights import Weights
from finetune.support.errors import UserError
from finetune.support.launch import Launch
from finetune.support.world import World, join

# The keys that a Learner takes beside those for the model, the adapter and the layout.
_OTHER_KEYS = (
    "learning_rate", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay", "max_grad_norm", "seed", "cache_dir",
    "export_dtype", "export_rounding", "save_timeout", "log_level", "gradient_checkpointing", "config_overrides_json",
)  # fmt: skip


def learner_recipe(model: str | os.PathLike[str], settings: dict[str, Any]) -> Recipe:
    """Return the recipe of a Learner, and refuse settings that only the training loop would use."""
    for key in settings:
        name = known_key(key)
        if section_of(KEYS[name]) not in (MODEL, ADAPTER, LAYOUT) and name not in _OTHER_KEYS:
            raise UserError(f"{key} does nothing in a Learner, where your loop decides that. Remove it.")
    return load_recipe(model_name_or_path=model, **{"log_level": "warning", **settings})


def check_dropout(recipe: Recipe, spec: ModelSpec) -> None:
    if recipe.torch_compile and spec.adapter and spec.adapter.settings.get("lora_dropout"):
        raise UserError("torch_compile cannot share its code among layers that have lora_dropout. Remove one of them.")


def check_tools_suit(spec: ModelSpec, has_tools: bool) -> None:
    if has_tools and spec.marker:
        raise UserError(
            "An activated adapter acts only after its last marker, so it cannot learn an episode of several turns. "
            "Take a plain LoRA, or remove the tools."
        )


def check_model(model: Model, training: bool = True) -> Weights:
    """Fetch and check a model's weights, and try a family that has no tests. Do this before the ranks meet."""
    if not model.spec.is_tested:
        check_training(model.spec, training)
    return model.weights


def join_for(recipe: Recipe, launch: Launch) -> World:
    """Meet the other ranks, with the recipe's timeouts and its choice of device."""
    return join(launch, recipe.ddp_timeout, recipe.save_timeout, recipe.trainer_args.get("use_cpu", False))


def check_ring_suits(shape: Shape, spec: ModelSpec, longest: int) -> None:
    """Refuse what ring attention cannot run. `longest` is the length of the longest document."""
    unsupported = {
        f"a sliding window of {shape.window} on documents of {longest:,} tokens": (shape.window or longest) < longest,
        "linear-attention layers": shape.recurrence,
        "an activated adapter": spec.marker,
    }
    for feature, is_present in unsupported.items():
        if is_present:
            raise UserError(f"Ring attention cannot run {feature}. Set ring_size 1.")


def make_planner(recipe: Recipe, layout: Layout, spec: ModelSpec, max_tokens: int) -> Planner:
    """Return the planner of a model's steps. Its chunks are `fitted` later, once the device is known."""
    if recipe.chunk_tokens and layout.ring > 1:
        raise UserError("Ring attention cannot run in chunks. Set ring_size 1, or remove chunk_tokens.")
    shape = shape_of(spec)
    cost = pair_cost(shape)
    return Planner(
        layout,
        max_tokens,
        recipe.share_prefixes,
        cost,
        shape.window,
        spec.marker,
        recipe.chunk_tokens,
        keeps_trees=True,
    )
