"""Compile FlashAttention-4 for each call that our wrapper makes, without a GPU.

    python scripts/compile_flash4.py 90      # Hopper
    python scripts/compile_flash4.py 100     # Blackwell

It needs the `flash4` extra and a CUDA build of torch. On fake tensors, the package checks its arguments and compiles
its kernels, but launches nothing. So this shows that the calls are accepted, and says nothing of their results.
"""

import argparse
import os
import time
import types

MULTIPROCESSORS = {"90": "132", "100": "148"}
# Each call's bounds of queries and of keys, whether it is causal, and its window.
CALLS = {
    "causal": ([0, 4096, 4300], [0, 4096, 4300], True, None),
    "unmasked": ([0, 300], [0, 4096], False, None),
    "windowed": ([0, 4096, 4300], [0, 4096, 5323], True, 1024),
    "one query": ([0, 1], [0, 4096], False, None),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("capability", choices=MULTIPROCESSORS)
    parser.add_argument("--heads", type=int, nargs=3, default=[32, 8, 128], metavar=("QUERY", "KEY", "SIZE"))
    arguments = parser.parse_args()
    os.environ["FLASH_ATTENTION_ARCH"] = f"sm_{arguments.capability}"
    os.environ["CUTE_DSL_ARCH"] = f"sm_{arguments.capability}a"
    os.environ["FLASH_ATTENTION_NUM_SMS"] = MULTIPROCESSORS[arguments.capability]

    import cutlass.utils
    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode

    from finetune.engine.attention.blocks import Blocks
    from finetune.engine.attention.kernels.flash import Flash4

    # On Blackwell, one scheduler asks the driver for the number of multiprocessors, and ignores the variable above.
    count = int(MULTIPROCESSORS[arguments.capability])
    cutlass.utils.HardwareInfo = lambda: types.SimpleNamespace(get_device_multiprocessor_count=lambda: count)
    heads, key_heads, dim = arguments.heads
    kernel = Flash4()
    for name, (queries, keys, causal, window) in CALLS.items():
        started = time.time()
        blocks = Blocks(queries, keys, causal, torch.device("cpu"), window)
        with FakeTensorMode():
            for side in (blocks.queries, blocks.keys):
                side.offsets = torch.empty(len(side.bounds), dtype=torch.int32, device="cuda")
            q = torch.empty(queries[-1], heads, dim, dtype=torch.bfloat16, device="cuda")
            k = torch.empty(keys[-1], key_heads, dim, dtype=torch.bfloat16, device="cuda")
            v = torch.empty_like(k)
            out, lse = kernel._forward(q, k, v, blocks, dim**-0.5)
            grads = kernel._backward([out, q, k, v, out, lse], blocks, dim**-0.5)
        assert out.shape == q.shape and lse.shape == (heads, len(q)) and lse.dtype == torch.float32
        assert [grad.shape for grad in grads] == [q.shape, k.shape, v.shape]
        print(f"{name}: forward and backward compiled in {time.time() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
