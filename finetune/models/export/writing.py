"""Laying an export out so that each usual loader gives the trained model, or fails.

A whole model needs nothing more than its files. An adapter does where its run changed the stop ids, the config or the
frozen weights, since PEFT and servers take those from the base model:

    stop ids    The adapter names `base/` as its base model. That has our settings, and links to the real weights.
    config      The same, within `adapter/`. The folder itself holds the merged model, unless the adapter is activated.
    4 bits      `base/` holds the weights that training saw, dequantized. No loader would quantize them alike.

All of it is written into a staged folder, so an earlier export stays until the new one is whole.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from finetune.config.recipe import Recipe
from finetune.data.tokenizer import tokenizer_files
from finetune.models.adapter import BASE, BASE_CONFIG, CONFIG, SUBFOLDER, Adapter
from finetune.models.build import empty_model
from finetune.models.config import GENERATION, QUANTIZATION, ModelSpec, make_spec
from finetune.models.export.assets import PROCESSOR_FILES, as_json, config_differs, stops_differ, stored_form_files
from finetune.models.export.files import LINKED_BASE, ExportPlace, Provenance, served_config, staged_export, write_model
from finetune.models.export.tensors import ExportedWeights
from finetune.models.lora import lora_modules, update_of
from finetune.models.model import BaseName, Model, check_base
from finetune.models.opening import open_model
from finetune.models.rounding import Rounding
from finetune.models.weight_files import WeightFiles
from finetune.support.errors import UserError
from finetune.support.hub import INDEX


def write_export(
    weights: ExportedWeights,
    folder: Path,
    provenance: Provenance,
    base: str | None = None,
    cache_dir: str | None = None,
    check_folder: Callable[[], object] = lambda: None,
) -> None:
    """Write a model or an adapter into `folder`, in place of any earlier export there.

    Args:
        base: Where an adapter's base model is now, if that is not where the adapter says.
        check_folder: Refuses a folder that must not be written. It is called just before the new files move in.
    """
    with staged_export(folder, check_folder) as staging:
        place = ExportPlace(staging, folder)
        base_files = _needed_base(weights.assets, base, cache_dir) if CONFIG in weights.assets else None
        if base_files:
            _write_with_base(weights, place, provenance, base_files)
        else:
            write_model(place, weights.tensors(), weights.assets, provenance)


def write_merged(
    model: Model, folder: Path, rounding: Rounding, provenance: Provenance, check_folder: Callable[[], object]
) -> None:
    """Fold a LoRA into its base model, and write the result as a whole model."""
    if not model.spec.adapter:
        raise UserError("This is a whole model already, with no adapter to merge. Leave out --merge.")
    if model.spec.marker:
        raise UserError(
            "An activated adapter cannot be merged: the tokens before its marker need the base model's own weights. "
            "Leave out --merge, and serve it with PEFT or llama.cpp."
        )
    if model.checkpoint:
        model.checkpoint.verify()
    with staged_export(folder, check_folder) as staging:
        _write_whole(model, ExportPlace(staging, folder), rounding, provenance, with_adapter=True)


def _needed_base(assets: dict[str, bytes], given: str | None, cache_dir: str | None) -> WeightFiles | None:
    """Return an adapter's base model, unless the adapter is right on that model as it is."""
    record = json.loads(assets[BASE])
    if record.get("base_is_enough"):
        return None
    settings = json.loads(assets[CONFIG])
    named = BaseName(str(settings.get("base_model_name_or_path")), settings.get("revision"), is_from_adapter=True)
    try:
        base = WeightFiles((BaseName(given) if given else named).folder(weights=True), cache_dir)
    except UserError:
        if given or "base_is_enough" in record:
            raise
        return None  # Version 1 of the record does not say, and never needed its base for an export.
    check_base(record, base)
    return base


def _links_to(base: WeightFiles) -> dict[str, Path]:
    """Return the links that `base/` holds, each with the real file that it points to."""
    beside = [base.folder / name for name in (INDEX, *PROCESSOR_FILES) if (base.folder / name).exists()]
    return {f"{LINKED_BASE}/{path.name}": path.resolve() for path in (*base.paths, *beside)}


def _linked_config(spec: ModelSpec, base: WeightFiles) -> bytes:
    """Return the run's config, with the vocabulary and the quantization that the linked weight files have."""
    config = spec.with_vocabulary(base.vocabulary or spec.config().vocab_size).values
    if base.quantization:
        config = config | {QUANTIZATION: base.quantization}
    return served_config(as_json(config), spec.dtype)


def _write_with_base(weights: ExportedWeights, root: ExportPlace, provenance: Provenance, base: WeightFiles) -> None:
    """Write an adapter, with the linked base, dequantized base or merged model that the module's docstring lists."""
    assets = dict(weights.assets)
    settings = json.loads(assets[CONFIG])
    record = json.loads(assets[BASE])
    spec = make_spec(json.loads(assets[BASE_CONFIG]), (), training=False, untested=True)
    has_own_config = config_differs(spec, base.folder)
    quantization = record.get("quantization")
    place = root.inside(SUBFOLDER) if has_own_config else root
    links: dict[str, Path] = {}
    if has_own_config or quantization or stops_differ(json.loads(assets[GENERATION]), base.folder):
        real_base = {key: settings.get(key) for key in ("base_model_name_or_path", "revision")}
        linked_base = {"base_model_name_or_path": str(place.final.resolve() / LINKED_BASE), "revision": None}
        assets[CONFIG] = as_json(settings | linked_base)
        assets[BASE] = as_json(record | real_base)
        if not quantization:
            links = _links_to(base)
            assets[f"{LINKED_BASE}/config.json"] = _linked_config(spec, base)
            assets[f"{LINKED_BASE}/{GENERATION}"] = assets[GENERATION]
    write_model(place, weights.tensors(), assets, provenance, links)

    merges = has_own_config and not settings.get("alora_invocation_tokens")
    if not (merges or quantization):
        return
    model = open_model(place.staging, Recipe(cache_dir=base.cache_dir), base=str(base.folder))
    if quantization:
        as_computed = Rounding(getattr(torch, quantization["compute_dtype"]))
        untrained = replace(provenance, step=0, summary=quantization)
        _write_whole(model, place.inside(LINKED_BASE), as_computed, untrained, with_adapter=False)
    if merges:
        rounding = replace(weights.rounding, dtype=getattr(torch, spec.dtype))
        _write_whole(model, root, rounding, provenance, with_adapter=True)


def _write_whole(
    model: Model, place: ExportPlace, rounding: Rounding, provenance: Provenance, with_adapter: bool
) -> None:
    """Write an adapter's base model as training saw it, one tensor at a time. It is dequantized if it was in 4 bits."""
    base = model.weights.base
    assert base
    stock = empty_model(model.spec)
    parameters = dict(stock.named_parameters())
    rounding = replace(rounding, in_float32=frozenset(base.kept_in_float32))

    # Each of these goes from a parameter's name in the base model to a name in the adapted model.
    frozen = {Adapter.base_name(name): name for name in parameters if not Adapter.owns(name)}
    trained_whole = {}
    adapted = {}
    if with_adapter:
        copies = [name for name in parameters if Adapter.owns(name) and not Adapter.is_matrix(name)]
        trained_whole = {Adapter.base_name(name): name for name in copies}
        for name, module in lora_modules(stock).items():
            weight_name = getattr(module, "parameter_name", "weight")
            adapted[Adapter.base_name(f"{name}.{weight_name}")] = name
    head = next(f"{name}.weight" for name, module in stock.named_modules() if module is stock.get_output_embeddings())
    trains_a_table = head in trained_whole or base.embedding in trained_whole
    is_tied = head not in base.form and not trains_a_table  # Training either table unties the two.

    def read(name: str) -> torch.Tensor:
        values = model.weights.read(name, parameters[name])
        if name in model.weights.formats and not with_adapter:  # Training dequantizes these to the nearest value.
            values = values.to(rounding.dtype)
        return values.float()

    def whole(name: str) -> torch.Tensor:
        name_in_model = trained_whole.get(name) or frozen.get(name)
        weight = read(name_in_model) if name_in_model else base.read(name).float()
        if name in adapted:
            a, b = map(read, Adapter.matrix_names(adapted[name]))
            weight = weight + update_of(stock.get_submodule(adapted[name]), a, b)
        return rounding.apply(name, weight.contiguous())

    assets = {} if model.tokenizer is None else tokenizer_files(model.tokenizer)
    if model.generation:
        assets[GENERATION] = as_json(model.generation)
    assets |= stored_form_files(base)
    assets["config.json"] = as_json(model.spec.tied(is_tied))
    names = list(base.form) if is_tied else [*base.form, head]
    shapes = {name: base.shape(name) for name in names}
    write_model(place, ExportedWeights(shapes, assets, rounding, whole).tensors(), assets, provenance)
