"""What a Learner is built from, and how that is found for a script that gives only a model and some settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.batching.step import Planner
from finetune.config.files import known_key, load_recipe
from finetune.config.layout import resolve_layout
from finetune.config.recipe import ADAPTER, LAYOUT, MODEL, Recipe
from finetune.config.rules import RULES
from finetune.config.spellings import KEYS
from finetune.data.tokenizer import has_tokenizer, load_tokenizer
from finetune.engine.memory import Demand
from finetune.engine.parallel.mesh import Mesh
from finetune.engine.parallel.splitting import check_split
from finetune.engine.shape import shape_of
from finetune.learner.comparison import check_training
from finetune.models.adapter import adapter_folder
from finetune.models.config import ModelSpec, load_spec, source_folder
from finetune.models.export.assets import Product
from finetune.models.model import check_base_of
from finetune.models.weight_files import SourceWeights
from finetune.models.weights import Source
from finetune.run.tokens import with_new_tokens
from finetune.support.console import set_console
from finetune.support.errors import UserError
from finetune.support.hub import fetch
from finetune.support.launch import detect_launch
from finetune.support.world import join

_OTHER_KEYS = (
    "learning_rate", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay", "max_grad_norm", "seed", "cache_dir",
    "export_dtype", "export_rounding", "save_timeout", "log_level", "gradient_checkpointing", "config_overrides_json",
)  # fmt: skip


@dataclass(frozen=True)
class Blueprint:
    recipe: Recipe
    spec: ModelSpec
    mesh: Mesh
    stored: SourceWeights | Path | None = None  # the model's files, or a checkpoint's assets
    product: Product | None = None  # if it is to be saved
    trains: bool = True  # if not, its weights are held in the compute type
    # A run knows its data beforehand. Otherwise, these follow the examples of each call.
    planner: Planner | None = None
    demand: Demand | None = None
    second_head: tuple[int, int] = (0, 0)
    rules: int = RULES


def _applies(key: str) -> bool:
    extra: Any = KEYS[key].json_schema_extra
    return extra["section"] in (MODEL, ADAPTER, LAYOUT) or key in _OTHER_KEYS


def from_settings(model: Any, settings: dict[str, Any]) -> tuple[Blueprint, Source]:
    for key in settings:
        if not _applies(known_key(key)):
            raise UserError(f"{key} does nothing in a Learner, where your loop decides that. Remove it.")
    recipe, launch = load_recipe(model_name_or_path=model, **{"log_level": "warning", **settings}), detect_launch()
    set_console("info" if recipe.log_level == "passive" else recipe.log_level, launch.rank)
    layout, spec = resolve_layout(recipe, launch.ranks, launch.local_ranks, 1), load_spec(recipe)
    check_split(shape_of(spec), layout)
    words = source_folder(recipe, recipe.tokenizer_name)
    tokenizer = load_tokenizer(words) if has_tokenizer(words) else None
    if tokenizer is not None and recipe.tokenizer_name:
        spec = with_new_tokens(recipe, spec, len(tokenizer) - 1)
    if not spec.is_tested:
        check_training(spec)
    source = Source.checked(source_folder(recipe, weights=True), spec, recipe.seed, recipe.cache_dir)
    if inherited := recipe.init_from_adapter and adapter_folder(fetch(recipe.init_from_adapter)):
        check_base_of(inherited, source.base)
    world = join(launch, recipe.ddp_timeout, recipe.save_timeout, recipe.trainer_args.get("use_cpu", False))
    world.share_cores()
    product = Product(recipe, spec, tokenizer, source.base, [], inherited or None)
    return Blueprint(recipe, spec, Mesh(world, layout), source.base, product), source
