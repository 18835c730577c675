"""This module opens a model in order to ask it questions, and checks the model and the prompts beforehand."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from finetune.batching.markers import marker_start
from finetune.config.recipe import Recipe
from finetune.data.records.tokens import ChatEncoder, Example
from finetune.engine.decoding.prefix_cache import PrefixCache
from finetune.engine.shape import shape_of
from finetune.learner.comparison import comparing, refusal
from finetune.models.config import ModelSpec
from finetune.models.model import Model
from finetune.models.opening import open_model
from finetune.run.folder import RunFolder
from finetune.support.console import log
from finetune.support.errors import UserError
from finetune.support.run_metadata import read_metadata

_CACHE_TOLERANCE = 1e-4  # A loss through the cache must be closer than this to the stock model's.


def open_for_asking(name: str, adapter_base: str | None, overrides: dict[str, Any], cache_dir: str | None) -> Model:
    """Open a model, and check its weights. `overrides` may change its config, but not its sizes."""
    model = open_model(name, Recipe(cache_dir=cache_dir), base=adapter_base)
    path = Path(name).expanduser()
    if model.checkpoint and model.checkpoint.path != path:
        state = RunFolder(path).state() or "without its metadata"
        log.warning(f"The run in {path} is {state}, so its newest checkpoint is used.")
    if overrides:
        changed = open_model(name, Recipe(cache_dir=cache_dir, config_overrides=overrides), base=adapter_base)
        if shape_of(changed.spec).parameters != shape_of(model.spec).parameters:
            raise UserError(f"--config_overrides changes the sizes of {name}, so its weights would not fit.")
        if changed.spec.config().to_dict() != model.spec.config().to_dict():
            model = changed
    if model.checkpoint:
        model.checkpoint.verify()
    model.fetch_weights()  # A download must come before the ranks meet.
    return model


def describe_weights(model: Model) -> str:
    """Return a model's name, with the step that its run exported and any changes to its config."""
    step = read_metadata(model.run).get("exported_step") if model.run and not model.checkpoint else None
    name = model.name if step is None else f"{model.name}, step {step}"
    return f"{name}, with {json.dumps(model.overrides)}" if model.overrides else name


def check_prompts(model: Model, encoder: ChatEncoder, prompts: list[tuple[str, np.ndarray]], any_length: bool) -> None:
    """Check that a model can answer these prompts. `prompts` is a list of (file and line, token ids)."""
    if not model.spec.is_tested:
        check_cache(model.spec)
    context = model.spec.positions
    beyond = [place for place, ids in prompts if len(ids) > context]
    if beyond:
        finding = f"{len(beyond)} prompt(s), such as {beyond[0]}, run past the {context:,} positions of {model.name}."
        if not any_length:
            raise UserError(
                f"{finding} Its replies there would mean little. Extend its rope with --config_overrides, or add "
                "--allow_long_prompts to see how it does."
            )
        log.warning(f"{finding} They are read whole.")
    marker = model.spec.marker
    lacking = [place for place, ids in prompts if marker and marker_start(ids, marker) == len(ids)]
    if lacking:
        raise UserError(
            f"{len(lacking)} prompt(s), such as {lacking[0]}, lack the adapter's marker, so the base model would "
            f"answer them. It is {encoder.tokenizer.decode(marker)!r}. Use the template that it was trained with."
        )


def check_cache(spec: ModelSpec) -> None:
    """Check a family that has no tests: through the cache, a shrunken copy must get the stock model's losses."""
    errors = []
    with comparing(spec, training=False) as both, torch.no_grad():
        cache = PrefixCache(both.copy())
        for ids, _ in both.documents:
            for targets in (15, 1):  # The second call rewinds the cache and reads one token, as decoding does.
                mask = np.arange(len(ids)) >= len(ids) - targets
                errors.append(cache.losses(Example(ids, mask)) - both.losses(ids, mask).numpy())
    error = np.abs(np.concatenate(errors)).max()
    if not error < _CACHE_TOLERANCE:
        raise refusal(
            spec, f"read through a cache, a shrunken copy's losses are up to {error:.1e} off the stock model's"
        )
