"""Files that appear whole or not at all, and our own JSON files."""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from finetune.support.console import log
from finetune.support.errors import UserError
from finetune.support.limits import JSON_BYTES, parse_json

_HASHED_AT_ONCE = 2**22  # This many bytes of a file are read at a time.


def sync_folder(folder: Path) -> None:
    """Make the names in a folder durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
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
def atomic_file(path: Path, replace: bool = True) -> Iterator[IO[bytes]]:
    """Yield a file that gets its name once the block has ended well. A file that it replaces passes its mode on.

    Unless `replace` is set, a file that has that name by then is left alone, and the write is refused.
    """
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                with contextlib.suppress(OSError):
                    shutil.copymode(path, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            if not replace and os.path.lexists(path):
                raise UserError(f"{path} was written by something else meanwhile. Move it away, or add --overwrite.")
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def _check_size(path: Path, limit: float) -> None:
    size = path.stat().st_size
    if size > limit:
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


def read_lines(path: Path, limit: float = 8 * JSON_BYTES) -> list[dict[str, Any]]:
    """Return the records of a JSON-lines file that we append to. A line that a crash has torn is left out."""
    if not path.exists():
        return []
    _check_size(path, limit)
    records = []
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.endswith(b"\n"):
                    records.append({**parse_json(line.decode())})
            except (ValueError, TypeError):
                log.warning(f"{path}, line {number} is damaged, and is left out.")
    return records


def drop_torn_line(path: Path) -> None:
    """Make a JSON-lines file ready for appending. A kill may have left half a line at its end."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))


def write_lines(path: Path, records: list[dict[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(record) + "\n" for record in records))


def append_line(path: Path, record: dict[str, Any]) -> None:
    with writing(path), path.open("a") as file:
        file.write(json.dumps(record) + "\n")
        file.flush()
        os.fsync(file.fileno())


def check_version(path: Path, stored: dict[str, Any], newest: int) -> None:
    """Refuse a stored file whose format is newer than this release can read."""
    version = stored.get("format_version")
    if isinstance(version, int) and version > newest:
        raise UserError(
            f"{path} has format version {version}; this release reads up to {newest}. Upgrade long-finetune."
        )


def digest(value: Any) -> str:
    """Return a short, stable name for any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def hash_file(path: Path, hasher: Any) -> str:
    with path.open("rb") as file:
        while data := file.read(_HASHED_AT_ONCE):
            hasher.update(data)
    return str(hasher.hexdigest())


def leftovers(folder: Path, name: str = "*") -> list[Path]:
    """Return what `atomic_file` and `StagedFolder` leave in a folder when they are killed while they write `name`."""
    if not os.access(folder, os.R_OK):
        return []
    eight_hex_digits = "[0-9a-f]" * 8
    return list(folder.glob(f".{name}.{eight_hex_digits}.partial"))


def set_aside(path: Path, why: str) -> Path:
    """Rename a file or folder to `WHY-NAME`, so that its name is free and nothing is lost.

    If that name is taken, the new name is `WHY-NAME.1`, and so on.
    """
    with writing(path):
        target = path.with_name(f"{why}-{path.name}")
        number = 0
        while target.exists():
            number += 1
            target = path.with_name(f"{why}-{path.name}.{number}")
        return path.rename(target)
