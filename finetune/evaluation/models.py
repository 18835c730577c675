"""The model to evaluate, from a Hub name, a folder, a run or a checkpoint."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from finetune.checkpoint.assets import as_ids
from finetune.checkpoint.export import read_weight, rounding_of
from finetune.checkpoint.format import ASSETS, MANIFEST, Checkpoint, list_checkpoints, named_checkpoint
from finetune.console import log
from finetune.data.tokenizer import load_tokenizer
from finetune.errors import UserError
from finetune.hub import fetch
from finetune.model.config import read_spec
from finetune.model.weights import SourceWeights, allocate, empty_model
from finetune.runs.folder import RunFolder
from finetune.storage import read_json


@dataclass(frozen=True)
class Candidate:
    name: str
    files: Path  # its config and tokenizer
    weights: SourceWeights | Checkpoint
    run: Path | None

    def fingerprint(self) -> list[Any]:
        own = self.weights.manifest["checksum"] if isinstance(self.weights, Checkpoint) else self.weights.fingerprint()
        return [own, read_spec(self.files, training=False).values]

    def tokenizer(self) -> Any:
        return load_tokenizer(self.files)

    def stop_ids(self) -> set[int]:
        paths = [path for path in (self.files / "config.json", self.files / "generation_config.json") if path.exists()]
        return {token for path in paths for token in as_ids(read_json(path).get("eos_token_id"))}

    def load(self, device: torch.device, dtype: torch.dtype) -> Any:
        model = empty_model(read_spec(self.files, training=False)).to(dtype)
        allocate(model, device, device)
        if model.config.tie_word_embeddings:
            model.lm_head.weight = model.model.embed_tokens.weight
        parameters = dict(model.named_parameters())
        if isinstance(self.weights, Checkpoint):
            if problem := self.weights.damage():
                raise UserError(f"{self.weights.path} is damaged: {problem}. Use another checkpoint.")
            rounding = rounding_of(self.weights.manifest, str(dtype).removeprefix("torch."))  # as its export would be
            for name, parameter in parameters.items():
                parameter.detach().copy_(rounding.apply(name, read_weight(self.weights, name)))
        else:
            self.weights.check(model)
            self.weights.load_into(parameters)
        return model.eval()


def find_candidate(name: str) -> Candidate:
    path = Path(name).expanduser()
    state = RunFolder(path).state()
    if state is None and list_checkpoints(path) and not (path / "config.json").exists():
        state = "without its metadata"
    if state not in (None, "finished"):
        if not list_checkpoints(path):
            raise UserError(
                f"The run in {path} is {state}, and has no model or checkpoint yet. Wait for its first save."
            )
        log.warning(f"The run in {path} is {state}, so its newest checkpoint is used.")
    elif not (path / MANIFEST).exists() or (path / "config.json").exists():
        folder = fetch(name, weights=True)
        return Candidate(name, folder, SourceWeights(folder), path if state else None)
    checkpoint = named_checkpoint(path)
    run = checkpoint.path.absolute().parent
    return Candidate(
        str(checkpoint.path), checkpoint.path / ASSETS, checkpoint, run if RunFolder(run).metadata() else None
    )
