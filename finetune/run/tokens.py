"""What a run's data asks of the model's vocabulary: new tokens, turn markers that it has never seen, one template."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from finetune.config.recipe import Recipe
from finetune.data.shards.mixture import Dataset
from finetune.data.tokenizer import has_tokenizer, load_tokenizer
from finetune.models.build import empty_model
from finetune.models.config import ModelSpec, source_folder
from finetune.models.weight_files import SourceWeights
from finetune.support.errors import UserError
from finetune.support.limits import TEXT_CHARACTERS
from finetune.support.text import read_text

_SAMPLE = 256


def with_tables_trained(spec: ModelSpec) -> ModelSpec:
    """An adapter that also trains the embedding and the head, whole."""
    if not spec.adapter or spec.adapter.folder or spec.marker:
        return spec
    model = empty_model(replace(spec, adapter=None))
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    names = {name.rpartition(".")[2] for name, module in model.named_modules() if module in tables}
    settings = spec.adapter.settings
    whole = sorted(names.union(settings.get("modules_to_save", ())))
    return replace(spec, adapter=replace(spec.adapter, settings=settings | {"modules_to_save": whole}))


def with_new_tokens(recipe: Recipe, spec: ModelSpec, highest: int) -> ModelSpec:
    """With room for the tokenizer's added tokens, if the model lacks the highest id that is used."""
    if highest < spec.config().vocab_size or not has_tokenizer(folder := source_folder(recipe, recipe.tokenizer_name)):
        return spec
    if highest >= (size := len(load_tokenizer(folder))):
        return spec  # the data is another tokenizer's, which `check_vocabulary` reports
    if spec.adapter and (spec.adapter.folder or spec.marker):
        raise UserError(
            "The data has tokens that the model lacks, and this adapter cannot train their embeddings. "
            "Start a new, plain LoRA with lora_r, or pack the data without the added tokens."
        )
    return with_tables_trained(spec.with_vocabulary(size))


def untrained_markers(
    spec: ModelSpec, datasets: list[Dataset], tokenizer_folder: Path, weights: SourceWeights
) -> list[str]:
    """The special tokens in the data that never occurred in pretraining.

    Their embeddings are near zero, or are the same as another special token's, or still have the size that they were
    drawn with, which the ordinary tokens have left.
    """
    added, (vocabulary, width) = load_tokenizer(tokenizer_folder).added_tokens_decoder, weights.stored_table
    padding = getattr(spec.config(), "pad_token_id", None)  # its row of the embedding gets no gradient
    special = [token for token in sorted(added) if token < vocabulary and token != padding]
    rows = [(d.shards, row) for d in datasets for row in {0, len(d.shards) // 2, len(d.shards) - 1}]
    used = np.intersect1d(special, np.concatenate([shards[row].ids for shards, row in rows])).tolist()
    if not used:
        return []

    def read(tokens: list[int]) -> torch.Tensor:
        return torch.cat([weights.read(weights.embedding, slice(token, token + 1)).float() for token in tokens])

    def is_as_drawn(norms: torch.Tensor) -> torch.Tensor:
        drawn = (getattr(spec.config(), "initializer_range", None) or 0.02) * math.sqrt(width)
        return (norms / drawn - 1).abs() < 4 / math.sqrt(2 * width)  # four deviations of a normal vector's length

    others = [*{*special[:_SAMPLE], *used, vocabulary - 1}]  # the last row is often padding that no token uses
    ordinary, markers = read(np.linspace(0, vocabulary - 1, _SAMPLE).astype(int).tolist()).norm(dim=1), read(used)
    distances = torch.cdist(markers, read(others), compute_mode="donot_use_mm_for_euclid_dist")
    untrained = ((distances < 0.05 * ordinary.median()).sum(1) > 1) | (markers.norm(dim=1) < 0.05 * ordinary.median())
    if is_as_drawn(ordinary).float().mean() < 0.1:
        untrained |= is_as_drawn(markers.norm(dim=1))
    return [added[token].content for token, bad in zip(used, untrained, strict=True) if bad]


def packed_templates(datasets: list[Dataset]) -> dict[str, str]:
    """Each chat template that packed some of the data -> the first dataset that it packed."""
    found: dict[str, str] = {}
    for dataset in datasets:
        for template in filter(None, (manifest["chat_template"] for manifest in dataset.shards.manifests())):
            found.setdefault(template["text"], dataset.shards.location)
    return found


def chosen_template(recipe: Recipe, datasets: list[Dataset]) -> str | None:
    """The one that the recipe's `chat_template` names, or else the data's."""
    if not recipe.chat_template:
        return next(iter(packed_templates(datasets)), None)
    place = Path(recipe.chat_template).expanduser()
    if place.is_file():
        return read_text(place, TEXT_CHARACTERS)
    named = [
        d for d in datasets if d.shards.location == recipe.chat_template or d.shards.folder.resolve() == place.resolve()
    ]
    if not (templates := packed_templates(named)):
        raise UserError(
            f"chat_template is {place}, which is neither a Jinja file nor one of the run's datasets of chats."
        )
    return next(iter(templates))


def check_templates(recipe: Recipe, datasets: list[Dataset]) -> None:
    if (
        chosen_template(recipe, datasets)
        and len(templates := packed_templates(datasets)) > 1
        and not recipe.chat_template
    ):
        first, second, *_ = templates.values()
        raise UserError(
            f"{first} and {second} were packed with different chat templates, and a model is served with one. "
            f"Pack them alike, or say which is served: --chat_template {first}"
        )
