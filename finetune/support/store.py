"""The one way to cache something on disk: a folder of entries, each named by a key that holds all that decides it."""

import contextlib
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

from filelock import FileLock

from finetune.support.errors import UserError
from finetune.support.files import atomic_file, digest

T = TypeVar("T")
_DAMAGE = (OSError, ValueError, EOFError, KeyError, TypeError, zipfile.BadZipFile)


def cache_root(cache_dir: str | None) -> Path:
    from huggingface_hub.constants import HF_HOME

    return Path(cache_dir).expanduser() if cache_dir else Path(HF_HOME) / "long-finetune"


@dataclass(frozen=True)
class KeyedStore:
    """Any number of ranks and jobs may share a store. A key is any JSON value."""

    folder: Path
    advice: str = "Set cache_dir to a writable folder"

    def path(self, key: object, suffix: str = "") -> Path:
        return self.folder / f"{digest(key)}{suffix}"

    @contextlib.contextmanager
    def locked(self, key: object) -> Iterator[None]:
        """Wait until no other process works on this key, and keep the others waiting during the block."""
        lock = FileLock(self.path(key, ".lock"))
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except (OSError, NotImplementedError) as error:
            raise UserError(
                f"Cannot use the cache at {self.folder}: {error}. {self.advice} that supports locks."
            ) from error
        try:
            yield
        finally:
            lock.release()

    def get(self, key: object, suffix: str, write: Callable[[IO[bytes]], object], read: Callable[[Path], T]) -> T:
        """Return what `read` makes of the key's file. If the file is missing or damaged, one process writes it anew."""
        path = self.path(key, suffix)
        with contextlib.suppress(*_DAMAGE):
            return read(path)
        with self.locked(key):
            with contextlib.suppress(*_DAMAGE):  # Another process may have written it meanwhile.
                return read(path)
            with atomic_file(path) as file:
                write(file)
            return read(path)


def existing(path: Path) -> Path:
    """A reader for `KeyedStore.get` that only checks that the file is there."""
    path.stat()
    return path
