"""The mistakes in a recipe that need no model. They are reported before torch loads, which takes seconds."""

from collections.abc import Callable
from pathlib import Path

from finetune.checkpoint.format import list_checkpoints, named_checkpoint
from finetune.config.layout import resolve_layout
from finetune.config.recipe import Recipe
from finetune.data.shards.listing import check_present
from finetune.data.shards.mixture import split_weight
from finetune.data.shards.remote import is_remote
from finetune.data.tokenizer import check_tokenizer
from finetune.errors import UserError
from finetune.hub import fetch
from finetune.runs.folder import RunFolder
from finetune.storage import read_json


def _check_model(recipe: Recipe) -> None:
    if not recipe.model_name_or_path:
        raise UserError("No model is set. Give --model_name_or_path, or a --recipe that has it.")
    folder = fetch(recipe.model_name_or_path, recipe.model_revision)
    if (folder / "config.json").exists() and not recipe.config_name:
        read_json(folder / "config.json")
    for name in filter(None, (recipe.config_name, recipe.teacher_name_or_path, recipe.init_from_adapter)):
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


def check_early(recipe: Recipe, ranks: int, ranks_per_node: int) -> None:
    if not recipe.output_dir:
        raise UserError("No output_dir is set. Give --output_dir a new folder for the run.")
    (folder := RunFolder(recipe.output_dir)).check_ours()
    if not list_checkpoints(folder.path) and not folder.metadata():  # otherwise what it has stored counts too
        if start := recipe.resume_from_checkpoint or recipe.parent_checkpoint:
            named_checkpoint(start)
        else:
            resolve_layout(recipe, ranks, ranks_per_node)
    check_inputs(recipe)
