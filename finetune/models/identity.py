"""What a model is, apart from its weights: the part that every checkpoint records, and that must match to load one."""

import json
from dataclasses import dataclass, field
from typing import Any

Stored = dict[str, Any]  # An identity as manifests hold it: one flat mapping, whose keys are also shown to the user.


def as_stored(value: Any) -> Any:
    """Return a value as it comes back from a JSON file, so that it can be compared with one that did."""
    return json.loads(json.dumps(value))


def with_prefix(prefix: str, values: dict[str, Any]) -> Stored:
    return {prefix + key: value for key, value in values.items()}


def under_prefix(prefix: str, stored: Stored) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in stored.items() if key.startswith(prefix)}


def differences(old: Stored, new: Stored) -> str:
    """Return a line for each value that differs, or nothing if none does."""
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    return "".join(f"  {key}: was {old.get(key)}, is now {new.get(key)}\n" for key in changed)


@dataclass(frozen=True)
class ModelIdentity:
    config: dict[str, Any]
    adapter: dict[str, Any] = field(default_factory=dict)  # PEFT's settings. Empty if all weights train.
    in_4bit: bool = False

    @staticmethod
    def from_stored(stored: Stored) -> "ModelIdentity":
        config = under_prefix("config ", stored)
        return ModelIdentity(config, under_prefix("adapter ", stored), stored.get("load_in_4bit", False))

    def to_stored(self) -> Stored:
        stored = with_prefix("config ", self.config) | with_prefix("adapter ", self.adapter)
        return stored | {"load_in_4bit": True} if self.in_4bit else stored

    def changes_to(self, new: "ModelIdentity") -> str:
        return differences(self.to_stored(), new.to_stored())
