"""A scorer is a function of the user's that gives each reply a number."""

import copy
import inspect
import math
from typing import Any

from finetune.data.records.record import Record
from finetune.support.errors import UserError, first_line
from finetune.support.imports import imported

_SHOWN = 300  # An error quotes this many characters of a reply.


def _finite_number(score: Any) -> float:
    if not isinstance(score, str) and score is not None:
        score = float(score)
        if math.isfinite(score):
            return score
    raise ValueError(f"it gave {score!r}, and not a finite number")


class Scorer:
    """This class imports the user's `function(record, reply)` by its name, and checks what the function returns.

    A function with a parameter named `turns` also gets all messages after the prompt, with any calls and results.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.function = imported(name, "scorer")
        if not callable(self.function):
            raise UserError(f"The scorer {name} must be a function(record, reply).")
        self._takes_turns = "turns" in inspect.signature(self.function).parameters

    def __call__(self, record: Record, reply: str, turns: list[dict[str, Any]] | None = None) -> float:
        more = {"turns": turns or [{"role": "assistant", "content": reply}]} if self._takes_turns else {}
        try:
            return _finite_number(self.function(copy.deepcopy(record.value), reply, **copy.deepcopy(more)))
        except Exception as error:  # The user's code may raise anything.
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise UserError(
                f"{record.place}: {self.name}(record, reply) failed ({cause}) on the reply {reply[:_SHOWN]!r}.\n"
                "The work so far is kept: correct the scorer, and run the same command again."
            ) from error
