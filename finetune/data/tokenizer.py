"""Tokenizers: loading one, naming it by content, and saving it so that transformers 4 and 5 read it alike."""

import json
import tempfile
from pathlib import Path
from typing import Any

from finetune.errors import UserError, first_line
from finetune.storage import digest


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def load_tokenizer(folder: Path) -> Any:
    if not has_tokenizer(folder):
        raise UserError(f"{folder} holds no tokenizer. Name a folder or Hub model that has a tokenizer.json.")
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise UserError(f"Cannot load the tokenizer in {folder}: {first_line(error)}. Download it again.") from error


def tokenizer_fingerprint(tokenizer: Any) -> str:
    """Of what each id means, which is what the model depends on and what no library version changes."""
    return digest(tokenizer.get_vocab())


def stored_vocabulary(folder: Path, highest: int) -> dict[str, int]:
    """The tokens up to an id. It is read from the file, since some families' classes add tokens of their own."""
    from tokenizers import Tokenizer

    tokenizer, path = load_tokenizer(folder), folder / "tokenizer.json"  # the first refuses a damaged file
    vocabulary = (Tokenizer.from_file(str(path)) if path.exists() else tokenizer).get_vocab()
    return {token: number for token, number in vocabulary.items() if number <= highest}


def tokenizer_files(tokenizer: Any, template: str | None) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
    config = json.loads(files["tokenizer_config.json"])
    # Version 4 knows neither version 5's class names nor its list of extra tokens. This class reads tokenizer.json.
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config["model_input_names"] = ["input_ids", "attention_mask"]
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    for key in ("backend", "is_local", "local_files_only", "chat_template", "auto_map"):
        config.pop(key, None)
    files["tokenizer_config.json"] = json.dumps(config, indent=2).encode()
    own = tokenizer.chat_template
    if template and template != (own.get("default") if isinstance(own, dict) else own):
        # The data was packed with another template, for every chat, so the model's named ones no longer apply.
        files = {name: data for name, data in files.items() if not name.endswith(".jinja")}
        files["chat_template.jinja"] = template.encode()
    return files
