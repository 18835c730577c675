"""The one way from a recipe to a `Run`. `plan`, `submit`, `sweep`, `doctor`, `train` and the Trainer all come here.

Resolving reads the model's config, the data, and whatever the run's folder already holds. It joins no process group,
so no collective ever waits on its downloads and scans. `run/checks.py` then says whether the run may start.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from finetune.config.layout import Layout, batch_flags, resolve_layout
from finetune.config.recipe import Recipe
from finetune.data.shards.markers import with_marker
from finetune.data.shards.mixture import Dataset, open_dataset, split_weight, with_basic_columns
from finetune.data.shards.remote import fetch_remote, is_remote
from finetune.data.shards.views import as_the_teacher_reads, with_replies
from finetune.data.steps import default_max_tokens, make_order
from finetune.data.synthetic import synthetic_books
from finetune.engine.parallel.splitting import check_split
from finetune.engine.shape import shape_of
from finetune.learner.objectives.base import Objective, SecondModel
from finetune.learner.objectives.choice import check_columns, make_objective
from finetune.learner.setup import check_dropout, check_ring_suits, check_tools_suit, make_planner
from finetune.models.adapter import ALL_LINEAR, adapter_folder
from finetune.models.checkpoint.format import Checkpoint
from finetune.models.families import refuse_unknown
from finetune.models.identity import ModelIdentity
from finetune.models.model import Model
from finetune.models.opening import open_model
from finetune.models.rope import plain_rope
from finetune.models.vocabulary import special_tokens_in, untrained_tokens, with_room_for, with_tables_trained
from finetune.run.choices import with_choices
from finetune.run.folder import RunFolder
from finetune.run.inputs import check_inputs
from finetune.run.own_data import Packed, pack_once, refuse_changed_data
from finetune.run.run import Run, longest_document
from finetune.run.schedule import Schedule, make_schedule
from finetune.run.start import Start, find_start
from finetune.support.errors import UserError
from finetune.support.hub import has_weights
from finetune.support.store import cache_root


def resolve(
    recipe: Recipe,
    ranks: int,
    ranks_per_node: int,
    objective: Objective | None = None,
    *,
    books: list[tuple[int, int]] | None = None,
    download: bool = True,
) -> Run:
    """Resolve a recipe for a number of ranks.

    Args:
        objective: A script's objective, in place of the recipe's.
        books: For a plan without shards, the tokens and the number of examples of each book.
        download: If False, weights are used only where they are at hand already.
    """
    folder = RunFolder(recipe.output_dir) if recipe.output_dir else None
    packed = None
    if recipe.data and not books:
        recipe, packed = _on_own_data(recipe, folder, has_objective=bool(objective))
    of_recipe = make_objective(recipe)
    if objective:
        objective.check_recipe(recipe)
    objective = objective or of_recipe
    start = find_start(recipe, folder)
    layout = resolve_layout(recipe, ranks, ranks_per_node, _continued_batch(recipe, start))
    check_inputs(recipe, with_data=not books and not packed, with_model=not _is_named_by_its_parent(recipe, start))

    model = _open_starting_model(recipe, start)
    assumptions: tuple[str, ...] = ()
    if books:
        train = [synthetic_books(books, model.spec.marker)]
        validation = []
    else:
        _refresh_remote_data(recipe, start)
        train = open_datasets(recipe, [str(packed.folder)] if packed else recipe.tokenized_mds_train)
        validation = open_datasets(recipe, [*recipe.tokenized_mds_validation, *(packed.validation if packed else ())])
        if recipe.scorer:
            train, validation = (_with_replies(each, recipe) for each in (train, validation))
        model = with_room_for(model, _highest_id([*train, *validation]))
        model, assumptions = _for_untrained_markers(model, recipe, start, train, download)
        model = _trained_on(model, recipe, train)
    check_split(shape_of(model.spec), layout)
    check_dropout(recipe, model.spec)
    _check_online(recipe, model, bool(books))
    train = suited_datasets(train, model, layout)
    validation = suited_datasets(validation, model, layout)
    check_columns(objective, train)
    check_columns(objective, validation, in_validation=True)
    objective.meet_data(train, recipe, is_new_run=not start.continued)

    kept = start.kept
    ordered = train
    if kept.orders_by_basic_columns and not books:
        ordered = [with_basic_columns(each, recipe.apply_instruct_masks, kept.groups_by_tokens_alone) for each in train]
    shares_the_loss = recipe.mixture_unit == "targets" and not kept.mixture_shares_rows
    order = make_order(
        ordered, layout.batch, recipe.prefix_group_size, recipe.seed, recipe.mixture_unit, shares_the_loss
    )
    max_tokens = recipe.per_device_max_tokens or default_max_tokens(train, order)
    return Run(
        recipe=recipe,
        layout=layout,
        start=start,
        model=model,
        train=train,
        validation=validation,
        order=order,
        ordered=ordered,
        planner=make_planner(recipe, layout, model.spec, max_tokens),
        schedule=_without_second_warmup(make_schedule(recipe, order.steps_per_epoch), recipe, start),
        objective=objective,
        second_model=_open_second_model(recipe, layout, start, model, objective, train, validation),
        assumptions=assumptions,
        packed=packed,
    )


def _on_own_data(recipe: Recipe, folder: RunFolder | None, has_objective: bool) -> tuple[Recipe, Packed]:
    """Pack the recipe's `data`, and return the recipe with the choices that follow from that data."""
    start = find_start(recipe, folder)
    check_inputs(recipe, with_model=not _is_named_by_its_parent(recipe, start))
    model = _open_starting_model(recipe, start)
    packed = pack_once(recipe, model)
    stored = {}
    if start.continued:
        home = folder if folder and start.earlier else RunFolder(start.continued.path.parent)
        stored = home.settings()
        if inputs := home.metadata().get("inputs"):
            refuse_changed_data(packed, inputs, str(home.path))
    validates = bool(packed.validation or recipe.tokenized_mds_validation)
    needs_validation = (
        recipe.do_eval,
        recipe.eval_steps,
        not recipe.do_train,
        recipe.best_metric,
        recipe.sample_prompts,
    )
    if any(needs_validation) and not validates:
        raise UserError(
            "The settings ask for validation, and nothing is held out of this data. Set validation_fraction above 0."
        )
    (train,) = open_datasets(recipe, [str(packed.folder)])
    has_adapter = bool(model.spec.adapter)
    return with_choices(
        recipe, stored, train, validates=validates, has_adapter=has_adapter, has_objective=has_objective
    ), packed


def _with_replies(prompts: list[Dataset], recipe: Recipe) -> list[Dataset]:
    tokens = recipe.max_new_tokens * (recipe.max_turns if recipe.tools else 1)
    return [with_replies(dataset, recipe.num_generations, tokens) for dataset in prompts]


def _check_online(recipe: Recipe, model: Model, has_no_data: bool) -> None:
    check_tools_suit(model.spec, bool(recipe.tools))
    if recipe.scorer and has_no_data:
        raise UserError("An online run is planned from its prompts. Give them as --data.")
    if recipe.server and not model.spec.adapter:
        raise UserError("A server can be given a new adapter at each step, but not all weights. Add --lora_r 16")
    if recipe.server and model.spec.marker:
        raise UserError("vLLM and SGLang do not serve an activated adapter. Take a plain LoRA, or remove --server.")


def _continued_batch(recipe: Recipe, start: Start) -> int | None:
    """Return the batch of the steps that go on, unless its flags changed. On other ranks they would give another."""
    work = start.continued
    return work.identity.order.global_batch_size if work and work.batch_flags == batch_flags(recipe) else None


def _without_second_warmup(schedule: Schedule, recipe: Recipe, start: Start) -> Schedule:
    """A longer branch would warm up again under `warmup_ratio`. It keeps the warm-up that its parent has finished."""
    continued = start.continued
    if start.kind != "branch" or recipe.warmup_steps or not continued:
        return schedule
    stored = continued.identity.updates.warmup_steps
    if start.earlier:  # That was decided at the branch's first start.
        return replace(schedule, warmup=min(stored, schedule.warmup))
    return replace(schedule, warmup=stored) if stored <= continued.step < schedule.warmup else schedule


# The model.


def _is_named_by_its_parent(recipe: Recipe, start: Start) -> bool:
    return start.kind == "stage" and not recipe.init_from_checkpoint


def _open_starting_model(recipe: Recipe, start: Start) -> Model:
    stored = start.continued.identity.model if start.continued else None
    config = None
    if stored and start.kept.keeps_its_model:
        recipe = _without_what_is_stored(recipe, stored)
        config = stored.config
    elif stored and (start.kind != "model" or recipe.init_from_adapter):  # It keeps the config that it began with.
        config = stored.config
    # A new adapter leaves out shared keys, unless `all-linear` is named. One that began with them must keep them.
    begun = stored or (start.parent and start.parent.model)
    if begun and recipe.lora_r and not recipe.lora_target_modules and "exclude_modules" not in begun.adapter:
        recipe = recipe.model_copy(update={"lora_target_modules": [ALL_LINEAR]})
    if start.kind == "model":
        return open_model(recipe.model_name_or_path, recipe, training=True, config=config)
    weights: Checkpoint | Path | None = start.parent
    if not weights:
        assert start.earlier
        weights = start.earlier.checkpoint() or adapter_folder(start.earlier.path) or start.earlier.path
    base = None if _is_named_by_its_parent(recipe, start) else recipe.model_name_or_path
    return open_model(weights, recipe, base=base, training=True, config=config)


def _without_what_is_stored(recipe: Recipe, stored: ModelIdentity) -> Recipe:
    """Take out the settings that a stored model has already, and that would now be read in another way.

    A scaled rope now also sets the model's lengths, and `all-linear` now adds to the names beside it.
    """
    text = stored.config.get("text_config", stored.config)
    ropes = [text, *({"rope_parameters": table} for table in (text.get("rope_parameters") or {}).values())]
    overrides = plain_rope(recipe.config_overrides)
    given = overrides.get("rope_scaling")
    if given and any(given.items() <= (plain_rope(rope).get("rope_scaling") or {}).items() for rope in ropes):
        del overrides["rope_scaling"]
    named = [name for name in recipe.lora_target_modules if name != ALL_LINEAR]
    return recipe.model_copy(update={"config_overrides": overrides, "config_name": None, "lora_target_modules": named})


def _for_untrained_markers(
    model: Model, recipe: Recipe, start: Start, train: list[Dataset], download: bool
) -> tuple[Model, tuple[str, ...]]:
    """A new LoRA also trains the embedding and the head, where the data's turn markers need that to end an answer.

    Returns the model, and what had to be assumed.
    """
    if not recipe.lora_r or model.spec.marker or recipe.lora_modules_to_save or not model.base:
        return model, ()
    stored = start.earlier.identity.model if start.earlier else start.parent and start.parent.model
    if stored:  # It was decided at the first start.
        return with_tables_trained(model) if "modules_to_save" in stored.adapter else model, ()
    ids = sampled_ids(train)
    if not special_tokens_in(model, ids):
        return model, ()
    if not download and not has_weights(model.base.folder()):
        assumption = (
            "The weights are not at hand, so this takes the model to know the data's turn markers. If it is a base "
            "model that does not, its embedding and head train too. To plan for that, add "
            "--lora_modules_to_save embed_tokens lm_head"
        )
        return model, (assumption,)
    return with_tables_trained(model) if untrained_tokens(model, ids) else model, ()


def sampled_ids(datasets: list[Dataset]) -> np.ndarray:
    """Return the tokens of each dataset's first, middle and last row."""
    rows = [(each.shards, row) for each in datasets for row in {0, len(each.shards) // 2, len(each.shards) - 1}]
    return np.concatenate([shards[row].ids for shards, row in rows])


def _trained_on(model: Model, recipe: Recipe, train: list[Dataset]) -> Model:
    """Return the model with the template, the stop ids and the context that its data gives it."""
    manifests = [manifest for dataset in train for manifest in dataset.shards.manifests()]
    stop_ids = tuple(token for manifest in manifests for token in manifest["stop_ids"])
    return replace(
        model,
        given_template=_template_of_data(recipe, train) or model.given_template,
        trained_stop_ids=stop_ids if manifests else None,
        extended_length=model.extended_length and max(model.extended_length, longest_document(train)),
    )


def _packed_templates(datasets: list[Dataset]) -> dict[str, str]:
    """Return each chat template that packed some of the data, with the first dataset that it packed."""
    found: dict[str, str] = {}
    for dataset in datasets:
        for manifest in dataset.shards.manifests():
            if manifest["chat_template"]:
                found.setdefault(manifest["chat_template"]["text"], dataset.shards.location)
    return found


def _template_of_data(recipe: Recipe, train: list[Dataset]) -> str | None:
    """Return the template that packed the data, unless the recipe's `chat_template` is a file."""
    if not recipe.chat_template:
        templates = _packed_templates(train)
        if len(templates) > 1:
            first, second, *_ = templates.values()
            raise UserError(
                f"{first} and {second} were packed with different chat templates, and a model is served with one. "
                f"Pack them alike, or say which is served: --chat_template {first}"
            )
        return next(iter(templates), None)
    place = Path(recipe.chat_template).expanduser()
    if place.is_file():
        return None
    named = [
        dataset
        for dataset in train
        if dataset.shards.location == recipe.chat_template or dataset.shards.folder.resolve() == place.resolve()
    ]
    if not (templates := _packed_templates(named)):
        raise UserError(
            f"chat_template is {place}, which is neither a Jinja file nor one of the run's datasets of chats."
        )
    return next(iter(templates))


# The data.


def open_datasets(recipe: Recipe, entries: Iterable[str]) -> list[Dataset]:
    return [open_dataset(entry, cache_root(recipe.cache_dir), recipe.apply_instruct_masks) for entry in entries]


def _refresh_remote_data(recipe: Recipe, start: Start) -> None:
    """A new run takes remote data as it is now. For a queued job, `submit` has done that, where there is a network."""
    if start.continued or (recipe.output_dir and RunFolder(recipe.output_dir).in_job):
        return
    for entry in (*recipe.tokenized_mds_train, *recipe.tokenized_mds_validation):
        location, *_ = split_weight(entry)
        if is_remote(location):
            fetch_remote(location, cache_root(recipe.cache_dir), refresh=True)


def _highest_id(datasets: list[Dataset]) -> int:
    return max(int(dataset.index.row_max_id.max()) for dataset in datasets)


def suited_datasets(datasets: list[Dataset], model: Model, layout: Layout) -> list[Dataset]:
    """Check datasets against a model. For an activated adapter, they are returned with their counts of its tokens."""
    spec = model.spec
    shape = shape_of(spec)
    if spec.marker:
        datasets = [
            with_marker(each, spec.marker, model.tokenizer_folder) if each.adapted is None else each
            for each in datasets
        ]
    for dataset in datasets:
        dataset.check_vocabulary(shape.vocabulary)
        if layout.ring > 1:
            check_ring_suits(shape, spec, longest_document([dataset]))
        if not dataset.targets.any():
            raise UserError(
                f"{dataset.shards.location} has no target tokens: its mask is all zeros. "
                "Pack it again, or set apply_instruct_masks false to train on every token."
            )
    return datasets


# The second model.


def _open_second_model(
    recipe: Recipe,
    layout: Layout,
    start: Start,
    model: Model,
    objective: Objective,
    train: list[Dataset],
    validation: list[Dataset],
) -> Model | None:
    wanted = objective.second_model
    datasets = [*train, *validation]
    if not wanted or all(wanted.role in dataset.index.complete_columns for dataset in datasets):
        return None
    second = model
    if wanted.name:
        second = open_model(wanted.name, Recipe(cache_dir=recipe.cache_dir))
        refuse_unknown(second.spec.values, second.spec.text["model_type"], recipe.allow_untested_model)
    elif start.kind == "branch":  # A branch keeps the model that its parent started from.
        first = open_model(recipe.model_name_or_path, recipe, training=True, config=model.spec.values)
        second = replace(first, spec=model.spec)
    if not wanted.name and not wanted.has_own_prompt:
        return second

    if wanted.has_own_prompt:
        datasets = list(map(as_the_teacher_reads, datasets))
    if wanted.name:
        _check_same_tokens(wanted, second, model, _highest_id(datasets))
    longest = longest_document(datasets[: len(train)])
    if longest > second.context and not start.earlier:  # A run that has begun cannot change its teacher.
        raise UserError(
            f"The {wanted.role}'s longest document has {longest:,} tokens, and {second.name} is made for "
            f"{second.context:,}. Its scores beyond that would mean nothing. Choose one with a longer context, "
            "or extend the rope in a copy of its config.json."
        )
    suited_datasets([replace(dataset, adapted=None) for dataset in datasets if second.spec.marker], second, layout)
    if layout.ring > 1:
        check_ring_suits(shape_of(second.spec), second.spec, longest)
    return second


def _check_same_tokens(wanted: SecondModel, second: Model, model: Model, highest_id: int) -> None:
    second_size = shape_of(second.spec).vocabulary
    own_size = shape_of(model.spec).vocabulary  # The two embeddings may be padded to different sizes.
    difference = ""
    if second.tokenizer is None or model.tokenizer is None:
        difference = "" if second_size == own_size else f"it has {second_size:,} tokens, and the model {own_size:,}"
    elif highest_id >= second_size:
        difference = f"the data has the id {highest_id}, and it has only {second_size:,} tokens"
    else:
        last = max(second_size, own_size) if wanted.gives_states else highest_id
        theirs, ours = ({n: token for token, n in each.tokenizer.get_vocab().items()} for each in (second, model))
        for token_id in range(last + 1):
            # A token that only one of them has, such as a padding token in a spare row, is in no text of the data.
            is_spare = token_id > highest_id and not (token_id in theirs and token_id in ours)
            if theirs.get(token_id) != ours.get(token_id) and not is_spare:
                difference = f"its token {token_id} is {theirs.get(token_id)!r}, and the model's {ours.get(token_id)!r}"
                break
    if difference:
        raise UserError(
            f"The {wanted.role} {wanted.name} has another vocabulary than the model: {difference}. Its scores would "
            f"be of other tokens. Choose a {wanted.role} with the same tokenizer."
        )
