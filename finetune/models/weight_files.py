"""A model's weights files, of which each rank reads only the part that it holds."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from finetune.models.build import stored_buffers
from finetune.models.quantized.files import Quantized, find_quantized
from finetune.models.quantized.formats import Format
from finetune.models.stored_form import Pieces, buffer_key, is_passenger, stored_form
from finetune.support.errors import UserError
from finetune.support.files import read_json
from finetune.support.hashes import files_hash

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
UNTOUCHED = "model-untouched.safetensors"  # in an export, the source's tensors that do not train
_DERIVED = (".inv_freq", ".masked_bias", "attention.bias", "attn.bias")  # buffers that older versions saved


def grown_rows(read: Callable[[slice], torch.Tensor], stored: int, rows: int, span: slice) -> torch.Tensor:
    """Some rows of a table that has grown from `stored` rows. The new ones are the mean of the old.

    transformers draws them around that mean with a billionth of the old rows' covariance, which is the same model.
    """
    start, stop, _ = span.indices(rows)
    old = read(slice(min(start, stored - 1), min(max(stop, 1), stored))).float()[: max(0, min(stop, stored) - start)]
    if stop <= stored:
        return old
    pieces = (read(slice(at, min(at + 4096, stored))) for at in range(0, stored, 4096))
    mean = torch.stack([piece.double().sum(0) for piece in pieces]).sum(0) / stored
    return torch.cat([old, mean.float().expand(stop - max(start, stored), -1)])


class WeightFiles:
    """The safetensors files of a model's folder. `check` matches them with a model, and must come before `read`."""

    def __init__(self, folder: Path, cache_dir: str | None = None) -> None:
        self.folder, self.cache_dir = folder, cache_dir
        sharded = (folder / INDEX).exists() and not (folder / SINGLE_FILE).exists()  # transformers' order of preference
        names = set(read_json(folder / INDEX).get("weight_map", {}).values()) if sharded else {SINGLE_FILE}
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, list[int]] = {}
        self._in_float32: set[str] = set()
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
                        self._in_float32 |= {key} if file.get_slice(key).get_dtype() == "F32" else set()
            except (SafetensorError, OSError) as error:
                raise UserError(f"Cannot read {path}: {error}. Download the model again.") from error
        self.form: dict[str, Pieces] = {}  # parameter -> the stored tensors that hold it
        self.passengers: list[str] = []  # stored tensors that do not train, and that the export carries over
        self.embedding = ""  # the parameter's name
        config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
        self.vocabulary: int | None = (config.get("text_config") or config).get("vocab_size")
        self._grown: set[str] = set()  # tables to which the model adds rows, for new tokens
        self._aliases: dict[str, str] = {}  # of tied weights

        self.quantization = config.get("quantization_config") or config.get("text_config", {}).get(
            "quantization_config"
        )
        self._raw = dict(self.files)
        self.quantized: dict[str, Quantized] = find_quantized(self.quantization, self.shapes, self._read_raw)
        for key, tensor in self.quantized.items():  # from here on, each counts as one plain tensor
            path = self._raw[tensor.keys[0]]
            for part in tensor.keys:
                del self.files[part], self.shapes[part]
                self._in_float32.discard(part)
            self.files[key], self.shapes[key] = path, tensor.shape

    def _read_raw(self, key: str, span: slice | None = None) -> torch.Tensor:
        with safe_open(self._raw[key], "pt") as file:
            return file.get_tensor(key) if span is None else file.get_slice(key)[span]

    def stored(self, key: str, span: slice | None = None) -> torch.Tensor:
        return self.quantized[key].values(span or slice(None)) if key in self.quantized else self._read_raw(key, span)

    @property
    def paths(self) -> list[Path]:
        return list(self._raw.values())

    def format_of(self, name: str) -> Format | None:
        """That of a parameter which the files hold quantized, in whole blocks."""
        formats = {self.quantized[key].format if key in self.quantized else None for key, _ in self.form[name]}
        form, pieces = formats.pop(), self.form[name]
        is_whole = form and (len(pieces) == 1 or all(math.prod(shape) % form.block == 0 for _, shape in pieces))
        return form if form and is_whole and not formats and form.block_bytes % 4 == 0 else None

    def read_packed(self, name: str, blocks: slice) -> torch.Tensor:
        """Some blocks of such a parameter, as they are."""
        parts, at = [], 0
        for tensor in (self.quantized[key] for key, _ in self.form[name]):
            count = tensor.format.blocks(math.prod(tensor.shape))
            if (start := max(0, blocks.start - at)) < (stop := min(count, blocks.stop - at)):
                parts.append(tensor.packed(slice(start, stop)))
            at += count
        return torch.cat(parts)

    def check(self, model: Any, multimodal: bool = False) -> "WeightFiles":
        """Refuse files that do not hold exactly the weights of the model, which has no adapter."""
        self.form, body = stored_form(model, list(self.files))
        self._shapes = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
        names = {module: f"{name}.weight" for name, module in model.named_modules()}
        self.embedding, head = names[model.get_input_embeddings()], names[model.get_output_embeddings()]
        spare = self.files.keys() - {key for pieces in self.form.values() for key, _ in pieces}
        if head not in self.form:  # tied. The files may have it under either name, or both
            self._aliases[head], ((embedding, _),) = self.embedding, self.form[self.embedding]
            for key in [key for key in spare if f".{key}".endswith(f".{head}")]:
                if embedding not in self.files:
                    self._aliases[embedding] = key
                elif not self._are_equal(key, embedding):
                    raise UserError(
                        f"The config ties the head to the embedding, but {self.folder} holds {key} with other values. "
                        "To use that head, set tie_word_embeddings to false in config_overrides or in config.json."
                    )
                spare.remove(key)
        advice = "Check config_name and config_overrides."
        if head in self.form and self.form[head][0][0] not in self.files:
            advice = "If the embedding is the head, set tie_word_embeddings to true in config_overrides or config.json."
        for name, (key, shape) in ((name, piece) for name, pieces in self.form.items() for piece in pieces):
            has = self.shapes.get(key if key in self.files else self._aliases.get(key, ""))
            if name in (self.embedding, head) and has == [self.vocabulary, *shape[1:]] and has[0] < shape[0]:
                self._grown.add(name)
            elif has != shape:
                found = f"has the shape {has}" if has else "is missing"
                raise UserError(f"The config needs {key} of shape {shape}, but in {self.folder} it {found}. {advice}")
        spare = {key for key in spare if not key.endswith(_DERIVED) or (multimodal and not key.startswith(body))}
        buffers = {buffer_key(name, self.files) for name in stored_buffers(model)}
        spare |= buffers
        for key in sorted(spare - buffers):
            if not is_passenger(model, key, body, multimodal) or key.endswith(head):
                raise UserError(f"{self.folder} holds {key}, for which the config has no place. {advice}")
        self.passengers = sorted(spare)
        return self

    def _are_equal(self, first: str, second: str) -> bool:
        pieces = (slice(start, start + 4096) for start in range(0, self.shapes[first][0], 4096))
        return self.shapes[first] == self.shapes[second] and all(
            torch.equal(self.stored(first, rows).float(), self.stored(second, rows).float()) for rows in pieces
        )

    @property
    def kept_in_float32(self) -> list[str]:
        """The parameters that a 16-bit model stores in fp32, because rounding would harm them."""
        found = [name for name, ((key, _), *_) in self.form.items() if self._aliases.get(key, key) in self._in_float32]
        return [] if self.embedding in found else found

    @property
    def stored_table(self) -> list[int]:
        """The shape of the embedding in the files."""
        ((key, _),) = self.form[self.embedding]
        return self.shapes[self._aliases.get(key, key)]

    def shape(self, name: str) -> list[int]:
        return self._shapes[name if name in self.form else self._aliases[name]]

    def read(self, name: str, span: slice = slice(None)) -> torch.Tensor:
        """Some of a parameter's first axis."""
        if (own := name if name in self.form else self._aliases[name]) in self._grown:
            ((key, (rows, _)),) = self.form[own]
            key = self._aliases.get(key, key)
            return grown_rows(lambda some: self.stored(key, some), self.shapes[key][0], rows, span)
        (count, *rest), parts, at = self.shape(name), [], 0
        start, stop = (bound * math.prod(rest) for bound in span.indices(count)[:2])  # in values
        for key, shape in self.form[own]:
            row = math.prod(shape[1:])
            some = slice(max(0, start - at) // row, min(shape[0], max(0, stop - at) // row))
            if some.start < some.stop:
                parts.append(self.stored(key if key in self.files else self._aliases[key], some).flatten())
            at += math.prod(shape)
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(-1, *rest) if parts else torch.empty(0, *rest)

    def fingerprint(self, sampled: bool = False) -> str:
        """Return a hash of every byte. Some stored runs know their model by a `sampled` hash of each tensor's ends."""
        if not sampled:
            return files_hash(self.paths, self.cache_dir)
        hasher = xxhash.xxh3_64()
        for key in sorted(key for key in self.files if self.shapes[key]):
            count = self.shapes[key][0]
            for span in (slice(0, 1), slice(count - 1, count)):
                hasher.update(self.stored(key, span).float().numpy().tobytes())
        return hasher.hexdigest()
