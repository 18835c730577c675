"""The content hashes of large files. Each is computed once, and kept under the file's path, size and times."""

import hashlib
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from finetune.support import host
from finetune.support.console import log
from finetune.support.errors import UserError
from finetune.support.files import digest, hash_file
from finetune.support.store import KeyedStore, cache_root

_SHA256 = re.compile(r"[0-9a-f]{64}")


def _read_hash(path: Path) -> str:
    text = path.read_text()
    if not _SHA256.fullmatch(text):
        raise ValueError("the entry is damaged")
    return text


def content_hash(path: Path, cache: Path) -> str:
    """Return a file's SHA-256. The Hub's cache names its files by that hash, so those files need not be read."""
    path = path.resolve()
    if path.parent.name == "blobs" and _SHA256.fullmatch(path.name):
        return path.name
    status = path.stat()
    key = [os.fspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]

    def write(file: IO[bytes]) -> None:
        file.write(hash_file(path, hashlib.sha256()).encode())

    try:
        return KeyedStore(cache / "hashes").get(key, "", write, _read_hash)
    except UserError as error:
        log.warning(f"{path} will be hashed at every start. {error}")
        return hash_file(path, hashlib.sha256())


def files_hash(paths: Iterable[Path], cache_dir: str | None) -> str:
    """Return a hash of every byte of the files, whatever their names are and wherever they lie."""
    cache = cache_root(cache_dir)
    with ThreadPoolExecutor(host.cores()) as pool:
        return digest(sorted(pool.map(lambda path: content_hash(path, cache), set(paths))))
