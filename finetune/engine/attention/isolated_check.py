"""A kernel's self-check, run in a child process on a GPU: after one bad CUDA call, a process can make no good one."""

import dataclasses
import functools
import json
import os
import pkgutil
import subprocess
import sys
from dataclasses import dataclass

import torch

from finetune.engine.attention.kernels.base import DETERMINISTIC, Declared, Kernel, KernelNeed
from finetune.engine.attention.selfcheck import TOLERANCE, delta_error, kernel_error
from finetune.support.console import log
from finetune.support.errors import first_line

TIMEOUT_SECONDS = 600  # importing torch from a busy shared disk can take minutes
_DEVICE_BUSY = 75  # the child's exit status


@dataclass(frozen=True)
class Verdict:
    error: float = 0.0
    problem: str | None = None


def _check_here(kind: type[Declared], need: KernelNeed) -> Verdict:
    try:
        error = (kernel_error if issubclass(kind, Kernel) else delta_error)(kind.for_self_check(), need)
    except Exception as failure:  # an import or an operator may raise anything
        return Verdict(problem=f"it raised {type(failure).__name__}: {first_line(failure)}")
    if not error <= (allowed := TOLERANCE[need.dtype]):
        return Verdict(problem=f"it differs from its definition by {error:.1e}, and {allowed:.0e} is allowed")
    return Verdict(error)


def check_in_child(kind: type[Declared], need: KernelNeed) -> Verdict:
    spelt = {"device": str(need.device), "dtype": str(need.dtype).removeprefix("torch."), "features": [*need.features]}
    command = [sys.executable, "-m", __name__, f"{kind.__module__}:{kind.__qualname__}", json.dumps(vars(need) | spelt)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        child = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, env=environment)
    except subprocess.TimeoutExpired:
        return Verdict(problem=f"it did not finish within {TIMEOUT_SECONDS} s")
    if child.returncode == _DEVICE_BUSY:
        log.warning(f"{need.device} admits no second process, so {kind.name} is checked in the one that trains.")
        return _check_here(kind, need)
    if child.returncode:
        last_words = child.stderr.strip().rpartition("\n")[2][:300]
        return Verdict(problem=f"its process died with status {child.returncode} ({last_words or 'no message'})")
    return Verdict(**json.loads(child.stdout.splitlines()[-1]))


@functools.cache
def check_kernel(kind: type[Declared], need: KernelNeed) -> Verdict:
    """Run the self-check. A kernel in plain torch, which lists no generations of GPU, cannot poison a device."""
    return check_in_child(kind, need) if kind.generations and need.device.type != "cpu" else _check_here(kind, need)


def _main(path: str, given: str) -> None:
    values = json.loads(given)
    device, dtype = torch.device(values["device"]), getattr(torch, values["dtype"])
    need = KernelNeed(**values | {"device": device, "dtype": dtype, "features": frozenset(values["features"])})
    try:
        if device.type != "cpu":
            torch.accelerator.set_device_index(device.index)
        torch.zeros(1, device=device)
    except RuntimeError:  # as in the exclusive compute mode that some clusters set
        sys.exit(_DEVICE_BUSY)
    torch.use_deterministic_algorithms(DETERMINISTIC in need.features)
    print("\n" + json.dumps(dataclasses.asdict(_check_here(pkgutil.resolve_name(path), need))))


if __name__ == "__main__":
    _main(*sys.argv[1:])
