"""The model to evaluate, from a Hub name, a folder, an adapter, a run or a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from finetune.basics.console import log
from finetune.basics.errors import UserError
from finetune.checkpoint.export import assets_of, rounding_of
from finetune.checkpoint.format import MANIFEST, list_checkpoints, named_checkpoint
from finetune.checkpoint.model_files import holds_model
from finetune.checkpoint.rounding import for_computing
from finetune.checkpoint.saved import SavedModel, open_saved
from finetune.data.tokenizer import load_tokenizer
from finetune.model.build import allocate, empty_model
from finetune.model.lora import is_adapter_weight
from finetune.model.shards import shard_of
from finetune.model.weights import load_buffers
from finetune.runs.folder import RunFolder
from finetune.system.hub import fetch


@dataclass(frozen=True)
class Candidate:
    name: str
    saved: SavedModel
    run: Path | None

    @property
    def weights(self) -> str:
        """Its name, with the step that a run exported."""
        step = RunFolder(self.run).metadata().get("exported_step") if self.run and not self.saved.checkpoint else None
        return self.name if step is None else f"{self.name}, step {step}"

    def tokenizer(self) -> Any:
        return load_tokenizer(self.saved.files)

    def reader(self, dtype: torch.dtype) -> Callable[[str, torch.Tensor], torch.Tensor]:
        """(name, parameter) -> this rank's part of that weight, as it would be served."""
        saved = self.saved
        exported = saved.checkpoint and rounding_of(saved.checkpoint.manifest, assets_of(saved.checkpoint))

        def read(name: str, parameter: torch.Tensor) -> torch.Tensor:
            value, shard = saved.read(name, parameter), shard_of(parameter)
            if exported and saved.is_in_checkpoint(name):
                value = exported.apply(name, value, shard)
            is_base = saved.spec.adapter and not is_adapter_weight(name)  # rounded to the nearest, as in training
            return value if is_base else for_computing(name, value, dtype, shard)

        return read

    def load(self, device: torch.device, dtype: torch.dtype) -> Any:
        model, read = empty_model(self.saved.spec), self.reader(dtype)
        for name, parameter in model.named_parameters():  # buffers, such as rope's, stay as they are, and so does LoRA
            parameter.data = parameter.data if ".lora_" in name else parameter.data.to(dtype)
        load_buffers(model, self.saved.stored)
        allocate(model, device, device)
        for name, parameter in model.named_parameters():
            parameter.detach().copy_(read(name, parameter))
        return model.eval()


def find_candidate(name: str, adapter_base: str | None = None) -> Candidate:
    path = Path(name).expanduser()
    state = RunFolder(path).state()
    is_model = holds_model(path)
    if state is None and list_checkpoints(path) and not is_model:
        state = "without its metadata"
    if state not in (None, "finished"):
        if not list_checkpoints(path):
            raise UserError(
                f"The run in {path} is {state}, and has no model or checkpoint yet. Wait for its first save."
            )
        log.warning(f"The run in {path} is {state}, so its newest checkpoint is used.")
    elif not (path / MANIFEST).exists() or is_model:
        return Candidate(name, open_saved(fetch(name, weights=True), adapter_base), path if state else None)
    checkpoint = named_checkpoint(path)
    run = checkpoint.path.absolute().parent
    return Candidate(
        str(checkpoint.path), open_saved(checkpoint, adapter_base), run if RunFolder(run).metadata() else None
    )
