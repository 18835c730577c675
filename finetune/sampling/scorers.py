"""A scorer is a function of the user's that gives each reply a number."""

import copy
import math
from typing import Any

from finetune.data.records.record import Record
from finetune.support.errors import UserError, first_line
from finetune.support.imports import imported


def _finite_number(score: Any) -> float:
    if not isinstance(score, str) and score is not None:
        score = float(score)
        if math.isfinite(score):
            return score
    raise ValueError(f"it gave {score!r}, and not a finite number")


class Scorer:
    """This class imports the user's `function(record, reply)` by its name, and checks what the function returns."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.function = imported(name, "scorer")

    def __call__(self, record: Record, reply: str) -> float:
        try:
            return _finite_number(self.function(copy.deepcopy(record.value), reply))
        except Exception as error:  # The user's code may raise anything.
            cause = f"{type(error).__name__}: {first_line(error)}"
            advice = "The replies are kept: correct it, and run the same command again."
            raise UserError(f"{record.place}: {self.name}(record, reply) failed ({cause}). {advice}") from error
