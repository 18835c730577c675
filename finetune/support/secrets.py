"""Credentials are never shown or stored. `redact` hides them in any text or JSON value.

A secret is known in one of three ways: by the name of the setting or the variable that holds it, by its shape, or by
its place in an address. A value that a recipe holds under a secret's name is remembered, and is then hidden wherever
else it turns up, such as in a traceback.
"""

import os
import re
from collections.abc import Sequence
from typing import Any

HIDDEN = "<hidden>"
_SHORTEST = 8  # A shorter value might occur in any text by chance, so it is hidden only under its own name.
# These words end the name of a secret.
_SECRET_NAME = re.compile(
    r"(^|_)(token|secrets?|pass(word|wd|phrase)?|pwd|key|apikey|credentials?|signature|sig|auth|authorization|bearer"
    r"|cookie|dsn)(_?\d+)?$"
)
# A tokenizer's tokens are no secret, and nor is the key of a mapping.
_NOT_SECRETS = re.compile(
    r"(pad|eos|bos|unk|sep|cls|mask|stop|per|start|end|special|first|last|answer|think|image|yes|no|true|false)_token$"
    r"|(sort|cache|group|column|field|label|text|prompt|answer|reward|weight|score|metric|input|output|target)_key$"
    r"|(forward|backward|first|second|single|one)_pass$"
)
_KEY_SHAPES = (
    r"hf_[A-Za-z0-9]{20,}|gh[pousr]_\w{20,}|github_pat_\w+|glpat-[\w-]+|AKIA[A-Z0-9]{16}|sk-[\w-]{20,}|AIza[\w-]{35}"
    r"|xox[abprs]-[\w-]{10,}|gsk_\w{20,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+|Bearer [\w.~+/=-]{8,}"
)
_SHAPES = [
    # This is the user and the password of a URL. Elsewhere a bare name is part of the address, as in oci://a@b.
    (re.compile(r"(https?://)[^/\s]*@|(://)[^/\s@]*:[^/\s]*@"), r"\1\2"),
    (re.compile(r"(://[^\s?]*)\?[^\s\"']+"), r"\1"),  # Signed URLs keep their credential in the query.
    (re.compile(rf"\b(?:{_KEY_SHAPES})"), HIDDEN),
]
# In free text, NAME=value is taken for a secret if the name is one of these, and is not a tokenizer's token.
_WORDS = r"token|secret|password|(?:api|access|account|storage)[-_]?key"
_OF_TOKENIZERS = "".join(
    f"(?<!{word}[-_])" for word in ("pad", "eos", "bos", "unk", "sep", "cls", "mask", "stop", "per")
)
_ASSIGNMENT = re.compile(rf"(?i)((?:{_OF_TOKENIZERS}(?:{_WORDS})\"?\s*[=:]|wandb login )\s*[\"']?)(?![$-])[^\s,&\"']+")
# A long run of letters in both cases and of digits, with no other sign of meaning, is a key whatever it is called.
_RANDOM = re.compile(r"(?=.*\d)(?=.*[a-z])(?=.*[A-Z])[A-Za-z0-9]{24,}|[0-9a-f]{32}")

_remembered: set[str] = set()


def _names_a_secret(name: object) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", str(name)).lower()
    return bool(_SECRET_NAME.search(words)) and not _NOT_SECRETS.search(words)


def _is_secret(name: object, value: Any) -> bool:
    """Return whether a mapping's entry is a secret. A plain word under a vague name, such as `key`, is not."""
    if isinstance(value, bool) or not isinstance(value, str | int | list | dict) or not _names_a_secret(name):
        return False
    is_vague = bool(re.search(r"(?i)(^|[ '])(key|token|sig|pass)$", str(name)))
    is_a_word = len(str(value)) < _SHORTEST or bool(re.fullmatch(r"[a-z_]+|<.*>", str(value)))
    return bool(value) and not (is_vague and is_a_word)


def remember_secret(value: str) -> None:
    """From now on, hide this value wherever it occurs."""
    if len(value) >= _SHORTEST and value != HIDDEN:
        _remembered.add(value)


def remember_secrets_in(value: Any, is_secret: bool = False) -> None:
    """Remember the secrets within a JSON value that a user has given, such as an objective's arguments."""
    if isinstance(value, dict):
        for name, item in value.items():
            remember_secrets_in(item, is_secret or _is_secret(name, item))
    elif isinstance(value, list):
        for item in value:
            remember_secrets_in(item, is_secret)
    elif is_secret or _RANDOM.fullmatch(str(value)):
        remember_secret(str(value))


def redact(value: Any, is_path: bool = False) -> Any:
    """Return a copy of text, or of any JSON value, with no credentials in it.

    With `is_path`, a local path is never guessed to hold a secret, since the path could then not be used again.
    """
    if isinstance(value, dict):
        return {name: HIDDEN if _is_secret(name, item) else redact(item) for name, item in value.items()}
    if isinstance(value, list):
        return [redact(item, is_path) for item in value]
    if not isinstance(value, str):
        return value
    of_environment = [secret for name, secret in os.environ.items() if secret in value and _is_secret(name, secret)]
    for secret in sorted({*of_environment, *_remembered}, key=len, reverse=True):
        if len(secret) >= _SHORTEST and not secret.startswith("/"):  # A variable such as PWD holds a path.
            value = value.replace(secret, HIDDEN)
    for pattern, replacement in _SHAPES:
        value = pattern.sub(replacement, value)
    return value if is_path and "://" not in value else _ASSIGNMENT.sub(rf"\1{HIDDEN}", value)


def _without_named_secrets(argument: str) -> str:
    """Hide the secrets in a flag's mapping, which is written as `a=b,c=d` or as JSON."""

    def hidden(entry: re.Match[str]) -> str:
        return entry[1] + entry[2] + HIDDEN if _is_secret(entry[1], entry[3]) else entry[0]

    return re.sub(r"([\w-]+)(=|\"\s*:\s*\"?)([^,\"={}]+)(?![^,\"={}]*=\w)", hidden, argument)


def redact_arguments(arguments: Sequence[str]) -> list[str]:
    """Redact a command line. This also hides the value after a flag such as `--hub_token`, which a script may take."""
    return [
        HIDDEN if flag.startswith("--") and _names_a_secret(flag) else redact(_without_named_secrets(argument))
        for flag, argument in zip(["", *arguments], arguments, strict=False)
    ]
