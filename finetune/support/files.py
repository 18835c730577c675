"""Files that appear whole or not at all, and the place of our caches."""

import contextlib
import glob
import hashlib
import itertools
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from filelock import FileLock

from finetune.support.console import log
from finetune.support.errors import UserError
from finetune.support.limits import JSON_BYTES, parse_json


def sync_folder(folder: Path) -> None:
    """Make the names in a folder durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a full disk, a spent quota or a missing permission with the path that it hit."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Check the free space, quota and permissions there, then run the same command again."
        ) from error


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def _check_size(path: Path, limit: int) -> None:
    if (size := path.stat().st_size) > limit:
        raise UserError(f"{path} has {size:,} bytes, and the limit is {limit:,}. Check that it is the right file.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        _check_size(path, JSON_BYTES)
        value = parse_json(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. Restore the file, or make it again.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object. Restore the file, or make it again.")
    return value


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The records of a JSON-lines file that we append to. A crash may have torn a line, which is then left out."""
    if not path.exists():
        return []
    _check_size(path, 8 * JSON_BYTES)
    records = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], 1):
        try:
            records.append({**parse_json(line.decode())})
        except (ValueError, TypeError):
            log.warning(f"{path}, line {number} is damaged, and is left out.")
    return records


def write_lines(path: Path, records: list[dict[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(record) + "\n" for record in records))


def append_line(path: Path, record: dict[str, Any]) -> None:
    with writing(path), path.open("a") as file:
        file.write(json.dumps(record) + "\n")
        file.flush()
        os.fsync(file.fileno())


def check_version(path: Path, stored: dict[str, Any], newest: int) -> None:
    version = stored.get("format_version")
    if isinstance(version, int) and version > newest:
        raise UserError(
            f"{path} has format version {version}; this release reads up to {newest}. Upgrade long-finetune."
        )


def digest(value: Any) -> str:
    """A short, stable name for any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def cache_root(cache_dir: str | None) -> Path:
    from huggingface_hub.constants import HF_HOME

    return Path(cache_dir).expanduser() if cache_dir else Path(HF_HOME) / "long-finetune"


@contextlib.contextmanager
def cache_entry(path: Path, advice: str = "Set cache_dir to a writable folder") -> Iterator[bool]:
    """Yield whether this process must make the entry. Other ranks and jobs that want it wait meanwhile."""

    if path.exists():
        yield False
        return
    lock = FileLock(f"{path}.lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except (OSError, NotImplementedError) as error:
        raise UserError(f"Cannot use the cache at {path.parent}: {error}. {advice} that supports locks.") from error
    try:
        yield not path.exists()
    finally:
        lock.release()


def hash_file(path: Path, hasher: Any) -> str:
    with path.open("rb") as file:
        while piece := file.read(2**22):
            hasher.update(piece)
    return str(hasher.hexdigest())


def leftovers(folder: Path, name: str = "*") -> list[Path]:
    """What `atomic_file` and `staged_folder` leave in a folder when they are killed."""
    return list(folder.glob(f".{name}.{'[0-9a-f]' * 8}.partial"))


def _lock(folder: Path) -> FileLock:
    """It does not wait. The kernel frees the lock of a process that dies."""
    return FileLock(folder / ".staging.lock", timeout=0)


def contents(folder: Path) -> set[Path]:
    """All that lies in a folder, but for our own work in progress and a mount point's `lost+found`."""
    if not folder.is_dir():
        return {folder} if folder.exists() else set()
    with writing(folder):
        entries = set(folder.iterdir()) - {*leftovers(folder), folder / "lost+found"}
    return entries | {path for entry in entries if not entry.is_symlink() for path in entry.rglob("*")}


def _move_in(partial: Path, path: Path, ours: set[Path], mark: str) -> None:
    """Folders that are there stay, with their modes. The mark goes first and comes last."""
    for old in sorted(ours, key=lambda old: not old.name.endswith(mark)):
        if not old.is_dir() or old.is_symlink():
            old.unlink()
    for new in sorted(partial.rglob("*"), key=lambda new: (not new.is_dir(), new.name.endswith(mark), -len(new.parts))):
        if new.is_dir():
            (path / new.relative_to(partial)).mkdir(parents=True, exist_ok=True)
        else:
            new.rename(path / new.relative_to(partial))
    for old in sorted(ours, reverse=True):
        if old.is_dir() and not any(old.iterdir()):
            old.rmdir()
    sync_folder(path)


@contextlib.contextmanager
def staged_folder(path: Path, replaceable: Callable[[], set[Path]], mark: str) -> Iterator[Path]:
    """Yield an empty folder, whose content moves to `path` once the block ends well.

    `replaceable` is asked just before that. It returns what may be deleted there, and refuses if there is more. A
    folder that exists is kept, since it may be private or a mount point. A name that ends in `mark` says it is whole.
    """
    real = path.expanduser().resolve()
    partial = (real if real.is_dir() else real.parent) / f".{real.name}.{uuid.uuid4().hex[:8]}.partial"
    for stale in (stale for place in (real, real.parent) for stale in leftovers(place, glob.escape(real.name))):
        with contextlib.suppress(OSError, NotImplementedError), _lock(stale):  # unless its writer is still at work
            shutil.rmtree(stale)
            log.warning(f"Removed {stale}, which an earlier attempt left when it was killed.")
    try:
        with writing(real), contextlib.ExitStack() as held:
            partial.mkdir(parents=True)
            with contextlib.suppress(OSError, NotImplementedError):  # some file systems have no locks
                held.enter_context(_lock(partial))
            yield partial
            sync_folder(partial)
            ours = replaceable()
            Path(_lock(partial).lock_file).unlink(missing_ok=True)
            if real.exists():
                _move_in(partial, real, ours, mark)
            else:
                sync_folder(partial.rename(real).parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def set_aside(path: Path, why: str) -> Path:
    """Rename a file or folder to `WHY-NAME`, so that its name is free and nothing is lost."""
    names = (path.with_name(f"{why}-{path.name}" + (f".{n}" if n else "")) for n in itertools.count())
    with writing(path):
        return path.rename(next(name for name in names if not name.exists()))
