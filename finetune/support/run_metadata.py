"""Reading a run's `metadata.json`. Opening a model needs it too, since a run's name stands for its model."""

import os
from pathlib import Path
from typing import Any

from finetune.support.errors import UserError
from finetune.support.files import check_version, read_json

RUN_FORMAT = "long-finetune/run"
RUN_FORMAT_VERSION = 1
METADATA = "metadata.json"
_ESSENTIAL = {"state", "heartbeatAt", "startedAt", "identity", "host", "pid", "wandb"}


def read_metadata(run: Path) -> dict[str, Any]:
    """Return an empty mapping if the file is missing, damaged or not ours."""
    path = run / METADATA
    if not os.path.exists(path):
        return {}
    try:
        stored = read_json(path)
    except UserError as error:
        cause = error.__cause__
        if isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError):  # This may be a passing fault.
            raise
        return {}
    if stored.get("format") != RUN_FORMAT:
        return {}
    check_version(path, stored, RUN_FORMAT_VERSION)
    return stored if stored.keys() >= _ESSENTIAL else {}


def holds_run(folder: Path) -> bool:
    """Whether a run has begun in this folder, even if its metadata has since been lost."""
    has_traces = (folder / "logs" / "rank-0.log").exists() and (folder / "recipe.yaml").exists()
    has_saved = any(folder.glob("checkpoint-*/random-00000.json"))
    return bool(read_metadata(folder)) or has_traces or has_saved
