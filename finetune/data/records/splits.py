"""Which of a folder's files belong to which split, by the naming rules of the `datasets` library."""

import os
import re
from pathlib import Path

from finetune.console import log
from finetune.data.records.record import PROSE
from finetune.errors import UserError
from finetune.text import kind_of

_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SHARD = re.compile(r"(?:^|/)data/(\w[\w.]*)-\d{5}-of-\d{5}[^/]*$")


def _splits_in(name: str) -> list[str]:
    words = re.split(r"[-._ 0-9/]+", name.lower())
    is_title = set(words) - {"", "txt", "md", "gz", "zst", *(word for each in _WORDS.values() for word in each)}
    if is_title and kind_of(Path(name)) in PROSE:  # such as "The Test of Time.txt"
        return []
    return [split for split, spellings in _WORDS.items() if set(words) & set(spellings)]


def find_splits(files: list[Path]) -> dict[str, list[Path]]:
    """Split -> its files, by the first rule that names any: `data/SPLIT-00000-of-00001`, folders, then file names."""
    root = os.path.commonpath([file.absolute().parent for file in files])
    inside = [Path(os.path.relpath(file, root)) for file in files]
    rules = (
        [_SHARD.findall(str(file.absolute())) for file in files],
        [_splits_in(str(path.parent)) for path in inside],
        [_splits_in(path.name) for path in inside],
    )
    splits: dict[str, list[Path]] = {}
    for file, names in zip(files, next((rule for rule in rules if any(rule)), [[]] * len(files)), strict=True):
        for name in names:
            splits.setdefault(name, []).append(file)
    return splits


def choose_split(files: list[Path], split: str | None, where: str) -> list[Path]:
    """The files of the named split. With none named, all of them, if that mixes no splits."""
    splits = find_splits(files)
    unnamed = [file for file in files if not any(file in members for members in splits.values())]
    if not splits or (split is None and len(splits) == 1 and ("train" in splits or not unnamed)):
        if split not in (None, "train"):
            raise UserError(f"No file's name in {where} marks the split '{split}'. Leave out --split to read them all.")
        return files
    chosen = splits.get(split or "") or next(
        (splits[name] for name, words in _WORDS.items() if split in words and name in splits), None
    )
    if not chosen:
        found = ", ".join(f"{name} ({members[0].name})" for name, members in splits.items())
        problem = f"has no split '{split}'" if split else "holds more than one split, and they are never mixed"
        raise UserError(f"{where} {problem}. Give --split one of: {found}. Or name the files themselves.")
    if twice := [file for file in chosen if sum(file in members for members in splits.values()) > 1]:
        raise UserError(f"The name of {twice[0]} fits two splits. Rename it, or name the files themselves.")
    if unnamed:
        log.warning(
            f"Not reading {len(unnamed)} file(s) in {where} whose names mark no split, such as {unnamed[0].name}."
        )
    return chosen
