"""The weights that a model has before training: its own files', and those of an adapter, stored or new."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from finetune.models.adapter import Adapter
from finetune.models.build import empty_model
from finetune.models.config import ModelSpec
from finetune.models.lora import AdapterWeights, new_weight
from finetune.models.quantized.files import Quantized
from finetune.models.quantized.formats import NF4, need_bitsandbytes, quantize
from finetune.models.quantized.packed import SUFFIX, likely_formats
from finetune.models.shards import local, shard_of
from finetune.models.weight_files import SourceWeights

_QUANTIZED_AT_ONCE = 2**24  # values


@dataclass(frozen=True)
class Source:
    base: SourceWeights
    adapter: AdapterWeights | None = None
    seed: int = 0  # of a new adapter
    in_4bit: frozenset[str] = frozenset()  # the parameters that are quantized as they are read

    @staticmethod
    def checked(folder: Path, spec: ModelSpec, seed: int = 0, cache_dir: str | None = None) -> "Source":
        base = SourceWeights(folder, cache_dir).check(empty_model(replace(spec, adapter=None)), spec.is_multimodal)
        if not spec.adapter:
            return Source(base, None, seed)
        model, stored = empty_model(spec), spec.adapter.folder
        if spec.adapter.in_4bit:
            need_bitsandbytes()
        in_4bit = frozenset(likely_formats(model, spec) if spec.adapter.in_4bit else ())
        return Source(base, AdapterWeights(Path(stored), model) if stored else None, seed, in_4bit)

    def _in_4bit(self, name: str) -> Quantized:
        shape = self.base.shape(Adapter.base_name(name))
        row, count = math.prod(shape[1:]), math.prod(shape)

        def packed(blocks: slice) -> Tensor:
            parts = []
            for start in range(blocks.start * NF4.block, blocks.stop * NF4.block, _QUANTIZED_AT_ONCE):
                stop = min(start + _QUANTIZED_AT_ONCE, blocks.stop * NF4.block, count)
                rows = self.base.read(Adapter.base_name(name), slice(start // row, -(-stop // row)))
                parts.append(quantize(rows.flatten()[start % row :][: stop - start]))
            return torch.cat(parts)

        return Quantized([], shape, NF4, packed)

    def _read_packed(self, name: str, parameter: Tensor, blocks: slice) -> Tensor:
        if blocks.start == blocks.stop:
            return torch.empty(0, parameter.shape[1], dtype=torch.uint8)
        if name in self.in_4bit:
            return self._in_4bit(name).packed(blocks)
        return self.base.read_packed(Adapter.base_name(name), blocks)

    def read(self, name: str, parameter: Tensor) -> Tensor:
        """This rank's part of a parameter."""
        return (shard := shard_of(parameter)).crop(self.rows(name, parameter, shard.rows))

    def rows(self, name: str, parameter: Tensor, span: slice) -> Tensor:
        if self.adapter and Adapter.owns(name):
            return self.adapter.read(name)[span]
        if Adapter.is_matrix(name):
            return new_weight(name, parameter.shape, self.seed)[span]
        if name.endswith(SUFFIX):
            return self._read_packed(name.removesuffix(SUFFIX), parameter, span)
        return (
            self._in_4bit(name).values(span) if name in self.in_4bit else self.base.read(Adapter.base_name(name), span)
        )

    @torch.no_grad()
    def load_into(self, parameters: dict[str, nn.Parameter]) -> None:
        for name, parameter in parameters.items():
            local(parameter).copy_(self.read(name, parameter))

    def fingerprint(self, sampled: bool = False) -> str:
        return self.base.fingerprint(sampled) + (
            f" with the adapter {self.adapter.fingerprint()}" if self.adapter else ""
        )
