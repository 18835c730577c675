"""A tool is a typed Python function with a docstring, which a model may call. Only the named functions ever run."""

import asyncio
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

from finetune.data.records.calls import Call
from finetune.data.records.template import Message
from finetune.support.errors import UserError, first_line
from finetune.support.imports import imported
from finetune.support.secrets import redact


def _schema(function: Any) -> dict[str, Any]:
    from transformers.utils.chat_template_utils import (
        DocstringParsingException,
        TypeHintParsingException,
        get_json_schema,
    )

    if not inspect.isroutine(function):
        raise UserError(f"A tool must be a Python function, and {function!r:.80} is not.")
    try:
        return dict(get_json_schema(function))
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise UserError(
            f"The tool {function.__name__} cannot be described to a model: {first_line(error)}\nGive each argument a "
            "type, and the function a docstring that explains each argument under `Args:`."
        ) from None


def error_result(name: str, problem: str) -> Message:
    """Return a tool's turn that tells the model what went wrong."""
    return {"role": "tool", "name": name, "content": f"Error: {redact(problem)}"}


class Tools:
    """Some functions, with the schemas that describe them to a model. An empty `Tools` is false."""

    def __init__(self, functions: Sequence[Callable[..., Any]] = ()) -> None:
        self.schemas = [_schema(function) for function in functions]
        self.functions = {function.__name__: function for function in functions}
        if len(self.functions) < len(functions):
            raise UserError("Two of the tools have the same name, so a call could mean either. Rename one.")

    @staticmethod
    def named(names: Sequence[str]) -> "Tools":
        """Import tools. Each name is `module:name`, of a function or of a list of functions."""
        found = [imported(name, "tool") for name in names]
        return Tools([each for item in found for each in (item if isinstance(item, list | tuple) else [item])])

    def __bool__(self) -> bool:
        return bool(self.functions)

    def shown_in(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return a template's variables with these tools among them."""
        return options | {"tools": self.schemas} if self else options

    def run(self, call: Call) -> Message:
        """Return the turn with a call's result, or with its error."""
        name, arguments = call
        if name not in self.functions:
            return error_result(name, f"there is no tool named {name}. The tools are {', '.join(self.functions)}.")
        try:
            result = self.functions[name](**arguments)
            if inspect.iscoroutine(result):
                result = asyncio.run(result)
            text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        except Exception as error:  # A model's arguments can make the user's code raise anything.
            return error_result(name, f"{type(error).__name__}: {error}")
        return {"role": "tool", "name": name, "content": text.encode(errors="backslashreplace").decode()}
