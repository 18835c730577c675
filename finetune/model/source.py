"""The weights that a model has before training: its own files', and those of an adapter, stored or new."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from finetune.model.build import empty_model
from finetune.model.config import ModelSpec
from finetune.model.lora import AdapterWeights, base_name, is_adapter_weight, new_weight
from finetune.model.weights import SourceWeights, local, local_span


@dataclass(frozen=True)
class Source:
    base: SourceWeights
    adapter: AdapterWeights | None = None
    seed: int = 0  # of a new adapter

    @staticmethod
    def checked(folder: Path, spec: ModelSpec, seed: int = 0, cache_dir: str | None = None) -> "Source":
        base = SourceWeights(folder, cache_dir).check(empty_model(replace(spec, adapter=None)), spec.is_multimodal)
        stored = spec.adapter and spec.adapter.folder
        return Source(base, AdapterWeights(Path(stored), empty_model(spec)) if stored else None, seed)

    def read(self, name: str, parameter: Tensor, span: slice | None = None) -> Tensor:
        """Some rows of a parameter: by default, those that this rank holds."""
        span = span or local_span(parameter)
        if self.adapter and is_adapter_weight(name):
            return self.adapter.read(name)[span]
        if ".lora_" in name:
            return new_weight(name, parameter.shape, self.seed)[span]
        return self.base.read(base_name(name), span)

    @torch.no_grad()
    def load_into(self, parameters: dict[str, nn.Parameter]) -> None:
        for name, parameter in parameters.items():
            local(parameter).copy_(self.read(name, parameter))

    def fingerprint(self, sampled: bool = False) -> str:
        return self.base.fingerprint(sampled) + (
            f" with the adapter {self.adapter.fingerprint()}" if self.adapter else ""
        )
