"""The memory and the speed of common GPUs, for estimates that are made without one."""

from dataclasses import dataclass

from finetune.support.errors import UserError, nearest


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int  # The bytes that a process can address, which is a little under the figure in the name.
    flops: float  # The rate for dense bf16, from the maker's data sheet.
    generation: int = 0  # NVIDIA's major compute capability, or 0 if it is not known.


GPUS = [
    Gpu(name, int(gibibytes * 2**30), teraflops * 1e12, generation)
    for name, gibibytes, teraflops, generation in [
        ("A100-80GB", 79.1, 312, 8), ("A100-40GB", 39.4, 312, 8), ("H100-80GB", 79.1, 989, 9),
        ("H100-PCIe", 79.1, 756, 9), ("H100-NVL", 93.0, 835, 9), ("H200", 139.7, 989, 9), ("H200-NVL", 139.7, 835, 9),
        ("GH200", 94.5, 989, 9), ("B200", 178.0, 2250, 10), ("L40S", 44.3, 362, 8), ("A40", 44.3, 150, 8),
        ("RTX-A6000", 47.4, 155, 8), ("RTX-4090", 23.5, 165, 8), ("MI300X", 191.0, 1307, 0),
        ("RTX-3090", 23.5, 71, 8), ("A10", 22.0, 125, 8), ("L4", 22.0, 121, 8),
    ]
]  # fmt: skip


def _words(name: str) -> set[str]:
    return set(name.upper().replace("-", " ").split())


def recognise(device_name: str) -> Gpu | None:
    """Return the listed GPU whose words are all in a driver's name for a device, such as `NVIDIA A100-SXM4-80GB`."""
    words = _words(device_name)
    if "MIG" in words:  # A slice of a GPU has neither its memory nor its speed.
        return None
    matches = [gpu for gpu in GPUS if _words(gpu.name) <= words]
    return max(matches, key=lambda gpu: len(gpu.name), default=None)


def find_gpu(name: str, mebibytes: int | None = None, teraflops: float | None = None) -> Gpu:
    """Return a listed GPU, with any given figure in place of the listed one. With both figures, any name will do."""
    if mebibytes and teraflops:
        return Gpu(name, mebibytes * 2**20, teraflops * 1e12)
    gpu = recognise(name) or recognise(f"{name} 80GB")
    if gpu:
        memory = mebibytes * 2**20 if mebibytes else gpu.memory
        flops = teraflops * 1e12 if teraflops else gpu.flops
        return Gpu(gpu.name, memory, flops, gpu.generation)
    names = [gpu.name for gpu in GPUS]
    raise UserError(
        f"The GPU '{name}' is not known.{nearest(name.upper(), names)} Choose from: {', '.join(names)}. "
        "Or describe it with --gpu_memory and --gpu_tflops."
    )
