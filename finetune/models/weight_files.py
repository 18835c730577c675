"""A model's weight files, of which each rank reads only the part that it holds.

`WeightFiles` first lists the stored tensors, and presents each quantized one as a single plain tensor. `check` then
works out which stored tensors hold each parameter of a model. After that, `read` gives any range of a parameter.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from finetune.models.build import stored_buffers
from finetune.models.config import quantization_in
from finetune.models.quantized.files import Quantized, find_quantized
from finetune.models.quantized.formats import Format
from finetune.models.stored_form import Pieces, buffer_key, is_carried_over, stored_form
from finetune.support.errors import UserError
from finetune.support.files import read_json
from finetune.support.hashes import files_hash
from finetune.support.hub import weight_file_names

UNTOUCHED = "model-untouched.safetensors"  # In an export, this file holds the source's tensors that do not train.
# Older versions of transformers saved these buffers, which a model computes by itself.
_DERIVED = (".inv_freq", ".masked_bias", "attention.bias", "attn.bias")
_ROWS_AT_ONCE = 4096


def grown_rows(read: Callable[[slice], torch.Tensor], stored: int, rows: int, span: slice) -> torch.Tensor:
    """Return the weight rows `span` of a table that has grown from `stored` to `rows` rows, in fp32.

    Each new row is the mean of the old rows, which `read` gives. transformers draws new rows around that mean with a
    billionth of the old rows' covariance, which is the same model.
    """
    start, stop, _ = span.indices(rows)
    old_count = max(0, min(stop, stored) - start)
    # At least one row is read, so that even an empty result has the table's width.
    readable = slice(min(start, stored - 1), min(max(stop, 1), stored))
    old = read(readable).float()[:old_count]
    if stop <= stored:
        return old
    tiles = (read(slice(first, min(first + _ROWS_AT_ONCE, stored))) for first in range(0, stored, _ROWS_AT_ONCE))
    mean = torch.stack([tile.double().sum(0) for tile in tiles]).sum(0) / stored
    new_count = stop - max(start, stored)
    return torch.cat([old, mean.float().expand(new_count, -1)])


class WeightFiles:
    """The safetensors files of a model's folder. `check` matches them with a model, and must come before `read`.

    Here a `key` names a stored tensor, and a `name` names a parameter of the model in memory.
    """

    def __init__(self, folder: Path, cache_dir: str | None = None) -> None:
        self.folder = folder
        self.cache_dir = cache_dir
        self.files: dict[str, Path] = {}  # The file of each stored tensor.
        self.shapes: dict[str, list[int]] = {}  # The shape of each stored tensor.
        self._in_float32: set[str] = set()
        for file_name in sorted(weight_file_names(folder)):
            self._list_tensors(folder / file_name)

        # `check` fills these in.
        self.form: dict[str, Pieces] = {}  # The stored tensors that hold each parameter.
        self.passengers: list[str] = []  # The stored tensors that do not train, and that the export carries over.
        self.embedding = ""  # The name of the embedding's parameter.
        self._grown: set[str] = set()  # The tables to which the model adds weight rows, for new tokens.
        self._aliases: dict[str, str] = {}  # For a tied weight, the other name under which its values lie.

        config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
        self.vocabulary: int | None = (config.get("text_config") or config).get("vocab_size")
        self.quantization = quantization_in(config)
        self._raw = dict(self.files)  # This keeps the codes and scales of quantized tensors, which `files` loses.
        self.quantized: dict[str, Quantized] = find_quantized(self.quantization, self.shapes, self._read_raw)
        self._list_quantized_as_plain()

    def _list_tensors(self, path: Path) -> None:
        if not path.exists():
            raise UserError(
                f"{path} is missing. Download the model again. If it has only .bin files, which are pickles and "
                "can run code, convert them to safetensors first."
            )
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (The file is not a mapping.)
                    self.files[key] = path
                    self.shapes[key] = file.get_slice(key).get_shape()
                    if file.get_slice(key).get_dtype() == "F32":
                        self._in_float32.add(key)
        except (SafetensorError, OSError) as error:
            raise UserError(f"Cannot read {path}: {error}. Download the model again.") from error

    def _list_quantized_as_plain(self) -> None:
        """List each quantized tensor as one plain tensor, in place of its codes and scales."""
        for key, tensor in self.quantized.items():
            for part in tensor.keys:
                del self.files[part]
                del self.shapes[part]
                self._in_float32.discard(part)
            self.files[key] = self._raw[tensor.keys[0]]
            self.shapes[key] = tensor.shape

    def _read_raw(self, key: str, span: slice | None = None) -> torch.Tensor:
        with safe_open(self._raw[key], "pt") as file:
            return file.get_tensor(key) if span is None else file.get_slice(key)[span]

    def stored(self, key: str, span: slice | None = None) -> torch.Tensor:
        """Return a stored tensor, or a range of its first axis. A quantized tensor is dequantized to fp32."""
        if key in self.quantized:
            return self.quantized[key].values(span or slice(None))
        return self._read_raw(key, span)

    @property
    def paths(self) -> list[Path]:
        return list(self._raw.values())

    def format_of(self, name: str) -> Format | None:
        """Return a parameter's format, if the files hold all of the parameter in one format and in whole blocks."""
        parts = self.form[name]
        formats = {self.quantized[key].format if key in self.quantized else None for key, _ in parts}
        form = formats.pop()
        if not form or formats:
            return None
        has_whole_blocks = len(parts) == 1 or all(math.prod(shape) % form.block == 0 for _, shape in parts)
        return form if has_whole_blocks and form.block_bytes % 4 == 0 else None

    def read_packed(self, name: str, blocks: slice) -> torch.Tensor:
        """Return some blocks of a parameter that has a `format_of`, still quantized, as (blocks, bytes)."""
        parts = []
        offset = 0  # The number of blocks in the earlier stored tensors.
        for key, _ in self.form[name]:
            tensor = self.quantized[key]
            count = tensor.format.blocks(math.prod(tensor.shape))
            start = max(0, blocks.start - offset)
            stop = min(count, blocks.stop - offset)
            if start < stop:
                parts.append(tensor.packed(slice(start, stop)))
            offset += count
        return torch.cat(parts)

    def check(self, model: Any, multimodal: bool = False) -> "WeightFiles":
        """Refuse files that do not hold exactly the weights of `model`, which must have no adapter."""
        self.form, body = stored_form(model, list(self.files))
        self._shapes = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
        weight_names = {module: f"{name}.weight" for name, module in model.named_modules()}
        self.embedding = weight_names[model.get_input_embeddings()]
        head = weight_names[model.get_output_embeddings()]
        spare = self.files.keys() - {key for parts in self.form.values() for key, _ in parts}

        advice = "Check config_name and config_overrides."
        if head not in self.form:
            spare -= self._tie_head(head, spare)
        elif self.form[head][0][0] not in self.files:
            advice = "If the embedding is the head, set tie_word_embeddings to true in config_overrides or config.json."
        self._check_shapes(head, advice)

        # Derived buffers are dropped, except those of a vision tower, which is carried over as it is.
        spare = {key for key in spare if not key.endswith(_DERIVED) or (multimodal and not key.startswith(body))}
        buffers = {buffer_key(name, self.files) for name in stored_buffers(model)}
        for key in sorted(spare - buffers):
            if not is_carried_over(model, key, body, multimodal) or key.endswith(head):
                raise UserError(f"{self.folder} holds {key}, for which the config has no place. {advice}")
        self.passengers = sorted(spare | buffers)
        return self

    def _tie_head(self, head: str, spare: set[str]) -> set[str]:
        """Make the head an alias of the embedding, and return the keys among `spare` that hold the head.

        The files may have a tied table under the embedding's name, under the head's name, or under both.
        """
        self._aliases[head] = self.embedding
        ((embedding_key, _),) = self.form[self.embedding]
        head_keys = [key for key in spare if f".{key}".endswith(f".{head}")]
        for key in head_keys:
            if embedding_key not in self.files:
                self._aliases[embedding_key] = key
            elif not self._are_equal(key, embedding_key):
                raise UserError(
                    f"The config ties the head to the embedding, but {self.folder} holds {key} with other values. "
                    "To use that head, set tie_word_embeddings to false in config_overrides or in config.json."
                )
        return set(head_keys)

    def _check_shapes(self, head: str, advice: str) -> None:
        """Refuse a stored tensor that is missing or has the wrong shape. Only the embedding and the head may grow."""
        for name, parts in self.form.items():
            is_table = name in (self.embedding, head)
            for key, shape in parts:
                stored_key = key if key in self.files else self._aliases.get(key, "")
                actual = self.shapes.get(stored_key)
                if is_table and actual == [self.vocabulary, *shape[1:]] and actual[0] < shape[0]:
                    self._grown.add(name)
                elif actual != shape:
                    problem = f"has the shape {actual}" if actual else "is missing"
                    raise UserError(
                        f"The config needs {key} of shape {shape}, but in {self.folder} it {problem}. {advice}"
                    )

    def _are_equal(self, first: str, second: str) -> bool:
        spans = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, self.shapes[first][0], _ROWS_AT_ONCE))
        if self.shapes[first] != self.shapes[second]:
            return False
        return all(torch.equal(self.stored(first, span).float(), self.stored(second, span).float()) for span in spans)

    @property
    def kept_in_float32(self) -> list[str]:
        """The parameters that a 16-bit model stores in fp32, because rounding would harm them."""
        names = []
        for name, parts in self.form.items():
            key, _ = parts[0]
            if self._aliases.get(key, key) in self._in_float32:
                names.append(name)
        # If even the embedding is in fp32, this is no 16-bit model.
        return [] if self.embedding in names else names

    @property
    def stored_table(self) -> list[int]:
        """The shape of the embedding in the files."""
        ((key, _),) = self.form[self.embedding]
        return self.shapes[self._aliases.get(key, key)]

    def shape(self, name: str) -> list[int]:
        """Return the shape that a parameter has in the model."""
        return self._shapes[self._without_alias(name)]

    def _without_alias(self, name: str) -> str:
        """Return the name under which `form` lists a parameter. For a tied head, that is the embedding's name."""
        return name if name in self.form else self._aliases[name]

    def read(self, name: str, span: slice = slice(None)) -> torch.Tensor:
        """Return a range of a parameter's first axis."""
        name = self._without_alias(name)
        if name in self._grown:
            ((key, (rows, _)),) = self.form[name]
            key = self._aliases.get(key, key)
            return grown_rows(lambda some: self.stored(key, some), self.shapes[key][0], rows, span)

        # The parameter is its stored tensors, flattened and laid end to end. So positions are counted in values.
        count, *rest = self.shape(name)
        first_row, end_row, _ = span.indices(count)
        start = first_row * math.prod(rest)
        stop = end_row * math.prod(rest)
        parts = []
        offset = 0
        for key, shape in self.form[name]:
            width = math.prod(shape[1:])
            low = max(0, start - offset) // width
            high = min(shape[0], max(0, stop - offset) // width)
            if low < high:
                stored_key = key if key in self.files else self._aliases[key]
                parts.append(self.stored(stored_key, slice(low, high)).flatten())
            offset += math.prod(shape)
        if not parts:
            return torch.empty(0, *rest)
        flat = torch.cat(parts) if len(parts) > 1 else parts[0]
        return flat.view(-1, *rest)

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
