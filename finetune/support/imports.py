"""Code that the user names as `module:name`, in a recipe or a flag. A checkpoint or data never names any."""

import importlib
import os
import sys
from typing import Any

from finetune.support.errors import UserError, first_line


def imported(name: str, what: str) -> Any:
    """Import the object that `name` gives as `module:name`. `what` says in messages what kind of object is wanted."""
    module, _, attribute = name.partition(":")
    if not (module and attribute) or module.endswith(".py"):
        raise UserError(f"Name the {what} as module:name, with no .py, and not as '{name}'.")
    if os.getcwd() not in sys.path:  # The working folder is searched too, as under `python -m`.
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise UserError(
            f"Cannot import the {what} {name}: {first_line(error)}. Its module must lie in the working folder, "
            "or on PYTHONPATH."
        ) from error
