"""Whether a recipe's model and data are there. This needs no torch, which takes seconds to load."""

from collections.abc import Callable
from pathlib import Path

from finetune.config.recipe import Recipe
from finetune.data.shards.listing import check_present
from finetune.data.shards.mixture import split_weight
from finetune.data.shards.remote import is_remote
from finetune.data.tokenizer import check_tokenizer
from finetune.support.errors import UserError
from finetune.support.files import read_json
from finetune.support.hub import fetch


def _check_model(recipe: Recipe) -> None:
    if not recipe.model_name_or_path:
        raise UserError("No model is set. Give --model_name_or_path, or a --recipe that has it.")
    folder = fetch(recipe.model_name_or_path, recipe.model_revision)
    if (folder / "config.json").exists() and not recipe.config_name:
        read_json(folder / "config.json")
    for name in filter(None, (recipe.config_name, recipe.init_from_adapter, *recipe.other_models.values())):
        fetch(name)
    if recipe.tokenizer_name and recipe.tokenizer_name != recipe.model_name_or_path:
        check_tokenizer(fetch(recipe.tokenizer_name))


def _check_data(recipe: Recipe) -> None:
    if not recipe.tokenized_mds_train:
        raise UserError("No data is set. Give --tokenized_mds_train a folder of shards; `finetune pack` makes one.")
    for location, _, _ in map(split_weight, (*recipe.tokenized_mds_train, *recipe.tokenized_mds_validation)):
        if not is_remote(location):
            check_present(Path(location).expanduser())


def check_inputs(recipe: Recipe, with_data: bool = True) -> None:
    """A first run often lacks both its model and its data, so one message covers both."""
    problems = []
    checks: list[Callable[[Recipe], None]] = [_check_model, _check_data] if with_data else [_check_model]
    for check in checks:
        try:
            check(recipe)
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise UserError("\n\n".join(problems))
