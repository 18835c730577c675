"""What the commands' parsers have in common."""

import argparse
import json
import math
import re
from collections.abc import Callable
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from finetune.cli import COMMANDS
from finetune.support.errors import UserError, nearest

if TYPE_CHECKING:
    from finetune.config.recipe import Recipe
    from finetune.data.records.fields import Fields


class _Setting(argparse.Action):
    """Collects recipe keys in `arguments.settings`."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        from finetune.config.files import flag_value

        namespace.settings = namespace.settings | {self.dest: flag_value(self.dest, values)}


class Parser(argparse.ArgumentParser):
    """Flags are spelt with underscores, and dashes work too. A mistake is one message."""

    def __init__(self, command: str, more: str = "", usage: str | None = None) -> None:
        super().__init__(f"finetune {command}", usage, f"{COMMANDS[command]}. {more}", allow_abbrev=False)
        self.flags: list[str] = []
        self.takes_recipe = False

    def flag(self, name: str, help: str, **options: Any) -> None:
        self.flags.append(name)
        if options.get("default") not in (None, []):
            help += " (default: %(default)s)"
        if "choices" in options:
            options["type"] = str.lower
        self.add_argument(name, help=help, **options)

    def switch(self, name: str, help: str) -> None:
        self.flag(name, help, action="store_true")

    def add_recipe_flags(self, shown: bool = False) -> None:
        """Add `--recipe` and a flag for each of its keys. Only `train` shows them in its help."""
        from finetune.config.files import describe_settings

        self.takes_recipe = True
        self.flags.append("--recipe")
        self.add_argument("--recipe", help=argparse.SUPPRESS)
        self.set_defaults(settings={})
        for section, settings in describe_settings().items():
            group = self.add_argument_group(section if shown else None)
            for key, default, text in settings:
                text = (f"{text} (default: {default})" if default else text).replace("%", "%%")
                self.flags.append(f"--{key}")
                group.add_argument(
                    f"--{key}", nargs="*", action=_Setting, metavar="X", help=text if shown else argparse.SUPPRESS
                )

    def _respell(self, flag: str) -> str:
        name = "--" + flag[2:].replace("-", "_")
        if name in (*self.flags, "--help") or not self.takes_recipe:
            return name if name in self.flags else flag
        from finetune.config.files import known_key

        return f"--{known_key(flag[2:])}"  # an alias, or an error that gives advice

    def parse(self, argv: list[str]) -> argparse.Namespace:
        words: list[str] = []
        for word in argv:
            after_flag = bool(words) and words[-1] in self.flags
            single_dash = word.startswith("-") and not word.startswith("--") and word != "-h"
            # A value that argparse would take for a flag.
            if after_flag and (single_dash or words[-1] == "--directive"):
                words[-1] += f"={word}"
            elif word.startswith("--") and word != "--":
                flag, equals, value = word.partition("=")
                flag = self._respell(flag)
                # `--key=a b` gives both words to a setting that takes several.
                several = equals and value[:1] not in ("", "-") and self.takes_recipe and flag != "--directive"
                words += [flag, value] if several else [flag + equals + value]
            else:
                words.append(word)
        arguments, rest = self.parse_known_args(words)
        if rest:
            advice = " Write --recipe NAME, or --key value." if self.takes_recipe else nearest(rest[0], self.flags)
            raise UserError(f"Unexpected argument '{rest[0]}'.{advice} See `{self.prog} --help`.")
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


def mebibytes(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])(?:I?B)?", text.upper())) or not float(match[1]):
        raise argparse.ArgumentTypeError("write it as 400G")
    return math.ceil(float(match[1]) * 1024 ** "MGT".index(match[2]))


def add_gpu_flags(parser: Parser) -> None:
    parser.flag("--gpu_memory", "the memory of a GPU that is not listed, as 48G", type=mebibytes)
    parser.flag("--gpu_tflops", "its dense bf16 teraFLOPs", type=number(float, 0.001))


def _delimiter(text: str) -> str:
    text = text.replace("\\t", "\t")
    if not text or text[0] in '"\n\r ' or text[1:] not in ("", " "):
        raise argparse.ArgumentTypeError("give one character, and a space if one follows it")
    return text


def mapping(text: str) -> dict[str, Any]:
    from finetune.config.recipe import as_mapping

    try:
        return dict(as_mapping(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_record_flags(parser: Parser) -> None:
    """For the commands that read users' chat files."""
    parser.flag("--chat_template", "a Jinja file to use in place of the model's template", type=Path, metavar="FILE")
    parser.flag(
        "--chat_template_kwargs",
        "variables for the template, as enable_thinking=false",
        type=mapping,
        metavar="KEY=VALUE",
    )
    parser.flag("--template_date", "the date that a template sees", type=date.fromisoformat, metavar="YYYY-MM-DD")
    parser.switch("--last_turn_only", "only each conversation's last answer is a target")
    parser.flag("--split", "the split of a folder or a dataset (default: a dataset's train split)")
    parser.flag(
        "--ignore",
        "leave out a field or a part, such as one that was refused; may be repeated",
        action="append",
        default=[],
        metavar="NAME",
    )
    parser.flag(
        "--special_tokens",
        "what becomes of a turn token that a message spells (default: refuse)",
        choices=["refuse", "text", "token"],
    )
    parser.flag(
        "--delimiter",
        "what separates a table's cells, such as ';' or ', ' (default: as in its header)",
        type=_delimiter,
    )
    parser.flag(
        "--quoting",
        "whether a table's quotes enclose cells, or are text (default: as it shows)",
        choices=["csv", "none"],
    )
    for kind in ("messages", "prompt", "completion", "text"):
        parser.flag(f"--{kind}_field", f"the field that holds the {kind}, if it has an unusual name", metavar="NAME")


def new_file(path: Path, overwrite: bool, inputs: list[str]) -> Path:
    """For a command's `--output`."""
    path = path.expanduser()
    if path.suffix.lower() != ".jsonl" or path.is_dir():
        raise UserError(f"--output takes the name of a .jsonl file, and not {path}.")
    if any(Path(name).expanduser().resolve() == path.resolve() for name in inputs):
        raise UserError(f"{path} is also the input. Give --output another name.")
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists. Give --output another name, or add --overwrite.")
    return path


def recipe_of(arguments: argparse.Namespace) -> "Recipe":
    from finetune.config.files import load_recipe

    return load_recipe(arguments.recipe, **arguments.settings)


def record_fields(arguments: argparse.Namespace) -> "Fields":
    from finetune.data.records.fields import Fields, normal_name

    names = arguments.messages_field, arguments.prompt_field, arguments.completion_field, arguments.text_field
    ignored = frozenset(normal_name(name) for given in arguments.ignore for name in given.split(","))
    return Fields(*names, ignored, arguments.delimiter, arguments.quoting, arguments.chat_template_kwargs or {})


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
