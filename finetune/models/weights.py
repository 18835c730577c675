"""A model's weights by parameter name, wherever they lie: in its own files, in an adapter's, or in a checkpoint."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from finetune.models.adapter import Adapter
from finetune.models.build import outline_of, stored_buffers
from finetune.models.checkpoint.format import Checkpoint
from finetune.models.checkpoint.storage import read_weight
from finetune.models.config import ModelSpec
from finetune.models.lora import AdapterFile, new_weight
from finetune.models.quantized.files import Quantized
from finetune.models.quantized.formats import NF4, Format, need_bitsandbytes, quantize
from finetune.models.quantized.packed import PACKED_SUFFIX, formats_of
from finetune.models.shards import Shard, shard_of
from finetune.models.stored_form import buffer_key
from finetune.models.weight_files import UNTOUCHED, WeightFiles, grown_rows
from finetune.support.errors import UserError

_QUANTIZED_AT_ONCE = 2**24  # At most this many values are quantized in one call.


class Weights:
    """The source of every parameter's values.

    Building this checks that the files hold exactly the weights that the config needs. It reads no values.

    A checkpoint outranks an adapter's file, and that outranks the base model's files. The matrices of a new adapter
    are drawn from `seed`.
    """

    def __init__(self, spec: ModelSpec, base: WeightFiles | None, checkpoint: Checkpoint | None, seed: int) -> None:
        self.spec = spec
        self.base = base  # None where the checkpoint has every weight.
        self.checkpoint = checkpoint
        self.seed = seed
        self.adapter: AdapterFile | None = None
        self.formats: dict[str, Format] = {}  # The parameters that stay quantized while the model trains.
        if base:
            base.check(outline_of(replace(spec, adapter=None)), spec.is_multimodal)
        if base and spec.adapter:
            model = outline_of(spec)
            self.formats = formats_of(model, spec, base)
            if spec.adapter.in_4bit:
                need_bitsandbytes()
            if spec.adapter.folder:
                self.adapter = AdapterFile(Path(spec.adapter.folder), model)

    def is_in_checkpoint(self, name: str) -> bool:
        return bool(self.checkpoint and name in self.checkpoint.weight_shapes)

    def read(self, name: str, parameter: Tensor, shard: Shard | None = None) -> Tensor:
        """Return one part of a parameter as it is stored. By default that is the part which this rank holds."""
        shard = shard or shard_of(parameter)
        return shard.crop(self._rows(name, parameter, shard.rows))

    def load_buffers(self, model: nn.Module) -> None:
        """Fill the values that the files hold and that never train, such as a router's bias."""
        for name, buffer in stored_buffers(model).items():
            if self.base:
                buffer.copy_(self.base.stored(buffer_key(name, self.base.files)))
            elif self.checkpoint:
                with safe_open(self.checkpoint.assets / UNTOUCHED, "pt") as file:
                    buffer.copy_(file.get_tensor(buffer_key(name, file.keys())))

    def files_fingerprint(self, sampled: bool = False) -> str | None:
        """Name the base model's files and the adapter's by their content. A checkpoint has a checksum of its own."""
        if not self.base:
            return None
        of_adapter = f" with the adapter {self.adapter.fingerprint()}" if self.adapter else ""
        return self.base.fingerprint(sampled) + of_adapter

    def _rows(self, name: str, parameter: Tensor, span: slice) -> Tensor:
        if self.is_in_checkpoint(name) or not self.base:
            return self._checkpoint_rows(name, parameter, span)
        if self.adapter and Adapter.owns(name):
            return self.adapter.read(name)[span]
        if Adapter.is_matrix(name):
            return new_weight(name, parameter.shape, self.seed)[span]
        if name.endswith(PACKED_SUFFIX):
            return self._packed_rows(self.base, name.removesuffix(PACKED_SUFFIX), parameter, span)
        if self._is_quantized_here(name):
            return _in_4bit(self.base, name).values(span)
        return self.base.read(Adapter.base_name(name), span)

    def _checkpoint_rows(self, name: str, parameter: Tensor, span: slice) -> Tensor:
        checkpoint = self.checkpoint
        assert checkpoint
        stored = checkpoint.weight_shapes.get(name)
        wanted = list(parameter.shape)
        if stored == wanted:
            return read_weight(checkpoint, name, span)
        config = checkpoint.model.config
        vocabulary = config.get("text_config", config).get("vocab_size")
        if stored == [vocabulary, *wanted[1:]] and vocabulary < wanted[0]:  # A new stage has added tokens.
            return grown_rows(partial(read_weight, checkpoint, name), vocabulary, wanted[0], span)
        raise UserError(
            f"The model needs {name} of shape {wanted}, but {checkpoint.path} has {stored or 'none'}. "
            "Use the config that the checkpoint was trained with."
        )

    def _is_quantized_here(self, name: str) -> bool:
        """Whether `load_in_4bit` quantizes this parameter as it is read."""
        return bool(self.spec.adapter and self.spec.adapter.in_4bit and name in self.formats)

    def _packed_rows(self, base: WeightFiles, name: str, parameter: Tensor, blocks: slice) -> Tensor:
        if blocks.start == blocks.stop:
            return torch.empty(0, parameter.shape[1], dtype=torch.uint8)
        if self._is_quantized_here(name):
            return _in_4bit(base, name).packed(blocks)
        return base.read_packed(Adapter.base_name(name), blocks)


def _in_4bit(base: WeightFiles, name: str) -> Quantized:
    """Return a parameter of the base model as a tensor in NF4, of which each part is quantized when it is asked for."""
    name = Adapter.base_name(name)
    shape = base.shape(name)
    width = math.prod(shape[1:])

    def packed(blocks: slice) -> Tensor:
        end = min(blocks.stop * NF4.block, math.prod(shape))
        parts = []
        for start in range(blocks.start * NF4.block, end, _QUANTIZED_AT_ONCE):
            stop = min(start + _QUANTIZED_AT_ONCE, end)
            rows = base.read(name, slice(start // width, math.ceil(stop / width)))
            parts.append(quantize(rows.flatten()[start % width :][: stop - start]))
        return torch.cat(parts)

    return Quantized([], shape, NF4, packed)
