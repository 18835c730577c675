"""Examples on their way into shards. Their tokens and columns wait in a file, so memory grows only per document."""

import array
import json
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import xxhash
from tqdm import tqdm

from finetune.batching.order import members
from finetune.data.groups import unit_id
from finetune.data.records.encoding import Outcome
from finetune.support.errors import UserError


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        # One entry per document:
        self.starts, self.lengths, self.targets, self.first_targets, self.units, self.records = (
            array.array("q") for _ in range(6)
        )
        self.pieces = array.array("b")  # of a split text. They are held out together, but need not share a step
        self.stop_ids: set[int] = set()
        self.inner_ids: set[int] = set()
        self.unused: Counter[str] = Counter()
        self.instructions = array.array("d")  # about what share of it is its system text and tools
        self.count, self.has_chats, self.has_columns = 0, False, False  # of records
        self.rewards = array.array("d")  # of each record, if they have any
        self.advantages: np.ndarray | None = None

    def add(self, outcome: Outcome) -> None:
        examples, own = outcome.examples, 0
        if len(examples) > 1:  # with its content, since folders that were packed apart may be read as one dataset
            own = unit_id(f"{self.count} {xxhash.xxh3_64_hexdigest(examples[-1].ids.tobytes())}", named=False)
        unit = own if outcome.group is None else unit_id(outcome.group, named=True)
        if outcome.reward is not None:
            self.rewards.append(outcome.reward)
        for example in examples:
            columns = example.columns | ({"pair": own} if "chosen" in example.columns else {})
            self.has_columns |= bool(columns) or outcome.reward is not None
            self.starts.append(self.file.tell())
            self.file.write(example.ids.tobytes() + example.mask.tobytes() + json.dumps(columns).encode() + b"\n")
            self.lengths.append(len(example.ids))
            self.targets.append(int(example.mask.sum()))
            self.first_targets.append(int(example.mask.argmax()))
            self.units.append(unit)
            self.instructions.append(outcome.instructions)
            self.records.append(self.count)
            self.pieces.append(outcome.was_split and outcome.group is None)
            self.stop_ids |= example.stop_ids
            self.inner_ids |= example.inner_ids
        self.unused.update(frozenset().union(*(example.unused for example in examples)))
        self.count += 1
        self.has_chats |= outcome.is_chat

    def ids(self, document: int) -> np.ndarray:
        self.file.seek(self.starts[document])
        return np.frombuffer(self.file.read(4 * self.lengths[document]), np.int32)

    def compare_rewards(self) -> int:
        """Give each record its advantage over the others of its group. Returns how many have none."""
        rewards, self.advantages = np.array(self.rewards), np.zeros(self.count)
        groups = np.array(self.units)[np.unique(self.records, return_index=True)[1]]
        for own in members(groups):
            if np.ptp(rewards[own]):
                self.advantages[own] = (rewards[own] - rewards[own].mean()) / (rewards[own].std(ddof=1) + 1e-4)
        if not self.advantages.any():
            raise UserError(
                "In no group do the rewards differ, so there is nothing to learn. Give --group_by the field that the "
                "rollouts of one task have in common."
            )
        return int(np.count_nonzero(self.advantages == 0))

    def rows(self, packed: list[list[int]], units: np.ndarray, optional: int) -> Iterator[tuple[Any, ...]]:
        """With so many of the optional columns."""
        for row in tqdm(packed, "Writing", unit="row", delay=2, disable=None):
            ids, masks, columns = [], [], []
            for document in row:
                ids.append(self.ids(document))
                masks.append(np.frombuffer(self.file.read(self.lengths[document]), bool))  # these follow the ids
                columns.append(json.loads(self.file.readline()))
                if self.advantages is not None:
                    columns[-1]["advantage"] = self.advantages[self.records[document]]
            ends = np.cumsum([len(part) for part in ids])
            spans = np.stack([np.r_[0, ends[:-1]], ends], axis=1)
            yield np.concatenate(ids), spans, np.concatenate(masks), *(units[row], columns)[:optional]
