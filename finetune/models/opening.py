"""Opening a model by any name.

    The name is of                 Its weights are in                     Its other files are in
    a Hub model or a folder        that folder, quantized or not          that folder
    an adapter                     its folder, and its base model's       its folder, or else its base model's
    a checkpoint                   the checkpoint, and any base model's   the checkpoint's `model/`
    a finished run                 its export: a folder or an adapter
    a run that has not finished    its newest checkpoint

A recipe may then change what was found: the config, the tokenizer, the chat template, and the adapter that trains.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from finetune.config.recipe import Recipe
from finetune.data.tokenizer import TEMPLATE, has_tokenizer, load_tokenizer
from finetune.models.adapter import (
    BASE,
    BASE_CONFIG,
    CONFIG,
    Adapter,
    adapter_folder,
    needed_adapter_folder,
    new_adapter,
    read_adapter,
    refuse_other_settings,
    without_shared_keys,
)
from finetune.models.checkpoint.format import ASSETS, Checkpoint, checkpoint_in
from finetune.models.config import (
    QUANTIZATION,
    ModelSpec,
    dtype_in,
    generation_of,
    make_spec,
    quantization_in,
    read_config,
)
from finetune.models.identity import ModelIdentity
from finetune.models.model import BaseName, Model, as_ids
from finetune.models.quantized.formats import published_format
from finetune.models.rope import plain_rope
from finetune.models.rounding import export_rounding_of
from finetune.support.errors import UserError
from finetune.support.files import read_json
from finetune.support.hub import fetch
from finetune.support.limits import TEXT_CHARACTERS
from finetune.support.run_metadata import read_metadata
from finetune.support.text import read_text

_AS_IT_IS = Recipe()


def open_model(
    name: str | Path | Checkpoint,
    recipe: Recipe = _AS_IT_IS,
    *,
    base: str | None = None,
    training: bool = False,
    config: dict[str, Any] | None = None,
) -> Model:
    """Open a model. This reads its config, and neither fetches nor reads its weights.

    Args:
        name: A Hub name, a folder, an adapter, a run or a checkpoint.
        recipe: Its model and adapter settings are applied. So are `seed` and `cache_dir`.
        base: The model that an adapter or a checkpoint was trained from, in place of the one that it names itself.
        training: If True, a checkpoint's weights stay unrounded, and whatever could not train exactly is refused.
        config: The config that a stored run has recorded, in place of the one that is found.
    """
    checkpoint = name if isinstance(name, Checkpoint) else checkpoint_in(name)
    folder = checkpoint.assets if checkpoint else _own_folder(str(name), recipe)
    base_name = _find_base(base or name, recipe) if base or not _is_whole(checkpoint) else None
    if not checkpoint and not (folder / CONFIG).exists():  # A whole model has no use for another base.
        base_name = _find_base(name, recipe)
    holds_both = (folder / CONFIG).exists() and (folder / "config.json").exists()
    if training and holds_both and not recipe.init_from_adapter and not config:
        raise UserError(
            f"{folder} holds an adapter beside its weights, and transformers loads the two together. "
            "To go on with that adapter, also give the folder as init_from_adapter. Otherwise move its files away."
        )
    has_adapter = (folder / CONFIG).exists() and not (training and holds_both and not recipe.init_from_adapter)

    # A model that is only used needs its base's small files only where it lacks its own.
    is_complete = bool(checkpoint) or (folder / BASE_CONFIG).exists()
    base_folder = base_name.folder() if base_name and (training or not is_complete) else None
    tokenizer_folder = _tokenizer_folder(recipe, folder, base_folder, base_name, training)
    spec = _spec(recipe, config or _recorded_config(folder, checkpoint), base_folder, checkpoint, training)
    adapter = _adapter(recipe, folder if has_adapter else None, checkpoint, tokenizer_folder, training)
    is_from_recipe = recipe.lora_r and not recipe.init_from_adapter and (checkpoint or not has_adapter)
    if adapter and is_from_recipe and not recipe.lora_target_modules:
        adapter = without_shared_keys(adapter, spec.text)
    if adapter and checkpoint and _is_whole(checkpoint):
        raise UserError(
            f"{checkpoint.path} holds a whole model, and this run trains an adapter. "
            "Export it, and give that as model_name_or_path."
        )
    run = checkpoint.path.absolute().parent if checkpoint else Path(str(name)).expanduser()
    return Model(
        name=str(checkpoint.path if checkpoint else name),
        spec=_with_adapter(spec, adapter),
        base=None if _is_whole(checkpoint) else base_name,
        checkpoint=checkpoint,
        export_rounding=export_rounding_of(checkpoint) if checkpoint and not training else None,
        run=run if read_metadata(run) else None,
        tokenizer_folder=tokenizer_folder,
        given_template=_template(recipe, folder, tokenizer_folder),
        generation=_generation(folder, base_folder),
        extended_length=_extended_length(recipe, spec, base_folder) if training else None,
        overrides=recipe.config_overrides,
        seed=recipe.seed,
        cache_dir=recipe.cache_dir,
    )


# Where its files are.


def _is_whole(checkpoint: Checkpoint | None) -> bool:
    return bool(checkpoint and not checkpoint.model.adapter)


def _revision(name: str, recipe: Recipe) -> str | None:
    return recipe.model_revision if name == recipe.model_name_or_path else None


def _named_folder(name: str, recipe: Recipe) -> Path:
    return fetch(name, _revision(name, recipe))


def _own_folder(name: str, recipe: Recipe) -> Path:
    """Return the folder of the model's small files. An adapter's weights are small too, and are fetched with them."""
    if recipe.init_from_adapter:
        return needed_adapter_folder(fetch(recipe.init_from_adapter, weights=True))
    folder = _named_folder(name, recipe)
    if (folder / CONFIG).exists() and not (folder / "config.json").exists():
        return fetch(name, _revision(name, recipe), weights=True)
    return folder if (folder / "config.json").exists() else adapter_folder(folder) or folder


def _find_base(name: str | Path | Checkpoint, recipe: Recipe) -> BaseName | None:
    """Follow a name to the files of whole weights. A checkpoint of a whole model leads to none."""
    checkpoint = name if isinstance(name, Checkpoint) else checkpoint_in(name)
    if _is_whole(checkpoint):
        return None
    folder = checkpoint.assets if checkpoint else _named_folder(str(name), recipe)
    adapter = adapter_folder(folder)
    if not adapter or (folder / "config.json").exists():
        return BaseName(str(name), _revision(str(name), recipe))
    # An export may name a folder of links as its base. Its own record then has the real one.
    named = read_json(adapter / CONFIG) | (read_json(adapter / BASE) if (adapter / BASE).exists() else {})
    return BaseName(str(named.get("base_model_name_or_path")), named.get("revision"), is_from_adapter=True)


# Its config and its adapter.


def _recorded_config(folder: Path, checkpoint: Checkpoint | None) -> dict[str, Any] | None:
    """Return the config that a checkpoint or an adapter of ours was trained with."""
    if checkpoint:
        return checkpoint.model.config
    return read_json(folder / BASE_CONFIG) if (folder / BASE_CONFIG).exists() else None


def _base_config(recipe: Recipe, base_folder: Path | None) -> dict[str, Any] | None:
    folder = _named_folder(recipe.config_name, recipe) if recipe.config_name else base_folder
    return read_config(folder) if folder else None


def _spec(
    recipe: Recipe,
    recorded: dict[str, Any] | None,
    base_folder: Path | None,
    checkpoint: Checkpoint | None,
    training: bool,
) -> ModelSpec:
    of_base = _base_config(recipe, base_folder)
    if recorded and not recipe.config_name:
        # A recorded config says what the model computes. How its weights are stored is the base model's business.
        if of_base:
            recorded = recorded | {"dtype": dtype_in(of_base), QUANTIZATION: quantization_in(of_base)}
        elif checkpoint:
            recorded = recorded | {"dtype": stored_dtype(checkpoint)}
        config = recorded
    else:
        assert of_base is not None
        config = of_base
    spec = make_spec(config, [recipe.config_overrides], training, recipe.allow_untested_model)
    family = spec.values["model_type"]
    if recipe.model_family not in (None, family, spec.text["model_type"]):
        raise UserError(f"model_family is {recipe.model_family}, but the model is a {family}. Correct or remove it.")
    return spec


def stored_dtype(checkpoint: Checkpoint) -> str:
    """Return the type of the whole model that a checkpoint is exported as, or is merged into."""
    if checkpoint.model.adapter:
        return dtype_in(read_json(checkpoint.assets / BASE_CONFIG))
    return str(checkpoint.manifest["export_dtype"])


def _adapter(
    recipe: Recipe, folder: Path | None, checkpoint: Checkpoint | None, tokenizer: Path | None, training: bool
) -> Adapter | None:
    """Return the adapter that the recipe describes, or else the one that is stored."""
    if recipe.init_from_adapter:
        stored = read_adapter(fetch(recipe.init_from_adapter, weights=True))
    elif checkpoint and recipe.lora_r:  # Whoever loads the checkpoint compares the two.
        return new_adapter(recipe, tokenizer)
    elif checkpoint and checkpoint.model.adapter:
        stored = Adapter(checkpoint.model.adapter, in_4bit=checkpoint.model.in_4bit)
    elif folder:
        stored = read_adapter(folder, training)
    else:
        return new_adapter(recipe, tokenizer) if recipe.lora_r else None
    if recipe.lora_r:
        refuse_other_settings(recipe, stored, tokenizer)
    return replace(stored, in_4bit=stored.in_4bit or recipe.load_in_4bit)


def _with_adapter(spec: ModelSpec, adapter: Adapter | None) -> ModelSpec:
    if adapter and adapter.in_4bit and spec.quantization:
        if published_format(spec.quantization).bits > 4:
            raise UserError("The model is in FP8, and load_in_4bit would round it again. Remove load_in_4bit.")
        adapter = replace(adapter, in_4bit=False)  # The base model is in 4 bits already.
    return spec.with_adapter(adapter)


def _extended_length(recipe: Recipe, spec: ModelSpec, base_folder: Path | None) -> int | None:
    of_base = _base_config(recipe, base_folder) or spec.values
    old = plain_rope(of_base.get("text_config") or of_base)
    new = spec.text
    is_changed = any(old.get(key) != new.get(key) for key in old | new if "rope" in key or "position" in key)
    return int(spec.config().max_position_embeddings) if is_changed else None


# Its tokenizer, template and stop ids.


def _tokenizer_folder(
    recipe: Recipe, folder: Path, base_folder: Path | None, base_name: BaseName | None, training: bool
) -> Path | None:
    if recipe.tokenizer_name:
        named = _named_folder(recipe.tokenizer_name, recipe)
        return named if has_tokenizer(named) else None
    if not has_tokenizer(folder):
        base_folder = base_folder or (base_name.folder() if base_name else None)
        return base_folder if base_folder and has_tokenizer(base_folder) else None
    if not training or not base_folder or base_folder == folder or not has_tokenizer(base_folder):
        return folder
    # Data is usually packed with the base model's tokenizer, and saving a tokenizer may have changed its rules. So
    # training keeps to that one, unless an earlier run of ours has added tokens.
    is_ours = folder.name == ASSETS or (folder / BASE).exists()
    if is_ours and load_tokenizer(folder).get_vocab() != load_tokenizer(base_folder).get_vocab():
        return folder
    return base_folder


def _template(recipe: Recipe, folder: Path, tokenizer_folder: Path | None) -> str | None:
    """A recipe's `chat_template` may also name one of its datasets. Resolving the run sees to that."""
    if recipe.chat_template:
        path = Path(recipe.chat_template).expanduser()
        if path.is_file() or not recipe.tokenized_mds_train:
            return read_text(path, TEXT_CHARACTERS)
    if not recipe.tokenizer_name and folder != tokenizer_folder and (folder / TEMPLATE).exists():
        return read_text(folder / TEMPLATE, TEXT_CHARACTERS)
    return None


def _generation(folder: Path, base_folder: Path | None) -> dict[str, Any]:
    of_folder = generation_of(folder)
    of_base = generation_of(base_folder) if base_folder and base_folder != folder else {}
    if not (of_folder and of_base):
        return of_folder or of_base
    stop_ids = list(dict.fromkeys(as_ids(of_base.get("eos_token_id")) + as_ids(of_folder.get("eos_token_id"))))
    return of_base | of_folder | ({"eos_token_id": stop_ids} if stop_ids else {})


def refuse_other_adapter(checkpoint: Checkpoint, wanted: ModelIdentity) -> None:
    """With other modules, another scale or another base, a checkpoint's adapter would lose what it has learnt."""
    if changes := replace(checkpoint.model, config=wanted.config).changes_to(wanted):
        raise UserError(
            f"{checkpoint.path} holds an adapter with other settings:\n{changes}"
            "Give the same ones. Or export it, and give that as init_from_adapter, which takes them from there."
        )
