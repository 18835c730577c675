"""Records -> a folder of packed shards. Tokens wait in a spool file, so memory grows only per document."""

import array
import contextlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash
import zstandard
from tqdm import tqdm

from finetune.data.groups import Grouper, prefix_marks
from finetune.data.packing import hold_out, pack_rows
from finetune.data.records.encoding import Outcome
from finetune.data.records.sources import Record
from finetune.data.shards.listing import HELD_OUT, MANIFEST, VALIDATION
from finetune.data.shards.mds import write_shards
from finetune.data.shards.reader import FORMAT, FORMAT_VERSION
from finetune.errors import UserError
from finetune.storage import atomic_file, write_json

REJECTS = "rejects.jsonl"


@dataclass(frozen=True)
class Settings:
    max_length: int
    too_long: str
    skip_bad: bool
    validation_fraction: float
    seed: int


def _json_line(value: Any) -> bytes:
    return json.dumps(value, default=str).encode() + b"\n"


class _Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.grouper = file, Grouper()
        self.lengths, self.targets, self.records = array.array("q"), array.array("q"), array.array("q")
        self.stop_ids: set[int] = set()
        self.kept, self.has_chats = 0, False

    def add(self, outcome: Outcome) -> None:
        # A record's examples are one group even when short, so that it is never on both sides of a split.
        family = [xxhash.xxh3_64_intdigest(b"record %d" % self.kept)] * (len(outcome.examples) > 1)
        for example in outcome.examples:
            self.file.write(example.ids.tobytes() + example.mask.tobytes())
            self.lengths.append(len(example.ids))
            self.targets.append(int(example.mask.sum()))
            self.records.append(self.kept)
            self.grouper.add(prefix_marks(example.ids) + family)
            self.stop_ids |= example.stop_ids
        self.kept += 1
        self.has_chats |= outcome.is_chat

    def rows(self, packed: list[list[int]]) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        starts = 5 * (np.cumsum(self.lengths) - self.lengths)  # four bytes of id and one of mask
        for row in tqdm(packed, "Writing", unit="row", delay=2, disable=None):
            ids, masks = [], []
            for document in row:
                self.file.seek(starts[document])
                ids.append(np.frombuffer(self.file.read(4 * self.lengths[document]), np.int32))
                masks.append(np.frombuffer(self.file.read(self.lengths[document]), bool))
            ends = np.cumsum([len(part) for part in ids])
            yield np.concatenate(ids), np.stack([np.r_[0, ends[:-1]], ends], axis=1), np.concatenate(masks)


def _collect(
    outcomes: Iterable[tuple[Record, Outcome]], spool: _Spool, originals: Any, rejects: Path, settings: Settings
) -> dict[str, int]:
    counts = Counter({"records": 0, "bad": 0, "too_long": 0, "cut": 0})
    longest, first_problem = (0, ""), ""
    with contextlib.ExitStack() as stack:
        rejected = None
        for record, outcome in outcomes:
            if outcome.problem and not settings.skip_bad:
                raise UserError(
                    f"{record.place}: {outcome.problem}.\nMend it, or add --skip_bad to set such records aside."
                )
            counts.update(
                records=1, bad=int(bool(outcome.problem)), too_long=int(outcome.too_long > 0), cut=int(outcome.was_cut)
            )
            longest = max(longest, (outcome.too_long, record.place))
            if outcome.examples:
                spool.add(outcome)
                if settings.validation_fraction:
                    originals.write(_json_line(record.value))
            elif outcome.problem or settings.too_long == "drop":
                cause = outcome.problem or f"it has {outcome.too_long:,} tokens"
                first_problem = first_problem or f" The first, {record.place}: {cause}."
                rejected = rejected or stack.enter_context(atomic_file(rejects))
                rejected.write(_json_line({"place": record.place, "cause": cause, "record": record.value}))
    if counts["too_long"] and settings.too_long == "error":
        raise UserError(
            f"{counts['too_long']:,} of {counts['records']:,} examples are longer than "
            f"--max_length {settings.max_length:,}. "
            f"The longest has {longest[0]:,} tokens ({longest[1]}).\nRaise --max_length, or choose --too_long drop, "
            "or --too_long cut_middle to shorten their prompts."
        )
    if not spool.kept:
        raise UserError(f"None of the {counts['records']:,} records can be packed.{first_problem}")
    return dict(counts)


def pack(
    outcomes: Iterable[tuple[Record, Outcome]], folder: Path, settings: Settings, about: dict[str, Any]
) -> dict[str, Any]:
    """Fill `folder`, which the caller moves into place. Returns the manifest."""
    tokens_path, originals_path = folder / ".tokens", folder / ".records"
    with tokens_path.open("w+b") as tokens:
        spool = _Spool(tokens)
        with zstandard.open(originals_path, "wb", zstandard.ZstdCompressor(1)) as originals:
            counts = _collect(outcomes, spool, originals, folder / REJECTS, settings)
        lengths, targets, groups = np.array(spool.lengths), np.array(spool.targets), spool.grouper.groups()
        held = np.zeros(len(lengths), bool)
        if settings.validation_fraction:
            held = hold_out(groups, settings.validation_fraction, settings.seed)
        head = {"format": FORMAT, "format_version": FORMAT_VERSION, **about, "stop_ids": sorted(spool.stop_ids)}
        if not spool.has_chats:
            head["chat_template"] = None

        def write(place: Path, documents: np.ndarray) -> dict[str, int]:
            rows = pack_rows(documents, lengths, groups, settings.max_length)
            write_shards(place, spool.rows(rows))
            return {
                "rows": len(rows),
                "documents": len(documents),
                "tokens": int(lengths[documents].sum()),
                "targets": int(targets[documents].sum()),
                "prefix_groups": len(np.unique(groups[documents])),
            }

        manifest = {**head, "input": counts, "counts": write(folder, np.flatnonzero(~held)), "validation": None}
        if held.any():
            manifest["validation"] = write(folder / VALIDATION, np.flatnonzero(held))
            write_json(folder / VALIDATION / MANIFEST, {**head, "counts": manifest["validation"]})
            wanted = set(np.array(spool.records)[held].tolist())
            with (
                zstandard.open(originals_path, "rt", encoding="ascii") as lines,
                atomic_file(folder / HELD_OUT) as file,
            ):
                file.writelines(line.encode() for number, line in enumerate(lines) if number in wanted)
    tokens_path.unlink()
    originals_path.unlink()
    write_json(folder / MANIFEST, manifest)
    return manifest
