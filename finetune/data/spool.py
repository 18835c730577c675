"""The spool holds examples on their way into shards.

Their tokens, masks and columns wait in a file, so memory grows by only a few numbers for each document.
"""

import array
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash
from tqdm import tqdm

from finetune.data.groups import unit_id
from finetune.data.records.encoding import Outcome
from finetune.data.records.fields import TEACHER_PROMPT


class Spool:
    """The documents that have been encoded so far. A record gives one document for each of its examples.

    In the file, a document is its int32 ids, then a byte of mask for each token, and then its columns as a JSON line.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

        # These arrays have one entry for each document.
        self.starts = array.array("q")  # Each is an offset into the file.
        self.lengths = array.array("q")
        self.targets = array.array("q")
        self.first_targets = array.array("q")
        self.units = array.array("q")
        self.records = array.array("q")  # Each is the number of the record that gave the document.
        # The parts of a split text are held out together, but need not share a step.
        self.is_part_of_text = array.array("b")
        # Each is roughly the fraction of the document that is system text and tools.
        self.instructions = array.array("d")
        self.named_files = array.array("q")  # Each is a number from `files`, or 0.

        # These describe the records.
        self.count = 0
        self.has_chats = False
        self.has_columns = False
        self.has_teacher_prompts = False
        self.stop_ids: set[int] = set()
        self.inner_ids: set[int] = set()
        self.unused: Counter[str] = Counter()
        self.temperatures: set[float] = set()
        self.files: dict[Path, int] = {}  # This numbers the files that records name, from 1.
        self.advantages: np.ndarray | None = None  # This has an entry for each record, if the records have rewards.

    def add(self, outcome: Outcome) -> None:
        """Append the examples that one record gave."""
        examples = outcome.examples
        record_unit = 0
        if len(examples) > 1:
            # The name includes the content, since folders that were packed apart may be read as one dataset.
            content = xxhash.xxh3_64_hexdigest(examples[-1].ids.tobytes())
            record_unit = unit_id(f"{self.count} {content}", named=False)
        unit = record_unit if outcome.group is None else unit_id(outcome.group, named=True)
        if outcome.temperature:
            self.temperatures.add(outcome.temperature)
        named_file = self.files.setdefault(outcome.document, len(self.files) + 1) if outcome.document else 0
        for example in examples:
            self.named_files.append(named_file)
            columns = example.columns
            if "chosen" in columns:
                columns = columns | {"pair": record_unit}
            if columns or outcome.reward is not None:
                self.has_columns = True
            self.has_teacher_prompts |= TEACHER_PROMPT in columns
            self.starts.append(self.file.tell())
            self.file.write(example.ids.tobytes() + example.mask.tobytes() + json.dumps(columns).encode() + b"\n")
            self.lengths.append(len(example.ids))
            self.targets.append(int(example.mask.sum()))
            self.first_targets.append(int(example.mask.argmax()))
            self.units.append(unit)
            self.instructions.append(outcome.instructions)
            self.records.append(self.count)
            self.is_part_of_text.append(outcome.was_split and outcome.group is None)
            self.stop_ids |= example.stop_ids
            self.inner_ids |= example.inner_ids
        unused_fields = frozenset().union(*(example.unused for example in examples))
        self.unused.update(unused_fields)
        self.count += 1
        self.has_chats |= outcome.is_chat

    def ids(self, document: int) -> np.ndarray:
        """Return a document's token ids, and leave the file at the start of that document's mask."""
        self.file.seek(self.starts[document])
        return np.frombuffer(self.file.read(4 * self.lengths[document]), np.int32)

    def rows(self, packed: list[list[int]], units: np.ndarray, optional: int) -> Iterator[tuple[Any, ...]]:
        """Yield rows as `write_shards` takes them: ids, spans, mask, and then the optional columns.

        Args:
            packed: The numbers of each row's documents.
            units: (documents,) Each document's unit id.
            optional: How many optional columns to yield. The units come first, and the records' columns second.
        """
        for row in tqdm(packed, "Writing", unit="row", delay=2, disable=None):
            ids = []
            masks = []
            columns = []
            for document in row:
                # The three reads follow each other in the file.
                ids.append(self.ids(document))
                masks.append(np.frombuffer(self.file.read(self.lengths[document]), bool))
                columns.append(json.loads(self.file.readline()))
                if self.advantages is not None:
                    columns[-1]["advantage"] = self.advantages[self.records[document]]
            ends = np.cumsum([len(part) for part in ids])
            starts = np.r_[0, ends[:-1]]
            spans = np.stack([starts, ends], axis=1)
            optional_columns = (units[row], columns)[:optional]
            yield np.concatenate(ids), spans, np.concatenate(masks), *optional_columns
