"""An adapter's frozen base, held quantized.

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

PACKED_SUFFIX = "_packed"  # of the parameter's name
_BLOCKS_AT_ONCE = {"cpu": 2**13, "gpu": 2**18}


def _frozen_matrices(model: Any) -> dict[str, bool]:
    """The layers' linear maps and fused experts, but for routers; and whether each is of experts."""
    inside, found = set(layers_of(model).modules()), {}
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        is_fused = parameter.ndim == 3 and ".experts." in name
        is_matrix = is_fused or (parameter.ndim == 2 and type(owner).__name__ in ("Linear", "Conv1D"))
        is_base = not (parameter.requires_grad or Adapter.is_matrix(name) or Adapter.is_of_whole_module(name))
        if owner in inside and is_matrix and is_base and not is_router(name):
            found[name] = is_fused
    return found


def likely_formats(model: Any, spec: ModelSpec) -> dict[str, Format]:
    """Which parameters are held quantized. For a checkpoint that is published so, this is what its kind usually has."""
    if spec.adapter and spec.adapter.in_4bit:
        return dict.fromkeys(_frozen_matrices(model), NF4)
    if not (spec.adapter and spec.quantization):
        return {}
    form = published_format(spec.quantization)
    matrices = _frozen_matrices(model).items()
    return {name: form for name, is_fused in matrices if form.bits == 8 or is_fused == (form.name == "mxfp4")}


def formats_of(model: Any, spec: ModelSpec, stored: WeightFiles) -> dict[str, Format]:
    """Return the parameters that are held quantized, by what the base model's files really hold."""
    if not (spec.adapter and stored.quantized):
        return likely_formats(model, spec)
    return {name: form for name in _frozen_matrices(model) if (form := stored.format_of(Adapter.base_name(name)))}


@dataclass
class _Weight:
    owner: nn.Module
    name: str
    form: Format
    idle: Tensor  # on the meta device: what the owner has between its layer's passes
    values: Tensor | None = None  # (blocks, values)

    def fill(self) -> None:
        packed = local(getattr(self.owner, self.name + PACKED_SUFFIX))
        shape = self.idle.shape
        if self.values is None:
            self.values = torch.empty(len(packed), self.form.block, dtype=self.idle.dtype, device=packed.device)
        self.values.untyped_storage().resize_(self.values.nbytes)
        count = _BLOCKS_AT_ONCE["cpu" if packed.is_cpu else "gpu"]
        for values, blocks in zip(self.values.data.split(count), packed.split(count), strict=True):
            values.copy_(self.form.unpack(blocks))  # through `data`, which autograd does not count as a change
        flat = self.values.view(-1)[: shape.numel()]
        whole = flat.view(*shape[:-2], shape[-1], shape[-2]).mT if self.form.is_transposed else flat.view(shape)
        vars(self.owner)[self.name] = whole

    def empty(self) -> None:
        vars(self.owner)[self.name] = self.idle
        if self.values is not None:
            self.values.untyped_storage().resize_(0)


class PackedLayer:
    """The quantized weights of one layer, if it has any."""

    def __init__(self, layer: Any, formats: dict[nn.Parameter, Format]) -> None:
        self.layer = layer
        self.is_filled = False
        self.stays_filled = False  # Decoding sets this where there is room, so that no token unpacks the weights again.
        self.weights: list[_Weight] = []
        for owner in list(layer.modules()):
            for name, parameter in list(owner.named_parameters(recurse=False)):
                if form := formats.get(parameter):
                    self.weights.append(weight := _Weight(owner, name, form, parameter.detach()))
                    # Bytes must not pass for floating-point numbers: CUDA rewrites those that spell NaN as it copies.
                    blocks = parameter.new_empty(form.blocks(parameter.numel()), form.block_bytes, dtype=torch.uint8)
                    delattr(owner, name)
                    owner.register_parameter(name + PACKED_SUFFIX, nn.Parameter(blocks, requires_grad=False))
                    weight.empty()
        if self.weights:  # for whoever calls the stock model
            layer.register_forward_pre_hook(lambda _, inputs: self.before(inputs[0]))
            layer.register_forward_hook(lambda _, inputs, out: self.after(out[0] if isinstance(out, tuple) else out))

    def keep_part(self, experts: nn.Module, ranks: int) -> None:
        """This rank will hold the blocks of only some of these experts."""
        for weight in (weight for weight in self.weights if weight.owner is experts):
            weight.idle = weight.idle.chunk(ranks)[0]
            if weight.idle.numel() % weight.form.block:
                raise UserError("A quantized block would lie on two ranks. Lower expert_parallel_size.")

    def fill(self) -> None:
        if self.weights and not self.is_filled:
            gather_weights(self.layer)  # in backward, this comes before FSDP's own hook
            for weight in self.weights:
                weight.fill()
            self.is_filled = True

    def empty(self) -> None:
        for weight in self.weights:
            weight.empty()
        self.is_filled = False

    def before(self, hidden: Tensor) -> None:
        self.fill()
        if self.weights and hidden.requires_grad:
            hidden.register_hook(lambda _: self.empty())

    def after(self, output: Tensor) -> None:
        if not self.stays_filled:
            self.empty()
        if self.weights and output.requires_grad:
            output.register_hook(lambda _: self.fill())
