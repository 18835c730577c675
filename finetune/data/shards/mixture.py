"""The datasets of a run: `PATH`, `PATH#repeats` or `PATH@share`, opened and checked against the model."""

import math
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from finetune.data.shards.index import Index, cached_index
from finetune.data.shards.mds import BASIC_COLUMNS
from finetune.data.shards.reader import Shards
from finetune.support.errors import UserError
from finetune.support.limits import ROWS_PER_EPOCH


@dataclass(frozen=True)
class Dataset:
    shards: Shards
    index: Index
    use_mask: bool
    sign: str = ""  # "#", "@" or nothing
    weight: float = 1.0
    adapted: np.ndarray | None = None  # per document, the tokens from an activated adapter's marker on

    @property
    def targets(self) -> np.ndarray:
        """Per document."""
        return self.index.targets if self.use_mask else self.index.length - 1

    def per_row(self, unit: str) -> float:
        """The mean number of rows, tokens or targets in a row."""
        return (
            1.0
            if unit == "rows"
            else (self.targets if unit == "targets" else self.index.length).sum() / len(self.shards)
        )

    def documents(self, row: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each document's ids, and which of them are targets."""
        return self.shards[row].documents(self.use_mask)

    def row_units(self, group_size: int) -> np.ndarray:
        """Rows with the same label stay in one step: always for named units and pairs, and otherwise with grouping."""
        return self.index.row_units(named_only=group_size == 1 and "pair" not in self.index.columns)

    def check_vocabulary(self, size: int) -> None:
        row = int(self.index.row_max_id.argmax())
        if self.index.row_max_id[row] >= size:
            raise UserError(
                f"{self.shards.where(row)}: the token id {self.index.row_max_id[row]} is beyond the model's vocabulary "
                f"of {size}. Pack the data with this model's tokenizer."
            )


def split_weight(entry: str) -> tuple[str, str, float]:
    match = re.fullmatch(r"(.+)([@#])([-+]?[\d.]+(?:[eE][-+]?\d+)?)", entry)
    if not match or os.path.isdir(entry):
        return entry, "", 1.0
    try:
        weight = float(match[3])
    except ValueError:
        weight = math.nan
    if not 0 < weight < math.inf:
        raise UserError(f"'{entry}' needs a positive number after its '{match[2]}'.")
    return match[1], match[2], weight


def open_dataset(entry: str, cache: Path, apply_masks: bool | None = None) -> Dataset:
    location, sign, weight = split_weight(entry)
    shards = Shards(location, cache)
    if apply_masks and not shards.has_mask:
        raise UserError(
            f"apply_instruct_masks is on, but {location} has no 'mask' column. "
            "Pack the data with `finetune pack`, or set apply_instruct_masks false to train on every token."
        )
    return Dataset(shards, cached_index(shards), shards.has_mask and apply_masks is not False, sign, weight)


def with_basic_columns(dataset: Dataset, apply_masks: bool | None, groups_by_tokens_alone: bool) -> Dataset:
    """Read a dataset as if it had no columns but the basic four. Some stored runs got their order of rows so."""
    shards = Shards(dataset.shards.location, dataset.shards.cache, BASIC_COLUMNS)
    index = cached_index(shards, groups_by_tokens_alone)
    return replace(dataset, shards=shards, index=index, use_mask=shards.has_mask and apply_masks is not False)


def rows_per_epoch(datasets: list[Dataset], unit: str = "rows") -> list[int]:
    """With shares, which are of `unit`, an epoch has as many rows as the datasets have together."""
    sizes = np.array([len(dataset.shards) for dataset in datasets])
    weights = np.array([dataset.weight for dataset in datasets])
    shares = [dataset.sign == "@" for dataset in datasets]
    if not any(shares) and (sizes * weights).sum() > ROWS_PER_EPOCH:
        raise UserError(
            f"With its repeats, an epoch has more than {ROWS_PER_EPOCH:,} rows, which is the limit. Lower them."
        )
    if all(shares):
        weights = weights / [dataset.per_row(unit) for dataset in datasets]
        exact = weights / weights.sum() * sizes.sum()
        counts = np.floor(exact).astype(int)
        counts[np.argsort(counts - exact, kind="stable")[: sizes.sum() - counts.sum()]] += 1  # largest remainders
    elif any(shares):
        raise UserError("Some datasets have a share (PATH@p) and some do not. Give each one a share, or none.")
    else:
        counts = np.rint(sizes * weights).astype(int)
    if not counts.all():
        starved = datasets[int(counts.argmin())].shards.location
        raise UserError(f"The weight of {starved} rounds to no rows per epoch. Raise it, or remove the dataset.")
    return [int(count) for count in counts]
