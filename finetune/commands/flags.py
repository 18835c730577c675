"""What the commands' parsers have in common."""

import argparse
import json
import math
from collections.abc import Callable
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from finetune.cli import COMMANDS
from finetune.errors import UserError, nearest

if TYPE_CHECKING:
    from finetune.data.conversations import Fields


class Parser(argparse.ArgumentParser):
    """Flags are spelt with underscores, and dashes work too. A mistake is one message."""

    def __init__(self, command: str, more: str = "") -> None:
        super().__init__(f"finetune {command}", description=f"{COMMANDS[command]}. {more}", allow_abbrev=False)
        self.flags: list[str] = []

    def flag(self, name: str, help: str, **options: Any) -> None:
        self.flags.append(name)
        if options.get("default") not in (None, []):
            help += " (default: %(default)s)"
        self.add_argument(name, help=help, **options)

    def switch(self, name: str, help: str) -> None:
        self.flag(name, help, action="store_true")

    def parse_some(self, argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
        """Our own flags, and the rest, which belong to a recipe."""
        spelt = []
        for word in argv:
            name, equals, value = word.partition("=")
            ours = "--" + name[2:].replace("-", "_")
            spelt.append(ours + equals + value if name.startswith("--") and ours in self.flags else word)
        return self.parse_known_args(spelt)

    def parse(self, argv: list[str]) -> argparse.Namespace:
        arguments, rest = self.parse_some(argv)
        if rest:
            raise UserError(f"Unexpected argument '{rest[0]}'.{nearest(rest[0], self.flags)} See `{self.prog} --help`.")
        return arguments

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def number(kind: type, low: float, below: float = math.inf) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            if low <= (value := kind(text)) < below:
                return value
        except ValueError:
            pass
        bounds = f"from {low:g}" + (f" and below {below:g}" if below < math.inf else "")
        raise argparse.ArgumentTypeError(f"'{text}' is not {'a whole number' if kind is int else 'a number'} {bounds}")

    return read


count = number(int, 1)


def add_record_flags(parser: Parser) -> None:
    """For the commands that read users' chat files."""
    parser.flag("--chat_template", "a Jinja file to use in place of the model's template", type=Path, metavar="FILE")
    parser.flag("--template_date", "the date that a template sees", type=date.fromisoformat, metavar="YYYY-MM-DD")
    parser.switch("--last_turn_only", "only each conversation's last answer is a target")
    parser.flag("--split", "the split of a Hub or saved dataset", default="train")
    for kind in ("messages", "prompt", "completion", "text"):
        parser.flag(f"--{kind}_field", f"the field that holds the {kind}, if it has an unusual name", metavar="NAME")


def record_fields(arguments: argparse.Namespace) -> "Fields":
    from finetune.data.conversations import Fields

    return Fields(arguments.messages_field, arguments.prompt_field, arguments.completion_field, arguments.text_field)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
