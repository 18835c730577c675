"""Quantized weights as blocks of bytes.

A block holds the codes of some adjacent values, and then their fp32 scale. A value is the number that its code stands
for, times that scale. Every format has this one layout, whatever its files look like.
"""

import functools
import importlib.util
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from finetune.support.errors import UserError

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # The magnitudes of a float with two bits of exponent and one of mantissa.
# The value of each 4-bit code. The tables of nf4 and fp4 are those of bitsandbytes.
_CODES = {
    "nf4": (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634,
        0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
    "fp4": tuple(sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)),
    "mxfp4": tuple(sign * size for sign in (1, -1) for size in _E2M1),
}  # fmt: skip
_SCALE_BYTES = 4


@functools.cache
def _pairs(name: str, device: torch.device) -> Tensor:
    """Return the two values that each byte stands for, as (256, 2). Only MXFP4 has the first value in the low bits."""
    codes = torch.tensor(_CODES[name], device=device)
    pairs = torch.cartesian_prod(codes, codes)
    return pairs.flip(1) if name == "mxfp4" else pairs


@dataclass(frozen=True)
class Format:
    name: str  # One of "nf4", "fp4", "mxfp4" and "fp8".
    block: int  # The number of values in a block.

    @property
    def bits(self) -> int:
        return 8 if self.name == "fp8" else 4

    @property
    def is_transposed(self) -> bool:
        """Whether the blocks run along a weight's last axis but one."""
        return self.name == "mxfp4"

    @property
    def block_bytes(self) -> int:
        return self.block * self.bits // 8 + _SCALE_BYTES

    def blocks(self, values: int) -> int:
        """Return how many blocks hold this many values."""
        return -(-values // self.block)

    def size(self, values: int) -> int:
        """Return how many bytes hold this many values."""
        return self.blocks(values) * self.block_bytes

    def join(self, codes: Tensor, scales: Tensor) -> Tensor:
        """Lay codes and their scales out as (blocks, bytes). The last block is padded if its codes are too few."""
        codes = codes.flatten().view(torch.uint8)
        scales = scales.float().reshape(-1, 1).contiguous()
        code_bytes = len(scales) * (self.block_bytes - _SCALE_BYTES)
        codes = torch.nn.functional.pad(codes, (0, code_bytes - len(codes)))
        return torch.cat([codes.view(len(scales), -1), scales.view(torch.uint8)], 1)

    def unpack(self, packed: Tensor) -> Tensor:
        """Dequantize (blocks, bytes) to (blocks, values), in fp32."""
        codes = packed[:, :-_SCALE_BYTES]
        scales = packed[:, -_SCALE_BYTES:].flatten().clone().view(torch.float32)[:, None]
        if self.bits == 8:
            return codes.view(torch.float8_e4m3fn).float().mul_(scales)
        return torch.nn.functional.embedding(codes.int(), _pairs(self.name, packed.device)).flatten(1).mul_(scales)


NF4 = Format("nf4", 64)
MXFP4 = Format("mxfp4", 32)


def need_bitsandbytes() -> None:
    if not importlib.util.find_spec("bitsandbytes"):
        raise UserError("A base in 4 bits needs the `qlora` extra. Run: pip install bitsandbytes")


def quantize(values: Tensor) -> Tensor:
    """Quantize values to NF4, as (blocks, bytes).

    This always runs on the CPU, so that a merge gets the same codes as training did, on whatever device.
    """
    from bitsandbytes.functional import quantize_4bit

    codes, state = quantize_4bit(values.cpu().float().flatten(), blocksize=NF4.block, quant_type=NF4.name)
    return NF4.join(codes, state.absmax)


def published_format(settings: dict[str, Any]) -> Format:
    """Return the format that a config's `quantization_config` names. The files may have blocks of another size."""
    method = settings.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes" and settings.get("load_in_4bit"):
        return Format(settings.get("bnb_4bit_quant_type", "fp4"), 64)
    if method == "mxfp4":
        return MXFP4
    if method == "fp8":
        return Format("fp8", 128)
    described = "bitsandbytes to 8 bits" if method == "bitsandbytes" else method
    raise UserError(
        f"The model is refused: its weights are quantized by {described}, and "
        "only block FP8, MXFP4 and bitsandbytes' 4 bits can be read. Give the checkpoint that it was made from."
    )
