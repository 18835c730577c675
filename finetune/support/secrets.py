"""Credentials never reach a run folder."""

import os
import re
from collections.abc import Sequence
from typing import Any

HIDDEN = "<hidden>"
_NAME = r"(?:^|[-_])(?:token|secret|password|passwd|api[-_]?key|access[-_]?key|credentials?|signature|sig)$"
_WORDS = r"token|secret|password|(?:api|access|account|storage)[-_]?key"
_SHAPES = [
    # The user and password of a URL. A bare name elsewhere is part of the address, as in oci://bucket@namespace.
    (re.compile(r"(https?://)[^/\s]*@|(://)[^/\s@]*:[^/\s]*@"), r"\1\2"),
    (re.compile(r"(://[^\s?]*)\?[^\s\"']+"), r"\1"),  # its query, where signed URLs keep theirs
    (re.compile(r"\b(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_\w{20,}|github_pat_\w+|glpat-[\w-]+|AKIA[A-Z0-9]{16})"), HIDDEN),
]
# NAME=value, which is a guess. A tokenizer's own tokens, as in pad_token=eos, are no secret.
_OF_TOKENIZERS = "".join(
    f"(?<!{word}[-_])" for word in ("pad", "eos", "bos", "unk", "sep", "cls", "mask", "stop", "per")
)
_ASSIGNMENT = re.compile(rf"(?i)((?:{_OF_TOKENIZERS}(?:{_WORDS})\"?\s*[=:]|wandb login )\s*[\"']?)(?![$-])[^\s,&\"']+")


def _is_secret(name: str) -> bool:
    return bool(re.search(_NAME, name, re.IGNORECASE)) or name.upper().endswith("SECRET_KEY")


def redact(value: Any, is_path: bool = False) -> Any:
    """Return a copy of text, or of any JSON value, with no credentials in it.

    With `is_path`, a local path is never guessed to hold a secret, since the path could then not be used again.
    """
    if isinstance(value, dict):
        return {key: redact(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact(item, is_path) for item in value]
    if not isinstance(value, str):
        return value
    for name, secret in os.environ.items():
        if len(secret) >= 8 and secret in value and _is_secret(name):
            value = value.replace(secret, HIDDEN)
    for pattern, replacement in _SHAPES:
        value = pattern.sub(replacement, value)
    return value if is_path and "://" not in value else _ASSIGNMENT.sub(rf"\1{HIDDEN}", value)


def redact_arguments(arguments: Sequence[str]) -> list[str]:
    """Also hides the value after a flag such as `--hub_token`, which a user's own script may take."""
    return [
        HIDDEN if flag.startswith("--") and _is_secret(flag) else redact(argument)
        for flag, argument in zip(["", *arguments], arguments, strict=False)
    ]
