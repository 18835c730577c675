"""A model, whatever it was named by: its config, tokenizer, chat template, stop ids, weights and fingerprint.

`models/opening.py` makes one from a name. The model that trains, a reference, a teacher and the model under evaluation
are all of this type, so they cannot disagree on what a name means. The weights are found, fetched and checked only
when they are first needed, since a plan needs none.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.data.records.conversations import Conversation
from finetune.data.records.record import BadRecord
from finetune.data.records.tokens import ChatEncoder
from finetune.data.tokenizer import load_tokenizer, rules_fingerprint
from finetune.models.adapter import BASE, Adapter
from finetune.models.build import allocate, empty_model
from finetune.models.checkpoint.format import Checkpoint
from finetune.models.config import ModelSpec
from finetune.models.identity import ModelIdentity, as_stored
from finetune.models.rounding import Rounding, rounded
from finetune.models.shards import shard_of
from finetune.models.weight_files import WeightFiles
from finetune.models.weights import Weights
from finetune.support.errors import UserError
from finetune.support.files import check_version, digest, read_json
from finetune.support.hub import fetch

BASE_RECORD_VERSION = 2  # The version of an adapter's record of its base model.


@dataclass(frozen=True)
class BaseName:
    """The folder or the Hub name of a model's weight files."""

    name: str
    revision: str | None = None
    is_from_adapter: bool = False  # True if an adapter's settings gave the name, and not the user.

    def folder(self, weights: bool = False) -> Path:
        try:
            return fetch(self.name, self.revision, weights)
        except UserError as error:
            if not self.is_from_adapter:
                raise
            raise UserError(
                "The adapter needs its base model. Name it with --adapter_base; or, to train, as model_name_or_path "
                f"beside init_from_adapter. {error}"
            ) from error


def as_ids(value: int | list[int] | None) -> list[int]:
    """Read the `eos_token_id` of a config."""
    if value is None:
        return []
    return [value] if isinstance(value, int) else list(value)


def stop_strings_of(generation: dict[str, Any]) -> tuple[str, ...]:
    """Read the `stop_strings` of a generation config."""
    given = generation.get("stop_strings") or []
    return tuple(filter(None, [given] if isinstance(given, str) else map(str, given)))


def check_base(record: dict[str, Any], base: WeightFiles, adapter: str = "The adapter") -> None:
    """Refuse another base model than the one that an adapter of ours was trained on, by the adapter's record of it."""
    check_version(Path(BASE), record, BASE_RECORD_VERSION)
    if record.get("fingerprint") != base.fingerprint(sampled=record.get("format_version") == 1):
        name = f", which was {record['base_model_name_or_path']}" if "base_model_name_or_path" in record else ""
        raise UserError(
            f"{adapter} was trained on other weights than those in {base.folder}. Give its own base model{name}."
        )


def check_base_of(adapter: Path, base: WeightFiles) -> None:
    if (adapter / BASE).exists():
        check_base(read_json(adapter / BASE), base, f"The adapter in {adapter}")


@dataclass(frozen=True)
class Model:
    name: str  # For messages.
    spec: ModelSpec
    base: BaseName | None = None  # None where the checkpoint has every weight.
    checkpoint: Checkpoint | None = None
    export_rounding: Rounding | None = None  # If set, the checkpoint's weights are read as their export has them.
    run: Path | None = None  # The folder of the run that made it.
    tokenizer_folder: Path | None = None  # None if the model comes without a tokenizer.
    given_template: str | None = None  # A chat template that replaces the tokenizer's own.
    generation: dict[str, Any] = field(default_factory=dict)  # The content of generation_config.json.
    trained_stop_ids: tuple[int, ...] | None = None  # The ids that end answers in a run's data, if it was packed here.
    extended_length: int | None = None  # The context that it is made for, if that is no longer its base model's.
    overrides: dict[str, Any] = field(default_factory=dict)  # The changes that were made to its config.
    seed: int = 0  # It draws the matrices of a new adapter.
    cache_dir: str | None = None

    @property
    def context(self) -> float:
        """How many tokens the model is made for. It is infinite if the config does not say."""
        return max(self.spec.positions, self.extended_length or 0)

    # Text.

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, with the model's chat template. None if the model has no tokenizer."""
        if not self.tokenizer_folder:
            return None
        tokenizer = load_tokenizer(self.tokenizer_folder)
        template = tokenizer.chat_template
        default_template = template.get("default") if isinstance(template, dict) else template
        if self.given_template and self.given_template != default_template:
            tokenizer.chat_template = self.given_template  # It serves every chat, so any named templates go too.
        return tokenizer

    def needed_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise UserError(f"{self.name} holds no tokenizer. Name a model that has one, or set tokenizer_name.")
        return self.tokenizer

    @property
    def _declared_stop_ids(self) -> list[int]:
        configs = (self.generation, self.spec.values, self.spec.text)
        return [token for config in configs for token in as_ids(config.get("eos_token_id"))]

    @cached_property
    def stop_ids(self) -> list[int]:
        """The ids that end a reply: those that the model's configs declare, and those that end an answer in a chat."""
        of_answers = self._end_of_turn() if self.trained_stop_ids is None else self.trained_stop_ids
        return list(dict.fromkeys([*self._declared_stop_ids, *of_answers]))

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return stop_strings_of(self.generation)

    def _end_of_turn(self) -> Sequence[int]:
        if self.tokenizer is not None and self.tokenizer.chat_template:
            with contextlib.suppress(BadRecord, UserError):  # Whoever renders a chat reports a template that fails.
                messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
                return list(ChatEncoder(self.tokenizer).encode(Conversation(messages))[0].stop_ids)
        return []

    @property
    def served_generation(self) -> dict[str, Any]:
        """The generation settings with all of the stop ids, as an export has them."""
        settings = {key: value for key, value in self.generation.items() if key != "_from_model_config"}
        return settings | {"eos_token_id": self.stop_ids} if self.stop_ids else settings

    # Weights.

    @cached_property
    def weights(self) -> Weights:
        base = WeightFiles(self.base.folder(weights=True), self.cache_dir) if self.base else None
        weights = Weights(self.spec, base, self.checkpoint, self.seed)
        adapter = self.spec.adapter
        for folder in (self.checkpoint and self.checkpoint.assets, adapter and adapter.folder):
            if base and folder:
                check_base_of(Path(folder), base)
        return weights

    def fetch_weights(self) -> None:
        """Fetch and check the weights now. Otherwise that happens when they are first read."""
        _ = self.weights

    def at(self, checkpoint: Checkpoint) -> "Model":
        """Return this model with the unrounded weights of one of its checkpoints."""
        return replace(self, checkpoint=checkpoint, export_rounding=None)

    def read(self, name: str, parameter: Tensor) -> Tensor:
        """Return this rank's part of a parameter, on the host and in the parameter's type."""
        shard = shard_of(parameter)
        values = self.weights.read(name, parameter, shard)
        if self.export_rounding and self.weights.is_in_checkpoint(name):
            values = self.export_rounding.apply(name, values, shard)
        if name in self.weights.formats:  # Training dequantizes these to the nearest value.
            return values.to(parameter.dtype)
        return rounded(name, values, parameter.dtype, shard)

    def load(self, device: torch.device, dtype: torch.dtype) -> Any:
        """Return the whole stock model on one device, for decoding."""
        if self.checkpoint:
            self.checkpoint.verify()
        stock = empty_model(self.spec)
        for name, parameter in stock.named_parameters():
            if not Adapter.is_matrix(name):  # PEFT serves a LoRA in fp32. Buffers, such as rope's, stay in fp32 too.
                parameter.data = parameter.data.to(dtype)
        self.weights.load_buffers(stock)
        allocate(stock, device, device)
        for name, parameter in stock.named_parameters():
            parameter.detach().copy_(self.read(name, parameter))
        return stock.eval()

    # What it is.

    @property
    def identity(self) -> ModelIdentity:
        config = as_stored(self.spec.values)
        adapter = self.spec.adapter
        return ModelIdentity(config, as_stored(adapter.resolved), adapter.in_4bit) if adapter else ModelIdentity(config)

    @cached_property
    def fingerprint(self) -> str:
        """A name for all that the model is: every byte of its weights, its config, tokenizer, template and stop ids."""
        weights = [self.checkpoint and self.checkpoint.checksum, self.weights.files_fingerprint()]
        adapter = self.spec.adapter and [self.spec.adapter.settings, self.spec.adapter.in_4bit]
        text = None if self.tokenizer is None else [rules_fingerprint(self.tokenizer), self.tokenizer.chat_template]
        return digest([weights, self.spec.values, adapter, text, sorted(set(self._declared_stop_ids))])

    @property
    def base_folder(self) -> str | None:
        """Where the base model's files are, if the model has a base."""
        return str(self.weights.base.folder) if self.weights.base else None

    @property
    def folders(self) -> list[Path]:
        """The folders that the model's weights are read from."""
        adapter = self.spec.adapter
        folders = (self.base_folder, adapter and adapter.folder, self.checkpoint and self.checkpoint.path)
        return [Path(folder) for folder in folders if folder]
