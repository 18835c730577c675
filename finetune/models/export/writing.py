"""Laying an export out so that each usual loader gives the trained model, or fails.

A whole model needs nothing more. An adapter does where its run changed the stop ids, the config or the frozen
weights, since PEFT and servers take those from the base model:

    stop ids    The adapter names `base/` as its base model. That has our settings, and links to the real weights.
    config      The same, within `adapter/`. The folder itself holds the merged model, unless the adapter is activated.
    4 bits      `base/` holds the weights that training saw, dequantized. No loader would quantize them alike.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from finetune.models import adapter as adapters
from finetune.models.adapter import BASE
from finetune.models.config import QUANTIZATION, make_spec
from finetune.models.export.assets import GENERATION, PROCESSOR_FILES, as_json, config_differs, stops_differ
from finetune.models.export.files import remove_export, served_config, write_model
from finetune.models.export.merge import export_merged, write_whole
from finetune.models.export.tensors import StoredWeights
from finetune.models.model import base_folder, check_base, open_saved
from finetune.models.weight_files import INDEX, SourceWeights
from finetune.support.errors import UserError

_LINKED = "base"


def _base_weights(assets: dict[str, bytes], given: str | None, cache_dir: str | None) -> SourceWeights | None:
    """The base model, unless the adapter is right on it as it is."""
    needs = json.loads(assets[BASE])
    if needs.get("base_is_enough"):
        return None
    try:
        base = SourceWeights(base_folder(json.loads(assets[adapters.CONFIG]), given), cache_dir)
    except UserError:
        if given or "base_is_enough" in needs:
            raise
        return None  # version 1 does not say, and never needed its base for an export
    check_base(needs, base)
    return base


def write_export(
    stored: StoredWeights,
    folder: Path,
    about: dict[str, Any],
    home: Path,
    base: str | None,
    cache_dir: str | None = None,
) -> None:
    """`home` is where the folder will lie once it is whole. `base` is where an adapter's base model is now."""
    assets = stored.assets
    weights = _base_weights(assets, base, cache_dir) if adapters.CONFIG in assets else None
    if not weights:
        write_model(folder, stored.tensors(), assets, about, {})
        return
    spec = make_spec(json.loads(assets[adapters.BASE_CONFIG]), (), training=False, untested=True)
    inner = adapters.SUBFOLDER if config_differs(spec, weights.folder) else ""
    settings, needs, links = json.loads(assets[adapters.CONFIG]), json.loads(assets[BASE]), {}
    quantized = needs.get("quantization")
    if inner or quantized or stops_differ(json.loads(assets[GENERATION]), weights.folder):
        real = {key: settings.get(key) for key in ("base_model_name_or_path", "revision")}
        settings |= {"base_model_name_or_path": str(home.resolve() / inner / _LINKED), "revision": None}
        assets = assets | {adapters.CONFIG: as_json(settings), BASE: as_json(needs | real)}
        if not quantized:
            beside = (path for name in (INDEX, *PROCESSOR_FILES) if (path := weights.folder / name).exists())
            links = {f"{_LINKED}/{path.name}": path.resolve() for path in (*weights.paths, *beside)}
            config = spec.with_vocabulary(weights.vocabulary or spec.config().vocab_size).values
            config = config | ({QUANTIZATION: weights.quantization} if weights.quantization else {})
            assets[f"{_LINKED}/config.json"] = served_config(as_json(config), spec.dtype)
            assets[f"{_LINKED}/{GENERATION}"] = assets[GENERATION]
    if inner:
        remove_export(folder)
    write_model(folder / inner, stored.tensors(), assets, about, links)
    merges = inner and not settings.get("alora_invocation_tokens")
    if not (merges or quantized):
        return
    saved = open_saved(folder / inner, str(weights.folder), cache_dir)
    if quantized:
        nearest = replace(stored.rounding, dtype=getattr(torch, quantized["compute_dtype"]), stochastic=False)
        write_whole(saved, folder / inner / _LINKED, nearest, about | {"step": 0, "summary": quantized}, False)
    if merges:
        export_merged(saved, folder, replace(stored.rounding, dtype=getattr(torch, spec.dtype)), about)
