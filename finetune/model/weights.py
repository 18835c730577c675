"""Build a model without weights, then read into it only the part of each tensor that this rank holds."""

from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from finetune.errors import UserError
from finetune.model.config import ModelSpec
from finetune.storage import read_json

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
_HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def empty_model(spec: ModelSpec) -> Any:
    """The stock Hugging Face model in fp32, on the meta device."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(spec.config(), dtype=torch.float32)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor, sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_span(tensor: torch.Tensor) -> slice:
    """Which part of the whole tensor's first axis `local` holds."""
    start = 0
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        start = min(len(tensor), -(-len(tensor) // mesh.size(mesh.ndim - 1)) * mesh.get_local_rank(mesh.ndim - 1))
    return slice(start, start + len(local(tensor)))


def allocate(model: Any, storage: torch.device, compute: torch.device) -> None:
    model.to_empty(device=storage)
    # Rotary frequencies are in no weights file, and `to_empty` has left garbage in their place.
    model.model.rotary_emb = type(model.model.rotary_emb)(config=model.config).to(compute)


class SourceWeights:
    """The safetensors files of a model's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        sharded = (folder / INDEX).exists() and not (folder / SINGLE_FILE).exists()  # transformers' order of preference
        names = set(read_json(folder / INDEX).get("weight_map", {}).values()) if sharded else {SINGLE_FILE}
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, list[int]] = {}
        for path in (folder / name for name in sorted(names)):
            if not path.exists():
                raise UserError(
                    f"{path} is missing. Download the model again. If it has only .bin files, which are pickles and "
                    "can run code, convert them to safetensors first."
                )
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (not a mapping)
                        self.files[key], self.shapes[key] = path, file.get_slice(key).get_shape()
            except (SafetensorError, OSError) as error:
                raise UserError(f"Cannot read {path}: {error}. Download the model again.") from error
        if EMBEDDING not in self.files and _HEAD in self.files:  # tied weights saved under the head's name
            self.shapes[EMBEDDING] = self.shapes[_HEAD]

    def read(self, name: str, span: slice) -> torch.Tensor:
        name = name if name in self.files else _HEAD
        if span.start == span.stop:
            return torch.empty(0, *self.shapes[name][1:])
        with safe_open(self.files[name], "pt") as file:
            return file.get_slice(name)[span]

    def check(self, model: Any) -> None:
        wanted = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
        advice = "Check config_name and config_overrides."
        for name, shape in wanted.items():
            if self.shapes.get(name) != shape:
                found = f"has the shape {self.shapes[name]}" if name in self.shapes else "is missing"
                raise UserError(f"The config needs {name} of shape {shape}, but in {self.folder} it {found}. {advice}")
        for name in self.files.keys() - wanted.keys():
            spare_copy = name == _HEAD and torch.equal(*(self.read(n, slice(0, 1)) for n in (_HEAD, EMBEDDING)))
            if not spare_copy and not name.endswith("rotary_emb.inv_freq"):
                raise UserError(f"{self.folder} holds {name}, for which the config has no place. {advice}")

    def fingerprint(self) -> str:
        """A hash of both ends of every tensor, so that it is quick and is the same wherever the model is moved."""
        hasher = xxhash.xxh3_64()
        for name in sorted(self.files):
            count = self.shapes[name][0]
            for span in (slice(0, 1), slice(count - 1, count)):
                hasher.update(self.read(name, span).float().numpy().tobytes())
        return hasher.hexdigest()

    def load_into(self, parameters: dict[str, torch.nn.Parameter]) -> None:
        for name, parameter in parameters.items():
            local(parameter).copy_(self.read(name, local_span(parameter)))
