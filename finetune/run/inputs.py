"""Finds the mistakes in a recipe that need no model. They are reported before torch loads, which takes seconds."""

from pathlib import Path

from finetune.config.layout import resolve_layout
from finetune.config.recipe import Recipe
from finetune.data.shards.listing import check_present
from finetune.data.shards.mixture import split_weight
from finetune.data.shards.remote import is_remote
from finetune.data.tokenizer import check_tokenizer
from finetune.models.checkpoint.format import list_checkpoints, named_checkpoint
from finetune.run.folder import RunFolder
from finetune.sampling.scorers import Scorer
from finetune.support.errors import UserError
from finetune.support.files import read_json
from finetune.support.hub import fetch


def own_folder(recipe: Recipe) -> RunFolder:
    """Return the run's folder, and refuse one that is missing from the recipe or that holds other files."""
    if not recipe.output_dir:
        raise UserError("No output_dir is set. Give --output_dir a new folder for the run.")
    folder = RunFolder(recipe.output_dir)
    folder.check_ours()
    return folder


def check_early(recipe: Recipe, ranks: int | None, ranks_per_node: int) -> None:
    """Make those of `resolve`'s checks that are quick. `ranks` is None while the GPUs have not been counted."""
    folder = own_folder(recipe)
    is_new = not list_checkpoints(folder.path) and not folder.metadata()
    start = recipe.resume_from_checkpoint or recipe.parent_checkpoint
    if is_new and start:
        named_checkpoint(start)
    elif is_new and ranks and not recipe.data:  # With `data`, the layout depends on a batch that is yet to be chosen.
        resolve_layout(recipe, ranks, ranks_per_node)
    check_inputs(recipe, with_model=is_new)


def check_inputs(recipe: Recipe, with_data: bool = True, with_model: bool = True) -> None:
    """Refuse a model or data that is not there. A first run often lacks both, so one message covers both."""
    problems = []
    for check, is_wanted in ((_check_model, with_model), (_check_data, with_data)):
        try:
            if is_wanted:
                check(recipe)
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise UserError("\n\n".join(problems))


def _check_model(recipe: Recipe) -> None:
    if not recipe.model_name_or_path:
        raise UserError("No model is set. Give --model, or a --recipe that has it.")
    folder = fetch(recipe.model_name_or_path, recipe.model_revision)
    if (folder / "config.json").exists() and not recipe.config_name:
        read_json(folder / "config.json")
    for name in filter(None, (recipe.config_name, recipe.init_from_adapter, *recipe.other_models.values())):
        fetch(name)
    if recipe.tokenizer_name and recipe.tokenizer_name != recipe.model_name_or_path:
        check_tokenizer(fetch(recipe.tokenizer_name))


def _check_data(recipe: Recipe) -> None:
    if recipe.data:
        from finetune.run.own_data import packer_for

        if recipe.scorer:
            Scorer(recipe.scorer)
        packer_for(recipe).check_first_records()
    elif not recipe.tokenized_mds_train:
        raise UserError("No data is set. Give --data your files, or --tokenized_mds_train a folder of shards.")
    for location, _, _ in map(split_weight, (*recipe.tokenized_mds_train, *recipe.tokenized_mds_validation)):
        if not is_remote(location):
            check_present(Path(location).expanduser())
