"""This module chooses the kernel that a run uses.

`auto` takes the first kernel in `KERNELS` that suits the model and passes its self-check. The order of preference is
fixed and never depends on a timing, so that a resumed run repeats the choice.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from finetune.engine.attention.isolated_check import Verdict, check_kernel
from finetune.engine.attention.kernels.base import BLACKWELL, HOPPER, DeclaredKernel, Kernel, KernelNeed
from finetune.engine.attention.kernels.cpu import CpuFlash
from finetune.engine.attention.kernels.cudnn import Cudnn
from finetune.engine.attention.kernels.delta import FlaDelta, TorchDelta
from finetune.engine.attention.kernels.efficient import Efficient
from finetune.engine.attention.kernels.flash import Flash2, Flash3, Flash4
from finetune.engine.attention.kernels.portable import Portable
from finetune.support import devices
from finetune.support.console import log
from finetune.support.errors import RunError, UserError

KERNELS: dict[str, type[Kernel]] = {
    kind.name: kind for kind in (Flash3, Flash4, Cudnn, Flash2, Efficient, CpuFlash, Portable)
}
DELTA_KERNELS = {kind.name: kind for kind in (FlaDelta, TorchDelta)}
_CUDNN_IS_FASTER = (HOPPER, BLACKWELL)


@dataclass(frozen=True)
class Choice:
    """A choice holds a kernel that has passed its self-check on every rank."""

    kernel: Any  # This is a `Kernel` or a `DeltaKernel`, as was asked for. It is None under a ring.
    error: float  # This is the largest relative error in the self-check.


def kernel_need(
    device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int, *features: str
) -> KernelNeed:
    """Return a `KernelNeed` that has the generation of `device` filled in."""
    return KernelNeed(device, dtype, heads, kv_heads, dim, frozenset(features), devices.generation(device))


def alone(verdict: Verdict) -> list[Verdict]:
    """Serve as the `gather` of a rank that chooses a kernel for itself."""
    return [verdict]


def _objection(kind: type[DeclaredKernel], need: KernelNeed, named: bool) -> str | None:
    """Return why a kernel should not be taken, if there is a reason. Speed is no reason if the user `named` it."""
    if kind.name == Cudnn.name and not named and need.generation not in _CUDNN_IS_FASTER:
        return "FlashAttention-2 is faster on this GPU"
    return kind.objection(need)


def likely_kernel(name: str, need: KernelNeed, kinds: Mapping[str, type[DeclaredKernel]] = KERNELS) -> str:
    """Return the name of the kernel that `choose_kernel` will take if no self-check fails, or "" if none suits.

    This serves planning, where the device is not at hand.
    """
    if name != "auto":
        return name
    for kind in kinds.values():
        if not _objection(kind, need, named=False):
            return kind.name
    return ""


def choose_kernel(
    name: str,
    need: KernelNeed,
    gather: Callable[[Verdict], list[Verdict]],
    kinds: Mapping[str, type[DeclaredKernel]] = KERNELS,
) -> Choice:
    """Return the named kernel, or the first that suits and passes its self-check on every rank.

    All ranks call this function together.

    Args:
        name: A key of `kinds`, or "auto".
        gather: Takes this rank's verdict, and returns the verdicts of all ranks.
        kinds: The kernels to choose among, in order of preference.
    """
    named = name != "auto"
    candidates = [kinds[name]] if named else list(kinds.values())
    failure = ""
    for kind in candidates:
        verdicts = gather(Verdict(problem=_objection(kind, need, named)))
        objections = [verdict.problem for verdict in verdicts if verdict.problem]
        if objections and named:
            raise UserError(f"attention_kernel {name} cannot be used: {objections[0]}. Set attention_kernel auto.")
        if objections:
            log.debug(f"Not using {kind.name}: {objections[0]}")
            continue
        verdicts = gather(check_kernel(kind, need))  # type: ignore[arg-type]
        problems = [f"on rank {rank}, {verdict.problem}" for rank, verdict in enumerate(verdicts) if verdict.problem]
        if not problems:
            return Choice(kind(), max(verdict.error for verdict in verdicts))
        failure = f"The attention self-check failed for the kernel {kind.name} in {need.dtype}: {problems[0]}."
        if not named:
            log.warning(f"{failure} It is passed over, so training may be slower.")
    advice = "Set attention_kernel auto, or try" if named else "Try"
    raise RunError(
        f"{failure or 'No attention kernel suits this model.'} Training has not started. "
        f"{advice} another build of torch, and report this with the output of `finetune doctor`."
    )
