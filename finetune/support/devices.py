"""The device that a rank computes on, and copies to it."""

import os
import shlex
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.support import host
from finetune.support.errors import UserError

# The CUDA builds on PyTorch's own index, newest first, by the CUDA version that a driver must report for each.
_BUILDS = {(13, 0): "cu130", (12, 0): "cu126"}


def _cards_are_hidden() -> bool:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return False
    return visible.split(",")[0].strip() in ("", "-1", "NoDevFiles")  # Slurm sets NoDevFiles.


def _refuse_unusable_cards() -> None:
    """Stop where the host has NVIDIA cards that torch cannot use. On the CPU, the run would take months."""
    cards = host.gpus()
    if not cards["gpu"] or _cards_are_hidden():
        return
    offered = tuple(map(int, cards["cuda"].split(".")))
    build = next((name for needed, name in _BUILDS.items() if offered >= needed), None)
    release = torch.__version__.partition("+")[0]
    fix = "Update the driver to 525 or later"
    if build:
        index = f"https://download.pytorch.org/whl/{build}"
        install = [sys.executable, "-m", "pip", "install", f"torch=={release}+{build}", "--index-url", index]
        fix = f"Install a build for this driver:\n  {shlex.join(install)}"
    built_for = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
    raise UserError(
        f"This host has {cards['gpu_count']} x {cards['gpu']} with driver {cards['driver']} (up to CUDA "
        f"{cards['cuda']}), but torch {release}, built for {built_for}, cannot use them. {fix}\n"
        "To run on the CPU, export CUDA_VISIBLE_DEVICES='' or train with --trainer_args use_cpu=true."
    )


def pick_device(local_rank: int, local_ranks: int, under_torchrun: bool, use_cpu: bool = False) -> torch.device:
    """Choose this rank's GPU and make it current, or else the CPU."""
    if use_cpu:
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":  # Apple's GPUs have no collectives.
        _refuse_unusable_cards()
        return torch.device("cpu")
    count = torch.accelerator.device_count()
    sees_only_its_device = count == 1 and not under_torchrun  # That is the case under srun --gpus-per-task=1.
    if local_ranks > count and not sees_only_its_device:
        raise UserError(f"{local_ranks} ranks were started on a node with {count} GPU(s). Start one per GPU.")
    torch.accelerator.set_device_index(local_rank % count)
    return torch.device(accelerator.type, local_rank % count)


def device_name(device: torch.device) -> str:
    return "CPU" if device.type == "cpu" else str(torch.get_device_module(device).get_device_properties(device).name)


def generation(device: torch.device) -> int:
    """Return an NVIDIA GPU's major compute capability, such as 8 for Ampere and 9 for Hopper, or else 0."""
    if device.type == "cpu":
        return 0
    return getattr(torch.get_device_module(device).get_device_properties(device), "major", 0)


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy host values to a device without making the host wait."""
    tensor = torch.tensor(np.asarray(values), dtype=dtype)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
