"""Read recipes from YAML files and from flags. A flag outranks the file, and the file outranks the defaults.

The YAML here is stricter than PyYAML's, which would read `1e-6` as text and `12:00:00` as a number. A key that we do
not know is refused, with advice on what to set in its place.
"""

import os
import re
import typing
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from finetune.config.foreign.table import trainer_of
from finetune.config.mistakes import describe_problems, no_such_setting
from finetune.config.recipe import Recipe
from finetune.config.spellings import KEYS, DataKeys, Spellings, keys_for, translated
from finetune.config.values import choices_of, section_of
from finetune.support import limits
from finetune.support.console import command
from finetune.support.errors import UserError
from finetune.support.text import read_text

_PACKAGE = Path(__file__).parent.parent
# The shipped recipes lie inside an installed package, and beside the package in a checkout.
SHIPPED = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"
# A recipe says where its run starts, and on what. An override that names another start replaces these keys of the file.
_REPLACED_STARTS = {
    "branch_from_checkpoint": ("init_from_checkpoint", "init_optimizer_state", "resume_from_checkpoint"),
    "init_from_checkpoint": ("branch_from_checkpoint",),
    "model_name_or_path": ("model",),
    "data": ("tokenized_mds_train",),
}
_TEXT_OR_BOOL_KEYS = ("fsdp", "resume_from_checkpoint")  # These take text, but also a yes or a no.
_SEE_HELP = "See `finetune train --help_all`."
_NEVER_WRAP = 2**30  # No line of a recipe reaches this width.


def _takes_text(kind: Any) -> bool:
    """Return whether a setting's type is `str`, or a list or a union that contains `str`."""
    if typing.get_origin(kind) is dict:
        return False
    return kind is str or any(map(_takes_text, typing.get_args(kind)))


# The values of these keys stay as they were typed. `recipe` is a key of sweep files.
_TEXT_KEYS = {key for key, field in KEYS.items() if _takes_text(field.annotation)}
_TEXT_KEYS = {*_TEXT_KEYS, "recipe"} - set(_TEXT_OR_BOOL_KEYS)


def _as_typed(node: yaml.Node) -> yaml.Node:
    """Return a node in which all that YAML took for a number or a boolean is text again."""
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [_as_typed(item) for item in node.value])
    _, _, kind = node.tag.rpartition(":")
    if kind in ("int", "float", "bool"):
        return yaml.ScalarNode("tag:yaml.org,2002:str", node.value)
    return node


class _WithoutAliases(yaml.composer.Composer):
    """Refuses YAML aliases. A few aliases can stand for a billion values, and a flat file has no need of them."""

    def compose_node(self: Any, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            alias = self.peek_event()
            problem = f"it has the alias *{alias.anchor}, and aliases are not read, so spell the value out"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=alias.start_mark)
        return super().compose_node(parent, index)


class _TextLoader(_WithoutAliases, yaml.BaseLoader):
    """Reads YAML so that every value stays as it was typed."""


class _Loader(_WithoutAliases, yaml.SafeLoader):
    """Reads YAML so that `1e-6` is a number, `12:00:00`, `010` and dates are text, and a key may not come twice.

    A setting that takes text keeps it as typed, so that a run named `1.10` does not become `1.1`.
    """

    def construct_whole_number(self, node: yaml.ScalarNode) -> int:
        if len(node.value) > limits.DIGITS:
            problem = f"it has a number of more than {limits.DIGITS:,} digits, which is the limit"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return self.construct_yaml_int(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for number, (key, value) in enumerate(node.value):
            if str(key.value).replace("-", "_") in _TEXT_KEYS:
                node.value[number] = key, _as_typed(value)
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# PyYAML's rules for numbers and dates are dropped, and plain decimal numbers are added back.
_INTEGER = re.compile(r"^[-+]?(0|[1-9][0-9_]*)$")
_FLOAT = re.compile(r"^[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)$")
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith(("int", "float", "timestamp"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_whole_number)
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", _INTEGER, list("-+0123456789"))
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _FLOAT, list("-+.0123456789"))


def find_file(name: str | os.PathLike[str], shipped: Path = SHIPPED) -> Path:
    """Return the user's file of this name, or else, for a bare name, the file in the folder `shipped`."""
    path = Path(name).expanduser()
    bare = [shipped / path.name, shipped / f"{path.name}.yaml"] if len(path.parts) == 1 else []
    for candidate in (path, *bare):
        if candidate.exists() and not candidate.is_dir():
            return candidate
    names = ", ".join(sorted(file.name for file in shipped.glob("*.yaml")))
    raise UserError(f"There is no file '{name}'. Give a path, or one of the shipped names: {names}.")


def read_yaml(path: Path, all_text: bool = False) -> dict[str, Any]:
    """Read a file of `key: value` lines. With `all_text`, every value stays as it was typed."""
    try:
        text = read_text(path, limits.RECIPE_CHARACTERS)
        values = yaml.load(text, _TextLoader if all_text else _Loader)
        limits.check_depth(values)
    except (RecursionError, limits.PastLimit):
        raise UserError(f"{path}: {limits.TOO_DEEP}. Write one `key: value` per line.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise UserError(f"{where}: {getattr(error, 'problem', error)}. Write one `key: value` per line.") from error
    if not isinstance(values, dict | None):
        raise UserError(f"{path} should hold `key: value` lines, with a space after each colon.")
    return {str(key): value for key, value in (values or {}).items()}


def known_key(key: str) -> str:
    """Return a setting's name with underscores for hyphens, or refuse a key that names no setting."""
    name = key.replace("-", "_")
    if name not in KEYS:
        raise UserError(f"{no_such_setting(key, KEYS)} {_SEE_HELP}")
    return name


def _with_underscores(values: dict[str, Any]) -> dict[str, Any]:
    return {key.replace("-", "_"): value for key, value in values.items()}


def _where_to_look(path: Path | None, stored: dict[str, Any]) -> str:
    """Return the last sentence of an error about unknown keys."""
    trainer = trainer_of(stored)
    if not trainer:
        return _SEE_HELP
    again = command("convert", path, "--output", "converted.yaml")
    return f"The file looks like a config of {trainer}. Translate it into a recipe with: {again}"


def _checked(values: dict[str, Any], ending: str) -> Recipe:
    """Build a recipe, or refuse it with all of its mistakes in one message."""
    problems = [no_such_setting(key, KEYS) for key in values if key not in KEYS]
    has_unknown_keys = bool(problems)
    for schema in (Recipe, DataKeys, Spellings):
        try:
            schema(**keys_for(schema, values))
        except ValidationError as error:
            problems += describe_problems(error)
    if not problems:
        try:
            return translated(values)
        except ValidationError as error:
            problems = describe_problems(error)
    if len(problems) == 1:
        raise UserError(f"{problems[0]} {ending}" if has_unknown_keys else problems[0])
    listed = "".join(f"  {problem}\n" for problem in problems)
    raise UserError(f"The settings have {len(problems)} mistakes:\n{listed}{ending}")


def load_recipe(recipe: str | os.PathLike[str] | None = None, /, **overrides: Any) -> Recipe:
    """Read a recipe, and apply `overrides` on top. Either alone is enough.

    Args:
        recipe: The path of a YAML file, or the name of a shipped recipe.
        **overrides: Settings that outrank the file's. Their keys are the flags of `finetune train`.

    Returns:
        The checked settings, with defaults for all that neither the file nor `overrides` sets.

    Raises:
        UserError: The file cannot be read, a key is unknown, a value is bad, or two settings conflict.

    Example:
        >>> recipe = load_recipe("bookclaim", learning_rate=2e-6)
        >>> recipe.learning_rate, recipe.global_batch_size
        (2e-06, 2)
    """
    path = find_file(recipe) if recipe else None
    stored = _with_underscores(read_yaml(path)) if path else {}
    given = _with_underscores(overrides)
    for start, replaced_keys in _REPLACED_STARTS.items():
        if given.get(start):
            for key in replaced_keys:
                stored.pop(key, None)
    merged = stored | given
    values = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in merged.items()}
    return _checked(values, _where_to_look(path, stored))


def flag_value(key: str, given: list[str]) -> Any:
    """Return a setting's value, given the words that followed its flag."""
    kind = KEYS[key].annotation
    kinds = (kind, *typing.get_args(kind))
    if not given:
        if bool in kinds or key in _TEXT_OR_BOOL_KEYS:
            return True
        raise UserError(f"--{key} needs a value.")
    if typing.get_origin(kind) is list:
        return [word for word in given if word]
    if len(given) > 1 and key != "fsdp":
        raise UserError(f"--{key} takes one value, but got {len(given)}: {' '.join(given)}. Quote a value with spaces.")
    is_optional = type(None) in kinds
    if is_optional and given[0].lower() in ("null", "none"):
        return None
    return " ".join(given)


def dump_recipe(values: dict[str, Any]) -> str:
    """Return settings as the text of a recipe file, in their given order."""
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=_NEVER_WRAP)


def describe_settings() -> dict[str, list[tuple[str, str, str]]]:
    """Return each section's settings as (key, default, description), for `--help` and the settings page."""
    sections: dict[str, list[tuple[str, str, str]]] = {}
    for key, field in KEYS.items():
        choices = choices_of(field.annotation)
        text = f"{field.description} One of: {', '.join(choices)}." if choices else str(field.description)
        default = "" if field.default in (None, "", [], {}) else str(field.default).lower()
        sections.setdefault(section_of(field), []).append((key, default, text))
    return sections
