"""The mistakes in a recipe that need no model. They are reported before torch loads, which takes seconds."""

from finetune.config.layout import resolve_layout
from finetune.config.recipe import Recipe
from finetune.models.checkpoint.format import list_checkpoints, named_checkpoint
from finetune.run.folder import RunFolder
from finetune.run.inputs import check_inputs
from finetune.support.errors import UserError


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
