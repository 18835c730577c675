"""This module finds the files and datasets that a user's names for data mean, and reads them as one stream of records.

A name may be a file, a folder, a glob, a dataset that the `datasets` library saved, or a dataset on the Hub.
"""

import glob
import importlib.util
import itertools
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from finetune.data.files.sources import KINDS, read_batches, read_file
from finetune.data.files.splits import choose_split, find_splits, of_one_split
from finetune.data.records.fields import Fields
from finetune.data.records.record import PROSE, Record
from finetune.data.shards.listing import HELD_OUT_RECORDS
from finetune.support.console import log
from finetune.support.errors import UserError, first_line
from finetune.support.text import COMPRESSED, kind_of, open_text

_OTHER_DATA = (".zip", ".tar", ".tgz", ".7z", ".xlsx", ".xls", ".ods", ".arrow", ".feather", ".avro", ".pkl")
_NOTES = re.compile(r"(readme|licen[cs]e)\.", re.IGNORECASE)
_METADATA = ("dataset_info.json", "dataset_infos.json")
_FEW_NOTES = 2**12  # Text files of up to this many bytes in all may be notes, even beside fewer bytes of records.
_SMALL_RECORD = 2**16  # After a first record of fewer characters than this, `peek` reads on.
_PEEKED_RECORDS = 8


def _import_datasets(users: str) -> Any:
    """Return the `datasets` library. If it is missing, the error says that `users` need it."""
    try:
        import datasets
    except ImportError:
        raise UserError(f"{users} need another package: pip install datasets") from None
    return datasets


def _load(name: str, split: str, saved: bool) -> Any:
    """Load one split of a dataset from the Hub or, if `saved`, from a folder that `save_to_disk` wrote."""
    missing = "" if Path(name).exists() else f"There is no file '{name}'. "
    datasets = _import_datasets(f"{missing}Hub datasets and saved ones")
    try:
        data = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, split=split)
    except Exception as error:  # The library's errors share no base class.
        raise UserError(
            f"{missing}Cannot load the dataset '{name}': {first_line(error)}\nCheck the name, --split and your access."
        ) from None
    if isinstance(data, datasets.DatasetDict):
        if split not in data:
            raise UserError(f"{name} has no split '{split}'. Give --split one of: {', '.join(data)}.")
        data = data[split]
    return data.with_format("arrow")


@dataclass
class _Dataset:
    """A dataset of the `datasets` library. It is loaded on first use, since loading may be a long download."""

    name: str
    split: str
    saved: bool

    @cached_property
    def rows(self) -> Any:
        return _load(self.name, self.split, self.saved)

    def records(self) -> Iterator[Record]:
        yield from read_batches(self.rows.iter(16), self.name)


def _refuse_shards(folder: Path) -> None:
    if (folder / "index.json").exists() and any(folder.glob("*.mds*")):
        records = [path for path in (folder / HELD_OUT_RECORDS, folder.parent / HELD_OUT_RECORDS) if path.exists()]
        advice = f"Its held-out records are in {records[0]}" if records else "Give the chat file that they came from."
        raise UserError(f"{folder} holds packed shards, and this command reads records. {advice}")


def _holds_records(file: Path) -> bool:
    return kind_of(file) in KINDS and kind_of(file) not in PROSE and file.name not in _METADATA


def _total_bytes(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _glob_for(folder: Path, example: Path) -> str:
    """Return a glob, quoted for the shell, for the files under `folder` that have the example's suffix."""
    return shlex.quote(f"{glob.escape(str(folder))}/**/*{example.suffix}")


def _refuse_unread_data(others: list[Path], place: str) -> None:
    """Refuse a folder in which some file that cannot be read looks like more of the data."""
    for file in others:
        *earlier, last = (suffix.lower() for suffix in file.suffixes or [""])
        if last in _OTHER_DATA or (last not in (*KINDS, *COMPRESSED) and set(earlier) & set(KINDS) - set(PROSE)):
            raise UserError(
                f"{place} also holds {file.name}, which may be data, and cannot be read. Unpack or convert it to one "
                f"of {', '.join(KINDS)}. Or name the files to read, as in '*.jsonl'."
            )


def _files_in(folder: Path) -> list[Path]:
    """Return a folder's data: its files of records or, if it has none, its text files.

    Text files beside records are taken for notes on the records, unless they are too many or too large for that. A
    README and a licence beside texts are notes too.
    """
    _refuse_shards(folder)
    # The glob module follows links, and passes over hidden files.
    visible = sorted(folder / name for name in glob.glob("**", root_dir=folder, recursive=True))
    every_file = [file for file in visible if file.is_file()]
    records = [file for file in every_file if _holds_records(file)]
    texts = [file for file in every_file if kind_of(file) in PROSE and not _NOTES.match(file.name)]
    texts_are_many = len(texts) > len(records) + 1
    texts_are_large = _total_bytes(texts) > max(_total_bytes(records), _FEW_NOTES)
    if records and (texts_are_many or texts_are_large):
        raise UserError(
            f"{folder} holds {len(texts):,} text file(s), and also records, such as {records[0].name}. "
            f"Which is the data? Give {_glob_for(folder, texts[0])} for the texts, "
            f"or {_glob_for(folder, records[0])} for the records."
        )
    files = records or texts
    others = sorted(set(every_file) - set(files))
    _refuse_unread_data(others if files else [], str(folder))
    if files and others:
        log.warning(f"Not reading {len(others)} file(s) of other types in {folder}, such as {others[0].name}.")
    return files


def _declares_splits(folder: Path) -> bool:
    """Return whether a dataset card lists the folder's files. Only `datasets` follows all that a card may say."""
    if not (folder / "README.md").is_file():
        return False
    with open_text(folder / "README.md") as file:
        front_matter = re.match(r"---\n(.*?)\n---", file.read(2**20), re.DOTALL)
    return bool(front_matter and re.search(r"^configs:.*data_files", front_matter[1], re.DOTALL | re.MULTILINE))


def _declared_files(folder: Path, split: str) -> list[Path]:
    """Return the files that the folder's dataset card lists for a split.

    Our readers then read those files, since `datasets` would guess types for cells, and reuse a stale cache.
    """
    datasets = _import_datasets("Dataset cards that list their files")
    try:
        splits = datasets.load_dataset_builder(str(folder)).config.data_files
    except Exception as error:  # The library's errors share no base class.
        raise UserError(
            f"Cannot follow {folder / 'README.md'}: {first_line(error)}\nName the data files, or their own folder."
        ) from None
    if split not in splits:
        raise UserError(f"{folder} has no split '{split}'. Give --split one of: {', '.join(map(str, splits))}.")
    return list(map(Path, splits[split]))


def _is_saved_dataset(path: Path) -> bool:
    if (path / "dataset_dict.json").exists():
        return True
    return (path / "state.json").exists() and any(path.glob("*.arrow"))


def _look_up(name: str, split: str | None, any_split: bool) -> Sequence[Path | _Dataset]:
    """Return the files or the dataset that one name means. With `any_split`, the files of all splits are taken."""
    path = Path(name).expanduser()
    if _is_saved_dataset(path):
        return [_Dataset(str(path), split or "train", saved=True)]
    if path.exists() and not path.is_dir():
        return [path]
    if path.is_dir():
        files = _files_in(path)
        if _declares_splits(path) and (split or importlib.util.find_spec("datasets")):
            return _declared_files(path, split or "train")
    else:
        matches = sorted(glob.glob(str(path), recursive=True))
        files = [Path(match) for match in matches if Path(match).is_file()]
        like_a_hub_name = kind_of(path) not in KINDS and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
        if not files and like_a_hub_name and not path.parent.is_dir():
            return [_Dataset(name, split or "train", saved=False)]
    if not files:
        raise UserError(f"No data file was found at '{name}'. Give a file, a folder, a glob or a Hub dataset's name.")
    return files if any_split else choose_split(files, split, name)


def _count(source: Path | _Dataset) -> int | None:
    """Return about how many records a source has, or None if only parsing it would tell."""
    import pyarrow.parquet

    if isinstance(source, _Dataset):
        return len(source.rows)
    try:
        if source.suffix.lower() == ".parquet":
            return int(pyarrow.parquet.read_metadata(source).num_rows)
        if source.suffix.lower() in (".jsonl", ".ndjson") and source.is_file():
            with source.open("rb") as file:
                return sum(block.count(b"\n") for block in iter(lambda: file.read(2**22), b""))
    except (OSError, pyarrow.ArrowException):  # Reading the file will say what is wrong.
        pass
    return None


def _without_kind(file: Path) -> Path:
    """Drop the suffixes for a file's type and compression, so that `a.jsonl.gz` and `a.parquet` both give `a`."""
    end = file.name.lower().rfind(kind_of(file))
    return file.with_name(file.name[:end] or file.name)


def _refuse_twins(files: list[Path]) -> None:
    """Refuse files from a folder or a glob whose names differ only in type.

    A dataset is often saved in two forms, or also compressed.
    """
    stems = Counter(map(_without_kind, files))
    for stem, count in stems.items():
        if count > 1:
            raise UserError(
                f"{count} files are named {stem}.*, and may hold the same records. Give only one of them, or name "
                "each to read them all."
            )


class Inputs:
    """The records of all the data that a command was given. They can be iterated once.

    Every name is looked up before any is read, so that a typo in the last name does not wait for the first file.
    """

    def __init__(self, names: Sequence[str], split: str | None, fields: Fields) -> None:
        self.fields = fields
        any_split = "split" in fields.ignored and not split
        self.sources = [source for name in names for source in _look_up(name, split, any_split)]
        paths = [Path(name).expanduser() for name in names]

        # Files that were named one by one, or by the shell, may mix splits too. A dataset card has settled the splits
        # already, whatever its files are called.
        has_card = any(map(_declares_splits, paths))
        may_mix_splits = len(names) > 1 and self.files and not has_card and not any_split
        if may_mix_splits and set(find_splits(self.files)) - {"train"}:
            chosen = choose_split(self.files, split, "The input")
            datasets = [source for source in self.sources if isinstance(source, _Dataset)]
            self.sources = [*datasets, *chosen]

        named = set(paths)
        _refuse_twins([file for file in self.files if file not in named])
        self.readers = [
            read_file(source, fields) if isinstance(source, Path) else source.records() for source in self.sources
        ]
        if "split" not in fields.ignored:
            self.readers = [of_one_split(reader, split) for reader in self.readers]

    @property
    def files(self) -> list[Path]:
        return [source for source in self.sources if isinstance(source, Path)]

    def peek(self) -> list[Record]:
        """Return the first few records without using them up.

        A file that cannot be read is then refused before anything slow is loaded.
        """
        first = list(itertools.islice(self.readers[0], 1))
        if first and first[0].size < _SMALL_RECORD:
            first += itertools.islice(self.readers[0], _PEEKED_RECORDS - 1)
        self.readers[0] = itertools.chain(first, self.readers[0])
        return first

    def __iter__(self) -> Iterator[Record]:
        return itertools.chain.from_iterable(self.readers)

    def count(self) -> int | None:
        """Return about how many records there are, for a progress bar, or None if only parsing them would tell."""
        counts = [_count(source) for source in self.sources]
        return None if None in counts else sum(filter(None, counts))
