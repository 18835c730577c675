"""This module turns encoded records into a folder of packed shards. It is the work of `finetune pack`.

The records' examples first go into a spool on the disk. They are then put into prefix groups, some groups are held out
for validation, and each side is packed into rows and written as shards. The manifest is written last.
"""

import contextlib
import gzip
import itertools
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from finetune.data.groups import common_opening, find_groups, is_named, join_marked
from finetune.data.packing import hold_out, pack_rows
from finetune.data.records.encoding import Outcome
from finetune.data.records.record import Record
from finetune.data.rollouts import Rollouts
from finetune.data.shards.listing import HELD_OUT_RECORDS, MANIFEST, VALIDATION, read_index
from finetune.data.shards.mds import write_shards
from finetune.data.shards.reader import FORMAT, FORMAT_VERSION
from finetune.data.spool import Spool
from finetune.support.console import log
from finetune.support.errors import UserError
from finetune.support.files import atomic_file, hash_file, read_json, write_json
from finetune.support.folders import contents

REJECTS = "rejects.jsonl"
_BOOK = 1024  # A common opening of this many tokens may be a book.
_PAST_SYSTEM_TEXT = 64  # So may a shorter opening that goes on for this many tokens after the system text.
_LOOK_AHEAD = 20  # After a bad first record, this many more are searched for a good one.
_MOST_UNUSED_FIELDS = 100  # The manifest lists at most this many.
_MOST_TEMPERATURES = 4  # It lists at most this many of the temperatures that rollouts state.
_VERSION_WITHOUT_COLUMNS = 2
_VERSION_WITHOUT_TEACHER_PROMPTS = 3
# Where no fraction is given, this share of the records is held out, within these bounds on their number.
_USUAL_HELD_OUT = 0.05
_FEWEST_HELD_OUT = 8
_MOST_HELD_OUT = 512
_LARGEST_USUAL_SHARE = 0.15
_MOST_TO_SPARE = 0.25  # If whole documents come to a larger share than this, none is held out.


@dataclass(frozen=True)
class Settings:
    """The flags of `finetune pack` that matter once the records are encoded."""

    max_length: int | None  # Only with `one_to_a_row` may there be no limit.
    too_long: str
    skip_bad: bool
    validation_fraction: float | None  # None holds out the usual share, if the data can spare it.
    seed: int
    compare_across_prompts: bool = False
    one_to_a_row: bool = False  # Each record then has a row to itself, so that a batch counts examples.


def _json_line(value: Any) -> bytes:
    return json.dumps(value, default=str).encode() + b"\n"


def bad_record(record: Record, problem: str, others_are_good: bool) -> UserError:
    """Return the error for a bad record. The error suggests --skip_bad only if some other record is good."""
    last_words = " ".join(problem.split()[-2:])
    ends_in_a_flag = problem.endswith("'") or "--" in last_words
    stop = "" if ends_in_a_flag else "."  # A full stop would be copied along with the flag.
    advice = "\nMend it, or add --skip_bad to set such records aside." if others_are_good else ""
    return UserError(f"{record.place}: {problem}{stop}{advice}")


def _has_a_good_one(outcomes: Iterable[tuple[Record, Outcome]]) -> bool:
    with contextlib.suppress(UserError):
        return any(outcome.examples for _, outcome in itertools.islice(outcomes, _LOOK_AHEAD))
    return False


def _count_outcome(counts: Counter[str], outcome: Outcome) -> None:
    is_pair = any("chosen" in example.columns for example in outcome.examples)
    usual_examples = 2 if is_pair else 1
    counts.update(
        records=1,
        bad=int(bool(outcome.problem)),
        too_long=int(outcome.too_long > 0),
        below=int(outcome.is_below_min_reward),
        unpaired=int(bool(outcome.unpaired)),
        pairs=int(is_pair),
        cut=int(outcome.was_shortened),
        split=int(outcome.was_split),
        by_turn=int(outcome.is_chat and len(outcome.examples) > usual_examples),
    )


def _cause_of_rejection(outcome: Outcome) -> str:
    if outcome.is_below_min_reward:
        return f"its reward is {outcome.reward:g}"
    return outcome.problem or outcome.unpaired or f"it has {outcome.too_long:,} tokens"


def _collect(
    outcomes: Iterable[tuple[Record, Outcome]],
    spool: Spool,
    originals: gzip.GzipFile,
    rejects: Path,
    settings: Settings,
) -> dict[str, int]:
    """Put every usable record into the spool, and return the counts that the manifest lists under "input".

    Args:
        originals: If there is a validation split, this file gets each spooled record as a JSON line.
        rejects: Where the records that are set aside go. The file is made only if there are any.
    """
    counts = Counter(dict.fromkeys(("records", "bad", "too_long", "cut", "split", "by_turn", "below", "pairs"), 0))
    rollouts = Rollouts(settings.compare_across_prompts)
    longest = (0, "", True)  # These are the longest record's tokens, its place, and whether it is a chat.
    first_problem = ""
    rejects_file = None
    outcomes = iter(outcomes)  # The look-ahead must go on from where the loop stands.
    with contextlib.ExitStack() as stack:
        for record, outcome in outcomes:
            if outcome.problem and not settings.skip_bad:
                others_are_good = bool(spool.count) or _has_a_good_one(outcomes)
                raise bad_record(record, outcome.problem, others_are_good)
            _count_outcome(counts, outcome)
            longest = max(longest, (outcome.too_long, record.place, outcome.is_chat))
            if outcome.reward is not None and outcome.group is not None:
                rollouts.add(record.place, outcome.group, outcome.prompt, outcome.reward, bool(outcome.examples))
            if outcome.examples:
                spool.add(outcome)
                if settings.validation_fraction != 0:
                    originals.write(_json_line(record.value))
            elif outcome.problem or outcome.is_below_min_reward or outcome.unpaired or settings.too_long == "drop":
                cause = _cause_of_rejection(outcome)
                if rejects_file is None:
                    first_problem = f" The first, {record.place}: {cause}."
                    rejects_file = stack.enter_context(atomic_file(rejects))
                rejects_file.write(_json_line({"place": record.place, "cause": cause, "record": record.value}))

    if counts["too_long"] and settings.too_long == "error":
        tokens, place, is_chat = longest
        remedy = "cut_middle to shorten their prompts" if is_chat else "split to keep every token"
        raise UserError(
            f"{counts['too_long']:,} of {counts['records']:,} examples are longer than "
            f"--max_length {settings.max_length:,}. "
            f"The longest has {tokens:,} tokens ({place}).\nRaise --max_length, or choose --too_long drop, "
            f"or --too_long {remedy}."
        )
    if not spool.count:
        raise UserError(f"None of the {counts['records']:,} records can be packed.{first_problem}")
    if 0 < counts["pairs"] < spool.count:
        raise UserError(f"Only {counts['pairs']:,} of the {spool.count:,} records are pairs. Pack the others apart.")
    if not rollouts.rewards:
        return dict(counts, no_advantage=0)
    spool.advantages = rollouts.advantages()
    no_advantage = int(np.count_nonzero(spool.advantages == 0))
    return dict(counts, no_advantage=no_advantage, parted_groups=rollouts.parted_groups)


def _have_common_opening(spool: Spool) -> np.ndarray:
    """Return for each document whether it begins with the opening that nearly all of them have."""
    documents = range(len(spool.lengths))
    opening = common_opening(spool.ids, len(documents))
    return np.array([np.array_equal(spool.ids(document)[: len(opening)], opening) for document in documents])


def _with_the_common_book(spool: Spool, groups: np.ndarray, opening_length: int) -> np.ndarray:
    """Return the groups for the validation split. If the common opening is a book, its documents become one group.

    Prefix groups pass over an opening that nearly all documents have, since it is usually a system prompt. The opening
    is taken for a book if it is most of a document, and is either very long or reaches well past the system text. An
    opening that every document has must be very long even without the system text.
    """
    if not opening_length:
        return groups
    has_opening = _have_common_opening(spool)
    lengths = np.array(spool.lengths)[has_opening]
    system_tokens = np.median(np.array(spool.instructions)[has_opening] * lengths)
    past_the_system_text = opening_length - system_tokens
    if has_opening.all():
        is_book = past_the_system_text >= _BOOK
    else:
        is_book = past_the_system_text >= _PAST_SYSTEM_TEXT or opening_length >= _BOOK
    is_most_of_a_document = 2 * opening_length >= np.median(lengths)
    if not is_book or not is_most_of_a_document:
        return groups
    book_groups = groups[has_opening]
    return np.where(np.isin(groups, book_groups), book_groups.min(), groups)


def _joined_by_book(spool: Spool, groups: np.ndarray) -> np.ndarray:
    """Join the named groups that share a book, since a book must not lie on both sides of the validation split."""
    no_units = np.zeros(len(groups), np.int64)
    by_text, opening_length = find_groups(spool.ids, np.array(spool.first_targets), no_units)
    for books in (_with_the_common_book(spool, by_text, opening_length), by_text):
        # Each document's two groups serve as its marks. The offset keeps the two kinds of number apart.
        joined = join_marked(np.c_[groups, books + len(groups)].tolist())
        if np.ptp(joined):
            return joined
    log.warning("All groups share one text or prompt, so the held-out ones do too. Only their own parts are new.")
    return groups


def _choose_held_out(spool: Spool, groups: np.ndarray, opening_length: int, settings: Settings) -> np.ndarray:
    """Return for each document whether it goes to validation."""
    none = np.zeros(len(groups), bool)
    if settings.validation_fraction == 0:
        return none
    if spool.files:  # The records say which document they are about. Copies of one text are still one group.
        split_groups = join_marked(np.c_[groups, np.array(spool.named_files) + len(groups)].tolist())
    elif is_named(np.array(spool.units)).any():
        split_groups = _joined_by_book(spool, groups)
    else:
        split_groups = _with_the_common_book(spool, groups, opening_length)
    if settings.validation_fraction:
        return hold_out(split_groups, settings.validation_fraction, settings.seed)
    if not np.ptp(split_groups):
        return none
    wanted = min(max(_USUAL_HELD_OUT * spool.count, _FEWEST_HELD_OUT), _MOST_HELD_OUT)
    held = hold_out(split_groups, min(wanted / spool.count, _LARGEST_USUAL_SHARE), settings.seed)
    return held if held.mean() <= _MOST_TO_SPARE else none


def _manifest_head(spool: Spool, about: dict[str, Any]) -> dict[str, Any]:
    """Return the entries that the manifests of the training and the validation shards have in common."""
    stop_ids = (spool.stop_ids - spool.inner_ids) or spool.stop_ids
    # Shards get the oldest version whose readers would pass over nothing in them.
    version = _VERSION_WITHOUT_TEACHER_PROMPTS if spool.has_columns else _VERSION_WITHOUT_COLUMNS
    if spool.has_teacher_prompts:
        version = FORMAT_VERSION
    head = {"format": FORMAT, "format_version": version, **about, "stop_ids": sorted(stop_ids)}
    if not spool.has_chats:
        head["chat_template"] = None
    if spool.temperatures:
        head["sampler_temperatures"] = sorted(spool.temperatures)[:_MOST_TEMPERATURES]
    return head


def _rows_of_one_example(spool: Spool, documents: np.ndarray) -> list[list[int]]:
    """Give each record a row, with all its documents. Each part of a split text counts as an example."""
    records = np.array(spool.records)[documents]
    is_part = np.array(spool.is_part_of_text, bool)[documents]
    row_starts = np.flatnonzero((np.diff(records) != 0) | is_part[1:]) + 1
    return [row.tolist() for row in np.split(documents, row_starts)]


def _write_documents(
    folder: Path, spool: Spool, documents: np.ndarray, groups: np.ndarray, settings: Settings
) -> dict[str, int]:
    """Pack the documents with the given numbers into rows, write those as shards, and return their counts."""
    lengths = np.array(spool.lengths)
    units = np.array(spool.units)
    units[np.array(spool.is_part_of_text, bool)] = 0  # The parts of a split text need not share a step.
    if spool.has_columns:
        optional_columns = 2  # These are the units and the records' columns.
    elif units.any():
        optional_columns = 1
    else:
        optional_columns = 0
    if settings.max_length and not settings.one_to_a_row:
        rows = pack_rows(documents, lengths, groups, units, settings.max_length)
    else:
        rows = _rows_of_one_example(spool, documents)
    write_shards(folder, spool.rows(rows, units, optional_columns), optional=optional_columns)
    return {
        "rows": len(rows),
        "documents": len(documents),
        "tokens": int(lengths[documents].sum()),
        "targets": int(np.array(spool.targets)[documents].sum()),
        "prefix_groups": len(np.unique(groups[documents])),
    }


def _copy_records(originals: Path, target: Path, numbers: set[int]) -> None:
    with gzip.open(originals, "rt", encoding="ascii") as lines, atomic_file(target) as file:
        file.writelines(line.encode() for number, line in enumerate(lines) if number in numbers)


def pack(
    outcomes: Iterable[tuple[Record, Outcome]], folder: Path, settings: Settings, about: dict[str, Any]
) -> dict[str, Any]:
    """Fill `folder` with shards, and return their manifest. The caller moves the folder into place.

    Args:
        outcomes: Each record, with what encoding it gave.
        about: Further entries for the manifest, such as the tokenizer and the chat template.
    """
    tokens_path = folder / ".tokens"
    originals_path = folder / ".records"
    with tokens_path.open("w+b") as tokens:
        spool = Spool(tokens)
        with gzip.open(originals_path, "wb", compresslevel=1) as originals:
            input_counts = _collect(outcomes, spool, originals, folder / REJECTS, settings)
        groups, opening_length = find_groups(spool.ids, np.array(spool.first_targets), np.array(spool.units))
        held = _choose_held_out(spool, groups, opening_length, settings)

        head = _manifest_head(spool, about)
        train_counts = _write_documents(folder, spool, np.flatnonzero(~held), groups, settings)
        manifest = {
            **head,
            "input": input_counts,
            "counts": train_counts,
            "validation": None,
            "unused_fields": dict(sorted(spool.unused.most_common(_MOST_UNUSED_FIELDS))),
            "common_opening": opening_length,
        }
        if spool.files:
            manifest["documents"] = [{"name": str(path), "hash": hash_file(path, sha256())} for path in spool.files]
        if held.any():
            held_counts = _write_documents(folder / VALIDATION, spool, np.flatnonzero(held), groups, settings)
            manifest["validation"] = held_counts
            sides_with_opening = set(held[_have_common_opening(spool)].tolist()) if opening_length else set()
            manifest["common_opening_is_on_both_sides"] = len(sides_with_opening) == 2
            write_json(folder / VALIDATION / MANIFEST, {**head, "counts": held_counts})
            held_records = set(np.array(spool.records)[held].tolist())
            _copy_records(originals_path, folder / HELD_OUT_RECORDS, held_records)
    tokens_path.unlink()
    originals_path.unlink()
    record_files = [path for path in (folder / HELD_OUT_RECORDS, folder / REJECTS) if path.exists()]
    manifest["files"] = {path.name: hash_file(path, xxhash.xxh3_64()) for path in record_files}
    write_json(folder / MANIFEST, manifest)
    return manifest


def _is_unchanged(path: Path, manifest: dict[str, Any]) -> bool:
    """Return whether a file of records is still as `pack` wrote it."""
    if "files" in manifest:
        return manifest["files"].get(path.name) == hash_file(path, xxhash.xxh3_64())
    # Version 1 recorded no hashes, but it wrote its manifest last.
    return path.stat().st_mtime <= (path.parent / MANIFEST).stat().st_mtime


def _written_by_pack(folder: Path) -> set[Path]:
    """Return the files in a folder that its manifest shows to be ours, and to be as we left them."""
    try:
        manifest = read_json(folder / MANIFEST)
        if manifest.get("format") != FORMAT:
            return set()
        shards = read_index(folder / "index.json")
    except UserError:
        return set()
    ours = {folder / MANIFEST, folder / "index.json", *(shard.raw.path for shard in shards)}

    counts = manifest.get("input") or {}
    has_validation = bool(manifest.get("validation"))
    has_rejects = any(counts.get(cause) for cause in ("bad", "too_long", "below", "unpaired"))
    for path, was_written in ((folder / HELD_OUT_RECORDS, has_validation), (folder / REJECTS, has_rejects)):
        if was_written and path.is_file() and _is_unchanged(path, manifest):
            ours.add(path)
    if has_validation:
        ours.add(folder / VALIDATION)
        ours |= _written_by_pack(folder / VALIDATION)
    return ours


def check_output(folder: Path, inputs: list[Path], overwrite: bool) -> set[Path]:
    """Refuse a folder that holds anything but what `pack` wrote. Return the paths that may be replaced."""
    present = contents(folder)
    if not present:
        return set()
    for path in inputs:
        if folder.resolve() in path.resolve().parents:
            raise UserError(f"The input {path} lies in {folder}, which would be replaced. Choose another --output_dir.")
    foreign = present - _written_by_pack(folder)
    if foreign:
        raise UserError(
            f"{folder} holds a file that `finetune pack` did not write, or that has been changed since: "
            f"{min(foreign).name}. Move it away, or choose a new or empty folder."
        )
    if not overwrite:
        raise UserError(f"{folder} already holds shards. Add --overwrite to replace them, or choose a new folder.")
    return present
