"""This module has the flags and the checks that several commands share."""

import argparse
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.config.flags import flag, number
from finetune.support.errors import UserError
from finetune.support.gpus import Gpu, find_gpu


def mebibytes(text: str) -> int:
    """Read a size such as 400G or 1.5TiB, and return it in MiB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])(?:I?B)?", text.upper())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError("write it as 400G")
    amount, unit = match.groups()
    return math.ceil(float(amount) * 1024 ** "MGT".index(unit))


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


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
    """Refuse an `--output` that is one of the inputs, or exists and may not be overwritten."""
    if any(each.expanduser().resolve() == path.resolve() for each in inputs):
        raise UserError(f"{path} is also the input. Give --output another name.")
    if path.is_dir() or (path.exists() and not overwrite):
        raise UserError(f"{path} exists. Give --output another name, or add --overwrite.")


def check_new_jsonl(path: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
    if path.suffix.lower() != ".jsonl" or path.is_dir():
        raise UserError(f"--output takes the name of a .jsonl file, and not {path}.")
    check_new_file(path, overwrite, inputs)
