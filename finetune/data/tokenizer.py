"""Tokenizers: loading one, naming it by content, and saving it so that transformers 4 and 5 read it alike.

The tokens are those of `tokenizer.json`. transformers' classes for single families build splitting rules of their own
in its place, so only the plain class is used, here and in an export.
"""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from finetune.support.errors import UserError, first_line
from finetune.support.files import digest, read_json
from finetune.support.limits import TEXT_CHARACTERS
from finetune.support.text import read_text

_RULES, _CONFIG, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_FOR_OTHER_TOOLS = ("tokenizer.model", "added_tokens.json")  # llama.cpp's converter reads these


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in (_RULES, "tokenizer.model", "vocab.json"))


def check_tokenizer(folder: Path) -> None:
    """Refuse what is missing or past a limit, before transformers is loaded and reads it with no limits."""
    if not has_tokenizer(folder):
        raise UserError(f"{folder} holds no tokenizer. Name a folder or Hub model that has a tokenizer.json.")
    for path in (*folder.glob(TEMPLATE), *folder.glob("additional_chat_templates/*.jinja")):
        read_text(path, TEXT_CHARACTERS)
    for name in (_CONFIG, "config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.json"):
        if (folder / name).exists() and len(str(read_json(folder / name).get("chat_template"))) > TEXT_CHARACTERS:
            raise UserError(
                f"The chat template in {folder / name} is past the limit of {TEXT_CHARACTERS:,} characters."
            )


@contextlib.contextmanager
def _loading(folder: Path) -> Iterator[Any]:
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it remarks on a class other than the one that the config names
    try:
        yield transformers
    except Exception as error:  # the tokenizers library raises plain Exception
        raise UserError(f"Cannot load the tokenizer in {folder}: {first_line(error)}. Download it again.") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def family_tokenizer(folder: Path) -> Any:
    """As the family's own class builds it. That knows the default special tokens, and converts older files."""
    with _loading(folder) as transformers:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def load_tokenizer(folder: Path) -> Any:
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
    """Of what each id means."""
    return digest(tokenizer.get_vocab())


def _stated(value: Any) -> Any:
    """Without the settings that are off, of which each version of the library writes another selection."""
    if isinstance(value, dict):
        return {key: item if key in ("vocab", "merges") else _stated(item) for key, item in value.items() if item}
    return list(map(_stated, value)) if isinstance(value, list) else value


def rules_fingerprint(tokenizer: Any) -> str:
    """Of all that turns text into ids."""
    whole = json.loads(tokenizer.backend_tokenizer.to_str())
    whole["added_tokens"] = [token | {"special": None} for token in whole["added_tokens"]]  # only decoding reads that
    return digest(_stated({key: whole[key] for key in ("normalizer", "pre_tokenizer", "model", "added_tokens")}))


def tokens_up_to(tokenizer: Any, highest: int) -> dict[str, int]:
    return {token: number for token, number in tokenizer.get_vocab().items() if number <= highest}


def tokenizer_files(tokenizer: Any, max_length: int | None = None) -> dict[str, bytes]:
    """Return the tokenizer as an export holds it. `max_length` is the model's context, if that has been changed."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
    source = Path(tokenizer.name_or_path)
    files |= {name: (source / name).read_bytes() for name in _FOR_OTHER_TOOLS if (source / name).is_file()}
    given = read_json(source / _CONFIG) if (source / _CONFIG).is_file() else {}
    config = given | json.loads(files[_CONFIG])  # version 5 drops keys that other tools read, such as add_bos_token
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
