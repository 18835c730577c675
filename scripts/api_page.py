"""Print docs/api.md, from the docstrings of the public classes. `make docs` writes it, and a test keeps it current."""

import ast
import dataclasses
import inspect
import re
import textwrap
from typing import Any

import finetune
from finetune.batching.microbatch import Document
from finetune.engine.decoder import Predictions
from finetune.engine.head import Head

# Each public name, with its public methods.
PUBLIC: dict[Any, str] = {
    finetune.load_recipe: "",
    finetune.Recipe: "",
    finetune.Trainer: "train evaluate save_model log",
    finetune.Learner: "forward forward_backward generate extend optim_step save_state load_state save_model",
    finetune.Objective: "step_loss loss prepare for_validation check_recipe begin",
    Document: "",
    Head: "cross_entropy log_probabilities sum_over",
    Predictions: "column",
    finetune.UserError: "",
}


def signature(name: str, thing: Any) -> str:
    """Return a function's signature as its source has it, so that the page is the same under every Python."""
    function = vars(thing).get("__init__") if inspect.isclass(thing) else thing
    if not function or dataclasses.is_dataclass(thing):
        return f"class {name}"
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(definition, ast.FunctionDef)
    arguments = re.sub(r"^self(, )?", "", ast.unparse(definition.args))
    has_result = definition.returns and not inspect.isclass(thing)
    return f"{name}({arguments})" + (f" -> {ast.unparse(definition.returns)}" if has_result else "")


def as_markdown(docstring: str) -> str:
    """Turn the sections of a docstring into lists and code."""
    prose, *sections = re.split(r"^(Args|Attributes|Returns|Raises|Example):\n", docstring, flags=re.MULTILINE)
    parts = [prose.strip()]
    for title, indented in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(indented).strip()
        if title == "Example":
            parts.append(f"```pycon\n{body}\n```")
        elif title == "Returns":
            parts.append(f"**Returns:** {body}")
        else:
            entries = re.sub(r"\n +", " ", body)
            parts.append(re.sub(r"^([*\w]+):", r"- `\1`:", entries, flags=re.MULTILINE))
    return "\n\n".join(parts)


def entry(level: str, name: str, thing: Any) -> str:
    docstring = inspect.cleandoc(thing.__doc__ or "")
    if "Example:" not in docstring:
        raise SystemExit(f"{name} is public, so its docstring needs an example.")
    return f"{level} {name}\n\n```text\n{signature(name, thing)}\n```\n\n{as_markdown(docstring)}"


def main() -> None:
    entries = [
        "# Python reference",
        "`make docs` generates this page from the docstrings. The guides are [From Python](python.md),\n"
        "[The Learner](learner.md) and [Objectives](objectives.md). An objective is handed a `Document`, a `Head` and\n"
        "`Predictions`; the other names are imported from `finetune`.",
    ]
    for thing, methods in PUBLIC.items():
        entries.append(entry("##", thing.__name__, thing))
        entries += [entry("###", f"{thing.__name__}.{name}", getattr(thing, name)) for name in methods.split()]
    print("\n\n".join(entries))


if __name__ == "__main__":
    main()
