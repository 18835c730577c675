"""Records -> a folder of packed shards."""

import contextlib
import gzip
import itertools
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from finetune.data.groups import common_opening, find_groups, is_named, join_marked
from finetune.data.packing import hold_out, pack_rows
from finetune.data.records.encoding import Outcome
from finetune.data.records.record import Record
from finetune.data.shards.listing import HELD_OUT, MANIFEST, VALIDATION, read_index
from finetune.data.shards.mds import write_shards
from finetune.data.shards.reader import FORMAT, FORMAT_VERSION
from finetune.data.spool import Spool
from finetune.support.console import log
from finetune.support.errors import UserError
from finetune.support.files import atomic_file, hash_file, read_json, write_json
from finetune.support.folders import contents

REJECTS = "rejects.jsonl"
_BOOK = 1024  # tokens


@dataclass(frozen=True)
class Settings:
    max_length: int
    too_long: str
    skip_bad: bool
    validation_fraction: float
    seed: int


def _json_line(value: Any) -> bytes:
    return json.dumps(value, default=str).encode() + b"\n"


def bad_record(record: Record, problem: str, others_are_good: bool) -> UserError:
    ends_in_a_flag = problem.endswith("'") or "--" in " ".join(problem.split()[-2:])
    stop = "" if ends_in_a_flag else "."  # so that it can be copied
    advice = "\nMend it, or add --skip_bad to set such records aside." if others_are_good else ""
    return UserError(f"{record.place}: {problem}{stop}{advice}")


def _has_a_good_one(outcomes: Iterable[tuple[Record, Outcome]]) -> bool:
    with contextlib.suppress(UserError):
        return any(outcome.examples for _, outcome in itertools.islice(outcomes, 20))
    return False


def _collect(
    outcomes: Iterable[tuple[Record, Outcome]], spool: Spool, originals: Any, rejects: Path, settings: Settings
) -> dict[str, int]:
    counts = Counter(
        {"records": 0, "bad": 0, "too_long": 0, "cut": 0, "split": 0, "by_turn": 0, "below": 0, "pairs": 0}
    )
    longest, first_problem = (0, "", True), ""
    with contextlib.ExitStack() as stack:
        rejected, outcomes = None, iter(outcomes)
        for record, outcome in outcomes:
            if outcome.problem and not settings.skip_bad:
                raise bad_record(record, outcome.problem, bool(spool.count) or _has_a_good_one(outcomes))
            counts.update(records=1, bad=int(bool(outcome.problem)), too_long=int(outcome.too_long > 0))
            is_pair = any("chosen" in example.columns for example in outcome.examples)
            counts.update(
                below=int(outcome.is_below),
                pairs=int(is_pair),
                cut=int(outcome.was_cut),
                split=int(outcome.was_split),
                by_turn=int(outcome.is_chat and len(outcome.examples) > 1 + is_pair),
            )
            longest = max(longest, (outcome.too_long, record.place, outcome.is_chat))
            if outcome.examples:
                spool.add(outcome)
                if settings.validation_fraction:
                    originals.write(_json_line(record.value))
            elif outcome.problem or outcome.is_below or settings.too_long == "drop":
                cause = outcome.problem or f"it has {outcome.too_long:,} tokens"
                cause = f"its reward is {outcome.reward:g}" if outcome.is_below else cause
                first_problem = first_problem or f" The first, {record.place}: {cause}."
                rejected = rejected or stack.enter_context(atomic_file(rejects))
                rejected.write(_json_line({"place": record.place, "cause": cause, "record": record.value}))
    if counts["too_long"] and settings.too_long == "error":
        raise UserError(
            f"{counts['too_long']:,} of {counts['records']:,} examples are longer than "
            f"--max_length {settings.max_length:,}. "
            f"The longest has {longest[0]:,} tokens ({longest[1]}).\nRaise --max_length, or choose --too_long drop, "
            f"or --too_long {'cut_middle to shorten their prompts' if longest[2] else 'split to keep every token'}."
        )
    if not spool.count:
        raise UserError(f"None of the {counts['records']:,} records can be packed.{first_problem}")
    if 0 < counts["pairs"] < spool.count:
        raise UserError(f"Only {counts['pairs']:,} of the {spool.count:,} records are pairs. Pack the others apart.")
    return dict(counts, no_advantage=spool.compare_rewards() if spool.rewards else 0)


def _with_the_common_book(spool: Spool, groups: np.ndarray, units: np.ndarray) -> np.ndarray:
    """The groups for the validation split, where the opening that nearly all documents have may be a book.

    Groups pass over such an opening, since it is usually a system prompt. It is taken for a book if it is most of a
    document, and is either very long or reaches well past the system text. An opening that all have must do both.
    """
    opening = common_opening(spool.ids, len(groups))
    having = np.array([np.array_equal(spool.ids(n)[: len(opening)], opening) for n in range(len(groups))])
    lengths = np.array(spool.lengths)[having]
    past_the_system_text = len(opening) - np.median(np.array(spool.instructions)[having] * lengths)
    is_book = past_the_system_text >= _BOOK if having.all() else past_the_system_text >= 64 or len(opening) >= _BOOK
    if not is_book or 2 * len(opening) < np.median(lengths) or is_named(units).any():
        return groups
    return np.where(np.isin(groups, groups[having]), groups[having].min(), groups)


def _joined_by_book(spool: Spool, groups: np.ndarray) -> np.ndarray:
    """Named groups may be narrower than a book, which must not lie on both sides of the split."""
    by_text, _ = find_groups(spool.ids, np.array(spool.first_targets), np.zeros(len(groups), np.int64))
    joined = join_marked(np.c_[groups, by_text + len(groups)].tolist())
    if np.ptp(joined):
        return joined
    log.warning("All groups share one text or prompt, so the held-out ones do too. Only their own parts are new.")
    return groups


def pack(
    outcomes: Iterable[tuple[Record, Outcome]], folder: Path, settings: Settings, about: dict[str, Any]
) -> dict[str, Any]:
    """Fill `folder`, which the caller moves into place. Returns the manifest."""
    tokens_path, originals_path = folder / ".tokens", folder / ".records"
    with tokens_path.open("w+b") as tokens:
        spool = Spool(tokens)
        with gzip.open(originals_path, "wb", 1) as originals:
            counts = _collect(outcomes, spool, originals, folder / REJECTS, settings)
        lengths, targets, units = np.array(spool.lengths), np.array(spool.targets), np.array(spool.units)
        groups, opening = find_groups(spool.ids, np.array(spool.first_targets), units)
        held = np.zeros(len(lengths), bool)
        if settings.validation_fraction:
            apart = _with_the_common_book(spool, groups, units) if opening else groups
            apart = _joined_by_book(spool, groups) if is_named(units).any() else apart
            held = hold_out(apart, settings.validation_fraction, settings.seed)
        units[np.array(spool.pieces, bool)] = 0
        stop_ids = spool.stop_ids - spool.inner_ids or spool.stop_ids
        version = FORMAT_VERSION if spool.has_columns else 2  # an older release would pass the columns over
        optional = 2 if spool.has_columns else int(units.any())
        head = {"format": FORMAT, "format_version": version, **about, "stop_ids": sorted(stop_ids)}
        if not spool.has_chats:
            head["chat_template"] = None

        def write(place: Path, documents: np.ndarray) -> dict[str, int]:
            rows = pack_rows(documents, lengths, groups, units, settings.max_length)
            write_shards(place, spool.rows(rows, units, optional), optional=optional)
            return {
                "rows": len(rows),
                "documents": len(documents),
                "tokens": int(lengths[documents].sum()),
                "targets": int(targets[documents].sum()),
                "prefix_groups": len(np.unique(groups[documents])),
            }

        manifest = {**head, "input": counts, "counts": write(folder, np.flatnonzero(~held)), "validation": None}
        manifest |= {"unused_fields": dict(sorted(spool.unused.most_common(100))), "common_opening": opening}
        if held.any():
            manifest["validation"] = write(folder / VALIDATION, np.flatnonzero(held))
            write_json(folder / VALIDATION / MANIFEST, {**head, "counts": manifest["validation"]})
            wanted = set(np.array(spool.records)[held].tolist())
            with (
                gzip.open(originals_path, "rt", encoding="ascii") as lines,
                atomic_file(folder / HELD_OUT) as file,
            ):
                file.writelines(line.encode() for number, line in enumerate(lines) if number in wanted)
    tokens_path.unlink()
    originals_path.unlink()
    records = [path for path in (folder / HELD_OUT, folder / REJECTS) if path.exists()]
    manifest["files"] = {path.name: hash_file(path, xxhash.xxh3_64()) for path in records}
    write_json(folder / MANIFEST, manifest)
    return manifest


def _written_by_pack(folder: Path) -> set[Path]:
    """The files in a folder that its manifest shows to be ours, and to be as we left them."""
    try:
        manifest = read_json(folder / MANIFEST)
        if manifest.get("format") != FORMAT:
            return set()
        ours = {
            folder / MANIFEST,
            folder / "index.json",
            *(shard.raw.path for shard in read_index(folder / "index.json")),
        }
    except UserError:
        return set()
    counts = manifest.get("input") or {}
    expected = {HELD_OUT: manifest.get("validation"), REJECTS: any(map(counts.get, ("bad", "too_long", "below")))}
    for path in (folder / name for name, written in expected.items() if written and (folder / name).is_file()):
        if "files" in manifest:
            unchanged = manifest["files"].get(path.name) == hash_file(path, xxhash.xxh3_64())
        else:  # version 1 recorded no hashes, but wrote its manifest last
            unchanged = path.stat().st_mtime <= (folder / MANIFEST).stat().st_mtime
        ours |= {path} if unchanged else set()
    return ours | (
        {folder / VALIDATION, *_written_by_pack(folder / VALIDATION)} if manifest.get("validation") else set()
    )


def check_output(folder: Path, inputs: list[Path], overwrite: bool) -> set[Path]:
    """Refuse a folder that holds anything but our own shards. Returns those."""
    if not (present := contents(folder)):
        return set()
    for path in inputs:
        if folder.resolve() in path.resolve().parents:
            raise UserError(f"The input {path} lies in {folder}, which would be replaced. Choose another --output_dir.")
    if foreign := present - _written_by_pack(folder):
        raise UserError(
            f"{folder} holds a file that `finetune pack` did not write, or that has been changed since: "
            f"{min(foreign).name}. Move it away, or choose a new or empty folder."
        )
    if not overwrite:
        raise UserError(f"{folder} already holds shards. Add --overwrite to replace them, or choose a new folder.")
    return present
