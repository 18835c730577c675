"""This module makes a command's parser and its `--help` from a dataclass of flags, as `config/flags.py` declares it."""

import argparse
import copy
import re
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from finetune.cli import COMMANDS
from finetune.config.data_flags import DATA_OPTIONS
from finetune.config.flags import REQUIRED, Flag, flags_of, read_value
from finetune.support.errors import UserError, nearest

if TYPE_CHECKING:
    from finetune.config.recipe import Recipe

from typing import Generic

Schema = TypeVar("Schema")


@dataclass(frozen=True, kw_only=True)
class RecipeFlags:
    """A schema that inherits from this also takes `--recipe`, and a flag for each key of a recipe."""

    recipe: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    def load_recipe(self) -> "Recipe":
        from finetune.config.files import load_recipe

        return load_recipe(self.recipe, **self.settings)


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
                if key in self.flags:  # The command has a flag of its own by that name.
                    continue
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

        settings = getattr(namespace, "settings", {})
        value = flag_value(self.dest, values)
        if self.dest in DATA_OPTIONS and DATA_OPTIONS[self.dest].takes == "one each time":
            value = [*settings.get(self.dest, ()), *value]
        namespace.settings = settings | {self.dest: value}
