"""A Translation gathers a recipe's settings, and a note on what became of each of the source's keys."""

import json
import textwrap
from dataclasses import dataclass, field
from typing import Any

from finetune.config.files import dump_recipe
from finetune.support.console import printable
from finetune.support.secrets import redact

CARRIED = "Carried over, with the same meaning"
CHANGED = "Changed: read these before you train"
NOT_NEEDED = "Not needed here"
_SHOWN_CHARACTERS = 60
_COLUMNS = 118


@dataclass
class Translation:
    trainer: str  # The name of the trainer that the source is for.
    source: dict[str, Any]
    settings: dict[str, Any] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=lambda: {CARRIED: [], CHANGED: [], NOT_NEEDED: []})

    def note(self, kind: str, key: str, sentence: str, **settings: Any) -> None:
        """Say what became of a key, and add any settings that stand for it."""
        self.settings |= settings
        subject = key
        if key in self.source:
            # As JSON, the user's value stays on one line of a comment.
            value = json.dumps(redact({key: self.source[key]})[key], default=str)
            subject += f": {value if len(value) <= _SHOWN_CHARACTERS else value[:_SHOWN_CHARACTERS] + '...'}"
        self.notes[kind].append(f"{subject}. {sentence}." if sentence else subject)

    def carry(self, key: str, **settings: Any) -> None:
        names = [name for name in settings if name != key]
        self.note(CARRIED, key, f"It is {' and '.join(names)} here" if names else "", **settings)

    def as_text(self) -> str:
        """Return the recipe file. Its comments have the notes, and what has changed comes first."""
        lines = [f"# `finetune convert` made this recipe from a config of {self.trainer}."]
        for kind in (CHANGED, CARRIED, NOT_NEEDED):
            if self.notes[kind]:
                lines += ["#", f"# {kind}"]
            for note in self.notes[kind]:
                one_line = printable(" ".join(note.split()))
                lines += textwrap.wrap(one_line, _COLUMNS, initial_indent="#   ", subsequent_indent="#       ")
        return "\n".join(lines) + "\n\n" + dump_recipe(redact(self.settings))
