"""An identity is a flat mapping of all that decides a run's steps. Here is the model's part, and how two differ."""

import json
from typing import Any

from finetune.models.config import ModelSpec

SCRIPT = "script "  # begins the keys for what a Python script decides. They are known only once `train` is called


def describe_model(spec: ModelSpec) -> dict[str, Any]:
    described = {f"config {key}": value for key, value in spec.values.items()}
    if spec.adapter:
        described |= {f"adapter {key}": value for key, value in spec.adapter.resolved.items()}
        described |= {"load_in_4bit": True} if spec.adapter.in_4bit else {}
    return dict(json.loads(json.dumps(described)))


def config_in(identity: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix("config "): value for key, value in identity.items() if key.startswith("config ")}


def changes(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> str:
    """A line for each key with that prefix whose value differs. A script's keys count only if they are asked for."""
    keys = [key for key in old | new if key.startswith(prefix) and key.startswith(SCRIPT) == (prefix == SCRIPT)]
    return "".join(
        f"  {key}: was {old.get(key)}, is now {new.get(key)}\n" for key in keys if old.get(key) != new.get(key)
    )
