"""A command's flags are the fields of a dataclass. This module makes the parser and `--help` from those fields.

    @dataclass(frozen=True, kw_only=True)
    class Options:
        shards: str = argument("a folder of shards")
        row: int = flag("the row to show", 0, read=number(int, 0))
        json: bool = switch("print JSON")

It uses only the standard library, so that `--help` is instant and `finetune doctor` runs in a broken environment.
"""

import argparse
import copy
import dataclasses
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar

from finetune.cli import COMMANDS
from finetune.support.errors import UserError, nearest

if TYPE_CHECKING:
    from finetune.config.recipe import Recipe

from typing import Generic

Schema = TypeVar("Schema")
REQUIRED: Any = dataclasses.MISSING


@dataclass(frozen=True)
class Flag:
    help: str
    read: Callable[[str], Any] = str  # It turns a word into a value, or raises argparse's ArgumentTypeError.
    choices: Sequence[str] | None = None
    metavar: str | None = None
    takes: Literal["one", "none", "several", "one each time"] = "one"
    is_positional: bool = False
    in_site_file: bool = False


def flag(help: str, default: Any = None, **details: Any) -> Any:
    """Declare a flag. The `details` are the fields of `Flag`."""
    return field(default=default, metadata={"flag": Flag(help, **details)})


def switch(help: str) -> Any:
    return flag(help, False, takes="none")


def repeated(help: str, **details: Any) -> Any:
    return flag(f"{help}; may be repeated", (), takes="one each time", **details)


def argument(help: str, **details: Any) -> Any:
    return flag(help, REQUIRED, is_positional=True, **details)


@dataclass(frozen=True, kw_only=True)
class RecipeFlags:
    """A schema that inherits from this also takes `--recipe`, and a flag for each key of a recipe."""

    recipe: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    def load_recipe(self) -> "Recipe":
        from finetune.config.files import load_recipe

        return load_recipe(self.recipe, **self.settings)


def flags_of(schema: type) -> dict[str, tuple[Flag, Any]]:
    """Return each flag of a schema, with its default. A command's own come before those that it inherits."""
    declared = {each.name: each for each in dataclasses.fields(schema) if "flag" in each.metadata}
    names = [name for kind in schema.__mro__ for name in vars(kind).get("__annotations__", {}) if name in declared]
    return {name: (declared[name].metadata["flag"], declared[name].default) for name in names}


def read_value(declared: Flag, word: str) -> Any:
    if not declared.choices:
        return declared.read(word)
    if word.lower() not in declared.choices:
        raise argparse.ArgumentTypeError(f"invalid choice: '{word}' (choose from {', '.join(declared.choices)})")
    return word.lower()


class Parser(argparse.ArgumentParser, Generic[Schema]):
    """Flags are spelt with underscores, and dashes work too. A mistake is one message."""

    def __init__(
        self, command: str, schema: type[Schema], more: str = "", usage: str | None = None, show_recipe: bool = False
    ) -> None:
        self.schema = schema
        self.flags = flags_of(schema)
        description = f"{COMMANDS[command]}. {more}"
        super().__init__(f"finetune {command}", usage or self._usage(), description, allow_abbrev=False)
        # argparse takes a word that this matches for a value, and not for a flag. So a regex may begin with a dash.
        self._negative_number_matcher = re.compile("-[^-]")
        for name, (declared, default) in self.flags.items():
            self._add(name, declared, default)
        if issubclass(schema, RecipeFlags):
            self._add_recipe_flags(show_recipe)

    def parse(self, argv: list[str], defaults: dict[str, Any] | None = None) -> Schema:
        """`defaults` replace those of the schema. A repeated flag adds to its default."""
        namespace, rest = self.parse_known_args(argv, argparse.Namespace(**copy.deepcopy(defaults or {})))
        if rest:
            raise self._unexpected(rest[0])
        given = {name: tuple(value) if isinstance(value, list) else value for name, value in vars(namespace).items()}
        missing = [
            f"--{name}" for name, (_, default) in self.flags.items() if default is REQUIRED and name not in given
        ]
        if missing:
            self.error(f"the following arguments are required: {', '.join(missing)}")
        return self.schema(**given)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def _usage(self) -> str:
        words = ["%(prog)s"]
        for name, (declared, default) in self.flags.items():
            value = (declared.metavar or name.upper()) + (" ..." if declared.takes == "several" else "")
            if default is REQUIRED:
                words.append(value if declared.is_positional else f"--{name} {value}")
        return " ".join([*words, "[flags]"])

    def _add(self, name: str, declared: Flag, default: Any) -> None:
        help = declared.help
        if declared.takes != "none" and default not in (REQUIRED, None, "", ()):
            help += f" (default: {' '.join(map(str, default)) if isinstance(default, tuple) else default})"
        options: dict[str, Any] = {"action": "store_true"}
        if declared.takes != "none":
            choices = declared.choices and "{" + ",".join(declared.choices) + "}"
            options = {"type": partial(read_value, declared), "metavar": declared.metavar or choices or name.upper()}
        if declared.takes == "several":
            options["nargs"] = "+"
        elif declared.takes == "one each time":
            options["action"] = "append"
        if declared.is_positional:
            self.add_argument(name, help=help.replace("%", "%%"), **options)
        else:
            _add_spellings(self, name, help, **options)

    def _add_recipe_flags(self, shown: bool) -> None:
        from finetune.config.files import describe_settings

        _add_spellings(self, "recipe", None)
        for section, settings in describe_settings().items():
            group = self.add_argument_group(section if shown else None)
            for key, default, text in settings:
                help = f"{text} (default: {default})" if default else text
                _add_spellings(group, key, help if shown else None, nargs="*", action=_Setting, metavar="X")

    def _unexpected(self, word: str) -> UserError:
        if not issubclass(self.schema, RecipeFlags):
            advice = nearest(word, [f"--{name}" for name in self.flags])
        else:
            from finetune.config.files import known_key

            if word.startswith("--"):
                known_key(word[2:].partition("=")[0])  # It refuses the key, with advice.
            advice = " Write --recipe NAME, or --key value."
        return UserError(f"Unexpected argument '{word}'.{advice} See `{self.prog} --help`.")


def _add_spellings(parser: Any, name: str, help: str | None, **options: Any) -> None:
    """Add a flag, and a hidden twin with dashes. A flag that is not given stays out of the result."""
    options |= {"dest": name, "default": argparse.SUPPRESS}
    parser.add_argument(f"--{name}", help=help.replace("%", "%%") if help else argparse.SUPPRESS, **options)
    if "_" in name:
        parser.add_argument(f"--{name.replace('_', '-')}", help=argparse.SUPPRESS, **options)


class _Setting(argparse.Action):
    """Collects the keys of a recipe in `settings`."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        from finetune.config.files import flag_value

        namespace.settings = getattr(namespace, "settings", {}) | {self.dest: flag_value(self.dest, values)}
