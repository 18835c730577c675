"""The tensors of a checkpoint that is published in block FP8, MXFP4 or bitsandbytes' 4 bits."""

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

Read = Callable[..., Tensor]  # (a stored tensor's name, and perhaps a slice of its first axis)
Shapes = dict[str, list[int]]


@dataclass(frozen=True)
class Quantized:
    keys: list[str]  # of the stored tensors that make it up
    shape: list[int]
    format: Format
    packed: Callable[[slice], Tensor]  # some of its blocks

    def values(self, span: slice) -> Tensor:
        """Some of its first axis, in fp32."""
        (first, *rest), block = self.shape, self.format.block
        start, stop = (bound * math.prod(rest) for bound in span.indices(first)[:2])
        blocks = slice(start // block, self.format.blocks(stop))
        values = self.format.unpack(self.packed(blocks)).flatten()[start % block :][: stop - start]
        return values.view(-1, *rest[::-1]).mT if self.format.is_transposed else values.view(-1, *rest)


def _rows_of(blocks: slice, per_row: int) -> tuple[slice, slice]:
    """The rows that hold some blocks, and where those lie among the rows' own."""
    first = blocks.start // per_row
    return slice(first, -(-blocks.stop // per_row)), slice(
        blocks.start - first * per_row, blocks.stop - first * per_row
    )


def _fp8(key: str, shapes: Shapes, read: Read, settings: dict[str, Any]) -> Quantized:
    """There is a scale for each tile of a matrix, or one for all of it."""
    shape, scale_key = shapes[key], f"{key}_scale_inv"
    grid = shapes[scale_key] if len(shapes[scale_key]) == len(shape) else [*shapes[scale_key][: len(shape) - 2], 1, 1]
    tile = shape[-2:] if grid[-2:] == [1, 1] else settings.get("weight_block_size") or [128, 128]
    if grid[-2:] != [-(-size // each) for size, each in zip(shape[-2:], tile, strict=True)]:
        raise UserError(f"{scale_key} does not have a scale for each tile of {tile}. Download the model again.")
    form = Format("fp8", math.gcd(shape[-1], tile[1], 128))

    def packed(blocks: slice) -> Tensor:
        rows, own = _rows_of(blocks, math.prod(shape[1:]) // form.block)
        scales = read(scale_key)
        scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
        scales = scales.view(grid).repeat_interleave(tile[0], -2).repeat_interleave(tile[1] // form.block, -1)
        scales = scales[..., : shape[-2], : shape[-1] // form.block].expand(*shape[:-1], -1)
        return form.join(read(key, rows), scales[rows])[own]

    inputs = re.sub(r"weight$", "activation_scale", key), f"{key}_activation_scale"  # which only a server needs
    return Quantized([key, scale_key, *(x for x in inputs if x != key and x in shapes)], shape, form, packed)


def _mxfp4(key: str, shapes: Shapes, read: Read) -> Quantized:
    keys = [f"{key}_blocks", f"{key}_scales"]
    experts, outputs, per_output = shapes[keys[1]]

    def packed(blocks: slice) -> Tensor:
        rows, own = _rows_of(blocks, outputs * per_output)
        return MXFP4.join(read(keys[0], rows), (read(keys[1], rows).float() - 127).exp2())[own]

    return Quantized(keys, [experts, per_output * MXFP4.block, outputs], MXFP4, packed)


def _bitsandbytes(key: str, state_key: str, shapes: Shapes, read: Read) -> Quantized:
    state = json.loads(read(state_key).numpy().tobytes())
    form = Format(state["quant_type"], state["blocksize"])

    def packed(blocks: slice) -> Tensor:
        scales = read(f"{key}.absmax")
        if "nested_blocksize" in state:  # the scales are quantized in turn
            outer = read(f"{key}.nested_absmax").repeat_interleave(state["nested_blocksize"])[: len(scales)]
            scales = read(f"{key}.nested_quant_map")[scales.long()] * outer + state["nested_offset"]
        codes = read(key).flatten().view(torch.uint8)[blocks.start * form.block // 2 : blocks.stop * form.block // 2]
        return form.join(codes, scales[blocks])

    parts = (f"{key}.{part}" for part in ("absmax", "quant_map", "nested_absmax", "nested_quant_map"))
    return Quantized([key, state_key, *(part for part in parts if part in shapes)], state["shape"], form, packed)


def find_quantized(settings: dict[str, Any] | None, shapes: Shapes, read: Read) -> dict[str, Quantized]:
    """By the name that each would have unquantized. `settings` is the config's `quantization_config`."""
    if not settings:
        return {}
    name, found = published_format(settings).name, {}
    for stored in shapes:
        if name == "fp8" and (key := stored.removesuffix("_scale_inv")) != stored:
            found[key] = _fp8(key, shapes, read, settings)
        elif name == "mxfp4" and (key := stored.removesuffix("_blocks")) != stored:
            found[key] = _mxfp4(key, shapes, read)
        elif (key := stored.partition(".quant_state.")[0]) != stored:
            found[key] = _bitsandbytes(key, stored, shapes, read)
    return found
