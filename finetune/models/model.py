"""A model to use and not to train: a model's folder, an adapter's folder with its base model, or a checkpoint."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from finetune.data.tokenizer import has_tokenizer, load_tokenizer, rules_fingerprint
from finetune.models import adapter as adapters
from finetune.models.adapter import BASE
from finetune.models.checkpoint.format import ASSETS, Checkpoint
from finetune.models.checkpoint.storage import read_weight
from finetune.models.config import ModelSpec, read_spec
from finetune.models.export.assets import FORM, VERSION, generation_of, stop_ids
from finetune.models.shards import shard_of
from finetune.models.weight_files import SourceWeights
from finetune.models.weights import Source
from finetune.support.errors import UserError
from finetune.support.files import check_version, digest, read_json
from finetune.support.hub import fetch


@dataclass(frozen=True)
class SavedModel:
    files: Path  # its tokenizer
    generation: dict[str, Any]
    spec: ModelSpec
    source: Source | None  # None where the checkpoint has every weight
    checkpoint: Checkpoint | None

    @property
    def stored(self) -> SourceWeights | Path:
        return self.source.base if self.source else self.files

    def is_in_checkpoint(self, name: str) -> bool:
        return bool(self.checkpoint and f"weight/{name}" in self.checkpoint.manifest["tensors"])

    def read(self, name: str, parameter: Tensor) -> Tensor:
        if self.checkpoint and (self.is_in_checkpoint(name) or not self.source):
            return (shard := shard_of(parameter)).crop(read_weight(self.checkpoint, name, shard.rows))
        assert self.source
        return self.source.read(name, parameter)

    @property
    def stop_ids(self) -> set[int]:
        return set(stop_ids(self.spec, self.generation))

    def fingerprint(self) -> str:
        """What the model is: every byte of its weights, its config, its tokenizer, its template and its stop ids."""
        weights = self.checkpoint and self.checkpoint.manifest["checksum"], self.source and self.source.fingerprint()
        tokenizer = load_tokenizer(self.files) if has_tokenizer(self.files) else None
        words = None if tokenizer is None else (rules_fingerprint(tokenizer), tokenizer.chat_template)
        adapter = self.spec.adapter and [self.spec.adapter.settings, self.spec.adapter.in_4bit]
        return digest([weights, self.spec.values, adapter, words, sorted(self.stop_ids)])


def check_base(needs: dict[str, Any], base: SourceWeights, adapter: str = "The adapter") -> None:
    """Refuse another base model than the one that an adapter of ours was trained on. `needs` is its record of that."""
    check_version(Path(BASE), needs, VERSION)
    if needs.get("fingerprint") != base.fingerprint(sampled=needs.get("format_version") == 1):
        name = f", which was {needs['base_model_name_or_path']}" if "base_model_name_or_path" in needs else ""
        raise UserError(
            f"{adapter} was trained on other weights than those in {base.folder}. Give its own base model{name}."
        )


def check_base_of(adapter_folder: Path, base: SourceWeights) -> None:
    if (adapter_folder / BASE).exists():
        check_base(read_json(adapter_folder / BASE), base, f"The adapter in {adapter_folder}")


def base_folder(settings: dict[str, Any], given: str | None) -> Path:
    try:
        return fetch(
            given or str(settings.get("base_model_name_or_path")), None if given else settings.get("revision"), True
        )
    except UserError as error:
        raise UserError(f"The adapter needs its base model; name it with --adapter_base. {error}") from error


def open_saved(where: Path | Checkpoint, adapter_base: str | None = None, cache_dir: str | None = None) -> SavedModel:
    """As transformers would load the folder."""
    folder, checkpoint = (where, None) if isinstance(where, Path) else (where.path / ASSETS, where)
    has_weights = (folder / "config.json").exists()
    if not has_weights:
        folder = adapters.adapter_folder(folder) or folder
    if not (folder / adapters.CONFIG).exists():
        spec = read_spec(folder, training=False)
        source = None if checkpoint else Source.checked(folder, spec, cache_dir=cache_dir)
        return SavedModel(folder, generation_of(folder), spec, source, checkpoint)

    named = read_json(folder / adapters.CONFIG) | (read_json(folder / BASE) if (folder / BASE).exists() else {})
    base = folder if has_weights and not adapter_base else base_folder(named, adapter_base)
    if checkpoint:
        adapter = adapters.adapter_of(adapters.read_settings(folder, False), None, _stored_names(checkpoint))
        adapter = replace(adapter, in_4bit=adapters.was_in_4bit(folder))
    else:
        adapter = adapters.read_adapter(folder, training=False)
    config = folder / adapters.BASE_CONFIG if (folder / adapters.BASE_CONFIG).exists() else base
    spec = read_spec(config, training=False).with_adapter(adapter)
    source = Source.checked(base, spec, cache_dir=cache_dir)
    check_base_of(folder, source.base)
    generation = generation_of(folder) or generation_of(base)
    return SavedModel(folder if has_tokenizer(folder) else base, generation, spec, source, checkpoint)


def _stored_names(checkpoint: Checkpoint) -> list[str]:
    return [pieces[0][0] for pieces in read_json(checkpoint.path / ASSETS / FORM)["pieces"].values()]
