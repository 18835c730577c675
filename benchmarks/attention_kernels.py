"""Every attention kernel that runs on this device, against fp32, forward and backward, and its speed.

Each kernel gets a process of its own, since one bad CUDA call would spoil the rest.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from common import ON_GPU, Results

from finetune.batching.blocks import attention_passes
from finetune.batching.trees import lay_out
from finetune.engine.attention.choice import KERNELS, kernel_need
from finetune.engine.attention.kernels.base import Kernel, KernelNeed
from finetune.engine.attention.kernels.flash import INDEX_LIMIT
from finetune.engine.attention.kernels.portable import Portable
from finetune.engine.attention.selfcheck import TOLERANCE, kernel_error, relative_error
from finetune.engine.attention.softmax import BlockAttention

Forest = tuple[list[int], list[int]]  # documents' lengths, and what each shares with the one before


def _inputs(need: KernelNeed, tokens: int) -> list[torch.Tensor]:
    """Queries, keys, values and the output's gradient."""
    counts = need.heads, need.kv_heads, need.kv_heads, need.heads
    return [torch.randn(tokens, heads, need.head_dim, device=need.device, dtype=need.dtype) for heads in counts]


def _timed(action: Callable[[], Any]) -> tuple[Any, float]:
    torch.cuda.synchronize() if ON_GPU else None
    started, result = time.perf_counter(), action()
    torch.cuda.synchronize() if ON_GPU else None
    return result, time.perf_counter() - started


def _attend(kernel: Kernel, forest: Forest, inputs: list[torch.Tensor]) -> tuple[list[torch.Tensor], float, float]:
    """The output and the three gradients, and the seconds of forward and of backward."""
    (q, k, v, grad), scale = inputs, inputs[0].shape[2] ** -0.5
    attention = BlockAttention(kernel, q.device, attention_passes(lay_out(*forest))[1])
    (out, lse), forward = _timed(lambda: attention.forward(q, k, v, scale))
    grads, backward = _timed(lambda: attention.backward(grad, q, k, v, out, lse, scale))
    return [out, *grads], forward, backward


def _exact(forest: Forest, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return [x.cpu() for x in _attend(Portable(), forest, [x.float() for x in inputs])[0]]


def measure(kind: type[Kernel], need: KernelNeed, book: int) -> dict[str, Any]:
    figures: dict[str, Any] = {"self-check": {"error": kernel_error(kind.for_self_check(), need)}}
    forests = {
        "one book": ([book], [0]),
        "a book with 16 claims": ([book + 150] * 16, [0] + [book] * 15),
        "short chats": ([256] * (book // 256), [0] * (book // 256)),
    }
    for name, (lengths, shared) in forests.items():
        inputs = _inputs(need, sum(lengths) - sum(shared))
        runs = [_attend(kind(), (lengths, shared), inputs) for _ in range(3)]
        forward, backward = (min(run[part] for run in runs[1:]) for part in (1, 2))
        pairs = sum(n * (n + 1) - taken * (taken + 1) for n, taken in zip(lengths, shared, strict=True)) / 2
        figures[name] = {
            "error": relative_error(runs[0][0], _exact((lengths, shared), inputs)),
            "forward ms": 1000 * forward,
            "backward ms": 1000 * backward,
            "first call ms": 1000 * sum(runs[0][1:]),
            "TFLOP/s": 3 * 4 * pairs * need.heads * need.head_dim / (forward + backward) / 1e12,
        }
    if ON_GPU and kind is not Portable:
        count = INDEX_LIMIT // (1024 * need.heads * need.head_dim) + 8
        inputs = _inputs(need, 1024 * count)
        found = [x[-1024:] for x in _attend(kind(), ([1024] * count, [0] * count), inputs)[0]]
        error = relative_error(found, _exact(([1024], [0]), [x[-1024:] for x in inputs]))
        figures["the last document, past 2^31 values"] = {"error": error}
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--book", type=int, default=32768, help="tokens")
    parser.add_argument("--heads", type=int, nargs=3, default=[32, 8, 128], metavar=("QUERY", "KEY", "SIZE"))
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--child", choices=KERNELS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    need = kernel_need(torch.device("cuda:0" if ON_GPU else "cpu"), torch.bfloat16, *arguments.heads)
    if arguments.child:
        print(json.dumps(measure(KERNELS[arguments.child], need, arguments.book)))
        return 0
    results, failed = Results(arguments.json, book=arguments.book, heads=arguments.heads), False
    for name, kind in KERNELS.items():
        if objection := kind.objection(need):
            results.add(**{name: {"not run": objection}})
            print(f"{name}: not run, since {objection}")
            continue
        child = subprocess.run([sys.executable, *sys.argv, "--child", name], capture_output=True, text=True)
        figures = {} if child.returncode else json.loads(child.stdout.splitlines()[-1])
        passed = bool(figures) and all(case["error"] <= TOLERANCE[need.dtype] for case in figures.values())
        results.add(**{name: {"passed": passed, **(figures or {"crash": child.stderr[-2000:]})}})
        print(f"{name}: {'passed' if passed else 'FAILED'}", child.stderr[-2000:] if child.returncode else "")
        for case, values in figures.items():
            print(f"  {case}: " + ", ".join(f"{key} {value:.3g}" for key, value in values.items()), flush=True)
        failed |= not passed
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
