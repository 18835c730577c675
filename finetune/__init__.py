"""Fine-tune open language models on very long examples.

The names in `__all__` are public, and so are the objects that an objective is handed; `docs/api.md` describes them all.
They load on first use, so importing the package is instant.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from finetune.config.files import load_recipe
    from finetune.config.recipe import Recipe
    from finetune.learner.learner import Learner
    from finetune.learner.objectives.base import Objective
    from finetune.run.trainer import Trainer
    from finetune.run.trl.trainers import DPOTrainer, SFTTrainer
    from finetune.support.errors import UserError

__version__ = "0.4.0"
__all__ = [
    "DPOTrainer",
    "Learner",
    "Objective",
    "Recipe",
    "SFTTrainer",
    "Trainer",
    "UserError",
    "__version__",
    "load_recipe",
]

_HOMES = {
    "Learner": "learner.learner",
    "Objective": "learner.objectives.base",
    "Recipe": "config.recipe",
    "DPOTrainer": "run.trl.trainers",
    "SFTTrainer": "run.trl.trainers",
    "Trainer": "run.trainer",
    "UserError": "support.errors",
    "load_recipe": "config.files",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'finetune' has no attribute {name!r}")
    return getattr(importlib.import_module(f"finetune.{_HOMES[name]}"), name)
