"""A script holds its model, tokenizer and adapter as objects, and a run reads folders. This module writes those.

They go under `start/` in the run's folder, each named by its content, so that the same script finds them to resume.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from transformers import AutoConfig, AutoModelForCausalLM, set_seed

from finetune.models.adapter import CONFIG, adapter_folder
from finetune.models.weight_files import WeightFiles
from finetune.support.errors import UserError
from finetune.support.folders import StagedFolder
from finetune.support.hub import fetch
from finetune.support.store import KeyedStore

_NOT_THE_MODEL = ("dtype", "torch_dtype", "_name_or_path", "use_cache", "pad_token_id", "transformers_version")


def load_as_trl(name: str | Path, **loading: Any) -> Any:
    """Load a model as the class that its config names. An adapter of a multimodal model fits no other class."""
    architectures = AutoConfig.from_pretrained(name, revision=loading.get("revision")).architectures or [""]
    kind: Any = getattr(transformers, architectures[0], AutoModelForCausalLM)
    return kind.from_pretrained(name, **loading)


@contextlib.contextmanager
def _without_towers(model: Any) -> Iterator[None]:
    """Within the block, a multimodal model has only its text model. Text gives a LoRA on the others no gradient."""
    parts = dict(model.base_model.named_children())
    towers = parts.keys() - {"language_model"} if "language_model" in parts else set()
    for name in towers:
        setattr(model.base_model, name, None)
    try:
        yield
    finally:
        for name in towers:
            setattr(model.base_model, name, parts[name])


def _settings_of(config: Any) -> dict[str, Any]:
    return {key: value for key, value in config.to_dict().items() if key not in _NOT_THE_MODEL}


def _is_as_named(model: Any) -> bool:
    """Return whether a loaded model still has the config and the weights that its name gives."""
    try:
        files = WeightFiles(fetch(model.name_or_path, weights=True)) if model.name_or_path else None
    except UserError:
        return False
    if not files or _settings_of(model.config) != _settings_of(AutoConfig.from_pretrained(files.folder)):
        return False
    for name, parameter in model.named_parameters():
        if name not in files.files or not torch.equal(files.stored(name).float(), parameter.detach().float().cpu()):
            return False
    return True


def _content_hash(model: Any) -> str:
    hasher = xxhash.xxh3_128(model.config.to_json_string().encode())
    for tensor in model.state_dict().values():
        hasher.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return hasher.hexdigest()


class StartFiles:
    def __init__(self, folder: Path) -> None:
        self.store = KeyedStore(folder, "Choose an output_dir")

    def _written_once(self, key: object, write: Callable[[Path], object], mark: str) -> Path:
        """One rank writes the folder, while the others wait. The file `mark` says that it is whole."""
        folder = self.store.path(key)
        with self.store.locked(key):
            if not (folder / mark).exists():
                with StagedFolder(folder, set, [mark]) as staging:
                    write(staging)
        return folder

    def model(self, model: Any) -> str:
        """Return a name for a model. A loaded one is saved only if the script has changed it."""
        if isinstance(model, str):
            return model
        if _is_as_named(model):
            return str(model.name_or_path)
        return str(self._written_once(_content_hash(model), model.save_pretrained, "config.json"))

    def tokenizer(self, tokenizer: Any) -> Path:
        key = [tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map]
        return self._written_once(key, tokenizer.save_pretrained, "tokenizer.json")

    def adapter(self, model: Any, name: str, peft_config: Any, loading: dict[str, Any], seed: int) -> Path:
        """Have PEFT make the adapter, so that it has PEFT's own modules and starting values."""
        from peft import get_peft_model

        if adapter_folder(fetch(name, loading["revision"])):
            raise UserError(f"{name} is an adapter already. To go on training it, remove peft_config.")

        def write(folder: Path) -> None:
            set_seed(seed)  # TRL does so too, so the adapter starts with the same values.
            base = load_as_trl(name, **loading) if isinstance(model, str) else model
            with _without_towers(base):
                adapted = get_peft_model(base, copy.deepcopy(peft_config))
                adapted.save_pretrained(folder)
                adapted.unload()

        settings = peft_config.to_dict()
        key = [
            name,
            seed,
            {key: repr(sorted(each) if isinstance(each, set) else each) for key, each in settings.items()},
        ]
        return self._written_once(key, write, CONFIG)
