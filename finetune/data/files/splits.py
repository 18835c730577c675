"""Which files and records belong to which split. Files go by the naming rules of `datasets`, a little widened."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from finetune.data.records.fields import normal_name
from finetune.data.records.record import PROSE, Record
from finetune.support.console import log
from finetune.support.errors import UserError
from finetune.support.text import kind_of

_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val", "holdout", "heldout"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SUFFIXES = {"txt", "md", "gz", "zst"}
_SHARD = re.compile(r"(?:^|/)data/(\w[\w.]*)-\d{5}-of-\d{5}[^/]*$")


def _split_of(word: str) -> str | None:
    stem = re.sub(r"(data)?(set)?$", "", word.strip().lower())  # as in trainset or testData
    return next((split for split, spellings in _WORDS.items() if stem in spellings), None)


def _splits_in(names: list[str], is_prose: bool) -> list[list[str]]:
    """The splits that each name marks."""
    words = [[word for word in re.split(r"[-._ 0-9/]+", name.lower()) if word] for name in names]
    marks = [list(dict.fromkeys(filter(None, map(_split_of, own)))) for own in words]
    if not is_prose:
        return marks
    # "The Test of Time.txt" and testing.md are titles. wiki.test.txt is a split, if wiki.train.txt lies beside it.
    rests = [tuple(word for word in own if not _split_of(word)) for own in words]
    siblings: dict[tuple[str, ...], set[str]] = {}
    for rest, own in zip(rests, marks, strict=True):
        siblings.setdefault(rest, set()).update(own)
    counted = {rest for rest, own in siblings.items() if len(own) > 1 or (own == {"train"} and {*rest} <= _SUFFIXES)}
    return [own if rest in counted else [] for rest, own in zip(rests, marks, strict=True)]


def find_splits(files: list[Path]) -> dict[str, list[Path]]:
    """Split -> its files, by the first rule that names any: `data/SPLIT-00000-of-00001`, folders, then file names."""
    root = os.path.commonpath([file.absolute().parent for file in files])
    inside = [Path(os.path.relpath(file, root)) for file in files]
    is_prose = all(kind_of(file) in PROSE for file in files)
    rules = (
        [_SHARD.findall(str(file.absolute())) for file in files],
        _splits_in([str(path.parent) for path in inside], is_prose),
        _splits_in([path.name for path in inside], is_prose),
    )
    splits: dict[str, list[Path]] = {}
    for file, names in zip(files, next((rule for rule in rules if any(rule)), [[]] * len(files)), strict=True):
        for name in names:
            splits.setdefault(name, []).append(file)
    return splits


def choose_split(files: list[Path], split: str | None, where: str) -> list[Path]:
    """The files of the named split. With none named, all of them, if that mixes no splits."""
    splits = find_splits(files)
    marks = Counter(file for members in splits.values() for file in set(members))
    unnamed = [file for file in files if file not in marks]
    if not splits or (split is None and len(splits) == 1 and ("train" in splits or not unnamed)):
        if split not in (None, "train"):
            raise UserError(f"No file's name in {where} marks the split '{split}'. Leave out --split to read them all.")
        if split and len(files) > 1:
            log.warning(f"No file's name in {where} marks a split, so all {len(files)} are read.")
        return files
    chosen = splits.get(split or "") or next(
        (splits[name] for name, words in _WORDS.items() if split in words and name in splits), None
    )
    if not chosen:
        found = ", ".join(f"{name} ({members[0].name})" for name, members in splits.items())
        problem = f"has no split '{split}'" if split else "holds more than one split, and they are never mixed"
        raise UserError(f"{where} {problem}. Give --split one of: {found}. Or take them all with --ignore split.")
    if twice := [file for file in chosen if marks[file] > 1]:
        raise UserError(f"The name of {twice[0]} fits two splits. Rename it, or give that file alone.")
    if unnamed:
        log.warning(
            f"Not reading {len(unnamed)} file(s) in {where} whose names mark no split, such as {unnamed[0].name}."
        )
    return chosen


def of_one_split(records: Iterator[Record], split: str | None) -> Iterator[Record]:
    """Follow a `split` field, as one table for all splits has. With no split named, mixing them is refused."""
    wanted, passed_over = split and _split_of(split), Counter[str]()
    for record in records:
        pairs = record.value.items() if isinstance(record.value, dict) else ()
        own = next((_split_of(str(value)) for name, value in pairs if normal_name(name) == "split"), None)
        wanted = wanted or own
        if own in (None, wanted):
            yield record
        elif split and _split_of(split):
            passed_over[str(own)] += 1
        else:
            raise UserError(
                f"{record.place}: its field 'split' says {own} after {wanted}, and splits are never mixed. "
                f"Give --split {wanted} or --split {own}, or take them all with --ignore split."
            )
    for name, count in passed_over.items():
        log.warning(f"Not reading {count:,} record(s) whose field 'split' says {name}.")
