"""Storage for `torch.distributed.checkpoint`: safetensors files, indexed in our JSON manifest.

torch's own storage pickles its index, so opening a checkpoint could run code, and its layout is torch's to change.
Planning, the removal of replicas and resharding all stay torch's.

Each rank writes its shards into separate files. For each tensor, the manifest lists the stored shards under `pieces`,
each with its file, its offsets and its sizes.
"""

import json
import math
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import xxhash
from safetensors import safe_open
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.futures import Future

from finetune.models.checkpoint.format import Checkpoint
from finetune.models.shards import Shard
from finetune.support.errors import UserError
from finetune.support.files import atomic_file

_CODES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


def write_safetensors(
    path: Path, shapes: dict[str, list[int]], dtype: Callable[[str], torch.dtype], tensor: Callable[[str], torch.Tensor]
) -> dict[str, Any]:
    """Write a safetensors file, and return its size and checksum.

    This holds one tensor at a time, where the library wants them all at once.

    Args:
        shapes: The shape of each tensor, in the order of writing.
        dtype: Returns the type in which a tensor is stored.
        tensor: Returns a tensor's values. It is called once for each name.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        start = end
        end += math.prod(shape) * dtype(name).itemsize
        header[name] = {"dtype": _CODES[dtype(name)], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # The data then begins at a multiple of 8 bytes.
    head = struct.pack("<Q", len(text)) + text
    checksum = xxhash.xxh3_64(head)
    with atomic_file(path) as file:
        file.write(head)
        for name in shapes:
            data = tensor(name).to("cpu", dtype(name)).contiguous().view(-1).view(torch.uint8).numpy().data
            file.write(data)
            checksum.update(data)
    return {"size": len(head) + end, "xxh3_64": checksum.hexdigest()}


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


class _Passive:
    """The parts of torch's storage interface where ours has nothing to do."""

    def reset(self, *args: Any, **kwargs: Any) -> None:
        pass

    set_up_storage_writer = set_up_storage_reader = finish = reset

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    prepare_global_plan = prepare_local_plan

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class Share(_Passive, dcp.StorageWriter):  # type: ignore[misc]
    """The shards that one rank saves.

    torch calls `write_data`, which only collects the shards. `write` then stores them. It needs no collective, so it
    can run on a thread while training goes on.
    """

    def __init__(self, rank: int, copy: bool) -> None:
        self.rank = rank
        self.copy = copy  # If True, the shards are copied to the host as they are collected.
        self.tensors: dict[str, torch.Tensor] = {}
        self.pieces: dict[str, dict[str, Any]] = {}  # The manifest's entry for each shard.

    def write_data(self, plan: Any, planner: Any) -> Future[Any]:
        for item in plan.items:
            name = item.index.fqn
            tensor = planner.resolve_data(item).detach()
            if not tensor.numel():
                continue
            self.tensors[name] = tensor.to("cpu", copy=True) if self.copy else tensor
            kind = "model" if name.startswith("weight/") else "optimizer"
            self.pieces[name] = {
                "file": f"{kind}-{self.rank:05}.safetensors",
                "offsets": list(item.tensor_data.chunk.offsets),
                "sizes": list(tensor.shape),
            }
        return _done([])

    def write(self, folder: Path) -> dict[str, Any]:
        """Write the shards, and return each file's size and checksum. A shard is released once it is written."""
        files = {}
        for file in sorted({entry["file"] for entry in self.pieces.values()}):
            names = [name for name in self.tensors if self.pieces[name]["file"] == file]
            shapes = {name: list(self.tensors[name].shape) for name in names}
            files[file] = write_safetensors(folder / file, shapes, lambda _: torch.float32, self.tensors.pop)
        return files


class _Reader(_Passive, dcp.StorageReader):  # type: ignore[misc]
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.folder = checkpoint.path
        self.tensors = checkpoint.manifest["tensors"]

    def read_metadata(self) -> Metadata:  # type: ignore[override]
        def describe(shape: list[int], pieces: list[dict[str, Any]]) -> Any:
            boxes = [ChunkStorageMetadata(torch.Size(box["offsets"]), torch.Size(box["sizes"])) for box in pieces]
            return TensorStorageMetadata(TensorProperties(dtype=torch.float32), torch.Size(shape), boxes)

        return Metadata({name: describe(**entry) for name, entry in self.tensors.items()})

    def read_data(self, plan: Any, planner: Any) -> Future[Any]:
        for item in plan.items:
            if not math.prod(item.lengths):
                continue
            name = item.storage_index.fqn
            offsets = list(item.storage_index.offset)
            entry = next(entry for entry in self.tensors[name]["pieces"] if entry["offsets"] == offsets)
            starts_and_sizes = zip(item.storage_offsets, item.lengths, strict=True)
            spans = tuple(slice(start, start + size) for start, size in starts_and_sizes)
            with safe_open(self.folder / entry["file"], "pt") as file:
                planner.resolve_tensor(item).detach().copy_(file.get_slice(name)[spans])
        return _done(None)


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*single process.*")
        yield


def plan_save(state: dict[str, torch.Tensor], rank: int, group: Any, copy: bool) -> Share:
    """Agree with the other ranks of `group` on who saves what, and return this rank's share. Nothing is written yet."""
    share = Share(rank, copy)
    dcp.save(state, storage_writer=share, process_group=group)
    return share


def load_tensors(checkpoint: Checkpoint, state: dict[str, torch.Tensor]) -> None:
    """Fill this rank's part of each tensor, whatever layout saved them."""
    for name, tensor in state.items():
        stored = checkpoint.manifest["tensors"].get(name, {}).get("shape")
        if stored != list(tensor.shape):
            raise UserError(
                f"The model needs {name} of shape {list(tensor.shape)}, but {checkpoint.path} has {stored or 'none'}. "
                "Its optimizer's state fits only the model that it was trained as."
            )
    with _quietly():
        dcp.load(state, storage_reader=_Reader(checkpoint), no_dist=True)


def read_weight(checkpoint: Checkpoint, parameter: str, span: slice = slice(None)) -> torch.Tensor:
    """Return a range of a weight's first axis, on the host, from whichever stored shards overlap that range."""
    name = f"weight/{parameter}"
    entry = checkpoint.manifest["tensors"][name]
    start, stop, _ = span.indices(entry["shape"][0])
    result = torch.empty(stop - start, *entry["shape"][1:])
    for stored in entry["pieces"]:
        shard = Shard(tuple(entry["shape"]), tuple(stored["offsets"]), tuple(stored["sizes"]))
        low = max(start, shard.rows.start)
        high = min(stop, shard.rows.stop)
        if low < high:
            in_result = slice(low - start, high - start)
            in_shard = slice(low - shard.rows.start, high - shard.rows.start)
            with safe_open(checkpoint.path / stored["file"], "pt") as file:
                shard.crop(result[in_result]).copy_(file.get_slice(name)[in_shard])
    return result


def write_listed(path: Path, data: bytes) -> dict[str, Any]:
    """Write a small file, and return its size and checksum."""
    with atomic_file(path) as file:
        file.write(data)
    return {"size": len(data), "xxh3_64": xxhash.xxh3_64_hexdigest(data)}
