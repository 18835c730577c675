"""This module opens the datasets of a run, and says how many rows of each an epoch has.

A recipe names a dataset as `PATH`, as `PATH#repeats` to repeat it in each epoch, or as `PATH@share` to give it a share
of the mixture.
"""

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
    """Shards with their index, and the way in which a run uses them."""

    shards: Shards
    index: Index
    use_mask: bool
    sign: str = ""  # This is "#" if the weight counts repeats, "@" if it is a share, and empty if none was given.
    weight: float = 1.0
    # (documents,) With an activated adapter, this counts each document's tokens from the marker on.
    adapted: np.ndarray | None = None

    @property
    def targets(self) -> np.ndarray:
        """This is the number of targets in each document."""
        return self.index.targets if self.use_mask else self.index.length - 1

    def per_row(self, unit: str) -> float:
        """Return the mean number of "rows", "tokens" or "targets" in a row."""
        if unit == "rows":
            return 1.0
        counts = self.targets if unit == "targets" else self.index.length
        return counts.sum() / len(self.shards)

    def documents(self, row: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the ids of each document in a row, and which of them are targets."""
        return self.shards[row].documents(self.use_mask)

    def row_units(self, group_size: int) -> np.ndarray:
        """Return a label for each row. Rows with the same label stay in one step.

        Named units and pairs always stay together. Other units do so only if rows are grouped, by a size above 1.
        """
        named_only = group_size == 1 and "pair" not in self.index.columns
        return self.index.row_units(named_only)

    def check_vocabulary(self, size: int) -> None:
        """Refuse a token id that a model with `size` tokens does not have."""
        row = int(self.index.row_max_id.argmax())
        if self.index.row_max_id[row] >= size:
            raise UserError(
                f"{self.shards.where(row)}: the token id {self.index.row_max_id[row]} is beyond the model's vocabulary "
                f"of {size}. Pack the data with this model's tokenizer."
            )


def split_weight(entry: str) -> tuple[str, str, float]:
    """Return an entry's location, sign and weight. A folder whose name only looks like a weight is left whole."""
    match = re.fullmatch(r"(.+)([@#])([-+]?[\d.]+(?:[eE][-+]?\d+)?)", entry)
    if not match or os.path.isdir(entry):
        return entry, "", 1.0
    location, sign, number = match.groups()
    try:
        weight = float(number)
    except ValueError:
        weight = math.nan
    if not 0 < weight < math.inf:
        raise UserError(f"'{entry}' needs a positive number after its '{sign}'.")
    return location, sign, weight


def open_dataset(entry: str, cache: Path, apply_masks: bool | None = None) -> Dataset:
    """Open one of a recipe's datasets. If `apply_masks` is None, a mask is used wherever the shards have one."""
    location, sign, weight = split_weight(entry)
    shards = Shards(location, cache)
    if apply_masks and not shards.has_mask:
        raise UserError(
            f"apply_instruct_masks is on, but {location} has no 'mask' column. "
            "Pack the data with `finetune pack`, or set apply_instruct_masks false to train on every token."
        )
    use_mask = shards.has_mask and apply_masks is not False
    return Dataset(shards, cached_index(shards), use_mask, sign, weight)


def with_basic_columns(dataset: Dataset, apply_masks: bool | None, groups_by_tokens_alone: bool) -> Dataset:
    """Read a dataset as if it had no columns but the basic four. Some stored runs got their order of rows so."""
    shards = Shards(dataset.shards.location, dataset.shards.cache, BASIC_COLUMNS)
    index = cached_index(shards, groups_by_tokens_alone)
    use_mask = shards.has_mask and apply_masks is not False
    return replace(dataset, shards=shards, index=index, use_mask=use_mask)


def _apportion(total: int, weights: np.ndarray) -> np.ndarray:
    """Divide `total` into whole numbers in proportion to the weights. The largest remainders are rounded up."""
    exact = weights / weights.sum() * total
    counts = np.floor(exact).astype(int)
    largest_remainder_first = np.argsort(counts - exact, kind="stable")
    missing = total - counts.sum()
    counts[largest_remainder_first[:missing]] += 1
    return counts


def rows_per_epoch(datasets: list[Dataset], unit: str = "rows") -> list[int]:
    """Return how many rows of each dataset an epoch has.

    With shares, an epoch has as many rows as the datasets have together.

    Args:
        unit: What the shares count: "rows", "tokens" or "targets".
    """
    sizes = np.array([len(dataset.shards) for dataset in datasets])
    weights = np.array([dataset.weight for dataset in datasets])
    has_share = [dataset.sign == "@" for dataset in datasets]
    if all(has_share):
        row_weights = weights / [dataset.per_row(unit) for dataset in datasets]
        counts = _apportion(sizes.sum(), row_weights)
    elif any(has_share):
        raise UserError("Some datasets have a share (PATH@p) and some do not. Give each one a share, or none.")
    else:
        repeated = sizes * weights
        if repeated.sum() > ROWS_PER_EPOCH:
            raise UserError(
                f"With its repeats, an epoch has more than {ROWS_PER_EPOCH:,} rows, which is the limit. Lower them."
            )
        counts = np.rint(repeated).astype(int)
    if not counts.all():
        starved = datasets[int(counts.argmin())].shards.location
        raise UserError(f"The weight of {starved} rounds to no rows per epoch. Raise it, or remove the dataset.")
    return [int(count) for count in counts]
