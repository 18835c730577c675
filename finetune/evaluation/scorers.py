"""A function of the user's that gives each reply a number."""

import copy
import math
from typing import Any

from finetune.data.records.record import Record
from finetune.support.errors import UserError, first_line
from finetune.support.imports import imported


class Scorer:
    def __init__(self, name: str) -> None:
        self.name, self.function = name, imported(name, "scorer")

    def __call__(self, record: Record, reply: str) -> float:
        advice = "The replies are kept: correct it, and run the same command again."
        try:
            score: Any = self.function(copy.deepcopy(record.value), reply)
            if isinstance(score, str) or score is None or not math.isfinite(score := float(score)):
                raise ValueError(f"it gave {score!r}, and not a finite number")
        except Exception as error:  # whatever the user's code raises
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise UserError(f"{record.place}: {self.name}(record, reply) failed ({cause}). {advice}") from error
        return float(score)
