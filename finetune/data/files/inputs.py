"""What users name as data -> the files and datasets that they mean."""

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
from finetune.data.shards.listing import HELD_OUT
from finetune.support.console import log
from finetune.support.errors import UserError, first_line
from finetune.support.text import kind_of, open_text

_NOTES = re.compile(r"(readme|licen[cs]e)\.", re.IGNORECASE)
_METADATA = ("dataset_info.json", "dataset_infos.json")


def _library(users: str) -> Any:
    try:
        import datasets
    except ImportError:
        raise UserError(f"{users} need another package: pip install datasets") from None
    return datasets


def _load(name: str, split: str, saved: bool) -> Any:
    missing = "" if Path(name).exists() else f"There is no file '{name}'. "
    datasets = _library(f"{missing}Hub datasets and saved ones")
    try:
        data = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, split=split)
    except Exception as error:  # its errors share no base class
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
    """Loaded on first use, since that may be a long download."""

    name: str
    split: str
    saved: bool

    @cached_property
    def rows(self) -> Any:
        return _load(self.name, self.split, self.saved)

    def records(self) -> Iterator[Record]:
        yield from read_batches(self.rows.iter(16), self.name)


def _files_in(folder: Path) -> list[Path]:
    if (folder / "index.json").exists() and any(folder.glob("*.mds*")):
        records = [path for path in (folder / HELD_OUT, folder.parent / HELD_OUT) if path.exists()]
        advice = f"Its held-out records are in {records[0]}" if records else "Give the chat file that they came from."
        raise UserError(f"{folder} holds packed shards, and this command reads records. {advice}")
    visible = sorted(folder / name for name in glob.glob("**", root_dir=folder, recursive=True))  # follows links
    every = [file for file in visible if file.is_file()]
    # Text files beside records are notes on them. So are a README and a licence beside texts.
    files = [
        file for file in every if kind_of(file) in KINDS and kind_of(file) not in PROSE and file.name not in _METADATA
    ]
    texts = [file for file in every if kind_of(file) in PROSE and not _NOTES.match(file.name)]
    sizes = [sum(file.stat().st_size for file in each) for each in (texts, files)]
    if files and (len(texts) > len(files) + 1 or sizes[0] > max(sizes[1], 2**12)):
        globs = [shlex.quote(f"{glob.escape(str(folder))}/**/*{each[0].suffix}") for each in (texts, files)]
        raise UserError(
            f"{folder} holds {len(texts):,} text file(s), and also records, such as {files[0].name}. "
            f"Which is the data? Give {globs[0]} for the texts, or {globs[1]} for the records."
        )
    files = files or texts
    if files and (others := sorted(set(every) - set(files))):
        log.warning(f"Not reading {len(others)} file(s) of other types in {folder}, such as {others[0].name}.")
    return files


def _declares_splits(folder: Path) -> bool:
    """Whether a dataset card lists its own files. Only the `datasets` library follows all that it may say."""
    if not (folder / "README.md").is_file():
        return False
    with open_text(folder / "README.md") as file:
        front_matter = re.match(r"---\n(.*?)\n---", file.read(2**20), re.DOTALL)
    return bool(front_matter and re.search(r"^configs:.*data_files", front_matter[1], re.DOTALL | re.MULTILINE))


def _declared_files(folder: Path, split: str) -> list[Path]:
    """The card's files, for our own readers: `datasets` would guess types for cells, and reuse a stale cache."""
    datasets = _library("Dataset cards that list their files")
    try:
        splits = datasets.load_dataset_builder(str(folder)).config.data_files
    except Exception as error:  # its errors share no base class
        raise UserError(
            f"Cannot follow {folder / 'README.md'}: {first_line(error)}\nName the data files, or their own folder."
        ) from None
    if split not in splits:
        raise UserError(f"{folder} has no split '{split}'. Give --split one of: {', '.join(map(str, splits))}.")
    return list(map(Path, splits[split]))


def _look_up(name: str, split: str | None, any_split: bool) -> Sequence[Path | _Dataset]:
    path = Path(name).expanduser()
    if (path / "dataset_dict.json").exists() or ((path / "state.json").exists() and any(path.glob("*.arrow"))):
        return [_Dataset(str(path), split or "train", saved=True)]
    if path.exists() and not path.is_dir():
        return [path]
    if path.is_dir():
        files = _files_in(path)
        if _declares_splits(path) and (split or importlib.util.find_spec("datasets")):
            return _declared_files(path, split or "train")
    else:
        files = [Path(match) for match in sorted(glob.glob(str(path), recursive=True)) if Path(match).is_file()]
        like_a_hub_name = kind_of(path) not in KINDS and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
        if not files and like_a_hub_name and not path.parent.is_dir():
            return [_Dataset(name, split or "train", saved=False)]
    if not files:
        raise UserError(f"No data file was found at '{name}'. Give a file, a folder, a glob or a Hub dataset's name.")
    return files if any_split else choose_split(files, split, name)


def _count(source: Path | _Dataset) -> int | None:
    import pyarrow.parquet

    if isinstance(source, _Dataset):
        return len(source.rows)
    try:
        if source.suffix.lower() == ".parquet":
            return int(pyarrow.parquet.read_metadata(source).num_rows)
        if source.suffix.lower() in (".jsonl", ".ndjson") and source.is_file():
            with source.open("rb") as file:
                return sum(block.count(b"\n") for block in iter(lambda: file.read(2**22), b""))
    except (OSError, pyarrow.ArrowException):  # reading it will say what is wrong
        pass
    return None


def _refuse_twins(found: list[Path]) -> None:
    """Among the files that a folder or a glob gave. A dataset is often saved in two forms, or also compressed."""
    stems = Counter(file.with_name(file.name[: file.name.lower().rfind(kind_of(file))] or file.name) for file in found)
    for stem, count in stems.items():
        if count > 1:
            raise UserError(
                f"{count} files are named {stem}.*, and may hold the same records. Give only one of them, or name "
                "each to read them all."
            )


class Inputs:
    """Every name is looked up before any is read, so that a typo in the last does not wait for the first."""

    def __init__(self, names: Sequence[str], split: str | None, fields: Fields) -> None:
        self.fields = fields
        any_split = "split" in fields.ignored and not split
        self.sources = [source for name in names for source in _look_up(name, split, any_split)]
        declared = any(_declares_splits(Path(name).expanduser()) for name in names)  # whatever its files are called
        if not (declared or any_split) and self.files and set(find_splits(self.files)) - {"train"} and len(names) > 1:
            chosen = choose_split(self.files, split, "The input")  # named one by one, or by the shell
            self.sources = [*(source for source in self.sources if isinstance(source, _Dataset)), *chosen]
        _refuse_twins([file for file in self.files if file not in {Path(name).expanduser() for name in names}])
        self.readers = [read_file(s, fields) if isinstance(s, Path) else s.records() for s in self.sources]
        if "split" not in fields.ignored:
            self.readers = [of_one_split(reader, split) for reader in self.readers]

    @property
    def files(self) -> list[Path]:
        return [source for source in self.sources if isinstance(source, Path)]

    def peek(self) -> list[Record]:
        """The first few records, so that a file which cannot be read is refused before anything slow is loaded."""
        first = list(itertools.islice(self.readers[0], 1))
        if first and first[0].size < 2**16:
            first += itertools.islice(self.readers[0], 7)
        self.readers[0] = itertools.chain(first, self.readers[0])
        return first

    def __iter__(self) -> Iterator[Record]:
        return itertools.chain.from_iterable(self.readers)

    def count(self) -> int | None:
        """About how many records there are, for a progress bar. None where only parsing them would tell."""
        counts = [_count(source) for source in self.sources]
        return None if None in counts else sum(filter(None, counts))
