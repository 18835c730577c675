"""This module checks, before step 1, that an activated adapter's marker comes before the targets of every document.

The marker is the adapter's invocation tokens. The adapter acts only from the marker's last occurrence on.
"""

from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
from tqdm import tqdm

from finetune.batching.markers import marker_start
from finetune.data.shards.mixture import Dataset
from finetune.data.tokenizer import load_tokenizer
from finetune.support.console import command
from finetune.support.errors import UserError
from finetune.support.store import KeyedStore

_SHOWN = 24  # An error shows this many tokens before the first target.


def _scan(dataset: Dataset, marker: tuple[int, ...]) -> np.ndarray:
    """Return a (2, documents) array: where the adapter starts in each document, and where the first target is."""

    def write(file: IO[bytes]) -> None:
        rows = tqdm(range(len(dataset.shards)), "Finding markers", unit="row", delay=2, disable=None)
        pairs = [(marker_start(ids, marker), mask.argmax()) for row in rows for ids, mask in dataset.documents(row)]
        np.save(file, np.array(pairs, np.int64).T)

    def read(path: Path) -> np.ndarray:
        return np.load(path, allow_pickle=False).reshape(2, len(dataset.index.row))

    key = [dataset.index.fingerprint, dataset.use_mask, marker]
    return KeyedStore(dataset.shards.cache / "markers").get(key, ".npy", write, read)


def with_marker(dataset: Dataset, marker: tuple[int, ...], tokenizer_folder: Path | None) -> Dataset:
    """Return the dataset with each document's count of adapted tokens.

    A document whose targets do not all follow a marker is refused, since PEFT would run those as the base model.

    Args:
        tokenizer_folder: If this is given, an error shows tokens as text instead of as ids.
    """
    index = dataset.index
    start, first_target = _scan(dataset, marker)
    trains = dataset.targets > 0
    lacks = trains & (start == index.length)
    early = trains & ~lacks & (first_target <= start)
    is_bad = lacks | early
    if not is_bad.any():
        return replace(dataset, adapted=index.length - start)

    def show(ids: np.ndarray) -> str:
        if not tokenizer_folder:
            return str(ids.tolist())
        tokenizer = load_tokenizer(tokenizer_folder)
        return str([tokenizer.decode([token]) for token in ids.tolist()])

    document = int(is_bad.argmax())
    row = int(index.row[document])
    target = int(first_target[document])
    first_of_row = int(index.row.searchsorted(row))
    ids, _ = dataset.documents(row)[document - first_of_row]
    raise UserError(
        f"Of the {np.count_nonzero(trains):,} documents in {dataset.shards.location}, {np.count_nonzero(lacks):,} lack "
        f"the adapter's marker, and {np.count_nonzero(early):,} have targets before its last occurrence. The adapter "
        f"could not learn those.\n  The marker's tokens: {show(np.array(marker))}\n"
        f"  Before the first target in row {row}: {show(ids[max(0, target - _SHOWN) : target])}\n"
        f"  To see it whole: {command('inspect', dataset.shards.location, '--row', row)}\n"
        "Give alora_invocation_string a text that has the same tokens alone as in the data, such as the header of the "
        "assistant's turn. Pack chats of several turns with --last_turn_only."
    )
