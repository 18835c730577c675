"""This module fetches remote shards whole into the cache, with the downloaders of mosaicml-streaming."""

import tempfile
import time
import urllib.parse
from pathlib import Path
from typing import Any

from finetune.data.shards.listing import MANIFEST, read_index
from finetune.support.console import log
from finetune.support.errors import UserError, first_line
from finetune.support.files import digest, read_json, write_text
from finetune.support.store import KeyedStore, existing

TRIES = 4


def is_remote(location: str) -> bool:
    return "://" in location or location.startswith("dbfs:/")


def _is_missing(error: Exception) -> bool:
    """Return whether an error from any cloud's client says that the file does not exist."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        # This is S3's client. S3 answers 403 for a missing file to whoever may not list the bucket.
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode") in (403, 404)
    # Google's client calls the HTTP status `code`, Azure's `status_code` and Oracle's `status`.
    names = ("code", "status_code", "status")
    statuses = [getattr(holder, name, None) for holder in (error, response) for name in names]
    return isinstance(error, FileNotFoundError) or 404 in statuses


def _download(
    downloader: Any, url: str, path: Path, size: int | None = None, optional: bool = False, tries: int = TRIES
) -> None:
    """Download one file, in up to `tries` tries. The file appears at `path` only once it is whole.

    Args:
        size: The bytes that the file must have, if they are known.
        optional: If True, a file that does not exist is no error.
    """
    partial = path.with_name(f".{path.name}.partial")
    for attempt in range(tries):
        try:
            partial.unlink(missing_ok=True)
            downloader.download(url, str(partial))
            if size is not None and partial.stat().st_size != size:
                raise OSError(f"it has {partial.stat().st_size} bytes, but its index lists {size}")
            partial.replace(path)
            return
        except Exception as error:  # Each cloud's client raises other classes.
            if optional and _is_missing(error):
                return
            if _is_missing(error) or attempt == tries - 1:
                raise UserError(
                    f"Cannot download {url}: {first_line(error)}\nCheck the address and your credentials. "
                    "Where nodes have no network, `finetune submit` or `finetune inspect` fetches the shards first."
                ) from error
            time.sleep(2**attempt)


def _downloader(url: str) -> Any:
    try:
        from streaming.base.storage.download import CloudDownloader
    except ImportError as error:
        raise UserError(
            f"Reading {url} needs mosaicml-streaming ({first_line(error)}). "
            "In the checkout, run: pip install '.[streaming]'"
        ) from None
    try:
        return CloudDownloader.get(url)
    except ValueError as error:
        raise UserError(f"{error}. Use a folder, or an address such as s3://, gs:// or hf://.") from None


def _download_all(url: str, folder: Path) -> None:
    downloader = _downloader(url)
    log.warning(f"Downloading {url} to {folder}")
    _download(downloader, f"{url}/index.json", folder / "index.json")
    _download(downloader, f"{url}/{MANIFEST}", folder / MANIFEST, optional=True)
    for shard in read_index(folder / "index.json"):
        file = shard.packed or shard.raw
        if not file.path.exists():
            _download(downloader, f"{url}/{file.path.relative_to(folder)}", file.path, file.size)
    downloader.clean_up()


def _listing(folder: Path) -> str:
    """Return a name for what a dataset's index and manifest say."""
    return digest([read_json(folder / name) for name in ("index.json", MANIFEST) if (folder / name).exists()])


def _listing_at_source(url: str) -> str:
    downloader = _downloader(url)
    with tempfile.TemporaryDirectory() as folder:
        _download(downloader, f"{url}/index.json", Path(folder, "index.json"), tries=1)
        _download(downloader, f"{url}/{MANIFEST}", Path(folder, MANIFEST), optional=True, tries=1)
        return _listing(Path(folder))


def fetch_remote(url: str, cache: Path, refresh: bool = False) -> Path:
    """Return the folder with the newest local copy of a remote dataset.

    With `refresh`, the source is asked whether the dataset has changed. A changed one gets a new folder, since a run
    may still be reading the old one.
    """
    parts = urllib.parse.urlsplit(url)
    if parts.password or parts.query:
        raise UserError(
            f"The address of the shards on {parts.hostname} holds a credential, which the run folder would record. "
            "Remove it, and give it to the storage client through its environment or its own settings."
        )
    url = url.rstrip("/")
    store = KeyedStore(cache / "remote")
    newest = store.path(url, ".newest")  # This file holds the listing of the newest copy, unless that is the first.
    key = [url, newest.read_text()] if newest.exists() else url
    if refresh and store.path(key, "/.complete").exists():
        try:
            listing = _listing_at_source(url)
        except UserError as error:
            log.warning(f"The copy of {url} in the cache is used, though it may be outdated. {first_line(error)}")
        else:
            key = key if listing == _listing(store.path(key)) else [url, listing]
    folder = store.path(key)
    store.get(key, "/.complete", lambda _: _download_all(url, folder), existing)
    if key != url and refresh:
        write_text(newest, key[1])
    return folder
