"""This module says which files and records belong to which split.

A file goes by its name, under the naming rules of `datasets`, a little widened. A record goes by its `split` field.
"""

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
    """Return the split that a word names, as "dev", "trainset" and "testData" do, or None."""
    stem = re.sub(r"(data)?(set)?$", "", word.strip().lower())
    return next((split for split, spellings in _WORDS.items() if stem in spellings), None)


def _words_in(name: str) -> list[str]:
    return [word for word in re.split(r"[-._ 0-9/]+", name.lower()) if word]


def _splits_named_by(words: list[str]) -> list[str]:
    splits = [split for split in map(_split_of, words) if split]
    return list(dict.fromkeys(splits))


def _splits_in(names: list[str], is_prose: bool) -> list[list[str]]:
    """Return the splits that each name marks.

    The name of a text file may be a title, as "The Test of Time.txt" and testing.md are. So with `is_prose`, a name
    marks a split only if a sibling marks another, as wiki.train.txt does for wiki.test.txt. A name that says nothing
    but "train" counts too.
    """
    words_of_names = [_words_in(name) for name in names]
    marks = [_splits_named_by(words) for words in words_of_names]
    if not is_prose:
        return marks

    # Two names are siblings if their other words, which name no split, are the same.
    other_words = [tuple(word for word in words if not _split_of(word)) for words in words_of_names]
    splits_of_siblings: dict[tuple[str, ...], set[str]] = {}
    for others, splits in zip(other_words, marks, strict=True):
        splits_of_siblings.setdefault(others, set()).update(splits)

    def is_no_title(others: tuple[str, ...]) -> bool:
        marked = splits_of_siblings[others]
        return len(marked) > 1 or (marked == {"train"} and set(others) <= _SUFFIXES)

    return [splits if is_no_title(others) else [] for others, splits in zip(other_words, marks, strict=True)]


def find_splits(files: list[Path]) -> dict[str, list[Path]]:
    """Return the files of each split, by the first rule that marks any file.

    The rules look for `data/SPLIT-00000-of-00001`, then at the folders' names, and then at the files' names.
    """
    root = os.path.commonpath([file.absolute().parent for file in files])
    inside = [Path(os.path.relpath(file, root)) for file in files]
    is_prose = all(kind_of(file) in PROSE for file in files)
    by_shard_name = [_SHARD.findall(str(file.absolute())) for file in files]
    by_folder = _splits_in([str(path.parent) for path in inside], is_prose)
    by_file_name = _splits_in([path.name for path in inside], is_prose)
    marks = next(filter(any, (by_shard_name, by_folder)), by_file_name)
    splits: dict[str, list[Path]] = {}
    for file, names in zip(files, marks, strict=True):
        for name in names:
            splits.setdefault(name, []).append(file)
    return splits


def _files_of(split: str | None, splits: dict[str, list[Path]]) -> list[Path]:
    """Return the files of a split, which may be named by another spelling, such as "dev" for "validation"."""
    if split in splits:
        return splits[split]
    for name, spellings in _WORDS.items():
        if split in spellings and name in splits:
            return splits[name]
    return []


def choose_split(files: list[Path], split: str | None, where: str) -> list[Path]:
    """Return the files of the named split. With no split named, return all files, if that mixes no splits.

    Args:
        where: What messages call the source of the files.
    """
    splits = find_splits(files)
    marks = Counter(file for members in splits.values() for file in set(members))
    unnamed = [file for file in files if file not in marks]
    are_one_split = len(splits) == 1 and ("train" in splits or not unnamed)
    if not splits or (split is None and are_one_split):
        if split not in (None, "train"):
            raise UserError(f"No file's name in {where} marks the split '{split}'. Leave out --split to read them all.")
        if split and len(files) > 1:
            log.warning(f"No file's name in {where} marks a split, so all {len(files)} are read.")
        return files
    chosen = _files_of(split, splits)
    if not chosen:
        choices = ", ".join(f"{name} ({members[0].name})" for name, members in splits.items())
        problem = f"has no split '{split}'" if split else "holds more than one split, and they are never mixed"
        raise UserError(f"{where} {problem}. Give --split one of: {choices}. Or take them all with --ignore split.")
    for file in chosen:
        if marks[file] > 1:
            raise UserError(f"The name of {file} fits two splits. Rename it, or give that file alone.")
    if unnamed:
        log.warning(
            f"Not reading {len(unnamed)} file(s) in {where} whose names mark no split, such as {unnamed[0].name}."
        )
    return chosen


def _split_of_record(record: Record) -> str | None:
    if isinstance(record.value, dict):
        for name, value in record.value.items():
            if normal_name(name) == "split":
                return _split_of(str(value))
    return None


def of_one_split(records: Iterator[Record], split: str | None) -> Iterator[Record]:
    """Yield the records of one split by their `split` field, which a single table for all splits has.

    With no split named, records that mix splits are refused.
    """
    named = split and _split_of(split)
    wanted = named
    passed_over = Counter[str]()
    for record in records:
        stated = _split_of_record(record)
        wanted = wanted or stated
        if stated in (None, wanted):
            yield record
        elif named:
            passed_over[str(stated)] += 1
        else:
            raise UserError(
                f"{record.place}: its field 'split' says {stated} after {wanted}, and splits are never mixed. "
                f"Give --split {wanted} or --split {stated}, or take them all with --ignore split."
            )
    for name, count in passed_over.items():
        log.warning(f"Not reading {count:,} record(s) whose field 'split' says {name}.")
