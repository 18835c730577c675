"""Holding an adapter's frozen base model quantized while the adapter trains.

A weight's blocks of bytes become a frozen parameter, which FSDP shards as any other. While its layer runs, forward or
backward, the weight is also there as a plain tensor, so no module needs to know. In between, that tensor's storage is
emptied and filled again, and so whatever autograd has saved of it stays valid and takes no room.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from finetune.models.adapter import Adapter
from finetune.models.build import layers_of
from finetune.models.config import ModelSpec
from finetune.models.lora import is_router
from finetune.models.quantized.formats import NF4, Format, published_format
from finetune.models.shards import gather_weights, local
from finetune.models.weight_files import WeightFiles
from finetune.support.errors import UserError

PACKED_SUFFIX = "_packed"  # The parameter that holds a weight's blocks has the weight's name with this suffix.
_BLOCKS_AT_ONCE = {"cpu": 2**13, "gpu": 2**18}


def _frozen_matrices(model: Any) -> dict[str, bool]:
    """Return the names of the layers' frozen linear maps and fused experts, each with True if it is fused experts.

    Routers are left out.
    """
    in_layers = set(layers_of(model).modules())
    matrices = {}
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        is_fused = parameter.ndim == 3 and ".experts." in name
        is_linear = parameter.ndim == 2 and type(owner).__name__ in ("Linear", "Conv1D")
        is_base = not (parameter.requires_grad or Adapter.is_matrix(name) or Adapter.is_of_whole_module(name))
        if owner in in_layers and (is_fused or is_linear) and is_base and not is_router(name):
            matrices[name] = is_fused
    return matrices


def likely_formats(model: Any, spec: ModelSpec) -> dict[str, Format]:
    """Return the parameters that are held quantized, without reading any weight file.

    For a model that is published quantized, the answer is what models in that format usually have.
    """
    if spec.adapter and spec.adapter.in_4bit:
        return dict.fromkeys(_frozen_matrices(model), NF4)
    if not (spec.adapter and spec.quantization):
        return {}
    form = published_format(spec.quantization)
    matrices = _frozen_matrices(model)
    if form.bits == 8:
        return dict.fromkeys(matrices, form)
    # MXFP4 quantizes only fused experts, and bitsandbytes only linear maps.
    quantizes_experts = form.name == "mxfp4"
    return {name: form for name, is_fused in matrices.items() if is_fused == quantizes_experts}


def formats_of(model: Any, spec: ModelSpec, stored: WeightFiles) -> dict[str, Format]:
    """Return the parameters that are held quantized, by what the base model's files really hold."""
    if not (spec.adapter and stored.quantized):
        return likely_formats(model, spec)
    formats = {name: stored.format_of(Adapter.base_name(name)) for name in _frozen_matrices(model)}
    return {name: form for name, form in formats.items() if form}


@dataclass
class _Weight:
    """One quantized weight, which the module `owner` has as its attribute `name`."""

    owner: nn.Module
    name: str
    form: Format
    idle: Tensor  # A tensor on the meta device, which the owner has between the passes of its layer.
    values: Tensor | None = None  # (blocks, values in a block). Its storage is empty between the passes.

    def fill(self) -> None:
        """Dequantize the blocks, and give the result to the owner."""
        packed = local(getattr(self.owner, self.name + PACKED_SUFFIX))
        shape = self.idle.shape
        if self.values is None:
            self.values = torch.empty(len(packed), self.form.block, dtype=self.idle.dtype, device=packed.device)
        self.values.untyped_storage().resize_(self.values.nbytes)
        count = _BLOCKS_AT_ONCE["cpu" if packed.is_cpu else "gpu"]
        for values, blocks in zip(self.values.data.split(count), packed.split(count), strict=True):
            values.copy_(self.form.unpack(blocks))  # Autograd does not count a write through `data` as a change.
        flat = self.values.view(-1)[: shape.numel()]
        whole = flat.view(*shape[:-2], shape[-1], shape[-2]).mT if self.form.is_transposed else flat.view(shape)
        vars(self.owner)[self.name] = whole

    def empty(self) -> None:
        vars(self.owner)[self.name] = self.idle
        if self.values is not None:
            self.values.untyped_storage().resize_(0)


class PackedLayer:
    """The quantized weights of one layer, if it has any.

    Building this replaces each of the layer's parameters that is in `formats` by a parameter of blocks, not yet loaded.
    """

    def __init__(self, layer: Any, formats: dict[nn.Parameter, Format]) -> None:
        self.layer = layer
        self.is_filled = False
        self.stays_filled = False  # Decoding sets this where there is room, so that no token unpacks the weights again.
        self.weights: list[_Weight] = []
        for owner in list(layer.modules()):
            for name, parameter in list(owner.named_parameters(recurse=False)):
                if form := formats.get(parameter):
                    self._pack(owner, name, parameter, form)
        if self.weights:  # These hooks serve whoever calls the stock model.
            layer.register_forward_pre_hook(lambda _, inputs: self.before(inputs[0]))
            layer.register_forward_hook(lambda _, inputs, out: self.after(out[0] if isinstance(out, tuple) else out))

    def _pack(self, owner: nn.Module, name: str, parameter: nn.Parameter, form: Format) -> None:
        weight = _Weight(owner, name, form, parameter.detach())
        self.weights.append(weight)
        # Bytes must not pass for floating-point numbers: CUDA rewrites those that spell NaN as it copies.
        blocks = parameter.new_empty(form.blocks(parameter.numel()), form.block_bytes, dtype=torch.uint8)
        delattr(owner, name)
        owner.register_parameter(name + PACKED_SUFFIX, nn.Parameter(blocks, requires_grad=False))
        weight.empty()

    def keep_part(self, experts: nn.Module, ranks: int) -> None:
        """Shrink the weights of `experts` to one rank's part, since the experts will be spread over `ranks` ranks."""
        for weight in self.weights:
            if weight.owner is not experts:
                continue
            weight.idle = weight.idle.chunk(ranks)[0]
            if weight.idle.numel() % weight.form.block:
                raise UserError("A quantized block would lie on two ranks. Lower expert_parallel_size.")

    def fill(self) -> None:
        if self.weights and not self.is_filled:
            gather_weights(self.layer)  # In backward, this runs before FSDP's hook has gathered the blocks.
            for weight in self.weights:
                weight.fill()
            self.is_filled = True

    def empty(self) -> None:
        for weight in self.weights:
            weight.empty()
        self.is_filled = False

    def before(self, hidden: Tensor) -> None:
        """Fill the weights for the layer's forward. They are emptied again once backward has reached `hidden`."""
        self.fill()
        if self.weights and hidden.requires_grad:
            hidden.register_hook(lambda _: self.empty())

    def after(self, output: Tensor) -> None:
        """Empty the weights after the layer's forward. They are filled again when backward reaches `output`."""
        if not self.stays_filled:
            self.empty()
        if self.weights and output.requires_grad:
            output.register_hook(lambda _: self.fill())
