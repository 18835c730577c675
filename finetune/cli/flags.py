"""Readers turn a flag's text into a value. This module has them, and the flags that several commands share."""

import argparse
import contextlib
import json
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.cli.schema import flag, repeated, switch
from finetune.support.errors import UserError
from finetune.support.gpus import Gpu, find_gpu
from finetune.support.limits import TEXT_CHARACTERS

if TYPE_CHECKING:
    from finetune.data.records.fields import Fields, Sides


def number(kind: type, low: float, below: float = math.inf) -> Callable[[str], Any]:
    """Return a reader of an `int` or a `float` that is at least `low` and less than `below`."""

    def read(text: str) -> Any:
        with contextlib.suppress(ValueError):
            value = kind(text)
            if low <= value < below:
                return value
        expected = "a whole number" if kind is int else "a number"
        bounds = f"from {low:g}"
        if below < math.inf:
            bounds += f" and below {below:g}"
        raise argparse.ArgumentTypeError(f"'{text}' is not {expected} {bounds}")

    return read


count = number(int, 1)


def mebibytes(text: str) -> int:
    """Read a size such as 400G or 1.5TiB, and return it in MiB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])(?:I?B)?", text.upper())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError("write it as 400G")
    amount, unit = match.groups()
    return math.ceil(float(amount) * 1024 ** "MGT".index(unit))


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


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def iso_date(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not a date such as 2024-07-26") from None


def home_path(text: str) -> Path:
    return Path(text).expanduser()


def field_names(given: Iterable[str]) -> list[str]:
    """Read the names of records' fields. One word may hold several, with commas between them."""
    from finetune.data.records.fields import normal_name

    return list(dict.fromkeys(normal_name(name) for word in given for name in word.split(",") if name))


@dataclass(frozen=True, kw_only=True)
class RecordFlags:
    """How to read a user's records."""

    chat_template: Path | None = flag("a Jinja file to use in place of the model's template", read=Path, metavar="FILE")
    chat_template_kwargs: dict[str, Any] | None = flag(
        "variables for the template, as enable_thinking=false", read=mapping, metavar="KEY=VALUE"
    )
    template_date: date | None = flag("the date that a template sees", read=iso_date, metavar="YYYY-MM-DD")
    last_turn_only: bool = switch("only each conversation's last answer is a target")
    split: str | None = flag("the split of a folder or a dataset (default: a dataset's train split)")
    ignore: tuple[str, ...] = repeated("leave out a field or a part, such as one that was refused", metavar="NAME")
    special_tokens: str | None = flag(
        "what becomes of a turn token that a message spells (default: refuse)", choices=["refuse", "text", "token"]
    )
    delimiter: str | None = flag(
        "what separates a table's cells, such as ';' or ', ' (default: as in its header)", read=_delimiter
    )
    quoting: str | None = flag(
        "whether a table's quotes enclose cells, or are text (default: as it shows)", choices=["csv", "none"]
    )
    messages_field: str | None = flag("the field that holds the messages, if it has an unusual name", metavar="NAME")
    prompt_field: str | None = flag("the same for the prompt", metavar="NAME")
    completion_field: str | None = flag("the same for the completion", metavar="NAME")
    text_field: str | None = flag("the same for plain text", metavar="NAME")

    chosen_field: str | None = flag("the same for a pair's better answer", metavar="NAME")
    rejected_field: str | None = flag("the same for a pair's worse answer", metavar="NAME")
    answer_fields: tuple[str, ...] = flag(
        "in their place, two answers of which --winner_field names one", (), takes="several", metavar="NAME"
    )
    winner_field: str | None = flag("holds the better answer's field name, A, B, a number, or tie", metavar="NAME")
    winner_numbering: str | None = flag(
        "the numbers of the two answers there; signed is above 0 for the second", choices=["0,1", "1,2", "signed"]
    )

    def _sides(self) -> "Sides | None":
        from finetune.data.records.fields import Sides, normal_name

        answers = field_names(self.answer_fields)
        if self.winner_field or answers or self.winner_numbering:
            if len(answers) != 2 or not self.winner_field or self.chosen_field or self.rejected_field:
                raise UserError(
                    "Name a pair as --answer_fields FIRST SECOND --winner_field NAME, with no --chosen_field."
                )
            sides = Sides(answers[0], answers[1], normal_name(self.winner_field), self.winner_numbering)
        elif self.chosen_field or self.rejected_field:
            sides = Sides(normal_name(self.chosen_field or "chosen"), normal_name(self.rejected_field or "rejected"))
        else:
            return None
        if self.completion_field or self.text_field:
            raise UserError("A pair has two answers, so remove --completion_field and --text_field.")
        return sides

    def fields(self) -> "Fields":
        from finetune.data.records.fields import Fields

        names = self.messages_field, self.prompt_field, self.completion_field, self.text_field
        ignored = frozenset(field_names(self.ignore))
        fields = Fields(*names, ignored, self.delimiter, self.quoting, self.chat_template_kwargs or {})
        if sides := self._sides():  # Beside a pair, a chat is the prompt.
            return replace(fields, sides=sides, prompt=self.prompt_field or self.messages_field, messages=None)
        return fields

    def template_text(self) -> str | None:
        from finetune.support.text import read_text

        return read_text(self.chat_template, TEXT_CHARACTERS) if self.chat_template else None


DEFAULT_GPU = "A100-80GB"


@dataclass(frozen=True, kw_only=True)
class GpuFlags:
    """The GPU to plan for."""

    gpu: str | None = flag(f"the type of GPU to plan for (default: {DEFAULT_GPU})", in_site_file=True)
    gpu_memory: int | None = flag("the memory of a GPU that is not listed, as 48G", read=mebibytes, in_site_file=True)
    gpu_tflops: float | None = flag("its dense bf16 teraFLOPs", read=number(float, 0.001), in_site_file=True)

    def described_gpu(self, otherwise: str | None = None) -> Gpu:
        """Return the GPU that the flags name or describe. `otherwise` names a GPU in place of the default one."""
        name = "the GPU described" if self.gpu_memory and self.gpu_tflops else otherwise or DEFAULT_GPU
        return find_gpu(self.gpu or name, self.gpu_memory, self.gpu_tflops)


def check_new_file(path: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
    """Refuse an `--output` that is not a .jsonl file, is one of the inputs, or exists and may not be overwritten."""
    if path.suffix.lower() != ".jsonl" or path.is_dir():
        raise UserError(f"--output takes the name of a .jsonl file, and not {path}.")
    if any(each.expanduser().resolve() == path.resolve() for each in inputs):
        raise UserError(f"{path} is also the input. Give --output another name.")
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists. Give --output another name, or add --overwrite.")
