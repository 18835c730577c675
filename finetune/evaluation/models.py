"""The model to evaluate, from a Hub name, a folder, an adapter, a run or a checkpoint."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from finetune.batching.markers import marker_start
from finetune.data.records.tokens import ChatEncoder, Example
from finetune.data.tokenizer import load_tokenizer
from finetune.engine.decoding.prefix_cache import PrefixCache
from finetune.engine.shape import shape_of
from finetune.learner.comparison import comparing, refusal
from finetune.models.adapter import Adapter
from finetune.models.build import allocate, empty_model
from finetune.models.checkpoint.format import MANIFEST, list_checkpoints, named_checkpoint
from finetune.models.config import ModelSpec, make_spec
from finetune.models.export.files import holds_model
from finetune.models.export.tensors import assets_of, rounding_of
from finetune.models.model import SavedModel, open_saved
from finetune.models.rounding import rounded
from finetune.models.shards import shard_of
from finetune.models.weight_files import load_buffers
from finetune.run.folder import RunFolder
from finetune.support.console import log
from finetune.support.errors import UserError
from finetune.support.hub import fetch


@dataclass(frozen=True)
class Candidate:
    name: str
    saved: SavedModel
    run: Path | None
    overrides: dict[str, Any] | None = None  # of its config, if they changed it

    def overridden(self, overrides: dict[str, Any]) -> "Candidate":
        spec = self.saved.spec
        changed = replace(spec, values=make_spec(spec.values, [overrides], False, True).values) if overrides else spec
        if changed.config().to_dict() == spec.config().to_dict():
            return self
        if shape_of(changed).parameters != shape_of(spec).parameters:
            raise UserError(f"--config_overrides changes the sizes of {self.name}, so its weights would not fit.")
        return replace(self, saved=replace(self.saved, spec=changed), overrides=overrides)

    @property
    def weights(self) -> str:
        """Its name, with the step that a run exported."""
        step = RunFolder(self.run).metadata().get("exported_step") if self.run and not self.saved.checkpoint else None
        name = self.name if step is None else f"{self.name}, step {step}"
        return f"{name}, with {json.dumps(self.overrides)}" if self.overrides else name

    def tokenizer(self) -> Any:
        return load_tokenizer(self.saved.files)

    def check(self, encoder: ChatEncoder, prompts: list[tuple[str, np.ndarray]]) -> None:
        """Each prompt comes after its place in the data."""
        if not self.saved.spec.is_tested:
            check_cache(self.saved.spec)
        context, marker = self.saved.spec.positions, self.saved.spec.marker
        if beyond := [place for place, ids in prompts if len(ids) > context]:
            log.warning(
                f"{len(beyond)} prompt(s), such as {beyond[0]}, run past the {context:,} positions of {self.name}. "
                "They are read whole."
            )
        if lacking := [place for place, ids in prompts if marker and marker_start(ids, marker) == len(ids)]:
            raise UserError(
                f"{len(lacking)} prompt(s), such as {lacking[0]}, lack the adapter's marker, so the base model would "
                f"answer them. It is {encoder.tokenizer.decode(marker)!r}. Use the template that it was trained with."
            )

    def reader(self, dtype: torch.dtype) -> Callable[[str, torch.Tensor], torch.Tensor]:
        """(name, parameter) -> this rank's part of that weight, as it would be served."""
        saved = self.saved
        exported = saved.checkpoint and rounding_of(saved.checkpoint.manifest, assets_of(saved.checkpoint))

        def read(name: str, parameter: torch.Tensor) -> torch.Tensor:
            value, shard = saved.read(name, parameter), shard_of(parameter)
            if exported and saved.is_in_checkpoint(name):
                value = exported.apply(name, value, shard)
            return value if Adapter.is_matrix(name) else rounded(name, value, dtype, shard)

        return read

    def load(self, device: torch.device, dtype: torch.dtype) -> Any:
        model, read = empty_model(self.saved.spec), self.reader(dtype)
        for name, parameter in model.named_parameters():  # buffers, such as rope's, stay as they are, and so does LoRA
            parameter.data = parameter.data if Adapter.is_matrix(name) else parameter.data.to(dtype)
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


def check_cache(spec: ModelSpec) -> None:
    """For a family with no tests: through the cache, a shrunken copy must get each of the stock model's losses."""
    errors = []
    with comparing(spec, training=False) as both, torch.no_grad():
        cache = PrefixCache(both.copy())
        for ids, _ in both.documents:
            for targets in (15, 1):  # the second cuts the cache back and reads one token, as decoding does
                mask = np.arange(len(ids)) >= len(ids) - targets
                errors.append(cache.losses(Example(ids, mask)) - both.losses(ids, mask).numpy())
    if not (error := np.abs(np.concatenate(errors)).max()) < 1e-4:
        raise refusal(
            spec, f"read through a cache, a shrunken copy's losses are up to {error:.1e} off the stock model's"
        )
