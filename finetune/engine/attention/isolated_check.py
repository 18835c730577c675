"""This module runs a kernel's self-check where a failure can do no harm.

After one bad CUDA call, a process can make no good one. So a GPU kernel is checked in a child process, which runs this
module as a script and prints its verdict as a line of JSON.
"""

import dataclasses
import functools
import json
import os
import pkgutil
import subprocess
import sys
from dataclasses import dataclass

import torch

from finetune.engine.attention.kernels.base import DETERMINISTIC, DeclaredKernel, Kernel, KernelNeed
from finetune.engine.attention.selfcheck import TOLERANCE, delta_error, kernel_error
from finetune.support.console import log
from finetune.support.errors import first_line

TIMEOUT_SECONDS = 600  # Importing torch from a busy shared disk can take minutes.
_DEVICE_BUSY = 75  # The child exits with this status if it cannot open the device.
_MOST_QUOTED = 300  # A verdict quotes at most this many characters of the child's error.


@dataclass(frozen=True)
class Verdict:
    """A verdict says whether a kernel may be used on one rank."""

    error: float = 0.0  # This is the largest relative error of a self-check that passed.
    problem: str | None = None  # This says why the kernel may not be used. None means that it may.


def _check_here(kind: type[DeclaredKernel], need: KernelNeed) -> Verdict:
    """Run the self-check in this process."""
    try:
        measure_error = kernel_error if issubclass(kind, Kernel) else delta_error
        error = measure_error(kind.for_self_check(), need)
    except Exception as failure:  # An import or an operator may raise anything.
        return Verdict(problem=f"it raised {type(failure).__name__}: {first_line(failure)}")
    allowed = TOLERANCE[need.dtype]
    if not error <= allowed:  # Written in this way, the comparison also refuses a NaN.
        return Verdict(problem=f"it differs from its definition by {error:.1e}, and {allowed:.0e} is allowed")
    return Verdict(error)


def _need_to_json(need: KernelNeed) -> str:
    plain_fields = {
        "device": str(need.device),
        "dtype": str(need.dtype).removeprefix("torch."),
        "features": list(need.features),
    }
    return json.dumps(vars(need) | plain_fields)


def _need_from_json(text: str) -> KernelNeed:
    fields = json.loads(text)
    fields["device"] = torch.device(fields["device"])
    fields["dtype"] = getattr(torch, fields["dtype"])
    fields["features"] = frozenset(fields["features"])
    return KernelNeed(**fields)


def check_in_child(kind: type[DeclaredKernel], need: KernelNeed) -> Verdict:
    """Run the self-check in a child process, or in this process if the device admits no second one."""
    class_path = f"{kind.__module__}:{kind.__qualname__}"
    command = [sys.executable, "-m", __name__, class_path, _need_to_json(need)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        child = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, env=environment)
    except subprocess.TimeoutExpired:
        return Verdict(problem=f"it did not finish within {TIMEOUT_SECONDS} s")
    if child.returncode == _DEVICE_BUSY:
        log.warning(f"{need.device} admits no second process, so {kind.name} is checked in the one that trains.")
        return _check_here(kind, need)
    if child.returncode:
        last_error_line = child.stderr.strip().rpartition("\n")[2]
        message = last_error_line[:_MOST_QUOTED] or "no message"
        return Verdict(problem=f"its process died with status {child.returncode} ({message})")
    last_line = child.stdout.splitlines()[-1]
    return Verdict(**json.loads(last_line))


@functools.cache
def check_kernel(kind: type[DeclaredKernel], need: KernelNeed) -> Verdict:
    """Run the self-check, once for each kernel and need."""
    # A kernel that lists no generations of GPU is written in plain torch, and cannot poison a device.
    if kind.generations and need.device.type != "cpu":
        return check_in_child(kind, need)
    return _check_here(kind, need)


def _main(class_path: str, need_json: str) -> None:
    """Do the child's work: check the kernel, and print the verdict on a line by itself."""
    need = _need_from_json(need_json)
    try:
        if need.device.type != "cpu":
            torch.accelerator.set_device_index(need.device.index)
        torch.zeros(1, device=need.device)
    except RuntimeError:  # This happens in the exclusive compute mode that some clusters set.
        sys.exit(_DEVICE_BUSY)
    torch.use_deterministic_algorithms(DETERMINISTIC in need.features)
    verdict = _check_here(pkgutil.resolve_name(class_path), need)
    print("\n" + json.dumps(dataclasses.asdict(verdict)))


if __name__ == "__main__":
    _main(*sys.argv[1:])
