"""What common GPUs can do."""

from dataclasses import dataclass

from finetune.support.errors import UserError, nearest


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int  # bytes that a process can address, which is a little under the name's figure
    flops: float  # dense bf16, from the maker's data sheet
    generation: int = 0  # NVIDIA's major compute capability, if it is known


GPUS = [
    Gpu(name, int(gibibytes * 2**30), teraflops * 1e12, generation)
    for name, gibibytes, teraflops, generation in [
        ("A100-80GB", 79.1, 312, 8), ("A100-40GB", 39.4, 312, 8), ("H100-80GB", 79.1, 989, 9),
        ("H100-PCIe", 79.1, 756, 9), ("H100-NVL", 93.0, 835, 9), ("H200", 139.7, 989, 9), ("H200-NVL", 139.7, 835, 9),
        ("GH200", 94.5, 989, 9), ("B200", 178.0, 2250, 10), ("L40S", 44.3, 362, 8), ("A40", 44.3, 150, 8),
        ("RTX-A6000", 47.4, 155, 8), ("RTX-4090", 23.5, 165, 8), ("MI300X", 191.0, 1307, 0),
    ]
]  # fmt: skip


def _words(name: str) -> set[str]:
    return set(name.upper().replace("-", " ").split())


def recognise(device_name: str) -> Gpu | None:
    """The entry whose words are all in a driver's name for a device, such as `NVIDIA A100-SXM4-80GB`."""
    matches = [gpu for gpu in GPUS if _words(gpu.name) <= _words(device_name) and "MIG" not in _words(device_name)]
    return max(matches, key=lambda gpu: len(gpu.name), default=None)


def find_gpu(name: str, mebibytes: int | None = None, teraflops: float | None = None) -> Gpu:
    """A listed GPU, with any figure that is given in place of its own. With both, the name may be any."""
    if mebibytes and teraflops:
        return Gpu(name, mebibytes * 2**20, teraflops * 1e12)
    if gpu := recognise(name) or recognise(f"{name} 80GB"):
        memory, flops = mebibytes * 2**20 if mebibytes else gpu.memory, teraflops * 1e12 if teraflops else gpu.flops
        return Gpu(gpu.name, memory, flops, gpu.generation)
    names = [gpu.name for gpu in GPUS]
    raise UserError(
        f"The GPU '{name}' is not known.{nearest(name.upper(), names)} Choose from: {', '.join(names)}. "
        "Or describe it with --gpu_memory and --gpu_tflops."
    )
