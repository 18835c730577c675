"""Accept the keys of ProLong, TRL and the stock Trainer that mean the same as one of ours, or have no effect here."""

from typing import Any, Literal

from pydantic import BaseModel, create_model

from finetune.config.data_flags import DATA_OPTIONS
from finetune.config.flags import Flag, mapping
from finetune.config.recipe import Recipe
from finetune.config.values import Mapping, Names, setting
from finetune.support.errors import UserError
from finetune.support.limits import ROWS_PER_EPOCH

DATA_SECTION = "Reading `data`, as in `finetune pack`"
SECTION = "Other spellings, and keys with no effect"


class Spellings(BaseModel):
    """Keys that a file or a flag may set, but that a `Recipe` does not keep."""

    model: str | None = setting(SECTION, None, "Short for `model_name_or_path`.")
    config_overrides_json: Mapping = setting(SECTION, {}, "JSON text that is added to `config_overrides`.")
    gradient_accumulation_steps: int | None = setting(
        SECTION, None, "Multiplies `per_device_train_batch_size`.", ge=1, le=ROWS_PER_EPOCH
    )
    gradient_checkpointing: bool = setting(SECTION, True, "False means `memory_level: none`.")
    optim: Literal["adamw_torch", "adamw_torch_fused"] = setting(SECTION, "adamw_torch", "Both run fused AdamW.")
    use_fast_tokenizer: bool = setting(SECTION, True, "Training reads token ids, and tokenizes nothing.")
    remove_unused_columns: bool = setting(SECTION, False, "Other columns are never decoded.")
    ddp_find_unused_parameters: bool = setting(SECTION, False, "Every parameter gets a gradient on every rank.")
    per_device_eval_batch_size: int | None = setting(SECTION, None, "`per_device_max_tokens` sizes validation.", ge=1)


def _as_key(declared: Flag) -> tuple[Any, Any]:
    """Return the type and the declaration of a key that stands for a flag of `pack`. Its value stays text."""
    kind: Any = Names
    default: Any = []
    if declared.takes == "none":
        kind, default = bool, False
    elif declared.read is mapping:
        kind, default = Mapping, {}
    elif declared.takes == "one":
        kind, default = str | int | float | None, None
    choices = f" One of: {', '.join(declared.choices)}." if declared.choices else ""
    return kind, setting(DATA_SECTION, default, f"{declared.help[0].upper()}{declared.help[1:]}.{choices}")


_data_keys: dict[str, Any] = {name: _as_key(declared) for name, declared in DATA_OPTIONS.items()}
DataKeys: type[BaseModel] = create_model("DataKeys", **_data_keys)
# These are all the keys that a file or a flag may set.
KEYS = Recipe.model_fields | DataKeys.model_fields | Spellings.model_fields


def keys_for(schema: type[BaseModel], values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in schema.model_fields}


def translated(values: dict[str, Any]) -> Recipe:
    """Build a recipe from `values`, with each of the other spellings turned into our key."""
    theirs = Spellings(**keys_for(Spellings, values))
    own_values = keys_for(Recipe, values)
    if theirs.model:
        own_values["model_name_or_path"] = theirs.model
    ours = Recipe(**own_values)
    data_keys = DataKeys(**keys_for(DataKeys, values))
    data_options = ours.data_options | data_keys.model_dump(exclude_unset=True)
    changes: dict[str, Any] = {"config_overrides": ours.config_overrides | theirs.config_overrides_json}
    changes["data_options"] = {key: value for key, value in data_options.items() if value is not None}
    if ours.init_from_adapter and not ours.model_name_or_path:  # An adapter names its base.
        changes["model_name_or_path"] = ours.init_from_adapter
    if theirs.gradient_accumulation_steps:
        rows = (ours.per_device_train_batch_size or 1) * theirs.gradient_accumulation_steps
        changes["per_device_train_batch_size"] = rows
    if not theirs.gradient_checkpointing:
        if ours.memory_level not in ("auto", "none"):
            raise UserError(f"memory_level {ours.memory_level} recomputes, so it needs gradient_checkpointing true.")
        changes["memory_level"] = "none"
    # The recipe must still know which keys were left unset, since rules choose those.
    return Recipe(**ours.model_dump(exclude_unset=True) | changes)
