"""A LoRA adapter folded into its base model's weights, one tensor at a time."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from finetune.data.tokenizer import has_tokenizer, load_tokenizer, tokenizer_files
from finetune.models.adapter import Adapter
from finetune.models.build import empty_model
from finetune.models.export.assets import GENERATION, as_json, stored_files
from finetune.models.export.files import write_model
from finetune.models.export.tensors import StoredWeights, assets_of
from finetune.models.lora import lora_modules, update_of
from finetune.models.model import SavedModel
from finetune.models.rounding import Rounding
from finetune.support.errors import UserError


def export_merged(saved: SavedModel, folder: Path, rounding: Rounding, about: dict[str, Any]) -> None:
    if not (saved.spec.adapter and saved.source):
        raise UserError("This is a whole model already, with no adapter to merge. Leave out --merge.")
    if saved.spec.marker:
        raise UserError(
            "An activated adapter cannot be merged: the tokens before its marker need the base model's own weights. "
            "Leave out --merge, and serve it with PEFT or llama.cpp."
        )
    if saved.checkpoint:
        assets_of(saved.checkpoint)
    write_whole(saved, folder, rounding, about, with_adapter=True)


def write_whole(saved: SavedModel, folder: Path, rounding: Rounding, about: dict[str, Any], with_adapter: bool) -> None:
    """The base model as training saw it, so dequantized if it was held in 4 bits."""
    assert saved.source
    model, base = empty_model(saved.spec), saved.source.base
    rounding, parameters = replace(rounding, in_float32=frozenset(base.kept_in_float32)), dict(model.named_parameters())
    own = {
        Adapter.base_name(name): name for name in parameters if not Adapter.is_matrix(name) and not Adapter.owns(name)
    }
    replaced = {
        Adapter.base_name(name): name for name in parameters if Adapter.owns(name) and not Adapter.is_matrix(name)
    }
    adapted = {
        Adapter.base_name(f"{name}.{getattr(x, 'parameter_name', 'weight')}"): name
        for name, x in lora_modules(model).items()
    }
    if not with_adapter:
        replaced = adapted = {}
    head = next(f"{name}.weight" for name, module in model.named_modules() if module is model.get_output_embeddings())
    tied = head not in base.form and not {head, base.embedding} & set(replaced)  # training either parts them

    def read(name: str) -> torch.Tensor:
        return saved.read(name, parameters[name]).float()

    def merged(name: str) -> torch.Tensor:
        weight = (
            read(replaced[name]) if name in replaced else read(own[name]) if name in own else base.read(name).float()
        )
        if owner := adapted.get(name):
            factors = (read(matrix) for matrix in Adapter.matrix_names(owner))
            weight = weight + update_of(model.get_submodule(owner), *factors)
        return rounding.apply(name, weight.contiguous())

    assets = tokenizer_files(load_tokenizer(saved.files), None) if has_tokenizer(saved.files) else {}
    assets |= {GENERATION: as_json(saved.generation)} if saved.generation else {}
    assets |= stored_files(base) | {"config.json": as_json(saved.spec.tied(tied))}
    shapes = {name: base.shape(name) for name in (*base.form, *([] if tied else [head]))}
    write_model(folder, StoredWeights(shapes, assets, rounding, merged).tensors(), assets, about, {})
