"""A model to use and not to train: a model's folder, an adapter's folder with its base model, or a checkpoint."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from finetune.checkpoint.assets import BASE, VERSION
from finetune.checkpoint.export import read_weight, weight_shapes
from finetune.checkpoint.format import ASSETS, Checkpoint
from finetune.data.tokenizer import has_tokenizer
from finetune.errors import UserError
from finetune.hub import fetch
from finetune.model import adapters
from finetune.model.config import ModelSpec, read_spec
from finetune.model.source import Source
from finetune.storage import check_version, read_json


@dataclass(frozen=True)
class SavedModel:
    files: Path  # its tokenizer and generation settings
    spec: ModelSpec
    source: Source | None  # None where the checkpoint has every weight
    checkpoint: Checkpoint | None

    def is_in_checkpoint(self, name: str) -> bool:
        return bool(self.checkpoint and f"weight/{name}" in self.checkpoint.manifest["tensors"])

    def read(self, name: str, parameter: Tensor) -> Tensor:
        if self.checkpoint and (self.is_in_checkpoint(name) or not self.source):
            return read_weight(self.checkpoint, name)
        assert self.source
        return self.source.read(name, parameter)

    def fingerprint(self) -> list[Any]:
        own = self.checkpoint.manifest["checksum"] if self.checkpoint else self.source and self.source.fingerprint()
        return [own, self.spec.values, *([self.spec.adapter.settings] if self.spec.adapter else [])]


def check_base(adapter_folder: Path, source: Source) -> None:
    """Refuse another base model than the one that an adapter of ours was trained on."""
    if (adapter_folder / BASE).exists():
        check_version(adapter_folder / BASE, needs := read_json(adapter_folder / BASE), VERSION)
        if needs.get("fingerprint") != source.base.fingerprint():
            name = read_json(adapter_folder / adapters.CONFIG).get("base_model_name_or_path")
            raise UserError(
                f"The adapter in {adapter_folder} was trained on other weights than those in {source.base.folder}. "
                f"Give its own base model, which was {name}."
            )


def _base_folder(folder: Path, given: str | None) -> Path:
    stored = read_json(folder / adapters.CONFIG)
    try:
        return fetch(
            given or str(stored.get("base_model_name_or_path")), None if given else stored.get("revision"), True
        )
    except UserError as error:
        raise UserError(
            f"The adapter in {folder} needs its base model; name it with --adapter_base. {error}"
        ) from error


def open_saved(where: Path | Checkpoint, adapter_base: str | None = None) -> SavedModel:
    folder, checkpoint = (where, None) if isinstance(where, Path) else (where.path / ASSETS, where)
    if not (folder / adapters.CONFIG).exists():
        spec = read_spec(folder, training=False)
        return SavedModel(folder, spec, None if checkpoint else Source.checked(folder, spec), checkpoint)
    base = _base_folder(folder, adapter_base)
    if checkpoint:
        adapter = adapters.Adapter(
            adapters.read_settings(folder, False), None, adapters.adapted(weight_shapes(checkpoint))
        )
    else:
        adapter = adapters.read_adapter(folder, training=False)
    config = folder / adapters.BASE_CONFIG if (folder / adapters.BASE_CONFIG).exists() else base
    spec = replace(read_spec(config, training=False), adapter=adapter)
    check_base(folder, source := Source.checked(base, spec))
    return SavedModel(folder if has_tokenizer(folder) else base, spec, source, checkpoint)
