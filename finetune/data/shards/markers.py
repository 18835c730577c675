"""The check, before step 1, that an activated adapter's marker comes before the targets of every document."""

import contextlib
from dataclasses import replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from finetune.batching.markers import marker_start
from finetune.data.shards.mixture import Dataset
from finetune.data.tokenizer import has_tokenizer, load_tokenizer
from finetune.support.console import command
from finetune.support.errors import UserError
from finetune.support.files import atomic_file, cache_entry, digest

_SHOWN = 24  # tokens


def _scan(dataset: Dataset, marker: tuple[int, ...]) -> np.ndarray:
    """For each document, where the adapter starts and where the first target is."""
    path = dataset.shards.cache / "markers" / f"{digest([dataset.index.fingerprint, dataset.use_mask, marker])}.npy"
    was_there = path.exists()
    with contextlib.suppress(OSError, ValueError, EOFError):  # one that is damaged is made again
        if (found := np.load(path, allow_pickle=False)).shape == (2, len(dataset.index.row)):
            return found
    with cache_entry(path) as missing:
        if not missing and not was_there:  # another rank has just made it
            return np.load(path, allow_pickle=False)
        rows = tqdm(range(len(dataset.shards)), "Finding markers", unit="row", delay=2, disable=None)
        pairs = [(marker_start(ids, marker), mask.argmax()) for row in rows for ids, mask in dataset.documents(row)]
        with atomic_file(path) as file:
            np.save(file, found := np.array(pairs, np.int64).T)
    return found


def with_marker(dataset: Dataset, marker: tuple[int, ...], tokenizer_folder: Path) -> Dataset:
    """The dataset with each document's count of adapted tokens. PEFT would run a bad one as the base model."""
    (start, first_target), index, trains = _scan(dataset, marker), dataset.index, dataset.targets > 0
    lacks = trains & (start == index.length)
    early = trains & ~lacks & (first_target <= start)
    if not (lacks | early).any():
        return replace(dataset, adapted=index.length - start)

    def show(ids: np.ndarray) -> str:
        if not has_tokenizer(tokenizer_folder):
            return str(ids.tolist())
        tokenizer = load_tokenizer(tokenizer_folder)
        return str([tokenizer.decode([token]) for token in ids.tolist()])

    document = int((lacks | early).argmax())
    row, target = int(index.row[document]), int(first_target[document])
    ids, _ = dataset.documents(row)[document - int(index.row.searchsorted(row))]
    raise UserError(
        f"Of the {np.count_nonzero(trains):,} documents in {dataset.shards.location}, {np.count_nonzero(lacks):,} lack "
        f"the adapter's marker, and {np.count_nonzero(early):,} have targets before its last occurrence. The adapter "
        f"could not learn those.\n  The marker's tokens: {show(np.array(marker))}\n"
        f"  Before the first target in row {row}: {show(ids[max(0, target - _SHOWN) : target])}\n"
        f"  To see it whole: {command('inspect', dataset.shards.location, '--row', row)}\n"
        "Give alora_invocation_string a text that has the same tokens alone as in the data, such as the header of the "
        "assistant's turn. Pack chats of several turns with --last_turn_only."
    )
