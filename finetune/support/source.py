"""A name for the code of a user's function or class, which changes when that code does."""

import ast
import inspect
import sys
from typing import Any

from finetune.support.files import digest


def _defined_names(statement: ast.stmt) -> list[str]:
    """Return what a statement of a module defines, if that is a function, a class or a constant that is spelt out."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant):
        is_number = isinstance(statement.value.value, int | float)  # A text may be a path, an address or a key.
        return [target.id for target in statement.targets if isinstance(target, ast.Name) and is_number]
    return []


def _without_docstrings(tree: ast.Module) -> ast.Module:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    return tree


def code_fingerprint(thing: Any) -> str | None:
    """Return a digest of a function's or a class's code, with all that it uses of its own module.

    Comments, docstrings and layout do not count. The result is None where there is no source, as at a Python prompt.
    """
    try:
        module = _without_docstrings(ast.parse(inspect.getsource(sys.modules[thing.__module__])))
        outermost = thing.__qualname__.partition(".")[0]
    except (OSError, TypeError, KeyError, AttributeError, SyntaxError):
        return None
    definitions = {name: statement for statement in module.body for name in _defined_names(statement)}
    # A definition inside a function or an `if` counts without the code around it.
    statements = [node for node in ast.walk(module) if isinstance(node, ast.stmt)]
    nested = [statement for statement in statements if thing.__name__ in _defined_names(statement)]
    if nested and (outermost != thing.__name__ or outermost not in definitions):
        definitions[thing.__name__] = nested[0]
    used: dict[str, str] = {}
    waiting = [thing.__name__]
    while waiting:
        name = waiting.pop()
        if name in definitions and name not in used:
            used[name] = ast.unparse(definitions[name])
            waiting += [node.id for node in ast.walk(definitions[name]) if isinstance(node, ast.Name)]
    return digest(used) if used else None
