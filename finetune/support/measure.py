"""What a reported figure means: its name, its direction, and what it may be compared with."""

from dataclasses import dataclass
from typing import Literal

Better = Literal["lower", "higher"]


@dataclass(frozen=True)
class Measure:
    name: str
    better: Better | None  # None if nobody has said which way is better. Runs are then not ranked by it unasked.
    is_share: bool = False  # True for a proportion, which is shown in per cent.
    depends_on_settings: bool = False  # True if the objective's settings change its meaning, as beta does a margin's.

    def is_improvement(self, change: float) -> bool:
        return change < 0 if self.better == "lower" else change > 0

    def sort_key(self, value: float) -> float:
        """Return a key by which the best value sorts first."""
        return value if self.better == "lower" else -value
