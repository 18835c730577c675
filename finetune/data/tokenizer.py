"""This module loads a tokenizer, fingerprints it, and saves it so that transformers 4 and 5 read it alike.

The tokens are those that `tokenizer.json` gives. transformers' classes for single families replace that file's
splitting rules with rules that they build themselves, so only the plain class is used, here and in an export.
"""

import contextlib
import functools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from finetune.support.errors import UserError, first_line
from finetune.support.files import digest, read_json
from finetune.support.limits import TEXT_CHARACTERS
from finetune.support.text import read_text

TEMPLATE = "chat_template.jinja"
_RULES = "tokenizer.json"
_CONFIG = "tokenizer_config.json"
_FOR_OTHER_TOOLS = ("tokenizer.model", "added_tokens.json")  # llama.cpp's converter reads these files.


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in (_RULES, "tokenizer.model", "vocab.json"))


def check_tokenizer(folder: Path) -> None:
    """Refuse a tokenizer that is missing or past a limit, before transformers loads and reads it with no limits."""
    if not has_tokenizer(folder):
        raise UserError(f"{folder} holds no tokenizer. Name a folder or Hub model that has a tokenizer.json.")
    for path in (*folder.glob(TEMPLATE), *folder.glob("additional_chat_templates/*.jinja")):
        read_text(path, TEXT_CHARACTERS)
    for name in (_CONFIG, "config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.json"):
        path = folder / name
        if not path.exists():
            continue
        template = read_json(path).get("chat_template")
        if len(str(template)) > TEXT_CHARACTERS:
            raise UserError(f"The chat template in {path} is past the limit of {TEXT_CHARACTERS:,} characters.")


@contextlib.contextmanager
def _loading(folder: Path) -> Iterator[Any]:
    """Yield the transformers module, with its warnings off. Any error in the block becomes a UserError."""
    import transformers

    verbosity = transformers.logging.get_verbosity()
    # transformers warns when a tokenizer is loaded with another class than the one that its config names.
    transformers.logging.set_verbosity_error()
    try:
        yield transformers
    except Exception as error:  # The tokenizers library raises a plain Exception.
        raise UserError(f"Cannot load the tokenizer in {folder}: {first_line(error)}. Download it again.") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def family_tokenizer(folder: Path) -> Any:
    """Load the tokenizer with its family's class, which knows the default special tokens and converts older files."""
    with _loading(folder) as transformers:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def load_tokenizer(folder: Path) -> Any:
    """Load the tokenizer with the plain class. The family's class supplies only what the folder's files lack."""
    check_tokenizer(folder)
    if not (folder / _RULES).exists():
        return family_tokenizer(folder)
    with _loading(folder) as transformers:
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    if tokenizer.eos_token is None:
        for role, token in family_tokenizer(folder).special_tokens_map.items():
            if isinstance(token, str) and tokenizer.backend_tokenizer.token_to_id(token) is not None:
                setattr(tokenizer, role, token)
    return tokenizer


def vocabulary_fingerprint(tokenizer: Any) -> str:
    """Return a digest of what each token id means."""
    return digest(tokenizer.get_vocab())


def _without_unset(value: Any) -> Any:
    """Drop the settings that are off, since each version of the library writes another selection of those."""
    if isinstance(value, list):
        return [_without_unset(item) for item in value]
    if not isinstance(value, dict):
        return value
    stated = {}
    for key, item in value.items():
        if item:
            stated[key] = item if key in ("vocab", "merges") else _without_unset(item)
    return stated


def rules_fingerprint(tokenizer: Any) -> str:
    """Return a digest of all the rules that turn text into ids."""
    return _rules_fingerprint(tokenizer.backend_tokenizer.to_str())


@functools.lru_cache(2)  # A run asks several times, and a large vocabulary takes a second each time.
def _rules_fingerprint(text: str) -> str:
    settings = json.loads(text)
    # Only decoding reads whether a token is special.
    settings["added_tokens"] = [token | {"special": None} for token in settings["added_tokens"]]
    rules = {key: settings[key] for key in ("normalizer", "pre_tokenizer", "model", "added_tokens")}
    return digest(_without_unset(rules))


def tokenizer_files(tokenizer: Any, max_length: int | None = None) -> dict[str, bytes]:
    """Return the tokenizer's files by name, as an export holds them.

    Args:
        max_length: The model's context length, if the run has changed it.
    """
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        saved = [path for path in Path(folder).rglob("*") if path.is_file()]
        files = {str(path.relative_to(folder)): path.read_bytes() for path in saved}
    source = Path(tokenizer.name_or_path)
    for name in _FOR_OTHER_TOOLS:
        if (source / name).is_file():
            files[name] = (source / name).read_bytes()

    # Version 5 of transformers drops keys that other tools read, such as add_bos_token.
    original_config = read_json(source / _CONFIG) if (source / _CONFIG).is_file() else {}
    config = original_config | json.loads(files[_CONFIG])
    # Version 4 knows neither version 5's class names nor its list of extra tokens. This class reads tokenizer.json.
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config["model_input_names"] = ["input_ids", "attention_mask"]
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    for key in ("backend", "is_local", "local_files_only", "chat_template", "auto_map", "name_or_path"):
        config.pop(key, None)
    if max_length:
        config["model_max_length"] = max_length
    files[_CONFIG] = json.dumps(config, indent=2).encode()
    return files


def describe_tokenizer(tokenizer: Any, name: str) -> dict[str, str]:
    """Return what a manifest of shards records about the tokenizer that packed them."""
    path = Path(name).expanduser()
    return {
        "name": str(path.resolve()) if path.exists() else name,
        "fingerprint": vocabulary_fingerprint(tokenizer),
        "rules": rules_fingerprint(tokenizer),
    }
