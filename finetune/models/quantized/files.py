"""Reading the tensors of a model that is published in block FP8, MXFP4 or bitsandbytes' 4 bits.

Each method stores a weight as several tensors, such as its codes and its scales. This module finds those that belong
together, and gives them in the one layout of blocks that `formats.py` describes.
"""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from finetune.models.quantized.formats import MXFP4, Format, published_format
from finetune.support.errors import UserError

Read = Callable[..., Tensor]  # It takes a stored tensor's name, and optionally a slice of the first axis.
Shapes = dict[str, list[int]]
_EXPONENT_BIAS = 127  # A scale of one byte stands for 2 ** (byte - 127).


@dataclass(frozen=True)
class Quantized:
    """A quantized weight, whose values are read only when they are asked for."""

    keys: list[str]  # The names of the stored tensors that make it up.
    shape: list[int]
    format: Format
    packed: Callable[[slice], Tensor]  # It returns a range of the blocks, as (blocks, bytes).

    def values(self, span: slice) -> Tensor:
        """Return a range of the weight's first axis, in fp32."""
        count, *rest = self.shape
        first_row, end_row, _ = span.indices(count)
        start = first_row * math.prod(rest)
        stop = end_row * math.prod(rest)
        first_block, skipped = divmod(start, self.format.block)
        blocks = slice(first_block, self.format.blocks(stop))
        values = self.format.unpack(self.packed(blocks)).flatten()[skipped:][: stop - start]
        if self.format.is_transposed:
            return values.view(-1, *rest[::-1]).mT
        return values.view(-1, *rest)


def _rows_of(blocks: slice, per_row: int) -> tuple[slice, slice]:
    """Return the weight rows that hold `blocks`, and the place of `blocks` among all the blocks of those rows."""
    first_row = blocks.start // per_row
    end_row = -(-blocks.stop // per_row)
    skipped = first_row * per_row
    return slice(first_row, end_row), slice(blocks.start - skipped, blocks.stop - skipped)


def _from_exponents(exponents: Tensor) -> Tensor:
    return (exponents.float() - _EXPONENT_BIAS).exp2()


def _fp8(key: str, shapes: Shapes, read: Read, settings: dict[str, Any]) -> Quantized:
    """Describe a weight in FP8. The files have a scale for each tile of a matrix, or one for the whole matrix."""
    shape = shapes[key]
    scale_key = f"{key}_scale_inv"
    grid = shapes[scale_key]  # The number of scales along each axis.
    if len(grid) != len(shape):
        grid = [*grid[: len(shape) - 2], 1, 1]
    tile = settings.get("weight_block_size") or [128, 128]
    if grid[-2:] == [1, 1]:
        tile = shape[-2:]
    tile_counts = [-(-size // tile_size) for size, tile_size in zip(shape[-2:], tile, strict=True)]
    if grid[-2:] != tile_counts:
        raise UserError(f"{scale_key} does not have a scale for each tile of {tile}. Download the model again.")
    # A block has one scale, so it must lie within one weight row and within one tile.
    form = Format("fp8", math.gcd(shape[-1], tile[1], 128))

    def packed(blocks: slice) -> Tensor:
        rows, within_rows = _rows_of(blocks, math.prod(shape[1:]) // form.block)
        scales = read(scale_key)
        scales = _from_exponents(scales) if scales.dtype == torch.uint8 else scales.float()
        # Each block gets a copy of its tile's scale. The last tiles may reach beyond the matrix.
        scales = scales.view(grid).repeat_interleave(tile[0], -2).repeat_interleave(tile[1] // form.block, -1)
        scales = scales[..., : shape[-2], : shape[-1] // form.block].expand(*shape[:-1], -1)
        return form.join(read(key, rows), scales[rows])[within_rows]

    # Only a server needs the scales of the inputs. They are listed so that they do not count as unknown tensors.
    candidates = re.sub(r"weight$", "activation_scale", key), f"{key}_activation_scale"
    input_scales = [name for name in candidates if name != key and name in shapes]
    return Quantized([key, scale_key, *input_scales], shape, form, packed)


def _mxfp4(key: str, shapes: Shapes, read: Read) -> Quantized:
    """Describe fused experts in MXFP4. The files have (experts, outputs, inputs), and the model has the transpose."""
    codes_key = f"{key}_blocks"
    scales_key = f"{key}_scales"
    experts, outputs, blocks_per_output = shapes[scales_key]

    def packed(blocks: slice) -> Tensor:
        rows, within_rows = _rows_of(blocks, outputs * blocks_per_output)
        return MXFP4.join(read(codes_key, rows), _from_exponents(read(scales_key, rows)))[within_rows]

    return Quantized([codes_key, scales_key], [experts, blocks_per_output * MXFP4.block, outputs], MXFP4, packed)


def _bitsandbytes(key: str, state_key: str, shapes: Shapes, read: Read) -> Quantized:
    """Describe a weight in NF4 or FP4. The tensor `state_key` holds its shape and settings, as JSON."""
    state = json.loads(read(state_key).numpy().tobytes())
    form = Format(state["quant_type"], state["blocksize"])

    def packed(blocks: slice) -> Tensor:
        scales = read(f"{key}.absmax")
        if "nested_blocksize" in state:  # The scales are themselves quantized.
            outer = read(f"{key}.nested_absmax").repeat_interleave(state["nested_blocksize"])[: len(scales)]
            scales = read(f"{key}.nested_quant_map")[scales.long()] * outer + state["nested_offset"]
        byte_span = slice(blocks.start * form.block // 2, blocks.stop * form.block // 2)  # A byte holds two codes.
        codes = read(key).flatten().view(torch.uint8)[byte_span]
        return form.join(codes, scales[blocks])

    candidates = [f"{key}.{suffix}" for suffix in ("absmax", "quant_map", "nested_absmax", "nested_quant_map")]
    scale_keys = [name for name in candidates if name in shapes]
    return Quantized([key, state_key, *scale_keys], state["shape"], form, packed)


def find_quantized(settings: dict[str, Any] | None, shapes: Shapes, read: Read) -> dict[str, Quantized]:
    """Return the quantized weights among the stored tensors, by the name that each would have unquantized.

    Args:
        settings: The config's `quantization_config`.
        shapes: The shape of every stored tensor.
    """
    if not settings:
        return {}
    method = published_format(settings).name
    weights = {}
    for stored in shapes:
        if method == "fp8" and stored.endswith("_scale_inv"):
            key = stored.removesuffix("_scale_inv")
            weights[key] = _fp8(key, shapes, read, settings)
        elif method == "fp8" and stored.endswith(".weight_scale"):
            raise UserError(
                f"The model has {stored}, so it is in an older form of FP8, which is not read. Take its release in "
                "bf16, or one in block FP8."
            )
        elif method == "mxfp4" and stored.endswith("_blocks"):
            key = stored.removesuffix("_blocks")
            weights[key] = _mxfp4(key, shapes, read)
        elif ".quant_state." in stored:
            key = stored.partition(".quant_state.")[0]
            weights[key] = _bitsandbytes(key, stored, shapes, read)
    return weights
