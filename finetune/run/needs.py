"""What an objective needs beside the tokens: columns from the records, and a second model."""

from finetune.config.recipe import Recipe
from finetune.data.records.accounting import rates_the_answer
from finetune.data.shards.mixture import Dataset
from finetune.data.tokenizer import has_tokenizer, stored_vocabulary
from finetune.engine.shape import shape_of
from finetune.learner.objectives.base import Objective
from finetune.learner.objectives.choice import is_built_in
from finetune.models import adapter as adapters
from finetune.models.config import ModelSpec, read_spec, source_folder
from finetune.models.families import refuse_unknown
from finetune.support.errors import UserError
from finetune.support.hub import fetch

# A column -> what its data is, how it is packed, and how it is trained.
_MEANINGS = {
    "pair": (
        "pairs of a chosen and a rejected answer",
        "Pack records that have 'chosen' and 'rejected'",
        "Add --objective dpo. To train on the chosen answers alone, pack with --completion_field chosen",
    ),
    "advantage": (
        "rollouts with rewards",
        "Pack with --reward_field and --group_by, or with --advantage_field",
        "Add --objective policy_gradient. To train on the good ones alone, pack with --min_reward",
    ),
}


def check_columns(objective: Objective, train: list[Dataset], validation: list[Dataset]) -> None:
    """Refuse data that lacks a column which the objective needs, or has one that it must not pass over."""
    uses = [(each, objective) for each in train] + [(each, objective.for_validation()) for each in validation]
    for dataset, user in uses:
        place, index = dataset.shards.location, dataset.index
        if index.columns and not dataset.use_mask:
            raise UserError(f"The columns of {place} belong to its targets. Leave apply_instruct_masks unset.")
        for name in user.columns:
            if name not in index.complete_columns:
                what, how, _ = _MEANINGS.get(name, (f"the column '{name}'", f"Pack with --keep {name}", ""))
                raise UserError(f"The objective needs {what} throughout, which {place} does not have. {how}.")
        if not is_built_in(objective):
            continue
        for name in sorted(set(index.columns) - set(user.columns), key=lambda name: name not in _MEANINGS):
            if name in _MEANINGS:
                what, _, how = _MEANINGS[name]
                raise UserError(f"{place} holds {what}, and this objective would train on the bad ones too. {how}.")
            if rates_the_answer(name) and not user.columns:
                raise UserError(
                    f"{place} has the column '{name}', which this objective would pass over. Name one that reads it, "
                    f"as --objective my_module:my_loss, or pack without --keep {name}."
                )


def second_spec(
    recipe: Recipe, spec: ModelSpec, objective: Objective, train: list[Dataset], validation: list[Dataset]
) -> ModelSpec | None:
    """That of the objective's second model, unless it has none, or the data brings all its scores."""
    second, datasets = objective.second_model, [*train, *validation]
    if not second or all(second.role in dataset.index.complete_columns for dataset in datasets):
        return None
    if not second.name:
        return spec
    folder, own = fetch(second.name), source_folder(recipe, recipe.tokenizer_name)
    if (folder / adapters.CONFIG).exists():
        raise UserError(
            f"The {second.role} {second.name} is an adapter. Make it a whole model with `finetune export --merge`."
        )
    other = read_spec(folder, training=False)
    refuse_unknown(other.values, other.text["model_type"], recipe.allow_untested_model)
    sizes = shape_of(other).vocabulary, shape_of(spec).vocabulary  # the embeddings may be padded to different ones
    highest = max(int(dataset.index.row_max_id.max()) for dataset in datasets)
    if has_tokenizer(folder) and has_tokenizer(own):
        compared = max(sizes) if second.gives_states else highest
        same = highest < sizes[0] and stored_vocabulary(folder, compared) == stored_vocabulary(own, compared)
    else:
        same = sizes[0] == sizes[1]
    if not same:
        raise UserError(
            f"The {second.role} {second.name} has another vocabulary than the model, so its scores would be of other "
            f"tokens. Choose a {second.role} with the same tokenizer."
        )
    return other
